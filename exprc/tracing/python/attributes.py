"""Reads `owner.name` step by step as Python does, so that properties and `__getattr__` are seen into too."""

from __future__ import annotations

import collections
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.engines.tensor import Tensor
from exprc.tracing.array_calls import operations
from exprc.tracing.effects import Namespace
from exprc.tracing.host_calls import libraries, purity, unseen
from exprc.tracing.python import classes
from exprc.tracing.python.classes import built_in_field, class_attribute, has_python_method, lookup, type_of
from exprc.tracing.replay.sources import attribute_of
from exprc.tracing.values.introspection import MISSING, instance_dict, slot_value, type_name
from exprc.tracing.values.proxies import (
    BoundMethod,
    LazyArray,
    Property,
    ReplayConstant,
    is_immutable,
    to_real,
    unwrap_computed,
)

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# Of an array's attributes, the first follow from its shape and dtype, and the second are views of it.
_LAYOUT_ATTRIBUTES = frozenset(("shape", "ndim", "size", "dtype", "itemsize", "nbytes"))
_VIEW_ATTRIBUTES = frozenset(("T", "mT", "real", "imag"))
# These descriptors only fetch a value: one from a slot, and the other from a named tuple.
_FIELD_TYPES = (types.MemberDescriptorType, type(vars(collections.namedtuple("Pair", "first second"))["first"]))
# The `__getattr__` of these packages' modules only imports a part on its first use.
_LAZILY_IMPORTING = ("numpy", "scipy", "exprc")


def read(tracer: Tracer, owner: Any, name: str) -> Any:
    owner = unwrap_computed(owner)
    kind = type(owner)
    if kind is TracedNumber:
        return _of_number(owner, name)
    if kind is LazyArray or kind is np.ndarray or kind is Tensor or kind is np.memmap or tracer.is_foreign(owner):
        return _of_array(tracer, owner, name)
    if issubclass(kind, Expr) and _is_inherited_from_expr(kind, name):
        return _of_array(tracer, owner, name)
    if purity.is_generator(owner) and callable(getattr(kind, name, None)):  # Its methods cannot be replaced.
        return getattr(owner, name)
    if kind is types.ModuleType:
        return _of_module(tracer, owner, name)
    if is_immutable(owner):
        return getattr(owner, name)
    if issubclass(kind, type):
        return _of_class(tracer, owner, name)
    if kind is super:
        return _of_super(tracer, owner, name)
    if kind is types.MethodType:
        if name in ("__self__", "__func__"):
            return built_in_field(tracer, owner, name)
        return read(tracer, built_in_field(tracer, owner, "__func__"), name)
    return _of_instance(tracer, owner, name)


def is_read_directly(owner: Any, name: str) -> bool:
    """Return whether reading the attribute runs no code."""
    kind = type(owner)
    if has_python_method(kind, "__getattribute__") or has_python_method(kind, "__getattr__"):
        return False
    found = lookup(owner if issubclass(kind, type) else kind, name)
    return type(found) is types.MemberDescriptorType or not hasattr(type(found), "__get__")


def only_fetches(owner: Any, name: str) -> bool:
    """Return whether reading the attribute runs no code, except to bind a method or take a named tuple's item."""
    kind = type(owner)
    if kind is types.ModuleType:
        return name in vars(owner) or owner.__name__.partition(".")[0] in _LAZILY_IMPORTING
    if has_python_method(kind, "__getattribute__") or has_python_method(kind, "__getattr__") or kind is super:
        return False
    found = lookup(owner if issubclass(kind, type) else kind, name)
    if issubclass(kind, type) and _class_read_runs_code(owner, name):
        return False
    is_method = type(found) in (types.FunctionType, staticmethod)
    return is_method or type(found) in _FIELD_TYPES or not hasattr(type(found), "__get__")


def _read_unseen(tracer: Tracer, owner: Any, name: str) -> Any:
    why = f"it reads `{name}` of a {type(to_real(owner)).__name__}, which exprc cannot see into"
    return tracer.run_unseen(why, getattr, owner, name)


def _read_guarded(tracer: Tracer, owner: Any, name: str) -> Any:
    """Read an attribute of an outside object where that runs no code, so that a guard can do just the same."""
    try:
        value = getattr(owner, name)
    except AttributeError:
        tracer.guard("not hasattr({}, {})", owner, name)
        raise
    return tracer.observe(value, attribute_of("{}", name), owner)


