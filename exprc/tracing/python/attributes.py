"""Reads and stores attributes as Python does, so that properties and `__getattr__` are seen too."""

from __future__ import annotations

import collections
import functools
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.engines.tensor import Tensor
from exprc.tracing.array_calls import operations
from exprc.tracing.effects import Namespace
from exprc.tracing.host_calls import libraries, purity, unseen
from exprc.tracing.replay.sources import attribute_of
from exprc.tracing.values.introspection import MISSING, instance_dict, is_heap_type, slot_value, type_name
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

_ABOUT_LAYOUT = frozenset(("shape", "ndim", "size", "dtype", "itemsize", "nbytes"))
_VIEWS = frozenset(("T", "mT", "real", "imag"))
# The types written in C whose attributes are found in the usual way, and are read without running anything.
_ORDINARY = (
    *(object, dict, list, tuple, set, frozenset, str, int, float, BaseException, types.SimpleNamespace, property),
    *(
        collections.deque,
        collections.OrderedDict,
        collections.defaultdict,
        functools.partial,
        staticmethod,
        classmethod,
    ),
    *(types.FunctionType, types.BuiltinFunctionType, types.GeneratorType, types.CellType, np.ufunc, type(np.sum)),
)
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "first second").first))  # type: ignore[attr-defined]


def lookup(kind: type, name: str) -> Any:
    """The attribute as the class or one of its bases holds it, or MISSING."""
    for base in kind.__mro__:
        if (found := base.__dict__.get(name, MISSING)) is not MISSING:
            return found
    return MISSING


def class_attribute(tracer: Tracer, kind: type, name: str) -> Any:
    """As `lookup`, with a guard if the class can be changed."""
    found = lookup(kind, name)
    if not is_heap_type(kind):
        return found
    if tracer.effects.pending and tracer.effects.stores_to_class(name):
        tracer.barrier("it uses a class that it has changed")
        return lookup(kind, name)
    if len(kind.__mro__) == 2 and name not in vars(kind):  # the usual case, with a quicker guard
        tracer.guard("len({}.__mro__) == 2", kind)
        tracer.guard("{} not in {}.__dict__", name, kind)
        return found
    return tracer.observe(found, "{}({}, {})", ReplayConstant(lookup), kind, name)


def special_method(tracer: Tracer, value: Any, name: str) -> Any:
    """The function that Python calls for an operator, if a class written in Python defines it. Otherwise None."""
    found = class_attribute(tracer, type(value), name) if is_heap_type(type(value)) else None
    return found if type(found) is types.FunctionType else None


def bound_special(tracer: Tracer | None, value: Any, name: str) -> Any:
    """A method that Python looks up on the class alone, such as `__enter__`."""
    kind = type(value)
    if tracer is None:
        return found.__get__(value, kind) if hasattr(type(found := lookup(kind, name)), "__get__") else found
    return _bound(tracer, class_attribute(tracer, kind, name), value, kind)


def _is_ordinary(method: Any, name: str) -> bool:
    """Whether it is Python's usual method of this name, and not, say, `dict.__setitem__` as `__setattr__`."""
    return getattr(method, "__objclass__", None) in _ORDINARY and method.__name__ == name


def _source(name: str) -> str:
    return attribute_of("{}", name)


def part(tracer: Tracer, owner: Any, name: str) -> Any:
    """A fixed part of a function, a method or the like. It has a guard if its owner comes from outside."""
    value = getattr(owner, name)
    return (
        tracer.observe(value, _source(name), owner)
        if tracer.recording and tracer.recording.sources.variable_of(owner)
        else value
    )


def read(tracer: Tracer, owner: Any, name: str) -> Any:
    kind = type(owner := unwrap_computed(owner))
    if kind is TracedNumber:
        return _of_number(tracer, owner, name)
    if kind is LazyArray or kind is np.ndarray or kind is Tensor or kind is np.memmap or tracer.is_foreign(owner):
        return _of_array(tracer, owner, name)
    if (
        issubclass(kind, Expr)
        and (found := lookup(Expr, name)) is not MISSING
        and lookup(kind, name) is found
        and name[0] != "_"
    ):
        return _of_array(tracer, owner, name)
    if purity.is_generator(owner) and callable(getattr(kind, name, None)):  # whose methods cannot be replaced
        return getattr(owner, name)
    if kind is types.ModuleType:
        return _of_module(tracer, owner, name)
    if is_immutable(owner):
        return getattr(owner, name)
    if issubclass(kind, type):
        return _of_class(tracer, owner, name)
    if kind is super:
        return _of_parent(tracer, owner, name)
    if kind is types.MethodType:
        return (
            part(tracer, owner, name)
            if name in ("__self__", "__func__")
            else read(tracer, part(tracer, owner, "__func__"), name)
        )
    return _of_instance(tracer, owner, name)


