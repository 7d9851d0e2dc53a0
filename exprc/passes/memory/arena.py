"""Orders launches so that temporaries die early, and packs those into one arena, where later ones reuse their room."""

import bisect
import dataclasses
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Plan
from exprc.support.sizes import round_up

ALIGNMENT = 64


def ordered(earlier: Sequence[Collection[int]], is_urgent: Callable[[int], bool]) -> list[int]:
    """Each number after its `earlier` ones, then the urgent first, then the least. Any in a cycle are left out."""
    later: list[list[int]] = [[] for _ in earlier]
    for number, each in enumerate(earlier):
        for other in each:
            later[other].append(number)
    waiting, order = [*map(len, earlier)], []
    ready = sorted((not is_urgent(number), number) for number, count in enumerate(waiting) if not count)
    while ready:
        order.append(heapq.heappop(ready)[1])
        for number in later[order[-1]]:
            waiting[number] -= 1
            if not waiting[number]:
                heapq.heappush(ready, (not is_urgent(number), number))
    return order


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the nearest earlier ones that write a buffer of its own, or that use one which it writes."""
    earlier: list[set[int]] = [set() for _ in launches]
    touched: dict[Buffer, list[int]] = defaultdict(list)  # since its last write, that included
    writers: dict[Buffer, int] = {}
    for number, launch in enumerate(launches):
        written = {launch.buffers[n] for n in launch.kernel.stored}
        for buffer in set(launch.buffers):
            earlier[number].update(touched.pop(buffer, []) if buffer in written else {writers.get(buffer, -1)} - {-1})
            touched[buffer].append(number)
        writers |= dict.fromkeys(written, number)
    return earlier


def consumers_first(launches: Sequence[Launch], sizes: Sequence[int]) -> tuple[Launch, ...]:
    """Runs a launch as soon as it can if that frees more memory than it takes, as a weight's gradient does.

    Needs buffers that do not overlap, and keeps the order of every two launches of which one writes the other's.
    """
    readers = Counter([buffer for launch in launches for buffer in {launch.buffers[n] for n in launch.kernel.loaded}])

    def frees(launch: Launch) -> bool:
        read, written = (
            [x for x in {launch.buffers[n] for n in numbers} if x.space == "temporary"]
            for numbers in (launch.kernel.loaded, launch.kernel.stored)
        )
        return sum(sizes[x.number] / readers[x] for x in read) > sum(sizes[x.number] for x in written)

    order = ordered(dependencies(launches), lambda number: frees(launches[number]))
    return tuple([launches[number] for number in order])


def pack_temporaries(launches: Sequence[Launch], sizes: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The offset of each temporary, and the arena's size, in bytes. No two that are live together overlap."""
    used = [[buffer.number for buffer in launch.buffers if buffer.space == "temporary"] for launch in launches]
    last_use = {number: time for time, numbers in enumerate(used) for number in numbers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and number, by start
    arena = 0
    for time, numbers in enumerate(used):
        for number in numbers:
            if number not in offsets:
                size = round_up(sizes[number], ALIGNMENT)
                start = offsets[number] = _first_gap(live, size)
                bisect.insort(live, (start, start + size, number))
                arena = max(arena, start + size)
        live = [block for block in live if last_use[block[2]] > time]
    return tuple([offsets.get(number, 0) for number in range(len(sizes))]), arena


def with_launches(plan: Plan, launches: Sequence[Launch], sizes: Sequence[int]) -> Plan:
    """The plan with other launches, whose temporaries have these sizes."""
    offsets, arena_bytes = pack_temporaries(launches, sizes)
    return dataclasses.replace(
        plan, temporary_bytes=tuple(sizes), temporaries=offsets, arena_bytes=arena_bytes, launches=tuple(launches)
    )


def _first_gap(live: list[tuple[int, int, int]], size: int) -> int:
    free = 0
    for start, end, _ in live:
        if start - free >= size:
            break
        free = end
    return free
