"""A group is a kernel in the making: its loops, and the nodes computed in them. This file says what is legal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.kernel import Form
from exprc.passes.axis_names import Names

# Where a node is evaluated. For each axis: the number of a loop, None for the constant 0, or a negative
# number that stands for one particular piece of index arithmetic.
Point: TypeAlias = tuple[int | None, ...]


class Output(NamedTuple):
    """At `point`, the kernel writes `value` to `window`, which is `node` or a view of it."""

    node: Node
    window: Node
    value: Node
    point: Point


@dataclass(eq=False)
class Group:
    number: int
    reason: str
    form: Form = Form.MAP
    loops: list[tuple[int | None, int]] = field(default_factory=list)  # each one's axis name and length
    members: set[Node] = field(default_factory=set)
    outputs: list[Output] = field(default_factory=list)
    evaluations: int = 0
    totals_combined: int = 0
    takes_outputs: bool = True
    expected_rows: frozenset[int] | None = None  # the axis names that its first output's reductions keep
    rows: frozenset[int] = frozenset()  # reduce: the loops that index a reduction's result
    swept: list[int] = field(default_factory=list)  # the loops summed over; for a scatter, those taken in order
    matrix: Point = ()  # contract and fold: the result's row loop and column loop; scan: the loop of its steps
    scores: tuple[Node, Point] | None = None  # fold: what it weighs by, and the loops of all but its last axis
    transposed: set[Node] = field(default_factory=set)  # fold: the products whose rows are its keys
    inner_points: dict[Node, Point] = field(default_factory=dict)  # the loops for each accumulated node's lost axes

    def add_loops(self, names: Names, shape: Shape) -> Point:
        point: list[int | None] = []
        for name, length in zip(names, shape, strict=True):
            point.append(None if name is None else len(self.loops))
            self.loops += [] if name is None else [(name, length)]
        return tuple(point)

    def find_loops(self, names: Names, shape: Shape, among: list[int]) -> Point | None:
        """A different loop for each named axis, if there is one."""
        free, point = list(among), []
        for axis in zip(names, shape, strict=True):
            loop = next((loop for loop in free if self.loops[loop] == axis), None)
            if loop is not None:
                free.remove(loop)
            elif axis[0] is not None:
                return None
            point.append(loop)
        return tuple(point)

    def loops_at(self, point: Point, shape: Shape) -> frozenset[int] | None:
        """The loops of `point`, if they visit each element of `shape` exactly once."""
        loops = [loop for loop in point if loop is not None]
        lengths = tuple([1 if loop is None else self.loops[loop][1] if loop >= 0 else -1 for loop in point])
        return frozenset(loops) if lengths == shape and len(set(loops)) == len(loops) else None

    def others(self, loops: frozenset[int]) -> list[int]:
        return [loop for loop in range(len(self.loops)) if loop not in loops]

    def can_store_at(self, loops: frozenset[int]) -> bool:
        """Whether the kernel has a place that runs once for each point of these loops."""
        others = self.others(loops)
        return others == sorted(self.swept) or (not others and self.form is Form.REDUCE)

    def keep_rows(self, rows: frozenset[int], swept: list[int]) -> None:
        self.form, self.rows, self.swept = Form.REDUCE, rows, swept

    def accumulate(self, node: Node, point: Point, names: dict[Node, Names]) -> str | None:
        """Take in a reduction, product or scan at `point`, or else say why that cannot be."""
        if isinstance(node.operation, ir.Attention):
            return self._fold(node, not node.operation.is_per_row, point)
        if self.form is Form.ATTENTION and isinstance(node.operation, ir.Matmul):
            return self._score_product(node, point)
        what = {ir.Matmul: "product", ir.Scan: "scan"}.get(type(node.operation), "reduction")
        if self.form is not Form.MAP and (what, self.form) != ("reduction", Form.REDUCE):
            return f"the {what} is read by a {self.form.value} kernel"
        loops = self.loops_at(point, node.shape)
        if loops is None:
            return f"the {what} is read through a view or a broadcast"
        if isinstance(node.operation, ir.Reduce):
            return self._reduce(node, node.operation.axes, loops, names[node.operands[0]])
        if self._repeat(self.others(loops)):
            return f"the {what} is broadcast"
        if isinstance(node.operation, ir.Scan):
            self.form, self.matrix, inner = (
                Form.SCAN,
                point[-1:],
                node.operands[0].shape[-2:-1] * node.operation.is_weighted,
            )
        else:
            self.form, self.matrix, inner = Form.MATMUL, point[-2:], node.operands[0].shape[-1:]
        self.swept = [len(self.loops)] * len(inner)
        self.loops += [(None, length) for length in inner]
        self.inner_points[node] = tuple(self.swept)
        return None

    def _fold(self, node: Node, is_average: bool, point: Point) -> str | None:
        scores = node.operands[0], point[:-1] if is_average else point
        loops = self.loops_at(point, node.shape)
        if loops is None:
            return "the fold is read through a view or a broadcast"
        if self.form is Form.MAP and not self._repeat(self.others(loops)):
            self.form, self.scores, self.swept = Form.ATTENTION, scores, [len(self.loops)]
            self.matrix = point[-2:] if is_average else (point[-1], None)
            self.loops.append((None, node.operands[0].shape[-1]))
        elif is_average or scores != self.scores:
            return (
                "the fold is broadcast" if self.form is Form.MAP else f"the fold is read by a {self.form.value} kernel"
            )
        self.inner_points[node] = (self.swept[0],)
        return None

    def _score_product(self, node: Node, point: Point) -> str | None:
        """Even one that is broadcast: computing it again costs less than storing it."""
        is_viewed = any(loop is not None and loop < 0 for loop in point)
        assert self.scores
        if node.dtype.kind != "f" or node.dtype.size > self.scores[0].dtype.arithmetic.size:
            return f"a fold of {self.scores[0].dtype} scores cannot compute a {node.dtype} product"
        is_transposed = point[-2] == self.swept[0]
        rows, keys = point[-2:][:: -1 if is_transposed else 1]
        if len(self.swept) > 2 or rows not in (self.matrix[0], None) or keys != self.swept[0] or is_viewed:
            return "a fold computes only two products, of its queries and keys"
        self.inner_points[node] = (len(self.loops),)
        self.transposed |= {node} if is_transposed else set()
        self.swept.append(len(self.loops))
        self.loops.append((None, node.operands[0].shape[-1]))
        return None

    def _reduce(self, node: Node, axes: tuple[int, ...], rows: frozenset[int], operand_names: Names) -> str | None:
        names = tuple([operand_names[axis] for axis in axes])
        shape = tuple([node.operands[0].shape[axis] for axis in axes])
        if self.form is Form.REDUCE:
            inner = self.find_loops(names, shape, self.swept)
            if rows != self.rows or inner is None or not set(self.swept).issubset(inner):
                return "the reduction is read by one over other axes"
        else:
            others = self.others(rows)
            inner = self.find_loops(names, shape, others)
            if self._repeat([loop for loop in others if loop not in (inner or ())]):
                return "the reduction is broadcast along other axes than it reduces"
            inner = self.add_loops(names, shape) if inner is None else inner
            self.keep_rows(rows, [loop for loop in inner if loop is not None])
        self.inner_points[node] = inner
        return None

    def _repeat(self, loops: list[int]) -> bool:
        """Whether these loops would do a whole reduction or product again."""
        return any(self.loops[loop][1] != 1 for loop in loops)

    def nests(self) -> list[list[int]]:
        """The loops, in the nests that the form lists."""
        if self.form is Form.MAP:
            return [self.others(frozenset())]
        matrix = [[] if loop is None else [loop] for loop in self.matrix]
        outer = self.others(frozenset(self.swept).union(*matrix))
        if self.form is Form.ATTENTION:
            return [outer, *matrix, self.swept[1:], self.swept[:1]]
        return [self.swept, outer] if self.form is Form.SCATTER else [outer, *matrix, self.swept]
