"""Stores to outside state. They wait until their arrays are real, so nothing outside ever holds a lazy one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.tracing.values import MISSING, Lazy

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

WHOLE: Any = object()  # the key of what reads or changes a container as a whole


class Space(NamedTuple):
    """Where values are kept by key: a dict, a list, a cell, a class, or an object with slots."""

    holder: Any
    owner: Any  # the object that the code reached it through
    path: str = "{}"  # from the owner to the holder


class Store(NamedTuple):
    space: Space
    key: Any
    function: Callable[..., Any]  # which makes the store
    operands: tuple[Any, ...]  # the last is the value


class Effects:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.pending: list[Store] = []
        self._latest: dict[Any, dict[int, Store]] = defaultdict(dict)  # by key, then by the holder's identity
        self._spaces: dict[int, Space] = {}

    def add(self, space: Space, key: Any, function: Callable[..., Any], *operands: Any) -> None:
        if self._tracer.plain_reason is not None:  # it has turned plain in the middle of an operation
            function(*map(self._tracer.real, operands))
            return
        self._tracer.check_known(space.owner)
        self.pending.append(store := Store(space, key, function, operands))
        self._latest[key][id(space.holder)] = store
        self._spaces[id(space.holder)] = space

    def stores_to_class(self, name: str, besides: object = None) -> bool:
        """Whether a store waits that other objects could inherit."""
        holders = [store.space.holder for store in self._latest.get(name, {}).values()]
        return any(isinstance(holder, type) and holder is not besides for holder in holders)

    def changes_a_list(self) -> bool:
        return any(isinstance(space.holder, list) for space in self._spaces.values())

    def adds_to(self, mapping: Any) -> bool:
        """Whether a store waits that gives the dict a new key."""
        if id(mapping) not in self._spaces:
            return False
        return any(store.space.holder is mapping and store.key not in mapping for store in self.pending)

    def read(self, space: Space, key: Any = WHOLE) -> Any:
        """The value that waits to be stored there, or MISSING if the space itself may be read."""
        if not self.pending:
            return MISSING
        place = id(space.holder)
        if place in (self._spaces if key is WHOLE else self._latest.get(WHOLE, ())):
            self._tracer.barrier(f"it reads a {type(space.holder).__name__} that it has changed")
            return MISSING
        same_key = self._latest.get(key, {})
        if recording := self._tracer.recording:  # on another call, two of these may be one object
            rivals = [*same_key.values(), *self._latest.get(WHOLE, {}).values()]
            others = self._spaces.values() if key is WHOLE else [store.space for store in rivals]
            self._tracer.check_known(space.owner)
            recording.keep_apart(space, others)
        return same_key[place].operands[-1] if place in same_key else MISSING

    def values(self) -> list[Any]:
        return [store.operands[-1] for store in self.pending]

    def drop_from(self, count: int) -> None:
        """Forget the stores that came after an error."""
        kept = self.pending[:count]
        self._clear()
        for space, key, function, operands in kept:
            self.add(space, key, function, *operands)

    def drop_uncomputed(self) -> bool:
        """Forget the first store of an array that could not be computed, and all after it. True if there was one."""
        for number, store in enumerate(self.pending):
            if any(type(array) is Lazy for array in self._tracer.own.arrays_in(store.operands[-1:])):
                self.drop_from(number)
                return True
        return False

    def apply(self) -> None:
        stores = self.pending
        self._clear()
        for store in stores:
            store.function(*map(self._tracer.real, store.operands))

    def _clear(self) -> None:
        self.pending = []
        self._latest.clear()
        self._spaces.clear()
