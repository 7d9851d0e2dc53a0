"""Defines the report that a jitted function's `explain` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from exprc.engines.report import Report
from exprc.support.diagnostics import printable


class HostStep(NamedTuple):
    """A call that NumPy makes between kernels."""

    name: str
    line: str  # as "file:line", or ""


def level_note(level: str, reason: str, line: str) -> str:
    where = f" at {line}" if line else ""
    return f"level: {level}, because{where} {reason}" if reason else f"level: {level}"


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The level of a call, and its kernels and host steps as far as the first call that exprc cannot see into."""

    level: str  # "replay", "rerun" or "plain"
    reason: str  # why the call is not at the level above, or ""
    line: str  # where that reason arose, as "file:line", or ""
    host_steps: tuple[HostStep, ...]
    is_complete: bool  # whether the report reaches the end of the function

    def _notes(self) -> list[str]:
        """Return the lines that follow the kernels."""
        notes = [level_note(self.level, self.reason, self.line)]
        notes += [f"host step: {name} at {line}" if line else f"host step: {name}" for name, line in self.host_steps]
        if not self.is_complete:
            notes.append("The report ends at the first call that exprc cannot see into.")
        return notes

    def __repr__(self) -> str:
        kernels = super().__repr__() if self.kernels else "0 kernels"
        return "\n".join([kernels, *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        import html

        return super()._repr_html_() + "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
