"""Compiles the loops of a nest.

A loop's body is written for the forms that its variables have on the way in. If a trip leaves one in a form that is not
among those, as when a sum that started as the integer 0 has become a float, the body is written again for both.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

from exprc.ir.graph.dtypes import INT64
from exprc.ir.serial.builder import ZERO, literal
from exprc.ir.serial.kernel import (
    Block,
    CallHost,
    Compute,
    Count,
    Forever,
    Get,
    If,
    Leave,
    Literal,
    Operand,
    Poll,
    Set,
    Spend,
    Statement,
    has_loop,
    walk,
)
from exprc.tracing.nests import operations, paths
from exprc.tracing.nests.lists import storage
from exprc.tracing.nests.nest import Meeting, OpenLoop, Scope
from exprc.tracing.nests.syntax.definitions import Loop, names_assigned
from exprc.tracing.nests.syntax.statements import StatementCompiler
from exprc.tracing.nests.values import Adapter, Known, List, Number, Table, Unreachable, Unsupported, Value
from exprc.tracing.nests.variables import forgetting, joined

CHUNK = 1 << 14  # An innermost loop polls only after this many trips, so that nothing else is in it.
GUESSED_TRIPS = 32  # This is the estimate for a loop whose end depends on data.
LEFT_TRIP_WORK = 16  # A trip counts as this much work if its loop is left early.


class LoopCompiler(StatementCompiler):
    """Compiles all of a nest's syntax."""

    def _Break(self, node: ast.Break) -> None:
        loop = self.nest.frame.loops[-1]
        loop.on_leaving()
        paths.jump(self.nest, loop.end)

    def _Continue(self, node: ast.Continue) -> None:
        paths.jump(self.nest, self.nest.frame.loops[-1].next_trip)

    def _While(self, node: ast.While) -> None:
        def write(forms: Scope, end: Meeting) -> Sequence[Scope]:
            loop = OpenLoop(Meeting(self.nest.code.number(), tuple(forms)), end, lambda: None)
            self._repeat(node, loop, forms, GUESSED_TRIPS, lambda: self.condition(node.test), lambda: None)
            return loop.next_trip.arrivals

        self.nest.tally.has_open_ended_loop = True
        self._loop(node, write)

    def _repeat(
        self,
        node: Loop,
        loop: OpenLoop,
        forms: Scope,
        trips: int,
        goes_on: Callable[[], Operand],
        begin: Callable[[], None],
    ) -> None:
        """Write a loop that tests a condition before each trip, and then does what `begin` writes before its body."""
        nest, code = self.nest, self.nest.code
        ran_out = Meeting(code.number(), tuple(forms))

        def run_body() -> None:
            begin()
            self.block(node.body)

        def trip() -> None:
            self._poll()
            paths.choose(nest, goes_on(), run_body, lambda: paths.jump(nest, ran_out))

        body = self._trip(node, loop, forms, trips, trip)
        code.emit(Block(ran_out.label, (Forever((Spend(_work_of(body)), *body)),)))
        if ran_out.arrivals:
            self._run_else(node, paths.forms_of(ran_out.arrivals, ran_out.label), loop.end)

    def _poll(self) -> None:
        """A function of `library/` stands for one of CPython's own, which Ctrl-C does not stop midway."""
        if not isinstance(self.nest.frame.function, Known):
            self.nest.code.emit(Poll(self.nest.exit()))

    def _For(self, node: ast.For) -> None:
        def go_through(iterable: Value) -> None:
            sequence, first_write = operations.as_sequence(nest, iterable), len(nest.origins_written)
            lists = list(_lists_in(sequence))
            try:
                if any(may_grow for _, may_grow in lists):
                    self._go_through_lists(node, sequence)
                else:
                    self._go_through(node, sequence)
            finally:
                written = nest.origins_written[first_write:]
                if any(storage.is_resized(nest, each, written) for each, may_grow in lists if not may_grow):
                    raise Unsupported("it changes the length of a list, a deque or a dict while it goes through that")

        nest = self.nest
        paths.for_each_type(nest, go_through, self.value(node.iter))

    def _go_through_lists(self, node: ast.For, sequence: Value) -> None:
        """Write a loop that asks for the length on each trip, as Python's iterator over a list does."""
        nest, code = self.nest, self.nest.code
        trips = code.estimate(operations.count_of(nest, sequence), GUESSED_TRIPS)
        nest.tally.has_varying_count = True

        def write(forms: Scope, end: Meeting) -> Sequence[Scope]:
            position, index = code.variable(ZERO), code.temporary(INT64)
            loop = OpenLoop(
                Meeting(code.number(), tuple(forms)), end, lambda: None, sequence, index, Get(index, position)
            )

            def begin() -> None:
                self.assign([node.target], operations.item_at(nest, sequence, index))
                loop.taken = code("exact_add", index, 1)
                code.emit(Set(position, loop.taken))

            self._repeat(
                node, loop, forms, trips, lambda: code("less", index, operations.count_of(nest, sequence)), begin
            )
            return loop.next_trip.arrivals

        self._loop(node, write)

    def _go_through(self, node: ast.For, sequence: Value) -> None:
        nest, code = self.nest, self.nest.code
        count = operations.count_of(nest, sequence)
        trips = code.estimate(count, GUESSED_TRIPS)
        nest.tally.has_varying_count |= not isinstance(count, Literal)

        def write(forms: Scope, end: Meeting) -> Sequence[Scope]:
            counter = code.temporary(INT64)
            first = code.temporary(INT64)  # The trips from this one on have not been counted as work yet.
            code.estimates[counter] = trips // 2

            def count_work() -> None:
                code.emit(Spend(code("multiply", code("subtract", counter, first), LEFT_TRIP_WORK)))

            loop = OpenLoop(Meeting(code.number(), tuple(forms)), end, count_work, sequence, counter)

            def trip() -> None:
                self._poll()
                self.assign([node.target], operations.item_at(nest, sequence, counter))
                loop.taken = code("add", counter, 1)
                self.block(node.body)

            body = self._trip(node, loop, forms, trips, trip)
            work = _work_of(body)
            if has_loop(body) or any(isinstance(statement, CallHost) for statement in walk(body)):
                code.emit(Count(counter, ZERO, count, (Compute(first, "convert", (counter,)), Spend(work), *body)))
            elif isinstance(count, Literal) and count.value <= CHUNK:
                code.emit(Compute(first, "convert", (ZERO,)))
                code.emit(Count(counter, ZERO, count, _without_poll(body)))
                code.emit(Spend(code("multiply", count, work)))
            else:
                self._in_chunks(node, loop, forms, Count(counter, first, count, _without_poll(body)), work)
            self._run_else(node, forms, end)
            return loop.next_trip.arrivals

        self._loop(node, write)

    def _in_chunks(self, node: ast.For, loop: OpenLoop, forms: Scope, whole: Count, work: Operand) -> None:
        """Write a loop that runs the trips of `whole` a chunk at a time, with a poll between two chunks."""
        code, frame = self.nest.code, self.nest.frame
        start, done, before = code.variable(ZERO), code.number(), dict(frame.variables)
        assert not isinstance(whole.start, Literal)
        with code.body() as chunk:
            code.emit(Compute(whole.start, "convert", (code.get(start),)))
            size = code("minimum", code("exact_subtract", whole.stop, whole.start), CHUNK)
            loop.taken = stop = code("exact_add", whole.start, size)
            code.emit(Count(whole.counter, whole.start, stop, whole.body))
            code.emit(Spend(code("multiply", size, work)))
            code.emit(If(code("less", stop, whole.stop), (), (Leave(done),)))
            code.emit(Set(start, stop))
            self._begin_trip(node, forms)
            frame.loops.append(loop)
            self._poll()
            frame.loops.pop()
        frame.variables = before
        code.emit(Block(done, (Forever(tuple(chunk)),)))

    def _begin_trip(self, node: Loop, forms: Scope) -> None:
        paths.load(self.nest, forms)
        self.nest.begin_statement(self.nest.frame.definition.live_at_head[node], is_at_head=True)

    def _trip(
        self, node: Loop, loop: OpenLoop, forms: Scope, trips: float, write: Callable[[], None]
    ) -> tuple[Statement, ...]:
        """Return the statements of one trip, which start by loading the carried variables and end by storing them."""
        nest, frame = self.nest, self.nest.frame
        before = dict(frame.variables)
        frame.loops.append(loop)
        try:
            with (
                nest.setting(trips=nest.trips * max(trips, 1), loop_depth=nest.loop_depth + 1),
                nest.code.body() as body,
                contextlib.suppress(Unreachable),
            ):
                nest.tally.trips += nest.trips
                nest.code.statements += filter(None, [loop.at_head])
                self._begin_trip(node, forms)
                write()
                loop.next_trip.arrivals.append(paths.store(nest, forms))
        finally:
            frame.loops.pop()
        frame.variables = before
        return (Block(loop.next_trip.label, tuple(body)),)

    def _run_else(self, node: Loop, forms: Scope, end: Meeting) -> None:
        with contextlib.suppress(Unreachable):
            paths.load(self.nest, forms)
            self.block(node.orelse)
            paths.jump(self.nest, end)

    def _loop(self, node: Loop, write: Callable[[Scope, Meeting], Sequence[Scope]]) -> None:
        """Write a loop until its forms fit. `write` emits it, and returns the variables at each end of a trip."""
        nest, code, frame = self.nest, self.nest.code, self.nest.frame
        assigned, definition, before = names_assigned([node]), frame.definition, dict(frame.variables)
        live_inside = definition.live_at_head[node]
        carried: list[Hashable] = [*sorted(assigned & live_inside)]
        results: tuple[Hashable, ...] = tuple(sorted(assigned & definition.live_after[node]))
        forms = {name: _first_form(value) for name, value in paths.store(nest, carried).items()}
        checkpoint, since = nest.checkpoint(), code.number()
        while True:
            frame.variables, end = dict(before), Meeting(code.number(), results)
            with code.body() as statements:
                arrivals = write(forms, end)
            wider = {name: joined([form, *[scope[name] for scope in arrivals]], since) for name, form in forms.items()}
            if wider == forms:
                break
            forms = wider
            nest.go_back(checkpoint)
        code.emit(Block(end.label, tuple(statements)))
        if not end.arrivals:
            raise Unreachable
        frame.variables = {name: value for name, value in before.items() if name not in assigned}
        paths.load(nest, paths.forms_of(end.arrivals, since))


def _lists_in(sequence: Value, may_grow: bool = True) -> Iterator[tuple[List, bool]]:
    """Yield each list that a loop goes through, and whether Python's iterator would follow a change of its length."""
    if isinstance(sequence, List):
        yield sequence, may_grow and sequence.kind is list
    elif isinstance(sequence, Table):
        yield sequence.entries, False
    elif isinstance(sequence, Adapter):
        for each in sequence.arguments:
            yield from _lists_in(each, may_grow and sequence.function is not reversed)


def _first_form(value: Value) -> Value:
    """A number that a loop assigns is all but sure to change, so it is taken for unknown from the first pass."""
    return forgetting(value, lambda _: isinstance(value, Number))


def _work_of(body: Sequence[Statement]) -> Operand:
    return literal(sum(1 for _ in walk(body)))


def _without_poll(body: Sequence[Statement]) -> tuple[Statement, ...]:
    (block,) = body
    assert isinstance(block, Block)
    return (Block(block.label, tuple([statement for statement in block.body if not isinstance(statement, Poll)])),)
