"""Writes the *guards*: the conditions under which a replay does just what the recorded call did.

Whatever a rerun reads from outside could be different on the next call, so each such read is guarded:

    None, a bool, a class, a NumPy function   is the same object
    an object that was read before            is that object again
    an array or a tensor                      has the same type, dtype, shape and strides, but any elements
    one whose lengths have varied             may leave its shape and strides to the guards of `sizes/`
    a float or a complex number               has the same type. It becomes a traced number, so its value is free
    an integer                                has the same value, until it has been seen with two. Then it is traced
    any other immutable value                 has the same type and value
    a tuple                                   has the same type and length, and each item is guarded
    any other object                          has the same type. What is read from it gets guards of its own

All guards are tested before the first step, so a replay whose guard fails has changed nothing.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.numbers import NumberRecorder, TracedNumber
from exprc.engines.tensor import Tensor
from exprc.tracing import errstate
from exprc.tracing.effects import Namespace
from exprc.tracing.replay.sources import STEP_VARIABLE, Read, Sources, Unrecordable
from exprc.tracing.values.aliasing import are_apart, may_overlap, overlap, share_nothing
from exprc.tracing.values.introspection import MISSING, calls_python
from exprc.tracing.values.proxies import is_immutable, with_items

if TYPE_CHECKING:
    from exprc.tracing.replay.recording import Recording
    from exprc.tracing.sizes.symbols import Symbols

MAX_TEXT = 4096  # the length of a string that a guard may keep alive
MAX_TUPLE_ITEMS = 1024  # each item gets a guard
MAX_WATCHED_INTEGERS = 1024  # the number of sources whose integer a function remembers between recordings

# These callables hold nothing of the user's, so a guard may keep one alive to compare it by identity.
_NUMPY_CALLABLES = (np.ufunc, type(np.sum))


class Guard(NamedTuple):
    """A line of the prologue that tests a condition. The replay gives up if that is false, or raises."""

    text: str


class OutsideArray(NamedTuple):
    """An array or a tensor from outside, with the layout that it had when it was read."""

    array: Any
    layout: tuple[Any, ...]
    is_sized: bool = False  # its shape and strides are left to the guards of its sizes


def layout_of(array: Any) -> tuple[Any, ...]:
    """Return the shape, dtype and strides. A tensor without strides, as on a device, has its storage's type."""
    if type(array) is Tensor:
        return array.shape, array.dtype, getattr(array._storage, "strides", type(array._storage))
    return array.shape, array.dtype, array.strides


