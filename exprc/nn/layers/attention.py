"""This module has the attention layers. Their sequences have shape (…, time, features).

Inside them, each head's sequence is on the axes (…, KV heads, group, time, features), where a *group* is the query
heads that share one head of keys and values. Keys and values have length 1 along the group.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.errors import DTypeError, ShapeError
from exprc.nn import formulas
from exprc.nn.dtypes import is_float
from exprc.nn.layers.basic import Linear
from exprc.nn.layers.checks import features, floats, size
from exprc.nn.layers.positions import ALiBi, RotaryPositions, distances, with_alibi
from exprc.nn.module import Module, precision_of
from exprc.nn.parameter import new_parameter
from exprc.nn.precision import product


class _Projections(Module):
    """This base class projects a sequence to heads, and the heads back to a sequence.

    The weights are named as in PyTorch's `MultiheadAttention`. `in_proj_weight` has the rows of the queries, then those
    of the keys, and then those of the values.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None,
        bias: bool,
        dtype: DTypeLike,
        engine: ComputeEngine | None,
    ) -> None:
        self.embed_dim, self.num_heads = size("embed_dim", embed_dim, 1), size("num_heads", num_heads, 1)
        self.num_kv_heads = num_heads if num_kv_heads is None else size("num_kv_heads", num_kv_heads, 1)
        if embed_dim % num_heads or num_heads % self.num_kv_heads:
            raise ShapeError(
                "bad-size",
                f"{num_heads} heads must divide {embed_dim} and be a multiple of {self.num_kv_heads} KV heads.",
            )
        self.head_dim = embed_dim // num_heads
        rows = embed_dim + 2 * self.num_kv_heads * self.head_dim
        bound = math.sqrt(6 / (rows + embed_dim))
        self.in_proj_weight = new_parameter((rows, embed_dim), InitSpec.uniform(-bound, bound), engine, dtype)
        self.in_proj_bias = new_parameter((rows,), InitSpec.zero(), engine, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype, engine=engine)
        if self.out_proj.bias is not None:
            self.out_proj.bias.data.engine.zero(self.out_proj.bias.data)

    def _projected(self, x: Any, rows: slice) -> Expr:
        """Return `x` projected by these rows of `in_proj_weight`."""
        x = features(self, x, (self.embed_dim,), self.in_proj_weight)
        if x.ndim < 2 or not x.shape[-2]:
            raise ShapeError(
                "shape-conflict", f"attention takes shape (…, time, features) with time from 1 up, not {x.shape}."
            )
        result = product(x, self.in_proj_weight[rows].T, precision_of(self))
        return result if self.in_proj_bias is None else result + self.in_proj_bias[rows]

    def _heads(self, x: Any, context: Any = None) -> tuple[Expr, Expr, Expr]:
        """Return the heads' queries from `x`, and their keys and values from `context`, or else from `x` too."""
        if context is None:
            whole = self._projected(x, slice(None))
            queries, keys_and_values = whole[..., : self.embed_dim], whole[..., self.embed_dim :]
        else:
            queries = self._projected(x, slice(self.embed_dim))
            keys_and_values = self._projected(context, slice(self.embed_dim, None))
        group = self.num_heads // self.num_kv_heads
        queries = queries.reshape(*queries.shape[:-1], self.num_kv_heads, group, self.head_dim)
        keys_and_values = keys_and_values.reshape(*keys_and_values.shape[:-1], 2, self.num_kv_heads, self.head_dim)
        keys, values = keys_and_values[..., 0, :, None, :], keys_and_values[..., 1, :, None, :]
        return _heads_first(queries), _heads_first(keys), _heads_first(values)

    def _output(self, mixed: Expr) -> Expr:
        """Join the heads' results into one sequence, and project it."""
        rank = mixed.ndim
        joined = mixed.transpose(*range(rank - 4), rank - 2, rank - 4, rank - 3, rank - 1)
        return self.out_proj.forward(joined.reshape(*joined.shape[:-3], self.embed_dim))


def _heads_first(x: Expr) -> Expr:
    """Move (…, time, KV heads, group, features) to (…, KV heads, group, time, features)."""
    return x.transpose(*range(x.ndim - 4), x.ndim - 3, x.ndim - 2, x.ndim - 4, x.ndim - 1)


class SelfAttention(_Projections):
    """SelfAttention is softmax attention. With fewer `num_kv_heads`, neighbouring heads share keys and values.

    `positions` is a `RotaryPositions` or an `ALiBi`. `key_padding_mask`, of shape (…, keys), is true at keys to ignore.
    `attn_mask`, of shape (queries, keys) or (…, queries, keys) for each sample, is true at pairs to ignore, or has
    floats to add. A query that sees no key attends to nothing, and so mixes no value.
    """

    _is_causal = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        bias: bool = True,
        positions: RotaryPositions | ALiBi | None = None,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, num_kv_heads, bias, dtype, engine)
        if not isinstance(positions, RotaryPositions | ALiBi | None):
            raise DTypeError(
                "bad-positions", f"positions must be nn.RotaryPositions() or nn.ALiBi(), not {positions!r}."
            )
        self.positions = positions

    def forward(self, x: Any, key_padding_mask: Any = None, attn_mask: Any = None) -> Expr:
        return self._attend(*self._heads(x), key_padding_mask, attn_mask)

    def _attend(self, queries: Expr, keys: Expr, values: Expr, key_padding_mask: Any, attn_mask: Any) -> Expr:
        if isinstance(self.positions, RotaryPositions):
            queries, keys = self.positions(queries), self.positions(keys)
        scores = queries @ keys.mT * self.head_dim**-0.5
        if isinstance(self.positions, ALiBi):
            scores = with_alibi(scores, dsl.arange(self.num_heads).reshape(scores.shape[-4:-2]), self.num_heads)
        if attn_mask is not None:
            scores = _masked(scores, dsl.leaf(attn_mask)[..., None, None, :, :])
        if key_padding_mask is not None:
            scores = _masked(scores, dsl.leaf(key_padding_mask)[..., None, None, None, :])
        if self._is_causal:
            scores = _masked(scores, distances(*scores.shape[-2:]) < 0)
        scores = self._stable(scores)
        mixed = formulas.softmax(scores) @ values
        if attn_mask is not None or key_padding_mask is not None:  # only these can hide every key from a query
            mixed = dsl.select(scores.max(-1, keepdims=True) == -math.inf, 0, mixed)
        return self._output(mixed)


