"""This module reads config.json, with the defaults of transformers, and refuses by name what exprc lacks."""

import math
import re

from exprc import dsl
from exprc.errors import ExprcError
from exprc.nn import formulas
from exprc.nn.pretrained.decoder import DecoderConfig
from exprc.nn.pretrained.gpt2 import GPT2Config
from exprc.nn.pretrained.llama import LlamaConfig
from exprc.nn.pretrained.options import JsonOptions
from exprc.nn.pretrained.source import CONFIG_FILE, ModelFiles, read_json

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
_UNSUPPORTED_OPTIONS = (
    "add_cross_attention",
    "pruned_heads",
    "quantization_config",
    "auto_map",
    "rope_interleaved",
    "use_sliding_window",
)
_LLAMAS = ("llama", "mistral", "qwen2")


def read_config(source: ModelFiles) -> DecoderConfig:
    """Return the configuration of the checkpoint's model, as a `LlamaConfig` or a `GPT2Config`."""
    path = source.get(CONFIG_FILE)
    options = JsonOptions(path, read_json(path))
    _check_architecture(options)
    return _llama(options) if options.values.get("model_type") in _LLAMAS else _gpt2(options)


def _llama(options: JsonOptions) -> LlamaConfig:
    kind = options.values["model_type"]
    width, heads = options.count("hidden_size", None), options.count("num_attention_heads", None)
    kv_heads = options.optional_count("num_key_value_heads") or heads
    head_width = options.optional_count("head_dim") or width // heads
    if heads % kv_heads:
        raise options.invalid("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads, {heads}")
    if head_width % 2 or not 0 < head_width <= 1 << 16:
        raise options.invalid("head_dim", head_width, "even, and from 2 to 65,536")
    biased = {"q", "k", "v"} if kind == "qwen2" else set()
    if kind == "llama" and options.switch("attention_bias", False):
        biased |= {"q", "k", "v", "o"}
    if kind == "llama" and options.switch("mlp_bias", False):
        biased.add("mlp")
    has_window = kind == "mistral" and options.values.get("sliding_window", 4096) is not None
    layer_types = options.values.get("layer_types") or []
    expected_type = "sliding_attention" if has_window else "full_attention"
    if not isinstance(layer_types, list) or any(x != expected_type for x in layer_types):
        raise options.unsupported("layer_types", "Every layer must attend in the same way.")
    return LlamaConfig(
        vocabulary=options.count("vocab_size", None),
        context=options.count("max_position_embeddings", {"llama": 2048, "mistral": 131072, "qwen2": 32768}[kind]),
        width=width,
        inner_width=options.count("intermediate_size", None),
        layers=options.count("num_hidden_layers", None),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        activation=_activation(options, "hidden_act", "silu"),
        norm_epsilon=options.number("rms_norm_eps", 1e-6),
        ties_embeddings=options.switch("tie_word_embeddings", False),
        stop_tokens=options.tokens("eos_token_id", None if kind == "qwen2" else 2),
        window=options.count("sliding_window", 4096) if has_window else None,
        frequencies=_frequencies(options, head_width),
        biased=frozenset(biased),
    )


def _frequencies(options: JsonOptions, head_width: int) -> tuple[float, ...]:
    """Return the rotary frequency of each pair of a head's features, after any scaling that the file asks for."""
    name = "rope_scaling" if options.values.get("rope_scaling") else "rope_parameters"
    given = options.values.get(name) or {}
    if not isinstance(given, dict) or any(isinstance(x, dict) for x in given.values()):
        raise options.invalid(name, given, "an object of options, or null")
    newer = options.values.get("rope_parameters")  # which holds rope_theta, also beside a rope_scaling
    rope = JsonOptions(options.path, options.values | (newer if isinstance(newer, dict) else {}) | given)
    if rope.values.get("partial_rotary_factor") not in (None, 1):
        raise rope.unsupported("partial_rotary_factor")
    plain = [rope.positive("rope_theta", 10000) ** (-pair / head_width) for pair in range(0, head_width, 2)]
    key = "rope_type" if "rope_type" in given else "type"
    match given.get(key, "default"):
        case "default":
            return tuple(plain)
        case "linear":
            return tuple([frequency / rope.positive("factor") for frequency in plain])
        case "llama3":
            # Pairs that turn seldom within the original context are slowed, and those that turn often are not.
            few, many, factor = (rope.positive(x) for x in ("low_freq_factor", "high_freq_factor", "factor"))
            if many <= few:
                raise rope.invalid("high_freq_factor", many, "above low_freq_factor")
            turns = [frequency * rope.positive("original_max_position_embeddings") / math.tau for frequency in plain]
            kept = [min(max((count - few) / (many - few), 0), 1) for count in turns]
            return tuple(
                [frequency * (share + (1 - share) / factor) for frequency, share in zip(plain, kept, strict=True)]
            )
    raise rope.unsupported(key, "It has default, linear and llama3.")


def _gpt2(options: JsonOptions) -> GPT2Config:
    width = options.count("n_embd", 768, alias="hidden_size")
    heads = options.count("n_head", 12, alias="num_attention_heads")
    if width % heads:
        raise options.invalid("n_head", heads, f"a divisor of n_embd, {width}")
    return GPT2Config(
        vocabulary=options.count("vocab_size", 50257),
        context=options.count("n_positions", 1024, alias="max_position_embeddings"),
        width=width,
        inner_width=options.optional_count("n_inner") or 4 * width,
        layers=options.count("n_layer", 12, alias="num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        activation=_activation(options, "activation_function", "gelu_new"),
        norm_epsilon=options.number("layer_norm_epsilon", 1e-5),
        scales_by_head_width=options.switch("scale_attn_weights", True),
        scales_by_depth=options.switch("scale_attn_by_inverse_layer_idx", False),
        ties_embeddings=options.switch("tie_word_embeddings", True),
        stop_tokens=options.tokens("eos_token_id", 50256),
    )


def _activation(options: JsonOptions, name: str, default: str) -> formulas.Activation:
    value = options.values.get(name, default)
    if not isinstance(value, str) or value not in ACTIVATIONS:
        raise options.unsupported(name, f"It has {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[value]


def _check_architecture(options: JsonOptions) -> None:
    values = options.values
    if "model_type" not in values and "n_embd" not in values:  # the earliest GPT-2 checkpoints name no type
        raise ExprcError("bad-config", f'{options.path} has no model_type. For GPT-2 it is "gpt2".')
    if values.get("model_type", "gpt2") not in ("gpt2", *_LLAMAS):
        raise options.unsupported("model_type", f"It runs gpt2, {', '.join(_LLAMAS)}.")
    if re.search("For(?!CausalLM)", str(values.get("architectures"))):  # a classifier predicts no next token
        raise options.unsupported("architectures", "It runs language models, such as LlamaForCausalLM.")
    for name in _UNSUPPORTED_OPTIONS:
        if values.get(name):
            raise options.unsupported(name)
    if values.get("is_causal") is False:
        raise options.unsupported("is_causal")
