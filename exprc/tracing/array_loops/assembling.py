"""Makes one loop of the graph from the paths through a loop's body.

Its carries are a byte that says how it has stopped, the mutated arrays, the slots, their tags, and *extras*: values
that only a way out of the loop gives, such as what it returns. The paths become the arms of nested branches.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from exprc.array.differentiating import open_marks
from exprc.array.numbers import is_symbolic
from exprc.array.trees import Structure
from exprc.ir.builders import control_flow
from exprc.ir.builders.control_flow import Carry, LoopOutputs, placeholder
from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import substituted
from exprc.ir.graph.dtypes import BOOL, INT32, INT64, UINT8
from exprc.ir.graph.nodes import Node, make, topological
from exprc.passes.memory.checks import find_bounds, indexed_axes, trusting
from exprc.tracing.array_loops.exploring import UNSTEADY, Explorer, Path, Slot
from exprc.tracing.array_loops.forms import Form, Kind, Tree, Value, are_same
from exprc.tracing.array_loops.outlines import Ending
from exprc.tracing.array_loops.sharing import Origin, Sharing
from exprc.tracing.array_loops.trips import CannotRoll

FRESH_TAG = 0


class Extra(NamedTuple):
    """An Extra is a value that only one path gives."""

    current: Node
    form: Form
    flags: tuple[bool, bool]


class Static(NamedTuple):
    """This is an object that is there whatever the loop computes."""

    object: Any


class Recipe(NamedTuple):
    """A Recipe says how to put a value together after the loop."""

    structure: Structure
    leaves: list[Slot | Extra | Static]


class Exit(NamedTuple):
    """An Exit is a way for the loop to stop. What has no recipe is as the last whole trip has left it."""

    ending: Ending  # NEXT means that Python must run the next trip.
    recipes: dict[Hashable, Recipe]
    failure: CannotRoll | None = None  # This says why, if the trip has taken a path that could not be traced.


class Stacked(NamedTuple):
    """This is a leaf of what each trip appends to a list. An array may be the one that a slot starts or ends with."""

    value: Value
    origin: Origin
    slot: Slot | None


class Assembly:
    """An Assembly has all that the loop's node is made of. Making one changes nothing, and may raise `CannotRoll`."""

    def __init__(self, explorer: Explorer, paths: list[Path], has_peeled: bool, has_trips: bool) -> None:
        """`has_trips` means that the loop has at least one item left."""
        self.explorer, self.paths = explorer, paths
        _leave_uneven_appends_to_python(paths)
        traced = [path for path in paths if path.ending is not None]
        self.going_on = [path for path in traced if path.ending is Ending.NEXT]
        if not self.going_on:
            raise CannotRoll("it appends to a list only on some trips")
        self.sharing = Sharing(explorer, traced, has_peeled)
        makes_a_trip = has_trips and len(self.going_on) == len(paths)
        self.sharing.check(has_side_exits=len(traced) < len(paths), makes_a_trip=makes_a_trip)
        self.appended = self._appended()

        self.tags = {slot: placeholder((), UINT8) for slot in self.sharing.tagged(makes_a_trip)}
        self.tagged_objects = [None, *(slot.initial.object for slot in self.tags)]  # A tag is a place in this list.
        self.extras: list[Extra] = []
        self.exits: list[Exit] = []  # The byte is 0 while the loop runs, and else counts these from 1.
        self.stop = placeholder((), UINT8)
        self.can_fail = False
        self._results = [self._results_of(path) for path in paths]
        self.stops = bool(self.exits) or any(self.stop in results for results in self._results)

    def _appended(self) -> dict[int, list[tuple[Structure, list[Stacked]]]]:
        def described(path: Path) -> dict[int, list[tuple[Structure, list[Stacked]]]]:
            return {
                identity: [
                    (x.structure, [Stacked(leaf, *self.sharing.tie(path, leaf)) for leaf in x.leaves]) for x in trees
                ]
                for identity, trees in path.appended.items()
            }

        def ties(appended: dict[int, list[tuple[Structure, list[Stacked]]]]) -> list[Stacked]:
            return [leaf for items in appended.values() for _, leaves in items for leaf in leaves]

        first, *others = map(described, self.going_on)
        owners = [
            leaf.slot or id(leaf.value.base) for leaf in ties(first) if leaf.origin in (Origin.FRESH, Origin.KEPT)
        ]
        if len(set(owners)) < len(owners):
            raise CannotRoll("it appends the same array twice")
        for other in others:
            for one, two in zip(ties(first), ties(other), strict=True):
                if one[1:] != two[1:] or (
                    one.origin is Origin.OLD and not are_same(one.value.object, two.value.object)
                ):
                    raise CannotRoll("what it appends to a list depends on a test of data")
        return first

    # What each path gives the carries

    def _results_of(self, path: Path) -> dict[Hashable, Node]:
        """Return the next value of each carry that the path changes, by its placeholder, and its rows by number."""
        if path.ending is None:
            return {self.stop: self._code(Exit(Ending.NEXT, {}, path.failure))}
        explorer = self.explorer
        results: dict[Hashable, Node] = {explorer.mutated[identity][1]: node for identity, node in path.mutated.items()}
        for array in path.stand_ins:  # A trip that stops may have written into one and not replaced it.
            results[path.starts[id(array)].current] = path.final_nodes[id(array)]
        recipes = {key: self._recipe(path, key, tree, results) for key, tree in path.changed.items()}
        if path.ending is Ending.NEXT:
            leaves = [leaf for trees in path.appended.values() for tree in trees for leaf in tree.leaves]
            rows = [leaf for leaf in leaves if self.sharing.origin(path, leaf) is not Origin.OLD]
            results |= {number: promote_to(row.node, row.node.dtype) for number, row in enumerate(rows) if row.node}
        else:
            has_else = bool(explorer.loop.outline.loop.orelse)
            ending = Ending.EXHAUSTED if path.ending is Ending.BREAK and not has_else else path.ending
            kept = {key: recipe for key, recipe in recipes.items() if recipe is not None}
            results[self.stop] = self._code(Exit(ending, kept))
        return self._checked(path, results)

    def _recipe(self, path: Path, key: Hashable, tree: Tree, results: dict[Hashable, Node]) -> Recipe | None:
        """Add what the path gives a variable or a place to its results. Return a recipe unless slots have it all."""
        before = self.explorer.trees.get(key)
        is_alike = before is not None and before.structure == tree.structure
        leaves: list[Slot | Extra | Static] = []
        is_in_slots = is_alike
        for number, value in enumerate(tree.leaves):
            slot = self.explorer.slots.get((key, number)) if is_alike else None
            if slot is not None and self._can_hold(path, slot, value):
                self._store(path, slot, value, results)
                leaves.append(slot)
                continue
            leaves.append(self._outside_slots(path, value, results))
            is_in_slots &= (
                slot is None
                and before is not None
                and is_alike
                and are_same(before.leaves[number].object, value.object)
            )
        return None if is_in_slots else Recipe(tree.structure, leaves)

    def _can_hold(self, path: Path, slot: Slot, value: Value) -> bool:
        is_other_array = self.sharing.origin(path, value) in (Origin.OLD, Origin.VIEW)
        return value.form == slot.form and (path.ending is Ending.NEXT or not is_other_array)

    def _store(self, path: Path, slot: Slot, value: Value, results: dict[Hashable, Node]) -> None:
        assert value.node is not None and path.trip is not None
        results[slot.current] = value.node
        if slot.form.kind is Kind.NUMBER and slot.form.dtype is INT64:
            path.trip.numbers.require_carriable(value.node)
        if slot not in self.tags:
            return
        match self.sharing.origin(path, value):
            case Origin.KEPT:
                results[self.tags[slot]] = self.tags[path.starts[id(value.object)]]
            case Origin.OLD:
                self.tagged_objects.append(value.object)
                results[self.tags[slot]] = scalar(len(self.tagged_objects) - 1)
            case Origin.FRESH:
                results[self.tags[slot]] = scalar(FRESH_TAG)
            case _:
                raise CannotRoll("it carries a view of an array that outlasts it")

    def _outside_slots(self, path: Path, value: Value, results: dict[Hashable, Node]) -> Slot | Extra | Static:
        """Return where a value is found that a path which leaves the loop gives to no slot."""
        origin = self.sharing.origin(path, value)
        if origin is Origin.OLD or (self.explorer.checkpoint.had(value.object) and not is_symbolic(value.object)):
            return Static(value.object)
        for place, slot in self.explorer.slots.items():
            end = self.sharing.end(path, place)
            if (
                (end.object is value.object and end.form == slot.form)
                if end
                else path.starts.get(id(value.object)) is slot
            ):
                return slot
        known = path.extras.get(id(value.base if origin is Origin.FRESH else value.object))
        if known is not None and known[0] is value.object:
            return self.extras[known[1]]
        ends = [self.sharing.end(path, place) for place in self.explorer.slots]
        is_shared = value.base is not None and any(end is not None and end.base is value.base for end in ends)
        if known or is_shared or (value.base is not None and origin is not Origin.FRESH):
            raise CannotRoll("it ends with a view, or another name, of an array that it carries")
        assert value.form is not None and value.node is not None
        self.extras.append(Extra(placeholder(value.form.shape, value.form.dtype), value.form, value.flags))
        path.extras[id(value.object if value.base is None else value.base)] = value.object, len(self.extras) - 1
        results[self.extras[-1].current] = value.node
        return self.extras[-1]

    def _code(self, exit: Exit) -> Node:
        """Return the byte for an exit, which it shares with any other that leaves Python in the same state."""
        numbers = [number for number, other in enumerate(self.exits) if _are_alike(exit, other)]
        if not numbers:
            self.exits.append(exit)
        return scalar((numbers[0] if numbers else len(self.exits) - 1) + 1)

    def _checked(self, path: Path, results: dict[Hashable, Node]) -> dict[Hashable, Node]:
        """Spare the path's kernels the checks of indices that follow the counter, and add all its other conditions."""
        assert path.trip is not None
        numbers, tracer = path.trip.numbers, self.explorer.tracer
        tests = [condition for condition, _ in path.decisions]
        nodes = topological([*tests, *results.values()], without=self.explorer.checkpoint.nodes)
        indexed = [axis for node in nodes for axis in indexed_axes(node)]
        indexed += [requirement.indices for requirement in path.requirements if requirement.indices]
        proven = {(x, length) for x, length in indexed if x.type.weak and numbers.stays_within(x, -length, length - 1)}
        numbers.require_fit(nodes)
        requirements = [requirement for requirement in path.requirements if requirement.indices not in proven]
        if open_marks.get() or tracer.body_depth:  # Their kernels find these, as they do for the DSL.
            requirements = [requirement for requirement in requirements if requirement.checked_by is None]
        conditions = [*path.trip.conditions, *(requirement.holds().all()._node for requirement in requirements)]
        if conditions:
            has_failed = cast(
                apply("logical_not", functools.reduce(functools.partial(apply, "logical_and"), conditions)), INT32
            )
            nothing = make(ir.Gather(0), indices(1), has_failed)  # It is 0, or else a fault.
            results[self.stop] = apply("add", nothing, results.get(self.stop) or scalar(0))
        roots = trusting([*tests, *results.values()], proven)
        path.decisions = [(root, outcome) for root, (_, outcome) in zip(roots, path.decisions, strict=False)]
        nodes = topological(roots, without=self.explorer.checkpoint.nodes)
        has_host_call = any(isinstance(node.operation, ir.HostCall) for node in nodes)
        self.can_fail |= path.trip.can_fail or has_host_call or bool(find_bounds(nodes))
        return dict(zip(results, roots[len(tests) :], strict=True))

    # The node

    def build(self, count: int | Node, resumable: bool, interruptible: bool) -> tuple[LoopOutputs, dict[Node, Node]]:
        """Return the loop's outputs, and the last value of each carry by its placeholder."""
        explorer = self.explorer
        initial = {self.stop: scalar(0)} if self.stops else {}
        initial |= {current: base._node for base, current in explorer.mutated.values()}
        initial |= {slot.current: slot.initial.node for slot in explorer.slots.values() if slot.initial.node}
        initial |= {tag: scalar(number) for number, tag in enumerate(self.tags.values(), 1)}
        initial |= {x.current: full(x.form.shape, scalar(0), x.form.dtype) for x in self.extras}
        example = self._results[self.paths.index(self.going_on[0])]
        rows = {key: full(row.shape, scalar(0), row.dtype) for key, row in example.items() if type(key) is int}
        arms = [
            [
                *(cast(results.get(current, current), current.dtype) for current in initial),
                *(results.get(number, zeros) for number, zeros in rows.items()),
            ]
            for results in self._results
        ]
        tests, arms = _with_shared_tests(self.paths, arms)
        own, known = [explorer.counter, *initial], explorer.checkpoint.nodes
        everything = [node for each in (*tests, *arms) for node in each]
        invariants = control_flow.invariants(everything, own, known, keeps_failures=True)
        following = _merged(self.paths, tests, arms, 0, list(invariants))
        carries = [
            Carry(start, current, new) for (current, start), new in zip(initial.items(), following, strict=False)
        ]
        options = {"stops": self.stops, "resumable": resumable, "interruptible": interruptible}
        outputs = control_flow.loop(count, explorer.counter, carries, (), following[len(carries) :], known, **options)
        return outputs, dict(zip(initial, outputs.carries, strict=True))


