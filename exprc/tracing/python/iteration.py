"""Iterates over values and unpacks them, for loops, comprehensions and assignments.

An iterator from here may outlive the tracing: the call may turn plain, or a generator may be resumed after it has
ended. So each step asks anew whether a call is being traced, and gives real values if none is. The iterators let go of
each item as soon as they can, because a lazy array that is kept alive must be computed and stored.

A *pattern* is the shape of an assignment's target: None for a single target, `STARRED` for one with a star, and a tuple
of patterns for a tuple or a list of targets.
"""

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
from exprc.tracing.python import classes, containers
from exprc.tracing.python.containers import DictView
from exprc.tracing.values.introspection import MISSING, type_name
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

STARRED = "*"


def current() -> Tracer | None:
    """Return the tracer of the running call, or None if its code is not being traced at present."""
    return cast("Tracer | None", active.get())


def iterate(tracer: Tracer | None, iterable: Any, pattern: Any = None) -> Iterator[Any]:
    """Do what `iter` does. With a pattern, each item is unpacked as a loop's target would."""
    iterable = unwrap_computed(iterable)
    if tracer is None:
        items = _by_next(iter(to_real(iterable)))  # A generator that holds it may be resumed under a tracer.
        return items if pattern is None else (unpack(current(), item, pattern) for item in items)
    items = _traced_iterator(tracer, iterable)
    return items if pattern is None else tracer.local_objects.add(unpack(current(), item, pattern) for item in items)


def listed(tracer: Tracer, iterable: Any) -> list[Any]:
    """Return a local list of the items."""
    is_sequence = containers.base_of(tracer, iterable) in (list, tuple)
    items = containers.items_of(tracer, iterable) if is_sequence else list(iterate(tracer, iterable))
    return tracer.local_objects.add(items)


def iterate_backwards(tracer: Tracer, sequence: Any) -> Any:
    """Do what `reversed` does, or return MISSING if that has to be unseen code."""
    sequence = unwrap_computed(sequence)
    kind = type(sequence)
    if method := classes.special_method(tracer, sequence, "__reversed__"):
        return tracer.call(method, sequence)
    if kind in (range, str):
        return iterate(tracer, sequence[::-1])
    base = containers.base_of(tracer, sequence)
    view = DictView(sequence, "keys") if base is dict else containers.as_dict_view(tracer, sequence)
    if view:
        return tracer.local_objects.add(_by_key(view, containers.keys_of(tracer, view.mapping)[::-1]))
    if base in (list, tuple, deque) or (kind in (np.ndarray, LazyArray) and _has_rows(tracer, sequence)):
        return tracer.local_objects.add(_by_index(sequence, reversed(range(containers.length(tracer, sequence)))))
    return MISSING


def next_item(tracer: Tracer | None, iterator: Any) -> Any:
    """Return the iterator's next item, or MISSING at its end."""
    if tracer:
        limits.count_iteration(tracer)
    tracer = current()  # The call may just have turned plain.
    if tracer is None:
        return next(iterator, MISSING)
    if method := _python_next(tracer, iterator):
        try:
            return tracer.call(method, iterator)
        except StopIteration:
            return MISSING
    if iterator in tracer.local_objects:
        return next(iterator, MISSING)
    return tracer.run_unseen(f"it takes from a {type(iterator).__name__}", next, iterator, MISSING)


def _traced_iterator(tracer: Tracer, iterable: Any) -> Iterator[Any]:
    as_local = tracer.local_objects.add
    is_local_iterator = iterable in tracer.local_objects and hasattr(type(iterable), "__next__")
    if is_local_iterator and not _python_next(tracer, iterable):
        return cast(Iterator[Any], iterable)
    if tracer.takes_for_array(iterable):
        if _has_rows(tracer, iterable):
            return as_local(_by_index(iterable, itertools.count()))
    elif view := containers.as_dict_view(tracer, iterable):
        return as_local(_by_key(view, containers.keys_of(tracer, view.mapping)))
    elif (base := containers.base_of(tracer, iterable)) in (dict, set):
        return as_local(_by_key(DictView(iterable, "keys"), containers.keys_of(tracer, iterable)))
    elif base in (list, deque):
        return as_local(_by_index(iterable, itertools.count()))
    elif base is tuple or is_immutable(iterable):
        return as_local(counted(iter(iterable if base is tuple else containers.as_key(tracer, iterable))))
    elif method := classes.special_method(tracer, iterable, "__iter__"):
        iterator = tracer.call(method, iterable)
        is_local_generator = type(iterator) is types.GeneratorType and iterator in tracer.local_objects
        return iterator if is_local_generator else as_local(_by_next(iterator))
    iterator = tracer.run_unseen(f"it iterates over a {classes.type_of(iterable).__name__}", iter, iterable)
    return as_local(_by_next(iterator))


def _python_next(tracer: Tracer, iterator: Any) -> Any:
    """Return the iterator's `__next__` if that is the user's code, and otherwise None."""
    return None if type(iterator) is np.ndindex else classes.special_method(tracer, iterator, "__next__")


def _has_rows(tracer: Tracer, array: Any) -> bool:
    return containers.has_known_shape(array) and tracer.attribute(array, "ndim") > 0


# The iterators


