"""This module writes `a * b % c` for a product of up to 126 bits.

LLVM would divide such a number by calling its support library, which a process need not have.
"""

from exprc.codegen_cpu.llvm.values import F64, I64, Value

_DIGIT_BITS = 32


def _remainder(a: Value, b: Value, addend: Value, modulus: Value) -> Value:
    """Return `(a * b + addend) % modulus`, where all are below the modulus, but `b` may be up to 2**32 instead.

    The quotient has at most 33 bits, so that of floats is off by under a half. Rounded, it leaves a rest that is
    smaller in size than the modulus, and so the lowest 64 bits of the two products are enough to find that.
    """
    quotient = ((a.to(F64) * b.to(F64) + addend.to(F64)) / modulus.to(F64) + 0.5).to(I64)
    rest = a * b + addend - quotient * modulus
    return (rest < 0).select(rest + modulus, rest)


def multiply_modulo(a: Value, b: Value, modulus: Value) -> Value:
    """Return `a * b % modulus` for two factors in `range(modulus)`, taking `b` a half at a time."""
    zero, base = a.like(0), a.like(1 << _DIGIT_BITS)
    high, low = (_remainder(a, digit, zero, modulus) for digit in (b >> _DIGIT_BITS, b & ((1 << _DIGIT_BITS) - 1)))
    return _remainder(high, base, low, modulus)
