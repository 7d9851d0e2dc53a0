"""Conversions to and from float16. Where no instruction does them, LLVM would call a library that we lack."""

from exprc.codegen_cpu.values import F16, F32, I32, U16, Value, smaller
from exprc.codegen_cpu.vmath.floats import absolute, bits_of, format_of, from_bits

_FRACTION_BITS, _BIAS = 10, 15
_SIGN, _INFINITY, _NAN, _SMALLEST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_SMALLEST_SUBNORMAL = 2.0**-24


def float16_to_float32(bits: Value) -> Value:
    if bits.function.target.has_float16_conversion:
        return bits.bitcast(F16).to(F32)
    wide = bits.to(I32)
    magnitude = wide & (_SIGN - 1)
    subnormal = magnitude.to(F32) * _SMALLEST_SUBNORMAL
    format = format_of(subnormal)
    moved = magnitude << (format.fraction_bits - _FRACTION_BITS)
    normal = moved + ((format.bias - _BIAS) << format.fraction_bits)
    result = (magnitude < _INFINITY).select(normal, moved | format.exponent_mask)
    result = (magnitude < _SMALLEST_NORMAL).select(bits_of(subnormal), result)
    return from_bits(result | ((wide & _SIGN) << 16))


def to_float16(x: Value) -> Value:
    """The bits of the nearest float16, ties to even, rounded once even from float64."""
    if x.type.bits == 32 and x.function.target.has_float16_conversion:
        return x.to(F16).bitcast(U16)
    format = format_of(x)
    magnitude = smaller(absolute(x), 2.0 ** (_BIAS + 1))  # which rounds to infinity
    dropped = format.fraction_bits - _FRACTION_BITS
    rebiased = bits_of(magnitude).to(x.type.of_kind("u")) - ((format.bias - _BIAS) << format.fraction_bits)
    normal = (rebiased + ((rebiased >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped
    # Next to this number, floats are spaced as float16's subnormals are, so the addition does the rounding.
    rounder = x.like(_SMALLEST_SUBNORMAL * 2.0**format.fraction_bits)
    subnormal = bits_of(magnitude + rounder) - bits_of(rounder)
    result = (magnitude < 2.0 ** (1 - _BIAS)).select(subnormal, normal)
    sign = (bits_of(x) >> (x.type.bits - 16)) & _SIGN
    return (x.is_nan().select(_NAN, result) | sign).to(U16)
