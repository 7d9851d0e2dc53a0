"""Defines `jit`, and the object that it returns, which can be called, bound, copied and pickled as a function can.

What a call does is up to `dispatcher.py`.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast, overload

from exprc.engines.engine import ComputeEngine, recipe_of
from exprc.engines.runner import runner_of
from exprc.errors import DTypeError
from exprc.support.caches import cached_property
from exprc.tracing.dispatcher import Dispatcher
from exprc.tracing.python.rules.registry import register_wrapper, rule_for

if TYPE_CHECKING:
    from exprc.tracing.explanation import Explanation
    from exprc.tracing.profiling.profile import Profile
    from exprc.tracing.tracer import Tracer


class Jitted:
    """A function whose array formulas are fused into kernels. `jit` returns one."""

    # `__call__` is a slot that holds the latest replay, so that a warm call runs that with no frame in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]
    _engine: ComputeEngine | None
    _fullgraph: bool
    _binds: bool

    def __init__(
        self,
        function: Callable[..., Any],
        engine: ComputeEngine | None,
        fullgraph: bool,
        gradient_of: Callable[..., Any] | None = None,
        remake: Callable[[], Jitted] | None = None,
    ) -> None:
        """Wrap the function.

        A gradient takes its name and its options from `gradient_of`. Its function is a closure, which pickle cannot
        take, so `remake` is pickled in its place.
        """
        functools.update_wrapper(self, gradient_of or function, updated=())
        if isinstance(gradient_of, Jitted):
            engine, fullgraph = gradient_of._engine, gradient_of._fullgraph
        self._function = function
        self._engine = engine
        self._fullgraph = fullgraph
        self._gradient_of = gradient_of
        self._remake = remake
        self._binds = _binds(gradient_of or function)
        self._dispatcher = Dispatcher(self, function, engine, fullgraph, is_gradient=gradient_of is not None)
        self.__call__ = self._dispatcher.call

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return _Method(self, instance) if instance is not None and self._binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._remake is not None:
            return self._remake, ()
        goes_by_name = self._is_under_own_name() and type(self._function) is types.FunctionType
        function = self._by_name if goes_by_name else self._function
        return _unpickled, (function, self._engine and recipe_of(self._engine), self._fullgraph)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        return Jitted(copy.deepcopy(self._function, memo), self._engine, self._fullgraph, self._gradient_of)

    def _is_under_own_name(self) -> bool:
        """Return whether the function's qualified name leads to this object, as it does after `@jit`."""
        named: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            named = getattr(named, part, None)
        return getattr(named, "__func__", named) is self  # A class method comes bound.

    @cached_property
    def _by_name(self) -> Callable[..., Any]:
        """A copy of the function under a name that pickle can look up, since its own name leads to this object."""
        original = self._function
        renamed = types.FunctionType(
            original.__code__, original.__globals__, None, original.__defaults__, original.__closure__
        )
        renamed.__kwdefaults__ = original.__kwdefaults__
        renamed.__module__ = original.__module__
        renamed.__qualname__ = f"{original.__qualname__}._by_name"
        _owners[id(renamed)] = self
        return renamed

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Return the level, the kernels and the host steps of a call with these arguments.

        It changes nothing, and runs kernels only for values that the function's Python or a host step needs.
        """
        return self._dispatcher.explain(args, kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Return each kernel's time, bytes, FLOPs, share of the machine's limit and source lines, for such a call.

        Like `explain` it changes nothing. It runs each kernel several times, on copies of the arrays that it writes.
        """
        return self._dispatcher.profile(args, kwargs)


# This has the object that each `Jitted._by_name` belongs to, by that function's identity.
_owners: weakref.WeakValueDictionary[int, Jitted] = weakref.WeakValueDictionary()


def _unpickled(
    function: Callable[..., Any], recipe: Callable[[], ComputeEngine] | None, fullgraph: bool = False
) -> Jitted:
    """Jit the function again. One that was pickled by name gets its existing object instead, with its replays."""
    return _owners.get(id(function)) or Jitted(function, recipe and recipe(), fullgraph)


def _binds(function: Callable[..., Any]) -> bool:
    """Return whether the callable, as a class's attribute, would take the instance as its first argument."""
    if isinstance(function, Jitted):
        return function._binds
    is_descriptor = hasattr(type(function), "__get__")
    return is_descriptor and not isinstance(function, types.MethodType | staticmethod | functools.partial)


class _Method(functools.partial[Any]):
    """A jitted function that is bound to an instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return cast(Jitted, self.func).explain(*self.args, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return cast(Jitted, self.func).profile(*self.args, *args, **kwargs)

    @property
    def __self__(self) -> Any:
        return self.args[0]

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.func.__doc__

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.func

    def __getattr__(self, name: str) -> Any:
        # The function's special attributes, other than its names and annotations, know nothing of the instance.
        if name.startswith("__") and name not in functools.WRAPPER_ASSIGNMENTS:
            raise AttributeError(name)
        return getattr(self.func, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Method and self.func is other.func and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.func, id(self.__self__)))


@overload
def jit(fn: Callable[..., Any], *, engine: ComputeEngine | None = None, fullgraph: bool = False) -> Jitted: ...
@overload
def jit(*, engine: ComputeEngine | None = None, fullgraph: bool = False) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(fn: Callable[..., Any] | None = None, *, engine: ComputeEngine | None = None, fullgraph: bool = False) -> Any:
    """Return the same function, with its array formulas fused into kernels.

    It has the result and the effects of `fn`. Arrays in give arrays out, and tensors give tensors. `engine` defaults to
    the tensors' own, else to a shared CPU engine. With `fullgraph`, a call raises unless all of it can be replayed.
    """
    if engine is not None:
        runner_of(engine)  # This raises if it is no engine.
    if type(fullgraph) is not bool:
        raise DTypeError("bad-argument", f"fullgraph must be True or False, not {fullgraph!r}.")
    if fn is None:
        return functools.partial(jit, engine=engine, fullgraph=fullgraph)
    if not callable(fn):
        raise DTypeError("not-a-function", f"jit takes a function, not {type(fn).__name__}. An engine goes in engine=.")
    return Jitted(fn, engine, fullgraph)


# A traced function may make, bind and call jitted functions. The tracer then sees into the function that each wraps.
register_wrapper(Jitted)


@rule_for(jit)
def _jit(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return tracer.local_objects.add(jit(*args, **kwargs))


@rule_for(Jitted.__get__)
def _bind(tracer: Tracer, jitted: Jitted, instance: Any, owner: Any = None) -> Any:
    if instance is None or not jitted._binds:
        return jitted
    return tracer.local_objects.add(_Method(jitted, instance))
