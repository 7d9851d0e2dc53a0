"""The contract form where the right operand is a few vectors: points times a rotation, or many small matrices.

Only that operand is packed. The left one is read where it lies, an element at a time, and a task takes many matrices.
"""

from dataclasses import dataclass

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, multiply_add, smaller
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.vector_memory import first_lanes
from exprc.codegen_cpu.writer import Axis, KernelWriter, Lines, VectorAxis
from exprc.ir.kernel.matmul import parts_of

ROWS = 4  # whose sums are in registers together


@dataclass(frozen=True)
class SmallGemmVariant:
    swapped: bool  # computes the transposed product, because the result is stored that way
    lanes: int
    right: Strides
    epilogue: Strides

    def write(self, writer: KernelWriter) -> None:
        _Slim(writer, self).write()


class _Slim:
    def __init__(self, writer: KernelWriter, variant: SmallGemmVariant) -> None:
        self.writer, self.function, self.variant = writer, writer.function, variant
        self.product = writer.kernel.product
        instruction, self.parts = writer.kernel.body[self.product], parts_of(writer.kernel)
        sides = list(zip(instruction.operands, self.parts[:2], strict=True))
        self.left, self.right = reversed(sides) if variant.swapped else sides
        self.vector = register_type(instruction.dtype).vector(variant.lanes)
        self.rows, self.depth = Axis(writer, "rows"), Axis(writer, "depth")
        self.columns = VectorAxis(writer, "columns", variant.epilogue, results_vary=True)

    def write(self) -> None:
        writer, function, launch = self.writer, self.function, Scope.of_launch(self.writer)
        down, group = writer.split_task("tiles_down")
        top, bottom = writer.block(down, "height", self.rows.length)
        matrices = writer.block(group, "matrices", writer.argument("matrix_count"))
        with (
            Lines(writer, "batch", writer.kernel.addresses).each(launch.offsets, *matrices) as offsets,
            function.count(0, self.columns.length, self.variant.lanes) as column,
        ):
            matrix, lanes = launch.at(offsets), self.variant.lanes
            mask = first_lanes(smaller(self.columns.length - column, lanes), lanes)
            self._pack(matrix, column, mask)
            with function.count(top, bottom, ROWS) as row:
                rows = [smaller(row + number, bottom - 1) for number in range(ROWS)]
                for number, sums in enumerate(self._multiply(matrix, rows)):
                    with function.when(row + number < bottom):
                        line = matrix.at(self.rows.moved(offsets, self.parts.epilogue, rows[number]))
                        scope = line.vector(self.columns, column, lanes, mask)
                        scope.values[self.product] = sums
                        scope.store(writer.kernel.stores)

    def _packed(self, step: Value) -> Value:
        return self.writer.scratch.offset(step * self.vector.bytes)

    def _pack(self, matrix: Scope, column: Value, mask: Value) -> None:
        (value, addresses), axis = self.right, VectorAxis(self.writer, "columns", self.variant.right)
        with self.function.count(0, self.depth.length) as step:
            line = matrix.at(self.depth.moved(matrix.offsets, addresses, step))
            self.function.store(line.vector(axis, column, self.variant.lanes, mask).wide(value), self._packed(step))

    def _multiply(self, matrix: Scope, rows: list[Value]) -> list[Value]:
        value, addresses = self.left
        starts = [self.rows.moved(matrix.offsets, addresses, row) for row in rows]
        totals = [Variable(self.function.constant(self.vector, 0)) for _ in rows]
        with self.function.count(0, self.depth.length, carry=totals) as step:
            right = self.function.load(self.vector, self._packed(step))
            for start, total in zip(starts, totals, strict=True):
                left = matrix.at(self.depth.moved(start, addresses, step)).get(value)
                total.value = multiply_add(left.splat(self.variant.lanes), right, total.value)
        return [total.value for total in totals]
