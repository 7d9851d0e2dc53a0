"""The catalogue lists what exprc's own registry covers: every layer, every whole model, and every primitive.

Each entry is run on an engine without data. Tests fail if a public layer or primitive is missing here. An install from
source builds only the *core* of it, so as to be quick.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc import ComputeEngine, InitSpec, Tensor, dsl, jit, nn
from exprc.nn import formulas
from exprc.nn.pretrained.decoder import DecoderConfig
from exprc.nn.pretrained.gpt2 import GPT2Config
from exprc.nn.pretrained.llama import LlamaConfig
from exprc.nn.pretrained.loading import new_model
from exprc.precompile.backward import run_gradients
from exprc.precompile.probes import Sizes
from exprc.serving import Generator


class Entry(NamedTuple):
    """Something to run, given an engine and a dtype, and the `place` that the manifest lists its kernels under.

    There are too many kernels to build every variant of each, so most entries are tried only at the `sizes` seen.
    """

    place: str
    run: Callable[[ComputeEngine, str], object]
    sizes: Sizes = Sizes.SEEN
    is_core: bool = False


WIDTH = 64
_FLAGS = list(itertools.product((False, True), repeat=2))
_LABELS = [np.zeros(shape, dtype) for shape in (8, (2, 4)) for dtype in (np.int64, np.int32, np.float32)]
_INITS = (InitSpec.zero(), InitSpec.constant(0.5), InitSpec.uniform(0, 1), InitSpec.normal(0, 1))
_DECODER: dict[str, Any] = {
    "vocabulary": 96,
    "context": 256,
    "width": 64,
    "inner_width": 128,
    "heads": 4,
    "head_width": 16,
    "norm_epsilon": 1e-5,
    "ties_embeddings": True,
    "stop_tokens": frozenset(),
    "layers": 3,  # The first layer, the last one and those between fuse differently.
}
GPT2_CONFIG = GPT2Config(**_DECODER, kv_heads=4, activation=formulas.gelu_tanh)
LLAMA_CONFIG = LlamaConfig(**_DECODER, kv_heads=2, activation=formulas.silu, frequencies=(1.0,) * 8)

_WIDE = -1  # In a shape this stands for WIDTH, which a test changes to show that kernels do not depend on it.
_VECTORS, _SEQUENCES = [(_WIDE,), (12, _WIDE), (2, 12, _WIDE)], [(12, _WIDE), (2, 12, _WIDE)]
_IMAGES, _TOKENS = [(2, 4, 8, 8)], [(2, 12)]


class Layers(NamedTuple):
    """Some layers of one class, and the shapes to call each with. `build` takes the keywords `engine` and `dtype`."""

    build: Callable[..., list[Callable[..., Any]]]
    shapes: Sequence[tuple[int, ...]] = _VECTORS
    takes_ids: bool = False


def _one(name: str, *arguments: Any, placed: bool = True) -> Callable[..., list[Callable[..., Any]]]:
    """Return a `build` for the one layer `nn.<name>(*arguments)`. Unless `placed`, it takes no engine or dtype."""
    return lambda **place: [getattr(nn, name)(*map(_sized, arguments), **(place if placed else {}))]


def _sized(size: Any) -> Any:
    """Put WIDTH in place of `_WIDE`, in a length or a shape."""
    if isinstance(size, tuple):
        return [_sized(length) for length in size]
    return WIDTH if size == _WIDE else size


def _attentions(kind: Any) -> Callable[..., list[Callable[..., Any]]]:
    return lambda **place: [kind(WIDTH, 4, **place), kind(WIDTH, 4, num_kv_heads=2, **place)]


class _Outputs(nn.Module):
    """This is a recurrent layer that gives its outputs without its last state."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def forward(self, x: Any) -> Any:
        return self.layer(x)[0]


def _recurrent(kind: Any) -> Callable[..., list[Callable[..., Any]]]:
    return lambda **place: [_Outputs(kind(WIDTH, 32, batch_first=flag, **place)) for flag in (False, True)]


