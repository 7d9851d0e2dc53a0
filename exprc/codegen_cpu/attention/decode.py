"""This module writes the attention form for a few queries, as when a model decodes a token.

A task takes one query and streams the keys and values past it without packing them. For each block of keys, it takes a
dot product with each key, turns those into scores and weights with the lanes along the keys, and then adds the weighted
values with the lanes along the columns.
"""

import math

from exprc.codegen_cpu.accumulators import reduce_lanes
from exprc.codegen_cpu.attention.block_masks import affine_comparisons, decide
from exprc.codegen_cpu.attention.writer import AttentionWriter
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, any_lane, multiply_add, smaller
from exprc.codegen_cpu.loops import MAX_LANES, VectorAxis
from exprc.codegen_cpu.schedule import Stride, Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.matmul import Part

BLOCK_KEYS = 64  # So many keys are scored before the running totals are brought up to date.
# A mask that compares indices can rule out this many keys at once, such as the unused part of a cache.
SPAN_KEYS = 8 * BLOCK_KEYS


class DecodeVariant(FrozenRecord):
    """This variant attends with one query in each task."""

    products: tuple[Strides, ...]  # For each product, these run along its depth.
    scores: Strides  # These run along the keys.
    values: Strides  # These run along the columns, and so do the epilogue's.
    epilogue: Strides

    def write(self, writer: KernelWriter) -> None:
        _DecodeWriter(writer, self).write()


def scratch_elements(products: int, depth: int, columns: int) -> dict[str, int]:
    """Return the length of each array in scratch. They are padded, so that no access needs a mask."""
    lengths = {"scores": BLOCK_KEYS, "weights": BLOCK_KEYS, "block": columns, "sums": columns}
    for n in range(products):
        lengths |= {f"query{n}": depth, f"products{n}": BLOCK_KEYS}
    return {name: length + MAX_LANES for name, length in lengths.items()}


