"""Whatever is done to a registry's or the cache's files, the result is right or the error is ours."""

import json
import shutil
import warnings
from random import Random

import pytest

import exprc
from exprc import CpuEngine, ExprcError
from exprc.store import entries
from tests.store.test_registries import original, scale  # noqa: F401

ODD_VALUES = (
    None,
    True,
    -1,
    1,
    1.5,
    10**400,
    "",
    "../x",
    "\ud800",
    "a\0b",
    [],
    [[]],
    [None],
    {},
    {"files": 1},
    {"": {}},
)
counts = pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])


def with_other_bytes(random, data):
    start = random.choice([0, random.randrange(90), random.randrange(len(data))])
    end = random.choice([start, start + 1, start + 4, len(data)])
    return data[:start] + random.choice([b"", random.randbytes(1), b"\0" * 4, b"[" * 5000, data[:40]]) + data[end:]


def with_another_value(random, tree):
    if not (isinstance(tree, dict | list) and tree and random.random() < 0.85):
        return random.choice(ODD_VALUES)
    key = random.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if random.random() < 0.85:
        tree[key] = with_another_value(random, tree[key])
    elif isinstance(tree, dict):
        tree[str(random.choice(ODD_VALUES))] = tree.pop(key)
    return tree


@counts
def test_manifests(original, tmp_path, new_process, count):  # noqa: F811
    folder, random, codes = shutil.copytree(original, tmp_path / "registry"), Random(0), set()
    text = (folder / "manifest.json").read_bytes()
    for number in range(count):
        changed = json.dumps(with_another_value(random, json.loads(text))).encode()
        (folder / "manifest.json").write_bytes(changed if number % 3 else with_other_bytes(random, text))
        new_process()
        try:
            with warnings.catch_warnings(action="ignore"):
                exprc.load_registry(folder)
            scale(CpuEngine(strict=True))
        except ExprcError as error:
            codes.add(error.code)
    assert "damaged-registry" in codes and codes <= {"damaged-registry", "registry-format"}


@counts
def test_entries(original, tmp_path, count):  # noqa: F811
    """The cache's are read by the same code."""
    random, files = Random(0), sorted(original.glob("*.kernel"))
    for path in random.choices(files, k=count * 10):
        (tmp_path / path.name).write_bytes(changed := with_other_bytes(random, path.read_bytes()))
        assert (entries.read(tmp_path, path.name) is None) == (changed != path.read_bytes())
