"""Functions that rearrange, join, split, repeat and pad."""

import itertools
import math
from typing import Any

import numpy as np

from exprc.array import functions as f
from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.functions import expr_of
from exprc.array.numpy_api.elements import as_type, strong
from exprc.array.numpy_api.table import implements, shape_depends_on_data, unsupported
from exprc.errors import ShapeError
from exprc.ir.builders import views
from exprc.ir.builders.arguments import at_least, axes_of, axis_of, integer, integers

implements(np.reshape)(lambda a, shape, order="C": a.reshape(shape, order=order))
implements(np.ravel)(Expr.ravel)
implements(np.squeeze)(Expr.squeeze)
implements(np.swapaxes)(Expr.swapaxes)
implements(np.transpose)(lambda a, axes=None: a.transpose(axes))
implements(np.matrix_transpose)(lambda x: x.mT)
implements(np.expand_dims)(lambda a, axis: a._view(views.expand_dims, axis))
implements(np.broadcast_to)(lambda array, shape: array.broadcast_to(shape))
implements(np.concatenate)(lambda arrays, axis=0: f.concat([strong(x) for x in arrays], axis))
implements(np.stack)(lambda arrays, axis=0: f.stack([strong(x) for x in arrays], axis))
implements(np.append)(lambda arr, values, axis=None: f.concat([strong(arr), strong(values)], axis))
implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(
    lambda a, axis=None: a.size if axis is None else math.prod(a.shape[k] for k in axes_of(axis, a.ndim))
)


def along(x: Expr, axis: int, item: Any) -> Expr:
    return x[(*[slice(None)] * axis_of(axis, x.ndim), item)]


def _array(x: Any) -> Expr:
    return x if isinstance(x, Expr) and not x._node.type.weak else strong(x)


@implements(np.moveaxis)
def moveaxis(a: Expr, source: Any, destination: Any) -> Expr:
    moved = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in moved.values())
    return a.transpose([moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


@implements(np.flip)
def flip(m: Expr, axis: Any = None) -> Expr:
    flipped = range(m.ndim) if axis is None else axes_of(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if k in flipped else None) for k in range(m.ndim)])]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def _rot90(m: Expr, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Expr:
    first, second = axes_of(axes, m.ndim)
    for _ in range(integer(k, "k") % 4):
        m = flip(m, second).swapaxes(first, second)
    return m


def _at_least(rank: int, array: Any) -> Expr:
    x = _array(array)
    while x.ndim < rank:
        x = x[..., None] if x.ndim == 2 else x[None]
    return x


def _each_at_least(rank: int) -> Any:
    return lambda *arys: _at_least(rank, arys[0]) if len(arys) == 1 else tuple([_at_least(rank, x) for x in arys])


for _rank, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    implements(_function)(_each_at_least(_rank))

implements(np.hstack)(lambda tup: f.concat([_at_least(1, x) for x in tup], int(strong(tup[0]).ndim > 1)))
implements(np.vstack)(lambda tup: f.concat([_at_least(2, x) for x in tup]))
implements(np.dstack)(lambda tup: f.concat([_at_least(3, x) for x in tup], 2))
implements(np.column_stack)(lambda tup: f.concat([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(strong, tup)], 1))
implements(np.unstack)(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))


