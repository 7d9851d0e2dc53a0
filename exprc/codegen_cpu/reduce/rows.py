"""This module writes the reduce form with the lanes along a swept loop, as in a sum over an array's last axis.

A row is all the points that reduce to one result. The code passes over a row once for each of the kernel's sweeps,
combines the lanes at the end of each, and then makes the stores.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from exprc.codegen_cpu.accumulators import Accumulator, Total, reduce_lanes
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Value, smaller
from exprc.codegen_cpu.loops import Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.elementwise.op import COSTLY
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.kernel import Kernel, operands_of

# A lane adds this many terms plainly before they join the total. That is as many as NumPy's pairwise sum does.
BLOCK_STEPS = 16
# The first sweep prefetches this far ahead, or memory would idle while later sweeps reread the row from the cache.
# That is worth a quarter of LayerNorm's time on Zen 4.
PREFETCH_ELEMENTS = 2048


class RowsVariant(FrozenRecord):
    """This variant reduces one row at a time, with the running totals in registers."""

    strides: Strides  # These run along the vector axis.
    segmented: bool  # The swept loops do not merge into one, so a row is several segments along the vector axis.
    split: bool  # A row is cut into chunks that are tasks of their own, and each sweep has a phase.
    caches: bool  # Costly values stay in scratch for later sweeps.

    def write(self, writer: KernelWriter) -> None:
        _RowsWriter(writer, self).write()


@functools.lru_cache(maxsize=1 << 10)
def worth_caching(kernel: Kernel) -> dict[int, int]:
    """Return the costly floats that more than one sweep needs, each with the sweep that first computes it.

    Softmax's exponentials are an example. The stores along the row count as one more sweep.
    """
    roots_by_sweep = [[x for number in sweep for x in kernel.body[number].operands] for sweep in kernel.sweeps]
    roots_by_sweep.append(operands_of(kernel.swept_stores))
    first_sweep: dict[int, int] = {}
    cached: dict[int, int] = {}

    def swept_values_for(roots: list[int], stop_at: dict[int, int]) -> list[int]:
        reached = kernel.reached(roots, lambda number: number in stop_at or number not in kernel.swept_values)
        return [number for number in reached if number in kernel.swept_values]

    for sweep, roots in enumerate(roots_by_sweep):
        for number in swept_values_for(roots, first_sweep):
            if number not in first_sweep:
                first_sweep[number] = sweep
            elif kernel.body[number].dtype.kind == "f":
                cost_to_recompute = sum(kernel.body[x].cost for x in swept_values_for([number], cached))
                if cost_to_recompute >= COSTLY:
                    cached[number] = first_sweep[number]
    return cached


class _RowsWriter:
    def __init__(self, writer: KernelWriter, variant: RowsVariant) -> None:
        self.writer, self.variant = writer, variant
        self.kernel, self.function = writer.kernel, writer.function
        self.axis = VectorAxis(writer, "vector", variant.strides)
        candidates = worth_caching(self.kernel) if variant.caches else {}
        self.cached = {number: sweep for number, sweep in candidates.items() if number in self.axis.varying}
        zero = self.function.constant(I64, 0)
        self.chunk, self.tile = writer.task_coordinates("chunks_now") if variant.split else (zero, writer.task)
        self.start, self.stop = self._range("vector", self.axis.length)

    def _range(self, name: str, total: Value) -> tuple[Value, Value]:
        """Return the part of the vector axis, or of the segments, that this task's chunk covers."""
        if not self.variant.split:
            return total.like(0), total
        start = self.chunk * self.writer.argument(f"{name}_step")
        return start, smaller(start + self.writer.argument(f"{name}_span"), total)

    def write(self) -> None:
        writer, kernel, launch = self.writer, self.kernel, Scope.of_launch(self.writer)
        rows = Lines(writer, "lines", kernel.addresses)
        first_row, stop_row = writer.block_range(self.tile, "height", writer.argument("line_count"))
        write_sweep = self._sweep_in_chunks if self.variant.split else self._sweep
        with rows.each(launch.offsets, first_row, stop_row) as offsets:
            row = launch.at(offsets)
            for sweep, numbers in enumerate(kernel.sweeps):
                accumulators = [Accumulator(writer, number) for number in numbers]
                row.values.update(zip(numbers, write_sweep(row, accumulators, sweep), strict=True))
            self._store(row)
        if kernel.swept_stores:
            finish_streaming(writer)

    @contextmanager
    def _segments(self, row: Scope, carry: Sequence[Variable] = ()) -> Iterator[Scope]:
        """Emit a loop over the row's segments, if it has several, and yield the scope of each."""
        if not self.variant.segmented:
            yield row
            return
        segments = Lines(self.writer, "segments", [a for a in self.kernel.addresses if self.kernel.swept[a]])
        start, stop = self._range("segments", self.writer.argument("segment_count"))
        with segments.each(row.offsets, start, stop, carry) as offsets:
            yield row.at(offsets)

    def _sweep(self, row: Scope, accumulators: list[Accumulator], sweep: int) -> list[Value]:
        """Emit one pass over this task's part of the row, and return each accumulator's result as a scalar."""
        kernel, axis = self.kernel, self.axis
        roots = [operand for accumulator in accumulators for operand in accumulator.operands]
        row.hoist(roots, kernel.swept_values)
        from_scratch = self._needed_from_scratch(roots, sweep)
        to_scratch = [number for number, made_in in self.cached.items() if made_in == sweep]
        needed = kernel.reached(roots, lambda number: number in from_scratch or number in row.values)
        cost = sum(kernel.body[number].cost for number in needed if number in axis.varying)
        # Several independent registers hide the latency of accumulating, which a costly body does by itself.
        registers = 4 if cost * len(accumulators) <= 6 else 2 if cost <= 3 * COSTLY else 1
        lanes, total_lanes = axis.lanes(roots, registers), axis.lanes(roots)
        totals = [[Variable(part) for part in accumulator.empty(total_lanes)] for accumulator in accumulators]
        carry = [part for total in totals for part in total]
        with self._segments(row, carry) as segment:
            segment.hoist(roots, axis.varying)
            with self.function.for_range(self.start, self.stop, BLOCK_STEPS * lanes, carry=carry) as first:
                blocks = [Variable(accumulator.start(lanes)) for accumulator in accumulators]

                def body(index: Value, mask: Value | None) -> None:
                    scope = segment.vector(axis, index, lanes, mask)
                    if sweep == 0 and len(kernel.sweeps) > 1:
                        scope = scope.prefetching(lambda address: PREFETCH_ELEMENTS)
                    self._load_from_scratch(scope, from_scratch)
                    for accumulator, block in zip(accumulators, blocks, strict=True):
                        block.value = accumulator.step(block.value, scope)
                    for number in to_scratch:
                        self.function.store(scope.get_vector(number), self._cached_at(number, index))

                axis.each_vector(first, smaller(first + BLOCK_STEPS * lanes, self.stop), lanes, body, blocks)
                for accumulator, block, (result, error) in zip(accumulators, blocks, totals, strict=True):
                    narrowed = reduce_lanes(accumulator.op, block.value, total_lanes)
                    result.value, error.value = accumulator.add_block(Total(result.value, error.value), narrowed)
        return [reduce_lanes(each.op, result.value) for each, (result, _) in zip(accumulators, totals, strict=True)]

    def _sweep_in_chunks(self, row: Scope, accumulators: list[Accumulator], sweep: int) -> list[Value]:
        """Emit a sweep of a split row, and return its results for the whole row.

        In the sweep's own phase, each task leaves its chunk's partial results in shared memory and returns. In every
        later phase, each task combines those in the chunks' order.
        """
        writer, function, chunks = self.writer, self.function, self.writer.argument("chunks")
        accumulated = [number for numbers in self.kernel.sweeps for number in numbers]

        def partial_at(accumulator: Accumulator, chunk: Value) -> Value:
            shared = writer.buffer("shared")
            word = (self.tile * len(accumulated) + accumulated.index(accumulator.number)) * chunks + chunk
            return shared.offset(word, I64)

        with function.when(writer.argument("phase").equals(sweep)):
            partials = self._sweep(row.at(row.offsets), accumulators, sweep)
            for accumulator, partial in zip(accumulators, partials, strict=True):
                function.store(partial, partial_at(accumulator, self.chunk))
            function.ret()
        results = []
        for accumulator in accumulators:
            result, error = map(Variable, accumulator.empty(1))
            with function.for_range(0, chunks, carry=[result, error]) as chunk:
                partial = function.load(accumulator.type, partial_at(accumulator, chunk))
                result.value, error.value = accumulator.add_block(Total(result.value, error.value), partial)
            results.append(result.value)
        return results

    def _store(self, row: Scope) -> None:
        """Emit the stores along the row, and then those that are made once for it, which only its first chunk makes."""
        kernel = self.kernel
        if swept := kernel.swept_stores:
            row.hoist(operands_of(swept), kernel.swept_values)
            from_scratch = self._needed_from_scratch(operands_of(swept), len(kernel.sweeps))
            with self._segments(row) as segment:
                seed = functools.partial(self._load_from_scratch, numbers=from_scratch)
                store_line(segment, self.axis, swept, self.start, self.stop, seed, from_scratch)
        if once := kernel.kept_stores:
            with self.function.when(self.chunk.equals(0)):
                row.store(once)

    # The methods below reach the cached values. Their rows in scratch are padded, so they need no masks.

    def _needed_from_scratch(self, roots: list[int], sweep: int) -> list[int]:
        """Return the values that `roots` need and that a sweep before this one has cached."""
        earlier = {number for number, made_in in self.cached.items() if made_in < sweep}
        reached = self.kernel.reached(roots, lambda number: number in earlier or self.kernel.is_accumulated(number))
        return [number for number in reached if number in earlier]

    def _load_from_scratch(self, scope: Scope, numbers: list[int]) -> None:
        for number in numbers:
            assert scope.index is not None
            type = register_type(self.kernel.body[number].dtype).vector(scope.lanes)
            scope.values[number] = self.function.load(type, self._cached_at(number, scope.index))

    def _cached_at(self, number: int, index: Value) -> Value:
        row = self.writer.scratch.offset(self.writer.argument("cached_pitch") * list(self.cached).index(number))
        return row.offset(index, register_type(self.kernel.body[number].dtype))