def _unseen(tracer: Tracer, owner: Any, name: str) -> Any:
    why = f"it reads `{name}` of a {type(to_real(owner)).__name__}, which exprc cannot see into"
    return tracer.run_unseen(why, getattr, owner, name)


def _of_number(tracer: Tracer, number: TracedNumber, name: str) -> Any:
    found = getattr(number._value, name)
    return (
        found
        if name in _ABOUT_LAYOUT
        else BoundMethod(number, name)
        if callable(found)
        else getattr(revealed(number), name)
    )


def _of_array(tracer: Tracer, array: Any, name: str) -> Any:
    kind, template = type(array), libraries.template_of(array)
    if template is not None:
        if name == "ndim" or (name == "shape" and type(template.shape) is tuple):
            return (
                getattr(array._expr, name)
                if kind is LazyArray
                else tracer.observe(getattr(array, name), _source(name), array)
            )
        return BoundMethod(array, name) if libraries.may_fuse_method(template, name) else _unseen(tracer, array, name)
    if name == "__class__":
        return type_of(tracer, array)
    if name in _ABOUT_LAYOUT:
        if kind is LazyArray and isinstance(array._expr, Expr):
            return getattr(array._expr, name)
        if kind is np.ndarray:  # whose layout is guarded
            tracer.check_known(array)
            return getattr(array, name)
    if name in _ABOUT_LAYOUT or name in _VIEWS:
        return operations.apply(tracer, Property(name), array)
    if kind is Tensor and name == "engine":
        tracer.check_known(array)
        return tracer.observe(array.engine, "{}._engine", array)
    if callable(getattr(Expr, name, None) if name[0] != "_" else None) or callable(getattr(np.ndarray, name, None)):
        return BoundMethod(array, name)
    if tracer.stands_for_dask(array):
        return _unseen(tracer, array, name)
    if kind is LazyArray and not hasattr(type_of(tracer, array), name):
        raise AttributeError(f"'{type_name(type_of(tracer, array))}' object has no attribute '{name}'")
    if kind is Tensor and hasattr(Tensor, name):
        return _unseen(tracer, array, name)
    if kind in (np.ndarray, Tensor) and not hasattr(np.ndarray, name):
        return getattr(array, name)  # which raises
    return unseen.call_on_host(tracer, Property(name), (array,), {})


def type_of(tracer: Tracer, value: Any) -> Any:
    """The type that the value has in the undecorated function."""
    kind = type(value := unwrap_computed(value))
    if kind is LazyArray:
        expr = value._expr
        if value._library is not None:
            return type(value._library)
        return expr.dtype.type if type(expr) is Expr and not expr.ndim else np.ndarray
    if kind is TracedNumber:
        return type(value._value)
    return types.BuiltinMethodType if kind is BoundMethod else kind


def _of_module(tracer: Tracer, module: types.ModuleType, name: str) -> Any:
    names = vars(module)
    if (stored := tracer.effects.read(Namespace(names, module, "{}.__dict__"), name)) is not MISSING:
        return stored
    # NumPy and SciPy import their parts on first use.
    is_pure = (
        name in names or "__getattr__" not in names or module.__name__.partition(".")[0] in ("numpy", "scipy", "exprc")
    )
    return _outside(tracer, module, name) if is_pure else _unseen(tracer, module, name)


def _outside(tracer: Tracer, owner: Any, name: str) -> Any:
    """An attribute of an outside object, which is read without running any code."""
    try:
        value = getattr(owner, name)
    except AttributeError:
        tracer.guard("not hasattr({}, {})", owner, name)
        raise
    return tracer.observe(value, _source(name), owner)


def _of_class(tracer: Tracer, kind: type, name: str) -> Any:
    if tracer.effects.pending and tracer.effects.stores_to_class(name, besides=kind):
        tracer.barrier("it uses a class that it has changed")
    stored = tracer.effects.read(Namespace(kind, kind), name)
    if stored is not MISSING and not hasattr(type(stored), "__get__"):
        return stored
    meta, found = type(kind), lookup(kind, name)
    has_code = [
        stored is not MISSING,
        type(lookup(meta, "__getattribute__")) is types.FunctionType,
        found is MISSING and lookup(meta, "__getattr__") is not MISSING,
        type(lookup(meta, name)) is property or _is_written_in_python(lookup(meta, name)),
        _is_written_in_python(found) and not _is_member(kind, name),
    ]
    return _unseen(tracer, kind, name) if any(has_code) else _outside(tracer, kind, name)


