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
from exprc.support.symbolic import computed

_SIGNIFICANT_BITS = {FLOAT8: 4, BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}
_BITS_PER_DRAW = 24  # A float32 holds this many exactly.
_STREAM_SHIFT = 56  # Element counts stay below 2**48, which leaves the counter's top bits to tell draws apart.


def indices(length: int, weak: bool = False) -> Node:
    """Return the integers from 0 to `length` - 1. If they are `weak`, they take the other operand's dtype."""
    return make(ir.Iota(length, weak))


def full(shape: Any, value: Node, dtype: DType) -> Node:
    check_fits(value, dtype)
    return broadcast_to(cast(value, dtype), shape)


def arange(start: float, stop: float, step: float, dtype: DType | None) -> Node:
    if step == 0 or not all(isinstance(x, int) or math.isfinite(x) for x in (start, stop, step)):
        raise ArgumentError("bad-range", f"cannot count from {start} to {stop} in steps of {step}.")
    are_integers = all(isinstance(number, int) for number in (start, stop, step))
    length = computed(int, -((start - stop) // step) if are_integers else math.ceil((stop - start) / step))
    dtype = dtype or (INT64 if are_integers else FLOAT64)
    # As NumPy does, convert the first two values and go on in steps of their difference.
    first, second = (cast(scalar(number), dtype) for number in (start, start + step))
    offsets = apply("multiply", promote_to(indices(max(length, 0)), dtype), apply("subtract", second, first))
    return apply("add", first, offsets)


def uniform(shape: Any, seed: Node, dtype: DType) -> Node:
    """Return random numbers in [0, 1). Element i depends on the seed and on i alone."""
    return _random_fractions(shape, seed, dtype, stream=0)


def normal(shape: Any, seed: Node, dtype: DType) -> Node:
    """Return random numbers of the standard normal distribution, by the Box-Muller transform."""
    for_radius = _random_fractions(shape, seed, dtype.arithmetic, stream=1)
    for_angle = _random_fractions(shape, seed, dtype.arithmetic, stream=2)
    radius = apply("sqrt", apply("multiply", -2.0, apply("log", apply("subtract", 1.0, for_radius))))
    angle = apply("multiply", for_angle, 2 * math.pi)
    return promote_to(apply("multiply", radius, apply("cos", angle)), dtype)


def _random_fractions(shape: Any, seed: Node, dtype: DType, stream: int) -> Node:
    """Return numbers in [0, 1) with as many random bits as the dtype holds. Each stream is independent of the rest."""
    if dtype.kind != "f":
        raise DTypeError("dtype-conflict", f"random numbers are floats, not {dtype}.")
    if not seed.dtype.is_integer or seed.ndim:
        raise DTypeError("bad-seed", f"the seed must be one integer, not {seed.dtype} of shape {seed.shape}.")
    lengths = shape_of(shape)
    counter = reshape(indices(math.prod(lengths)), lengths)
    key = cast(seed, UINT64)

    def draw(number: int, bit_count: int) -> Node:
        """Return the stream's first or second draw, which is a whole number of this many random bits."""
        word = apply("random_bits", apply("add", counter, (2 * stream + number) << _STREAM_SHIFT), key)
        return promote_to(cast(apply("right_shift", word, 32 - bit_count), INT32), dtype)

    bits = _SIGNIFICANT_BITS[dtype]
    leading_bits = min(bits, _BITS_PER_DRAW)
    fraction = apply("multiply", draw(0, leading_bits), 2.0**-leading_bits)
    if bits == leading_bits:
        return fraction
    return apply("add", fraction, apply("multiply", draw(1, bits - leading_bits), 2.0**-bits))
