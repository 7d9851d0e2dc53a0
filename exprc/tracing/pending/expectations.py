"""Lets a replay go on where Python has acted on one value of an array, as in `if energy < tolerance:`.

The replay computes the value as the rerun did, and *expects* the same. If it gets another, it gives up, and the next
replay of the function is tried, or a new one is recorded. That wastes the work up to there, so a function whose
expectations often fail stops making any.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.tracing.replay.sources import Unrecordable
from exprc.tracing.replay.steps import ReplayStep
from exprc.tracing.values.proxies import ReplayConstant

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_EXPECTATIONS = 8  # Each one of a recording may double the number of replays that the function needs.
# Expectations are given up once this many have failed, and those are over this share of all.
FREE_MISSES, MAX_MISSED_SHARE = 16, 0.2


class Expectations:
    """This counts how the expectations of one function's replays have fared."""

    def __init__(self) -> None:
        self._met = self._missed = 0
        self.are_steady = True

    def meet(self, value: Any, expected: Any) -> bool:
        """Return whether a number, or an array or a tensor of one element, has the expected value or truth."""
        found = number_of(value)
        if (bool(found) if type(expected) is bool else found) == expected:
            self._met += 1
            return True
        self._missed += 1
        self.are_steady = self._missed < max(FREE_MISSES, MAX_MISSED_SHARE * (self._met + self._missed))
        return False


def number_of(value: Any) -> Any:
    return np.asarray(value).item()


def expect(tracer: Tracer, array: Any, why: str, as_truth: bool = False) -> Any:
    """Return the value of a computed array of one element. Unless a replay can expect it, the recording ends."""
    value = number_of(tracer.work.present(array))
    value = bool(value) if as_truth else value
    with tracer.recorded() as recording:
        expect_of(tracer, recording.sources.of(array), value, why)
        recording.array_readers += recording.sources.is_outside(array)
    return value


def expect_of(tracer: Tracer, source: str, value: Any, why: str) -> None:
    """Add a step that expects this value of a source, or raise `Unrecordable`."""
    recording, expectations = tracer.recording, tracer.options.expectations
    assert recording is not None
    if recording.written_arrays:
        raise Unrecordable(f"{why}, after it has written to an array")
    if type(value) is bool and any(step.generator for step in recording.steps):  # It may well be the toss of a coin.
        raise Unrecordable(f"{why}, after it has drawn random numbers")
    if not tracer.fullgraph:
        if recording.expectation_count >= MAX_EXPECTATIONS or not expectations.are_steady:
            raise Unrecordable(why if expectations.are_steady else f"{why}, and that changes from call to call")
        tracer.guard("{}.are_steady", ReplayConstant(expectations))
    recording.expectation_count += 1
    variable, constant = recording.sources.new_variable("r"), recording.sources.constant
    recording.add_step(
        ReplayStep(f"{variable} = {constant(expectations)}.meet({source}, {constant(value)})", check=variable)
    )


def python_number(tracer: Tracer, array: Any) -> Any:
    """Return the value of a computed array of one element as one of Python's numbers, which a replay computes anew."""
    value = number_of(tracer.work.present(array))
    with tracer.recorded() as recording:
        variable = recording.sources.new_variable("r")
        text = f"{variable} = {recording.sources.constant(number_of)}({recording.sources.of(array)})"
        recording.steps.append(ReplayStep(text))
        value = recording.step_result(value, variable)
    return value


def python_numbers(tracer: Tracer, array: Any, count: int) -> list[Any]:
    """Do as `python_number` does for so many of the first elements of a vector."""
    values = _listed(tracer.work.present(array), count)
    with tracer.recorded() as recording:
        variable = recording.sources.new_variable("r")
        text = f"{variable} = {recording.sources.constant(_listed)}({recording.sources.of(array)}, {count})"
        recording.steps.append(ReplayStep(text))
        values = [recording.step_result(value, f"{variable}[{place}]") for place, value in enumerate(values)]
    return values


def _listed(vector: Any, count: int) -> list[Any]:
    return list(np.asarray(vector)[:count].tolist())
