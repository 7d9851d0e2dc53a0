"""This module defines the element types. There is one object for each, so they compare by identity.

A *narrow* float, which is float16, bfloat16 or float8, is only a way to store values. Arithmetic on one is in float32.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from exprc.errors import DTypeError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: str  # This is NumPy's letter: "b", "i", "u", "f" or "c".
    size: int  # It is counted in bytes.

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY.get(self) or _load_ml_dtypes()[self]

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def is_narrow(self) -> bool:
        """Tell whether this is a float that is only for storage."""
        return self.kind == "f" and self.size < 4

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def is_inexact(self) -> bool:
        """Tell whether this is a float or a complex type, and so can have NaNs and gradients."""
        return self.kind in "fc"

    @property
    def part(self) -> DType:
        """Return the type of a complex number's two parts. Any other type is its own."""
        return _PARTS.get(self, self)

    @property
    def arithmetic(self) -> DType:
        """Return the type that values of this one are computed in, and kept in between operations."""
        return FLOAT32 if self.is_narrow else self

    @property
    def widest(self) -> DType:
        """Return the 64-bit type, or the one with parts of 64 bits, that holds every value of this one."""
        return {"c": COMPLEX128, "f": FLOAT64, "u": UINT64}.get(self.kind, INT64)

    @property
    def limits(self) -> tuple[int, int]:
        """Return the least and the greatest value of an integer type."""
        span = 1 << 8 * self.size
        return (0, span - 1) if self.kind == "u" else (-span // 2, span // 2 - 1)


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
BFLOAT16, FLOAT8 = DType("bfloat16", "f", 2), DType("float8_e4m3fn", "f", 1)
COMPLEX64, COMPLEX128 = DType("complex64", "c", 8), DType("complex128", "c", 16)
_PARTS = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
NUMPYS_OWN = (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64)
FROM_ML_DTYPES = (BFLOAT16, FLOAT8)

_NUMPY = {dtype: np.dtype(dtype.name) for dtype in (*NUMPYS_OWN, *_PARTS)}
_FROM_NUMPY = {each: dtype for dtype, numpy in _NUMPY.items() for each in (numpy, numpy.newbyteorder())}
_BY_NAME = {dtype.name: dtype for dtype in (*_NUMPY, *FROM_ML_DTYPES)}


def _named(name: str) -> DType:
    return _BY_NAME[name]


def _load_ml_dtypes() -> dict[DType, np.dtype[Any]]:
    """Add the types of `ml_dtypes` to the tables. It is slow to import, so this waits until one is wanted."""
    import ml_dtypes

    for dtype in FROM_ML_DTYPES:
        _NUMPY[dtype] = np.dtype(getattr(ml_dtypes, dtype.name))
        _FROM_NUMPY[_NUMPY[dtype]] = dtype
    return _NUMPY


def as_dtype(description: Any) -> DType:
    """Return the DType for anything that `np.dtype` understands, in either byte order, or for a name in `ml_dtypes`."""
    if isinstance(description, DType):
        return description
    if isinstance(description, str) and description in _BY_NAME:
        return _BY_NAME[description]
    try:
        numpy = np.dtype(description)
    except (TypeError, ValueError):
        raise DTypeError("unsupported-dtype", f"{description!r} is not a dtype.") from None
    if numpy not in _FROM_NUMPY and numpy.name in _BY_NAME:
        _load_ml_dtypes()
    if numpy not in _FROM_NUMPY:
        raise DTypeError(
            "unsupported-dtype",
            f"dtype {numpy} is not supported. Convert to bool, an integer type, float16, float32, float64, "
            "bfloat16, float8_e4m3fn, complex64 or complex128.",
        )
    return _FROM_NUMPY[numpy]


def numpy_stand_in(dtype: DType) -> np.dtype[Any]:
    """Return the dtype to give NumPy's rules of promotion and casting, in which every narrow float acts as float16."""
    return (FLOAT16 if dtype.is_narrow else dtype).numpy


def from_stand_in(numpy: np.dtype[Any], operands: Iterable[DType]) -> DType:
    """Return the DType that a result of NumPy's rules stands for, given the dtypes of the real operands.

    float16 and bfloat16 each hold any float8, and neither holds the other.
    """
    if (dtype := as_dtype(numpy)) is not FLOAT16:
        return dtype
    narrow = {operand for operand in operands if operand.is_narrow}
    if FLOAT16 in narrow and BFLOAT16 in narrow:
        return FLOAT32
    if BFLOAT16 in narrow:
        return BFLOAT16
    return FLOAT8 if narrow == {FLOAT8} else FLOAT16