def _leave_uneven_appends_to_python(paths: list[Path]) -> None:
    """Rows can be stacked only if every whole trip gives the same ones. Otherwise Python runs the trips that append."""

    def described(path: Path) -> Any:
        return [
            (key, [(x.structure, [leaf.form for leaf in x.leaves]) for x in trees])
            for key, trees in path.appended.items()
        ]

    going_on = [described(path) for path in paths if path.ending is Ending.NEXT]
    is_even = all(each == going_on[0] for each in going_on)
    for path in paths:
        if path.appended and not (is_even and path.ending is Ending.NEXT):
            path.ending, path.failure = None, CannotRoll("it appends to a list only on some trips")


def _are_alike(first: Exit, second: Exit) -> bool:
    def are_leaves_alike(one: Any, other: Any) -> bool:
        return one is other or (type(one) is type(other) is Static and are_same(one.object, other.object))

    if (
        first.ending is not second.ending
        or first.failure is not second.failure
        or first.recipes.keys() != second.recipes.keys()
    ):
        return False
    pairs = [(recipe, second.recipes[key]) for key, recipe in first.recipes.items()]
    return all(a.structure == b.structure and all(map(are_leaves_alike, a.leaves, b.leaves)) for a, b in pairs)


def _with_shared_tests(paths: Sequence[Path], arms: list[list[Node]]) -> tuple[list[list[Node]], list[list[Node]]]:
    """Return each path's tests and results, with one node for each value that two paths compute before they part.

    Each path was traced from the start, and made the same nodes as the one before it up to their first other decision.
    """
    tests: list[list[Node]] = []
    shared_arms = []
    for number, (path, arm) in enumerate(zip(paths, arms, strict=True)):
        own = [condition for condition, _ in path.decisions]
        same: dict[Node, Node] = {}
        if number:
            outcomes = zip(path.decisions, paths[number - 1].decisions, strict=False)
            count = next(place for place, (one, other) in enumerate(outcomes, 1) if one[1] != other[1])
            ours, theirs = topological(own[:count]), topological(tests[-1][:count])
            if [node.operation for node in ours] != [node.operation for node in theirs]:
                raise CannotRoll(UNSTEADY)
            same = dict(zip(ours, theirs, strict=True))
        roots = substituted([*own, *arm], same)
        tests.append(roots[: len(own)])
        shared_arms.append(roots[len(own) :])
    return tests, shared_arms


def _merged(
    paths: Sequence[Path], tests: Sequence[list[Node]], arms: Sequence[list[Node]], depth: int, known: list[Node]
) -> list[Node]:
    """Return the results of whichever path is taken, among some whose first `depth` decisions are the same."""
    if len(paths) == 1:
        return arms[0]
    split, condition = sum(not path.decisions[depth][1] for path in paths), tests[0][depth]
    if_false, if_true = (
        _merged(paths[part], tests[part], arms[part], depth + 1, [*known, condition])
        for part in (slice(split), slice(split, None))
    )
    return control_flow.branch(cast(condition, BOOL), if_true, if_false, known)
