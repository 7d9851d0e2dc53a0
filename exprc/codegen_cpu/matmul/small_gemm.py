"""This module writes the matmul form where the right operand is only a few vectors.

Examples are many points times a rotation, and a batch of many small matrices. Only the right operand is packed. The
left one is read where it lies, an element at a time, and the sums go from registers straight into the epilogue.
"""

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, multiply_add, smaller
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.vector_memory import first_lanes
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.matmul import Part, parts_of

ROWS = 4  # The sums of this many rows are in registers together.


class SmallGemmVariant(FrozenRecord):
    """This variant multiplies many rows by a tiny matrix. A task takes a range of rows, or many whole matrices."""

    swapped: bool  # It computes the transposed product, because the result is stored that way.
    lanes: int  # So many columns are computed at once.
    right: Strides  # These run along the columns, and so do the epilogue's.
    epilogue: Strides

    def write(self, writer: KernelWriter) -> None:
        _SmallGemmWriter(writer, self).write()


class _SmallGemmWriter:
    def __init__(self, writer: KernelWriter, variant: SmallGemmVariant) -> None:
        self.writer, self.function, self.variant = writer, writer.function, variant
        self.product = writer.kernel.product
        instruction, self.parts = writer.kernel.body[self.product], parts_of(writer.kernel)
        left, right = map(Part, instruction.operands, (self.parts.left, self.parts.right))
        self.left, self.right = (right, left) if variant.swapped else (left, right)
        self.vector = register_type(instruction.dtype).vector(variant.lanes)
        self.rows, self.depth = Axis(writer, "rows"), Axis(writer, "depth")
        self.columns = VectorAxis(writer, "columns", variant.epilogue, results_vary=True)

    def write(self) -> None:
        writer, function, launch = self.writer, self.function, Scope.of_launch(self.writer)
        down, group = writer.task_coordinates("tiles_down")
        top, bottom = writer.block_range(down, "height", self.rows.length)
        matrices = writer.block_range(group, "matrices", writer.argument("matrix_count"))
        with (
            Lines(writer, "batch", writer.kernel.addresses).each(launch.offsets, *matrices) as offsets,
            function.for_range(0, self.columns.length, self.variant.lanes) as column,
        ):
            matrix, lanes = launch.at(offsets), self.variant.lanes
            mask = first_lanes(smaller(self.columns.length - column, lanes), lanes)
            self._pack_right(matrix, column, mask)
            with function.for_range(top, bottom, ROWS) as row:
                rows = [smaller(row + number, bottom - 1) for number in range(ROWS)]
                for number, sums in enumerate(self._multiply(matrix, rows)):
                    with function.when(row + number < bottom):
                        line = matrix.at(self.rows.moved(offsets, self.parts.epilogue, rows[number]))
                        scope = line.vector(self.columns, column, lanes, mask)
                        scope.values[self.product] = sums
                        scope.store(writer.kernel.stores)

    def _packed_at(self, step: Value) -> Value:
        return self.writer.scratch.offset(step * self.vector.bytes)

    def _pack_right(self, matrix: Scope, column: Value, mask: Value) -> None:
        """Evaluate one vector of the right operand's columns into scratch, for each step of the depth."""
        value, addresses = self.right
        axis = VectorAxis(self.writer, "columns", self.variant.right)
        with self.function.for_range(0, self.depth.length) as step:
            line = matrix.at(self.depth.moved(matrix.offsets, addresses, step))
            self.function.store(
                line.vector(axis, column, self.variant.lanes, mask).get_vector(value), self._packed_at(step)
            )

    def _multiply(self, matrix: Scope, rows: list[Value]) -> list[Value]:
        """Return one vector of sums for each of these rows."""
        value, addresses = self.left
        starts = [self.rows.moved(matrix.offsets, addresses, row) for row in rows]
        totals = [Variable(self.function.constant(self.vector, 0)) for _ in rows]
        with self.function.for_range(0, self.depth.length, carry=totals) as step:
            right = self.function.load(self.vector, self._packed_at(step))
            for start, total in zip(starts, totals, strict=True):
                left = matrix.at(self.depth.moved(start, addresses, step)).get(value)
                total.value = multiply_add(left.splat(self.variant.lanes), right, total.value)
        return [total.value for total in totals]
