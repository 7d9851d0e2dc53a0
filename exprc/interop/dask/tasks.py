"""This module gathers the nodes that one chunk of a result needs into a formula, and maps that over the chunks.

The tasks of one Dask array form a *grid*, which has a task for each chunk. Each axis of a node either moves with an
axis of the grid, so that a task takes one chunk of it, or is taken whole by every task.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from exprc.engines.engine import Recipe
from exprc.interop.dask.declared import Declared, checked, rechunked
from exprc.interop.dask.formula import Formula, Line
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map, operand_axes
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, recurse

Chunks: TypeAlias = tuple[int, ...]  # These are the lengths of the chunks along one axis.
# For each axis of a node, this has the axis of the grid that it moves with, or None if a task takes all of it.
GridAxes: TypeAlias = tuple[int | None, ...]
_Visit: TypeAlias = tuple[Node, GridAxes]

# These operations state no lengths and combine no elements along an axis, so they are right for a chunk of any shape.
_FOR_ANY_SHAPE = (ir.Input, ir.Scalar, ir.Elementwise, ir.Cast, ir.Rearrange)


def operand_grid_axes(node: Node, by_label: Mapping[int, int | None]) -> list[GridAxes]:
    """Return the grid axes of each operand, given the grid axis for some of the labels in the node's axis map."""

    def grid_axis(label: int | None, length: int) -> int | None:
        is_broadcast = length == 1
        return None if label is None or is_broadcast else by_label.get(label)

    pairs = zip(node.operands, axis_map(node).operands, strict=True)
    return [tuple(map(grid_axis, labels, operand.shape)) for operand, labels in pairs]


class TaskBuilder:
    """A TaskBuilder writes one formula, line by line, and then makes the Dask array whose tasks run it.

    `stored(node, must)` returns the node's own Dask array, or None if it has none. With `must`, it makes one if need
    be. The formula reads such an array, and computes every other node itself.
    """

    def __init__(self, grid: Sequence[Chunks], stored: Callable[[Node, bool], Any], recipe: Recipe | None) -> None:
        self._grid = grid
        self._stored = stored
        self._recipe = recipe
        self._lines: list[Line] = []
        self._line_numbers: dict[_Visit, int] = {}
        # Each argument is a Dask array with an index for each of its axes, as `da.blockwise` takes them. The index is
        # an axis of the grid or else one that nothing shares, which makes Dask join the chunks along that axis.
        self._arguments: list[tuple[Any, tuple[int, ...]]] = []
        self._unshared_indices = itertools.count(len(grid))
        self._position_arguments: dict[int, int] = {}  # The key is an axis of the grid.
        # These are the grid axes of a node that is shaped like the grid. An axis with one chunk is taken whole.
        self.grid_axes: GridAxes = tuple([axis if len(chunks) > 1 else None for axis, chunks in enumerate(grid)])

    def line(self, operation: ir.Operation, *operands: int, **fields: Any) -> int:
        """Add a line, and return its number."""
        self._lines.append(Line(operation, operands, **fields))
        return len(self._lines) - 1

    def value(self, node: Node, grid_axes: GridAxes) -> int:
        """Add whatever lines a task's chunk of the node still needs, and return the one that has it."""
        return recurse(self._visit, (node, grid_axes), self._line_numbers)

    def read(self, array: Any, grid_axes: GridAxes, dtype: DType) -> int:
        """Add a line that reads a task's chunk of a Dask array, whose chunks must fit the grid."""
        return self.line(ir.Input((), dtype), arguments=(self._add_argument(array, grid_axes),))

    def build(self, dtype: DType, reduced: Sequence[int] = ()) -> Any:
        """Return the Dask array of the last line's chunks. Along the `reduced` axes of the grid, each has length 1."""
        axes = tuple(range(len(self._grid)))
        for axis in self._axes_without_arguments():
            if len(self._grid[axis]) > 1:  # Dask makes a task for each chunk only along an axis that an argument has.
                self._positions_along(axis)
        arguments = self._arguments
        if reduced or self._position_arguments:  # A count or an index then relies on each chunk's declared lengths.
            arguments = [(checked(array), indices) for array, indices in arguments]
        chunks = {axis: (1,) * len(self._grid[axis]) if axis in reduced else self._grid[axis] for axis in axes}
        return da.blockwise(
            Formula(tuple(self._lines), dtype, self._recipe, self._declarations()),
            axes,
            *itertools.chain(*arguments),
            token="exprc",
            adjust_chunks=chunks,
            new_axes={axis: self._grid[axis] for axis in self._axes_without_arguments()},
            align_arrays=False,
            concatenate=True,
            meta=np.empty((0,) * len(axes), dtype.numpy),
        )

    def _axes_without_arguments(self) -> list[int]:
        used = {index for _, indices in self._arguments for index in indices}
        return [axis for axis in range(len(self._grid)) if axis not in used]

    def _declarations(self) -> tuple[Declared, ...]:
        """Return what every task can check for itself: each argument's dtype, and the lengths of its uncut axes."""
        takes_any_shape = all(isinstance(line.operation, _FOR_ANY_SHAPE) for line in self._lines)
        declarations = []
        for array, _ in self._arguments:
            lengths = [None if takes_any_shape or len(chunks) > 1 else chunks[0] for chunks in array.chunks]
            declarations.append(Declared(array.dtype, tuple(lengths)))
        return tuple(declarations)

    def _add_argument(self, array: Any, grid_axes: GridAxes) -> int:
        indices = [next(self._unshared_indices) if axis is None else axis for axis in grid_axes]
        self._arguments.append((array, tuple(indices)))
        return len(self._arguments) - 1

    def _positions_along(self, axis: int) -> int:
        """Return the argument that tells a task where its chunk lies along this axis of the grid."""
        if axis not in self._position_arguments:
            chunks = self._grid[axis]
            self._position_arguments[axis] = self._add_argument(da.arange(sum(chunks), chunks=(chunks,)), (axis,))
        return self._position_arguments[axis]

    def _visit(self, visit: _Visit) -> Generator[_Visit, int, int]:
        """Add the line for a node, after yielding each operand to get its line."""
        node, grid_axes = visit
        cut = {axis: grid_axis for axis, grid_axis in enumerate(grid_axes) if grid_axis is not None}
        needs_own_array = any(operand_axes(node, axis) is None for axis in cut)  # It cannot be computed in such slices.
        array = self._stored(node, needs_own_array)
        if array is not None:
            chunks = [self._grid[cut[axis]] if axis in cut else (length,) for axis, length in enumerate(array.shape)]
            return self.read(rechunked(array, tuple(chunks)), grid_axes, node.dtype)
        operands = []
        for operand_visit in zip(node.operands, operand_grid_axes(node, cut), strict=True):
            operands.append((yield operand_visit))
        positions: list[int | None] = []
        if isinstance(node.operation, ir.Iota | ir.Broadcast):
            positions = [None if axis is None else self._positions_along(axis) for axis in grid_axes]
        return self.line(node.operation, *operands, arguments=tuple(positions), value=node.value)
