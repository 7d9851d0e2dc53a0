"""Gathers the nodes that one chunk of a result needs into a formula, and maps it over the chunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from exprc.interop.dask.declared import Declared, checked, rechunked
from exprc.interop.dask.formula import Formula, Line, Recipe
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import operand_axes
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, recurse

Chunks: TypeAlias = tuple[int, ...]  # the lengths along one axis
# For each axis of a node: the axis of the grid of tasks that it moves with, or None if a task takes all of it.
Labels: TypeAlias = tuple[int | None, ...]
_Key: TypeAlias = tuple[Node, Labels]
_FOR_ANY_SHAPE = (ir.Input, ir.Scalar, ir.Elementwise, ir.Cast, ir.Rearrange)


class Tasks:
    """`stored(node, must)` gives a node's Dask array if it has one of its own, or `must` have."""

    def __init__(self, grid: Sequence[Chunks], stored: Callable[[Node, bool], Any], recipe: Recipe) -> None:
        self._grid, self._stored, self._recipe = grid, stored, recipe
        self._lines: list[Line] = []
        self._arguments: list[tuple[Any, tuple[int, ...]]] = []
        self._known: dict[_Key, int] = {}
        self._places: dict[int, int] = {}
        self._unshared = itertools.count(len(grid))

    def labels(self, axes: Sequence[int]) -> Labels:
        return tuple([axis if len(self._grid[axis]) > 1 else None for axis in axes])

    def line(self, operation: ir.Operation, *operands: int, **more: Any) -> int:
        self._lines.append(Line(operation, operands, **more))
        return len(self._lines) - 1

    def value(self, node: Node, labels: Labels) -> int:
        """The line that has this chunk of the node."""
        return recurse(self._visit, (node, labels), self._known)

    def read(self, array: Any, labels: Labels, dtype: DType) -> int:
        """Of an array whose chunks fit the grid."""
        return self.line(ir.Input((), dtype), blocks=(self._argument(array, labels),))

    def mapped(self, dtype: DType, shrunk: Sequence[int] = ()) -> Any:
        """The last line for every chunk. Along the `shrunk` axes of the grid, each has length 1."""
        axes = tuple(range(len(self._grid)))
        moved = {label for _, labels in self._arguments for label in labels}
        for axis in set(axes) - moved:
            if len(self._grid[axis]) > 1:
                self._places_along(axis)
        moved = {label for _, labels in self._arguments for label in labels}
        arguments = self._arguments
        if shrunk or self._places:  # a count or an index then relies on each chunk's own declared lengths
            arguments = [(checked(array), labels) for array, labels in arguments]
        return da.blockwise(
            Formula(tuple(self._lines), dtype, self._recipe, self._declarations()),
            axes,
            *itertools.chain(*arguments),
            token="exprc",
            adjust_chunks={axis: (1,) * len(self._grid[axis]) if axis in shrunk else self._grid[axis] for axis in axes},
            new_axes={axis: self._grid[axis] for axis in axes if axis not in moved},
            align_arrays=False,
            concatenate=True,
            meta=np.empty((0,) * len(axes), dtype.numpy),
        )

    def _declarations(self) -> tuple[Declared, ...]:
        """What every task can check for itself: each argument's dtype, and the lengths of the axes it takes whole."""
        has_any_shape = all(isinstance(line.operation, _FOR_ANY_SHAPE) for line in self._lines)
        return tuple(
            Declared(array.dtype, tuple([None if has_any_shape or len(x) > 1 else x[0] for x in array.chunks]))
            for array, _ in self._arguments
        )

    def _argument(self, array: Any, labels: Labels) -> int:
        self._arguments.append((array, tuple([next(self._unshared) if x is None else x for x in labels])))
        return len(self._arguments) - 1

    def _places_along(self, label: int) -> int:
        if label not in self._places:
            chunks = self._grid[label]
            self._places[label] = self._argument(da.arange(sum(chunks), chunks=(chunks,)), (label,))
        return self._places[label]

    def _visit(self, key: _Key) -> Generator[_Key, int, int]:
        node, labels = key
        cut = [operand_axes(node, axis) for axis, label in enumerate(labels) if label is not None]
        if (array := self._stored(node, None in cut)) is not None:
            chunks = tuple([(n,) if x is None else self._grid[x] for n, x in zip(array.shape, labels, strict=True)])
            return self.read(rechunked(array, chunks), labels, node.dtype)
        operands = []
        for number, operand in enumerate(node.operands):
            moved = {axes[number]: x for axes, x in zip(cut, [x for x in labels if x is not None], strict=True) if axes}
            operands.append((yield operand, tuple(map(moved.get, range(operand.ndim)))))
        needs_places = isinstance(node.operation, ir.Iota | ir.Broadcast)
        blocks = tuple([None if label is None else self._places_along(label) for label in labels * needs_places])
        return self.line(node.operation, *operands, blocks=blocks, number=node.value)
