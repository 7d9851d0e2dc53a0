"""This module has the layers that tell a model where in a sequence each item is.

Their argument `positions` has integers, which by default count from 0 along axis -2.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec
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
    """Return `position / base ** (2 * pair / dim)`, for each position and each of the numbers in `pairs`."""
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    return _positions(x, positions).astype(dtype)[..., None] / base ** (pairs.astype(dtype) * 2 / float(dim))


class LearnedPositions(Embedding):
    """LearnedPositions adds a learned vector for each position below `max_length`."""

    def __init__(
        self, max_length: int, dim: int, *, dtype: DTypeLike = np.float32, engine: ComputeEngine | None = None
    ) -> None:
        self.num_embeddings, self.embedding_dim = size("max_length", max_length), size("dim", dim)
        self.weight = new_parameter((max_length, dim), InitSpec.normal(0, 0.02), engine, dtype)

    def forward(self, x: Any, positions: Any = None) -> Expr:
        x = features(self, x, (self.embedding_dim,), self.weight)
        if positions is not None:
            return dsl.leaf(x) + super().forward(positions)
        length = len(_positions(x, None))
        if length > self.num_embeddings:
            raise LimitError("context-limit", f"{length} positions are past the limit of {self.num_embeddings}.")
        return dsl.leaf(x) + self.weight[:length]


class SinusoidalPositions(Module):
    """SinusoidalPositions adds `sin(position / base ** (2i / dim))` to feature 2i, and the cosine to feature 2i + 1."""

    def __init__(self, base: float = 10000.0) -> None:
        self.base = float(base)

    def forward(self, x: Any, positions: Any = None) -> Expr:
        inputs = floats(x, None)
        dim = inputs.shape[-1] if inputs.ndim else 0  # `_angles` refuses an input without axes
        places = dsl.arange(dim)
        angles = _angles(inputs, positions, places >> 1, self.base, dim)
        return inputs + dsl.select(places & 1, dsl.cos(angles), dsl.sin(angles)).astype(inputs.dtype)


class RotaryPositions(Module):
    """RotaryPositions turns features i and i + dim/2 by the angle `position / base ** (2i / dim)`.

    An attention layer takes it as `positions`.
    """

    def __init__(self, base: float = 10000.0) -> None:
        self.base = float(base)

    def forward(self, x: Any, positions: Any = None) -> Expr:
        x = floats(x, None)
        dim = x.shape[-1] if x.ndim else 1
        if dim % 2:
            raise ShapeError("shape-conflict", f"rotary positions turn pairs of features, which {x.shape} lacks.")
        angles = _angles(x, positions, dsl.arange(dim // 2), self.base, dim)
        return formulas.rotated(x, dsl.cos(angles), dsl.sin(angles))


class ALiBi(Module):
    """ALiBi lowers each head's scores in proportion to the distance from query to key.

    An attention layer takes it as `positions`.
    """

    def forward(self, scores: Any) -> Expr:
        """Return the lowered `scores`, of shape (…, heads, queries, keys). The last query is at the last key."""
        given = floats(scores, None)
        if given.ndim < 3:
            raise ShapeError("shape-conflict", f"ALiBi takes shape (…, heads, queries, keys), not {given.shape}.")
        heads = given.shape[-3]
        return with_alibi(given, dsl.arange(heads), heads)


def with_alibi(scores: Expr, head: Expr, heads: int) -> Expr:
    """Return the scores with ALiBi's bias, where `head` numbers the heads along the axes before the queries.

    The slopes fall geometrically to 2⁻⁸ over a power of two of heads. Any further heads take the values between.
    """
    dtype = np.float64 if scores.dtype == np.float64 else np.float32
    power_of_two = 1 << (max(heads, 1).bit_length() - 1)
    ranks = dsl.select(head < power_of_two, 2 * head + 2, 2 * (head - power_of_two) + 1).astype(dtype)
    slopes = dsl.exp2(ranks * (-4 / power_of_two))[..., None, None]
    return scores - slopes * abs(distances(*scores.shape[-2:])).astype(dtype)


def distances(queries: int, keys: int) -> Expr:
    """Return how far each key lies behind each query, as (queries, keys). The last query is at the last key."""
    return (dsl.arange(queries) + (keys - queries))[:, None] - dsl.arange(keys)
