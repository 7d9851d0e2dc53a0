"""Finds the lists that a serial kernel may change.

The kernel works on a copy, which is written back when it ends. That is right only for a list that no other thread can
reach meanwhile, and that the kernel reaches in just one way.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from exprc.tracing.nests.reads import MAX_NESTING, item_types_of

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def _with_rows(values: Iterable[Any]) -> list[list[Any]]:
    """Return the lists among the values, and those that a kernel would copy with them."""
    found = level = [value for value in values if type(value) is list]
    for _ in range(MAX_NESTING):
        level = [row for rows in level if rows and type(rows[0]) is list for row in rows if type(row) is list]
        found = found + level
    return found


def among(tracer: Tracer, variables: Mapping[str, Any]) -> frozenset[str]:
    """Return the variables that hold a list which the call has made, with all its rows, and which a kernel can copy."""

    def is_own(value: Any) -> bool:
        is_local = type(value) is list and value in tracer.local_objects
        return is_local and all(x in tracer.local_objects for x in _with_rows([value])) and bool(item_types_of(value))

    if tracer.effects.pending:  # A store to an outside object may be of one of them.
        return frozenset()
    return frozenset(name for name, value in variables.items() if is_own(value))


def are_apart(own: Sequence[Any], all_read: Sequence[Any]) -> bool:
    """Return whether each of these lists, and each of their rows, is just once among all that a nest reads."""
    counts = collections.Counter(map(id, _with_rows(all_read)))
    return all(counts[id(each)] == 1 for each in _with_rows(own))


@contextlib.contextmanager
def staying_local(tracer: Tracer) -> Iterator[None]:
    """Keep the local objects local past a barrier, for a kernel that lets none escape."""
    kept = list(tracer.local_objects)
    yield
    for each in kept:
        tracer.local_objects.add(each)


def note_made(tracer: Tracer, results: Sequence[Any], own: Sequence[Any], all_read: Sequence[Any]) -> None:
    """Count as local the lists that a kernel has made, and then given out or put into its own lists."""
    shared = set(map(id, _with_rows([value for value in all_read if not any(value is each for each in own)])))
    for each in _with_rows([*results, *own]):
        if id(each) not in shared:
            tracer.local_objects.add(each)
