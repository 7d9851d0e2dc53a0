"""This module emits sin, cos and tan, from the sine and cosine of an angle that is reduced to [-π/4, π/4]."""

from exprc.codegen_cpu.llvm.values import Value, multiply_add
from exprc.codegen_cpu.math.angles import Angle, reduce_angle
from exprc.codegen_cpu.math.floats import bits_of, from_bits, polynomial, sum_and_error
from exprc.support.approximations.coefficients import COSINE, SINE


def sin(x: Value) -> Value:
    angle = reduce_angle(x)
    return x.equals(0.0).select(x, _turned_sine(angle, angle.quarter_turns))


def cos(x: Value) -> Value:
    angle = reduce_angle(x)
    return _turned_sine(angle, angle.quarter_turns + 1)


def tan(x: Value) -> Value:
    angle = reduce_angle(x)
    sine_tail, cosine_tail = _tails(angle)
    sine, sine_low = sum_and_error(angle.high, sine_tail)
    cosine, cosine_low = sum_and_error(x.like(1.0), cosine_tail)
    odd = (angle.quarter_turns & 1).differs(0)
    divisor = odd.select(sine, cosine)
    quotient = odd.select(-cosine, sine) / divisor
    # Without what rounding took from the sine and the cosine, their quotient is off by just over 3 ULP.
    lost = multiply_add(-quotient, odd.select(sine_low, cosine_low), odd.select(-cosine_low, sine_low))
    return x.equals(0.0).select(x, quotient + lost / divisor)


def _turned_sine(angle: Angle, quarter_turns: Value) -> Value:
    """Return the sine of the angle's rest plus so many quarter turns, which is its sine or cosine with a sign."""
    sine_tail, cosine_tail = _tails(angle)
    unturned = (quarter_turns & 1).equals(0).select(angle.high + sine_tail, cosine_tail + 1.0)
    return from_bits(bits_of(unturned) ^ ((quarter_turns & 2) << (unturned.type.bits - 2)))


def _tails(angle: Angle) -> tuple[Value, Value]:
    """Return the sine less `angle.high`, and the cosine less 1."""
    high, low, bits = angle.high, angle.low, angle.high.type.bits
    square = high * high
    return (
        multiply_add(high * square, polynomial(square, SINE[bits]), low),
        multiply_add(square, polynomial(square, COSINE[bits]), -(high * low)),
    )
