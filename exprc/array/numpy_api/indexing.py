"""Holds the formulas of the functions that pick elements, search for them, or write to some of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder, holds_floats
from exprc.array.mutation import check_writable, write_output
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.numpy_api.shapes import index_along, moveaxis
from exprc.array.numpy_api.table import FormulaTable
from exprc.array.operands import node_of
from exprc.errors import ArgumentError, BoundsError, ShapeError
from exprc.ir.builders.arguments import axis_of
from exprc.ir.builders.elementwise import check_same_kind

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()


@formulas.implements(np.take)
def _take(build: ExprBuilder, a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Expr:
    x = build.strong(a).ravel() if axis is None else build.strong(a)
    indices = build.strong(indices)
    length = x.shape[axis_of(axis or 0, x.ndim)]
    if mode not in ("raise", "wrap", "clip"):
        raise unsupported(f"np.take with mode={mode!r}", 'Write "raise", "wrap" or "clip".')
    if mode != "raise" and not holds_floats(indices):  # Floats are left for the subscript to refuse.
        indices = indices.astype(np.int64) % length if mode == "wrap" else indices.clip(0, length - 1)
    if indices.dtype == bool:  # A subscript would take them for a mask.
        indices = indices.astype(np.uint8)
    return index_along(x, axis or 0, indices).copy()


def _along_axis_key(build: ExprBuilder, x: Expr, indices: Any, axis: int) -> tuple[Expr, ...]:
    """Return the subscript that has `indices` for one axis of `x`, and counts along each of the others."""
    indices = build.strong(indices)
    if indices.dtype == bool:  # A subscript would take them for a mask.
        raise BoundsError("bad-index", "indices along an axis must be integers, and these are booleans.")
    if indices.ndim != x.ndim:
        raise ShapeError("shape-conflict", f"indices of shape {indices.shape} need the {x.ndim} axes of {x.shape}.")
    key = []
    for k, length in enumerate(x.shape):
        later_axes = [None] * (x.ndim - 1 - k)
        key.append(build.arange(length)[(slice(None), *later_axes)])
    key[axis_of(axis, x.ndim)] = indices
    return tuple(key)


@formulas.implements(np.take_along_axis)
def _take_along_axis(build: ExprBuilder, arr: Any, indices: Any, axis: int | None = -1) -> Expr:
    x = build.strong(arr).ravel() if axis is None else build.strong(arr)
    return x[_along_axis_key(build, x, indices, axis or 0)]


@formulas.implements(np.put_along_axis)
def _put_along_axis(build: ExprBuilder, arr: Any, indices: Any, values: Any, axis: int) -> None:
    check_writable(arr)[_along_axis_key(build, arr, indices, axis)] = values


@formulas.implements(np.copyto)
def _copyto(build: ExprBuilder, dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if casting not in ("same_kind", "unsafe"):
        raise unsupported(f"np.copyto with casting={casting!r}")
    if casting == "same_kind":
        check_same_kind(node_of(src), check_writable(dst)._node.dtype)
    value = build.astype(src, check_writable(dst).dtype)
    dst[...] = value if where is True else build.select(where, value, dst)


@formulas.implements(np.putmask)
def _putmask(build: ExprBuilder, a: Any, mask: Any, values: Any) -> None:
    if build.strong(values).size != 1 and build.strong(values).shape != check_writable(a).shape:
        raise unsupported("np.putmask with values that repeat", "Broadcast them to the array's shape.")
    _copyto(build, a, values, "unsafe", build.strong(mask).reshape(a.shape))


def _lower_triangle(build: ExprBuilder, shape: tuple[int, ...], offset: int) -> Expr:
    """Return the mask of the elements on and below a diagonal. A vector counts as each row of a square matrix."""
    if build.expr_of(offset).ndim:
        raise unsupported("a triangle with several offsets")
    rows, columns = (shape[0], shape[0]) if len(shape) == 1 else shape[-2:]
    return build.arange(rows)[:, None] + offset >= build.arange(columns)


formulas.implements(np.tril)(lambda build, m, k=0: build.select(_lower_triangle(build, m.shape, k), m, False))
formulas.implements(np.triu)(lambda build, m, k=0: build.select(_lower_triangle(build, m.shape, k - 1), False, m))


@formulas.implements(np.diagonal)
def diagonal(build: ExprBuilder, a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    def gather(x: Expr) -> Expr:
        matrices = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        indices = build.arange(min(matrices.shape[-2:]))
        return matrices[..., indices, indices]

    return a._read_only_view(gather, lambda array: array.diagonal(offset, axis1, axis2))


@formulas.implements(np.trace)
def _trace(build: ExprBuilder, a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Expr:
    return diagonal(build, a, offset, axis1, axis2).sum(-1, dtype)


@formulas.implements(np.diag)
def _diag(build: ExprBuilder, v: Expr, k: int = 0) -> Expr:
    if v.ndim not in (1, 2):
        raise ShapeError("bad-axis", f"np.diag takes one or two axes, not shape {v.shape}.")
    if v.ndim == 2:
        return diagonal(build, v, k)
    indices = build.arange(len(v) + abs(k))
    return build.select(indices[:, None] + k == indices, build.pad(v, (max(k, 0), max(-k, 0))), False)


@formulas.implements(np.fill_diagonal)
def _fill_diagonal(build: ExprBuilder, a: Any, val: Any) -> None:
    value = build.astype(val, check_writable(a).dtype).ravel()
    if a.ndim != 2 or len(value) not in (1, min(a.shape)):
        raise unsupported("np.fill_diagonal", "Here it takes a matrix, and one value or one for each place.")
    rows, columns = map(build.arange, a.shape)
    line = value if len(value) in (1, len(columns)) else value[:, None]
    write_output(a, build.select(rows[:, None] == columns, line, a))


@formulas.implements(np.searchsorted)
def searchsorted(build: ExprBuilder, a: Any, v: Any, side: str = "left") -> Expr:
    """Unroll a binary search, in which every element takes the same number of steps. NaN sorts last."""
    table, wanted = build.strong(a), build.strong(v)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ArgumentError("bad-argument", 'np.searchsorted takes a table with one axis, and side "left" or "right".')

    def belongs_after(entry: Expr) -> Expr:
        if side == "right":
            return (entry <= wanted) | build.isnan(wanted)
        return (entry < wanted) | (build.isnan(wanted) & ~build.isnan(entry))

    position = build.full(wanted.shape, 0, np.int32 if len(table) < 2**31 else np.int64)
    remaining = len(table)
    while remaining > 1:
        middle = position + remaining // 2
        position = build.select(belongs_after(table[middle]), middle, position)
        remaining -= remaining // 2
    if remaining:
        position = position + belongs_after(table[position])
    return position.astype(np.int64)
