"""Builds the graph that computes only a slice of a node.

The slice is pushed toward the leaves as far as `operand_axes` allows, so that no node on the way is computed whole.
"""

from collections.abc import Generator
from typing import TypeAlias

from exprc.ir.builders.views import broadcast_to, rearrange, slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import operand_axes
from exprc.ir.graph.nodes import Node, make, recurse

# A node, and the axis to slice it along.
_Request: TypeAlias = tuple[Node, int]


def run_of(node: Node, axis: int, start: int, count: int) -> Node:
    """Return `count` consecutive indices of the node along `axis`, from `start` on."""

    def visit(request: _Request) -> Generator[_Request, Node, Node]:
        whole, along = request
        axes = operand_axes(whole, along)
        if not axes or isinstance(whole.operation, ir.Mark):
            return slice_axis(whole, along, start, count)
        operands = yield from _sliced_operands(whole, axes)
        if isinstance(whole.operation, ir.Broadcast):
            return broadcast_to(operands[0], (*whole.shape[:along], count, *whole.shape[along + 1 :]))
        return make(whole.operation, *operands)

    return recurse(visit, (node, axis), {})


def place_of(node: Node, axis: int, place: int) -> Node:
    """Return the node at the index `place` along `axis`. The axis stays, with length 1 by construction."""

    def visit(request: _Request) -> Generator[_Request, Node, Node]:
        whole, along = request
        axes = operand_axes(whole, along)
        if not axes or not isinstance(whole.operation, ir.Pointwise | ir.Rearrange):
            return _pick(whole, along, place)
        operands = yield from _sliced_operands(whole, axes)
        return make(whole.operation, *operands)

    return recurse(visit, (node, axis), {})


def _sliced_operands(node: Node, axes: tuple[int | None, ...]) -> Generator[_Request, Node, list[Node]]:
    """Ask for the slice of each operand that has an axis in `axes`, and take the others whole."""
    operands = []
    for operand, axis in zip(node.operands, axes, strict=True):
        operands.append(operand if axis is None else (yield operand, axis))
    return operands


def _pick(node: Node, axis: int, index: int) -> Node:
    """Take one index along `axis` as a view, and put a new axis of length 1 in its place."""
    picked = make(ir.Slice(tuple([index if k == axis else None for k in range(node.ndim)])), node)
    return rearrange(picked, [*range(axis), None, *range(axis, picked.ndim)])
