"""The formulas that layers share."""

import math
from collections.abc import Callable

from exprc import dsl
from exprc.dsl import Expr

Activation = Callable[[Expr], Expr]


def gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + dsl.erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    return 0.5 * x * (1 + dsl.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def relu(x: Expr) -> Expr:
    return dsl.max(x, 0)


def silu(x: Expr) -> Expr:
    return x * dsl.sigmoid(x)


def softmax(x: Expr) -> Expr:
    weights = dsl.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(queries: Expr, keys: Expr, values: Expr, visible: Expr, scale: float) -> Expr:
    """Operands are (…, time, features). `visible` says which keys each query sees."""
    return softmax(dsl.select(visible, queries @ keys.mT * scale, -math.inf)) @ values
