"""Arrays in awkward layouts, placed so that an access outside their elements crashes or shows."""

import math
import mmap
from dataclasses import dataclass

import numpy as np

from tests.systems import forbid_access

SENTINEL = 0x7B  # as any dtype, a number far from the tests' data


def guarded_bytes(size, at_end=True):
    """Sentinel bytes that end, or start, at a page that cannot be touched. Their `base` includes the slack."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, room + mmap.PAGESIZE):
        forbid_access(pages.ctypes.data + guard, mmap.PAGESIZE)
    usable = pages[mmap.PAGESIZE : mmap.PAGESIZE + room]
    usable[:] = SENTINEL
    return usable, room - size if at_end else 0


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] | None = None  # the axes, outermost in memory first
    steps: tuple[int, ...] | None = None  # for each axis: 1 is dense, 0 repeats, and others skip or reverse
    at_end: bool = True
    misalignment: int = 0  # in bytes
    big_endian: bool = False


def random_layout(random, ndim, writable):
    at_end = random.random() < 0.7
    if random.random() < 0.5:
        return Layout(at_end=at_end)
    order = random.sample(range(ndim), ndim) if random.random() < 0.6 else range(ndim)
    steps = [random.choice([1, 1, 1, 1, -1, 2, -3, 1 if writable else 0]) for _ in range(ndim)]
    return Layout(tuple(order), tuple(steps), at_end, int(random.random() < 0.15), random.random() < 0.05)


class Placed:
    """`array` holds `values`, except that along an axis whose step is 0 it repeats the first of them."""

    def __init__(self, values, layout=None):
        layout, shape = layout or Layout(), values.shape
        steps = layout.steps or (1,) * values.ndim
        strides, reach = [0] * values.ndim, values.itemsize
        for axis in reversed(layout.order or range(values.ndim)):
            strides[axis] = reach * steps[axis]
            reach *= max(shape[axis] * abs(steps[axis]), 1)
        extents = [stride * (length - 1) for stride, length in zip(strides, shape, strict=True)] * bool(values.size)
        size = sum(map(abs, extents)) + values.itemsize * bool(values.size)
        self._bytes, start = guarded_bytes(size + layout.misalignment, layout.at_end)
        start += layout.misalignment * (not layout.at_end) - sum(min(extent, 0) for extent in extents)
        dtype = values.dtype.newbyteorder(">") if layout.big_endian else values.dtype
        self.array = np.ndarray(shape, dtype, self._bytes, start, strides) if values.size else values.astype(dtype)
        first = (*(slice(None if step else 1) for step in steps), ...)
        self.array[first] = values[first]

    def assert_gaps_untouched(self):
        values = self.array.copy()
        self.array[...] = np.full(self.array.itemsize, SENTINEL, np.uint8).view(self.array.dtype)[0]
        if self.array.dtype == bool:
            self.array.view(np.uint8)[...] = SENTINEL
        untouched = (self._bytes == SENTINEL).all()
        self.array[...] = values
        assert untouched, "memory between or beside the array's elements was written"


def guarded(shape, dtype):
    return Placed(np.full(math.prod(shape) * np.dtype(dtype).itemsize, SENTINEL, np.uint8).view(dtype).reshape(shape))
