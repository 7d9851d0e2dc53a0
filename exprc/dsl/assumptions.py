"""This module lets a layer state what it knows of its formula and the planner cannot see. Nothing checks it."""

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import builds
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import make


@builds
def gather_in_range(x: Expr, axis: int, *indices: Expr) -> Expr:
    """Return `x` indexed by arrays of integers, one for each axis from `axis` on.

    The caller promises that every index is in range whatever the data, so a plan does not check them before it writes.
    """
    return Expr(make(ir.Gather(axis, in_range=True), *[resolve_grid(node_of(each)) for each in (x, *indices)]))


@builds
def only_moves(result: Expr) -> Expr:
    """Return the result of a `custom_grad` function, with a promise about its backward.

    The promise is that the backward only moves, selects and adds gradients, and leaves the first two axes alone, as for
    the windows of images. The planner can then tell which elements of the input the result does not use.
    """
    node = result._node
    if not isinstance(node.operation, ir.CustomGradient):  # no gradient is being taken
        return result
    return Expr(make(ir.CustomGradient(only_moves=True), *node.operands))
