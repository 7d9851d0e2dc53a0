"""This module holds what both variants of the attention form share: a task's place, the softmax and the epilogue.

Both compute an online softmax, one block of keys at a time, so the scores of a whole row are never stored. For each
query they keep three totals. The peak is the greatest score so far. A key's weight is exp(score - peak), and the mass
is the sum of the weights. The weighted sums add up the values times their weights. When a block raises the peak, the
mass and the sums are rescaled to match it.
"""

import math
from collections.abc import Callable, Container

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.values import I64, Operand, Value
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type, spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel.attention import attention_parts
from exprc.ir.kernel.matmul import Part


class AttentionWriter:
    """An AttentionWriter finds the task's matrix and its rows, from `top` to `bottom`. Each variant extends it."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, self.function, self.kernel = writer, writer.function, writer.kernel
        self.parts = attention_parts(writer.kernel)
        self.type = register_type(self.kernel.body[self.parts.mass].dtype)
        self.zero = self.function.constant(I64, 0)
        self.rows, self.columns, self.keys = (Axis(writer, name) for name in ("rows", "columns", "keys"))
        self.varying_by_key = self.kernel.swept_values | self.kernel.depending_on(self.kernel.is_accumulated)
        launch = Scope.of_launch(writer)
        down, batch = writer.task_coordinates("tiles_down")
        self.matrix = launch.at(Lines(writer, "batch", self.kernel.addresses).locate(launch.offsets, batch)[0])
        # The last rows come first, because under a causal mask they are the longest tasks.
        self.top, self.bottom = writer.block_range(writer.argument("tiles_down") - 1 - down, "height", self.rows.length)

    def scratch_at(self, name: str, elements: Operand = 0) -> Value:
        """Return a pointer so many elements into a named array of the scratch."""
        return self.writer.scratch.offset(self.writer.argument("scratch", name)).offset(elements, self.type)

    def moved(self, scope: Scope, axis: Axis, addresses: list[int], steps: Value) -> Scope:
        """Return an inner scope in which these addresses have taken so many steps along `axis`."""
        return scope.at(axis.moved(scope.offsets, addresses, steps))

    def follows_from(self, part: Part, known: Container[int]) -> bool:
        """Return whether the `known` instructions decide `part`, so that it needs no load or position besides."""
        return not self.kernel.addresses_of(self.kernel.reached([part.value], known.__contains__))

    def each_vector(
        self, scope: Scope, axis: VectorAxis, part: Part, lanes: int, body: Callable[[Value, Value, Value | None], None]
    ) -> None:
        """Emit a loop along a whole axis, in which `body(value, index, mask)` receives each vector of `part`."""
        scope.hoist([part.value], axis.varying)

        def visit(index: Value, mask: Value | None) -> None:
            body(scope.vector(axis, index, lanes, mask).get_vector(part.value), index, mask)

        axis.each_vector(self.zero, axis.length, lanes, visit)

    def load_products(self, scope: Scope, place: Operand) -> Scope:
        """Give the scope the block's products at `place` in scratch, and return the scope."""
        for n, product in enumerate(self.parts.products):
            scope.values[product.number] = self.function.load(self.type.vector(scope.lanes), self.products_at(n, place))
        return scope

    def products_at(self, number: int, place: Operand) -> Value:
        """Return a pointer into the block's results of one product.

        The first product shares its array with the scores, which overwrite it, unless a factor may need it later.
        """
        return self.scratch_at(f"products{number}" if number or self.parts.factor else "scores", place)

    def apply_factor(self, scope: Scope, place: Value) -> None:
        """Multiply the weights at `place` by the kernel's factor. A key whose score is -inf keeps a weight of 0."""
        assert self.parts.factor
        vector = self.type.vector(scope.lanes)
        score, weight = (self.function.load(vector, self.scratch_at(name, place)) for name in ("scores", "weights"))
        scaled = weight * self.load_products(scope, place).get_vector(self.parts.factor.value)
        self.function.store(score.equals(-math.inf).select(0.0, scaled), self.scratch_at("weights", place))

    def raise_peak(self, peak: Value, seen: Value) -> tuple[Value, Value, Value]:
        """Return the new peak, the shift to subtract from scores, and the rescaling for what has been summed so far.

        `seen` is a block's greatest score. While the peak is -inf the shift is 0, so that hidden keys give no NaN.
        """
        new = spell("maximum", [seen, peak])
        shift = new.equals(-math.inf).select(0.0, new)
        return new, shift, spell("exp", [peak - shift])

    def finish_row(
        self, row: Value, strides: Strides, peak: Value, mass: Value, weighted: Callable[[Value, int], Value]
    ) -> None:
        """Emit the kernel's stores for one query from its totals. `weighted(column, lanes)` loads its weighted sums."""
        parts, axis = self.parts, VectorAxis(self.writer, "columns", strides, results_vary=True)
        line = self.moved(self.matrix, self.rows, parts.epilogue, row)
        line.values.update({parts.peak: peak, parts.mass: mass})

        def seed(scope: Scope) -> None:
            assert scope.index is not None
            if parts.weighted is not None:
                scope.values[parts.weighted] = weighted(scope.index, scope.lanes)

        seeded = [] if parts.weighted is None else [parts.weighted]
        store_line(line, axis, self.kernel.stores, self.zero, axis.length, seed, seeded)
