"""Models of the built-in functions about types and attributes. They answer for a lazy array as for the real one."""

from __future__ import annotations

import abc
import enum
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.tracing.python import attributes
from exprc.tracing.python.rules.registry import rule_for
from exprc.tracing.values.introspection import MISSING, is_heap_type
from exprc.tracing.values.proxies import BoundMethod, LazyArray, ReplayConstant, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


@rule_for(type)
def _type(tracer: Tracer, value: Any, /) -> Any:
    return attributes.type_of(tracer, value)


def _are_ordinary(tracer: Tracer, classes: Any) -> bool:
    """Whether testing for these classes runs none of the user's code."""
    if isinstance(classes, tuple | types.UnionType):
        return all(_are_ordinary(tracer, x) for x in (classes if isinstance(classes, tuple) else classes.__args__))
    if type(classes) is abc.ABCMeta:  # which may get new subclasses by `register`
        tracer.guard("{}() == {}", ReplayConstant(abc.get_cache_token), abc.get_cache_token())
    return type(classes) in (type, abc.ABCMeta, enum.EnumType) or (
        isinstance(classes, type) and type(classes).__instancecheck__ is type.__instancecheck__
    )


@rule_for(isinstance)
def _isinstance(tracer: Tracer, value: Any, classes: Any, /) -> Any:
    kind = attributes.type_of(tracer, value := unwrap_computed(value))
    if not _are_ordinary(tracer, classes) or attributes.lookup(kind, "__class__") is not vars(object)["__class__"]:
        return MISSING
    # Inside `jit`, a tensor and an expression have all that an array has.
    is_expression = (
        (type(value) is LazyArray and value._is_dense) or type(value) is Tensor or tracer.is_dask_array(value)
    )
    others = (
        (np.ndarray, Expr) if is_expression and kind is not np.ndarray and not issubclass(kind, np.generic) else (Expr,)
    )
    return issubclass(kind, classes) or (is_expression and any(issubclass(x, classes) for x in others))


@rule_for(issubclass)
def _issubclass(tracer: Tracer, kind: Any, classes: Any, /) -> Any:
    return issubclass(kind, classes) if _are_ordinary(tracer, classes) and isinstance(kind, type) else MISSING


@rule_for(np.isscalar)
def _isscalar(tracer: Tracer, element: Any) -> Any:
    return (
        issubclass(attributes.type_of(tracer, element), np.generic)
        if type(unwrap_computed(element)) is LazyArray
        else np.isscalar(to_real(element))
    )


@rule_for(callable)
def _callable(tracer: Tracer, value: Any, /) -> Any:
    return (
        type(value) is BoundMethod
        or attributes.class_attribute(tracer, attributes.type_of(tracer, value), "__call__") is not MISSING
    )


@rule_for(id)
def _id(tracer: Tracer, value: Any, /) -> Any:
    if not tracer.recording or not tracer.recording.sources.variable_of(value):
        return id(value) if value in tracer.local_objects and not tracer.recording else MISSING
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
        return hasattr(attributes.type_of(tracer, owner), name)
    absent = object()
    return _getattr(tracer, owner, name, absent) is not absent


@rule_for(setattr)
def _setattr(tracer: Tracer, owner: Any, name: Any, value: Any, /) -> Any:
    return attributes.store(tracer, owner, name, value) if type(name) is str else MISSING


def _is_instance(value: Any) -> bool:
    return (
        is_heap_type(type(value))
        and not isinstance(value, type | np.ndarray)
        and type(value) not in (LazyArray, Tensor)
    )


@rule_for(object.__setattr__)
def _object_setattr(tracer: Tracer, owner: Any, name: Any, value: Any, /) -> Any:
    return (
        attributes.store_generic(tracer, owner, name, value) if _is_instance(owner) and type(name) is str else MISSING
    )


@rule_for(object.__getattribute__)
def _object_getattribute(tracer: Tracer, owner: Any, name: Any, /) -> Any:
    return attributes.generic(tracer, owner, name) if _is_instance(owner) and type(name) is str else MISSING


@rule_for(vars)
def _vars(tracer: Tracer, owner: Any, /) -> Any:
    return (
        tracer.attribute(owner, "__dict__") if type(owner).__dictoffset__ and not isinstance(owner, type) else MISSING
    )


@rule_for(super)
def _super(tracer: Tracer, start: Any, instance: Any, /) -> Any:
    return super(start, instance)
