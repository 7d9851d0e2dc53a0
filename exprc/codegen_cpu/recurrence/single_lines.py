"""This module writes the recurrence form for lines that are too few to fill a vector.

Only the *chain*, which leads from the carries to their next values, must take one step at a time. So for each block of
steps, vectors along the steps evaluate what the chain reads into panels in scratch, scalar code runs the chain, and
vectors compute the stores from what it has left in other panels.
"""

from typing import NamedTuple

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, smaller
from exprc.codegen_cpu.loops import MAX_LANES, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, to_memory
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.kernel import Kernel, operands_of
from exprc.ir.kernel.recurrence import recurrence_parts

BLOCK_STEPS = 128
PANEL_BYTES = 8 * (BLOCK_STEPS + MAX_LANES)


class Chain(NamedTuple):
    """These are the instructions of a kernel's chain, and those that have a panel."""

    members: list[int]
    inputs: list[int]  # The chain reads these, and they change from step to step.
    outputs: list[int]  # The stores of each step read these members.


def chain_of(kernel: Kernel) -> Chain:
    parts = recurrence_parts(kernel)
    roots = [*parts.updates, *parts.updates.values()]
    read = kernel.reached(roots, lambda number: number in parts.updates or number not in parts.carried)
    members = [number for number in read if number in parts.carried]
    stored = kernel.reached(operands_of(parts.state_stores), members.__contains__)
    inputs = [number for number in read if number in parts.changing and number not in parts.carried]
    return Chain(members, inputs, [number for number in stored if number in members])


class SingleLineVariant(FrozenRecord):
    """This variant takes one line in each task. The kernel has no sums."""

    lanes: int
    strides: Strides  # These run along the steps.

    def write(self, writer: KernelWriter) -> None:
        function, kernel, launch = writer.function, writer.kernel, Scope.of_launch(writer)
        parts, chain, steps = recurrence_parts(kernel), chain_of(kernel), VectorAxis(writer, "steps", self.strides)
        line = launch.at(Lines(writer, "lines", kernel.addresses).locate(launch.offsets, writer.task)[0])
        carries = {carry: Variable(line.get(start)) for carry, start in parts.starts.items()}
        line.hoist(parts.state_roots, parts.changing)

        def panel(number: int, step: Value) -> Value:
            start = writer.scratch.offset([*chain.inputs, *chain.outputs].index(number) * PANEL_BYTES)
            return start.offset(step & (BLOCK_STEPS - 1), memory_type(kernel.body[number].dtype))

        def save(scope: Scope, numbers: list[int], step: Value) -> None:
            for number in numbers:
                function.store(to_memory(scope.get_vector(number), kernel.body[number].dtype), panel(number, step))

        def restore(scope: Scope, numbers: list[int], step: Value) -> None:
            for number in numbers:
                dtype = kernel.body[number].dtype
                stored = function.load(memory_type(dtype).vector(scope.lanes), panel(number, step))
                scope.values[number] = from_memory(stored, dtype)

        def evaluate_inputs(step: Value, mask: Value | None) -> None:
            save(line.vector(steps, step, self.lanes, mask), chain.inputs, step)

        def store_outputs(step: Value, mask: Value | None) -> None:
            scope = line.vector(steps, step, self.lanes, mask)
            restore(scope, [*chain.inputs, *chain.outputs], step)
            scope.store(parts.state_stores)

        with function.for_range(0, steps.length, BLOCK_STEPS, carry=[*carries.values()]) as first:
            stop = smaller(first + BLOCK_STEPS, steps.length)
            steps.each_vector(first, stop, self.lanes, evaluate_inputs)
            with function.for_range(first, stop, carry=[*carries.values()]) as step:
                scope = line.at(line.offsets)
                scope.values.update({number: carry.value for number, carry in carries.items()})
                restore(scope, chain.inputs, step)
                save(scope, chain.outputs, step)
                for number, carry in carries.items():
                    carry.value = scope.get(parts.updates[number])
            steps.each_vector(first, stop, self.lanes, store_outputs)
        line.values.update({number: carry.value for number, carry in carries.items()})
        line.store(kernel.kept_stores)
