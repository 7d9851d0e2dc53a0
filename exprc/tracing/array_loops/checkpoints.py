"""Finds what a speculative trace has changed, and undoes it.

Stores to outside state are deferred anyway, so they are only dropped. Local objects are changed at once, so each is
copied beforehand. The guards that the trace has added stay, since the loop is right only while they hold.
"""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.ir.graph.nodes import Node
from exprc.tracing.effects import WHOLE, DeferredStore
from exprc.tracing.pending.outputs import parts_of
from exprc.tracing.python import attribute_stores, attributes, containers
from exprc.tracing.values.introspection import MISSING, cell_value, instance_dict, slot_value, slots_of
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class Place(NamedTuple):
    """A Place is an attribute, an item or a variable of another scope, which a trip stores to."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class Changes(NamedTuple):
    """These are what a trace has done to the objects that were there before it."""

    places: dict[Hashable, Place]
    appended: dict[int, tuple[Any, list[Any]]]  # Each list has its new items, and is by its identity.
    other: str | None  # This names a change that is neither of those.


class Checkpoint:
    """A Checkpoint holds the state of a call at the moment when it is made."""

    def __init__(self, tracer: Tracer, cells: Iterable[types.CellType]) -> None:
        self._tracer = tracer
        work, effects = tracer.work, tracer.effects
        tracer.local_objects.drop_unused()
        self.first_number = work.next_number()
        self._lengths = [(items, len(items)) for items in self._growing_lists()]
        self._flags = work.can_run_eagerly, set(work.made_by_numpy), tracer.needs_kernels, tracer.last_line
        self._writes = work.inputs.saved_writes()
        self._stores = len(effects.pending), effects.exposes_local_object
        self.costs = copy.copy(tracer.costs)
        self._objects = {id(value): (value, _contents(value)) for value in _changeable(tracer, cells)}
        parts = [part for lazy in work.alive() for part in parts_of(lazy._expr)]
        self._bases = {id(base): base for base in map(mutation.base_of, parts)}
        self.nodes = [part._node for part in parts]
        self.written: dict[int, tuple[Expr, Node]] = {}  # Each array that was there comes with what it held.

    def _growing_lists(self) -> list[list[Any]]:
        work = self._tracer.work
        return [work.operations, work.requirements, work.masked, self._tracer.final_calls, self._tracer.host_steps]

    def had(self, value: Any) -> bool:
        """Return whether a lazy array or a local object was there, or the value is neither."""
        if type(value) is LazyArray:
            return value._number < self.first_number
        return id(value) in self._objects or value not in self._tracer.local_objects

    def had_base(self, base: Expr) -> bool:
        return id(base) in self._bases or self._tracer.work.inputs.of(base) is not None

    def note_write(self, base: Expr) -> None:
        if self.had_base(base):
            self.written.setdefault(id(base), (base, base._node))

    def new_requirements(self) -> list[Any]:
        return self._tracer.work.requirements[self._lengths[1][1] :]

    def new_host_steps(self) -> list[Any]:
        return self._tracer.host_steps[self._lengths[4][1] :]

    def changes(self) -> Changes:
        tracer = self._tracer
        places: dict[Hashable, Place] = {}
        appended: dict[int, tuple[Any, list[Any]]] = {}
        other = "it calls a function that must run last" if len(tracer.final_calls) > self._lengths[3][1] else None
        for store in tracer.effects.pending[self._stores[0] :]:
            holder = store.namespace.holder
            if store.key is not WHOLE:
                places[id(holder), store.key] = _outside_place(tracer, store)
            elif type(holder) is list:
                appended.setdefault(id(holder), (holder, []))[1].append(store.operands[-1])
            else:
                other = f"it changes a {type(holder).__name__}"
        for value, before in self._objects.values():
            after = _contents(value)
            changed = [
                key for key in before.keys() | after.keys() if before.get(key, MISSING) is not after.get(key, MISSING)
            ]
            if type(value) is list and changed and before.keys().isdisjoint(changed):
                appended[id(value)] = value, value[len(before) :]
            elif changed and (not after.keys() >= before.keys() or isinstance(value, set | deque | types.CellType)):
                what = "variable of an outer function" if type(value) is types.CellType else type(value).__name__
                other = f"it changes a {what}"
            else:
                places |= {(id(value), key): _local_place(tracer, value, *key) for key in after if key in changed}
        return Changes(places, appended, other)

    def restore(self) -> None:
        """Undo all that has been done since. This can be repeated."""
        tracer, work, effects = self._tracer, self._tracer.work, self._tracer.effects
        for base, node in self.written.values():
            base._node = node
        self.written = {}
        for items, length in self._lengths:
            del items[length:]
        work.can_run_eagerly, made_by_numpy, tracer.needs_kernels, tracer.last_line = self._flags
        work.made_by_numpy = set(made_by_numpy)
        work.inputs.restore_writes(self._writes)
        work.forget_from(self.first_number)
        effects.drop_from(self._stores[0])
        effects.exposes_local_object = self._stores[1]
        vars(tracer.costs).update(vars(self.costs), spent=tracer.costs.spent)
        for value, before in self._objects.values():
            after = _contents(value)
            if after.keys() != before.keys() or not all(map(operator.is_, after.values(), before.values())):
                _put_back(value, before, after)


def _changeable(tracer: Tracer, cells: Iterable[types.CellType]) -> Iterator[Any]:
    """Yield the local objects, and the variables of this call that its functions close over."""
    objects = list(tracer.local_objects)
    closures = [cell for value in objects if type(value) is types.FunctionType for cell in value.__closure__ or ()]
    yield from objects
    yield from (cell for cell in (*cells, *closures) if id(cell) not in tracer.outside_cells)


def _contents(value: Any) -> dict[tuple[str, Any], Any]:
    """Return what the object itself holds, by whether it is an item or an attribute, and by its key."""
    if type(value) is types.CellType:
        return {("cell", None): cell_value(value)}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, list):
        items = enumerate(list.__iter__(value))
    elif isinstance(value, deque):
        items = enumerate(deque.__iter__(value))
    elif isinstance(value, set):
        items = ((item, item) for item in set.__iter__(value))
    contents = {("item", key): item for key, item in items}
    if type(value) not in (list, dict):
        contents |= {("attribute", name): item for name, item in instance_dict(value).items()}
        contents |= {("attribute", slot.__name__): slot_value(slot, value) for slot in slots_of(type(value))}
    return contents


def _put_back(value: Any, before: dict[tuple[str, Any], Any], after: dict[tuple[str, Any], Any]) -> None:
    if type(value) is types.CellType:
        if before["cell", None] is MISSING:
            del value.cell_contents
        else:
            value.cell_contents = before["cell", None]
        return
    items = {key: item for (kind, key), item in before.items() if kind == "item"}
    if isinstance(value, dict | list | deque | set):
        built_in: Any = next(kind for kind in type(value).__mro__ if kind.__module__ in ("builtins", "collections"))
        built_in.clear(value)
        (built_in.update if isinstance(value, dict | set) else built_in.extend)(
            value, items if isinstance(value, dict) else items.values()
        )
    for kind, name in before.keys() | after.keys():
        if kind == "attribute" and (old := before.get((kind, name), MISSING)) is not after.get((kind, name), MISSING):
            object.__delattr__(value, name) if old is MISSING else object.__setattr__(value, name, old)


def _local_place(tracer: Tracer, holder: Any, kind: str, key: Any) -> Place:
    def read() -> Any:
        return _contents(holder).get((kind, key), MISSING)

    if kind == "item":
        return Place(read, functools.partial(containers.store_item, tracer, holder, key))
    return Place(read, functools.partial(attribute_stores.store_generic, tracer, holder, key))


def _outside_place(tracer: Tracer, store: DeferredStore) -> Place:
    namespace, key, function, (owner, name, _), _ = store

    def read() -> Any:
        if (stored := tracer.effects.read(namespace, key)) is not MISSING:
            return stored
        try:
            if function is operator.setitem:
                is_absent = isinstance(owner, dict) and not containers.has_key(tracer, owner, name)
                return MISSING if is_absent else containers.item(tracer, owner, name)
            is_instance = not isinstance(owner, type | types.ModuleType)
            return (attributes.read_generic if is_instance else attributes.read)(tracer, owner, name)
        except (AttributeError, ValueError):  # The second is for an empty cell.
            return MISSING

    return Place(read, functools.partial(tracer.effects.add, namespace, key, function, owner, name))
