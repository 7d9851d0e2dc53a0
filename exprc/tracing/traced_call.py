"""Runs a function under a tracer, from its arguments to its result or its exception.

This is a *rerun*: the function's own Python runs on lazy arrays. At its end the pending work is flushed and the
deferred stores are made, and the recording, if it has lasted that long, is compiled into a replay.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from exprc.array.differentiating import open_marks
from exprc.array.expr import Expr
from exprc.array.protocol import PlainCall, active, plain_call
from exprc.tracing import limits, plain
from exprc.tracing.array_calls import operations
from exprc.tracing.error_codes import with_code
from exprc.tracing.frames import traceback_at, without_tracing
from exprc.tracing.replay.codegen import Replay, compile_replay
from exprc.tracing.tracer import StopTracing, Tracer
from exprc.tracing.values.proxies import LazyArray, Method, with_items

_RETURNS_FOREIGN = "it returns one of another library's arrays as it is"


class TraceResult(NamedTuple):
    """This holds the function's result, which is None after a dry run, and the replay if one could be recorded."""

    result: Any
    replay: Replay | None


def trace(
    tracer: Tracer,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    fallback: Callable[..., Any],
) -> TraceResult:
    """Call the function under the tracer, which is closed afterwards. The replay calls `fallback` if a guard fails."""
    tracer.entry = sys._getframe()
    tokens = active.set(tracer), plain_call.set(PlainCall(tracer.engine)), open_marks.set(None)
    try:
        try:
            is_sealed = getattr(function, "_is_sealed", False) is True
            return _finish(tracer, _run_function(tracer, function, args, kwargs), fallback, is_sealed)
        except StopTracing:
            if tracer.refusal is None:
                if tracer.plain_reason is None:  # `explain` plans what was pending where it had to stop
                    tracer.work.flush(is_last=True)
                return TraceResult(None, None)
            failure: BaseException = tracer.refusal.with_traceback(traceback_at(tracer.reason and tracer.reason.line))
        except BaseException as error:
            failure = _finish_after_error(tracer, error)
    finally:
        if tracer.is_dry_run:
            tracer.close_generators()
        for token in tokens:
            token.var.reset(token)  # type: ignore[arg-type]
        tracer.close()
    try:
        raise failure.with_traceback(without_tracing(failure.__traceback__))
    finally:
        del failure  # its traceback holds this frame


def _run_function(
    tracer: Tracer, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """Guard the arguments, and call the function.

    The result comes in a list, so that `_finish` can take it out and hold the only reference to it. A lazy array that
    is replaced there then dies, and is not computed.
    """
    if tracer.has_dask:
        tracer.stop_recording("it is given Dask arrays, whose graph is built for each call")
    tracer.guard("len(args) == {}", len(args))
    if kwargs:
        tracer.guard("tuple(kwargs) == {}", tuple(kwargs))
    else:
        tracer.guard("not kwargs")
    traced_args = [tracer.observe(value, f"args[{position}]") for position, value in enumerate(args)]
    traced_kwargs = {name: tracer.observe(value, "kwargs[{}]", name) for name, value in kwargs.items()}
    if tracer.recording:
        tracer.recording.sources.remember(function, tracer.recording.sources.constant(function))
    limits.check_errstate(tracer)
    tracer.outermost = function
    try:
        return [tracer.call(function, *traced_args, **traced_kwargs)]
    except Exception:
        if tracer.is_stopped:  # a `finally` block has failed on variables that the function did not get to set
            raise StopTracing from None
        raise


def _finish(tracer: Tracer, boxed_result: list[Any], fallback: Callable[..., Any], is_sealed: bool) -> TraceResult:
    """Flush the pending work, compile the replay, make the deferred stores and calls, and return the real result."""
    if tracer.refusal is not None:  # the user's code has caught it
        raise tracer.refusal
    if tracer.is_stopped:
        raise StopTracing
    result, result_source = boxed_result.pop(), ""
    if active.get() is tracer:  # otherwise the call has turned plain, and nothing is pending
        stored_ids = {id(array) for array in tracer.local_objects.arrays_in(tracer.effects.values())}
        result = _as_lazy_arrays(tracer, result, stored_ids)
        tracer.local_objects.drop_unused()
        result_source = _record_ending(tracer, result)
        tracer.work.flush(is_last=True)
    replay = None
    if tracer.recording:
        with tracer.recorded() as recording:
            replay = compile_replay(recording, result_source, fallback, is_sealed)
    if tracer.is_dry_run:
        return TraceResult(None, replay)
    tracer.make_real()
    if tracer.refusal is not None:
        raise tracer.refusal
    result = tracer.real(result)
    active.set(None)
    for function, args, kwargs in tracer.final_calls:
        function(*map(tracer.real, args), **{name: tracer.real(value) for name, value in kwargs.items()})
    has_foreign = tracer.options.has_foreign
    if has_foreign or tracer.plain_reason is not None:
        converted = plain.as_arrays(result, has_foreign)
        if converted is not result:
            tracer.stop_recording(_RETURNS_FOREIGN)
            result, replay = converted, None
    return TraceResult(result, replay)


def _record_ending(tracer: Tracer, result: Any) -> str:
    """Record the replay's stores and last calls, and return its expression for the result, or "" without a replay."""
    result_source = ""
    with tracer.recorded() as recording:
        for store in tracer.effects.pending:
            recording.ending.add_store(store)
        result_source = recording.whole_result or recording.ending.reconstruct(result)
        for call in tracer.final_calls:
            recording.ending.add_call(*call)
        if not tracer.costs.is_worth_replaying(recording.cost()) and tracer.may_be_plain():
            tracer.stop_recording("checking all that it reads would take longer than its own Python")
    return result_source


def _as_lazy_arrays(tracer: Tracer, result: Any, stored_ids: set[int], depth: int = 0) -> Any:
    """Return the result with a lazy array for each expression in it, so that the last flush computes those too.

    A lazy array of another library's is made NumPy's, unless it is also stored outside, where it must keep its type.
    """
    kind = type(result)
    if issubclass(kind, Expr):
        return operations.apply(tracer, Method("copy"), result)
    if kind is LazyArray and id(result) not in stored_ids:
        result._library = None
    elif tracer.is_foreign(result):
        tracer.stop_recording(_RETURNS_FOREIGN)
    elif depth < plain.MAX_RESULT_DEPTH and issubclass(kind, tuple):
        items = [_as_lazy_arrays(tracer, item, stored_ids, depth + 1) for item in result]
        is_unchanged = all(new is old for new, old in zip(items, result, strict=True))
        return result if is_unchanged else with_items(result, items)
    elif depth < plain.MAX_RESULT_DEPTH and kind in (list, dict) and result in tracer.local_objects:
        keys = list(result) if kind is dict else range(len(result))
        for key in keys:
            result[key] = _as_lazy_arrays(tracer, result[key], stored_ids, depth + 1)
    return result


def _finish_after_error(tracer: Tracer, error: BaseException) -> BaseException:
    """Make the writes and stores that came before the error, and return the exception to raise.

    That is another one if a pending operation turns out to have failed first.
    """
    tracer.recording = None
    if not (tracer.is_dry_run or tracer.is_stopped):
        try:
            tracer.work.flush_for_error()
        except Exception as earlier:
            earlier.__context__, error = error.__context__, earlier
            tracer.work.flush_for_error()
        tracer.effects.drop_uncomputed()
        tracer.make_real()
    return tracer.refusal or with_code(error)
