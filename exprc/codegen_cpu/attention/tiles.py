"""The fold form for many queries, with lanes across them, so that no maximum or sum has to cross lanes.

A task packs its queries once, in strips as wide as the register tile. For each block of keys that a strip can see, it
multiplies the keys into scores, turns those into weights, and multiplies the values by them. Both products broadcast an
element of the block against a row of the strip.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from exprc.codegen_cpu.attention.block_masks import Verdict, affine_comparisons, decide
from exprc.codegen_cpu.attention.writer import AttentionWriter
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import BOOL, Operand, Value, any_lane, larger, multiply_add, smaller, transposed
from exprc.codegen_cpu.matmul.gemm import register_tile
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import spell
from exprc.codegen_cpu.writer import MAX_LANES, Axis, KernelWriter, VectorAxis
from exprc.ir.kernel.matmul import Part

BLOCK = 96  # keys: with a depth of 64, a packed block and a strip fit the first-level cache
SPARE = 6  # lines after a block, which the last register tile may cover
UNROLLED_STEPS = 4
LINES_AHEAD = 24


@dataclass(frozen=True)
class AttentionTilesVariant:
    factors: tuple[Strides, ...]  # along each product's depth
    scores: Strides  # along the rows
    values: Strides  # along the columns, as is the epilogue
    epilogue: Strides

    def write(self, writer: KernelWriter) -> None:
        _Tiles(writer, self).write()


def scratch_elements(products: int, height: int, width: int, depth_pitch: int, columns_pitch: int) -> dict[str, int]:
    lines = BLOCK + SPARE
    elements = {"sums": height * columns_pitch + width * MAX_LANES, "peaks": height, "masses": height}
    elements |= {"values": lines * columns_pitch, "scores": lines * width, "weights": lines * width}
    for n in range(products):
        elements |= {
            f"queries{n}": height * depth_pitch,
            f"keys{n}": lines * depth_pitch,
            f"products{n}": lines * width,
        }
    return elements


class _Tiles(AttentionWriter):
    def __init__(self, writer: KernelWriter, variant: AttentionTilesVariant) -> None:
        super().__init__(writer)
        self.variant, self.tile = variant, register_tile(writer.target, self.type.bytes)
        self.width = self.tile.columns
        self.vector, self.strip = self.type.vector(self.tile.lanes), self.type.vector(self.width)
        self.depth_pitch, self.columns_pitch = writer.argument("depth_pitch"), writer.argument("columns_pitch")
        self.across = VectorAxis(writer, "rows", variant.scores, results_vary=True)
        self.depths = [VectorAxis(writer, f"depth{n}", strides) for n, strides in enumerate(variant.factors)]
        self.comparisons = affine_comparisons(self.kernel, self.parts.score.value, self.with_keys)

    def write(self) -> None:
        function = self.function
        with function.count(self.top, self.bottom, self.width) as row:
            self._start_strip(row)
        with function.count(0, self.keys.length, BLOCK) as first:
            last = smaller(first + BLOCK, self.keys.length)
            is_packed, is_finite = Variable(function.constant(BOOL, 0)), Variable(function.constant(BOOL, 1))
            with function.count(self.top, self.bottom, self.width, carry=[is_packed, is_finite]) as row:
                verdict = self._verdict(row, first, last)
                start, stop = self._visible_keys(row, first, last, verdict)
                with function.when(start < stop, is_packed, is_finite):
                    with function.when(~is_packed.value, is_packed, is_finite):
                        is_packed.value, is_finite.value = function.constant(BOOL, 1), self._pack(first, last)
                    self._add_block(row, first, start, stop, is_finite.value, verdict)
        with function.count(self.top, self.bottom, self.tile.lanes) as row:
            self._finish_rows(row)

    def _finish_rows(self, first: Value) -> None:
        """A vector's worth, transposed into the values' place."""
        function, lanes, lane = self.function, self.tile.lanes, first - self.top & self.width - 1
        with function.count(0, self.columns.length, lanes) as column:
            lines = [self._of_strip("sums", first - lane, column + n).offset(lane, self.type) for n in range(lanes)]
            for n, vector in enumerate(transposed([function.load(self.vector, place) for place in lines])):
                function.store(vector, self.at("values", n * self.columns_pitch + column))
        with function.count(first, smaller(first + lanes, self.bottom)) as row:

            def weighted(column: Value, count: int) -> Value:
                return function.load(
                    self.type.vector(count), self.at("values", (row - first) * self.columns_pitch + column)
                )

            peak, mass = (function.load(self.type, self.at(name, row - self.top)) for name in ("peaks", "masses"))
            self.finish_row(row, self.variant.epilogue, peak, mass, weighted)

    def _of_strip(self, name: str, row: Value, line: Operand) -> Value:
        pitch = self.columns_pitch if name == "sums" else self.depth_pitch
        return self.at(name, (row - self.top) * pitch).offset((self.zero + line) * self.width, self.type)

    def _in_strip(self, axis: VectorAxis, row: Value, body: Callable[[Scope], None], *carry: Variable) -> None:
        """Calls `body` for a whole strip, and again for one that is cut short."""
        stop = smaller(row + self.width, self.bottom)
        axis.each_vector(
            row, stop, self.width, lambda x, mask: body(self.matrix.vector(axis, x, self.width, mask)), carry
        )

    def _start_strip(self, row: Value) -> None:
        function = self.function
        function.store(function.constant(self.strip, -math.inf), self.at("peaks", row - self.top))
        function.store(function.constant(self.strip, 0), self.at("masses", row - self.top))
        with function.count(0, self.columns.length + SPARE) as column:
            function.store(function.constant(self.strip, 0), self._of_strip("sums", row, column))

        lanes, last = self.tile.lanes, smaller(row + self.width, self.bottom)
        for number, (product, depth) in enumerate(zip(self.parts.products, self.depths, strict=True)):
            free = f"keys{number}"
            self._pack_lines(free, product.of_rows, depth, self.rows, row, last, self.zero + self.width)
            with function.count(0, self.width, lanes) as line, function.count(0, depth.length, lanes) as k:
                lines = [self.at(free, (line + n) * self.depth_pitch + k) for n in range(lanes)]
                for n, vector in enumerate(transposed([function.load(self.vector, place) for place in lines])):
                    function.store(vector, self._of_strip(f"queries{number}", row, k + n).offset(line, self.type))

    def _pack_lines(
        self, name: str, part: Part, axis: VectorAxis, lines: Axis, first: Value, last: Value, count: Value
    ) -> None:
        """Spare lines repeat the last, or a stale subnormal could slow them."""
        function, pitch = self.function, self.columns_pitch if name == "values" else self.depth_pitch
        with function.count(0, count) as line:
            scope = self.moved(self.matrix, lines, part.addresses, smaller(first + line, last - 1))
            scope = scope.prefetching(lambda address: lines.stride(address) * LINES_AHEAD)
            start = self.at(name, line * pitch)

            def store(value: Value, index: Value, mask: Value | None) -> None:
                function.store(value if mask is None else mask.select(value, 0.0), start.offset(index, self.type))

            self.each_vector(scope, axis, part, self.tile.lanes, store)
            function.store(function.constant(self.type.vector(8), 0), start.offset(axis.length, self.type))

    def _verdict(self, row: Value, first: Value, last: Value) -> Verdict:
        holds, *values = found = [Variable(self.function.constant(BOOL, 1)) for _ in range(1 + len(self.comparisons))]

        def body(strip: Scope) -> None:
            strip.hoist(self.comparisons, self.with_keys)
            ends = [self.moved(strip, self.keys, self.parts.score.addresses, key) for key in (first, last - 1)]
            holds.value, decided = decide(self.comparisons, ends, self.with_keys)
            for variable, value in zip(values, decided.values(), strict=True):
                variable.value = value

        if self.comparisons:
            self._in_strip(self.across, row, body, *found)
        return Verdict(holds.value, {number: x.value for number, x in zip(self.comparisons, values, strict=True)})

    def _visible_keys(self, row: Value, first: Value, last: Value, verdict: Verdict) -> tuple[Value, Value]:
        """From the first key of the block that any query of the strip sees to the last."""
        hidden, start, stop = self.parts.hidden, Variable(first), Variable(last)

        def trim(strip: Scope) -> None:
            assert hidden
            strip.hoist([hidden.value], self.with_keys)
            for end, step in ((start, 1), (stop, -1)):
                with self.function.repeat(end) as proceed_if:
                    key = smaller(end.value, last - 1) if step > 0 else end.value - 1
                    shown = ~self.moved(strip, self.keys, hidden.addresses, key).wide(hidden.value)
                    is_seen = any_lane(shown if strip.mask is None else shown & strip.mask)
                    proceed_if((start.value < stop.value) & ~is_seen)
                    end.value += step

        if hidden and not self.follows_from(hidden, verdict.values):
            self._in_strip(self.across, row, trim, start, stop)
        elif hidden:
            with self.function.when(verdict.holds, start, stop) as otherwise:
                block = self.matrix.at(self.matrix.offsets)
                block.values.update(verdict.values)
                stop.value = block.get(hidden.value).select(first, last)
                otherwise()
                self._in_strip(self.across, row, trim, start, stop)
        return start.value, stop.value

    def _pack(self, first: Value, last: Value) -> Value:
        """Gives whether all values are finite."""
        function, parts, lanes = self.function, self.parts, self.tile.lanes
        for n, product in enumerate(parts.products):
            self._pack_lines(f"keys{n}", product.of_keys, self.depths[n], self.keys, first, last, last - first + SPARE)
        probe = Variable(function.constant(self.vector, 0))
        if parts.values:
            axis = VectorAxis(self.writer, "columns", self.variant.values)
            self._pack_lines("values", parts.values, axis, self.keys, first, last, last - first)
            with (
                function.count(0, last - first, carry=[probe]) as line,
                function.count(0, self.columns.length, lanes, carry=[probe]) as column,
            ):
                value = function.load(self.vector, self.at("values", line * self.columns_pitch + column))
                probe.value = (value - value).is_nan().select(1.0, probe.value)
        return ~any_lane(probe.value.differs(0.0))

    def _add_block(
        self, row: Value, first: Value, start: Value, stop: Value, is_finite: Value, verdict: Verdict
    ) -> None:
        """Scores and weights are kept from `start` on."""
        function, parts, count = self.function, self.parts, stop - start
        for n, depth in enumerate(self.depths):
            with function.count(0, count, self.tile.rows) as line:
                keys, queries = (
                    self.at(f"keys{n}", (start - first + line) * self.depth_pitch),
                    self._of_strip(f"queries{n}", row, 0),
                )
                for offset, total in self._multiply(keys, self.depth_pitch, 1, queries, depth.length).items():
                    function.store(total, self.products(n, line * self.width).offset(offset, self.type))
        peaks, masses = self.at("peaks", row - self.top), self.at("masses", row - self.top)
        peak, shift, factor = self.raised(function.load(self.strip, peaks), self._score(row, start, stop, verdict))
        added = Variable(function.constant(self.strip, 0))
        with function.count(0, count * self.width, self.width, carry=[added]) as place:
            weight = spell("exp", [function.load(self.strip, self.at("scores", place)) - shift])
            function.store(weight, self.at("weights", place))
            added.value += weight
        function.store(peak, peaks)
        function.store(multiply_add(function.load(self.strip, masses), factor, added.value), masses)
        if parts.factor:
            self._apply_factors(row, parts.factor, start, stop)
        if parts.values:
            values = self.at("values", (start - first) * self.columns_pitch)
            with function.when(is_finite) as otherwise:
                self._add_values(row, values, count, factor)
                otherwise()
                self._add_visible_values(row, values, count, factor)

    def _score(self, row: Value, start: Value, stop: Value, verdict: Verdict) -> Value:
        function, parts = self.function, self.parts
        greatest = Variable(function.constant(self.strip, -math.inf))

        def body(strip: Scope) -> None:
            strip.hoist([parts.score.value], self.with_keys)
            with function.count(start, stop, carry=[greatest]) as key:
                scope = self.moved(strip, self.keys, parts.score.addresses, key)
                place = (key - start) * self.width
                score = self.with_products(scope, place).wide(parts.score.value)
                function.store(score, self.at("scores", place))
                greatest.value = larger(score, greatest.value)  # a NaN shows in the mass

        def decided_or_not(strip: Scope) -> None:
            with function.when(verdict.holds, greatest) as otherwise:
                decided = strip.at(strip.offsets)
                decided.values.update(verdict.values)
                body(decided)
                otherwise()
                body(strip)

        self._in_strip(self.across, row, decided_or_not if self.comparisons else body, greatest)
        return greatest.value

    def _apply_factors(self, row: Value, factor: Part, start: Value, stop: Value) -> None:
        def body(strip: Scope) -> None:
            strip.hoist([factor.value], self.with_keys)
            with self.function.count(start, stop) as key:
                self.apply_factor(self.moved(strip, self.keys, factor.addresses, key), (key - start) * self.width)

        self._in_strip(self.across, row, body)

    def _add_values(self, row: Value, values: Value, count: Value, factor: Value) -> None:
        function, lanes = self.function, self.tile.lanes
        factors = [factor.shuffle(range(start, start + lanes)) for start in range(0, self.width, lanes)]
        with function.count(0, self.columns.length, self.tile.rows) as column:
            totals = self._multiply(values.offset(column, self.type), 1, self.columns_pitch, self.at("weights"), count)
            for offset, total in totals.items():
                place = self._of_strip("sums", row, column).offset(offset, self.type)
                function.store(
                    multiply_add(function.load(self.vector, place), factors[offset % self.width // lanes], total), place
                )

    def _add_visible_values(self, row: Value, values: Value, count: Value, factor: Value) -> None:
        """For a block with a NaN or an infinity, which a weight of 0 would not remove."""
        function = self.function
        with function.count(0, self.columns.length) as column:
            place = self._of_strip("sums", row, column)
            total = Variable(function.load(self.strip, place) * factor)
            with function.count(0, count, carry=[total]) as key:
                score, weight = (function.load(self.strip, self.at(x, key * self.width)) for x in ("scores", "weights"))
                value = function.load(self.type, values.offset(key * self.columns_pitch + column, self.type))
                total.value = score.equals(-math.inf).select(total.value, multiply_add(weight, value, total.value))
            function.store(total.value, place)

    def _multiply(
        self, block: Value, line_step: Operand, step: Operand, strip: Value, count: Value
    ) -> dict[int, Value]:
        """A register tile, by each vector's offset in a strip's lines."""
        function, tile = self.function, self.tile
        lines = [block.offset((self.zero + line_step) * line, self.type) for line in range(tile.rows)]
        offsets = range(0, self.width, tile.lanes)
        totals = {
            line * self.width + x: Variable(function.constant(self.vector, 0))
            for line in range(tile.rows)
            for x in offsets
        }

        def add(k: Value) -> None:
            vectors = [function.load(self.vector, strip.offset(k * self.width + x, self.type)) for x in offsets]
            for number, line in enumerate(lines):
                element = function.load(self.type, line.offset(k * step, self.type)).splat(tile.lanes)
                for x, vector in zip(offsets, vectors, strict=True):
                    total = totals[number * self.width + x]
                    total.value = multiply_add(element, vector, total.value)

        whole = count & -UNROLLED_STEPS
        with function.count(0, whole, UNROLLED_STEPS, carry=list(totals.values())) as k:
            for number in range(UNROLLED_STEPS):
                add(k + number)
        with function.count(whole, count, carry=list(totals.values())) as k:
            add(k)
        return {offset: total.value for offset, total in totals.items()}
