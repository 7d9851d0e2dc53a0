"""Cuts a graph into kernels. This file holds the policy, and `groups` what is legal.

Nodes are visited from the results toward the inputs. Each knows by then where its readers want it, and is
either computed in all those places or stored once. A stored node goes into a kernel made no earlier than
its readers' kernels, and kernels run in the reverse order of their making, so there can be no cycle.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from exprc.ir.builders import indexing
from exprc.ir.graph import operations as ir
from exprc.ir.graph.elementwise.op import COSTLY
from exprc.ir.graph.nodes import Node, make, use_counts
from exprc.ir.kernel.kernel import Form
from exprc.passes.axis_names import Names
from exprc.passes.fusion.groups import Group, Output, Point
from exprc.passes.fusion.windows import is_window
from exprc.passes.rewrites.attention import why_not_folded

# Costs are in additions. Up to this, computing a value again beats a trip through memory.
RECOMPUTE_COST = 2 * COSTLY
# The same for a value that reads no array. It covers the random makers.
RECOMPUTE_COST_WITHOUT_READS = 1000
READ_COST = 3
# LLVM's time grows faster than a function's length, so only a bound keeps compiling linear in the graph.
MAX_EVALUATIONS = 400
RESHAPE_EVALUATIONS = 20  # its divisions chain, and Mesa takes 5 s over a chain of 30
MAX_TOTALS = 12  # a general shader has a binding for each, and lavapipe has 32 in all
MAX_JOIN_READS = 3  # a padded image under a 3×3 filter is faster stored
# How many of the latest kernels a stored node tries to share its loops with. Those kept apart do not count.
SIBLINGS_TRIED = 4
# By the kind of mark: the reasons for small kernels that share their loops with nothing.
_APART = {
    "check": "it checks indices or exponents before anything is written",
    "usage": "it finds the elements that a gradient must leave out",
}
_EXPANDING = (ir.Elementwise, ir.Cast, ir.Rearrange, ir.Broadcast)


class _Cone(NamedTuple):
    """What computing a node from memory takes."""

    cost: int
    reads: bool
    has_product: bool
    reduced_rows: frozenset[int] | None  # the axis names that its nearest reduction keeps, if it has one
    row_scores: Node | None = None  # those of a fold whose peak or mass it reads

    @property
    def accumulates(self) -> bool:
        return self.has_product or self.reduced_rows is not None

    @property
    def is_cheap(self) -> bool:
        limit = RECOMPUTE_COST if self.reads else RECOMPUTE_COST_WITHOUT_READS
        return self.cost <= limit and not self.accumulates


class _Demand(NamedTuple):
    group: Group
    point: Point
    packed: bool  # as part of a matrix product's operand


def partition(
    order: Sequence[Node], results: Collection[Node], names: dict[Node, Names], updates: Container[Node]
) -> list[Group]:
    """Needs a simplified graph in topological order. Gives the groups in an order that they can run in.

    `updates` are the results that overwrite an array which the graph reads.
    """
    partitioner = _Partitioner(order, results, names, updates)
    for node in reversed(order):
        partitioner.place(node)
    return partitioner.groups[::-1]


class _Partitioner:
    def __init__(
        self, order: Sequence[Node], results: Collection[Node], names: dict[Node, Names], updates: Container[Node]
    ) -> None:
        self.names, self.updates = names, updates
        self.groups: list[Group] = []
        self.required = dict.fromkeys(results, "it is a result")
        self.demands: dict[Node, dict[_Demand, None]] = defaultdict(dict)
        self.overwritten_in: dict[Node, int] = {}  # for the base of a scatter, the number of the scatter's group
        self.uses = use_counts(order)
        self.arithmetic = itertools.count(-1, -1)
        self.cones: dict[Node, _Cone] = {}
        self.source_ranks: dict[Node, int] = {}  # the most axes of any array that a node is an elementwise function of
        for node in order:
            self.cones[node] = self._cone(node)
            passes_on = isinstance(node.operation, _EXPANDING)
            self.source_ranks[node] = (
                max(map(self.source_ranks.__getitem__, node.operands)) if passes_on else self._rank(node)
            )

    def _cone(self, node: Node) -> _Cone:
        match node.operation:
            case ir.Input() | ir.Scatter() | ir.Copy() | ir.Mark():
                return _Cone(READ_COST, True, False, None)
            case ir.Scalar():
                return _Cone(0, False, False, None)
            case ir.Attention() if node.operation.is_per_row:
                return _Cone(0, True, True, None, node.operands[0])
            case ir.Matmul() | ir.Attention() | ir.Scan():
                return _Cone(0, True, True, None)
            case ir.Reduce():
                return _Cone(0, True, False, self._named(node))
        cost = node.operation.op.cost if isinstance(node.operation, ir.Elementwise) else 1
        reads, has_product, rows, scores = False, False, None, None
        for operand in node.operands:
            cone = self.cones[operand]
            cost, reads, has_product = cost + cone.cost, reads or cone.reads, has_product or cone.has_product
            rows = cone.reduced_rows if rows is None else rows
            scores = scores or cone.row_scores
        return _Cone(min(cost, RECOMPUTE_COST_WITHOUT_READS + 1), reads, has_product, rows, scores)

    def _rank(self, node: Node) -> int:
        return sum(name is not None for name in self.names[node])

    def _named(self, node: Node) -> frozenset[int]:
        return frozenset([name for name in self.names[node] if name is not None])

    def place(self, node: Node) -> None:
        demands = list(self.demands.pop(node, ()))
        if node.typed.is_input:
            return
        if is_window(node) and self.cones[node.operands[0]].cost > COSTLY:
            self.required.setdefault(node.operands[0], "overlapping windows read it many times")
        if isinstance(node.operation, ir.Scatter):
            self._scatter(node, node.operation)
        elif isinstance(node.operation, ir.Copy):
            self._start(node, "memory is written that is also read").takes_outputs = False
        elif isinstance(node.operation, ir.Mark) and node.operation.kind in _APART:
            self._start(node, _APART[node.operation.kind]).takes_outputs = False
        elif reason := self.required.get(node) or self._why_stored(node, demands):
            if any(demand.packed for demand in demands) and (objection := why_not_folded(node, self.uses)):
                reason = f"this softmax cannot be folded into its product: {objection}"
            self._store(node, demands, reason)
        elif self._combines_totals(node) and any(x.group.totals_combined >= MAX_TOTALS for x in demands):
            self._start(node, "the kernel that reads it is full").takes_outputs = False
        else:
            for demand in demands:
                self._compute(node, demand)

    def _combines_totals(self, node: Node) -> bool:
        """As a step of the norm of a model's gradients does. Each total is an array to bind."""
        if node.ndim or not isinstance(node.operation, ir.Elementwise):
            return False
        return sum(self.cones[operand].accumulates for operand in node.operands) > 1

    def _why_stored(self, node: Node, demands: list[_Demand]) -> str | None:
        cone, operation = self.cones[node], node.operation
        if isinstance(operation, ir.Concat) and len(demands) > MAX_JOIN_READS:
            return "each of its many readers would have to test every piece"
        if cone.is_cheap or not demands:
            return None
        if isinstance(operation, ir.Rearrange | ir.Slice | ir.Reshape | ir.Broadcast):
            if cone.accumulates and self._reorders(node):
                return "it is read in another order"
            if len(demands) > 1 or cone.accumulates:
                return None  # what it views is smaller, or needed anyway
        if len(demands) > 1:
            is_outer = (
                self._rank(node) > self.source_ranks[node] and len(demands) * cone.cost <= RECOMPUTE_COST_WITHOUT_READS
            )
            if is_outer and all(demand.group.evaluations <= MAX_EVALUATIONS for demand in demands):
                return None  # it is far larger than what it is made of
            return "it is read in several places, and costs too much to compute again"
        ((group, point, packed),) = demands
        if isinstance(operation, ir.Accumulation) and not (packed and group.form is Form.ATTENTION):
            return group.accumulate(node, point, self.names)
        if packed and cone.accumulates:
            return "a matrix product reads it many times"
        return "the kernel that reads it is full" if group.evaluations > MAX_EVALUATIONS else None

    def _reorders(self, node: Node) -> bool:
        """Whether it reshapes a transpose that nothing else reads. Storing through both saves the reader a gather."""
        if not (isinstance(node.operation, ir.Reshape) and isinstance(node.operands[0].operation, ir.Rearrange)):
            return False
        return self.uses[node.operands[0]] == 1

    def _store(self, node: Node, demands: list[_Demand], reason: str) -> None:
        earliest = max([self.overwritten_in.get(node, -1), *(demand.group.number for demand in demands)])
        own = [demand for demand in demands if demand.group.number == earliest]
        if len(own) == 1 and not own[0].packed and self._joins(own[0].group, node, own[0].point):
            own[0].group.outputs.append(Output(node, node, node, own[0].point))
            self._compute(node, own[0])
            return
        cone = self.cones[node]
        if not cone.has_product or cone.reduced_rows is not None or cone.row_scores:
            later = itertools.takewhile(lambda x: x.number > earliest, reversed(self.groups))
            for group in itertools.islice((x for x in later if x.reason not in _APART.values()), SIBLINGS_TRIED):
                point = group.find_loops(self.names[node], node.shape, list(range(len(group.loops))))
                if point is not None and self._may_share(group, node) and self._joins(group, node, point):
                    group.outputs.append(Output(node, node, node, point))
                    self._compute(node, _Demand(group, point, False))
                    return
        self._start(node, reason)

    def _may_share(self, group: Group, node: Node) -> bool:
        """Unrelated updates stay apart, so that each can run as soon as its array has been read for the last time."""
        wanted = (demand.group for x in node.operands if x.ndim for demand in self.demands.get(x, ()))
        return node not in self.updates or group in wanted

    def _joins(self, group: Group, node: Node, point: Point) -> bool:
        """Make `node` computable as one more output of `group`, if that is legal and blocks no better fusion."""
        cone, loops = self.cones[node], group.loops_at(point, node.shape)
        if loops is None or not group.takes_outputs or group.evaluations > MAX_EVALUATIONS:
            return False
        if node not in self.required and any(output.node in self.updates for output in group.outputs):
            return False  # its other readers would have to wait for the update
        if group.scores and group.scores == (cone.row_scores, point[: len(group.scores[1])]):
            is_per_row = loops == frozenset(group.scores[1]) - {None} and all(length for _, length in group.loops)
            return is_per_row and not (
                isinstance(node.operation, ir.Attention) and group.accumulate(node, point, self.names)
            )
        if cone.reduced_rows is None:
            wants_own_kernel = cone.has_product and (group.form is not Form.MAP or group.expected_rows is not None)
            if wants_own_kernel or not group.can_store_at(loops):
                return False
            return not isinstance(node.operation, ir.Accumulation) or group.accumulate(node, point, self.names) is None
        if group.form is Form.MATMUL or group.expected_rows not in (None, cone.reduced_rows):
            return False
        if isinstance(node.operation, ir.Reduce):
            return group.accumulate(node, point, self.names) is None
        if group.form is Form.MAP and loops and group.others(loops) and cone.reduced_rows == self._named(node):
            group.keep_rows(loops, group.others(loops))
        return group.can_store_at(loops)

    def _start(self, node: Node, reason: str) -> Group:
        window, value = _peel(node)
        group, point = self._new_group(value, reason)
        group.outputs.append(Output(node, window, value, point))
        if value is not node:
            self._demand(value, _Demand(group, point, False))
            return group
        if isinstance(node.operation, ir.Accumulation):
            group.accumulate(node, point, self.names)
        self._compute(node, _Demand(group, point, False))
        return group

    def _new_group(self, domain: Node, reason: str) -> tuple[Group, Point]:
        group = Group(len(self.groups), reason, expected_rows=self.cones[domain].reduced_rows)
        self.groups.append(group)
        return group, group.add_loops(self.names[domain], domain.shape)

    def _scatter(self, node: Node, scatter: ir.Scatter) -> None:
        base, value, *indices = node.operands
        self.required.setdefault(base, "a part of it is overwritten")
        group, point = self._new_group(value, "it writes into a part of an array")
        group.takes_outputs, self.overwritten_in[base] = False, group.number
        window = indexing.read(node, indexing.Subscript(scatter.path, tuple(indices)))
        group.outputs.append(Output(node, window, value, point))
        self._demand(value, _Demand(group, point, False))
        if isinstance(last := scatter.path[-1], ir.Gather):
            picked = point[last.axis :][: max(index.ndim for index in indices)]
            group.form, group.swept = Form.SCATTER, [loop for loop in picked if loop is not None]
            for index in indices:
                self._demand(index, _Demand(group, picked, False))

    def _compute(self, node: Node, demand: _Demand) -> None:
        group, point, packed = demand
        group.members.add(node)
        group.totals_combined += self._combines_totals(node)
        group.evaluations += RESHAPE_EVALUATIONS if isinstance(node.operation, ir.Reshape) else 1
        packed = packed or isinstance(node.operation, ir.Matmul)
        for number, place in enumerate(self._operand_points(node, group, point)):
            is_values = isinstance(node.operation, ir.Attention) and number == 1
            self._demand(node.operands[number], _Demand(group, place, packed or is_values))

    def _demand(self, node: Node, demand: _Demand) -> None:
        """The node's axes line up with the last of the demand's."""
        names = self.names[node]
        lined_up = zip(names, demand.point[len(demand.point) - len(names) :], strict=True)
        point = tuple([None if name is None else place for name, place in lined_up])
        self.demands[node][_Demand(demand.group, point, demand.packed)] = None

    def _operand_points(self, node: Node, group: Group, point: Point) -> list[Point]:
        def computed(count: int) -> Point:
            return tuple(itertools.islice(self.arithmetic, count))

        match node.operation:
            case ir.Rearrange(axes):
                places = dict(zip(axes, point, strict=True))
                return [tuple(map(places.get, range(node.operands[0].ndim)))]
            case ir.Slice(parts):
                given = iter(point)
                kept = [None if isinstance(part, int) else next(given) for part in parts]
                return [
                    tuple([at if part is None else next(self.arithmetic) for at, part in zip(kept, parts, strict=True)])
                ]
            case ir.Reshape():
                return [computed(node.operands[0].ndim)]
            case ir.Concat(axis):
                return [(*point[:axis], *computed(1), *point[axis + 1 :]) for _ in node.operands]
            case ir.Gather(axis):
                _, *indices = node.operands
                end = axis + max(index.ndim for index in indices)
                return [(*point[:axis], *computed(len(indices)), *point[end:]), *[point[axis:end]] * len(indices)]
            case ir.Reduce(_, axes):
                outer, inner = iter(point), iter(group.inner_points[node])
                return [tuple([next(inner if axis in axes else outer) for axis in range(node.operands[0].ndim)])]
            case ir.Scan(_, roles):
                state = (*point[:-1], *group.inner_points[node])
                return [(*state, None if role == "start" else point[-1]) for role in roles]
            case ir.Attention() if node.operation.is_per_row:
                return [(*point, *group.inner_points[node])]
            case ir.Matmul() | ir.Attention():
                (swept,) = group.inner_points[node]
                return [(*point[:-1], swept), (*point[:-2], swept, point[-1]), (*point[:-1], swept)][
                    : len(node.operands)
                ]
        return [point] * len(node.operands)


def _peel(node: Node) -> tuple[Node, Node]:
    """To store a reshape or transpose of a value, write the value through the inverse views."""
    window = value = node
    while isinstance(value.operation, ir.Reshape | ir.Rearrange):
        view, (source,) = value.operation, value.operands
        if isinstance(view, ir.Rearrange):
            window = make(ir.Rearrange(view.inverse(source.ndim)), window)
        else:
            window = make(ir.Reshape(source.shape), window)
        value = source
    return window, value
