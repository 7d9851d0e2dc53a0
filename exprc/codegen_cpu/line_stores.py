"""Computes and stores one line of results, in aligned vectors that may bypass the cache."""

from collections.abc import Callable, Sequence

from exprc.codegen_cpu.llvm.values import I64, Value
from exprc.codegen_cpu.schedule import Stride
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.writer import MAX_LANES, KernelWriter, VectorAxis
from exprc.ir.kernel.kernel import Store, operands_of

# A shorter line does not earn back the masked step that aligns it.
ALIGNED_FROM_VECTORS = 8
# Bodies in this range of cost are limited by the latency of their own chains, so several vectors run interleaved.
INTERLEAVED_COSTS = range(12, 120)
NARROW_INTERLEAVED_COSTS = range(12, 200)  # with vectors narrower than a cache line: a fifth of GELU's time on Zen 3


def _interleaved(writer: KernelWriter, cost: int) -> int:
    if writer.target.vector_bytes >= CACHE_LINE:
        return 2 if cost in INTERLEAVED_COSTS else 1
    if writer.max_unroll > 2 and cost in NARROW_INTERLEAVED_COSTS:
        return writer.max_unroll
    # Even for a cheap body: streaming half a cache line a step slows unaligned rows by half on Zen 3.
    return 2 if cost < INTERLEAVED_COSTS.stop else 1


def store_line(
    line: Scope,
    axis: VectorAxis,
    stores: Sequence[Store],
    start: Value,
    stop: Value,
    seed: Callable[[Scope], None] = lambda scope: None,
    seeded: Sequence[int] = (),
    most_lanes: int = MAX_LANES,
) -> None:
    """`seed` gives each vector's scope the values `seeded`, which the body then need not compute."""
    writer, kernel = line.writer, line.writer.kernel
    roots = operands_of(stores)
    line.hoist(roots, axis.varying)
    needed = kernel.reached(roots, lambda number: number in seeded or number in line.values)
    cost = sum(kernel.body[number].cost for number in needed if number in axis.varying and number not in seeded)
    lanes = min(axis.lanes([store.value for store in stores], _interleaved(writer, cost)), most_lanes)

    head: Value | None = None
    streaming: list[Value | None] = []
    for store in stores:
        if axis.strides[store.address] is not Stride.UNIT or store.displacement in axis.varying:
            streaming.append(None)
            continue
        size = kernel.buffers[store.buffer].size
        alignment = min(lanes * size, CACHE_LINE)
        pointer = line.pointer(store.buffer, store.address, store.displacement)[0]
        first = pointer.to(I64) + start * size
        if head is None:
            aligns = stop - start >= ALIGNED_FROM_VECTORS * lanes
            if size < 4 and not writer.target.masks(8 * size):  # a masked step then costs more than it saves
                aligns &= writer.argument("streaming").differs(0)
            head = aligns.select((-first & alignment - 1) / size, 0)
        with writer.function.when(writer.argument("streaming").differs(0)):  # the masked tail does not stream
            writer.function.prefetch(pointer.offset((stop - 1) * size), level=3)
        aligned = (first + head * size & alignment - 1).equals(0)
        streaming.append(writer.argument("streaming").differs(0) & aligned if lanes * size >= 16 else None)

    def body(index: Value, mask: Value | None) -> None:
        scope = line.vector(axis, index, lanes, mask)
        seed(scope)
        scope.store(stores, streaming)

    axis.each_vector(start, stop, lanes, body, head=head)


def finish_streaming(writer: KernelWriter) -> None:
    """On x86, streaming stores are not ordered before the store that announces a task's end."""
    if writer.target.is_x86:
        with writer.function.when(writer.argument("streaming").differs(0)):
            writer.function.call_void("llvm.x86.sse.sfence")
