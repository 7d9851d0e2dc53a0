"""Cuts a graph that has loops, branches or calls to the host into a program, whose blocks are planned one by one.

Before each such node, a block stores what that node reads. A body is cut in the same way, with leaves that stand for
the program's slots as its arguments. A trip's rows are gathers and scatters at the counter, which kernels turn into
offsets.

A trip changes its carries only in its last block, which checks its indices first. So a trip that fails, or that is
interrupted in an inner loop, leaves the carries of the whole trips before it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir import program
from exprc.ir.builders.control_flow import free_nodes, output_types
from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, cast, scalar, typed_input
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import substituted
from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.graph.nodes import Node, leaf_identity, make, rewrite, topological, with_operands
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.program import Block, Call, Layout, Plan, Program, Step

Planner: TypeAlias = Callable[[Sequence[Node], Sequence[Node], Call], Plan]
GraphPasses: TypeAlias = Callable[[Sequence[Node]], list[Node]]

_ROW = ir.Gather(0, in_range=True)


def has_control_flow(roots: Sequence[Node]) -> bool:
    return any(isinstance(node.operation, ir.Output) for node in topological(roots))


def cut_into_blocks(
    roots: Sequence[Node], leaves: Sequence[Node], call: Call, plan: Planner, run_graph_passes: GraphPasses
) -> Program:
    """Return the program for a graph that has been through the graph passes. `leaves[i]` is argument i."""
    cutter = _Cutter(call, plan, run_graph_passes)
    slots = {leaf_identity(leaf): Node(leaf.typed, (), _Slot(number)) for number, leaf in enumerate(leaves)}
    graph = rewrite(roots, lambda node, operands: slots.get(leaf_identity(node)) or with_operands(node, operands))
    steps: list[Step] = []
    graph = cutter.run_control_flow(graph, steps)

    results, remaining, targets = [], [], []
    for root, destination in zip(graph, call.destinations, strict=True):
        slot = _slot_of(root)
        if destination is None and slot is not None and cutter.can_be_returned(slot) and slot not in results:
            results.append(slot)
            continue
        remaining.append(root)
        if destination is None:
            results.append(cutter.new_array(root.shape, root.dtype).value.number)
            targets.append(_Target(results[-1]))
        else:
            targets.append(_Target(destination, slots[leaf_identity(leaves[destination])]))
    cutter.add_block(remaining, targets, steps)
    return Program(call, tuple(cutter.slots), tuple(steps), tuple(results))


class _Slot:
    """This is the value of the leaf that stands for a slot."""

    def __init__(self, number: int) -> None:
        self.number = number


def _slot_of(node: Node) -> int | None:
    return node.value.number if type(node.value) is _Slot else None


class _Target(NamedTuple):
    """A Target is the slot that a value goes to. It has a leaf if it holds a value already, which is overwritten."""

    slot: int
    leaf: Node | None = None


class _Cutter:
    """A cutter holds the slots of one program, and its methods append steps to the list that they are given."""

    def __init__(self, call: Call, plan: Planner, run_graph_passes: GraphPasses) -> None:
        self._call = call
        self._plan = plan
        self._run_graph_passes = run_graph_passes
        self.slots = list(call.arguments)
        self._spares: dict[int, int] = {}  # Each of these carries has a second slot, and the two take turns.

    def new_array(self, shape: Shape, dtype: DType) -> Node:
        self.slots.append(Layout(dtype, shape, dense_strides(shape)))
        return Node(typed_input(shape, dtype), (), _Slot(len(self.slots) - 1))

    def can_be_returned(self, slot: int) -> bool:
        """Return whether the slot is an array of the program's own that keeps its memory."""
        is_array = isinstance(self.slots[slot], Layout)
        return is_array and slot >= len(self._call.arguments) and slot not in self._spares

    # Blocks

    def add_block(self, roots: Sequence[Node], targets: Sequence[_Target], steps: list[Step]) -> None:
        """Plan a graph without control flow."""
        if not roots:
            return
        written = [target.leaf for target in targets if target.leaf is not None]
        leaves = [node for node in topological([*roots, *written]) if type(node.value) is _Slot]
        arguments = [leaf.value.number for leaf in leaves]
        destinations = [None if leaf is None else arguments.index(slot) for slot, leaf in targets]
        overlaps = {
            (arguments.index(first), arguments.index(second)): distance
            for (first, second), distance in self._call.overlaps.items()
            if first in arguments and second in arguments and arguments.index(first) in destinations
        }
        call = Call(tuple([self.slots[slot] for slot in arguments]), tuple(destinations), overlaps)
        results = tuple([slot for slot, leaf in targets if leaf is None])
        steps.append(Block(self._plan(roots, leaves, call), tuple(arguments), results, tuple(roots), tuple(leaves)))

    # Control flow

    def run_control_flow(self, roots: Sequence[Node], steps: list[Step]) -> list[Node]:
        """Add the steps for each loop, branch and host call under the roots, and return the graph that is left."""
        graph = list(roots)
        while node := next((x for x in topological(graph) if isinstance(x.operation, ir.Control)), None):
            if isinstance(node.operation, ir.Loop):
                stored, outputs = self._add_loop(node, graph, steps)
            elif isinstance(node.operation, ir.Branch):
                outputs = [self.new_array(*type) for type in output_types(node.operation)]
                stored = self._add_branch(node, graph, outputs, steps, are_carries=False)
            else:
                stored, outputs = self._add_host_call(node, graph, steps)
            for reader in topological(graph):
                if isinstance(reader.operation, ir.Output) and reader.operands[0] is node:
                    stored[reader] = outputs[reader.operation.number]
            graph = substituted(graph, stored)
        return graph

    def _store_operands(
        self, control: Node, graph: Sequence[Node], own: Sequence[Node], shared: Sequence[Node], steps: list[Step]
    ) -> tuple[list[Node], list[Node], dict[Node, Node]]:
        """Add the block before a node of control flow, which stores that node's operands.

        Each of `own` gets a slot that nothing else reads. Each of `shared` gets one unless it is a leaf. Return what
        stands for those two lists, and for every node that the rest of the graph can now read instead of computing it.
        """
        order = topological([*own, *shared])
        recurrences = {node for node in order if isinstance(node.operation, ir.Recurrence)}
        order += [node for node in topological(graph, without=order) if not recurrences.isdisjoint(node.operands)]
        free = free_nodes(order)
        later = topological(graph, without=[*order, control])
        wanted = [*graph, *(operand for node in later for operand in node.operands)]
        kept = _stored_below([*shared, *filter(set(order).__contains__, wanted)], free)
        arrays = [self.new_array(node.shape, node.dtype) for node in (*own, *kept)]
        roots = [cast(node, node.dtype) if node.type.weak else node for node in (*own, *kept)]
        self.add_block(roots, [_Target(array.value.number) for array in arrays], steps)
        stored = dict(zip(kept, arrays[len(own) :], strict=True))
        return arrays[: len(own)], substituted(shared, stored), stored

    def _add_host_call(
        self, node: Node, graph: Sequence[Node], steps: list[Step]
    ) -> tuple[dict[Node, Node], list[Node]]:
        assert isinstance(node.operation, ir.HostCall)
        computed = [operand for operand in node.operands if not operand.typed.is_input]
        arrays, _, stored = self._store_operands(node, graph, computed, (), steps)
        remaining = iter(arrays)
        arguments = [(operand if operand.typed.is_input else next(remaining)).value.number for operand in node.operands]
        outputs = [self.new_array(*type) for type in node.operation.results]
        steps.append(program.Host(node.operation, tuple(arguments), tuple([x.value.number for x in outputs])))
        return stored | dict(zip(computed, arrays, strict=True)), outputs

    def _add_branch(
        self, node: Node, graph: Sequence[Node], outputs: Sequence[Node], steps: list[Step], are_carries: bool
    ) -> dict[Node, Node]:
        assert isinstance(node.operation, ir.Branch)
        (condition,), arguments, stored = self._store_operands(node, graph, node.operands[:1], node.operands[1:], steps)
        arms = [
            self._steps_of(body(*arguments), outputs, are_carries)
            for body in (node.operation.if_true, node.operation.if_false)
        ]
        steps.append(program.If(condition.value.number, *arms))
        return stored

    def _add_loop(self, node: Node, graph: Sequence[Node], steps: list[Step]) -> tuple[dict[Node, Node], list[Node]]:
        loop = node.operation
        assert isinstance(loop, ir.Loop)
        shared = list(node.operands[loop.carried :])
        counts = [shared.pop()] if loop.length is None else []
        # A loop that may end early leaves rows unwritten, which must not show what the memory held before.
        stacks, may_end_early = output_types(loop)[1 + loop.carried :], loop.stops or loop.resumable
        zeros = [full(shape, scalar(0), dtype) for shape, dtype in stacks if may_end_early]
        unset = [self.new_array(*type) for type in stacks if not may_end_early]
        own = [*node.operands[: loop.carried], *zeros, *counts]
        carries, arguments, stored = self._store_operands(node, graph, own, shared, steps)
        count = carries.pop().value.number if counts else None
        carries += unset

        self.slots.append(INT64)
        trips = Node(scalar(0).typed, (), _Slot(len(self.slots) - 1))
        counter = apply("subtract", (loop.length or 0) - 1, trips) if loop.reverse else trips
        rows = [make(_ROW, array, counter) for array in arguments[: loop.sliced]]
        results = loop.body(counter, *carries[: loop.carried], *rows, *arguments[loop.sliced :])
        for place in range(loop.carried, len(results)):
            results[place] = make(
                ir.Scatter((_ROW,)), carries[place], cast(results[place], carries[place].dtype), counter
            )
        body = self._steps_of(results, carries, are_carries=True) if loop.length != 0 else ()
        stop = carries[0].value.number if loop.stops else None
        unset_slots = tuple([array.value.number for array in unset])
        options = loop.resumable, loop.interruptible
        steps.append(program.Loop(trips.value.number, loop.length, count, stop, *options, body, unset_slots))
        return stored, [cast(trips, INT64), *carries]

    def _steps_of(self, results: Sequence[Node], slots: Sequence[Node], are_carries: bool) -> tuple[Step, ...]:
        """Return the steps of a body, which put its results in these slots."""
        steps: list[Step] = []
        changed = [(result, slot) for result, slot in zip(results, slots, strict=True) if result is not slot]
        graph, slots = [result for result, _ in changed], [slot for _, slot in changed]
        if has_control_flow(graph):
            graph = self._run_graph_passes(graph)
        if _final_branch(graph) is not None:  # Its arms write to the slots themselves.
            before = self.run_control_flow(graph[0].operands[0].operands, steps)
            branch = with_operands(graph[0].operands[0], tuple(before))
            by_number = {_number_of(result): slot for result, slot in zip(graph, slots, strict=True)}
            self._add_branch(branch, (), [by_number[number] for number in range(len(graph))], steps, are_carries)
            return tuple(steps)
        graph = self.run_control_flow(graph, steps)
        if not are_carries:
            self.add_block(graph, [_Target(slot.value.number) for slot in slots], steps)
            return tuple(steps)
        self._update_carries(graph, slots, steps)
        return tuple(steps)

    def _update_carries(self, results: Sequence[Node], carries: Sequence[Node], steps: list[Step]) -> None:
        """Add a trip's last block. A carry that could not be overwritten without a copy takes turns with a spare."""
        order = topological(results)
        targets, swaps = [], []
        for result, carry in zip(results, carries, strict=True):
            slot = carry.value.number
            if _suits_in_place(result, carry, order):
                targets.append(_Target(slot, carry))
                continue
            if slot not in self._spares:
                self._spares[slot] = self.new_array(carry.shape, carry.dtype).value.number
            targets.append(_Target(self._spares[slot]))
            swaps.append(program.Swap(slot, self._spares[slot]))
        self.add_block(results, targets, steps)
        steps += swaps


