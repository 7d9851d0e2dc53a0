"""This module writes a running maximum, or a total like it, with the lanes along the steps of one line.

A vector of terms becomes its own running totals in a few shifts, so only one op for each vector waits for the carry.
"""

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value
from exprc.codegen_cpu.loops import Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.recurrence import recurrence_parts, running_total


class RunningTotalVariant(FrozenRecord):
    """This variant takes `height` lines in each task, one after another."""

    lanes: int
    strides: Strides  # These run along the steps.

    def write(self, writer: KernelWriter) -> None:
        launch, lines = Scope.of_launch(writer), Lines(writer, "lines", writer.kernel.addresses)
        first, stop = writer.block_range(writer.task, "height", writer.argument("line_count"))
        with lines.each(launch.offsets, first, stop) as offsets:
            self._write_line(launch.at(offsets))

    def _write_line(self, line: Scope) -> None:
        kernel, lanes, steps = line.writer.kernel, self.lanes, VectorAxis(line.writer, "steps", self.strides)
        parts, total = recurrence_parts(kernel), running_total(kernel)
        assert total is not None
        carry = Variable(line.get(parts.starts[total.carry]).splat(lanes))
        neutral = carry.value.like(total.neutral)
        line.hoist(parts.state_roots, parts.changing)

        def shifted(vector: Value, by: int, filler: Value) -> Value:
            return filler.shuffle(range(lanes - by, 2 * lanes - by), vector)

        def advance(step: Value, mask: Value | None) -> None:
            scope = line.vector(steps, step, lanes, mask)
            totals = scope.get_vector(total.term)
            totals = totals if mask is None else mask.select(totals, neutral)
            for power in range(lanes.bit_length() - 1):
                totals = spell(total.op, [shifted(totals, 1 << power, neutral), totals])
            after = scope.values[total.update] = spell(total.op, [carry.value, totals])
            scope.values[total.carry] = shifted(after, 1, carry.value)
            scope.store(parts.state_stores)
            carry.value = spell(total.op, [carry.value, totals.shuffle([lanes - 1] * lanes)])

        steps.each_vector(steps.length.like(0), steps.length, lanes, advance, [carry])
        line.values[total.carry] = carry.value.lane(0)
        line.store(kernel.kept_stores)
