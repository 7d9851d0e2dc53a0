"""The reduce form with lanes along a swept loop. Each row is swept once for each group of folds, then stored."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from exprc.codegen_cpu.accumulators import Accumulator, Total, across_lanes
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Value, smaller
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import KernelWriter, Lines, VectorAxis
from exprc.ir.graph.elementwise.op import COSTLY
from exprc.ir.kernel.kernel import Kernel, operands_of

BLOCK_STEPS = 16  # terms that a lane adds plainly: as many as NumPy's pairwise sum does
# Memory would idle while later sweeps reread a row from the cache. Worth a quarter of LayerNorm's time on Zen 4.
PREFETCH_ELEMENTS = 2048


@dataclass(frozen=True)
class RowsVariant:
    strides: Strides
    segmented: bool  # the swept loops do not merge into one
    split: bool  # a row is cut into chunks, with a phase for each sweep
    keeps: bool  # costly values stay in scratch for later sweeps

    def write(self, writer: KernelWriter) -> None:
        _Rows(writer, self).write()


@functools.lru_cache(maxsize=1 << 10)
def worth_keeping(kernel: Kernel) -> dict[int, int]:
    """The costly values that more than one sweep needs, each with the sweep that first has it."""
    rounds = [[x for fold in sweep for x in kernel.body[fold].operands] for sweep in kernel.sweeps]
    rounds.append(operands_of(kernel.swept_stores))
    first_in: dict[int, int] = {}
    kept: dict[int, int] = {}

    def swept_cone(roots: list[int], stop_at: dict[int, int]) -> list[int]:
        reached = kernel.reached(roots, lambda number: number in stop_at or number not in kernel.swept_values)
        return [number for number in reached if number in kernel.swept_values]

    for sweep, roots in enumerate(rounds):
        for number in swept_cone(roots, first_in):
            if number not in first_in:
                first_in[number] = sweep
            elif kernel.body[number].dtype.kind == "f":
                cost = sum(kernel.body[x].cost for x in swept_cone([number], kept))
                kept |= {number: first_in[number]} if cost >= COSTLY else {}
    return kept


class _Rows:
    def __init__(self, writer: KernelWriter, variant: RowsVariant) -> None:
        self.writer, self.variant = writer, variant
        self.kernel, self.function = writer.kernel, writer.function
        self.axis = VectorAxis(writer, "vector", variant.strides)
        self.kept = {
            number: sweep
            for number, sweep in (worth_keeping(self.kernel) if variant.keeps else {}).items()
            if number in self.axis.varying
        }
        zero = self.function.constant(I64, 0)
        self.chunk, self.tile = writer.split_task("chunks_now") if variant.split else (zero, writer.task)
        self.start, self.stop = self._range("vector", self.axis.length)

    def _range(self, name: str, total: Value) -> tuple[Value, Value]:
        """The part of the vector axis, or of the segments, that this task's chunk covers."""
        if not self.variant.split:
            return total.like(0), total
        start = self.chunk * self.writer.argument(f"{name}_step")
        return start, smaller(start + self.writer.argument(f"{name}_span"), total)

    def write(self) -> None:
        writer, kernel, launch = self.writer, self.kernel, Scope.of_launch(self.writer)
        rows = Lines(writer, "lines", kernel.addresses)
        with rows.each(launch.offsets, *writer.block(self.tile, "height", writer.argument("line_count"))) as offsets:
            row = launch.at(offsets)
            for sweep, numbers in enumerate(kernel.sweeps):
                folds = [Accumulator(writer, number) for number in numbers]
                results = self._in_chunks(row, folds, sweep) if self.variant.split else self._sweep(row, folds, sweep)
                row.values.update(zip(numbers, results, strict=True))
            self._store(row)
        if kernel.swept_stores:
            finish_streaming(writer)

    @contextmanager
    def _segments(self, row: Scope, carry: Sequence[Variable] = ()) -> Iterator[Scope]:
        if not self.variant.segmented:
            yield row
            return
        segments = Lines(self.writer, "segments", [a for a in self.kernel.addresses if self.kernel.swept[a]])
        start, stop = self._range("segments", self.writer.argument("segment_count"))
        with segments.each(row.offsets, start, stop, carry) as offsets:
            yield row.at(offsets)

    def _sweep(self, row: Scope, folds: list[Accumulator], sweep: int) -> list[Value]:
        kernel, axis = self.kernel, self.axis
        roots = [operand for fold in folds for operand in fold.operands]
        row.hoist(roots, kernel.swept_values)
        recalled = self._recalled(roots, sweep)
        needed = kernel.reached(roots, lambda number: number in recalled or number in row.values)
        cost = sum(kernel.body[number].cost for number in needed if number in axis.varying)
        # Independent accumulators hide the latency of folding, which a costly body does by itself.
        lanes = axis.lanes(roots, 4 if cost * len(folds) <= 6 else 2 if cost <= 3 * COSTLY else 1)
        narrow = axis.lanes(roots)
        totals = [[Variable(part) for part in fold.empty(narrow)] for fold in folds]
        carry = [part for total in totals for part in total]
        with self._segments(row, carry) as segment:
            segment.hoist(roots, axis.varying)
            with self.function.count(self.start, self.stop, BLOCK_STEPS * lanes, carry=carry) as first:
                blocks = [Variable(fold.start(lanes)) for fold in folds]

                def body(index: Value, mask: Value | None) -> None:
                    scope = segment.vector(axis, index, lanes, mask)
                    if sweep == 0 and len(kernel.sweeps) > 1:
                        scope = scope.prefetching(lambda address: PREFETCH_ELEMENTS)
                    self._recall(scope, recalled)
                    for fold, block in zip(folds, blocks, strict=True):
                        block.value = fold.step(block.value, scope)
                    for number in [number for number, made_in in self.kept.items() if made_in == sweep]:
                        self.function.store(scope.wide(number), self._kept_at(number, index))

                axis.each_vector(first, smaller(first + BLOCK_STEPS * lanes, self.stop), lanes, body, blocks)
                for fold, block, (value, lost) in zip(folds, blocks, totals, strict=True):
                    total = Total(value.value, lost.value)
                    value.value, lost.value = fold.add_block(total, across_lanes(fold.op, block.value, narrow))
        return [across_lanes(fold.op, total[0].value, 1) for fold, total in zip(folds, totals, strict=True)]

    def _in_chunks(self, row: Scope, folds: list[Accumulator], sweep: int) -> list[Value]:
        """In its own phase a sweep leaves one partial result per chunk. Every later phase folds those, in order."""
        writer, function, chunks = self.writer, self.function, self.writer.argument("chunks")
        every = [number for numbers in self.kernel.sweeps for number in numbers]

        def partial(fold: Accumulator, chunk: Value) -> Value:
            return writer.buffer("shared").offset(
                (self.tile * len(every) + every.index(fold.number)) * chunks + chunk, I64
            )

        with function.when(writer.argument("phase").equals(sweep)):
            for fold, result in zip(folds, self._sweep(row.at(row.offsets), folds, sweep), strict=True):
                function.store(result, partial(fold, self.chunk))
            function.give()
        results = []
        for fold in folds:
            value, lost = map(Variable, fold.empty(1))
            with function.count(0, chunks, carry=[value, lost]) as chunk:
                part = function.load(fold.type, partial(fold, chunk))
                value.value, lost.value = fold.add_block(Total(value.value, lost.value), part)
            results.append(value.value)
        return results

    def _store(self, row: Scope) -> None:
        kernel = self.kernel
        if swept := kernel.swept_stores:
            row.hoist(operands_of(swept), kernel.swept_values)
            recalled = self._recalled(operands_of(swept), len(kernel.sweeps))
            with self._segments(row) as segment:
                seed = functools.partial(self._recall, numbers=recalled)
                store_line(segment, self.axis, swept, self.start, self.stop, seed, recalled)
        if once := kernel.kept_stores:
            with self.function.when(self.chunk.equals(0)):
                row.store(once)

    # Kept values. Their rows in scratch are padded, so they need no masks.

    def _recalled(self, roots: list[int], sweep: int) -> list[int]:
        earlier = {number for number, made_in in self.kept.items() if made_in < sweep}
        reached = self.kernel.reached(roots, lambda number: number in earlier or self.kernel.is_accumulated(number))
        return [number for number in reached if number in earlier]

    def _recall(self, scope: Scope, numbers: list[int]) -> None:
        for number in numbers:
            assert scope.index is not None
            type = register_type(self.kernel.body[number].dtype).vector(scope.lanes)
            scope.values[number] = self.function.load(type, self._kept_at(number, scope.index))

    def _kept_at(self, number: int, index: Value) -> Value:
        row = self.writer.scratch.offset(self.writer.argument("kept_pitch") * list(self.kept).index(number))
        return row.offset(index, register_type(self.kernel.body[number].dtype))
