"""This module lets an optimizer keep values in 16 bits without losing the small changes that it makes to them."""

from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.nn.dtypes import is_narrow, wide

# In float16 most remainders would be subnormal. Times this, that of the largest float16 still fits.
_FLOAT16_GAIN = 2.0**11
LARGEST_FLOAT16 = 65504.0
_GOLDEN_STEP = 40503  # 2**16 over the golden ratio, whose multiples spread the most evenly


def remainder_of(weight: Expr, rounded_to: np.dtype[Any], kept_in: np.dtype[Any]) -> Expr:
    """Return the remainder, which is what the weight loses when it is rounded, in the form that `restored` takes."""
    lost = dsl.select(dsl.isfinite(weight), weight - wide(weight.astype(rounded_to)), 0)
    return (lost * _FLOAT16_GAIN).clip(-LARGEST_FLOAT16, LARGEST_FLOAT16) if kept_in == np.float16 else lost


def restored(parameter: Expr, remainder: Expr) -> Expr:
    """Return the weight from before it was rounded.

    A remainder that would not round away belongs to a weight that the user has since overwritten, and is dropped.
    """
    weight = wide(parameter)
    lost = wide(remainder) * (1 / _FLOAT16_GAIN if remainder.dtype == np.float16 else 1)
    # A narrow remainder is rounded too, perhaps up to a tie, which is no sign that the weight was overwritten.
    tested = weight + (lost * (1 - 2**-8) if is_narrow(remainder) else lost)
    return weight + dsl.select(tested.astype(parameter.dtype) == parameter, lost, 0)


def dithered(x: Expr, dtype: np.dtype[Any], steps: Expr) -> Expr:
    """Return one of the two neighbours of `x` in a narrow type, the nearer more often, so that it is right on average.

    Always taking the nearer would stall a moving average, whose change in one step is below that type's precision. The
    choice follows from the count of steps, so a run can be repeated and resumed.
    """
    if dtype.itemsize >= 4:
        return x
    threshold = ((steps.astype(np.uint32) * _GOLDEN_STEP + 2**15) & 0xFFFF).astype(np.float32) * 2.0**-16
    nearer = wide(x.astype(dtype))
    # The stride is from 5/8 to 5/4 of the gap to a neighbour, so it rounds to that. nextafter would cost far more.
    epsilon, smallest = (2.0**-10, 2.0**-24) if dtype == np.float16 else (2.0**-7, 2.0**-133)
    stride = dsl.max(abs(nearer) * (epsilon * 5 / 8), smallest)
    farther = wide((nearer + dsl.select(x > nearer, stride, -stride)).astype(dtype))
    return dsl.select(abs(x - nearer) > threshold * abs(farther - nearer), farther, nearer)
