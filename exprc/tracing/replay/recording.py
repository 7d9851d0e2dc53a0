"""Holds a *recording*: what a replay must check and do, written as lines of Python while the rerun goes on.

A recording lasts only as long as all that the call does can be checked or repeated. Whatever cannot raises
`Unrecordable`, which ends the recording, and the call goes on as a mere rerun.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from exprc.array.numbers import NumberRecorder, TracedNumber
from exprc.tracing import costs
from exprc.tracing.replay.ending import Ending
from exprc.tracing.replay.guards import Guard, Guards
from exprc.tracing.replay.sources import Read, Sources, Unrecordable
from exprc.tracing.replay.steps import ReplayStep, Risk
from exprc.tracing.values.aliasing import may_overlap
from exprc.tracing.values.local_objects import LocalObjects
from exprc.tracing.values.proxies import is_immutable

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class Recording:
    """The prologue, the steps and the ending of a replay that is being recorded."""

    def __init__(self, tape: NumberRecorder, local_objects: LocalObjects, integers: dict[str, Any]) -> None:
        self._tape = tape
        self.prologue: list[Read | Guard] = []  # `sources` and `guards` both add to it
        self.sources = Sources(self.prologue)
        self.guards = Guards(self.prologue, self.sources, tape, integers)
        self.steps: list[ReplayStep] = []
        self.ending = Ending(self.sources, local_objects)
        # These say what the steps do with arrays, which decides the guards that the arrays need.
        self.written_arrays: list[Any] = []  # those from outside
        self.array_readers = 0  # the number of steps that read arrays' elements
        self.checked_by_launcher: set[str] = set()  # the arguments of the first step, if that is an executable
        self.has_drawn_for_good = False  # a loop has drawn random numbers, which giving up would not undo
        self.expectation_count = 0
        self.whole_result = ""  # the variable with the function's result, if one step does all that it does

    def add_step(self, step: ReplayStep) -> None:
        """Add a step, or raise `Unrecordable` if it can fail where the replay could no longer give up."""
        if step.risk is Risk.MAY_FAIL or step.check:
            self.check_can_give_up()
        self.steps.append(step)

    def from_outside(self, arrays: Iterable[Any]) -> list[Any]:
        """Return those of the arrays that may show memory from outside. A replay that gives up just drops any other."""
        outside = [each.array for each in self.guards.arrays.values()]
        identities = set(map(id, outside))
        return [x for x in arrays if id(x) in identities or any(may_overlap(x, each) for each in outside)]

    def check_can_give_up(self) -> None:
        if self.written_arrays:
            raise Unrecordable("it does something that can fail after it has written to an array")
        if self.has_drawn_for_good:
            raise Unrecordable("it does something that can fail after a loop has drawn random numbers")

    def step_result(self, value: Any, variable: str) -> Any:
        """Note that a step puts the value in the variable, and return what the traced code is to see in its place."""
        is_number = isinstance(value, int | float | complex | np.number | np.bool_) and type(value) is not bool
        if is_number and is_immutable(value):
            return TracedNumber(self._tape, variable, value, is_data=True)
        self.sources.remember(value, variable)
        return value

    def cost(self) -> int:
        """Return what a replay spends outside its steps, in the unit of `costs`."""
        return costs.GUARD * len(self.prologue) + costs.STORE * (len(self.ending.lines) + len(self.guards.namespaces))


class RecordingBlock:
    """The context manager of `with tracer.recorded() as recording:`, for a block that only adds to the recording.

    If the block raises `Unrecordable`, the recording ends and the code after the block goes on. Where there is no
    recording, the block gets this object in its place, and so is left at its first use of it.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __enter__(self) -> Recording:
        return self._tracer.recording or cast(Recording, self)

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable("nothing is being recorded")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Unrecordable):
            self._tracer.stop_recording(error.args[0])
        return isinstance(error, Unrecordable)
