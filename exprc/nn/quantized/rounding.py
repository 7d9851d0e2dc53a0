"""This module rounds groups of weights to small integers, on the host, so that every engine gets the same ones.

Each function takes float32 weights whose second last axis runs through a group. It chooses the codes against the
scale as it is stored, in bfloat16, so rounding the scale costs nothing. That type also has float32's range.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

REFINEMENTS = 2  # A line is fitted to a group's 4-bit codes so many times.


class Rounded(NamedTuple):
    """A weight is its code times its group's scale, plus its group's minimum if there are any."""

    codes: NDArray[Any]
    scales: NDArray[Any]
    minimums: NDArray[Any] | None = None


def to_int8(groups: NDArray[np.float32]) -> Rounded:
    """Return codes from -127 to 127, with the largest weight of each group at one end."""
    # This factor is one step of bfloat16, so rounding leaves no scale too small for the largest weight.
    scales = _stored(abs(groups).max(-2, keepdims=True) * np.float32((1 + 2**-8) / 127))
    return Rounded(_codes(groups, scales, -127, 127).astype(np.int8), scales)


def to_int4(groups: NDArray[np.float32]) -> Rounded:
    """Return codes from 0 to 15, two to a byte with the earlier one in its lower half.

    The 16 levels start evenly spread from the group's least weight to its greatest. Least squares then move them.
    """
    least, greatest = groups.min(-2, keepdims=True), groups.max(-2, keepdims=True)
    mean = groups.mean(-2, keepdims=True)
    scales, minimums = _stored((greatest - least) / 15), _stored(least)
    for _ in range(REFINEMENTS):
        codes = _codes(groups - minimums, scales, 0, 15)
        mean_code = codes.mean(-2, keepdims=True)
        codes -= mean_code
        scales = _stored(_ratio(_dot(codes, groups), _dot(codes, codes)))
        minimums = _stored(mean - scales * mean_code)
    halves = _codes(groups - minimums, scales, 0, 15).astype(np.uint8)
    return Rounded(halves[..., ::2, :] + halves[..., 1::2, :] * 16, scales, minimums)


def _codes(weights: NDArray[np.float32], scales: NDArray[np.float32], least: int, greatest: int) -> NDArray[np.float32]:
    codes = _ratio(weights, scales)
    return np.clip(np.rint(codes, out=codes), least, greatest, out=codes)


def _dot(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray((first * second).sum(-2, keepdims=True))


def _ratio(dividend: NDArray[np.float32], divisor: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the quotients, with 0 where the divisor is 0, as it is in a group of equal weights."""
    return np.asarray(dividend / np.where(divisor == 0, np.float32(np.inf), divisor), np.float32)


def _stored(numbers: NDArray[Any]) -> NDArray[np.float32]:
    """Return the nearest numbers that bfloat16 holds."""
    import ml_dtypes

    return numbers.astype(ml_dtypes.bfloat16).astype(np.float32)
