"""This module says how the axes of each operation's result map to the axes of its operands.

The map is written as `einsum` writes it. Every axis of the result and of each operand has a *label*, and two axes that
have the same label correspond. Each label has a *kind*, which says what the operation does along it. With letters
for labels, these are some of the maps:

    a[:, :] + b[:]     ij, j   -> ij    i and j are kept
    a.sum(1)           ik      -> i     k is reduced
    a @ b              ik, kj  -> ij    k is reduced
    a[:, 2:5]          ij      -> ij    j is sliced
    a[indices]         kj, i   -> ij    k is gathered

Fusion, lowering, the gradients, the rewrites that slice a graph, and Dask's chunks all follow this one description.
A new operation needs a case in `_describe`. Without one, its axes are opaque and nothing is followed through it.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, TypedOperation
from exprc.support.caches import BoundedCache

IndexT = TypeVar("IndexT")

# A label for each axis of an operand. None marks an axis of length 1 that is only ever read at index 0.
Labels: TypeAlias = tuple[int | None, ...]


class AxisKind(enum.Enum):
    """A kind says what an operation does along the axes that share a label."""

    # Index i of the result reads index i of each operand that has the label. Operands of length 1 are broadcast.
    KEPT = enum.auto()
    # The index is kept, but the operation states the length itself, as `Broadcast` and `Iota` do.
    STRETCHED = enum.auto()
    # The result has no such axis, and each of its elements combines the operands' elements at every index.
    REDUCED = enum.auto()
    # The axis is the steps of a running sum: index i of the result combines the operands' elements up to i.
    SCANNED = enum.auto()
    # The result takes a run of the operand's indices. If it has no such axis, it takes a single index.
    SLICED = enum.auto()
    # The result has a pair of such axes, and reads the operand at a sum of multiples of their indices.
    WINDOWED = enum.auto()
    # The operands lie end to end along the axis.
    JOINED = enum.auto()
    # The result has no such axis, and another operand holds the indices to read it at.
    GATHERED = enum.auto()
    # The result is the operand with some of its elements replaced.
    OVERWRITTEN = enum.auto()
    # The axis corresponds to no other, as on either side of a reshape.
    OPAQUE = enum.auto()


# Along these kinds, an operand is evaluated at the label's own index. Along the others, that takes arithmetic.
SAME_INDEX = (AxisKind.KEPT, AxisKind.STRETCHED, AxisKind.REDUCED, AxisKind.SCANNED, AxisKind.OVERWRITTEN)


class AxisMap(NamedTuple):
    """The labels of one operation. They are numbers: axis k of the result has label k, and the others follow."""

    rank: int  # of the result
    kinds: tuple[AxisKind, ...]  # for each label
    operands: tuple[Labels, ...]

    def index_operand(
        self, number: int, indices: Sequence[IndexT], zero: IndexT, computed: Iterable[IndexT] = ()
    ) -> tuple[IndexT, ...]:
        """Return the index along each axis of an operand, in whatever form the caller writes its indices.

        `indices` has one for each axis of the result, and then one for each reduced label. An axis whose index takes
        arithmetic, such as a sliced one, gets the next of `computed`.
        """
        kinds, remaining = self.kinds, iter(computed)
        found = []
        for label in self.operands[number]:
            if label is None:
                found.append(zero)
            elif kinds[label] in SAME_INDEX:
                found.append(indices[label])
            else:
                found.append(next(remaining))
        return tuple(found)

    def axes_of_kind(self, number: int, kind: AxisKind) -> list[int]:
        """Return the axes of an operand that are of this kind."""
        labels = self.operands[number]
        return [axis for axis, label in enumerate(labels) if label is not None and self.kinds[label] is kind]

    def axes_missing_from(self, number: int) -> list[int]:
        """Return the axes of the result that an operand lacks. For a gather's source, those are the indices' axes."""
        return [axis for axis in range(self.rank) if axis not in self.operands[number]]

    def from_the_end(self, number: int) -> dict[int, int]:
        """Map each axis of the result to an operand's corresponding one, if it has one. Both count back from -1."""
        labels = self.operands[number]
        shared = [(label, axis) for axis, label in enumerate(labels) if label is not None and label < self.rank]
        return {label - self.rank: axis - len(labels) for label, axis in shared}


# A typed operation is interned for its operands' types, so it fixes their ranks. The bound is that of the interning.
_MAPS = BoundedCache[TypedOperation, AxisMap](1 << 14)


def axis_map(node: Node) -> AxisMap:
    """Return the map between the node's axes and those of its operands."""
    known = _MAPS.get(node.typed)
    if known is not None:
        return known
    return _MAPS.keep(node.typed, _describe(node.operation, node.ndim, [operand.ndim for operand in node.operands]))