def counted(items: Iterator[Any]) -> Iterator[Any]:
    """Yield the items, and count each against the call's budget."""
    for item in items:
        if tracer := current():
            limits.count_iteration(tracer)
        yield item if current() else to_real(item)


def _by_index(sequence: Any, indices: Iterable[int]) -> Iterator[Any]:
    """Read each item only in its turn, because the loop may change the sequence."""
    first_length = None
    for index in indices:
        if tracer := current():
            limits.count_iteration(tracer)
        tracer = current()  # The call may just have turned plain.
        length = containers.length(tracer, sequence) if tracer else len(to_real(sequence))
        if first_length is None:
            first_length = length
        if length != first_length and issubclass(type(sequence), deque):
            raise RuntimeError("deque mutated during iteration")
        if index >= length:
            return
        yield containers.item(tracer, sequence, index) if tracer else to_real(to_real(sequence)[index])


def _by_key(view: DictView, keys: list[Any]) -> Iterator[Any]:
    """Iterate over a view of a dict with these keys, or over a set. Each value is read only in its turn."""
    mapping = view.mapping
    for key in counted(iter(keys)):
        tracer = current()
        if view.method == "keys":
            yield key
        else:
            value = containers.item(tracer, mapping, key) if tracer else to_real(mapping[key])
            yield value if view.method == "values" else (key, value)
            del value
        tracer = current()
        if len(mapping) != len(keys) or (tracer and tracer.effects.adds_to(mapping)):
            raise RuntimeError(f"{'Set' if isinstance(mapping, set) else 'dictionary'} changed size during iteration")


def _by_next(iterator: Any) -> Iterator[Any]:
    while (item := next_item(current(), iterator)) is not MISSING:
        yield item
        del item


class Delegate:
    """Wraps an iterator that is unseen code for `yield from`. The generator around it may be resumed under a tracer."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Delegate:
        return self

    def __next__(self) -> Any:
        return self._call(next, self._iterator)

    def __getattr__(self, name: str) -> Any:
        """Forward `send`, `throw` and `close`, if the iterator has them."""
        return functools.partial(self._call, getattr(self._iterator, name))

    def _call(self, function: Any, *args: Any) -> Any:
        if tracer := current():
            return tracer.run_unseen(f"it delegates to a {type(self._iterator).__name__}", function, *args)
        return function(*args)


# Unpacking


def unpack(tracer: Tracer | None, value: Any, pattern: Any) -> Any:
    """Return the value in a form that Python can unpack into the pattern. A target with a star gets a list."""
    if pattern is None or pattern == STARRED:
        return value if tracer else to_real(value)
    if tracer is None and not any(pattern):
        return to_real(value)  # The targets are all single, so Python's own unpacking does the rest.
    fits_already = type(value) is tuple and len(value) == len(pattern)
    if not (fits_already or tracer is None or tracer.takes_for_array(value) or _is_iterable(value)):
        raise TypeError(f"cannot unpack non-iterable {type_name(classes.type_of(value))} object")
    items = iter(value) if fits_already else iterate(tracer, value)
    taken = _take_around_star(tracer, items, pattern) if STARRED in pattern else _take(items, len(pattern), value)
    return tuple([unpack_in_turn(item, inner) for item, inner in zip(taken, pattern, strict=True)])


def _take(items: Iterator[Any], count: int, whole: Any) -> list[Any]:
    """Return so many items, or raise Python's own error if there are more or fewer."""
    taken = list(itertools.islice(items, count + 1))
    if len(taken) > count:
        tells_length = sys.version_info >= (3, 14) and type(whole) in (tuple, list, dict)
        got = f", got {len(whole)}" if tells_length else ""
        raise ValueError(f"too many values to unpack (expected {count}{got})")
    if len(taken) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(taken)})")
    return taken


def _take_around_star(tracer: Tracer | None, items: Iterator[Any], pattern: tuple[Any, ...]) -> list[Any]:
    """Return an item for each target, and for the one with a star a list of those that are left over."""
    values = list(items)
    least = len(pattern) - 1
    if len(values) < least:
        raise ValueError(f"not enough values to unpack (expected at least {least}, got {len(values)})")
    start = pattern.index(STARRED)
    end = start + len(values) - least
    rest = values[start:end]
    rest = tracer.local_objects.add(rest) if tracer and current() else [*map(to_real, rest)]
    return [*values[:start], rest, *values[end:]]


def unpack_in_turn(value: Any, pattern: Any) -> Any:
    """Do what `unpack` does once Python reaches that target, since a store to an earlier one may change the value."""
    return _LateUnpacking(value, pattern) if type(pattern) is tuple else unpack(current(), value, pattern)


class _LateUnpacking:
    def __init__(self, value: Any, pattern: tuple[Any, ...]) -> None:
        self._value = value
        self._pattern = pattern

    def __iter__(self) -> Iterator[Any]:
        unpacked = unpack(current(), self._value, self._pattern)
        if not _is_iterable(unpacked):
            raise TypeError(f"cannot unpack non-iterable {type_name(type(unpacked))} object")
        return cast(Iterator[Any], iter(unpacked))


def _is_iterable(value: Any) -> bool:
    kind = type(to_real(value))
    return hasattr(kind, "__iter__") or (hasattr(kind, "__getitem__") and not issubclass(kind, np.generic))
