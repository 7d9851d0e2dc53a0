"""This module says how the GPU backend handles each form of kernel. No other part of the backend tests a form.

A kernel's form is the shape of its work, such as a map, a reduction or a matrix product. To add a form, write a file
or folder that schedules it and give it an entry in `_RULES`. The traversal that its schedule chooses writes the code.

Each entry is a function, so that a large form is imported only when a program first needs it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.map import schedule_map
from exprc.codegen_spirv.reduce.schedule import schedule_reduce, split_reduce
from exprc.codegen_spirv.schedule import Schedule, ScheduleOptions
from exprc.ir.kernel.kernel import Form, Kernel
from exprc.ir.kernel.launch import Launch, NewBuffer


class FormRules(NamedTuple):
    """These are the functions with which the backend handles one form."""

    # It takes a launch that is within the reach of one dispatch, and the windows that the launch binds.
    schedule: Callable[[Launch, Sequence[Window], ScheduleOptions], Schedule]
    # It takes a launch, a number of chunks, a source of scratch arrays and the bytes of a page. It returns launches
    # that do the same work with shorter serial loops, or None if those loops are too short to cut.
    split: Callable[[Launch, int, NewBuffer, int], Iterable[Launch] | None] | None = None
    # It lists the kernels that `split` adds for a kernel, where a short launch of that would not show them all.
    stage_kernels: Callable[[Kernel], list[Kernel]] | None = None


def _matmul_rules() -> FormRules:
    from exprc.codegen_spirv.matmul.schedule import schedule_matmul

    return FormRules(schedule_matmul, split_reduce)


def _attention_rules() -> FormRules:
    from exprc.codegen_spirv.attention.schedule import schedule_attention, split_attention

    return FormRules(schedule_attention, split_attention)


def _scan_rules() -> FormRules:
    from exprc.codegen_spirv.scan.schedule import schedule_scan, split_scan

    return FormRules(schedule_scan, split_scan)


def _recurrence_rules() -> FormRules:
    from exprc.codegen_spirv.recurrence import schedule_recurrence, split_recurrence

    return FormRules(schedule_recurrence, split_recurrence)


def _scatter_rules() -> FormRules:
    from exprc.codegen_spirv.scatter import schedule_scatter, split_scatter
    from exprc.ir.kernel.scatter import partial_table_kernels

    return FormRules(schedule_scatter, split_scatter, partial_table_kernels)


_RULES: dict[Form, Callable[[], FormRules]] = {
    Form.MAP: lambda: FormRules(schedule_map),
    Form.SCATTER: _scatter_rules,
    Form.REDUCE: lambda: FormRules(schedule_reduce, split_reduce),
    Form.MATMUL: _matmul_rules,
    Form.ATTENTION: _attention_rules,
    Form.SCAN: _scan_rules,
    Form.RECURRENCE: _recurrence_rules,
}


@functools.cache
def rules_for(form: Form) -> FormRules:
    return _RULES[form]()
