"""Arrays that are formulas of their own indices, and so need no memory."""

import math
from typing import Any

from exprc.errors import ArgumentError, DTypeError
from exprc.ir.builders.arguments import shape_of
from exprc.ir.builders.elementwise import apply, cast, check_fits, promote_to, scalar
from exprc.ir.builders.views import broadcast_to, reshape
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from exprc.ir.graph.nodes import Node, make


def indices(length: int, weak: bool = False) -> Node:
    return make(ir.Iota(length, weak))


def full(shape: Any, value: Node, dtype: DType) -> Node:
    check_fits(value, dtype)
    return broadcast_to(cast(value, dtype), shape)


def arange(start: float, stop: float, step: float, dtype: DType | None) -> Node:
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ArgumentError("bad-range", f"cannot count from {start} to {stop} in steps of {step}.")
    whole = all(isinstance(number, int) for number in (start, stop, step))
    length = int(-((start - stop) // step) if whole else math.ceil((stop - start) / step))
    dtype = dtype or (INT64 if whole else FLOAT64)
    # As NumPy does, convert the first two values and go on in steps of their difference.
    first, second = (cast(scalar(number), dtype) for number in (start, start + step))
    steps = apply("multiply", promote_to(indices(max(length, 0)), dtype), apply("subtract", second, first))
    return apply("add", first, steps)


def uniform(shape: Any, seed: Node, dtype: DType) -> Node:
    """In [0, 1). Element i depends on the seed and on i alone."""
    return _fractions(shape, seed, dtype, stream=0, bits=_SIGNIFICANT_BITS.get(dtype, 0))


def normal(shape: Any, seed: Node, dtype: DType) -> Node:
    """By the Box-Muller transform."""
    wide = dtype.arithmetic
    size, turn = (_fractions(shape, seed, wide, stream, _SIGNIFICANT_BITS.get(wide, 0)) for stream in (1, 2))
    radius = apply("sqrt", apply("multiply", -2.0, apply("log", apply("subtract", 1.0, size))))
    return promote_to(apply("multiply", radius, apply("cos", apply("multiply", turn, 2 * math.pi))), dtype)


_SIGNIFICANT_BITS = {FLOAT8: 4, BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}
_STREAM_SHIFT = 56  # element counts stay below 2**48, which leaves the counter's top bits to tell draws apart


def _fractions(shape: Any, seed: Node, dtype: DType, stream: int, bits: int) -> Node:
    if dtype.kind != "f":
        raise DTypeError("dtype-conflict", f"random numbers are floats, not {dtype}.")
    if not seed.dtype.is_integer or seed.ndim:
        raise DTypeError("bad-seed", f"the seed must be one integer, not {seed.dtype} of shape {seed.shape}.")
    lengths = shape_of(shape)
    counter, key = reshape(indices(math.prod(lengths)), lengths), cast(seed, UINT64)

    def draw(word: int, count: int) -> Node:
        random = apply("random_bits", apply("add", counter, (2 * stream + word) << _STREAM_SHIFT), key)
        return promote_to(cast(apply("right_shift", random, 32 - count), INT32), dtype)

    leading = min(bits, 24)
    fraction = apply("multiply", draw(0, leading), 2.0**-leading)
    return fraction if bits == leading else apply("add", fraction, apply("multiply", draw(1, bits - 24), 2.0**-bits))
