"""The passes that turn a graph into launches, and the IR that passes between them.

Each is a short composition of steps from `fusion/`, `lowering/` and `memory/`. Two of them iterate, because they can
judge a graph only by the kernels that it gives: `rewrite_large_stores` and `remove_hazards`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, leaf_identity
from exprc.ir.graph.origins import Origins, tracked
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Bound, Call, Plan
from exprc.passes.axis_names import Names, name_axes
from exprc.passes.fusion.groups import Group
from exprc.passes.fusion.partition import partition
from exprc.passes.lowering.lower import Lowered, Placement, lower
from exprc.passes.memory.arena import pack_temporaries
from exprc.passes.memory.checks import bounds_for_host, check_buffers
from exprc.passes.memory.hazards import copies_against_hazards
from exprc.passes.memory.ordering import readers_first, running_order
from exprc.passes.memory.storage import assign_memory, separate_owners, temporary_sizes
from exprc.passes.rewrites.joins import write_joins_in_pieces
from exprc.passes.rewrites.pairwise_tables import compute_tables_in_strips
from exprc.support.symbolic import has_sizes

# One round may not be enough: a strip of one table may need all of a reduction of another, and a piece may be a join.
MAX_SIZE_REWRITES = 3

_UNSET = ir.Mark("unset")


class ArgumentNumbers:
    """Gives each leaf its number among a plan's arguments. A scalar that a pass has made is numbered after those."""

    def __init__(self, leaves: Sequence[Node]) -> None:
        self._numbers = {leaf_identity(leaf): number for number, leaf in enumerate(leaves)}
        self._argument_count = len(leaves)
        self.constants: list[float] = []  # These are the values of the scalars that the passes have made.

    def of(self, leaf: Node) -> int:
        identity = leaf_identity(leaf)
        if identity not in self._numbers:
            self._numbers[identity] = self._argument_count + len(self.constants)
            self.constants.append(leaf.value)
        return self._numbers[identity]


class FusedGraph(NamedTuple):
    """A FusedGraph is a graph that has been cut into groups, each of which becomes one kernel."""

    results: list[Node]
    order: list[Node]  # This holds every node, in running order.
    names: dict[Node, Names]
    groups: list[Group]
    size_rewrites_left: int = 0  # This many rounds of `rewrite_large_stores` are still allowed.


class LoweredGraph(NamedTuple):
    """A LoweredGraph has memory for each input and stored node of a fused graph, and a launch for each group."""

    fused: FusedGraph
    memory: dict[Node, Placement]
    launches: list[Lowered]


def fuse(results: list[Node], call: Call, numbers: ArgumentNumbers) -> FusedGraph:
    """Cut a simplified graph into groups. First it gets a `Copy` wherever two values would claim the same memory."""
    order = running_order(results, call)
    separated = separate_owners(results, order, call, numbers.of)
    if separated != results:
        results, order = separated, running_order(separated, call)
    names = name_axes(order)
    read = {numbers.of(node) for node in order if node.typed.is_input}
    updates = {result for result, destination in zip(results, call.destinations, strict=True) if destination in read}
    return FusedGraph(results, order, names, partition(order, results, names, updates))


def rewrite_large_stores(
    fused: FusedGraph, call: Call, numbers: ArgumentNumbers, rounds: int = MAX_SIZE_REWRITES
) -> FusedGraph:
    """Rewrite the large tables and joins that these groups would store, and fuse the graph again.

    The new groups may store others, so this repeats. It ends when nothing is left to rewrite, or after `rounds` rounds.
    """
    for rounds_left in range(rounds, 0, -1):
        stored = [output.node for group in fused.groups for output in group.outputs]
        rewritten = compute_tables_in_strips(fused.results, fused.order, stored)
        rewritten = rewritten or write_joins_in_pieces(fused.results, fused.order, stored)
        if not rewritten:
            return fused._replace(size_rewrites_left=rounds_left)
        fused = fuse(rewritten, call, numbers)
    return fused


def lower_groups(fused: FusedGraph, call: Call, numbers: ArgumentNumbers) -> LoweredGraph:
    """Assign memory on the assumption that every write can be made in place, and turn each group into a launch."""
    memory = assign_memory(fused.results, fused.order, fused.groups, call, numbers.of)
    launches = [lower(group, fused.names, memory, numbers.of) for group in fused.groups]
    if origins := tracked.get():
        launches = [_with_lines(each, group, origins) for each, group in zip(launches, fused.groups, strict=True)]
    return LoweredGraph(fused, memory, launches if call.overlaps else readers_first(launches, memory))


def _with_lines(lowered: Lowered, group: Group, origins: Origins) -> Lowered:
    """Give a launch the lines of its nodes. A copy that a pass has added gets those of what it copies."""
    nodes = [*group.members, *(output.node for output in group.outputs)]
    operands = [operand for node in nodes for operand in node.operands]
    recurrences = [node.operation for node in (*nodes, *operands) if isinstance(node.operation, ir.Recurrence)]
    nodes += [node for each in recurrences if group.form is Form.RECURRENCE for node in each.body.nodes]
    return lowered._replace(launch=lowered.launch._replace(lines=origins.of(nodes) or origins.of(operands)))


def remove_hazards(lowered: LoweredGraph, call: Call, numbers: ArgumentNumbers) -> LoweredGraph:
    """Add copies until no write in place spoils a read or comes before a check.

    A copy changes the groups, so the graph is fused and lowered again, and that may show another hazard. This ends
    because every round takes at least one write a step further from the memory that it spoiled, and a write has at
    most two steps to take: a scatter first gets a copy of its value, and then any write gets memory that nothing
    else reads. The copies that a round adds spoil nothing themselves.
    """
    while safer := copies_against_hazards(lowered.fused.results, lowered.launches, lowered.memory, call):
        fused = rewrite_large_stores(fuse(safer, call, numbers), call, numbers, lowered.fused.size_rewrites_left)
        lowered = lower_groups(fused, call, numbers)
    return lowered


def drop_unset_stores(lowered: LoweredGraph) -> tuple[Launch, ...]:
    """Return the launches, without those that only fill an array whose every element is overwritten before a read."""
    return tuple(
        [each.launch for each in lowered.launches if any(write.node.operation != _UNSET for write in each.writes)]
    )


def build_plan(
    launches: tuple[Launch, ...], lowered: LoweredGraph, bounds: Sequence[Bound], call: Call, numbers: ArgumentNumbers
) -> Plan:
    """Pack the temporaries of the launches, which must be in their final order, and return a plan without any array."""
    results, memory = lowered.fused.results, lowered.memory
    sizes = temporary_sizes(memory)
    # Which temporary fits which gap changes from size to size, so a sized plan is packed for each.
    offsets, arena_bytes = ((), 0) if has_sizes(sizes) else pack_temporaries(launches, sizes)
    host_bounds = bounds_for_host(bounds, numbers.of)  # This may add constants, so it comes before they are read.
    written = {number for number in call.destinations if number is not None}
    read = {numbers.of(node) for node in memory if node.typed.is_input}
    return Plan(
        call=call,
        constants=tuple(numbers.constants),
        results=tuple([memory[node].layout for node in results if memory[node].buffer.space == "result"]),
        temporary_bytes=sizes,
        temporaries=offsets,
        arena_bytes=arena_bytes,
        launches=launches,
        bounds=host_bounds,
        checks=check_buffers(results, memory),
        replaced=frozenset(written - read),
    )
