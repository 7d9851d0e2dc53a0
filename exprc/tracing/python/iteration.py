"""Iterates and unpacks. An iterator from here asks at each step whether a call is still being traced."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from exprc.array.protocol import active
from exprc.tracing import limits
from exprc.tracing.python import attributes, containers
from exprc.tracing.values.introspection import MISSING, type_name
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


STARRED = "*"


def current() -> Tracer | None:
    return cast("Tracer | None", active.get())


def iterate(tracer: Tracer | None, iterable: Any, pattern: Any = None) -> Iterator[Any]:
    """With a pattern, each item is unpacked as a loop's target would."""
    iterable = unwrap_computed(iterable)
    if tracer is None:
        items = _by_next(iter(to_real(iterable)))  # a generator that holds it may be resumed under a tracer
        return items if pattern is None else (unpack(current(), item, pattern) for item in items)
    steps = _steps(tracer, iterable)
    return steps if pattern is None else tracer.local_objects.add(unpack(current(), item, pattern) for item in steps)


def listed(tracer: Tracer, iterable: Any) -> list[Any]:
    """The call's own list of the items."""
    is_sequence = containers.base_of(tracer, iterable) in (list, tuple)
    return tracer.local_objects.add(
        containers.items_of(tracer, iterable) if is_sequence else list(iterate(tracer, iterable))
    )


def _steps(tracer: Tracer, iterable: Any) -> Iterator[Any]:
    kind = type(iterable)
    if iterable in tracer.local_objects and hasattr(kind, "__next__") and not _has_seen_next(tracer, iterable):
        return cast(Iterator[Any], iterable)
    if tracer.takes_for_array(iterable):
        if _has_rows(tracer, iterable):
            return tracer.local_objects.add(_by_index(iterable, itertools.count()))
    elif view := containers.dict_behind(tracer, iterable):
        return tracer.local_objects.add(_of_dict(view[0], containers.keys_of(tracer, view[0]), view[1]))
    elif (base := containers.base_of(tracer, iterable)) in (dict, set):
        return tracer.local_objects.add(_of_dict(iterable, containers.keys_of(tracer, iterable), "keys"))
    elif base in (list, deque):
        return tracer.local_objects.add(_by_index(iterable, itertools.count()))
    elif base is tuple or is_immutable(iterable):
        return tracer.local_objects.add(
            counted(iter(iterable if base is tuple else containers.as_key(tracer, iterable)))
        )
    elif method := attributes.special_method(tracer, iterable, "__iter__"):
        iterator = tracer.call(method, iterable)
        is_own_generator = type(iterator) is types.GeneratorType and iterator in tracer.local_objects
        return iterator if is_own_generator else tracer.local_objects.add(_by_next(iterator))
    return tracer.local_objects.add(
        _by_next(
            tracer.run_unseen(f"it iterates over a {attributes.type_of(tracer, iterable).__name__}", iter, iterable)
        )
    )


def _has_seen_next(tracer: Tracer, iterator: Any) -> Any:
    """Its `__next__`, if that is the user's code."""
    return type(iterator) is not np.ndindex and attributes.special_method(tracer, iterator, "__next__")


def counted(items: Iterator[Any]) -> Iterator[Any]:
    """Each item is a trip. Outside the tracer, each is real."""
    for item in items:
        if tracer := current():
            limits.count_iteration(tracer)
        yield item if current() else to_real(item)


def _by_index(sequence: Any, indices: Iterable[int]) -> Iterator[Any]:
    """Each item is read in its turn, because the loop may change the sequence."""
    first_length = None
    for index in indices:
        if tracer := current():
            limits.count_iteration(tracer)
        length = containers.length(tracer, sequence) if (tracer := current()) else len(to_real(sequence))
        first_length = length if first_length is None else first_length
        if length != first_length and issubclass(type(sequence), deque):
            raise RuntimeError("deque mutated during iteration")
        if index >= length:
            return
        yield containers.item(tracer, sequence, index) if tracer else to_real(to_real(sequence)[index])


def backwards(tracer: Tracer, sequence: Any) -> Any:
    """As `reversed`, or MISSING if that has to be a real call."""
    kind = type(sequence := unwrap_computed(sequence))
    if method := attributes.special_method(tracer, sequence, "__reversed__"):
        return tracer.call(method, sequence)
    if kind in (range, str):
        return iterate(tracer, sequence[::-1])
    base = containers.base_of(tracer, sequence)
    if view := (sequence, "keys") if base is dict else containers.dict_behind(tracer, sequence):
        return tracer.local_objects.add(_of_dict(view[0], containers.keys_of(tracer, view[0])[::-1], view[1]))
    if base in (list, tuple, deque) or (kind in (np.ndarray, LazyArray) and _has_rows(tracer, sequence)):
        return tracer.local_objects.add(_by_index(sequence, reversed(range(containers.length(tracer, sequence)))))
    return MISSING


