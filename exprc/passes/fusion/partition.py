"""Cuts a graph into kernels. This file holds the policy: which nodes are stored, and by which kernel.

Nodes are visited from the results toward the inputs. Each knows by then where its readers want it, and is
either computed in all those places or stored once. A stored node goes into a kernel made no earlier than
its readers' kernels, and kernels run in the reverse order of their making, so there can be no cycle.

To find why a fusion was refused, search for the reason that `explain` prints for the kernel. It says why the kernel's
first output is stored, and stands under the test that decided so, in one of these places:

- `_Partitioner.place` and `_Partitioner._why_stored`, where fusing would be slower or the node must be in memory;
- `Group.try_accumulate` in `groups.py`, where the reader's kernel cannot legally hold a reduction, product or scan;
- `rewrites/attention.py`, for the second half of a reason about a softmax.

That reason does not say why two stored nodes, such as two results, have a kernel each. `EXPRC_DEBUG=passes` prints
what each kernel that was tried answered, from `_Partitioner._try_add_output`. `_places_to_store` chooses those.
"""

import itertools
from collections.abc import Collection, Container, Iterator, Mapping, Sequence

from exprc.ir.builders import indexing
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map
from exprc.ir.graph.dtypes import INT64
from exprc.ir.graph.elementwise.op import COSTLY
from exprc.ir.graph.nodes import Node, make, use_counts
from exprc.ir.kernel.kernel import Form
from exprc.passes.axis_names import Names, named_rank
from exprc.passes.convolutions import stored_image
from exprc.passes.fusion.costs import (
    RECOMPUTE_COST_WITHOUT_READS,
    estimate_costs,
    is_reshaped_transpose,
    name_set,
    own_cost,
)
from exprc.passes.fusion.demands import Demand, Demands
from exprc.passes.fusion.groups import Group, Output, Point
from exprc.passes.fusion.windows import has_overlap, under_windows
from exprc.passes.rewrites.attention import why_not_attention

# LLVM's time grows faster than a function's length, so only a bound keeps compiling linear in the graph.
MAX_EVALUATIONS = 400
# A reshape counts as this many evaluations. Its divisions chain, and Mesa takes 5 s over a chain of 30.
RESHAPE_EVALUATIONS = 20
# A general shader has a binding for each total that it combines, and lavapipe has 32 in all.
MAX_TOTALS = 12
# A join that is read in more places is stored. A padded image under a 3×3 filter is faster that way.
MAX_JOIN_READS = 3
# One kernel writes to so many slices of an array at most, so that a long join still repeats the same few kernels.
MAX_JOINED_WRITES = 4
# A stored node tries to share its loops with this many of the latest kernels. Isolated ones do not count.
SIBLINGS_TRIED = 4

# A mark of one of these kinds gets a small, isolated kernel, which shares its loops with nothing.
_ISOLATED_MARKS = {
    "check": "it checks indices or exponents before anything is written",
    "fetched": "it brings a trip's row into the cache",
    "usage": "it finds the elements that a gradient must leave out",
}
_NO_PLACE = "it has no place in its loops that runs once for each element"  # This is where `Group.can_store_at` fails.


def partition(
    order: Sequence[Node], results: Collection[Node], names: dict[Node, Names], updates: Container[Node]
) -> list[Group]:
    """Return the graph's groups, in an order that they can run in. Every result is an output of one, or an input.

    The graph must be simplified, and in topological order. `updates` are the results that overwrite an array which the
    graph reads.
    """
    partitioner = _Partitioner(order, results, names, updates)
    for node in reversed(order):
        partitioner.place(node)
    return partitioner.groups[::-1]


