"""This module writes the reduce form with the lanes along a kept loop, as in a sum over an array's first axis.

A column is all the points that reduce to one result, and a row is one place in the swept loops. A task takes a wide
strip of columns and passes down it a few rows at a time, so memory is read in long runs. Each column's totals live in
scratch, in padded arrays that need no masks.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from exprc.codegen_cpu.accumulators import Accumulator, Total
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, smaller
from exprc.codegen_cpu.loops import Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, to_memory
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.kernel import Kernel, Store, operands_of

# So many rows are combined in registers between visits to scratch. More streams than this defeat the prefetcher.
BLOCK_ROWS = 8


class ColumnsVariant(FrozenRecord):
    """This variant reduces a strip of columns side by side, with the running totals in scratch."""

    strides: Strides  # These run along the vector axis, across the columns.
    split: bool  # The rows are cut into chunks that are tasks of their own, and each sweep has a phase.

    def write(self, writer: KernelWriter) -> None:
        _ColumnsWriter(writer, self).write()


def scratch_values(kernel: Kernel) -> list[int]:
    """Return the instructions whose value for each column is held in scratch.

    They are the accumulations, and whatever is computed from their results and then used in a later sweep. An example
    is a mean, which would otherwise be divided out again for every row.
    """
    from_results = kernel.depending_on(kernel.is_accumulated) - kernel.swept_values
    in_sweeps = [number for number in kernel.live if number in kernel.swept_values or kernel.is_accumulated(number)]
    used_in_sweeps = {operand for number in in_sweeps for operand in kernel.body[number].operands}
    used_in_sweeps.update(operands_of(kernel.swept_stores))
    accumulated = {number for sweep in kernel.sweeps for number in sweep}
    return sorted(accumulated | (used_in_sweeps & from_results))


class _ColumnsWriter:
    def __init__(self, writer: KernelWriter, variant: ColumnsVariant) -> None:
        self.writer, self.split = writer, variant.split
        self.kernel, self.function = writer.kernel, writer.function
        self.axis = VectorAxis(writer, "vector", variant.strides, results_vary=True)
        self.rows = Lines(writer, "rows", [a for a in self.kernel.addresses if self.kernel.swept[a]])
        self.in_scratch = scratch_values(self.kernel)
        self.ready: set[int] = set()  # The code emitted so far has put these values in scratch.
        self.chunk, across, down = writer.task_coordinates("chunks_now", "tiles_across")
        self.tile = down * writer.argument("tiles_across") + across
        self.start, self.stop = writer.block_range(across, "width", self.axis.length)
        self.line_range = writer.block_range(down, "height", writer.argument("line_count"))
        self.row_range = writer.block_range(self.chunk, "chunk_rows", writer.argument("row_count"))

    def write(self) -> None:
        writer, kernel, launch = self.writer, self.kernel, Scope.of_launch(self.writer)
        with Lines(writer, "lines", kernel.addresses).each(launch.offsets, *self.line_range) as offsets:
            line = launch.at(offsets)
            for sweep, numbers in enumerate(kernel.sweeps):
                accumulators = [Accumulator(writer, number) for number in numbers]
                self._fill_scratch(line, [operand for accumulator in accumulators for operand in accumulator.operands])
                if self.split:
                    self._sweep_in_chunks(line, accumulators, sweep)
                else:
                    self._sweep(line, accumulators)
                self.ready.update(numbers)
            if swept := kernel.swept_stores:
                self._fill_scratch(line, operands_of(swept))
                with self.rows.each(line.offsets, *self.row_range) as row:
                    self._store(line.at(row), swept)
            if once := kernel.kept_stores:
                with self.function.when(self.chunk.equals(0)):
                    self._store(line.at(line.offsets), once)
        finish_streaming(writer)

    def _store(self, line: Scope, stores: list[Store]) -> None:
        from_scratch = self._needed_from_scratch(operands_of(stores))
        seed = functools.partial(self._load_from_scratch, numbers=from_scratch)
        store_line(line, self.axis, stores, self.start, self.stop, seed, from_scratch)

    def _each_vector(self, line: Scope, roots: list[int], lanes: int, body: Callable[[Scope, Value], None]) -> None:
        """Emit a loop across the strip, in which `body(scope, index)` has the values from scratch that `roots` need."""
        from_scratch = self._needed_from_scratch(roots)

        def visit(index: Value, mask: Value | None) -> None:
            scope = line.vector(self.axis, index, lanes, mask)
            self._load_from_scratch(scope, from_scratch)
            body(scope, index)

        self.axis.each_vector(self.start, self.stop, lanes, visit)

    def _sweep(self, line: Scope, accumulators: list[Accumulator]) -> None:
        """Emit one pass over this task's rows, which leaves each accumulator's results in scratch."""
        function, kernel = self.function, self.kernel
        roots = [operand for accumulator in accumulators for operand in accumulator.operands]
        if len(accumulators) == 1 and self.writer.target.vector_bytes < CACHE_LINE:
            registers = 4
        else:
            registers = 2 if len(accumulators) <= 2 else 1
        lanes = self.axis.lanes(roots, registers)
        line.hoist(roots, kernel.swept_values | self.axis.varying)
        self._clear(accumulators, lanes)
        with (
            self.rows.runs(line.offsets, *self.row_range) as (offsets, count),
            function.for_range(0, count, BLOCK_ROWS) as first,
        ):

            def body(scope: Scope, index: Value) -> None:
                scope.hoist(roots, kernel.swept_values)
                blocks = [Variable(accumulator.start(lanes)) for accumulator in accumulators]
                with self.rows.along(offsets, first, smaller(first + BLOCK_ROWS, count), blocks) as row:
                    point = scope.at(row)
                    if self.writer.target.has_avx512:  # It gains on Zen 4, and costs LayerNorm a quarter on Zen 3.
                        point = point.prefetching(lambda address: self.rows.stride(address) * BLOCK_ROWS)
                    for accumulator, block in zip(accumulators, blocks, strict=True):
                        block.value = accumulator.step(block.value, point)
                for accumulator, block in zip(accumulators, blocks, strict=True):
                    self._add_block(accumulator, index, block.value)

            self._each_vector(line, roots, lanes, body)

    def _sweep_in_chunks(self, line: Scope, accumulators: list[Accumulator], sweep: int) -> None:
        """Emit a sweep whose rows are split, which leaves the results for all rows in scratch.

        In the sweep's own phase, each task leaves its chunk's partial results in shared memory and returns. In every
        later phase, each task combines those in the chunks' order.
        """
        writer, function, chunks = self.writer, self.function, self.writer.argument("chunks")
        accumulated = [number for numbers in self.kernel.sweeps for number in numbers]
        lanes = self.axis.lanes(accumulator.number for accumulator in accumulators)

        def partial_at(accumulator: Accumulator, chunk: Value, index: Value) -> Value:
            row = (self.tile * len(accumulated) + accumulated.index(accumulator.number)) * chunks + chunk
            row_start = writer.buffer("shared").offset(row * writer.argument("pitch"))
            return row_start.offset(index - self.start, accumulator.type)

        with function.when(writer.argument("phase").equals(sweep)):
            self._sweep(line.at(line.offsets), accumulators)
            with self._each_padded_vector(lanes) as index:
                for accumulator in accumulators:
                    partial = function.load(accumulator.type.vector(lanes), self._scratch_at(accumulator.number, index))
                    function.store(partial, partial_at(accumulator, self.chunk, index))
            function.ret()
        self._clear(accumulators, lanes)
        with function.for_range(0, chunks) as chunk, self._each_padded_vector(lanes) as index:
            for accumulator in accumulators:
                partial = function.load(accumulator.type.vector(lanes), partial_at(accumulator, chunk, index))
                self._add_block(accumulator, index, partial)

    # Scratch

    @contextmanager
    def _each_padded_vector(self, lanes: int) -> Iterator[Value]:
        """Emit a loop across the strip in whole vectors. The last one may run on into the padding."""
        with self.function.for_range(self.start, self.stop, lanes) as index:
            yield index

    def _scratch_at(self, number: int, index: Value, part: int = 0) -> Value:
        """Return a pointer to an instruction's value for the column `index`. Part 1 is a sum's rounding error."""
        row = self.writer.scratch.offset(self.writer.argument("pitch") * (2 * self.in_scratch.index(number) + part))
        return row.offset(index - self.start, memory_type(self.kernel.body[number].dtype))

    def _clear(self, accumulators: list[Accumulator], lanes: int) -> None:
        with self._each_padded_vector(lanes) as index:
            for accumulator in accumulators:
                self._put_total(accumulator, index, accumulator.empty(lanes))

    def _add_block(self, accumulator: Accumulator, index: Value, block: Value) -> None:
        value = self.function.load(block.type, self._scratch_at(accumulator.number, index))
        error = self.function.load(block.type, self._scratch_at(accumulator.number, index, part=1))
        self._put_total(accumulator, index, accumulator.add_block(Total(value, error), block))

    def _put_total(self, accumulator: Accumulator, index: Value, total: Total) -> None:
        self.function.store(total.value, self._scratch_at(accumulator.number, index))
        if accumulator.compensated:
            self.function.store(total.error, self._scratch_at(accumulator.number, index, part=1))

    def _fill_scratch(self, line: Scope, roots: list[int]) -> None:
        """Compute, once for each column, the values that `roots` need from scratch and that it does not have yet."""
        reached = self.kernel.reached(roots, lambda number: number in self.in_scratch)
        missing = [number for number in reached if number in self.in_scratch and number not in self.ready]

        def body(scope: Scope, index: Value) -> None:
            for number in missing:
                stored = to_memory(scope.get_vector(number), self.kernel.body[number].dtype)
                self.function.store(stored, self._scratch_at(number, index))

        if missing:
            self._each_vector(line, missing, self.axis.lanes(missing), body)
            self.ready.update(missing)

    def _needed_from_scratch(self, roots: list[int]) -> list[int]:
        return [number for number in self.kernel.reached(roots, self.ready.__contains__) if number in self.ready]

    def _load_from_scratch(self, scope: Scope, numbers: list[int]) -> None:
        for number in numbers:
            assert scope.index is not None
            dtype = self.kernel.body[number].dtype
            stored = self.function.load(memory_type(dtype).vector(scope.lanes), self._scratch_at(number, scope.index))
            scope.values[number] = from_memory(stored, dtype)
