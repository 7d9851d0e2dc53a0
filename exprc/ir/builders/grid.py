"""Fixes the open axes of expressions that hold 2-D views, when something needs their shape."""

from exprc.errors import ShapeError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.inference import broadcasts_to, grid_of
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import CONFLICT, OPEN, Grid, Shape, describe

_EXPLICIT = "Give the shape: dsl.compute(engine, expr, rows, cols)."


def known(length: int, axis: int) -> int:
    """A length of the grid, along axis -2 or -1. We never guess one."""
    name = "rows" if axis == -2 else "columns"
    if length == OPEN:
        raise ShapeError("open-axis", f"nothing in the expression fixes the number of {name}. {_EXPLICIT}")
    if length == CONFLICT:
        raise ShapeError("grid-conflict", f"parts of the expression disagree on the number of {name}. {_EXPLICIT}")
    return length


def own_shape(node: Node) -> Shape:
    """The shape that further operations see."""
    return _filled(node, (OPEN,))


def widened_shape(node: Node) -> Shape:
    """The shape of the result under `compute`: row and column reductions are widened to their input's grid."""
    return _filled(node, (OPEN, 1))


def _filled(node: Node, yielding: tuple[int, ...]) -> Shape:
    shape, grid = node.shape, node.type.grid
    if grid is None:
        return shape
    for axis, length in ((-2, grid.rows), (-1, grid.cols)):
        if shape[axis] in yielding:
            shape = (*shape[:axis], known(length, axis), *shape[axis:][1:])
    return shape


def resolve_grid(node: Node) -> Node:
    """The node as the operand of anything but an elementwise op."""
    grid = node.type.grid
    return fit(node, own_shape(node)) if grid and grid.pending else node


def fit(node: Node, shape: Shape, whole: Shape | None = None) -> Node:
    """The node as a result of `shape`. `whole` is the grid, where the user gave one apart from the shape."""
    if not broadcasts_to(node.shape, shape):
        raise ShapeError("shape-conflict", f"an expression of shape {describe(node.shape)} cannot fill {shape}.")
    own = grid_of(node.type)
    if not own.pending:
        return node if node.shape == shape else make(ir.Broadcast(shape), node)
    if own.block == CONFLICT:
        raise ShapeError("grid-conflict", "row() and batch() are ambiguous: batched matmuls differ in block rows.")
    rows, cols = (
        contributed if length == 1 and node.shape[axis] == 1 and whole is None else length
        for axis, length, contributed in zip((-2, -1), (whole or shape)[-2:], own[:2], strict=True)
    )
    return make(ir.ResolveGrid(shape, Grid(rows, cols, own.block)), node)
