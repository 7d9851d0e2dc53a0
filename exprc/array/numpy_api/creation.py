"""Holds the formulas of the functions that make a new array, such as `np.zeros` and `np.array`.

NumPy's dispatch never hands these functions to an expression, so the tracer looks them up in `MAKERS` itself.
A formula returns NotImplemented for arguments that are better left to NumPy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api.table import FormulaTable
from exprc.array.operands import is_expr, node_of
from exprc.support.symbolic import example

if TYPE_CHECKING:
    from exprc.array.expr import Expr

MAKERS = FormulaTable()


def _holds_expression(item: Any) -> bool:
    return is_expr(item) or (isinstance(item, list | tuple) and any(map(_holds_expression, item)))


@MAKERS.implements(np.full)
def _full(build: ExprBuilder, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    if order not in ("C", "F"):
        return NotImplemented
    filled = build.full(shape, fill_value, dtype)
    return build.as_array(filled, mutation.strides_of(filled.T.copy())[::-1] if order == "F" else None)


@MAKERS.implements(np.zeros, np.empty)
def _zeros(build: ExprBuilder, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return _full(build, shape, 0.0, dtype, order)


@MAKERS.implements(np.ones)
def _ones(build: ExprBuilder, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return _full(build, shape, 1.0, dtype, order)


@MAKERS.implements(np.arange)
def _arange(build: ExprBuilder, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    are_integers = all(type(example(bound)) is int for bound in (start, 0 if stop is None else stop, step))
    is_boolean = dtype is not None and np.dtype(dtype).kind == "b"  # NumPy refuses more than two of those.
    return build.arange(start, stop, step, dtype) if are_integers and not is_boolean else NotImplemented


@MAKERS.implements(np.linspace)
def _linspace(
    build: ExprBuilder, start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    if not _holds_expression([start, stop]) or node_of(start).ndim or node_of(stop).ndim or num < 2:
        return NotImplemented
    first, last = build.expr_of(start) * 1.0, build.expr_of(stop) * 1.0
    span, indices = (last - first).astype((last - first).dtype), build.arange(num)
    line = indices.astype(span.dtype) * (span / (num - endpoint)) + first
    if endpoint:
        line = build.select(indices == num - 1, last, line)
    if dtype is None:
        return line
    return line.astype(dtype) if np.dtype(dtype).kind in "fc" else build.floor(line).astype(dtype)


@MAKERS.implements(np.array)
def _array(
    build: ExprBuilder, object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, order: Any = None
) -> Any:
    if not _holds_expression(object) or order not in (None, "C", "K") or copy not in (None, True):
        return NotImplemented
    x = object if is_expr(object) else _stack_nested(build, object)
    lists_become_integers = x is not object and dtype is not None and np.dtype(dtype).kind in "iu"
    if lists_become_integers and not np.can_cast(x.dtype, dtype):
        return NotImplemented  # NumPy refuses a number that does not fit.
    must_copy = bool(copy) or mutation.is_number(x) or (order == "C" and not mutation.is_dense(x))
    x = x.astype(x.dtype if dtype is None else dtype, copy=must_copy)
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def _stack_nested(build: ExprBuilder, items: Any) -> Expr:
    if isinstance(items, list | tuple):
        return build.stack([_stack_nested(build, item) for item in items])
    return build.astype(items, build.expr_of(items).dtype)


@MAKERS.implements(np.asarray, np.asanyarray)
def _asarray(build: ExprBuilder, a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return _array(build, a, dtype, copy=copy, order=order)


@MAKERS.implements(np.ascontiguousarray)
def _ascontiguousarray(build: ExprBuilder, a: Any, dtype: Any = None) -> Any:
    return _array(build, a, dtype, copy=None, ndmin=1, order="C")
