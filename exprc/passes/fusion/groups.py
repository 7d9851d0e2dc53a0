"""Says which fusions are legal. A Group is a kernel in the making: its loops, and the nodes that are computed in them.

Elementwise work and views fit into any kernel. An *accumulation*, which is a reduction, a matrix product, an attention
or a scan, needs loops of its own and decides the kernel's form, so a group may have to refuse it.

Every reason that `explain` prints for such a refusal is written out in this file, so search for its words. It comes
from `Group.try_accumulate`, or from one of the methods that follow it, under the test that failed. The reasons for
fusions that are legal but not worth it are in `partition.py`.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import AxisKind, axis_map
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.kernel import Form
from exprc.passes.axis_names import Names

# A Point says where a node is evaluated. For each axis it has the number of a loop, None for the constant 0, or a
# negative number that stands for one particular piece of index arithmetic.
Point: TypeAlias = tuple[int | None, ...]

MAX_SCORE_PRODUCTS = 2  # the attention form has a depth loop for each


class Output(NamedTuple):
    """An Output stores `node`: at `point`, the kernel writes `value` to `target`, which is `node` or a view of it."""

    node: Node
    target: Node
    value: Node
    point: Point


class GroupLoop(NamedTuple):
    name: int | None  # of the axis that it runs along. It is None for a loop that nothing else may share
    length: int


class Scores(NamedTuple):
    """The scores that an attention kernel weighs by. All the attention nodes of a kernel have the same ones."""

    node: Node
    row_point: Point  # the loops of the batch and of the queries


@dataclass(eq=False)
class Group:
    """A Group starts as a map with a loop for each axis of its first output, and an accumulation changes its form."""

    number: int  # in the order of making, which is the reverse of the order of running
    reason: str  # why its first output is stored
    form: Form = Form.MAP
    loops: list[GroupLoop] = field(default_factory=list)  # a loop's number is its index here
    members: set[Node] = field(default_factory=set)  # the nodes that it computes. It loads any other
    outputs: list[Output] = field(default_factory=list)

    # These give the loops their roles in the form.
    swept: list[int] = field(default_factory=list)  # those accumulated over. A scatter takes them in order
    kept_loops: frozenset[int] = frozenset()  # in the reduce form, those that index a reduction's result
    trailing_loops: Point = ()  # the rows and the columns of a matmul or an attention, or the steps of a line
    reduction_loops: dict[Node, Point] = field(default_factory=dict)  # for each accumulation, of its reduced axes

    # These are for the attention form.
    scores: Scores | None = None
    transposed: set[Node] = field(default_factory=set)  # the products whose rows are the keys, and not the queries

    # These are the partitioner's, for its policy.
    evaluations: int = 0  # an estimate of the kernel's length
    totals_combined: int = 0
    takes_outputs: bool = True
    refusals: dict[Group, str] = field(default_factory=dict)  # why each group that was tried refused its first output
    expected_kept_names: frozenset[int] | None = None  # the axis names that its first output's reductions keep

    def add_loops(self, names: Names, shape: Shape) -> Point:
        """Add a loop for each named axis, and return the point that they make."""
        point: list[int | None] = []
        for name, length in zip(names, shape, strict=True):
            if name is None:
                point.append(None)
            else:
                point.append(len(self.loops))
                self.loops.append(GroupLoop(name, length))
        return tuple(point)

    def find_loops(self, names: Names, shape: Shape, among: list[int]) -> Point | None:
        """Return a point with a different loop for each named axis, or None if `among` has no such loops."""
        free, point = list(among), []
        for axis in zip(names, shape, strict=True):
            loop = next((loop for loop in free if self.loops[loop] == axis), None)
            if loop is not None:
                free.remove(loop)
            elif axis[0] is not None:
                return None
            point.append(loop)
        return tuple(point)

    def covering_loops(self, point: Point, shape: Shape) -> frozenset[int] | None:
        """Return the loops of `point` if they visit each element of `shape` exactly once, and else None."""
        loops: set[int] = set()
        for loop, length in zip(point, shape, strict=True):
            if loop is None:
                if length != 1:
                    return None
            elif loop < 0 or loop in loops or self.loops[loop].length != length:
                return None
            else:
                loops.add(loop)
        return frozenset(loops)

    def other_loops(self, loops: Container[int | None]) -> list[int]:
        return [loop for loop in range(len(self.loops)) if loop not in loops]

    def can_store_at(self, loops: frozenset[int]) -> bool:
        """Tell whether the kernel has a place that runs once for each point of these loops."""
        others = self.other_loops(loops)
        return others == sorted(self.swept) or (not others and self.form is Form.REDUCE)

    def become_reduction(self, kept_loops: frozenset[int], swept: list[int]) -> None:
        self.form, self.kept_loops, self.swept = Form.REDUCE, kept_loops, swept

    def nests(self) -> list[list[int]]:
        """Return the loops, in the nests that `Form` lists."""
        if self.form is Form.MAP:
            return [self.other_loops(())]
        trailing = [[] if loop is None else [loop] for loop in self.trailing_loops]
        outer = self.other_loops(frozenset(self.swept).union(*trailing))
        if self.form is Form.ATTENTION:
            keys, *depths = self.swept
            return [outer, *trailing, depths, [keys]]
        if self.form is Form.SCATTER:
            return [self.swept, outer]
        return [outer, *trailing, self.swept]

    def try_accumulate(self, node: Node, point: Point, names: dict[Node, Names]) -> str | None:
        """Give an accumulation at `point` its loops and return None, or change nothing and return why that is illegal.

        The axis map says which axes the node reduces. What is decided here is the role of each loop in the form.
        """
        operation = node.operation
        if isinstance(operation, ir.Attention):
            return self._try_attention(node, operation, point)
        if self.form is Form.ATTENTION and isinstance(operation, ir.Matmul):
            return self._try_score_product(node, point)
        if not self._has_room_for(operation):
            return _NO_ROOM[type(operation), self.form]
        loops = self.covering_loops(point, node.shape)
        if loops is None:
            return _NOT_COVERED[type(operation)]
        if isinstance(operation, ir.Reduce):
            return self._try_reduction(node, loops, names[node.operands[0]])
        is_scan = isinstance(operation, ir.Scan)
        if self._would_repeat(self.other_loops(loops)):
            return "the scan is broadcast" if is_scan else "the product is broadcast"
        self.form = Form.SCAN if is_scan else Form.MATMUL
        self.trailing_loops = point[-1:] if is_scan else point[-2:]
        self._add_swept_loops(node)
        return None

    def _try_reduction(self, node: Node, kept_loops: frozenset[int], operand_names: Names) -> str | None:
        """Reductions share a kernel if they keep the same loops and sweep the same loops, as those of a softmax do."""
        axes = axis_map(node).axes_of_kind(0, AxisKind.REDUCED)
        names = tuple([operand_names[axis] for axis in axes])
        shape = tuple([node.operands[0].shape[axis] for axis in axes])
        if self.form is Form.REDUCE:
            reduced = self.find_loops(names, shape, self.swept)
            if reduced is None or not self._reduces_alike(kept_loops, reduced):
                return "the reduction is read by one over other axes"
        else:
            others = self.other_loops(kept_loops)
            reduced = self.find_loops(names, shape, others)
            neither_kept_nor_reduced = [loop for loop in others if loop not in (reduced or ())]
            if self._would_repeat(neither_kept_nor_reduced):
                return "the reduction is broadcast along other axes than it reduces"
            if reduced is None:
                reduced = self.add_loops(names, shape)
            self.become_reduction(kept_loops, [loop for loop in reduced if loop is not None])
        self.reduction_loops[node] = reduced
        return None

    def _try_attention(self, node: Node, attention: ir.Attention, point: Point) -> str | None:
        """The first attention node makes the form. Only the peak or the mass of the same scores can join it."""
        scores = Scores(node.operands[0], point if attention.is_per_row else point[:-1])
        loops = self.covering_loops(point, node.shape)
        if loops is None:
            return _NOT_COVERED[ir.Attention]
        if not self._has_room_for(attention):
            is_of_the_same_rows = attention.is_per_row and scores == self.scores
            if not is_of_the_same_rows:
                return _NO_ROOM[ir.Attention, self.form]
            self.reduction_loops[node] = (self.swept[0],)
            return None
        if self._would_repeat(self.other_loops(loops)):
            return "the attention is broadcast"
        self.form, self.scores = Form.ATTENTION, scores
        self.trailing_loops = (point[-1], None) if attention.is_per_row else point[-2:]
        self._add_swept_loops(node)
        return None

    def _try_score_product(self, node: Node, point: Point) -> str | None:
        """Take in a product that the scores read, even a broadcast one: computing it again costs less than storing."""
        assert self.scores
        scores_dtype = self.scores.node.dtype
        fits_the_scores = node.dtype.kind == "f" and node.dtype.size <= scores_dtype.arithmetic.size
        if not fits_the_scores:
            return f"attention over {scores_dtype} scores cannot compute a {node.dtype} product"
        keys, *depths = self.swept
        if len(depths) >= MAX_SCORE_PRODUCTS or not self._pairs_queries_with_keys(point):
            return "attention computes only two products, of its queries and keys"
        if point[-2] == keys:
            self.transposed.add(node)
        self._add_swept_loops(node)
        return None

    def _has_room_for(self, operation: ir.Operation) -> bool:
        """A kernel has one form, and only reductions can be several in theirs."""
        return self.form is Form.MAP or (self.form is Form.REDUCE and isinstance(operation, ir.Reduce))

    def _would_repeat(self, loops: list[int]) -> bool:
        """Tell whether these loops, which an accumulation does not vary with, would run all of it more than once."""
        return any(self.loops[loop].length != 1 for loop in loops)

    def _reduces_alike(self, kept_loops: frozenset[int], reduced: Point) -> bool:
        """Tell whether a reduction with these loops keeps and sweeps the same ones as those that the kernel has."""
        return kept_loops == self.kept_loops and set(self.swept).issubset(reduced)

    def _pairs_queries_with_keys(self, point: Point) -> bool:
        """Tell whether a product at `point` is read directly, with the queries and the keys as its last two axes."""
        queries, keys = self.trailing_loops[0], self.swept[0]
        rows, columns = point[-2:]
        if rows == keys:
            rows, columns = columns, rows
        has_computed_index = any(loop is not None and loop < 0 for loop in point)
        return rows in (queries, None) and columns == keys and not has_computed_index

    def _add_swept_loops(self, node: Node) -> None:
        """Give each axis that the node reduces a new loop, which no other node can find by name."""
        shape, first = node.operands[0].shape, len(self.loops)
        self.loops += [GroupLoop(None, shape[axis]) for axis in axis_map(node).axes_of_kind(0, AxisKind.REDUCED)]
        added = range(first, len(self.loops))
        self.swept += added
        self.reduction_loops[node] = tuple(added)


# These are the reasons where `Group.covering_loops` fails: the kernel would compute some elements twice, or none.
_NOT_COVERED: dict[type, str] = {
    ir.Reduce: "the reduction is read through a view or a broadcast",
    ir.Matmul: "the product is read through a view or a broadcast",
    ir.Attention: "the attention is read through a view or a broadcast",
    ir.Scan: "the scan is read through a view or a broadcast",
}

# These are the reasons where `Group._has_room_for` fails. Each is written out, so that a search for it ends here.
_NO_ROOM: dict[tuple[type, Form], str] = {
    (ir.Reduce, Form.MATMUL): "the reduction is read by a matmul kernel",
    (ir.Reduce, Form.ATTENTION): "the reduction is read by an attention kernel",
    (ir.Reduce, Form.SCAN): "the reduction is read by a scan kernel",
    (ir.Reduce, Form.SCATTER): "the reduction is read by a scatter kernel",
    (ir.Matmul, Form.REDUCE): "the product is read by a reduce kernel",
    (ir.Matmul, Form.MATMUL): "the product is read by a matmul kernel",
    (ir.Matmul, Form.SCAN): "the product is read by a scan kernel",
    (ir.Matmul, Form.SCATTER): "the product is read by a scatter kernel",
    (ir.Attention, Form.REDUCE): "the attention is read by a reduce kernel",
    (ir.Attention, Form.MATMUL): "the attention is read by a matmul kernel",
    (ir.Attention, Form.ATTENTION): "the attention is read by an attention kernel",
    (ir.Attention, Form.SCAN): "the attention is read by a scan kernel",
    (ir.Attention, Form.SCATTER): "the attention is read by a scatter kernel",
    (ir.Scan, Form.REDUCE): "the scan is read by a reduce kernel",
    (ir.Scan, Form.MATMUL): "the scan is read by a matmul kernel",
    (ir.Scan, Form.ATTENTION): "the scan is read by an attention kernel",
    (ir.Scan, Form.SCAN): "the scan is read by a scan kernel",
    (ir.Scan, Form.SCATTER): "the scan is read by a scatter kernel",
    (ir.Reduce, Form.RECURRENCE): "the reduction is read by a recurrence kernel",
    (ir.Matmul, Form.RECURRENCE): "the product is read by a recurrence kernel",
    (ir.Attention, Form.RECURRENCE): "the attention is read by a recurrence kernel",
    (ir.Scan, Form.RECURRENCE): "the scan is read by a recurrence kernel",
}
