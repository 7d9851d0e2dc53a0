"""Decides what a call is: code to see into, an array operation, a function that has a rule, or unseen code.

A call is only *prepared* here. The result is a function of no arguments, which the user's own frame then calls, so that
a callee finds its true caller on the stack. Where the tracer has done the work itself, that function just returns.
"""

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
from exprc.tracing.counting import bincount, histogram  # noqa: F401  (they only register rules)
from exprc.tracing.fast_paths import order_statistics, small_systems  # noqa: F401  (so do these)
from exprc.tracing.host_calls import purity, unseen
from exprc.tracing.loops import rolling
from exprc.tracing.python import classes, container_methods, containers, hooks
from exprc.tracing.python.classes import built_in_field
from exprc.tracing.python.instrument.functions import instrumented_code
from exprc.tracing.python.rules import iterables, objects, registry, scipy_calls, values  # noqa: F401  (two only register rules)
from exprc.tracing.python.visibility import is_seen
from exprc.tracing.values.introspection import MISSING, is_heap_type
from exprc.tracing.values.proxies import BoundMethod, Method, ReplayConstant, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# The callables of these packages get a NumPy array in place of a tensor.
_HOST_PACKAGES = ("numpy", "scipy", "math", "cmath", "builtins")


def prepare(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Return what gives the call's result when the user's frame calls it with no arguments."""
    function = unwrap_computed(function)
    kind = type(function)
    if kind is BoundMethod:
        return _returning(_call_method(tracer, function.owner, function.name, args, kwargs))
    if purity.generator_of(function) is not None:
        return _returning(_draw(tracer, function, args, kwargs))
    if kind is types.MethodType:
        inner, instance = built_in_field(tracer, function, "__func__"), built_in_field(tracer, function, "__self__")
        return prepare(tracer, inner, (instance, *args), kwargs)
    if (result := _call_known(tracer, function, args, kwargs)) is not MISSING:
        return _returning(result)
    if kind is types.FunctionType:
        if is_seen(function) and (result := rolling.roll_call(tracer, function, args, kwargs)) is not MISSING:
            return _returning(result)
        if is_seen(function) and (instrumented := _instrumented(tracer, function, len(args))):
            return _prepare_seen(tracer, instrumented, args, kwargs)
    elif issubclass(kind, functools.partial) and not classes.special_method(tracer, function, "__call__"):
        inner, first, keywords = (built_in_field(tracer, function, name) for name in ("func", "args", "keywords"))
        if function not in tracer.local_objects:
            keywords = containers.as_dict(tracer, keywords)
        return prepare(tracer, inner, (*first, *args), keywords | kwargs)
    elif kind is np.vectorize and not kwargs:
        if (result := rolling.call_vectorized(tracer, function, args)) is not MISSING:
            return _returning(result)
    elif inner := registry.wrapped_function(tracer, function):
        return prepare(tracer, inner, args, kwargs)
    elif method := classes.special_method(tracer, function, "__call__"):
        return prepare(tracer, method, (function, *args), kwargs)
    elif issubclass(kind, type) and (instance := _instantiate(tracer, function, args, kwargs)) is not MISSING:
        return _returning(instance)
    return _prepare_unseen(tracer, function, args, kwargs)


def _returning(value: Any) -> Callable[[], Any]:
    """Return a function that gives the value once. It keeps no reference then, so the value can be a temporary."""
    return [value].pop


def _prepare_unseen(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    has_module = type(function) in (types.FunctionType, types.BuiltinFunctionType, type)
    package = str(getattr(function, "__module__", "")).partition(".")[0] if has_module else ""
    arrays = [value for value in (*args, *kwargs.values()) if tracer.takes_for_array(unwrap_computed(value))]
    if package in _HOST_PACKAGES and not unseen.are_host_arrays(tracer, arrays + tracer.local_objects.arrays_in(args)):
        return _returning(unseen.call_on_host(tracer, function, args, kwargs))
    return unseen.prepare(tracer, function, args, kwargs)


# Functions that the tracer knows without seeing into them


def _call_known(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a built-in method, a function with a rule or a role, or one of NumPy's. For any other, return MISSING."""
    kind = type(function)
    is_built_in = kind in (types.BuiltinMethodType, types.MethodWrapperType)
    if is_built_in and not isinstance(function.__self__, types.ModuleType | type | None):
        return _call_built_in_method(tracer, function, args, kwargs)
    role = roles.get(function) if kind is types.FunctionType else None
    rule = registry.find_rule(function) or scipy_calls.find_rule(function)
    if not (role or rule or purity.is_numpys(function)):
        return MISSING
    if tracer.recording:
        tracer.recording.guards.add_for_function(function)
    if rule:
        return rule(tracer, *args, **kwargs)
    match role:
        case Role.BUILDS:
            return operations.build(tracer, function, *args, **kwargs)
        case Role.PREPARES:
            return _call_untraced(function, args, kwargs)
        case Role.FOLLOWS:
            tracer.final_calls.append((function, args, kwargs))
            return None
        case Role.READS:
            return _call_reader(tracer, function, args, kwargs)
    return operations.apply(tracer, function, *args, **kwargs)


def _call_reader(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function that only reads. The call is the source of its result, so a replay's prologue makes it too."""
    if tracer.effects.pending or any(argument in tracer.local_objects for argument in args):
        tracer.barrier("it looks through a layer or an optimizer after storing to outside state")
    gaps = ", ".join("{}" for _ in args)
    return tracer.observe(_call_untraced(function, args, kwargs), f"{{}}({gaps})", ReplayConstant(function), *args)


def _call_untraced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = active.set(None)
    try:
        return function(*to_real(args), **kwargs)
    finally:
        active.reset(token)


def _draw(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of one of NumPy's random generators, or `np.random.seed`."""
    if hasattr(function, "__self__"):
        for name in ("__self__", "__name__"):  # Reading these guards them, and gives the generator a source.
            built_in_field(tracer, function, name)
    elif tracer.recording:
        tracer.recording.guards.add_for_function(function)
    return operations.apply(tracer, function, *args, **kwargs)


def _call_built_in_method(tracer: Tracer, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a bound method that is written in C, or return MISSING if it has to be unseen code."""
    owner, name = built_in_field(tracer, method, "__self__"), built_in_field(tracer, method, "__name__")
    if type(owner) is np.ufunc:
        return operations.apply(tracer, method, *args, **kwargs)
    if type(method) is types.MethodWrapperType:
        rule = registry.find_rule(getattr(method.__objclass__, name))
        return rule(tracer, owner, *args, **kwargs) if rule else MISSING
    if tracer.takes_for_array(owner) or (is_immutable(owner) and type(owner) is not tuple):
        return _call_method(tracer, owner, name, args, kwargs)
    if type(owner) is types.GeneratorType and owner in tracer.local_objects:
        return method(*args, **kwargs)
    if type(owner) in (list, tuple) and name in ("index", "count"):
        return values.pure(Method(name))(tracer, owner, *args, **kwargs)
    return container_methods.call_method(tracer, owner, name, args, kwargs)


def _call_method(tracer: Tracer, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of an array or of an immutable value."""
    owner = unwrap_computed(owner)
    if tracer.takes_for_array(owner) or (isinstance(to_real(owner), np.generic) and name not in ("item", "is_integer")):
        return operations.apply(tracer, Method(name), owner, *args, **kwargs)
    result = values.call_immutable_method(tracer, owner, name, args, kwargs)
    return unseen.call_on_host(tracer, Method(name), (owner, *args), kwargs) if result is MISSING else result


# Functions that the tracer sees into


def _instrumented(tracer: Tracer, function: types.FunctionType, positional_count: int) -> types.FunctionType | None:
    """Return the function with instrumented code, or None. Whatever it will read from outside gets a source."""
    code = function.__code__
    new_code = instrumented_code(code, function.__globals__, hooks)
    if new_code is None:
        return None
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    if function not in tracer.local_objects:
        tracer.guard("{}.__code__ is {}", function, ReplayConstant(code))
        with tracer.recorded() as recording:
            recording.guards.read_globals(function)
        _note_outside_cells(tracer, function)
        if positional_count < code.co_argcount:
            defaults = tracer.observe(defaults, "{}.__defaults__", function)
        if code.co_kwonlyargcount and tracer.observe(keyword_defaults, "{}.__kwdefaults__", function):
            keyword_defaults = containers.as_dict(tracer, keyword_defaults)
    instrumented = types.FunctionType(new_code, function.__globals__, function.__name__, defaults, function.__closure__)
    instrumented.__kwdefaults__ = keyword_defaults
    instrumented.__qualname__ = function.__qualname__
    return instrumented


def _note_outside_cells(tracer: Tracer, function: types.FunctionType) -> None:
    """Note how a replay reaches each cell of the closure. A cell that two functions share must stay shared."""
    for position, cell in enumerate(function.__closure__ or ()):
        _, first_function, first_position = tracer.outside_cells.setdefault(id(cell), (cell, function, position))
        if first_function is not function:
            tracer.observe(cell, "{}.__closure__[{}]", first_function, first_position)
            tracer.observe(cell, "{}.__closure__[{}]", function, position)


def _prepare_seen(
    tracer: Tracer, instrumented: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    limits.count_iteration(tracer)
    limits.check_stack_depth(tracer)
    if active.get() is None:  # The call has just turned plain.
        args, kwargs = to_real(args), {name: to_real(value) for name, value in kwargs.items()}
    call = functools.partial(instrumented, *args, **kwargs)
    if instrumented.__code__.co_flags & inspect.CO_GENERATOR:  # Calling it runs none of its code yet.
        return _returning(tracer.local_objects.add(call()))
    return call


# Classes


def _instantiate(tracer: Tracer, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a new local instance of the class, or MISSING if unseen code would have to make or to finalise it."""
    if issubclass(kind, BaseException) and (issubclass(kind, ExprcError) or _has_no_python_constructor(kind)):
        real_args = [*map(hooks.exception_argument, args)]
        real_kwargs = {name: hooks.exception_argument(value) for name, value in kwargs.items()}
        return tracer.local_objects.add(kind(*real_args, **real_kwargs))
    if not is_heap_type(kind) or type(kind).__call__ is not type.__call__:
        return MISSING
    if classes.lookup(kind, "__del__") is not MISSING:
        return MISSING
    new, init = classes.class_attribute(tracer, kind, "__new__"), classes.class_attribute(tracer, kind, "__init__")
    has_python_init = type(init) is types.FunctionType
    for function in (getattr(new, "__func__", None), init if has_python_init else None):
        if function and (type(function) is not types.FunctionType or not is_seen(function)):
            return MISSING
    if not has_python_init and init is not vars(object)["__init__"]:
        return MISSING
    if type(new) is staticmethod:
        instance = tracer.call(built_in_field(tracer, new, "__func__"), kind, *args, **kwargs)
    elif new is object.__new__ and (has_python_init or not (args or kwargs)):
        instance = tracer.local_objects.add(object.__new__(kind))
    else:
        return MISSING
    if has_python_init and isinstance(instance, kind):
        returned = tracer.call(init, instance, *args, **kwargs)
        if returned is not None:
            raise TypeError("__init__() should return None")
    return instance


def _has_no_python_constructor(kind: type) -> bool:
    methods = classes.lookup(kind, "__new__"), classes.lookup(kind, "__init__")
    return not any(type(method) in (types.FunctionType, staticmethod) for method in methods)
