"""This module checks the sizes and the inputs that layers are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.errors import DTypeError, ShapeError
from exprc.nn.dtypes import is_float
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter


def size(name: str, value: int, least: int = 0) -> int:
    """Return the argument `name` as an int, and refuse anything but a whole number from `least` up."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ShapeError("bad-size", f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def floats(value: Any, weight: Expr | None) -> Expr:
    """Return the input as a float expression that suits `weight`.

    It does not promote a float32 layer to float64, as NumPy's rules would for an int64 or float64 input.
    """
    x = dsl.leaf(value)
    if weight is not None and weight.dtype == np.float64:
        return x.astype(np.float64)
    if not is_float(x.dtype) or (weight is not None and x.dtype == np.float64):
        return x.astype(np.float32)
    return x


def integer_ids(value: Any) -> Expr:
    """Return the input of an embedding as int64, and refuse one that is no integer."""
    ids = dsl.leaf(value)
    if ids.dtype.kind not in "iu":
        raise DTypeError("bad-ids", f"Embedding takes integer ids, not {ids.dtype}.")
    return ids.astype(np.int64)


def features(layer: Module, value: Any, last_axes: tuple[int, ...], weight: Parameter | None) -> Expr:
    """Return the input as `floats` does, and refuse one whose shape does not end in `last_axes`."""
    x = floats(value, weight)
    if x.shape[max(x.ndim - len(last_axes), 0) :] != last_axes:
        wanted = ", ".join(map(str, ("…", *last_axes)))
        raise ShapeError("shape-conflict", f"this {type(layer).__name__} takes shape ({wanted}), not {x.shape}.")
    return x


def sizes_of(name: str, value: int | Sequence[int], count: int, least: int) -> tuple[int, ...]:
    """Return a size for each of an image's `count` lengths, from one number or from that many."""
    each = value if isinstance(value, Sequence) else (value,) * count
    if len(each) != count:
        raise ShapeError("bad-size", f"{name} must be one number or a sequence of {count}, not {value!r}.")
    return tuple([size(name, number, least) for number in each])
