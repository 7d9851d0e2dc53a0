"""These functions find the parts of a recurrence kernel, and cut its steps into several launches.

Each *line* of a recurrence takes its *carries* through the *steps* in order. If the kernel has sums, a line has a set
of carries for each point of the inner loop, and each sum runs over that loop anew at every step.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.op_table import identity
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Launch, Loop, NewBuffer, points
from exprc.ir.kernel.loop_nests import ChunkRun, advanced_offsets, chunk_runs
from exprc.ir.kernel.scan import scan_loops
from exprc.support.sizes import ceil_div


class RecurrenceParts(NamedTuple):
    """These are the pieces of a recurrence kernel. The stores of the last carries are the kernel's `kept_stores`."""

    starts: dict[int, int]  # Each carry has the value of this instruction at the first step.
    updates: dict[int, int]  # It has the value of this one at the next step.
    sums: dict[int, int]  # Each sum adds up this instruction.
    state_stores: list[Store]  # These are made at every step, for each point of the inner loop.
    sum_stores: list[Store]  # These are made at every step, after the inner loop.
    carried: frozenset[int]  # These instructions depend on a carry.
    changing: frozenset[int]  # These differ from step to step.

    @property
    def state_roots(self) -> list[int]:
        """The instructions that a step evaluates for each point of the inner loop, with all that they need."""
        stored = [operand for store in self.state_stores for operand in store.operands]
        return [*self.updates.values(), *self.sums.values(), *stored]


@functools.lru_cache(maxsize=1 << 10)
def recurrence_parts(kernel: Kernel) -> RecurrenceParts:
    """Take a kernel of the recurrence form apart."""
    updates = dict(kernel.carries)
    sums = {number: kernel.body[number].operands[0] for number in kernel.live if kernel.body[number].op == "reduce"}
    summed, carried = kernel.depending_on(sums.__contains__), kernel.depending_on(kernel.is_accumulated)
    return RecurrenceParts(
        {carry: kernel.body[carry].operands[0] for carry in updates},
        updates,
        sums,
        [store for store in kernel.swept_stores if store.value not in summed],
        [store for store in kernel.swept_stores if store.value in summed],
        carried,
        carried | kernel.swept_values,
    )


def in_sequence(launch: Launch, span: int, new_buffer: NewBuffer) -> Iterator[Launch]:
    """Yield launches of one kernel that take `span` steps each, and hand the carries on through new arrays."""
    kernel, (lines, _, inner), steps = launch.kernel, launch.nests, scan_loops(launch)[0]
    arrays = [new_buffer(points(lines, inner) * kernel.body[carry].dtype.size) for carry, _ in kernel.carries]
    accesses = 2 * len(arrays)
    dense = dense_strides(tuple([loop.length for loop in (*inner, *lines)]))
    loops = [
        Loop(loop.length, (*loop.strides, 0, *[stride] * accesses))
        for loop, stride in zip((*inner, *lines), dense, strict=True)
    ]
    resuming = launch._replace(kernel=_resuming(kernel), buffers=(*launch.buffers, *arrays))
    for first in range(0, steps.length, span):
        some_steps = Loop(min(span, steps.length - first), (*steps.strides, 0, *[0] * accesses))
        yield resuming._replace(
            nests=(tuple(loops[len(inner) :]), (some_steps,), tuple(loops[: len(inner)])),
            offsets=(*advanced_offsets(launch.offsets, steps, first), min(first, 1), *[0] * accesses),
        )


def _resuming(kernel: Kernel) -> Kernel:
    """Return the kernel with a buffer for each carry, which it stores at its end and may start from.

    Its first new address is 0 in the launch that takes the first step. Each carry then has one to load and to store.
    """
    first_address, no_displacement, no_guard, is_first = len(kernel.swept), 0, 1, 4
    body = [
        *PLAIN_ACCESS,
        Instruction("position", INT64, (), first_address),
        Instruction("literal", INT64, (), "0"),
        Instruction("equal", BOOL, (2, 3)),
    ]
    buffers, numbers, stores = list(kernel.buffers), list[int](), list[Store]()
    for instruction in kernel.body:
        operands, dtype = tuple([numbers[operand] for operand in instruction.operands]), instruction.dtype
        if instruction.op == "carry":
            address = first_address + 1 + 2 * len(stores)
            body.append(Instruction("load", dtype, (no_displacement, no_guard), (len(buffers), address)))
            body.append(Instruction("where", dtype, (is_first, *operands, len(body) - 1)))
            stores.append(Store(len(buffers), address + 1, len(body), no_displacement, no_guard))
            buffers.append(dtype)
            operands = (len(body) - 1,)
        numbers.append(len(body))
        body.append(instruction._replace(operands=operands))
    return dataclasses.replace(
        kernel,
        body=tuple(body),
        stores=(*(store.renumbered(numbers.__getitem__) for store in kernel.stores), *stores),
        buffers=tuple(buffers),
        swept=(*kernel.swept, *[False] * (1 + 2 * len(stores))),
        carries=tuple([(numbers[carry], numbers[update]) for carry, update in kernel.carries]),
    )


