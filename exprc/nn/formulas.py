"""This module has the formulas that several layers share."""

import math
from collections.abc import Callable

from exprc import dsl
from exprc.dsl import Expr, stop_gradient

Activation = Callable[[Expr], Expr]


def gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + dsl.erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    return 0.5 * x * (1 + dsl.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def relu(x: Expr) -> Expr:
    return dsl.select(x <= 0, 0, x)  # unlike a maximum, it has no gradient at 0


def silu(x: Expr) -> Expr:
    return x * dsl.sigmoid(x)


def softmax(x: Expr, axis: int = -1) -> Expr:
    weights = dsl.exp(x - stop_gradient(x.max(axis, keepdims=True)))
    return weights / weights.sum(axis, keepdims=True)


def rms_norm(x: Expr, eps: float, axes: int | tuple[int, ...] = -1) -> Expr:
    return x * dsl.rsqrt((x * x).mean(axes, keepdims=True) + eps)


def rotated(x: Expr, cosine: Expr, sine: Expr) -> Expr:
    """Return `x` with each pair of features turned by its angle. Feature i pairs with i + n/2, along the last axis."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return dsl.concat([first * cosine - second * sine, second * cosine + first * sine], -1)
