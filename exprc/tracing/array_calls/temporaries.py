"""NumPy writes `temporary + other` into a large temporary, so the result has that operand's memory order."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from exprc.array import mutation
from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.tracing.pending import layouts
from exprc.tracing.values.proxies import LazyArray, unwrap_computed

# From NumPy's temp_elide.c, which needs `backtrace` and so does nothing on Windows.
_LEAST_BYTES = sys.maxsize if sys.platform == "win32" else 256 * 1024
COMMUTING = ("Add", "Mult", "BitAnd", "BitOr", "BitXor")
_ELIDING = (*COMMUTING, "Sub", "Div", "FloorDiv", "Mod", "LShift", "RShift")


def is_reused(operator: str, temporary: Any, other: Any) -> bool:
    """Whether NumPy would do so, and that would show."""
    if unwrap_computed(temporary) is not temporary:  # others may hold its value
        return False
    first, second = _array(temporary), _array(other)
    if first is None or second is None or first.ndim < 2 or first.nbytes < _LEAST_BYTES or first.shape != second.shape:
        return False
    if operator not in _ELIDING or (operator == "Div" and first.dtype.kind not in "fc") or is_differentiating():
        return False
    is_own_memory = (
        first.flags.writeable and first.flags.owndata if type(first) is np.ndarray else mutation.base_of(first) is first
    )
    return is_own_memory and np.can_cast(second.dtype, first.dtype) and _order(first) != _order(second)


def _array(value: Any) -> Any:
    """The real array, or the expression that stands for one of NumPy's. Otherwise None."""
    if type(value := unwrap_computed(value)) is LazyArray:
        return value._expr if isinstance(value._expr, Expr) and not value._is_dense and value._library is None else None
    return value if type(value) is np.ndarray else None


def _order(array: Any) -> tuple[int, ...] | None:
    return layouts.order_of(array.shape, array.strides) if type(array) is np.ndarray else layouts.memory_order(array)
