"""What every backend needs to know of NumPy arrays' memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import ArgumentError

# NumPy's exact overlap test can take exponential time. Past this effort we assume that arrays overlap.
OVERLAP_EFFORT = 10_000


def start_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def shares_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(first, second, max_work=OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def distance(first: NDArray[Any], second: NDArray[Any]) -> int | None:
    return start_of(second) - start_of(first) if shares_memory(first, second) else None


def check_writable(array: NDArray[Any]) -> None:
    if not array.flags.writeable:
        raise ArgumentError("read-only-output", f"the array of shape {array.shape} to write into is read-only.")
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)) * bool(array.size):
        if length > 1 and stride < reach:
            raise ArgumentError(
                "outputs-overlap", f"elements of the array to write into share memory: its strides are {array.strides}."
            )
        reach += stride * (length - 1)
