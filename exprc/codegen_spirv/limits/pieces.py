"""Rewrites a launch that is too large for one dispatch: by halving a loop, or by packing arrays together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from exprc.codegen_spirv.limits.ranges import Window
from exprc.ir.graph.dtypes import DType
from exprc.ir.kernel.kernel import copy_kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop
from exprc.ir.kernel.stages import NewBuffer


def halves(launch: Launch, nest: int, level: int) -> Iterator[Launch]:
    """The first part of a loop, then the second."""
    loops = launch.nests[nest]
    length, strides = loops[level]
    middle = 1 << (length - 1).bit_length() - 1  # a power of two, so that the second part starts aligned
    for start, count in ((0, middle), (middle, length - middle)):
        cut = (*loops[:level], Loop(count, strides), *loops[level + 1 :])
        offsets = tuple([offset + start * stride for offset, stride in zip(launch.offsets, strides, strict=True)])
        yield launch._replace(nests=(*launch.nests[:nest], cut, *launch.nests[nest + 1 :]), offsets=offsets)


def packed(
    launch: Launch,
    windows: Sequence[Window],
    excess: int,
    sizes: Mapping[Buffer, int],
    new_buffer: NewBuffer,
    page_bytes: int,
) -> list[Launch]:
    """The launch with the smallest arrays of each dtype copied into one page, until `excess` are gone or none fits."""
    groups: dict[DType, list[Window]] = defaultdict(list)
    filled: Counter[DType] = Counter()
    for window in sorted(windows, key=lambda window: sizes[window.buffer]):
        filled[window.dtype] += max(sizes[window.buffer], window.dtype.size)
        if excess > 0 and filled[window.dtype] <= page_bytes:
            excess -= bool(groups[window.dtype])
            groups[window.dtype].append(window)
    before, after, buffers, offsets = [], [], list(launch.buffers), list(launch.offsets)
    for dtype, group in groups.items():
        if len(group) == 1:
            continue
        pack, start = new_buffer(sum(max(sizes[window.buffer], dtype.size) for window in group)), 0
        for window in group:
            length = sizes[window.buffer] // dtype.size
            before.append(_copy(launch, dtype, length, (window.buffer, pack), (0, start)))
            if any(access.writes for access in window.accesses):
                after.append(_copy(launch, dtype, length, (pack, window.buffer), (start, 0)))
            for access in window.accesses:
                buffers[access.buffer] = pack
                offsets[access.address] += start
            start += max(length, 1)
    return [*before, launch._replace(buffers=tuple(buffers), offsets=tuple(offsets)), *after]


def _copy(
    launch: Launch, dtype: DType, length: int, buffers: tuple[Buffer, Buffer], offsets: tuple[int, int]
) -> Launch:
    return Launch(copy_kernel(dtype, dtype), ((Loop(length, (1, 1)),),), offsets, (), buffers, (), launch.reason)
