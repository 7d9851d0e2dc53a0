"""Names the axes of a graph, so that passes follow its structure and not sizes that happen to be equal.

`ir/graph/axes.py` says which axes correspond across one operation. This analysis follows those correspondences through
a whole graph, and gives one *name* to all the axes that they connect. Fusion lets two nodes share a loop only along
axes of the same name, so a formula gets the same kernels whether or not its matrices are square.
"""

from collections.abc import Sequence
from typing import TypeAlias

from exprc.ir.graph.axes import SAME_INDEX, AxisKind, IndexT, axis_map
from exprc.ir.graph.nodes import Node

# A name for each axis of a node. None marks an axis that has length 1 by construction, as one that `keepdims` leaves.
Names: TypeAlias = tuple[int | None, ...]


def name_axes(order: Sequence[Node]) -> dict[Node, Names]:
    """Return the names of every node's axes. The nodes must be in topological order."""
    sets = _DisjointSets()
    names: dict[Node, Names] = {}
    for node in order:
        names[node] = _names_of(node, names, sets)
    return {node: tuple([None if name is None else sets.find(name) for name in axes]) for node, axes in names.items()}


def named_rank(names: Names) -> int:
    """Count the axes, leaving out those that have length 1 by construction."""
    return len(names) - names.count(None)


def zero_unnamed(indices: tuple[IndexT, ...], names: Names, zero: IndexT) -> tuple[IndexT, ...]:
    """Return the indices with `zero` along each unnamed axis, so that readers who differ only there share a value."""
    if None not in names:
        return indices
    return tuple([zero if name is None else index for name, index in zip(names, indices, strict=True)])


class _DisjointSets:
    """This is a union-find structure over names. Two names turn out to be one when an operation lines their axes up."""

    def __init__(self) -> None:
        self._parents: list[int] = []

    def new(self) -> int:
        self._parents.append(len(self._parents))
        return self._parents[-1]

    def find(self, name: int) -> int:
        parents = self._parents
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    def merge(self, first: int, second: int) -> None:
        self._parents[self.find(first)] = self.find(second)


# Along these kinds, the operation decides the result's length, so the axis has a name even if no operand's has.
_NEWLY_NAMED = (AxisKind.STRETCHED, AxisKind.SLICED, AxisKind.WINDOWED, AxisKind.JOINED, AxisKind.OPAQUE)


def _names_of(node: Node, names: dict[Node, Names], sets: _DisjointSets) -> Names:
    """Name the node's axes, and merge the names of the operands' axes that it lines up."""
    rank, kinds, operand_labels = axis_map(node)
    by_label = [sets.new() if kind in _NEWLY_NAMED else None for kind in kinds]
    for operand, labels in zip(node.operands, operand_labels, strict=True):
        for label, name in zip(labels, names[operand], strict=True):
            if label is None or name is None or kinds[label] not in SAME_INDEX:
                continue
            known = by_label[label]
            if known is None:
                by_label[label] = name
            elif known != name:
                sets.merge(name, known)
    return tuple(by_label[:rank])