def _has_rows(tracer: Tracer, array: Any) -> bool:
    return containers.has_known_shape(tracer, array) and tracer.attribute(array, "ndim") > 0


class Delegate:
    """For `yield from` an iterator that is unseen code. The generator around it may be resumed under a tracer."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Delegate:
        return self

    def __next__(self) -> Any:
        return self._call(next, self._iterator)

    def __getattr__(self, name: str) -> Any:
        """`send`, `throw` and `close`, if the iterator has them."""
        return functools.partial(self._call, getattr(self._iterator, name))

    def _call(self, function: Any, *args: Any) -> Any:
        if tracer := current():
            return tracer.run_unseen(f"it delegates to a {type(self._iterator).__name__}", function, *args)
        return function(*args)


def _of_dict(mapping: Any, keys: list[Any], view: str) -> Iterator[Any]:
    for key in counted(iter(keys)):
        tracer = current()
        if view == "keys":
            yield key
        else:
            value = containers.item(tracer, mapping, key) if tracer else to_real(mapping[key])
            yield value if view == "values" else (key, value)
            del value
        tracer = current()
        if len(mapping) != len(keys) or (tracer and tracer.effects.adds_to(mapping)):
            raise RuntimeError(f"{'Set' if isinstance(mapping, set) else 'dictionary'} changed size during iteration")


def _by_next(iterator: Any) -> Iterator[Any]:
    while (item := following(current(), iterator)) is not MISSING:
        yield item
        del item


def following(tracer: Tracer | None, iterator: Any) -> Any:
    """The iterator's next item, or MISSING."""
    if tracer:
        limits.count_iteration(tracer)
    if (tracer := current()) is None:
        return next(iterator, MISSING)
    if method := _has_seen_next(tracer, iterator):
        try:
            return tracer.call(method, iterator)
        except StopIteration:
            return MISSING
    if iterator in tracer.local_objects:
        return next(iterator, MISSING)
    return tracer.run_unseen(f"it takes from a {type(iterator).__name__}", next, iterator, MISSING)


def unpack(tracer: Tracer | None, value: Any, pattern: Any) -> Any:
    """The value as nested tuples that fit the pattern. The target with a star gets a list."""
    if pattern is None or pattern == STARRED:
        return value if tracer else to_real(value)
    if tracer is None and STARRED not in pattern and not any(pattern):
        return to_real(value)  # Python's own unpacking does the rest
    is_ready = type(value) is tuple and len(value) == len(pattern)
    if not (is_ready or tracer is None or tracer.takes_for_array(value) or _is_iterable(value)):
        raise TypeError(f"cannot unpack non-iterable {type_name(attributes.type_of(tracer, value))} object")
    items = iter(value) if is_ready else iterate(tracer, value)
    if STARRED in pattern:
        every, before = list(items), pattern.index(STARRED)
        if len(every) < len(pattern) - 1:
            raise ValueError(f"not enough values to unpack (expected at least {len(pattern) - 1}, got {len(every)})")
        end = len(every) - (len(pattern) - 1 - before)
        rest = (
            tracer.local_objects.add(every[before:end])
            if tracer and current()
            else [*to_real(tuple(every[before:end]))]
        )
        taken = [*every[:before], rest, *every[end:]]
    else:
        taken = list(itertools.islice(items, len(pattern) + 1))
        if len(taken) > len(pattern):
            is_counted = sys.version_info >= (3, 14) and type(value) in (tuple, list, dict)
            got = f", got {len(value)}" if is_counted else ""
            raise ValueError(f"too many values to unpack (expected {len(pattern)}{got})")
        if len(taken) < len(pattern):
            raise ValueError(f"not enough values to unpack (expected {len(pattern)}, got {len(taken)})")
    return tuple([in_its_turn(item, inner) for item, inner in zip(taken, pattern, strict=True)])


def in_its_turn(value: Any, pattern: Any) -> Any:
    """As `unpack`, but not before Python reaches that target, since a store to an earlier one may change the value."""
    return _Unpacking(value, pattern) if type(pattern) is tuple else unpack(current(), value, pattern)


class _Unpacking:
    def __init__(self, value: Any, pattern: tuple[Any, ...]) -> None:
        self._value, self._pattern = value, pattern

    def __iter__(self) -> Iterator[Any]:
        unpacked = unpack(current(), self._value, self._pattern)
        if not _is_iterable(unpacked):
            raise TypeError(f"cannot unpack non-iterable {type_name(type(unpacked))} object")
        return cast(Iterator[Any], iter(unpacked))


def _is_iterable(value: Any) -> bool:
    kind = type(to_real(value))
    return hasattr(kind, "__iter__") or (hasattr(kind, "__getitem__") and not issubclass(kind, np.generic))
