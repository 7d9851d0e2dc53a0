"""This module tells what kind of number a dtype holds. NumPy itself takes the floats of `ml_dtypes` for raw bytes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl


def is_float(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype that exprc supports is a float type."""
    return dtype.kind not in "biuc"


def dtype_of(description: DTypeLike) -> np.dtype[Any]:
    """Return the dtype that is described, and refuse one that exprc does not support."""
    return dsl.zeros((), description).dtype


def is_narrow(x: Any) -> bool:
    """Return whether an array or an expression has fewer than 32 bits an element."""
    return bool(x.dtype.itemsize < 4)


def wide(x: Any) -> dsl.Expr:
    """Return a narrow `x` as float32, and any other as it is. This is a promotion, so it does not round `x` first."""
    return dsl.leaf(x) * np.float32(1) if is_narrow(x) else dsl.leaf(x)
