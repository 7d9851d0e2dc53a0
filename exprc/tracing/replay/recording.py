"""What a replay must check and do, written as lines of Python while the call runs.

Each value from outside has a variable, which a line reads from its source, such as `v3 = v0.weight`. An object that has
neither such a variable nor was made by the call cannot be guarded, and ends the recording.
"""

from __future__ import annotations

import enum
import itertools
import operator
import re
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.numbers import TracedNumber
from exprc.engines.tensor import Tensor
from exprc.tracing import costs
from exprc.tracing.effects import DeferredStore, Namespace
from exprc.tracing.replay.guards import MAX_TEXT, layout_of
from exprc.tracing.replay.sources import Unrecordable, attribute_of, is_identifier
from exprc.tracing.values.introspection import MISSING, calls_python, instance_dict, is_heap_type, slot_value, slots_of
from exprc.tracing.values.proxies import LazyArray, LongList, Method, Property, ReplayConstant, is_immutable, with_items

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_OPENED = 1024  # items of a tuple, each of which gets a guard
MAX_WATCHED = 1024  # integers whose last value a function remembers
_STEP_VARIABLE = re.compile(r"(?<![\w.])[rs]\d+\b")  # the variables of guards start with other letters
_OPERATORS: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.getitem: "{}[{}]",
    operator.setitem: "{}[{}] = {}",
}


class Risk(enum.Enum):
    """What a step means for giving up, which a replay can do only while it has changed nothing."""

    NONE = enum.auto()
    MAY_FAIL = enum.auto()
    DRAWS = enum.auto()  # which can be undone
    WRITES = enum.auto()
    FAILS_OR_WRITES = enum.auto()  # a failure comes before its first write


FAILING = (Risk.MAY_FAIL, Risk.FAILS_OR_WRITES)  # a replay gives up where such a step fails


class ReplayStep(NamedTuple):
    text: str
    risk: Risk = Risk.NONE
    check: str = ""  # what must hold after it
    generator: str = ""  # that it draws from
    error: str = ""  # for a program: the function that makes an exception of its status


class Outside(NamedTuple):
    """An array or a tensor from outside."""

    array: Any
    layout: tuple[Any, ...]


