"""This module has what the pretrained language models share. Their caller may keep a cache of keys and values."""

import abc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.errors import LimitError, ShapeError
from exprc.nn.formulas import Activation, softmax
from exprc.nn.layers.basic import Embedding
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter, new_parameter
from exprc.nn.pretrained.generation import GenerationConfig
from exprc.nn.pretrained.source import ModelFiles
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.nn.quantized.layers import QuantizedEmbedding, QuantizedLinear, QuantizedWeight

# This is the type of the argument `remember` of `Decoder.logits`.
Remember: TypeAlias = Callable[[int, Expr, Expr], tuple[Expr, Expr]]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A DecoderConfig has the sizes and options of a pretrained language model, as read from its config.json."""

    vocabulary: int  # the number of token ids
    context: int  # the most tokens that a sequence may have
    width: int
    inner_width: int  # the width inside the feed-forward blocks
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    activation: Activation
    norm_epsilon: float
    ties_embeddings: bool
    stop_tokens: frozenset[int]
    window: int | None = None  # a position sees this many, itself included
    dtype: str = "float32"  # the type of the weights
    quantize: str | None = None  # "int8" or "int4", if the matrices are stored as such instead


@dataclass(frozen=True)
class ForwardPass:
    """A ForwardPass has what every layer needs of one call of `Decoder.logits`, whose arguments are its fields."""

    config: DecoderConfig
    positions: Expr
    remember: Remember
    last: Expr | None

    def attend(self, layer: int, queries: Expr, keys: Expr, values: Expr, scale: float) -> Expr:
        """Return causal attention as (batch, time, heads × features). Operands are (batch, time, heads, features)."""
        config = self.config
        batch, time = queries.shape[:2]
        keys, values = (x.swapaxes(1, 2)[:, :, None] for x in self.remember(layer, keys, values))
        grouped = queries.reshape(batch, time, config.kv_heads, config.heads // config.kv_heads, config.head_width)
        behind = self.positions[:, None, None, :, None] - dsl.arange(keys.shape[-2])
        visible = behind >= 0 if config.window is None else (behind >= 0) & (behind < config.window)
        scores = grouped.transpose(0, 2, 3, 1, 4) @ keys.mT * scale
        mixed = softmax(dsl.select(visible, scores, -math.inf)) @ values
        return mixed.transpose(0, 3, 1, 2, 4).reshape(batch, time, config.heads * config.head_width)

    def wanted(self, layer: int, x: Expr) -> Expr:
        """Return the places of `x` that are still needed. After the last attention, only those in `last` are."""
        if self.last is None or layer < self.config.layers - 1:
            return x
        return x[dsl.arange(len(x)), self.last][:, None]


class Decoder(Module, abc.ABC):
    """A Decoder is a language model from `load_pretrained`, with its `config` and its `engine`.

    It maps token ids (batch, time) to float32 logits (batch, time, vocabulary).
    """

    source: ModelFiles | None = None  # the files that it was loaded from

    def __init__(self, config: DecoderConfig, engine: ComputeEngine) -> None:
        self.config, self.engine = config, engine

    def forward(self, input_ids: Any) -> Expr:
        ids, context = dsl.leaf(input_ids), self.config.context
        if ids.ndim != 2 or not ids.shape[1]:
            raise ShapeError(
                "bad-ids", f"the model takes ids of shape (batch, time) with time from 1 up, not {ids.shape}."
            )
        if ids.shape[1] > context:
            raise LimitError("context-limit", f"{ids.shape[1]} tokens are past the model's context of {context}.")
        return self.logits(ids, dsl.arange(ids.shape[1])[None], lambda layer, keys, values: (keys, values))

    def logits(self, ids: Expr, positions: Expr, remember: Remember, last: Expr | None = None) -> Expr:
        """Return the logits for tokens that continue some sequences, whose earlier keys and values the caller keeps.

        `positions` has shape (batch or 1, time). `remember(layer, keys, values)` takes a layer's new keys and values,
        and returns all that the layer attends over, in the order of their positions. Each of those has shape
        (batch, time, KV heads, features). With `last`, only that one place of each sequence gets logits.
        """
        return self._logits(ids, ForwardPass(self.config, positions, remember, last))

    def tokenizer(self, settings: Mapping[str, Any] | None = None) -> Tokenizer:
        """Read the model's tokenizer from its files. `settings` replace those of tokenizer_config.json."""
        assert self.source is not None
        return Tokenizer(self.source, settings)

    def generation_config(self) -> GenerationConfig:
        """Read the model's generation_config.json. The result's `for_request(settings)` gives `GenerationSettings`."""
        return GenerationConfig(self.source, self.config.stop_tokens, self.config.vocabulary)

    @abc.abstractmethod
    def _logits(self, ids: Expr, forward_pass: ForwardPass) -> Expr: ...

    def _head(self, table: Parameter | QuantizedWeight) -> "Head | QuantizedLinear":
        """Return the output layer, which shares the embedding `table` if the configuration ties them."""
        is_tied = self.config.ties_embeddings
        if isinstance(table, QuantizedWeight):
            return QuantizedLinear(table if is_tied else _quantized_table(self.config, self.engine))
        if is_tied:
            return Head(table)
        return Head(new_parameter(table.shape, InitSpec.normal(0, 0.02), self.engine, self.config.dtype))


def token_embedding(config: DecoderConfig, engine: ComputeEngine) -> Embedding | QuantizedEmbedding:
    if config.quantize:
        return QuantizedEmbedding(_quantized_table(config, engine))
    return Embedding(config.vocabulary, config.width, dtype=config.dtype, engine=engine)


def _quantized_table(config: DecoderConfig, engine: ComputeEngine) -> QuantizedWeight:
    """Return a weight with a row for each token. It always has 8 bits, as its errors reach the logits whole."""
    return QuantizedWeight(config.vocabulary, config.width, "int8", engine)


def quantized_linear(
    inputs: int, outputs: int, has_bias: bool, config: DecoderConfig, engine: ComputeEngine, transposed: bool = False
) -> QuantizedLinear:
    assert config.quantize
    bias = new_parameter((outputs,), InitSpec.zero(), engine, config.dtype) if has_bias else None
    return QuantizedLinear(QuantizedWeight(outputs, inputs, config.quantize, engine, transposed), bias)


class Head(Module):
    """A Head scores each row of a (vocabulary, width) table. Unlike `Linear`, it can share one and allocate none."""

    def __init__(self, weight: Parameter) -> None:
        self.weight = weight

    def forward(self, x: Expr) -> Expr:
        return x @ self.weight.T
