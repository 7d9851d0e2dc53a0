"""The contract form where one operand has few lines, as in decoding. The other streams past once, and is not packed.

Where its memory runs along the depth, a tile of dot products is held in registers. Where it runs along the columns, a
few of its rows at a time are added to sums in scratch.
"""

import functools
import itertools
from dataclasses import dataclass

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Operand, Value, multiply_add, smaller
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import Axis, KernelWriter, Lines, VectorAxis
from exprc.ir.kernel.matmul import Part, parts_of

LEAD_ELEMENTS = 1024  # that prefetching stays ahead by, besides a tile
ONE_ROW_BYTES = 128  # of a step. Fewer instructions for each cache line keep more lines on their way from memory


@dataclass(frozen=True)
class GemvVariant:
    swapped: bool  # the right operand is the thin one
    tile_rows: int  # of a tile of dot products, or 0 where the large operand runs along the columns
    one_row: bool  # it runs along the columns, and the thin operand has a single row
    thin: Strides  # along the depth
    large: Strides
    epilogue: Strides  # along the columns

    def write(self, writer: KernelWriter) -> None:
        _Thin(writer, self).write()


class _Thin:
    def __init__(self, writer: KernelWriter, variant: GemvVariant) -> None:
        self.writer, self.function, self.variant = writer, writer.function, variant
        self.product, parts = writer.kernel.product, parts_of(writer.kernel)
        operands = list(map(Part, writer.kernel.body[self.product].operands, parts))
        (self.thin, self.large), self.epilogue = operands[:: -1 if variant.swapped else 1], parts.epilogue
        self.type = register_type(writer.kernel.body[self.product].dtype)
        self.lanes = writer.target.vector_bytes // self.type.bytes
        self.step = ONE_ROW_BYTES // self.type.bytes if variant.one_row else self.lanes  # along the columns
        self.vector, self.zero = self.type.vector(self.lanes), self.function.constant(I64, 0)
        # Rows of the large operand that are added at once. Eight take a fifth longer than four on Zen 3.
        self.streams = 8 if writer.target.has_avx512 else 4
        self.rows, self.columns, self.depth = (Axis(writer, name) for name in ("rows", "columns", "depth"))
        launch, (across, batch) = Scope.of_launch(writer), writer.split_task("tiles_across")
        self.matrix = launch.at(Lines(writer, "batch", writer.kernel.addresses).locate(launch.offsets, batch)[0])
        self.first, self.last = writer.block(across, "width", self.columns.length)

    def write(self) -> None:
        with self.function.count(0, self.writer.argument("padded_rows")) as row:
            self._pack(row)
        (self._dots if self.variant.tile_rows else self._add_rows)()
        axis = VectorAxis(self.writer, "columns", self.variant.epilogue, results_vary=True)
        with self.function.count(0, self.rows.length) as row:

            def seed(scope: Scope) -> None:
                assert scope.index is not None
                place = self._at("sums", row, scope.index - self.first)
                scope.values[self.product] = self.function.load(self.type.vector(scope.lanes), place)

            line = self._moved(self.rows, self.epilogue, row)
            store_line(line, axis, self.writer.kernel.stores, self.first, self.last, seed, [self.product])

    def _at(self, name: str, row: Operand, place: Operand) -> Value:
        start = self.writer.scratch.offset(self.writer.argument("scratch", name))
        return start.offset(self.writer.argument(f"{name}_pitch") * row + place, self.type)

    def _moved(self, axis: Axis, addresses: list[int], steps: Value) -> Scope:
        return self.matrix.at(axis.moved(self.matrix.offsets, addresses, steps))

    def _pack(self, row: Value) -> None:
        axis = VectorAxis(self.writer, "depth", self.variant.thin)
        line = self._moved(self.rows, self.thin.addresses, smaller(row, self.rows.length - 1))
        line.hoist([self.thin.value], axis.varying)

        def store(k: Value, mask: Value | None) -> None:
            self.function.store(_value(line.vector(axis, k, self.lanes, mask), self.thin), self._at("thin", row, k))

        axis.each_vector(self.zero, axis.length, self.lanes, store)

    def _lines(self, along: Axis, axis: VectorAxis, places: list[Value]) -> list[Scope]:
        lines = [self._moved(along, self.large.addresses, place) for place in places]
        for line in lines:
            line.hoist([self.large.value], axis.varying)
        return lines

    def _ahead(self, width: int, number: int, k: Value, address: int) -> Value:
        """From step `k` of a tile's line into the next tile. Lines that touch are fetched as one run of memory, in
        its order, which is a sixth faster on Zen 5 than a run for each line."""
        stride = self.columns.stride(address)
        by_line = stride * (2 * width)
        if self.variant.tile_rows > 2:  # arithmetic sets the time, and has no register to spare
            return by_line
        in_order = stride * (width - number) + k * (width - 1) + (number * self.lanes + LEAD_ELEMENTS)
        return stride.equals(self.depth.length).select(in_order, by_line)

    def _dots(self) -> None:
        function, height, axis = (
            self.function,
            self.variant.tile_rows,
            VectorAxis(self.writer, "depth", self.variant.large),
        )
        width = 4 if 8 * height <= self.writer.target.registers else 2
        with function.count(self.first, self.last, width) as column, function.count(0, self.rows.length, height) as row:
            lines = self._lines(self.columns, axis, [smaller(column + n, self.last - 1) for n in range(width)])
            totals = [Variable(function.constant(self.vector, 0)) for _ in range(height * width)]
            thin = [self._at("thin", row + n, 0) for n in range(height)]

            def body(k: Value, mask: Value | None) -> None:
                ahead = [x.prefetching(functools.partial(self._ahead, width, n, k)) for n, x in enumerate(lines)]
                large = [_value(line.vector(axis, k, self.lanes, mask), self.large) for line in ahead]
                for n, start in enumerate(thin):
                    vector = function.load(self.vector, start.offset(k, self.type))
                    for total, other in zip(totals[n * width :], large, strict=False):
                        total.value = multiply_add(vector, other, total.value)

            axis.each_vector(self.zero, axis.length, self.lanes, body, totals)
            sums = _sums_of_lanes([total.value for total in totals])
            for n in range(height):
                function.store(
                    sums.shuffle(range(n * width, (n + 1) * width)), self._at("sums", row + n, column - self.first)
                )

    def _add_rows(self) -> None:
        function = self.function
        with (
            function.count(0, self.rows.length) as row,
            function.count(0, self.last - self.first, self.step) as column,
        ):
            function.store(function.constant(self.type.vector(self.step), 0), self._at("sums", row, column))
        whole = self.depth.length & -self.streams
        with function.count(0, whole, self.streams) as k:
            self._add_some(k, self.streams)
        with function.count(whole, self.depth.length) as k:
            self._add_some(k, 1)

    def _add_some(self, first: Value, count: int) -> None:
        function, axis = self.function, VectorAxis(self.writer, "columns", self.variant.large)
        lines = self._lines(self.depth, axis, [first + n for n in range(count)])
        kernel = self.writer.kernel
        widens = any(kernel.body[n].dtype.size < self.type.bytes for n in kernel.reached([self.large.value]))
        # With little work for each line, the hardware follows eight streams best alone: a tenth faster on Zen 5.
        if widens or not (self.variant.one_row and self.writer.target.has_avx512):
            lines = [line.prefetching(lambda address: self.depth.stride(address) * self.streams) for line in lines]

        def operands(row: Value) -> tuple[list[Value], Value]:
            start = self._at("thin", row, first)
            factors = [function.load(self.type, start.offset(n, self.type)) for n in range(count)]
            return factors, self._at("sums", row, 0)

        def add(large: list[Value], column: Value, factors: list[Value], sums: Value) -> None:
            total, place = large[0] * factors[0], sums.offset(column - self.first, self.type)
            for vector, factor in zip(large[1:], factors[1:], strict=True):
                total = multiply_add(vector, factor, total)
            function.store(function.load(total.type, place) + total, place)

        held = operands(self.zero) if self.variant.one_row else None

        def body(column: Value, mask: Value | None) -> None:
            large = [_value(line.vector(axis, column, self.step, mask), self.large) for line in lines]
            if held:
                add(large, column, *held)
                return
            with function.count(0, self.rows.length) as row:
                add(large, column, *operands(row))

        axis.each_vector(self.first, self.last, self.step, body)


def _value(scope: Scope, part: Part) -> Value:
    value = scope.wide(part.value)
    return value if scope.mask is None else scope.mask.select(value, 0)


def _sums_of_lanes(vectors: list[Value]) -> Value:
    """A lane for each vector, of a power of two. Halves of two vectors are added at once."""
    span = vectors[0].type.lanes  # of one sum's lanes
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
