"""NumPy's subscripts: reading through them, and writing through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from exprc.errors import ArgumentError, BoundsError, DTypeError
from exprc.ir.builders.arguments import integer
from exprc.ir.builders.elementwise import cast, check_fits, promote_to
from exprc.ir.builders.grid import fit, resolve_grid
from exprc.ir.builders.views import rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape

Path: TypeAlias = tuple[ir.Rearrange | ir.Slice | ir.Reshape | ir.Gather, ...]


class Subscript(NamedTuple):
    """Views to take in turn. If the last is a gather, `indices` are its operands."""

    path: Path
    indices: tuple[Node, ...] = ()

    def known_in_range(self) -> "Subscript":
        """For indices that exprc has itself made so that they cannot be out of range."""
        path = [ir.Gather(view.axis, in_range=True) if isinstance(view, ir.Gather) else view for view in self.path]
        return Subscript(tuple(path), self.indices)


def parse(shape: Shape, key: Sequence[Any]) -> Subscript:
    """`key` holds integers, slices, None, Ellipsis and nodes of indices."""
    used = sum(item is not None and item is not Ellipsis for item in key)
    ellipses = sum(item is Ellipsis for item in key)
    if used > len(shape) or ellipses > 1:
        raise BoundsError("bad-index", f"too many indices for an array of shape {shape}.")
    parts: list[tuple[int, int, int] | int | None] = []
    axes: list[int | None] = []  # of the result, as axes of the slice
    gathered: list[int] = []  # places in `axes`
    sliced_rank = 0
    for item in key if ellipses else (*key, Ellipsis):
        if item is None:
            axes.append(None)
            continue
        if isinstance(item, Node):
            gathered.append(len(axes))
        for _ in range(len(shape) - used if item is Ellipsis else 1):
            parts.append(_part(item, len(parts), shape[len(parts)]))
            if not isinstance(parts[-1], int):
                axes.append(sliced_rank)
                sliced_rank += 1
    indices = tuple([index_array(item) for item in key if isinstance(item, Node)])
    if indices and is_separated(key):  # NumPy then puts the indexed axes first
        axes = [axes[place] for place in gathered] + [a for place, a in enumerate(axes) if place not in gathered]
        gathered = [0]
    path: Path = (ir.Slice(tuple(parts)),) if any(part is not None for part in parts) else ()
    if axes != list(range(sliced_rank)):
        path += (ir.Rearrange(tuple(axes)),)
    return Subscript((*path, ir.Gather(gathered[0])) if indices else path, indices)


def _part(item: Any, axis: int, length: int) -> tuple[int, int, int] | int | None:
    if item is Ellipsis or isinstance(item, Node):
        return None
    if isinstance(item, slice):
        bounds = [x if x is None else integer(x, "a slice bound") for x in (item.start, item.stop, item.step)]
        if bounds == [None, None, None]:
            return None
        if bounds[2] == 0:
            raise ArgumentError("bad-index", "a slice's step cannot be zero.")
        run = range(*slice(*bounds).indices(length))
        return (run.start if run else 0, run.step if len(run) > 1 else 1, len(run))
    if isinstance(item, bool):
        raise DTypeError("bad-index", "cannot index with a bool. Use None to add an axis.")
    return checked_place(integer(item, "an index"), axis, length)


def checked_place(place: int, axis: int, length: int) -> int:
    if not -length <= place < length:
        raise BoundsError("index-out-of-range", f"index {place} is out of range for axis {axis} of length {length}.")
    return place % length


def is_separated(key: Sequence[Any]) -> bool:
    """Whether anything stands between the index arrays. Beside those, an integer counts as one."""
    places = [k for k, item in enumerate(key) if not (item is None or item is Ellipsis or isinstance(item, slice))]
    return places[-1] - places[0] >= len(places)


def index_array(node: Node) -> Node:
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
    """`base` after `base[subscript] = value`, or after `np.add.at` with the same."""
    base = resolve_grid(base)
    if accumulate and base.dtype.is_narrow:  # the sums must not round at each step
        return promote_to(write(promote_to(base, base.dtype.arithmetic), subscript, value, True), base.dtype)
    window = read(base, subscript).shape
    extra = value.ndim - len(window)
    if extra > 0 and set(value.shape[:extra]) == {1}:  # NumPy drops these from an assigned value
        value = rearrange(value, range(extra, value.ndim))
    check_fits(value, base.dtype)
    value = fit(cast(value, base.dtype), window)
    if not subscript.path:
        return value
    return make(ir.Scatter(subscript.path, accumulate), base, value, *subscript.indices)
