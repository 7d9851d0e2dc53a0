"""The objects that the running call has made. Only they may hold lazy arrays, and reading them needs no guard."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from exprc.array.expr import Expr
from exprc.tracing.values.introspection import cell_value, instance_dict, slot_value, slots_of
from exprc.tracing.values.proxies import BoundMethod, LazyArray, to_real, with_items

Made = TypeVar("Made")


def _references(table: dict[int, Any], key: int) -> int:
    return sys.getrefcount(table[key])


_UNUSED = _references({0: []}, 0)  # of an object that only the table holds


class LocalObjects:
    def __init__(self) -> None:
        # Lists and dicts take no weak reference. Each is dropped once nothing else holds it.
        self._objects: dict[int, Any] = {}
        self._weak: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: list[types.FunctionType] = []
        self.is_closed = False  # the call has turned plain, perhaps in the middle of an operation

    def __contains__(self, value: object) -> bool:
        return id(value) in self._objects or id(value) in self._weak

    def add(self, value: Made) -> Made:
        if self.is_closed:
            make_contents_real(value)
            return value
        is_weak = type(value) in (types.FunctionType, types.GeneratorType)
        (self._weak if is_weak else self._objects)[id(value)] = value
        return value

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._objects.values(), *self._weak.values()])

    def rebuilt(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """A new list or tuple of the same kind with each item converted. Anything else is given back as it is."""
        if type(value) is list:
            return self.add([*map(convert, value)])
        return with_items(value, [*map(convert, value)]) if isinstance(value, tuple) else value

    def drop_unused(self) -> None:
        """Free the lazy arrays that only a dead container held, so that they are not computed."""
        has_dropped = True
        while has_dropped:
            has_dropped = False
            for key in reversed(list(self._objects)):
                if _references(self._objects, key) == _UNUSED:
                    del self._objects[key]
                    has_dropped = True

    def keep(self, function: types.FunctionType) -> None:
        """The variables in its closure may be read after the call, so their arrays must be made real."""
        self._kept.append(self.add(function))

    def close_generators(self) -> None:
        """Run their `finally` blocks now, while a call that must change nothing still holds their stores back."""
        for value in self:
            if type(value) is types.GeneratorType:
                with contextlib.suppress(BaseException):
                    value.close()

    def make_real(self) -> None:
        for value in self:
            make_contents_real(value)

    def release(self) -> None:
        """Unseen code may keep any container, so from now on each counts as outside state. Iterators stay hooked."""
        self._objects = {key: value for key, value in self._objects.items() if hasattr(type(value), "__next__")}

    def is_reached_through(self, value: Any) -> bool:
        """Whether the value is one of these objects, or a tuple that holds one."""
        return any(map(self.is_reached_through, tuple.__iter__(value))) if isinstance(value, tuple) else value in self

    def arrays_in(self, values: Iterable[Any]) -> list[Any]:
        """The lazy arrays and the expressions that code can reach through these values."""
        found, pending, seen = [], list(values), set()
        while pending:
            value = pending.pop()
            kind = type(value)
            if (kind is LazyArray and value._value is None) or issubclass(kind, Expr):
                found.append(value)
            elif kind is BoundMethod or kind is types.MethodType:
                pending.append(value.owner if kind is BoundMethod else value.__self__)
            elif kind is slice:
                pending += value.start, value.stop, value.step
            elif issubclass(kind, tuple):
                pending += tuple.__iter__(value)
            elif value in self and id(value) not in seen:
                seen.add(id(value))
                pending += _contents(value)
        return found


def _contents(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from map(cell_value, value.__closure__ or ())
        yield from (value.__defaults__, *(value.__kwdefaults__ or {}).values())
    elif kind is functools.partial:
        yield from (value.func, value.args, *value.keywords.values())
    elif issubclass(kind, dict):
        yield from dict.values(value)
    elif issubclass(kind, list | deque):
        yield from (list if issubclass(kind, list) else deque).__iter__(value)
    yield from instance_dict(value).values()
    yield from (slot_value(slot, value) for slot in slots_of(kind))


def make_contents_real(value: Any) -> None:
    """Replace the stand-ins that the object itself holds."""
    kind = type(value)
    if kind is types.FunctionType:
        for cell in value.__closure__ or ():
            if (new := to_real(old := cell_value(cell))) is not old:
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
        for number, old in enumerate(list(base.__iter__(value))):
            if (new := to_real(old)) is not old:
                base.__setitem__(value, number, new)
    if kind is not list and kind is not dict:
        _make_values_real(instance_dict(value))
        for slot in slots_of(kind):
            if (new := to_real(old := slot_value(slot, value))) is not old:
                slot.__set__(value, new)


def _make_values_real(mapping: dict[Any, Any]) -> None:
    for key, old in list(dict.items(mapping)):
        if (new := to_real(old)) is not old:
            dict.__setitem__(mapping, key, new)