class _Partitioner:
    def __init__(
        self, order: Sequence[Node], results: Collection[Node], names: dict[Node, Names], updates: Container[Node]
    ) -> None:
        self.names = names
        self.results = set(results)
        self.updates = updates
        self.uses = use_counts(order)
        self.estimates = estimate_costs(order, names)
        self.demands = Demands(names)
        self.groups: list[Group] = []
        self.required = dict.fromkeys(results, "it is a result")  # the nodes that must be stored, and why
        self.overwritten_in: dict[Node, int] = {}  # for the base of a scatter, the number of the scatter's group
        self.recurrence_stores = _stored_by_recurrences(order, results, self.uses)

    # Whether to store a node.

    def place(self, node: Node) -> None:
        """Store the node, or compute it wherever it is read. All its readers must have been placed."""
        demands, operation = self.demands.take(node), node.operation
        if node.typed.is_input:
            return
        if has_overlap(operation) and self._is_costly(source := under_windows(node)):
            self.required.setdefault(source, "overlapping windows read it many times")
        if isinstance(operation, ir.Window) and any(map(_is_for_matrices, demands)) and (image := stored_image(node)):
            self.required.setdefault(image, "a product reads its windows in place")
        if node in self.recurrence_stores:
            return  # The recurrence's kernel stores it, and is made once all of its outputs have had their turn.
        if isinstance(operation, ir.Recurrence):
            self._start_recurrence(node, operation)
        elif isinstance(operation, ir.Scatter):
            self.required.setdefault(node.operands[0], "a part of it is overwritten")
            if demands or not self._try_join_later_write(node, operation):
                self._start_scatter(node, operation, "it writes into a part of an array")
        elif isinstance(operation, ir.Copy):
            self._start_alone(node, "memory is written that is also read")
        elif isinstance(operation, ir.Mark) and operation.kind in _ISOLATED_MARKS:
            self._start_alone(node, _ISOLATED_MARKS[operation.kind])
        elif reason := self.required.get(node) or self._why_stored(node, demands):
            self._store(node, demands, self._why_not_attention(node, demands) or reason)
        elif self._would_bind_too_many_totals(node, demands):
            self._start_alone(node, "the kernel that reads it is full")
        else:
            for demand in demands:
                self._compute(node, demand)

    def _why_stored(self, node: Node, demands: list[Demand]) -> str | None:
        """Return why the node is stored, or None to fuse it. An accumulation that is fused gets its loops here."""
        estimate, operation = self.estimates[node], node.operation
        is_join_with_many_readers = isinstance(operation, ir.Concat) and len(demands) > MAX_JOIN_READS
        if is_join_with_many_readers:
            return "each of its many readers would have to test every piece"
        if estimate.is_cheap or not demands:
            return None
        if isinstance(operation, ir.View):
            if self._reorders_an_accumulation(node):
                return "it is read in another order"
            if len(demands) > 1 or estimate.accumulates:
                return None  # what it views is smaller, or needed anyway
        if len(demands) > 1:
            if self._is_worth_recomputing(node, demands):
                return None
            return "it is read in several places, and costs too much to compute again"
        ((group, point, feeds_product),) = demands
        is_attention_operand = feeds_product and group.form is Form.ATTENTION
        if isinstance(operation, ir.Accumulation) and not is_attention_operand:
            return group.try_accumulate(node, point, self.names)
        would_accumulate_inside_product = feeds_product and estimate.accumulates
        if would_accumulate_inside_product:
            return "a matrix product reads it many times"
        if _is_full(group):
            return "the kernel that reads it is full"
        return None

    def _why_not_attention(self, node: Node, demands: list[Demand]) -> str | None:
        """Return a more useful reason for a stored softmax that a product reads: why the two are not one attention."""
        if not any(demand.feeds_product for demand in demands):
            return None
        objection = why_not_attention(node, self.uses)
        return objection and f"this softmax cannot be fused with its product: {objection}"

    def _is_costly(self, node: Node) -> bool:
        return self.estimates[node].cost > COSTLY or self.estimates[node].accumulates

    def _reorders_an_accumulation(self, node: Node) -> bool:
        """Tell whether the node reshapes a transpose of an accumulated value, and nothing else reads the transpose.

        Storing the value through both views then saves the reader a gather.
        """
        return self.estimates[node].accumulates and is_reshaped_transpose(node) and self.uses[node.operands[0]] == 1

    def _is_worth_recomputing(self, node: Node, demands: list[Demand]) -> bool:
        """Tell whether a costly node is so much larger than its sources, as an outer product is, that it is fused."""
        estimate = self.estimates[node]
        return (
            named_rank(self.names[node]) > estimate.source_rank
            and len(demands) * estimate.cost <= RECOMPUTE_COST_WITHOUT_READS
            and not any(_is_full(demand.group) for demand in demands)
        )

    def _would_bind_too_many_totals(self, node: Node, demands: list[Demand]) -> bool:
        return self._combines_totals(node) and any(demand.group.totals_combined >= MAX_TOTALS for demand in demands)

    def _combines_totals(self, node: Node) -> bool:
        """Tell whether the node combines accumulated scalars, as a step of the norm of a model's gradients does.

        Each such total is one more array for the kernel to bind.
        """
        if node.ndim or not isinstance(node.operation, ir.Elementwise):
            return False
        return sum(self.estimates[operand].accumulates for operand in node.operands) > 1

    # Which kernel stores it.

    def _store(self, node: Node, demands: list[Demand], reason: str) -> None:
        """Make the node an output of the first kernel that reads it, or of a sibling that runs sooner, or of a new one.

        The reason is kept only for a new kernel, together with why each kernel that was tried refused the node.
        """
        refusals: dict[Group, str] = {}
        for group, point in self._places_to_store(node, demands):
            if (refusal := self._try_add_output(group, node, point)) is None:
                return
            refusals[group] = refusal
        self._start(node, reason).refusals = refusals

    def _places_to_store(self, node: Node, demands: list[Demand]) -> Iterator[tuple[Group, Point]]:
        """Yield the kernels that might store the node, best first, each with the loops that it has for the node."""
        first_reader = max([self.overwritten_in.get(node, -1), *(demand.group.number for demand in demands)])
        in_first_reader = [demand for demand in demands if demand.group.number == first_reader]
        if len(in_first_reader) == 1:
            ((group, point, feeds_product),) = in_first_reader
            if not feeds_product:
                yield group, point
        estimate = self.estimates[node]
        is_epilogue = estimate.has_product and estimate.kept_names is None and not estimate.row_scores
        if is_epilogue:
            return  # It starts the kernel that its product will shape.
        for group in self._siblings(first_reader):
            found = group.find_loops(self.names[node], node.shape, list(range(len(group.loops))))
            if found is not None and not self._is_unrelated_update(group, node):
                yield group, found

    def _siblings(self, first_reader: int) -> Iterator[Group]:
        """Return the latest few groups that run before the one with this number."""
        sooner = itertools.takewhile(lambda group: group.number > first_reader, reversed(self.groups))
        shared = (group for group in sooner if group.reason not in _ISOLATED_MARKS.values())
        return itertools.islice(shared, SIBLINGS_TRIED)

    def _is_unrelated_update(self, group: Group, node: Node) -> bool:
        """Tell whether the node is an update, and the group reads none of the arrays that are its operands.

        Such updates stay apart, so that each can run as soon as its array has been read for the last time.
        """
        if node not in self.updates:
            return False
        arrays = [operand for operand in node.operands if operand.ndim]
        return not any(demand.group is group for array in arrays for demand in self.demands.on(array))

    def _try_add_output(self, group: Group, node: Node, point: Point) -> str | None:
        """Make the node one more output of the group and return None, or return why that is illegal or unwise."""
        loops = group.covering_loops(point, node.shape)
        if loops is None:
            return "its loops do not visit each element once"
        if not group.takes_outputs:
            return "it must stand alone"
        if _is_full(group):
            return "it is full"
        if node not in self.required and any(output.node in self.updates for output in group.outputs):
            return "it updates an array, and the other readers would have to wait for that"
        if refusal := self._try_fit_accumulations(group, node, point, loops):
            return refusal
        group.outputs.append(Output(node, node, node, point))
        self._compute(node, Demand(group, point))
        return None

    def _try_fit_accumulations(self, group: Group, node: Node, point: Point, loops: frozenset[int]) -> str | None:
        """Return why the group cannot store the node at these loops, or does not suit the accumulations that it reads.

        If there is no such reason, this gives the group the loops or the form that the node needs.
        """
        estimate, operation, scores = self.estimates[node], node.operation, group.scores
        if scores and scores == (estimate.row_scores, point[: len(scores.row_point)]):
            # The node reads the peak or the mass of the kernel's own scores. An empty loop would skip its store.
            is_per_row = loops == frozenset(scores.row_point) - {None} and all(loop.length for loop in group.loops)
            if not is_per_row:
                return "it can store only one such value for each query"
            return group.try_accumulate(node, point, self.names) if isinstance(operation, ir.Attention) else None
        if estimate.kept_names is None:
            is_form_taken = group.form is not Form.MAP or group.expected_kept_names is not None
            if estimate.has_product and is_form_taken:
                return "it has no room for a product"
            if not group.can_store_at(loops):
                return _NO_PLACE
            return group.try_accumulate(node, point, self.names) if isinstance(operation, ir.Accumulation) else None
        if group.form is Form.MATMUL:
            return "it is a matmul kernel, which has no room for a reduction"
        if group.expected_kept_names not in (None, estimate.kept_names):
            return "it reduces over other axes"
        if isinstance(operation, ir.Reduce):
            return group.try_accumulate(node, point, self.names)
        # A value for each row, such as a mean, makes a map into a reduction before its sum is visited.
        if group.form is Form.MAP and loops and estimate.kept_names == name_set(self.names[node]):
            swept = group.other_loops(loops)
            if swept:
                group.become_reduction(loops, swept)
        return None if group.can_store_at(loops) else _NO_PLACE

    # Making and filling groups.

    def _start(self, node: Node, reason: str) -> Group:
        """Start a kernel that stores the node."""
        target, value = _move_views_to_store(node)
        group, point = self._new_group(value, reason)
        group.outputs.append(Output(node, target, value, point))
        if value is not node:
            self.demands.add(value, group, point)
            return group
        if isinstance(node.operation, ir.Accumulation):
            group.try_accumulate(node, point, self.names)  # a new group has the node's own loops, so it cannot refuse
        self._compute(node, Demand(group, point))
        return group

    def _start_alone(self, node: Node, reason: str) -> None:
        """Start a kernel that stores the node and nothing else."""
        self._start(node, reason).takes_outputs = False

    def _start_scatter(self, node: Node, scatter: ir.Scatter, reason: str) -> None:
        """Start a kernel that loops over a scatter's value, and writes it through the scatter's views."""
        base, value, *indices = node.operands
        group, point = self._new_group(value, reason)
        group.takes_outputs = False
        self.overwritten_in[base] = group.number
        target = indexing.read(node, indexing.Subscript(scatter.path, tuple(indices)))
        group.outputs.append(Output(node, target, value, point))
        self.demands.add(value, group, point)
        if isinstance(target.operation, ir.Gather):
            axes = axis_map(target)
            index_loops = [point[axis] for axis in axes.axes_missing_from(0)]
            group.form, group.swept = Form.SCATTER, [loop for loop in index_loops if loop is not None]
            for number, index in enumerate(indices, 1):
                index_point = axes.index_operand(number, point, None)
                self.demands.add(index, group, index_point)
                # No two turns of a loop that an index counts along can meet, so that loop needs no order.
                axis = _counted_axis(index)
                loop = None if axis is None else index_point[axis]
                if axis is not None and loop in group.swept and group.loops[loop].length == index.shape[axis]:
                    group.swept.remove(loop)

    def _try_join_later_write(self, node: Node, scatter: ir.Scatter) -> bool:
        """Have a write into a slice made by the kernel that next writes into the array, and tell whether it could.

        The slices must lie apart and line up, as the gradients of a cell's gates do. Then they share their work.
        """
        if node not in self.overwritten_in or self.uses[node] > 1 or node in self.results or node.dtype.is_narrow:
            return False
        group, value = self.groups[self.overwritten_in[node]], node.operands[1]
        first = group.outputs[0]
        lines_up = self.names[value] == self.names[first.value] and value.shape == first.value.shape
        has_room = len(group.outputs) < MAX_JOINED_WRITES and not (self.estimates[value].has_product or _is_full(group))
        if not (lines_up and has_room and all(_are_apart(node, output.node) for output in group.outputs)):
            return False
        self.overwritten_in[node.operands[0]] = group.number
        group.outputs.append(
            Output(node, indexing.read(node, indexing.Subscript(scatter.path, ())), value, first.point)
        )
        self.demands.add(value, group, first.point)
        return True

    def _start_recurrence(self, node: Node, recurrence: ir.Recurrence) -> None:
        """Start the kernel that stores every output of a recurrence."""
        group, point = self._new_group(node, "it is a recurrence, which stores its own outputs")
        group.form, group.trailing_loops, group.takes_outputs = Form.RECURRENCE, point[:1], False
        group.swept = [node.ndim - 1] if recurrence.has_sums else []
        group.evaluations += len(recurrence.body.nodes)
        for stored, output in self.recurrence_stores.items():
            if output.operands[0] is node:
                assert isinstance(output.operation, ir.RecurrenceOutput)
                group.outputs.append(Output(stored, *_move_views_to_store(stored), output.operation.axes))
        self._compute(node, Demand(group, point))

    def _new_group(self, domain: Node, reason: str) -> tuple[Group, Point]:
        """Return a new group with a loop for each axis of `domain`, and the point that those loops make."""
        group = Group(len(self.groups), reason, expected_kept_names=self.estimates[domain].kept_names)
        self.groups.append(group)
        return group, group.add_loops(self.names[domain], domain.shape)

    def _compute(self, node: Node, demand: Demand) -> None:
        """Compute the node in the kernel that demands it, which then demands the node's operands."""
        group = demand.group
        group.members.add(node)
        group.totals_combined += self._combines_totals(node)
        group.evaluations += _evaluations_of(node)
        if node.operands:
            self.demands.add_operands(node, demand)


