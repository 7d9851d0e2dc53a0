"""Iterates and unpacks. An iterator from here asks at each step whether a call is still being traced."""

from __future__ import annotations

import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from exprc.array.protocol import active
from exprc.tracing.python import attributes, containers
from exprc.tracing.syntax.expressions import STARRED
from exprc.tracing.values import MISSING, is_plain, real, settled

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def current() -> Tracer | None:
    return cast("Tracer | None", active.get())


def iterate(tracer: Tracer | None, iterable: Any, pattern: Any = None) -> Iterator[Any]:
    """With a pattern, each item is unpacked as a loop's target would."""
    iterable = settled(iterable)
    if tracer is None:
        items = _by_next(iter(real(iterable)))  # a generator that holds it may be resumed under a tracer
        return items if pattern is None else (unpack(current(), item, pattern) for item in items)
    steps = _steps(tracer, iterable)
    return steps if pattern is None else tracer.own.add(unpack(current(), item, pattern) for item in steps)


def listed(tracer: Tracer, iterable: Any) -> list[Any]:
    """The call's own list of the items."""
    is_sequence = containers.base_of(tracer, iterable) in (list, tuple)
    return tracer.own.add(containers.items_of(tracer, iterable) if is_sequence else list(iterate(tracer, iterable)))


def _steps(tracer: Tracer, iterable: Any) -> Iterator[Any]:
    kind = type(iterable)
    if iterable in tracer.own and hasattr(kind, "__next__") and not _has_seen_next(tracer, iterable):
        return cast(Iterator[Any], iterable)
    if tracer.takes_for_array(iterable):
        if containers.has_known_shape(tracer, iterable) and tracer.attribute(iterable, "ndim"):
            return tracer.own.add(_by_index(iterable))
    elif view := containers.dict_behind(tracer, iterable):
        return tracer.own.add(_of_dict(view[0], containers.keys_of(tracer, view[0]), view[1]))
    elif (base := containers.base_of(tracer, iterable)) in (dict, set):
        return tracer.own.add(_of_dict(iterable, containers.keys_of(tracer, iterable), "keys"))
    elif base in (list, deque):
        return tracer.own.add(_by_index(iterable))
    elif base is tuple or is_plain(iterable):
        return tracer.own.add(_counted(iter(iterable if base is tuple else containers.as_key(tracer, iterable))))
    elif method := attributes.special_method(tracer, iterable, "__iter__"):
        iterator = tracer.call(method, iterable)
        is_own_generator = type(iterator) is types.GeneratorType and iterator in tracer.own
        return iterator if is_own_generator else tracer.own.add(_by_next(iterator))
    return tracer.own.add(
        _by_next(
            tracer.run_unseen(f"it iterates over a {attributes.type_of(tracer, iterable).__name__}", iter, iterable)
        )
    )


def _has_seen_next(tracer: Tracer, iterator: Any) -> Any:
    """Its `__next__`, if that is the user's code."""
    return type(iterator) is not np.ndindex and attributes.special_method(tracer, iterator, "__next__")


def _counted(items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if tracer := current():
            tracer.count_trip()
        yield item if current() else real(item)


def _by_index(sequence: Any) -> Iterator[Any]:
    for index in itertools.count():
        if tracer := current():
            tracer.count_trip()
        if tracer := current():
            if index >= containers.length(tracer, sequence):
                return
            yield containers.item(tracer, sequence, index)
        elif index < len(sequence := real(sequence)):
            yield real(sequence[index])
        else:
            return


def _of_dict(mapping: Any, keys: list[Any], view: str) -> Iterator[Any]:
    for key in _counted(iter(keys)):
        tracer = current()
        if view == "keys":
            yield key
        else:
            value = containers.item(tracer, mapping, key) if tracer else real(mapping[key])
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
        tracer.count_trip()
    if (tracer := current()) is None:
        return next(iterator, MISSING)
    if method := _has_seen_next(tracer, iterator):
        try:
            return tracer.call(method, iterator)
        except StopIteration:
            return MISSING
    if iterator in tracer.own:
        return next(iterator, MISSING)
    return tracer.run_unseen(f"it takes from a {type(iterator).__name__}", next, iterator, MISSING)


def unpack(tracer: Tracer | None, value: Any, pattern: Any) -> Any:
    """The value as nested tuples that fit the pattern. The target with a star gets a list."""
    if pattern is None or pattern == STARRED:
        return value if tracer else real(value)
    if tracer is None and STARRED not in pattern and not any(pattern):
        return real(value)  # Python's own unpacking does the rest
    is_ready = type(value) is tuple and len(value) == len(pattern)
    if not (is_ready or tracer is None or tracer.takes_for_array(value) or _is_iterable(value)):
        raise TypeError(f"cannot unpack non-iterable {attributes.type_of(tracer, value).__name__} object")
    items = iter(value) if is_ready else iterate(tracer, value)
    if STARRED in pattern:
        every, before = list(items), pattern.index(STARRED)
        if len(every) < len(pattern) - 1:
            raise ValueError(f"not enough values to unpack (expected at least {len(pattern) - 1}, got {len(every)})")
        end = len(every) - (len(pattern) - 1 - before)
        rest = tracer.own.add(every[before:end]) if tracer and current() else [*real(tuple(every[before:end]))]
        taken = [*every[:before], rest, *every[end:]]
    else:
        taken = list(itertools.islice(items, len(pattern) + 1))
        if len(taken) > len(pattern):
            raise ValueError(f"too many values to unpack (expected {len(pattern)})")
        if len(taken) < len(pattern):
            raise ValueError(f"not enough values to unpack (expected {len(pattern)}, got {len(taken)})")
    return tuple([unpack(current(), item, inner) for item, inner in zip(taken, pattern, strict=True)])


def _is_iterable(value: Any) -> bool:
    kind = type(real(value))
    return hasattr(kind, "__iter__") or (hasattr(kind, "__getitem__") and not issubclass(kind, np.generic))
