"""Works with an array's *memory order*: its axes from the slowest to the fastest, or None for C order.

Code can see the memory order of a result, so a lazy array keeps the strides that NumPy would have given it.
"""

from __future__ import annotations

from collections.abc import Sequence

from exprc.array.expr import Array, Expr
from exprc.ir.builders import views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """Return the memory order of these strides. An axis with at most one element stays where it is."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    slowest_first = iter(sorted(long_axes, key=lambda axis: -abs(strides[axis])))
    order = tuple([next(slowest_first) if axis in long_axes else axis for axis in range(len(shape))])
    return None if order == tuple(range(len(shape))) else order


def memory_order(expr: Expr) -> tuple[int, ...] | None:
    strides = getattr(expr, "_strides", None)
    return order_of(expr._node.shape, strides) if strides else None


def transposed(result: Node, order: tuple[int, ...]) -> Node:
    """Return the result with its axes in this order. A join stays outermost, where it can be written piece by piece."""
    if isinstance(result.operation, ir.Concat):
        pieces = [views.transpose(piece, order) for piece in result.operands]
        return views.concat(pieces, order.index(result.operation.axis))
    return views.transpose(result, order)


def laid_out(result: Expr, order: tuple[int, ...] | None) -> Expr:
    """Return a new array with the result's value, which has this memory order and no gaps."""
    if not order:
        return Array(result._node, None)
    strides, stride = [0] * result.ndim, result.itemsize
    for axis in reversed(order):
        strides[axis] = stride
        stride *= result.shape[axis]
    return Array(result._node, tuple(strides))
