"""Reads config.json, and refuses by name what we do not implement. Defaults are those of transformers."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exprc import dsl
from exprc.errors import ExprcError
from exprc.nn import formulas
from exprc.nn.gpt2 import GPT2Config
from exprc.nn.pretrained.source import CONFIG_FILE, Source, read_json

ACTIVATIONS: dict[str, formulas.Activation] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), formulas.gelu_tanh),
    **dict.fromkeys(("gelu", "gelu_python"), formulas.gelu),
    **dict.fromkeys(("silu", "swish"), formulas.silu),
    "quick_gelu": lambda x: x * dsl.sigmoid(1.702 * x),
    "relu": formulas.relu,
    "relu2": lambda x: formulas.relu(x) ** 2,
    "leaky_relu": lambda x: dsl.select(x < 0, 0.01 * x, x),
    "mish": lambda x: x * dsl.tanh(dsl.log1p(dsl.exp(x))),
    "tanh": dsl.tanh,
    "sigmoid": dsl.sigmoid,
    "linear": lambda x: x,
}

# When set, each changes what the model computes.
_UNSUPPORTED_OPTIONS = ("add_cross_attention", "pruned_heads", "quantization_config", "auto_map")


def read_config(source: Source) -> GPT2Config:
    path = source.get(CONFIG_FILE)
    options = _Options(path, read_json(path))
    _check_architecture(options)
    width = options.count("n_embd", 768, alias="hidden_size")
    heads = options.count("n_head", 12, alias="num_attention_heads")
    if width % heads:
        raise options.invalid("n_head", heads, f"a divisor of n_embd, {width}")
    return GPT2Config(
        vocabulary=options.count("vocab_size", 50257),
        context=options.count("n_positions", 1024, alias="max_position_embeddings"),
        width=width,
        inner_width=4 * width if options.values.get("n_inner") is None else options.count("n_inner", 0),
        layers=options.count("n_layer", 12, alias="num_hidden_layers"),
        heads=heads,
        activation=options.activation("activation_function", "gelu_new"),
        norm_epsilon=options.number("layer_norm_epsilon", 1e-5),
        scales_by_head_width=options.switch("scale_attn_weights", True),
        scales_by_depth=options.switch("scale_attn_by_inverse_layer_idx", False),
        ties_embeddings=options.switch("tie_word_embeddings", True),
        stop_tokens=options.tokens("eos_token_id", 50256),
    )


@dataclass(frozen=True)
class _Options:
    path: Path
    values: dict[str, Any]

    def count(self, name: str, default: int, alias: str = "") -> int:
        name = alias if alias in self.values else name
        value = self.values.get(name, default)
        if not (_is_whole(value) and value > 0):
            raise self.invalid(name, value, "a whole number from 1 up")
        return int(value)

    def number(self, name: str, default: float) -> float:
        value = self.values.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38:
            raise self.invalid(name, value, "a number from 0 up")
        return float(value)

    def switch(self, name: str, default: bool) -> bool:
        value = self.values.get(name, default)
        if value not in (True, False):
            raise self.invalid(name, value, "true or false")
        return bool(value)

    def tokens(self, name: str, default: int) -> frozenset[int]:
        value = self.values.get(name, default)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(map(_is_whole, ids)):
            raise self.invalid(name, value, "a token id, a list of them, or null")
        return frozenset(map(int, ids))

    def activation(self, name: str, default: str) -> formulas.Activation:
        value = self.values.get(name, default)
        if not isinstance(value, str) or value not in ACTIVATIONS:
            raise self.unsupported(name, f"It has {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[value]

    def invalid(self, name: str, value: Any, wanted: str) -> ExprcError:
        return ExprcError("bad-config", f"{name} is {_spelled(value)} in {self.path}; it must be {wanted}.")

    def unsupported(self, name: str, advice: str = "") -> ExprcError:
        setting = f"{name} = {_spelled(self.values[name])}"
        return ExprcError("unsupported-model", f"exprc does not implement {setting}, in {self.path}. {advice}".strip())


def _check_architecture(options: _Options) -> None:
    values = options.values
    if "model_type" not in values and "n_embd" not in values:  # the earliest GPT-2 checkpoints name no type
        raise ExprcError("bad-config", f'{options.path} has no model_type. For GPT-2 it is "gpt2".')
    if values.get("model_type", "gpt2") != "gpt2":
        raise options.unsupported("model_type", 'It runs "gpt2".')
    if "GPT2For" in str(values.get("architectures")):  # classifiers and the like, which predict no next token
        raise options.unsupported("architectures", "It runs language models, such as GPT2LMHeadModel.")
    for name in _UNSUPPORTED_OPTIONS:
        if values.get(name):
            raise options.unsupported(name)


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value) and value.is_integer())


def _spelled(value: Any, most: int = 60) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else text[:most] + "…"