def _number_of(output: Node) -> int:
    assert isinstance(output.operation, ir.Output)
    return output.operation.number


def _final_branch(results: Sequence[Node]) -> Node | None:
    """Return the branch whose outputs the results are, each of them once, if there is one."""
    if not all(isinstance(result.operation, ir.Output) for result in results):
        return None
    sources = {result.operands[0] for result in results}
    if len(sources) != 1 or not isinstance((source := sources.pop()).operation, ir.Branch):
        return None
    is_each_once = sorted(map(_number_of, results)) == list(range(len(source.operation.if_true.results)))
    return source if is_each_once else None


def _stored_below(nodes: Sequence[Node], free: set[Node]) -> list[Node]:
    """Return the nodes to store so that these are leaves, or cost nothing to compute from leaves."""
    stored, seen, stack = [], set(), list(reversed(nodes))
    while stack:
        node = stack.pop()
        if node in seen or node.value is not None:
            continue
        seen.add(node)
        if node in free or isinstance(node.operation, ir.Mark):
            stack += node.operands
        else:
            stored.append(node)
    return stored


def _suits_in_place(result: Node, carry: Node, order: Sequence[Node]) -> bool:
    """Return whether a carry's next value is a write into it, or each of its elements is read only at its own place."""
    base = result
    while isinstance(base.operation, ir.Scatter):
        base = base.operands[0]
    if base is carry:
        return True
    readers = [node for node in order if carry in node.operands]
    return all(isinstance(node.operation, ir.Pointwise | ir.Reduce) for node in readers)
