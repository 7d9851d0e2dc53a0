"""Gives the arrays and integers of a sized trace their symbols, and converts between sizes and traced numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.numbers import NumberRecorder, TracedNumber
from exprc.engines.tensor import Tensor
from exprc.support.symbolic import Scope, Size, example, has_sizes, pinned
from exprc.tracing.replay.sources import STEP_VARIABLE, attribute_of
from exprc.tracing.replay.steps import ReplayStep, Risk

if TYPE_CHECKING:
    from exprc.tracing.replay.recording import Recording

# For each array that a call reads from outside, in order, this has its shape with None for a length that has varied.
Lengths = list[tuple[int | None, ...]]

# Broadcasting and fusion change at lengths 0 and 1, so those stay constants.
LEAST_SYMBOLIC_LENGTH = 2


class SizedArray(NamedTuple):
    array: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # They are in elements. A tensor in a device's memory has none.


def merged(known: Sequence[int | None], shape: Sequence[int]) -> tuple[int | None, ...]:
    """Return an entry of `Lengths` after its array has been seen with this shape."""
    if len(known) != len(shape):
        return tuple(shape)
    return tuple([length if length == before else None for before, length in zip(known, shape, strict=True)])


class Symbols:
    """These are the symbols of one recording.

    A replay collects a *key* of the shapes, strides and integers that hold their values. `key_formula` is the same
    key in terms of the symbols, so a call fits the recording only if the two are equal.
    """

    def __init__(self, recording: Recording, tape: NumberRecorder, lengths: Lengths, most_iterations: int) -> None:
        self.scope = Scope()
        self.most_iterations = most_iterations  # `SizeHistory.iterations` explains this.
        self._sources = recording.sources
        self._steps = recording.steps
        self._tape = tape
        self._lengths = lengths
        self._arrays: dict[int, SizedArray] = {}  # by identity
        self._numbers: dict[str, TracedNumber] = {}  # by the size's name
        self._sizes: dict[str, Size] = {}  # by the traced number's name
        self._symbol_sources: dict[str, str] = {}  # by the symbol's name
        self.key_sources: list[str] = []
        self.key_formula: list[Any] = []
        self.key_places: list[tuple[int, ...]] = []  # For each symbol, these indices lead to its value in the key.

    def _symbol(self, value: int, source: str, *place: int) -> Any:
        """Return a symbol whose value is in the item that is next to be added to the key."""
        symbol = self.scope.symbol(value)
        self._symbol_sources[symbol.name] = source
        self.key_places.append((len(self.key_sources), *place))
        return symbol

    def _add_to_key(self, source: str, formula: Any) -> None:
        self.key_sources.append(source)
        self.key_formula.append(formula)

    # Arrays

    @staticmethod
    def can_take(array: Any) -> bool:
        """Return whether the array's strides, if it has any, are whole elements."""
        storage = array._storage if type(array) is Tensor else array
        if type(storage) is not np.ndarray:
            return True
        return bool(storage.itemsize) and not any(stride % storage.itemsize for stride in storage.strides)

    def add_array(self, array: Any, variable: str, position: int) -> bool:
        """Give a symbol to each length that has varied of an array from outside, and return whether there is one."""
        known = merged(self._lengths[position], array.shape) if position < len(self._lengths) else array.shape
        varying = [axis for axis, x in enumerate(known) if x is None and array.shape[axis] >= LEAST_SYMBOLIC_LENGTH]
        if not (varying and self.can_take(array)):
            return False
        owner = f"{variable}._storage" if type(array) is Tensor else variable
        self._add(array, varying, attribute_of(owner, "shape"), attribute_of(owner, "strides"))
        return True

    def add_result(self, array: Any, variable: str) -> None:
        """Give a symbol to each length of an array that a host step has just made."""
        shape, strides = self._sources.new_variable("r"), self._sources.new_variable("r")
        self._steps.append(ReplayStep(f"{shape}, {strides} = {variable}.shape, {variable}.strides"))
        self._add(array, [axis for axis, x in enumerate(array.shape) if x >= LEAST_SYMBOLIC_LENGTH], shape, strides)

    def add_computed(self, array: Any, shape: Sequence[int], strides: Sequence[int]) -> None:
        """Note the sizes of what a flush has given, if that is an array. These follow from the other symbols."""
        if type(array) in (np.ndarray, Tensor) and has_sizes((*shape, *strides)):
            self._arrays[id(array)] = SizedArray(array, tuple(shape), tuple(strides))

    def _add(self, array: Any, varying: Sequence[int], source: str, strides_source: str) -> None:
        storage = array._storage if type(array) is Tensor else array
        shape = list(storage.shape)
        for axis in varying:
            shape[axis] = self._symbol(shape[axis], f"{source}[{axis}]", axis)
            self.scope.guard(shape[axis], ">=", LEAST_SYMBOLIC_LENGTH)
        self._add_to_key(source, tuple(shape))
        strides = self._strides(storage, shape, strides_source) if type(storage) is np.ndarray else None
        self._arrays[id(array)] = SizedArray(array, tuple(shape), strides)

    def _strides(self, storage: Any, shape: Sequence[int], source: str) -> tuple[int, ...]:
        """Return the strides in elements. One that leaves no gap after the faster axes follows from their lengths."""
        size, in_bytes = storage.itemsize, list(storage.strides)
        strides, span = [0] * storage.ndim, 1
        for axis in sorted(range(storage.ndim), key=lambda axis: (abs(in_bytes[axis]), -axis)):
            if in_bytes[axis] == example(span) * size:
                strides[axis] = span
            elif in_bytes[axis]:
                strides[axis] = self._symbol(in_bytes[axis], f"{source}[{axis}]", axis) // size
            else:
                continue
            span = strides[axis] * shape[axis]
        self._add_to_key(source, tuple([stride * size for stride in strides]))
        return tuple(strides)

    def of_array(self, array: Any) -> SizedArray | None:
        return self._arrays.get(id(array))

    def pin_arrays(self, arrays: Sequence[Any]) -> None:
        """Guard that the arrays keep their layouts, because code that knows nothing of sizes is about to get them."""
        for sized in filter(None, map(self.of_array, arrays)):
            for number in (*sized.shape, *(sized.strides or ())):
                pinned(number)

    # Numbers

    def size_of(self, number: TracedNumber) -> Size:
        """Return the size by which formulas know a traced integer."""
        if number._name not in self._sizes:
            size = self._sizes[number._name] = self._symbol(number._value, number._name)
            self._numbers[size.name] = number
            self._add_to_key(number._name, size)
        return self._sizes[number._name]

    def traced(self, value: Any) -> Any:
        """Return the value as the user's code may see it, with a traced number for a size, or for each in a tuple."""
        if type(value) is tuple:
            return tuple(map(self.traced, value))
        if type(value) is not Size:
            return value
        if value.name not in self._numbers:
            operands = [
                self.traced(operand)._name if type(operand) is Size else self._sources.constant(operand)
                for operand in value.operands
            ]
            text = self._symbol_sources.get(value.name) or value.formula.format(*operands)
            follows_step = STEP_VARIABLE.search(text) is not None
            variable = self._sources.new_variable("r") if follows_step else self._sources.read(text)
            if follows_step:
                self._steps.append(ReplayStep(f"{variable} = {text}", Risk.MAY_FAIL))
            self._numbers[value.name] = TracedNumber(self._tape, variable, value.example, is_data=follows_step)
            self._sizes[variable] = value
        return self._numbers[value.name]
