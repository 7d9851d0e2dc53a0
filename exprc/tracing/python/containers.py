"""Python's lists, tuples, dicts and sets. The call's own are used directly, and those from outside through guards."""

from __future__ import annotations

import enum
import gc
import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.tracing.array_calls import operations
from exprc.tracing.effects import WHOLE, Namespace
from exprc.tracing.host_calls import libraries, purity, unseen
from exprc.tracing.pending import concretization
from exprc.tracing.python import attributes
from exprc.tracing.replay.number_tape import numbers_in, tree_to_real
from exprc.tracing.values.introspection import MISSING, is_heap_type
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_BASES: dict[type, type] = {kind: kind for kind in (list, tuple, dict, set, deque)}
_BASES |= {OrderedDict: dict, defaultdict: dict, frozenset: set}
_PROTOCOL = ("__getitem__", "__setitem__", "__iter__", "__len__", "__contains__")
_LENGTH: Any = object()  # the key of a list's length, which only a change to the whole affects
_VIEW_METHODS = {
    type(getattr(kind(), name)()): name for kind in (dict, OrderedDict) for name in ("keys", "values", "items")
}


def base_of(tracer: Tracer, container: Any) -> type | None:
    """The built-in container that it behaves as, if it does."""
    kind = type(container)
    if kind in _BASES:
        return _BASES[kind]
    built_in = next((x for x in kind.__mro__ if x in _BASES), None)
    if built_in is None or not all(is_heap_type(x) or x in _BASES or x is object for x in kind.__mro__):
        return None
    inherited = [attributes.class_attribute(tracer, kind, x) is attributes.lookup(built_in, x) for x in _PROTOCOL]
    return _BASES[built_in] if all(inherited) else None


def dict_behind(tracer: Tracer, view: Any) -> tuple[Any, str] | None:
    """For a view of a dict that the call has taken: the dict, and the method that gave the view."""
    if type(view) not in _VIEW_METHODS or view not in tracer.local_objects:
        return None
    return gc.get_referents(view)[0], _VIEW_METHODS[type(view)]


def _is_own(tracer: Tracer, container: Any) -> bool:
    return container in tracer.local_objects or isinstance(container, tuple) or is_immutable(container)


def _space(container: Any) -> Namespace:
    return Namespace(container, container)


def as_key(tracer: Tracer, key: Any) -> Any:
    """The value, for Python to hash or compare."""
    kind = type(key := unwrap_computed(key))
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
    hashing, equality = (attributes.class_attribute(tracer, kind, name) for name in ("__hash__", "__eq__"))
    if getattr(hashing, "__objclass__", None) in (str, int) and getattr(equality, "__objclass__", None) in (str, int):
        tracer.guard("{} == {}", key, hashing.__objclass__.__getnewargs__(key)[0])
    elif equality is vars(object)["__eq__"] and (hashing is vars(object)["__hash__"] or isinstance(key, enum.Enum)):
        if key not in tracer.local_objects:
            tracer.guard("id({}) == {}", key, id(key))
    else:
        tracer.barrier(f"it hashes or compares a {kind.__name__}", key)
    return tracer.real(key)


def has_known_shape(tracer: Tracer, array: Any) -> bool:
    """Whether the array has NumPy's length and rows, and its shape is known without computing it."""
    is_selection = type(array) is LazyArray and not isinstance(array._expr, Expr)
    return not is_selection and libraries.template_of(array) is None


def length(tracer: Tracer, container: Any) -> int:
    if tracer.takes_for_array(container := unwrap_computed(container)):
        shape = tracer.attribute(container, "shape") if has_known_shape(tracer, container) else ()
        if shape and shape[0] is not None:
            return int(shape[0])
        return int(operations.apply(tracer, len, container))
    if view := dict_behind(tracer, container):
        container = view[0]
    if (base := base_of(tracer, container)) or is_immutable(container):
        if not _is_own(tracer, container):
            tracer.effects.read(_space(container), WHOLE if base is dict else _LENGTH)
            tracer.guard("len({}) == {}", container, len(container))
        return len(to_real(container))
    if method := attributes.special_method(tracer, container, "__len__"):
        return operator.index(as_key(tracer, tracer.call(method, container)))
    return int(tracer.run_unseen(f"it takes the length of a {type(container).__name__}", len, container))


def item(tracer: Tracer, container: Any, key: Any) -> Any:
    kind = type(container := unwrap_computed(container))
    if kind is np.ndarray and _is_one_real_element(tracer, container, key):
        return container[key]
    if tracer.takes_for_array(container) or purity.is_index_maker(container):
        return operations.apply(tracer, operator.getitem, container, key)
    base = base_of(tracer, container)
    if base is dict:
        return _value(tracer, container, as_key(tracer, key))
    if base in (list, tuple, deque) or (is_immutable(container) and not isinstance(container, type)):
        if is_immutable(key := as_key(tracer, key)):
            return _at(tracer, revealed(container), key)
    elif method := attributes.special_method(tracer, container, "__getitem__"):
        return tracer.call(method, container, key)
    elif isinstance(container, type) and not is_heap_type(container):
        return container[key]  # type: ignore[index]
    return tracer.run_unseen(f"it indexes a {kind.__name__}", operator.getitem, container, key)


