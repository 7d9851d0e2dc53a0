"""These are the CPU generator's entry points: `schedule` turns a launch into a variant, and `generate` writes its IR.

A launch is a kernel together with the lengths and strides of its loops. A variant holds the few facts about those
numbers that the code depends on, so that launches of many sizes share one compiled function.
"""

from typing import NamedTuple

from exprc.codegen_cpu.forms import rules_for
from exprc.codegen_cpu.schedule import Name, Schedule, Variant
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch
from exprc.ir.kernel.verify import verify


class Source(NamedTuple):
    """A kernel's source is its LLVM IR, with the names of the launch arguments that it reads, in their order."""

    text: str
    argument_names: tuple[Name, ...]


def schedule(launch: Launch, target: Target, threads: int, general: bool = False) -> Schedule:
    """Choose a variant and its arguments for a launch that has been through `specialised`.

    The variant never depends on `threads`. With `general` it depends on the kernel alone, so it serves any launch.
    """
    return rules_for(launch.kernel.form).schedule(launch, target, threads, general)


def generate(kernel: Kernel, variant: Variant, target: Target) -> Source:
    """Verify a kernel and write the LLVM IR for one of its variants."""
    verify(kernel)
    writer = KernelWriter(kernel, target, rules_for(kernel.form).max_unroll)
    variant.write(writer)
    return Source(str(writer.module), writer.argument_names)
