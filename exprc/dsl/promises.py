"""What one of exprc's own layers knows of its formula, and the planner cannot see."""

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import builds
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import make


@builds
def gather_in_range(x: Expr, axis: int, *indices: Expr) -> Expr:
    """`x` indexed from `axis` on. The indices are in range whatever the data, so no plan checks them first."""
    return Expr(make(ir.Gather(axis, in_range=True), *[resolve_grid(node_of(each)) for each in (x, *indices)]))


@builds
def only_moves(result: Expr) -> Expr:
    """For a `custom_grad` function of images. Its backward moves gradients within a channel, and selects them or 0."""
    node = result._node
    return (
        Expr(make(ir.CustomGradient(only_moves=True), *node.operands))
        if isinstance(node.operation, ir.CustomGradient)
        else result
    )
