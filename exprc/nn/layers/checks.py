"""Checks what layers are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.errors import ShapeError
from exprc.nn.dtypes import is_float
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter


def size(name: str, value: int, least: int = 0) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ShapeError("bad-size", f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def floats(value: Any, weight: Expr | None) -> Expr:
    """The input in a type that does not promote the layer to float64, as NumPy's rules would for int64 or float64."""
    x = dsl.leaf(value)
    if weight is not None and weight.dtype == np.float64:
        return x.astype(np.float64)
    if not is_float(x.dtype) or (weight is not None and x.dtype == np.float64):
        return x.astype(np.float32)
    return x


def features(layer: Module, value: Any, last_axes: tuple[int, ...], weight: Parameter | None) -> Expr:
    x = floats(value, weight)
    if x.shape[max(x.ndim - len(last_axes), 0) :] != last_axes:
        wanted = ", ".join(map(str, ("…", *last_axes)))
        raise ShapeError("shape-conflict", f"this {type(layer).__name__} takes shape ({wanted}), not {x.shape}.")
    return x


def pair(name: str, value: int | Sequence[int], least: int) -> tuple[int, int]:
    """For an image's rows and columns."""
    both = value if isinstance(value, Sequence) else (value, value)
    if len(both) != 2:
        raise ShapeError("bad-size", f"{name} must be one number or two, not {value!r}.")
    return size(name, both[0], least), size(name, both[1], least)
