"""This module has an engine's arrays on the device, and the pools that their pages come from."""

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

MAX_IDLE_BYTES = 1 << 29  # Idle memory past this goes back to the driver before more is taken.


class GpuArray:
    """A GpuArray is the GPU's storage, which is a dense array in pages.

    One that stands for a NumPy array has that in `adopted`, and gets its pages when a plan first needs them. When it is
    collected, it leaves its pages in the queue `dropped`, from which `Memory` takes them back.
    """

    __slots__ = ("_dropped", "adopted", "dtype", "host_copy", "outcome", "pages", "shape", "signature")

    def __init__(
        self,
        dropped: deque[list[Block]],
        shape: Shape,
        dtype: np.dtype[Any],
        pages: list[Block],
        adopted: NDArray[Any] | None = None,
    ) -> None:
        self._dropped = dropped
        self.pages = pages
        self.shape = shape
        self.dtype = dtype
        self.adopted = adopted
        self.host_copy = adopted  # These are its elements, for as long as the host has them too.
        self.outcome: Outcome | None = None  # This is that of the run that made it, if that may have failed.
        # An executable checks this. A trace depends on a NumPy array's strides, which decide what is a view.
        self.signature = shape, dtype, None if adopted is None else adopted.strides

    def __del__(self) -> None:
        """This runs at any moment and on any thread, so it leaves the pool alone."""
        if pages := getattr(self, "pages", None):  # Ctrl-C may have cut `__init__` short.
            self._dropped.append(pages)


@dataclass(frozen=True)
class GpuPoolStats(PoolStats):
    """These describe the two pools. `pending_bytes` have been dropped, but work in flight may still use them."""

    persist: str
    transient: str
    reserved_bytes: int
    pending_bytes: int

    def __str__(self) -> str:
        return f"persist{{ {self.persist} }} transient{{ {self.transient} }} pending={self.pending_bytes / 2**20:.1f}MB"


class Memory:
    """A Memory holds an engine's pools. Tensors are persistent. Temporaries and copies of NumPy arrays are transient.

    A block that is given back may be handed out at once, because the device runs its work in order. Its slab goes back
    to the driver only after a wait.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.page_bytes = runtime.adapter.limits.page_bytes
        self.persistent = Pool(self._new_slab, runtime.divides_slabs)
        self.transient = Pool(self._new_slab, runtime.divides_slabs)
        self._tables = Pool(self._new_slab, runtime.divides_slabs)  # These hold the parameters of plans.
        self._pools = self.persistent, self.transient, self._tables
        self._dropped = {pool: deque[list[Block]]() for pool in self._pools}
        self._peak_bytes = 0

    def page_sizes(self, size: int) -> list[int]:
        """Return the bytes in each page of an array. Even an empty one has a page, because every binding needs one."""
        if size > self._runtime.adapter.memory_bytes:
            raise out_of_memory(self._runtime.adapter, f"an array of {size:,} bytes")
        return [min(size - start, self.page_bytes) for start in range(0, max(size, 1), self.page_bytes)]

    def new_array(self, shape: Shape, dtype: np.dtype[Any], page_sizes: list[int]) -> GpuArray:
        array = GpuArray(self._dropped[self.persistent], shape, dtype, [])
        self.acquire(self.persistent, page_sizes, array.pages)
        return array

    def new_table(self, words: int) -> GpuArray:
        """Return an array for a plan's parameters, which the statistics do not count as live."""
        return GpuArray(self._dropped[self._tables], (words,), np.dtype(np.uint32), [self._tables.acquire(4 * words)])

    def adopt(self, array: NDArray[Any], dtype: np.dtype[Any]) -> GpuArray:
        """Return a storage that stands for a NumPy array. It takes no memory yet, so this needs no lock."""
        return GpuArray(self._dropped[self.transient], array.shape, dtype, [], array)

    def pages_of(self, array: GpuArray) -> list[Block]:
        """Return an array's pages. An adopted array is uploaded the first time."""
        if not array.pages and array.adopted is not None:
            self.acquire(self.transient, self.page_sizes(array.adopted.size * array.dtype.itemsize), array.pages)
            self.write(array, 0, array.adopted)
        return array.pages

    def acquire(self, pool: Pool, sizes: list[int], blocks: list[Block]) -> None:
        """Append a block of each size to `blocks`. If memory runs out, their owner still has those to give back."""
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
        """Copy values into the array, from its element `start` on."""
        for page, offset, data in self._pieces(array, start, np.ascontiguousarray(values, array.dtype)):
            self._runtime.write(page, offset, data)

    def read(self, array: GpuArray, start: int, shape: Shape) -> NDArray[Any]:
        """Return a copy of enough elements to fill this shape, from element `start` on."""
        values = np.empty(shape, array.dtype)
        for page, offset, data in self._pieces(array, start, values):
            self._runtime.read(page, offset, data)
        return values

    def _pieces(self, array: GpuArray, start: int, values: NDArray[Any]) -> list[tuple[Block, int, Bytes]]:
        """Cut the bytes of dense `values` where the array's pages end, if they lie in it from element `start` on.

        Each piece is a page, an offset in it, and a view of the bytes that belong there.
        """
        rest = values.reshape(-1).view(np.uint8)
        pieces = []
        page, offset = divmod(start * array.dtype.itemsize, self.page_bytes)
        while rest.size:
            room = self.page_bytes - offset
            pieces.append((array.pages[page], offset, rest[:room]))
            rest = rest[room:]
            page, offset = page + 1, 0
        return pieces

    def _new_slab(self, size: int) -> Slab:
        """Take a slab from the driver. Idle slabs are freed first if they are many, or if there is no room."""
        may_be_many = self._reserved_bytes() > MAX_IDLE_BYTES  # This is much quicker than finding the idle ones.
        if may_be_many and sum(pool.idle_bytes() for pool in self._pools) > MAX_IDLE_BYTES:
            self.release_idle()
        try:
            return self._new_slab_within_heap(size)
        except OutOfMemoryError:
            self.release_idle()
            return self._new_slab_within_heap(size)

    def _new_slab_within_heap(self, size: int) -> Slab:
        """Check the size of the device's heap here, because some drivers overcommit and Kompute does not check."""
        if self._reserved_bytes() + size > self._runtime.adapter.memory_bytes:
            raise out_of_memory(self._runtime.adapter, f"{size:,} more bytes")
        return self._runtime.new_slab(size)

    def _reserved_bytes(self) -> int:
        return sum(pool.reserved_bytes for pool in self._pools)

    def release_idle(self) -> None:
        """Wait for the device, and give every slab without a live block back to the driver."""
        self._runtime.wait()
        self.collect()
        for pool in self._pools:
            pool.trim()
        self._runtime.trim()

    def stats(self) -> GpuPoolStats:
        self.collect()
        pools = (self.persistent, self.transient)
        persist, transient = map(_summary, pools)
        pending = sum(pool.pending_bytes(self._runtime.finished_epoch) for pool in pools)
        live = sum(pool.live_bytes for pool in pools)
        return GpuPoolStats(live, self._peak_bytes, persist, transient, self._reserved_bytes(), pending)


def _summary(pool: Pool) -> str:
    return (
        f"blocks={pool.live_blocks} live_bytes={pool.live_bytes} "
        f"slabs={len(pool.slabs)} reserved_bytes={pool.reserved_bytes}"
    )
