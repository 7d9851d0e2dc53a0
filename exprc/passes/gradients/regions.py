"""Sets of an array's elements, as conditions that span only the axes which they vary along.

Axes count from the end here, so that broadcasting leaves them as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.builders.reductions import extreme
from exprc.ir.builders.views import broadcast_to, pad, rearrange, reshape, take_run
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, INT32, INT64
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.axis_names import Names
from exprc.passes.gradients.saving import saved

_STORED = ir.Mark("usage")
_MOST_ALIKE = 8  # conditions on the same axes that stay apart. A loop adds one with each trip


class Condition(NamedTuple):
    """An array of bools, or the places along one axis. `axes` has the value's axis for each of its own."""

    holds: Node | range
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """The elements of an array of `shape` where all the conditions hold."""

    shape: Shape
    conditions: tuple[Condition, ...]
    known: dict[Hashable, Condition]  # those derived so far in this pass, so that equal ones are the same

    @property
    def axes(self) -> set[int]:
        return {k for each in self.conditions for k in each.axes}

    @property
    def has_places(self) -> bool:
        return any(isinstance(each.holds, range) for each in self.conditions)

    @property
    def is_empty(self) -> bool:
        return any(each.holds == range(0) for each in self.conditions)

    @property
    def is_stored(self) -> bool:
        """Whether its flags take no work: it is one stored array, or only places."""
        arrays = [each.holds for each in self.conditions if isinstance(each.holds, Node)]
        return not arrays or (len(arrays) == 1 and isinstance(arrays[0].operation, ir.Mark))

    def flags(self) -> Node:
        """Bools that broadcast to the shape."""
        rank = len(self.shape)
        terms = [_laid_out(self._array(each), each.axes, range(-rank, 0)) for each in self.conditions]
        return _joined("logical_and", terms) if terms else scalar(True)

    def stored(self) -> Region:
        if self.is_stored:
            return self
        merged = self._merged(self.conditions)
        return self._with([self._once(merged, lambda: Condition(make(_STORED, self._array(merged)), merged.axes))])

    def only(self, holds: Node, names: Names | None) -> Region:
        full_length = [k for k in range(-holds.ndim, 0) if holds.shape[k] == self.shape[k]]
        axes = tuple([k for k in full_length if names is None or names[k] is not None])
        squeezed = rearrange(cast(holds, BOOL), [k + holds.ndim for k in axes])
        return self._with([*self.conditions, Condition(squeezed, axes)])

    def branches(self, holds: Node, names: Names) -> tuple[Region, Region]:
        """Where `holds`, and where it does not. `either` knows that the two make a whole."""
        (condition,) = self._with([]).only(holds, names).conditions
        opposite = Condition(apply("logical_not", self._array(condition)), condition.axes)
        self.known["not", condition.holds] = opposite
        return self._with([*self.conditions, condition]), self._with([*self.conditions, opposite])

    def __and__(self, other: Region) -> Region:
        both = self._with([*self.conditions, *other.conditions])
        for axes in dict.fromkeys(each.axes for each in other.conditions):
            alike = tuple([each for each in both.conditions if each.axes == axes][:-1])
            if len(alike) >= _MOST_ALIKE:
                both = both._with([both._merged(alike), *(each for each in both.conditions if each not in alike)])
        return both

    def without_scalars(self, but: Collection[Condition]) -> Region:
        return self._with([each for each in self.conditions if each.axes or each in but])

    def any_along(self, axes: Collection[int]) -> Region:
        """With each line along these axes that has an element in it."""
        touched, others = self._split(axes)
        if not touched:
            return self

        def reduced() -> Condition:
            array, spanned = self._conjunction(touched)
            kept = tuple([k for k in spanned if k not in axes])
            if 0 in array.shape:
                return Condition(full([self.shape[k] for k in kept], scalar(False), BOOL), kept)
            lines = extreme("maximum", array, [n for n, k in enumerate(spanned) if k in axes], False)
            return Condition(saved(lines), kept)  # so that a product can mask its operand as it reads it

        spans = {k for each in touched for k in each.axes if k in axes}
        if all(isinstance(each.holds, range) and each.holds for each in touched) and len(spans) == len(touched):
            return self._with(others)
        return self._with([*others, self._once(("any", touched, *sorted(spans)), reduced)])

    def moved(self, shape: Shape, places: Mapping[int, int]) -> Region:
        """For an array whose axis `places[k]` is our axis k. Along our other axes, any element counts."""
        merged = self.any_along([k for k in range(-len(self.shape), 0) if k not in places])
        moved = [Condition(each.holds, tuple([places[k] for k in each.axes])) for each in merged.conditions]
        return Region(shape, tuple(moved), self.known)

    def beneath(self, view: Node) -> Region:
        """The elements that these stand for, in the array that a view or a gather reads."""
        source = view.operands[0]
        match view.operation:
            case ir.Rearrange(axes):
                places = {k - len(axes): axis - source.ndim for k, axis in enumerate(axes) if axis is not None}
                return self.moved(source.shape, places)
            case ir.Slice(parts):
                return self._beneath_slice(source.shape, parts)
            case ir.Gather() as gather:
                return self._beneath_gather(source.shape, gather, view.operands[1:])
        return self.reshaped(source.shape)

    def run(self, axis: int, start: int, count: int) -> Region:
        """The part in `count` places along an axis."""
        shape = tuple([count if k == axis else self.shape[k] for k in range(-len(self.shape), 0)])
        touched, others = self._split([axis])

        def cut(each: Condition) -> Node | range:
            if isinstance(each.holds, range) and each.holds.step == 1:
                return range(max(each.holds.start - start, 0), min(each.holds.stop - start, count))
            return take_run(self._array(each), each.axes.index(axis), start, count)

        return Region(shape, (*others, *(Condition(cut(each), each.axes) for each in touched)), self.known)

    def reshaped(self, shape: Shape) -> Region:
        if not self.conditions or 0 in shape:
            return Region(shape, (), self.known)
        groups, conditions = _matching_axes(self.shape, shape), []
        for each in self.conditions:
            met = [(old, new) for old, new in groups if not set(old).isdisjoint(each.axes)]
            if all(len(old) == len(new) == 1 for old, new in met):
                places = {old[0]: new[0] for old, new in met}
                conditions.append(Condition(each.holds, tuple([places[k] for k in each.axes])))
                continue
            ((old, new), *_), holds = met, each.holds
            if isinstance(holds, range) and holds.step == 1 and each.axes == (old[0],) and len(new) == 1:
                inner = math.prod(self.shape[k] for k in old[1:])
                conditions.append(Condition(range(holds.start * inner, holds.stop * inner), (new[0],)))
                continue
            before, after = (tuple([k for group in met for k in group[side]]) for side in (0, 1))
            whole = _laid_out(self._array(each), each.axes, before)
            whole = whole if len(before) == len(each.axes) else broadcast_to(whole, [self.shape[k] for k in before])
            conditions.append(Condition(reshape(whole, [shape[k] for k in after]), after))
        return Region(shape, tuple(conditions), self.known)

    def _beneath_slice(self, shape: Shape, parts: Sequence[tuple[int, int, int] | int | None]) -> Region:
        kept = [k for k in range(-len(shape), 0) if not isinstance(parts[k], int)]
        runs = {k: _places(part) for k in range(-len(shape), 0) if (part := parts[k]) is not None}
        conditions = []
        for each in self.conditions:
            holds, axes = each.holds, tuple([kept[k] for k in each.axes])
            if isinstance(holds, range) and (run := runs.get(axes[0])) is not None:
                first, step = run.start + holds.start * run.step, holds.step * run.step
                holds = _places((first, step, len(holds)))
            elif isinstance(holds, Node) and not runs.keys().isdisjoint(axes):
                holds = _placed(holds, [shape[k] for k in axes], [runs.get(k) for k in axes])
            conditions.append(Condition(holds, axes))
        bounded = {k for each in conditions for k in each.axes}
        spans = [Condition(run, (k,)) for k, run in runs.items() if k not in bounded]
        return Region(shape, (*conditions, *spans), self.known)

    def _beneath_gather(self, shape: Shape, gather: ir.Gather, places: Sequence[Node]) -> Region:
        axis, rank, picked = gather.axis, len(self.shape), max(each.ndim for each in places)
        gathered = range(axis - rank, axis + picked - rank)
        touched, others = self._split(gathered)

        def in_source(k: int) -> int:
            return k + rank - len(shape) if k < gathered.start else k

        array, spanned = self._conjunction(touched) if touched else (scalar(True), ())
        before, after = [k for k in spanned if k < gathered.start], [k for k in spanned if k >= gathered.stop]
        window = [*before, *gathered, *after]
        votes = broadcast_to(cast(_laid_out(array, spanned, window), INT32), [self.shape[k] for k in window])
        axes = (*map(in_source, before), *range(axis - len(shape), axis + len(places) - len(shape)), *after)
        nowhere = full([shape[k] for k in axes], scalar(0), INT32)
        scatter = ir.Scatter((ir.Gather(len(before), gather.in_range),), accumulate=True)
        counts = make(scatter, nowhere, votes, *places)
        moved = [Condition(each.holds, tuple(map(in_source, each.axes))) for each in others]
        return Region(shape, (*moved, Condition(cast(counts, BOOL), axes)), self.known)

    def includes(self, other: Region) -> bool:
        """Whether that shows without data, as when a row's elements are read both singly and through their sum."""
        spanned = {k for each in self.conditions if each not in other.conditions for k in each.axes}
        lines = other.any_along([k for k in range(-len(self.shape), 0) if k not in spanned])
        return all(
            each in lines.conditions or any(_implies(x, each) for x in other.conditions) for each in self.conditions
        )

    def _with(self, conditions: Iterable[Condition]) -> Region:
        return replace(self, conditions=tuple(dict.fromkeys(conditions)))

    def _split(self, axes: Collection[int]) -> tuple[tuple[Condition, ...], tuple[Condition, ...]]:
        """The conditions that vary along one of the axes, and the others."""
        touched = tuple([each for each in self.conditions if any(k in axes for k in each.axes)])
        return touched, tuple([each for each in self.conditions if each not in touched])

    def _once(self, key: Hashable, build: Callable[[], Condition]) -> Condition:
        if (key, self.shape) not in self.known:
            self.known[key, self.shape] = build()
        return self.known[key, self.shape]

    def _merged(self, conditions: tuple[Condition, ...]) -> Condition:
        return self._once(("and", conditions), lambda: Condition(*self._conjunction(conditions)))

    def _conjunction(self, conditions: Sequence[Condition]) -> tuple[Node, tuple[int, ...]]:
        axes = tuple(sorted({k for each in conditions for k in each.axes}))
        return _joined("logical_and", [_laid_out(self._array(each), each.axes, axes) for each in conditions]), axes

    def _array(self, condition: Condition) -> Node:
        if isinstance(condition.holds, Node):
            return condition.holds
        return _is_among(condition.holds, self.shape[condition.axes[0]])


