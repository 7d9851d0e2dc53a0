"""Fixes the open axes of expressions that hold 2-D views, when something needs their shape.

A 2-D view such as `row()` is defined by its value at each row and column, and has no size of its own. Its axes are
`OPEN`, and it takes its size from the *grid*: the rows and columns that the rest of the expression agrees on, or that
the user gives. The builders here record that grid in a `ResolveGrid`, and a pass later builds the views on it.
"""

from exprc.errors import ShapeError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.inference import broadcasts_to, grid_of
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import CONFLICT, OPEN, Grid, Shape, describe

_EXPLICIT = "Give the shape: dsl.compute(engine, expr, rows, cols)."


def fixed_length(length: int, axis: int) -> int:
    """Return a length of the grid, along axis -2 or -1. If the expression does not fix it, raise and never guess."""
    name = "rows" if axis == -2 else "columns"
    if length == OPEN:
        raise ShapeError("open-axis", f"nothing in the expression fixes the number of {name}. {_EXPLICIT}")
    if length == CONFLICT:
        raise ShapeError("grid-conflict", f"parts of the expression disagree on the number of {name}. {_EXPLICIT}")
    return length


def own_shape(node: Node) -> Shape:
    """Return the shape that further operations see."""
    return _filled_from_grid(node, (OPEN,))


def widened_shape(node: Node) -> Shape:
    """Return the shape that `compute` gives the node, which widens row and column reductions to their input's grid."""
    return _filled_from_grid(node, (OPEN, 1))


def _filled_from_grid(node: Node, replaced_lengths: tuple[int, ...]) -> Shape:
    shape, grid = node.shape, node.type.grid
    if grid is None:
        return shape
    for axis, length in ((-2, grid.rows), (-1, grid.cols)):
        if shape[axis] in replaced_lengths:
            later_axes = shape[axis:][1:]
            shape = (*shape[:axis], fixed_length(length, axis), *later_axes)
    return shape


def resolve_grid(node: Node) -> Node:
    """Return the node with no open axis. Every operation but an elementwise op needs that of its operands."""
    grid = node.type.grid
    return fit(node, own_shape(node)) if grid and grid.pending else node


def fit(node: Node, shape: Shape, given_grid: Shape | None = None) -> Node:
    """Return the node, broadcast to `shape`. The grid is that shape too, unless the user gave another."""
    if not broadcasts_to(node.shape, shape):
        raise ShapeError("shape-conflict", f"an expression of shape {describe(node.shape)} cannot fill {shape}.")
    own = grid_of(node.type)
    if not own.pending:
        return node if node.shape == shape else make(ir.Broadcast(shape), node)
    if own.block == CONFLICT:
        raise ShapeError("grid-conflict", "row() and batch() are ambiguous: batched matmuls differ in block rows.")
    rows, cols = (given_grid or shape)[-2:]
    if given_grid is None:  # Along an axis that a reduction has left at length 1, the views keep their own grid.
        if rows == 1 and node.shape[-2] == 1:
            rows = own.rows
        if cols == 1 and node.shape[-1] == 1:
            cols = own.cols
    return make(ir.ResolveGrid(shape, Grid(rows, cols, own.block)), node)
