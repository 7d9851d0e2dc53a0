"""This module holds what the schedules of all forms share: variants, launch arguments and cost estimates.

A schedule decides how one launch runs. It picks the vector axis, which is the loop that the lanes of a vector follow,
and cuts the work into tasks, which are what threads claim. A point is one iteration of all the loops, and a line is all
the points along the vector axis at one place in the other loops.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop, unit_loop
from exprc.support.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from exprc.codegen_cpu.writer import KernelWriter

# A Name identifies one launch argument. For example, ("rows", "length") is the length of the loop called "rows".
Name: TypeAlias = tuple[str | int, ...]
# A NewBuffer adds a temporary of so many bytes to the plan, and returns it.
NewBuffer: TypeAlias = Callable[[int], Buffer]

# A task is about this many additions of one element: a few microseconds, against 30 ns to claim it.
TASK_WORK = 1 << 16
# A launch that would have more tasks than this gets larger ones instead.
MAX_TASKS = 1 << 12
# A partial vector of 8- or 16-bit elements costs about this many instructions where the target cannot mask them.
TAIL_COST = 30
# Results from this size on bypass the cache, which saves reading each line before it is overwritten.
STREAMING_BYTES = 8 << 20


class Stride(enum.IntEnum):
    """A Stride says how an address moves from one lane of a vector to the next."""

    UNIFORM = 0  # It is the same in every lane, so one scalar access serves them all.
    UNIT = 1  # The lanes are neighbours in memory, so one vector access serves them all.
    ANY = 2  # The stride is a launch argument, and each lane is accessed on its own.
    PAIRED = 3  # The lanes are one part of neighbouring complex numbers, so one vector access serves both parts.


# Strides has one entry for each of a kernel's addresses.
Strides: TypeAlias = tuple[Stride, ...]


class Variant(Protocol):
    """A Variant is everything besides the kernel and the target that generated code depends on.

    It must be hashable, and its `repr` must show all of it, because the store names the compiled code after that.
    """

    def write(self, writer: KernelWriter) -> None: ...


@dataclass
class Arguments:
    """These are the integers of a launch, under the names by which the generated code asks for them.

    A schedule may set more names than its code reads. The code receives only those that it reads, followed by `tables`.
    """

    named: dict[Name, int] = field(default_factory=dict)
    tables: list[int] = field(default_factory=list)

    def set(self, **numbers: int) -> None:
        for name, number in numbers.items():
            self.named[name,] = number

    def set_axis(self, name: str, loop: Loop) -> None:
        """Set the length and the strides that an `Axis` of this name reads."""
        self.named[name, "length"] = loop.length
        for address, stride in enumerate(loop.strides):
            self.named[name, address] = stride

    def lay_out_scratch(self, elements: dict[str, int], element_bytes: int) -> int:
        """Place named arrays of so many elements in scratch, each on a new cache line, and return the total bytes."""
        start = 0
        for name, count in elements.items():
            self.named["scratch", name] = start
            start += round_up(count * element_bytes, 64)
        return start

    def set_lines(self, name: str, loops: Sequence[Loop], addresses: int) -> None:
        """Set what a `Lines` of this name reads, from any number of loops with the outermost first.

        The innermost loop is set as an axis. The others go in a table, so that the code does not depend on how many
        there are.
        """
        self.set_axis(name, loops[-1] if loops else unit_loop(addresses))
        self.named[name, "depth"], self.named[name, "table"] = len(loops[:-1]), len(self.tables)
        for loop in reversed(loops[:-1]):
            self.tables += (loop.length, *loop.strides)


@dataclass
class Schedule:
    """A Schedule says which variant runs a launch, with which arguments, in how many tasks and with how much memory."""

    variant: Variant
    arguments: Arguments
    phases: list[int]  # Each entry is one phase's number of tasks. A phase starts when the one before it has ended.
    work: int  # This estimate, in additions of one element, decides how many threads are worth using.
    scratch_bytes: int = 0  # Each thread needs this much memory of its own.
    shared_bytes: int = 0  # All tasks share this much memory, which carries results from one phase to the next.
    launch: Launch | None = None  # If the schedule has rewritten its launch, the rest is for this one.
    # A registry may lack a variant that is fitted to a few sizes. This gives the schedule that most sizes would get.
    plainer: Callable[[], Schedule] | None = None

    def phase_arguments(self, phase: int) -> dict[Name, int]:
        """Return the launch arguments that change from phase to phase, which only a split reduction reads.

        "chunks_now" is how many tasks each tile has in this phase. A last phase may have just one, to store the totals.
        """
        is_chunked = self.phases[phase] == self.phases[0]
        return {("phase",): phase, ("chunks_now",): self.arguments.named.get(("chunks",), 1) if is_chunked else 1}


@functools.lru_cache(maxsize=1 << 10)
def point_cost(kernel: Kernel) -> int:
    """Estimate the cost of computing and storing one point, in additions."""
    return sum(kernel.body[number].cost for number in kernel.live) + len(kernel.stores)


@functools.lru_cache(maxsize=1 << 10)
def memory_addresses(kernel: Kernel) -> frozenset[int]:
    """Return the addresses at which the kernel loads or stores. Any others serve only as positions."""
    loads = [number for number in kernel.live if kernel.body[number].op == "load"]
    return frozenset(kernel.addresses_of(loads, kernel.stores))


def scattered(kernel: Kernel, loop: Loop, addresses: Iterable[int]) -> int:
    """Count the `addresses` that would be read or written lane by lane if vectors ran along `loop`."""
    in_memory = memory_addresses(kernel).intersection(addresses)
    return sum(_stride_kind(kernel, loop, address) is Stride.ANY for address in in_memory)


def _stride_kind(kernel: Kernel, loop: Loop, address: int) -> Stride:
    """Return how an address at which the kernel loads or stores moves along the loop."""
    match loop.strides[address]:
        case 0:
            return Stride.UNIFORM
        case 1:
            return Stride.UNIT
        case 2 if kernel.is_part(address):
            return Stride.PAIRED
    return Stride.ANY


def task_points(total: int, cost: int) -> int:
    """Return how many of `total` points make one task, if each costs `cost` additions."""
    return max(ceil_div(TASK_WORK, max(cost, 1)), ceil_div(total, MAX_TASKS))


def stride_kinds(kernel: Kernel, loop: Loop, addresses: Iterable[int], general: bool = False) -> Strides:
    """Return how each of the kernel's addresses moves if vectors run along `loop`.

    Addresses that are not listed count as uniform, so that their strides make no extra variants. With `general`, each
    listed one may have any stride.
    """
    strides = [Stride.UNIFORM] * len(loop.strides)
    in_memory = memory_addresses(kernel)
    for address in addresses:
        if general:
            strides[address] = Stride.ANY
        elif loop.strides[address]:
            strides[address] = _stride_kind(kernel, loop, address) if address in in_memory else Stride.ANY
    return tuple(strides)


def single_point(moving: Iterable[bool]) -> Loop:
    """Return a loop of length 1 that selects the same variant as if the `moving` addresses were contiguous."""
    return Loop(1, tuple(map(int, moving)))


def vector_cost(kernel: Kernel, loop: Loop, addresses: Iterable[int], target: Target, per_line: int) -> float:
    """Estimate the instructions for each point, if vectors run along `loop` and a line costs `per_line` to start."""
    length, lanes = max(loop.length, 1), target.vector_bytes // 4
    per_vector = point_cost(kernel) + 2 * lanes * scattered(kernel, loop, addresses)
    tail = TAIL_COST * sum(dtype.size < 4 and not target.has_masked_access(8 * dtype.size) for dtype in kernel.buffers)
    return (ceil_div(length, lanes) * per_vector + per_line + tail) / length


def stored_bytes(kernel: Kernel, store: Store) -> int:
    """Return the size of what a store writes. The store of a real part counts for the whole complex number."""
    return kernel.buffers[store.buffer].size * (2 if store.address in kernel.pairs else 1)


def should_stream(kernel: Kernel, buffers: Sequence[object], total: int) -> bool:
    """Return whether a launch that stores `total` points should bypass the cache.

    It should not if it reads a buffer that it writes, because those cache lines have been fetched already.
    """
    written = total * max(stored_bytes(kernel, store) for store in kernel.stores)
    if written < STREAMING_BYTES:
        return False
    read = {buffers[kernel.body[n].detail[0]] for n in kernel.live if kernel.body[n].op == "load"}
    return read.isdisjoint(buffers[store.buffer] for store in kernel.stores)
