"""This module has the Llama family. Its attribute names are those of its checkpoints, as are its `state_dict` keys."""

from dataclasses import dataclass

import numpy as np

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr
from exprc.nn.formulas import rotated
from exprc.nn.layers.basic import Linear
from exprc.nn.layers.norms import RMSNorm
from exprc.nn.module import Module
from exprc.nn.pretrained.decoder import Decoder, DecoderConfig, ForwardPass, quantized_linear, token_embedding
from exprc.nn.quantized.layers import QuantizedLinear


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    frequencies: tuple[float, ...]  # those of the rotary positions, in radians a position
    biased: frozenset[str] = frozenset()  # the projections that have a bias, out of "q", "k", "v", "o" and "mlp"


class Llama(Decoder):
    def __init__(self, config: LlamaConfig, engine: ComputeEngine) -> None:
        super().__init__(config, engine)
        self.model = Body(config, engine)
        self.lm_head = self._head(self.model.embed_tokens.weight)
        self._frequencies = engine.from_matrix(np.array(config.frequencies, np.float32))

    def _logits(self, ids: Expr, forward_pass: ForwardPass) -> Expr:
        x = self.model.embed_tokens(ids).astype(np.float32)
        angles = forward_pass.positions.astype(np.float32)[:, :, None, None] * dsl.leaf(self._frequencies)
        # A join with many readers is stored, so these are computed once, and not for each head of each layer.
        both, half = dsl.concat([dsl.cos(angles), dsl.sin(angles)], -1), angles.shape[-1]
        turns = both[..., :half], both[..., half:]
        for layer, block in enumerate(self.model.layers):
            x = forward_pass.wanted(layer, x + block.self_attn(block.input_layernorm(x), turns, layer, forward_pass))
            x = x + block.mlp(block.post_attention_layernorm(x))
        return self.lm_head.forward(self.model.norm(x))


def _norm(config: LlamaConfig, engine: ComputeEngine) -> RMSNorm:
    return RMSNorm(config.width, config.norm_epsilon, dtype=config.dtype, engine=engine)


def _linear(
    inputs: int, outputs: int, name: str, config: LlamaConfig, engine: ComputeEngine
) -> Linear | QuantizedLinear:
    if config.quantize:
        return quantized_linear(inputs, outputs, name in config.biased, config, engine)
    return Linear(inputs, outputs, name in config.biased, dtype=config.dtype, engine=engine)


class Body(Module):
    def __init__(self, config: LlamaConfig, engine: ComputeEngine) -> None:
        self.embed_tokens = token_embedding(config, engine)
        self.layers = [Block(config, engine) for _ in range(config.layers)]
        self.norm = _norm(config, engine)


class Block(Module):
    def __init__(self, config: LlamaConfig, engine: ComputeEngine) -> None:
        self.self_attn, self.mlp = Attention(config, engine), FeedForward(config, engine)
        self.input_layernorm, self.post_attention_layernorm = _norm(config, engine), _norm(config, engine)


class Attention(Module):
    def __init__(self, config: LlamaConfig, engine: ComputeEngine) -> None:
        self.q_proj, self.k_proj, self.v_proj = (
            _linear(config.width, heads * config.head_width, name, config, engine)
            for name, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads))
        )
        self.o_proj = _linear(config.heads * config.head_width, config.width, "o", config, engine)

    def forward(self, x: Expr, turns: tuple[Expr, Expr], layer: int, forward_pass: ForwardPass) -> Expr:
        width = forward_pass.config.head_width
        queries, keys, values = (
            each(x).reshape(*x.shape[:2], each.out_features // width, width)
            for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = forward_pass.attend(layer, rotated(queries, *turns), rotated(keys, *turns), values, width**-0.5)
        return self.o_proj.forward(mixed)


class FeedForward(Module):
    def __init__(self, config: LlamaConfig, engine: ComputeEngine) -> None:
        self.gate_proj, self.up_proj = (
            _linear(config.width, config.inner_width, "mlp", config, engine) for _ in range(2)
        )
        self.down_proj = _linear(config.inner_width, config.width, "mlp", config, engine)
        self._activation = config.activation

    def forward(self, x: Expr) -> Expr:
        return self.down_proj.forward(self._activation(self.gate_proj(x)) * self.up_proj(x))
