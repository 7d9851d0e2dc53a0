"""Checks the integers, axes and shapes that users pass. Each `name` is what an error message calls the value."""

import operator
from typing import Any

import numpy as np

from exprc.errors import AxisError, DTypeError, ShapeError
from exprc.ir.graph.tensor_types import Shape
from exprc.support.symbolic import Size


def integer(value: Any, name: str) -> int:
    if type(value) is Size and isinstance(value, int):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError("not-an-integer", f"{name} must be an integer, not {type(value).__name__}.") from None


def at_least(least: int, value: Any, name: str) -> int:
    number = integer(value, name)
    if number < least:
        raise ShapeError("bad-length", f"{name} must be at least {least}, not {number}.")
    return number


def integers(values: Any, name: str) -> tuple[int, ...]:
    """Return a tuple of integers, given one integer, a sequence of them, or the `*args` that hold either."""
    if isinstance(values, tuple) and len(values) == 1:
        (values,) = values
    is_sequence = isinstance(values, tuple | list | range) or (isinstance(values, np.ndarray) and values.ndim > 0)
    return tuple([integer(value, name) for value in (values if is_sequence else (values,))])


def shape_of(lengths: Any) -> Shape:
    shape = integers(lengths, "a length")
    if any(length < 0 for length in shape):
        raise ShapeError("bad-length", f"shape {shape} has a negative length.")
    return shape


def axis_of(axis: Any, rank: int) -> int:
    """Return the axis as a number from 0. A negative one counts from the end."""
    number = integer(axis, "an axis")
    if not -rank <= number < rank:
        raise AxisError("bad-axis", f"axis {number} is out of range for an array of {rank} axes.")
    return number % rank


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """Return one axis or several as numbers from 0, in the order given."""
    numbers = tuple([axis_of(axis, rank) for axis in integers(axes, "an axis")])
    if len(set(numbers)) != len(numbers):
        raise ShapeError("bad-axis", f"axes {axes} name an axis twice.")
    return numbers
