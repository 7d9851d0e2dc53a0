"""Tests whether arrays share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from exprc.engines import host_arrays
from exprc.engines.tensor import Tensor


def storage_of(data: Any) -> Any:
    return data._storage if type(data) is Tensor else data


def overlap(first: Any, second: Any) -> bool:
    a, b = storage_of(first), storage_of(second)
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return a is b or (are_arrays and np.may_share_memory(a, b) and host_arrays.shares_memory(a, b))


_FEW_PAIRS = 64  # of arrays. More are sorted by address


def may_overlap(first: Any, second: Any) -> bool:
    a, b = storage_of(first), storage_of(second)
    return a is b or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b))


def _are_writable(arrays: Sequence[Any]) -> bool:
    return all(x.flags.writeable for x in map(storage_of, arrays) if isinstance(x, np.ndarray))


def share_nothing(written: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the first arrays can be written, and none has an element in common with any other."""
    every = [*written, *others]
    return are_apart(written, others) or (
        _are_writable(written) and not any(overlap(x, y) for n, x in enumerate(written) for y in every[n + 1 :])
    )


def are_apart(written: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the first arrays can be written, and each lies apart from all the rest."""
    if not _are_writable(written):
        return False
    every = [*written, *others]
    if len(written) * len(every) <= _FEW_PAIRS:
        return not any(may_overlap(x, y) for number, x in enumerate(written) for y in every[number + 1 :])
    spans = [byte_bounds(x) if isinstance(x, np.ndarray) else (-id(x) - 1, -id(x)) for x in map(storage_of, every)]
    end_of_all = end_of_written = -np.inf
    for (start, end), number in sorted(zip(spans, range(len(every)), strict=True)):
        is_written = number < len(written)
        if start < (end_of_all if is_written else end_of_written):
            return False
        end_of_all, end_of_written = max(end_of_all, end), max(end_of_written, end if is_written else -np.inf)
    return True
