"""Writes a replay's *ending*: the lines after its steps, which make the deferred stores and build the result.

A local object that the call returns or stores must be a new one on each call, so the ending builds it again.
"""

from __future__ import annotations

import operator
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from exprc.tracing.effects import DeferredStore
from exprc.tracing.replay.sources import Sources, Unrecordable, comma_separated, is_identifier
from exprc.tracing.values.introspection import MISSING, instance_dict, is_heap_type, slot_value, slots_of
from exprc.tracing.values.local_objects import LocalObjects


class Ending:
    """The last lines of one recording."""

    def __init__(self, sources: Sources, local_objects: LocalObjects) -> None:
        self._sources = sources
        self._local_objects = local_objects
        self.lines: list[str] = []

    def add_store(self, store: DeferredStore) -> None:
        *target, value = store.operands
        operands = [*map(self._sources.of, target)]
        if store.increment is None:
            assignment = f"= {self.reconstruct(value)}"
        else:
            assignment = f"+= {self._sources.of(store.increment)}"
        if store.function is setattr and is_identifier(target[1]):
            line = f"{operands[0]}.{target[1]} {assignment}"
        elif store.function is operator.setitem:
            line = f"{operands[0]}[{operands[1]}] {assignment}"
        else:
            line = f"{self._sources.constant(store.function)}({', '.join(operands)}, {self.reconstruct(value)})"
        self.lines.append(line)

    def add_call(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        self.lines.append(self._sources.call(function, args, kwargs))

    def reconstruct(self, value: Any, enclosing: tuple[int, ...] = ()) -> str:
        """Return a source for a result or a stored value, after adding the lines that build it if it is local.

        `enclosing` has the identities of the objects that are being built around it. A cycle cannot be built.
        """
        sources, kind = self._sources, type(value)
        is_tuple = issubclass(kind, tuple)
        if sources.variable_of(value) or not (is_tuple or value in self._local_objects):
            return sources.of_any_shape(value)
        if id(value) in enclosing or not _is_plain_data(kind) or (is_tuple and instance_dict(value)):
            raise Unrecordable(f"it gives out a {kind.__name__} that it has made")

        def listed(items: Iterable[Any]) -> str:
            return comma_separated([self.reconstruct(item, (*enclosing, id(value))) for item in items])

        variable, attribute_lines = sources.new_variable("o"), []
        if is_tuple:
            items = f"({listed(tuple.__iter__(value))})"
            new = items if kind is tuple else f"tuple.__new__({sources.of(kind)}, {items})"
        elif kind is list:
            new = f"[{listed(value)}]"
        elif kind is set:
            new = f"set([{listed(value)}])"
        elif issubclass(kind, dict):
            new = f"{sources.of(kind)}([{listed(value.items())}])"
        else:
            new = f"{sources.of(kind)}()" if kind is types.SimpleNamespace else f"object.__new__({sources.of(kind)})"
            for slot in slots_of(kind):
                if (content := slot_value(slot, value)) is not MISSING:
                    attribute_lines.append(f"object.__setattr__({variable}, {listed((slot.__name__, content))})")
            if attributes := instance_dict(value):
                attribute_lines.append(f"{variable}.__dict__.update([{listed(attributes.items())}])")
        self.lines += [f"{variable} = {new}", *attribute_lines]
        sources.remember(value, variable)
        return variable


def _is_plain_data(kind: type) -> bool:
    """Return whether an object of this class is no more than its items or its attributes."""
    if issubclass(kind, tuple):
        return True
    if kind in (list, set, dict, types.SimpleNamespace) or kind.__name__ == "OrderedDict":
        return not is_heap_type(kind)
    return not issubclass(kind, deque) and all(is_heap_type(base) or base is object for base in kind.__mro__)
