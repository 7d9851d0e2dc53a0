"""This module has `load_pretrained`, which builds the model that a checkpoint describes and fills its weights."""

import dataclasses
import math
import os
import re

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import ComputeEngine, TensorRef
from exprc.errors import DTypeError, ExprcError, ShapeError
from exprc.nn.dtypes import dtype_of
from exprc.nn.module import Module, listed, named_tensors
from exprc.nn.parameter import engine_or_shared, without_initialisation
from exprc.nn.pretrained.configuration import read_config
from exprc.nn.pretrained.decoder import Decoder, DecoderConfig
from exprc.nn.pretrained.gpt2 import GPT2, GPT2Config
from exprc.nn.pretrained.llama import Llama, LlamaConfig
from exprc.nn.pretrained.source import ModelFiles, locate
from exprc.nn.pretrained.weights import FLOAT_TYPES, StoredWeight, stored_weights

# This maps the prefix of each architecture's body, which is all but its head, to how the names within it begin.
_BODIES = {"transformer.": ("wte.", "wpe.", "h.", "ln_f."), "model.": ("embed_tokens.", "layers.", "norm.")}
_LAYER = re.compile(r"(?:transformer\.h|model\.layers)\.(\d+)\.")
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # older checkpoints store these


def load_pretrained(
    name_or_folder: str | os.PathLike[str], *, engine: ComputeEngine | None = None, dtype: DTypeLike | None = None
) -> Decoder:
    """Load a language model of the GPT-2 or Llama family, from a folder or a Hugging Face name, in evaluation mode.

    It maps token ids (batch, time) to float32 logits (batch, time, vocabulary). Weights keep their stored type, unless
    `dtype` names another.
    """
    engine, source = engine_or_shared(engine), locate(name_or_folder)
    return load_model(source, read_config(source), engine, dtype)


def new_model(config: DecoderConfig, engine: ComputeEngine) -> Decoder:
    """Return a model of the configuration's architecture, without a checkpoint's weights."""
    if isinstance(config, LlamaConfig):
        return Llama(config, engine)
    assert isinstance(config, GPT2Config)
    return GPT2(config, engine)


def load_model(
    source: ModelFiles, config: DecoderConfig, engine: ComputeEngine, dtype: DTypeLike | None = None
) -> Decoder:
    """Do what `load_pretrained` does, for files that have been located and a configuration that has been read."""
    wanted = None if dtype is None else dtype_of(dtype).name
    if wanted not in (None, "float32", "float16", "bfloat16"):
        raise DTypeError("unsupported-dtype", f"a model's weights can be float32, float16 or bfloat16, not {wanted}.")
    stored = {_model_name(weight.name): weight for weight in stored_weights(source)}
    layers = {match[1] for name in stored if (match := _LAYER.match(name))}
    if len(layers) != config.layers:
        raise ShapeError(
            "weight-shape", f"{source.name} has weights for {len(layers)} layers, and config.json says {config.layers}."
        )
    if config.ties_embeddings and _has_own_head(stored):
        config = dataclasses.replace(config, ties_embeddings=False)
    # The model is built in the type of its largest weight. A weight of another type gets a new tensor.
    largest = max(stored.values(), key=lambda weight: math.prod(weight.shape) if weight.dtype in FLOAT_TYPES else 0)
    config = dataclasses.replace(config, dtype=wanted or FLOAT_TYPES.get(largest.dtype, "float32"))
    with without_initialisation():
        model = new_model(config, engine)
    # The largest comes first, so that its temporary copy exists while the model's memory is still untouched.
    for parameter, weight in sorted(_matched(source, model, stored), key=lambda pair: -math.prod(pair[0].shape)):
        array = weight.read(wanted)
        if array.dtype == parameter.dtype:
            engine.write(parameter.data, array)
        else:
            parameter.replace_data(engine.from_matrix(array))
    engine.report_memory("model-built")
    model.source = source
    return model.eval()


def _has_own_head(stored: dict[str, StoredWeight]) -> bool:
    """Return whether the stored head differs from the embeddings.

    A head that was trained apart counts, as in transformers, even where config.json still calls it tied.
    """
    both = [stored[x] for x in ("lm_head.weight", "transformer.wte.weight", "model.embed_tokens.weight") if x in stored]
    for weight in both:
        weight.check_dtype()
    return len(both) == 2 and not np.array_equal(both[0].read(None), both[1].read(None))


def _model_name(stored_name: str) -> str:
    """Return the model's name for a weight. A checkpoint that was saved without its head has no prefix on the rest."""
    for body, parts in _BODIES.items():
        if stored_name.startswith(parts):
            return body + stored_name
    return stored_name


def _matched(
    source: ModelFiles, model: Module, stored: dict[str, StoredWeight]
) -> list[tuple[TensorRef, StoredWeight]]:
    """Pair each of the model's parameters with the weight that fills it. A tied one may have either of its names."""
    tensors = named_tensors(model)
    found = {id(x): (x, stored[name]) for name, x in reversed(tensors.items()) if name in stored}
    if missing := [name for name, x in tensors.items() if id(x) not in found]:
        raise ExprcError("missing-weight", f"{source.name} lacks {listed(missing)}.")
    # Heads for other tasks leave the logits as they are, so they are passed over.
    used = [name for name in stored if name.startswith((*_BODIES, "lm_head.")) and not name.endswith(_CONSTANTS)]
    if unexpected := [stored[name].name for name in used if name not in tensors]:
        raise ExprcError(
            "unexpected-weight", f"{source.name} has {listed(unexpected)}, which the model has no place for."
        )
    for tensor, weight in found.values():
        weight.check_dtype()
        if weight.shape != tensor.shape:
            raise ShapeError(
                "weight-shape",
                f"{weight.name} in {weight.path} has shape {weight.shape}, and config.json calls for {tensor.shape}.",
            )
    return list(found.values())
