"""Records Python's own arithmetic on traced numbers, so that a replay redoes it on the numbers of its own call.

A number that follows from outside values alone, such as `1 - rate`, is computed in the prologue, where a guard can test
it. A number that is *data*, because it comes from an array's elements or from a random draw, is computed by a step. No
guard can test that one, so the recording ends if Python needs its value.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.numbers import TracedNumber, is_symbolic
from exprc.tracing.pending import expectations
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.steps import ReplayStep, Risk
from exprc.tracing.values.proxies import is_immutable, to_real, tree_leaves, tree_map

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# The type of these functions' result follows from their operands' types. That of `2 ** n`, say, depends on the value.
_TYPE_STABLE = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
# On a float64, each of these ufuncs multiplies by this factor. That is quicker than calling a ufunc.
_FACTORS = {ufunc: ufunc(1.0) for ufunc in (np.radians, np.deg2rad, np.degrees, np.rad2deg)}


def numbers_in(value: Any) -> list[TracedNumber]:
    """Return the traced numbers in nested tuples, lists and slices."""
    return [leaf for leaf in tree_leaves(value) if type(leaf) is TracedNumber]


def tree_to_real(value: Any) -> Any:
    """Return what `to_real` does, but look into lists too, which are copied."""
    return tree_map(to_real, value)


class NumberTape:
    """Calls pure functions of numbers for one traced call, and records each call that has a traced operand."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._results: dict[str, TracedNumber] = {}  # by the text of the call, so that a replay makes each only once

    def record(self, function: Callable[..., Any], *operands: Any, reveal: bool = False) -> Any:
        """Do what `compute` does, for a call without keywords. A traced number's operators come here."""
        return self.compute(function, operands, {}, reveal)

    def compute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reveal: bool = False) -> Any:
        """Call a pure function. A result that is a number stays traced, unless `reveal` asks for the real one.

        Python may act on any result that is not traced, so guards make sure that a replay would get the same.
        """
        if (trip := self._tracer.trip) and any(map(is_symbolic, numbers_in((args, *kwargs.values())))):
            return trip.numbers.compute(function, args, kwargs)
        real_kwargs = {name: tree_to_real(value) for name, value in kwargs.items()}
        call = functools.partial(function, *tree_to_real(args), **real_kwargs)
        numbers = numbers_in((args, *kwargs.values())) if self._tracer.recording else []
        try:
            result = call()
        except Exception:  # what happens next depends on the operands
            self.guard_values(numbers)
            raise
        if not numbers:
            return result
        is_data = any(number._is_data for number in numbers)
        stays_traced = not reveal and isinstance(result, int | float | complex | np.number) and type(result) is not bool
        if is_data and type(result) in (bool, np.bool_) and not reveal:
            with self._tracer.recorded() as recording:
                variable = _record_call(recording, recording.sources.call(function, args, kwargs), None, is_data)
                expectations.expect_of(self._tracer, variable, bool(result), "it branches on a number from an array")
            return result
        if not is_immutable(result) or (is_data and not stays_traced):  # no guard can test the result itself
            self.guard_values(numbers)
            return result
        with self._tracer.recorded() as recording:
            text = recording.sources.call(*_quickest_call(function, args, kwargs))
            if text not in self._results:
                variable = _record_call(
                    recording, text, None if _is_type_stable(function, args, kwargs) else type(result), is_data
                )
                self._results[text] = TracedNumber(self, variable, result, is_data)
            if stays_traced:
                return self._results[text]
            recording.guards.add_for_value(self._results[text]._name, result)
        return result

    def guard_values(self, numbers: list[TracedNumber]) -> None:
        """Guard that the numbers keep their values, because Python has looked at them."""
        for number in numbers:
            if is_symbolic(number):
                self._tracer.leave_trip("Python needs the value of a number that changes from trip to trip")
            elif number._is_data:
                self._tracer.stop_recording("Python needs a number that comes from an array or a random draw")
            elif recording := self._tracer.recording:
                recording.guards.add_for_value(number._name, number._value)


def _quickest_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return a call that gives the same type and bits as this one, and is no slower."""
    is_scaling = type(function) is np.ufunc and function in _FACTORS and len(args) == 1 and not kwargs
    if is_scaling and type(to_real(args[0])) in (float, np.float64):
        return operator.mul, (_FACTORS[function], *args), kwargs
    return function, args, kwargs


def _is_type_stable(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether the result's type follows from the operands'. NumPy's does, unless an integer's size decides."""
    if function in _TYPE_STABLE:
        return True
    is_numpys = type(function) is np.ufunc or (function is operator.pow and isinstance(to_real(args[0]), np.floating))
    return is_numpys and not kwargs and all(isinstance(x._value, float | np.floating) for x in numbers_in(args))


def _record_call(recording: Recording, text: str, result_type: type | None, is_data: bool) -> str:
    """Add the call to the steps or to the prologue, with a check of any type that is given, and return its variable."""
    sources = recording.sources
    expected_type = result_type and sources.of(result_type)
    variable = sources.new_variable("r") if is_data else sources.read(text)
    has_same_type = f"type({variable}) is {expected_type}" if expected_type else ""
    if is_data:
        recording.add_step(ReplayStep(f"{variable} = {text}", Risk.MAY_FAIL, has_same_type))
    elif has_same_type:
        recording.guards.add(has_same_type)
    return variable
