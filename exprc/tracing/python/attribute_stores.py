"""Carries out `owner.name = value` step by step as Python does, so that setters and `__setattr__` are seen into too.

A store to a local object is made at once. A store to an outside object is deferred, if it cannot fail.
"""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.tracing.array_calls import operations
from exprc.tracing.effects import Namespace
from exprc.tracing.python import classes
from exprc.tracing.python.classes import class_attribute, lookup
from exprc.tracing.values.introspection import is_heap_type
from exprc.tracing.values.proxies import is_immutable, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def store(tracer: Tracer, owner: Any, name: str, value: Any) -> None:
    owner = unwrap_computed(owner)
    kind = type(owner)
    is_array = tracer.takes_for_array(owner) and not isinstance(owner, Expr)
    setter = None if is_array else lookup(kind, "__setattr__")
    if is_array and name in ("real", "imag") and _is_complex_array(tracer, owner):
        operations.apply(tracer, operator.setitem, tracer.attribute(owner, name), Ellipsis, value)
    elif type(setter) is types.FunctionType:
        tracer.call(class_attribute(tracer, kind, "__setattr__"), owner, name, value)
    elif kind is types.ModuleType and not name.startswith("__"):
        tracer.effects.add(Namespace(vars(owner), owner, "{}.__dict__"), name, setattr, owner, name, value)
    elif setter is vars(type)["__setattr__"] and _is_ordinary_class_store(owner, name):
        tracer.effects.add(Namespace(owner, owner), name, setattr, owner, name, value)
    elif classes.is_ordinary_method(setter, "__setattr__") and not is_immutable(owner):
        store_generic(tracer, owner, name, value, setattr)
    else:
        tracer.run_unseen(f"it sets `{name}` of a {classes.type_of(owner).__name__}", setattr, owner, name, value)


def store_generic(tracer: Tracer, owner: Any, name: str, value: Any, function: Any = object.__setattr__) -> None:
    """Do what `object.__setattr__` does. Where no setter takes the store, `function` makes it."""
    kind, is_local = type(owner), owner in tracer.local_objects
    classes.apply_class_stores(tracer, name)
    found = lookup(kind, name)
    if type(found) is property and found.fset is not None:
        tracer.call(classes.built_in_field(tracer, class_attribute(tracer, kind, name), "fset"), owner, value)
    elif classes.has_python_method(type(found), "__set__"):
        descriptor = class_attribute(tracer, kind, name)
        tracer.call(classes.special_method(tracer, descriptor, "__set__"), descriptor, owner, value)
    elif is_local and (kind in (types.FunctionType, types.CellType) or _is_ordinary_instance_store(kind, found)):
        _guard_against_setters(tracer, kind, name)
        function(owner, name, value)
    elif _is_ordinary_instance_store(kind, found):
        _guard_against_setters(tracer, kind, name)
        tracer.effects.add(classes.instance_namespace(owner, found), name, function, owner, name, value)
    else:
        tracer.run_unseen(f"it sets `{name}` of a {kind.__name__}", function, owner, name, value)


def _is_complex_array(tracer: Tracer, array: Any) -> bool:
    """Return whether it is a complex array of NumPy's or a complex tensor, whose parts can be assigned to."""
    return classes.type_of(array) in (np.ndarray, Tensor) and tracer.attribute(array, "dtype").kind == "c"


def _is_ordinary_class_store(kind: type, name: str) -> bool:
    """Return whether a store to the class only goes to its dict, and cannot fail."""
    return is_heap_type(kind) and not hasattr(type(kind), name) and not name.startswith("__")


def _is_ordinary_instance_store(kind: type, found: Any) -> bool:
    """Return whether the store goes to a slot or to the object's dict, and cannot fail."""
    if type(found) is types.MemberDescriptorType:
        return is_heap_type(found.__objclass__)
    return bool(kind.__dictoffset__) and not hasattr(type(found), "__set__") and not hasattr(type(found), "__delete__")


def _guard_against_setters(tracer: Tracer, kind: type, name: str) -> None:
    """Guard that the class goes on putting no code between the assignment and the store."""
    class_attribute(tracer, kind, name)
    class_attribute(tracer, kind, "__setattr__")
