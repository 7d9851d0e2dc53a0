"""The fold form for few queries. A task takes one, and streams the keys and values past it without packing them."""

import math
from dataclasses import dataclass

from exprc.codegen_cpu.accumulators import across_lanes
from exprc.codegen_cpu.attention.block_masks import affine_comparisons, decide
from exprc.codegen_cpu.attention.writer import AttentionWriter
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, any_lane, multiply_add, smaller
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import spell
from exprc.codegen_cpu.writer import MAX_LANES, KernelWriter, VectorAxis
from exprc.ir.kernel.matmul import Part

BLOCK = 64  # keys
SPAN = 8 * BLOCK  # a mask of indices rules out so many at once, such as the unused part of a cache


@dataclass(frozen=True)
class DecodeVariant:
    factors: tuple[Strides, ...]  # along each product's depth
    scores: Strides  # along the keys
    values: Strides  # along the columns, as is the epilogue
    epilogue: Strides

    def write(self, writer: KernelWriter) -> None:
        _Row(writer, self).write()


def scratch_elements(products: int, depth: int, columns: int) -> dict[str, int]:
    """Padded, so that no access needs a mask."""
    lengths = {"scores": BLOCK, "weights": BLOCK, "block": columns, "sums": columns}
    for n in range(products):
        lengths |= {f"query{n}": depth, f"products{n}": BLOCK}
    return {name: length + MAX_LANES for name, length in lengths.items()}


