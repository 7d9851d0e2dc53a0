"""This module writes the attention form for many queries, with the lanes across the queries.

That way no maximum or sum has to cross lanes. A task packs its queries once, in strips as wide as the register tile.
For each block of keys that a strip can see, it multiplies the keys into scores, turns those into weights, and
multiplies the values by them. Both products broadcast an element of the block against a row of the strip.
"""

import math
from collections.abc import Callable

from exprc.codegen_cpu.attention.block_masks import Verdict, affine_comparisons, decide
from exprc.codegen_cpu.attention.writer import AttentionWriter
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import BOOL, Operand, Value, any_lane, larger, multiply_add, smaller, transposed
from exprc.codegen_cpu.loops import MAX_LANES, Axis, VectorAxis
from exprc.codegen_cpu.register_tile import register_tile
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.matmul import Part

BLOCK_KEYS = 96  # With a depth of 64, a packed block of this many keys and a strip fit the first-level cache.
SPARE_LINES = 6  # The last register tile may cover this many lines past the end of a block.
UNROLLED_STEPS = 4  # The innermost loop of a product takes this many steps in one iteration.
LINES_AHEAD = 24  # Packing a line prefetches the line that comes so many later.


class AttentionTilesVariant(FrozenRecord):
    """This variant attends with many queries in each task, which share each packed block of keys and values."""

    vectors: int  # A strip is this many vectors wide.
    products: tuple[Strides, ...]  # For each product, these run along its depth.
    scores: Strides  # These run along the rows.
    values: Strides  # These run along the columns, and so do the epilogue's.
    epilogue: Strides

    def write(self, writer: KernelWriter) -> None:
        _TilesWriter(writer, self).write()


def scratch_elements(products: int, height: int, width: int, depth_pitch: int, columns_pitch: int) -> dict[str, int]:
    """Return the length of each array in scratch, for a task of `height` queries in strips of `width`."""
    lines = BLOCK_KEYS + SPARE_LINES
    elements = {"sums": height * columns_pitch + width * MAX_LANES, "peaks": height, "masses": height}
    elements |= {"values": lines * columns_pitch, "scores": lines * width, "weights": lines * width}
    for n in range(products):
        elements |= {
            f"queries{n}": height * depth_pitch,
            f"keys{n}": lines * depth_pitch,
            f"products{n}": lines * width,
        }
    return elements


