"""Ways to tell a model where in a sequence it is. `positions` are integers, by default from 0 along axis -2."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import ComputeEngine, InitSpec, dsl
from exprc.dsl import Expr
from exprc.errors import LimitError, ShapeError
from exprc.nn import formulas
from exprc.nn.layers.basic import Embedding
from exprc.nn.layers.checks import features, floats, size
from exprc.nn.module import Module
from exprc.nn.parameter import new_parameter


def _positions(x: Expr, given: Any) -> Expr:
    if x.ndim < 2:
        raise ShapeError("shape-conflict", f"a sequence has shape (…, time, features), not {x.shape}.")
    return dsl.arange(x.shape[-2]) if given is None else dsl.leaf(given)


def _angles(x: Expr, positions: Any, pairs: Expr, base: float, dim: int) -> Expr:
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    return _positions(x, positions).astype(dtype)[..., None] / base ** (pairs.astype(dtype) * 2 / float(dim))


class LearnedPositions(Embedding):
    """Adds a learned vector for each position below `max_length`."""

    def __init__(
        self, max_length: int, dim: int, *, dtype: DTypeLike = np.float32, engine: ComputeEngine | None = None
    ) -> None:
        self.num_embeddings, self.embedding_dim = size("max_length", max_length), size("dim", dim)
        self.weight = new_parameter((max_length, dim), InitSpec.normal(0, 0.02), engine, dtype)

    def forward(self, x: Any, positions: Any = None) -> Expr:
        x = features(self, x, (self.embedding_dim,), self.weight)
        if positions is not None:
            return dsl.leaf(x) + super().forward(positions)
        if (length := len(_positions(x, None))) > self.num_embeddings:
            raise LimitError("context-limit", f"{length} positions are past the limit of {self.num_embeddings}.")
        return dsl.leaf(x) + self.weight[:length]


class SinusoidalPositions(Module):
    """Adds the sine of `position / base ** (2i / dim)` to feature 2i, and its cosine to feature 2i + 1."""

    def __init__(self, base: float = 10000.0) -> None:
        self.base = float(base)

    def forward(self, x: Any, positions: Any = None) -> Expr:
        inputs = floats(x, None)
        places = dsl.arange(dim := (0, *inputs.shape)[-1])
        angles = _angles(inputs, positions, places >> 1, self.base, dim)
        return inputs + dsl.select(places & 1, dsl.cos(angles), dsl.sin(angles)).astype(inputs.dtype)


class RotaryPositions(Module):
    """Turns features i and i + dim/2 by `position / base ** (2i / dim)`. Attention takes it as `positions`."""

    def __init__(self, base: float = 10000.0) -> None:
        self.base = float(base)

    def forward(self, x: Any, positions: Any = None) -> Expr:
        x = floats(x, None)
        if (dim := (1, *x.shape)[-1]) % 2:
            raise ShapeError("shape-conflict", f"rotary positions turn pairs of features, which {x.shape} lacks.")
        return formulas.rotated(x, _angles(x, positions, dsl.arange(dim // 2), self.base, dim))


class ALiBi(Module):
    """Lowers each head's scores in proportion to the distance from query to key. Attention takes it as `positions`."""

    def forward(self, scores: Any) -> Expr:
        """`scores` are (…, heads, queries, keys), and the last query is at the last key."""
        given = floats(scores, None)
        if given.ndim < 3:
            raise ShapeError("shape-conflict", f"ALiBi takes shape (…, heads, queries, keys), not {given.shape}.")
        return self._biased(given, dsl.arange(heads := given.shape[-3]), heads)

    def _biased(self, scores: Expr, head: Expr, heads: int) -> Expr:
        """Slopes fall geometrically to 2⁻⁸ over a power of two of heads. Any others take the values between."""
        dtype, whole = np.float64 if scores.dtype == np.float64 else np.float32, 1 << max(heads, 1).bit_length() - 1
        ranks = dsl.select(head < whole, 2 * head + 2, 2 * (head - whole) + 1).astype(dtype)
        return scores - dsl.exp2(ranks * (-4 / whole))[..., None, None] * abs(distances(*scores.shape[-2:])).astype(
            dtype
        )


def distances(queries: int, keys: int) -> Expr:
    """From each key on to each query, where the last query is at the last key."""
    return (dsl.arange(queries) + (keys - queries))[:, None] - dsl.arange(keys)
