"""A report describes the kernels of a plan to the user. `explain` returns one, and EXPRC_DEBUG=plan prints one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from exprc.engines.backend import Backend, KernelCode
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.printing import REDUCTION_NAMES
from exprc.ir.program import Block, If, Layout, Loop, Plan, Program, Step
from exprc.support.caches import cached_property
from exprc.support.diagnostics import printable

_HEADINGS = ("#", "key", "form", "loops", "computes", "ends because", "runs")
_MAX_LISTED_OPS = 6

# A report calls these instructions by the name of what the user wrote.
_USER_NAMES = {"mass": "softmax", "weighted": "matmul", "product": "matmul", "scan": "cumsum", **REDUCTION_NAMES}


@dataclass(frozen=True)
class KernelReport:
    """A KernelReport describes one launch. `reason` says why fusion ended there."""

    key: str
    reason: str
    form: str
    _loops: str = field(repr=False)
    _ops: str = field(repr=False)
    _code: tuple[KernelCode, ...] = field(repr=False)
    runs: str = ""  # This names the loops and branches that the kernel is in.

    @cached_property
    def source(self) -> str:
        """The generated code. It is written only when asked for, since that takes longer than the rest of a report."""
        return "\n".join([code.source() for code in self._code])


@dataclass(frozen=True, repr=False)
class Report:
    """A Report has the kernels of a plan, in the order that they run. It prints as a table, also in a notebook."""

    kernels: tuple[KernelReport, ...]
    temporary_bytes: int

    def _rows(self) -> list[tuple[str, ...]]:
        """Return the headings and then a row for each kernel. The last column is there only with control flow."""
        rows = [
            (str(number), kernel.key, kernel.form, kernel._loops, kernel._ops, kernel.reason, kernel.runs or "once")
            for number, kernel in enumerate(self.kernels, 1)
        ]
        has_control_flow = any(kernel.runs for kernel in self.kernels)
        return [row if has_control_flow else row[:-1] for row in (_HEADINGS, *rows)]

    def _summary(self) -> str:
        noun = "kernel" if len(self.kernels) == 1 else "kernels"
        return f"{len(self.kernels)} {noun}, {self.temporary_bytes:,} bytes of temporaries"

    def __repr__(self) -> str:
        rows = [list(map(printable, row)) for row in self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, self._summary()])

    def _repr_html_(self) -> str:
        import html

        def cells(tag: str, texts: tuple[str, ...]) -> str:
            return "".join(f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts)

        headings, *table = self._rows()
        rows = "".join(
            f'<tr>{cells("td", row)}<td style="text-align:left"><details><summary>source</summary>'
            f"<pre>{html.escape(kernel.source)}</pre></details></td></tr>"
            for row, kernel in zip(table, self.kernels, strict=True)
        )
        return f"<table><caption>{self._summary()}</caption><tr>{cells('th', (*headings, ''))}</tr>{rows}</table>"


def report(plan: Plan | Program, backend: Backend) -> Report:
    if isinstance(plan, Plan):
        return Report(tuple(map(_kernel_report, plan.launches, backend.code_of(plan))), plan.arena_bytes)
    own_slots = [slot for slot in range(len(plan.call.arguments), len(plan.slots)) if slot not in plan.results]
    slot_bytes = sum(layout.nbytes for slot in own_slots if isinstance(layout := plan.slots[slot], Layout))
    arena_bytes = max((block.plan.arena_bytes for block in plan.blocks()), default=0)
    return Report(tuple(_reports_of_steps(plan.steps, backend, "")), slot_bytes + arena_bytes)


def _reports_of_steps(steps: Sequence[Step], backend: Backend, runs: str) -> Iterator[KernelReport]:
    """Yield a report for each kernel of a program's steps, given how often those steps run."""

    def within(place: str) -> str:
        return f"{runs}, {place}" if runs else place

    for step in steps:
        match step:
            case Block(plan):
                yield from (replace(kernel, runs=runs) for kernel in report(plan, backend).kernels)
            case Loop():
                is_exact = step.length is not None and step.stop is None
                yield from _reports_of_steps(
                    step.steps, backend, within(f"{step.length} trips" if is_exact else "each trip")
                )
            case If():
                yield from _reports_of_steps(step.if_true + step.if_false, backend, within("in a branch"))


def _kernel_report(launch: Launch, code: tuple[KernelCode, ...]) -> KernelReport:
    kernel = launch.kernel
    return KernelReport(kernel.key, launch.reason, kernel.form.value, listed_loops(launch), listed_ops(kernel), code)


def listed_loops(launch: Launch) -> str:
    return " × ".join(str(points(nest)) for nest in launch.nests)


def listed_ops(kernel: Kernel) -> str:
    """List the ops that compute the stored values, with their counts. Address arithmetic is left out."""
    stored = [store.value for store in kernel.stores]
    counts: Counter[str] = Counter()
    for number in kernel.reached(stored, lambda number: kernel.body[number].op == "load"):
        instruction = kernel.body[number]
        if instruction.op in OPS:
            counts[instruction.op] += 1
        elif instruction.op == "reduce":
            counts[_USER_NAMES[instruction.detail]] += 1
        elif instruction.op in _USER_NAMES:
            counts[_USER_NAMES[instruction.op]] += 1
    listed = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
    if len(listed) > _MAX_LISTED_OPS:
        listed[_MAX_LISTED_OPS:] = ["…"]
    return ", ".join(listed) or "a copy"
