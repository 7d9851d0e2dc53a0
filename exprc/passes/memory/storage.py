"""Decides which memory each stored node lives in, and keeps writes in place from spoiling reads.

The graph has no mutation: a scatter is a new version of its base. We first assume that every version can
take over its base's memory and that every result can go straight to its destination. Where the lowered
launches then show a read that would see the wrong version, a `Copy` goes in and planning starts again.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Buffer
from exprc.ir.program import Call, Layout
from exprc.passes.fusion.groups import Group
from exprc.passes.lowering.lower import Access, Lowered, Memory
from exprc.passes.memory.arena import ordered
from exprc.passes.memory.checks import CHECK

ArgumentOf = Callable[[Node], int]

_AVERAGE, _LOG_MASS = ir.Attention("average"), ir.Attention("log_mass")


def _copy(node: Node) -> Node:
    return make(ir.Copy(), node)


def _is_stored_anyway(node: Node) -> bool:
    return isinstance(node.operation, ir.Copy | ir.Scatter)


def separate_owners(results: list[Node], order: Sequence[Node], call: Call, argument_of: ArgumentOf) -> list[Node]:
    """Guarantees that no node's memory is claimed twice, and an input's only for writing back into it."""
    claims: dict[Node, int | None] = {}  # the destination that the node's memory is

    def claim(node: Node, destination: int | None) -> bool:
        if node in claims or (node.typed.is_input and argument_of(node) != destination):
            return False
        claims[node] = destination
        return True

    owns = [not x.typed.is_input and claim(x, to) for x, to in zip(results, call.destinations, strict=True)]
    scatters = [node for node in reversed(order) if isinstance(node.operation, ir.Scatter)]
    detached = {node for node in scatters if not claim(node.operands[0], claims.get(node))}
    results = _with_copies(results, dict.fromkeys(detached, 0)) if detached else results
    return [result if owner else _copy(result) for result, owner in zip(results, owns, strict=True)]


def _with_copies(results: list[Node], operand_numbers: dict[Node, int]) -> list[Node]:
    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        copied = operand_numbers.get(node)
        return with_operands(node, tuple([_copy(x) if k == copied else x for k, x in enumerate(operands)]))

    return rewrite(results, replace)


def running_order(results: Sequence[Node], call: Call) -> list[Node]:
    """A topological order that overwrites late, and ends with the largest results, which smaller ones can join."""

    def is_staged(node: Node) -> bool:
        return isinstance(node.operation, ir.Copy) and _is_stored_anyway(node.operands[0])

    ranked = sorted(
        zip(results, call.destinations, strict=True),
        key=lambda pair: (isinstance(pair[0].operation, ir.Scatter), pair[0].ndim, pair[1] is not None),
    )
    first = [node.operands[0] if is_staged(node) else node for node, _ in ranked]
    order = topological([*first, *filter(is_staged, results)])
    if sum(destination is not None for destination in call.destinations) > 1:  # such as every weight of a model
        order = topological([*(node for node in order if isinstance(node.operation, ir.Accumulation)), *order])
    return _with_folds_together(order)


def _with_folds_together(order: list[Node]) -> list[Node]:
    """A log-sum-exp that a backward pass reads much later, or sooner, still comes from the kernel of its softmax."""
    per_row: dict[Node, list[Node]] = defaultdict(list)
    for node in order:
        if isinstance(node.operation, ir.Attention) and node.operation.is_per_row:
            per_row[node.operands[0]].append(node)
    averages = {node.operands[0]: node for node in order if node.operation == _AVERAGE}
    if early := {node: averages.get(node.operands[0], node) for node in order if node.operation == _LOG_MASS}:
        order = topological([*(early.get(node, node) for node in order), *order])
    groups = [(*per_row.pop(x.operands[0], ()), x) if isinstance(x.operation, ir.Attention) else (x,) for x in order]
    return list(dict.fromkeys([node for group in groups for node in group]))


def assign_memory(
    results: Sequence[Node], order: Sequence[Node], groups: Sequence[Group], call: Call, argument_of: ArgumentOf
) -> dict[Node, Memory]:
    def argument(number: int) -> Memory:
        layout = call.arguments[number]
        assert isinstance(layout, Layout)
        return Memory(Buffer("argument", number), layout)

    memory = {node: argument(argument_of(node)) for node in order if node.typed.is_input}
    new_results = temporaries = 0
    for node, destination in zip(results, call.destinations, strict=True):
        if node.operation == CHECK:  # nobody reads it, so it is a temporary
            continue
        fresh = Memory(Buffer("result", new_results), Layout(node.dtype, node.shape, dense_strides(node.shape)))
        memory[node] = fresh if destination is None else argument(destination)
        new_results += destination is None
    for node in [output.node for group in reversed(groups) for output in group.outputs]:
        if node not in memory:
            layout = Layout(node.dtype.arithmetic, node.shape, dense_strides(node.shape))
            memory[node] = Memory(Buffer("temporary", temporaries), layout)
            temporaries += 1
        if isinstance(node.operation, ir.Scatter):
            memory[node.operands[0]] = memory[node]
    return memory


def readers_first(launches: list[Lowered], memory: dict[Node, Memory]) -> list[Lowered]:
    """Moves a launch that overwrites an array after the last that reads the old one, unless no order allows that."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    written_at = {write.node: time for time, lowered in enumerate(launches) for write in lowered.writes}
    earlier: list[set[int]] = [set() for _ in launches]
    for node, time in written_at.items():
        earlier[time].update(writers[memory[node].buffer][-1:])
        writers[memory[node].buffer].append(time)
    for time, lowered in enumerate(launches):
        for node in {read.node for read in lowered.reads}:
            made, versions = written_at.get(node, -1), writers[memory[node].buffer]
            earlier[time] |= {made} - {-1}
            for overwriter in versions[bisect.bisect_right(versions, made) :][:1]:
                earlier[overwriter].add(time)
    order = ordered([each - {time} for time, each in enumerate(earlier)], lambda time: True)
    return [launches[time] for time in order] if len(order) == len(launches) else launches


