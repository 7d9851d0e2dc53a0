"""This module writes a scatter whose indices pick whole rows. It is a map along a row, for one turn after another."""

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.values import I64
from exprc.codegen_cpu.loops import Lines, VectorAxis
from exprc.codegen_cpu.scatter.destinations import is_in_part
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord


class RowsVariant(FrozenRecord):
    """This variant goes through all lines in order, and stores its task's share of those that go to its part."""

    strides: Strides  # These run along the vector axis.

    def write(self, writer: KernelWriter) -> None:
        kernel, launch = writer.kernel, Scope.of_launch(writer)
        axis, lines = VectorAxis(writer, "vector", self.strides), Lines(writer, "lines", kernel.addresses)
        part, across = writer.task_coordinates("parts")
        start, stop = writer.block_range(across, "width", axis.length)
        displacement = kernel.stores[0].displacement
        with lines.each(launch.offsets, writer.function.constant(I64, 0), writer.argument("line_count")) as offsets:
            line = launch.at(offsets)
            # A line that is spread over the table, as in a general variant, cannot be shared out.
            is_mine = (
                part.equals(0) if displacement in axis.varying else is_in_part(writer, line.get(displacement), part)
            )
            with writer.function.when(is_mine):
                store_line(line, axis, kernel.stores, start, stop)
