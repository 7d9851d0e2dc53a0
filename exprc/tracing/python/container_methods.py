"""Carries out the common methods of Python's containers, such as `append` and `get`, without a barrier."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from typing import TYPE_CHECKING, Any

from exprc.tracing.effects import WHOLE
from exprc.tracing.python import containers
from exprc.tracing.python.containers import as_key
from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def call_method(tracer: Tracer, container: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a built-in method of a container, or return MISSING if that has to be unseen code."""
    base: Any = containers.base_of(tracer, container)
    is_local = container in tracer.local_objects
    if base is dict:
        return _call_dict_method(tracer, container, name, args, kwargs)
    if kwargs or base is None or base is tuple:
        return MISSING
    match name, args:
        case "append", [value] if not is_local and base is not set:
            return tracer.effects.add(containers.namespace_of(container), WHOLE, base.append, container, value)
        case "extend", [values] if base is not set:
            # A sequence is copied first, because it may be the container itself.
            is_sequence = containers.base_of(tracer, values) in (list, tuple, deque)
            for value in tracer.listed(values) if is_sequence else tracer.iterate(values):
                call_method(tracer, container, "append", (value,), {})
            return None
        case "copy", [] if type(container) is list:
            return tracer.local_objects.add(containers.items_of(tracer, container))
        case (("append" | "appendleft"), [_]) | (("clear" | "reverse" | "pop" | "popleft"), []) if is_local:
            return getattr(base, name)(container, *args)
        case (("pop" | "insert" | "add" | "discard"), [key, *rest]) if is_local:
            return getattr(base, name)(container, as_key(tracer, key), *rest)
        case "update", [values] if is_local:
            return container.update(as_key(tracer, value) for value in tracer.iterate(values))
    return MISSING


def _call_dict_method(tracer: Tracer, mapping: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    match name, args:
        case "update", [] | [_]:
            pairs = containers.pairs_of(tracer, args[0]) if args else ()
            for key, value in itertools.chain(pairs, kwargs.items()):
                containers.store_item(tracer, mapping, key, value)
            return None
        case _ if kwargs:
            return MISSING
        case (("get" | "setdefault"), [key] | [key, _]):
            key = as_key(tracer, key)
            if containers.has_key(tracer, mapping, key):
                return containers.dict_item(tracer, mapping, key)
            default = args[1] if len(args) > 1 else None
            if name == "setdefault":
                containers.store_item(tracer, mapping, key, default)
            return default
        case (("keys" | "values" | "items"), []):
            built_in = OrderedDict if isinstance(mapping, OrderedDict) else dict
            return tracer.local_objects.add(getattr(built_in, name)(mapping))
        case "copy", [] if type(mapping) is dict:
            return containers.as_dict(tracer, mapping)
        case "pop", [key] | [key, _] if mapping in tracer.local_objects:
            return mapping.pop(as_key(tracer, key), *args[1:])
    return MISSING
