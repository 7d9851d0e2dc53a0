"""`jit`: picks the level of each call, and keeps the replays."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast, overload

from exprc.config import always_compiles
from exprc.engines.engine import ComputeEngine, recipe_of
from exprc.engines.runner import runner_of
from exprc.errors import DTypeError, ExprcError
from exprc.interop import foreign
from exprc.support.caches import BoundedCache, cached_property
from exprc.tracing.arguments import QUICK_BUDGET, THOROUGH_BUDGET, ArgumentSummary, is_bare_buffer
from exprc.tracing.costs import TracingHistory
from exprc.tracing.explanation import Explanation, HostStep
from exprc.tracing.plain import call_plain
from exprc.tracing.python.rules.registry import register_wrapper, rule_for
from exprc.tracing.replay.codegen import MISSED, Replay
from exprc.tracing.traced_call import trace
from exprc.tracing.tracer import Reason, TraceOptions, Tracer

MAX_SIGNATURES = 256
MAX_REPLAYS = 16  # for one signature, which differ in their guards
PASSES_AHEAD = 8  # over its arguments, that `explain` credits to the part of a function which it cannot see


class Jitted:
    """What `jit` returns."""

    # The latest replay is itself what a call runs, with no frame in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]
    _engine: ComputeEngine | None
    _fullgraph: bool
    _binds: bool
    _remake: Callable[[], Jitted] | None = None  # for a gradient, whose function is a closure that pickle cannot take

    def __init__(
        self,
        function: Callable[..., Any],
        engine: ComputeEngine | None,
        fullgraph: bool,
        gradient_of: Callable[..., Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, gradient_of or function, updated=())
        if isinstance(gradient_of, Jitted):
            engine, fullgraph = gradient_of._engine, gradient_of._fullgraph
        self._function, self._engine, self._fullgraph, self._gradient_of = function, engine, fullgraph, gradient_of
        self._binds = _binds(gradient_of or function)
        self._dispatcher = dispatcher = _Dispatcher(self, function, engine, fullgraph, gradient_of is not None)
        self.__call__ = dispatcher.call

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return _Method(self, instance) if instance is not None and self._binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._remake is not None:
            return self._remake, ()
        module: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        named = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
        has_its_name = getattr(named, "__func__", named) is self  # a class method comes bound
        function = self._by_name if has_its_name and type(self._function) is types.FunctionType else self._function
        return _unpickled, (function, self._engine and recipe_of(self._engine), self._fullgraph)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        return Jitted(copy.deepcopy(self._function, memo), self._engine, self._fullgraph, self._gradient_of)

    @cached_property
    def _by_name(self) -> Callable[..., Any]:
        """The function under a name that pickle can look up, now that its own names this object."""
        plain = self._function
        twin = types.FunctionType(plain.__code__, plain.__globals__, None, plain.__defaults__, plain.__closure__)
        twin.__kwdefaults__, twin.__module__ = plain.__kwdefaults__, plain.__module__
        twin.__qualname__, _owners[id(twin)] = f"{plain.__qualname__}._by_name", self
        return twin

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The level, kernels and host steps of such a call. It changes nothing, and runs kernels only for values that
        the function's Python or a host step needs."""
        return self._dispatcher.explain(args, kwargs)


def _binds(function: Callable[..., Any]) -> bool:
    """Whether, as a class's attribute, it would take the instance as its first argument."""
    if isinstance(function, Jitted):
        return function._binds
    return hasattr(type(function), "__get__") and not isinstance(
        function, types.MethodType | staticmethod | functools.partial
    )


