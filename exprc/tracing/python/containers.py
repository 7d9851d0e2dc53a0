"""Reads and changes Python's lists, tuples, dicts, sets and deques: subscripts, `len` and `in`.

A local container is used directly. For one from outside, each read is guarded and each store is deferred.
"""

from __future__ import annotations

import enum
import gc
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.tracing.array_calls import operations
from exprc.tracing.effects import WHOLE, Namespace
from exprc.tracing.host_calls import libraries, purity, unseen
from exprc.tracing.pending import concretization
from exprc.tracing.python import classes
from exprc.tracing.replay.number_tape import numbers_in, tree_to_real
from exprc.tracing.values.introspection import MISSING, is_heap_type
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_COPY_DEPTH = 16  # This ends the copying of a container that holds itself.

# This has the kind of container that each built-in class behaves as.
_BASES: dict[type, type] = {kind: kind for kind in (list, tuple, dict, set, deque)}
_BASES |= {OrderedDict: dict, defaultdict: dict, frozenset: set}
# A subclass behaves as its built-in base if it overrides none of these.
_PROTOCOL = ("__getitem__", "__setitem__", "__iter__", "__len__", "__contains__")
# This is the key under which a sequence's length is read. No store to one item affects it.
_LENGTH: Any = object()
# This has the method that gives each class of dict view.
_VIEW_METHODS = {
    type(getattr(kind(), name)()): name for kind in (dict, OrderedDict) for name in ("keys", "values", "items")
}


class DictView(NamedTuple):
    """A view of a dict, as the dict and the name of the method that gives the view."""

    mapping: Any
    method: str


def base_of(tracer: Tracer, container: Any) -> type | None:
    """Return the built-in container that the object behaves as, or None."""
    kind = type(container)
    if kind in _BASES:
        return _BASES[kind]
    built_in = next((base for base in kind.__mro__ if base in _BASES), None)
    if built_in is None or not all(is_heap_type(base) or base in _BASES or base is object for base in kind.__mro__):
        return None
    inherited = [classes.class_attribute(tracer, kind, name) is classes.lookup(built_in, name) for name in _PROTOCOL]
    return _BASES[built_in] if all(inherited) else None


def as_dict_view(tracer: Tracer, view: Any) -> DictView | None:
    """Take a view of a dict apart, if it is one that the call itself has taken."""
    if type(view) not in _VIEW_METHODS or view not in tracer.local_objects:
        return None
    return DictView(gc.get_referents(view)[0], _VIEW_METHODS[type(view)])


def has_known_shape(array: Any) -> bool:
    """Return whether the array has NumPy's length and rows, and its shape is known without computing it."""
    is_selection = type(array) is LazyArray and not isinstance(array._expr, Expr)
    return not is_selection and libraries.template_of(array) is None


def namespace_of(container: Any) -> Namespace:
    return Namespace(container, container)


def _needs_no_guard(tracer: Tracer, container: Any) -> bool:
    """Return whether the container is local, or cannot change and so was guarded whole when it was read."""
    return container in tracer.local_objects or isinstance(container, tuple) or is_immutable(container)


def as_key(tracer: Tracer, key: Any) -> Any:
    """Return the real value, for Python to hash or compare, and guard all that the outcome depends on."""
    key = unwrap_computed(key)
    kind = type(key)
    if kind is tuple:
        return tuple([as_key(tracer, item) for item in key])
    if kind is slice:
        return slice(*as_key(tracer, (key.start, key.stop, key.step)))
    if kind is TracedNumber and key._value != key._value:
        tracer.stop_recording("it looks up a NaN, which is equal only to the very same object")
    if kind is LazyArray or kind is TracedNumber or kind is np.ndarray:
        return concretization.value_of(tracer, key, "Python needs the value of an array")
    if is_immutable(key) or issubclass(kind, type):
        return key
    hashing = classes.class_attribute(tracer, kind, "__hash__")
    equality = classes.class_attribute(tracer, kind, "__eq__")
    is_by_value = all(getattr(method, "__objclass__", None) in (str, int) for method in (hashing, equality))
    if is_by_value:  # It is of a subclass of `str` or `int`, and `__getnewargs__` gives its value without its code.
        tracer.guard("{} == {}", key, hashing.__objclass__.__getnewargs__(key)[0])
    elif equality is vars(object)["__eq__"] and (hashing is vars(object)["__hash__"] or isinstance(key, enum.Enum)):
        if key not in tracer.local_objects:
            tracer.guard("id({}) == {}", key, id(key))
    else:
        tracer.barrier(f"it hashes or compares a {kind.__name__}", key)
    return tracer.real(key)


# Reading


