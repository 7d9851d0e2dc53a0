"""This module writes the scan form for a few lines whose elements alternate in memory, such as a walk's x and y.

Lanes across the lines would be mostly idle, and lanes along them would have to be gathered. So a single task adds one
element at a time, with each line's sum in a register.
"""

from exprc.codegen_cpu.accumulators import two_sum
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, smaller
from exprc.codegen_cpu.loops import Axis
from exprc.codegen_cpu.scan.strips import GROUP_STEPS
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.scan import scan_parts


class InterleavedScanVariant(FrozenRecord):
    """This variant scans a few lines side by side with scalar code."""

    lines: int  # The code is unrolled over the lines, so each number of them is a variant.

    def write(self, writer: KernelWriter) -> None:
        function, kernel, parts = writer.function, writer.kernel, scan_parts(writer.kernel)
        launch, across, steps = Scope.of_launch(writer), Axis(writer, "vector"), Axis(writer, "steps")
        type = register_type(kernel.body[parts.number].dtype)
        lines = [across.moved(launch.offsets, kernel.addresses, steps.length.like(n)) for n in range(self.lines)]
        totals = [Variable(launch.at(line).get(parts.operands["start"].value)) for line in lines]
        # The terms of a group of steps add up here plainly. Floats then join their total with compensation.
        recents = [Variable(function.constant(type, 0)) for _ in lines]
        swept = [address for address in kernel.addresses if kernel.swept[address]]

        def advance(step: Value) -> None:
            for line, total, recent in zip(lines, totals, recents, strict=True):
                scope = launch.at(steps.moved(line, swept, step))
                if resets := parts.operands.get("resets"):
                    for part in (total, recent):
                        part.value = scope.get(resets.value).select(function.constant(type, 0), part.value)
                recent.value += scope.get(parts.operands["terms"].value)
                scope.values[parts.number] = total.value + recent.value
                scope.store(kernel.stores)

        with function.for_range(0, steps.length, GROUP_STEPS, carry=[*totals, *recents]) as first:
            with function.for_range(
                first, smaller(first + GROUP_STEPS, steps.length), carry=[*totals, *recents]
            ) as done:
                advance(steps.length - 1 - done if parts.reverse else done)
            if type.kind == "f":
                for total, recent in zip(totals, recents, strict=True):
                    total.value, recent.value = two_sum(total.value, recent.value)