@implements(np.array_split)
def _array_split(ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    if np.ndim(indices_or_sections):
        cuts = [integer(x, "a place to split") for x in indices_or_sections]
    else:
        count = at_least(1, indices_or_sections, "the number of sections")
        each, extra = divmod(ary.shape[axis_of(axis, ary.ndim)], count)
        cuts = [number * each + min(number, extra) for number in range(1, count)]
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def _split(ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    pieces = _array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and pieces[0].shape != pieces[-1].shape:
        raise ShapeError("bad-length", f"axis {axis} of {ary.shape} does not split into {len(pieces)} equal parts.")
    return pieces


implements(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Expr, ...]:
    shape = np.broadcast_shapes(*[expr_of(x).shape for x in args])
    return tuple([x if x.shape == shape else x.broadcast_to(shape) for x in map(_array, args)])


@implements(np.meshgrid)
def _meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Expr, ...]:
    if indexing not in ("xy", "ij"):
        raise unsupported(f"np.meshgrid with indexing={indexing!r}", 'Write "xy" or "ij".')
    places = [1 - k if indexing == "xy" and k < 2 <= len(xi) else k for k in range(len(xi))]
    lines = [
        strong(x).ravel()[tuple([slice(None) if k == place else None for k in range(len(xi))])]
        for x, place in zip(xi, places, strict=True)
    ]
    return tuple([x.copy() for x in (lines if sparse else _broadcast_arrays(*lines))])


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Expr:
    x, counts = strong(A), integers(reps, "a count")
    rank = max(x.ndim, len(counts))
    pairs = list(zip(((1,) * rank + counts)[-rank:], ((1,) * rank + x.shape)[-rank:], strict=True)) * bool(rank)
    spaced = x.reshape([length for _, own in pairs for length in (1, own)])
    return spaced.broadcast_to([*itertools.chain(*pairs)]).reshape([*map(math.prod, pairs)]).copy()


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Expr:
    x, axis = (strong(a).ravel(), 0) if axis is None else (strong(a), axis_of(axis, strong(a).ndim))
    if isinstance(repeats, Expr) and not repeats._is_constant():
        raise shape_depends_on_data("np.repeat by counts in an array")
    if np.ndim(repeats):
        return along(x, axis, np.repeat(np.arange(x.shape[axis]), np.asarray(repeats)))
    count, before, after = at_least(0, repeats, "repeats"), x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = x._view(views.expand_dims, axis + 1).broadcast_to(*before, count, *after)
    return spread.reshape(*before[:-1], before[-1] * count, *after).copy()


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Expr:
    x = strong(a)
    if axis is None:
        return _roll(x.ravel(), shift, 0).reshape(x.shape)
    for steps, along_axis in np.broadcast(integers(shift, "a shift"), integers(axis, "an axis")):
        length = x.shape[axis_of(along_axis, x.ndim)]
        cut = length - steps % max(length, 1)
        x = f.concat([along(x, along_axis, slice(cut, None)), along(x, along_axis, slice(cut))], along_axis)
    return x


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Expr:
    x = strong(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"np.pad with mode={mode!r}")
    if mode == "constant" and not expr_of(constant_values).ndim:
        return f.pad(x, pad_width, constant_values)
    for axis, widths in enumerate(views.pad_widths(pad_width, x.shape)):
        if mode == "constant":
            values = as_type(constant_values, x.dtype).broadcast_to(x.ndim, 2)[axis]
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
            before, after = (f.broadcast_to(value, shape) for value, shape in zip(values, shapes, strict=True))
        else:
            places = np.pad(np.arange(x.shape[axis]), widths, mode)
            before, after = _at(x, axis, places[: widths[0]]), _at(x, axis, places[len(places) - widths[1] :])
        x = f.concat([before, x, after], axis) if any(widths) else x
    return x


def _at(x: Expr, axis: int, places: Any) -> Expr:
    """As a view, if the places are evenly spaced."""
    steps = set(np.diff(places).tolist()) or {1}
    if len(steps) > 1 or not len(places):
        return along(x, axis, places if len(places) else slice(0))
    if not (step := steps.pop()):
        one = along(x, axis, slice(places[0], places[0] + 1))
        return one.broadcast_to(*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    return along(along(x, axis, slice(places[0], None, step)), axis, slice(len(places)))


def _like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
    dtype = a.dtype if dtype is None else dtype
    return mutation.Array(f.full(a.shape if shape is None else shape, fill_value, dtype)._node)


implements(np.full_like)(_like)
implements(np.zeros_like, np.empty_like)(
    lambda a, dtype=None, order="K", *, shape=None: _like(a, 0, dtype, shape=shape)
)
implements(np.ones_like)(lambda a, dtype=None, order="K", *, shape=None: _like(a, 1, dtype, shape=shape))
