"""This module splits the launches that have too few independent points to fill the vector lanes and the threads.

Such a launch has one long serial loop: the depth of a product, the keys of attention or the steps of a scan. It is
replaced by launches that work on chunks of that loop side by side, and launches that combine the chunks' results.
"""

from exprc.codegen_cpu.forms import rules_for
from exprc.codegen_cpu.schedule import NewBuffer
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Plan
from exprc.passes.memory.arena import with_launches


def split(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    """Return the launches that do the work of `launch`, which is usually just itself.

    `strict` says that their kernels must come from a registry of precompiled ones.
    """
    split_form = rules_for(launch.kernel.form).split
    return split_form(launch, new_buffer, strict) if split_form else [launch]


def with_splits(plan: Plan, strict: bool) -> tuple[Plan, list[list[Launch]]]:
    """Return the plan with its launches split, and the pieces that each of the original launches became."""
    sizes = list(plan.temporary_bytes)

    def new_buffer(size: int) -> Buffer:
        sizes.append(size)
        return Buffer("temporary", len(sizes) - 1)

    pieces_by_launch = [split(launch, new_buffer, strict) for launch in plan.launches]
    launches = [piece for pieces in pieces_by_launch for piece in pieces]
    if len(launches) != len(plan.launches):
        plan = with_launches(plan, launches, sizes)
    return plan, pieces_by_launch