class _Row(AttentionWriter):
    def __init__(self, writer: KernelWriter, variant: DecodeVariant) -> None:
        super().__init__(writer)
        self.variant, self.lanes = variant, writer.target.vector_bytes // self.type.bytes
        self.vector = self.type.vector(self.lanes)
        self.row = self.moved(self.matrix, self.rows, self.kernel.addresses, self.top)
        self.depths = [VectorAxis(writer, f"depth{n}", strides) for n, strides in enumerate(variant.factors)]
        self.along_keys = VectorAxis(writer, "keys", variant.scores, results_vary=True)

    def write(self) -> None:
        function, parts = self.function, self.parts
        for n, product in enumerate(parts.products):
            self._copy_query(n, product.of_rows)
        self._clear("sums")
        peak, mass = Variable(function.constant(self.type, -math.inf)), Variable(function.constant(self.type, 0))
        with (
            function.count(0, self.keys.length, SPAN, carry=[peak, mass]) as start,
            function.count(start, self._end_of_span(start), BLOCK, carry=[peak, mass]) as first,
        ):
            last = self._end_of_visible(first, smaller(first + BLOCK, self.keys.length))
            with function.when(last > first, peak, mass):
                peak.value, shift, factor = self.raised(peak.value, self._score(first, last))
                mass.value = multiply_add(mass.value, factor, self._weigh(last - first, shift))
                if parts.factor:
                    self._apply_factors(first, last)
                if parts.values:
                    self._add_values(parts.values, first, last, factor)

        def weighted(column: Value, lanes: int) -> Value:
            return function.load(self.type.vector(lanes), self.at("sums", column))

        self.finish_row(self.top, self.variant.epilogue, peak.value, mass.value, weighted)

    def _copy_query(self, number: int, query: Part) -> None:
        def store(value: Value, k: Value, _: Value | None) -> None:
            self.function.store(value, self.at(f"query{number}", k))

        self.each_vector(self.row, self.depths[number], query, self.lanes, store)

    def _apply_factors(self, first: Value, last: Value) -> None:
        self.along_keys.each_vector(
            first, last, self.lanes, lambda x, mask: self.apply_factor(self._keys(x, mask), x - first)
        )

    def _clear(self, name: str) -> None:
        with self.function.count(0, self.columns.length, self.lanes) as column:
            self.function.store(self.function.constant(self.vector, 0), self.at(name, column))

    def _keys(self, index: Value, mask: Value | None) -> Scope:
        return self.row.vector(self.along_keys, index, self.lanes, mask)

    def _end_of_span(self, start: Value) -> Value:
        """Its `start`, if its two ends show that all of it is hidden."""
        hidden, stop = self.parts.hidden, smaller(start + SPAN, self.keys.length)
        comparisons = affine_comparisons(self.kernel, hidden.value, self.with_keys) if hidden else []
        if not (hidden and comparisons and self.follows_from(hidden, comparisons)):
            return stop
        ends = [self.moved(self.row, self.keys, hidden.addresses, key) for key in (start, stop - 1)]
        verdict, span = decide(comparisons, ends, self.with_keys), self.row.at(self.row.offsets)
        span.values.update(verdict.values)
        return (verdict.holds & span.get(hidden.value)).select(start, stop)

    def _end_of_visible(self, first: Value, last: Value) -> Value:
        """Of the last vector of keys in which any is visible, or else `first`."""
        if not (hidden := self.parts.hidden):
            return last
        end = Variable(first)

        def body(index: Value, mask: Value | None) -> None:
            shown = ~self._keys(index, mask).wide(hidden.value)
            end.value = any_lane(shown if mask is None else shown & mask).select(index + self.lanes, end.value)

        self.along_keys.each_vector(first, last, self.lanes, body, [end])
        return smaller(end.value, last)

    def _score(self, first: Value, last: Value) -> Value:
        """Leaves the block's scores in scratch, with -inf past the last, and gives the greatest."""
        function, parts = self.function, self.parts
        for n, product in enumerate(parts.products):
            with function.count(first, last) as key:
                function.store(self._product(n, product.of_keys, key), self.products(n, key - first))
        greatest = Variable(function.constant(self.vector, -math.inf))

        def body(index: Value, mask: Value | None) -> None:
            scope, place = self.with_products(self._keys(index, mask), index - first), self.at("scores", index - first)
            score = scope.wide(parts.score.value)
            score = score if mask is None else mask.select(score, -math.inf)
            function.store(score, place)
            greatest.value = spell("maximum", [score, greatest.value])

        self.along_keys.each_vector(first, last, self.lanes, body, [greatest])
        return across_lanes("maximum", greatest.value)

    def _product(self, number: int, factor: Part, key: Value) -> Value:
        depth, scope = self.depths[number], self.moved(self.row, self.keys, factor.addresses, key)
        scope.hoist([factor.value], depth.varying)
        total = Variable(self.function.constant(self.vector, 0))

        def body(index: Value, mask: Value | None) -> None:
            element = scope.vector(depth, index, self.lanes, mask).wide(factor.value)
            added = multiply_add(
                self.function.load(self.vector, self.at(f"query{number}", index)), element, total.value
            )
            total.value = added if mask is None else mask.select(added, total.value)

        depth.each_vector(self.zero, depth.length, self.lanes, body, [total])
        return across_lanes("add", total.value)

    def _weigh(self, count: Value, shift: Value) -> Value:
        total = Variable(self.function.constant(self.vector, 0))
        with self.function.count(0, count, self.lanes, carry=[total]) as key:
            weight = spell("exp", [self.function.load(self.vector, self.at("scores", key)) - shift])
            self.function.store(weight, self.at("weights", key))
            total.value += weight
        return across_lanes("add", total.value)

    def _add_values(self, values: Part, first: Value, last: Value, factor: Value) -> None:
        function, axis = self.function, VectorAxis(self.writer, "columns", self.variant.values)
        self._clear("block")
        with (
            function.count(first, last) as key,
            function.when(function.load(self.type, self.at("scores", key - first)).differs(-math.inf)),
        ):
            weight = function.load(self.type, self.at("weights", key - first))

            def add(value: Value, column: Value, _: Value | None) -> None:
                place = self.at("block", column)
                function.store(multiply_add(weight, value, function.load(self.vector, place)), place)

            self.each_vector(self.moved(self.row, self.keys, values.addresses, key), axis, values, self.lanes, add)
        with function.count(0, self.columns.length, self.lanes) as column:
            sums, block = (function.load(self.vector, self.at(name, column)) for name in ("sums", "block"))
            function.store(multiply_add(sums, factor, block), self.at("sums", column))
