"""Gives each value of a rerun a *source*: the Python expression by which a replay gets the same value.

A value from outside is read into a variable, as in `v3 = v0.weight`, and that variable is its source from then on. An
object that has no source and that the call has not made cannot be followed to the next call, and ends the recording.

An array whose shape depends on the data, such as one from `np.nonzero`, is *unsized*. Its variable serves only where
the shape does not matter, which is in host steps and in the ending. Any other use of it ends the recording.

The first letter of a name in a replay says what it holds:

    c   a constant, which is one of the replay's globals
    v   a value that the prologue has read from outside, or a number that it has computed from such values
    k   a class, which the prologue has taken from a weak reference
    s   the value of the lazy array with that number
    r   any other result of a step
    o   an object that the ending has built
"""

from __future__ import annotations

import functools
import itertools
import keyword
import operator
import re
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.numbers import TracedNumber, is_symbolic
from exprc.engines.tensor import Tensor
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray, LongList, Method, Property, ReplayConstant, is_immutable

if TYPE_CHECKING:
    from exprc.tracing.replay.guards import Guard

PROLOGUE_VARIABLE = re.compile(r"(?<![\w.])[vk]\d+\b")
STEP_VARIABLE = re.compile(r"(?<![\w.])[rs]\d+\b")

# A replay spells these out, which is quicker than calling the function.
_OPERATOR_SYNTAX: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.pow: "{} ** {}",
    operator.getitem: "{}[{}]",
    operator.setitem: "{}[{}] = {}",
}


class Unrecordable(Exception):
    """The call does something that a replay could not check or repeat. The argument says what, for `explain`."""


class Read(NamedTuple):
    """A line of the prologue that evaluates a source into a variable. The replay gives up if that raises."""

    variable: str
    text: str


class _Unsized(NamedTuple):
    variable: str
    array: weakref.ref[Any]
    why: str  # why its shape is not known, for `explain`


class Sources:
    """The constants and variables of one recording, and the value that each stands for in the running call."""

    def __init__(self, prologue: list[Read | Guard]) -> None:
        self._prologue = prologue
        self._numbers = itertools.count()
        self.constants: dict[str, Any] = {}
        # Both tables are by the value's identity. A variable comes with a function that returns its value.
        self._constant_names: dict[int, str] = {}
        self._variables: dict[int, tuple[str, Callable[[], Any]]] = {}
        self._unsized: dict[int, _Unsized] = {}

    def new_variable(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

    def read(self, source: str, letter: str = "v") -> str:
        """Add a line to the prologue that evaluates the source, and return its variable."""
        variable = self.new_variable(letter)
        self._prologue.append(Read(variable, source))
        return variable

    def constant(self, value: Any) -> str:
        """Return a literal for the value, or the name of a constant, which keeps it alive as long as the replay."""
        if value is None or type(value) is bool or (type(value) is int and 0 <= value < 1 << 63):
            return repr(value)
        if id(value) not in self._constant_names:
            name = f"c{len(self.constants)}"
            self.constants[name] = value
            self._constant_names[id(value)] = name
        return self._constant_names[id(value)]

    def remember(self, value: Any, variable: str) -> None:
        """Note that a replay has the object in this variable.

        An array is held weakly, so that a long call does not keep all that it has made.
        """
        holder = weakref.ref(value) if type(value) in (np.ndarray, Tensor) else lambda: value
        self._variables[id(value)] = variable, holder

    def variable_of(self, value: Any) -> str | None:
        """Return the variable in which a replay has this very object, if there is one."""
        variable, holder = self._variables.get(id(value), (None, None))
        return variable if holder and holder() is value else None

    def remember_unsized(self, array: Any, variable: str, why: str) -> None:
        """Note that a replay has the array in this variable, but perhaps in another shape."""
        self._unsized[id(array)] = _Unsized(variable, weakref.ref(array), why)

    def why_unsized(self, value: Any) -> str | None:
        """Return why a replay does not know the value's shape, or None unless it is such an array."""
        entry = self._unsized.get(id(value))
        return entry.why if entry and entry.array() is value else None

    def of_any_shape(self, value: Any) -> str:
        """Return what `of` does, for a use that is right whatever shape the value has."""
        return self._unsized[id(value)].variable if self.why_unsized(value) else self.of(value)

    def is_outside(self, value: Any) -> bool:
        """Return whether a replay has the object before its first step, so that a guard may mention it."""
        variable = self.variable_of(value)
        return variable is not None and not STEP_VARIABLE.search(variable)

    def of(self, value: Any) -> str:
        """Return the value's source, or raise `Unrecordable` if it has none."""
        kind = type(value)
        if is_symbolic(value):
            raise Unrecordable("Python needs a number that changes from trip to trip")
        if kind is TracedNumber:
            return str(value._name)
        if kind is ReplayConstant:
            return self.constant(value.value)
        if kind is LongList:
            return self.of(value.items)
        if kind is LazyArray:
            return lazy_variable(value._number) if value._value is None else self.of(value._value)
        if variable := self.variable_of(value):
            return variable
        if kind is tuple:
            return f"({comma_separated(map(self.of, value))})"
        if kind is slice:
            return f"slice{self.of((value.start, value.stop, value.step))}"
        if is_immutable(value) or value is MISSING:
            return self.constant(value)
        if issubclass(kind, type):  # a class is held weakly, because it may hold arrays
            variable = self.read(f"{self.constant(weakref.ref(value))}()", letter="k")
            self.remember(value, variable)
            return variable
        raise Unrecordable(
            self.why_unsized(value) or f"it uses a {kind.__name__} that exprc cannot follow from call to call"
        )

    def call(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any], any_shape: bool = False) -> str:
        """Return the text of a call. Nothing that a user wrote is in it but names that are identifiers."""
        of_operand = functools.partial(self._of_operand, self.of_any_shape if any_shape else self.of)
        operands = [*map(of_operand, args)]
        if function in _OPERATOR_SYNTAX:
            return _OPERATOR_SYNTAX[function].format(*operands)
        if type(function) is Property:
            return attribute_of(operands[0], function.__name__)
        operands += [f"**{{{self.constant(key)}: {of_operand(value)}}}" for key, value in kwargs.items()]
        if type(function) is Method:
            return f"{attribute_of(operands[0], function.__name__)}({', '.join(operands[1:])})"
        return f"{self.constant(function)}({', '.join(operands)})"

    def _of_operand(self, source_of: Callable[[Any], str], value: Any) -> str:
        """Return the source of a call's operand. A list without one is the operation's own copy, and is made anew."""
        kind = type(value)
        if kind in (list, tuple) and not self.variable_of(value):
            return f"{kind.__name__}(({comma_separated(self._of_operand(source_of, item) for item in value)}))"
        return source_of(value)


def lazy_variable(number: int) -> str:
    """Return the variable in which a replay has the value of the lazy array with this number."""
    return f"s{number}"


def comma_separated(sources: Iterable[str]) -> str:
    """Join the sources with a comma after each, so that even one makes a tuple in parentheses."""
    return "".join([f"{source}, " for source in sources])


def is_identifier(name: str) -> bool:
    """Return whether the name can follow a dot in a replay's text, and mean there what `getattr` takes it for."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"


def attribute_of(owner: str, name: str) -> str:
    """Return the source of an attribute. A name that is no identifier is given as numbers, so it cannot be code."""
    return f"{owner}.{name}" if is_identifier(name) else f"getattr({owner}, bytes({tuple(name.encode())}).decode())"
