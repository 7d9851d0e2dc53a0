"""Holds the formulas of the functions that rearrange, join, split, repeat and pad arrays."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api.refusals import shape_depends_on_data, unsupported
from exprc.array.numpy_api.table import Formula, FormulaTable
from exprc.array.operands import is_expr
from exprc.errors import ShapeError
from exprc.ir.builders import views
from exprc.ir.builders.arguments import at_least, axes_of, axis_of, integer, integers
from exprc.support.symbolic import example

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()


def index_along(x: Expr, axis: int, item: Any) -> Expr:
    """Return `x[:, …, :, item]`, with the item at the given axis."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), item)]


def _strong_without_copy(build: ExprBuilder, value: Any) -> Expr:
    """Return `build.strong(value)`, but the same object if it is strong already, so that a view shares its memory."""
    return value if is_expr(value) and not value._node.type.weak else build.strong(value)


# Shapes and views

formulas.implements(np.shape)(lambda build, a: a.shape)
formulas.implements(np.ndim)(lambda build, a: a.ndim)
formulas.implements(np.reshape)(lambda build, a, shape, order="C": a.reshape(shape, order=order))
formulas.implements(np.ravel)(lambda build, a, order="C": a.ravel(order))
formulas.implements(np.squeeze)(lambda build, a, axis=None: a.squeeze(axis))
formulas.implements(np.swapaxes)(lambda build, a, axis1, axis2: a.swapaxes(axis1, axis2))
formulas.implements(np.transpose)(lambda build, a, axes=None: a.transpose(axes))
formulas.implements(np.matrix_transpose)(lambda build, x: x.mT)
formulas.implements(np.expand_dims)(lambda build, a, axis: a._view(views.expand_dims, axis))
formulas.implements(np.broadcast_to)(lambda build, array, shape: array.broadcast_to(shape))
formulas.implements(np.moveaxis)(lambda build, a, source, destination: moveaxis(a, source, destination))


@formulas.implements(np.size)
def _size(build: ExprBuilder, a: Expr, axis: Any = None) -> int:
    return a.size if axis is None else math.prod(a.shape[k] for k in axes_of(axis, a.ndim))


def moveaxis(a: Expr, source: Any, destination: Any) -> Expr:
    moved = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    unmoved = (axis for axis in range(a.ndim) if axis not in moved.values())
    return a.transpose([moved[axis] if axis in moved else next(unmoved) for axis in range(a.ndim)])


@formulas.implements(np.flip)
def _flip(build: ExprBuilder, m: Expr, axis: Any = None) -> Expr:
    flipped = range(m.ndim) if axis is None else axes_of(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if k in flipped else None) for k in range(m.ndim)])]


formulas.implements(np.flipud)(lambda build, m: _flip(build, m, 0))
formulas.implements(np.fliplr)(lambda build, m: _flip(build, m, 1))


