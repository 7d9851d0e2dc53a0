"""Activations, and the feed-forward block around one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import ComputeEngine
from exprc.dsl import Expr
from exprc.errors import ArgumentError, ShapeError
from exprc.nn import formulas
from exprc.nn.layers.basic import Linear
from exprc.nn.layers.checks import floats, size
from exprc.nn.module import Module


class GELU(Module):
    """`x · Φ(x)`, exactly or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ArgumentError("bad-approximation", f'approximate must be "none" or "tanh", not {approximate!r}.')
        self.approximate = approximate

    def forward(self, x: Any) -> Expr:
        return (formulas.gelu_tanh if self.approximate == "tanh" else formulas.gelu)(floats(x, None))


class ReLU(Module):
    def forward(self, x: Any) -> Expr:
        return formulas.relu(floats(x, None))


class SiLU(Module):
    def forward(self, x: Any) -> Expr:
        return formulas.silu(floats(x, None))


class Softmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Expr:
        return formulas.softmax(self._stable(floats(x, None)), self.dim)


class _Gated(Module):
    """Takes a gate and values, or one array whose last axis holds the gate and then the values."""

    _activation: Callable[[Expr], Expr]

    def forward(self, gate: Any, values: Any = None) -> Expr:
        gate = floats(gate, None)
        if values is None:
            if not gate.ndim or gate.shape[-1] % 2:
                raise ShapeError(
                    "shape-conflict", f"{type(self).__name__} halves the last axis, and cannot halve {gate.shape}."
                )
            gate, values = gate[..., : gate.shape[-1] // 2], gate[..., gate.shape[-1] // 2 :]
        return type(self)._activation(gate) * floats(values, None)


class SwiGLU(_Gated):
    """`silu(gate) * values`, which are two arguments or the halves of the last axis."""

    _activation = staticmethod(formulas.silu)


class SquaredReLUGLU(_Gated):
    """`relu(gate) ** 2 * values`, which are two arguments or the halves of the last axis."""

    _activation = staticmethod(lambda x: formulas.relu(x) ** 2)


class FeedForward(Module):
    """`linear2(activation(linear1(x)))`. By default it is four times as wide inside, and uses GELU."""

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
        self.linear1 = Linear(dim, hidden_dim * (1 + isinstance(activation, _Gated)), bias, dtype=dtype, engine=engine)
        self.activation = GELU() if activation is None else activation
        self.linear2 = Linear(hidden_dim, dim, bias, dtype=dtype, engine=engine)

    def forward(self, x: Any) -> Expr:
        return self.linear2.forward(self.activation(self.linear1(x)))
