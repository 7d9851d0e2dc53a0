"""Adds a rolled loop to the pending work, runs it where that can be done, and gives Python what it leaves behind."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from exprc.array import mutation
from exprc.array.differentiating import open_marks
from exprc.array.expr import Expr
from exprc.array.numbers import is_symbolic, revealed
from exprc.engines.runner import runner_of
from exprc.ir.builders.elementwise import apply, cast, scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import bodies_of, dependents
from exprc.ir.graph.dtypes import BOOL, INT64, UINT8
from exprc.ir.graph.interpreter import interpret
from exprc.ir.graph.nodes import Node, topological
from exprc.tracing import costs
from exprc.tracing.array_loops import forms
from exprc.tracing.array_loops.assembling import FRESH_TAG, Assembly, Exit, Extra, Recipe, Stacked, Static
from exprc.tracing.array_loops.exploring import RETURNED, Slot
from exprc.tracing.array_loops.forms import Form, Kind
from exprc.tracing.array_loops.numbers import node_of_number, symbolic
from exprc.tracing.array_loops.outlines import Ending, Outcome
from exprc.tracing.array_loops.sharing import Origin
from exprc.tracing.array_loops.trips import CannotRoll
from exprc.tracing.pending import expectations
from exprc.tracing.pending.outputs import ViewOrigin
from exprc.tracing.python import container_methods
from exprc.tracing.values.proxies import LazyArray, to_real

ENDLESS_COUNT = 2**62
# A loop that may stop early stacks up to about this many bytes in one run, which are filled with zeros beforehand.
MAX_STACKED_BYTES = 1 << 24
# Past this many rows, the rest of the call runs plain if it can, since tracing what it does with the list would cost
# more. The second limit is for lists that the function only stacks or returns, which takes no work for each row.
MAX_LAZY_ROWS, MAX_UNTOUCHED_ROWS = 64, 4096

_NUMBER = Form(Kind.SCALAR, (), INT64)
_FAULT = CannotRoll("a trip may raise, or have an integer that does not fit 64 bits")


class Segment(NamedTuple):
    """This is what one run of the graph's loop has done. With the ending NEXT, the loop has items left."""

    outcome: Outcome
    trips: Any  # This counts Python's trips. It is known only with the ending NEXT.
    failure: CannotRoll | None = None  # If there is one, Python must run the next trip.


