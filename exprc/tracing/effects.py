"""Stores to outside state. They wait until their arrays are real, so nothing outside ever holds a lazy one."""

from __future__ import annotations

import functools
import operator
import types
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array.protocol import active
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

WHOLE: Any = object()  # the key of what reads or changes a container as a whole


class Namespace(NamedTuple):
    """Where values are kept by key: a dict, a list, a cell, a class, or an object with slots."""

    holder: Any
    owner: Any  # the object that the code reached it through
    path: str = "{}"  # from the owner to the holder


class DeferredStore(NamedTuple):
    space: Namespace
    key: Any
    function: Callable[..., Any]  # which makes the store
    operands: tuple[Any, ...]  # the last is the value
    increment: Any = None  # for a counter. It is added to what is there by then, so other threads' counts are kept


@functools.lru_cache(maxsize=256)
def _adder(name: str) -> Callable[[Any, Any], None]:
    """CPython switches no thread within `owner.name += increment`, as it may between `getattr` and `setattr`."""

    def add(owner: Any, increment: Any) -> None:
        owner.name += increment

    return types.FunctionType(add.__code__.replace(co_names=(name,)), {})


class Effects:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.pending: list[DeferredStore] = []
        self._latest: dict[Any, dict[int, DeferredStore]] = defaultdict(dict)  # by key, then by the holder's identity
        self._spaces: dict[int, Namespace] = {}
        self._unguarded: dict[Any, list[Namespace]] = defaultdict(list)  # by key: those not yet required to be distinct
        self.serial = 0  # it grows with each store, and whenever unseen code may run
        self.exposes_own = False  # an object that the call has made, and may go on to change, waits to be stored

    def add(self, space: Namespace, key: Any, function: Callable[..., Any], *operands: Any) -> None:
        if self._tracer.plain_reason is not None:  # it has turned plain in the middle of an operation
            function(*map(self._tracer.real, operands))
            return
        self._tracer.check_known(space.owner)
        self.exposes_own |= self._tracer.own.is_reached_through(operands[-1])
        self._append(DeferredStore(space, key, function, operands))

    def _append(self, store: DeferredStore) -> None:
        self.serial += 1
        self.pending.append(store)
        self._latest[store.key][id(store.space.holder)] = store
        self._spaces[id(store.space.holder)] = store.space
        self._unguarded[store.key].append(store.space)

    def count(self, counter: tuple[Any, Any], new: Any, increment: Any) -> None:
        """The code has just raised an attribute or an item to `new`. If that store waits, it is made by adding."""
        if not self.pending or (store := self.pending[-1]).function not in (setattr, operator.setitem):
            return
        owner, key, value = store.operands
        if owner is counter[0] and key == counter[1] and value is new and store.increment is None:
            self.pending[-1] = store._replace(increment=increment)

    def changes(self, holder: Any) -> bool:
        return id(holder) in self._spaces

    def stores_to_class(self, name: str, besides: object = None) -> bool:
        """Whether a store waits that other objects could inherit."""
        holders = [store.space.holder for store in self._latest.get(name, {}).values()]
        return any(isinstance(holder, type) and holder is not besides for holder in holders)

    def changes_a_list(self) -> bool:
        return any(isinstance(space.holder, list) for space in self._spaces.values())

    def adds_to(self, mapping: Any) -> bool:
        """Whether a store waits that gives the dict a new key."""
        if mapping not in self._tracer.own:
            self._keep_apart(Namespace(mapping, mapping), WHOLE)
        if not self.changes(mapping):
            return False
        return any(store.space.holder is mapping and store.key not in mapping for store in self.pending)

    def read(self, space: Namespace, key: Any = WHOLE) -> Any:
        """The value that waits to be stored there, or MISSING if the space itself may be read."""
        if not self.pending:
            return MISSING
        place = id(space.holder)
        if place in (self._spaces if key is WHOLE else self._latest.get(WHOLE, ())):
            self._tracer.barrier(f"it reads a {type(space.holder).__name__} that it has changed")
            return MISSING
        self._keep_apart(space, key)
        if (store := self._latest.get(key, {}).get(place)) is None:
            return MISSING
        if store.space.owner is not space.owner:  # two ways to one dict, which may part on another call
            with self._tracer.recorded() as recording:
                recording.keep_apart([store.space, space])
        return store.operands[-1]

    def _keep_apart(self, space: Namespace, key: Any) -> None:
        """On another call, the space that is read may be one of those that are stored to."""
        keys = list(self._unguarded) if key is WHOLE else [key, WHOLE]
        holders = self._spaces if key is WHOLE else (holder for each in keys for holder in self._latest.get(each, ()))
        if self._tracer.recording and any(holder != id(space.holder) for holder in holders):
            with self._tracer.recorded() as recording:
                recording.keep_apart([space, *(other for each in keys for other in self._unguarded.pop(each, ()))])

    def values(self) -> list[Any]:
        return [store.operands[-1] for store in self.pending]

    def drop_from(self, count: int) -> None:
        """Forget the stores that came after an error."""
        kept = self.pending[:count]
        self._clear()
        for store in kept:
            self._append(store)

    def drop_uncomputed(self) -> bool:
        """Forget the first store of an array that could not be computed, and all after it. True if there was one."""
        for number, store in enumerate(self.pending):
            if any(type(array) is LazyArray for array in self._tracer.own.arrays_in(store.operands[-1:])):
                self.drop_from(number)
                return True
        return False

    def apply(self) -> None:
        stores = self.pending
        self._clear()
        self.serial += 1
        self.exposes_own = False
        token = active.set(None)  # a store may free an object that has a finaliser
        try:
            for store in stores:
                self._make(store)
        finally:
            active.reset(token)

    def _make(self, store: DeferredStore) -> None:
        operands, increment = [*map(self._tracer.real, store.operands)], self._tracer.real(store.increment)
        if increment is None:
            store.function(*operands)
        elif store.function is setattr:
            _adder(operands[1])(operands[0], increment)
        else:
            operands[0][operands[1]] += increment

    def _clear(self) -> None:
        self.pending = []
        self._latest.clear()
        self._spaces.clear()
        self._unguarded.clear()
