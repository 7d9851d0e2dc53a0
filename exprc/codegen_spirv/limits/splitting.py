"""These rewrites shrink a launch that is too large for one dispatch, by halving a loop or by packing arrays."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from exprc.codegen_spirv.limits.windows import Window
from exprc.ir.graph.dtypes import DType
from exprc.ir.kernel.kernel import copy_kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop, NewBuffer
from exprc.ir.kernel.loop_nests import advanced_offsets


def halves(launch: Launch, nest: int, level: int) -> Iterator[Launch]:
    """Yield a launch for the first part of the loop `launch.nests[nest][level]`, and then one for the rest."""
    loops = launch.nests[nest]
    loop = loops[level]
    middle = 1 << ((loop.length - 1).bit_length() - 1)  # With a power of two, the second part starts aligned.
    for start, length in ((0, middle), (middle, loop.length - middle)):
        cut_nest = (*loops[:level], Loop(length, loop.strides), *loops[level + 1 :])
        nests = (*launch.nests[:nest], cut_nest, *launch.nests[nest + 1 :])
        yield launch._replace(nests=nests, offsets=advanced_offsets(launch.offsets, loop, start))


def packed(
    launch: Launch,
    windows: Sequence[Window],
    excess: int,
    sizes: Mapping[Buffer, int],
    new_buffer: NewBuffer,
    page_bytes: int,
) -> list[Launch]:
    """Return launches that do the same work with up to `excess` fewer bindings, or just the launch if none can go.

    The smallest arrays of each dtype among `windows` are copied into one new array of at most a page, the *pack*. The
    launch works on the packs, and then the arrays that it has written are copied back.
    """
    copies_in, copies_out = [], []
    buffers, offsets = list(launch.buffers), list(launch.offsets)
    for dtype, group in _packing_groups(windows, excess, sizes, page_bytes).items():
        if len(group) == 1:
            continue
        pack, start = new_buffer(sum(max(sizes[window.buffer], dtype.size) for window in group)), 0
        for window in group:
            length = sizes[window.buffer] // dtype.size
            copies_in.append(_copy(launch, dtype, length, (window.buffer, pack), (0, start)))
            if any(access.writes for access in window.accesses):
                copies_out.append(_copy(launch, dtype, length, (pack, window.buffer), (start, 0)))
            for access in window.accesses:
                buffers[access.buffer] = pack
                offsets[access.address] += start
            start += max(length, 1)
    return [*copies_in, launch._replace(buffers=tuple(buffers), offsets=tuple(offsets)), *copies_out]


def _packing_groups(
    windows: Sequence[Window], excess: int, sizes: Mapping[Buffer, int], page_bytes: int
) -> dict[DType, list[Window]]:
    """Choose the arrays for each dtype's pack, smallest first, until `excess` bindings are saved or no more fit."""
    groups: dict[DType, list[Window]] = defaultdict(list)
    filled: Counter[DType] = Counter()
    for window in sorted(windows, key=lambda window: sizes[window.buffer]):
        filled[window.dtype] += max(sizes[window.buffer], window.dtype.size)
        if excess > 0 and filled[window.dtype] <= page_bytes:
            if groups[window.dtype]:  # The first array saves nothing, because the pack needs a binding too.
                excess -= 1
            groups[window.dtype].append(window)
    return groups


def _copy(
    launch: Launch, dtype: DType, length: int, buffers: tuple[Buffer, Buffer], offsets: tuple[int, int]
) -> Launch:
    """Return a launch that copies `length` elements. Each pair has the source first and the target second."""
    return Launch(copy_kernel(dtype, dtype), ((Loop(length, (1, 1)),),), offsets, (), buffers, (), launch.reason)