def length(tracer: Tracer, container: Any) -> int:
    container = unwrap_computed(container)
    if tracer.takes_for_array(container):
        shape = tracer.attribute(container, "shape") if has_known_shape(container) else ()
        if shape and shape[0] is not None:
            return shape[0] if tracer.sizes else int(shape[0])
        return int(operations.apply(tracer, len, container))
    if view := as_dict_view(tracer, container):
        container = view.mapping
    base = base_of(tracer, container)
    if base or is_immutable(container):
        if not _needs_no_guard(tracer, container):
            tracer.effects.read(namespace_of(container), WHOLE if base is dict else _LENGTH)
            tracer.guard("len({}) == {}", container, len(container))
        return len(to_real(container))
    if method := classes.special_method(tracer, container, "__len__"):
        return operator.index(as_key(tracer, tracer.call(method, container)))
    return int(tracer.run_unseen(f"it takes the length of a {type(container).__name__}", len, container))


def item(tracer: Tracer, container: Any, key: Any) -> Any:
    container = unwrap_computed(container)
    kind = type(container)
    if kind is np.ndarray and _can_read_element_now(tracer, container, key):
        return container[key]
    if tracer.takes_for_array(container) or purity.is_index_maker(container):
        return operations.apply(tracer, operator.getitem, container, key)
    base = base_of(tracer, container)
    if base is dict:
        return dict_item(tracer, container, as_key(tracer, key))
    if base in (list, tuple, deque) or (is_immutable(container) and not isinstance(container, type)):
        key = as_key(tracer, key)
        if is_immutable(key):
            return _sequence_item(tracer, revealed(container), key)
    elif method := classes.special_method(tracer, container, "__getitem__"):
        return tracer.call(method, container, key)
    elif isinstance(container, type) and not is_heap_type(container):  # This is a generic alias, such as `list[int]`.
        return container[key]  # type: ignore[index]
    return tracer.run_unseen(f"it indexes a {kind.__name__}", operator.getitem, container, key)


def _can_read_element_now(tracer: Tracer, array: Any, key: Any) -> bool:
    """Return whether to read one element directly. A call that will not replay gains nothing from a kernel for it."""
    if tracer.recording is not None or tracer.work.inputs.written or tracer.is_dry_run:
        return False
    indices = key if type(key) is tuple else (key,)
    are_integers = all(issubclass(type(index), int | np.integer) and type(index) is not bool for index in indices)
    return are_integers and len(indices) == array.ndim


def _sequence_item(tracer: Tracer, sequence: Any, index: Any) -> Any:
    if _needs_no_guard(tracer, sequence):
        found = sequence[index]
        return tracer.local_objects.add(found) if type(found) is list and type(index) is slice else found
    positions = range(length(tracer, sequence))
    sequence[index]  # This raises Python's own error for a bad index.
    if type(index) is slice:
        return tracer.local_objects.add([_sequence_item(tracer, sequence, position) for position in positions[index]])
    position = positions[index]
    stored = tracer.effects.read(namespace_of(sequence), position)
    return tracer.observe(sequence[position], "{}[{}]", sequence, position) if stored is MISSING else stored


def dict_item(tracer: Tracer, mapping: Any, key: Any) -> Any:
    """Return `mapping[key]`, for a key that `as_key` gave."""
    is_outside = not _needs_no_guard(tracer, mapping)
    if is_outside and (stored := tracer.effects.read(namespace_of(mapping), key)) is not MISSING:
        return stored
    if key in mapping:
        if type(mapping) is not dict:  # A replay tests for the key first, so that its read cannot make a default.
            has_key(tracer, mapping, key)
        return tracer.observe(mapping[key], "{}[{}]", mapping, key) if is_outside else mapping[key]
    has_key(tracer, mapping, key)  # This guards that the key is absent.
    if type(mapping) is defaultdict and mapping.default_factory is not None:
        default = tracer.call(classes.built_in_field(tracer, mapping, "default_factory"))
        store_item(tracer, mapping, key, default)
        return default
    if hasattr(type(mapping), "__missing__"):
        return tracer.run_unseen(f"it asks a {type(mapping).__name__} for a default", operator.getitem, mapping, key)
    raise KeyError(key)


def has_key(tracer: Tracer, container: Any, key: Any) -> bool:
    """Return `key in container`, for a dict or a set and a key that `as_key` gave."""
    if _needs_no_guard(tracer, container):
        return key in container
    if tracer.effects.read(namespace_of(container), key) is not MISSING:
        return True
    tracer.guard("{} in {}" if key in container else "{} not in {}", key, container)
    return key in container


