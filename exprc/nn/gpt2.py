"""GPT-2. Attribute names are those of its checkpoints, so that they are its `state_dict` keys too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exprc import ComputeEngine, InitSpec, dsl
from exprc.dsl import Expr
from exprc.errors import LimitError, ShapeError
from exprc.nn.cache import LayerCache
from exprc.nn.formulas import Activation, attention
from exprc.nn.layers.basic import Embedding
from exprc.nn.layers.norms import LayerNorm
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter, new_parameter


@dataclass(frozen=True)
class GPT2Config:
    vocabulary: int
    context: int
    width: int
    inner_width: int
    layers: int
    heads: int
    activation: Activation
    norm_epsilon: float
    scales_by_head_width: bool
    scales_by_depth: bool
    ties_embeddings: bool
    stop_tokens: frozenset[int]
    dtype: str = "float32"  # what weights and caches are stored as

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class GPT2(Module):
    """Maps token ids (batch, time) to logits (batch, time, vocabulary)."""

    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self._config, self._engine = config, engine
        self.transformer = Transformer(config, engine)
        table = self.transformer.wte.weight
        self.lm_head = Head(
            table
            if config.ties_embeddings
            else new_parameter(table.shape, InitSpec.normal(0, 0.02), engine, config.dtype)
        )

    def forward(self, input_ids: Any) -> Expr:
        ids = dsl.leaf(input_ids)
        if ids.ndim != 2 or not ids.shape[1]:
            raise ShapeError("bad-ids", f"GPT-2 takes ids of shape (batch, time) with time from 1 up, not {ids.shape}.")
        if ids.shape[1] > self._config.context:
            raise LimitError(
                "context-limit", f"{ids.shape[1]} tokens are past the model's context of {self._config.context}."
            )
        return self.lm_head.forward(self.transformer(ids, dsl.arange(ids.shape[1])))

    def _next_logits(self, ids: Expr, positions: Expr, caches: Sequence[LayerCache]) -> Expr:
        """(batch, vocabulary), for the token after `ids`. The caches hold all that came before them."""
        return self.lm_head.forward(self.transformer(ids, positions, caches)[:, -1])


class Transformer(Module):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self.wte = Embedding(config.vocabulary, config.width, dtype=config.dtype, engine=engine)
        self.wpe = Embedding(config.context, config.width, dtype=config.dtype, engine=engine)
        self.h = [Block(config, depth, engine) for depth in range(1, config.layers + 1)]
        self.ln_f = LayerNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)

    def forward(self, ids: Expr, positions: Expr, caches: Sequence[LayerCache] | None = None) -> Expr:
        x = self.wte(ids) + self.wpe(positions)
        for number, block in enumerate(self.h):
            x = block(x, positions, caches[number] if caches else None)
        return self.ln_f.forward(x)


class Block(Module):
    def __init__(self, config: GPT2Config, depth: int, engine: ComputeEngine) -> None:
        self.ln_1 = LayerNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)
        self.attn = CausalAttention(config, depth, engine)
        self.ln_2 = LayerNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)
        self.mlp = FeedForward(config, engine)

    def forward(self, x: Expr, positions: Expr, cache: LayerCache | None) -> Expr:
        x = x + self.attn.forward(self.ln_1(x), positions, cache)
        return x + self.mlp.forward(self.ln_2(x))


class CausalAttention(Module):
    def __init__(self, config: GPT2Config, depth: int, engine: ComputeEngine) -> None:
        self.c_attn = Projection(config.width, 3 * config.width, config.dtype, engine)
        self.c_proj = Projection(config.width, config.width, config.dtype, engine)
        self._heads = (config.heads, config.head_width)
        self._scale = 1 / math.sqrt(config.head_width) if config.scales_by_head_width else 1.0
        if config.scales_by_depth:
            self._scale /= depth

    def forward(self, x: Expr, positions: Expr, cache: LayerCache | None) -> Expr:
        batch, time, _ = x.shape
        queries, keys, values = self.c_attn(x).reshape(batch, time, 3, *self._heads).transpose(2, 0, 3, 1, 4)
        if cache is not None:
            keys, values = cache.extended(positions, keys, values)
        visible = dsl.arange(keys.shape[-2]) <= positions[:, None]
        mixed = attention(queries, keys, values, visible, self._scale)
        return self.c_proj.forward(mixed.swapaxes(1, 2).reshape(x.shape))


class FeedForward(Module):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self.c_fc = Projection(config.width, config.inner_width, config.dtype, engine)
        self.c_proj = Projection(config.inner_width, config.width, config.dtype, engine)
        self._activation = config.activation

    def forward(self, x: Expr) -> Expr:
        return self.c_proj.forward(self._activation(self.c_fc(x)))


class Projection(Module):
    """A linear layer whose weight is (in, out), as GPT-2's checkpoints store it."""

    def __init__(self, in_features: int, out_features: int, dtype: str, engine: ComputeEngine) -> None:
        self.weight = new_parameter((in_features, out_features), InitSpec.normal(0, 0.02), engine, dtype)
        self.bias = new_parameter((out_features,), InitSpec.zero(), engine, dtype)

    def forward(self, x: Expr) -> Expr:
        return x @ self.weight + self.bias


class Head(Module):
    """Scores each row of a (vocabulary, width) table. Unlike `Linear`, it can share one without allocating its own."""

    def __init__(self, weight: Parameter) -> None:
        self.weight = weight

    def forward(self, x: Expr) -> Expr:
        return x @ self.weight.T
