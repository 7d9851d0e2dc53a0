"""Turns NumPy's subscripts into views, and reads and writes through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from exprc.errors import ArgumentError, BoundsError, DTypeError
from exprc.ir.builders.arguments import integer
from exprc.ir.builders.elementwise import apply, cast, check_fits, promote_to
from exprc.ir.builders.grid import fit, resolve_grid
from exprc.ir.builders.views import rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape

Path: TypeAlias = tuple[ir.Rearrange | ir.Slice | ir.Reshape | ir.Gather, ...]


class Subscript(NamedTuple):
    """A Subscript is a path of views to take in turn. If the last is a gather, `indices` are its index arrays."""

    path: Path
    indices: tuple[Node, ...] = ()

    def known_in_range(self) -> "Subscript":
        """Return the subscript without checks of its indices, for those that exprc has itself made to be in range."""
        path = [ir.Gather(view.axis, in_range=True) if isinstance(view, ir.Gather) else view for view in self.path]
        return Subscript(tuple(path), self.indices)


def parse(shape: Shape, key: Sequence[Any]) -> Subscript:
    """Return the views that `key` takes of an array of this shape.

    The key holds integers, slices, None, Ellipsis and nodes of indices. It becomes a `Slice`, then a `Rearrange` that
    adds and moves axes, and then a `Gather`. Each of those is left out if it would do nothing.
    """
    indexed_axes = sum(item is not None and item is not Ellipsis for item in key)
    ellipses = sum(item is Ellipsis for item in key)
    if indexed_axes > len(shape) or ellipses > 1:
        raise BoundsError("bad-index", f"too many indices for an array of shape {shape}.")
    parts: list[tuple[int, int, int] | int | None] = []  # These make the `Slice`.
    axes: list[int | None] = []  # These make the `Rearrange`.
    gathered: list[int] = []  # These are the positions in `axes` that have an index array.
    sliced_rank = 0
    for item in key if ellipses else (*key, Ellipsis):
        if item is None:
            axes.append(None)
            continue
        if isinstance(item, Node):
            gathered.append(len(axes))
        spanned_axes = len(shape) - indexed_axes if item is Ellipsis else 1
        for axis in range(len(parts), len(parts) + spanned_axes):
            part = _slice_part(item, axis, shape[axis])
            parts.append(part)
            if not isinstance(part, int):
                axes.append(sliced_rank)
                sliced_rank += 1
    indices = tuple([_index_array(item) for item in key if isinstance(item, Node)])
    if indices and is_separated(key):  # NumPy then puts the indexed axes first.
        others = [axis for position, axis in enumerate(axes) if position not in gathered]
        axes = [axes[position] for position in gathered] + others
        gathered = [0]
    path: Path = ()
    if any(part is not None for part in parts):
        path += (ir.Slice(tuple(parts)),)
    if axes != list(range(sliced_rank)):
        path += (ir.Rearrange(tuple(axes)),)
    if indices:
        path += (ir.Gather(gathered[0]),)
    return Subscript(path, indices)


def _slice_part(item: Any, axis: int, length: int) -> tuple[int, int, int] | int | None:
    """Return what a `Slice` does along one axis for this item of a key."""
    if item is Ellipsis or isinstance(item, Node):
        return None
    if isinstance(item, slice):
        bounds = [x if x is None else integer(x, "a slice bound") for x in (item.start, item.stop, item.step)]
        if bounds == [None, None, None]:
            return None
        if bounds[2] == 0:
            raise ArgumentError("bad-index", "a slice's step cannot be zero.")
        return _run_of(bounds[0], bounds[1], 1 if bounds[2] is None else bounds[2], length)
    if isinstance(item, bool):
        raise DTypeError("bad-index", "cannot index with a bool. Use None to add an axis.")
    return checked_index(integer(item, "an index"), axis, length)


def _run_of(start: int | None, stop: int | None, step: int, length: int) -> tuple[int, int, int]:
    """Return the start, the step and the count of a slice. Slices that take the same indices get the same three.

    `slice.indices` would pin a size.
    """
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        return max(bound + length, lowest) if bound < 0 else min(bound, highest)

    first = clamped(start, lowest if step > 0 else highest)
    count = -((first - clamped(stop, highest if step > 0 else lowest)) // step)
    return (first, step if count > 1 else 1, count) if count > 0 else (0, 1, 0)


def checked_index(index: int, axis: int, length: int) -> int:
    """Return the index as a number from 0. A negative one counts from the end."""
    if not -length <= index < length:
        raise BoundsError("index-out-of-range", f"index {index} is out of range for axis {axis} of length {length}.")
    return index % length


def is_separated(key: Sequence[Any]) -> bool:
    """Tell whether anything stands between the key's index arrays. Beside those, an integer counts as one."""
    positions = [k for k, item in enumerate(key) if not (item is None or item is Ellipsis or isinstance(item, slice))]
    return positions[-1] - positions[0] >= len(positions)


def _index_array(node: Node) -> Node:
    if node.dtype.kind == "b":
        raise DTypeError(
            "bad-index", "a boolean mask gives a shape that depends on the data. Use dsl.select or np.where."
        )
    if not node.dtype.is_integer:
        raise DTypeError("bad-index", f"indices must be integers, not {node.dtype}. Convert them with astype.")
    return resolve_grid(node)


def read(node: Node, subscript: Subscript) -> Node:
    node = resolve_grid(node)
    for view in subscript.path:
        node = make(view, node, *(subscript.indices if isinstance(view, ir.Gather) else ()))
    return node


def write(base: Node, subscript: Subscript, value: Node, accumulate: bool = False) -> Node:
    """Return what `base` holds after `base[subscript] = value`, or with `accumulate` after adding in that order."""
    return _scatter(base, subscript, value, ir.Scatter(subscript.path, accumulate))


def combine(op: str, base: Node, subscript: Subscript, value: Node) -> Node:
    """Return what `base` holds after `ufunc.at` for this op, which must commute. The order is left open."""
    return _scatter(base, subscript, value, ir.Scatter(subscript.path, True, op, in_any_order=True))


def _scatter(base: Node, subscript: Subscript, value: Node, scatter: ir.Scatter) -> Node:
    base = resolve_grid(base)
    if scatter.accumulate and base.dtype.is_narrow:  # The sums must not round at each step.
        return promote_to(_scatter(promote_to(base, base.dtype.arithmetic), subscript, value, scatter), base.dtype)
    written_shape = read(base, subscript).shape
    extra_axes = value.ndim - len(written_shape)
    if extra_axes > 0 and value.shape[:extra_axes] == (1,) * extra_axes:  # NumPy drops these from an assigned value.
        value = rearrange(value, range(extra_axes, value.ndim))
    check_fits(value, base.dtype)
    value = fit(cast(value, base.dtype), written_shape)
    if not subscript.path:
        return apply(scatter.op, base, value) if scatter.accumulate else value
    return make(scatter, base, value, *subscript.indices)
