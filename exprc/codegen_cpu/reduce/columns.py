"""The reduce form with lanes along a kept loop.

A task takes a wide strip of columns and streams the swept loops through it a few rows at a time, so memory is
read in long runs. What it knows of each column lives in scratch, in padded rows that need no masks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from exprc.codegen_cpu.accumulators import Accumulator, Total
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, smaller
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, to_memory
from exprc.codegen_cpu.writer import KernelWriter, Lines, VectorAxis
from exprc.ir.kernel.kernel import Kernel, Store, operands_of

BLOCK_ROWS = 8  # folded in registers between visits to scratch. More streams than this defeat the prefetcher


@dataclass(frozen=True)
class ColumnsVariant:
    strides: Strides
    split: bool  # the swept loops are cut into chunks, with a phase for each sweep

    def write(self, writer: KernelWriter) -> None:
        _Columns(writer, self).write()


def held_values(kernel: Kernel) -> list[int]:
    """The values with a row in scratch: the folds, and what is made of them and then used in a sweep."""
    of_folds = kernel.depending_on(kernel.is_accumulated) - kernel.swept_values
    users = [kernel.body[n].operands for n in kernel.live if n in kernel.swept_values or kernel.is_accumulated(n)]
    users += [store.operands for store in kernel.swept_stores]
    folds = [number for sweep in kernel.sweeps for number in sweep]
    return sorted({*folds, *(number for operands in users for number in operands if number in of_folds)})


class _Columns:
    def __init__(self, writer: KernelWriter, variant: ColumnsVariant) -> None:
        self.writer, self.split = writer, variant.split
        self.kernel, self.function = writer.kernel, writer.function
        self.axis = VectorAxis(writer, "vector", variant.strides, results_vary=True)
        self.rows = Lines(writer, "rows", [a for a in self.kernel.addresses if self.kernel.swept[a]])
        self.held = held_values(self.kernel)
        self.ready: set[int] = set()  # of those, the ones that scratch has by now
        self.chunk, across, down = writer.split_task("chunks_now", "tiles_across")
        self.tile = down * writer.argument("tiles_across") + across
        self.start, self.stop = writer.block(across, "width", self.axis.length)
        self.line_range = writer.block(down, "height", writer.argument("line_count"))
        self.row_range = writer.block(self.chunk, "chunk_rows", writer.argument("row_count"))

    def write(self) -> None:
        writer, kernel, launch = self.writer, self.kernel, Scope.of_launch(self.writer)
        with Lines(writer, "lines", kernel.addresses).each(launch.offsets, *self.line_range) as offsets:
            line = launch.at(offsets)
            for sweep, numbers in enumerate(kernel.sweeps):
                folds = [Accumulator(writer, number) for number in numbers]
                self._hold(line, [operand for fold in folds for operand in fold.operands])
                if self.split:
                    self._in_chunks(line, folds, sweep)
                else:
                    self._sweep(line, folds)
                self.ready.update(numbers)
            if swept := kernel.swept_stores:
                self._hold(line, operands_of(swept))
                with self.rows.each(line.offsets, *self.row_range) as row:
                    self._store(line.at(row), swept)
            if once := kernel.kept_stores:
                with self.function.when(self.chunk.equals(0)):
                    self._store(line.at(line.offsets), once)
        finish_streaming(writer)

    def _store(self, line: Scope, stores: list[Store]) -> None:
        recalled = self._recalled(operands_of(stores))
        store_line(line, self.axis, stores, self.start, self.stop, lambda s: self._recall(s, recalled), recalled)

    def _each_vector(self, line: Scope, roots: list[int], lanes: int, body: Callable[[Scope, Value], None]) -> None:
        recalled = self._recalled(roots)

        def visit(index: Value, mask: Value | None) -> None:
            scope = line.vector(self.axis, index, lanes, mask)
            self._recall(scope, recalled)
            body(scope, index)

        self.axis.each_vector(self.start, self.stop, lanes, visit)

    def _sweep(self, line: Scope, folds: list[Accumulator]) -> None:
        function, kernel = self.function, self.kernel
        roots = [operand for fold in folds for operand in fold.operands]
        is_narrow = self.writer.target.vector_bytes < CACHE_LINE
        lanes = self.axis.lanes(roots, 4 if len(folds) == 1 and is_narrow else 2 if len(folds) <= 2 else 1)
        line.hoist(roots, kernel.swept_values | self.axis.varying)
        self._clear(folds, lanes)
        with (
            self.rows.runs(line.offsets, *self.row_range) as (offsets, count),
            function.count(0, count, BLOCK_ROWS) as first,
        ):

            def body(scope: Scope, index: Value) -> None:
                scope.hoist(roots, kernel.swept_values)
                blocks = [Variable(fold.start(lanes)) for fold in folds]
                with self.rows.along(offsets, first, smaller(first + BLOCK_ROWS, count), blocks) as row:
                    point = scope.at(row)
                    if self.writer.target.has_avx512:  # it gains on Zen 4, and costs LayerNorm a quarter on Zen 3
                        point = point.prefetching(lambda address: self.rows.stride(address) * BLOCK_ROWS)
                    for fold, block in zip(folds, blocks, strict=True):
                        block.value = fold.step(block.value, point)
                for fold, block in zip(folds, blocks, strict=True):
                    self._add_block(fold, index, block.value)

            self._each_vector(line, roots, lanes, body)

    def _in_chunks(self, line: Scope, folds: list[Accumulator], sweep: int) -> None:
        """In its own phase a sweep leaves one partial row per chunk. Every later phase folds those, in order."""
        writer, function, chunks = self.writer, self.function, self.writer.argument("chunks")
        every = [number for numbers in self.kernel.sweeps for number in numbers]
        lanes = self.axis.lanes(fold.number for fold in folds)

        def partial(fold: Accumulator, chunk: Value, index: Value) -> Value:
            row = (self.tile * len(every) + every.index(fold.number)) * chunks + chunk
            return writer.buffer("shared").offset(row * writer.argument("pitch")).offset(index - self.start, fold.type)

        with function.when(writer.argument("phase").equals(sweep)):
            self._sweep(line.at(line.offsets), folds)
            with self._each_padded(lanes) as index:
                for fold in folds:
                    result = function.load(fold.type.vector(lanes), self._at(fold.number, index))
                    function.store(result, partial(fold, self.chunk, index))
            function.give()
        self._clear(folds, lanes)
        with function.count(0, chunks) as chunk, self._each_padded(lanes) as index:
            for fold in folds:
                self._add_block(fold, index, function.load(fold.type.vector(lanes), partial(fold, chunk, index)))

    # Scratch

    @contextmanager
    def _each_padded(self, lanes: int) -> Iterator[Value]:
        with self.function.count(self.start, self.stop, lanes) as index:
            yield index

    def _at(self, number: int, index: Value, part: int = 0) -> Value:
        row = self.writer.scratch.offset(self.writer.argument("pitch") * (2 * self.held.index(number) + part))
        return row.offset(index - self.start, memory_type(self.kernel.body[number].dtype))

    def _clear(self, folds: list[Accumulator], lanes: int) -> None:
        with self._each_padded(lanes) as index:
            for fold in folds:
                self._put_total(fold, index, fold.empty(lanes))

    def _add_block(self, fold: Accumulator, index: Value, block: Value) -> None:
        total = Total(*(self.function.load(block.type, self._at(fold.number, index, part)) for part in (0, 1)))
        self._put_total(fold, index, fold.add_block(total, block))

    def _put_total(self, fold: Accumulator, index: Value, total: Total) -> None:
        for part, value in enumerate(total if fold.compensated else total[:1]):
            self.function.store(value, self._at(fold.number, index, part))

    def _hold(self, line: Scope, roots: list[int]) -> None:
        """Compute once for each column the held values that `roots` need."""
        reached = self.kernel.reached(roots, lambda number: number in self.held)
        missing = [number for number in reached if number in self.held and number not in self.ready]

        def body(scope: Scope, index: Value) -> None:
            for number in missing:
                self.function.store(
                    to_memory(scope.wide(number), self.kernel.body[number].dtype), self._at(number, index)
                )

        if missing:
            self._each_vector(line, missing, self.axis.lanes(missing), body)
            self.ready.update(missing)

    def _recalled(self, roots: list[int]) -> list[int]:
        return [number for number in self.kernel.reached(roots, self.ready.__contains__) if number in self.ready]

    def _recall(self, scope: Scope, numbers: list[int]) -> None:
        for number in numbers:
            assert scope.index is not None
            dtype = self.kernel.body[number].dtype
            stored = self.function.load(memory_type(dtype).vector(scope.lanes), self._at(number, scope.index))
            scope.values[number] = from_memory(stored, dtype)