def _stored_by_recurrences(
    order: Sequence[Node], results: Container[Node], uses: Mapping[Node, int]
) -> dict[Node, Node]:
    """Map what each `RecurrenceOutput` is stored as to that output. It is itself, or a view that alone reads it."""
    stored: dict[Node, Node] = {}
    for node in order:
        if isinstance(node.operation, ir.RecurrenceOutput):
            stored[node] = node
        elif isinstance(node.operation, ir.Reshape | ir.Rearrange):
            (source,) = node.operands
            if source in stored and uses[source] == 1 and source not in results:
                stored[node] = stored.pop(source)
    return stored


def _are_apart(first: Node, second: Node) -> bool:
    """Tell whether two scatters each write through one slice, and those have no element in common."""
    match first.operation, second.operation:
        case ir.Scatter([ir.Slice(parts)]), ir.Scatter([ir.Slice(others)]):
            return any(map(_are_runs_apart, parts, others))
    return False


def _are_runs_apart(first: tuple[int, int, int] | int | None, second: tuple[int, int, int] | int | None) -> bool:
    match first, second:
        case (start, 1, count), (other_start, 1, other_count):
            return start + count <= other_start or other_start + other_count <= start
        case int(), int():
            return first != second
    return False


def _evaluations_of(node: Node) -> int:
    if isinstance(node.operation, ir.Reshape):
        return RESHAPE_EVALUATIONS
    if node.dtype.is_complex:  # Its formula is about one real op for each part, and one more for each costly function.
        return 2 + own_cost(node) // COSTLY
    return 1


