"""This module reduces the argument of sin, cos and tan by taking whole quarter turns out of it.

The angle may be of any size, and what is left is accurate however small it is.
"""

import math
from dataclasses import dataclass

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import F64, I64, POINTER, U8, U64, Type, Value, any_lane, multiply_add
from exprc.codegen_cpu.math.floats import absolute, bits_of, format_of, from_bits, sum_and_error
from exprc.support.approximations.coefficients import TWO_OVER_PI_BITS
from exprc.support.approximations.constants import PI, split_constant

# Ordinary angles are reduced by subtracting multiples of π/2 in pieces. For a float's width and whether there is FMA,
# this gives the angle from which that is no longer accurate enough, and the widths of the pieces in bits.
# Without FMA, every piece but the last must be short enough for its multiples to be exact.
_PIECES = {
    (32, True): (2.0**16, (24, 24, 24)),
    (64, True): (2.0**40, (53, 53, 53)),
    (32, False): (2.0**12, (12, 12, 12, 12, 24)),
    (64, False): (2.0**20, (33, 33, 33, 53)),
}
_TABLE_FRACTION_BITS = 1280  # The table holds this many bits of 2/π.
_WINDOW = Type("i", 192)  # A large angle is multiplied by this many of them.


@dataclass(frozen=True)
class Angle:
    """An Angle is `quarter_turns × π/2 + high + low`. Only the lowest two bits of the turns mean anything."""

    quarter_turns: Value
    high: Value
    low: Value


def reduce_angle(x: Value) -> Angle:
    """Split `x` into quarter turns and a rest of about π/4 at most. Only large angles take a slow path, by lane."""
    function, rounder = x.function, format_of(x).rounder
    limit, widths = _PIECES[x.type.bits, function.target.has_fma]
    first, *middle, last = split_constant(PI / 2, *widths)
    encoded = multiply_add(x, 2 / math.pi, rounder)
    turns = encoded - rounder
    high, low = multiply_add(turns, -first, x), x.like(-0.0)
    for piece in middle:
        multiple = turns * -piece
        high, error = sum_and_error(high, multiple)
        if function.target.has_fma:  # The multiple was rounded too.
            error += multiply_add(turns, -piece, -multiple)
        low += error
    parts = [Variable(part) for part in (encoded, high, multiply_add(turns, -last, low))]

    with function.when(any_lane(absolute(x) >= limit), *parts, rare=True):
        rows = function.alloca(4 * x.type.bytes)
        for row, value in enumerate([x, *(part.value for part in parts)]):
            function.store(value, rows.offset(row * x.type.bytes))
        callee = _large_angle_function(function.module, x.type.vector(1), limit)
        function.call_void(callee, rows, function.constant(I64, x.type.lanes))
        for row, part in enumerate(parts, 1):
            part.value = function.load(x.type, rows.offset(row * x.type.bytes))
    return Angle(bits_of(parts[0].value), parts[1].value, parts[2].value)


def _large_angle_function(module: Module, element: Type, limit: float) -> str:
    """Define the helper that reduces large angles, unless the module has it already, and return its name.

    It takes four rows in memory (angle, turns, high, low), and corrects the last three in each lane whose angle is
    finite and at least `limit`.
    """
    name = f"reduce_large_angles_{element.suffix}"
    if name in module.functions:
        return name
    function = module.function(name, None, POINTER, I64, helper=True)
    rows, lanes = function.parameters
    with function.for_range(0, lanes) as lane:
        x = function.load(element, rows.offset(lane, element))
        with function.when((absolute(x) >= limit) & (absolute(x) < math.inf)):
            angle = _payne_hanek(x.to(F64))
            high = angle.high.to(element)
            low = (angle.high - high.to(F64) + angle.low).to(element)
            turns = from_bits(angle.quarter_turns.to(element.of_kind("i")))
            for row, value in enumerate((turns, high, low), 1):
                function.store(value, rows.offset(lanes * row + lane, element))
    return name


def _payne_hanek(x: Value) -> Angle:
    """Multiply a float64 scalar above 1 by just those bits of 2/π that affect the product modulo 4.

    The product has 2 integer bits and 130 right fraction bits. No float64 cancels more than 62 of them.
    """
    format, function = format_of(x), x.function
    mantissa = (bits_of(x) & format.fraction_mask) | (1 << format.fraction_bits)
    exponent = (bits_of(absolute(x)) >> format.fraction_bits) - (format.bias + format.fraction_bits)
    lowest_bit = _TABLE_FRACTION_BITS - (_WINDOW.bits - 2) - exponent
    # The window starts on a byte, and the mantissa has room to make up the difference.
    window = function.load(_WINDOW, _two_over_pi(function).offset((lowest_bit + 7) >> 3))
    product = window * (mantissa << (-lowest_bit & 7)).to(_WINDOW)
    product = (x < 0.0).select(-product, product)
    turns = ((product + (1 << (_WINDOW.bits - 3))) >> (_WINDOW.bits - 2)).to(I64)
    radians = ((product << 2) >> 64) * int(PI / 2 * 2**62)  # This has 128 + 62 fraction bits.

    def digit(lowest: int, *, signed: bool = False) -> Value:
        shifted = (radians >> lowest).to(I64)
        return (shifted if signed else shifted & (2**48 - 1)).to(F64) * 2.0 ** (lowest - 190)

    high, low = sum_and_error(digit(144, signed=True), digit(96))
    return Angle(turns, high, low + digit(48))


def _two_over_pi(function: Function) -> Value:
    """Return a pointer to the bits of 2/π, in little-endian order.

    Zeros follow them, for the integer bits that a small angle's window takes in.
    """
    digits = TWO_OVER_PI_BITS.to_bytes(_TABLE_FRACTION_BITS // 8 + U64.bytes, "little")
    return function.table("two_over_pi", U8, digits)
