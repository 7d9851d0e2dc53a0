"""This module has GPT-2. Its attribute names are those of its checkpoints, and so are its `state_dict` keys."""

from dataclasses import dataclass

import numpy as np

from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.nn.layers.basic import Embedding
from exprc.nn.layers.norms import LayerNorm
from exprc.nn.module import Module
from exprc.nn.parameter import new_parameter
from exprc.nn.pretrained.decoder import Decoder, DecoderConfig, ForwardPass, quantized_linear, token_embedding
from exprc.nn.quantized.layers import QuantizedLinear


@dataclass(frozen=True, kw_only=True)
class GPT2Config(DecoderConfig):
    """GPT-2 may divide its attention scores by the root of a head's width, and by the layer's number from 1."""

    scales_by_head_width: bool = True
    scales_by_depth: bool = False


class GPT2(Decoder):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        super().__init__(config, engine)
        self.transformer = Transformer(config, engine)
        self.lm_head = self._head(self.transformer.wte.weight)

    def _logits(self, ids: Expr, forward_pass: ForwardPass) -> Expr:
        body = self.transformer
        x = body.wte(ids).astype(np.float32) + body.wpe(forward_pass.positions)
        for layer, block in enumerate(body.h):
            x = forward_pass.wanted(layer, x + block.attn(block.ln_1(x), layer, forward_pass))
            x = x + block.mlp(block.ln_2(x))
        return self.lm_head.forward(body.ln_f(x))


class Transformer(Module):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self.wte = token_embedding(config, engine)
        self.wpe = Embedding(config.context, config.width, dtype=config.dtype, engine=engine)
        self.h = [Block(config, engine) for _ in range(config.layers)]
        self.ln_f = LayerNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)


class Block(Module):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self.ln_1 = LayerNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)
        self.attn = Attention(config, engine)
        self.ln_2 = LayerNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)
        self.mlp = FeedForward(config, engine)


class Attention(Module):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self.c_attn = _projection(config.width, 3 * config.width, config, engine)
        self.c_proj = _projection(config.width, config.width, config, engine)
        self._config = config

    def forward(self, x: Expr, layer: int, forward_pass: ForwardPass) -> Expr:
        config = self._config
        scale = config.head_width**-0.5 if config.scales_by_head_width else 1.0
        if config.scales_by_depth:
            scale /= layer + 1
        parts = self.c_attn(x).reshape(*x.shape[:2], 3, config.heads, config.head_width)
        return self.c_proj.forward(forward_pass.attend(layer, parts[:, :, 0], parts[:, :, 1], parts[:, :, 2], scale))


class FeedForward(Module):
    def __init__(self, config: GPT2Config, engine: ComputeEngine) -> None:
        self.c_fc = _projection(config.width, config.inner_width, config, engine)
        self.c_proj = _projection(config.inner_width, config.width, config, engine)
        self._activation = config.activation

    def forward(self, x: Expr) -> Expr:
        return self.c_proj.forward(self._activation(self.c_fc(x)))


class Projection(Module):
    """A Projection is a linear layer whose weight has shape (in, out), as GPT-2's checkpoints store it."""

    def __init__(self, in_features: int, out_features: int, dtype: str, engine: ComputeEngine) -> None:
        self.weight = new_parameter((in_features, out_features), InitSpec.normal(0, 0.02), engine, dtype)
        self.bias = new_parameter((out_features,), InitSpec.zero(), engine, dtype)

    def forward(self, x: Expr) -> Expr:
        return x @ self.weight + self.bias


def _projection(inputs: int, outputs: int, config: GPT2Config, engine: ComputeEngine) -> Projection | QuantizedLinear:
    if config.quantize:
        return quantized_linear(inputs, outputs, True, config, engine, transposed=True)
    return Projection(inputs, outputs, config.dtype, engine)
