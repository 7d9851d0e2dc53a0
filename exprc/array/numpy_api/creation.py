"""Formulas for the functions that make an array. NumPy's dispatch never brings them to an expression.

Each gives NotImplemented for arguments that NumPy itself had better take.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.array import functions, mutation
from exprc.array.expr import Expr, node_of


def _holds_expression(item: Any) -> bool:
    return isinstance(item, Expr) or (isinstance(item, list | tuple) and any(map(_holds_expression, item)))


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    if order not in ("C", "F"):
        return NotImplemented
    filled = functions.full(shape, fill_value, dtype)
    return mutation.Array(filled._node, mutation.strides_of(filled.T.copy())[::-1] if order == "F" else None)


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    are_whole = all(type(x) is int for x in (start, 0 if stop is None else stop, step))
    return functions.arange(start, stop, step, dtype) if are_whole else NotImplemented


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    if not _holds_expression([start, stop]) or node_of(start).ndim or node_of(stop).ndim or num < 2:
        return NotImplemented
    first, last = functions.expr_of(start) * 1.0, functions.expr_of(stop) * 1.0
    span, counts = (last - first).astype((last - first).dtype), functions.arange(num)
    line = counts.astype(span.dtype) * (span / (num - endpoint)) + first
    line = functions.select(counts == num - 1, last, line) if endpoint else line
    return line if dtype is None else (line if np.dtype(dtype).kind == "f" else functions.floor(line)).astype(dtype)


def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, order: Any = None) -> Any:
    if not _holds_expression(object) or order not in (None, "C", "K") or copy not in (None, True):
        return NotImplemented
    x = object if isinstance(object, Expr) else _stacked(object)
    if x is not object and dtype is not None and np.dtype(dtype).kind in "iu" and not np.can_cast(x.dtype, dtype):
        return NotImplemented  # NumPy refuses a number that does not fit
    copy = copy or mutation.is_number(x)
    x = x.astype(x.dtype if dtype is None else dtype, copy=bool(copy) or (order == "C" and not mutation.is_dense(x)))
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def _stacked(items: Any) -> Expr:
    if isinstance(items, list | tuple):
        return functions.stack([_stacked(item) for item in items])
    return functions.astype(items, functions.expr_of(items).dtype)


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return _array(a, dtype, copy=None, ndmin=1, order="C")


MAKERS: dict[Any, Callable[..., Any]] = {
    np.zeros: lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype, order),
    np.empty: lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype, order),
    np.ones: lambda shape, dtype=None, order="C": _full(shape, 1.0, dtype, order),
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: _ascontiguousarray,
}
