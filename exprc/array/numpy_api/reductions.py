"""Holds the formulas of reductions and statistics, with `where=`, `initial=` and the variants that skip NaN.

The plain reductions are methods of `Expr`. These formulas replace each element that is left out by a neutral one, and
then call the method.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder, holds_floats
from exprc.array.numpy_api.table import Formula, FormulaTable
from exprc.array.operands import node_of
from exprc.array.protocol import require
from exprc.errors import ArgumentError, EmptyError, ShapeError, ZeroWeightsError
from exprc.ir.builders import indexing
from exprc.ir.builders.arguments import axes_of
from exprc.ir.builders.elementwise import check_fits
from exprc.ir.graph.elementwise.op_table import identity

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()


def _fill_excluded(build: ExprBuilder, a: Any, where: Any, filler: Any) -> Expr:
    """Return `a` with `filler` in place of the elements where the mask `where` is false."""
    x = build.strong(a)
    if where is True:
        return x
    return build.select(build.expr_of(where).broadcast_to(x.shape), x, build.promote(filler, x.dtype))


def _count_included(build: ExprBuilder, x: Expr, where: Any, axis: Any, keepdims: bool) -> Expr:
    dtype = np.int32 if x.size < 2**31 else None
    return build.expr_of(where).broadcast_to(x.shape).sum(axis, dtype, keepdims=keepdims)


def _initial_value(build: ExprBuilder, initial: Any, like: Expr) -> Expr:
    """Convert the option `initial` to the dtype of `like`, and raise if it does not fit."""
    check_fits(node_of(initial), like._node.dtype)
    return build.promote(initial, like.dtype)


def neutral_value(x: Expr, op: str) -> Any:
    """Return the value that loses to every element of `x` under the op "maximum" or "minimum"."""
    if x.dtype == bool:
        return op == "minimum"
    return identity(op, x._node.dtype)


def require_not_empty(build: ExprBuilder, has_elements: Expr, result: Expr) -> Expr:
    """Return the result of a maximum or minimum, in a form that fails unless `has_elements` holds everywhere.

    A kernel can fail only by a fault. So the result is read through an index that is out of range if the condition is
    false, which raises `BoundsError`. Under `jit`, a requirement gives the error that NumPy would.
    """
    index = build.select(has_elements.all(), 0, 1)._node
    checked = indexing.read(result[None]._node, indexing.parse((1, *result.shape), [index]))
    require(lambda: has_elements, EmptyError("empty-reduction", "there is no maximum or minimum of nothing."), checked)
    return build.from_node(checked)


# Sums, products and extremes


@formulas.implements(np.sum)
def _sum(
    build: ExprBuilder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expr:
    result = _fill_excluded(build, a, where, 0).sum(axis, dtype, keepdims=keepdims)
    return result if initial is None else result + _initial_value(build, initial, result)


@formulas.implements(np.prod)
def _prod(
    build: ExprBuilder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expr:
    result = _fill_excluded(build, a, where, 1).prod(axis, dtype, keepdims=keepdims)
    return result if initial is None else result * _initial_value(build, initial, result)


def _extreme_formula(op: str) -> Formula:
    """Return the formula of `np.max` for the op "maximum", or that of `np.min` for "minimum"."""

    def reduce(x: Expr, axis: Any, keepdims: bool) -> Expr:
        return x.max(axis, keepdims=keepdims) if op == "maximum" else x.min(axis, keepdims=keepdims)

    def extreme(
        build: ExprBuilder, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Expr:
        if initial is None:
            if where is not True:
                raise ArgumentError("empty-reduction", "a maximum or minimum with where= needs initial= too.")
            return reduce(build.strong(a), axis, keepdims)
        x = _fill_excluded(build, a, where, initial)
        start = _initial_value(build, initial, x)
        if not x.size:
            return start.broadcast_to(x.sum(axis, keepdims=keepdims).shape).copy()
        return build.op(op, reduce(x, axis, keepdims), start)

    return extreme


formulas.implements(np.max, np.amax)(_extreme_formula("maximum"))
formulas.implements(np.min, np.amin)(_extreme_formula("minimum"))
formulas.implements(np.argmax)(lambda build, a, axis=None, *, keepdims=False: a.argmax(axis, keepdims=keepdims))
formulas.implements(np.argmin)(lambda build, a, axis=None, *, keepdims=False: a.argmin(axis, keepdims=keepdims))
formulas.implements(np.cumsum)(lambda build, a, axis=None, dtype=None: a.cumsum(axis, dtype))


@formulas.implements(np.any)
def _any(build: ExprBuilder, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Expr:
    return _fill_excluded(build, a, where, 0).any(axis, keepdims=keepdims)


@formulas.implements(np.all)
def _all(build: ExprBuilder, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Expr:
    return _fill_excluded(build, a, where, 1).all(axis, keepdims=keepdims)


@formulas.implements(np.count_nonzero)
def _count_nonzero(build: ExprBuilder, a: Expr, axis: Any = None, *, keepdims: bool = False) -> Expr:
    return (a != 0).sum(axis, keepdims=keepdims)


@formulas.implements(np.ptp)
def _ptp(build: ExprBuilder, a: Expr, axis: Any = None, *, keepdims: bool = False) -> Expr:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


# Statistics


@formulas.implements(np.mean)
def _mean(
    build: ExprBuilder, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Expr:
    if where is True:
        return build.strong(a).mean(axis, dtype, keepdims=keepdims)
    x = build.floating(a) if dtype is None else build.promote(a, dtype)
    count = build.promote(_count_included(build, x, where, axis, keepdims), x.dtype if holds_floats(x) else np.int64)
    quotient = _sum(build, x, axis, dtype, keepdims=keepdims, where=where) / count
    return build.promote(quotient, x.dtype)


@formulas.implements(np.var)
def _var(
    build: ExprBuilder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Expr:
    ddof = ddof if correction is None else correction
    if where is True:
        return build.strong(a).var(axis, dtype, ddof=ddof, keepdims=keepdims)
    x = build.floating(a) if dtype is None else build.promote(a, dtype)
    deviations = _fill_excluded(build, x - _mean(build, x, axis, keepdims=True, where=where), where, 0)
    squares = _sum(build, build.squared_magnitude(deviations), axis, keepdims=keepdims)
    count = build.promote(_count_included(build, x, where, axis, keepdims), squares.dtype)
    variance = squares / build.maximum(count - build.promote(ddof, squares.dtype), 0)
    return variance if dtype is None else build.promote(variance, dtype)


def _std_formula(variance: Formula) -> Formula:
    """Return the formula of the square root of a variance, with the same parameters."""

    @functools.wraps(variance)
    def std(build: ExprBuilder, *args: Any, **kwargs: Any) -> Expr:
        return build.norm_root(variance(build, *args, **kwargs))

    return std


formulas.implements(np.std)(_std_formula(_var))


@formulas.implements(np.average)
def _average(build: ExprBuilder, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Expr:
    x = build.floating(a)
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    weights = build.strong(weights)
    if weights.shape != x.shape:
        axes = () if axis is None else axes_of(axis, x.ndim)
        if not axes or weights.shape != tuple([x.shape[k] for k in axes]):
            raise ShapeError("shape-conflict", f"weights of shape {weights.shape} do not fit {x.shape} at axis {axis}.")
        in_order = weights.transpose(np.argsort(axes).tolist())
        weights = in_order.reshape([length if k in axes else 1 for k, length in enumerate(x.shape)])
    weighted: Expr = x * weights
    total_weight = build.promote(weights, weighted.dtype).sum(axis, keepdims=keepdims)
    require(lambda: total_weight != 0, ZeroWeightsError("bad-argument", "the weights of an average sum to zero."))
    return weighted.sum(axis, keepdims=keepdims) / total_weight


@formulas.implements(np.cov)
def _cov(
    build: ExprBuilder, m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Expr:
    given = [build.floating(part) for part in (m, y) if part is not None]
    parts = [build.promote(part, part._node.dtype.widest) for part in given]
    if not rowvar:
        parts = [part.T for part in parts]
    rows = [part.reshape(1, -1) if part.ndim < 2 else part for part in parts]
    x = build.concat(rows) if len(rows) > 1 else rows[0]
    centred = x - x.mean(1, keepdims=True)
    if ddof is None:
        ddof = 0 if bias else 1
    degrees_of_freedom = x.shape[1] - ddof
    scale = 1 / degrees_of_freedom if degrees_of_freedom > 0 else math.inf
    return (centred @ centred.T.conj() * scale).squeeze()


@formulas.implements(np.corrcoef)
def _corrcoef(build: ExprBuilder, x: Any, y: Any = None, rowvar: bool = True) -> Expr:
    covariance = _cov(build, x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = build.sqrt(covariance.diagonal())
    return (covariance / deviations[:, None] / deviations).clip(-1, 1)


# The variants that skip NaN


def _nan_skipping_formula(reduction: Formula) -> Formula:
    """Return the formula of a reduction that also leaves out NaN, with the same parameters."""

    @functools.wraps(reduction)
    def skip_nan(build: ExprBuilder, a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
        if holds_floats(a):
            where = ~build.isnan(a) & where
        return reduction(build, a, *args, where=where, **kwargs)

    return skip_nan


def _nan_extreme_formula(method: str, op: str) -> Formula:
    """Return the formula of `np.nanmax` or one of its kin, from the name of the plain method and its op.

    Where all elements are NaN, an extreme is NaN too, and the index of one is an error.
    """

    def extreme(build: ExprBuilder, a: Expr, axis: Any = None, *, keepdims: bool = False) -> Expr:
        numbers = _fill_excluded(build, a, ~build.isnan(a), neutral_value(a, op))
        result: Expr = getattr(numbers, method)(axis, keepdims=keepdims)
        if not holds_floats(a):
            return result
        has_number = (~build.isnan(a)).any(axis, keepdims=keepdims)
        if method in ("argmax", "argmin"):
            return require_not_empty(build, has_number, result)
        return build.select(has_number, result, np.nan)

    return extreme


@formulas.implements(np.nanvar)
def _nanvar(
    build: ExprBuilder, a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Expr:
    if not holds_floats(a):
        return _var(build, a, axis, dtype, ddof=ddof, keepdims=keepdims)
    result = _var(build, a, axis, dtype, ddof=ddof, keepdims=keepdims, where=~build.isnan(a))
    count = build.promote(_count_included(build, a, ~build.isnan(a), axis, keepdims), result.dtype)
    return build.select(count > ddof, result, np.nan)


@formulas.implements(np.nancumsum)
def _nancumsum(build: ExprBuilder, a: Any, axis: int | None = None, dtype: Any = None) -> Expr:
    return _fill_excluded(build, a, ~build.isnan(a), 0).cumsum(axis, dtype)


formulas.implements(np.nanstd)(_std_formula(_nanvar))
formulas.implements(np.nansum)(_nan_skipping_formula(_sum))
formulas.implements(np.nanprod)(_nan_skipping_formula(_prod))
formulas.implements(np.nanmean)(_nan_skipping_formula(_mean))
formulas.implements(np.nanmax)(_nan_extreme_formula("max", "maximum"))
formulas.implements(np.nanmin)(_nan_extreme_formula("min", "minimum"))
formulas.implements(np.nanargmax)(_nan_extreme_formula("argmax", "maximum"))
formulas.implements(np.nanargmin)(_nan_extreme_formula("argmin", "minimum"))
