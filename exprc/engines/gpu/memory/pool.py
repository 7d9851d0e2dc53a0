"""A pool takes memory from the driver in slabs, and hands it out in blocks. All blocks of a slab have one size class.

Drivers allow as few as 4,096 allocations, and each takes far longer than a dispatch.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from exprc.support.sizes import round_up, size_class

ALIGNMENT = 256  # This is the most that Vulkan lets a device ask of a binding's offset.
SMALLEST_SLAB = 1 << 16
LARGEST_SLAB = 1 << 26  # Only a slab with a single block is larger.


class Slab(Protocol):
    """A slab is one allocation from the driver. Only its runtime knows what else it has."""

    def free(self) -> None: ...


class Block:
    """A block is `capacity` bytes of a slab, from `offset` on. Its latest owner asked for `size` of them."""

    __slots__ = ("capacity", "offset", "size", "slab", "used_until")

    def __init__(self, slab: Any, offset: int, capacity: int) -> None:
        self.slab = slab
        self.offset = offset
        self.capacity = capacity
        self.size = 0
        self.used_until = 0  # While it is free, this is the runtime's epoch in which it was given back.


@functools.lru_cache(maxsize=1 << 12)
def capacity_for(size: int) -> int:
    """Return the capacity of the blocks that serve this size, which names its size class."""
    return round_up(size_class(size)[1], ALIGNMENT)


class Pool:
    """The block that was given back last is handed out first, so that a loop meets the same ones.

    A pool takes no lock, so its callers must.
    """

    def __init__(self, new_slab: Callable[[int], Slab], divides_slabs: bool = True) -> None:
        self._new_slab = new_slab
        self._divides_slabs = divides_slabs
        # The keys of these two are capacities.
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._class_bytes: Counter[int] = Counter()
        self.slabs: dict[Slab, int] = {}  # Each has the number of its blocks.
        self.live_bytes = 0

    def acquire(self, size: int) -> Block:
        capacity = capacity_for(size)
        free = self._free[capacity]
        if not free:
            self._grow(capacity)
        block = free.pop()
        block.size = size
        self.live_bytes += size
        return block

    def _grow(self, capacity: int) -> None:
        """Add a slab that doubles the size class, so that few are needed and at most half of the memory is unused."""
        room = min(max(self._class_bytes[capacity], SMALLEST_SLAB), LARGEST_SLAB)
        count = max(room // capacity, 1) if self._divides_slabs else 1
        slab = self._new_slab(count * capacity)
        self.slabs[slab] = count
        self._class_bytes[capacity] += count * capacity
        self._free[capacity] += [Block(slab, number * capacity, capacity) for number in reversed(range(count))]

    def release(self, blocks: Iterable[Block], epoch: int = 0) -> None:
        """Take blocks back. The device may go on using them until this epoch has finished."""
        for block in blocks:
            block.used_until = epoch
            self.live_bytes -= block.size
            self._free[block.capacity].append(block)

    @property
    def reserved_bytes(self) -> int:
        return self._class_bytes.total()

    @property
    def live_blocks(self) -> int:
        return sum(self.slabs.values()) - sum(map(len, self._free.values()))

    def pending_bytes(self, finished_epoch: int) -> int:
        """Return the bytes of the blocks that were given back, but that work on the device may still use."""
        return sum(block.size for free in self._free.values() for block in free if block.used_until > finished_epoch)

    def idle_slabs(self) -> dict[Slab, int]:
        """Return the slabs without a live block, each with the capacity of its blocks."""
        free_counts = Counter((block.slab, capacity) for capacity, free in self._free.items() for block in free)
        return {slab: capacity for (slab, capacity), count in free_counts.items() if count == self.slabs[slab]}

    def idle_bytes(self) -> int:
        return sum(self.slabs[slab] * capacity for slab, capacity in self.idle_slabs().items())

    def trim(self) -> None:
        """Free the idle slabs. The device must have finished with them."""
        idle = self.idle_slabs()
        for free in self._free.values():
            free[:] = [block for block in free if block.slab not in idle]
        for slab, capacity in idle.items():
            self._class_bytes[capacity] -= self.slabs.pop(slab) * capacity
            slab.free()
