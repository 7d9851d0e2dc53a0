"""Element types. There is one object for each, so they compare by identity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from exprc.errors import DTypeError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: str  # NumPy's: "b", "i", "u" or "f"
    size: int

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def arithmetic(self) -> DType:
        """The type that values are computed and kept in. Floats narrower than 32 bits are only storage."""
        return FLOAT32 if self.kind == "f" and self.size < 4 else self

    @property
    def widest(self) -> DType:
        """The 64-bit type that holds every value of this one."""
        return {"f": FLOAT64, "u": UINT64}.get(self.kind, INT64)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        span = 1 << 8 * self.size
        return (0, span - 1) if self.kind == "u" else (-span // 2, span // 2 - 1)


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
ALL = (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64)

_NUMPY = {dtype: np.dtype(dtype.name) for dtype in ALL}
_FROM_NUMPY = {each: dtype for dtype, numpy in _NUMPY.items() for each in (numpy, numpy.newbyteorder())}


def as_dtype(description: Any) -> DType:
    """Ours for anything that `np.dtype` understands, in either byte order."""
    if isinstance(description, DType):
        return description
    try:
        numpy = np.dtype(description)
    except (TypeError, ValueError):
        raise DTypeError("unsupported-dtype", f"{description!r} is not a dtype.") from None
    if numpy not in _FROM_NUMPY:
        raise DTypeError(
            "unsupported-dtype",
            f"dtype {numpy} is not supported. Convert to bool, an integer type, float16, float32 or float64.",
        )
    return _FROM_NUMPY[numpy]
