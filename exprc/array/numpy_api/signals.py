"""Holds the formulas of differences, sliding windows, convolution and interpolation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exprc.array.builder import ExprBuilder
from exprc.array.differentiating import is_differentiating
from exprc.array.numpy_api.indexing import searchsorted
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.numpy_api.shapes import index_along
from exprc.array.numpy_api.table import FormulaTable
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders.arguments import at_least, axes_of, axis_of, integers
from exprc.ir.builders.windows import window

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()


def _slice(x: Expr, axis: int, start: int | None, stop: int | None = None) -> Expr:
    return index_along(x, axis, slice(start, stop))


@formulas.implements(np.diff)
def _diff(build: ExprBuilder, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Expr:
    if not at_least(0, n, "n"):
        return build.expr_of(a)
    x = build.strong(a)
    edge_shape = [1 if k == axis_of(axis, x.ndim) else length for k, length in enumerate(x.shape)]
    pieces = [build.strong(piece) for piece in (prepend, x, append) if piece is not None]
    if len(pieces) > 1:
        x = build.concat([piece if piece.ndim else piece.broadcast_to(edge_shape) for piece in pieces], axis)
    for _ in range(n):
        later, earlier = _slice(x, axis, 1), _slice(x, axis, None, -1)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@formulas.implements(np.gradient)
def _gradient(build: ExprBuilder, values: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = build.floating(values)
    axes = tuple(range(x.ndim)) if axis is None else axes_of(axis, x.ndim)
    if edge_order != 1 or any(build.expr_of(spacing).ndim for spacing in spacings):
        raise unsupported("np.gradient with coordinates or edge_order=2")
    if len(spacings) not in (0, 1, len(axes)) or any(x.shape[k] < 2 for k in axes):
        raise ShapeError("bad-length", "np.gradient needs two elements along each axis, and one spacing for each.")
    if len(spacings) != len(axes):
        spacings = (spacings[0] if spacings else 1.0,) * len(axes)
    slopes = []
    for k, spacing in zip(axes, spacings, strict=True):
        first = (_slice(x, k, 1, 2) - _slice(x, k, 0, 1)) / spacing
        last = (_slice(x, k, -1) - _slice(x, k, -2, -1)) / spacing
        inside = (_slice(x, k, 2) - _slice(x, k, None, -2)) / (2.0 * spacing)
        slopes.append(build.promote(build.concat([first, inside, last], k), x.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@formulas.implements(np.trapezoid)
def _trapezoid(build: ExprBuilder, y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Expr:
    heights = build.strong(y)
    if x is not None and build.strong(x).ndim == 1:
        later_axes = [None] * (heights.ndim - 1 - axis_of(axis, heights.ndim))
        dx = _diff(build, x)[(slice(None), *later_axes)]
    elif x is not None:
        dx = _diff(build, x, axis=axis)
    areas: Expr = dx * (_slice(heights, axis, 1) + _slice(heights, axis, None, -1)) / 2.0
    return areas.sum(axis)


@formulas.implements(sliding_window_view)
def _windows(build: ExprBuilder, x: Expr, window_shape: Any, axis: Any = None) -> Expr:
    widths = integers(window_shape, "a window's length")
    axes = range(x.ndim) if axis is None else [axis_of(k, x.ndim) for k in integers(axis, "an axis")]

    def gather(value: Expr) -> Expr:
        for k, width in zip(axes, widths, strict=False):
            if len(axes) != len(widths) or not 0 <= width <= value.shape[k]:
                raise ShapeError("bad-length", f"windows of shape {widths} do not fit {x.shape} at axis {axis}.")
            value = build.from_node(window(value._node, k, width))
        return value

    return x._read_only_view(gather, lambda array: sliding_window_view(array, widths, tuple(axes)))


def _slide_taps(build: ExprBuilder, signal: Expr, taps: Expr, mode: str) -> Expr:
    """Return the correlation of `signal` with `taps`, which must be no longer than it."""
    if mode not in ("valid", "same", "full"):
        raise ArgumentError("bad-argument", f'mode must be "valid", "same" or "full", not {mode!r}.')
    width, dtype = len(taps), (signal[:1] * taps[:1]).dtype
    left_overhang = {"valid": 0, "same": width // 2, "full": width - 1}[mode]
    right_overhang = {"valid": 0, "same": width - 1 - left_overhang, "full": width - 1}[mode]

    def correlate_edge(piece: Expr, overhangs: tuple[int, int]) -> Expr:
        """Mask the taps that hang over the end, so that they add nothing even if they are infinite."""
        is_inside = _windows(build, build.pad(build.full(len(piece), 1, bool), overhangs), width)
        products = _windows(build, build.pad(piece, overhangs), width) * taps
        return build.select(is_inside, products, False).sum(1, dtype)

    pieces = []
    if left_overhang:
        pieces.append(correlate_edge(signal[: width - 1], (left_overhang, 0)))
    pieces.append((_windows(build, signal, width) * taps).sum(1, dtype))
    if right_overhang:
        pieces.append(correlate_edge(signal[len(signal) - width + 1 :], (0, right_overhang)))
    return build.concat(pieces) if len(pieces) > 1 else pieces[0]


def _as_vectors(build: ExprBuilder, *arrays: Any) -> list[Expr]:
    """Convert the arrays, and raise unless each has one axis that is not empty."""
    vectors = [build.strong(array) for array in arrays]
    if any(vector.ndim != 1 or not vector.size for vector in vectors):
        shapes = [vector.shape for vector in vectors]
        raise ShapeError("bad-length", f"expected one axis that is not empty, and got {shapes}.")
    return vectors


@formulas.implements(np.convolve)
def _convolve(build: ExprBuilder, a: Any, v: Any, mode: str = "full") -> Expr:
    vectors = _as_vectors(build, *[array if array.ndim else array[None] for array in map(build.strong, (a, v))])
    signal, taps = sorted(vectors, key=len, reverse=True)
    return _slide_taps(build, signal, taps[::-1], mode)


@formulas.implements(np.correlate)
def _correlate(build: ExprBuilder, a: Any, v: Any, mode: str = "valid") -> Expr:
    signal, taps = _as_vectors(build, a, v)
    taps = taps.conj()
    if len(signal) >= len(taps):
        return _slide_taps(build, signal, taps, mode)
    return _slide_taps(build, taps, signal, mode)[::-1]


@formulas.implements(np.interp)
def _interp(build: ExprBuilder, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Expr:
    points, knots, values = (build.promote(array, np.float64) for array in (x, *_as_vectors(build, xp, fp)))
    if len(knots) != len(values):
        raise ShapeError("shape-conflict", f"there are {len(knots)} places and {len(values)} values.")
    result = _interpolate_inside(build, points, knots, values) if len(knots) > 1 else values[0]
    result = build.select(points < knots[0], values[0] if left is None else left, result)
    return build.select(points > knots[-1], values[-1] if right is None else right, result)


def _interpolate_inside(build: ExprBuilder, points: Expr, knots: Expr, values: Expr) -> Expr:
    """Return what `np.interp` gives for the points between the first knot and the last."""
    segment = searchsorted(build, knots[1:-1], points, "right")
    x0, x1 = knots[segment], knots[1:][segment]
    y0, y1 = values[segment], values[1:][segment]
    slope = (y1 - y0) / (x1 - x0)
    # An infinite value can make a candidate NaN, and NumPy then takes the next one.
    result = slope * (points - x0) + y0
    result = build.select(build.isnan(result), slope * (points - x1) + y1, result)
    is_flat_and_nan = build.isnan(result) & (y0 == y1) & ~build.isnan(points)
    result = build.select((points == x0) | is_flat_and_nan, y0, result)
    result = build.select(points == knots[-1], values[-1], result)
    if is_differentiating():  # Adding this zero gives a point on a knot the slope of its segment.
        knot = build.select(points == knots[-1], x1, x0)
        result = result + build.select((points == knot) & build.isfinite(slope * knot), slope * (points - knot), 0)
    return result
