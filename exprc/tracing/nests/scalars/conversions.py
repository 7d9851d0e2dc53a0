"""Converts numbers from one kind to another. Where Python or NumPy would raise an error, Python resumes."""

from __future__ import annotations

from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from exprc.ir.serial.builder import literal
from exprc.ir.serial.kernel import Literal, Operand
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.values import COMPLEX_KINDS, DTYPES, Number, Unsupported, Value, described


def as_number(value: Value) -> Number:
    if not isinstance(value, Number):
        raise Unsupported(f"it needs a number, and has {described(value)}")
    return value


def kind_of(dtype: Any) -> type:
    """Return the kind of number that an array of this dtype holds."""
    try:
        described_dtype = np.dtype(dtype)
    except TypeError:
        raise Unsupported(f"it takes {dtype!r} for a dtype") from None
    if described_dtype.type not in DTYPES or not described_dtype.isnative:
        raise Unsupported(f"a serial kernel has no {described_dtype}")
    kind: type = described_dtype.type
    return kind


def cast(nest: Nest, number: Number, kind: type) -> Number:
    """Convert as `astype` does, which takes no exit."""
    dtype, code = DTYPES[kind], nest.code
    if dtype is BOOL:
        return Number(kind, (truth(nest, number),))
    if kind not in COMPLEX_KINDS:
        return Number(kind, (code.convert(number.operand, dtype),))
    real, imaginary = (*number.parts, literal(0, dtype))[:2]
    return Number(kind, (code.convert(real, dtype), code.convert(imaginary, dtype)))


def convert(nest: Nest, number: Number, kind: type) -> Number:
    """Convert as `int()` and a store to an array's element do, for which a number must fit an integer type."""
    dtype, source = DTYPES[kind], number.parts[0].dtype
    if number.kind is int and dtype.kind == "f":
        number = cast(nest, number, float)
    if not dtype.is_integer or source is BOOL:
        return cast(nest, number, kind)
    least, greatest = dtype.limits
    code, operand = nest.code, number.operand
    if source.kind == "f":
        wide = code.convert(operand, FLOAT64)
        nest.check(code.all(code("greater", wide, float(least - 1)), code("less", wide, float(greatest + 1))))
        if isinstance(operand, Literal) and least <= operand.value <= greatest:
            return Number(kind, (literal(operand.value, dtype),))
        return Number(kind, (code.compute("truncate", dtype, operand),))
    _check_range(nest, operand, dtype)
    return cast(nest, number, kind)


def _check_range(nest: Nest, operand: Operand, dtype: DType) -> None:
    (least, greatest), (lowest, highest), code = dtype.limits, operand.dtype.limits, nest.code
    conditions = [code("greater_equal", operand, least)] if lowest < least else []
    if highest > greatest:
        conditions.append(code("less_equal", operand, greatest))
    nest.check(code.all(*conditions))


def as_index(nest: Nest, value: Value) -> Operand:
    """Return what `operator.index` gives, for anything but a bool, which NumPy takes for a mask."""
    number = as_number(value)
    if not number.is_integer:
        raise Unsupported(f"it needs an integer, and has {described(value)}")
    if number.operand.dtype is UINT64:
        _check_range(nest, number.operand, INT64)
    return nest.code.convert(number.operand, INT64)


def truth(nest: Nest, number: Number) -> Operand:
    code = nest.code
    first, *others = [part if part.dtype is BOOL else code("not_equal", part, 0) for part in number.parts]
    return code("bitwise_or", first, others[0]) if others else first
