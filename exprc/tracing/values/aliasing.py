"""Tests whether real arrays and tensors share memory, which decides whether a write to one shows in another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from exprc.engines import host_arrays
from exprc.engines.tensor import Tensor

# Up to this many pairs of arrays are compared one by one. For more, it is quicker to sort the arrays by address.
_FEW_PAIRS = 64


def storage_of(data: Any) -> Any:
    """Return the buffer that holds the elements: a tensor's storage, or the array itself."""
    return data._storage if type(data) is Tensor else data


def overlap(first: Any, second: Any) -> bool:
    """Return whether the two have an element in common."""
    a, b = storage_of(first), storage_of(second)
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return a is b or (are_arrays and np.may_share_memory(a, b) and host_arrays.shares_memory(a, b))


def may_overlap(first: Any, second: Any) -> bool:
    """Return whether the two span a common address, as `x[::2]` and `x[1::2]` do with no element in common."""
    a, b = storage_of(first), storage_of(second)
    return a is b or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b))


def _are_writable(arrays: Sequence[Any]) -> bool:
    return all(storage.flags.writeable for storage in map(storage_of, arrays) if isinstance(storage, np.ndarray))


def share_nothing(written: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether each written array is writable, and has no element in common with any other array."""
    arrays = [*written, *others]
    if are_apart(written, others):
        return True
    return _are_writable(written) and not _any_pair(overlap, written, arrays)


def are_apart(written: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether each written array is writable, and spans no address that another array spans."""
    if not _are_writable(written):
        return False
    arrays = [*written, *others]
    if len(written) * len(arrays) <= _FEW_PAIRS:
        return not _any_pair(may_overlap, written, arrays)
    # A device's buffer has no address here. It gets a negative span of its own, which only the same buffer meets.
    spans = [
        byte_bounds(storage) if isinstance(storage, np.ndarray) else (-id(storage) - 1, -id(storage))
        for storage in map(storage_of, arrays)
    ]
    end_of_all = end_of_written = -np.inf
    for (start, end), position in sorted(zip(spans, range(len(arrays)), strict=True)):
        is_written = position < len(written)
        if start < (end_of_all if is_written else end_of_written):
            return False
        end_of_all = max(end_of_all, end)
        if is_written:
            end_of_written = max(end_of_written, end)
    return True


def _any_pair(test: Callable[[Any, Any], bool], written: Sequence[Any], arrays: Sequence[Any]) -> bool:
    """Return whether the test holds for a written array and a later one of `arrays`, which start with the written."""
    for position, array in enumerate(written):
        for other in arrays[position + 1 :]:
            if test(array, other):
                return True
    return False
