"""Ops written in terms of simpler ones, so that a code generator has few to spell.

Each takes `make(op, *operands)`, the operands' dtype and the operands. A Python number among the
operands of `make` is a constant of the dtype beside it. `None` means that the op is primitive for that dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol, TypeAlias

from exprc.ir.graph.dtypes import BOOL, UINT32, UINT64, DType


class Term(Protocol):
    @property
    def dtype(self) -> DType: ...


class Make(Protocol):
    def __call__(self, op: str, *operands: Term | float) -> Term: ...

    def convert(self, operand: Term, dtype: DType) -> Term: ...


Expansion: TypeAlias = Callable[..., Term | None]


def on_bool(op: str) -> Expansion:
    return lambda make, dtype, *operands: make(op, *operands) if dtype is BOOL else None


def unless_float(make: Make, dtype: DType, x: Term) -> Term | None:
    """The identity on whole numbers."""
    return None if dtype.kind == "f" else x


def absolute(make: Make, dtype: DType, x: Term) -> Term | None:
    if dtype.kind == "i":
        return make("maximum", x, make("negative", x))
    return unless_float(make, dtype, x)


def sign(make: Make, dtype: DType, x: Term) -> Term:
    magnitude = make("absolute", x)  # keeps NaN, and clears the sign of zero as NumPy does
    return make("where", make("greater", x, 0), 1, make("where", make("less", x, 0), -1, magnitude))


def reciprocal(make: Make, dtype: DType, x: Term) -> Term:
    return make("divide" if dtype.kind == "f" else "quotient", 1, x)


def isinf(make: Make, dtype: DType, x: Term) -> Term:
    return make("equal", make("absolute", x), math.inf) if dtype.kind == "f" else make("isnan", x)


def isfinite(make: Make, dtype: DType, x: Term) -> Term:
    return make("less", make("absolute", x), math.inf) if dtype.kind == "f" else make("equal", x, x)


def ignoring_nan(op: str) -> Expansion:
    def expand(make: Make, dtype: DType, a: Term, b: Term) -> Term:
        return make("where", make("isnan", a), b, make("where", make("isnan", b), a, make(op, a, b)))

    return expand


def logical(op: str) -> Expansion:
    return lambda make, dtype, *operands: make(op, *(make.convert(operand, BOOL) for operand in operands))


def comparison(op: str) -> Expansion:
    """NumPy compares int64 with uint64 exactly: a negative number is below every unsigned one."""

    def expand(make: Make, dtype: DType, a: Term, b: Term) -> Term | None:
        if a.dtype is b.dtype:
            return None
        signed, signed_first = (a, True) if a.dtype.kind == "i" else (b, False)
        holds_when_negative = op == "not_equal" or op.startswith("less" if signed_first else "greater")
        unsigned = make(op, make.convert(a, UINT64), make.convert(b, UINT64))
        return make("where", make("less", signed, 0), holds_when_negative, unsigned)

    return expand


def fmod(make: Make, dtype: DType, a: Term, b: Term) -> Term | None:
    if dtype.kind == "f":
        return None
    rest = make("subtract", a, make("multiply", make("quotient", a, b), b))
    return make("where", make("equal", b, 0), 0, rest)


def _past_floor(make: Make, rest: Term, divisor: Term) -> Term:
    """Whether dividing toward zero, which left `rest`, ended above the floor."""
    signs_differ = make("bitwise_xor", make("less", rest, 0), make("less", divisor, 0))
    return make("bitwise_and", make("not_equal", rest, 0), signs_differ)


def remainder(make: Make, dtype: DType, a: Term, b: Term) -> Term:
    rest = make("fmod", a, b)
    floored = make("where", _past_floor(make, rest, b), make("add", rest, b), rest)
    if dtype.kind != "f":
        return floored
    return make("where", make("equal", rest, 0), make("copysign", 0, b), floored)


def floor_divide(make: Make, dtype: DType, a: Term, b: Term) -> Term:
    rest = make("fmod", a, b)
    truncated = make("divide", make("subtract", a, rest), b) if dtype.kind == "f" else make("quotient", a, b)
    floored = make("where", _past_floor(make, rest, b), make("subtract", truncated, 1), truncated)
    if dtype.kind != "f":
        return floored
    # The division above can miss a whole number by a rounding error. As Python and NumPy do, take the nearest.
    below, ratio = make("floor", floored), make("divide", a, b)
    whole = make("where", make("greater", make("subtract", floored, below), 0.5), make("add", below, 1), below)
    signed = make("where", make("equal", floored, 0), make("copysign", 0, ratio), whole)
    return make("where", make("equal", b, 0), ratio, signed)


# Threefry-2x32 with 13 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
# It needs only 32-bit additions, rotations and xors, which every device has.
THREEFRY_ROUNDS = 13
THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
THREEFRY_PARITY = 0x1BD11BDA


def random_bits(make: Make, dtype: DType, counter: Term, key: Term) -> Term:
    def words(wide: Term) -> list[Term]:
        return [make.convert(wide, UINT32), make.convert(make("right_shift", wide, 32), UINT32)]

    keys = words(key)
    keys.append(make("bitwise_xor", make("bitwise_xor", *keys), THREEFRY_PARITY))
    x, y = (make("add", word, keys[number]) for number, word in enumerate(words(counter)))
    for number in range(THREEFRY_ROUNDS):
        turn = THREEFRY_ROTATIONS[number % 8]
        x = make("add", x, y)
        y = make("bitwise_xor", x, make("bitwise_or", make("left_shift", y, turn), make("right_shift", y, 32 - turn)))
        if number % 4 == 3:
            injection = number // 4 + 1
            x = make("add", x, keys[injection % 3])
            y = make("add", y, make("add", keys[(injection + 1) % 3], injection))
    return y
