"""Finds the writes in place that come too early, and adds the copies that make them safe.

A *hazard* is a write that overtakes a read of the same memory, so that the read would see the wrong version. A write
to an argument before the plan's checks have passed is one too, because a fault must leave the arguments as they were.
"""

import bisect
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Buffer
from exprc.ir.program import Call
from exprc.passes.lowering.lower import Lowered, NodeAccess, Placement
from exprc.passes.memory.checks import check_buffers, needed_for_checks
from exprc.passes.memory.storage import SCATTER_BASE, SCATTER_VALUE, with_copied_operands


class _Hazard(NamedTuple):
    writer: Node  # This is the node whose write overtakes a read.
    is_in_one_launch: bool


def copies_against_hazards(
    results: list[Node], launches: Sequence[Lowered], memory: dict[Node, Placement], call: Call
) -> list[Node] | None:
    """Return the results with copies that take away the hazards in these launches, or None if they have none."""
    copied_operands: dict[Node, int] = {}
    staged: set[int] = set()
    for writer, is_in_one_launch in _hazards(launches, memory, call):
        buffer = memory[writer].buffer
        may_copy_value = isinstance(writer.operation, ir.Scatter) and not isinstance(
            writer.operands[SCATTER_VALUE].operation, ir.Copy
        )
        if is_in_one_launch and may_copy_value:
            copied_operands.setdefault(writer, SCATTER_VALUE)  # The value is usually far smaller than the base.
        elif buffer.space == "argument":
            staged.add(buffer.number)
        else:
            copied_operands[writer] = SCATTER_BASE
    if copied_operands or staged:
        return _written_last(with_copied_operands(results, copied_operands), staged, call)
    early = _written_before_checks(results, launches, memory)
    return _written_last(results, early, call) if early else None


def _written_last(results: Sequence[Node], staged: Container[int], call: Call) -> list[Node]:
    """Store the results for the destinations in `staged` elsewhere first, and copy them to their places at the end."""

    def through_temporary(result: Node) -> Node:
        is_stored_anyway = isinstance(result.operation, ir.Copy | ir.Scatter)
        return make(ir.Copy(), result if is_stored_anyway else make(ir.Copy(), result))

    return [
        through_temporary(result) if destination in staged else result
        for result, destination in zip(results, call.destinations, strict=True)
    ]


def _written_before_checks(
    results: Sequence[Node], launches: Sequence[Lowered], memory: dict[Node, Placement]
) -> set[int]:
    """Return the destinations that would change before the checks are done, as when indices come from a new value."""
    checks = check_buffers(results, memory)
    if not checks:
        return set()
    plain = [lowered.launch for lowered in launches]
    first = [plain[number] for number in needed_for_checks(plain, checks)]
    written = [launch.buffers[slot] for launch in first for slot in launch.kernel.stored]
    return {buffer.number for buffer in written if buffer.space == "argument"}


def _hazards(launches: Sequence[Lowered], memory: dict[Node, Placement], call: Call) -> Iterator[_Hazard]:
    """Compare each read with the first write to its memory after the one that made the value."""
    written_at: dict[Node, int] = {}
    writes: dict[Buffer, list[tuple[int, NodeAccess]]] = defaultdict(list)
    for time, lowered in enumerate(launches):
        for write in lowered.writes:
            written_at[write.node] = time
            writes[memory[write.node].buffer].append((time, write))
    # For each argument, these are the destinations that overlap it, with the bytes from their start to its own.
    overlapping: dict[Buffer, list[tuple[Buffer, int]]] = defaultdict(list)
    for (destination, other), distance in call.overlaps.items():
        overlapping[Buffer("argument", other)].append((Buffer("argument", destination), distance))
    for time, lowered in enumerate(launches):
        for read in lowered.reads:
            own, made_at = memory[read.node].buffer, written_at.get(read.node, -1)
            aliases = overlapping[own] if read.node.typed.is_input else []
            for buffer, distance in [(own, 0), *aliases]:
                next_write = bisect.bisect_right(writes[buffer], made_at, key=lambda pair: pair[0])
                if next_write == len(writes[buffer]):
                    continue
                write_time, write = writes[buffer][next_write]
                if write_time < time:
                    yield _Hazard(write.node, is_in_one_launch=False)
                elif write_time == time and not _is_in_step(lowered, read, write, distance, memory):
                    yield _Hazard(write.node, is_in_one_launch=True)


def _is_in_step(
    lowered: Lowered, read: NodeAccess, write: NodeAccess, distance: int, memory: dict[Node, Placement]
) -> bool:
    """Return whether each point of the launch reads just the element that it then writes."""
    kernel = lowered.launch.kernel
    is_swept = [kernel.swept[store.address] for store in kernel.stores]
    if kernel.form is Form.REDUCE and any(is_swept) and not is_swept[lowered.writes.index(write)]:
        return False  # A row's result may be written while another part of the row is still to come.
    if kernel.form in (Form.ATTENTION, Form.SCAN, Form.RECURRENCE):
        return False  # A row may be computed more than once, or in chunks.
    if kernel.form is Form.SCATTER:
        return False  # Indices may repeat, even along an axis of length 1, where they move no address.
    size = memory[read.node].layout.dtype.size
    has_same_size = size == memory[write.node].layout.dtype.size
    has_same_start = distance + size * read.element.offset == size * write.element.offset
    has_computed_index = any(read.element.terms.values()) or any(write.element.terms.values())
    return has_same_size and has_same_start and _strides(read) == _strides(write) and not has_computed_index


def _strides(access: NodeAccess) -> dict[int, int]:
    """Return the stride along each loop that moves the access."""
    return {loop: stride for loop, stride in access.element.loops.items() if stride}
