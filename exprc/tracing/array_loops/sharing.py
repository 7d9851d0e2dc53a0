"""Checks that a loop's arrays may be carried as mere values, although Python's variables hold objects.

That is so if nothing is written through one name that could show through another. What is left of identity is whether
a variable ends up with an array from before the loop, and the loop carries a *tag* for that where it is not known.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NoReturn

from exprc.tracing.array_loops.exploring import Explorer, NeedsPeeling, Path, Slot
from exprc.tracing.array_loops.forms import Kind, Value
from exprc.tracing.array_loops.outlines import Ending
from exprc.tracing.array_loops.trips import CannotRoll


class Origin(enum.Enum):
    """An Origin says where a value at the end of a path comes from."""

    VALUE = enum.auto()  # It is a number or a scalar, whose identity means nothing.
    FRESH = enum.auto()  # The trip has made the array, or the array that it is a view of.
    KEPT = enum.auto()  # A slot had it at the start of the trip.
    OLD = enum.auto()  # It was there before the loop.
    VIEW = enum.auto()  # It is a new view of one of the last two.


class Sharing:
    """This holds what is known of the identities of the arrays on some paths, all of which have an ending."""

    def __init__(self, explorer: Explorer, paths: list[Path], has_peeled: bool) -> None:
        self._explorer, self._paths, self._has_peeled = explorer, paths, has_peeled
        self._going_on = [path for path in paths if path.ending is Ending.NEXT]
        self._arrays = {place: slot for place, slot in explorer.slots.items() if slot.form.kind is Kind.ARRAY}
        self._written = {slot for path in paths for slot in path.written}
        self._always_fresh = {
            slot
            for place, slot in self._arrays.items()
            if all(self.origin(path, self.end(path, place)) is Origin.FRESH for path in self._going_on)
        }
        live_after = explorer.loop.outline.live_after
        self._lasting = {slot for (key, _), slot in self._arrays.items() if key in live_after or key in explorer.places}
        for path in paths:  # An array that leaves the loop by another way lasts too.
            for tree in path.changed.values() if path.ending is not Ending.NEXT else ():
                self._lasting.update(path.starts[id(x.object)] for x in tree.leaves if id(x.object) in path.starts)
        self._lasting &= set(self._arrays.values())

    def end(self, path: Path, place: tuple[Hashable, int]) -> Value | None:
        """Return the value that the path gives a slot, or None if it leaves the slot alone."""
        key, number = place
        tree = path.changed.get(key)
        return tree.leaves[number] if tree and tree.structure == self._explorer.trees[key].structure else None

    def origin(self, path: Path, value: Value | None) -> Origin:
        if value is None or id(value.object) in path.starts:
            return Origin.KEPT
        if value.base is None:
            return Origin.VALUE if value.form else Origin.OLD
        if id(value.base) in path.fresh:
            return Origin.FRESH
        is_old = id(value.base) not in path.starts and self._explorer.checkpoint.had(value.object)
        return Origin.OLD if is_old else Origin.VIEW

    def check(self, has_side_exits: bool, makes_a_trip: bool) -> None:
        """Raise unless the loop is right with values for objects. With `makes_a_trip`, it is sure to finish one."""
        mutated = self._explorer.mutated
        if any(id(slot.initial.base) in mutated for slot in self._arrays.values()):
            raise NeedsPeeling("it carries a view, or another name, of an array that it writes to")
        for path in self._going_on:
            for _, slot, value in self._ends(path):
                is_written = id(value.base) in mutated or path.starts.get(id(value.base)) in self._written
                if is_written or (self.origin(path, value) is Origin.VIEW and slot in self._lasting):
                    _refuse("it carries a view, or another name, of an array that may be written to")
        if not self._written <= self._always_fresh or (self._written and (has_side_exits or self._shares())):
            _refuse("it writes into an array that it also passes from one variable to another")
        if self._shares() and len(self._lasting) > 1 and not self._are_fresh_and_apart(self._lasting):
            _refuse("two variables that outlast it may hold the same array")
        for path in self._paths:
            self._check_containers(path)
        has_containers = any(self._explorer.trees[key].containers for path in self._going_on for key in path.changed)
        if not self._has_peeled and (self._written or (has_containers and not makes_a_trip)):
            raise NeedsPeeling("its first trip has objects from before the loop")

    def _ends(self, path: Path) -> Iterator[tuple[tuple[Hashable, int], Slot, Value]]:
        for place, slot in self._arrays.items():
            if (value := self.end(path, place)) is not None:
                yield place, slot, value

    def _bases(self, path: Path) -> dict[Slot, Hashable]:
        """Return what tells apart the memory that each slot shows at the end of the path."""
        bases: dict[Slot, Hashable] = {slot: slot for slot in self._arrays.values()}
        return bases | {slot: path.starts.get(id(x.base), id(x.base)) for _, slot, x in self._ends(path)}

    def _shares(self) -> bool:
        return any(len(set(self._bases(path).values())) < len(self._arrays) for path in self._paths)

    def _are_fresh_and_apart(self, slots: set[Slot]) -> bool:
        are_apart = all(len({self._bases(path)[slot] for slot in slots}) == len(slots) for path in self._paths)
        return are_apart and slots <= self._always_fresh and not self.has_exits_that_move_arrays()

    def has_exits_that_move_arrays(self) -> bool:
        exits = [path for path in self._paths if path.ending is not Ending.NEXT]
        return any(path.starts.get(id(x.base), slot) is not slot for path in exits for _, slot, x in self._ends(path))

    def _check_containers(self, path: Path) -> None:
        """Each list or dict is built anew after the loop, so it must be a new one that nothing else holds."""
        trees = [*path.changed.values(), *(tree for trees in path.appended.values() for tree in trees)]
        counts = Counter(id(each) for tree in trees for each in tree.containers)
        stand_ins = {id(value) for value, _ in path.nested_stand_ins} if path.ending is Ending.RETURN else set()
        if any(count > 1 or identity not in path.fresh | stand_ins for identity, count in counts.items()):
            _refuse("it passes on a list or a dict that it has not just made")

    def tagged(self, makes_a_trip: bool) -> list[Slot]:
        """Return the lasting slots that may end up with an array from before the loop, and those that feed them."""
        is_settled = (makes_a_trip or self._has_peeled) and not self.has_exits_that_move_arrays()
        tagged = self._lasting - (self._always_fresh if is_settled else set())
        while True:
            ends = [(path, x) for path in self._paths for _, slot, x in self._ends(path) if slot in tagged]
            sources = {path.starts[id(x.object)] for path, x in ends if id(x.object) in path.starts}
            if sources <= tagged:
                return [slot for slot in self._arrays.values() if slot in tagged]
            tagged |= sources

    def tie(self, path: Path, value: Value) -> tuple[Origin, Slot | None]:
        """Return the origin of a value that is appended to a list, and the slot that has the same array, if any."""
        origin = self.origin(path, value)
        if origin is Origin.KEPT and value.base is None:
            return Origin.VALUE, None
        holders = [(slot, x) for _, slot, x in self._ends(path) if value.base is not None and x.base is value.base]
        if origin is Origin.KEPT:
            holders += [(path.starts[id(value.object)], value)]
        is_tied_simply = all(
            x.object is value.object and slot in self._always_fresh - self._written for slot, x in holders
        )
        if origin is Origin.VIEW or len(holders) > 1 or not is_tied_simply:
            _refuse("it appends a view, or an array that it goes on to use, to a list")
        return origin, holders[0][0] if holders else None


def _refuse(why: str) -> NoReturn:
    raise CannotRoll(why)
