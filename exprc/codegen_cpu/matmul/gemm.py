"""This module writes the matmul form as a packed, register-tiled matrix product.

A task takes one tile of the result. To pack an operand is to evaluate it into a panel, which is scratch laid out in the
order that the multiplication reads. For each block of the depth, the task packs the right operand into panels that stay
in the second-level cache. Then, a few rows at a time, it packs the left operand into a panel for the first-level cache
and multiplies. After the last block, those rows go through the epilogue, which is the part of the kernel between the
product and the stores.
"""

from collections.abc import Callable
from typing import NamedTuple

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, larger, multiply_add, smaller, transposed
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.register_tile import register_tile
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.matmul import parts_of

MAX_DEPTH = 512  # No block of the depth is longer than this.
# Packed lines lie this many elements apart. It is not a power of two, so that they share no cache set.
LINE_PITCH = MAX_DEPTH + 16
# A left operand that runs across its rows is packed for this many register tiles at once, so that each of its cache
# lines is fetched once. Each tile's panel has a vector of TILE_LANES for each step of the depth.
TILES_AT_ONCE, TILE_LANES = 8, 8
LEFT_ELEMENTS = TILES_AT_ONCE * TILE_LANES * LINE_PITCH  # The left panels take this much of scratch.
# On Zen 4, unrolling and prefetching the operands and partial sums together save a tenth of the time.
UNROLLED_STEPS = 4  # The innermost loop takes this many steps of the depth in one iteration.
LINES_AHEAD = 6  # Packing a line prefetches the line that comes so many later.


class Packing(NamedTuple):
    """A Packing says along which loop an operand is evaluated while it is packed."""

    along_depth: bool  # The lanes run along the depth. Otherwise they run along the operand's rows or columns.
    strides: Strides  # These run along that loop.


class GemmVariant(FrozenRecord):
    """This variant packs both operands, and suits products in which each element of both is used many times."""

    swapped: bool  # It computes the transposed product, because the result is stored that way.
    left: Packing
    right: Packing
    epilogue: Strides  # These run along the columns.

    def write(self, writer: KernelWriter) -> None:
        _GemmWriter(writer, self).write()


class _Operand(NamedTuple):
    value: int  # This is the number of its instruction.
    addresses: list[int]
    packing: Packing
    other_axis: str  # Besides the depth, the left operand moves along "rows" and the right one along "columns".


class _Range(NamedTuple):
    start: Value
    length: Value


