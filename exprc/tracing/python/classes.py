"""Looks attributes up on classes and binds them to instances, as Python does, with guards where a class can change."""

from __future__ import annotations

import collections
import functools
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber
from exprc.tracing.effects import Namespace
from exprc.tracing.replay.sources import attribute_of
from exprc.tracing.values.introspection import MISSING, instance_dict, is_heap_type
from exprc.tracing.values.proxies import BoundMethod, LazyArray, ReplayConstant, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# These types are written in C. Their attributes are found in the usual way, and are read without running anything.
ORDINARY_TYPES = (
    *(object, dict, list, tuple, set, frozenset, str, int, float, BaseException, types.SimpleNamespace),
    *(collections.deque, collections.OrderedDict, collections.defaultdict),
    *(property, staticmethod, classmethod, functools.partial),
    *(types.FunctionType, types.BuiltinFunctionType, types.GeneratorType, types.CellType, np.ufunc, type(np.sum)),
)
_BUILT_IN_METHOD_TYPES = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)


def type_of(value: Any) -> Any:
    """Return the type that the value has in the undecorated function."""
    value = unwrap_computed(value)
    kind = type(value)
    if kind is LazyArray:
        expr = value._expr
        if value._library is not None:
            return type(value._library)
        return expr.dtype.type if type(expr) is Expr and not expr.ndim else np.ndarray
    if kind is TracedNumber:
        return type(value._value)
    return types.BuiltinMethodType if kind is BoundMethod else kind


def lookup(kind: type, name: str) -> Any:
    """Return the attribute as the class or one of its bases holds it, or MISSING. This adds no guard."""
    for base in kind.__mro__:
        if (found := base.__dict__.get(name, MISSING)) is not MISSING:
            return found
    return MISSING


def has_python_method(kind: type, name: str) -> bool:
    """Return whether the class has a method of this name that is written in Python. This adds no guard."""
    return type(lookup(kind, name)) is types.FunctionType


def is_ordinary_method(method: Any, name: str) -> bool:
    """Return whether it is Python's usual method of this name, and not, say, `dict.__setitem__` as `__setattr__`."""
    return getattr(method, "__objclass__", None) in ORDINARY_TYPES and method.__name__ == name


def apply_class_stores(tracer: Tracer, name: str, besides: object = None) -> bool:
    """Make a barrier if a store to some class's attribute of this name waits, and return whether one did.

    Any object may inherit such an attribute, so a read of it cannot be answered from the waiting stores.
    """
    if not (tracer.effects.pending and tracer.effects.stores_to_class(name, besides)):
        return False
    tracer.barrier("it uses a class that it has changed")
    return True


def class_attribute(tracer: Tracer, kind: type, name: str) -> Any:
    """Return what `lookup` does, with a guard if the class can be changed."""
    found = lookup(kind, name)
    if not is_heap_type(kind):
        return found
    if apply_class_stores(tracer, name):
        return lookup(kind, name)
    if len(kind.__mro__) == 2 and name not in vars(kind):  # This is the usual case, and has a quicker guard.
        tracer.guard("len({}.__mro__) == 2", kind)
        tracer.guard("{} not in {}.__dict__", name, kind)
        return found
    return tracer.observe(found, "{}({}, {})", ReplayConstant(lookup), kind, name)


def special_method(tracer: Tracer, value: Any, name: str) -> Any:
    """Return the function that Python calls for an operator if that is written in Python, and otherwise None."""
    found = class_attribute(tracer, type(value), name) if is_heap_type(type(value)) else None
    return found if type(found) is types.FunctionType else None


def bound_special_method(tracer: Tracer | None, value: Any, name: str) -> Any:
    """Return a method that Python looks up on the class alone, such as `__enter__`, bound to the value."""
    kind = type(value)
    if tracer is not None:
        return bind(tracer, class_attribute(tracer, kind, name), value, kind)
    found = lookup(kind, name)
    return found.__get__(value, kind) if hasattr(type(found), "__get__") else found


def built_in_field(tracer: Tracer, owner: Any, name: str) -> Any:
    """Return a field of a method, a property or the like. It gets a guard if its owner comes from outside."""
    value = getattr(owner, name)
    if tracer.recording and tracer.recording.sources.variable_of(owner):
        return tracer.observe(value, attribute_of("{}", name), owner)
    return value


def bind(tracer: Tracer, found: Any, instance: Any, kind: type) -> Any:
    """Return what the descriptor protocol makes of a class's attribute, when it is read through the instance."""
    found_type = type(found)
    if found_type is staticmethod:
        return built_in_field(tracer, found, "__func__")
    if found_type is classmethod:
        return types.MethodType(built_in_field(tracer, found, "__func__"), kind)
    if found_type is property and instance is not None and found.fget is not None:
        return tracer.call(built_in_field(tracer, found, "fget"), instance)
    if found_type is types.FunctionType:
        return found if instance is None else types.MethodType(found, instance)
    if found_type in _BUILT_IN_METHOD_TYPES:
        if tracer.recording:
            tracer.recording.guards.add_for_function(found)
        return found.__get__(instance, kind)
    if getter := special_method(tracer, found, "__get__"):
        return tracer.call(getter, found, instance, kind)
    if lookup(found_type, "__get__") is MISSING:
        return found
    return tracer.run_unseen(f"it reads through a {found_type.__name__}", found_type.__get__, found, instance, kind)


def instance_namespace(owner: Any, found: Any) -> Namespace:
    """Return where an instance keeps an attribute, given what its class has under that name."""
    is_slot = type(found) is types.MemberDescriptorType
    return Namespace(owner, owner) if is_slot else Namespace(instance_dict(owner), owner, "{}.__dict__")
