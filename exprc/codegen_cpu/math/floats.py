"""This module describes the layout of a float, and emits the small steps that all the math functions share."""

from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_cpu.llvm.values import Operand, Value, intrinsic, larger, multiply_add, smaller


@dataclass(frozen=True)
class Format:
    """A Format is the layout of float32 or float64: the bits of its fraction, and the bias of its exponent."""

    fraction_bits: int
    bias: int

    @property
    def precision(self) -> int:
        return self.fraction_bits + 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def exponent_mask(self) -> int:
        return (2 * self.bias + 1) << self.fraction_bits

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which appears in the sum's lowest bits.

        Unlike a conversion to an integer, that gives no poison for any input.
        """
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {32: Format(23, 127), 64: Format(52, 1023)}


def format_of(x: Value) -> Format:
    return _FORMATS[x.type.bits]


def bits_of(x: Value) -> Value:
    """Return the bits of a float, as a signed integer."""
    return x.bitcast(x.type.of_kind("i"))


def from_bits(bits: Value) -> Value:
    return bits.bitcast(bits.type.of_kind("f"))


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x)


def with_sign_of(x: Value, magnitude: Value) -> Value:
    """Return `magnitude` with the sign of `x`. Its own sign bit must be clear, which saves an instruction."""
    return from_bits(bits_of(magnitude) | (bits_of(x) & (1 << (x.type.bits - 1))))


def clamp(x: Value, low: float, high: float) -> Value:
    """Limit `x` to the range from `low` to `high`. NaN stays NaN."""
    return smaller(high, larger(low, x))


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Evaluate a polynomial whose coefficients start with the constant term.

    It uses Horner's rule, which takes the fewest instructions. Callers hide its latency with wide vectors.
    """
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


def upper_half(x: Value) -> Value:
    """Return `x` cut to half its precision, so that products of such halves are exact."""
    return from_bits(bits_of(x) & -(1 << (format_of(x).precision + 1) // 2))


def sum_and_error(large: Value, small: Value) -> tuple[Value, Value]:
    """Return the rounded sum and exactly what it lost. `large` must be zero or the larger in magnitude."""
    total = large + small
    return total, (large - total) + small


def product_and_error(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the rounded product and what it lost, which together have about twice the precision."""
    product = a * b
    if a.function.target.has_fma:
        return product, multiply_add(a, b, -product)
    a_high, b_high = upper_half(a), upper_half(b)
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
