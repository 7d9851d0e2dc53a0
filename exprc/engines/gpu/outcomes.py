"""This module tracks which arrays a bad index has spoiled.

The host runs ahead of the device, so it learns of a fault only after the call has returned. A run that may have failed
therefore gets an `Outcome`. Its results hold that, as does all that is computed from them, and a read raises its error.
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

_PACKAGE_FOLDER = __file__.removesuffix(os.path.join("engines", "gpu", "outcomes.py"))


class Outcome:
    """An Outcome tells whether a run has failed, or one of the `earlier` runs that its arguments came from."""

    __slots__ = ("earlier", "line", "report")

    def __init__(self, report: FaultReport, line: str, earlier: Sequence[Outcome]) -> None:
        self.report = report
        self.line = line  # This is the line of the user's program that made the run.
        self.earlier = earlier  # This is emptied once the outcome is settled.

    def is_good(self) -> bool:
        """Return whether the run is known to have succeeded, along with all that it depends on."""
        return self.report.fault == 0 and not self.earlier


class Outcomes:
    """This makes and settles one engine's outcomes. It forgets a settled one, so it holds only the runs in flight."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unsettled: deque[Outcome] = deque()  # They are in the order of their runs.

    def of_run(self, arguments: Iterable[Outcome | None], report: FaultReport | None = None) -> Outcome | None:
        """Return the outcome for a run's results, given those of its arguments, or None if the results are good.

        A run that cannot fail by itself has no `report`, and needs a new outcome only to join several.
        """
        self._settle_finished()
        earlier = list(dict.fromkeys([x for x in arguments if x is not None and not x.is_good()]))
        if report is None and len(earlier) < 2:
            return earlier[0] if earlier else None
        outcome = Outcome(report or FaultReport(0), _users_line() if report else "", earlier)
        self._unsettled.append(outcome)
        return outcome

    def confirm(self, outcomes: Iterable[Outcome | None]) -> None:
        """Raise the error of the first that has failed. This waits for the device only if one is not yet settled."""
        for outcome in filter(None, outcomes):
            self._settle_finished()
            if outcome.report.fault is None or outcome.earlier:
                self._runtime.wait()
                self._settle_finished()
            if outcome.report.fault:
                raise _late_error(outcome.report.fault, outcome.line)

    def _settle_finished(self) -> None:
        """Settle the outcomes of the runs that have finished.

        Each takes over the failure of an earlier run, if there is one, because that is the cause of any of its own.
        """
        while self._unsettled and (outcome := self._unsettled[0]).report.fault is not None:
            if cause := next((x for x in outcome.earlier if x.report.fault), None):
                outcome.report, outcome.line = cause.report, cause.line
            outcome.earlier = ()
            self._unsettled.popleft()


def _late_error(fault: int, line: str) -> ExprcError:
    error = fault_error(fault)
    return type(error)(error.code, f"{error.message} The call at {line} met it, so its results have no values.")


def _users_line() -> str:
    """Return the file and line of the nearest caller that is neither exprc nor code that exprc has generated."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE_FOLDER, "<exprc")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