class RunningTotal(NamedTuple):
    """This describes a recurrence with one carry, which an op that gives the same bits in any grouping takes on."""

    carry: int
    update: int  # This applies the op to the carry and the term.
    term: int
    op: str
    neutral: float


@functools.lru_cache(maxsize=1 << 10)
def running_total(kernel: Kernel) -> RunningTotal | None:
    """Return the parts of a recurrence if its steps can be taken in parallel."""
    parts, ((carry, update), *others) = recurrence_parts(kernel), kernel.carries
    op, dtype, operands, _ = kernel.body[update]
    if others or parts.sums or len(operands) != 2 or operands[0] != carry or operands[1] in parts.carried:
        return None
    neutral = neutral_value(op, dtype)
    rounds = dtype.kind == "f" and op in ("add", "multiply")
    return None if neutral is None or rounds else RunningTotal(carry, update, operands[1], op, neutral)


def neutral_value(op: str, dtype: DType) -> float | None:
    """Return the number that leaves the other operand of an associative op as it is, or None for any other op."""
    if dtype is BOOL:
        return {"bitwise_and": True, "bitwise_or": False, "bitwise_xor": False}.get(op)
    if op in ("add", "multiply", "maximum", "minimum"):
        return identity(op, dtype)
    if op == "bitwise_and":
        return -1 if dtype.kind == "i" else dtype.limits[1]
    return 0 if op in ("bitwise_or", "bitwise_xor") else None


def in_parallel(launch: Launch, span: int, new_buffer: NewBuffer) -> Iterator[Launch]:
    """Yield launches that do the work of a running total, which stores no last carry, in chunks of `span` steps.

    The first finds each chunk's total, the second gives each chunk its start, and the others run the chunks from there.
    """
    kernel, lines, steps = launch.kernel, launch.nests[0], scan_loops(launch)[0]
    total, count = running_total(kernel), ceil_div(steps.length, span)
    assert total is not None and not kernel.kept_stores
    dtype, runs = kernel.body[total.carry].dtype, chunk_runs(steps.length, span)
    buffers = (*launch.buffers, *(new_buffer(points(lines) * count * dtype.size) for _ in range(2)))
    dense = dense_strides((*(loop.length for loop in lines), count))
    outer = [Loop(loop.length, (*loop.strides, stride, stride)) for loop, stride in zip(lines, dense, strict=False)]
    total_chunks, find_starts, run_chunks = _chunk_kernels(kernel, total)

    def over_chunks(stage: Kernel, run: ChunkRun) -> Launch:
        chunks = Loop(run.chunks, (*(span * stride for stride in steps.strides), 1, 1))
        nests = ((*outer, chunks), (Loop(run.length, (*steps.strides, 0, 0)),), ())
        offsets = (*advanced_offsets(launch.offsets, steps, run.first * span), run.first, run.first)
        return launch._replace(kernel=stage, nests=nests, offsets=offsets, buffers=buffers)

    yield from (over_chunks(total_chunks, run) for run in runs)
    nests = (tuple(outer), (Loop(count, (*[0] * len(launch.offsets), 1, 1)),), ())
    yield launch._replace(kernel=find_starts, nests=nests, offsets=(*launch.offsets, 0, 0), buffers=buffers)
    yield from (over_chunks(run_chunks, run) for run in runs)


def _chunk_kernels(kernel: Kernel, total: RunningTotal) -> tuple[Kernel, Kernel, Kernel]:
    """Return the three kernels of `in_parallel`. Each has two new buffers and addresses: the totals and the starts."""
    dtype, plain = kernel.body[total.carry].dtype, (0, 1)
    totals, starts = ((len(kernel.buffers) + n, len(kernel.swept) + n) for n in range(2))
    added = [
        *PLAIN_ACCESS,
        Instruction("literal", dtype, (), repr(total.neutral)),
        Instruction("load", dtype, plain, totals),
        Instruction("load", dtype, plain, starts),
    ]
    neutral, chunk_total, chunk_start, shift = 2, 3, 4, len(added)
    body = [*added, *(x._replace(operands=tuple([n + shift for n in x.operands])) for x in kernel.body)]
    carry, update, term = total.carry + shift, total.update + shift, total.term + shift

    def stage(start: int, step_term: int, stores: list[Store], steps_over_chunks: bool) -> Kernel:
        changed = list(body)
        changed[carry] = body[carry]._replace(operands=(start,))
        changed[update] = body[update]._replace(operands=(carry, step_term))
        return dataclasses.replace(
            kernel,
            body=tuple(changed),
            stores=tuple(stores),
            buffers=(*kernel.buffers, dtype, dtype),
            swept=(*kernel.swept, steps_over_chunks, steps_over_chunks),
            carries=((carry, update),),
        )

    return (
        stage(neutral, term, [Store(*totals, carry, *plain)], False),
        stage(body[carry].operands[0], chunk_total, [Store(*starts, carry, *plain)], True),
        stage(chunk_start, term, [store.renumbered(lambda n: n + shift) for store in kernel.stores], False),
    )
