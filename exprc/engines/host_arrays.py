"""These functions tell where a NumPy array's memory lies, what it overlaps, and whether it can be written."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import ArgumentError

# NumPy's exact overlap test can take exponential time. Past this effort we assume that arrays overlap.
OVERLAP_EFFORT = 10_000


def start_of(array: NDArray[Any]) -> int:
    """Return the address of the array's first element."""
    return int(array.__array_interface__["data"][0])


def shares_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether two arrays share an element, or may do so and are too hard to tell."""
    try:
        return np.shares_memory(first, second, max_work=OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def distance(first: NDArray[Any], second: NDArray[Any]) -> int | None:
    """Return the bytes from the start of `first` to that of `second`, or None if they share no element."""
    return start_of(second) - start_of(first) if shares_memory(first, second) else None


def check_writable(array: NDArray[Any]) -> None:
    """Raise an error if the array is read-only, or if its own elements may overlap, as those of a broadcast do."""
    if not array.flags.writeable:
        raise ArgumentError("read-only-output", f"the array of shape {array.shape} to write into is read-only.")
    if not array.size:
        return
    reach = array.itemsize  # This many bytes are spanned by the axes with smaller strides.
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            raise ArgumentError(
                "outputs-overlap", f"elements of the array to write into share memory: its strides are {array.strides}."
            )
        reach += stride * (length - 1)
