"""The generator's two entry points: from a launch to a schedule, and from its variant to LLVM IR."""

from typing import NamedTuple

from exprc.codegen_cpu.contract import schedule_contract
from exprc.codegen_cpu.map import schedule_map
from exprc.codegen_cpu.reduce import schedule_reduce
from exprc.codegen_cpu.schedule import Name, Schedule, Variant
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel import Form, Kernel
from exprc.ir.plan import Launch
from exprc.ir.verify import verify


class Source(NamedTuple):
    text: str
    argument_names: tuple[Name, ...]


def schedule(launch: Launch, target: Target, threads: int) -> Schedule:
    """Needs a specialised launch. The variant does not depend on `threads`."""
    match launch.kernel.form:
        case Form.MAP | Form.SCATTER:
            return schedule_map(launch, target)
        case Form.REDUCE:
            return schedule_reduce(launch, target)
        case Form.CONTRACT:
            return schedule_contract(launch, target, threads)


def generate(kernel: Kernel, variant: Variant, target: Target) -> Source:
    verify(kernel)
    writer = KernelWriter(kernel, target)
    variant.write(writer)
    return Source(str(writer.module), writer.argument_names)