class _TilesWriter(AttentionWriter):
    def __init__(self, writer: KernelWriter, variant: AttentionTilesVariant) -> None:
        super().__init__(writer)
        self.variant, self.tile = (
            variant,
            register_tile(writer.target, self.type.bytes)._replace(vectors=variant.vectors),
        )
        self.width = self.tile.columns
        self.vector, self.strip = self.type.vector(self.tile.lanes), self.type.vector(self.width)
        self.depth_pitch, self.columns_pitch = writer.argument("depth_pitch"), writer.argument("columns_pitch")
        self.across = VectorAxis(writer, "rows", variant.scores, results_vary=True)
        self.depths = [VectorAxis(writer, f"depth{n}", strides) for n, strides in enumerate(variant.products)]
        self.comparisons = affine_comparisons(self.kernel, self.parts.score.value, self.varying_by_key)

    def write(self) -> None:
        function = self.function
        with function.for_range(self.top, self.bottom, self.width) as row:
            self._start_strip(row)
        with function.for_range(0, self.keys.length, BLOCK_KEYS) as first:
            last = smaller(first + BLOCK_KEYS, self.keys.length)
            # A block is packed when the first strip that can see it is reached, so a hidden block is never packed.
            is_packed, is_finite = Variable(function.constant(BOOL, 0)), Variable(function.constant(BOOL, 1))
            with function.for_range(self.top, self.bottom, self.width, carry=[is_packed, is_finite]) as row:
                verdict = self._verdict(row, first, last)
                start, stop = self._visible_keys(row, first, last, verdict)
                with function.when(start < stop, is_packed, is_finite):
                    with function.when(~is_packed.value, is_packed, is_finite):
                        is_packed.value, is_finite.value = function.constant(BOOL, 1), self._pack_block(first, last)
                    self._add_block(row, first, start, stop, is_finite.value, verdict)
        with function.for_range(self.top, self.bottom, self.tile.lanes) as row:
            self._finish_rows(row)

    def _finish_rows(self, first: Value) -> None:
        """Transpose the sums of one vector of queries into the array of packed values, and emit their stores."""
        function, lanes, lane = self.function, self.tile.lanes, (first - self.top) & (self.width - 1)
        with function.for_range(0, self.columns.length, lanes) as column:
            lines = [self._strip_at("sums", first - lane, column + n).offset(lane, self.type) for n in range(lanes)]
            for n, vector in enumerate(transposed([function.load(self.vector, place) for place in lines])):
                function.store(vector, self.scratch_at("values", n * self.columns_pitch + column))
        with function.for_range(first, smaller(first + lanes, self.bottom)) as row:

            def weighted(column: Value, count: int) -> Value:
                place = self.scratch_at("values", (row - first) * self.columns_pitch + column)
                return function.load(self.type.vector(count), place)

            peak, mass = (
                function.load(self.type, self.scratch_at(name, row - self.top)) for name in ("peaks", "masses")
            )
            self.finish_row(row, self.variant.epilogue, peak, mass, weighted)

    def _strip_at(self, name: str, row: Value, line: Operand) -> Value:
        """Return a pointer to one line of the strip that starts at `row`, in the sums or the packed queries.

        A line has an element for each of the strip's queries, and stands for one column or one step of the depth.
        """
        pitch = self.columns_pitch if name == "sums" else self.depth_pitch
        return self.scratch_at(name, (row - self.top) * pitch).offset((self.zero + line) * self.width, self.type)

    def _in_strip(self, axis: VectorAxis, row: Value, body: Callable[[Scope], None], *carry: Variable) -> None:
        """Emit `body(scope)` for the strip that starts at `row`: once for a whole strip, and once for one cut short."""
        stop = smaller(row + self.width, self.bottom)

        def visit(index: Value, mask: Value | None) -> None:
            body(self.matrix.vector(axis, index, self.width, mask))

        axis.each_vector(row, stop, self.width, visit, carry)

    def _start_strip(self, row: Value) -> None:
        """Clear a strip's totals, and pack its queries transposed, so that the lanes run across them."""
        function = self.function
        function.store(function.constant(self.strip, -math.inf), self.scratch_at("peaks", row - self.top))
        function.store(function.constant(self.strip, 0), self.scratch_at("masses", row - self.top))
        with function.for_range(0, self.columns.length + SPARE_LINES) as column:
            function.store(function.constant(self.strip, 0), self._strip_at("sums", row, column))

        lanes, last = self.tile.lanes, smaller(row + self.width, self.bottom)
        for number, (product, depth) in enumerate(zip(self.parts.products, self.depths, strict=True)):
            free = f"keys{number}"  # No keys are packed yet, so the queries can be transposed from their place.
            self._pack_lines(free, product.of_rows, depth, self.rows, row, last, self.zero + self.width)
            with function.for_range(0, self.width, lanes) as line, function.for_range(0, depth.length, lanes) as k:
                lines = [self.scratch_at(free, (line + n) * self.depth_pitch + k) for n in range(lanes)]
                for n, vector in enumerate(transposed([function.load(self.vector, place) for place in lines])):
                    function.store(vector, self._strip_at(f"queries{number}", row, k + n).offset(line, self.type))

    def _pack_lines(
        self, name: str, part: Part, axis: VectorAxis, lines: Axis, first: Value, last: Value, count: Value
    ) -> None:
        """Evaluate `part` along `axis` into the array `name`, for `count` places along `lines` from `first` on.

        Lines from `last` on repeat the one before it, because a stale subnormal there could slow the multiplication.
        """
        function, pitch = self.function, self.columns_pitch if name == "values" else self.depth_pitch
        with function.for_range(0, count) as line:
            scope = self.moved(self.matrix, lines, part.addresses, smaller(first + line, last - 1))
            scope = scope.prefetching(lambda address: lines.stride(address) * LINES_AHEAD)
            start = self.scratch_at(name, line * pitch)

            def store(value: Value, index: Value, mask: Value | None) -> None:
                function.store(value if mask is None else mask.select(value, 0.0), start.offset(index, self.type))

            self.each_vector(scope, axis, part, self.tile.lanes, store)
            function.store(function.constant(self.type.vector(8), 0), start.offset(axis.length, self.type))

    def _verdict(self, row: Value, first: Value, last: Value) -> Verdict:
        """Decide the mask's comparisons for one strip and the block of keys from `first` to `last`."""
        is_uniform = Variable(self.function.constant(BOOL, 1))
        values = {number: Variable(self.function.constant(BOOL, 1)) for number in self.comparisons}

        def body(strip: Scope) -> None:
            strip.hoist(self.comparisons, self.varying_by_key)
            ends = [self.moved(strip, self.keys, self.parts.score.addresses, key) for key in (first, last - 1)]
            is_uniform.value, decided = decide(self.comparisons, ends, self.varying_by_key)
            for number, variable in values.items():
                variable.value = decided[number]

        if self.comparisons:
            self._in_strip(self.across, row, body, is_uniform, *values.values())
        return Verdict(is_uniform.value, {number: variable.value for number, variable in values.items()})

    def _visible_keys(self, row: Value, first: Value, last: Value, verdict: Verdict) -> tuple[Value, Value]:
        """Return the block's range of keys, less those at either end that no query of the strip can see."""
        hidden, start, stop = self.parts.hidden, Variable(first), Variable(last)

        def trim(strip: Scope) -> None:
            assert hidden
            strip.hoist([hidden.value], self.varying_by_key)
            for end, step in ((start, 1), (stop, -1)):
                with self.function.repeat(end) as proceed_if:
                    key = smaller(end.value, last - 1) if step > 0 else end.value - 1
                    shown = ~self.moved(strip, self.keys, hidden.addresses, key).get_vector(hidden.value)
                    is_seen = any_lane(shown if strip.mask is None else shown & strip.mask)
                    proceed_if((start.value < stop.value) & ~is_seen)
                    end.value += step

        if hidden and not self.follows_from(hidden, verdict.values):
            self._in_strip(self.across, row, trim, start, stop)
        elif hidden:
            with self.function.when(verdict.is_uniform, start, stop) as otherwise:
                block = self.matrix.at(self.matrix.offsets)
                block.values.update(verdict.values)
                stop.value = block.get(hidden.value).select(first, last)
                otherwise()
                self._in_strip(self.across, row, trim, start, stop)
        return start.value, stop.value

    def _pack_block(self, first: Value, last: Value) -> Value:
        """Pack a block's keys and values, and return whether all of those values are finite."""
        function, parts, lanes = self.function, self.parts, self.tile.lanes
        for n, product in enumerate(parts.products):
            self._pack_lines(
                f"keys{n}", product.of_keys, self.depths[n], self.keys, first, last, last - first + SPARE_LINES
            )
        probe = Variable(function.constant(self.vector, 0))  # A lane becomes 1 when it meets a NaN or an infinity.
        if parts.values:
            axis = VectorAxis(self.writer, "columns", self.variant.values)
            self._pack_lines("values", parts.values, axis, self.keys, first, last, last - first)
            with (
                function.for_range(0, last - first, carry=[probe]) as line,
                function.for_range(0, self.columns.length, lanes, carry=[probe]) as column,
            ):
                value = function.load(self.vector, self.scratch_at("values", line * self.columns_pitch + column))
                probe.value = (value - value).is_nan().select(1.0, probe.value)
        return ~any_lane(probe.value.differs(0.0))

    def _add_block(
        self, row: Value, first: Value, start: Value, stop: Value, is_finite: Value, verdict: Verdict
    ) -> None:
        """Bring a strip's totals up to date with the keys from `start` to `stop`, in the block that begins at `first`.

        The arrays of products, scores and weights begin with the key `start`.
        """
        function, parts, count = self.function, self.parts, stop - start
        for n, depth in enumerate(self.depths):
            with function.for_range(0, count, self.tile.rows) as line:
                keys = self.scratch_at(f"keys{n}", (start - first + line) * self.depth_pitch)
                queries = self._strip_at(f"queries{n}", row, 0)
                for offset, total in self._multiply(keys, self.depth_pitch, 1, queries, depth.length).items():
                    function.store(total, self.products_at(n, line * self.width).offset(offset, self.type))
        peaks, masses = self.scratch_at("peaks", row - self.top), self.scratch_at("masses", row - self.top)
        peak, shift, rescale = self.raise_peak(
            function.load(self.strip, peaks), self._write_scores(row, start, stop, verdict)
        )
        added = Variable(function.constant(self.strip, 0))
        with function.for_range(0, count * self.width, self.width, carry=[added]) as place:
            weight = spell("exp", [function.load(self.strip, self.scratch_at("scores", place)) - shift])
            function.store(weight, self.scratch_at("weights", place))
            added.value += weight
        function.store(peak, peaks)
        function.store(multiply_add(function.load(self.strip, masses), rescale, added.value), masses)
        if parts.factor:
            self._apply_factors(row, parts.factor, start, stop)
        if parts.values:
            values = self.scratch_at("values", (start - first) * self.columns_pitch)
            with function.when(is_finite) as otherwise:
                self._add_values(row, values, count, rescale)
                otherwise()
                self._add_visible_values(row, values, count, rescale)

    def _write_scores(self, row: Value, start: Value, stop: Value, verdict: Verdict) -> Value:
        """Leave the strip's scores for these keys in scratch, and return each query's greatest."""
        function, parts = self.function, self.parts
        greatest = Variable(function.constant(self.strip, -math.inf))

        def body(strip: Scope) -> None:
            strip.hoist([parts.score.value], self.varying_by_key)
            with function.for_range(start, stop, carry=[greatest]) as key:
                scope = self.moved(strip, self.keys, parts.score.addresses, key)
                place = (key - start) * self.width
                score = self.load_products(scope, place).get_vector(parts.score.value)
                function.store(score, self.scratch_at("scores", place))
                greatest.value = larger(score, greatest.value)  # This may miss a NaN, which shows in the mass anyway.

        def decided_or_not(strip: Scope) -> None:
            with function.when(verdict.is_uniform, greatest) as otherwise:
                decided = strip.at(strip.offsets)
                decided.values.update(verdict.values)
                body(decided)
                otherwise()
                body(strip)

        self._in_strip(self.across, row, decided_or_not if self.comparisons else body, greatest)
        return greatest.value

    def _apply_factors(self, row: Value, factor: Part, start: Value, stop: Value) -> None:
        def body(strip: Scope) -> None:
            strip.hoist([factor.value], self.varying_by_key)
            with self.function.for_range(start, stop) as key:
                self.apply_factor(self.moved(strip, self.keys, factor.addresses, key), (key - start) * self.width)

        self._in_strip(self.across, row, body)

    def _add_values(self, row: Value, values: Value, count: Value, rescale: Value) -> None:
        """Multiply `count` packed values by their weights in register tiles, and add that to the rescaled sums."""
        function, lanes = self.function, self.tile.lanes
        rescales = [rescale.shuffle(range(start, start + lanes)) for start in range(0, self.width, lanes)]
        with function.for_range(0, self.columns.length, self.tile.rows) as column:
            totals = self._multiply(
                values.offset(column, self.type), 1, self.columns_pitch, self.scratch_at("weights"), count
            )
            for offset, total in totals.items():
                place = self._strip_at("sums", row, column).offset(offset, self.type)
                earlier = function.load(self.vector, place)
                function.store(multiply_add(earlier, rescales[offset % self.width // lanes], total), place)

    def _add_visible_values(self, row: Value, values: Value, count: Value, rescale: Value) -> None:
        """Do the same as `_add_values`, but leave out each key whose score is -inf.

        This slower code is for a block with a NaN or an infinity among its values, which a weight of 0 would not
        remove.
        """
        function = self.function
        with function.for_range(0, self.columns.length) as column:
            place = self._strip_at("sums", row, column)
            total = Variable(function.load(self.strip, place) * rescale)
            with function.for_range(0, count, carry=[total]) as key:
                score, weight = (
                    function.load(self.strip, self.scratch_at(x, key * self.width)) for x in ("scores", "weights")
                )
                value = function.load(self.type, values.offset(key * self.columns_pitch + column, self.type))
                total.value = score.equals(-math.inf).select(total.value, multiply_add(weight, value, total.value))
            function.store(total.value, place)

    def _multiply(
        self, block: Value, line_step: Operand, step: Operand, strip: Value, count: Value
    ) -> dict[int, Value]:
        """Multiply a few lines of a packed block by a strip over `count` steps, in one register tile.

        The block's lines lie `line_step` elements apart, and its steps `step` apart. The result has each vector of sums
        under its offset, in elements, among lines as wide as a strip.
        """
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
        with function.for_range(0, whole, UNROLLED_STEPS, carry=list(totals.values()), hot=True) as k:
            for number in range(UNROLLED_STEPS):
                add(k + number)
        with function.for_range(whole, count, carry=list(totals.values())) as k:
            add(k)
        return {offset: total.value for offset, total in totals.items()}
