"""Holds the formulas of running products and of `ufunc.accumulate`, each of which is a loop with one carry.

The loop takes the elements in NumPy's order and rounds as NumPy does. The passes make it one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.numpy_api.table import Formula, FormulaTable
from exprc.errors import DTypeError, ShapeError
from exprc.ir.builders import control_flow, views
from exprc.ir.builders.arguments import axis_of
from exprc.ir.builders.control_flow import Carry, placeholder
from exprc.ir.builders.elementwise import cast
from exprc.ir.graph.dtypes import DType, as_dtype, numpy_stand_in
from exprc.ir.kernel.recurrence import neutral_value

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()

# `ufunc.accumulate` is a loop for these ufuncs. For `np.add` it is `np.cumsum`.
ACCUMULATED = (
    *(np.multiply, np.subtract, np.divide, np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp, np.logaddexp2),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)
_WITHOUT_NAN = {np.fmax: np.maximum, np.fmin: np.minimum}
# For each kind of dtype, these ufuncs equal one whose steps a kernel can take in parallel.
_SIMPLER_UFUNCS: dict[str, Mapping[Any, np.ufunc]] = {
    "b": {
        **dict.fromkeys((np.multiply, np.minimum, np.fmin, np.logical_and), np.bitwise_and),
        **dict.fromkeys((np.maximum, np.fmax, np.logical_or), np.bitwise_or),
        np.logical_xor: np.bitwise_xor,
    },
    "i": _WITHOUT_NAN,
    "u": _WITHOUT_NAN,
}


def accumulate(build: ExprBuilder, ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Expr:
    """Return what `ufunc.accumulate(array, axis, dtype)` gives."""
    x = build.strong(array)
    if not x.ndim:
        raise DTypeError("bad-argument", f"np.{ufunc.__name__}.accumulate needs an array with an axis.")
    if axis is None and x.ndim > 1:
        raise unsupported(f"np.{ufunc.__name__}.accumulate over several axes")
    along, result = axis_of(0 if axis is None else axis, x.ndim), _result_dtype(ufunc, x._node.dtype, dtype)
    x, ufunc = x.astype(result.name), _SIMPLER_UFUNCS.get(result.kind, {}).get(ufunc, ufunc)
    if ufunc in _WITHOUT_NAN and not result.is_complex:  # This form lets a kernel take the steps in parallel.
        extreme, is_number = _WITHOUT_NAN[ufunc], ~build.isnan(x)
        numbers = build.select(is_number, x, -math.inf if ufunc is np.fmax else math.inf)
        return build.select(
            _loop(build, np.bitwise_or, is_number, along), _loop(build, extreme, numbers, along), math.nan
        )
    return _loop(build, ufunc, x, along)


def _loop(build: ExprBuilder, ufunc: np.ufunc, x: Expr, axis: int) -> Expr:
    """Accumulate in the array's own dtype."""
    rows, dtype, counter = views.swapaxes(x._node, axis, 0), x._node.dtype, control_flow.new_counter()
    carried = dtype.arithmetic if ufunc in (np.maximum, np.minimum) else dtype  # An extreme needs no rounding.
    carry, row = (build.from_node(placeholder(rows.shape[1:], each)) for each in (carried, dtype))
    is_first, term = build.from_node(counter) == 0, row
    if ufunc is np.subtract and dtype.is_integer:  # A kernel can take the steps of a sum in parallel.
        ufunc, term = np.add, build.select(is_first, row, -row)
    following = ufunc(carry, term)
    neutral = None if carried.is_complex else neutral_value(ufunc.__name__, carried)
    if neutral is None:
        following = build.select(is_first, row, following)
    start = build.full(carry.shape, 1 if neutral is None else neutral, carried.name)
    carries, stacked = [Carry(start._node, carry._node, following._node)], [cast(following._node, dtype)]
    (result,) = control_flow.loop(rows.shape[0], counter, carries, [(rows, row._node)], stacked).stacked
    return build.from_node(views.swapaxes(result, axis, 0))


def _result_dtype(ufunc: np.ufunc, dtype: DType, requested: Any) -> DType:
    """Return the dtype that NumPy accumulates in. It knows some narrow floats only by a stand-in."""
    given = dtype if requested is None else as_dtype(requested)
    stand_in = np.dtype(numpy_stand_in(given))
    try:
        found = ufunc.accumulate(np.ones(1, stand_in), dtype=None if requested is None else stand_in).dtype
    except TypeError:
        raise DTypeError("dtype-conflict", f"np.{ufunc.__name__}.accumulate is not defined for {given}.") from None
    return given if found == stand_in else as_dtype(found)


@formulas.implements(np.cumprod)
def _cumprod(build: ExprBuilder, a: Any, axis: Any = None, dtype: Any = None) -> Expr:
    x = build.strong(a)
    return accumulate(build, np.multiply, x.reshape(-1) if axis is None or not x.ndim else x, axis, dtype)


@formulas.implements(np.nancumprod)
def _nancumprod(build: ExprBuilder, a: Any, axis: Any = None, dtype: Any = None) -> Expr:
    x = build.strong(a)
    return _cumprod(build, build.select(build.isnan(x), build.promote(1, x.dtype), x), axis, dtype)


def _cumulative_formula(running: Formula, initial: int) -> Formula:
    """Return the formula of `np.cumulative_prod` or `np.cumulative_sum`, from that of the older function."""

    def cumulative(
        build: ExprBuilder, x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Expr:
        if axis is None and build.strong(x).ndim > 1:
            raise ShapeError("bad-axis", "a cumulative sum or product of an array of several axes needs axis=.")
        result: Expr = running(build, x, axis, dtype)
        if not include_initial:
            return result
        along = axis_of(0 if axis is None else axis, result.ndim)
        shape = [1 if k == along else length for k, length in enumerate(result.shape)]
        return build.concat([build.full(shape, initial, result.dtype), result], along)

    return cumulative


formulas.implements(np.cumulative_prod)(_cumulative_formula(_cumprod, 1))
formulas.implements(np.cumulative_sum)(_cumulative_formula(lambda build, x, *more: build.strong(x).cumsum(*more), 0))
