"""Defers a traced function's *effects*: its stores to outside state, such as `self.v = v` or `log.append(loss)`.

A store waits until its arrays have been computed, so that nothing outside the call ever holds a lazy array. Until then,
a read of the same place is answered from the waiting store. The stores are applied in order at a barrier or when the
call ends, and a replay repeats them as its last lines.
"""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array.protocol import active
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# This is the key of an access that reads or changes a container as a whole, such as `len` or `append`.
WHOLE: Any = object()


class Namespace(NamedTuple):
    """A place where values are kept by key: a dict, a list, a cell, a class, or an object with slots."""

    holder: Any  # the object that keeps the values, such as an instance's `__dict__`
    owner: Any  # the object that the code reached it through, such as that instance
    path: str = "{}"  # the holder's source, with a gap for the owner's


class DeferredStore(NamedTuple):
    """This is a store that waits. Calling `function` with `operands`, of which the last is the value, makes it."""

    namespace: Namespace
    key: Any
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    # A counter's increment is added to what is there by then, so that other threads' counts are kept.
    increment: Any = None


@functools.lru_cache(maxsize=256)
def _attribute_adder(name: str) -> Callable[[Any, Any], None]:
    """Return a function that does `owner.name += increment` for an attribute of this name.

    CPython switches no thread within that statement, as it may between `getattr` and `setattr`.
    """

    def add(owner: Any, increment: Any) -> None:
        owner.name += increment

    return types.FunctionType(add.__code__.replace(co_names=(name,)), {})


class Effects:
    """The deferred stores of one call."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.pending: list[DeferredStore] = []
        self._latest: dict[Any, dict[int, DeferredStore]] = defaultdict(dict)  # by key, then by the holder's identity
        self._changed: dict[int, Namespace] = {}  # by the holder's identity
        # For each key, these namespaces are stored to and have no guard against aliasing yet.
        self._unguarded: dict[Any, list[Namespace]] = defaultdict(list)
        # This grows with each store, and whenever unseen code may run.
        self.serial = 0
        # This is true if an object that the call has made, and may go on to change, waits to be stored.
        self.exposes_local_object = False

    def add(self, namespace: Namespace, key: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Defer the store `function(*operands)`, which changes this key of the namespace."""
        if self._tracer.plain_reason is not None:  # the call has turned plain in the middle of an operation
            function(*map(self._tracer.real, operands))
            return
        self._tracer.check_known(namespace.owner)
        self.exposes_local_object |= self._tracer.local_objects.is_reached_through(operands[-1])
        self._append(DeferredStore(namespace, key, function, operands))

    def _append(self, store: DeferredStore) -> None:
        self.serial += 1
        self.pending.append(store)
        self._latest[store.key][id(store.namespace.holder)] = store
        self._changed[id(store.namespace.holder)] = store.namespace
        self._unguarded[store.key].append(store.namespace)

    def count(self, counter: tuple[Any, Any], new: Any, increment: Any) -> None:
        """Turn the latest store into an increment, if it is the one that raised this counter to `new`.

        The counter is given as an owner and the name of an attribute, or as a container and a key.
        """
        if not self.pending:
            return
        store = self.pending[-1]
        if store.function not in (setattr, operator.setitem):
            return
        owner, key, value = store.operands
        is_same_store = owner is counter[0] and key == counter[1] and value is new
        if is_same_store and store.increment is None:
            self.pending[-1] = store._replace(increment=increment)

    # Reading past the stores

    def changes(self, holder: Any) -> bool:
        """Return whether a store to this object waits."""
        return id(holder) in self._changed

    def changes_a_list(self) -> bool:
        return any(isinstance(namespace.holder, list) for namespace in self._changed.values())

    def stores_to_class(self, name: str, besides: object = None) -> bool:
        """Return whether a store to a class's attribute of this name waits, which other objects could inherit."""
        holders = [store.namespace.holder for store in self._latest.get(name, {}).values()]
        return any(isinstance(holder, type) and holder is not besides for holder in holders)

    def adds_to(self, mapping: Any) -> bool:
        """Return whether a store waits that gives the dict a new key."""
        if mapping not in self._tracer.local_objects:
            self._guard_aliasing(Namespace(mapping, mapping), WHOLE)
        if not self.changes(mapping):
            return False
        return any(store.namespace.holder is mapping and store.key not in mapping for store in self.pending)

    def read(self, namespace: Namespace, key: Any = WHOLE) -> Any:
        """Return the value that waits to be stored under the key, or MISSING if the namespace itself may be read.

        Where the read or a waiting store is about the whole container, a barrier applies the stores first.
        """
        if not self.pending:
            return MISSING
        holder_id = id(namespace.holder)
        conflicting = self._changed if key is WHOLE else self._latest.get(WHOLE, ())
        if holder_id in conflicting:
            self._tracer.barrier(f"it reads a {type(namespace.holder).__name__} that it has changed")
            return MISSING
        self._guard_aliasing(namespace, key)
        if (store := self._latest.get(key, {}).get(holder_id)) is None:
            return MISSING
        if store.namespace.owner is not namespace.owner:  # two ways lead to one dict, and may part on another call
            with self._tracer.recorded() as recording:
                recording.guards.add_for_aliasing([store.namespace, namespace])
        return store.operands[-1]

    def _guard_aliasing(self, namespace: Namespace, key: Any) -> None:
        """Guard against another call on which the namespace that is read is one of those that are stored to."""
        if not self._tracer.recording:
            return
        holder_ids: Iterable[int]
        if key is WHOLE:
            keys, holder_ids = list(self._unguarded), self._changed
        else:
            keys, holder_ids = [key, WHOLE], itertools.chain(self._latest.get(key, ()), self._latest.get(WHOLE, ()))
        if any(holder_id != id(namespace.holder) for holder_id in holder_ids):
            namespaces = [namespace]
            for stored_key in keys:
                namespaces += self._unguarded.pop(stored_key, ())
            with self._tracer.recorded() as recording:
                recording.guards.add_for_aliasing(namespaces)

    def values(self) -> list[Any]:
        """Return the values that wait to be stored."""
        return [store.operands[-1] for store in self.pending]

    # Dropping and applying the stores

    def drop_from(self, count: int) -> None:
        """Keep only the first `count` stores, because the others came after an error."""
        kept = self.pending[:count]
        self._clear()
        for store in kept:
            self._append(store)

    def drop_uncomputed(self) -> bool:
        """Drop the first store of an array that could not be computed, and all after it. Return whether any was."""
        for position, store in enumerate(self.pending):
            if any(type(array) is LazyArray for array in self._tracer.local_objects.arrays_in(store.operands[-1:])):
                self.drop_from(position)
                return True
        return False

    def apply(self) -> None:
        """Make the stores, in order. Their arrays must have been computed."""
        stores = self.pending
        self._clear()
        self.serial += 1
        self.exposes_local_object = False
        token = active.set(None)  # a store may free an object that has a finaliser, which must not be traced
        try:
            for store in stores:
                self._apply_store(store)
        finally:
            active.reset(token)

    def _apply_store(self, store: DeferredStore) -> None:
        operands = [*map(self._tracer.real, store.operands)]
        increment = self._tracer.real(store.increment)
        if increment is None:
            store.function(*operands)
        elif store.function is setattr:
            _attribute_adder(operands[1])(operands[0], increment)
        else:
            operands[0][operands[1]] += increment

    def _clear(self) -> None:
        self.pending = []
        self._latest.clear()
        self._changed.clear()
        self._unguarded.clear()
