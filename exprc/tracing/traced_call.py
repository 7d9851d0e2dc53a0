"""Runs a function under a tracer from its arguments to its results."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from exprc.array.differentiating import open_marks
from exprc.array.expr import Expr
from exprc.array.protocol import PlainCall, active, plain_call
from exprc.tracing import plain
from exprc.tracing.array_calls import operations
from exprc.tracing.error_codes import with_code
from exprc.tracing.frames import traceback_at, without_tracing
from exprc.tracing.replay.codegen import Replay, compile_replay
from exprc.tracing.tracer import StopTracing, Tracer
from exprc.tracing.values.proxies import LazyArray, Method, with_items

_RETURNS_FOREIGN = "it returns one of another library's arrays as it is"


class TraceResult(NamedTuple):
    result: Any
    replay: Replay | None


def trace(
    tracer: Tracer,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    fallback: Callable[..., Any],
) -> TraceResult:
    """`fallback` is what the replay calls where it does not hold."""
    tracer.entry = sys._getframe()
    tokens = active.set(tracer), plain_call.set(PlainCall(tracer.engine)), open_marks.set(None)
    try:
        try:
            return _finish(tracer, _start(tracer, function, args, kwargs), fallback)
        except StopTracing:
            if tracer.refusal is None:
                if tracer.plain_reason is None:  # `explain` plans what was pending where it had to stop
                    tracer.work.flush(is_last=True)
                return TraceResult(None, None)
            failure: BaseException = tracer.refusal.with_traceback(traceback_at(tracer.reason and tracer.reason.line))
        except BaseException as error:
            failure = _wind_up(tracer, error)
    finally:
        if tracer.is_explaining:
            tracer.close_generators()
        for token in tokens:
            token.var.reset(token)  # type: ignore[arg-type]
        tracer.close()
    try:
        raise failure.with_traceback(without_tracing(failure.__traceback__))
    finally:
        del failure  # its traceback holds this frame


def _start(tracer: Tracer, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result comes in a list, so that `_finish` can hold the only reference to it."""
    if tracer.is_chunked:
        tracer.stop_recording("it is given Dask arrays, whose graph is built for each call")
    tracer.expect("len(args) == {}", len(args))
    if kwargs:
        tracer.expect("tuple(kwargs) == {}", tuple(kwargs))
    else:
        tracer.expect("not kwargs")
    given = [tracer.observe(value, f"args[{number}]") for number, value in enumerate(args)]
    named = {name: tracer.observe(value, "kwargs[{}]", name) for name, value in kwargs.items()}
    if tracer.recording:
        tracer.recording.remember(function, tracer.recording.constant(function))
    tracer.follow_errstate()
    try:
        return [tracer.call(function, *given, **named)]
    except Exception:
        if tracer.is_stopped:  # a `finally` block has failed on variables that the function did not get to set
            raise StopTracing from None
        raise


def _finish(tracer: Tracer, results: list[Any], fallback: Callable[..., Any]) -> TraceResult:
    if tracer.refusal is not None:  # which the user's code has caught
        raise tracer.refusal
    if tracer.is_stopped:
        raise StopTracing
    result, text, has_foreign = results.pop(), "", tracer.options.has_foreign
    if active.get() is tracer:
        result = _as_lazy_arrays(tracer, result, {id(x) for x in tracer.own.arrays_in(tracer.effects.values())})
        tracer.own.drop_unused()
        with tracer.recorded() as recording:
            for store in tracer.effects.pending:
                recording.store(store)
            text = recording.built(result)
            recording.ending += [recording.call(*follower) for follower in tracer.followers]
            if not tracer.costs.is_worth(recording.cost()) and tracer.may_be_plain():
                tracer.stop_recording("checking all that it reads would take longer than its own Python")
        tracer.work.flush(is_last=True)
    replay = None
    if tracer.recording:
        with tracer.recorded() as recording:
            replay = compile_replay(recording, text, fallback)
    if tracer.is_explaining:
        return TraceResult(None, replay)
    tracer.make_real()
    if tracer.refusal is not None:
        raise tracer.refusal
    result = tracer.real(result)
    active.set(None)
    for function, args, kwargs in tracer.followers:
        function(*map(tracer.real, args), **{name: tracer.real(x) for name, x in kwargs.items()})
    if has_foreign or tracer.plain_reason is not None:
        converted = plain.as_arrays(result, has_foreign)
        if converted is not result:
            tracer.stop_recording(_RETURNS_FOREIGN)
            result, replay = converted, None
    return TraceResult(result, replay)


def _as_lazy_arrays(tracer: Tracer, result: Any, stored: set[int], depth: int = 0) -> Any:
    """In the result, an expression is computed, and another library's lazy array is computed as NumPy's."""
    kind = type(result)
    if issubclass(kind, Expr):
        return operations.apply(tracer, Method("copy"), result)
    if kind is LazyArray and id(result) not in stored:
        result._library = None
    elif tracer.is_foreign(result):
        tracer.stop_recording(_RETURNS_FOREIGN)
    elif depth < plain.MAX_DEPTH and issubclass(kind, tuple):
        items = [_as_lazy_arrays(tracer, item, stored, depth + 1) for item in result]
        return result if all(new is old for new, old in zip(items, result, strict=True)) else with_items(result, items)
    elif depth < plain.MAX_DEPTH and kind in (list, dict) and result in tracer.own:
        for key in list(result) if kind is dict else range(len(result)):
            result[key] = _as_lazy_arrays(tracer, result[key], stored, depth + 1)
    return result


def _wind_up(tracer: Tracer, error: BaseException) -> BaseException:
    """Do what the function did before it raised. An earlier operation may turn out to have failed first."""
    tracer.recording = None
    if not (tracer.is_explaining or tracer.is_stopped):
        try:
            tracer.work.flush_for_error()
        except Exception as earlier:
            earlier.__context__, error = error.__context__, earlier
            tracer.work.flush_for_error()
        tracer.effects.drop_uncomputed()
        tracer.make_real()
    return tracer.refusal or with_code(error)
