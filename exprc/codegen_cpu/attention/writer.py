"""What both variants of the fold form share: a task's place, the running maximum, and the epilogue."""

import math
from collections.abc import Callable, Container

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.values import I64, Operand, Value
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type, spell
from exprc.codegen_cpu.writer import Axis, KernelWriter, Lines, VectorAxis
from exprc.ir.kernel.attention import attention_parts
from exprc.ir.kernel.matmul import Part


class AttentionWriter:
    def __init__(self, writer: KernelWriter) -> None:
        self.writer, self.function, self.kernel = writer, writer.function, writer.kernel
        self.parts = attention_parts(writer.kernel)
        self.type = register_type(self.kernel.body[self.parts.mass].dtype)
        self.zero = self.function.constant(I64, 0)
        self.rows, self.columns, self.keys = (Axis(writer, name) for name in ("rows", "columns", "keys"))
        self.with_keys = self.kernel.swept_values | self.kernel.depending_on(self.kernel.is_accumulated)
        launch = Scope.of_launch(writer)
        down, batch = writer.split_task("tiles_down")
        self.matrix = launch.at(Lines(writer, "batch", self.kernel.addresses).locate(launch.offsets, batch)[0])
        # The last rows first: under a causal mask they are the longest tasks.
        self.top, self.bottom = writer.block(writer.argument("tiles_down") - 1 - down, "height", self.rows.length)

    def at(self, name: str, elements: Operand = 0) -> Value:
        """In an array of the task's scratch."""
        return self.writer.scratch.offset(self.writer.argument("scratch", name)).offset(elements, self.type)

    def moved(self, scope: Scope, axis: Axis, addresses: list[int], steps: Value) -> Scope:
        return scope.at(axis.moved(scope.offsets, addresses, steps))

    def follows_from(self, part: Part, known: Container[int]) -> bool:
        return not self.kernel.addresses_of(self.kernel.reached([part.value], known.__contains__))

    def each_vector(
        self, scope: Scope, axis: VectorAxis, part: Part, lanes: int, body: Callable[[Value, Value, Value | None], None]
    ) -> None:
        """Calls `body(value, index, mask)` along a whole axis."""
        scope.hoist([part.value], axis.varying)

        def visit(index: Value, mask: Value | None) -> None:
            body(scope.vector(axis, index, lanes, mask).wide(part.value), index, mask)

        axis.each_vector(self.zero, axis.length, lanes, visit)

    def with_products(self, scope: Scope, place: Operand) -> Scope:
        """Gives the scope the block's products at `place`."""
        for n, product in enumerate(self.parts.products):
            scope.values[product.number] = self.function.load(self.type.vector(scope.lanes), self.products(n, place))
        return scope

    def products(self, number: int, place: Operand) -> Value:
        """The first one's become the scores, unless a factor needs them later."""
        return self.at(f"products{number}" if number or self.parts.factor else "scores", place)

    def apply_factor(self, scope: Scope, place: Value) -> None:
        assert self.parts.factor
        vector = self.type.vector(scope.lanes)
        score, weight = (self.function.load(vector, self.at(name, place)) for name in ("scores", "weights"))
        scaled = weight * self.with_products(scope, place).wide(self.parts.factor.value)
        self.function.store(score.equals(-math.inf).select(0.0, scaled), self.at("weights", place))

    def raised(self, peak: Value, seen: Value) -> tuple[Value, Value, Value]:
        """The new peak, what to subtract from scores, and the factor for what has been summed so far."""
        new = spell("maximum", [seen, peak])
        shift = new.equals(-math.inf).select(0.0, new)
        return new, shift, spell("exp", [peak - shift])

    def finish_row(
        self, row: Value, strides: Strides, peak: Value, mass: Value, weighted: Callable[[Value, int], Value]
    ) -> None:
        """`weighted(column, lanes)` gives those sums."""
        parts, axis = self.parts, VectorAxis(self.writer, "columns", strides, results_vary=True)
        line = self.moved(self.matrix, self.rows, parts.epilogue, row)
        line.values.update({parts.peak: peak, parts.mass: mass})

        def seed(scope: Scope) -> None:
            assert scope.index is not None
            if parts.weighted is not None:
                scope.values[parts.weighted] = weighted(scope.index, scope.lanes)

        seeded = [] if parts.weighted is None else [parts.weighted]
        store_line(line, axis, self.kernel.stores, self.zero, axis.length, seed, seeded)
