"""This module emits conversions to and from the narrow floats, which are float16, bfloat16 and float8.

They are written out in bits because, where no instruction does them, LLVM would call a library that we lack.
"""

from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import F16, F32, I32, U32, Type, Value, smaller
from exprc.codegen_cpu.math.floats import absolute, bits_of, format_of, from_bits
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT8, FLOAT16, DType


class _Narrow(NamedTuple):
    """This is the layout of one narrow float."""

    fraction_bits: int
    bias: int
    ceiling: float  # Anything larger becomes this. It rounds to infinity, or else is the format's greatest number.
    first_special: int  # These are the least bits, without the sign, that are not a finite number.
    nan: int  # Every NaN gets these bits.


_FORMATS = {
    FLOAT16: _Narrow(10, 15, 2.0**16, 0x7C00, 0x7E00),
    BFLOAT16: _Narrow(7, 127, 2.0**128, 0x7F80, 0x7FC0),
    FLOAT8: _Narrow(3, 7, 448.0, 0x7F, 0x7F),
}


def from_narrow(bits: Value, dtype: DType) -> Value:
    """Return the float32 that these bits of a narrow float stand for."""
    if dtype is FLOAT16 and bits.function.target.has_float16_conversion:
        return bits.bitcast(F16).to(F32)
    wide, narrow, sign = bits.to(I32), _FORMATS[dtype], 1 << (8 * dtype.size - 1)
    if dtype is BFLOAT16:
        return from_bits(wide << 16)
    magnitude = wide & (sign - 1)
    subnormal = magnitude.to(F32) * 2.0 ** (1 - narrow.bias - narrow.fraction_bits)
    format = format_of(subnormal)
    moved = magnitude << (format.fraction_bits - narrow.fraction_bits)
    normal = moved + ((format.bias - narrow.bias) << format.fraction_bits)
    result = (magnitude < narrow.first_special).select(normal, moved | format.exponent_mask)
    result = (magnitude < (1 << narrow.fraction_bits)).select(bits_of(subnormal), result)
    return from_bits(result | ((wide & sign) << (32 - 8 * dtype.size)))


def to_narrow(x: Value, dtype: DType) -> Value:
    """Return the bits of the nearest narrow float, with ties to even. Even a float64 is rounded only once."""
    narrow, width = _FORMATS[dtype], 8 * dtype.size
    stored, sign = Type("u", width), (bits_of(x) >> (x.type.bits - width)) & (1 << (width - 1))
    if x.type.bits == 32 and dtype is FLOAT16 and x.function.target.has_float16_conversion:
        return x.to(F16).bitcast(stored)
    if x.type.bits == 32 and dtype is BFLOAT16:
        word = x.bitcast(U32)
        return x.is_nan().select((word >> 16) | narrow.nan, _rounded_shift(word, 16)).to(stored)
    format = format_of(x)
    magnitude = smaller(absolute(x), narrow.ceiling)
    rebiased = bits_of(magnitude).to(x.type.of_kind("u")) - ((format.bias - narrow.bias) << format.fraction_bits)
    normal = _rounded_shift(rebiased, format.fraction_bits - narrow.fraction_bits)
    # Next to this number, floats are spaced as the narrow type's subnormals are, so the addition does the rounding.
    rounder = x.like(2.0 ** (1 - narrow.bias - narrow.fraction_bits + format.fraction_bits))
    subnormal = bits_of(magnitude + rounder) - bits_of(rounder)
    result = (magnitude < 2.0 ** (1 - narrow.bias)).select(subnormal, normal)
    return (x.is_nan().select(narrow.nan, result) | sign).to(stored)


def _rounded_shift(bits: Value, count: int) -> Value:
    """Shift right by `count` bits, rounding to the nearest with ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count