def contains(tracer: Tracer, container: Any, wanted: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Return `wanted in container`. Where that means a search, `is_wanted` compares each item."""
    container = unwrap_computed(container)
    view = as_dict_view(tracer, container)
    base = None if tracer.takes_for_array(container) else base_of(tracer, container)
    if base in (dict, set) or (view and view.method == "keys"):
        return has_key(tracer, view.mapping if view else container, as_key(tracer, wanted))
    if base or view or (container in tracer.local_objects and hasattr(type(container), "__next__")):
        return any(map(is_wanted, tracer.iterate(container)))
    if method := classes.special_method(tracer, container, "__contains__"):
        return tracer.truth(tracer.call(method, container, wanted))
    return bool(unseen.call_on_host(tracer, operator.contains, (container, wanted), {}))


# Changing


def store_item(tracer: Tracer, container: Any, key: Any, value: Any) -> None:
    container = unwrap_computed(container)
    if tracer.takes_for_array(container):
        operations.apply(tracer, operator.setitem, container, key, value)
        return
    base = base_of(tracer, container)
    if base in (dict, list, deque):
        key = as_key(tracer, key)
        if container in tracer.local_objects:
            container[key] = tracer.listed(value) if type(key) is slice and base is list else value
            return
        place = key if base is dict else _position(tracer, container, key)
        if place is not MISSING:
            hash(key)  # A deferred store must not fail, so a key that cannot be hashed raises now.
            tracer.effects.add(namespace_of(container), place, operator.setitem, container, key, value)
            return
    elif method := classes.special_method(tracer, container, "__setitem__"):
        tracer.call(method, container, key, value)
        return
    tracer.run_unseen(f"it assigns to a {type(container).__name__}", operator.setitem, container, key, value)


def _position(tracer: Tracer, sequence: Any, index: Any) -> Any:
    """Return the index as a position from the start, or MISSING if it is no integer within the sequence."""
    if not isinstance(index, int | np.integer):
        return MISSING
    count = length(tracer, sequence)
    return int(index) % count if -count <= index < count else MISSING


def delete_item(tracer: Tracer, container: Any, key: Any) -> None:
    if container in tracer.local_objects and base_of(tracer, container):
        del container[as_key(tracer, key)]
    else:
        tracer.run_unseen(f"it deletes from a {type(container).__name__}", operator.delitem, container, key)


# Copying


def keys_of(tracer: Tracer, container: Any) -> list[Any]:
    """Return the keys of a dict or the items of a set, in their order."""
    if _needs_no_guard(tracer, container):
        return list(container)
    tracer.effects.read(namespace_of(container))  # This applies any stores to it that wait.
    keys = tuple(container)
    if set(map(type, keys)) <= {str}:  # One guard then does for all of them.
        tracer.guard("tuple({}) == {}", container, keys)
        return list(keys)
    return [as_key(tracer, key) for key in tracer.observe(keys, "tuple({})", container)]


def items_of(tracer: Tracer, sequence: Any) -> list[Any]:
    """Return the items of a list or a tuple."""
    if _needs_no_guard(tracer, sequence):
        return list(sequence)
    return [_sequence_item(tracer, sequence, position) for position in range(length(tracer, sequence))]


def as_dict(tracer: Tracer, mapping: Any) -> dict[Any, Any]:
    """Return a local dict with the same items as the mapping."""
    if base_of(tracer, mapping) is dict:
        keys = keys_of(tracer, mapping)
    elif isinstance(mapping, dict):  # CPython passes over some of the methods of such a subclass.
        return tracer.local_objects.add({**tracer.run_unseen(f"it copies a {type(mapping).__name__}", dict, mapping)})
    else:
        keys = [as_key(tracer, key) for key in tracer.iterate(tracer.call(tracer.attribute(mapping, "keys")))]
    return tracer.local_objects.add({key: item(tracer, mapping, key) for key in keys})


def pairs_of(tracer: Tracer, source: Any) -> Iterable[tuple[Any, Any]]:
    """Return what `dict` would take from a mapping, or from pairs. Each pair is taken only in its turn."""
    if hasattr(type(source), "keys"):
        return list(as_dict(tracer, source).items())
    return ((as_key(tracer, key), value) for key, value in tracer.iterate(source, (None, None)))


def pure_copy(tracer: Tracer, value: Any, depth: int = 0) -> Any:
    """Return a copy that a pure function can take, or MISSING unless it is only immutable values in containers."""
    value = unwrap_computed(value)
    kind = type(value)
    if is_immutable(value):
        return value
    if depth > MAX_COPY_DEPTH or kind not in (list, tuple, dict, set):
        return MISSING
    if kind is set:
        keys = tuple(keys_of(tracer, value))
        return set(keys) if is_immutable(keys) else MISSING
    items = list(as_dict(tracer, value).items()) if kind is dict else items_of(tracer, value)
    copies = [pure_copy(tracer, each, depth + 1) for each in items]
    if any(copy is MISSING for copy in copies):
        return MISSING
    if kind is dict:  # The tape does not look into dicts, so no number in one can stay traced.
        tracer.tape.guard_values(numbers_in(copies))
        return dict(map(tree_to_real, copies))
    return kind(copies)
