"""This module says how the CPU backend handles each form of kernel. No other part of the backend tests a form.

A kernel's form is the shape of its work, such as a map, a reduction or a matrix product. To add a form, write a file
or folder that schedules it and give it an entry in `_RULES`. The variant that its schedule chooses writes the code.

Each entry is a function, so that a large form is imported only when a program first needs it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from exprc.codegen_cpu.schedule import NewBuffer, Schedule
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.windows.attempts import schedule_map_or_windows, schedule_reduce_or_windows
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Launch


class FormRules(NamedTuple):
    """These are the functions and settings with which the backend handles one form."""

    # It takes the arguments of `generate.schedule`: the launch, the target, the threads and `general`.
    schedule: Callable[[Launch, Target, int, bool], Schedule]
    # It takes the arguments of `splitting.split`. A form without one always runs as a single launch.
    split: Callable[[Launch, NewBuffer, bool], list[Launch]] | None = None
    # The loop that stores results may compute up to this many vector registers of them in one iteration.
    max_unroll: int = 2


def _matmul_rules() -> FormRules:
    from exprc.codegen_cpu.matmul.schedule import schedule_matmul, split_matmul

    return FormRules(schedule_matmul, split_matmul)


def _attention_rules() -> FormRules:
    from exprc.codegen_cpu.attention.schedule import schedule_attention, split_attention

    return FormRules(schedule_attention, split_attention)


def _scan_rules() -> FormRules:
    from exprc.codegen_cpu.scan.schedule import schedule_scan, split_scan

    return FormRules(schedule_scan, split_scan)


def _recurrence_rules() -> FormRules:
    from exprc.codegen_cpu.recurrence.schedule import schedule_recurrence

    return FormRules(schedule_recurrence)


def _scatter_rules() -> FormRules:
    from exprc.codegen_cpu.scatter.schedule import schedule_scatter, split_scatter

    return FormRules(schedule_scatter, split_scatter)


_RULES: dict[Form, Callable[[], FormRules]] = {
    Form.MAP: lambda: FormRules(schedule_map_or_windows, max_unroll=4),
    Form.SCATTER: _scatter_rules,
    Form.REDUCE: lambda: FormRules(schedule_reduce_or_windows, max_unroll=4),
    Form.MATMUL: _matmul_rules,
    Form.ATTENTION: _attention_rules,
    Form.SCAN: _scan_rules,
    Form.RECURRENCE: _recurrence_rules,
}


@functools.cache
def rules_for(form: Form) -> FormRules:
    return _RULES[form]()
