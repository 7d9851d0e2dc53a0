"""Draws single random numbers inside a kernel, with NumPy's own C functions on the generator's own state.

So the numbers, and the state that the generator is left in, are those of the plain function. NumPy exports these
functions for this use, and declares them in `numpy/random/distributions.h`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT64, DType
from exprc.ir.serial.builder import ZERO, literal
from exprc.ir.serial.kernel import Draw, Operand
from exprc.ir.serial.recipes import HostCall, Kind, Recipe
from exprc.tracing.nests.boxing import Boxes, call_of
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.reads import Step
from exprc.tracing.nests.scalars.conversions import as_index, as_number
from exprc.tracing.nests.values import Number, Unsupported, Value, from_constant

_ZERO, _ONE = from_constant(0.0), from_constant(1.0)
# The runtime takes the lock, and finds the state in the capsule.
_PARTS = operator.attrgetter(*[f"_bit_generator.{name}" for name in ("lock.acquire", "lock.release", "capsule")])


def _draw(nest: Nest, generator: Value, name: str, dtype: DType, *operands: Operand) -> Operand:
    address = nest.outside.read(Step.SYMBOL, 0, name)
    if not isinstance(address, Number):
        raise Unsupported(f"NumPy does not export {name}")
    locking = HostCall(call_of(_PARTS, Boxes(nest).recipe(generator)), Recipe(Kind.ARGUMENT))
    if locking not in nest.host_calls:
        nest.host_calls.append(locking)
    drawn = nest.code.temporary(dtype)
    nest.code.emit(Draw(drawn, nest.host_calls.index(locking), address.operand, operands, nest.exit()))
    nest.note_draw(generator)
    nest.tally.element_accesses += nest.trips if nest.loop_depth else 0
    return drawn


def _real(nest: Nest, value: Value) -> Operand:
    return nest.code.convert(as_number(value).operand, FLOAT64)


def _positive(nest: Nest, value: Operand) -> Operand:
    """Python is left to deal with a parameter that is not finite and above zero."""
    nest.check(nest.code.all(nest.code("greater", value, 0), nest.code("isfinite", value)))
    return value


def _standard(name: str) -> Callable[..., Value]:
    return lambda nest, generator, /: Number(float, (_draw(nest, generator, f"random_standard_{name}", FLOAT64),))


def _uniform(nest: Nest, generator: Value, /, low: Value = _ZERO, high: Value = _ONE) -> Value:
    start = _real(nest, low)
    span = _positive(nest, nest.code("subtract", _real(nest, high), start))
    return Number(float, (_draw(nest, generator, "random_uniform", FLOAT64, start, span),))


def _normal(nest: Nest, generator: Value, /, loc: Value = _ZERO, scale: Value = _ONE) -> Value:
    parameters = _real(nest, loc), _positive(nest, _real(nest, scale))
    return Number(float, (_draw(nest, generator, "random_normal", FLOAT64, *parameters),))


def _exponential(nest: Nest, generator: Value, /, scale: Value = _ONE) -> Value:
    return Number(float, (_draw(nest, generator, "random_exponential", FLOAT64, _positive(nest, _real(nest, scale))),))


def _integers(kind: type, is_masked: bool) -> Callable[..., Value]:
    """`RandomState` rejects the draws that a mask leaves too large, and `Generator` multiplies instead."""

    def rule(nest: Nest, generator: Value, /, low: Value, high: Value | None = None) -> Value:
        code, bounds = nest.code, [as_index(nest, each) for each in (low, high) if each is not None]
        first, end = [ZERO, *bounds][-2:]
        nest.check(code("less", first, end))
        mask = largest = code("subtract", nest.checked("subtract", end, first), 1)
        for shift in (1, 2, 4, 8, 16, 32) if is_masked else ():
            mask = code("bitwise_or", mask, code("right_shift", mask, shift))
        operands = first, largest, mask, literal(is_masked, BOOL)
        return Number(kind, (_draw(nest, generator, "random_bounded_uint64", INT64, *operands),))

    return rule


# These are by the name of the generator's class, and of its method.
RULES: dict[tuple[str, str], Callable[..., Value]] = {
    ("Generator", "random"): _standard("uniform"),
    ("Generator", "standard_normal"): _standard("normal"),
    ("Generator", "standard_exponential"): _standard("exponential"),
    ("Generator", "uniform"): _uniform,
    ("Generator", "normal"): _normal,
    ("Generator", "exponential"): _exponential,
    ("Generator", "integers"): _integers(np.int64, is_masked=False),
    **{("RandomState", name): _standard("uniform") for name in ("random", "random_sample", "rand")},
    ("RandomState", "uniform"): _uniform,
}
if np.dtype("l") == np.int64:  # `randint` draws a C long, and refuses bounds that do not fit one.
    RULES["RandomState", "randint"] = _integers(int, is_masked=True)
