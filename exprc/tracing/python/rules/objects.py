"""Rules for the built-in functions about types and attributes. They answer for a lazy array as for the real one."""

from __future__ import annotations

import abc
import enum
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.tracing.python import attribute_stores, attributes
from exprc.tracing.python.classes import class_attribute, lookup, type_of
from exprc.tracing.python.rules.registry import rule_for
from exprc.tracing.values.introspection import MISSING, is_heap_type
from exprc.tracing.values.proxies import BoundMethod, LazyArray, ReplayConstant, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


@rule_for(type)
def _type(tracer: Tracer, value: Any, /) -> Any:
    return type_of(value)


def _are_ordinary(tracer: Tracer, classes: Any) -> bool:
    """Return whether testing for these classes runs none of the user's code."""
    if isinstance(classes, tuple | types.UnionType):
        members = classes if isinstance(classes, tuple) else classes.__args__
        return all(_are_ordinary(tracer, member) for member in members)
    if type(classes) is abc.ABCMeta:  # It may get new subclasses by `register`, which changes this token.
        tracer.guard("{}() == {}", ReplayConstant(abc.get_cache_token), abc.get_cache_token())
    if type(classes) in (type, abc.ABCMeta, enum.EnumType):
        return True
    return isinstance(classes, type) and type(classes).__instancecheck__ is type.__instancecheck__


@rule_for(isinstance)
def _isinstance(tracer: Tracer, value: Any, classes: Any, /) -> Any:
    value = unwrap_computed(value)
    kind = type_of(value)
    if not _are_ordinary(tracer, classes) or lookup(kind, "__class__") is not vars(object)["__class__"]:
        return MISSING
    if issubclass(kind, classes):
        return True
    # Inside `jit`, a tensor or a Dask array passes for an expression, and for one of NumPy's arrays too.
    is_dense = (type(value) is LazyArray and value._is_dense) or type(value) is Tensor or tracer.is_dask_array(value)
    if not is_dense:
        return False
    has_numpy_type = kind is np.ndarray or issubclass(kind, np.generic)
    return (not has_numpy_type and issubclass(np.ndarray, classes)) or issubclass(Expr, classes)


@rule_for(issubclass)
def _issubclass(tracer: Tracer, kind: Any, classes: Any, /) -> Any:
    return issubclass(kind, classes) if _are_ordinary(tracer, classes) and isinstance(kind, type) else MISSING


@rule_for(np.isscalar)
def _isscalar(tracer: Tracer, element: Any) -> Any:
    if type(unwrap_computed(element)) is LazyArray:
        return issubclass(type_of(element), np.generic)
    return np.isscalar(to_real(element))


@rule_for(callable)
def _callable(tracer: Tracer, value: Any, /) -> Any:
    return type(value) is BoundMethod or class_attribute(tracer, type_of(value), "__call__") is not MISSING


@rule_for(id)
def _id(tracer: Tracer, value: Any, /) -> Any:
    if not tracer.recording:
        return id(value) if value in tracer.local_objects else MISSING
    if not tracer.recording.sources.variable_of(value):
        return MISSING
    tracer.guard("id({}) == {}", value, id(tracer.real(value)))
    return id(tracer.real(value))


@rule_for(getattr)
def _getattr(tracer: Tracer, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    if type(name) is not str:
        return MISSING
    try:
        return tracer.attribute(owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


@rule_for(hasattr)
def _hasattr(tracer: Tracer, owner: Any, name: Any, /) -> Any:
    if type(name) is not str:
        return MISSING
    owner = unwrap_computed(owner)
    if type(owner) is np.ndarray or (type(owner) is LazyArray and not owner._is_dense and owner._library is None):
        return hasattr(type_of(owner), name)
    absent = object()
    return _getattr(tracer, owner, name, absent) is not absent


@rule_for(setattr)
def _setattr(tracer: Tracer, owner: Any, name: Any, value: Any, /) -> Any:
    return attribute_stores.store(tracer, owner, name, value) if type(name) is str else MISSING


def _is_python_instance(value: Any) -> bool:
    """Return whether it is an instance of a class written in Python, and no class or array."""
    is_class_or_array = isinstance(value, type | np.ndarray) or type(value) in (LazyArray, Tensor)
    return is_heap_type(type(value)) and not is_class_or_array


@rule_for(object.__setattr__)
def _object_setattr(tracer: Tracer, owner: Any, name: Any, value: Any, /) -> Any:
    if not _is_python_instance(owner) or type(name) is not str:
        return MISSING
    attribute_stores.store_generic(tracer, owner, name, value)
    return None


@rule_for(object.__getattribute__)
def _object_getattribute(tracer: Tracer, owner: Any, name: Any, /) -> Any:
    if not _is_python_instance(owner) or type(name) is not str:
        return MISSING
    return attributes.read_generic(tracer, owner, name)


@rule_for(vars)
def _vars(tracer: Tracer, owner: Any, /) -> Any:
    has_instance_dict = type(owner).__dictoffset__ and not isinstance(owner, type)
    return tracer.attribute(owner, "__dict__") if has_instance_dict else MISSING


@rule_for(super)
def _super(tracer: Tracer, start: Any, instance: Any, /) -> Any:
    return super(start, instance)
