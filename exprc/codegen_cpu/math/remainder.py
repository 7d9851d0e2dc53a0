"""This module emits C's fmod, which it computes exactly by long division in floating point."""

import math

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, any_lane, intrinsic, larger, multiply_add, unify
from exprc.codegen_cpu.math.floats import absolute, bits_of, format_of, from_bits, upper_half, with_sign_of


def fmod(x: Value, y: Value) -> Value:
    """Take away an exact multiple of `y` in each round of a loop. One round is enough unless the quotient is huge."""
    x, y = unify(x, y)
    format, function = format_of(x), x.function
    dividend, divisor = absolute(x), absolute(y)
    normal = (divisor < format.smallest_normal).select(divisor * 2.0**format.precision, divisor)
    mantissa = from_bits((bits_of(normal) & format.fraction_mask) | bits_of(x.like(1.0)))
    # A quotient of this many bits is off by one at most, and its product with the divisor can be had exactly.
    digit_bits = (format.fraction_bits if function.target.has_fma else format.fraction_bits // 2) - 2
    lowered = mantissa * 2.0**-digit_bits

    rest = Variable(((dividend < math.inf) & (divisor > 0.0)).select(dividend, math.nan))
    with function.repeat(rest) as proceed_if:
        binade = from_bits(bits_of(rest.value) & format.exponent_mask)
        reduced = _reduce(rest.value, larger(binade * lowered, divisor))
        rest.value = (rest.value >= divisor).select(reduced, rest.value)
        proceed_if(any_lane(rest.value >= divisor))
    return with_sign_of(x, rest.value)


def _reduce(dividend: Value, divisor: Value) -> Value:
    """Return the exact remainder, for a quotient that has no more bits than one round of `fmod` allows."""
    quotient = intrinsic("floor", dividend / divisor)
    if dividend.function.target.has_fma:
        rest = multiply_add(-quotient, divisor, dividend)
    else:
        upper = upper_half(divisor)
        rest = dividend - quotient * upper - quotient * (divisor - upper)
    return (rest < 0.0).select(rest + divisor, rest)