class Guards:
    """Adds the guards of one recording to its prologue."""

    def __init__(
        self, prologue: list[Read | Guard], sources: Sources, tape: NumberRecorder, integers: dict[str, Any]
    ) -> None:
        self._prologue = prologue
        self._sources = sources
        self._tape = tape
        # This has the integer that each source gave in the function's earlier recordings, or None if that has varied.
        self._integers = integers
        self.sizes: Symbols | None = None  # A sized trace sets this.
        self._conditions: set[str] = set()
        self._traced_values: dict[str, Any] = {}  # what the code was given for each source
        self._guarded_functions: set[int] = set()
        # These two get their guards last, from `final_guards`.
        self.arrays: dict[str, OutsideArray] = {}  # by variable
        self.namespaces: dict[int, str] = {}  # the source of each that must stay distinct, by its identity
        # A tuple that holds traced numbers is a copy. This has the original and the copy, by the copy's identity.
        self.original_tuples: dict[int, tuple[Any, Any]] = {}

    def add(self, condition: str) -> None:
        """Add a guard, unless the same one is there already."""
        if condition not in self._conditions:
            _check_precedes_steps(condition)
            self._conditions.add(condition)
            self._prologue.append(Guard(condition))

    def read(self, value: Any, source: str) -> Any:
        """Guard a value that comes from outside, and return what the traced code is to see in its place."""
        if source not in self._traced_values:
            _check_precedes_steps(source)
            self._traced_values[source] = self._guard_value(value, self._sources.read(source), source)
        return self._traced_values[source]

    def _guard_value(self, value: Any, variable: str, source: str) -> Any:
        sources, kind = self._sources, type(value)
        if value is None or kind is bool or value is MISSING:
            self.add(f"{variable} is {sources.constant(value)}")
            return value
        if issubclass(kind, type):
            self.add(f"{variable} is {sources.of(value)}")
            return value
        if earlier := sources.variable_of(value):
            self.add(f"{variable} is {earlier}")
            return value
        if kind is np.ndarray or kind is Tensor:
            is_sized = self.sizes is not None and self.sizes.add_array(value, variable, len(self.arrays))
            self.arrays[variable] = OutsideArray(value, layout_of(value), is_sized)
        if kind is np.ufunc and calls_python(value):
            raise Unrecordable("it uses a ufunc that calls Python")
        if kind in (str, bytes) and len(value) > MAX_TEXT:
            raise Unrecordable(f"it reads a {kind.__name__} of over {MAX_TEXT} items, which a guard would keep alive")
        if kind in _NUMPY_CALLABLES:
            self.add(f"{variable} is {sources.constant(value)}")
            self._guarded_functions.add(id(value))
        elif kind is not np.ndarray:  # an array's type is checked together with its layout
            self.add(f"type({variable}) is {sources.of(kind)}")
        if issubclass(kind, tuple):
            return self._guard_tuple(value, variable)
        if not is_immutable(value):
            sources.remember(value, variable)
        elif isinstance(value, float | complex | np.inexact) or self.has_varied(value, source):
            return TracedNumber(self._tape, variable, value, is_data=False)
        else:
            self.add_for_value(variable, value)
        return value

    def has_varied(self, value: Any, source: str) -> bool:
        """Return whether the value is an integer, and the source has given another before.

        Until then an integer is taken for a constant, as a shape or an axis is.
        """
        if not _is_integer(value) or len(self._integers) >= MAX_WATCHED_INTEGERS:
            return False
        if self._integers.setdefault(source, value) != value:
            self._integers[source] = None
        return self._integers[source] is None

    def _guard_tuple(self, value: tuple[Any, ...], variable: str) -> Any:
        items = [*tuple.__iter__(value)]
        if len(items) > MAX_TUPLE_ITEMS:
            raise Unrecordable(f"it reads a tuple of over {MAX_TUPLE_ITEMS} items")
        if hasattr(type(value), "n_sequence_fields"):  # a record from C code has fields that are not among its items
            if not is_immutable(tuple(items)):
                raise Unrecordable(f"it reads a {type(value).__name__}")
            self.add(f"{variable} is {self._sources.constant(value)}")
            self._sources.remember(value, variable)
            return value
        plain_tuple = variable if type(value) is tuple else f"(*tuple.__iter__({variable}),)"
        self.add(f"len({plain_tuple}) == {len(items)}")
        traced_items = [self.read(item, f"{plain_tuple}[{position}]") for position, item in enumerate(items)]
        if not all(map(operator.is_, traced_items, items)):
            original, value = value, with_items(value, traced_items)
            self.original_tuples[id(value)] = original, value
        elif is_immutable(value):  # it is not remembered, since the same object may be a constant of the code as well
            return value
        self._sources.remember(value, variable)
        return value

    def add_for_value(self, variable: str, value: Any) -> None:
        """Guard that a variable, whose type is known to be right, has this immutable value."""
        constant = self._sources.constant
        if type(value) in (str, bytes, np.bool_) or _is_integer(value):
            self.add(f"{variable} == {constant(value)}")
        elif isinstance(value, np.dtype | np.finfo):
            self.add(f"{variable} is {constant(value)} or repr({variable}) == {constant(repr(value))}")
        elif isinstance(value, np.generic):
            same_dtype = f"{variable}.dtype == {constant(value.dtype)}"
            self.add(f"{same_dtype} and {variable}.tobytes() == {constant(value.tobytes())}")
        else:  # unlike `==`, this tells 0.0 from -0.0, and finds NaN equal to itself
            self.add(f"repr({variable}) == {constant(repr(value))}")

    def add_for_function(self, function: Any) -> None:
        """Guard that a function which came from outside is this very one."""
        if id(function) not in self._guarded_functions and (variable := self._sources.variable_of(function)):
            self._guarded_functions.add(id(function))
            self.add(f"{variable} is {self._sources.constant(function)}")

    def read_globals(self, function: types.FunctionType) -> None:
        """Give the function's globals a source.

        They need no guard if the function is the very one that was jitted, since its globals cannot be replaced.
        """
        sources, namespace = self._sources, function.__globals__
        source = sources.of(function)
        if source not in sources.constants:
            self.read(namespace, f"{source}.__globals__")
        elif not sources.variable_of(namespace):
            sources.remember(namespace, sources.constant(namespace))

    def add_for_aliasing(self, namespaces: Iterable[Namespace]) -> None:
        """Guard that the namespaces which are distinct objects stay so, and that those which are one stay one."""
        for namespace in namespaces:
            source = namespace.path.format(self._sources.of(namespace.owner))
            first_source = self.namespaces.setdefault(id(namespace.holder), source)
            if first_source != source:
                self.add(f"{source} is {first_source}")


