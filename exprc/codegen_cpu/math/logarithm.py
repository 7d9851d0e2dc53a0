"""This module emits log, log2, log10 and log1p. They write x as 2**n × (1 + f), and approximate log(1 + f)."""

import math
from fractions import Fraction

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I32, Value, any_lane, multiply_add
from exprc.codegen_cpu.math import x86
from exprc.codegen_cpu.math.floats import bits_of, format_of, from_bits, polynomial, upper_half
from exprc.support.approximations.coefficients import ATANH, LOG1P, LOG1P_AFTER_TABLE, LOG_INVERSES, LOG_TABLE
from exprc.support.approximations.constants import LN2, LN10, split_constant


def decompose(x: Value) -> tuple[Value, Value]:
    """Return n and f such that x = 2**n × (1 + f) exactly, with 1 + f in [√½, √2).

    Where the logarithm is infinite or NaN, n is that logarithm and f is finite.
    """
    format = format_of(x)
    exponent, fraction = map(Variable, _decompose_normal(x))
    # The sum wraps positive normal numbers to the lowest integers, so one comparison finds all others.
    lowest, field_one = -(1 << (x.type.bits - 1)), 1 << format.fraction_bits
    unusual = bits_of(x) + (lowest - field_one) >= lowest + format.exponent_mask - field_one
    with x.function.when(any_lane(unusual), exponent, fraction, rare=True):
        subnormal = x < format.smallest_normal
        scaled, fraction.value = _decompose_normal(subnormal.select(x * 2.0**format.precision, x))
        finite = subnormal.select(scaled - format.precision, scaled)
        not_positive = x.equals(0.0).select(x.like(-math.inf), math.nan)
        exponent.value = (x > 0.0).select((x < math.inf).select(finite, x), not_positive)
    return exponent.value, fraction.value


def log(x: Value) -> Value:
    if x.function.target.has_avx512 and x.type.bits == 32:
        return _log_by_table(x)
    exponent, fraction = decompose(x)
    return multiply_add(exponent, float(LN2), multiply_add(*_curvature(fraction), fraction))


def log2(x: Value) -> Value:
    exponent, fraction = decompose(x)
    return exponent + _scaled_log1p(fraction, 1 / LN2)


def log10(x: Value) -> Value:
    format = format_of(x)
    exponent, fraction = decompose(x)
    # The large term is exact and is added last, so that powers of ten give integers.
    high, low = split_constant(LN2 / LN10, format.fraction_bits - format.bias.bit_length(), format.precision)
    return multiply_add(exponent, high, multiply_add(exponent, low, _scaled_log1p(fraction, 1 / LN10)))


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    exponent, fraction = decompose(rounded)
    lost = (x - (rounded - 1.0)) / rounded
    small = multiply_add(*_curvature(fraction), lost.is_nan().select(0.0, lost))
    return x.equals(0.0).select(x, multiply_add(exponent, float(LN2), fraction + small))


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    """Do what `decompose` does, for positive normal numbers only."""
    format = format_of(x)
    start = bits_of(x.like(math.sqrt(0.5)))
    distance = bits_of(x) - start
    fraction = from_bits((distance & format.fraction_mask) + start) - 1.0
    # Before AVX-512, x86 has no arithmetic shift or conversion for 64-bit integers.
    upper_word = distance if x.type.bits == 32 else (distance >> 32).to(I32)
    return (upper_word >> format.fraction_bits % 32).to(x.type), fraction


def _curvature(fraction: Value) -> tuple[Value, Value]:
    """Return two factors whose product is log(1 + f) - f."""
    if fraction.type.bits == 32:
        return fraction * fraction, polynomial(fraction, LOG1P)
    # float64 would need 20 terms in f. With s = f / (2 + f), log(1 + f) is 2 atanh(s), and 2s is f - sf.
    ratio = fraction / (fraction + 2.0)
    square = ratio * ratio
    return ratio, multiply_add(square, polynomial(square, ATANH), -fraction)


def _scaled_log1p(fraction: Value, factor: Fraction) -> Value:
    """Return `factor * log(1 + f)`, with the leading product kept exact until the last addition."""
    precision = format_of(fraction).precision
    high, low = split_constant(factor, precision // 2, precision)
    first, second = _curvature(fraction)
    small = multiply_add(first * second, float(factor), fraction * low)
    if fraction.function.target.has_fma:
        return multiply_add(fraction, high, small)
    upper = upper_half(fraction)
    return upper * high + ((fraction - upper) * high + small)


def _log_by_table(x: Value) -> Value:
    """Return n ln 2 + log(c) + log(m/c), with c near the mantissa m. AVX-512 handles the special values."""
    mantissa = x86.mantissa_of(x)
    index = bits_of(mantissa) >> (format_of(x).fraction_bits - 5)
    fraction = multiply_add(mantissa, x86.look_up(LOG_INVERSES, index), -1.0)
    coarse = multiply_add(x86.exponent_of(x), float(LN2), x86.look_up(LOG_TABLE, index))
    return polynomial(fraction, [coarse, 1.0, *LOG1P_AFTER_TABLE])
