"""These functions rearrange the loops of a launch without changing what it computes.

They look only at lengths and strides, and every backend starts its schedules from them.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from exprc.ir.kernel.kernel import NESTS, Kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop, Nest, points


def specialised(launch: Launch, general: bool = False) -> Launch:
    """Return the same work with what is irrelevant to it removed, so that more of its loops can merge.

    Index terms whose coefficient is 0 leave the kernel, and the addresses that it then does not use get an offset and
    strides of 0. With `general` the terms stay, because the code must serve every launch of the kernel.
    """
    zero_sizes = () if general else [number for number in launch.kernel.coefficients if not launch.sizes[number]]
    kernel = _without_terms(launch.kernel, frozenset(zero_sizes))
    used = set(kernel.addresses)
    if not points(launch.nests[-1]) and kernel.form.is_reduction:
        # An empty sweep has no valid address, yet a load that is hoisted out of it is still made.
        used = {address for address in used if not kernel.swept[address]}
    if len(used) == len(kernel.swept):
        return launch._replace(kernel=kernel)

    def zero_unused(by_address: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([number if address in used else 0 for address, number in enumerate(by_address)])

    def clear_nest(nest: Nest) -> Nest:
        return tuple([Loop(length, zero_unused(strides)) for length, strides in nest])

    nests = tuple(map(clear_nest, launch.nests))
    return launch._replace(kernel=kernel, nests=nests, offsets=zero_unused(launch.offsets))


@functools.lru_cache(maxsize=1 << 10)
def _without_terms(kernel: Kernel, zero_sizes: frozenset[int]) -> Kernel:
    """The cache also makes equal kernels one object, which then works out its cached properties only once."""
    return kernel.without_terms(zero_sizes)


def one_point(kernel: Kernel) -> Launch:
    """Return a launch of the kernel with no loops. It is never run, and serves where only the kernel matters."""
    nests = ((),) * len(NESTS[kernel.form])
    sizes_read = [instruction.detail for instruction in kernel.body if instruction.op == "size"]
    size_count = 1 + max([*kernel.coefficients, *sizes_read], default=0)
    buffers = tuple([Buffer("argument", number) for number in range(len(kernel.buffers))])
    return Launch(kernel, nests, (0,) * len(kernel.swept), (1,) * size_count, buffers, (), "")


def merged(loops: Iterable[Loop], reorder: bool = True) -> list[Loop]:
    """Return as few loops as visit the same points, outermost first.

    Loops of length 1 are dropped. An outer loop merges with an inner one if, for every address, its stride is the
    whole span of the inner loop. With `reorder`, the loops with the largest strides go outermost and any two may
    merge. Without it, the points keep their order, so only neighbours merge.
    """
    remaining = [loop for loop in loops if loop.length != 1]
    if reorder:
        remaining.sort(key=lambda loop: -sum(map(abs, loop.strides)))
    result: list[Loop] = []
    for loop in remaining:
        span = tuple([stride * loop.length for stride in loop.strides])
        first_candidate = 0 if reorder else max(len(result) - 1, 0)
        for index in range(first_candidate, len(result)):
            if result[index].strides == span:
                loop = Loop(result.pop(index).length * loop.length, loop.strides)
                break
        result.append(loop)
    return result


def merged_for(loops: Sequence[Loop], addresses: Sequence[int]) -> list[Loop]:
    """Return as few loops as take these addresses through the same values in the same order. There must be one.

    Only these addresses' strides mean anything in the result.
    """
    result = [loops[0]]
    for loop in loops[1:]:
        outer = result[-1]
        if all(outer.strides[address] == loop.strides[address] * loop.length for address in addresses):
            result[-1] = Loop(outer.length * loop.length, loop.strides)
        else:
            result.append(loop)
    return result


def without(loops: Sequence[Loop], loop: Loop) -> Nest:
    """Return the loops other than this very object. A loop that is only equal to it stays."""
    return tuple([other for other in loops if other is not loop])


class ChunkRun(NamedTuple):
    """A run is some consecutive chunks of a loop that have the same length, so that one launch can take them all."""

    first: int  # This is the index of its first chunk.
    chunks: int
    length: int  # of each chunk


def chunk_runs(length: int, span: int) -> list[ChunkRun]:
    """Cut `length` iterations into a run of full chunks of `span` and, if any are left, a run of one shorter chunk."""
    full_chunks, rest = divmod(length, span)
    runs = [ChunkRun(0, full_chunks, span)]
    if rest:
        runs.append(ChunkRun(full_chunks, 1, rest))
    return runs


def advanced_offsets(offsets: Sequence[int], loop: Loop, iterations: int) -> tuple[int, ...]:
    """Return the value of each address after this many iterations of the loop."""
    return tuple([offset + iterations * stride for offset, stride in zip(offsets, loop.strides, strict=True)])