def _masked(scores: Expr, mask: Expr) -> Expr:
    """Return the scores with a float mask added, or with minus infinity where a boolean mask is true."""
    if mask.dtype.kind in "iu":  # elsewhere a 1 often means the opposite
        raise DTypeError("dtype-conflict", f"a mask is true where to ignore, or floats to add, and not {mask.dtype}.")
    masked = scores + floats(mask, scores) if is_float(mask.dtype) else dsl.select(mask, -math.inf, scores)
    if masked.shape != scores.shape:
        raise ShapeError("shape-conflict", "a mask has more samples than the input. The heads share one mask.")
    return masked


class CausalAttention(SelfAttention):
    """CausalAttention is self-attention in which no position sees a later one."""

    _is_causal = True


class CrossAttention(SelfAttention):
    """CrossAttention takes its queries from `x`, and its keys and values from `context`."""

    def forward(self, x: Any, context: Any, key_padding_mask: Any = None, attn_mask: Any = None) -> Expr:  # type: ignore[override]
        return self._attend(*self._heads(x, dsl.leaf(context)), key_padding_mask, attn_mask)


class LinearAttention(_Projections):
    """LinearAttention is causal attention in linear time.

    It gives `Σ v (k·q) / (Σ k·q + 1e-4)`, where q and k have passed through RMSNorm, rotary positions and ReLU.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, num_kv_heads, bias, dtype, engine)
        self.positions = RotaryPositions()

    def forward(self, x: Any, boundary: Any = None) -> Expr:
        """Attend within each document, as if it were alone. `boundary`, (…, time), is non-zero where one starts."""
        starts = positions = None
        if boundary is not None:
            starts = dsl.leaf(boundary)[..., None, None, :] != 0
            positions = dsl.ones(starts.shape, np.int32).cumsum(-1, np.int32, resets=starts) - 1
        mixed, weights = _running(*self._features(x, positions), starts)
        return self._output(mixed / (weights + 1e-4))

    def step(self, x: Any, state: Sequence[Any] | None = None) -> tuple[Expr, tuple[Expr, Expr, Expr]]:
        """Decode the next positions. Return their output, and the state to pass with the positions after them.

        The state is the sum of `k vᵀ` so far, the sum of `k`, and the count of positions.
        """
        sums, key_sums, seen = (None, None, dsl.zeros((), np.int32)) if state is None else map(dsl.leaf, state)
        assert seen is not None
        shape = np.shape(x)
        length = shape[-2] if len(shape) >= 2 else 1  # `_features` refuses an input with fewer axes
        queries, keys, values = self._features(x, seen + dsl.arange(length, dtype=np.int32))
        mixed, weights = _running(queries, keys, values, None)
        new_sums, new_key_sums = _wide(keys.mT @ values), _wide(keys.sum(-2, keepdims=True))
        if sums is not None and key_sums is not None:
            mixed, weights = mixed + queries @ sums, weights + (queries * key_sums).sum(-1, keepdims=True)
            new_sums, new_key_sums = new_sums + sums, new_key_sums + key_sums
        return self._output(mixed / (weights + 1e-4)), (new_sums, new_key_sums, seen + length)

    def _features(self, x: Any, positions: Expr | None) -> tuple[Expr, Expr, Expr]:
        """Return the heads' queries and keys after the feature map, and their values."""
        queries, keys, values = self._heads(x)
        return self._feature_map(queries, positions), self._feature_map(keys, positions), _wide(values)

    def _feature_map(self, x: Expr, positions: Expr | None) -> Expr:
        return formulas.relu(self.positions(formulas.rms_norm(self._stable(x), 1e-6), positions))


def _wide(x: Expr) -> Expr:
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def _running(queries: Expr, keys: Expr, values: Expr, starts: Expr | None) -> tuple[Expr, Expr]:
    """Return each query's weighted sum of the values so far, and the sum of those weights."""
    keys = keys.broadcast_to(queries.shape)
    key_resets = None if starts is None else starts[..., None]
    state_resets = None if key_resets is None else key_resets[..., None]
    states = (keys[..., None] * values[..., None, :]).cumsum(-3, resets=state_resets)
    mixed = (states * queries[..., None]).sum(-2)
    return mixed, (keys.cumsum(-2, resets=key_resets) * queries).sum(-1, keepdims=True)