def _is_python_descriptor(found: Any) -> bool:
    return has_python_method(type(found), "__get__")


# Numbers and arrays


def _of_number(number: TracedNumber, name: str) -> Any:
    found = getattr(number._value, name)
    if name in _LAYOUT_ATTRIBUTES:
        return found
    if name in ("real", "imag") and isinstance(number._value, complex | np.complexfloating):
        return number.part(name)
    return BoundMethod(number, name) if callable(found) else getattr(revealed(number), name)


def _is_inherited_from_expr(kind: type, name: str) -> bool:
    """Return whether it is a public attribute of all expressions, which this subclass does not override."""
    found = lookup(Expr, name)
    return found is not MISSING and lookup(kind, name) is found and name[0] != "_"


def _of_array(tracer: Tracer, array: Any, name: str) -> Any:
    kind, template = type(array), libraries.template_of(array)
    if template is not None:
        return _of_foreign_array(tracer, array, template, name)
    if name == "__class__":
        return type_of(array)
    if name in _LAYOUT_ATTRIBUTES:
        if kind is LazyArray and isinstance(array._expr, Expr):
            value = getattr(array._expr, name)
            return tracer.sizes.traced(value) if tracer.sizes else value
        if kind is np.ndarray and not (tracer.sizes and tracer.sizes.of_array(array)):
            tracer.check_known(array)  # Its layout is guarded already, if it has a source.
            return getattr(array, name)
    if name in _LAYOUT_ATTRIBUTES or name in _VIEW_ATTRIBUTES:
        return operations.apply(tracer, Property(name), array)
    if kind is Tensor and name == "engine":
        tracer.check_known(array)
        return tracer.observe(array.engine, "{}._engine", array)
    is_expr_method = name[0] != "_" and callable(getattr(Expr, name, None))
    if is_expr_method or callable(getattr(np.ndarray, name, None)):
        return BoundMethod(array, name)
    if tracer.stands_for_dask(array):
        return _read_unseen(tracer, array, name)
    if kind is LazyArray and not hasattr(type_of(array), name):
        raise AttributeError(f"'{type_name(type_of(array))}' object has no attribute '{name}'")
    if kind is Tensor and hasattr(Tensor, name):
        return _read_unseen(tracer, array, name)
    if kind in (np.ndarray, Tensor) and not hasattr(np.ndarray, name):
        return getattr(array, name)  # This raises.
    return unseen.call_on_host(tracer, Property(name), (array,), {})


def _of_foreign_array(tracer: Tracer, array: Any, template: Any, name: str) -> Any:
    if name == "ndim" or (name == "shape" and type(template.shape) is tuple):
        if type(array) is LazyArray:
            return getattr(array._expr, name)
        return tracer.observe(getattr(array, name), attribute_of("{}", name), array)
    return BoundMethod(array, name) if libraries.may_fuse_method(template, name) else _read_unseen(tracer, array, name)


# Modules and classes


def _of_module(tracer: Tracer, module: types.ModuleType, name: str) -> Any:
    names = vars(module)
    if (stored := tracer.effects.read(Namespace(names, module, "{}.__dict__"), name)) is not MISSING:
        return stored
    calls_getattr = name not in names and "__getattr__" in names
    if calls_getattr and module.__name__.partition(".")[0] not in _LAZILY_IMPORTING:
        return _read_unseen(tracer, module, name)
    return _read_guarded(tracer, module, name)


def _of_class(tracer: Tracer, kind: type, name: str) -> Any:
    classes.apply_class_stores(tracer, name, besides=kind)
    stored = tracer.effects.read(Namespace(kind, kind), name)
    if stored is not MISSING:  # A descriptor must be in its class before it is read.
        return _read_unseen(tracer, kind, name) if hasattr(type(stored), "__get__") else stored
    return _read_unseen(tracer, kind, name) if _class_read_runs_code(kind, name) else _read_guarded(tracer, kind, name)


def _class_read_runs_code(kind: type, name: str) -> bool:
    metaclass, found = type(kind), lookup(kind, name)
    if has_python_method(metaclass, "__getattribute__"):
        return True
    if found is MISSING and lookup(metaclass, "__getattr__") is not MISSING:
        return True
    in_metaclass = lookup(metaclass, name)
    if type(in_metaclass) is property or _is_python_descriptor(in_metaclass):
        return True
    # Python 3.11 keeps the members of an enumeration behind a descriptor, which only fetches them.
    return _is_python_descriptor(found) and name not in vars(kind).get("_member_map_", ())


