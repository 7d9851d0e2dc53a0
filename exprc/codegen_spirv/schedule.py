"""This module has what the schedules of all forms share: their result, their arguments and their cost model.

A schedule deals a launch's loops to the invocations of a dispatch. It aims for *coalesced* accesses, in which
neighbouring invocations touch neighbouring elements. Unlike those of a launch, its lists of loops are innermost first.
"""

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exprc.codegen_spirv.glsl.spelling import loop_steps
from exprc.codegen_spirv.limits.profiles import Limits, Profile
from exprc.codegen_spirv.limits.windows import Access, Window, accesses
from exprc.codegen_spirv.variant import LANES, Traversal
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.loop_nests import without

GENERAL_DEPTH = 5  # A general variant has room for this many independent loops.
GENERAL_SERIAL_DEPTH = 3  # It also has room for this many loops that are swept or that run in order.
FULL_OCCUPANCY = 1 << 16  # This many invocations keep a large GPU busy. With fewer, long sweeps are cut into chunks.
ENOUGH_TILES = 128  # This is about one tile for each multiprocessor of a large GPU.


class ScheduleOptions(NamedTuple):
    """These are the things other than the launch that a schedule depends on."""

    limits: Limits
    profile: Profile
    general: bool  # The traversal must depend on the kernel alone, so that it serves any launch.


@dataclass
class Schedule:
    """A schedule is a traversal together with the numbers that one launch runs it on."""

    traversal: Traversal
    arguments: dict[str, int]  # The shader reads those that it needs, by name.
    groups: int  # This is the number of workgroups.
    loop_steps: int  # No invocation runs more loop iterations than this.
    vectors: Container[Window] = ()  # These windows are read and written a vector at a time.
    chunks: int = 1  # Above 1, this advises cutting the serial loop into so many chunks instead of using the schedule.


@functools.lru_cache(maxsize=1 << 10)
def point_loop_steps(kernel: Kernel, among: tuple[int, ...] | None = None) -> int:
    """Return the most loop iterations inside the math functions of these instructions, or of all live ones."""
    instructions = [kernel.body[number] for number in (kernel.live if among is None else among)]
    return sum(loop_steps(instruction.op, instruction.dtype) for instruction in instructions)


def uncoalesced_cost(kernel: Kernel, loop: Loop, addresses: Container[int]) -> int:
    """Count the accesses at these addresses that would not coalesce if neighbouring invocations followed `loop`.

    A store counts twice.
    """
    return sum(
        2 if access.writes else 1
        for access in accesses(kernel)
        if access.address in addresses and abs(loop.strides[access.address]) > 1
    )


def coalesces_better(kernel: Kernel, loop: Loop, other: Loop, addresses: Container[int]) -> bool:
    """Return whether the accesses at these addresses coalesce better along `loop` than along `other`."""
    return uncoalesced_cost(kernel, loop, addresses) < uncoalesced_cost(kernel, other, addresses)


def coalescing_order(kernel: Kernel, loops: Sequence[Loop], addresses: Container[int]) -> list[Loop]:
    """Reverse loops that are outermost first, and move to the front the one along which accesses coalesce best."""
    if not loops:
        return [unit_loop(len(kernel.swept))]
    best = min(reversed(loops), key=lambda loop: uncoalesced_cost(kernel, loop, addresses))
    return [best, *reversed(without(loops, best))]


def padded(kernel: Kernel, loops: Sequence[Loop], depth: int) -> list[Loop]:
    """Return the loops with enough outer ones of length 1 that there are at least `depth`."""
    return [*loops, *[unit_loop(len(kernel.swept))] * (depth - len(loops))]


def vector_windows(launch: Launch, windows: Sequence[Window], inner: Loop, others: Sequence[Loop]) -> list[Window]:
    """Return the windows in which every access takes one aligned vector in `LANES` iterations of `inner`."""
    if inner.length % LANES:
        return []

    def takes_vectors(access: Access) -> bool:
        if access.displaced or access.guarded or inner.strides[access.address] != 1:
            return False
        starts = (launch.offsets[access.address], *(loop.strides[access.address] for loop in others))
        return all(start % LANES == 0 for start in starts)

    return [window for window in windows if window.dtype.size <= 4 and all(map(takes_vectors, window.accesses))]


def loop_arguments(name: str, loops: Sequence[Loop], vectorised: bool = False) -> dict[str, int]:
    """Return the lengths and strides that `ShaderWriter.locate` reads under `name`, and the number of points.

    With `vectorised`, one iteration of the innermost loop covers `LANES` points.
    """
    arguments = {}
    if vectorised:
        inner, *outer = loops
        arguments = {f"lane_stride{address}": stride for address, stride in enumerate(inner.strides)}
        loops = [Loop(inner.length // LANES, tuple([LANES * stride for stride in inner.strides])), *outer]
    for level, (length, strides) in enumerate(loops):
        arguments[f"{name}{level}_length"] = length
        arguments |= {f"{name}{level}_stride{address}": stride for address, stride in enumerate(strides)}
    return arguments | {f"{name}_count": points(loops)}
