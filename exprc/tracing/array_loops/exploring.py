"""Finds the paths through a loop's body, and what the loop must carry from one trip to the next.

A trip can change three things: the elements of an array that was there before it, which is then *mutated*; what a
variable, an attribute or an item holds, each leaf of which then has a *slot*; and the length of a list. The first trace
shows some of those, which get placeholders in the next, until a round of traces shows nothing new.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from exprc.array.expr import Expr
from exprc.ir.builders.control_flow import as_weak, new_counter, placeholder
from exprc.ir.graph.dtypes import BOOL, INT64
from exprc.ir.graph.nodes import Node
from exprc.tracing.array_loops import forms
from exprc.tracing.array_loops.checkpoints import Checkpoint, Place
from exprc.tracing.array_loops.forms import Form, Kind, Tree, Value
from exprc.tracing.array_loops.numbers import symbolic
from exprc.tracing.array_loops.outlines import BoundLoop, Ending, Outcome
from exprc.tracing.array_loops.trips import CannotRoll, Trip
from exprc.tracing.values.proxies import BoundMethod

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_PATHS = 24
MAX_ROUNDS = 6
# An inner loop is explored anew on each trace of the outer one, so the traces of a nest multiply. This limits them all.
MAX_TRACES = 400
_TOO_MANY_WAYS = "there are too many ways through it and the loops inside it"
UNSTEADY = "its body does something else each time that it is traced"
MAX_PERIOD = 4
RETURNED = ".returned"  # What a path returns is kept as a variable of this name.


class NeedsPeeling(Exception):
    """Python must run a trip first, after which the variables may have forms that last. The argument says which."""


@dataclass(eq=False)
class Slot:
    """A Slot is a leaf of a variable or a place, whose value the loop carries."""

    initial: Value
    form: Form
    current: Node
    flags: tuple[bool, bool]


@dataclass(eq=False)
class Path:
    """A Path is one way through a trip. Without an ending it could not be traced, and Python must run it."""

    decisions: list[tuple[Node, bool]]
    ending: Ending | None = None
    failure: CannotRoll | None = None
    changed: dict[Hashable, Tree] = field(default_factory=dict)  # by the name of a variable, or the key of a place
    appended: dict[int, list[Tree]] = field(default_factory=dict)  # by the identity of the list
    mutated: dict[int, Node] = field(default_factory=dict)  # by the identity of the array's expression
    starts: dict[int, Slot] = field(default_factory=dict)  # by the identities of a stand-in array, and of its base
    final_nodes: dict[int, Node] = field(default_factory=dict)  # This has what each of `stand_ins` holds in the end.
    extras: dict[int, tuple[Any, int]] = field(default_factory=dict)  # `assembling.py` fills this in.
    written: set[Slot] = field(default_factory=set)  # The trip has written into the arrays that these started with.
    fresh: set[int] = field(
        default_factory=set
    )  # These are the identities of the bases and containers that it has made.
    stand_ins: list[Any] = field(default_factory=list)  # These are those arrays.
    # Each value with a list or a dict that stood for a variable or a place comes with the leaves that it was made of.
    nested_stand_ins: list[tuple[Any, list[Any]]] = field(default_factory=list)
    trip: Trip | None = None
    requirements: list[Any] = field(default_factory=list)
    host_steps: list[Any] = field(default_factory=list)
    operations: int = 0
    passes: int = 0


class Explorer:
    """An Explorer traces the trips of a loop that start from one state of the call. It leaves that state as it was."""

    def __init__(
        self, tracer: Tracer, loop: BoundLoop, variables: Mapping[str, Any], item_at: Callable[[Any], Any], count: Any
    ) -> None:
        """`count` is the most trips that are left, or None, and `item_at(0)` is the next item."""
        self.tracer, self.loop, self._item_at, self._count = tracer, loop, item_at, count
        self.checkpoint = Checkpoint(tracer, loop.cells.values())
        self.counter = new_counter()
        self._traces = tracer.trip.traces if tracer.trip else itertools.count()
        self.period = 1  # So many of Python's trips make one of the graph's.
        self.initial: dict[Hashable, Any] = dict(variables.items())
        self.places: dict[Hashable, Place] = {}
        self.lists: dict[int, Any] = {}
        self.trees: dict[Hashable, Tree] = {}  # These are the initial values that some path replaces.
        self.slots: dict[tuple[Hashable, int], Slot] = {}
        self.mutated: dict[int, tuple[Expr, Node]] = {}  # Each array comes with its placeholder.

    def paths(self) -> list[Path]:
        """Return the paths in the order of their decisions, with false before true."""
        for _ in range(MAX_ROUNDS):
            known = len(self.places), len(self.slots), len(self.mutated), self.period
            paths = self._all_paths()
            if not any(path.ending is Ending.NEXT for path in paths):
                failures = [path.failure for path in paths if path.failure]
                raise failures[0] if failures else CannotRoll("it never starts a second trip")
            try:
                with Trip(self.tracer, self.checkpoint).running(lets_pass=NeedsPeeling):
                    self._learn(paths)
            finally:
                self.checkpoint.restore()
            if known == (len(self.places), len(self.slots), len(self.mutated), self.period):
                return paths
        raise CannotRoll("each trip changes other objects than the one before")

    def _all_paths(self) -> list[Path]:
        paths: list[Path] = []
        schedule: list[bool] = []
        while len(paths) < MAX_PATHS:
            if next(self._traces) >= MAX_TRACES:
                if self.tracer.trip is None:  # Finding that out again would take seconds on each traced call.
                    self.loop.outline.obstacle = _TOO_MANY_WAYS
                raise CannotRoll(_TOO_MANY_WAYS)
            paths.append(self._trace(schedule))
            if len(paths[-1].decisions) < len(schedule):  # An inner loop may have run out of traces this time.
                raise paths[-1].failure or CannotRoll(UNSTEADY)
            schedule = [outcome for _, outcome in paths[-1].decisions]
            while schedule and schedule[-1]:
                schedule.pop()
            if not schedule:
                return paths
            schedule[-1] = True
        raise CannotRoll(f"its tests of data give over {MAX_PATHS} ways through a trip")

    # One trace

    def _trace(self, schedule: list[bool]) -> Path:
        trip, path = Trip(self.tracer, self.checkpoint, schedule), Path([])
        trip.traces = self._traces
        trip.numbers.counts[self.counter] = self._count, self.period
        try:
            with trip.running():
                given = self._install(trip, path)
                items = self.tracer.local_objects.add(self._items())
                self._describe(trip, path, given, self.loop.run_trips(given, items))
        except CannotRoll as failure:
            path = Path([], failure=failure.with_traceback(None))
        finally:
            self.checkpoint.restore()
        path.decisions = list(trip.decisions.items())
        return path

    def _items(self) -> Iterator[Any]:
        counter = symbolic(self.tracer, self.counter)
        if self.period == 1:
            yield self._item_at(counter)
            return
        for offset in range(self.period):
            yield self._item_at(counter * self.period + offset)

    def _install(self, trip: Trip, path: Path) -> dict[Any, Any]:
        """Put placeholders in the arrays and the places, and return the values of the variables and the places."""
        tracer, given = self.tracer, dict(self.initial)
        for base, node in self.mutated.values():
            tracer.work.inputs.note_write(base)
            self.checkpoint.note_write(base)
            base._node = node
        for key, tree in self.trees.items():
            slots = [self.slots.get((key, number)) for number in range(len(tree.leaves))]
            if any(slots):
                pairs = zip(slots, tree.leaves, strict=True)
                leaves = [self._stand_in(trip, path, slot) if slot else leaf.object for slot, leaf in pairs]
                given[key] = forms.unflatten(tracer, tree.structure, iter(leaves))
                if tree.containers:
                    path.nested_stand_ins.append((given[key], leaves))
                if key in self.places:
                    self.places[key].write(given[key])
        return given

    def _stand_in(self, trip: Trip, path: Path, slot: Slot) -> Any:
        if slot.form.kind is Kind.DIFFERENTIATED:
            return forms.new_array(self.tracer, slot.current, slot.form, slot.flags)
        if slot.form.kind is not Kind.NUMBER:
            array = forms.new_array(self.tracer, slot.current, slot.form, slot.flags)
            path.starts[id(array)] = slot
            path.stand_ins.append(array)
            return array
        if slot.form.dtype is BOOL:
            return trip.decide(slot.current)
        trip.numbers.carried.add(weak := as_weak(slot.current))
        return symbolic(self.tracer, weak)

    def _describe(self, trip: Trip, path: Path, given: Mapping[Any, Any], outcome: Outcome) -> None:
        """Fill in what the trip has done, before that is undone."""
        tracer, checkpoint, outline = self.tracer, self.checkpoint, self.loop.outline
        changes = checkpoint.changes()
        if changes.other or not all(self._holds(*each) for each in path.nested_stand_ins):
            trip.refuse(changes.other or "it changes a list or a dict that it also replaces")
        live = {Ending.NEXT: outline.live_at_head, Ending.RETURN: frozenset[str]()}.get(
            outcome.ending, outline.live_after
        )
        now: dict[Hashable, Any] = {name: outcome.variables[name] for name in sorted(outline.assigned & live)}
        now |= {key: place.read() for key, place in self.places.items()}
        path.changed = {key: forms.flatten(tracer, x) for key, x in now.items() if not forms.are_same(x, given[key])}
        if outcome.ending is Ending.RETURN:
            path.changed[RETURNED] = forms.flatten(tracer, outcome.value)
        for identity, (items, added) in changes.appended.items():
            self.lists[identity] = items
            path.appended[identity] = [forms.flatten(tracer, item) for item in added]
        self.places = changes.places | self.places
        for identity, (base, before) in checkpoint.written.items():
            if tracer.is_parameter(base):
                trip.refuse("it assigns to a layer's parameter or buffer")
            path.mutated[identity] = base._node
            self.mutated.setdefault(identity, (base, placeholder(before.shape, before.dtype)))
        stand_ins = path.stand_ins
        path.written = {path.starts[id(x)] for x in stand_ins if x._expr._node is not path.starts[id(x)].current}
        path.final_nodes = {id(array): array._expr._node for array in stand_ins}
        start_bases = {id(array._expr): path.starts[id(array)] for array in stand_ins}
        given_containers = [forms.flatten(tracer, value).containers for value, _ in path.nested_stand_ins]
        path.starts |= start_bases
        for tree in (*path.changed.values(), *(tree for trees in path.appended.values() for tree in trees)):
            bases = [leaf.base for leaf in tree.leaves if leaf.base is not None and id(leaf.base) not in start_bases]
            path.fresh.update(id(base) for base in bases if not checkpoint.had_base(base))
            path.fresh.update(id(each) for each in tree.containers if not checkpoint.had(each))
            if not all(leaf.form or self._may_be_static(leaf.object) for leaf in tree.leaves):
                trip.refuse("it keeps an object that it has made, and that is neither an array nor a number")
        path.fresh -= {id(each) for found in given_containers for each in found}
        path.ending, path.trip = outcome.ending, trip
        path.requirements, path.host_steps = checkpoint.new_requirements(), checkpoint.new_host_steps()
        path.operations = tracer.costs.operations - checkpoint.costs.operations + len(path.host_steps)
        path.passes = tracer.costs.passes - checkpoint.costs.passes

    def _holds(self, value: Any, leaves: list[Any]) -> bool:
        found = forms.flatten(self.tracer, value).leaves
        return len(found) == len(leaves) and all(map(forms.are_same, (leaf.object for leaf in found), leaves))

    def _may_be_static(self, value: Any) -> bool:
        """Return whether an object is the same on every trip, and means something outside the trace."""
        return self.checkpoint.had(value) and type(value) not in (BoundMethod, slice)

    # Learning from a round of traces

    def _learn(self, paths: list[Path]) -> None:
        new_places = [key for key in self.places if key not in self.initial]
        self.initial |= {key: self.places[key].read() for key in new_places}
        if new_places:  # The next round sees what they hold at the end of each path.
            return
        for key in dict.fromkeys(key for path in paths for key in path.changed if key != RETURNED):
            self.trees.setdefault(key, forms.flatten(self.tracer, self.initial[key]))
        if self.period == 1 and not self.slots and (period := self._period_of_swaps(paths)) > 1:
            self.period = period
            return
        for path in paths:
            for key, tree in path.changed.items():
                if key != RETURNED:
                    self._add_slots(path, key, tree)

    def _add_slots(self, path: Path, key: Hashable, tree: Tree) -> None:
        """Give a slot to each leaf that the path changes. On a way out of the loop, that is only worth it for some."""
        before, goes_on = self.trees[key], path.ending is Ending.NEXT
        name = f"`{key}`" if type(key) is str else "an attribute or an item"
        if tree.structure != before.structure:
            if goes_on:
                raise NeedsPeeling(f"{name} changes its type or its length")
            return
        for number, (old, new) in enumerate(zip(before.leaves, tree.leaves, strict=True)):
            slot = self.slots.get((key, number))
            if slot is None and forms.are_same(old.object, new.object):
                continue
            if old.form is None or old.form != new.form:
                if goes_on:
                    raise NeedsPeeling(f"{name} changes its type or its shape")
            elif slot is not None:
                slot.flags = slot.flags[0] or new.flags[0], slot.flags[1] or new.flags[1]
            elif goes_on or (new.base is None and new.form.dtype is not BOOL) or id(new.base) in path.fresh:
                self._check_can_start(old)
                current = placeholder(old.form.shape, old.form.dtype)
                flags = old.flags[0] or new.flags[0], old.flags[1] or new.flags[1]
                self.slots[key, number] = Slot(old, old.form, current, flags)
                self.mutated.pop(id(old.base), None)  # The next round shows whether that is done by another name.

    def _check_can_start(self, value: Value) -> None:
        assert value.form is not None and self.tracer.trip is not None
        is_integer = value.form.kind is Kind.NUMBER and value.form.dtype is INT64
        if is_integer and value.node and not self.tracer.trip.numbers.can_start_carry(value.object, value.node):
            self.tracer.trip.refuse("it carries an integer that may outgrow 64 bits")

    def _period_of_swaps(self, paths: list[Path]) -> int:
        """Return after how many trips some arrays that are written to and change places are back where they were."""
        path = next(path for path in paths if path.ending is Ending.NEXT)
        alike = [(self.trees[key], x) for key, x in path.changed.items() if x.structure == self.trees[key].structure]
        pairs = [pair for before, after in alike for pair in zip(before.leaves, after.leaves, strict=True)]
        follows = {id(old.object): id(new.object) for old, new in pairs if old.base is not None}
        lengths = []
        for start in [id(old.object) for old, _ in pairs if id(old.base) in self.mutated]:
            cycle = [start]
            while follows.get(cycle[-1], start) not in cycle:
                cycle.append(follows[cycle[-1]])
            lengths.append(len(cycle) if follows.get(cycle[-1]) == start else 1)
        period = math.lcm(*lengths)
        return period if period <= MAX_PERIOD else 1