def _is_for_matrices(demand: Demand) -> bool:
    """Tell whether the demand is for an operand of a product of two matrices, and not of one with a vector."""
    return demand.feeds_product and demand.group.form is Form.MATMUL and None not in demand.group.trailing_loops


def _is_full(group: Group) -> bool:
    return group.evaluations > MAX_EVALUATIONS


def _counted_axis(index: Node) -> int | None:
    """Return the axis along which the indices are 0, 1, 2 and so on, if they are `arange` with other axes of one."""
    match index.operation:
        case ir.Iota():
            return 0
        case ir.Cast(dtype) if dtype is INT64:
            return _counted_axis(index.operands[0])
        case ir.Rearrange(axes):
            axis = _counted_axis(index.operands[0])
            return axes.index(axis) if axis is not None and axis in axes else None
    return None


def _move_views_to_store(node: Node) -> tuple[Node, Node]:
    """Return a view of the node and the value to write to it, such that this stores the node.

    A reshape or a transpose of a value is stored by writing the value through the inverse views.
    """
    target = value = node
    while isinstance(value.operation, ir.Reshape | ir.Rearrange):
        view, (source,) = value.operation, value.operands
        if isinstance(view, ir.Rearrange):
            target = make(ir.Rearrange(view.inverse(source.ndim)), target)
        else:
            target = make(ir.Reshape(source.shape), target)
        value = source
    return target, value
