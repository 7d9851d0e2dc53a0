"""Which dtype each part of training uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import custom_grad
from exprc.dsl import Expr
from exprc.errors import DTypeError
from exprc.nn.kinds import dtype_of, is_float


@dataclass(frozen=True, init=False)
class PrecisionProfile:
    """Sums and other arithmetic are at least float32 whatever these are.

    `param` stores the parameters. A product's operands are rounded to `compute`, forward and backward, and the input
    of a norm or a softmax to `stable`. `optimizer` stores the optimizer's state.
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
        return cls()

    @classmethod
    def float16(cls) -> PrecisionProfile:
        return cls("float16", "float16")

    @classmethod
    def master_weights(cls) -> PrecisionProfile:
        return cls("float32", "float16")

    @classmethod
    def all_float16(cls) -> PrecisionProfile:
        return cls("float16", "float16", "float16", "float16")

    @classmethod
    def bfloat16(cls) -> PrecisionProfile:
        return cls("bfloat16", "bfloat16")

    @property
    def needs_loss_scaling(self) -> bool:
        """Small gradients would round to zero in float16. bfloat16 has the range of float32."""
        return self.compute == np.float16


def rounded(x: Expr, dtype: np.dtype[Any]) -> Expr:
    return x if x.dtype == dtype and dtype.itemsize >= 4 else x.astype(dtype)


_with_rounded_gradient = custom_grad(lambda x: x, lambda gradient, x: gradient.astype(x.dtype))


def product(left: Expr, right: Expr, profile: PrecisionProfile | None) -> Expr:
    if profile is None:
        return left @ right
    result = rounded(left, profile.compute) @ rounded(right, profile.compute)
    return _with_rounded_gradient(result) if profile.compute.itemsize < 4 else result
