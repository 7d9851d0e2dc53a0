"""Finds the matrix products that read sliding windows, and gives them the shape of `ir/builders/convolutions.py`.

`np.einsum`, `np.tensordot` and a hand-written im2col all merge an image's batch and positions into one axis, and may
put the windows on either side. With those axes apart and on the left, the result has the image's own axes, so a bias,
a norm or a residual fuses with it, its layout can travel on, and its gradient is a convolution again.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir.builders.convolutions import unfolded
from exprc.ir.builders.views import expand_dims, matrix_transpose, rearrange
from exprc.ir.builders.windows import window_chain
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, with_operands
from exprc.passes.rewrites.rules import apply_rule

# For each axis of a view, these are the axes of the windows that it merges, outermost first.
_Merged: TypeAlias = list[list[int]]


class Convolution(NamedTuple):
    """This is a product in that shape. Its left operand is `unfolded(windows, [*groups, *rows], depth)`."""

    windows: Node
    groups: list[int]  # These are axes of the windows, as are the next two.
    rows: list[int]
    depth: list[int]
    filters: Node  # It has the product's rank, or is one matrix.


def as_convolution(node: Node) -> Convolution | None:
    """Return the parts of a node that has the shape of a convolution already, or None."""
    match node:
        case Node(ir.Matmul(), [left, right]) if (found := _merged_windows(left)) and right.ndim in (2, left.ndim):
            windows, (*leading, depth) = found
            if any(len(axes) != 1 for axes in leading) or left.shape[:-1] != node.shape[:-1]:
                return None
            axes, groups = [axis for (axis,) in leading], _group_count(right)
            return Convolution(windows, axes[:groups], axes[groups:], depth, right)
    return None


def _group_count(filters: Node) -> int:
    """Count the leading axes up to the last along which the filters differ."""
    return max([axis + 1 for axis, length in enumerate(filters.shape[:-2]) if length != 1], default=0)


def stored_image(windows: Node) -> Node | None:
    """Return what must be in memory for a product to read these windows in place, or None if that is an input."""
    node = windows
    while isinstance(node.operation, ir.Window | ir.Slice | ir.Rearrange | ir.Reshape) or node.operation == ir.Mark(
        "saved"
    ):
        (node,) = node.operands
    return None if node.typed.is_input else node


def recognise_convolutions(roots: Sequence[Node]) -> list[Node]:
    """Guarantee that `as_convolution` accepts each product of windows and filters, if views alone lead to it.

    The graph must be simplified. The product is followed by the views that give back its old shape.
    """
    return apply_rule(roots, _with_rows_apart)


def _with_rows_apart(node: Node) -> Node | None:
    if not isinstance(node.operation, ir.Matmul) or 0 in node.shape or node.dtype.is_complex:
        return None
    left, right = map(_with_casts_first, node.operands)
    if as_convolution(converted := with_operands(node, (left, right))):
        return converted
    if product := _product(left, right):
        return make(ir.Reshape(node.shape), product)
    if product := _product(matrix_transpose(right), matrix_transpose(left)):
        batch_rank = node.ndim - 2
        order = [*range(batch_rank), product.ndim - 1, *range(batch_rank, product.ndim - 1)]
        return make(ir.Reshape(node.shape), rearrange(product, order))
    return None


def _with_casts_first(operand: Node) -> Node:
    """If the operand converts windows, convert their image instead, so that only views remain above it."""
    node = operand
    steps: list[ir.Operation] = []
    while isinstance(node.operation, ir.Reshape | ir.Rearrange | ir.Cast | ir.Window):
        steps.insert(0, node.operation)
        (node,) = node.operands
    views = [step for step in steps if not isinstance(step, ir.Cast)]
    first_window = next((number for number, step in enumerate(steps) if isinstance(step, ir.Window)), len(steps))
    if not any(isinstance(step, ir.Cast) for step in steps[first_window:]):
        return operand
    for step in [*(step for step in steps if isinstance(step, ir.Cast)), *views]:
        node = make(step, node)
    return node


def _product(left: Node, filters: Node) -> Node | None:
    """Return `left @ filters` with each axis of the windows that is not summed by itself, or None if it has none."""
    found = _merged_windows(left)
    if not found or filters.ndim > left.ndim:
        return None
    windows, (*batch, rows, depth) = found
    if not rows or not depth or any(len(axes) != 1 for axes in batch):
        return None
    if filters.ndim > 2:
        filters = expand_dims(filters, range(left.ndim - filters.ndim))
        if any(length not in (1, own) for length, own in zip(filters.shape[:-2], left.shape, strict=False)):
            return None
        filters = expand_dims(filters, range(len(batch), len(batch) + len(rows) - 1))
    leading = [axis for axes in (*batch, rows) for axis in axes]
    return make(ir.Matmul(), unfolded(windows, leading, depth), filters)


def _merged_windows(node: Node) -> tuple[Node, _Merged] | None:
    """Return the windows that the node only transposes and merges axes of, and which those are. Else return None."""
    views = []
    while isinstance(node.operation, ir.Reshape | ir.Rearrange):
        views.append(node)
        (node,) = node.operands
    if not isinstance(node.operation, ir.Window) or 0 in node.shape:
        return None
    merged: _Merged | None = [[axis] for axis in range(node.ndim)]
    for view in reversed(views):
        if merged is None:
            return None
        if isinstance(view.operation, ir.Rearrange):
            merged = [[] if axis is None else merged[axis] for axis in view.operation.axes]
        else:
            merged = _regrouped([axis for axes in merged for axis in axes], node, view.shape)
    return None if merged is None else (node, merged)


def _regrouped(axes: list[int], windows: Node, shape: Sequence[int]) -> _Merged | None:
    """Deal the axes out in order to those of a reshape's result, or return None if one would have to be split.

    Where an axis of length 1 could go either way, a position stays with the axes before it. So a single window, like a
    batch of one, gives the graph that other sizes give.
    """
    positions = {view.axis for view in window_chain(windows)[1]}
    merged: _Merged = []
    for number, length in enumerate(shape):
        taken: list[int] = []
        size, following = 1, shape[number + 1 : number + 2]
        while axes:
            is_single = windows.shape[axes[0]] == 1
            stays = not taken or not following or (axes[0] in positions and following[0] != 1)
            if size >= length and not (is_single and stays):
                break
            size *= windows.shape[axes[0]]
            taken.append(axes.pop(0))
        if size != length:
            return None
        merged.append(taken)
    return merged