def _is_integer(value: Any) -> bool:
    # NumPy derives `timedelta64` from its integers.
    return type(value) is not np.timedelta64 and isinstance(value, int | np.integer)


def _check_precedes_steps(text: str) -> None:
    """Raise if a line of the prologue would need the result of a step."""
    if STEP_VARIABLE.search(text):
        raise Unrecordable("it looks into an object that a host step has made")


def final_guards(recording: Recording) -> list[Guard]:
    """Return the guards that can be written only once the call has ended, and all its reads and writes are known."""
    constant = recording.sources.constant
    settings = constant(errstate.current())
    # A replay that is one executable leaves the layouts and overlaps of that executable's arguments to its launcher.
    left_to_launcher = recording.checked_by_launcher if recording.array_readers == 1 else set()
    conditions = [
        *_layout_conditions(recording, left_to_launcher),
        *_overlap_conditions(recording, left_to_launcher),
        f"{constant(errstate.current)}() is {settings} or not {constant(errstate.raises)}()",
    ]
    if identities := [f"id({source})" for source in recording.guards.namespaces.values()]:
        conditions.append(f"len({{{', '.join(identities)}}}) == {len(identities)}")
    return [*map(Guard, conditions)]


def _layout_conditions(recording: Recording, left_to_launcher: set[str]) -> Iterator[str]:
    """Yield the conditions that each array from outside has the layout, and each tensor the engine, that it had."""
    constant = recording.sources.constant
    for variable, (array, layout, is_sized) in recording.guards.arrays.items():
        if type(array) is Tensor:
            yield f"{variable}._engine is {constant(array.engine)}"
        if variable in left_to_launcher:
            continue
        if type(array) is Tensor and is_sized:
            yield f"{variable}.dtype == {constant(array.dtype)} and {variable}.is_frozen is {array.is_frozen}"
        elif type(array) is Tensor:
            yield f"{constant(layout_of)}({variable}) == {constant(layout)}"
        else:
            shape, dtype, strides = layout
            equals = "is" if dtype.isbuiltin == 1 else "=="  # the launcher compares dtypes by identity
            yield f"type({variable}) is {constant(np.ndarray)} and {variable}.dtype {equals} {constant(dtype)}"
            if not is_sized:
                yield f"{variable}.shape == {constant(shape)} and {variable}.strides == {constant(strides)}"


def _overlap_conditions(recording: Recording, left_to_launcher: set[str]) -> Iterator[str]:
    """Yield the condition, if one is needed, that no array which the replay writes to overlaps another."""
    arrays = {variable: outside.array for variable, outside in recording.guards.arrays.items()}
    targets = recording.written_arrays
    written = [name for name, array in arrays.items() if any(may_overlap(array, target) for target in targets)]
    if left_to_launcher.issuperset(written):
        return
    # A later executable would refuse arrays that only interleave, so with several they must lie wholly apart.
    test = are_apart if recording.array_readers > 1 else share_nothing
    if recording.array_readers == 1:
        written = [name for name in written if any(overlap(arrays[name], target) for target in targets)]
    others = [name for name in arrays if name not in written]
    if not test([arrays[name] for name in written], [arrays[name] for name in others]):
        raise Unrecordable("it writes to an array that overlaps another")
    yield f"{recording.sources.constant(test)}([{', '.join(written)}], [{', '.join(others)}])"