class _GemmWriter:
    def __init__(self, writer: KernelWriter, variant: GemmVariant) -> None:
        self.writer, self.function, self.variant = writer, writer.function, variant
        kernel = writer.kernel
        self.product = kernel.product
        self.parts = parts_of(kernel)
        sides = list(zip(kernel.body[self.product].operands, self.parts[:2], strict=True))
        left, right = reversed(sides) if variant.swapped else sides
        self.left, self.right = _Operand(*left, variant.left, "rows"), _Operand(*right, variant.right, "columns")
        self.type = register_type(kernel.body[self.product].dtype)
        self.tile = register_tile(writer.target, self.type.bytes)
        self.vector = self.type.vector(self.tile.lanes)
        self.left_panel = writer.scratch
        self.right_panels = writer.scratch.offset(writer.argument("right_start"))
        self.sums = writer.scratch.offset(writer.argument("sums_start"))

    def write(self) -> None:
        writer, function, tile = self.writer, self.function, self.tile
        launch = Scope.of_launch(writer)
        down, across, batch = writer.task_coordinates("tiles_down", "tiles_across")
        matrix = launch.at(Lines(writer, "batch", writer.kernel.addresses).locate(launch.offsets, batch)[0])
        top, bottom = writer.block_range(down, "height", writer.argument("rows", "length"))
        first, last = writer.block_range(across, "width", writer.argument("columns", "length"))
        columns = _Range(first, last - first)
        total, block = writer.argument("depth", "length"), writer.argument("block")
        with function.for_range(0, larger(total, 1), block) as done:  # An empty sum still has its epilogue.
            depth = _Range(done, smaller(block, total - done))
            self._pack_right(matrix, columns, depth)
            with function.for_range(top, bottom, tile.rows) as row:
                rows = _Range(row, smaller(tile.rows, bottom - row))
                left_panel = self._pack_left(matrix, rows, (row - top) / tile.rows, bottom, depth)
                # With a single block, each panel of rows is finished at once and all share one place.
                sums = self._at(self.sums, (total > block).select(row - top, 0) * writer.argument("sums_pitch"))
                with function.for_range(0, columns.length, tile.columns) as column:
                    self._multiply(left_panel, self._right_panel(column), self._at(sums, column), depth)
                with function.when(done + block >= total):
                    self._write_epilogue(matrix, sums, rows, columns)

    def _at(self, pointer: Value, elements: Value | int) -> Value:
        return pointer.offset(elements, self.type)

    def _right_panel(self, column: Value) -> Value:
        """Return the panel that starts at this column of the task. It has one register tile's columns for each step."""
        return self._at(self.right_panels, column * self.writer.argument("panel_depth"))

    # In packing, lines past an edge repeat the last one, so that no stale subnormal slows the multiplication.

    def _pack_line(
        self,
        matrix: Scope,
        operand: _Operand,
        line: Value,
        span: _Range,
        lanes: int,
        destination: Callable[[Value], Value],
    ) -> None:
        """Evaluate one line of an operand, and write it in whole vectors to `destination(index within the span)`."""
        across, along = (operand.other_axis, "depth") if operand.packing.along_depth else ("depth", operand.other_axis)
        lines = Axis(self.writer, across)
        scope = matrix.at(lines.moved(matrix.offsets, operand.addresses, line))
        scope = scope.prefetching(lambda address: lines.stride(address) * LINES_AHEAD)
        axis = VectorAxis(self.writer, along, operand.packing.strides)
        scope.hoist([operand.value], axis.varying)

        def body(index: Value, mask: Value | None) -> None:
            value = scope.vector(axis, index, lanes, mask).get_vector(operand.value)
            self.function.store(value, destination(index - span.start))

        axis.each_vector(span.start, span.start + span.length, lanes, body)

    def _pack_lines(self, matrix: Scope, operand: _Operand, lines: _Range, count: int, depth: _Range) -> None:
        """Pack `count` lines that run along the depth into the left panel, `LINE_PITCH` elements apart."""
        with self.function.for_range(0, count) as number:
            line = self._at(self.left_panel, number * LINE_PITCH)
            source = lines.start + smaller(number, lines.length - 1)
            self._pack_line(matrix, operand, source, depth, self.tile.lanes, lambda k: self._at(line, k))

    def _pack_left(self, matrix: Scope, rows: _Range, number: Value, bottom: Value, depth: _Range) -> Value:
        """Return the panel for the task's register tile of this `number`, and pack it unless that is done already."""
        function, height = self.function, self.tile.rows
        if self.left.packing.along_depth:
            self._pack_lines(matrix, self.left, rows, height, depth)
            return self.left_panel
        place, stop = number & (TILES_AT_ONCE - 1), smaller(rows.start + TILES_AT_ONCE * height, bottom)
        with function.when(place.equals(0)), function.for_range(0, depth.length) as k:
            line = Variable(self._at(self.left_panel, k * TILE_LANES))
            with function.for_range(rows.start, stop, height, carry=[line]) as row:
                span = _Range(row, smaller(TILE_LANES, bottom - row))
                self._pack_line(matrix, self.left, depth.start + k, span, TILE_LANES, lambda _: line.value)
                line.value = self._at(line.value, TILE_LANES * LINE_PITCH)
        return self._at(self.left_panel, place * (TILE_LANES * LINE_PITCH))

    def _pack_right(self, matrix: Scope, columns: _Range, depth: _Range) -> None:
        """Pack one block of the depth for all of the task's columns."""
        function, tile = self.function, self.tile
        if not self.right.packing.along_depth:
            with function.for_range(0, depth.length) as k:

                def destination(column: Value) -> Value:
                    return self._at(self._right_panel(column), k * tile.columns)

                self._pack_line(matrix, self.right, depth.start + k, columns, tile.columns, destination)
            return
        # The left panel is free at this point. A few columns at a time are packed there, and transposed into place.
        padded_length = (columns.length + tile.columns - 1) & -tile.columns
        with function.for_range(0, padded_length, tile.lanes) as column:
            first = smaller(column, columns.length - 1)
            remaining = _Range(columns.start + first, columns.length - first)
            self._pack_lines(matrix, self.right, remaining, tile.lanes, depth)
            panel = self._at(self._right_panel(column & -tile.columns), column & (tile.columns - 1))
            with function.for_range(0, depth.length, tile.lanes) as k:
                source, destination_rows = self._at(self.left_panel, k), self._at(panel, k * tile.columns)
                square = [function.load(self.vector, self._at(source, n * LINE_PITCH)) for n in range(tile.lanes)]
                for n, vector in enumerate(transposed(square)):
                    function.store(vector, self._at(destination_rows, n * tile.columns))

    def _multiply(self, left_panel: Value, right_panel: Value, sums: Value, depth: _Range) -> None:
        """Multiply two panels in one register tile. The first block stores to `sums`, and later blocks add to them."""
        function, tile, pitch = self.function, self.tile, self.writer.argument("sums_pitch")
        row_step, depth_step = (LINE_PITCH, 1) if self.left.packing.along_depth else (1, TILE_LANES)
        cells = [(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]
        totals = {cell: Variable(function.constant(self.vector, 0)) for cell in cells}
        places = {(row, n): self._at(self._at(sums, pitch * row), n * tile.lanes) for row, n in cells}
        for (_, n), place in places.items():
            if n * self.vector.bytes % CACHE_LINE == 0:
                function.prefetch(place)

        def step(k: Value) -> None:
            left, right = self._at(left_panel, k * depth_step), self._at(right_panel, k * tile.columns)
            vectors = [function.load(self.vector, self._at(right, n * tile.lanes)) for n in range(tile.vectors)]
            for row in range(tile.rows):
                factor = function.load(self.type, self._at(left, row * row_step)).splat(tile.lanes)
                for n, vector in enumerate(vectors):
                    totals[row, n].value = multiply_add(factor, vector, totals[row, n].value)

        whole = depth.length & -UNROLLED_STEPS
        with function.for_range(0, whole, UNROLLED_STEPS, carry=list(totals.values())) as k:
            for number in range(UNROLLED_STEPS):
                step(k + number)
        with function.for_range(whole, depth.length, carry=list(totals.values())) as k:
            step(k)
        with function.when(depth.start > 0, *totals.values()):
            for cell, total in totals.items():
                total.value += function.load(self.vector, places[cell])
        for cell, total in totals.items():
            function.store(total.value, places[cell])

    def _write_epilogue(self, matrix: Scope, sums: Value, rows: _Range, columns: _Range) -> None:
        """Emit the kernel's stores for these rows, with the product's values read from `sums`."""
        writer = self.writer
        axis = VectorAxis(writer, "columns", self.variant.epilogue, results_vary=True)
        with self.function.for_range(0, rows.length) as row:
            line = matrix.at(Axis(writer, "rows").moved(matrix.offsets, self.parts.epilogue, rows.start + row))
            first = self._at(sums, row * writer.argument("sums_pitch") - columns.start)

            def seed(scope: Scope) -> None:
                assert scope.index is not None
                place = self._at(first, scope.index)
                scope.values[self.product] = self.function.load(self.type.vector(scope.lanes), place)

            stop = columns.start + columns.length
            store_line(line, axis, writer.kernel.stores, columns.start, stop, seed, [self.product])
