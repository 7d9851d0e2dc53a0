"""Python's own arithmetic and pure functions, on plain values and on traced numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.numbers import TracedNumber
from exprc.tracing.replay.recording import ReplayStep, Risk
from exprc.tracing.values.proxies import is_immutable, to_real, tree_leaves, tree_map

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_KEEP_TYPES = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)  # whatever the values are


def numbers_in(value: Any) -> list[TracedNumber]:
    return [leaf for leaf in tree_leaves(value) if type(leaf) is TracedNumber]


def tree_to_real(value: Any) -> Any:
    """As `to_real`, also through the lists that an operation has copied."""
    return tree_map(to_real, value)


class NumberTape:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._results: dict[str, Any] = {}

    def record(self, function: Callable[..., Any], *operands: Any, reveal: bool = False) -> Any:
        return self.compute(function, operands, {}, reveal)

    def compute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reveal: bool = False) -> Any:
        """A number stays traced, unless it is to be revealed. Any other result must be the same for a replay."""
        call = functools.partial(function, *tree_to_real(args), **{x: tree_to_real(y) for x, y in kwargs.items()})
        numbers = numbers_in((args, *kwargs.values())) if self._tracer.recording else []
        try:
            result = call()
        except Exception:  # what happens next depends on the operands
            self.pin(numbers)
            raise
        if not numbers:
            return result
        is_data = any(number._is_data for number in numbers)
        is_number = isinstance(result, int | float | np.number) and type(result) is not bool
        if not is_immutable(result) or (is_data and (reveal or not is_number)):
            self.pin(numbers)
            return result
        with self._tracer.recorded() as recording:
            text = recording.call(function, args, kwargs)
            if text not in self._results:
                name = recording.variable("r" if is_data else "v")
                same_type = "" if function in _KEEP_TYPES else f"type({name}) is {recording.name(type(result))}"
                if is_data:
                    recording.add(ReplayStep(f"{name} = {text}", Risk.MAY_FAIL, same_type))
                else:
                    recording.guards.append((name, text))
                    if same_type:
                        recording.require(same_type)
                self._results[text] = TracedNumber(self, name, result, is_data)
            if is_number and not reveal:
                return self._results[text]
            recording.require(recording.same_as(self._results[text]._name, result))
        return result

    def pin(self, numbers: list[TracedNumber]) -> None:
        """Python has looked at these, so a replay needs the same values."""
        for number in numbers:
            if number._is_data:
                self._tracer.stop_recording("Python needs a number that comes from an array or a random draw")
            elif recording := self._tracer.recording:
                recording.require(recording.same_as(number._name, number._value))