class _DecodeWriter(AttentionWriter):
    def __init__(self, writer: KernelWriter, variant: DecodeVariant) -> None:
        super().__init__(writer)
        self.variant, self.lanes = variant, writer.target.vector_bytes // self.type.bytes
        self.vector = self.type.vector(self.lanes)
        self.row = self.moved(self.matrix, self.rows, self.kernel.addresses, self.top)
        self.depths = [VectorAxis(writer, f"depth{n}", strides) for n, strides in enumerate(variant.products)]
        self.along_keys = VectorAxis(writer, "keys", variant.scores, results_vary=True)

    def write(self) -> None:
        function, parts = self.function, self.parts
        for n, product in enumerate(parts.products):
            self._copy_query(n, product.of_rows)
        self._clear("sums")
        peak, mass = Variable(function.constant(self.type, -math.inf)), Variable(function.constant(self.type, 0))
        with (
            function.for_range(0, self.keys.length, SPAN_KEYS, carry=[peak, mass]) as start,
            function.for_range(start, self._end_of_span(start), BLOCK_KEYS, carry=[peak, mass]) as first,
        ):
            last = self._end_of_visible(first, smaller(first + BLOCK_KEYS, self.keys.length))
            with function.when(last > first, peak, mass):
                self._prefetch(first, last)
                peak.value, shift, rescale = self.raise_peak(peak.value, self._write_scores(first, last))
                mass.value = multiply_add(mass.value, rescale, self._write_weights(last - first, shift))
                if parts.factor:
                    self._apply_factors(first, last)
                if parts.values:
                    self._add_values(parts.values, first, last, rescale)

        def weighted(column: Value, lanes: int) -> Value:
            return function.load(self.type.vector(lanes), self.scratch_at("sums", column))

        self.finish_row(self.top, self.variant.epilogue, peak.value, mass.value, weighted)

    def _copy_query(self, number: int, query: Part) -> None:
        def store(value: Value, k: Value, _: Value | None) -> None:
            self.function.store(value, self.scratch_at(f"query{number}", k))

        self.each_vector(self.row, self.depths[number], query, self.lanes, store)

    def _apply_factors(self, first: Value, last: Value) -> None:
        def body(index: Value, mask: Value | None) -> None:
            self.apply_factor(self._keys_scope(index, mask), index - first)

        self.along_keys.each_vector(first, last, self.lanes, body)

    def _clear(self, name: str) -> None:
        with self.function.for_range(0, self.columns.length, self.lanes) as column:
            self.function.store(self.function.constant(self.vector, 0), self.scratch_at(name, column))

    def _keys_scope(self, index: Value, mask: Value | None) -> Scope:
        return self.row.vector(self.along_keys, index, self.lanes, mask)

    def _end_of_span(self, start: Value) -> Value:
        """Return where the span of keys from `start` ends, or `start` if its two ends show that all of it is hidden."""
        hidden, stop = self.parts.hidden, smaller(start + SPAN_KEYS, self.keys.length)
        comparisons = affine_comparisons(self.kernel, hidden.value, self.varying_by_key) if hidden else []
        if not (hidden and comparisons and self.follows_from(hidden, comparisons)):
            return stop
        ends = [self.moved(self.row, self.keys, hidden.addresses, key) for key in (start, stop - 1)]
        verdict, span = decide(comparisons, ends, self.varying_by_key), self.row.at(self.row.offsets)
        span.values.update(verdict.values)
        return (verdict.is_uniform & span.get(hidden.value)).select(start, stop)

    def _end_of_visible(self, first: Value, last: Value) -> Value:
        """Return the end of the block's last vector of keys in which any is visible, or `first` if there is none."""
        hidden = self.parts.hidden
        if not hidden:
            return last
        end = Variable(first)

        def body(index: Value, mask: Value | None) -> None:
            shown = ~self._keys_scope(index, mask).get_vector(hidden.value)
            end.value = any_lane(shown if mask is None else shown & mask).select(index + self.lanes, end.value)

        self.along_keys.each_vector(first, last, self.lanes, body, [end])
        return smaller(end.value, last)

    def _prefetch(self, first: Value, last: Value) -> None:
        """Ask for the block's keys and values that an index picks, as in a paged cache, which no hardware foresees."""
        function, body = self.function, self.kernel.body
        parts = [(depth, product.of_keys) for depth, product in zip(self.depths, self.parts.products, strict=True)]
        if self.parts.values:
            parts.append((VectorAxis(self.writer, "columns", self.variant.values), self.parts.values))
        for axis, part in parts:
            for load in (body[number] for number in self.kernel.reached([part.value]) if body[number].op == "load"):
                (buffer, address), displacement = load.detail, load.operands[0]
                is_picked = body[displacement].operands and displacement not in axis.varying
                if not (is_picked and axis.strides[address] is Stride.UNIT):
                    continue
                with function.for_range(first, last) as key:
                    start, _ = self.moved(self.row, self.keys, part.addresses, key).pointer(
                        buffer, address, displacement
                    )
                    with function.for_range(0, axis.length * self.kernel.buffers[buffer].size, CACHE_LINE) as line:
                        function.prefetch(start.offset(line))

    def _write_scores(self, first: Value, last: Value) -> Value:
        """Leave the block's scores in scratch, with -inf past the last one, and return the greatest."""
        function, parts = self.function, self.parts
        for n, product in enumerate(parts.products):
            with function.for_range(first, last) as key:
                function.store(self._product(n, product.of_keys, key), self.products_at(n, key - first))
        greatest = Variable(function.constant(self.vector, -math.inf))

        def body(index: Value, mask: Value | None) -> None:
            scope = self.load_products(self._keys_scope(index, mask), index - first)
            place = self.scratch_at("scores", index - first)
            score = scope.get_vector(parts.score.value)
            score = score if mask is None else mask.select(score, -math.inf)
            function.store(score, place)
            greatest.value = spell("maximum", [score, greatest.value])

        self.along_keys.each_vector(first, last, self.lanes, body, [greatest])
        return reduce_lanes("maximum", greatest.value)

    def _product(self, number: int, of_keys: Part, key: Value) -> Value:
        """Return the dot product of the query with one key, for the kernel's product of this number."""
        depth, scope = self.depths[number], self.moved(self.row, self.keys, of_keys.addresses, key)
        scope.hoist([of_keys.value], depth.varying)
        total = Variable(self.function.constant(self.vector, 0))

        def body(index: Value, mask: Value | None) -> None:
            element = scope.vector(depth, index, self.lanes, mask).get_vector(of_keys.value)
            query = self.function.load(self.vector, self.scratch_at(f"query{number}", index))
            added = multiply_add(query, element, total.value)
            total.value = added if mask is None else mask.select(added, total.value)

        depth.each_vector(self.zero, depth.length, self.lanes, body, [total])
        return reduce_lanes("add", total.value)

    def _write_weights(self, count: Value, shift: Value) -> Value:
        """Leave the weights of the block's `count` keys in scratch, and return their sum."""
        total = Variable(self.function.constant(self.vector, 0))
        with self.function.for_range(0, count, self.lanes, carry=[total]) as key:
            weight = spell("exp", [self.function.load(self.vector, self.scratch_at("scores", key)) - shift])
            self.function.store(weight, self.scratch_at("weights", key))
            total.value += weight
        return reduce_lanes("add", total.value)

    def _add_values(self, values: Part, first: Value, last: Value, rescale: Value) -> None:
        """Add up the block's weighted values, and add that to the rescaled sums.

        A key whose score is -inf is skipped, so its value has no effect even if that is a NaN.
        """
        function, axis = self.function, VectorAxis(self.writer, "columns", self.variant.values)
        self._clear("block")
        with (
            function.for_range(first, last) as key,
            function.when(function.load(self.type, self.scratch_at("scores", key - first)).differs(-math.inf)),
        ):
            weight = function.load(self.type, self.scratch_at("weights", key - first))

            def add(value: Value, column: Value, _: Value | None) -> None:
                place = self.scratch_at("block", column)
                function.store(multiply_add(weight, value, function.load(self.vector, place)), place)

            self.each_vector(self.moved(self.row, self.keys, values.addresses, key), axis, values, self.lanes, add)
        with function.for_range(0, self.columns.length, self.lanes) as column:
            sums, block = (function.load(self.vector, self.scratch_at(name, column)) for name in ("sums", "block"))
            function.store(multiply_add(sums, rescale, block), self.scratch_at("sums", column))
