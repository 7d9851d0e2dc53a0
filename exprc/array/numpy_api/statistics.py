"""Reductions, with `where=`, `initial=` and their forms that skip NaN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.array import functions as f
from exprc.array.differentiating import norm_root
from exprc.array.expr import Expr, node_of
from exprc.array.functions import expr_of
from exprc.array.numpy_api.elements import as_type, holds_floats, inexact, strong
from exprc.array.numpy_api.table import implements
from exprc.array.protocol import require
from exprc.errors import ArgumentError, EmptyError, ShapeError, ZeroWeightsError
from exprc.ir.builders import indexing
from exprc.ir.builders.arguments import axes_of
from exprc.ir.builders.elementwise import check_fits
from exprc.ir.graph.elementwise.op_table import identity


def filled(a: Any, where: Any, filler: Any) -> Expr:
    x = strong(a)
    return x if where is True else f.select(expr_of(where).broadcast_to(x.shape), x, as_type(filler, x.dtype))


def _start(initial: Any, like: Expr) -> Expr:
    check_fits(node_of(initial), like._node.dtype)
    return as_type(initial, like.dtype)


def only_if(holds: Expr, result: Expr) -> Expr:
    """Raises `BoundsError` when it runs, unless `holds` everywhere."""
    place = f.select(holds.all(), 0, 1)._node
    checked = indexing.read(result[None]._node, indexing.parse((1, *result.shape), [place]))
    require(lambda: holds, EmptyError("empty-reduction", "there is no maximum or minimum of nothing."), checked)
    return Expr(checked)


def _count(a: Expr, where: Any, axis: Any, keepdims: bool) -> Expr:
    return expr_of(where).broadcast_to(a.shape).sum(axis, np.int32 if a.size < 2**31 else None, keepdims=keepdims)


def _total(method: Callable[..., Expr], join: Callable[[Expr, Expr], Expr], neutral: int) -> Callable[..., Expr]:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Expr:
        result = method(filled(a, where, neutral), axis, dtype, keepdims=keepdims)
        return result if initial is None else join(result, _start(initial, result))

    return total


def _extreme(method: Callable[..., Expr], join: Callable[[Any, Any], Expr]) -> Callable[..., Expr]:
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Expr:
        if initial is None:
            if where is not True:
                raise ArgumentError("empty-reduction", "a maximum or minimum with where= needs initial= too.")
            return method(strong(a), axis, keepdims=keepdims)
        x = filled(a, where, initial)
        start = _start(initial, x)
        if not x.size:
            return start.broadcast_to(x.sum(axis, keepdims=keepdims).shape).copy()
        return join(method(x, axis, keepdims=keepdims), start)

    return extreme


total = implements(np.sum)(_total(Expr.sum, Expr.__add__, 0))
product = implements(np.prod)(_total(Expr.prod, Expr.__mul__, 1))
implements(np.max, np.amax)(_extreme(Expr.max, f.max))
implements(np.min, np.amin)(_extreme(Expr.min, f.min))
implements(np.any)(lambda a, axis=None, *, keepdims=False, where=True: filled(a, where, 0).any(axis, keepdims=keepdims))
implements(np.all)(lambda a, axis=None, *, keepdims=False, where=True: filled(a, where, 1).all(axis, keepdims=keepdims))
implements(np.argmax)(Expr.argmax)
implements(np.argmin)(Expr.argmin)
implements(np.cumsum)(lambda a, axis=None, dtype=None: a.cumsum(axis, dtype))
implements(np.count_nonzero)(lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims))


@implements(np.ptp)
def _ptp(a: Expr, axis: Any = None, *, keepdims: bool = False) -> Expr:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Expr:
    if where is True:
        return strong(a).mean(axis, dtype, keepdims=keepdims)
    x = inexact(a) if dtype is None else as_type(a, dtype)
    count = as_type(_count(x, where, axis, keepdims), x.dtype if holds_floats(x) else np.int64)
    quotient = total(x, axis, dtype, keepdims=keepdims, where=where) / count
    return as_type(quotient, x.dtype)


@implements(np.var)
def variance(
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
        return strong(a).var(axis, dtype, ddof=ddof, keepdims=keepdims)
    x = inexact(a) if dtype is None else as_type(a, dtype)
    squares = total(filled(x - mean(x, axis, keepdims=True, where=where), where, 0) ** 2, axis, keepdims=keepdims)
    return squares / f.max(as_type(_count(x, where, axis, keepdims), x.dtype) - as_type(ddof, x.dtype), 0)


def root(squares: Expr) -> Expr:
    """The square root that ends a norm or a deviation."""
    return Expr(norm_root(node_of(squares)))


def _rooted(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return functools.wraps(function)(lambda *args, **kwargs: root(function(*args, **kwargs)))


def _skipping_nan(function: Callable[..., Expr]) -> Callable[..., Expr]:
    @functools.wraps(function)
    def skipping(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Expr:
        return function(a, *args, where=~f.isnan(a) & where if holds_floats(a) else where, **kwargs)

    return skipping


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Expr:
    if not holds_floats(a):
        return variance(a, axis, dtype, ddof=ddof, keepdims=keepdims)
    result = variance(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=~f.isnan(a))
    return f.select(as_type(_count(a, ~f.isnan(a), axis, keepdims), result.dtype) > ddof, result, np.nan)


def worst(x: Expr, of: str) -> Any:
    """What loses to any element in a "maximum" or "minimum"."""
    return of == "minimum" if x.dtype == bool else identity(of, x._node.dtype)


def _nan_extreme(method: Callable[..., Expr], of: str, gives_place: bool) -> Callable[..., Expr]:
    def extreme(a: Expr, axis: Any = None, *, keepdims: bool = False) -> Expr:
        result = method(filled(a, ~f.isnan(a), worst(a, of)), axis, keepdims=keepdims)
        if not holds_floats(a):
            return result
        has_number = (~f.isnan(a)).any(axis, keepdims=keepdims)
        return only_if(has_number, result) if gives_place else f.select(has_number, result, np.nan)

    return extreme


implements(np.std)(_rooted(variance))
implements(np.nanstd)(_rooted(_nanvar))
implements(np.nansum)(_skipping_nan(total))
implements(np.nanprod)(_skipping_nan(product))
implements(np.nanmean)(_skipping_nan(mean))
implements(np.nanmax)(_nan_extreme(Expr.max, "maximum", False))
implements(np.nanmin)(_nan_extreme(Expr.min, "minimum", False))
implements(np.nanargmax)(_nan_extreme(Expr.argmax, "maximum", True))
implements(np.nanargmin)(_nan_extreme(Expr.argmin, "minimum", True))
implements(np.nancumsum)(lambda a, axis=None, dtype=None: filled(a, ~f.isnan(a), 0).cumsum(axis, dtype))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Expr:
    x = inexact(a)
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    weights = strong(weights)
    if weights.shape != x.shape:
        axes = () if axis is None else axes_of(axis, x.ndim)
        if not axes or weights.shape != tuple([x.shape[k] for k in axes]):
            raise ShapeError("shape-conflict", f"weights of shape {weights.shape} do not fit {x.shape} at axis {axis}.")
        in_order = weights.transpose(np.argsort(axes).tolist())
        weights = in_order.reshape([length if k in axes else 1 for k, length in enumerate(x.shape)])
    weighted: Expr = x * weights
    mass: Expr = as_type(weights, weighted.dtype).sum(axis, keepdims=keepdims)
    require(lambda: mass != 0, ZeroWeightsError("bad-argument", "the weights of an average sum to zero."))
    return weighted.sum(axis, keepdims=keepdims) / mass


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Expr:
    parts = [as_type(x, np.float64) for x in (m, y) if x is not None]
    if not rowvar:
        parts = [x.T for x in parts]
    rows = [x.reshape(1, -1) if x.ndim < 2 else x for x in parts]
    x = f.concat(rows) if len(rows) > 1 else rows[0]
    centred = x - x.mean(1, keepdims=True)
    freedom = x.shape[1] - (int(not bias) if ddof is None else ddof)
    return (centred @ centred.T * (1 / freedom if freedom > 0 else math.inf)).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Expr:
    covariance = _cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = f.sqrt(covariance.diagonal())
    return (covariance / spread[:, None] / spread).clip(-1, 1)
