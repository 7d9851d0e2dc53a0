"""Python state within a function's reach that tracing does not stand in for. A plan must not outlive its meaning."""

import collections
import functools
import itertools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from exprc.dsl import captures, constants
from exprc.dsl.attributes import MACHINERY, MAX_ITEMS, MAX_SEARCHED, SAMPLED, Reads
from exprc.dsl.expr import Expr
from exprc.dsl.traced_float import TracedFloat, revealed
from exprc.engines import foreign
from exprc.errors import ArgumentError

_STATE = (int, float, np.generic, np.ndarray)
_ATOMS = (int, float, bool, str, types.NoneType, np.ndarray, np.ufunc, types.BuiltinFunctionType)


class Surroundings:
    """Made before a trace, to compare with afterwards."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self._roots = [function, *arguments]
        self.found = list(_reachable(self._roots))
        functions = [x for x in self.found if type(x) is types.FunctionType]
        self.names = set[str]().union(*[captures.names_in(x.__code__).every for x in functions])
        home = str(getattr(function, "__module__", "")).partition(".")[0]
        self._is_users = functools.partial(_is_users, home=home)
        self._variables = {x: captures.variables(x) for x in functions if self._is_users(x)}
        self._lengths = [(x, len(x)) for x in self.found if isinstance(x, dict | list | set | collections.deque)]
        self._holders = [(x, dict(_items(x))) for x in self.found if type(x) in (dict, list) and len(x) <= MAX_ITEMS]
        given = set(map(id, arguments))
        arrays = [x for x in self.found if type(x) is np.ndarray and id(x) not in given]
        self._digests = [(x, captures.digest(x, SAMPLED)) for x in arrays]

    def watches(self, called: Container[Any], live: Container[int], inputs: list[Any]) -> Iterator[captures.Watch]:
        """For the variables of functions that tracing has not `called` itself, and for arrays that are not `live`.

        And for attributes and items. `inputs` are what the plan reads without a stand-in.
        """
        logs = {id(container) for container, length in self._lengths if len(container) != length}
        yield from Reads(self._roots, self._is_users, logs).watches(inputs)
        for function, variables in self._variables.items():
            for variable, value in variables.items():
                if not (function in called or callable(value) or isinstance(value, types.ModuleType)):
                    yield captures.reader(function, variable), value
                if isinstance(value, np.ndarray) and not (function in called and id(value) in live):
                    yield captures.of_contents(value)
                elif foreign.is_array_like(value) and not captures.is_library(type(value).__module__):
                    yield captures.of_foreign_contents(value)

    def named(self) -> tuple[list[Any], set[str]]:
        """As `found` and `names`, but only along the names in the function's code. That leaves out an `__init__`."""
        reads = Reads(self._roots, self._is_users, ())
        return [*reads.visited.values()], reads.names

    def settle(self) -> bool:
        """Takes expressions out of the user's objects. Gives whether the function changed a number or an array."""
        has_changed, has_leaked = any(captures.digest(x, SAMPLED) != before for x, before in self._digests), False
        for holder, before in self._holders:
            for key, value in _items(holder):
                if value is before.get(key) or hasattr(type(value), "_tensor"):
                    continue
                has_changed |= (is_state := isinstance(before.get(key), _STATE))
                if type(value) is TracedFloat:
                    holder[key] = revealed(value)
                elif isinstance(value, Expr) and constants.is_constant(value._node):
                    holder[key] = np.array(value)
                elif isinstance(value, Expr) and is_state:
                    holder[key], has_leaked = before[key], True
        if has_leaked:
            raise ArgumentError(
                "traced-value",
                "a jitted function cannot keep its state in an attribute or an item. "
                "Pass the array in and write `x[...] = value`, or return the new value.",
            )
        return has_changed


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if type(holder) is dict else enumerate(holder))


def _is_users(function: types.FunctionType, home: str) -> bool:
    is_installed = "-packages" in function.__code__.co_filename and str(function.__module__).partition(".")[0] != home
    return not (is_installed or captures.is_library(function.__module__))


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Breadth first, through containers, attributes and the variables of the user's own code."""
    queue, seen = list(roots), set()
    for value in itertools.islice(queue, MAX_SEARCHED):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            queue += itertools.islice(_neighbours(value), MAX_ITEMS)


def _neighbours(value: Any) -> Iterable[Any]:
    if (kind := type(value)) in _ATOMS:
        return ()
    if kind is types.FunctionType:
        if captures.is_library(value.__module__) and not value.__closure__:
            return ()
        return [*captures.variables(value).values(), *(value.__defaults__ or ())]
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if issubclass(kind, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    if issubclass(kind, types.ModuleType | type):
        is_own = not captures.is_library(value.__module__ if issubclass(kind, type) else value.__name__)
        return [*vars(value).values(), *getattr(value, "__bases__", ())] if is_own else ()
    if issubclass(kind, Expr) or kind.__module__.startswith(MACHINERY):
        return [getattr(value, "__wrapped__", None)]
    try:
        return [object.__getattribute__(value, "__dict__"), kind]
    except AttributeError:
        return [getattr(value, x, None) for x in getattr(kind, "__slots__", ())]
