"""Tracks the *local* objects: the lists, dicts, instances, closures and iterators that the running call has made.

No other code can reach a local object. So reading one needs no guard, a store to one is made at once, and one may hold
proxies such as lazy arrays, which no outside object ever does. Before other code could see the local objects, each
proxy in them is replaced by its real value.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from exprc.array.expr import Expr
from exprc.tracing.values.introspection import cell_value, instance_dict, slot_value, slots_of
from exprc.tracing.values.proxies import BoundMethod, LazyArray, to_real, with_items

Local = TypeVar("Local")

_PLAIN_KINDS = frozenset((bool, int, float, complex, str, list, types.NoneType, np.ndarray, *np.sctypeDict.values()))


def _reference_count(table: dict[int, Any], key: int) -> int:
    return sys.getrefcount(table[key])


# This is the count of an object that only the table holds. It is measured, so that it fits any version of Python.
_UNUSED = _reference_count({0: []}, 0)


class LocalObjects:
    """The set of objects that one call has made, by identity."""

    def __init__(self) -> None:
        # Lists and dicts take no weak reference, so they are held here until `drop_unused` finds nothing else does.
        self._objects: dict[int, Any] = {}
        self._weak: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept_functions: list[types.FunctionType] = []
        # The set takes no more objects once the call has turned plain, perhaps in the middle of an operation.
        self.is_closed = False

    def __contains__(self, value: object) -> bool:
        return id(value) in self._objects or id(value) in self._weak

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._objects.values(), *self._weak.values()])

    def add(self, value: Local) -> Local:
        """Note that the call has just made the object, and return it."""
        if self.is_closed:
            make_contents_real(value)
        elif type(value) in (types.FunctionType, types.GeneratorType):
            self._weak[id(value)] = value
        else:
            self._objects[id(value)] = value
        return value

    def keep(self, function: types.FunctionType) -> None:
        """Add a function and keep it alive, so that the arrays in its closure are made real for use after the call."""
        self._kept_functions.append(self.add(function))

    def rebuilt(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Return a new list or tuple of the same class with each item converted, and anything else as it is."""
        if type(value) is list:
            return self.add([*map(convert, value)])
        return with_items(value, [*map(convert, value)]) if isinstance(value, tuple) else value

    def drop_unused(self) -> None:
        """Free the objects that the function no longer holds, so that their lazy arrays die and are not computed."""
        has_dropped = True
        while has_dropped:
            has_dropped = False
            for key in reversed(list(self._objects)):
                if _reference_count(self._objects, key) == _UNUSED:
                    del self._objects[key]
                    has_dropped = True

    def close_generators(self) -> None:
        """Run the generators' `finally` blocks now, while a dry run still holds their stores back."""
        for value in self:
            if type(value) is types.GeneratorType:
                with contextlib.suppress(BaseException):
                    value.close()

    def make_real(self) -> None:
        """Replace the proxies in every local object."""
        for value in self:
            make_contents_real(value)

    def release(self) -> None:
        """Treat the containers as outside state from now on, since unseen code may keep any. Iterators stay local."""
        self._objects = {key: value for key, value in self._objects.items() if hasattr(type(value), "__next__")}

    def is_reached_through(self, value: Any) -> bool:
        """Return whether the value is a local object, or a tuple that holds one."""
        if isinstance(value, tuple):
            return any(map(self.is_reached_through, tuple.__iter__(value)))
        return value in self

    def arrays_in(self, values: Iterable[Any]) -> list[Any]:
        """Return the uncomputed lazy arrays and the expressions that code can reach through these values."""
        reached = self._reached(values)
        return [x for x in reached if (type(x) is LazyArray and x._value is None) or issubclass(type(x), Expr)]

    def reach_an_iterator(self, values: Iterable[Any]) -> bool:
        """Return whether code can reach a local iterator through these values."""
        return any(value in self and hasattr(type(value), "__next__") for value in self._reached(values))

    def _reached(self, values: Iterable[Any]) -> Iterator[Any]:
        """Yield the values, and all that they hold as far as local objects lead."""
        stack, seen = list(values), set()
        while stack:
            yield (value := stack.pop())
            kind = type(value)
            if kind is BoundMethod:
                stack.append(value.owner)
            elif kind is types.MethodType or kind is types.BuiltinMethodType:
                stack.append(value.__self__)
            elif kind is slice:
                stack += value.start, value.stop, value.step
            elif issubclass(kind, tuple):
                stack += tuple.__iter__(value)
            elif value in self and id(value) not in seen and not issubclass(kind, Expr):
                seen.add(id(value))
                stack += _contents(value)


def _contents(value: Any) -> Iterator[Any]:
    """Yield what the object itself holds, without running a subclass's code."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from map(cell_value, value.__closure__ or ())
        yield from (value.__defaults__, *(value.__kwdefaults__ or {}).values())
    elif kind is functools.partial:
        yield from (value.func, value.args, *value.keywords.values())
    elif issubclass(kind, dict):
        yield from dict.values(value)
    elif issubclass(kind, list):
        yield from list.__iter__(value)
    elif issubclass(kind, deque):
        yield from deque.__iter__(value)
    yield from instance_dict(value).values()
    for slot in slots_of(kind):
        yield slot_value(slot, value)


def make_contents_real(value: Any) -> None:
    """Replace, in place, the proxies that the object itself holds. This visits the same places as `_contents`."""
    kind = type(value)
    if kind is types.FunctionType:
        for cell in value.__closure__ or ():
            old = cell_value(cell)
            if (new := to_real(old)) is not old:
                cell.cell_contents = new
        value.__defaults__ = to_real(value.__defaults__)
        _make_values_real(value.__kwdefaults__ or {})
    elif kind is functools.partial:
        _make_values_real(value.keywords)
        value.__setstate__((to_real(value.func), to_real(value.args), value.keywords, value.__dict__))
    elif issubclass(kind, dict):
        _make_values_real(value)
    elif issubclass(kind, list | deque):
        base: Any = list if issubclass(kind, list) else deque
        items = list(base.__iter__(value))
        for position, old in () if _are_plain(items) else enumerate(items):
            if (new := to_real(old)) is not old:
                base.__setitem__(value, position, new)
    if kind is not list and kind is not dict:
        _make_values_real(instance_dict(value))
        for slot in slots_of(kind):
            old = slot_value(slot, value)
            if (new := to_real(old)) is not old:
                slot.__set__(value, new)


def _are_plain(items: list[Any]) -> bool:
    """Return whether no item can be or hold a proxy. This takes far less time than a look at each one does."""
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return kinds <= _PLAIN_KINDS


def _make_values_real(mapping: dict[Any, Any]) -> None:
    for key, old in list(dict.items(mapping)):
        if (new := to_real(old)) is not old:
            dict.__setitem__(mapping, key, new)
