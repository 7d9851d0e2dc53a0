"""This module writes a scatter whose indices pick whole rows. It is a map along a row, for one turn after another."""

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.values import I64, Value, smaller
from exprc.codegen_cpu.loops import Lines, VectorAxis
from exprc.codegen_cpu.scatter.destinations import is_in_part
from exprc.codegen_cpu.schedule import Stride, Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord

# A task that skips most rows defeats the hardware's prefetching. So it asks for the row so many lines ahead.
_PREFETCHED_LINES = 24
_PREFETCHED_BYTES = 1024  # of each row, after which the hardware has caught up


class RowsVariant(FrozenRecord):
    """This variant goes through all lines in order, and stores its task's share of those that go to its part."""

    strides: Strides  # These run along the vector axis.

    def write(self, writer: KernelWriter) -> None:
        kernel, launch = writer.kernel, Scope.of_launch(writer)
        axis, lines = VectorAxis(writer, "vector", self.strides), Lines(writer, "lines", kernel.addresses)
        part, across = writer.task_coordinates("parts")
        start, stop = writer.block_range(across, "width", axis.length)
        zero, line_count = writer.function.constant(I64, 0), writer.argument("line_count")
        with (
            lines.runs(launch.offsets, zero, line_count) as (first, count),
            writer.function.for_range(0, count) as step,
        ):
            with writer.function.when((writer.argument("parts") > 1) & (step + _PREFETCHED_LINES < count)):
                later = launch.at(lines.moved(first, kernel.addresses, step + _PREFETCHED_LINES))
                with writer.function.when(_is_mine(later, axis, part)):
                    _prefetch(later, axis, start, stop)
            line = launch.at(lines.moved(first, kernel.addresses, step))
            with writer.function.when(_is_mine(line, axis, part)):
                store_line(line, axis, kernel.stores, start, stop)


def _is_mine(line: Scope, axis: VectorAxis, part: Value) -> Value:
    """A line that is spread over the table, as in a general variant, cannot be shared out, and goes to part 0."""
    displacement = line.writer.kernel.stores[0].displacement
    return part.equals(0) if displacement in axis.varying else is_in_part(line.writer, line.get(displacement), part)


def _prefetch(line: Scope, axis: VectorAxis, start: Value, stop: Value) -> None:
    """Ask for the beginning of each contiguous row that the line loads."""
    kernel, function = line.writer.kernel, line.writer.function
    for op, _, operands, detail in (kernel.body[number] for number in kernel.live):
        if op == "load" and axis.strides[detail[1]] is Stride.UNIT and operands[0] not in axis.varying:
            size = kernel.buffers[detail[0]].size
            row = line.pointer(detail[0], detail[1], operands[0])[0].offset(start * size)
            with function.for_range(0, smaller((stop - start) * size, _PREFETCHED_BYTES), CACHE_LINE) as byte:
                function.prefetch(row.offset(byte), level=2)
