"""What `explain` returns."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from exprc.engines.backend import Backend
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.printing import REDUCTION_NAMES
from exprc.ir.program import Plan

_HEADINGS = ("#", "key", "form", "loops", "computes", "ends because")


@dataclass(frozen=True)
class KernelReport:
    key: str
    source: str = field(repr=False)
    reason: str
    form: str
    _loops: str = field(repr=False)
    _ops: str = field(repr=False)


@dataclass(frozen=True, repr=False)
class Report:
    """The kernels of a plan, in the order that they run."""

    kernels: tuple[KernelReport, ...]
    temporary_bytes: int

    def _rows(self) -> list[tuple[str, ...]]:
        return [(str(n), k.key, k.form, k._loops, k._ops, k.reason) for n, k in enumerate(self.kernels, 1)]

    def _summary(self) -> str:
        return (
            f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}, {self.temporary_bytes:,} bytes of temporaries"
        )

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), self._summary()])

    def _repr_html_(self) -> str:
        import html

        def cells(tag: str, texts: tuple[str, ...]) -> str:
            return "".join(f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts)

        rows = "".join(
            f'<tr>{cells("td", row)}<td style="text-align:left"><details><summary>source</summary>'
            f"<pre>{html.escape(kernel.source)}</pre></details></td></tr>"
            for row, kernel in zip(self._rows(), self.kernels, strict=True)
        )
        return f"<table><caption>{self._summary()}</caption><tr>{cells('th', (*_HEADINGS, ''))}</tr>{rows}</table>"


def report(plan: Plan, backend: Backend) -> Report:
    return Report(tuple(map(_kernel_report, plan.launches, backend.sources(plan))), plan.arena_bytes)


def _kernel_report(launch: Launch, source: str) -> KernelReport:
    kernel, loops = launch.kernel, " × ".join(str(points(nest)) for nest in launch.nests)
    return KernelReport(kernel.key, source, launch.reason, kernel.form.value, loops, _ops(kernel))


def _ops(kernel: Kernel, most: int = 6) -> str:
    """The ops behind the stored values, leaving out address arithmetic."""
    values = kernel.reached([store.value for store in kernel.stores], lambda n: kernel.body[n].op == "load")
    names = {"mass": "softmax", "weighted": "matmul", "product": "matmul", "scan": "cumsum", **REDUCTION_NAMES}
    used = [kernel.body[number] for number in values]
    counts = Counter(
        x.op if x.op in OPS else names[x.detail if x.op == "reduce" else x.op]
        for x in used
        if x.op in (*OPS, "reduce", *names)
    )
    listed = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
    return ", ".join(listed[:most] + ["…"] * (len(listed) > most)) or "a copy"
