"""Decides what a call is: code to see into, an array operation, something known to be pure, or unseen code."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.protocol import Role, active, roles
from exprc.errors import ExprcError
from exprc.tracing import limits
from exprc.tracing.array_calls import operations
from exprc.tracing.host_calls import purity, unseen
from exprc.tracing.python import attributes, containers, hooks
from exprc.tracing.python.instrument.functions import twin_of
from exprc.tracing.python.rules import iterables, objects, registry, values  # noqa: F401  (two only register rules)
from exprc.tracing.python.visibility import is_seen
from exprc.tracing.values.introspection import MISSING, is_heap_type
from exprc.tracing.values.proxies import BoundMethod, Method, ReplayConstant, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


_ON_HOST = ("numpy", "scipy", "math", "cmath", "builtins")  # whose callables take a tensor for a NumPy array
_NAMED = (types.FunctionType, types.BuiltinFunctionType, type)


def _giving(value: Any) -> Callable[[], Any]:
    return [value].pop


def prepare(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """What gives the call's result when the user's frame calls it with no arguments."""
    kind = type(function := unwrap_computed(function))
    if kind is BoundMethod:
        return _giving(_call_method(tracer, function.owner, function.name, args, kwargs))
    if purity.generator_of(function) is not None:
        return _giving(_draw(tracer, function, args, kwargs))
    if kind is types.MethodType:
        inner, instance = (attributes.part(tracer, function, name) for name in ("__func__", "__self__"))
        return prepare(tracer, inner, (instance, *args), kwargs)
    if (result := _known_call(tracer, function, args, kwargs)) is not MISSING:
        return _giving(result)
    if kind is types.FunctionType:
        if is_seen(function) and (twin := _twin(tracer, function, len(args))):
            return _entering(tracer, twin, args, kwargs)
    elif issubclass(kind, functools.partial) and not attributes.special_method(tracer, function, "__call__"):
        inner, first, named = (attributes.part(tracer, function, name) for name in ("func", "args", "keywords"))
        named = named if function in tracer.local_objects else containers.as_dict(tracer, named)
        return prepare(tracer, inner, (*first, *args), named | kwargs)
    elif inner := registry.wrapped_function(tracer, function):
        return prepare(tracer, inner, args, kwargs)
    elif method := attributes.special_method(tracer, function, "__call__"):
        return prepare(tracer, method, (function, *args), kwargs)
    elif issubclass(kind, type) and (instance := _instance(tracer, function, args, kwargs)) is not MISSING:
        return _giving(instance)
    return _unseen(tracer, function, args, kwargs)


def _unseen(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    package = str(getattr(function, "__module__", "")).partition(".")[0] if type(function) in _NAMED else ""
    arrays = [x for x in (*args, *kwargs.values()) if tracer.takes_for_array(unwrap_computed(x))]
    if package in _ON_HOST and not unseen.are_host_arrays(tracer, arrays + tracer.local_objects.arrays_in(args)):
        return _giving(unseen.call_on_host(tracer, function, args, kwargs))
    return unseen.prepare(tracer, function, args, kwargs)


def _known_call(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result, if the tracer knows what the function does without seeing into it. Otherwise MISSING."""
    kind = type(function)
    is_bound = kind in (types.BuiltinMethodType, types.MethodWrapperType)
    if is_bound and not isinstance(function.__self__, types.ModuleType | type | None):
        return _builtin_method(tracer, function, args, kwargs)
    role, model = roles.get(function) if kind is types.FunctionType else None, registry.find_rule(function)
    if not (role or model or purity.is_numpys(function)):
        return MISSING
    if tracer.recording:
        tracer.recording.guards.add_for_function(function)
    if model:
        return model(tracer, *args, **kwargs)
    if role is Role.BUILDS:
        return operations.build(tracer, function, *args, **kwargs)
    if role is Role.PREPARES:
        return _untraced(tracer, function, args, kwargs)
    if role is Role.FOLLOWS:
        return tracer.final_calls.append((function, args, kwargs))
    if role is Role.READS:
        if tracer.effects.pending or any(x in tracer.local_objects for x in args):
            tracer.barrier("it looks through a layer or an optimizer after storing to outside state")
        source = f"{{}}({', '.join(['{}'] * len(args))})"
        return tracer.observe(_untraced(tracer, function, args, kwargs), source, ReplayConstant(function), *args)
    return operations.apply(tracer, function, *args, **kwargs)


