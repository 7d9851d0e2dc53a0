"""Tells where NumPy would write `temporary + other` into the temporary, and not into a new array.

It does so for a large operand that nothing else holds. That shows in one way: the result has the temporary's memory
order. So the tracer makes such an operation an augmented assignment, where the operands' orders differ.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from exprc.array import mutation
from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.array.protocol import active
from exprc.system import SYSTEM
from exprc.tracing.pending import layouts
from exprc.tracing.values.proxies import LazyArray, unwrap_computed

# These follow NumPy's temp_elide.c.
_LEAST_BYTES = 256 * 1024 if SYSTEM.numpy_reuses_temporaries else sys.maxsize
COMMUTING = ("Add", "Mult", "BitAnd", "BitOr", "BitXor")  # For these, the right operand may be reused too.
_REUSING = (*COMMUTING, "Sub", "Div", "FloorDiv", "Mod", "LShift", "RShift")


def is_reused(operator: str, temporary: Any, other: Any) -> bool:
    """Return whether NumPy would write the result into the temporary, and that would show."""
    if unwrap_computed(temporary) is not temporary:  # Others may hold its value.
        return False
    first, second = _numpy_array(temporary), _numpy_array(other)
    if first is None or second is None:
        return False
    is_integer_division = operator == "Div" and first.dtype.kind not in "fc"
    if operator not in _REUSING or is_integer_division or is_differentiating():
        return False
    if not (_owns_memory(first) and np.can_cast(second.dtype, first.dtype)):
        return False
    if first.ndim < 2 or _order(first) == _order(second):
        return False
    if sizes := getattr(active.get(), "sizes", None):  # This comes last, since a new size is then traced anew.
        sizes.pin_arrays([first, second])
    return bool(first.nbytes >= _LEAST_BYTES and first.shape == second.shape)


def _numpy_array(value: Any) -> Any:
    """Return a real NumPy array, or the expression of a lazy array that stands for one. Otherwise return None."""
    value = unwrap_computed(value)
    if type(value) is LazyArray:
        is_numpys = isinstance(value._expr, Expr) and not value._is_dense and value._library is None
        return value._expr if is_numpys else None
    return value if type(value) is np.ndarray else None


def _owns_memory(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.flags.writeable and array.flags.owndata
    return mutation.base_of(array) is array


def _order(array: Any) -> tuple[int, ...] | None:
    return layouts.order_of(array.shape, array.strides) if type(array) is np.ndarray else layouts.memory_order(array)