class Recording:
    def __init__(self, tracer: Tracer, integers: dict[str, Any]) -> None:
        """`integers` has the value that each source had in earlier recordings, or None if that has varied."""
        self._tracer, self._integers = tracer, integers
        self.guards: list[tuple[str, str]] = []  # a variable and its source, or "" and a condition
        self.steps: list[ReplayStep] = []
        self.ending: list[str] = []  # builds the results, and makes the stores
        self.constants: dict[str, Any] = {}
        self.arrays: dict[str, Outside] = {}
        self.distinct_spaces: dict[int, str] = {}  # by the identity of each, its source
        self.written: list[Any] = []
        self.checked: set[str] = set()  # the arrays that the first step, a program, checks for itself
        self.readers = 0  # the steps that read arrays' elements
        self._numbers = itertools.count()
        self._constant_names: dict[int, str] = {}
        self._conditions: set[str] = set()
        self._read: dict[str, Any] = {}  # what the code was given for each source
        self._known: dict[int, tuple[str, Callable[[], Any]]] = {}
        self._pinned: set[int] = set()
        # By the identity of each tuple that was rebuilt around traced numbers: the original, and that tuple.
        self.originals: dict[int, tuple[Any, Any]] = {}

    # Naming

    def variable(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool or (type(value) is int and 0 <= value < 1 << 63):
            return repr(value)
        if id(value) not in self._constant_names:
            self.constants[name := f"c{len(self.constants)}"] = value
            self._constant_names[id(value)] = name
        return self._constant_names[id(value)]

    def remember(self, value: Any, name: str) -> None:
        """An array is held weakly, so that a long call does not keep all that it has made."""
        self._known[id(value)] = name, weakref.ref(value) if type(value) in (np.ndarray, Tensor) else lambda: value

    def known(self, value: Any) -> str | None:
        name, held = self._known.get(id(value), (None, None))
        return name if held and held() is value else None

    def is_outside(self, value: Any) -> bool:
        name = self.known(value)
        return name is not None and not step_variables(name)

    def name(self, value: Any) -> str:
        """An expression for the value. A class is held weakly, because it may hold arrays."""
        kind = type(value)
        if kind is TracedNumber:
            return str(value._name)
        if kind is ReplayConstant:
            return self.constant(value.value)
        if kind is LongList:
            return self.name(value.items)
        if kind is LazyArray:
            return f"s{value._number}" if value._value is None else self.name(value._value)
        if name := self.known(value):
            return name
        if kind is tuple:
            return f"({''.join(f'{self.name(item)}, ' for item in value)})"
        if kind is slice:
            return f"slice{self.name((value.start, value.stop, value.step))}"
        if is_immutable(value) or value is MISSING:
            return self.constant(value)
        if issubclass(kind, type):
            self.guards.append((name := self.variable("k"), f"{self.constant(weakref.ref(value))}()"))
            self.remember(value, name)
            return name
        raise Unrecordable(f"it uses a {kind.__name__} that exprc cannot follow from call to call")

    def operand(self, value: Any) -> str:
        """As `name`, for an operand whose lists and dicts are the operation's own copies."""
        kind = type(value)
        if kind in (list, tuple) and not self.known(value):
            return f"{kind.__name__}(({''.join(f'{self.operand(item)}, ' for item in value)}))"
        return self.name(value)

    def call(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> str:
        """The text of a call. Nothing that a user wrote is in it but names that are identifiers."""
        names = [*map(self.operand, args)]
        if function in _OPERATORS:
            return _OPERATORS[function].format(*names)
        if type(function) is Property:
            return attribute_of(names[0], function.__name__)
        names += [f"**{{{self.constant(key)}: {self.operand(value)}}}" for key, value in kwargs.items()]
        if type(function) is Method:
            return f"{attribute_of(names[0], function.__name__)}({', '.join(names[1:])})"
        return f"{self.constant(function)}({', '.join(names)})"

    # Guards

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            _check_is_about_outside(condition)
            self._conditions.add(condition)
            self.guards.append(("", condition))

    def read(self, value: Any, source: str) -> Any:
        """Guard a value that comes from outside, and give what the code sees for it."""
        if source not in self._read:
            _check_is_about_outside(source)
            self.guards.append((name := self.variable("v"), source))
            self._read[source] = self._guarded(value, name, source)
        return self._read[source]

    def _guarded(self, value: Any, name: str, source: str) -> Any:
        kind = type(value)
        if value is None or kind is bool or value is MISSING:
            self.require(f"{name} is {self.constant(value)}")
            return value
        if issubclass(kind, type):
            self.require(f"{name} is {self.name(value)}")
            return value
        if earlier := self.known(value):
            self.require(f"{name} is {earlier}")
            return value
        if kind is np.ndarray or kind is Tensor:
            self.arrays[name] = Outside(value, layout_of(value))
        if kind is np.ufunc and calls_python(value):
            raise Unrecordable("it uses a ufunc that calls Python")
        if kind in (str, bytes) and len(value) > MAX_TEXT:
            raise Unrecordable(f"it reads a {kind.__name__} of over {MAX_TEXT} items, which a guard would keep alive")
        if kind in _CALLED:
            self.require(f"{name} is {self.constant(value)}")
            self._pinned.add(id(value))
        elif kind is not np.ndarray:  # whose layout is checked together with its type
            self.require(f"type({name}) is {self.name(kind)}")
        if issubclass(kind, tuple):
            return self._opened(value, name)
        if not is_immutable(value):
            self.remember(value, name)
        elif isinstance(value, float | np.floating) or self._varies(value, source):
            return TracedNumber(self._tracer.tape, name, value, is_data=False)
        else:
            self.require(self.same_as(name, value))
        return value

    def read_globals(self, function: types.FunctionType) -> None:
        """They need no guard if the function is the very one that was jitted, since they cannot be replaced."""
        name, names = self.name(function), function.__globals__
        if name not in self.constants:
            self.read(names, f"{name}.__globals__")
        elif not self.known(names):
            self.remember(names, self.constant(names))

    def _varies(self, value: Any, source: str) -> bool:
        """An integer is taken for a constant, as a shape or an axis is, until it is seen with a second value."""
        if not _is_integer(value) or len(self._integers) >= MAX_WATCHED:
            return False
        if self._integers.setdefault(source, value) != value:
            self._integers[source] = None
        return self._integers[source] is None

    def same_as(self, name: str, value: Any) -> str:
        """The condition that a variable of the right type has this plain value."""
        if type(value) in (str, bytes, np.bool_) or _is_integer(value):
            return f"{name} == {self.constant(value)}"
        if isinstance(value, np.dtype | np.finfo):
            return f"{name} is {self.constant(value)} or repr({name}) == {self.constant(repr(value))}"
        if isinstance(value, np.generic):
            return (
                f"{name}.dtype == {self.constant(value.dtype)} and {name}.tobytes() == {self.constant(value.tobytes())}"
            )
        return f"repr({name}) == {self.constant(repr(value))}"  # which tells 0.0 from -0.0, and NaN from nothing

    def _opened(self, value: tuple[Any, ...], name: str) -> Any:
        items = [*tuple.__iter__(value)]
        if len(items) > MAX_OPENED:
            raise Unrecordable(f"it reads a tuple of over {MAX_OPENED} items")
        if hasattr(type(value), "n_sequence_fields"):  # a record from C code, whose fields are not all among its items
            if not is_immutable(tuple(items)):
                raise Unrecordable(f"it reads a {type(value).__name__}")
            self.require(f"{name} is {self.constant(value)}")
            self.remember(value, name)
            return value
        whole = name if type(value) is tuple else f"(*tuple.__iter__({name}),)"
        self.require(f"len({whole}) == {len(items)}")
        seen = [self.read(item, f"{whole}[{number}]") for number, item in enumerate(items)]
        if not all(map(operator.is_, seen, items)):
            original, value = value, with_items(value, seen)
            self.originals[id(value)] = original, value
        elif is_immutable(value):  # the same object may be a constant of the code as well
            return value
        self.remember(value, name)
        return value

    def pin(self, function: Any) -> None:
        """Require the very function that was called, if it came from outside."""
        if id(function) not in self._pinned and (name := self.known(function)):
            self._pinned.add(id(function))
            self.require(f"{name} is {self.constant(function)}")

    def keep_apart(self, spaces: Iterable[Namespace]) -> None:
        """Require that those which are distinct objects now stay so, and that those which are one stay one."""
        for space in spaces:
            source = space.path.format(self.name(space.owner))
            if (first := self.distinct_spaces.setdefault(id(space.holder), source)) != source:
                self.require(f"{source} is {first}")

    # Steps

    def add(self, step: ReplayStep) -> None:
        if step.risk is Risk.MAY_FAIL or step.check:
            self.check_can_give_up()
        self.steps.append(step)

    def note_write(self, array: Any) -> None:
        self.written.append(array)

    def check_can_give_up(self) -> None:
        if self.written:
            raise Unrecordable("it does something that can fail after it has written to an array")

    def made(self, value: Any, name: str) -> Any:
        """What the code sees for a step's result."""
        if isinstance(value, int | float | np.number | np.bool_) and is_immutable(value) and type(value) is not bool:
            return TracedNumber(self._tracer.tape, name, value, is_data=True)
        self.remember(value, name)
        return value

    # The ending

    def built(self, value: Any, within: tuple[int, ...] = ()) -> str:
        """An expression for a result or a stored value. Each object that the call has made is made again."""
        kind = type(value)
        if self.known(value) or not (issubclass(kind, tuple) or value in self._tracer.own):
            return self.name(value)
        if id(value) in within or not _is_data(kind) or (issubclass(kind, tuple) and instance_dict(value)):
            raise Unrecordable(f"it gives out a {kind.__name__} that it has made")

        def listed(items: Iterable[Any]) -> str:
            return "".join(f"{self.built(item, (*within, id(value)))}, " for item in items)

        name, lines = self.variable("o"), []
        if issubclass(kind, tuple):
            items = f"({listed(tuple.__iter__(value))})"
            made = items if kind is tuple else f"tuple.__new__({self.name(kind)}, {items})"
        elif kind is list or kind is set:
            made = f"[{listed(value)}]" if kind is list else f"set([{listed(value)}])"
        elif issubclass(kind, dict):
            made = f"{self.name(kind)}([{listed(value.items())}])"
        else:
            made = f"{self.name(kind)}()" if kind is types.SimpleNamespace else f"object.__new__({self.name(kind)})"
            slots = [(slot.__name__, slot_value(slot, value)) for slot in slots_of(kind)]
            lines += [f"object.__setattr__({name}, {listed(pair)})" for pair in slots if pair[1] is not MISSING]
            lines += [f"{name}.__dict__.update([{listed(x.items())}])" for x in [instance_dict(value)] if x]
        self.ending += [f"{name} = {made}", *lines]
        self.remember(value, name)
        return name

    def store(self, store: DeferredStore) -> None:
        *place, value = store.operands
        names = [*map(self.name, place)]
        assigned = f"= {self.built(value)}" if store.increment is None else f"+= {self.name(store.increment)}"
        if store.function is setattr and is_identifier(place[1]):
            self.ending.append(f"{names[0]}.{place[1]} {assigned}")
        elif store.function is operator.setitem:
            self.ending.append(f"{names[0]}[{names[1]}] {assigned}")
        else:
            self.ending.append(f"{self.constant(store.function)}({', '.join(names)}, {self.built(value)})")

    def cost(self) -> int:
        """What a replay spends outside its steps, in the unit of `costs`."""
        return costs.GUARD * len(self.guards) + costs.STORE * (len(self.ending) + len(self.distinct_spaces))


_CALLED = (np.ufunc, type(np.sum))  # callables that hold nothing of the user's, and are guarded by identity at once


def _is_integer(value: Any) -> bool:
    """NumPy derives `timedelta64` from its integers."""
    return type(value) is not np.timedelta64 and isinstance(value, int | np.integer)


def _check_is_about_outside(text: str) -> None:
    """Guards come before all steps."""
    if step_variables(text):
        raise Unrecordable("it looks into an object that a host step has made")


def step_variables(text: str) -> list[str]:
    return _STEP_VARIABLE.findall(text)


def _is_data(kind: type) -> bool:
    """Whether an object of this class is no more than its items or its attributes."""
    if issubclass(kind, tuple) or kind in (list, set, dict, types.SimpleNamespace) or kind.__name__ == "OrderedDict":
        return not is_heap_type(kind) or issubclass(kind, tuple)
    return not issubclass(kind, deque) and all(is_heap_type(base) or base is object for base in kind.__mro__)