def remove_hazards(
    results: list[Node], launches: Sequence[Lowered], memory: dict[Node, Memory], call: Call
) -> list[Node] | None:
    """The results with copies that take away the hazards in these launches, or None if they have none."""
    copies: dict[Node, int] = {}
    staged: set[int] = set()
    for writer, same_launch in _hazards(launches, memory, call):
        space, number = memory[writer].buffer
        is_scatter = isinstance(writer.operation, ir.Scatter)
        if is_scatter and same_launch and not isinstance(writer.operands[1].operation, ir.Copy):
            copies.setdefault(writer, 1)  # the value is usually far smaller than the base
        elif space == "argument":
            staged.add(number)
        else:
            copies[writer] = 0
    return written_last(_with_copies(results, copies), staged, call) if copies or staged else None


def written_last(results: Sequence[Node], staged: Container[int], call: Call) -> list[Node]:
    """The results for the destinations in `staged` are stored elsewhere first, and then copied there."""
    return [
        _copy(result if _is_stored_anyway(result) else _copy(result)) if destination in staged else result
        for result, destination in zip(results, call.destinations, strict=True)
    ]


def _hazards(launches: Sequence[Lowered], memory: dict[Node, Memory], call: Call) -> list[tuple[Node, bool]]:
    """Each node whose writing overtakes a read, and whether the read is in the same launch."""
    written_at: dict[Node, int] = {}
    writes: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    for time, lowered in enumerate(launches):
        for write in lowered.writes:
            written_at[write.node] = time
            writes[memory[write.node].buffer].append((time, write))
    shared: dict[Buffer, list[tuple[Buffer, int]]] = defaultdict(list)
    for (destination, other), distance in call.overlaps.items():
        shared[Buffer("argument", other)].append((Buffer("argument", destination), distance))
    found = []
    for time, lowered in enumerate(launches):
        for read in lowered.reads:
            own = memory[read.node].buffer
            for buffer, distance in [(own, 0), *shared[own] * read.node.typed.is_input]:
                later = bisect.bisect_right(writes[buffer], written_at.get(read.node, -1), key=lambda pair: pair[0])
                for write_time, write in writes[buffer][later : later + 1]:
                    if write_time < time or (
                        write_time == time and not _in_step(lowered, read, write, distance, memory)
                    ):
                        found.append((write.node, write_time == time))
    return found


def _in_step(lowered: Lowered, read: Access, write: Access, distance: int, memory: dict[Node, Memory]) -> bool:
    """Whether each point of the launch reads just the element that it then writes."""
    kernel = lowered.launch.kernel
    swept = [kernel.swept[store.address] for store in kernel.stores]
    if kernel.form is Form.REDUCE and any(swept) and not swept[lowered.writes.index(write)]:
        return False  # a row's result may be written while another part of the row is still to come
    if kernel.form in (Form.ATTENTION, Form.SCAN):
        return False  # a row may be computed more than once, or in chunks
    if kernel.form is Form.SCATTER:
        return False  # indices may repeat, even along an axis of length 1, where they move no address
    size = memory[read.node].layout.dtype.size
    loops = [{loop: stride for loop, stride in x.element.loops.items() if stride} for x in (read, write)]
    return (
        size == memory[write.node].layout.dtype.size
        and loops[0] == loops[1]
        and distance + size * read.element.offset == size * write.element.offset
        and not any([*read.element.terms.values(), *write.element.terms.values()])
    )
