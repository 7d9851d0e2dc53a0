"""Which arrays a bad index has spoiled. The host runs ahead of the device, so it learns of a fault only later.

A run that may have failed gets an `Outcome`, which its results hold, and so does all that is computed from them.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from types import FrameType

from exprc.engines.backend import fault_error
from exprc.engines.gpu.runtime import FaultReport, Runtime
from exprc.errors import ExprcError

_PACKAGE = __file__.removesuffix(os.path.join("engines", "gpu", "outcomes.py"))


class Outcome:
    """Whether a run has failed, or one of the `earlier` runs that its arguments came from."""

    __slots__ = ("earlier", "line", "report")

    def __init__(self, report: FaultReport, line: str, earlier: Sequence[Outcome]) -> None:
        self.report = report
        self.line = line  # of the user's program, which made the run
        self.earlier = earlier

    def is_good(self) -> bool:
        """False while that is not yet known."""
        return self.report.fault == 0 and not self.earlier


class Outcomes:
    """An engine's outcomes. One is forgotten once it is known, so there are no more than runs in flight."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._open: deque[Outcome] = deque()  # in the order of their runs

    def of_run(self, arguments: Iterable[Outcome | None], report: FaultReport | None = None) -> Outcome | None:
        """For a run's results, or None if they are good. A run that cannot fail by itself has no `report`."""
        self._close_known()
        doubts = list(dict.fromkeys([x for x in arguments if x is not None and not x.is_good()]))
        if report is None and len(doubts) < 2:
            return doubts[0] if doubts else None
        outcome = Outcome(report or FaultReport(0), _users_line() if report else "", doubts)
        self._open.append(outcome)
        return outcome

    def confirm(self, outcomes: Iterable[Outcome | None]) -> None:
        """Raise the error of the first that has failed. This waits for the device only if one is not yet known."""
        for outcome in filter(None, outcomes):
            self._close_known()
            if outcome.report.fault is None or outcome.earlier:
                self._runtime.wait()
                self._close_known()
            if outcome.report.fault:
                raise _late_error(outcome.report.fault, outcome.line)

    def _close_known(self) -> None:
        """An outcome takes over the failure of an earlier one, which is the cause of any fault of its own."""
        while self._open and (outcome := self._open[0]).report.fault is not None:
            if cause := next((x for x in outcome.earlier if x.report.fault), None):
                outcome.report, outcome.line = cause.report, cause.line
            outcome.earlier = ()
            self._open.popleft()


def _late_error(fault: int, line: str) -> ExprcError:
    error = fault_error(fault)
    return type(error)(error.code, f"{error.message} The call at {line} met it, so its results have no values.")


def _users_line() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<exprc")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
