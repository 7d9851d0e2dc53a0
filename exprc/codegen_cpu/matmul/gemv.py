"""This module writes the matmul form where one operand has only a few rows, as when a model decodes a token.

That small operand is packed into scratch. The large one streams past once and is not packed, because memory sets the
time. If its memory runs along the depth, a tile of dot products is held in registers. If it runs along the columns, a
few of its rows at a time are scaled and added to sums in scratch. Either way, the epilogue reads the sums from there.
"""

import functools

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, multiply_add, smaller
from exprc.codegen_cpu.loops import Axis, VectorAxis
from exprc.codegen_cpu.matmul.few_rows import FewRowsWriter, masked_value, sums_of_lanes
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord

# Where dot products prefetch in memory's order, they stay ahead by a tile and this many elements more.
LEAD_ELEMENTS = 1024
# With one row, an iteration covers this many bytes of columns. Fewer instructions for each cache line keep more lines
# on their way from memory.
ONE_ROW_BYTES = 128


class GemvVariant(FrozenRecord):
    """This variant multiplies a few rows by a large matrix. A task takes a range of the columns."""

    swapped: bool  # The right operand is the small one, so the transposed product is computed.
    tile_rows: int  # A tile of dot products has this many rows. It is 0 if the large operand runs along the columns.
    one_row: bool  # The large operand runs along the columns, and the small one has a single row.
    small: Strides  # These run along the depth.
    large: Strides  # These run along the depth for dot products, and otherwise along the columns.
    epilogue: Strides  # These run along the columns.

    def write(self, writer: KernelWriter) -> None:
        _GemvWriter(writer, self).write()


class _GemvWriter(FewRowsWriter):
    def __init__(self, writer: KernelWriter, variant: GemvVariant) -> None:
        super().__init__(writer, variant.swapped)
        self.variant = variant
        self.column_lanes = ONE_ROW_BYTES // self.type.bytes if variant.one_row else self.lanes
        # So many rows of the large operand are added at once. Eight take a fifth longer than four on Zen 3.
        self.streams = 8 if writer.target.has_avx512 else 4

    def write(self) -> None:
        self.pack_small(self.variant.small, self.writer.argument("padded_rows"))
        if self.variant.tile_rows:
            self._dot_products()
        else:
            self._add_scaled_rows()
        self.write_epilogue(self.variant.epilogue)

    def _large_lines(self, along: Axis, axis: VectorAxis, places: list[Value]) -> list[Scope]:
        """Return a scope for the large operand at each of these places, with what is fixed along `axis` hoisted."""
        lines = [self.moved(along, self.large.addresses, place) for place in places]
        for line in lines:
            line.hoist([self.large.value], axis.varying)
        return lines

    def _prefetch_distance(self, width: int, number: int, k: Value, address: int) -> Value:
        """Return how far ahead to prefetch at step `k` of line `number` in a tile of `width` columns.

        Lines that touch in memory are fetched as one run, in memory's order, which is a sixth faster on Zen 5 than a
        run for each line. Other lines each fetch their counterpart two tiles later.
        """
        stride = self.columns.stride(address)
        by_line = stride * (2 * width)
        if self.variant.tile_rows > 2:  # Arithmetic then sets the time, and has no register to spare.
            return by_line
        in_order = stride * (width - number) + k * (width - 1) + (number * self.lanes + LEAD_ELEMENTS)
        return stride.equals(self.depth.length).select(in_order, by_line)

    def _dot_products(self) -> None:
        """Compute the sums as tiles of dot products, with the lanes along the depth."""
        function, height = self.function, self.variant.tile_rows
        axis = VectorAxis(self.writer, "depth", self.variant.large)
        width = 4 if 8 * height <= self.writer.target.registers else 2
        with (
            function.for_range(self.first, self.last, width) as column,
            function.for_range(0, self.rows.length, height) as row,
        ):
            lines = self._large_lines(self.columns, axis, [smaller(column + n, self.last - 1) for n in range(width)])
            totals = [Variable(function.constant(self.vector, 0)) for _ in range(height * width)]
            small = [self.scratch_at("small", row + n, 0) for n in range(height)]

            def body(k: Value, mask: Value | None) -> None:
                ahead = [
                    x.prefetching(functools.partial(self._prefetch_distance, width, n, k)) for n, x in enumerate(lines)
                ]
                large = [masked_value(line.vector(axis, k, self.lanes, mask), self.large) for line in ahead]
                for n, start in enumerate(small):
                    vector = function.load(self.vector, start.offset(k, self.type))
                    for total, other in zip(totals[n * width :], large, strict=False):
                        total.value = multiply_add(vector, other, total.value)

            axis.each_vector(self.zero, axis.length, self.lanes, body, totals)
            sums = sums_of_lanes([total.value for total in totals])
            for n in range(height):
                row_sums = sums.shuffle(range(n * width, (n + 1) * width))
                function.store(row_sums, self.scratch_at("sums", row + n, column - self.first))

    def _add_scaled_rows(self) -> None:
        """Compute the sums by adding one scaled row of the large operand after another, with the lanes along them."""
        function = self.function
        self.clear("sums", self.rows.length, self.last - self.first, self.column_lanes)
        whole = self.depth.length & -self.streams
        with function.for_range(0, whole, self.streams) as k:
            self._add_large_rows(k, self.streams)
        with function.for_range(whole, self.depth.length) as k:
            self._add_large_rows(k, 1)

    def _add_large_rows(self, first: Value, count: int) -> None:
        """Add `count` rows of the large operand to each row of sums, each times its element of the small operand."""
        function, axis = self.function, VectorAxis(self.writer, "columns", self.variant.large)
        lines = self._large_lines(self.depth, axis, [first + n for n in range(count)])
        kernel = self.writer.kernel
        widens = any(kernel.body[n].dtype.size < self.type.bytes for n in kernel.reached([self.large.value]))
        # With little work for each line, the hardware follows eight streams best alone: a tenth faster on Zen 5.
        if widens or not (self.variant.one_row and self.writer.target.has_avx512):
            lines = [line.prefetching(lambda address: self.depth.stride(address) * self.streams) for line in lines]

        def operands(row: Value) -> tuple[list[Value], Value]:
            start = self.scratch_at("small", row, first)
            factors = [function.load(self.type, start.offset(n, self.type)) for n in range(count)]
            return factors, self.scratch_at("sums", row, 0)

        def add(large: list[Value], column: Value, factors: list[Value], sums: Value) -> None:
            total, place = large[0] * factors[0], sums.offset(column - self.first, self.type)
            for vector, factor in zip(large[1:], factors[1:], strict=True):
                total = multiply_add(vector, factor, total)
            function.store(function.load(total.type, place) + total, place)

        # A single row's factors stay in registers across all the columns.
        held = operands(self.zero) if self.variant.one_row else None

        def body(column: Value, mask: Value | None) -> None:
            large = [masked_value(line.vector(axis, column, self.column_lanes, mask), self.large) for line in lines]
            if held:
                add(large, column, *held)
                return
            with function.for_range(0, self.rows.length) as row:
                add(large, column, *operands(row))

        axis.each_vector(self.first, self.last, self.column_lanes, body)
