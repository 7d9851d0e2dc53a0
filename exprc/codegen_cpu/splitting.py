"""Cuts a long serial loop into chunks, where a launch has too few independent points for the lanes and threads."""

from collections.abc import Callable

from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Plan
from exprc.passes.memory.arena import with_launches


def split(launch: Launch, new_buffer: Callable[[int], Buffer], strict: bool) -> list[Launch]:
    if launch.kernel.form is Form.MATMUL and not strict:  # a registry holds no stages of a product for the CPU
        from exprc.codegen_cpu.matmul.schedule import depth_chunks

        if (chunks := depth_chunks(launch)) > 1:
            from exprc.ir.kernel.stages import staged

            return list(staged(launch, chunks, new_buffer))
    if launch.kernel.form is Form.ATTENTION:
        from exprc.codegen_cpu.attention.schedule import key_chunks
        from exprc.ir.kernel.attention import split_keys

        if (chunks := key_chunks(launch)) > 1:
            return list(split_keys(launch, chunks, new_buffer))
    if launch.kernel.form is Form.SCAN:
        from exprc.codegen_cpu.scan.schedule import step_span
        from exprc.ir.kernel.scan import split_steps

        if span := step_span(launch):
            return list(split_steps(launch, span, new_buffer))
    return [launch]


def with_splits(plan: Plan, strict: bool) -> tuple[Plan, list[list[Launch]]]:
    """Also gives the pieces of each of the old launches."""
    sizes = list(plan.temporary_bytes)

    def new_buffer(size: int) -> Buffer:
        sizes.append(size)
        return Buffer("temporary", len(sizes) - 1)

    pieces = [split(launch, new_buffer, strict) for launch in plan.launches]
    launches = [piece for each in pieces for piece in each]
    return plan if len(launches) == len(plan.launches) else with_launches(plan, launches, sizes), pieces
