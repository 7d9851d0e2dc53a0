"""This module finds the memory that a launch must bind, and says whether one dispatch can bind it.

A device limits the size of a binding, so a large array is stored as several *pages*, each of which takes one binding.
A dispatch binds only *windows*, the runs of pages that it touches.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from exprc.codegen_spirv.limits.profiles import FIRST_ARRAY_BINDING, Limits
from exprc.codegen_spirv.limits.ranges import extent
from exprc.ir.graph.dtypes import DType
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Buffer, Launch

GENERAL_BINDINGS = 28  # A general variant aims at this many bindings for arrays, which MoltenVK and lavapipe both have.
GENERAL_INDEXED_PAGES = 8  # It binds up to this many pages of an array that the kernel reaches by computed indices.


class Access(NamedTuple):
    """An access is a load or a store of a kernel. Each has an address of its own."""

    buffer: int
    address: int
    displaced: bool  # A value that the kernel computes is added to the address, so it may touch any page.
    guarded: bool  # It happens only where a condition holds.
    writes: bool


class Window(NamedTuple):
    """A window is a run of one array's pages, with the accesses of a dispatch that touch them."""

    buffer: Buffer
    dtype: DType
    pages: range
    accesses: tuple[Access, ...]


@functools.lru_cache(maxsize=1 << 10)
def accesses(kernel: Kernel) -> list[Access]:
    """Return the kernel's live loads, and then its stores."""

    def access(buffer: int, address: int, displacement: int, guard: int, writes: bool) -> Access:
        displaced, guarded = bool(kernel.body[displacement].operands), bool(kernel.body[guard].operands)
        return Access(buffer, address, displaced, guarded, writes)

    found = []
    for number in kernel.live:
        op, _, operands, detail = kernel.body[number]
        if op == "load":
            (buffer, address), (displacement, guard) = detail, operands
            found.append(access(buffer, address, displacement, guard, writes=False))
    for store in kernel.stores:
        found.append(access(store.buffer, store.address, store.displacement, store.guard, writes=True))
    return found


def windows_of(launch: Launch, sizes: Mapping[Buffer, int], limits: Limits, general: bool) -> list[Window]:
    """Return the windows that a launch binds. `sizes` has the bytes of each array.

    A `general` variant has exactly one window for each buffer that the kernel uses, even if two are the same array.
    """
    by_array: dict[tuple[Buffer, DType, int], list[Access]] = {}
    for access in accesses(launch.kernel):
        key = launch.buffers[access.buffer], launch.kernel.buffers[access.buffer], access.buffer if general else 0
        by_array.setdefault(key, []).append(access)
    windows = []
    for (buffer, dtype, _), group in by_array.items():
        last_page = max(sizes[buffer] - 1, 0) // limits.page_bytes
        if last_page == 0 or any(access.displaced for access in group):
            windows.append(Window(buffer, dtype, range(last_page + 1), tuple(group)))
            continue
        touched = []
        for access in group:
            ends = [end * dtype.size // limits.page_bytes for end in extent(launch, access.address)]
            first, last = (min(max(page, 0), last_page) for page in ends)  # A guarded address may run past its array.
            touched.append(Window(buffer, dtype, range(first, last + 1), (access,)))
        if general:
            pages = range(min(window.pages.start for window in touched), max(window.pages.stop for window in touched))
            windows.append(Window(buffer, dtype, pages, tuple(group)))
        else:
            windows += _joined(touched)
    return windows


def _joined(same_array: list[Window]) -> list[Window]:
    """Join the windows that share a page, because SPIR-V assumes that bindings lie apart."""
    joined: list[Window] = []
    for window in sorted(same_array, key=lambda window: window.pages.start):
        if joined and window.pages.start < joined[-1].pages.stop:
            before = joined.pop()
            pages = range(before.pages.start, max(before.pages.stop, window.pages.stop))
            window = window._replace(pages=pages, accesses=before.accesses + window.accesses)
        joined.append(window)
    return joined


@functools.lru_cache(maxsize=1 << 10)
def _general_pages(kernel: Kernel) -> dict[int, int]:
    """Return how many pages of each buffer a general variant binds. Two hold any run that is no longer than a page."""
    indexed = {access.buffer for access in accesses(kernel) if access.displaced}
    wanted = {access.buffer: GENERAL_INDEXED_PAGES if access.buffer in indexed else 2 for access in accesses(kernel)}
    for most in (GENERAL_INDEXED_PAGES, 4, 2, 1):
        pages = {buffer: min(count, most) for buffer, count in wanted.items()}
        if sum(pages.values()) <= GENERAL_BINDINGS:
            break
    return pages


def bound_pages(kernel: Kernel, window: Window, general: bool) -> int:
    """Return how many bindings the shader declares for a window."""
    return _general_pages(kernel)[window.accesses[0].buffer] if general else len(window.pages)


def array_bindings(limits: Limits) -> int:
    """Return how many of a shader's bindings are left for the pages of arrays."""
    return limits.bindings - FIRST_ARRAY_BINDING


def can_bind(launch: Launch, windows: list[Window], limits: Limits, general: bool) -> bool:
    """Return whether one dispatch has bindings for all these windows, and no address spans more than it can reach."""
    kernel = launch.kernel
    declared = [bound_pages(kernel, window, general) for window in windows]
    has_room = all(len(window.pages) <= count for window, count in zip(windows, declared, strict=True))
    spans = [len(window.pages) * limits.page_bytes // window.dtype.size for window in windows]
    for number in kernel.live:
        if kernel.body[number].op == "position":
            least, greatest = extent(launch, kernel.body[number].detail)
            spans.append(greatest - least + 1)
    return has_room and sum(declared) <= array_bindings(limits) and max(spans) <= limits.reach
