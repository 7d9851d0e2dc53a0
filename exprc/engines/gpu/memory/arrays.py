"""An engine's arrays on the device, and the two pools that they come from."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.engines.gpu.memory.pool import Block, Pool, Slab
from exprc.engines.gpu.outcomes import Outcome
from exprc.engines.gpu.runtime import Bytes, Runtime, out_of_memory
from exprc.engines.records import PoolStats
from exprc.errors import OutOfMemoryError
from exprc.ir.graph.tensor_types import Shape

MAX_IDLE_BYTES = 1 << 29


class GpuArray:
    """A dense array in pages, or a NumPy array (`host`) that gets its pages when a plan first needs them."""

    __slots__ = ("_dropped", "dtype", "host", "known", "outcome", "pages", "shape", "signature")

    def __init__(
        self,
        dropped: deque[list[Block]],
        shape: Shape,
        dtype: np.dtype[Any],
        pages: list[Block],
        host: NDArray[Any] | None = None,
    ) -> None:
        self._dropped = dropped
        self.pages = pages
        self.shape = shape
        self.dtype = dtype
        self.host = host
        self.known = host  # its elements, while the host has them too
        self.outcome: Outcome | None = None  # of the run that made it, if that may have failed
        # What a program checks. A trace depends on a host array's strides, which decide what is a view.
        self.signature = shape, dtype, None if host is None else host.strides

    def __del__(self) -> None:
        """This runs at any moment and on any thread, so it leaves the pool alone."""
        if pages := getattr(self, "pages", None):  # Ctrl-C may have cut `__init__` short
            self._dropped.append(pages)


@dataclass(frozen=True)
class GpuPoolStats(PoolStats):
    persist: str
    transient: str
    reserved_bytes: int
    pending_bytes: int

    def __str__(self) -> str:
        return f"persist{{ {self.persist} }} transient{{ {self.transient} }} pending={self.pending_bytes / 2**20:.1f}MB"


class Memory:
    """Tensors are persistent. Temporaries and the copies of NumPy arrays are transient.

    A block that is given back may be handed out at once, because the device runs its work in order. Its slab goes back
    to the driver only after a wait.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.page_bytes = runtime.adapter.limits.page_bytes
        self.persistent = Pool(self._new_slab, runtime.divides_slabs)
        self.transient = Pool(self._new_slab, runtime.divides_slabs)
        self._tables = Pool(self._new_slab, runtime.divides_slabs)  # of plans' parameters
        self._dropped = {pool: deque[list[Block]]() for pool in (self.persistent, self.transient, self._tables)}
        self._peak_bytes = 0

    def page_sizes(self, size: int) -> list[int]:
        """Even an empty array has a page, because every binding needs one."""
        if size > self._runtime.adapter.memory_bytes:
            raise out_of_memory(self._runtime.adapter, f"an array of {size:,} bytes")
        return [min(size - start, self.page_bytes) for start in range(0, max(size, 1), self.page_bytes)]

    def new_array(self, shape: Shape, dtype: np.dtype[Any], page_sizes: list[int]) -> GpuArray:
        array = GpuArray(self._dropped[self.persistent], shape, dtype, [])
        self.acquire(self.persistent, page_sizes, array.pages)
        return array

    def new_table(self, words: int) -> GpuArray:
        return GpuArray(self._dropped[self._tables], (words,), np.dtype(np.uint32), [self._tables.acquire(4 * words)])

    def host_array(self, host: NDArray[Any], dtype: np.dtype[Any]) -> GpuArray:
        return GpuArray(self._dropped[self.transient], host.shape, dtype, [], host)

    def pages_of(self, array: GpuArray) -> list[Block]:
        if not array.pages and array.host is not None:
            self.acquire(self.transient, self.page_sizes(array.host.size * array.dtype.itemsize), array.pages)
            self.write(array, 0, array.host)
        return array.pages

    def acquire(self, pool: Pool, sizes: list[int], blocks: list[Block]) -> None:
        """Appends to `blocks`, whose owner gives back what it got if memory runs out."""
        for size in sizes:
            blocks.append(pool.acquire(size))
        if (live := self.persistent.live_bytes + self.transient.live_bytes) > self._peak_bytes:
            self._peak_bytes = live

    def collect(self) -> None:
        """Take back the pages of the arrays that have been dropped."""
        for pool, dropped in self._dropped.items():
            while dropped:
                pool.release(reversed(dropped.popleft()), self._runtime.epoch)

    def write(self, array: GpuArray, start: int, values: NDArray[Any]) -> None:
        for page, offset, data in self._pieces(array, start, np.ascontiguousarray(values, array.dtype)):
            self._runtime.write(page, offset, data)

    def read(self, array: GpuArray, start: int, shape: Shape) -> NDArray[Any]:
        values = np.empty(shape, array.dtype)
        for page, offset, data in self._pieces(array, start, values):
            self._runtime.read(page, offset, data)
        return values

    def _pieces(self, array: GpuArray, start: int, values: NDArray[Any]) -> list[tuple[Block, int, Bytes]]:
        """The bytes of dense `values`, cut at the pages of the array that holds them from element `start` on."""
        rest, pieces = values.reshape(-1).view(np.uint8), []
        page, offset = divmod(start * array.dtype.itemsize, self.page_bytes)
        while rest.size:
            pieces.append((array.pages[page], offset, rest[: self.page_bytes - offset]))
            rest, page, offset = rest[self.page_bytes - offset :], page + 1, 0
        return pieces

    def _new_slab(self, size: int) -> Slab:
        if self._reserved_bytes() > MAX_IDLE_BYTES < sum(pool.idle_bytes() for pool in self._dropped):
            self.release_idle()
        try:
            return self._new_slab_within_heap(size)
        except OutOfMemoryError:
            self.release_idle()
            return self._new_slab_within_heap(size)

    def _new_slab_within_heap(self, size: int) -> Slab:
        """Some drivers overcommit, and Kompute does not check."""
        if self._reserved_bytes() + size > self._runtime.adapter.memory_bytes:
            raise out_of_memory(self._runtime.adapter, f"{size:,} more bytes")
        return self._runtime.new_slab(size)

    def _reserved_bytes(self) -> int:
        return sum(pool.reserved_bytes for pool in self._dropped)

    def release_idle(self) -> None:
        self._runtime.wait()
        self.collect()
        for pool in self._dropped:
            pool.trim()
        self._runtime.trim()

    def stats(self) -> GpuPoolStats:
        self.collect()
        pools = (self.persistent, self.transient)
        persist, transient = (
            f"blocks={x.live_blocks} live_bytes={x.live_bytes} slabs={len(x.slabs)} reserved_bytes={x.reserved_bytes}"
            for x in pools
        )
        pending = sum(pool.pending_bytes(self._runtime.finished_epoch) for pool in pools)
        live = sum(pool.live_bytes for pool in pools)
        return GpuPoolStats(live, self._peak_bytes, persist, transient, self._reserved_bytes(), pending)
