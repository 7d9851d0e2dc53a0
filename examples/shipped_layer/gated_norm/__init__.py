"""A layer that never waits for a compiler."""

import numpy as np

import exprc
from exprc import dsl, nn


@exprc.anchor(exprc.Spec((8, 64)), exprc.Spec((8, 64)))
@exprc.anchor(exprc.Spec((8, 64)))
class GatedNorm(nn.Module):
    """RMSNorm, with a SiLU gate if one is given. Each branch has an anchor."""

    def __init__(self, width: int = 64, *, engine: exprc.ComputeEngine | None = None) -> None:
        self.weight = nn.Parameter(np.ones(width, np.float32), engine=engine)

    def forward(self, x: dsl.Expr, gate: dsl.Expr | None = None) -> dsl.Expr:
        normed = x * dsl.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.weight
        return normed if gate is None else normed * gate * dsl.sigmoid(gate)
