"""Defines the report that a jitted function's `profile` returns."""

from __future__ import annotations

import html
import itertools
import linecache
import os
from dataclasses import dataclass

from exprc.engines.profiling.timing import StepProfile
from exprc.support.diagnostics import printable
from exprc.tracing.explanation import level_note

_HEADINGS = ("#", "form", "loops", "computes", "runs", "µs", "of all", "bytes", "FLOPs", "of limit", "lines")
_FIGURES = ("#", "runs", "µs", "of all", "bytes", "FLOPs")  # These columns are aligned to the right.
_UNKNOWN = "-"
_BAR_COLOURS = {"time": "#4c78a8", "memory": "#f58518", "FMA": "#54a24b"}


@dataclass(frozen=True, repr=False)
class Profile:
    """What each kernel and host step of a call costs, in the order that they run. It prints as a table."""

    steps: tuple[StepProfile, ...]
    level: str  # This field and the next three are those of `explain`'s report.
    reason: str
    line: str
    is_complete: bool

    @property
    def kernels(self) -> tuple[StepProfile, ...]:
        return tuple([step for step in self.steps if step.form != "host"])

    @property
    def host_steps(self) -> tuple[StepProfile, ...]:
        return tuple([step for step in self.steps if step.form == "host"])

    @property
    def seconds(self) -> float:
        """This is the time of all the steps that have been timed. The call's own Python is not a part of it."""
        return sum(step.seconds or 0.0 for step in self.steps)

    def _rows(self) -> list[dict[str, str]]:
        """Return each step's cells by their headings. The column of runs is there only if a step does not run once."""
        total, rows = self.seconds, []
        for number, step in enumerate(self.steps, 1):
            is_timed = step.seconds is not None
            cells = [str(number), step.form, step.loops, step.computes, f"{step.runs:,}"]
            cells += [f"{(step.seconds or 0) * 1e6:,.1f}" if is_timed else _UNKNOWN]
            cells += [f"{(step.seconds or 0) / total:.1%}" if is_timed and total else _UNKNOWN]
            cells += [_with_prefix(step.bytes), _with_prefix(step.flops)]
            cells += [_UNKNOWN if step.share is None else f"{step.share:4.0%} of {step.limit}", _shortened(step.lines)]
            rows.append(dict(zip(_HEADINGS, cells, strict=True)))
        if all(step.runs == 1 for step in self.steps):
            for row in rows:
                del row["runs"]
        return rows

    def _notes(self) -> list[str]:
        """Return the lines that follow the table."""
        counts = [_counted(len(self.kernels), "kernel")]
        counts += [_counted(len(self.host_steps), "host step")] * bool(self.host_steps)
        notes = [
            f"{' and '.join(counts)} in {self.seconds * 1e6:,.1f} µs",
            level_note(self.level, self.reason, self.line),
        ]
        notes += [f"Step {number} is not timed, because {x.note}." for number, x in enumerate(self.steps, 1) if x.note]
        if self.level == "plain":
            notes.append("A plain call runs no kernel. It is not timed, since that would carry out its effects.")
        elif self.level == "rerun":
            notes.append("Each call also traces the function's Python, which is not timed here.")
        if not self.is_complete and self.level != "plain":
            notes.append("The profile ends at the first call that exprc cannot see into.")
        return notes

    def __repr__(self) -> str:
        rows = self._rows()
        columns = []
        for heading in rows[0] if rows else ():
            cells = [printable(cell) for cell in (heading, *(row[heading] for row in rows))]
            align = str.rjust if heading in _FIGURES else str.ljust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
        table = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([*table, *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        rows = self._rows()
        longest = max((step.seconds or 0.0 for step in self.steps), default=0.0)
        table = ["".join(_cell("th", heading, html.escape(heading)) for heading in rows[0])] if rows else []
        for step, row in zip(self.steps, rows, strict=True):
            cells = {heading: html.escape(text) for heading, text in row.items()}
            if step.seconds:
                cells["of all"] += _bar(step.seconds / longest, "time")
            if step.share is not None and step.limit is not None:
                cells["of limit"] += _bar(step.share, step.limit)
            if step.lines:
                source = html.escape("\n".join(map(_with_source, step.lines)))
                cells["lines"] = f"<details><summary>{cells['lines']}</summary><pre>{source}</pre></details>"
            table.append("".join(_cell("td", heading, content) for heading, content in cells.items()))
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in table)}</table>{notes}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _with_prefix(count: int | None) -> str:
    """Return three digits of the count, with k, M, G or T for its size."""
    if count is None:
        return _UNKNOWN
    rounded = int(float(f"{count:.3g}"))
    thousands = min((len(str(rounded)) - 1) // 3, 4)
    return f"{rounded / 1000**thousands:g}{' kMGT'[thousands]}".rstrip()


def _shortened(lines: tuple[str, ...]) -> str:
    """Return the lines as in "model.py:12,15 layers.py:7"."""
    by_file = itertools.groupby([line.rpartition(":") for line in lines], lambda parts: parts[0])
    return " ".join(f"{os.path.basename(file)}:{','.join(parts[2] for parts in each)}" for file, each in by_file)


def _with_source(line: str) -> str:
    file, _, number = line.rpartition(":")
    return f"{line}  {linecache.getline(file, int(number)).strip()}"


def _cell(tag: str, heading: str, content: str) -> str:
    return f'<{tag} style="text-align:{"right" if heading in _FIGURES else "left"}">{content}</{tag}>'


def _bar(fraction: float, kind: str) -> str:
    filled = f'<div style="width:{min(fraction, 1):.1%};height:100%;background:{_BAR_COLOURS[kind]}"></div>'
    return f'<div style="width:8em;height:0.5em;background:#8883">{filled}</div>'
