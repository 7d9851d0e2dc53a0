"""`load_pretrained`: builds the model that a checkpoint describes, and fills it."""

import dataclasses
import math
import os
import re

from exprc import ComputeEngine, Tensor
from exprc.diagnostics import report_memory
from exprc.errors import ExprcError, ShapeError
from exprc.nn.gpt2 import GPT2, GPT2Config
from exprc.nn.module import Module, listed
from exprc.nn.parameter import engine_or_shared, without_initialisation
from exprc.nn.pretrained.configuration import read_config
from exprc.nn.pretrained.source import Source, locate
from exprc.nn.pretrained.weights import StoredWeight, stored_weights

_BODY = "transformer."
_LAYER = re.compile(r"transformer\.h\.(\d+)\.")
_CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")  # constants that older checkpoints store


def load_pretrained(name_or_folder: str | os.PathLike[str], *, engine: ComputeEngine | None = None) -> Module:
    """A GPT-2 language model in float32, from a folder or a Hugging Face name, in evaluation mode.

    It maps token ids (batch, time) to logits (batch, time, vocabulary).
    """
    engine, source = engine_or_shared(engine), locate(name_or_folder)
    return load_model(source, read_config(source), engine)


def load_model(source: Source, config: GPT2Config, engine: ComputeEngine, dtype: str = "float32") -> GPT2:
    stored = {_model_name(weight.name): weight for weight in stored_weights(source)}
    layers = {match[1] for name in stored if (match := _LAYER.match(name))}
    if len(layers) != config.layers:
        raise ShapeError(
            "weight-shape", f"{source.name} has weights for {len(layers)} layers, and its n_layer is {config.layers}."
        )
    with without_initialisation():
        model = GPT2(dataclasses.replace(config, dtype=dtype), engine)
    # Largest first: its passing copy then comes while the model's memory is still untouched.
    for tensor, weight in sorted(_matched(source, model, stored), key=lambda pair: -math.prod(pair[0].shape)):
        engine.write(tensor, weight.read().astype(dtype, copy=False))
    report_memory("model-built", engine.pool_stats())
    return model.eval()


def _model_name(stored_name: str) -> str:
    """A checkpoint that was saved without its head has no prefix on the rest."""
    return _BODY + stored_name if stored_name.startswith(("wte.", "wpe.", "h.", "ln_f.")) else stored_name


def _matched(source: Source, model: Module, stored: dict[str, StoredWeight]) -> list[tuple[Tensor, StoredWeight]]:
    """Each of the model's tensors with what fills it. A tied tensor may be stored under either of its names."""
    tensors = model.state_dict()
    found = {tensor: stored[name] for name, tensor in reversed(tensors.items()) if name in stored}
    if missing := [name for name, tensor in tensors.items() if tensor not in found]:
        raise ExprcError("missing-weight", f"{source.name} lacks {listed(missing)}.")
    # Heads for other tasks leave the logits as they are, so they are passed over.
    used = [name for name in stored if name.startswith((_BODY, "lm_head.")) and not name.endswith(_CAUSAL_MASKS)]
    if unexpected := [stored[name].name for name in used if name not in tensors]:
        raise ExprcError("unexpected-weight", f"{source.name} has {listed(unexpected)}, which GPT-2 has no place for.")
    for tensor, weight in found.items():
        weight.check_dtype()
        if weight.shape != tensor.shape:
            raise ShapeError(
                "weight-shape",
                f"{weight.name} in {weight.path} has shape {weight.shape}, and config.json calls for {tensor.shape}.",
            )
    return list(found.items())
