"""This module reads a pretrained model's safetensors files, whole or sharded, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import DTypeError, ExprcError, brief, unreadable
from exprc.nn.pretrained.source import ModelFiles, corrupt, read_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# This maps each stored type that can be read to the dtype that it loads as.
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float32"}


@dataclass(frozen=True)
class StoredWeight:
    """A StoredWeight is what a file's header says of one tensor."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def check_dtype(self) -> None:
        if self.dtype not in FLOAT_TYPES:
            raise DTypeError(
                "weight-dtype", f"{self.name} in {self.path} is {self.dtype}; exprc reads {', '.join(FLOAT_TYPES)}."
            )

    def read(self, dtype: str | None, *part: slice) -> NDArray[Any]:
        """Return the weight's values, or a part of them, in `dtype` or else as its stored type loads."""
        if self.dtype == "BF16":
            import ml_dtypes  # noqa: F401, it teaches NumPy the type's name
        # The file is opened for each tensor, because the pages of a mapped file stay resident until it is closed.
        with _opened(self.path) as file:
            stored = file.get_slice(self.name)[part] if part else file.get_tensor(self.name)
        return np.asarray(stored, dtype or FLOAT_TYPES[self.dtype])


def stored_weights(source: ModelFiles) -> list[StoredWeight]:
    return [weight for path in _weight_files(source) for weight in _header(path)]


def _weight_files(source: ModelFiles) -> list[Path]:
    if whole := source.find(WEIGHTS_FILE):
        return [whole]
    if index := source.find(INDEX_FILE):
        return [source.get(shard) for shard in _shard_names(index)]
    raise source.missing(
        WEIGHTS_FILE, "exprc never loads pickles such as pytorch_model.bin, which can run code. Convert to safetensors."
    )


def _shard_names(index: Path) -> list[str]:
    """Return the files that an index names, and refuse a name that leads out of the model's folder."""
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(shard, str) for shard in places.values())):
        raise corrupt(index, "it has no weight_map of names to files")
    shards = sorted(set(places.values()))
    for shard in shards:
        # Only the name is judged: the download cache keeps every file as a link out of the model's folder.
        path = PurePosixPath(shard)
        is_odd = "\\" in shard or "\0" in shard or PureWindowsPath(shard).drive  # "C:x" is on another drive.
        if path.is_absolute() or not path.parts or ".." in path.parts or is_odd:
            raise ExprcError("unsafe-path", f"{index} names {shard!r}, which is not inside the model's folder.")
    return shards


def _header(path: Path) -> list[StoredWeight]:
    with _opened(path) as file:
        names = file.keys()
        entries = {name: file.get_slice(name) for name in names}
        return [StoredWeight(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in entries.items()]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import safetensors

    try:
        with path.open("rb") as raw:  # safetensors reports every failure to open as a missing file
            if raw.read(24) == b"version https://git-lfs.":
                raise ExprcError("corrupt-checkpoint", f"{path} is only a Git LFS pointer. Run: git lfs pull")
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise corrupt(path, brief(error)) from error
    except OSError as error:
        raise unreadable(path, error) from error
