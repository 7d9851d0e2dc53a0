"""Picks the level of each call that a jitted function's latest replay does not take, and keeps the replays.

The earlier replays for such arguments are tried first, and then those for any sizes. If none holds, the call is traced,
unless tracing has lately cost more than it saved. Then it runs plain.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, cast

from exprc.config import always_compiles
from exprc.engines.engine import ComputeEngine
from exprc.errors import ExprcError
from exprc.interop import foreign
from exprc.ir.graph.origins import tracked
from exprc.support.caches import BoundedCache
from exprc.tracing.arguments import QUICK_BUDGET, THOROUGH_BUDGET, ArgumentSummary, is_bare_buffer
from exprc.tracing.costs import TracingHistory
from exprc.tracing.pending.expectations import Expectations
from exprc.tracing.plain import call_plain
from exprc.tracing.replay.codegen import MISSED, Replay
from exprc.tracing.sizes.history import SizeHistory
from exprc.tracing.traced_call import trace
from exprc.tracing.tracer import Reason, TraceOptions, Tracer

if TYPE_CHECKING:
    from exprc.tracing.explanation import Explanation
    from exprc.tracing.jit import Jitted
    from exprc.tracing.profiling.profile import Profile
    from exprc.tracing.profiling.profiler import Profiler
    from exprc.tracing.replay.recording import Recording

MAX_SIGNATURES = 256
MAX_REPLAYS = 16  # One signature may have this many replays, which differ in their guards.
# Where `explain` has to stop early, it assumes that fusing the rest saves this many passes over the arguments.
PASSES_AHEAD = 8

_NO_REASON = Reason("", None)


class Dispatcher:
    """The replays of one jitted function, and the history by which it chooses between a rerun and a plain call."""

    def __init__(
        self,
        owner: Jitted,
        function: Callable[..., Any],
        engine: ComputeEngine | None,
        fullgraph: bool,
        is_gradient: bool,
    ) -> None:
        self._owner = weakref.ref(owner)
        self._function = function
        self._engine = engine
        self._fullgraph = fullgraph
        self._is_gradient = is_gradient
        self._always_compiles = always_compiles()
        self._is_never_plain = getattr(function, "_is_never_plain", False) is True
        # The replays are by the arguments' key, with the newest first. The histories are by their size class.
        self._replays: BoundedCache[Hashable, list[Replay]] = BoundedCache(MAX_SIGNATURES)
        self._histories: dict[Hashable, TracingHistory] = {}
        self._sizes: BoundedCache[Hashable, SizeHistory] = BoundedCache(MAX_SIGNATURES)  # by the arguments' family
        self._integers: dict[str, Any] = {}  # See `TraceOptions.integers`.
        self._expectations = Expectations()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the jitted function until it has a replay."""
        return self.dispatch(args, kwargs, None)

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: types.CodeType | None) -> Any:
        """Run a call at the best level. `tried` is the code of a replay that has just given up on it."""
        summary = ArgumentSummary(args, kwargs, QUICK_BUDGET)
        if summary.has_expressions:  # The call is a part of a larger expression.
            return self._function(*args, **kwargs)
        if summary.has_bare_buffers:
            args, kwargs = _with_arrays_for_buffers(args, kwargs)
            return cast("Jitted", self._owner())(*args, **kwargs)

        key = summary.key
        for replay in self._replays.get(key, ()):
            if replay.entry.__code__ is not tried and (result := replay.attempt(*args, **kwargs)) is not MISSED:
                self._make_latest(replay)
                return result

        sizes = self._sizes.get(summary.family)
        if sizes and (found := sizes.replay(args, kwargs, tried)):
            self._make_latest(found[0])
            return found[1]

        size_class = summary.size_class
        history = self._histories.get(size_class) or self._histories.setdefault(size_class, TracingHistory())
        if history.plain_calls_left > 0 and not summary.needs_kernels:
            history.plain_calls_left -= 1
            return call_plain(self._function, args, kwargs, self._engine, summary.has_foreign)

        if not summary.is_complete:
            summary = ArgumentSummary(args, kwargs, THOROUGH_BUDGET)
        if summary.has_expressions:
            return self._function(*args, **kwargs)
        if sizes and not (summary.dask_ids or summary.has_foreign):
            sized = sizes.record(self._function, self._options(summary), args, kwargs, self.dispatch)
            if sized and (result := sized.attempt(*args, **kwargs)) is not MISSED:
                self._make_latest(sized)
                return result
        return self._trace(args, kwargs, summary, history)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], summary: ArgumentSummary, history: TracingHistory
    ) -> Any:
        """Rerun the call, and keep its replay if it has one."""
        if self._fullgraph:
            self._refuse_unless_replayable(args, kwargs, summary)
        tracer, key = Tracer(self._options(summary)), summary.key
        recording = cast("Recording", tracer.recording)
        try:
            result, new_replay = trace(tracer, self._function, args, kwargs, self.dispatch)
        except Exception:
            _update_history(history, tracer, is_recorded=True)
            raise
        if new_replay is not None or not _takes_second_choice(tracer):
            _update_history(history, tracer, is_recorded=new_replay is not None)
        if new_replay is not None:
            self._replays.keep(key, [new_replay, *self._replays.get(key, [])[: MAX_REPLAYS - 1]])
            self._make_latest(new_replay)
            sizes = self._sizes.get(summary.family) or self._sizes.keep(summary.family, SizeHistory())
            sizes.note(recording.guards.arrays.values())
            sizes.iterations = None if tracer.has_rolled_loop else tracer.costs.iterations
        return result

    def _make_latest(self, replay: Replay) -> None:
        """Make the next call of the jitted function go straight to this replay."""
        if (owner := self._owner()) is not None:
            owner.__call__ = replay.entry

    def _refuse_unless_replayable(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], summary: ArgumentSummary
    ) -> None:
        """Make a dry run, so that a refusal changes nothing. The function's own errors are left to the real call."""
        tracer = Tracer(self._options(summary, is_dry_run=True))
        try:
            trace(tracer, self._function, args, kwargs, self.dispatch)
        except Exception as error:
            if not (isinstance(error, ExprcError) and error.code == "not-replayable"):
                return
            if not _takes_second_choice(tracer):
                raise
        else:
            return
        self._refuse_unless_replayable(args, kwargs, summary)

    def _options(self, summary: ArgumentSummary, is_dry_run: bool = False) -> TraceOptions:
        return TraceOptions(
            self._engine or summary.engine,
            fullgraph=self._fullgraph,
            must_replay=self._fullgraph,
            always_compiles=self._always_compiles,
            needs_kernels=summary.needs_kernels or self._is_gradient,
            is_never_plain=self._is_never_plain,
            gives_tensors=summary.has_tensors,
            dask_ids=frozenset(summary.dask_ids),
            has_foreign=summary.has_foreign,
            is_dry_run=is_dry_run,
            integers=dict(self._integers) if is_dry_run else self._integers,
            expectations=self._expectations,
        )

    def profile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
        """Make a dry run of the call, and time the kernels and host steps that it meets."""
        from exprc.tracing.profiling.profile import Profile  # These are late because few programs need them.
        from exprc.tracing.profiling.profiler import Profiler

        profiler = Profiler()
        token = tracked.set(profiler.origins)
        try:
            found = self.explain(args, kwargs, profiler)
        finally:
            tracked.reset(token)
        steps = () if found.level == "plain" else tuple(profiler.steps)
        return Profile(steps, found.level, found.reason, found.line, found.is_complete)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any], profiler: Profiler | None = None) -> Explanation:
        """Make a dry run of the call, and report what it would do."""
        from exprc.tracing.explanation import Explanation, HostStep  # This is late because few programs need it.

        args, kwargs = _with_arrays_for_buffers(args, kwargs)
        summary = ArgumentSummary(args, kwargs, THOROUGH_BUDGET)
        # What `fullgraph` would refuse is reported instead. Such a function still never runs plain for its cost.
        options = self._options(summary, is_dry_run=True)._replace(
            fullgraph=False,
            reports_kernels=profiler is None,
            profiler=profiler,
            always_compiles=self._always_compiles or self._fullgraph,
        )
        tracer = Tracer(options)
        history = self._histories.get(ArgumentSummary(args, kwargs, QUICK_BUDGET).size_class, TracingHistory())
        _, replay = trace(tracer, self._function, args, kwargs, self.dispatch)
        if replay is None and _takes_second_choice(tracer):
            if profiler:
                profiler.steps.clear()
            return self.explain(args, kwargs, profiler)
        if tracer.is_stopped:
            tracer.costs.saved += PASSES_AHEAD * summary.elements
        level, reason = ("replay", _NO_REASON) if replay is not None else _level_without_replay(tracer, history)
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


