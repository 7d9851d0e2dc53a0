"""Builds NumPy's views, and its joins and pads, which in a fused kernel are only index arithmetic too."""

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from exprc.errors import ShapeError
from exprc.ir.builders.arguments import at_least, axes_of, axis_of, integers, shape_of
from exprc.ir.builders.elementwise import cast, check_fits, promote_to, scalar
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import FLOAT64, DType
from exprc.ir.graph.elementwise.dtype_rules import promote
from exprc.ir.graph.nodes import Node, make, type_operation
from exprc.ir.graph.tensor_types import Shape

# A fused join tests every piece for every element. Past this many, writing each piece to its place is less work.
MAX_FUSED_PIECES = 8


def rearrange(node: Node, axes: Sequence[int | None]) -> Node:
    """Return the view whose axis k is the node's axis `axes[k]`, or a new axis of length 1 where that is None."""
    return make(ir.Rearrange(tuple(axes)), resolve_grid(node))


def transpose(node: Node, axes: Any = None) -> Node:
    order = tuple(reversed(range(node.ndim))) if axes is None else axes_of(axes, node.ndim)
    if len(order) != node.ndim:
        raise ShapeError("bad-axis", f"transpose needs all {node.ndim} axes, and got {order}.")
    return rearrange(node, order)


def swapaxes(node: Node, first: Any, second: Any) -> Node:
    order = list(range(node.ndim))
    one, other = axis_of(first, node.ndim), axis_of(second, node.ndim)
    order[one], order[other] = other, one
    return rearrange(node, order)


def matrix_transpose(node: Node) -> Node:
    """Swap the last two axes, as `.mT` does."""
    return swapaxes(node, -1, -2)


def expand_dims(node: Node, axes: Any) -> Node:
    rank = node.ndim + len(integers(axes, "an axis"))
    new_axes, old_axes = axes_of(axes, rank), iter(range(node.ndim))
    return rearrange(node, [None if axis in new_axes else next(old_axes) for axis in range(rank)])


def squeeze(node: Node, axes: Any = None) -> Node:
    node = resolve_grid(node)
    ones = [axis for axis, length in enumerate(node.shape) if length == 1]
    dropped = ones if axes is None else axes_of(axes, node.ndim)
    if not set(dropped) <= set(ones):
        raise ShapeError("bad-axis", f"cannot squeeze axes {axes} of {node.shape}: their length is not 1.")
    return rearrange(node, [axis for axis in range(node.ndim) if axis not in dropped])


