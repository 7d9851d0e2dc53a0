"""Packs a plan's temporaries into one arena, reusing the room of those that are no longer read."""

import bisect
import dataclasses
from collections.abc import Sequence

from exprc.ir.plan import Launch, Plan

ALIGNMENT = 64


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
                size = -(-sizes[number] // ALIGNMENT) * ALIGNMENT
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
