"""Differences, windows, convolution and interpolation."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exprc.array import functions as f
from exprc.array import mutation
from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.array.functions import expr_of
from exprc.array.numpy_api.elements import as_type, inexact, strong
from exprc.array.numpy_api.indexing import searchsorted
from exprc.array.numpy_api.shapes import along, moveaxis
from exprc.array.numpy_api.table import implements, unsupported
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders.arguments import at_least, axes_of, axis_of, integers


def _run(x: Expr, axis: int, start: int | None, stop: int | None = None) -> Expr:
    return along(x, axis, slice(start, stop))


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Expr:
    if not at_least(0, n, "n"):
        return expr_of(a)
    x = strong(a)
    slab = [1 if k == axis_of(axis, x.ndim) else length for k, length in enumerate(x.shape)]
    pieces = [strong(piece) for piece in (prepend, x, append) if piece is not None]
    if len(pieces) > 1:
        x = f.concat([piece if piece.ndim else piece.broadcast_to(slab) for piece in pieces], axis)
    for _ in range(n):
        later, earlier = _run(x, axis, 1), _run(x, axis, None, -1)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@implements(np.gradient)
def _gradient(values: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = inexact(values)
    axes = tuple(range(x.ndim)) if axis is None else axes_of(axis, x.ndim)
    if edge_order != 1 or any(expr_of(spacing).ndim for spacing in spacings):
        raise unsupported("np.gradient with coordinates or edge_order=2")
    if len(spacings) not in (0, 1, len(axes)) or any(x.shape[k] < 2 for k in axes):
        raise ShapeError("bad-length", "np.gradient needs two elements along each axis, and one spacing for each.")
    slopes = []
    for k, spacing in zip(axes, (spacings or (1.0,)) * len(axes), strict=False):
        first, last = (_run(x, k, 1, 2) - _run(x, k, 0, 1)) / spacing, (_run(x, k, -1) - _run(x, k, -2, -1)) / spacing
        inside = (_run(x, k, 2) - _run(x, k, None, -2)) / (2.0 * spacing)
        slopes.append(as_type(f.concat([first, inside, last], k), x.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Expr:
    heights = strong(y)
    if x is not None and strong(x).ndim == 1:
        dx = _diff(x)[(slice(None), *[None] * (heights.ndim - 1 - axis_of(axis, heights.ndim)))]
    elif x is not None:
        dx = _diff(x, axis=axis)
    areas: Expr = dx * (_run(heights, axis, 1) + _run(heights, axis, None, -1)) / 2.0
    return areas.sum(axis)


@implements(sliding_window_view)
def _windows(x: Expr, window_shape: Any, axis: Any = None) -> Expr:
    widths = integers(window_shape, "a window's length")
    axes = range(x.ndim) if axis is None else [axis_of(k, x.ndim) for k in integers(axis, "an axis")]

    def windows(value: Expr) -> Expr:
        for k, width in zip(axes, widths, strict=False):
            if len(axes) != len(widths) or not 0 <= width <= value.shape[k]:
                raise ShapeError("bad-length", f"windows of shape {widths} do not fit {x.shape} at axis {axis}.")
            # Lowering knows this sum of two counts for a view.
            value = moveaxis(
                along(value, k, f.arange(value.shape[k] - width + 1)[:, None] + f.arange(width)), k + 1, -1
            )
        return value

    return mutation.read_only_view(x, windows, lambda real: sliding_window_view(real, widths, tuple(axes)))


def _slide(signal: Expr, taps: Expr, mode: str) -> Expr:
    """The correlation with `taps`, which is no longer than `signal`."""
    if mode not in ("valid", "same", "full"):
        raise ArgumentError("bad-argument", f'mode must be "valid", "same" or "full", not {mode!r}.')
    width, dtype = len(taps), (signal[:1] * taps[:1]).dtype
    early = {"valid": 0, "same": width // 2, "full": width - 1}[mode]
    late = {"valid": 0, "same": width - 1 - early, "full": width - 1}[mode]

    def edge(piece: Expr, widths: tuple[int, int]) -> Expr:
        """What hangs over the end adds nothing, even if a tap is infinite."""
        inside = _windows(f.pad(f.ones(len(piece), bool), widths), width)
        return f.select(inside, _windows(f.pad(piece, widths), width) * taps, False).sum(1, dtype)

    pieces = [edge(signal[: width - 1], (early, 0))] if early else []
    pieces.append((_windows(signal, width) * taps).sum(1, dtype))
    pieces += [edge(signal[len(signal) - width + 1 :], (0, late))] if late else []
    return f.concat(pieces) if len(pieces) > 1 else pieces[0]


def _lines(*given: Any) -> list[Expr]:
    lines = [strong(x) for x in given]
    if any(x.ndim != 1 or not x.size for x in lines):
        raise ShapeError("bad-length", f"expected one axis that is not empty, and got {[x.shape for x in lines]}.")
    return lines


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Expr:
    lines = _lines(*[x if x.ndim else x[None] for x in map(strong, (a, v))])
    signal, taps = sorted(lines, key=len, reverse=True)
    return _slide(signal, taps[::-1], mode)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Expr:
    signal, taps = _lines(a, v)
    return _slide(signal, taps, mode) if len(signal) >= len(taps) else _slide(taps, signal, mode)[::-1]


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Expr:
    wanted, places, values = (as_type(each, np.float64) for each in (x, *_lines(xp, fp)))
    if len(places) != len(values):
        raise ShapeError("shape-conflict", f"there are {len(places)} places and {len(values)} values.")
    result = values[0]
    if len(places) > 1:
        piece = searchsorted(places[1:-1], wanted, "right")
        (x0, x1), (y0, y1) = ((table[piece], table[1:][piece]) for table in (places, values))
        slope = (y1 - y0) / (x1 - x0)
        # An infinite value makes one of these NaN, and NumPy then takes the next.
        result = slope * (wanted - x0) + y0
        result = f.select(f.isnan(result), slope * (wanted - x1) + y1, result)
        result = f.select((wanted == x0) | f.isnan(result) & (y0 == y1) & ~f.isnan(wanted), y0, result)
        result = f.select(wanted == places[-1], values[-1], result)
        if is_differentiating():  # a zero that gives those places the slope of their piece
            knot = f.select(wanted == places[-1], x1, x0)
            result = result + f.select((wanted == knot) & f.isfinite(slope * knot), slope * (wanted - knot), 0)
    result = f.select(wanted < places[0], values[0] if left is None else left, result)
    return f.select(wanted > places[-1], values[-1] if right is None else right, result)