def either(regions: Sequence[Region], is_stored: bool) -> Region:
    """Their union, with one condition for all that they do not have in common."""
    first = regions[0]
    common = [each for each in first.conditions if all(each in other.conditions for other in regions)]
    rests = [tuple([each for each in region.conditions if each not in common]) for region in regions]
    alone = [rest[0] for rest in rests if len(rest) == 1]
    opposites = [Condition(x.holds, each.axes) for each in alone if (x := first.known.get(("not", each.holds)))]
    if not all(rests) or any(each in alone for each in opposites):
        return first._with(common)

    def merged() -> Condition:
        terms = [first._conjunction(rest) for rest in rests]
        axes = tuple(sorted({k for _, spanned in terms for k in spanned}))
        holds = _joined("logical_or", [_laid_out(array, spanned, axes) for array, spanned in terms])
        return Condition(make(_STORED, holds) if is_stored else holds, axes)

    return first._with([*common, first._once(("or", is_stored, *rests), merged)])


def _implies(first: Condition, second: Condition) -> bool:
    match first.holds, second.holds:
        case range(step=1) as inner, range(step=1) as outer if first.axes == second.axes:
            return outer.start <= inner.start and inner.stop <= outer.stop
    return first == second


def _places(part: tuple[int, int, int] | int) -> range:
    start, step, count = (part, 1, 1) if isinstance(part, int) else part
    return range(start, start + step * count, step)


