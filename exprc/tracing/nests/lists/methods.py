"""Gives lists and deques their operators and methods. Those that need a loop are inlined from `library/`."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exprc.ir.serial.builder import literal
from exprc.tracing.nests import host, paths
from exprc.tracing.nests.arrays import indexing
from exprc.tracing.nests.library import lists, ordering
from exprc.tracing.nests.lists import storage
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_index, as_number
from exprc.tracing.nests.values import (
    NONE,
    Formula,
    List,
    Number,
    Outside,
    Slice,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    integer,
)

_OF_DEQUES = ("extend", "count", "clear")  # These methods are the same as a list's.


def get_item(nest: Nest, source: List, key: Value) -> Value:
    length = storage.length_of(nest, source)
    if not isinstance(key, Slice):
        return storage.item_at(nest, source, indexing.position(nest, as_index(nest, key), length))
    if source.kind is not list:
        raise Unsupported("it slices a deque")
    return nest.compute_by(lists.sliced, source, *map(integer, indexing.slice_of(nest, key, length)))


def set_item(nest: Nest, target: List, key: Value, value: Value, only_checks: bool) -> None:
    index = indexing.position(nest, as_index(nest, key), storage.length_of(nest, target))
    if not only_checks:
        storage.set_item(nest, target, index, storage.as_item(nest, value))


def operate(nest: Nest, name: str, first: Value, second: Value) -> Value | None:
    """Repeat or join lists, or return None for any other operation."""
    for items, times in ((first, second), (second, first)):
        if name == "Mult" and isinstance(items, Tuple) and items.kind is list and getattr(times, "kind", None) is int:
            return storage.repeated(nest, items.items, as_index(nest, times))
    are_lists = all(isinstance(each, List | Tuple) and each.kind is list for each in (first, second))
    if name == "Add" and are_lists and not (isinstance(first, Tuple) and isinstance(second, Tuple)):
        return nest.compute_by(lists.concatenated, *[storage.with_lists(nest, each) for each in (first, second)])
    return None


def with_python_position(nest: Nest, name: str, arguments: list[Value]) -> list[Value]:
    """Return a method's arguments with Python's integer for a position. One of NumPy's would overflow in `library/`."""
    if name not in ("pop", "insert") or not arguments:
        return arguments
    return [paths.for_each_type(nest, lambda position: integer(as_index(nest, position)), arguments[0]), *arguments[1:]]


def call_method(nest: Nest, owner: List, name: str, arguments: Sequence[Value]) -> Value | None:
    """Return the result of a method that takes no loop, or None for any other."""
    position = [*map(constant_of, arguments)]
    if name == "append" and len(arguments) == 1:
        storage.append(nest, owner, storage.as_item(nest, arguments[0]))
        return NONE
    if (name, position) == ("pop", []) or (owner.kind is list and (name, position) == ("pop", [-1])):
        return storage.pop(nest, owner, is_first=False)
    if (name, position) == (("pop", [0]) if owner.kind is list else ("popleft", [])):
        return storage.pop(nest, owner, is_first=True)
    return None


def sort(nest: Nest, owner: List, keywords: Mapping[str, Value]) -> Value:
    nest.act_by(ordering.replace_all, owner, nest.compute_by(ordering.in_order, owner, **keywords))
    return NONE


def written_method(owner: List, name: str) -> Any:
    if name not in lists.METHODS or (owner.kind is not list and name not in _OF_DEQUES):
        raise Unsupported(f"it calls `{name}` of a {owner.kind.__name__}")
    return lists.METHODS[name]


def append_outside(nest: Nest, owner: Outside, item: Value) -> Value:
    """Have the host append to a list from outside, which the nest must not read."""
    nest.outside.appended.add(owner.read)
    host.act(nest, list.append, [owner, item])
    return NONE


def add_to_new(nest: Nest, target: List, item: Value) -> None:
    """Append to the list that a comprehension is making, which nothing else can see yet."""
    with nest.without_effects():
        storage.append(nest, target, storage.as_item(nest, item))


def new_deque(nest: Nest, items: Value | None = None, /) -> Value:
    if items is not None and not isinstance(items, Tuple):
        raise Unsupported("it makes a deque of items that are not written out")
    return storage.of_items(nest, items.items if items else (), deque)


def as_formula(nest: Nest, source: List) -> Formula:
    """Return the array that NumPy would make of a list of numbers of one kind."""
    form = source.type.shared.item
    if not isinstance(form, Number):
        raise Unsupported("it makes an array of a list whose items are not numbers of one type")
    length, kind = storage.length_of(nest, source), np.dtype(form.kind).type
    if kind is not np.float64:  # That is the dtype of an empty one.
        nest.check(nest.code("greater", length, literal(0)))
    nest.origins_read += storage.item_origins(nest, source)
    return Formula(
        kind, (length,), lambda index: Number(kind, as_number(storage.item_at(nest, source, index[0])).parts)
    )
