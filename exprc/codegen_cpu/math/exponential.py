"""This module emits exp, exp2 and expm1. They write x as n ln 2 + r, approximate exp(r) and scale it by 2**n.

n is an integer, or with AVX-512 a multiple of 1/32 or 1/16 whose fractional part indexes a table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_cpu.llvm.values import Value, multiply_add
from exprc.codegen_cpu.math import x86
from exprc.codegen_cpu.math.floats import absolute, bits_of, clamp, format_of, from_bits, polynomial
from exprc.support.approximations.coefficients import EXP, EXP_AFTER_TABLE, EXP_PRECISE, EXP_TABLE, EXPM1
from exprc.support.approximations.constants import LN2, split_constant

LOG2_E = 1 / math.log(2)


@dataclass(frozen=True)
class Exponent:
    """An Exponent is the rounded number n, both as a float and in a form from which its bits can be taken."""

    value: Value
    encoded: Value  # The lowest bits of this float hold the value plus an offset, counted in steps.

    def power_of_two(self) -> Value:
        """Return the float whose exponent field is the value plus the offset."""
        return from_bits(bits_of(self.encoded) << format_of(self.value).fraction_bits)


def nearest_exponent(x: Value, factor: float, *, offset: int = 0, steps: int = 1) -> Exponent:
    """Return `x * factor`, rounded to a multiple of `1 / steps`. `offset` is added only in the encoded form."""
    rounder = (format_of(x).rounder + offset) / steps
    encoded = x + rounder if factor == 1 else multiply_add(x, factor, rounder)
    return Exponent(encoded - rounder, encoded)


def ln2_pieces(x: Value) -> list[float]:
    """Return ln 2 in two parts. The first is short enough that its product with any exponent is exact."""
    format = format_of(x)
    return split_constant(LN2, format.fraction_bits - format.bias.bit_length(), format.precision)


def subtract_ln2(x: Value, multiple: Value) -> Value:
    """Return `x - multiple * ln 2`, without the error that a rounded ln 2 would bring."""
    high, low = ln2_pieces(x)
    return multiply_add(multiple, -low, multiply_add(multiple, -high, x))


def exponent_range(x: Value) -> tuple[int, float]:
    """Return the powers of two at which a result has surely become zero and infinity."""
    format = format_of(x)
    return -format.bias - format.precision, format.bias + 1.25


def scale_in_two_steps(mantissa: Value, exponent: Exponent, sign: Value) -> Value:
    """Return `mantissa * 2**exponent` within `exponent_range`, for an exponent with the sign of `sign`.

    The exponent's offset must be twice the bias. No one float spans the range, so there are two factors. They are
    chosen so that the first is exactly zero at the range's low end, where an underflow would be slow.
    """
    second = (bits_of(sign) < 0).select(sign.like(2.0 ** -format_of(sign).precision), 2.0)
    first = from_bits(bits_of(exponent.power_of_two()) - bits_of(second))
    return mantissa * first * second


def exp(x: Value) -> Value:
    return _exponential(x, natural=True)


def exp2(x: Value) -> Value:
    return _exponential(x, natural=False)


def expm1(x: Value) -> Value:
    format = format_of(x)
    limited = clamp(x, -format.precision, exponent_range(x)[1] / LOG2_E)
    exponent = nearest_exponent(limited, LOG2_E, offset=format.bias - 1)
    rest = subtract_ln2(limited, exponent.value)
    growth = multiply_add(rest * rest, polynomial(rest, EXPM1[x.type.bits]), rest)
    # Half the result is formed first, because the largest 2**n overflows where the result does not.
    half_power = exponent.power_of_two()
    half = multiply_add(half_power, growth, half_power - 0.5)
    return (absolute(x) < 2.0**-format.precision).select(x, half + half)


def _exponential(x: Value, *, natural: bool) -> Value:
    """Return e**x if `natural`, and otherwise 2**x."""
    factor = LOG2_E if natural else 1
    low, high = (end / factor for end in exponent_range(x))
    target, bits = x.function.target, x.type.bits

    def rest_of(argument: Value, exponent: Exponent) -> Value:
        return subtract_ln2(argument, exponent.value) if natural else argument - exponent.value

    def in_base(series: Sequence[float]) -> Sequence[float]:
        return series if natural else [term / LOG2_E**power for power, term in enumerate(series, 1)]

    if target.has_avx512:
        # No clamp is needed. The polynomial's degree is even, so it is positive however wrong the rest is,
        # and scaling overflows properly. The select becomes a mask, so those lanes never underflow.
        exponent = nearest_exponent(x, factor, steps=len(EXP_TABLE[bits]))
        rest = rest_of(x, exponent)
        entry = x86.look_up(EXP_TABLE[bits], exponent.encoded)
        mantissa = multiply_add(entry * rest, polynomial(rest, in_base(EXP_AFTER_TABLE[bits])), entry)
        return (x < low).select(0.0, x86.scale(mantissa, exponent.value))
    limited = clamp(x, low, high)
    exponent = nearest_exponent(limited, factor, offset=2 * format_of(x).bias)
    series = in_base((EXP if target.has_fma else EXP_PRECISE)[bits])
    return scale_in_two_steps(polynomial(rest_of(limited, exponent), [1.0, *series]), exponent, x)