def _is_one_real_element(tracer: Tracer, array: Any, key: Any) -> bool:
    """A call that will not be replayed gains nothing from a kernel that copies one number."""
    is_current = tracer.recording is None and not (tracer.work.inputs.written or tracer.is_dry_run)
    indices = key if type(key) is tuple else (key,)
    return (
        is_current
        and len(indices) == array.ndim
        and all(issubclass(type(x), int | np.integer) and type(x) is not bool for x in indices)
    )


def _at(tracer: Tracer, sequence: Any, index: Any) -> Any:
    if _is_own(tracer, sequence):
        return (
            tracer.local_objects.add(part) if type(part := sequence[index]) is list and type(index) is slice else part
        )
    places = range(length(tracer, sequence))
    sequence[index]  # for its errors
    if type(index) is slice:
        return tracer.local_objects.add([_at(tracer, sequence, place) for place in places[index]])
    stored = tracer.effects.read(_space(sequence), place := places[index])
    return tracer.observe(sequence[place], "{}[{}]", sequence, place) if stored is MISSING else stored


def has_key(tracer: Tracer, container: Any, key: Any) -> bool:
    """For a dict or a set, and a key that `as_key` gave."""
    if _is_own(tracer, container):
        return key in container
    if tracer.effects.read(_space(container), key) is not MISSING:
        return True
    tracer.guard("{} in {}" if key in container else "{} not in {}", key, container)
    return key in container


def _value(tracer: Tracer, mapping: Any, key: Any) -> Any:
    is_own = _is_own(tracer, mapping)
    if not is_own and (stored := tracer.effects.read(_space(mapping), key)) is not MISSING:
        return stored
    if key in mapping:
        if type(mapping) is not dict:  # a guard must not make a default
            has_key(tracer, mapping, key)
        return mapping[key] if is_own else tracer.observe(mapping[key], "{}[{}]", mapping, key)
    has_key(tracer, mapping, key)
    if type(mapping) is defaultdict and mapping.default_factory is not None:
        store_item(tracer, mapping, key, value := tracer.call(attributes.part(tracer, mapping, "default_factory")))
        return value
    if hasattr(type(mapping), "__missing__"):
        return tracer.run_unseen(f"it asks a {type(mapping).__name__} for a default", operator.getitem, mapping, key)
    raise KeyError(key)


def keys_of(tracer: Tracer, container: Any) -> list[Any]:
    """The keys of a dict or the items of a set, in their order."""
    if _is_own(tracer, container):
        return list(container)
    tracer.effects.read(_space(container))
    keys = tuple(container)
    if set(map(type, keys)) <= {str}:
        tracer.guard("tuple({}) == {}", container, keys)
        return list(keys)
    return [as_key(tracer, key) for key in tracer.observe(keys, "tuple({})", container)]


def store_item(tracer: Tracer, container: Any, key: Any, value: Any) -> None:
    if tracer.takes_for_array(container := unwrap_computed(container)):
        operations.apply(tracer, operator.setitem, container, key, value)
        return
    base = base_of(tracer, container)
    if base in (dict, list, deque):
        key = as_key(tracer, key)
        if container in tracer.local_objects:
            container[key] = tracer.listed(value) if type(key) is slice and base is list else value
            return
        if base is dict or (isinstance(key, int | np.integer) and -(count := length(tracer, container)) <= key < count):
            hash(key)  # for its error
            place = key if base is dict else int(key) % count
            tracer.effects.add(_space(container), place, operator.setitem, container, key, value)
            return
    elif method := attributes.special_method(tracer, container, "__setitem__"):
        tracer.call(method, container, key, value)
        return
    tracer.run_unseen(f"it assigns to a {type(container).__name__}", operator.setitem, container, key, value)


def delete_item(tracer: Tracer, container: Any, key: Any) -> None:
    if container in tracer.local_objects and base_of(tracer, container):
        del container[as_key(tracer, key)]
    else:
        tracer.run_unseen(f"it deletes from a {type(container).__name__}", operator.delitem, container, key)


def contains(tracer: Tracer, container: Any, wanted: Any, are_equal: Any) -> bool:
    """`are_equal` tells whether an item is the wanted one."""
    container = unwrap_computed(container)
    view = dict_behind(tracer, container)
    base = None if tracer.takes_for_array(container) else base_of(tracer, container)
    if base in (dict, set) or (view and view[1] == "keys"):
        return has_key(tracer, view[0] if view else container, as_key(tracer, wanted))
    if base or view or (container in tracer.local_objects and hasattr(type(container), "__next__")):
        return any(map(are_equal, tracer.iterate(container)))
    if method := attributes.special_method(tracer, container, "__contains__"):
        return tracer.truth(tracer.call(method, container, wanted))
    return bool(unseen.call_on_host(tracer, operator.contains, (container, wanted), {}))


