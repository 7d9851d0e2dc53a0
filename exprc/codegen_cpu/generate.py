"""The generator's two entry points: from a launch to a schedule, and from its variant to LLVM IR.

The larger forms are imported when they are first met, which lets a program without them start sooner.
"""

from typing import NamedTuple

from exprc.codegen_cpu.map import schedule_map
from exprc.codegen_cpu.reduce.schedule import schedule_reduce
from exprc.codegen_cpu.schedule import Name, Schedule, Variant
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel.kernel import Form, Kernel
from exprc.ir.kernel.launch import Launch
from exprc.ir.kernel.verify import verify


class Source(NamedTuple):
    text: str
    argument_names: tuple[Name, ...]


def schedule(launch: Launch, target: Target, threads: int, general: bool = False) -> Schedule:
    """Needs a specialised launch. No variant depends on `threads`, and the `general` one on the kernel alone."""
    if launch.kernel.form in (Form.MAP, Form.SCATTER):
        return schedule_map(launch, target, general)
    if launch.kernel.form is Form.ATTENTION:
        from exprc.codegen_cpu.attention.schedule import schedule_attention

        return schedule_attention(launch, target, threads, general)
    if launch.kernel.form is Form.SCAN:
        from exprc.codegen_cpu.scan.schedule import schedule_scan

        return schedule_scan(launch, target, general)
    if launch.kernel.form is Form.REDUCE or general:
        return schedule_reduce(launch, target, general)
    from exprc.codegen_cpu.matmul.schedule import schedule_matmul

    return schedule_matmul(launch, target, threads)


def generate(kernel: Kernel, variant: Variant, target: Target) -> Source:
    verify(kernel)
    writer = KernelWriter(kernel, target)
    variant.write(writer)
    return Source(str(writer.module), writer.argument_names)
