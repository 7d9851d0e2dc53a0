"""Which dtype each part of training uses, and products that round to it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import custom_grad, dsl
from exprc.array.differentiating import with_history
from exprc.array.protocol import Tracer, active, builds, call_back
from exprc.dsl import Expr
from exprc.errors import DTypeError
from exprc.nn.dtypes import dtype_of, is_float
from exprc.nn.optimizers.rounding import wide

_gauge: ContextVar[tuple[Tracer | None, Expr] | None] = ContextVar("gauge", default=None)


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


@builds
def gauged(forward: Callable[[], Any], gauge: Expr) -> Any:
    """Call `forward`, with its float16 products made to report how large the gradients are that they round.

    The backward pass can give nothing out but gradients. So the report is the gradient of `gauge`, a variable with no
    other use: the sum, over the products, of the largest finite element before rounding.
    """
    token = _gauge.set((active.get(), gauge))
    try:
        return call_back(forward)
    finally:
        _gauge.reset(token)


@builds
def _gauge_for(result: Expr) -> Expr | None:
    """None for a product that no gradient passes through, where a gauge would make the backward pass longer."""
    if (current := _gauge.get()) is None or current[0] is not active.get():
        return None
    return dsl.leaf(current[1]) if result.size and result._node in with_history([result._node]) else None


def _rounded_gradient(gradient: Expr, x: Expr, gauge: Expr | None) -> tuple[Expr, Expr | None]:
    if gauge is None:
        return gradient.astype(x.dtype), None
    size = abs(wide(gradient))
    return gradient.astype(x.dtype), dsl.select(dsl.isfinite(size), size, 0).max()


_with_rounded_gradient = custom_grad(lambda x, gauge: x, _rounded_gradient)


def product(left: Expr, right: Expr, profile: PrecisionProfile | None) -> Expr:
    if profile is None:
        return left @ right
    result = rounded(left, profile.compute) @ rounded(right, profile.compute)
    if profile.compute.itemsize >= 4:
        return result
    return dsl.leaf(_with_rounded_gradient(result, _gauge_for(result) if profile.needs_loss_scaling else None))