class LoopRun:
    """A LoopRun is one run of a loop's node. Making one changes nothing, and may raise `CannotRoll`."""

    def __init__(self, assembly: Assembly, count: Any) -> None:
        """`count` is the most trips that the graph's loop can make, which may be traced, or None."""
        self._assembly, self._explorer = assembly, assembly.explorer
        self._tracer = tracer = assembly.explorer.tracer
        self._must_stay_lazy = bool(open_marks.get() or tracer.body_depth)
        self._runs_now = tracer.trip is None and not self._must_stay_lazy
        self._stacked = [leaf for items in assembly.appended.values() for _, leaves in items for leaf in leaves]
        self._is_endless, self.is_cut = count is None, False
        self.turns_plain = False  # This is set if the rest of the call had better run plain.
        self._count = self._limited(count)
        self._known = self._known_numbers()
        self._check_possible()
        node = self._count if type(self._count) is int else node_of_number(self._count)
        is_run_time_count = self._runs_now and not self._stacked
        # Ctrl-C leaves the trips so far only if all that they change is in arrays. Otherwise it leaves none.
        is_interruptible = self._runs_now and not (assembly.appended or self._changes_places())
        self._outputs, self._last = assembly.build(
            scalar(node) if is_run_time_count and type(node) is int else node, self._runs_now, is_interruptible
        )
        self._check_device()

    def _changes_places(self) -> bool:
        return any(key in self._explorer.places for path in self._assembly.paths for key in path.changed)

    def _limited(self, count: Any) -> Any:
        """Return the number of trips for the node, which must be a constant if it stacks rows or has a gradient."""
        assembly = self._assembly
        if not (assembly.appended or self._must_stay_lazy):
            return ENDLESS_COUNT if count is None else count
        if not self._runs_now and (count is None or is_symbolic(count) or assembly.stops):
            what = "a gradient or dsl.scan needs" if self._must_stay_lazy else "it appends to a list, which needs"
            failure = next((exit.failure for exit in assembly.exits if exit.failure), None)
            raise failure or CannotRoll(f"{what} a number of trips that is known beforehand")
        if count is not None and not assembly.exits:
            return max(revealed(count), 0)
        row_bytes = sum(costs.pass_over(leaf.value.node) * 8 + 8 for leaf in self._stacked if leaf.value.node)
        most = max(MAX_STACKED_BYTES // max(row_bytes, 256), 4)
        self.is_cut = count is None or revealed(count) > most
        return most if self.is_cut else revealed(count)

    def _known_numbers(self) -> dict[Slot, Any]:
        """Return the last value of each number that follows from the counter alone, as a loop's own variable does."""
        assembly, counter = self._assembly, self._explorer.counter
        if len(assembly.paths) > 1 or assembly.stops or type(self._count) is not int or not self._count:
            return {}
        known = {}
        for place, slot in self._explorer.slots.items():
            end = assembly.sharing.end(assembly.paths[0], place)
            if (
                slot.form.kind is Kind.NUMBER
                and slot.form.dtype is INT64
                and end
                and end.node
                and not assembly.can_fail
            ):
                nodes = topological([end.node])
                is_formula = all(node.type.weak and not isinstance(node.operation, ir.Cast) for node in nodes)
                if is_formula and all(node is counter or type(node.value) in (int, type(None)) for node in nodes):
                    known[slot] = interpret([end.node], {counter: self._count - 1})[0].item()
        return known

    def _check_possible(self) -> None:
        tracer, assembly = self._tracer, self._assembly
        has_numbers = any(leaf.value.form and leaf.value.form.kind is Kind.NUMBER for leaf in self._stacked)
        if not self._runs_now and has_numbers:
            raise CannotRoll("it appends one of Python's numbers to a list, and has no values yet")
        if self._must_stay_lazy and tracer.trip is None:
            numbers = [slot for slot in self._lasting_slots() if slot.form.kind is Kind.NUMBER]
            if assembly.tags or any(slot not in self._known for slot in numbers):
                raise CannotRoll("Python needs a value from it, while a gradient is being taken")
        if self._runs_now and tracer.has_no_data():
            endings = {id(exit) for exit in assembly.exits if not (exit.failure or _is_plain_end(exit))}
            ends_plainly = not self._is_endless or any(map(_is_plain_end, assembly.exits))
            if len(endings) + ends_plainly > 1 or (assembly.appended and assembly.exits):
                raise CannotRoll("what follows it depends on the data")

    def _check_device(self) -> None:
        """Python's floats are float64, which is no reason for a loop to fail on a device that lacks that type."""
        if runner_of(self._tracer.engine()).backend.has_float64:
            return
        operations = [self._outputs.trips.operands[0].operation]
        for operation in operations:  # The list grows, and so the loop reaches the inner bodies too.
            nodes = [node for body in bodies_of(operation) for node in body.nodes]
            operations += [node.operation for node in nodes if isinstance(node.operation, ir.Control)]
            carried = dependents(nodes, [x for x in nodes if isinstance(x.operation, ir.Cast) and x.operation.weak])
            numbers = {node for node in carried if node.type.weak}
            if any(x.dtype.is_inexact and not numbers.isdisjoint([x, *x.operands]) for x in nodes):
                raise CannotRoll(
                    "it computes floats from a Python number that it carries, and the device has no float64"
                )

    def _lasting_slots(self) -> Iterator[Slot]:
        live_after, places = self._explorer.loop.outline.live_after, self._explorer.places
        return (slot for (key, _), slot in self._explorer.slots.items() if key in live_after or key in places)

    # Running

    def run(self, needs_all_variables: bool) -> Segment:
        """Run the loop, or leave it pending. With `needs_all_variables`, Python has more trips to run afterwards."""
        tracer, assembly, explorer = self._tracer, self._assembly, self._explorer
        for base, current in explorer.mutated.values():
            tracer.work.inputs.note_write(base)
            if tracer.trip:
                tracer.trip.checkpoint.note_write(base)
            base._node = self._last[current]
        tracer.work.can_run_eagerly = False
        tracer.costs.add_operation(1, passes=0)
        tracer.host_steps += dict.fromkeys(step for path in assembly.paths for step in path.host_steps)
        if tracer.trip:
            tracer.trip.can_fail |= assembly.can_fail

        may_go_on = needs_all_variables or self.is_cut or assembly.can_fail or any(x.failure for x in assembly.exits)
        in_recipes = [leaf for exit in assembly.exits for recipe in exit.recipes.values() for leaf in recipe.leaves]
        slots = [*(explorer.slots.values() if may_go_on else self._lasting_slots())]
        wanted = [*slots, *(leaf for leaf in in_recipes if type(leaf) is not Static)]
        self._arrays = {
            each.current: forms.new_array(tracer, self._last[each.current], each.form, each.flags)
            for each in wanted
            if isinstance(each, Extra) or (isinstance(each, Slot) and each not in self._known)
        }
        self._tags = {slot: self._scalar(self._last[tag]) for slot, tag in assembly.tags.items()}
        self._stacks = [self._stack(node, leaf) for node, leaf in zip(self._outputs.stacked, self._rows(), strict=True)]
        exits, status = self._status()
        has_stopped = apply("not_equal", self._last[assembly.stop], 0) if assembly.exits else 0
        trips = self._scalar(apply("subtract", self._outputs.trips, has_stopped))  # These are the whole ones.
        if self._runs_now:
            tracer.work.flush()
            self._count_savings(int(np.asarray(to_real(trips))))

        ends_normally = {number for number, exit in exits.items() if exit.failure is None}
        if (
            status is not None
            and self._runs_now
            and not tracer.has_no_data()
            and expectations.number_of(to_real(status)) not in ends_normally
        ):
            exit = exits[expectations.number_of(to_real(status))]
        else:
            exit = exits[self._choice(status, list(exits))] if status is not None else next(iter(exits.values()))
        return self._finish(exit, trips, needs_all_variables)

    def _scalar(self, node: Node) -> LazyArray:
        return forms.new_array(self._tracer, node, _NUMBER, (False, False))

    def _rows(self) -> list[Stacked]:
        return [leaf for leaf in self._stacked if leaf.origin is not Origin.OLD]

    def _stack(self, node: Node, leaf: Stacked) -> LazyArray:
        assert leaf.value.form is not None
        order = leaf.value.form.order and (0, *(axis + 1 for axis in leaf.value.form.order))
        return forms.new_array(
            self._tracer, node, Form(Kind.ARRAY, node.shape, node.dtype, order or None), leaf.value.flags
        )

    def _status(self) -> tuple[dict[int, Exit], LazyArray | None]:
        """Return the ways in which the run can end by their numbers, and if there are several, which it has."""
        assembly = self._assembly
        exits = dict(enumerate(assembly.exits, 1))
        whole = Exit(Ending.NEXT if self.is_cut else Ending.EXHAUSTED, {})
        is_as_break = not self.is_cut and self._explorer.period == 1
        when_whole = next((number for number, exit in exits.items() if is_as_break and _is_plain_end(exit)), 0)
        if self.is_cut or not self._is_endless:
            exits.setdefault(when_whole, whole)
        when_failed = len(assembly.exits) + 1
        if assembly.can_fail and self._runs_now:
            exits[when_failed] = Exit(Ending.NEXT, {}, _FAULT)
        if len(exits) < 2:
            return exits or {0: whole}, None
        is_whole = apply("greater_equal", self._outputs.trips, node_of_number(self._count))
        status = cast(apply("where", is_whole, when_whole, when_failed), UINT8)
        if assembly.stops:
            stop = self._last[assembly.stop]
            status = apply("where", apply("equal", stop, 0), status, stop)
        return exits, self._scalar(status)

    def _choice(self, number: LazyArray, choices: list[int]) -> int:
        """Return the value of a small integer of the loop's, which is one of the choices."""
        tracer = self._tracer
        if tracer.trip:
            return next(
                (x for x in choices[:-1] if tracer.trip.decide(apply("equal", number._expr._node, x))), choices[-1]
            )
        if tracer.has_no_data():
            exits = self._assembly.exits
            return next(x for x in choices if not 0 < x <= len(exits) or not exits[x - 1].failure)
        return int(expectations.expect(tracer, number, "what follows a loop depends on how that has ended"))

    def _count_savings(self, trips: int) -> None:
        account, path = self._tracer.costs, self._assembly.going_on[0]
        per_operation = costs.PLAIN_OPERATION if self._tracer.may_be_plain() else costs.OPERATION
        account.saved += trips * (per_operation * path.operations + path.passes // costs.KERNEL_SPEEDUP)
        account.in_numpy += trips * (costs.PLAIN_OPERATION * path.operations + path.passes)

    # What it leaves behind

    def _finish(self, exit: Exit, trips: LazyArray, needs_all_variables: bool) -> Segment:
        tracer, explorer = self._tracer, self._explorer
        whole_trips = self._count
        is_whole = all(exit is not other for other in self._assembly.exits) and exit.failure is None
        if exit.failure is not None and tracer.trip:
            raise exit.failure
        if exit.failure is not None:
            where = f"at {exit.failure.line} " if exit.failure.line else ""
            tracer.stop_recording(f"Python must run a trip of a loop, since {where}{exit.failure.why}")
        elif self._stacked and not is_whole:
            tracer.stop_recording("the length of a list that a loop appends to depends on the data")
        if not is_whole and (exit.failure or self._stacked):
            whole_trips = int(np.asarray(to_real(trips)))

        self._objects: dict[Node, Any] = {}
        if exit.failure and not whole_trips:
            return Segment(Outcome(Ending.NEXT, {}), 0, exit.failure)
        self._append_rows(whole_trips)
        goes_on = exit.ending is Ending.NEXT or (is_whole and needs_all_variables)
        live = explorer.loop.outline.live_at_head if goes_on else explorer.loop.outline.live_after
        recipes = {
            key: self._recipe_of_slots(key) for key, _ in explorer.slots if key in explorer.places or key in live
        }
        if exit.ending is Ending.RETURN:
            recipes = {key: recipe for key, recipe in recipes.items() if key in explorer.places}
        values = {key: self._built(recipe) for key, recipe in (recipes | exit.recipes).items()}
        for key in values.keys() & explorer.places.keys():
            explorer.places[key].write(values[key])
        returned = values.pop(RETURNED, None)
        variables = {key: value for key, value in values.items() if type(key) is str}
        # The count of an empty range, such as `range(5, 2)`, is below 0.
        done = tracer.tape.record(max, [whole_trips, 0]) * explorer.period if goes_on else None
        return Segment(Outcome(Ending.NEXT if goes_on else exit.ending, variables, returned), done, exit.failure)

    def _recipe_of_slots(self, key: Hashable) -> Recipe:
        tree, slots = self._explorer.trees[key], self._explorer.slots
        return Recipe(tree.structure, [slots.get((key, n)) or Static(x.object) for n, x in enumerate(tree.leaves)])

    def _built(self, recipe: Recipe) -> Any:
        leaves = [leaf.object if isinstance(leaf, Static) else self._object_of(leaf) for leaf in recipe.leaves]
        return forms.unflatten(self._tracer, recipe.structure, iter(leaves))

    def _object_of(self, carry: Slot | Extra) -> Any:
        if carry.current not in self._objects:
            self._objects[carry.current] = self._new_object(carry)
        return self._objects[carry.current]

    def _new_object(self, carry: Slot | Extra) -> Any:
        tracer, objects = self._tracer, self._assembly.tagged_objects
        if isinstance(carry, Slot) and carry in self._known:
            return self._known[carry]
        if isinstance(carry, Slot) and carry in self._tags and not tracer.has_no_data():
            tag = self._choice(self._tags[carry], [*range(1, len(objects)), FRESH_TAG])
            if tag != FRESH_TAG:
                return objects[tag]
        array = self._arrays[carry.current]
        if carry.form.kind is not Kind.NUMBER:
            return array
        if tracer.trip:
            node = array._expr._node
            return tracer.trip.decide(node) if carry.form.dtype is BOOL else symbolic(tracer, node)
        if carry.form.dtype is BOOL:
            return expectations.expect(tracer, array, "Python needs a bool that a loop gives")
        return expectations.python_number(tracer, array)

    def _append_rows(self, count: int) -> None:
        """Append what the whole trips have appended. An array that a slot has too is one object in both places."""
        tracer = self._tracer
        if not self._assembly.appended:
            return
        untouched = {id(self._explorer.initial.get(name)) for name in self._explorer.loop.outline.untouched_lists}
        most = MAX_UNTOUCHED_ROWS if tracer.recording and untouched >= set(self._assembly.appended) else MAX_LAZY_ROWS
        self.turns_plain = self._runs_now and count > most and tracer.may_be_plain() and tracer.can_be_plain()
        if self.turns_plain:
            tracer.stop_recording("a loop appends to a list on each of its many trips")
        stacks = iter(self._stacks)
        for identity, items in self._assembly.appended.items():
            columns = [[self._column(leaf, stacks, count, self.turns_plain) for leaf in leaves] for _, leaves in items]
            values = [
                forms.unflatten(tracer, structure, iter([column[trip] for column in of_item]))
                for trip in range(count)
                for (structure, _), of_item in zip(items, columns, strict=True)
            ]
            for value in values:
                container_methods.call_method(tracer, self._explorer.lists[identity], "append", (value,), {})

    def _column(self, leaf: Stacked, stacks: Iterator[LazyArray], count: int, is_real: bool) -> list[Any]:
        """Return one leaf of what each trip has appended."""
        tracer, form = self._tracer, leaf.value.form
        if leaf.origin is Origin.OLD or form is None:
            return [leaf.value.object] * count
        stack = next(stacks)
        if form.kind is Kind.NUMBER:
            if form.dtype is BOOL:
                tracer.stop_recording("a loop appends Python's bools to a list")
            return expectations.python_numbers(tracer, stack, count)
        if is_real:
            real = to_real(stack)
            rows = [real[trip, ...] for trip in range(count)] if form.kind is Kind.ARRAY else list(real[:count])
        else:
            rows = [self._lazy_row(stack, trip, leaf) for trip in range(count)]
        if leaf.slot is not None and rows and leaf.origin is Origin.KEPT:
            rows[0] = leaf.slot.initial.object
        elif leaf.slot is not None and rows:
            self._objects[leaf.slot.current] = rows[-1]
        return rows

    def _lazy_row(self, stack: LazyArray, trip: int, leaf: Stacked) -> LazyArray:
        """Return a row as `stack[trip]` would, without the cost of an operation."""
        tracer, (is_dsl, is_dense) = self._tracer, leaf.value.flags
        whole = forms.value_of(tracer, stack)
        assert whole.base is not None and leaf.value.form is not None
        key = (trip, ...) if leaf.value.form.kind is Kind.ARRAY else trip
        if leaf.value.form.kind is Kind.DIFFERENTIATED:
            return forms.new_array(tracer, whole.base[key]._node, leaf.value.form, leaf.value.flags)
        row = tracer.work.new_lazy(whole.base[key], is_dsl=is_dsl, is_dense=is_dense)
        is_scalar = leaf.value.form.kind is Kind.SCALAR
        if not is_dense and isinstance(row._expr, Expr) and (is_scalar or mutation.base_of(row._expr) is whole.base):
            row._origin = ViewOrigin(operator.getitem, (stack, key), {}, ())
        tracer.work.can_run_eagerly = False
        return row


def _is_plain_end(exit: Exit) -> bool:
    """Return whether Python goes on after this exit as it does when the loop has no more items."""
    return exit.ending is Ending.EXHAUSTED and not exit.recipes
