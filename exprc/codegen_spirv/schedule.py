"""What the schedules of all forms share: variants, launch arguments, and the choice of the loop that threads follow."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from exprc.codegen_spirv.glsl.spelling import loop_steps
from exprc.codegen_spirv.limits.ranges import Access, Window, accesses
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, unit_loop
from exprc.ir.kernel.loop_nests import without

if TYPE_CHECKING:
    from exprc.codegen_spirv.glsl.writer import ShaderWriter

LANES = 4
# The loops that a general variant has room for: independent ones, and those of a sweep or in order.
GENERAL_DEPTH, GENERAL_SERIAL_DEPTH = 5, 3
# Invocations that keep a large GPU busy. With fewer, long sweeps are cut into chunks.
FULL_OCCUPANCY = 1 << 16
ENOUGH_TILES = 128  # about one for each multiprocessor of a large GPU


class Traversal(Protocol):
    """How a form's loops are dealt to invocations. Hashable."""

    def write(self, writer: ShaderWriter) -> None: ...


class Binding(NamedTuple):
    """A window, as generated code sees it."""

    accesses: tuple[Access, ...]
    pages: int
    vector: bool  # every access takes four aligned elements


@dataclass(frozen=True)
class Variant:
    """Everything besides the kernel and the profile that a shader depends on."""

    traversal: Traversal
    bindings: tuple[Binding, ...]
    short: tuple[int, ...]  # the int64 values that are held in 32 bits
    general: bool  # it takes any launch, in which two bindings may be the same memory


@dataclass
class Schedule:
    traversal: Traversal
    arguments: dict[str, int]
    groups: int
    steps: int  # the most loop iterations of an invocation
    vectors: Container[Window] = ()
    chunks: int = 1  # into how many a sweep should be cut first, to occupy the device


@functools.lru_cache(maxsize=1 << 10)
def point_steps(kernel: Kernel, among: tuple[int, ...] | None = None) -> int:
    instructions = [kernel.body[number] for number in (kernel.live if among is None else among)]
    return sum(loop_steps(x.op, x.dtype) for x in instructions)


def scattered(kernel: Kernel, loop: Loop, among: Container[int]) -> int:
    """The cost of the accesses that would not coalesce, if neighbouring invocations followed `loop`."""
    return sum(1 + x.writes for x in accesses(kernel) if x.address in among and abs(loop.strides[x.address]) > 1)


def coalescing(kernel: Kernel, loops: Sequence[Loop], among: Container[int]) -> list[Loop]:
    """The loops, innermost first, starting with the one that suits neighbouring invocations best."""
    if not loops:
        return [unit_loop(len(kernel.swept))]
    best = min(reversed(loops), key=lambda loop: scattered(kernel, loop, among))
    return [best, *reversed(without(loops, best))]


def padded(kernel: Kernel, loops: Sequence[Loop], depth: int) -> list[Loop]:
    """Loops that are innermost first, with more of length 1 around them."""
    return [*loops, *[unit_loop(len(kernel.swept))] * (depth - len(loops))]


def vector_windows(launch: Launch, bound: Sequence[Window], inner: Loop, others: Sequence[Loop]) -> list[Window]:
    """Those whose accesses all take four aligned elements in four steps of `inner`."""

    def is_aligned(address: int) -> bool:
        starts = (launch.offsets[address], *(loop.strides[address] for loop in others))
        return inner.strides[address] == 1 and not any(start % LANES for start in starts)

    return [
        window
        for window in bound
        if inner.length % LANES == 0
        and window.dtype.size <= 4
        and all(is_aligned(x.address) and not (x.displaced or x.guarded) for x in window.accesses)
    ]


def loop_arguments(name: str, loops: Sequence[Loop], in_lanes: bool = False) -> dict[str, int]:
    """For loops that are innermost first. `in_lanes` makes a step of the innermost cover four points."""
    arguments = {}
    if in_lanes:
        arguments = {f"lane_stride{address}": stride for address, stride in enumerate(loops[0].strides)}
        loops = [Loop(loops[0].length // LANES, tuple([LANES * stride for stride in loops[0].strides])), *loops[1:]]
    count = 1
    for depth, (length, strides) in enumerate(loops):
        arguments[f"{name}{depth}_length"], count = length, count * length
        arguments |= {f"{name}{depth}_stride{address}": stride for address, stride in enumerate(strides)}
    return arguments | {f"{name}_count": count}
