"""Puts the 2-D views of layer code on their grid."""

from collections.abc import Generator, Sequence
from typing import TypeAlias

from exprc.ir.builders.grid import fit, known
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, recurse, with_operands
from exprc.ir.graph.tensor_types import OPEN, Grid

_Key: TypeAlias = tuple[Node, Grid | None]


def lower_grid_views(roots: Sequence[Node]) -> list[Node]:
    """Needs roots that wait for no grid. Leaves no open axis, and no `Settle`, `OnGrid` or `WithGrid`."""
    memo: dict[_Key, Node] = {}
    return [recurse(_visit, (root, None), memo) for root in roots]


def _visit(key: _Key) -> Generator[_Key, Node, Node]:
    node, grid = key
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
            if axis is not None:
                rows, cols = operands[0].shape
                length = known(grid[:2][axis], axis)
                operands = [fit(operands[0], (rows, length) if axis == -1 else (length, cols))]
            built: Node = build(grid, *operands, *details)
            return built
    return with_operands(node, tuple(operands))


def _operand_grid(node: Node, view: ir.OnGrid, outer: Grid) -> Grid:
    """Below a row or column reduction, the operand's own grid holds wherever it has one."""
    if view.reduces is None:
        return outer
    rows, cols = (
        around if OPEN in (own, length) else own
        for own, around, length in zip(view.grid[:2], outer[:2], node.shape, strict=True)
    )
    return Grid(rows, cols, view.grid.block or outer.block)
