"""Puts the 2-D views of layer code on their grid, which replaces them with ordinary nodes.

A view such as `row()` does not know its own size. The grid flows down to it from the nearest `ResolveGrid` above, so
one view that is used on two grids is built twice.
"""

from collections.abc import Generator, Sequence
from typing import TypeAlias

from exprc.ir.builders.grid import fit, fixed_length
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, recurse, with_operands
from exprc.ir.graph.origins import tracked
from exprc.ir.graph.tensor_types import OPEN, Grid

# A request is a node and the grid to put it on, which is None if no view below the node waits for one.
_Request: TypeAlias = tuple[Node, Grid | None]


def lower_grid_views(roots: Sequence[Node]) -> list[Node]:
    """Leave no open axis, and no `ResolveGrid`, `OnGrid` or `WithGrid`. The roots must wait for no grid."""
    memo: dict[_Request, Node] = {}
    visit = _on_grid_with_lines if tracked.get() else _on_grid
    return [recurse(visit, (root, None), memo) for root in roots]


def _on_grid_with_lines(request: _Request) -> Generator[_Request, Node, Node]:
    new = yield from _on_grid(request)
    if origins := tracked.get():
        origins.hand_on(request[0], new)
    return new


def _on_grid(request: _Request) -> Generator[_Request, Node, Node]:
    node, grid = request
    operation = node.operation
    if isinstance(operation, ir.ResolveGrid):
        grid = operation.grid
    elif isinstance(operation, ir.OnGrid) and grid:
        grid = _operand_grid(node, operation, grid)
    operands = []
    for operand in node.operands:
        waits = operand.type.grid and operand.type.grid.pending
        operands.append((yield operand, grid if waits else None))
    match operation:
        case ir.WithGrid():
            return operands[0]
        case ir.ResolveGrid(shape):
            return fit(operands[0], shape)
        case ir.OnGrid(build, details, reduces=axis) if grid:
            if axis is not None:  # The operand of a reduction is stretched to the grid along the reduced axis.
                rows, cols = operands[0].shape
                shape = (rows, fixed_length(grid.cols, -1)) if axis == -1 else (fixed_length(grid.rows, -2), cols)
                operands = [fit(operands[0], shape)]
            built: Node = build(grid, *operands, *details)
            return built
    return with_operands(node, tuple(operands))


def _operand_grid(node: Node, view: ir.OnGrid, outer: Grid) -> Grid:
    """Below a row or column reduction, the operand's own grid holds wherever it has one."""
    if view.reduces is None:
        return outer
    own, (result_rows, result_cols) = view.grid, node.shape
    rows = outer.rows if OPEN in (own.rows, result_rows) else own.rows
    cols = outer.cols if OPEN in (own.cols, result_cols) else own.cols
    return Grid(rows, cols, own.block or outer.block)
