"""This module packs the operands of a matrix product for `gemm.py`.

To pack an operand is to evaluate it into a *panel*, which is scratch laid out in the order that the multiplication
reads. The right operand's panels have one register tile's columns for each step of the depth. Lines past an edge
repeat the last one, so that no stale subnormal slows the multiplication.
"""

from collections.abc import Callable
from typing import NamedTuple

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Operand, Type, Value, smaller, transposed
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.matmul.spans import Span, column_runs, runs
from exprc.codegen_cpu.register_tile import Tile
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel.matmul import Part

MAX_DEPTH = 512  # No block of the depth is longer than this.
# Packed lines lie this many elements apart. It is not a power of two, so that they share no cache set.
LINE_PITCH = MAX_DEPTH + 16
# A left operand that runs across its rows is packed for this many register tiles at once. Memory gives shorter runs
# slowly: on Zen 5 a weight's gradient takes a quarter longer with 8. Each step of the depth is evaluated into one line,
# which follows the panels, and is then dealt out to them as a vector of TILE_LANES for each.
TILES_AT_ONCE, TILE_LANES = 32, 8
_PANEL_ELEMENTS = TILES_AT_ONCE * TILE_LANES * LINE_PITCH
LEFT_ELEMENTS = _PANEL_ELEMENTS + LINE_PITCH  # The left panels and that line take this much of scratch.
LINES_AHEAD = 6  # Packing a line prefetches the line that comes so many later.


class Packing(NamedTuple):
    """A Packing says along which loop an operand is evaluated while it is packed."""

    along_depth: bool  # The lanes run along the depth. Otherwise they run along the operand's rows or columns.
    strides: Strides  # These run along that loop.


class Packer:
    """A Packer emits the packing of one operand, whose `side` is "left" or "right"."""

    def __init__(self, writer: KernelWriter, side: str, part: Part, packing: Packing, tile: Tile, type: Type) -> None:
        self.writer, self.function = writer, writer.function
        self.part, self.packing, self.tile, self.type = part, packing, tile, type
        self.depth = Lines(writer, f"{side}_depth", part.addresses)
        self.other = Axis(writer, "rows" if side == "left" else "right_columns")
        self.left_panel = writer.scratch

    def _at(self, pointer: Value, elements: Operand) -> Value:
        return pointer.offset(elements, self.type)

    def _pack_line(
        self, scope: Scope, line: Value, span: Span, lanes: int, destination: Callable[[Value], Value]
    ) -> None:
        """Evaluate one line of the operand, and write it in whole vectors to `destination(index within the span)`."""
        across, along = (self.other, self.depth) if self.packing.along_depth else (self.depth, self.other)
        scope = scope.at(across.moved(scope.offsets, self.part.addresses, line))
        scope = scope.prefetching(lambda address: across.stride(address) * LINES_AHEAD)
        axis = VectorAxis(self.writer, along.name, self.packing.strides)
        scope.hoist([self.part.value], axis.varying)

        def body(index: Value, mask: Value | None) -> None:
            value = scope.vector(axis, index, lanes, mask).get_vector(self.part.value)
            self.function.store(value, destination(index - span.start))

        axis.each_vector(span.start, span.stop, lanes, body)

    def _pack_along_depth(self, scope: Scope, lines: Span, count: int, depth: Span) -> None:
        """Pack `count` lines that run along the depth into the left panel, `LINE_PITCH` elements apart."""
        with runs(self.depth, scope, depth) as (run, steps, done), self.function.for_range(0, count) as number:
            line = self._at(self.left_panel, number * LINE_PITCH + done)
            source = lines.start + smaller(number, lines.length - 1)
            self._pack_line(run, source, steps, self.tile.lanes, lambda k: self._at(line, k))

    @property
    def left_steps(self) -> tuple[int, int]:
        """These say how far the elements of a left panel lie apart, along the rows and along the depth."""
        return (LINE_PITCH, 1) if self.packing.along_depth else (1, TILE_LANES)

    def pack_left(self, matrix: Scope, rows: Span, number: Value, bottom: Value, depth: Span) -> Value:
        """Return the panel for the task's register tile of this `number`, and pack it unless that is done already."""
        function, height = self.function, self.tile.rows
        if self.packing.along_depth:
            self._pack_along_depth(matrix, rows, height, depth)
            return self.left_panel
        place = number & (TILES_AT_ONCE - 1)
        whole = Span(rows.start, smaller(TILES_AT_ONCE * height, bottom - rows.start))
        line, piece_type = self._at(self.left_panel, _PANEL_ELEMENTS), self.type.vector(TILE_LANES)
        with (
            function.when(place.equals(0)),
            runs(self.depth, matrix, depth) as (run, steps, done),
            function.for_range(0, steps.length) as k,
        ):
            self._pack_line(run, steps.start + k, whole, self.tile.lanes, lambda row: self._at(line, row))
            function.store(function.constant(piece_type, 0), self._at(line, whole.length))
            piece = Variable(self._at(self.left_panel, (done + k) * TILE_LANES))
            with function.for_range(0, whole.length, height, carry=[piece]) as row:
                function.store(function.load(piece_type, self._at(line, row)), piece.value)
                piece.value = self._at(piece.value, TILE_LANES * LINE_PITCH)
        return self._at(self.left_panel, place * (TILE_LANES * LINE_PITCH))

    def right_panel(self, column: Value) -> Value:
        """Return the panel that starts at this column of the task."""
        panels = self.writer.scratch.offset(self.writer.argument("scratch", "right"))
        return self._at(panels, column * self.writer.argument("panel_depth"))

    def pack_right(self, matrix: Scope, tiles: Span, depth: Span) -> None:
        """Pack one block of the depth for all of the task's tiles of columns."""
        pack = self._pack_right_transposed if self.packing.along_depth else self._pack_right_by_rows
        with column_runs("right_columns", matrix, self.part.addresses, tiles, self.tile.columns) as (
            run,
            columns,
            done,
        ):
            pack(run, columns, done, depth)

    def _pack_right_by_rows(self, scope: Scope, columns: Span, before: Value, depth: Span) -> None:
        with runs(self.depth, scope, depth) as (run, steps, done), self.function.for_range(0, steps.length) as k:

            def destination(column: Value) -> Value:
                return self._at(self.right_panel(before + column), (done + k) * self.tile.columns)

            self._pack_line(run, steps.start + k, columns, self.tile.columns, destination)

    def _pack_right_transposed(self, scope: Scope, columns: Span, before: Value, depth: Span) -> None:
        """The left panel is free at this point. A few columns at a time are packed there, and transposed into place."""
        function, tile = self.function, self.tile
        vector, padded_length = self.type.vector(tile.lanes), (columns.length + tile.columns - 1) & -tile.columns
        with function.for_range(0, padded_length, tile.lanes) as column:
            first = smaller(column, columns.length - 1)
            self._pack_along_depth(scope, Span(columns.start + first, columns.length - first), tile.lanes, depth)
            panel = self._at(self.right_panel(before + (column & -tile.columns)), column & (tile.columns - 1))
            with function.for_range(0, depth.length, tile.lanes) as k:
                source, destination_rows = self._at(self.left_panel, k), self._at(panel, k * tile.columns)
                square = [function.load(vector, self._at(source, n * LINE_PITCH)) for n in range(tile.lanes)]
                for n, line in enumerate(transposed(square)):
                    function.store(line, self._at(destination_rows, n * tile.columns))
