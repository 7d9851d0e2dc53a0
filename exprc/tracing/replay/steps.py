"""Defines a replay's *steps*: the lines between its guards and its ending, which launch kernels or call NumPy.

Where a step fails, the replay *gives up*: the call is traced afresh, and the rerun raises the error from the user's own
line. That is right only while the replay has changed nothing, so each step says what it may change.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Risk(enum.Enum):
    """A risk says whether a step can fail, and whether it changes anything that giving up would have to undo."""

    NONE = enum.auto()
    MAY_FAIL = enum.auto()
    DRAWS = enum.auto()  # it draws random numbers, which can be undone
    WRITES = enum.auto()  # it writes to an array, which cannot be undone
    FAILS_OR_WRITES = enum.auto()  # it writes too, but a failure comes before its first write

    @property
    def may_fail(self) -> bool:
        return self in (Risk.MAY_FAIL, Risk.FAILS_OR_WRITES)

    @property
    def writes(self) -> bool:
        return self in (Risk.WRITES, Risk.FAILS_OR_WRITES)


class ReplayStep(NamedTuple):
    """One assignment in a replay. All of its strings are Python text."""

    text: str
    risk: Risk = Risk.NONE
    check: str = ""  # a condition that must hold afterwards, or else the replay gives up
    generator: str = ""  # the random generator that it draws from
    # An executable returns an integer status in place of its result if it has not run, or has failed. For a step that
    # calls one, this is the function that makes an exception of the status.
    error: str = ""
    # For a step that runs a serial kernel, this is what it gives if it has done nothing. It raises its errors itself.
    refusal: str = ""