def items_of(tracer: Tracer, sequence: Any) -> list[Any]:
    """The items of a list or a tuple."""
    if _is_own(tracer, sequence):
        return list(sequence)
    return [_at(tracer, sequence, place) for place in range(length(tracer, sequence))]


def as_dict(tracer: Tracer, mapping: Any) -> dict[Any, Any]:
    """The call's own dict with the same items."""
    if base_of(tracer, mapping) is dict:
        keys = keys_of(tracer, mapping)
    elif isinstance(mapping, dict):  # where CPython passes some of a subclass's methods over
        return tracer.local_objects.add({**tracer.run_unseen(f"it copies a {type(mapping).__name__}", dict, mapping)})
    else:
        keys = [as_key(tracer, key) for key in tracer.iterate(tracer.call(tracer.attribute(mapping, "keys")))]
    return tracer.local_objects.add({key: item(tracer, mapping, key) for key in keys})


def plain_copy(tracer: Tracer, value: Any, depth: int = 0) -> Any:
    """A copy that a pure function can take, if the value is nothing but plain values in containers. Else MISSING."""
    kind = type(value := unwrap_computed(value))
    if is_immutable(value):
        return value
    if depth > 16 or kind not in (list, tuple, dict, set):
        return MISSING
    if kind is set:
        return set(keys) if is_immutable(keys := tuple(keys_of(tracer, value))) else MISSING
    items = list(as_dict(tracer, value).items()) if kind is dict else items_of(tracer, value)
    copies = [plain_copy(tracer, x, depth + 1) for x in items]
    if any(x is MISSING for x in copies):
        return MISSING
    if kind is dict:
        tracer.tape.guard_values(numbers_in(copies))
        return dict(map(tree_to_real, copies))
    return kind(copies)


def call_method(tracer: Tracer, container: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A built-in method of a container, or MISSING if it has to be a real call."""
    base, is_own = base_of(tracer, container), container in tracer.local_objects
    if base is dict:
        return _dict_method(tracer, container, name, args, kwargs)
    if kwargs or base is None or base is tuple:
        return MISSING
    match name, args:
        case "append", [value] if not is_own and base is not set:
            return tracer.effects.add(_space(container), WHOLE, base.append, container, value)  # type: ignore[attr-defined]
        case "extend", [values] if base is not set:
            is_sequence = base_of(tracer, values) in (list, tuple, deque)  # which may be the container itself
            for value in tracer.listed(values) if is_sequence else tracer.iterate(values):
                call_method(tracer, container, "append", (value,), {})
            return None
        case "copy", [] if type(container) is list:
            return tracer.local_objects.add(items_of(tracer, container))
        case (("append" | "appendleft"), [_]) | (("clear" | "reverse" | "pop" | "popleft"), []) if is_own:
            return getattr(base, name)(container, *args)
        case (("pop" | "insert" | "add" | "discard"), [key, *rest]) if is_own:
            return getattr(base, name)(container, as_key(tracer, key), *rest)
        case "update", [values] if is_own:
            return container.update(as_key(tracer, x) for x in tracer.iterate(values))
    return MISSING


def _dict_method(tracer: Tracer, mapping: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    match name, args:
        case "update", [] | [_]:
            for key, value in itertools.chain(pairs_of(tracer, args[0]) if args else (), kwargs.items()):
                store_item(tracer, mapping, key, value)
            return None
        case _ if kwargs:
            return MISSING
        case (("get" | "setdefault"), [key] | [key, _]):
            default = args[1] if len(args) > 1 else None
            if has_key(tracer, mapping, key := as_key(tracer, key)):
                return _value(tracer, mapping, key)
            if name == "setdefault":
                store_item(tracer, mapping, key, default)
            return default
        case (("keys" | "values" | "items"), []):
            return tracer.local_objects.add(
                getattr(OrderedDict if isinstance(mapping, OrderedDict) else dict, name)(mapping)
            )
        case "copy", [] if type(mapping) is dict:
            return as_dict(tracer, mapping)
        case "pop", [key] | [key, _] if mapping in tracer.local_objects:
            return mapping.pop(as_key(tracer, key), *args[1:])
    return MISSING


def pairs_of(tracer: Tracer, source: Any) -> Iterable[tuple[Any, Any]]:
    """What `dict` would take from a mapping, or from pairs. Each pair is taken in its turn."""
    if hasattr(type(source), "keys"):
        return list(as_dict(tracer, source).items())
    return ((as_key(tracer, key), value) for key, value in tracer.iterate(source, (None, None)))