def _draw(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of one of NumPy's generators, or `np.random.seed`."""
    if hasattr(function, "__self__"):
        for name in ("__self__", "__name__"):
            attributes.part(tracer, function, name)
    elif tracer.recording:
        tracer.recording.guards.add_for_function(function)
    return operations.apply(tracer, function, *args, **kwargs)


def _untraced(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = active.set(None)
    try:
        return function(*to_real(args), **kwargs)
    finally:
        active.reset(token)


def _builtin_method(tracer: Tracer, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner, name = (attributes.part(tracer, method, part) for part in ("__self__", "__name__"))
    if type(owner) is np.ufunc:
        return operations.apply(tracer, method, *args, **kwargs)
    if type(method) is types.MethodWrapperType:
        model = registry.find_rule(getattr(method.__objclass__, name))
        return model(tracer, owner, *args, **kwargs) if model else MISSING
    if tracer.takes_for_array(owner) or (is_immutable(owner) and type(owner) is not tuple):
        return _call_method(tracer, owner, name, args, kwargs)
    if type(owner) is types.GeneratorType and owner in tracer.local_objects:
        return method(*args, **kwargs)
    if type(owner) in (list, tuple) and name in ("index", "count"):
        return values.pure(Method(name))(tracer, owner, *args, **kwargs)
    return containers.call_method(tracer, owner, name, args, kwargs)


def _call_method(tracer: Tracer, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of an array or of a plain value."""
    owner = unwrap_computed(owner)
    if tracer.takes_for_array(owner) or (isinstance(to_real(owner), np.generic) and name not in ("item", "is_integer")):
        return operations.apply(tracer, Method(name), owner, *args, **kwargs)
    result = values.of_plain_value(tracer, owner, name, args, kwargs)
    return unseen.call_on_host(tracer, Method(name), (owner, *args), kwargs) if result is MISSING else result


def _twin(tracer: Tracer, function: types.FunctionType, given: int) -> types.FunctionType | None:
    """The function with rewritten code. Whatever it will read from outside gets a source."""
    code = function.__code__
    if (rewritten := twin_of(code, function.__globals__, hooks)) is None:
        return None
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    if function not in tracer.local_objects:
        tracer.guard("{}.__code__ is {}", function, ReplayConstant(code))
        with tracer.recorded() as recording:
            recording.guards.read_globals(function)
        for place, cell in enumerate(function.__closure__ or ()):
            tracer.outside_cells.setdefault(id(cell), (cell, function, place))
            if tracer.outside_cells[id(cell)][1] is not function:
                tracer.observe(cell, "{}.__closure__[{}]", *tracer.outside_cells[id(cell)][1:])
                tracer.observe(cell, "{}.__closure__[{}]", function, place)
        if given < code.co_argcount:
            defaults = tracer.observe(defaults, "{}.__defaults__", function)
        if code.co_kwonlyargcount and tracer.observe(keyword_defaults, "{}.__kwdefaults__", function):
            keyword_defaults = containers.as_dict(tracer, keyword_defaults)
    twin = types.FunctionType(rewritten, function.__globals__, function.__name__, defaults, function.__closure__)
    twin.__kwdefaults__, twin.__qualname__ = keyword_defaults, function.__qualname__
    return twin


def _entering(
    tracer: Tracer, twin: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    limits.count_iteration(tracer)
    limits.check_stack_depth(tracer)
    if active.get() is None:  # it has turned plain
        args, kwargs = to_real(args), {name: to_real(x) for name, x in kwargs.items()}
    call = functools.partial(twin, *args, **kwargs)
    return _giving(tracer.local_objects.add(call())) if twin.__code__.co_flags & inspect.CO_GENERATOR else call


def _instance(tracer: Tracer, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What calling a class gives, or MISSING if C code would have to make it."""
    if issubclass(kind, BaseException) and (issubclass(kind, ExprcError) or _has_no_code(kind)):
        return tracer.local_objects.add(
            kind(*map(hooks.exported, args), **{name: hooks.exported(x) for name, x in kwargs.items()})
        )
    if (
        not is_heap_type(kind)
        or type(kind).__call__ is not type.__call__
        or attributes.lookup(kind, "__del__") is not MISSING
    ):
        return MISSING
    new, init = (attributes.class_attribute(tracer, kind, name) for name in ("__new__", "__init__"))
    has_own_init = type(init) is types.FunctionType
    for function in (getattr(new, "__func__", None), init if has_own_init else None):
        if function and (type(function) is not types.FunctionType or not is_seen(function)):
            return MISSING
    if not has_own_init and init is not vars(object)["__init__"]:
        return MISSING
    if type(new) is staticmethod:
        instance = tracer.call(attributes.part(tracer, new, "__func__"), kind, *args, **kwargs)
    elif new is object.__new__ and (has_own_init or not (args or kwargs)):
        instance = tracer.local_objects.add(object.__new__(kind))
    else:
        return MISSING
    if has_own_init and isinstance(instance, kind) and tracer.call(init, instance, *args, **kwargs) is not None:
        raise TypeError("__init__() should return None")
    return instance


def _has_no_code(kind: type) -> bool:
    return not any(
        type(attributes.lookup(kind, name)) in (types.FunctionType, staticmethod) for name in ("__new__", "__init__")
    )
