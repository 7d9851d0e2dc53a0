"""Chooses the order of nodes and of launches, so that writes in place come late and temporaries die early."""

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, topological
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Call
from exprc.passes.lowering.lower import Lowered, Placement

_AVERAGE, _LOG_MASS = ir.Attention("average"), ir.Attention("log_mass")


def running_order(results: Sequence[Node], call: Call) -> list[Node]:
    """Return a topological order that overwrites late, and ends with the largest results, which smaller ones can join.

    The groups, and so the launches, follow this order.
    """

    def lateness(pair: tuple[Node, int | None]) -> tuple[bool, int, bool]:
        result, destination = pair
        return isinstance(result.operation, ir.Scatter), result.ndim, destination is not None

    ranked = sorted(zip(results, call.destinations, strict=True), key=lateness)
    first = [result.operands[0] if _is_staged(result) else result for result, _ in ranked]
    order = topological([*first, *filter(_is_staged, results)])
    if sum(destination is not None for destination in call.destinations) > 1:
        # With several destinations, such as every weight of a model, all accumulations come before any of the writes.
        order = topological([*(node for node in order if isinstance(node.operation, ir.Accumulation)), *order])
    return _with_attention_parts_together(order)


def _is_staged(result: Node) -> bool:
    """Return whether the result only copies a stored value to its place, which can wait until the very end."""
    return isinstance(result.operation, ir.Copy) and isinstance(result.operands[0].operation, ir.Copy | ir.Scatter)


def _with_attention_parts_together(order: list[Node]) -> list[Node]:
    """Put the `Attention` nodes of the same scores side by side.

    Then a log-sum-exp that a backward pass reads much later, or sooner, still comes from the kernel of its softmax.
    """
    parts = [(node, node.operation) for node in order if isinstance(node.operation, ir.Attention)]
    if not parts:
        return order
    per_row: dict[Node, list[Node]] = defaultdict(list)
    for node, operation in parts:
        if operation.is_per_row:
            per_row[node.operands[0]].append(node)
    averages = {node.operands[0]: node for node, operation in parts if operation == _AVERAGE}
    partners = {node: averages.get(node.operands[0], node) for node, operation in parts if operation == _LOG_MASS}
    if partners:
        order = topological([*(partners.get(node, node) for node in order), *order])
    together: list[Node] = []
    for node in order:
        if isinstance(node.operation, ir.Attention):
            together += per_row.pop(node.operands[0], ())
        together.append(node)
    return list(dict.fromkeys(together))


def readers_first(launches: list[Lowered], memory: dict[Node, Placement]) -> list[Lowered]:
    """Move a launch that overwrites an array after the last one that reads the old elements.

    If no order allows that for all of them, the order stays as it is.
    """
    written_at = {write.node: time for time, lowered in enumerate(launches) for write in lowered.writes}
    write_times: dict[Buffer, list[int]] = defaultdict(list)
    earlier: list[set[int]] = [set() for _ in launches]
    for node, time in written_at.items():
        times = write_times[memory[node].buffer]
        earlier[time].update(times[-1:])
        times.append(time)
    for time, lowered in enumerate(launches):
        for node in {read.node for read in lowered.reads}:
            made_at, times = written_at.get(node, -1), write_times[memory[node].buffer]
            if made_at >= 0:
                earlier[time].add(made_at)
            next_write = bisect.bisect_right(times, made_at)
            if next_write < len(times):
                earlier[times[next_write]].add(time)
    order = _list_schedule([each - {time} for time, each in enumerate(earlier)], is_urgent=lambda time: True)
    return [launches[time] for time in order] if len(order) == len(launches) else launches


def consumers_first(launches: Sequence[Launch], sizes: Sequence[int]) -> tuple[Launch, ...]:
    """Run a launch as soon as it can if that frees more memory than it takes, as a weight's gradient does.

    This needs buffers that do not overlap. It keeps the order of any two launches of which one writes the other's
    buffer. `sizes` are the bytes of each temporary.
    """

    def temporaries(launch: Launch, slots: Iterable[int]) -> list[Buffer]:
        return [buffer for buffer in {launch.buffers[slot] for slot in slots} if buffer.space == "temporary"]

    read = [temporaries(launch, launch.kernel.loaded) for launch in launches]
    reader_counts = Counter([buffer for buffers in read for buffer in buffers])

    def frees_memory(number: int) -> bool:
        launch = launches[number]
        freed = sum(sizes[buffer.number] / reader_counts[buffer] for buffer in read[number])
        return freed > sum(sizes[buffer.number] for buffer in temporaries(launch, launch.kernel.stored))

    return tuple([launches[number] for number in _list_schedule(dependencies(launches), frees_memory)])


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, return the nearest earlier ones that write a buffer of its own, or use one that it writes."""
    earlier: list[set[int]] = [set() for _ in launches]
    users: dict[Buffer, list[int]] = defaultdict(list)  # These are a buffer's last writer and its readers since.
    last_writer: dict[Buffer, int] = {}
    for number, launch in enumerate(launches):
        written = {launch.buffers[slot] for slot in launch.kernel.stored}
        for buffer in set(launch.buffers):
            if buffer in written:
                earlier[number].update(users.pop(buffer, ()))
                last_writer[buffer] = number
            elif buffer in last_writer:
                earlier[number].add(last_writer[buffer])
            users[buffer].append(number)
    return earlier


def _list_schedule(earlier: Sequence[Collection[int]], is_urgent: Callable[[int], bool]) -> list[int]:
    """Order the numbers so that each comes after its `earlier` ones. Any that a cycle holds up are left out.

    Among those that are ready, the urgent ones go first, and then the least.
    """
    later: list[list[int]] = [[] for _ in earlier]
    for number, predecessors in enumerate(earlier):
        for predecessor in predecessors:
            later[predecessor].append(number)
    waiting = [len(predecessors) for predecessors in earlier]
    ready = sorted((not is_urgent(number), number) for number, count in enumerate(waiting) if not count)
    order = []
    while ready:
        _, done = heapq.heappop(ready)
        order.append(done)
        for number in later[done]:
            waiting[number] -= 1
            if not waiting[number]:
                heapq.heappush(ready, (not is_urgent(number), number))
    return order