def operand_axes(node: Node, axis: int) -> tuple[int | None, ...] | None:
    """Return, for each operand, the axis to slice so that the operation gives that slice of the node along `axis`.

    An operand that is needed whole gets None. The answer itself is None if the node cannot be computed in slices along
    this axis. Along a stretched axis it can, but the caller must give the operation the slice's length and start.
    """
    axes = axis_map(node)
    if axes.kinds[axis] not in (AxisKind.KEPT, AxisKind.STRETCHED):
        return None
    found = []
    for operand, labels in zip(node.operands, axes.operands, strict=True):
        varies = axis in labels and operand.shape[labels.index(axis)] != 1
        found.append(labels.index(axis) if varies else None)
    return tuple(found)


def _describe(operation: ir.Operation, rank: int, operand_ranks: Sequence[int]) -> AxisMap:
    """Label the axes of an operation whose result has this rank. A label is kept unless its case says otherwise."""
    result = list(range(rank))
    kinds = [AxisKind.KEPT] * rank

    def new_label(kind: AxisKind) -> int:
        kinds.append(kind)
        return len(kinds) - 1

    def broadcast(labels: Sequence[int | None], operand_rank: int) -> Sequence[int | None]:
        """Line an operand's axes up with the last of these labels, as NumPy does."""
        return labels[len(labels) - operand_rank :]

    def opaque(operand_rank: int) -> list[int]:
        return [new_label(AxisKind.OPAQUE) for _ in range(operand_rank)]

    operands: Sequence[Sequence[int | None]]
    match operation:
        case ir.Elementwise() | ir.Cast() | ir.Copy() | ir.Mark():
            operands = [broadcast(result, operand_rank) for operand_rank in operand_ranks]
        case ir.Broadcast() | ir.Iota() | ir.Recurrence():
            kinds[:] = [AxisKind.STRETCHED] * rank
            operands = [broadcast(result, operand_rank) for operand_rank in operand_ranks]
        case ir.Rearrange():
            operands = [operation.inverse(operand_ranks[0])]
        case ir.Slice(parts):
            remaining = iter(result)
            source = [new_label(AxisKind.SLICED) if isinstance(part, int) else next(remaining) for part in parts]
            for label, part in zip(source, parts, strict=True):
                if part is not None:
                    kinds[label] = AxisKind.SLICED
            operands = [source]
        case ir.Window(axis):
            kinds[axis] = kinds[-1] = AxisKind.WINDOWED
            operands = [result[:-1]]
        case ir.Shear(axis, along):
            kinds[axis] = kinds[along] = AxisKind.WINDOWED
            operands = [result]
        case ir.Concat(axis):
            kinds[axis] = AxisKind.JOINED
            operands = [result] * len(operand_ranks)
        case ir.Gather(axis):
            index_ranks = operand_ranks[1:]
            end = axis + max(index_ranks)
            gathered = [new_label(AxisKind.GATHERED) for _ in index_ranks]
            indices = [broadcast(result[axis:end], index_rank) for index_rank in index_ranks]
            operands = [[*result[:axis], *gathered, *result[end:]], *indices]
        case ir.Reduce(_, axes):
            remaining, source_axes = iter(result), range(operand_ranks[0])
            operands = [[new_label(AxisKind.REDUCED) if k in axes else next(remaining) for k in source_axes]]
        case ir.Attention() if operation.is_per_row:
            operands = [[*result, new_label(AxisKind.REDUCED)]]
        case ir.Matmul() | ir.Attention():
            *batch, row, column = result
            depth = new_label(AxisKind.REDUCED)
            left, right = [*batch, row, depth], [*batch, depth, column]
            # Attention's third operand is a factor of its scores, which are on the left.
            operands = [broadcast(*pair) for pair in zip((left, right, left), operand_ranks, strict=False)]
        case ir.Scan(_, roles):
            *lines, step = result
            kinds[step] = AxisKind.SCANNED
            state = [*lines, new_label(AxisKind.REDUCED)] if operation.is_weighted else lines
            operands = [[*state, None if role == "start" else step] for role in roles]
        case ir.Scatter():
            kinds[:] = [AxisKind.OVERWRITTEN] * rank
            operands = [result, *map(opaque, operand_ranks[1:])]
        case ir.CustomGradient():
            operands = [result, *map(opaque, operand_ranks[1:])]
        case _:
            kinds[:] = [AxisKind.OPAQUE] * rank
            operands = [*map(opaque, operand_ranks)]
    return AxisMap(rank, tuple(kinds), tuple(map(tuple, operands)))
