"""Runs a loop to its end, in *segments* that the graph runs and single trips that Python does."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from exprc.array.differentiating import open_marks
from exprc.array.numbers import is_symbolic, revealed
from exprc.array.protocol import active
from exprc.config import plan_collectors
from exprc.engines.runner import runner_of
from exprc.tracing.array_loops import sequences
from exprc.tracing.array_loops.assembling import Assembly
from exprc.tracing.array_loops.checkpoints import Checkpoint
from exprc.tracing.array_loops.exploring import Explorer, NeedsPeeling
from exprc.tracing.array_loops.outlines import BoundLoop, Ending, Outcome
from exprc.tracing.array_loops.results import LoopRun
from exprc.tracing.array_loops.sequences import Items
from exprc.tracing.array_loops.trips import CannotRoll, Trip
from exprc.tracing.frames import SourceLine
from exprc.tracing.values.introspection import MISSING, cell_value

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# A loop unrolls if it has no more trips than this, or no more operations in all, since those then fuse.
UNROLLED_TRIPS, UNROLLED_OPERATIONS = 8, 128
MAX_PEELED = 3
FREE_SEGMENTS = 3  # After so many, a loop goes on being rolled only while that has saved more than it has cost.

Result = TypeVar("Result")


class _Short(Exception):
    """The loop is better unrolled."""


def roll(
    tracer: Tracer, loop: BoundLoop, variables: dict[str, Any], running: types.CodeType
) -> Outcome | CannotRoll | None:
    """Run the loop and its `else`, and return its variables and whether it has returned.

    If it is to be traced as it stands, nothing has been done. The result then says why, or is None for a short loop.
    `running` is the instrumented code that has the loop.
    """
    variables = {name: variables.get(name, MISSING) for name in loop.outline.names}
    roller = _Roller(tracer, loop, variables)
    try:
        first = roller.start()
    except _Short:
        return None
    except CannotRoll as failure:
        return failure.with_traceback(None)
    tracer.note_rolled(running, loop.outline.loop)
    outcome = roller.run(first)
    if outcome.ending is Ending.EXHAUSTED and loop.outline.loop.orelse:
        return loop.run_else(outcome.variables)
    return outcome


class _Roller:
    def __init__(self, tracer: Tracer, loop: BoundLoop, variables: dict[str, Any]) -> None:
        self._tracer, self._loop, self._variables = tracer, loop, variables
        self._items = sequences.ENDLESS
        self._position: Any = 0
        self._peeled = 0
        self._period = 1
        # A registry's kernels must serve any number of trips, so such a call rolls each loop whose length could vary.
        backend = runner_of(tracer.engine()).backend
        self._may_unroll = not (backend.store.strict or plan_collectors) or _has_own_length(loop.outline.loop)

    def start(self) -> LoopRun | None:
        """Return the first segment, or None if a trip must be peeled. Raise if the loop is to be left alone."""
        tracer, outline = self._tracer, self._loop.outline
        if isinstance(outline.loop, ast.For):
            self._even_if_unrecorded(self._try_header)
        if outline.obstacle:
            raise CannotRoll(outline.obstacle)
        if tracer.try_depth:
            raise CannotRoll("it is inside `try` or `with`")
        if tracer.has_dask or tracer.options.has_foreign:
            raise CannotRoll("the call has another library's arrays")
        reached = [*self._variables.values(), *map(cell_value, self._loop.cells.values()), *tracer.effects.values()]
        if tracer.local_objects.reach_an_iterator(reached):
            raise CannotRoll("it may take items from an iterator")
        if isinstance(outline.loop, ast.For):
            self._items = self._header()
            self._bind_counter(outline.loop)
        try:
            return self._even_if_unrecorded(self._prepare)
        except NeedsPeeling:
            return None

    def _bind_counter(self, loop: ast.For) -> None:
        """Give a range's variable a value before the first trip does, so that no trip is peeled to learn its type."""
        length = self._items.length
        if not isinstance(loop.target, ast.Name) or self._variables.get(loop.target.id) is not MISSING:
            return
        is_range = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range"
        is_counted = is_range and length is not None and not is_symbolic(length)
        if is_counted and loop.target.id in self._loop.outline.live_after and length > 0:
            self._variables[loop.target.id] = 0

    def _even_if_unrecorded(self, speculate: Callable[[], Result]) -> Result:
        """Try again without the recording if the loop does something that would end that on its first trip anyway."""
        try:
            return speculate()
        except CannotRoll as failure:
            if not failure.is_about_replay or self._tracer.trip or self._tracer.fullgraph:
                raise
            self._tracer.stop_recording(failure.why)
        return speculate()

    def _header(self) -> Items:
        items = sequences.items_of(self._tracer, self._loop.iterable(self._variables))
        if items is None:
            raise CannotRoll("it goes through something other than ranges and arrays")
        return items

    def _try_header(self) -> None:
        """Evaluate the iterable speculatively, which shows that doing so again changes nothing."""
        checkpoint = Checkpoint(self._tracer, self._loop.cells.values())
        try:
            with Trip(self._tracer, checkpoint).running():
                length = self._header().length
                changes = checkpoint.changes()
                has_effects = bool(changes.places or changes.appended or changes.other or checkpoint.written)
        finally:
            checkpoint.restore()
        if has_effects or any(isinstance(node, ast.NamedExpr) for node in ast.walk(self._loop.outline.loop.iter)):  # type: ignore[union-attr]
            raise CannotRoll("its iterable changes something")
        is_short = type(length) is int and length <= (1 if self._loop.outline.may_end_early else UNROLLED_TRIPS)
        if is_short and self._may_unroll:
            raise _Short

    def _remaining(self) -> Any:
        if self._items.length is None or (type(self._position) is int and not self._position):
            return self._items.length
        return self._items.length - self._position

    def _item_at(self, offset: Any) -> Any:
        is_first = type(self._position) is int and not self._position
        return self._items.at(offset if is_first else self._position + offset)

    def _prepare(self) -> LoopRun:
        """Trace the trips from the present one on. This changes nothing."""
        tracer, remaining = self._tracer, self._remaining()
        if tracer.trip is None and not (tracer.body_depth or open_marks.get()):
            tracer.work.verify()
        explorer = Explorer(tracer, self._loop, self._variables, self._item_at, remaining)
        paths = explorer.paths()
        operations = max(path.operations for path in paths)
        if not operations:
            raise CannotRoll("it has no operation on an array")
        is_fixed = type(remaining) is int and len(paths) == 1 and self._may_unroll
        if is_fixed and (
            remaining <= UNROLLED_TRIPS or remaining * operations <= UNROLLED_OPERATIONS * explorer.period
        ):
            raise _Short
        self._period = period = explorer.period
        count = remaining if remaining is None or period == 1 else remaining // period
        count = max(count, 0) if type(count) is int else count  # That of an empty range may be below 0.
        has_trips = count is None or (not is_symbolic(count) and count > 0)
        return LoopRun(Assembly(explorer, paths, self._peeled > 0, has_trips), count)

    def run(self, segment: LoopRun | None) -> Outcome:
        """Run all the trips, starting with this segment or else with a peeled trip."""
        tracer, account = self._tracer, self._tracer.costs
        balance = account.spent - account.saved
        for number in itertools.count(1):
            needs_python = segment is None
            if segment is not None:
                has_remainder = self._period > 1 and self._items.length is not None
                outcome, trips, failure = segment.run(needs_all_variables=has_remainder)
                self._variables |= outcome.variables
                if segment.turns_plain and outcome.ending is not Ending.NEXT:
                    tracer.turn_plain("a loop appends to a list on each of its many trips")
                if outcome.ending is not Ending.NEXT:
                    return outcome._replace(variables=self._variables)
                self._position, needs_python = self._position + trips, failure is not None
                if has_remainder and not (needs_python or segment.is_cut):
                    return self._run_in_python(self._period)
            else:
                self._peeled += 1
            if needs_python and (outcome := self._run_in_python(1)).ending is not Ending.NEXT:
                return outcome
            is_losing = number >= FREE_SEGMENTS + self._peeled and account.spent - account.saved > balance
            if active.get() is not tracer or is_losing:
                break
            try:
                segment = self._even_if_unrecorded(self._prepare)
            except NeedsPeeling as change:
                segment = None
                if self._peeled >= MAX_PEELED:
                    self._note(CannotRoll(f"{change} on every trip"))
                    break
            except CannotRoll as failure:
                self._note(failure)
                break
            except _Short:
                break
        return self._run_in_python(None)

    def _note(self, failure: CannotRoll) -> None:
        outline = self._loop.outline
        line = failure.line or SourceLine(outline.code, outline.loop.lineno)
        self._tracer.note_unrolled(outline.trips_code, outline.loop, failure.why, line)

    def _run_in_python(self, most: int | None) -> Outcome:
        """Run up to so many trips as any other code of the user's runs."""
        has_items = True

        def items() -> Iterator[Any]:
            nonlocal has_items
            for _ in itertools.repeat(None) if most is None else range(most):
                if not (has_items := self._items.length is None or self._position < length):
                    return
                position, self._position = self._position, self._position + 1
                yield self._items.at(position)

        length = self._items.length
        trips = self._tracer.local_objects.add(items() if most or self._tracer.trip else self._rest())
        variables, self._variables = self._variables, {}
        outcome = self._loop.run_trips(variables, trips)
        self._variables = outcome.variables
        is_exhausted = outcome.ending is Ending.NEXT and (most is None or not has_items)
        return outcome._replace(ending=Ending.EXHAUSTED) if is_exhausted else outcome

    def _rest(self) -> Iterator[Any]:
        """Yield all the remaining items, with little work for each, since the call may turn plain."""
        start, length, item_at = revealed(self._position), revealed(self._items.length), self._items.at
        for position in itertools.count(start) if length is None else range(start, length):
            yield item_at(position)


def _has_own_length(loop: ast.For | ast.While) -> bool:
    """Return whether the loop goes through a range whose bounds are literals or attributes, as a layer's depth is."""
    if not (isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range"):
        return False
    return all(isinstance(bound, ast.Constant | ast.Attribute) for bound in loop.iter.args)
