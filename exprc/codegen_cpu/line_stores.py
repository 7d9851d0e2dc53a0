"""This module emits the loop that computes and stores one line of results, with which most variants end.

The loop aligns its vectors to the memory that it writes, so that large results can be stored with streaming stores,
which bypass the cache.
"""

from collections.abc import Callable, Sequence

from exprc.codegen_cpu.llvm.values import I64, Value
from exprc.codegen_cpu.loops import MAX_LANES, VectorAxis
from exprc.codegen_cpu.schedule import Stride, stored_bytes
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel.kernel import Store, operands_of

# A line of fewer vectors than this does not earn back the masked step that aligns it.
ALIGNED_FROM_VECTORS = 8
# Bodies in this range of cost are limited by the latency of their own chains, so several vectors run interleaved.
INTERLEAVED_COSTS = range(12, 120)
# This range serves where vectors are narrower than a cache line. It is worth a fifth of GELU's time on Zen 3.
NARROW_INTERLEAVED_COSTS = range(12, 200)


def _interleaved_registers(writer: KernelWriter, cost: int) -> int:
    """Return how many vector registers of results one iteration computes, for a body of this cost."""
    if cost >= INTERLEAVED_COSTS.stop and writer.kernel.computes_complex_numbers:
        # Such formulas are long chains through divisions and roots. Four registers take a third of the time of one
        # for an unrolled `z = z * z + c` under `abs(z) < 2` on Zen 5, and three quarters for `sqrt`.
        return writer.max_unroll
    if writer.target.vector_bytes >= CACHE_LINE:
        return 2 if cost in INTERLEAVED_COSTS else 1
    if writer.max_unroll > 2 and cost in NARROW_INTERLEAVED_COSTS:
        return writer.max_unroll
    # Even a cheap body gets two, because streaming half a cache line a step slows unaligned rows by half on Zen 3.
    return 2 if cost < INTERLEAVED_COSTS.stop else 1


def store_line(
    line: Scope,
    axis: VectorAxis,
    stores: Sequence[Store],
    start: Value,
    stop: Value,
    seed: Callable[[Scope], None] = lambda scope: None,
    seeded: Sequence[int] = (),
    max_lanes: int = MAX_LANES,
    aligns: bool = True,
) -> None:
    """Emit the loop that computes and makes `stores` for the points from `start` to `stop` along `axis`.

    `seed` gives each vector's scope the values of the instructions `seeded`, which the body then need not compute. That
    is how a form passes in its sums. The schedule must set the argument "streaming", and a variant for which it can be
    true must end with `finish_streaming`. Without `aligns`, a line is neither aligned nor streamed, and starts sooner.
    """
    writer, kernel = line.writer, line.writer.kernel
    roots = operands_of(stores)
    line.hoist(roots, axis.varying)
    needed = kernel.reached(roots, lambda number: number in seeded or number in line.values)
    cost = sum(kernel.body[number].cost for number in needed if number in axis.varying and number not in seeded)
    lanes = min(axis.lanes([store.value for store in stores], _interleaved_registers(writer, cost)), max_lanes)

    head: Value | None = None  # So many elements come before the first contiguous store is aligned.
    streaming: list[Value | None] = []
    for store in stores if aligns else ():
        stride = axis.strides[store.address]
        is_contiguous = stride is Stride.UNIT or (stride is Stride.PAIRED and store.address in kernel.pairs)
        if not is_contiguous or store.displacement in axis.varying:
            streaming.append(None)
            continue
        size = stored_bytes(kernel, store) if stride is Stride.PAIRED else kernel.buffers[store.buffer].size
        alignment = min(lanes * size, CACHE_LINE)
        pointer = line.pointer(store.buffer, store.address, store.displacement)[0]
        first = pointer.to(I64) + start * size
        if head is None:
            has_head = stop - start >= ALIGNED_FROM_VECTORS * lanes
            if size < 4 and not writer.target.has_masked_access(8 * size):
                # The masked step then costs more than it saves, unless it lets the stores bypass the cache.
                has_head &= writer.argument("streaming").differs(0)
            head = has_head.select((-first & (alignment - 1)) / size, 0)
        with writer.function.when(
            writer.argument("streaming").differs(0)
        ):  # The masked tail does not bypass the cache.
            writer.function.prefetch(pointer.offset((stop - 1) * size), level=3)
        aligned = ((first + head * size) & (alignment - 1)).equals(0)
        streaming.append(writer.argument("streaming").differs(0) & aligned if lanes * size >= 16 else None)

    def body(index: Value, mask: Value | None) -> None:
        scope = line.vector(axis, index, lanes, mask)
        seed(scope)
        scope.store(stores, streaming)

    axis.each_vector(start, stop, lanes, body, head=head)


def finish_streaming(writer: KernelWriter) -> None:
    """Emit a fence, because on x86 streaming stores are not ordered before the store that announces a task's end."""
    if writer.target.is_x86:
        with writer.function.when(writer.argument("streaming").differs(0)):
            writer.function.call_void("llvm.x86.sse.sfence")
