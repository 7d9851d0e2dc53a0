"""Packs a plan's temporaries into one block of memory, the arena, where later ones reuse the room of dead ones."""

import bisect
from collections.abc import Sequence

from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Plan
from exprc.support.sizes import round_up

ALIGNMENT = 64  # Every temporary starts at a multiple of this many bytes.


def pack_temporaries(launches: Sequence[Launch], sizes: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """Return the offset of each temporary and the arena's size, in bytes. No two that are live together overlap.

    A temporary is live from the first launch that uses it to the last, and takes the first gap that is large enough.
    """
    used = [[buffer.number for buffer in launch.buffers if buffer.space == "temporary"] for launch in launches]
    last_use = {number: time for time, numbers in enumerate(used) for number in numbers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # Each entry is a start, an end and a number. They are sorted by start.
    arena_bytes = 0
    for time, numbers in enumerate(used):
        for number in numbers:
            if number not in offsets:
                size = round_up(sizes[number], ALIGNMENT)
                start = offsets[number] = _first_gap(live, size)
                bisect.insort(live, (start, start + size, number))
                arena_bytes = max(arena_bytes, start + size)
        live = [(start, end, number) for start, end, number in live if last_use[number] > time]
    return tuple([offsets.get(number, 0) for number in range(len(sizes))]), arena_bytes


def with_launches(plan: Plan, launches: Sequence[Launch], sizes: Sequence[int]) -> Plan:
    """Return the plan with other launches, whose temporaries have these sizes and are packed anew."""
    offsets, arena_bytes = pack_temporaries(launches, sizes)
    return plan._replace(
        temporary_bytes=tuple(sizes), temporaries=offsets, arena_bytes=arena_bytes, launches=tuple(launches)
    )


def _first_gap(live: list[tuple[int, int, int]], size: int) -> int:
    free = 0
    for start, end, _ in live:
        if start - free >= size:
            break
        free = end
    return free
