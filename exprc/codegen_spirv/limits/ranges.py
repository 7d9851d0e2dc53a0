"""How far a launch's addresses and integers reach: the pages that it binds, and the values that fit in 32 bits."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from exprc.codegen_spirv.limits.profiles import Limits
from exprc.codegen_spirv.scalars import literal_value
from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Buffer, Launch

GENERAL_BINDINGS = 28  # for arrays: what MoltenVK and lavapipe both have
GENERAL_INDEXED_PAGES = 8


class Access(NamedTuple):
    """A load or a store. Each has an address of its own."""

    buffer: int
    address: int
    displaced: bool  # by a value that the kernel computes
    guarded: bool
    writes: bool


class Window(NamedTuple):
    """A run of one array's pages that a dispatch touches."""

    buffer: Buffer
    dtype: DType
    pages: range
    accesses: tuple[Access, ...]


@functools.lru_cache(maxsize=1 << 10)
def accesses(kernel: Kernel) -> list[Access]:
    def access(buffer: int, address: int, displacement: int, guard: int, writes: bool) -> Access:
        displaced, guarded = (bool(kernel.body[number].operands) for number in (displacement, guard))
        return Access(buffer, address, displaced, guarded, writes)

    loads = [kernel.body[number] for number in kernel.live if kernel.body[number].op == "load"]
    return [access(x.detail[0], x.detail[1], x.operands[0], x.operands[1], False) for x in loads] + [
        access(x.buffer, x.address, x.displacement, x.guard, True) for x in kernel.stores
    ]


def positions(kernel: Kernel) -> list[int]:
    """The addresses that are values."""
    return [kernel.body[number].detail for number in kernel.live if kernel.body[number].op == "position"]


def extent(launch: Launch, address: int) -> tuple[int, int]:
    """The least and the greatest value of an address."""
    moves = [strides[address] * max(length - 1, 0) for nest in launch.nests for length, strides in nest]
    offset = launch.offsets[address]
    return offset + sum(min(move, 0) for move in moves), offset + sum(max(move, 0) for move in moves)


def windows(launch: Launch, sizes: Mapping[Buffer, int], limits: Limits, general: bool) -> list[Window]:
    """`sizes` has the bytes of each array. A `general` variant has one window for each of the kernel's buffers."""
    grouped: dict[tuple[Buffer, DType, int], list[Access]] = {}
    for access in accesses(launch.kernel):
        array = launch.buffers[access.buffer], launch.kernel.buffers[access.buffer], access.buffer if general else 0
        grouped.setdefault(array, []).append(access)
    found = []
    for (buffer, dtype, _), group in grouped.items():
        last = max(sizes[buffer] - 1, 0) // limits.page_bytes
        if not last or any(access.displaced for access in group):
            found.append(Window(buffer, dtype, range(last + 1), tuple(group)))
            continue
        reached = []
        for access in group:
            ends = (end * dtype.size // limits.page_bytes for end in extent(launch, access.address))
            least, greatest = (min(max(page, 0), last) for page in ends)  # a guarded access may run past its array
            reached.append(Window(buffer, dtype, range(least, greatest + 1), (access,)))
        whole = range(min(x.pages.start for x in reached), max(x.pages.stop for x in reached))
        found += [Window(buffer, dtype, whole, tuple(group))] if general else _joined(reached)
    return found


def _joined(same_array: list[Window]) -> list[Window]:
    """Those that share a page become one, because SPIR-V assumes that bindings lie apart."""
    joined: list[Window] = []
    for window in sorted(same_array, key=lambda window: window.pages.start):
        if joined and window.pages.start < joined[-1].pages.stop:
            before = joined.pop()
            pages = range(before.pages.start, max(before.pages.stop, window.pages.stop))
            window = window._replace(pages=pages, accesses=before.accesses + window.accesses)
        joined.append(window)
    return joined


@functools.lru_cache(maxsize=1 << 10)
def general_pages(kernel: Kernel) -> dict[int, int]:
    """The pages that a general variant binds of each buffer. Two hold any run of up to a page, wherever it starts."""
    indexed = {access.buffer for access in accesses(kernel) if access.displaced}
    wanted = {x.buffer: GENERAL_INDEXED_PAGES if x.buffer in indexed else 2 for x in accesses(kernel)}
    for most in (GENERAL_INDEXED_PAGES, 4, 2, 1):
        pages = {buffer: min(count, most) for buffer, count in wanted.items()}
        if sum(pages.values()) <= GENERAL_BINDINGS:
            break
    return pages


def bound_pages(kernel: Kernel, window: Window, general: bool) -> int:
    return general_pages(kernel)[window.accesses[0].buffer] if general else len(window.pages)


def is_within_reach(launch: Launch, bound: list[Window], limits: Limits, general: bool) -> bool:
    pages = [bound_pages(launch.kernel, window, general) for window in bound]
    spans = [len(window.pages) * limits.page_bytes // window.dtype.size for window in bound]
    spans += [greatest - least + 1 for least, greatest in (extent(launch, x) for x in positions(launch.kernel))]
    has_room = all(len(window.pages) <= count for window, count in zip(bound, pages, strict=True))
    return has_room and sum(pages) <= array_bindings(limits) and max(spans) <= limits.reach


def array_bindings(limits: Limits) -> int:
    return limits.bindings - 2  # the others are the parameters and the fault


def short_values(launch: Launch) -> tuple[int, ...]:
    """The int64 instructions that cannot leave 32 bits in this launch. Most index arithmetic is among them."""
    body, bounds = launch.kernel.body, dict[int, int]()
    for number in launch.kernel.live:
        op, dtype, numbers, detail = body[number]
        if dtype is not INT64:
            continue
        operands, bound = [bounds.get(x, math.inf) for x in numbers[op == "where" :]], math.inf
        match op:
            case "position":
                bound = max(map(abs, extent(launch, detail)))
            case "size":
                bound = abs(launch.sizes[detail])
            case "literal":
                bound = abs(literal_value(detail))
            case "combine" if math.inf not in operands:
                bound = sum(max(x, 1) * abs(launch.sizes[size]) for x, size in zip(operands, detail, strict=True))
            case "add" | "subtract" | "negative":
                bound = sum(operands)
            case "quotient" | "where" | "maximum" | "minimum":
                bound = max(operands)
        if bound < 2**31:
            bounds[number] = int(bound)
    return tuple(bounds)
