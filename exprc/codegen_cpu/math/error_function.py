"""This module emits erf, as piecewise polynomials where a register can hold their table, or else as two formulas."""

from exprc.codegen_cpu.llvm.values import Value, multiply_add, smaller
from exprc.codegen_cpu.math import x86
from exprc.codegen_cpu.math.exponential import LOG2_E, nearest_exponent, subtract_ln2
from exprc.codegen_cpu.math.floats import absolute, format_of, polynomial, with_sign_of
from exprc.support.approximations.coefficients import ERF, ERF_PIECES, EXP, LOG_ERFC

_ROUNDS_TO_ONE = {32: 3.9375, 64: 6.0}  # From this argument on, erf rounds to 1 in a float of so many bits.


def erf(x: Value) -> Value:
    method = _piecewise if x.type.bits == 32 and x86.can_look_up(x) else _near_and_far
    return with_sign_of(x, method(absolute(x)))


def _piecewise(magnitude: Value) -> Value:
    """Evaluate the polynomial of the nearest piece, whose coefficients each lane looks up in registers."""
    step, rows = ERF_PIECES[magnitude.function.target.vector_bytes // 4]
    limited = smaller(_ROUNDS_TO_ONE[32], magnitude)
    piece = nearest_exponent(limited, 1 / step)
    rest = multiply_add(piece.value, -step, limited)
    return polynomial(rest, [x86.look_up(row, piece.encoded) for row in rows])


def _near_and_far(magnitude: Value) -> Value:
    """Use an odd polynomial below 1. From there on, use 1 - exp(P), where the polynomial P approximates log(erfc)."""
    bits = magnitude.type.bits
    limited = smaller(_ROUNDS_TO_ONE[bits], magnitude)
    near = multiply_add(limited, polynomial(limited * limited, ERF[bits]), limited)
    log_complement = polynomial(limited - 1.0, LOG_ERFC[bits])
    exponent = nearest_exponent(log_complement, LOG2_E, offset=format_of(limited).bias)
    mantissa = polynomial(subtract_ln2(log_complement, exponent.value), [1.0, *EXP[bits]])
    return (limited < 1.0).select(near, multiply_add(-mantissa, exponent.power_of_two(), 1.0))
