"""Functions that pick elements, search for them, or write to some."""

from typing import Any

import numpy as np

from exprc.array import functions as f
from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.numpy_api.dispatch import into, writable
from exprc.array.numpy_api.elements import holds_floats, strong
from exprc.array.numpy_api.shapes import along, moveaxis
from exprc.array.numpy_api.table import implements, unsupported
from exprc.errors import ArgumentError, BoundsError, ShapeError
from exprc.ir.builders.arguments import axis_of
from exprc.ir.builders.elementwise import check_same_kind


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Expr:
    x, places = strong(a).ravel() if axis is None else strong(a), strong(indices)
    length = x.shape[axis_of(axis or 0, x.ndim)]
    if mode not in ("raise", "wrap", "clip"):
        raise unsupported(f"np.take with mode={mode!r}", 'Write "raise", "wrap" or "clip".')
    if mode != "raise" and not holds_floats(places):
        places = places.astype(np.int64) % length if mode == "wrap" else places.clip(0, length - 1)
    return along(x, axis or 0, places.astype(np.uint8) if places.dtype == bool else places).copy()


def _lined_up(x: Expr, indices: Any, axis: int) -> tuple[Expr, ...]:
    if strong(indices).dtype == bool:  # which a subscript would take for a mask
        raise BoundsError("bad-index", "indices along an axis must be integers, and these are booleans.")
    if strong(indices).ndim != x.ndim:
        raise ShapeError(
            "shape-conflict", f"indices of shape {strong(indices).shape} need the {x.ndim} axes of {x.shape}."
        )
    every = [f.arange(length)[(slice(None), *[None] * (x.ndim - 1 - k))] for k, length in enumerate(x.shape)]
    every[axis_of(axis, x.ndim)] = strong(indices)
    return tuple(every)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Expr:
    x = strong(arr).ravel() if axis is None else strong(arr)
    return x[_lined_up(x, indices, axis or 0)]


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    writable(arr)[_lined_up(arr, indices, axis)] = values


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if casting not in ("same_kind", "unsafe"):
        raise unsupported(f"np.copyto with casting={casting!r}")
    if casting == "same_kind":
        check_same_kind(f.expr_of(src)._node, writable(dst)._node.dtype)
    value = f.astype(src, writable(dst).dtype)
    dst[...] = value if where is True else f.select(where, value, dst)


@implements(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    if strong(values).size != 1 and strong(values).shape != writable(a).shape:
        raise unsupported("np.putmask with values that repeat", "Broadcast them to the array's shape.")
    _copyto(a, values, "unsafe", strong(mask).reshape(a.shape))


def _below_diagonal(shape: tuple[int, ...], k: int) -> Expr:
    if f.expr_of(k).ndim:
        raise unsupported("a triangle with several offsets")
    rows, columns = (shape * 2)[-2:]
    return f.arange(rows)[:, None] + k >= f.arange(columns)


implements(np.tril)(lambda m, k=0: f.select(_below_diagonal(m.shape, k), m, False))
implements(np.triu)(lambda m, k=0: f.select(_below_diagonal(m.shape, k - 1), False, m))


@implements(np.diagonal)
def diagonal(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    def picked(x: Expr) -> Expr:
        matrices = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        places = f.arange(min(matrices.shape[-2:]))
        return matrices[..., places, places]

    return mutation.read_only_view(a, picked, lambda x: x.diagonal(offset, axis1, axis2))


@implements(np.trace)
def _trace(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Expr:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.diag)
def _diag(v: Expr, k: int = 0) -> Expr:
    if v.ndim not in (1, 2):
        raise ShapeError("bad-axis", f"np.diag takes one or two axes, not shape {v.shape}.")
    if v.ndim == 2:
        return diagonal(v, k)
    places = f.arange(len(v) + abs(k))
    return f.select(places[:, None] + k == places, f.pad(v, (max(k, 0), max(-k, 0))), False)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    value = f.astype(val, writable(a).dtype).ravel()
    if a.ndim != 2 or len(value) not in (1, min(a.shape)):
        raise unsupported("np.fill_diagonal", "Here it takes a matrix, and one value or one for each place.")
    rows, columns = map(f.arange, a.shape)
    line = value if len(value) in (1, len(columns)) else value[:, None]
    into(a, f.select(rows[:, None] == columns, line, a))


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Expr:
    """A binary search, whose every element takes the same number of steps."""
    table, wanted = strong(a), strong(v)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ArgumentError("bad-argument", 'np.searchsorted takes a table with one axis, and side "left" or "right".')

    def is_past(entry: Expr) -> Expr:
        if side == "right":
            return (entry <= wanted) | f.isnan(wanted)
        return (entry < wanted) | f.isnan(wanted) & ~f.isnan(entry)

    place, rest = f.zeros(wanted.shape, np.int32 if len(table) < 2**31 else np.int64), len(table)
    while rest > 1:
        further = place + rest // 2
        place, rest = f.select(is_past(table[further]), further, place), rest - rest // 2
    return (place + is_past(table[place]) if rest else place).astype(np.int64)