LAYERS = {
    "Linear": Layers(lambda **place: [nn.Linear(WIDTH, 32, bias, **place) for bias in (True, False)]),
    "Embedding": Layers(_one("Embedding", 96, _WIDE), takes_ids=True),
    "LayerNorm": Layers(lambda **place: [nn.LayerNorm(WIDTH, 1e-5, *flags, **place) for flags in _FLAGS]),
    "GELU": Layers(lambda **place: [nn.GELU(), nn.GELU("tanh")]),
    "Sequential": Layers(
        lambda **place: [
            nn.Sequential(nn.Linear(WIDTH, 32, **place), gelu, nn.Linear(32, 16, **place))
            for gelu in (nn.GELU(), nn.GELU("tanh"))
        ]
    ),
    **{name: Layers(_one(name, placed=False)) for name in ("ReLU", "SiLU", "SwiGLU", "SquaredReLUGLU", "Softmax")},
    **{
        name: Layers(_one(name, placed=False), _SEQUENCES)
        for name in ("Flatten", "SinusoidalPositions", "RotaryPositions")
    },
    "ALiBi": Layers(_one("ALiBi", placed=False), _IMAGES),
    "LearnedPositions": Layers(_one("LearnedPositions", 16, _WIDE), _SEQUENCES),
    "BitLinear": Layers(_one("BitLinear", _WIDE, 32), _SEQUENCES),
    "Dropout": Layers(lambda engine, dtype: [nn.Dropout(engine=engine)]),
    "RMSNorm": Layers(_one("RMSNorm", _WIDE)),
    "BatchNorm": Layers(
        lambda **place: [nn.BatchNorm(4, **place).train(mode) for mode in (True, False)], [(6, 4), *_IMAGES]
    ),
    "FeedForward": Layers(_one("FeedForward", _WIDE), _SEQUENCES),
    "Conv1d": Layers(_one("Conv1d", 4, 8, 3), [(2, 4, 8)]),
    "ConvTranspose2d": Layers(_one("ConvTranspose2d", 4, 8, 2, 2), _IMAGES),
    "Conv2d": Layers(_one("Conv2d", 4, 8, 3), _IMAGES),
    "MaxPool2d": Layers(_one("MaxPool2d", 2, placed=False), _IMAGES),
    "AvgPool2d": Layers(_one("AvgPool2d", 2, placed=False), _IMAGES),
    "AdaptiveAvgPool2d": Layers(_one("AdaptiveAvgPool2d", 1, placed=False), _IMAGES),
    "Upsample": Layers(_one("Upsample", None, 2, placed=False), _IMAGES),
    "GroupNorm": Layers(_one("GroupNorm", 2, 4), _IMAGES),
    "PatchEmbedding": Layers(_one("PatchEmbedding", 4, _WIDE, 2), _IMAGES),
    "SelfAttention": Layers(_attentions(nn.SelfAttention), _SEQUENCES[1:]),
    "CausalAttention": Layers(_attentions(nn.CausalAttention), _SEQUENCES[1:]),
    "CrossAttention": Layers(_one("CrossAttention", _WIDE, 4), _SEQUENCES[1:]),
    "LinearAttention": Layers(_one("LinearAttention", _WIDE, 4), _SEQUENCES[1:]),
    "LSTM": Layers(_recurrent(nn.LSTM), _SEQUENCES[1:]),
    "GRU": Layers(_recurrent(nn.GRU), _SEQUENCES[1:]),
}
_COMMON_LAYERS = ("Linear", "Embedding", "LayerNorm", "GELU", "Sequential", "RMSNorm", "Softmax")

# Each model is run and trained as the examples do it.
MODELS = {
    "MLP": Layers(_one("MLP", (_WIDE, 32, 24, 10)), [(12, _WIDE)]),
    "CNN": Layers(_one("CNN", 8, 1, 10), [(12, 1, 8, 8)]),
    "ViT": Layers(_one("ViT", 8, 1, 10, 2, _WIDE, 3, 4), [(12, 1, 8, 8)]),
    "GPT": Layers(_one("GPT", 96, 16, _WIDE, 3, 4), _TOKENS, takes_ids=True),
    "LinearGPT": Layers(_one("LinearGPT", 96, _WIDE, 3, 4), _TOKENS, takes_ids=True),
}

