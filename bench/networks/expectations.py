"""What a row's results are checked against, and the folder in which that is kept between runs."""

import hashlib
import importlib
import importlib.util
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.environment import ROOT

CACHE = ROOT / "build" / "bench" / "networks"
_FILE_NAME = "expected.pickle"


@dataclass(frozen=True)
class Expected:
    results: list[np.ndarray]  # computed in float64
    flops: int  # those of the products alone, which is two for each term
    bytes: int  # of the inputs, the weights and the results, which is the least that a call must move


def folder_for(workload: str, arguments: tuple[object, ...]) -> Path:
    """Returns a folder whose name changes with the arguments, and with the source of each module that is named."""
    digest = hashlib.sha256(repr(arguments).encode())
    for name in (workload, *(x for x in arguments if isinstance(x, str) and x.startswith("bench."))):
        digest.update(Path(importlib.util.find_spec(name).origin).read_bytes())
    return CACHE / digest.hexdigest()[:16]


def write(folder: Path, workload: str, arguments: tuple[object, ...]) -> None:
    """Fills `folder` in one step, so that a run that is cut off leaves no half of an export."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary) / "draft"
        draft.mkdir()
        expected = importlib.import_module(workload).expect(draft, *arguments)
        (draft / _FILE_NAME).write_bytes(pickle.dumps(expected))
        draft.rename(folder)


def read(folder: Path) -> Expected:
    return pickle.loads((folder / _FILE_NAME).read_bytes())
