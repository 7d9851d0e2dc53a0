"""The ops that take complex numbers apart and put them together, and the terms that complex formulas are written in.

No code generator meets a complex number. Inside a kernel one is a `Pair` of real values, and `complex_table.py` has the
formula that applies each op to pairs.

Within a backward pass, the gradient of a complex value `z` is the `g` for which the output changes by `real(g * dz)`.
So a function that has a complex derivative multiplies by it, just as a real function does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from exprc.ir.graph.dtypes import COMPLEX64, COMPLEX128, FLOAT32, DType
from exprc.ir.graph.elementwise.dtype_rules import promote
from exprc.ir.graph.elementwise.op import Make, Op, Term, numpy_op
from exprc.ir.graph.tensor_types import TensorType


class MakePairs(Make, Protocol):
    """This is what complex formulas need of a kernel's builder, besides its ops."""

    def literal(self, number: float, dtype: DType) -> Term: ...

    def dropping(self, kept: Term, dropped: Term) -> Term: ...

    def pair(self, real: Term, imag: Term) -> Term: ...


class Real:
    """A Real gives Python's operators to a float or a truth value inside a kernel."""

    def __init__(self, make: MakePairs, term: Term) -> None:
        self.make = make
        self.term = term

    @property
    def is_single(self) -> bool:
        """Tell whether this is a float32, which is a part of a complex64."""
        return self.term.dtype is FLOAT32

    def apply(self, op: str, *others: Real | float) -> Real:
        """Apply an op of the op table, with this value as its first operand."""
        return Real(self.make, self.make(op, self.term, *[x.term if isinstance(x, Real) else x for x in others]))

    def like(self, number: float) -> Real:
        """Return a constant of this value's dtype."""
        return Real(self.make, self.make.literal(number, self.term.dtype))

    def select(self, if_true: Real | float, if_false: Real | float) -> Real:
        """Choose by this truth value. One of the choices must be a `Real`, which gives the other its dtype."""
        return self.apply("where", if_true, if_false)

    def equals(self, other: Real | float) -> Real:
        return self.apply("equal", other)

    def with_sign_of(self, other: Real) -> Real:
        return self.apply("copysign", other)

    def without(self, other: Real) -> Real:
        """Return this value, for a formula that has no use for the other."""
        return Real(self.make, self.make.dropping(self.term, other.term))

    def multiply_add(self, factor: Real, addend: Real) -> Real:
        return Real(self.make, self.make.multiply_add(self.term, factor.term, addend.term))

    def __add__(self, other: Real | float) -> Real:
        return self.apply("add", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.apply("subtract", other)

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __mul__(self, other: Real | float) -> Real:
        return self.apply("multiply", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def __neg__(self) -> Real:
        return self.apply("negative")

    def __abs__(self) -> Real:
        return self.apply("absolute")

    def __lt__(self, other: Real | float) -> Real:
        return self.apply("less", other)

    def __gt__(self, other: Real | float) -> Real:
        return self.apply("greater", other)

    def __ge__(self, other: Real | float) -> Real:
        return self.apply("greater_equal", other)

    def __and__(self, other: Real) -> Real:
        return self.apply("bitwise_and", other)

    def __or__(self, other: Real) -> Real:
        return self.apply("bitwise_or", other)

    def __invert__(self) -> Real:
        return self.apply("invert")


class Pair(NamedTuple):
    """A Pair is a complex number inside a kernel."""

    real: Real
    imag: Real

    def like(self, real: float, imag: float = 0.0) -> Pair:
        """Return a constant of this number's dtype."""
        return Pair(self.real.like(real), self.real.like(imag))

    def scaled(self, factor: Real | float) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def is_zero(self) -> Real:
        return self.real.equals(0.0) & self.imag.equals(0.0)

    def either_part(self, test: str) -> Real:
        """Return whether an op such as "isnan" holds for the real part or for the imaginary one."""
        return self.real.apply(test) | self.imag.apply(test)

    def magnitude(self) -> Real:
        return self.real.apply("hypot", self.imag)


def choose(condition: Real, if_true: Pair, if_false: Pair) -> Pair:
    return Pair(condition.select(if_true.real, if_false.real), condition.select(if_true.imag, if_false.imag))


def _part_rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
    return operands[0].dtype, operands[0].dtype.part


def _from_parts_rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
    common = promote(operands)
    if common.is_complex:
        raise TypeError("the parts of a complex number are real")
    result = COMPLEX64 if common.arithmetic is FLOAT32 else COMPLEX128
    return result.part, result.part, result


def _from_parts(real: Any, imag: Any) -> Any:
    """`real + 1j * imag` would not do, because it makes a NaN of the real part where the imaginary one is infinite."""
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, 1j))
    result.real, result.imag = real, imag
    return result


# The expansions in these rows are for real operands.
ROWS = (
    Op("real", 1, _part_rule, np.real, derivative=lambda f, g, y, x: (g,), expansion=lambda make, dtype, x: x, cost=0),
    Op(
        "imag",
        arity=1,
        dtype_rule=_part_rule,
        meaning=np.imag,
        derivative=lambda f, g, y, x: (f.from_parts(0.0, -g),),
        expansion=lambda make, dtype, x: make.dropping(make.literal(0, dtype), x),
        cost=0,
    ),
    Op(
        "from_parts",
        arity=2,
        dtype_rule=_from_parts_rule,
        meaning=_from_parts,
        derivative=lambda f, g, y, real, imag: (f.real(g), -f.imag(g)),
        expansion=lambda make, dtype, real, imag: make.pair(real, imag),
        cost=0,
    ),
    numpy_op("conjugate", derivative=lambda f, g, y, x: (f.conjugate(g),), expansion=lambda make, dtype, x: x),
)
