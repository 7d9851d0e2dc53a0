"""Describes all that can be observed of some objects, so that two runs of a program can be compared."""

import collections
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

Snapshot = dict[str, Any]

_ABSENT = "nothing"
_TOLERANCE = 1e-5


def take_snapshot(roots: dict[str, Any], module: str) -> Snapshot:
    """Maps the name of each fact to its value. The instances of the classes of `module` are looked into."""
    facts: Snapshot = {}
    first_paths: dict[int, str] = {}
    arrays: dict[str, np.ndarray] = {}
    pending = collections.deque(roots.items())
    while pending:
        path, value = pending.popleft()
        kind = type(value)  # `isinstance` could be fooled by a lazy array that was left behind
        is_own = kind.__module__ == module
        facts[f"type of {path}"] = kind.__name__ if is_own else f"{kind.__module__}.{kind.__name__}"
        if issubclass(kind, np.generic | int | float | complex | str | None):
            facts[f"value of {path}"] = value
            continue
        if not issubclass(kind, tuple):
            facts[f"identity of {path}"] = first_path = first_paths.setdefault(id(value), path)
            if first_path != path:
                continue
        if kind is np.ndarray:
            arrays[path] = value
            facts |= _array_facts(path, value)
        elif issubclass(kind, dict):
            facts[f"keys of {path}"] = list(value)
            pending += [(f"{path}[{key!r}]", item) for key, item in value.items()]
        elif issubclass(kind, tuple | list | collections.deque):
            facts[f"length of {path}"] = len(value)
            pending += [(f"{path}[{position}]", item) for position, item in enumerate(value)]
        elif is_own or kind is types.SimpleNamespace:
            facts[f"attributes of {path}"] = list(vars(value))
            pending += [(f"{path}.{name}", item) for name, item in vars(value).items()]
    for first, second in itertools.combinations(arrays, 2):
        if np.shares_memory(arrays[first], arrays[second]):
            facts[f"memory common to {first} and {second}"] = "some"
    return facts


def _array_facts(path: str, array: np.ndarray) -> Snapshot:
    return {
        f"dtype of {path}": array.dtype.name,
        f"shape of {path}": array.shape,
        f"value of {path}": array.copy(),
        f"order of {path}": "C" * array.flags.c_contiguous + "F" * array.flags.f_contiguous or "strided",
        f"writeability of {path}": array.flags.writeable,
    }


def differences(expected: Snapshot, actual: Snapshot, rounded: str | None = None) -> Iterator[str]:
    """Yields a line for each fact that differs. The values at paths that start with `rounded` need only be close."""
    for name in expected | actual:
        want, got = expected.get(name, _ABSENT), actual.get(name, _ABSENT)
        may_round = rounded is not None and name.startswith(f"value of {rounded}")
        if not _agree(want, got, may_round):
            yield f"the {name} is {_one_line(got)}, where Python has {_one_line(want)}"


def _agree(want: Any, got: Any, may_round: bool) -> bool:
    if type(want) is not type(got):
        return False
    if type(want) in (float, complex):
        want, got = np.array(want), np.array(got)  # so that NaNs agree
    if not isinstance(want, np.ndarray | np.generic):
        return bool(want == got)
    if want.shape != got.shape:
        return False
    if may_round:
        return np.allclose(got, want, _TOLERANCE, _TOLERANCE, equal_nan=True)
    return bool((want == got).all()) or np.array_equal(want, got, equal_nan=True)


def _one_line(value: Any) -> str:
    return " ".join(repr(value).split())[:200]
