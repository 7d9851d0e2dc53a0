"""This module writes the matmul form where one operand has only a few rows, as when a model decodes a token.

That small operand is packed into scratch. The large one streams past once and is not packed, because memory sets the
time. If its memory runs along the depth, a tile of dot products is held in registers. If it runs along the columns, a
few of its rows at a time are scaled and added to sums in scratch. Either way, the epilogue reads the sums from there.
"""

import functools
import itertools

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Operand, Value, multiply_add, smaller
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.matmul import Part, parts_of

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


class _GemvWriter:
    def __init__(self, writer: KernelWriter, variant: GemvVariant) -> None:
        self.writer, self.function, self.variant = writer, writer.function, variant
        self.product, parts = writer.kernel.product, parts_of(writer.kernel)
        left, right = map(Part, writer.kernel.body[self.product].operands, (parts.left, parts.right))
        self.small, self.large = (right, left) if variant.swapped else (left, right)
        self.epilogue = parts.epilogue
        self.type = register_type(writer.kernel.body[self.product].dtype)
        self.lanes = writer.target.vector_bytes // self.type.bytes
        self.column_lanes = ONE_ROW_BYTES // self.type.bytes if variant.one_row else self.lanes
        self.vector, self.zero = self.type.vector(self.lanes), self.function.constant(I64, 0)
        # So many rows of the large operand are added at once. Eight take a fifth longer than four on Zen 3.
        self.streams = 8 if writer.target.has_avx512 else 4
        self.rows, self.columns, self.depth = (Axis(writer, name) for name in ("rows", "columns", "depth"))
        launch = Scope.of_launch(writer)
        across, batch = writer.task_coordinates("tiles_across")
        self.matrix = launch.at(Lines(writer, "batch", writer.kernel.addresses).locate(launch.offsets, batch)[0])
        self.first, self.last = writer.block_range(across, "width", self.columns.length)

    def write(self) -> None:
        with self.function.for_range(0, self.writer.argument("padded_rows")) as row:
            self._pack_small_row(row)
        if self.variant.tile_rows:
            self._dot_products()
        else:
            self._add_scaled_rows()
        axis = VectorAxis(self.writer, "columns", self.variant.epilogue, results_vary=True)
        with self.function.for_range(0, self.rows.length) as row:

            def seed(scope: Scope) -> None:
                assert scope.index is not None
                place = self._scratch_at("sums", row, scope.index - self.first)
                scope.values[self.product] = self.function.load(self.type.vector(scope.lanes), place)

            line = self._moved(self.rows, self.epilogue, row)
            store_line(line, axis, self.writer.kernel.stores, self.first, self.last, seed, [self.product])

    def _scratch_at(self, name: str, row: Operand, place: Operand) -> Value:
        """Return a pointer into the array "small" or "sums" of the scratch."""
        start = self.writer.scratch.offset(self.writer.argument("scratch", name))
        return start.offset(self.writer.argument(f"{name}_pitch") * row + place, self.type)

    def _moved(self, axis: Axis, addresses: list[int], steps: Value) -> Scope:
        return self.matrix.at(axis.moved(self.matrix.offsets, addresses, steps))

    def _pack_small_row(self, row: Value) -> None:
        """Evaluate one row of the small operand into scratch. Rows that only fill up a tile repeat the last one."""
        axis = VectorAxis(self.writer, "depth", self.variant.small)
        line = self._moved(self.rows, self.small.addresses, smaller(row, self.rows.length - 1))
        line.hoist([self.small.value], axis.varying)

        def store(k: Value, mask: Value | None) -> None:
            value = _masked_value(line.vector(axis, k, self.lanes, mask), self.small)
            self.function.store(value, self._scratch_at("small", row, k))

        axis.each_vector(self.zero, axis.length, self.lanes, store)

    def _large_lines(self, along: Axis, axis: VectorAxis, places: list[Value]) -> list[Scope]:
        """Return a scope for the large operand at each of these places, with what is fixed along `axis` hoisted."""
        lines = [self._moved(along, self.large.addresses, place) for place in places]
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
            small = [self._scratch_at("small", row + n, 0) for n in range(height)]

            def body(k: Value, mask: Value | None) -> None:
                ahead = [
                    x.prefetching(functools.partial(self._prefetch_distance, width, n, k)) for n, x in enumerate(lines)
                ]
                large = [_masked_value(line.vector(axis, k, self.lanes, mask), self.large) for line in ahead]
                for n, start in enumerate(small):
                    vector = function.load(self.vector, start.offset(k, self.type))
                    for total, other in zip(totals[n * width :], large, strict=False):
                        total.value = multiply_add(vector, other, total.value)

            axis.each_vector(self.zero, axis.length, self.lanes, body, totals)
            sums = _sums_of_lanes([total.value for total in totals])
            for n in range(height):
                row_sums = sums.shuffle(range(n * width, (n + 1) * width))
                function.store(row_sums, self._scratch_at("sums", row + n, column - self.first))

    def _add_scaled_rows(self) -> None:
        """Compute the sums by adding one scaled row of the large operand after another, with the lanes along them."""
        function = self.function
        with (
            function.for_range(0, self.rows.length) as row,
            function.for_range(0, self.last - self.first, self.column_lanes) as column,
        ):
            function.store(
                function.constant(self.type.vector(self.column_lanes), 0), self._scratch_at("sums", row, column)
            )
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
            start = self._scratch_at("small", row, first)
            factors = [function.load(self.type, start.offset(n, self.type)) for n in range(count)]
            return factors, self._scratch_at("sums", row, 0)

        def add(large: list[Value], column: Value, factors: list[Value], sums: Value) -> None:
            total, place = large[0] * factors[0], sums.offset(column - self.first, self.type)
            for vector, factor in zip(large[1:], factors[1:], strict=True):
                total = multiply_add(vector, factor, total)
            function.store(function.load(total.type, place) + total, place)

        # A single row's factors stay in registers across all the columns.
        held = operands(self.zero) if self.variant.one_row else None

        def body(column: Value, mask: Value | None) -> None:
            large = [_masked_value(line.vector(axis, column, self.column_lanes, mask), self.large) for line in lines]
            if held:
                add(large, column, *held)
                return
            with function.for_range(0, self.rows.length) as row:
                add(large, column, *operands(row))

        axis.each_vector(self.first, self.last, self.column_lanes, body)


def _masked_value(scope: Scope, part: Part) -> Value:
    """Return an operand's vector with 0 in the inactive lanes, so that they add nothing to a sum."""
    value = scope.get_vector(part.value)
    return value if scope.mask is None else scope.mask.select(value, 0)


def _sums_of_lanes(vectors: list[Value]) -> Value:
    """Return a vector whose lane n is the sum of all lanes of `vectors[n]`. Their number must be a power of two.

    Each round adds the halves of two vectors at once.
    """
    span = vectors[0].type.lanes  # Each sum is still spread over this many lanes.
    while len(vectors) > 1 or span > 1:
        pairs = list(itertools.zip_longest(vectors[::2], vectors[1::2]))
        lanes = range(vectors[0].type.lanes * min(len(vectors), 2))
        if span == 1:
            vectors = [first.shuffle(lanes, second) for first, second in pairs]
            continue
        span //= 2
        low, high = ([lane for lane in lanes if bool(lane & span) == half] for half in (False, True))
        vectors = [first.shuffle(low, second) + first.shuffle(high, second) for first, second in pairs]
    return vectors[0]
