"""Remembers how a function's sizes have varied, keeps its sized replays, and decides when to record another."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from exprc.support.symbolic import SizeHashed
from exprc.tracing.replay.codegen import MISSED, Replay
from exprc.tracing.replay.guards import OutsideArray
from exprc.tracing.sizes.symbols import Lengths, merged
from exprc.tracing.traced_call import trace
from exprc.tracing.tracer import TraceOptions

if TYPE_CHECKING:
    from exprc.tracing.sizes.table import SizeTable

MAX_SIZED_REPLAYS = 16
# So many sized traces may be in vain before the next has to wait. Each further one then doubles the wait.
FREE_ATTEMPTS = 3


class SizeHistory:
    """This is the history of one function's calls whose arguments differ only in their lengths and integers."""

    def __init__(self) -> None:
        self._lengths: Lengths = []
        # The latest ordinary trace made so many trips and calls, or has rolled a loop if this is None. A sized trace
        # unrolls every loop, so it may make no more.
        self.iterations: int | None = None
        self._replays: list[tuple[Replay, SizeTable]] = []  # The newest comes first.
        self._misses = 0  # These count the calls that have found no replay since the last attempt.
        self._vain_attempts = 0
        self._sizes_served = 0  # by the replays, as of the last attempt

    def note(self, arrays: Iterable[OutsideArray]) -> None:
        """Note the shapes of the arrays that a trace has read from outside."""
        for position, (_, (shape, *_), _) in enumerate(arrays):
            if position < len(self._lengths):
                self._lengths[position] = merged(self._lengths[position], shape)
            else:
                self._lengths.append(shape)

    def replay(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: types.CodeType | None
    ) -> tuple[Replay, Any] | None:
        """Run the call by the first sized replay that holds, and return that and the result."""
        for replay, _ in self._replays:
            if replay.entry.__code__ is not tried and (result := replay.attempt(*args, **kwargs)) is not MISSED:
                return replay, result
        return None

    def record(
        self,
        function: Callable[..., Any],
        options: TraceOptions,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        fallback: Callable[..., Any],
    ) -> Replay | None:
        """Return a new sized replay for a call that none has taken, if one is worth trying and can be recorded."""
        from exprc.tracing.sizes.tracer import SizedTracer  # This is late because a first call does not need it.

        loses_by_loading = any(table.loads_left <= 0 for _, table in self._replays)
        if self.iterations is None or loses_by_loading or not self._is_worth_attempt():
            return None
        tracer = SizedTracer(options, self._lengths, self.iterations)
        arrays = tracer.live_recording().guards.arrays
        try:
            _, replay = trace(tracer, function, args, kwargs, fallback)
        except (Exception, SizeHashed):  # The function's own errors are left to the real call.
            replay = None
        self.note(arrays.values())
        if replay is not None:
            self._replays = [(replay, tracer.table), *self._replays[: MAX_SIZED_REPLAYS - 1]]
            self._sizes_served = self._served() + 1  # The size that it was recorded at does not count.
        return replay

    def _served(self) -> int:
        return sum(table.sizes_served for _, table in self._replays)

    def _is_worth_attempt(self) -> bool:
        """Count a miss. An attempt is in vain until the replays have served another size for it."""
        served = self._served()
        self._vain_attempts = max(self._vain_attempts - max(served - self._sizes_served, 0), 0)
        self._sizes_served = served
        self._misses += 1
        if self._misses < 1 << max(self._vain_attempts + 1 - FREE_ATTEMPTS, 0):
            return False
        self._misses = 0
        self._vain_attempts += 1
        return True