def _takes_second_choice(tracer: Tracer) -> bool:
    return tracer.take_second_choice is not None and tracer.take_second_choice(tracer)


def _update_history(history: TracingHistory, tracer: Tracer, is_recorded: bool) -> None:
    """Count a traced call that has ended, and make the next calls plain if it would have been quicker so."""
    if history.loses(tracer.costs, is_recorded) and tracer.may_be_plain():
        history.pause(tracer.costs)
    if is_recorded:
        history.recordings += 1


def _level_without_replay(tracer: Tracer, history: TracingHistory) -> tuple[str, Reason]:
    """Return the level at which a call would settle whose dry run has recorded no replay, and the reason."""
    if tracer.plain_reason is not None:
        return "plain", tracer.plain_reason
    reason = tracer.reason or _NO_REASON
    is_losing = history.plain_calls_left > 0 or history.loses(tracer.costs, is_recorded=False)
    if is_losing and tracer.may_be_plain():
        return "plain", Reason(f"{reason.text}, and reruns would cost more than fusion saves", reason.line)
    return "rerun", reason


def _with_arrays_for_buffers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def converted(value: Any) -> Any:
        return foreign.as_array(value) if is_bare_buffer(value) else value

    return tuple(map(converted, args)), {name: converted(value) for name, value in kwargs.items()}
