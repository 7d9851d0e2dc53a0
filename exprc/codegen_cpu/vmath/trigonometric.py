"""sin, cos and tan, from the sine and cosine of an angle reduced to [-π/4, π/4]."""

from exprc.codegen_cpu.values import Value, multiply_add
from exprc.codegen_cpu.vmath.angles import Angle, reduce_angle
from exprc.codegen_cpu.vmath.coefficients import COSINE, SINE
from exprc.codegen_cpu.vmath.floats import bits_of, from_bits, polynomial


def sin(x: Value) -> Value:
    angle = reduce_angle(x)
    return x.equals(0.0).select(x, _turned_sine(angle, angle.quarter_turns))


def cos(x: Value) -> Value:
    angle = reduce_angle(x)
    return _turned_sine(angle, angle.quarter_turns + 1)


def tan(x: Value) -> Value:
    angle = reduce_angle(x)
    sine, cosine = _sine_and_cosine(angle)
    odd = (angle.quarter_turns & 1).differs(0)
    return x.equals(0.0).select(x, odd.select(-cosine, sine) / odd.select(sine, cosine))


def _turned_sine(angle: Angle, quarter_turns: Value) -> Value:
    sine, cosine = _sine_and_cosine(angle)
    unturned = (quarter_turns & 1).equals(0).select(sine, cosine)
    return from_bits(bits_of(unturned) ^ ((quarter_turns & 2) << (sine.type.bits - 2)))


def _sine_and_cosine(angle: Angle) -> tuple[Value, Value]:
    high, low, bits = angle.high, angle.low, angle.high.type.bits
    square = high * high
    sine = high + multiply_add(high * square, polynomial(square, SINE[bits]), low)
    cosine = multiply_add(square, polynomial(square, COSINE[bits]), -(high * low)) + 1.0
    return sine, cosine
