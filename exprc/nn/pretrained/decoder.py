"""What the pretrained language models share. They leave attention to their caller, who may keep a cache."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from exprc import ComputeEngine, InitSpec, dsl
from exprc.dsl import Expr
from exprc.errors import LimitError, ShapeError
from exprc.nn.formulas import Activation, softmax
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter, new_parameter
from exprc.nn.pretrained.source import ModelFiles

# From a layer's number and its new keys and values to all that it attends over, by position.
# Each is (batch, time, KV heads, features).
Remember: TypeAlias = Callable[[int, Expr, Expr], tuple[Expr, Expr]]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocabulary: int
    context: int
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    activation: Activation
    norm_epsilon: float
    ties_embeddings: bool
    stop_tokens: frozenset[int]
    window: int | None = None  # a position sees this many, itself included
    dtype: str = "float32"  # of the weights


@dataclass(frozen=True)
class Pass:
    """What every layer of one forward pass needs."""

    config: DecoderConfig
    positions: Expr  # (batch or 1, time)
    remember: Remember
    last: Expr | None  # for each sequence, the one place whose logits are wanted

    def attend(self, layer: int, queries: Expr, keys: Expr, values: Expr, scale: float) -> Expr:
        """Operands are (batch, time, heads, features), and the result is (batch, time, heads × features)."""
        config, (batch, time, *_) = self.config, queries.shape
        keys, values = (x.swapaxes(1, 2)[:, :, None] for x in self.remember(layer, keys, values))
        grouped = queries.reshape(batch, time, config.kv_heads, config.heads // config.kv_heads, config.head_width)
        behind = self.positions[:, None, None, :, None] - dsl.arange(keys.shape[-2])
        visible = behind >= 0 if config.window is None else (behind >= 0) & (behind < config.window)
        mixed = softmax(dsl.select(visible, grouped.transpose(0, 2, 3, 1, 4) @ keys.mT * scale, -math.inf)) @ values
        return mixed.transpose(0, 3, 1, 2, 4).reshape(batch, time, config.heads * config.head_width)

    def wanted(self, layer: int, x: Expr) -> Expr:
        """After the last attention, no other place affects the wanted ones."""
        if self.last is None or layer < self.config.layers - 1:
            return x
        return x[dsl.arange(len(x)), self.last][:, None]


class Decoder(Module, abc.ABC):
    """Maps token ids (batch, time) to float32 logits (batch, time, vocabulary)."""

    _source: ModelFiles | None = None  # which has its tokenizer

    def __init__(self, config: DecoderConfig, engine: ComputeEngine) -> None:
        self._config, self._engine = config, engine

    def forward(self, input_ids: Any) -> Expr:
        ids, context = dsl.leaf(input_ids), self._config.context
        if ids.ndim != 2 or not ids.shape[1]:
            raise ShapeError(
                "bad-ids", f"the model takes ids of shape (batch, time) with time from 1 up, not {ids.shape}."
            )
        if ids.shape[1] > context:
            raise LimitError("context-limit", f"{ids.shape[1]} tokens are past the model's context of {context}.")
        return self._logits(ids, Pass(self._config, dsl.arange(ids.shape[1])[None], lambda _, k, v: (k, v), None))

    @abc.abstractmethod
    def _logits(self, ids: Expr, this: Pass) -> Expr: ...

    def _head(self, table: Parameter) -> "Head":
        config = self._config
        is_tied = config.ties_embeddings
        return Head(
            table if is_tied else new_parameter(table.shape, InitSpec.normal(0, 0.02), self._engine, config.dtype)
        )


class Head(Module):
    """Scores each row of a (vocabulary, width) table. Unlike `Linear`, it can share one without allocating its own."""

    def __init__(self, weight: Parameter) -> None:
        self.weight = weight

    def forward(self, x: Expr) -> Expr:
        return x @ self.weight.T
