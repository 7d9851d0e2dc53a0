"""This module emits tanh and sigmoid, each as one division of two terms that come straight from exp's reduction."""

from exprc.codegen_cpu.llvm.values import Value, multiply_add, smaller
from exprc.codegen_cpu.math import x86
from exprc.codegen_cpu.math.exponential import LOG2_E, exponent_range, ln2_pieces, nearest_exponent, subtract_ln2
from exprc.codegen_cpu.math.floats import absolute, clamp, format_of, polynomial, with_sign_of
from exprc.support.approximations.coefficients import COTH, EXP_PRECISE, EXP_PRECISE_AFTER_TABLE, EXP_TABLE
from exprc.support.approximations.constants import LN2


def tanh(x: Value) -> Value:
    """With |x| = n ln(2)/2 + r and c = r coth(r), exp(2r) is (c + r) / (c - r).

    So tanh |x| is g / (g + c - r), where g = (2**n - 1)/2 × (c + r) + r. Nothing cancels near zero, the
    quotient reaches exactly 1 and never passes it, and c needs less than half the terms of exp. The leading 1
    of c is added last: orders that save an addition measured 3.2 ULP.
    """
    format = format_of(x)
    magnitude = smaller(format.precision / 2, absolute(x))
    exponent = nearest_exponent(magnitude, 2 * LOG2_E, offset=format.bias - 1)
    # tanh flattens faster than the error of a rounded ln 2 grows, so float32 with FMA needs one piece.
    rest = magnitude
    for piece in [float(LN2)] if x.function.target.has_fma and x.type.bits == 32 else ln2_pieces(x):
        rest = multiply_add(exponent.value, -piece / 2, rest)
    square = rest * rest
    series = polynomial(square, COTH[x.type.bits])
    weight = exponent.power_of_two() - 0.5
    numerator = multiply_add(weight, multiply_add(square, series, rest), rest) + weight
    return with_sign_of(x, numerator / (numerator + multiply_add(square, series, -rest) + 1.0))


def sigmoid(x: Value) -> Value:
    """With x = n ln 2 + r, this is 2**n / (2**n + exp(-r)), in which nothing overflows for negative x."""
    format, bits = format_of(x), x.type.bits
    limited = clamp(x, exponent_range(x)[0] / LOG2_E, format.precision)
    if x.function.target.has_avx512:
        unit, series = 1.0, EXP_PRECISE_AFTER_TABLE[bits]
        exponent = nearest_exponent(limited, LOG2_E, steps=len(EXP_TABLE[bits]))
        power = x86.scale(x86.look_up(EXP_TABLE[bits], exponent.encoded), exponent.value)
    else:
        # Both terms are scaled up, so that 2**n has an exponent field even where the result is subnormal.
        unit, series = 2.0**format.precision, EXP_PRECISE[bits]
        exponent = nearest_exponent(limited, LOG2_E, offset=format.bias + format.precision)
        power = exponent.power_of_two()
    rest = subtract_ln2(limited, exponent.value)
    falling = polynomial(rest, [unit * term * (-1) ** degree for degree, term in enumerate(series, 1)])
    return power / (multiply_add(rest, falling, power) + unit)