def _is_member(kind: type, name: str) -> bool:
    """Whether it is a member of an enumeration, which Python 3.11 keeps behind a descriptor."""
    return name in vars(kind).get("_member_map_", ())


def _is_written_in_python(descriptor: Any) -> bool:
    return type(lookup(type(descriptor), "__get__")) is types.FunctionType


def _of_parent(tracer: Tracer, parent: Any, name: str) -> Any:
    kind, instance, start = parent.__self_class__, parent.__self__, parent.__thisclass__
    if tracer.effects.pending and tracer.effects.stores_to_class(name):
        tracer.barrier("it uses a class that it has changed")
    found = tracer.observe(
        _inherited(kind, start, name), "{}({}, {}, {})", ReplayConstant(_inherited), kind, start, name
    )
    if found is MISSING:
        return getattr(parent, name)
    return _bound(tracer, found, None if instance is kind else instance, kind)


def _inherited(kind: type, start: type, name: str) -> Any:
    bases = kind.__mro__[kind.__mro__.index(start) + 1 :]
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


def _bound(tracer: Tracer, found: Any, instance: Any, kind: type) -> Any:
    """What the descriptor protocol makes of a class's attribute."""
    sort = type(found)
    if sort is staticmethod:
        return part(tracer, found, "__func__")
    if sort is classmethod:
        return types.MethodType(part(tracer, found, "__func__"), kind)
    if sort is property and instance is not None and found.fget is not None:
        return tracer.call(part(tracer, found, "fget"), instance)
    if sort is types.FunctionType:
        return found if instance is None else types.MethodType(found, instance)
    if sort in (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType):
        if tracer.recording:
            tracer.recording.guards.add_for_function(found)
        return found.__get__(instance, kind)
    if getter := special_method(tracer, found, "__get__"):
        return tracer.call(getter, found, instance, kind)
    if lookup(sort, "__get__") is MISSING:
        return found
    return tracer.run_unseen(f"it reads through a {sort.__name__}", sort.__get__, found, instance, kind)


def _space(owner: Any, found: Any) -> Namespace:
    is_slot = type(found) is types.MemberDescriptorType
    return Namespace(owner, owner) if is_slot else Namespace(instance_dict(owner), owner, "{}.__dict__")


def _of_instance(tracer: Tracer, owner: Any, name: str) -> Any:
    kind = type(owner)
    getter, fallback = lookup(kind, "__getattribute__"), lookup(kind, "__getattr__")
    if type(getter) is not types.FunctionType and not _is_ordinary(getter, "__getattribute__"):
        return _unseen(tracer, owner, name)
    try:
        if type(getter) is types.FunctionType:
            return tracer.call(class_attribute(tracer, kind, "__getattribute__"), owner, name)
        return generic(tracer, owner, name, is_direct=fallback is MISSING)
    except AttributeError:
        if class_attribute(tracer, kind, "__getattr__") is MISSING:
            raise
    return tracer.call(_bound(tracer, fallback, owner, kind), name)


def generic(tracer: Tracer, owner: Any, name: str, is_direct: bool = False) -> Any:
    """As `object.__getattribute__`. If `is_direct`, `owner.name` does no more, so a guard may say just that."""
    kind, is_own = (
        type(owner),
        owner in tracer.local_objects or (issubclass(type(owner), tuple) and not type(owner).__dictoffset__),
    )
    if tracer.effects.pending and tracer.effects.stores_to_class(name):
        tracer.barrier("it uses a class that it has changed")
    found, attributes = lookup(kind, name), instance_dict(owner)
    sort = type(found)
    if name == "__class__" and sort is types.GetSetDescriptorType:
        return kind
    is_builtin_field = sort is types.GetSetDescriptorType and (name == "__dict__" or found.__objclass__ in _ORDINARY)
    is_field = sort in _FIELDS or is_builtin_field
    comes_first = is_field or hasattr(sort, "__set__") or hasattr(sort, "__delete__")
    if comes_first and not is_field:
        return _bound(tracer, class_attribute(tracer, kind, name), owner, kind)
    if is_own:
        class_attribute(tracer, kind, name)
        if is_field:
            value = found.__get__(owner)
            return tracer.local_objects.add(value) if name == "__dict__" else value
        return attributes[name] if name in attributes else _from_class(tracer, owner, name)
    can_be_stored = kind.__dictoffset__ or sort is types.MemberDescriptorType
    if can_be_stored and (stored := tracer.effects.read(_space(owner, found), name)) is not MISSING:
        return stored
    is_pure = is_field or name in attributes or not _is_written_in_python(found)
    if is_pure and is_direct:
        return _outside(tracer, owner, name)
    if is_field or name in attributes:
        if sort is types.MemberDescriptorType and slot_value(found, owner) is MISSING:
            tracer.stop_recording(f"it reads the empty slot `{name}`")
        return tracer.observe(object.__getattribute__(owner, name), "object.__getattribute__({}, {})", owner, name)
    if kind.__dictoffset__:
        tracer.guard("{} not in {}.__dict__", name, owner)
    return _from_class(tracer, owner, name)


