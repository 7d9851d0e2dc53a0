"""This module has `load_pretrained`, which builds the model that a checkpoint describes and fills its weights."""

import dataclasses
import functools
import math
import os
import re
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from exprc.dsl import ComputeEngine, TensorRef, place_together
from exprc.errors import DTypeError, ExprcError, ShapeError
from exprc.nn.dtypes import dtype_of
from exprc.nn.freezing import freeze_in_place
from exprc.nn.members.collecting import find_members
from exprc.nn.module import Module, listed, named_tensors
from exprc.nn.parameter import Parameter, engine_or_shared, without_initialisation
from exprc.nn.pretrained.configuration import read_config
from exprc.nn.pretrained.decoder import Decoder, DecoderConfig
from exprc.nn.pretrained.gpt2 import GPT2, GPT2Config
from exprc.nn.pretrained.llama import Llama, LlamaConfig
from exprc.nn.pretrained.source import ModelFiles, locate
from exprc.nn.pretrained.weights import FLOAT_TYPES, StoredWeight, stored_weights
from exprc.nn.quantized.layers import QuantizedWeight, checked_kind
from exprc.system import SYSTEM

# This maps the prefix of each architecture's body, which is all but its head, to how the names within it begin.
_BODIES = {"transformer.": ("wte.", "wpe.", "h.", "ln_f."), "model.": ("embed_tokens.", "layers.", "norm.")}
_LAYER = re.compile(r"(?:transformer\.h|model\.layers)\.(\d+)\.")
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # older checkpoints store these
PIECE = 1 << 19  # A matrix that need not be in memory whole is read about so many elements at a time.
LARGEST_QUANTIZED = 1e35  # Beyond this, the sums by which a group is rounded might overflow.


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    engine: ComputeEngine | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    frozen: bool = False,
) -> Decoder:
    """Load a language model of the GPT-2 or Llama family, from a folder or a Hugging Face name, in evaluation mode.

    It maps token ids (batch, time) to float32 logits (batch, time, vocabulary). Weights keep their stored type, unless
    `dtype` names another. With `quantize`, which is "int8" or "int4", its matrices are rounded to such integers. With
    `frozen`, its weights are constants that stay as they lie, so the built-in registry has its kernels.
    """
    checked_kind(quantize)  # This comes before the files are fetched.
    engine, source = engine_or_shared(engine), locate(name_or_folder)
    model = load_model(source, read_config(source), engine, dtype, quantize)
    return freeze_in_place(model, prepare=False) if frozen else model


def new_model(config: DecoderConfig, engine: ComputeEngine) -> Decoder:
    """Return a model of the configuration's architecture, without a checkpoint's weights."""
    if isinstance(config, LlamaConfig):
        return Llama(config, engine)
    assert isinstance(config, GPT2Config)
    return GPT2(config, engine)


def load_model(
    source: ModelFiles,
    config: DecoderConfig,
    engine: ComputeEngine,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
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
    config = dataclasses.replace(config, dtype=wanted or FLOAT_TYPES.get(largest.dtype, "float32"), quantize=quantize)
    with without_initialisation():
        model = new_model(config, engine)
    # A float32 matrix stays by itself, since most are large enough to get huge pages of their own.
    place_together([*{id(x.data): x.data for x in named_tensors(model).values() if x.dtype != np.float32}.values()])
    # The largest comes first, so that its temporary copy exists while the model's memory is still untouched.
    for parameter, weight in sorted(_matched(source, model, stored), key=lambda pair: -math.prod(pair[0].shape)):
        if isinstance(parameter, QuantizedWeight):
            parameter.fill(functools.partial(_finite_rows, weight, parameter.transposed), PIECE // parameter.inputs)
            continue
        array = weight.read(wanted)
        if array.dtype == parameter.dtype:
            engine.write(parameter.data, array)
        else:
            parameter.replace_data(engine.from_matrix(array))
    SYSTEM.trim_heap()  # The pieces that were read lie freed between the weights.
    engine.report_memory("model-built")
    model.source = source
    return model.eval()


def _finite_rows(weight: StoredWeight, transposed: bool, start: int, stop: int) -> NDArray[Any]:
    """Return some rows of a stored matrix, or of its transpose, and refuse values that no integer can stand for."""
    part = slice(start, stop)
    rows = weight.read("float32", slice(None), part).T if transposed else weight.read("float32", part)
    if not -LARGEST_QUANTIZED < rows.min() <= rows.max() < LARGEST_QUANTIZED:
        raise ExprcError(
            "corrupt-checkpoint",
            f"{weight.name} in {weight.path} has a value that is NaN, infinite or huge, and so cannot be quantised.",
        )
    return rows


def _has_own_head(stored: dict[str, StoredWeight]) -> bool:
    """Return whether the stored head differs from the embeddings.

    A head that was trained apart counts, as in transformers, even where config.json still calls it tied.
    """
    both = [stored[x] for x in ("lm_head.weight", "transformer.wte.weight", "model.embed_tokens.weight") if x in stored]
    for weight in both:
        weight.check_dtype()
    if len(both) != 2 or both[0].shape != both[1].shape or len(both[0].shape) != 2:
        return len(both) == 2
    rows, width = both[0].shape
    step = max(PIECE // max(width, 1), 1)
    parts = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
    return not all(np.array_equal(both[0].read(None, part), both[1].read(None, part)) for part in parts)


def _model_name(stored_name: str) -> str:
    """Return the model's name for a weight. A checkpoint that was saved without its head has no prefix on the rest."""
    for body, parts in _BODIES.items():
        if stored_name.startswith(parts):
            return body + stored_name
    return stored_name


def _places(model: Module) -> dict[str, TensorRef | QuantizedWeight]:
    """Return what a checkpoint fills, by its names. The buffers of a quantised weight are filled together."""
    return {x.name: x.value for x in find_members(model) if isinstance(x.value, Parameter | QuantizedWeight)}


def _matched(
    source: ModelFiles, model: Module, stored: dict[str, StoredWeight]
) -> list[tuple[TensorRef | QuantizedWeight, StoredWeight]]:
    """Pair each of the model's parameters with the weight that fills it. A tied one may have either of its names."""
    tensors = _places(model)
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