def reshape(node: Node, lengths: Any) -> Node:
    node, shape = resolve_grid(node), integers(lengths, "a length")
    given = math.prod(length for length in shape if length != -1)
    if shape.count(-1) == 1 and given > 0 and math.prod(node.shape) % given == 0:
        shape = tuple([math.prod(node.shape) // given if length == -1 else length for length in shape])
    if any(length < 0 for length in shape):
        raise ShapeError("bad-reshape", f"cannot reshape {node.shape} to {shape}.")
    return make(ir.Reshape(shape), node)


def broadcast_to(node: Node, lengths: Any) -> Node:
    return make(ir.Broadcast(shape_of(lengths)), resolve_grid(node))


def slice_axis(node: Node, axis: int, start: int, count: int) -> Node:
    """Return `count` indices along `axis` from `start` on, which the caller knows to be in range."""
    return make(_slice_along(node.ndim, axis, start, count), resolve_grid(node))


def _slice_along(rank: int, axis: int, start: int, count: int) -> ir.Slice:
    return ir.Slice(tuple([(start if count else 0, 1, count) if k == axis else None for k in range(rank)]))


def on_axis(vector: Node, axis: int, rank: int) -> Node:
    """Return the vector as an array of this rank, whose other axes have length 1."""
    return rearrange(vector, [0 if each == axis else None for each in range(rank)])


def concat(pieces: Sequence[Node], axis: Any = 0) -> Node:
    if not pieces:
        raise ShapeError("nothing-to-join", "there must be at least one array to join.")
    if axis is None:
        return concat([reshape(piece, -1) for piece in pieces])
    dtype = promote([piece.type for piece in pieces])
    pieces = [promote_to(resolve_grid(piece), dtype) for piece in pieces]
    along = axis_of(axis, pieces[0].ndim)
    typed = type_operation(ir.Concat(along), *[piece.type for piece in pieces])  # This checks the shapes either way.
    if len(pieces) <= MAX_FUSED_PIECES:
        return Node(typed, tuple(pieces))
    return written_in_pieces(pieces, along)


def unset(shape: Shape, dtype: DType) -> Node:
    """Return an array that needs no values, because the caller will overwrite every element."""
    return make(ir.Mark("unset"), broadcast_to(cast(scalar(0), dtype), shape))


def written_in_pieces(pieces: Sequence[Node], axis: int) -> Node:
    """Return the join of the pieces, as a write of each into one array."""
    shape = _with_length(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    joined, start = unset(shape, pieces[0].dtype), 0
    for piece in pieces:
        joined = make(ir.Scatter((_slice_along(piece.ndim, axis, start, piece.shape[axis]),)), joined, piece)
        start += piece.shape[axis]
    return joined


def stack(pieces: Sequence[Node], axis: Any = 0) -> Node:
    """Stack the pieces. Many rows of one array in their order, as a loop's list holds them, are taken as a whole."""
    if len(pieces) > MAX_FUSED_PIECES and all(piece.dtype is FLOAT64 for piece in pieces):
        pieces = [*map(_without_idle_casts, pieces)]
    runs: list[list[Node]] = []
    for piece in pieces:
        if len(pieces) > MAX_FUSED_PIECES and runs and _is_next_row(piece, runs[-1][-1]):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return concat([_stacked_rows(run, axis) if len(run) > 1 else expand_dims(run[0], axis) for run in runs], axis)


def _without_idle_casts(node: Node) -> Node:
    """Look through the casts of a float64 that only make it one of Python's floats, or one of NumPy's again."""
    while isinstance(node.operation, ir.Cast) and node.operands[0].dtype is FLOAT64:
        (node,) = node.operands
    return node


def _row_number(node: Node) -> int | None:
    match node.operation:
        case ir.Slice([int(number), *others]) if all(part is None for part in others):
            return number
    return None


def _is_next_row(node: Node, before: Node) -> bool:
    number, earlier = _row_number(node), _row_number(before)
    return earlier is not None and number == earlier + 1 and node.operands == before.operands


def _stacked_rows(rows: Sequence[Node], axis: Any) -> Node:
    (array,) = rows[0].operands
    order = [*range(1, array.ndim)]
    order.insert(axis_of(axis, array.ndim), 0)
    return rearrange(slice_axis(array, 0, _row_number(rows[0]) or 0, len(rows)), order)


def pad_widths(widths: Any, shape: Shape) -> list[tuple[int, ...]]:
    """Return the widths before and after each axis, given any form that `np.pad` takes."""
    try:
        pairs = np.broadcast_to(np.array(widths), (len(shape), 2)).tolist()
    except ValueError:
        raise ShapeError("bad-pad", f"pad widths {widths} are not (before, after) pairs for {shape}.") from None
    return [tuple([at_least(0, width, "a pad width") for width in pair]) for pair in pairs]


def pad(node: Node, widths: Any, value: Node, always: Container[int] = ()) -> Node:
    """Pad with one number. The axes in `always` get a join even for no padding, so one kernel serves every width."""
    node = resolve_grid(node)
    if value.ndim:
        raise ShapeError("bad-pad", f"the value to pad with must be one number, not shape {value.shape}.")
    check_fits(value, node.dtype)
    filler = cast(value, node.dtype)
    for axis, (before, after) in enumerate(pad_widths(widths, node.shape)):
        if axis in always or before or after:
            sides = [broadcast_to(filler, _with_length(node.shape, axis, width)) for width in (before, after)]
            node = concat([sides[0], node, sides[1]], axis)
    return node


def pad_axis(node: Node, axis: int, before: int, after: int) -> Node:
    """Put zeros around one axis. It gets a join even for none."""
    widths = [(before, after) if each == axis else (0, 0) for each in range(node.ndim)]
    return pad(node, widths, scalar(False), always=[axis])


def with_gaps(node: Node, axis: int, gap: int) -> Node:
    """Put so many zeros after each index of the axis."""
    spaced = pad_axis(expand_dims(node, axis + 1), axis + 1, 0, gap)
    return reshape(spaced, _with_length(node.shape, axis, node.shape[axis] * (gap + 1)))


def padded_piece(node: Node) -> Node | None:
    """Return what the node has between two runs of one number each, as `pad` builds, or None if it is no such join."""
    match node:
        case Node(ir.Concat(), [Node(ir.Broadcast(), [before]), piece, Node(ir.Broadcast(), [after])]):
            return None if before.ndim or after.ndim else piece
    return None


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