@formulas.implements(np.rot90)
def _rot90(build: ExprBuilder, m: Expr, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Expr:
    first, second = axes_of(axes, m.ndim)
    for _ in range(integer(k, "k") % 4):
        m = _flip(build, m, second).swapaxes(first, second)
    return m


def _raise_rank(build: ExprBuilder, array: Any, rank: int) -> Expr:
    """Add axes of length 1 where `np.atleast_3d` and its kin do, until the array has at least `rank` axes."""
    x = _strong_without_copy(build, array)
    while x.ndim < rank:
        x = x[..., None] if x.ndim == 2 else x[None]
    return x


def _atleast_formula(rank: int) -> Formula:
    def atleast(build: ExprBuilder, *arys: Any) -> Expr | tuple[Expr, ...]:
        results = [_raise_rank(build, array, rank) for array in arys]
        return results[0] if len(results) == 1 else tuple(results)

    return atleast


formulas.implements(np.atleast_1d)(_atleast_formula(1))
formulas.implements(np.atleast_2d)(_atleast_formula(2))
formulas.implements(np.atleast_3d)(_atleast_formula(3))


@formulas.implements(np.broadcast_arrays)
def _broadcast_arrays(build: ExprBuilder, *args: Any) -> tuple[Expr, ...]:
    shape = np.broadcast_shapes(*[build.expr_of(array).shape for array in args])
    arrays = [_strong_without_copy(build, array) for array in args]
    return tuple([array if array.shape == shape else array.broadcast_to(shape) for array in arrays])


# Joining and splitting


@formulas.implements(np.concatenate)
def _concatenate(build: ExprBuilder, arrays: Any, axis: int | None = 0) -> Expr:
    return build.concat([build.strong(array) for array in arrays], axis)


@formulas.implements(np.stack)
def _stack(build: ExprBuilder, arrays: Any, axis: int = 0) -> Expr:
    return build.stack([build.strong(array) for array in arrays], axis)


@formulas.implements(np.hstack)
def _hstack(build: ExprBuilder, tup: Any) -> Expr:
    arrays = [_raise_rank(build, array, 1) for array in tup]
    return build.concat(arrays, 1 if arrays[0].ndim > 1 else 0)


@formulas.implements(np.column_stack)
def _column_stack(build: ExprBuilder, tup: Any) -> Expr:
    return build.concat([array.reshape(-1, 1) if array.ndim < 2 else array for array in map(build.strong, tup)], 1)


formulas.implements(np.append)(lambda build, arr, values, axis=None: _concatenate(build, [arr, values], axis))
formulas.implements(np.vstack)(lambda build, tup: build.concat([_raise_rank(build, array, 2) for array in tup], 0))
formulas.implements(np.dstack)(lambda build, tup: build.concat([_raise_rank(build, array, 3) for array in tup], 2))
formulas.implements(np.unstack)(lambda build, x, *, axis=0: tuple(moveaxis(x, axis, 0)))


@formulas.implements(np.array_split)
def _array_split(build: ExprBuilder, ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    if np.ndim(indices_or_sections):
        cuts = [integer(index, "a place to split") for index in indices_or_sections]
    else:
        count = at_least(1, indices_or_sections, "the number of sections")
        length, longer_sections = divmod(ary.shape[axis_of(axis, ary.ndim)], count)
        cuts = [section * length + min(section, longer_sections) for section in range(1, count)]
    return [index_along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@formulas.implements(np.split)
def _split(build: ExprBuilder, ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    pieces = _array_split(build, ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and pieces[0].shape != pieces[-1].shape:
        raise ShapeError("bad-length", f"axis {axis} of {ary.shape} does not split into {len(pieces)} equal parts.")
    return pieces


@formulas.implements(np.hsplit)
def _hsplit(build: ExprBuilder, ary: Expr, indices_or_sections: Any) -> list[Expr]:
    return _split(build, ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


formulas.implements(np.vsplit)(lambda build, ary, indices_or_sections: _split(build, ary, indices_or_sections))

# Repeating and padding


@formulas.implements(np.meshgrid)
def _meshgrid(build: ExprBuilder, *xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Expr, ...]:
    if indexing not in ("xy", "ij"):
        raise unsupported(f"np.meshgrid with indexing={indexing!r}", 'Write "xy" or "ij".')
    rank = len(xi)
    axes = list(range(rank))
    if indexing == "xy" and rank >= 2:
        axes[:2] = 1, 0
    lines = []
    for coordinates, axis in zip(xi, axes, strict=True):
        key = tuple([slice(None) if k == axis else None for k in range(rank)])
        lines.append(build.strong(coordinates).ravel()[key])
    grids = lines if sparse else _broadcast_arrays(build, *lines)
    return tuple([grid.copy() for grid in grids])


@formulas.implements(np.tile)
def _tile(build: ExprBuilder, A: Any, reps: Any) -> Expr:
    """Put a new axis before each axis, broadcast it to the count, and merge the two."""
    x, counts = build.strong(A), integers(reps, "a count")
    rank = max(x.ndim, len(counts))
    counts, lengths = (1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape
    spaced_shape, repeated_shape, merged_shape = [], [], []
    for count, length in zip(counts, lengths, strict=True):
        spaced_shape += [1, length]
        repeated_shape += [count, length]
        merged_shape.append(count * length)
    return x.reshape(spaced_shape).broadcast_to(repeated_shape).reshape(merged_shape).copy()


@formulas.implements(np.repeat)
def _repeat(build: ExprBuilder, a: Any, repeats: Any, axis: int | None = None) -> Expr:
    x = build.strong(a)
    if axis is None:
        x, axis = x.ravel(), 0
    axis = axis_of(axis, x.ndim)
    if is_expr(repeats) and not repeats._is_constant():
        raise shape_depends_on_data("np.repeat by counts in an array")
    if np.ndim(example(repeats)):
        return index_along(x, axis, np.repeat(np.arange(x.shape[axis]), np.asarray(repeats)))
    count = at_least(0, repeats, "repeats")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeated = x._view(views.expand_dims, axis + 1).broadcast_to(*before, length, count, *after)
    return repeated.reshape(*before, length * count, *after).copy()


@formulas.implements(np.roll)
def _roll(build: ExprBuilder, a: Any, shift: Any, axis: Any = None) -> Expr:
    x = build.strong(a)
    if axis is None:
        return _roll(build, x.ravel(), shift, 0).reshape(x.shape)
    shifts = integers(shift, "a shift")
    for which, rolled_axis in np.broadcast(range(len(shifts)), integers(axis, "an axis")):
        length = x.shape[axis_of(rolled_axis, x.ndim)]
        cut = length - shifts[which] % max(length, 1)
        tail, head = index_along(x, rolled_axis, slice(cut, None)), index_along(x, rolled_axis, slice(cut))
        x = build.concat([tail, head], rolled_axis)
    return x


@formulas.implements(np.pad)
def _pad(build: ExprBuilder, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Expr:
    x = build.strong(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"np.pad with mode={mode!r}")
    if mode == "constant" and not build.expr_of(constant_values).ndim:
        return build.pad(x, pad_width, constant_values)
    for axis, widths in enumerate(views.pad_widths(pad_width, x.shape)):
        if mode == "constant":
            values = build.promote(constant_values, x.dtype).broadcast_to(x.ndim, 2)[axis]
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
            before, after = (
                build.expr_of(value).broadcast_to(shape) for value, shape in zip(values, shapes, strict=True)
            )
        else:
            indices = np.pad(np.arange(x.shape[axis]), widths, mode)
            before = _take_known_indices(x, axis, indices[: widths[0]])
            after = _take_known_indices(x, axis, indices[len(indices) - widths[1] :])
        if any(widths):
            x = build.concat([before, x, after], axis)
    return x


def _take_known_indices(x: Expr, axis: int, indices: Any) -> Expr:
    """Index an axis with a real array. If the indices are evenly spaced, the result is a view and not a gather."""
    if not len(indices):
        return index_along(x, axis, slice(0))
    steps = set(np.diff(indices).tolist()) or {1}
    if len(steps) > 1:
        return index_along(x, axis, indices)
    first, step = indices[0], steps.pop()
    if step == 0:
        repeated = index_along(x, axis, slice(first, first + 1))
        return repeated.broadcast_to(*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    return index_along(index_along(x, axis, slice(first, None, step)), axis, slice(len(indices)))


# New arrays in the shape of another


@formulas.implements(np.full_like)
def _full_like(
    build: ExprBuilder, a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Expr:
    dtype = a.dtype if dtype is None else dtype
    return build.as_array(build.full(a.shape if shape is None else shape, fill_value, dtype))


@formulas.implements(np.zeros_like, np.empty_like)
def _zeros_like(build: ExprBuilder, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
    return _full_like(build, a, 0, dtype, shape=shape)


@formulas.implements(np.ones_like)
def _ones_like(build: ExprBuilder, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
    return _full_like(build, a, 1, dtype, shape=shape)
