"""This module emits pow, as exp(y log x) with the product carried in more than the result's precision."""

import math
from fractions import Fraction

from exprc.codegen_cpu.llvm.values import F32, F64, Value, intrinsic, multiply_add, unify
from exprc.codegen_cpu.math.exponential import (
    LOG2_E,
    exp2,
    exponent_range,
    ln2_pieces,
    nearest_exponent,
    scale_in_two_steps,
)
from exprc.codegen_cpu.math.floats import (
    absolute,
    clamp,
    format_of,
    polynomial,
    product_and_error,
    sum_and_error,
    with_sign_of,
)
from exprc.codegen_cpu.math.logarithm import decompose, log2
from exprc.support.approximations.coefficients import ATANH_PRECISE, EXPM1
from exprc.support.approximations.constants import split_constant

# An exponent this large takes every base but 1 out of range, and its products still do not overflow.
_HUGE_EXPONENT = 2.0**70


def power(x: Value, y: Value) -> Value:
    """Return `x**y`. A float32 magnitude is computed in float64, and a float64 one in pairs of floats."""
    x, y = unify(x, y)
    base, exponent = absolute(x), clamp(y, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    if x.type.bits == 32:
        magnitude = exp2(exponent.to(F64) * log2(base.to(F64))).to(F32)
    else:
        magnitude = _float64_power(base, exponent)
    fractional = intrinsic("floor", y).differs(y)
    half = y * 0.5
    odd = ~fractional & intrinsic("floor", half).differs(half)
    result = odd.select(with_sign_of(x, magnitude), magnitude)
    result = (fractional & (x < 0.0) & (x > -math.inf)).select(math.nan, result)
    return (x.equals(1.0) | y.equals(0.0)).select(1.0, result)


def _float64_power(base: Value, y: Value) -> Value:
    exponent, fraction = decompose(base)
    log_high, log_low = _extended_log(exponent, fraction)
    high, low = product_and_error(y, log_high)
    high = (absolute(exponent) < math.inf).select(high, y * exponent)
    limited = clamp(high, *(end / LOG2_E for end in exponent_range(y)))
    return _extended_exp(limited, limited.equals(high).select(multiply_add(y, log_low, low), 0.0))


def _extended_log(exponent: Value, fraction: Value) -> tuple[Value, Value]:
    """Return the high and low parts of n ln 2 + 2 atanh(s), with s = f / (2 + f).

    They are good to 64 bits, because exp multiplies their error by up to 745.
    """
    divisor, divisor_low = sum_and_error(fraction.like(2.0), fraction)
    reciprocal = 1.0 / divisor
    ratio = fraction * reciprocal
    back, back_low = product_and_error(ratio, divisor)
    ratio_low = multiply_add(-ratio, divisor_low, fraction - back - back_low) * reciprocal

    square, square_low = product_and_error(ratio, ratio)
    cube, cube_low = product_and_error(square, ratio)
    cube_low = multiply_add(square_low, ratio, cube_low)
    two_thirds, two_thirds_low = split_constant(Fraction(2, 3), 53, 53)
    cubic, cubic_low = product_and_error(cube, cube.like(two_thirds))
    cubic_low = multiply_add(cube, two_thirds_low, multiply_add(cube_low, two_thirds, cubic_low))
    # The series' slope, 2 / (1 - s²), carries the low part of s.
    small = multiply_add(ratio_low, polynomial(square, [2.0, 2.0, 2.0]), cubic_low)

    ln2_high, ln2_low = ln2_pieces(fraction)
    total, small = exponent * ln2_high, multiply_add(exponent, ln2_low, small)
    for term in (ratio + ratio, cubic):
        total, error = sum_and_error(total, term)
        small += error
    return sum_and_error(total, multiply_add(cube * square, polynomial(square, ATANH_PRECISE), small))


def _extended_exp(high: Value, low: Value) -> Value:
    """Return exp(high + low), with so little error before the last rounding that exact powers come out exact."""
    exponent = nearest_exponent(high, LOG2_E, offset=2 * format_of(high).bias)
    ln2_high, ln2_low = ln2_pieces(high)
    rest, rest_low = sum_and_error(
        multiply_add(exponent.value, -ln2_high, high), multiply_add(exponent.value, -ln2_low, low)
    )
    linear, linear_low = sum_and_error(rest.like(1.0), rest)
    small = multiply_add(rest * rest, polynomial(rest, EXPM1[64]), multiply_add(rest_low, linear, linear_low))
    return scale_in_two_steps(linear + small, exponent, high)