# Each function calls a primitive in all of its forms. It gets an engine `e` and two square tensors.
PRIMITIVES: dict[str, Callable[[Any, Any, Any], object]] = {
    "matmul": lambda e, a, b: [
        *(e.matmul(a, b, *flags) for flags in _FLAGS),
        *(e.matmul(_like(a, 1, WIDTH), b, False, flag) for flag in (False, True)),
        e.matmul(a, _like(a, WIDTH, 1)),
        e.matmul(a, a, False, True),  # One tensor in both places makes another kernel.
    ],
    "batched_matmul": lambda e, a, b: [
        *(
            e.batched_matmul(*[_like(a, batch * WIDTH, WIDTH) for _ in "ab"], batch, *flags, 0.5)
            for batch, flags in itertools.product((1, 4), _FLAGS)
        ),
        e.batched_matmul(a, b, 4, False, True, 2),
        e.batched_matmul(a, a, 4, False, True),
    ],
    "matmul_with_bias": lambda e, a, b: [e.matmul_with_bias(a, b, _like(a, WIDTH, 1), *x) for x in _FLAGS],
    "add_inplace": lambda e, a, b: [e.add_inplace(a, x) for x in (a, b)],
    "accumulate": lambda e, a, b: e.accumulate(a, b),
    "scale_inplace": lambda e, a, b: [e.scale_inplace(a, factor) for factor in (0.5, 2)],
    "zero": lambda e, a, b: e.zero(a),
    "row_reduce_sum": lambda e, a, b: e.row_reduce_sum(a),
    "col_reduce_sum": lambda e, a, b: e.col_reduce_sum(a),
    "col_reduce_max": lambda e, a, b: e.col_reduce_max(a),
    "grouped_reduce_sum": lambda e, a, b: e.grouped_reduce_sum(a, 4, WIDTH // 4),
    "grouped_reduce_max": lambda e, a, b: e.grouped_reduce_max(a, 4, WIDTH // 4),
    "slice_rows": lambda e, a, b: e.slice_rows(a, 4, 8),
    "clone": lambda e, a, b: e.clone(a),
    "transpose": lambda e, a, b: e.transpose(a),
    "insert_rows": lambda e, a, b: e.insert_rows(a, 4, _like(a, 8, WIDTH)),
    "copy_from": lambda e, a, b: [e.copy_from(a, np.zeros(a.shape, given)) for given in (a.dtype, np.float32)],
    "gather_rows": lambda e, a, b: [e.gather_rows(a, labels) for labels in _LABELS],
    "scatter_add_rows": lambda e, a, b: [e.scatter_add_rows(a, labels, _like(a, 8, WIDTH)) for labels in _LABELS],
    "rearrange_3d": lambda e, a, b: [
        e.rearrange_3d(a, WIDTH, 4, WIDTH // 4),
        e.rearrange_3d(a, WIDTH // 4, 4, WIDTH, inverse=True),
    ],
    "im2col": lambda e, a, b: e.im2col(a, *_convolution()),
    "col2im": lambda e, a, b: e.col2im(_like(a, WIDTH // 4 * 9, 4 * WIDTH), *_convolution()),
    "outer_col": lambda e, a, b: [
        *(e.outer_col(a, b, 4, scale) for scale in (None, _like(a, WIDTH, WIDTH))),
        e.outer_col(a, a, 4),
    ],
    "scan_prefix_outer": lambda e, a, b: _prefix_scans(e, a),
    "scan_suffix_outer": lambda e, a, b: [
        e.scan_suffix_outer(_like(a, 4 * WIDTH, WIDTH), a, b, 4, 2, causal, boundary)
        for causal, boundary in ((False, None), (True, None), (True, _like(a, 1, WIDTH // 8 * WIDTH)))
    ],
    "create_tensor": lambda e, a, b: [
        *(
            e.create_tensor(shape, dtype=a.dtype, init=init)
            for init in _INITS
            for shape in ((WIDTH,), (8, WIDTH), (2, 8, WIDTH))
        ),
        *(e.create_tensor(WIDTH, dtype=dtype) for dtype in (np.int32, np.int64)),
    ],
    "from_matrix": lambda e, a, b: [e.from_matrix(np.zeros((8, WIDTH), given), a.dtype) for given in "fd"],
    "to_matrix": lambda e, a, b: [e.to_matrix(a, dtype) for dtype in "fd"],
    "set_index": lambda e, a, b: [e.set_index(a, 0, 0, value) for value in (0.5, 1)],
}


def entries() -> Iterator[Entry]:
    for name, layers in LAYERS.items():
        forward = functools.partial(_run_layers, layers, backward=False)
        backward = functools.partial(_run_layers, layers, backward=True)
        is_common = name in _COMMON_LAYERS
        yield Entry(f"nn.{name}", forward, Sizes.USUAL_AND_ONES if is_common else Sizes.SEEN, is_core=is_common)
        yield Entry(f"gradients of nn.{name}", backward)
    for name, model in MODELS.items():
        yield Entry(f"nn.{name}", functools.partial(_train, model))
    yield Entry("GPT-2", functools.partial(_serve, GPT2_CONFIG), Sizes.USUAL_AND_ONES, is_core=True)
    yield Entry("Llama", _serve_llama, Sizes.USUAL_AND_ONES, is_core=True)
    yield Entry("other decoders", _run_other_decoders)
    for name, call in PRIMITIVES.items():
        sizes = Sizes.SEEN if name.startswith("scan") else Sizes.USUAL_AND_ONES
        yield Entry(f"engine.{name}", functools.partial(_run_primitive, call), sizes, is_core=True)


def core_entries() -> Iterator[Entry]:
    """Yield the primitives, the common layers and serving, each tried at fewer sizes than in the full registry."""
    for entry in entries():
        if entry.is_core:
            yield entry._replace(sizes=Sizes.USUAL if entry.sizes is Sizes.USUAL_AND_ONES else Sizes.NONE)
            yield Entry(entry.place, functools.partial(_run_in_float16, entry), Sizes.NONE)


def _run_in_float16(entry: Entry, engine: ComputeEngine, dtype: str) -> None:
    """This finds the few float32 kernels that only a narrow one falls back on, such as those that round midway."""
    entry.run(engine, "float16")


def _inputs(layers: Layers, engine: ComputeEngine, dtype: str) -> Iterator[Tensor]:
    for shape in layers.shapes:
        yield engine.create_tensor(_sized(shape), dtype=np.int64 if layers.takes_ids else dtype)


def _run_layers(layers: Layers, engine: ComputeEngine, dtype: str, backward: bool) -> None:
    for layer, x in itertools.product(layers.build(engine=engine, dtype=dtype), _inputs(layers, engine, dtype)):
        args = [x, _like(x, *x.shape)] if isinstance(layer, nn.CrossAttention) else [x]
        if backward:
            run_gradients(engine, layer, args, {})
        else:
            dsl.compute(engine, layer(*map(dsl.leaf, args)))
            jit(layer, engine=engine)(*args)


def _train(models: Layers, engine: ComputeEngine, dtype: str) -> None:
    if dtype == "float8_e4m3fn":  # No precision profile has this type.
        return
    (model,), (x,) = models.build(engine=engine, dtype="float32"), _inputs(models, engine, "float32")
    assert isinstance(model, nn.Module)
    if dtype != "float32":
        model.set_precision(nn.PrecisionProfile("float32", dtype))
    labels = engine.create_tensor(x.shape if models.takes_ids else x.shape[:1], dtype=np.int64)
    nn.train_step(model, nn.cross_entropy, nn.AdamW(model.parameters()))(x, labels)
    jit(model.eval(), engine=engine)(x)


def _serve(config: DecoderConfig, engine: ComputeEngine, dtype: str, kv_dtype: str = "") -> None:
    """Decode a token for one request and for two, and read prompts of the lengths that select other code."""
    model = new_model(dataclasses.replace(config, dtype=dtype), engine)
    generator = Generator(model, kv_dtype=kv_dtype or dtype.replace("bfloat16", "float32"), cache_tokens=256)
    for prompts in ([1], [1, 1], [3], [12], [32], [64]):
        for length in prompts:
            generator.submit([0] * length, 1)
        generator.run()


def _serve_llama(engine: ComputeEngine, dtype: str) -> None:
    """Models of this family are stored in bfloat16, whose kernels have float32 ones as their twins."""
    _serve(LLAMA_CONFIG, engine, dtype.replace("float32", "bfloat16"))


def _run_other_decoders(engine: ComputeEngine, dtype: str) -> None:
    for config in (GPT2_CONFIG, dataclasses.replace(GPT2_CONFIG, activation=formulas.gelu), LLAMA_CONFIG):
        model = new_model(dataclasses.replace(config, dtype=dtype), engine)
        for shape in ((1, 1), (1, 12), (2, 1), (2, 12)):
            dsl.compute(engine, model(engine.create_tensor(shape, dtype=np.int64)))
        _serve(config, engine, dtype, "fp8" if dtype == "float16" else "")


def _run_primitive(call: Callable[..., object], engine: ComputeEngine, dtype: str) -> None:
    a = engine.create_tensor(WIDTH, WIDTH, dtype=dtype, init=InitSpec.uninitialized())
    call(engine, a, _like(a, WIDTH, WIDTH))


def _like(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.engine.create_tensor(shape, dtype=tensor.dtype, init=InitSpec.uninitialized())


def _prefix_scans(engine: ComputeEngine, a: Tensor) -> None:
    k, v, p, r = (_like(a, WIDTH, WIDTH) for _ in range(4))
    for causal, boundary in ((False, None), (True, None), (True, _like(a, 1, WIDTH // 8 * WIDTH))):
        for a0, b0 in ((None, None), (_like(a, WIDTH, 4), _like(a, WIDTH, 4))):
            engine.scan_prefix_outer(k, v, p, r, 4, 2, causal, a0, b0, boundary, return_state=True)
            engine.scan_prefix_outer(k, v, p, r, 4, 2, causal, a0, b0, boundary)


def _convolution() -> tuple[int, ...]:
    """Return `im2col`'s arguments for 3×3 windows over 2×2 images that have WIDTH elements in all."""
    return WIDTH // 4, 2, 2, 3, 1, 1, 2, 2
