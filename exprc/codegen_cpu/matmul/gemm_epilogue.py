"""This module writes the epilogue of `gemm.py`: the part of the kernel between the product and the stores.

The sums are in scratch, with a task's columns side by side. Usually the result's memory runs the same way, and each
tile of rows is finished at once. If it runs along the rows, as an image's does whose channels come first, several
tiles are gathered and then transposed.
"""

from collections.abc import Callable

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.values import Operand, Type, Value, smaller, transposed
from exprc.codegen_cpu.loops import MAX_LANES, Axis, Lines, VectorAxis
from exprc.codegen_cpu.matmul.spans import RowTable, Span, column_runs, runs
from exprc.codegen_cpu.register_tile import Tile
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.ir.kernel.matmul import parts_of

TRANSPOSED_ROWS = 192  # So many rows are transposed together. It is a multiple of every tile's height and lanes.
TRANSPOSED_PITCH = TRANSPOSED_ROWS + MAX_LANES  # Each column of theirs takes this much of scratch.


class Epilogue:
    """An Epilogue emits the stores for a task, whose columns are these `tiles` of a matrix."""

    def __init__(self, matrix: Scope, tiles: Span, tile: Tile, type: Type, strides: Strides) -> None:
        self.writer, self.function, self.kernel = matrix.writer, matrix.writer.function, matrix.writer.kernel
        self.matrix, self.tiles, self.tile, self.type, self.strides = matrix, tiles, tile, type, strides
        self.addresses = parts_of(self.kernel).epilogue

    def _at(self, pointer: Value, elements: Operand) -> Value:
        return pointer.offset(elements, self.type)

    def _seed(self, first: Value) -> Callable[[Scope], None]:
        """Return what gives a vector its sums, given where those for index 0 of its axis would be."""

        def seed(scope: Scope) -> None:
            assert scope.index is not None
            sums = self.function.load(self.type.vector(scope.lanes), self._at(first, scope.index))
            scope.values[self.kernel.product] = sums

        return seed

    def prefetch(self, table: RowTable, addresses: tuple[int, ...], rows: Span, number: Value) -> None:
        """Ask for one tile's memory at these addresses, which must run along a single loop of columns."""
        kernel, function = self.kernel, self.function
        loads = [kernel.body[n].detail for n in kernel.epilogue if kernel.body[n].op == "load"]
        buffers = {address: buffer for buffer, address in [*loads, *[store[:2] for store in kernel.stores]]}
        column = (self.tiles.start + number) * self.tile.columns
        with function.for_range(rows.start, rows.stop) as row:
            for address in addresses:
                size = kernel.buffers[buffers[address]].size
                first = self.writer.buffer(buffers[address]).offset((table.offset(row, address) + column) * size)
                for line in range(0, self.tile.columns * size, CACHE_LINE):
                    function.prefetch(first.offset(line), level=2)

    def store_by_rows(self, table: RowTable, sums: Value, rows: Span) -> None:
        """Finish these rows, with the lanes along the columns."""
        writer, kernel = self.writer, self.kernel
        axis = VectorAxis(writer, "columns", self.strides, results_vary=True)
        origin = self.matrix.at(dict.fromkeys(self.addresses, rows.start.like(0)))
        with (
            column_runs("columns", origin, self.addresses, self.tiles, self.tile.columns) as (run, columns, done),
            self.function.for_range(0, rows.length) as row,
        ):
            line = run.at({a: run.offsets[a] + table.offset(rows.start + row, a) for a in self.addresses})
            seed = self._seed(self._at(sums, row * writer.argument("sums_pitch") + done - columns.start))
            store_line(line, axis, kernel.stores, columns.start, columns.stop, seed, [kernel.product], aligns=False)

    def store_by_columns(self, sums: Value, rows: Span) -> None:
        """Finish up to `TRANSPOSED_ROWS` rows, with the lanes along them."""
        writer, function, kernel, lanes = self.writer, self.function, self.kernel, self.tile.lanes
        axis, columns = VectorAxis(writer, "result_rows", self.strides, results_vary=True), Axis(writer, "columns")
        turned = writer.scratch.offset(writer.argument("scratch", "transposed"))
        with (
            column_runs("columns", self.matrix, self.addresses, self.tiles, self.tile.columns) as (run, span, before),
            function.for_range(0, span.length, lanes) as first,
        ):
            self._transpose(self._at(sums, before + first), rows.length, turned)
            with (
                runs(Lines(writer, "result_rows", self.addresses), run, rows) as (start, stretch, done),
                function.for_range(0, smaller(lanes, span.length - first)) as column,
            ):
                line = start.at(columns.moved(start.offsets, self.addresses, span.start + first + column))
                seed = self._seed(self._at(turned, column * TRANSPOSED_PITCH + done - stretch.start))
                store_line(line, axis, kernel.stores, stretch.start, stretch.stop, seed, [kernel.product], aligns=False)

    def _transpose(self, sums: Value, row_count: Value, turned: Value) -> None:
        """Copy one vector's width of the sums' columns, so that each column becomes a line."""
        function, lanes, pitch = self.function, self.tile.lanes, self.writer.argument("sums_pitch")
        with function.for_range(0, row_count, lanes) as row:
            square = [function.load(self.type.vector(lanes), self._at(sums, (row + n) * pitch)) for n in range(lanes)]
            for n, line in enumerate(transposed(square)):
                function.store(line, self._at(turned, row + n * TRANSPOSED_PITCH))