def _of_super(tracer: Tracer, parent: Any, name: str) -> Any:
    kind, instance, start = parent.__self_class__, parent.__self__, parent.__thisclass__
    classes.apply_class_stores(tracer, name)
    found = _lookup_after(kind, start, name)
    found = tracer.observe(found, "{}({}, {}, {})", ReplayConstant(_lookup_after), kind, start, name)
    if found is MISSING:
        return getattr(parent, name)
    return classes.bind(tracer, found, None if instance is kind else instance, kind)


def _lookup_after(kind: type, start: type, name: str) -> Any:
    """Return what `lookup` does, but search only the classes that come after `start`."""
    bases = kind.__mro__[kind.__mro__.index(start) + 1 :]
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


# Instances


def _of_instance(tracer: Tracer, owner: Any, name: str) -> Any:
    kind = type(owner)
    getter, fallback = lookup(kind, "__getattribute__"), lookup(kind, "__getattr__")
    if type(getter) is not types.FunctionType and not classes.is_ordinary_method(getter, "__getattribute__"):
        return _read_unseen(tracer, owner, name)
    try:
        if type(getter) is types.FunctionType:
            return tracer.call(class_attribute(tracer, kind, "__getattribute__"), owner, name)
        return read_generic(tracer, owner, name, is_direct=fallback is MISSING)
    except AttributeError:
        if class_attribute(tracer, kind, "__getattr__") is MISSING:
            raise
    return tracer.call(classes.bind(tracer, fallback, owner, kind), name)


def read_generic(tracer: Tracer, owner: Any, name: str, is_direct: bool = False) -> Any:
    """Do what `object.__getattribute__` does. If `is_direct`, `owner.name` does no more, so a guard may say that.

    A data descriptor of the class comes first, then the instance's own attribute, and then any other of the class.
    """
    kind = type(owner)
    needs_no_guard = owner in tracer.local_objects or (issubclass(kind, tuple) and not kind.__dictoffset__)
    classes.apply_class_stores(tracer, name)
    found, attributes = lookup(kind, name), instance_dict(owner)
    if name == "__class__" and type(found) is types.GetSetDescriptorType:
        return kind
    is_field = _is_field(found, name)
    if not is_field and (hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")):
        return classes.bind(tracer, class_attribute(tracer, kind, name), owner, kind)

    if needs_no_guard:
        class_attribute(tracer, kind, name)  # The class still comes from outside, and may gain a data descriptor.
        if is_field:
            value = found.__get__(owner)
            return tracer.local_objects.add(value) if name == "__dict__" else value
        return attributes[name] if name in attributes else _from_class(tracer, owner, name)

    is_slot = type(found) is types.MemberDescriptorType
    if kind.__dictoffset__ or is_slot:
        stored = tracer.effects.read(classes.instance_namespace(owner, found), name)
        if stored is not MISSING:
            return stored
    is_in_instance = is_field or name in attributes
    if is_direct and (is_in_instance or not _is_python_descriptor(found)):
        return _read_guarded(tracer, owner, name)
    if is_in_instance:
        if is_slot and slot_value(found, owner) is MISSING:
            tracer.stop_recording(f"it reads the empty slot `{name}`")
        return tracer.observe(object.__getattribute__(owner, name), "object.__getattribute__({}, {})", owner, name)
    if kind.__dictoffset__:
        tracer.guard("{} not in {}.__dict__", name, owner)
    return _from_class(tracer, owner, name)


def _is_field(found: Any, name: str) -> bool:
    """Return whether the class's attribute is a descriptor that only fetches a value from the instance."""
    if type(found) is types.GetSetDescriptorType:
        return name == "__dict__" or found.__objclass__ in classes.ORDINARY_TYPES
    return type(found) in _FIELD_TYPES


def _from_class(tracer: Tracer, owner: Any, name: str) -> Any:
    found = class_attribute(tracer, type(owner), name)
    if found is MISSING:
        raise AttributeError(f"'{type(owner).__name__}' object has no attribute '{name}'", name=name, obj=owner)
    return classes.bind(tracer, found, owner, type(owner))