class _Dispatcher:
    """Takes each call that the latest replay does not."""

    def __init__(
        self,
        owner: Jitted,
        function: Callable[..., Any],
        engine: ComputeEngine | None,
        fullgraph: bool,
        differentiates: bool,
    ) -> None:
        self._owner, self._function, self._engine = weakref.ref(owner), function, engine
        self._fullgraph, self._differentiates, self._always_compiles = fullgraph, differentiates, always_compiles()
        self._is_never_plain = getattr(function, "_is_never_plain", False) is True
        self._replays: BoundedCache[Hashable, list[Replay]] = BoundedCache(MAX_SIGNATURES)
        self._histories: dict[Hashable, TracingHistory] = {}
        self._integers: dict[str, Any] = {}

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(args, kwargs, None)

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: types.CodeType | None) -> Any:
        """`tried` is the code of a replay whose guards have just failed."""
        given = ArgumentSummary(args, kwargs, QUICK_BUDGET)
        if given.has_expressions:  # so it is part of a larger one
            return self._function(*args, **kwargs)
        if given.has_bare_buffers:
            args, kwargs = _without_buffers(args, kwargs)
            return cast(Jitted, self._owner())(*args, **kwargs)
        for replay in self._replays.get(key := given.key, ()):
            if replay.entry.__code__ is not tried and (result := replay.attempt(*args, **kwargs)) is not MISSED:
                self._enter_through(replay.entry)
                return result
        history = self._histories.get(given.size_class) or self._histories.setdefault(
            given.size_class, TracingHistory()
        )
        if history.plain_calls_left > 0 and not given.needs_kernels:
            history.plain_calls_left -= 1
            return call_plain(self._function, args, kwargs, self._engine, given.has_foreign)
        given = given if given.is_complete else ArgumentSummary(args, kwargs, THOROUGH_BUDGET)
        if given.has_expressions:
            return self._function(*args, **kwargs)
        if self._fullgraph:
            self._refuse_unless_replayable(args, kwargs, given)
        tracer = Tracer(self._options(given))
        try:
            result, new = trace(tracer, self._function, args, kwargs, self.dispatch)
        except Exception:
            self._account_for(tracer, history, is_recorded=True)
            raise
        self._account_for(tracer, history, is_recorded=new is not None)
        if new is not None:
            self._replays.keep(key, [new, *self._replays.get(key, [])[: MAX_REPLAYS - 1]])
            self._enter_through(new.entry)
        return result

    def _account_for(self, tracer: Tracer, history: TracingHistory, is_recorded: bool) -> None:
        if history.loses(tracer.costs, is_recorded) and tracer.may_be_plain():
            history.pause(tracer.costs)
        history.recordings += is_recorded

    def _refuse_unless_replayable(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: ArgumentSummary) -> None:
        """A dry run comes first, so that a refusal changes nothing. The function's own errors are left to the call."""
        try:
            trace(Tracer(self._options(given, is_dry_run=True)), self._function, args, kwargs, self.dispatch)
        except Exception as error:
            if isinstance(error, ExprcError) and error.code == "not-replayable":
                raise

    def _enter_through(self, entry: Callable[..., Any]) -> None:
        if (owner := self._owner()) is not None:
            owner.__call__ = entry

    def _options(self, given: ArgumentSummary, is_dry_run: bool = False) -> TraceOptions:
        return TraceOptions(
            self._engine or given.engine,
            fullgraph=self._fullgraph,
            always_compiles=self._always_compiles,
            needs_kernels=given.needs_kernels or self._differentiates,
            is_never_plain=self._is_never_plain,
            gives_tensors=given.has_tensors,
            dask_ids=frozenset(given.dask_ids),
            has_foreign=given.has_foreign,
            is_dry_run=is_dry_run,
            integers=dict(self._integers) if is_dry_run else self._integers,
        )

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        args, kwargs = _without_buffers(args, kwargs)
        options = dataclasses.replace(
            self._options(given := ArgumentSummary(args, kwargs, THOROUGH_BUDGET), is_dry_run=True),
            fullgraph=False,
            reports_kernels=True,
            always_compiles=self._always_compiles or self._fullgraph,
        )
        tracer, history = (
            Tracer(options),
            self._histories.get(ArgumentSummary(args, kwargs, QUICK_BUDGET).size_class, TracingHistory()),
        )
        _, replay = trace(tracer, self._function, args, kwargs, self.dispatch)
        if tracer.is_stopped:
            tracer.costs.saved += PASSES_AHEAD * given.elements
        level, reason = "rerun", tracer.reason or Reason("", None)
        if replay is not None:
            level, reason = "replay", Reason("", None)
        elif tracer.plain_reason is not None:
            level, reason = "plain", tracer.plain_reason
        elif (history.plain_calls_left > 0 or history.loses(tracer.costs, False)) and tracer.may_be_plain():
            level, reason = "plain", Reason(f"{reason.text}, and reruns would cost more than fusion saves", reason.line)
        reports = [] if level == "plain" else tracer.reports or []
        return Explanation(
            tuple([kernel for report in reports for kernel in report.kernels]),
            max([report.temporary_bytes for report in reports], default=0),
            level,
            reason.text,
            str(reason.line or ""),
            tuple([HostStep(name, str(line or "")) for name, line in tracer.host_steps]),
            is_complete=not tracer.is_stopped,
        )


def _without_buffers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def converted(value: Any) -> Any:
        return foreign.as_array(value) if is_bare_buffer(value) else value

    return tuple(map(converted, args)), {name: converted(value) for name, value in kwargs.items()}


def _unpickled(
    function: Callable[..., Any], recipe: Callable[[], ComputeEngine] | None, fullgraph: bool = False
) -> Jitted:
    """A function that went by name finds the object that it belongs to here, with its replays."""
    return _owners.get(id(function)) or Jitted(function, recipe and recipe(), fullgraph)


_owners: weakref.WeakValueDictionary[int, Jitted] = weakref.WeakValueDictionary()


class _Method(functools.partial[Any]):
    """A jitted function that is bound to an instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return cast(Jitted, self.func).explain(*self.args, *args, **kwargs)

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
        if name.startswith("__") and name not in functools.WRAPPER_ASSIGNMENTS:  # it would not know of the instance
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
    """The same function, with its array formulas fused into kernels.

    It has the result and the effects of `fn`. Arrays in give arrays out, and tensors give tensors. `engine` defaults to
    the tensors' own, else to a shared CPU engine. With `fullgraph`, a call raises unless all of it can be replayed.
    """
    if engine is not None:
        runner_of(engine)
    if type(fullgraph) is not bool:
        raise DTypeError("bad-argument", f"fullgraph must be True or False, not {fullgraph!r}.")
    if fn is None:
        return functools.partial(jit, engine=engine, fullgraph=fullgraph)
    if not callable(fn):
        raise DTypeError("not-a-function", f"jit takes a function, not {type(fn).__name__}. An engine goes in engine=.")
    return Jitted(fn, engine, fullgraph)


register_wrapper(Jitted)
rule_for(jit)(lambda tracer, *args, **kwargs: tracer.local_objects.add(jit(*args, **kwargs)))
rule_for(Jitted.__get__)(
    lambda tracer, jitted, instance, owner=None: (
        tracer.local_objects.add(_Method(jitted, instance)) if instance is not None and jitted._binds else jitted
    )
)
