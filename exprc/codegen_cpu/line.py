"""Computes and stores one line of results, in aligned vectors that may bypass the cache."""

from collections.abc import Callable, Sequence

from exprc.codegen_cpu.schedule import Stride
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.values import I64, Value
from exprc.codegen_cpu.writer import KernelWriter, VectorAxis
from exprc.ir.kernel import Store, operands_of

# A shorter line does not earn back the masked step that aligns it.
ALIGNED_FROM_VECTORS = 8
# Bodies in this range of cost are limited by the latency of their own chains, so two vectors run interleaved.
INTERLEAVED_COSTS = range(12, 120)


def store_line(
    line: Scope,
    axis: VectorAxis,
    stores: Sequence[Store],
    start: Value,
    stop: Value,
    seed: Callable[[Scope], None] = lambda scope: None,
    seeded: Sequence[int] = (),
) -> None:
    """`seed` gives each vector's scope the values `seeded`, which the body then need not compute."""
    writer, kernel = line.writer, line.writer.kernel
    roots = operands_of(stores)
    line.hoist(roots, axis.varying)
    needed = kernel.reached(roots, lambda number: number in seeded or number in line.values)
    cost = sum(kernel.body[number].cost for number in needed if number in axis.varying and number not in seeded)
    lanes = axis.lanes([store.value for store in stores], 2 if cost in INTERLEAVED_COSTS else 1)

    head: Value | None = None
    streaming: list[Value | None] = []
    for store in stores:
        if axis.strides[store.address] is not Stride.UNIT or store.displacement in axis.varying:
            streaming.append(None)
            continue
        size = kernel.buffers[store.buffer].size
        alignment = min(lanes * size, 64)
        first = line.pointer(store.buffer, store.address, store.displacement)[0].to(I64) + start * size
        if head is None:
            head = (stop - start >= ALIGNED_FROM_VECTORS * lanes).select((-first & alignment - 1) / size, 0)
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
