"""This module writes the matmul form as a register-tiled matrix product.

A task takes a part of the result. For each block of the depth, it packs the right operand into panels that stay in the
second-level cache (`packing.py`). Then, a few rows at a time, it packs the left operand into a panel for the
first-level cache and multiplies. After the last block, those rows go through the epilogue (`gemm_epilogue.py`).

An operand that is only a load may be read *in place*, with no packing. On the right, its memory must be laid out as
panels already, as a frozen weight's is. On the left any layout serves, since its elements are broadcast one at a time:
each is at its row's offset plus its step's, which come from two tables. That is how a convolution reads its windows
straight from the image.

The rows, the columns and the depth may each be several loops.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Operand, Value, larger, multiply_add, smaller
from exprc.codegen_cpu.loops import Lines
from exprc.codegen_cpu.matmul.gemm_epilogue import TRANSPOSED_ROWS, Epilogue
from exprc.codegen_cpu.matmul.packing import Packer, Packing
from exprc.codegen_cpu.matmul.spans import RowTable, Span, runs
from exprc.codegen_cpu.register_tile import register_tile
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.vector_memory import lane_offsets
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.matmul import Part, parts_of

# On Zen 4, unrolling and prefetching the operands and partial sums together save a tenth of the time.
UNROLLED_STEPS = 4  # The innermost loop takes this many steps of the depth at once, if both operands are packed.
# A tile prefetches once in so many steps. The first of a row of tiles asks for each cache line of the next rows.
STEPS_OF_FIRST, STEPS_OF_OTHERS = 16, 64
LOW_TILES = (2, 4)  # These are heights of the register tiles for the last rows.
TABLE_LANES = 8  # The table of the depth is written this many entries at a time, so it needs that many to spare.


class GemmVariant(FrozenRecord):
    """This variant suits products in which each element of both operands is used many times."""

    swapped: bool  # It computes the transposed product, because the result is stored that way.
    vectors: int  # The register tile is this many vectors wide.
    left: Packing | None  # An operand without a packing is read in place.
    right: Packing | None
    transposes: bool  # The epilogue's lanes run along the rows, and not along the columns.
    epilogue: Strides  # These run along its lanes.
    streams: tuple[int, ...]  # The epilogue's memory at these addresses is prefetched while a tile is multiplied.
    # Where a few rows meet panels from main memory, each step makes this many prefetches. Elsewhere it is 0.
    prefetches: int

    def write(self, writer: KernelWriter) -> None:
        _GemmWriter(writer, self).write()


class _Factors(NamedTuple):
    """These say where the factors of one register tile are, in one block of the depth."""

    left: Callable[[Value], list[Value]]  # Given a step, it returns a pointer for each row.
    right: Value  # This is a panel.
    ahead: Value | None  # The tile prefetches from here on.
    is_first: Value  # No tile to its left has read its rows.


class _GemmWriter:
    def __init__(self, writer: KernelWriter, variant: GemmVariant) -> None:
        self.writer, self.function, self.variant = writer, writer.function, variant
        kernel, parts = writer.kernel, parts_of(writer.kernel)
        self.product = kernel.product
        left, right = map(Part, kernel.body[self.product].operands, (parts.left, parts.right))
        self.left, self.right = (right, left) if variant.swapped else (left, right)
        self.type = register_type(kernel.body[self.product].dtype)
        self.tile = register_tile(writer.target, self.type.bytes, variant.vectors)
        self.vector = self.type.vector(self.tile.lanes)
        self.left_packer = variant.left and Packer(writer, "left", self.left, variant.left, self.tile, self.type)
        self.right_packer = variant.right and Packer(writer, "right", self.right, variant.right, self.tile, self.type)

        launch = Scope.of_launch(writer)
        across, down, batch = writer.task_coordinates("tiles_across", "tiles_down")
        self.matrix = launch.at(Lines(writer, "batch", kernel.addresses).locate(launch.offsets, batch)[0])
        self.top, self.bottom = writer.block_range(down, "height", writer.argument("row_count"))
        first, last = writer.block_range(across, "width", writer.argument("tile_count"))
        self.tiles = Span(first, last - first)  # These are the task's register tiles along the columns.
        self.epilogue = Epilogue(self.matrix, self.tiles, self.tile, self.type, variant.epilogue)
        tabled = [*([] if variant.left else self.left.addresses), *([] if variant.transposes else parts.epilogue)]
        self.row_table = RowTable(self.matrix, tabled, self.top, self.bottom)

    def write(self) -> None:
        writer, function, height = self.writer, self.function, self.tile.rows
        total, block = writer.argument("step_count"), writer.argument("block")
        batch = TRANSPOSED_ROWS if self.variant.transposes else height  # So many rows go through the epilogue at once.
        with function.for_range(0, larger(total, 1), block) as done:  # An empty sum still has its epilogue.
            depth, is_last = Span(done, smaller(block, total - done)), done + block >= total
            right_panel = self._prepare_right(depth)
            if not self.left_packer:
                self._fill_depth_table(depth)
            with function.for_range(self.top, self.bottom, height) as row:
                rows = Span(row, smaller(height, self.bottom - row))
                left = self._prepare_left(rows, depth)
                earlier = (row - self.top) % batch
                # With a single block, each batch of rows is finished at once and all share one place.
                sums = self._scratch(
                    "sums", (total > block).select(row - self.top, earlier) * writer.argument("sums_pitch")
                )
                with function.for_range(0, self.tiles.length) as number:
                    if self.variant.streams:
                        with function.when(is_last):
                            self.epilogue.prefetch(self.row_table, self.variant.streams, rows, number)
                    right = right_panel(number)
                    factors = _Factors(left, right, self._to_prefetch(right, rows, depth, is_last), number.equals(0))
                    self._multiply_rows(rows, factors, self._at(sums, number * self.tile.columns), depth)
                with function.when(is_last):
                    self._finish(sums, rows, earlier)

    def _finish(self, sums: Value, rows: Span, earlier: Value) -> None:
        """Emit the epilogue for a tile of rows, or for the batch that it ends, in which `earlier` rows came first."""
        if not self.variant.transposes:
            self.epilogue.store_by_rows(self.row_table, sums, rows)
            return
        with self.function.when((earlier + rows.length).equals(TRANSPOSED_ROWS) | rows.stop.equals(self.bottom)):
            first = self._at(sums, -earlier * self.writer.argument("sums_pitch"))
            self.epilogue.store_by_columns(first, Span(rows.start - earlier, earlier + rows.length))

    def _at(self, pointer: Value, elements: Operand) -> Value:
        return pointer.offset(elements, self.type)

    def _scratch(self, name: str, elements: Operand = 0) -> Value:
        return self._at(self.writer.scratch.offset(self.writer.argument("scratch", name)), elements)

    def _buffer_of(self, operand: Part) -> Value:
        return self.writer.buffer(self.writer.kernel.body[operand.value].detail[0])

    # The operands

    def _fill_depth_table(self, depth: Span) -> None:
        """Write how many bytes each step of the block moves the left operand from its row's start."""
        (address,) = self.left.addresses
        lines, origin = Lines(self.writer, "left_depth", [address]), self.matrix.at({address: depth.start.like(0)})
        stride = lines.stride(address) * self.type.bytes
        lanes = lane_offsets(stride, TABLE_LANES)
        with (
            runs(lines, origin, depth) as (run, steps, done),
            self.function.for_range(0, steps.length, TABLE_LANES) as k,
        ):
            first = run.offsets[address] * self.type.bytes + (steps.start + k) * stride
            self.function.store(lanes + first, self._scratch("steps").offset(done + k, I64))

    def _prepare_right(self, depth: Span) -> Callable[[Value], Value]:
        """Return a function from the number of one of the task's tiles to its panel for this block."""
        if packer := self.right_packer:
            packer.pack_right(self.matrix, self.tiles, depth)
            return lambda number: packer.right_panel(number * self.tile.columns)
        (address,) = self.right.addresses
        pitch = self.writer.argument("panel_pitch")
        start = self.matrix.offsets[address] + self.tiles.start * pitch + depth.start * self.tile.columns
        return lambda number: self._at(self._buffer_of(self.right), start + number * pitch)

    def _to_prefetch(self, panel: Value, rows: Span, depth: Span, is_last: Value) -> Value | None:
        """Return where the share starts that these rows fetch of the panel's successor, if it is read in place.

        Weights come from main memory. So the next block, or else the next task's first, is fetched during this one.
        """
        if self.right_packer:
            return None
        writer, width = self.writer, self.tile.columns
        next_task = self.tiles.length * writer.argument("panel_pitch") - depth.start * width
        successor = self._at(panel, is_last.select(next_task, depth.length * width))
        return successor.offset(
            (rows.start - self.top) / self.tile.rows * depth.length * writer.argument("prefetch_step")
        )

    def _prepare_left(self, rows: Span, depth: Span) -> Callable[[Value], list[Value]]:
        """Return a function from a step of this block to the left operand's element in each row of the tile."""
        height = self.tile.rows
        if self.left_packer:
            panel = self.left_packer.pack_left(self.matrix, rows, (rows.start - self.top) / height, self.bottom, depth)
            row_step, depth_step = self.left_packer.left_steps
            return lambda k: [self._at(self._at(panel, k * depth_step), row * row_step) for row in range(height)]
        (address,) = self.left.addresses
        offsets = [self.row_table.offset(rows.start + smaller(row, rows.length - 1), address) for row in range(height)]
        starts = [self._at(self._buffer_of(self.left), offset) for offset in offsets]

        def elements(k: Value) -> list[Value]:
            offset = self.function.load(I64, self._scratch("steps").offset(k, I64))
            return [start.offset(offset) for start in starts]

        return elements

    # The multiplication

    def _multiply_rows(self, rows: Span, factors: _Factors, sums: Value, depth: Span) -> None:
        """Multiply in the lowest register tile that holds these rows.

        Weights in panels often meet few rows, such as an image of 49 pixels. Only they get low tiles.
        """
        with ExitStack() as branches:
            for height in () if self.right_packer else LOW_TILES:
                otherwise = branches.enter_context(self.function.when(rows.length <= height))
                self._multiply(height, factors, sums, depth)
                otherwise()
            self._multiply(self.tile.rows, factors, sums, depth)

    def _multiply(self, height: int, factors: _Factors, sums: Value, depth: Span) -> None:
        """Multiply in one register tile. The first block stores to `sums`, and later blocks add to them."""
        function, tile, pitch = self.function, self.tile, self.writer.argument("sums_pitch")
        cells = [(row, vector) for row in range(height) for vector in range(tile.vectors)]
        totals = {cell: Variable(function.constant(self.vector, 0)) for cell in cells}

        def places() -> dict[tuple[int, int], Value]:
            return {(row, n): self._at(self._at(sums, pitch * row), n * tile.lanes) for row, n in cells}

        if not self.variant.prefetches:  # Otherwise the task has few sums, which it has just written.
            with function.when(depth.start > 0):
                for (_, n), place in places().items():
                    if n * self.vector.bytes % CACHE_LINE == 0:
                        function.prefetch(place)

        def step(k: Value) -> None:
            right = self._at(factors.right, k * tile.columns)
            vectors = [function.load(self.vector, self._at(right, n * tile.lanes)) for n in range(tile.vectors)]
            for row, element in enumerate(factors.left(k)[:height]):
                factor = function.load(self.type, element).splat(tile.lanes)
                for n, vector in enumerate(vectors):
                    totals[row, n].value = multiply_add(factor, vector, totals[row, n].value)

        def steps(start: Operand, stop: Value, count: int) -> None:
            with function.for_range(start, stop, count, carry=list(totals.values()), hot=True) as k:
                for number in range(count):
                    step(k + number)

        if factors.ahead is not None and self.variant.prefetches:
            # Prefetches that are spread so evenly take a fifth less time on Zen 5 than those made in bursts.
            share = self.writer.argument("prefetch_step")
            with function.for_range(0, depth.length, carry=list(totals.values()), hot=True) as k:
                # This always holds. In the step's own block, a prefetch has LLVM load all first, and spill the sums.
                with function.when(share > 0):
                    for number in range(self.variant.prefetches):
                        function.prefetch(factors.ahead.offset(k * share + share * number / self.variant.prefetches))
                step(k)
        elif self.left_packer and self.right_packer:
            steps(0, whole := depth.length & -UNROLLED_STEPS, UNROLLED_STEPS)
            steps(whole, depth.length, 1)
        else:  # Unrolled, LLVM would make all the loads through the table first, and spill the sums.
            count = factors.is_first.select(depth.length.like(STEPS_OF_FIRST), STEPS_OF_OTHERS)
            with function.for_range(0, depth.length, count, carry=list(totals.values())) as first:
                stop = smaller(first + count, depth.length)
                self._prefetch_operands(factors, first, stop)
                steps(first, stop, 1)
        destinations = places()
        with function.when(depth.start > 0, *totals.values()):
            for cell, total in totals.items():
                total.value += function.load(self.vector, destinations[cell])
        for cell, total in totals.items():
            function.store(total.value, destinations[cell])

    def _prefetch_operands(self, factors: _Factors, k: Value, stop: Value) -> None:
        """Ask for the next panel's share of these steps, and for the next rows if they are read in place."""
        function, step = self.function, self.writer.argument("prefetch_step")
        if factors.ahead is not None:
            with function.for_range(k * step, stop * step, CACHE_LINE) as place:
                function.prefetch(factors.ahead.offset(place), level=2)
        if not self.left_packer:
            for element in factors.left(stop - 1):  # The last place of a window is the one to meet new memory.
                function.prefetch(element.offset(self.writer.argument("next_rows")), level=2)