def _placed(flags: Node, shape: Sequence[int], runs: Sequence[range | None]) -> Node:
    """At these places along each axis of an array that is false elsewhere. Padding takes no kernel of its own."""
    if all(run is None or run.step == 1 for run in runs):
        widths = [(0, 0) if run is None else (run.start, n - run.stop) for run, n in zip(runs, shape, strict=True)]
        return pad(flags, widths, scalar(False))
    parts = tuple([None if run is None else (run.start, run.step, len(run)) for run in runs])
    return make(ir.Scatter((ir.Slice(parts),)), full(shape, scalar(False), BOOL), flags)


def _is_among(places: range, length: int) -> Node:
    dtype = INT32 if length < 2**31 else INT64
    rising = places if places.step > 0 else places[::-1]
    start, stop, step = (cast(scalar(x), dtype) for x in (rising.start, min(rising.stop, length), rising.step))
    place = promote_to(indices(length), dtype)
    tests = [apply("greater_equal", place, start), apply("less", place, stop)]
    if rising.step > 1:
        tests.append(apply("logical_not", apply("remainder", apply("subtract", place, start), step)))
    return _joined("logical_and", tests)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, in order, that a reshape turns into each other."""
    shapes, left = (old, new), [list(range(-len(old), 0)), list(range(-len(new), 0))]
    groups: list[tuple[list[int], list[int]]] = []
    while all(left):
        group = [left[0].pop()], [left[1].pop()]
        while True:
            sizes = [math.prod(shape[k] for k in axes) for shape, axes in zip(shapes, group, strict=True)]
            if sizes[0] == sizes[1]:
                break
            smaller = sizes.index(min(sizes))
            group[smaller].insert(0, left[smaller].pop())
        groups.insert(0, group)
    first = groups.pop(0) if groups else ([], [])  # it takes the leading axes of length 1
    return [(left[0] + first[0], left[1] + first[1]), *groups]


def _laid_out(array: Node, axes: Sequence[int], among: Iterable[int]) -> Node:
    return rearrange(array, [axes.index(k) if k in axes else None for k in among])


def _joined(op: str, terms: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(apply, op), terms)
