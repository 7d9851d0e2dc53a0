"""This module defines which dtype each part of training uses, and the matrix product that rounds to it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import Expr, round_gradient
from exprc.errors import DTypeError
from exprc.nn.dtypes import dtype_of, is_float


@dataclass(frozen=True, init=False)
class PrecisionProfile:
    """A PrecisionProfile names the dtypes of training. Sums and other arithmetic are at least float32 in any profile.

    `param` stores the parameters. A product's operands are rounded to `compute`, forward and backward, and the input of
    a norm or a softmax to `stable`. `optimizer` stores the optimizer's state.
    """

    param: np.dtype[Any]
    compute: np.dtype[Any]
    stable: np.dtype[Any]
    optimizer: np.dtype[Any]

    def __init__(
        self,
        param: DTypeLike = "float32",
        compute: DTypeLike = "float32",
        stable: DTypeLike = "float32",
        optimizer: DTypeLike = "float32",
    ) -> None:
        for name, given in {"param": param, "compute": compute, "stable": stable, "optimizer": optimizer}.items():
            dtype = dtype_of(given)
            if not is_float(dtype) or dtype.itemsize == 1:
                raise DTypeError("unsupported-dtype", f"{name} must be a float type of 16 bits or more, not {dtype}.")
            object.__setattr__(self, name, dtype)

    @classmethod
    def float32(cls) -> PrecisionProfile:
        """Return the profile in which everything is float32."""
        return cls()

    @classmethod
    def float16(cls) -> PrecisionProfile:
        """Return the profile with float16 parameters and products, and float32 for the rest."""
        return cls("float16", "float16")

    @classmethod
    def master_weights(cls) -> PrecisionProfile:
        """Return the profile with float16 products, and float32 for the parameters and the rest."""
        return cls("float32", "float16")

    @classmethod
    def all_float16(cls) -> PrecisionProfile:
        """Return the profile in which all four types are float16."""
        return cls("float16", "float16", "float16", "float16")

    @classmethod
    def bfloat16(cls) -> PrecisionProfile:
        """Return the profile with bfloat16 parameters and products, and float32 for the rest."""
        return cls("bfloat16", "bfloat16")

    @property
    def needs_loss_scaling(self) -> bool:
        """This is true for float16 products, which round small gradients to zero. bfloat16 has float32's range."""
        return self.compute == np.float16


def rounded(x: Expr, dtype: np.dtype[Any]) -> Expr:
    """Return `x` rounded to `dtype`. An `x` that is narrow already is rounded too, since it is computed in float32."""
    return x if x.dtype == dtype and dtype.itemsize >= 4 else x.astype(dtype)


def product(
    left: Expr, right: Expr, profile: PrecisionProfile | None, multiply: Callable[[Expr, Expr], Expr] = operator.matmul
) -> Expr:
    """Multiply, with the operands and the result's gradient rounded to the profile's `compute` type."""
    if profile is None:
        return multiply(left, right)
    result = multiply(rounded(left, profile.compute), rounded(right, profile.compute))
    if profile.compute.itemsize >= 4:
        return result
    return round_gradient(result, profile.needs_loss_scaling)
