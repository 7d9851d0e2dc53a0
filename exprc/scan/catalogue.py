"""What exprc's own registry covers: every layer, every model as a whole, and every primitive of an engine.

Each entry is run on an engine without data. Tests fail if a public layer or primitive is missing here.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from exprc import ComputeEngine, InitSpec, Tensor, dsl, nn
from exprc.nn import formulas
from exprc.nn.generation import greedy_tokens
from exprc.nn.gpt2 import GPT2, GPT2Config

Entry: TypeAlias = tuple[str, Callable[[ComputeEngine, str], object]]  # which also gets a dtype

WIDTH = 64
_FLAGS = list(itertools.product((False, True), repeat=2))
_LABELS = [np.zeros(shape, dtype) for shape in (8, (2, 4)) for dtype in (np.int64, np.int32, np.float32)]
_INITS = (InitSpec.zero(), InitSpec.constant(0.5), InitSpec.uniform(0, 1), InitSpec.normal(0, 1))
GPT2_CONFIG = GPT2Config(
    vocabulary=96,
    context=256,
    width=WIDTH,
    inner_width=4 * WIDTH,
    layers=3,  # the first, the last and those between fuse differently
    heads=4,
    activation=formulas.gelu_tanh,
    norm_epsilon=1e-5,
    scales_by_head_width=True,
    scales_by_depth=False,
    ties_embeddings=True,
    stop_tokens=frozenset(),
)


# Each gets the keyword arguments `engine` and `dtype`.
LAYERS: dict[str, Callable[..., list[Callable[..., Any]]]] = {
    "Linear": lambda **place: [nn.Linear(WIDTH, 32, bias, **place) for bias in (True, False)],
    "Embedding": lambda **place: [nn.Embedding(96, WIDTH, **place)],
    "LayerNorm": lambda **place: [nn.LayerNorm(WIDTH, 1e-5, *flags, **place) for flags in _FLAGS],
    "GELU": lambda **place: [nn.GELU(), nn.GELU("tanh")],
    "Sequential": lambda **place: [
        nn.Sequential(nn.Linear(WIDTH, 32, **place), gelu, nn.Linear(32, 16, **place))
        for gelu in (nn.GELU(), nn.GELU("tanh"))
    ],
}

# Each gets an engine and two square tensors.
PRIMITIVES: dict[str, Callable[[Any, Any, Any], object]] = {
    "matmul": lambda e, a, b: [e.matmul(a, b, *flags) for flags in _FLAGS],
    "batched_matmul": lambda e, a, b: [
        e.batched_matmul(*[_like(a, batch * WIDTH, WIDTH) for _ in "ab"], batch, *flags, 0.5)
        for batch, flags in itertools.product((1, 4), _FLAGS)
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
    "outer_col": lambda e, a, b: [e.outer_col(a, b, 4, scale) for scale in (None, _like(a, WIDTH, WIDTH))],
    "scan_prefix_outer": lambda e, a, b: _prefix_scans(e, a),
    "scan_suffix_outer": lambda e, a, b: [
        e.scan_suffix_outer(_like(a, 4 * WIDTH, WIDTH), a, b, 4, 2, causal, boundary)
        for causal, boundary in ((False, None), (True, None), (True, _like(a, 1, 8 * WIDTH)))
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
    for name, build in LAYERS.items():
        yield f"nn.{name}", functools.partial(_run_layers, build, name == "Embedding")
    yield "softmax", functools.partial(_run_layers, lambda **place: [formulas.softmax], False)
    yield "GPT-2", _run_gpt2
    for name, call in PRIMITIVES.items():
        yield f"engine.{name}", functools.partial(_run_primitive, call)


def _run_layers(build: Callable[..., Any], takes_ids: bool, engine: ComputeEngine, dtype: str) -> None:
    for layer, leading in itertools.product(build(engine=engine, dtype=dtype), ((), (12,), (2, 12))):
        x = engine.create_tensor(*leading, WIDTH, dtype=np.int64 if takes_ids else dtype)
        dsl.compute(engine, layer(dsl.leaf(x)))


def _run_gpt2(engine: ComputeEngine, dtype: str) -> None:
    """Lengths of 1 can change where kernels are cut, so they are scanned too."""
    for activation in (formulas.gelu_tanh, formulas.gelu):
        model = GPT2(dataclasses.replace(GPT2_CONFIG, activation=activation, dtype=dtype), engine)
        for prompt, count in ((1, 1), (1, 3), (12, 1), (12, 5)):
            list(greedy_tokens(model, [0] * prompt, count))
        for shape in ((1, 1), (1, 12), (2, 1), (2, 12)):
            dsl.compute(engine, model(engine.create_tensor(shape, dtype=np.int64)))


def _run_primitive(call: Callable[..., object], engine: ComputeEngine, dtype: str) -> None:
    a = engine.create_tensor(WIDTH, WIDTH, dtype=dtype, init=InitSpec.uninitialized())
    call(engine, a, _like(a, WIDTH, WIDTH))


def _like(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.engine.create_tensor(shape, dtype=tensor.dtype, init=InitSpec.uninitialized())


def _prefix_scans(engine: ComputeEngine, a: Tensor) -> None:
    k, v, p, r = (_like(a, WIDTH, WIDTH) for _ in range(4))
    for causal, boundary in ((False, None), (True, None), (True, _like(a, 1, 8 * WIDTH))):
        for a0, b0 in ((None, None), (_like(a, WIDTH, 4), _like(a, WIDTH, 4))):
            engine.scan_prefix_outer(k, v, p, r, 4, 2, causal, a0, b0, boundary, return_state=True)
            engine.scan_prefix_outer(k, v, p, r, 4, 2, causal, a0, b0, boundary)


def _convolution() -> tuple[int, ...]:
    """Of 3×3 windows over 2×2 images with WIDTH elements in all."""
    return WIDTH // 4, 2, 2, 3, 1, 1, 2, 2
