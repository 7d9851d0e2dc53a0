"""This module has the activations, and the feed-forward block around one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import ComputeEngine, Expr
from exprc.errors import ArgumentError, ShapeError
from exprc.nn import formulas
from exprc.nn.layers.basic import Linear
from exprc.nn.layers.checks import floats, size
from exprc.nn.module import Module


class GELU(Module):
    """GELU gives `x · Φ(x)`, where Φ is the normal distribution function: exactly, or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ArgumentError("bad-approximation", f'approximate must be "none" or "tanh", not {approximate!r}.')
        self.approximate = approximate

    def forward(self, x: Any) -> Expr:
        return (formulas.gelu_tanh if self.approximate == "tanh" else formulas.gelu)(floats(x, None))


class ReLU(Module):
    """ReLU gives `max(x, 0)`, with a gradient of 0 at 0."""

    def forward(self, x: Any) -> Expr:
        return formulas.relu(floats(x, None))


class SiLU(Module):
    """SiLU gives `x * sigmoid(x)`."""

    def forward(self, x: Any) -> Expr:
        return formulas.silu(floats(x, None))


class Softmax(Module):
    """Softmax gives `exp(x)`, scaled to sum to 1 along the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Expr:
        return formulas.softmax(self._stable(floats(x, None)), self.dim)


class _Gated(Module):
    """A gated activation takes a gate and values, or one array whose last axis holds the gate and then the values."""

    def _activation(self, gate: Expr) -> Expr:
        raise NotImplementedError

    def forward(self, gate: Any, values: Any = None) -> Expr:
        gate = floats(gate, None)
        if values is None:
            if not gate.ndim or gate.shape[-1] % 2:
                raise ShapeError(
                    "shape-conflict", f"{type(self).__name__} halves the last axis, and cannot halve {gate.shape}."
                )
            half = gate.shape[-1] // 2
            gate, values = gate[..., :half], gate[..., half:]
        return self._activation(gate) * floats(values, None)


class SwiGLU(_Gated):
    """SwiGLU gives `silu(gate) * values`. Those are two arguments, or the halves of one argument's last axis."""

    def _activation(self, gate: Expr) -> Expr:
        return formulas.silu(gate)


class SquaredReLUGLU(_Gated):
    """SquaredReLUGLU gives `relu(gate) ** 2 * values`. Those are two arguments, or the halves of one's last axis."""

    def _activation(self, gate: Expr) -> Expr:
        return formulas.relu(gate) ** 2


class FeedForward(Module):
    """FeedForward gives `linear2(activation(linear1(x)))`. By default it is four times as wide inside, with GELU."""

    def __init__(
        self,
        dim: int,
        hidden_dim: int | None = None,
        activation: Callable[[Any], Any] | None = None,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        hidden_dim = 4 * size("dim", dim) if hidden_dim is None else size("hidden_dim", hidden_dim)
        first_width = 2 * hidden_dim if isinstance(activation, _Gated) else hidden_dim
        self.linear1 = Linear(dim, first_width, bias, dtype=dtype, engine=engine)
        self.activation = GELU() if activation is None else activation
        self.linear2 = Linear(hidden_dim, dim, bias, dtype=dtype, engine=engine)

    def forward(self, x: Any) -> Expr:
        return self.linear2.forward(self.activation(self.linear1(x)))
