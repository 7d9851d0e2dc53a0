"""What the schedules of all forms share: variants, launch arguments, and the choice of the vector axis."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Buffer, Loop, unit_loop
from exprc.support.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from exprc.codegen_cpu.writer import KernelWriter

Name: TypeAlias = tuple[str | int, ...]
NewBuffer: TypeAlias = Callable[[int], Buffer]  # from its size in bytes

# A task is about this many additions of one element: a few microseconds, against 30 ns to claim it.
TASK_WORK = 1 << 16
MAX_TASKS = 1 << 12
TAIL_COST = 30  # instructions for a part of a vector of narrow elements, where the target has no mask for them
# Results from this size on bypass the cache, which saves reading each line before it is overwritten.
STREAMING_BYTES = 8 << 20


class Stride(enum.IntEnum):
    """How an address moves along the vector axis."""

    UNIFORM = 0
    UNIT = 1
    ANY = 2


Strides: TypeAlias = tuple[Stride, ...]  # for each address


class Variant(Protocol):
    """Everything besides the kernel and the target that generated code depends on. Hashable."""

    def write(self, writer: KernelWriter) -> None: ...


@dataclass
class Arguments:
    """The integers of a launch, by the names that the generated code asks for."""

    named: dict[Name, int] = field(default_factory=dict)
    tables: list[int] = field(default_factory=list)

    def set(self, **numbers: int) -> None:
        for name, number in numbers.items():
            self.named[name,] = number

    def axis(self, name: str, loop: Loop) -> None:
        self.named[name, "length"] = loop.length
        for address, stride in enumerate(loop.strides):
            self.named[name, address] = stride

    def scratch(self, elements: dict[str, int], size: int) -> int:
        """Lays out arrays of so many elements in a task's scratch, and gives its bytes."""
        start = 0
        for name, count in elements.items():
            self.named["scratch", name], start = start, start + round_up(count * size, 64)
        return start

    def lines(self, name: str, loops: Sequence[Loop], addresses: int) -> None:
        """Any number of loops, outermost first. The innermost is an axis, and the others go in a table."""
        self.axis(name, loops[-1] if loops else unit_loop(addresses))
        self.named[name, "depth"], self.named[name, "table"] = len(loops[:-1]), len(self.tables)
        for loop in reversed(loops[:-1]):
            self.tables += (loop.length, *loop.strides)


@dataclass
class Schedule:
    variant: Variant
    arguments: Arguments
    phases: list[int]  # the number of tasks in each. A phase starts when the one before it has ended
    work: int  # in additions of one element
    scratch_bytes: int = 0  # for each thread
    shared_bytes: int = 0  # for all tasks, across the phases


@functools.lru_cache(maxsize=1 << 10)
def point_cost(kernel: Kernel) -> int:
    return sum(kernel.body[number].cost for number in kernel.live) + len(kernel.stores)


@functools.lru_cache(maxsize=1 << 10)
def memory_addresses(kernel: Kernel) -> frozenset[int]:
    loads = [number for number in kernel.live if kernel.body[number].op == "load"]
    return frozenset(kernel.addresses_of(loads, kernel.stores))


def scattered(kernel: Kernel, loop: Loop, addresses: Iterable[int]) -> int:
    """How many of these would be read or written lane by lane, if vectors ran along `loop`."""
    return sum(loop.strides[address] not in (0, 1) for address in memory_addresses(kernel).intersection(addresses))


def task_points(total: int, cost: int) -> int:
    """How many of `total` points, each of `cost`, make one task."""
    return max(ceil_div(TASK_WORK, max(cost, 1)), ceil_div(total, MAX_TASKS))


def classify(kernel: Kernel, loop: Loop, addresses: Iterable[int], general: bool = False) -> Strides:
    """Addresses not listed count as uniform, so that they make no variants."""
    strides = [Stride.UNIFORM] * len(loop.strides)
    in_memory = memory_addresses(kernel)
    for address in addresses:
        if general:
            strides[address] = Stride.ANY
        elif stride := loop.strides[address]:
            strides[address] = Stride.UNIT if stride == 1 and address in in_memory else Stride.ANY
    return tuple(strides)


def single_point(moving: Iterable[bool]) -> Loop:
    """A loop of length 1 that selects the same variant as contiguous operands do."""
    return Loop(1, tuple(map(int, moving)))


def vector_cost(kernel: Kernel, loop: Loop, addresses: Iterable[int], target: Target, per_line: int) -> float:
    """Roughly the instructions for each point, if vectors run along `loop` and a line costs `per_line` to start."""
    length, lanes = max(loop.length, 1), target.vector_bytes // 4
    vector = point_cost(kernel) + 2 * lanes * scattered(kernel, loop, addresses)
    tail = TAIL_COST * sum(dtype.size < 4 and not target.masks(8 * dtype.size) for dtype in kernel.buffers)
    return (ceil_div(length, lanes) * vector + per_line + tail) / length


def streams(kernel: Kernel, buffers: Sequence[object], total: int) -> bool:
    """Whether stores should bypass the cache. Not if the kernel reads what it writes: those lines are cached."""
    written = total * max(kernel.buffers[store.buffer].size for store in kernel.stores)
    if written < STREAMING_BYTES:
        return False
    read = {buffers[kernel.body[n].detail[0]] for n in kernel.live if kernel.body[n].op == "load"}
    return read.isdisjoint(buffers[store.buffer] for store in kernel.stores)