def _from_class(tracer: Tracer, owner: Any, name: str) -> Any:
    if (found := class_attribute(tracer, type(owner), name)) is MISSING:
        raise AttributeError(f"'{type(owner).__name__}' object has no attribute '{name}'", name=name, obj=owner)
    return _bound(tracer, found, owner, type(owner))


def is_read_directly(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs no code."""
    kind = type(owner)
    found = lookup(owner if issubclass(kind, type) else kind, name)
    has_hook = any(type(lookup(kind, hook)) is types.FunctionType for hook in ("__getattribute__", "__getattr__"))
    return not has_hook and (type(found) is types.MemberDescriptorType or not hasattr(type(found), "__get__"))


def store(tracer: Tracer, owner: Any, name: str, value: Any) -> None:
    kind = type(owner := unwrap_computed(owner))
    setter = None if tracer.takes_for_array(owner) and not isinstance(owner, Expr) else lookup(kind, "__setattr__")
    if type(setter) is types.FunctionType:
        tracer.call(class_attribute(tracer, kind, "__setattr__"), owner, name, value)
    elif kind is types.ModuleType and not name.startswith("__"):
        tracer.effects.add(Namespace(vars(owner), owner, "{}.__dict__"), name, setattr, owner, name, value)
    elif (
        setter is vars(type)["__setattr__"]
        and is_heap_type(owner)
        and not hasattr(type(owner), name)
        and name[:2] != "__"
    ):
        tracer.effects.add(Namespace(owner, owner), name, setattr, owner, name, value)
    elif _is_ordinary(setter, "__setattr__") and not is_immutable(owner):
        store_generic(tracer, owner, name, value, setattr)
    else:
        tracer.run_unseen(f"it sets `{name}` of a {type_of(tracer, owner).__name__}", setattr, owner, name, value)


def store_generic(tracer: Tracer, owner: Any, name: str, value: Any, function: Any = object.__setattr__) -> None:
    """As `object.__setattr__`."""
    kind, is_own = type(owner), owner in tracer.local_objects
    if tracer.effects.pending and tracer.effects.stores_to_class(name):
        tracer.barrier("it uses a class that it has changed")
    found = lookup(kind, name)
    sort = type(found)
    if sort is property and found.fset is not None:
        tracer.call(part(tracer, class_attribute(tracer, kind, name), "fset"), owner, value)
    elif type(lookup(sort, "__set__")) is types.FunctionType:
        descriptor = class_attribute(tracer, kind, name)
        tracer.call(special_method(tracer, descriptor, "__set__"), descriptor, owner, value)
    elif is_own and (kind in (types.FunctionType, types.CellType) or _is_ordinary_place(kind, found)):
        _expect_ordinary_store(tracer, kind, name)
        function(owner, name, value)
    elif _is_ordinary_place(kind, found):
        _expect_ordinary_store(tracer, kind, name)
        tracer.effects.add(_space(owner, found), name, function, owner, name, value)
    else:
        tracer.run_unseen(f"it sets `{name}` of a {kind.__name__}", function, owner, name, value)


def _expect_ordinary_store(tracer: Tracer, kind: type, name: str) -> None:
    """A store is only a store while the class puts no code in between."""
    class_attribute(tracer, kind, name)
    class_attribute(tracer, kind, "__setattr__")


def _is_ordinary_place(kind: type, found: Any) -> bool:
    """Whether the store goes to a slot or to the object's dict, and cannot fail."""
    if type(found) is types.MemberDescriptorType:
        return is_heap_type(found.__objclass__)
    return bool(kind.__dictoffset__) and not hasattr(type(found), "__set__") and not hasattr(type(found), "__delete__")
