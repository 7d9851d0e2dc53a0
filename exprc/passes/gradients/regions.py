"""Sets of an array's elements, written as conditions that span only the axes which they vary along.

So a mask of a batch's tokens stays as small as the tokens, however wide the arrays that it passes through, and a slice
stays a range of indices that takes no array at all.

Axes count from the end here, so that broadcasting leaves their numbers as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.builders.reductions import extreme
from exprc.ir.builders.views import rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, INT32, INT64
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.axis_names import Names
from exprc.passes.gradients.forward_values import mark_saved

_STORED = ir.Mark("usage")

# This many conditions on the same axes are merged into one. A loop adds a condition with each trip.
_MAX_CONDITIONS_ON_SAME_AXES = 8


class Condition(NamedTuple):
    """A Condition selects elements of an array, by an array of bools or by a range of indices along one axis.

    Axis k of the predicate runs along the array's axis `axes[k]`.
    """

    predicate: Node | range
    axes: tuple[int, ...]

    @property
    def contiguous_range(self) -> range | None:
        """Return the predicate if it is a range with a step of 1."""
        return self.predicate if isinstance(self.predicate, range) and self.predicate.step == 1 else None

    def with_axes_renamed(self, new_axes: Mapping[int, int]) -> Condition:
        return Condition(self.predicate, tuple([new_axes[axis] for axis in self.axes]))

    def implies(self, other: Condition) -> bool:
        """Tell whether the other condition can be seen to hold wherever this one does, without looking at data."""
        inner, outer = self.contiguous_range, other.contiguous_range
        if inner is None or outer is None or self.axes != other.axes:
            return self == other
        return outer.start <= inner.start and inner.stop <= outer.stop


class ConditionCache:
    """Remembers the conditions that one backward pass has derived from others.

    Nodes are equal only to themselves, so two conditions can be seen to be equal only if they hold the same node.
    """

    def __init__(self) -> None:
        self._derived: dict[tuple[Hashable, Shape], Condition] = {}
        self.negations: dict[Node | range, Node] = {}  # This has the opposite of each predicate that split a region.

    def derive(self, derivation: Hashable, shape: Shape, build: Callable[[], Condition]) -> Condition:
        """Return what `build` gave the first time that this derivation was asked for, in an array of this shape."""
        if (derivation, shape) not in self._derived:
            self._derived[derivation, shape] = build()
        return self._derived[derivation, shape]


@dataclass(frozen=True)
class Region:
    """A Region is the set of elements of an array of `shape` at which all the conditions hold."""

    shape: Shape
    conditions: tuple[Condition, ...]
    cache: ConditionCache

    def whole(self, shape: Shape) -> Region:
        """Return the region of all of an array of this shape, in the same backward pass."""
        return Region(shape, (), self.cache)

    def with_conditions(self, conditions: Iterable[Condition]) -> Region:
        """Return the region of the same array that has these conditions, each of them once."""
        return replace(self, conditions=tuple(dict.fromkeys(conditions)))

    # These tell what can be seen without looking at data.

    @property
    def axes(self) -> set[int]:
        """Return the axes along which some condition varies."""
        return _axes_of(self.conditions)

    @property
    def has_index_range(self) -> bool:
        return any(isinstance(condition.predicate, range) for condition in self.conditions)

    @property
    def is_empty(self) -> bool:
        return any(condition.predicate == range(0) for condition in self.conditions)

    @property
    def is_stored(self) -> bool:
        """Tell whether the mask takes no work, because apart from ranges it is at most one stored array."""
        arrays = [condition.predicate for condition in self.conditions if isinstance(condition.predicate, Node)]
        return not arrays or (len(arrays) == 1 and isinstance(arrays[0].operation, ir.Mark))

    def includes(self, other: Region) -> bool:
        """Tell whether the other region is a subset, as when a row is read both by element and through its sum."""
        differing_axes = _axes_of(condition for condition in self.conditions if condition not in other.conditions)
        widened = other._any_along_all_but(differing_axes)
        for condition in self.conditions:
            is_implied = any(given.implies(condition) for given in other.conditions)
            if not is_implied and condition not in widened.conditions:
                return False
        return True

    def partition(self, axes: Collection[int]) -> tuple[tuple[Condition, ...], tuple[Condition, ...]]:
        """Return the conditions that vary along one of these axes, and the others."""
        varying = tuple([each for each in self.conditions if any(axis in axes for axis in each.axes)])
        return varying, tuple([each for each in self.conditions if each not in varying])

    # These turn conditions into nodes.

    def mask(self) -> Node:
        """Return bools that broadcast to the shape, and are true in the region."""
        all_axes = range(-len(self.shape), 0)
        arrays = [self.as_array(condition, all_axes) for condition in self.conditions]
        return _combine("logical_and", arrays) if arrays else scalar(True)

    def as_array(self, condition: Condition, axes: Iterable[int] | None = None) -> Node:
        """Return a condition as bools. Given `axes`, the bools have those, with length 1 along any that it lacks."""
        array = condition.predicate
        if isinstance(array, range):
            array = _range_as_array(array, self.shape[condition.axes[0]])
        if axes is None:
            return array
        return rearrange(array, [condition.axes.index(axis) if axis in condition.axes else None for axis in axes])

    def conjunction(self, conditions: Sequence[Condition]) -> Condition:
        """Return one condition that holds where all of these do. There must be at least one."""
        return self._combined("logical_and", conditions)

    def disjunction(self, conditions: Sequence[Condition]) -> Condition:
        """Return one condition that holds where any of these does. There must be at least one."""
        return self._combined("logical_or", conditions)

    # These give other regions.

    def __and__(self, other: Region) -> Region:
        both = self.with_conditions([*self.conditions, *other.conditions])
        for axes in dict.fromkeys(condition.axes for condition in other.conditions):
            older = tuple([condition for condition in both.conditions if condition.axes == axes][:-1])
            if len(older) >= _MAX_CONDITIONS_ON_SAME_AXES:
                rest = [condition for condition in both.conditions if condition not in older]
                both = both.with_conditions([both._cached_conjunction(older), *rest])
        return both

    def where(self, predicate: Node, names: Names | None) -> Region:
        """Return the part of the region at which the predicate is not 0."""
        return self.with_conditions([*self.conditions, self._condition_of(predicate, names)])

    def split_by(self, predicate: Node, names: Names) -> tuple[Region, Region]:
        """Return the parts at which the predicate holds and does not. `merge_regions` can put them together again."""
        condition = self._condition_of(predicate, names)
        negation = apply("logical_not", self.as_array(condition))
        self.cache.negations[condition.predicate] = negation
        opposite = Condition(negation, condition.axes)
        return self.with_conditions([*self.conditions, condition]), self.with_conditions([*self.conditions, opposite])

    def without_scalars(self, keep: Collection[Condition]) -> Region:
        """Leave out the conditions that are a single bool, except for those in `keep`."""
        return self.with_conditions([each for each in self.conditions if each.axes or each in keep])

    def stored(self) -> Region:
        """Return the same region, with a mask that kernels only have to read."""
        if self.is_stored:
            return self
        merged = self._cached_conjunction(self.conditions)

        def store() -> Condition:
            return Condition(make(_STORED, self.as_array(merged)), merged.axes)

        return self.with_conditions([self.cache.derive(("stored", merged), self.shape, store)])

    def projected(self, shape: Shape, new_axes: Mapping[int, int]) -> Region:
        """Return the region of an array whose axis `new_axes[k]` is axis k here. Other axes are reduced with "any"."""
        conditions = self._any_along_all_but(new_axes).conditions
        return Region(shape, tuple([condition.with_axes_renamed(new_axes) for condition in conditions]), self.cache)

    def _any_along_all_but(self, kept_axes: Collection[int]) -> Region:
        """Widen the region to every element that agrees with one of its own in the indices along `kept_axes`."""
        varying, others = self.partition([axis for axis in range(-len(self.shape), 0) if axis not in kept_axes])
        if not varying:
            return self
        reduced_axes = sorted(axis for axis in _axes_of(varying) if axis not in kept_axes)
        are_nonempty_ranges = all(isinstance(each.predicate, range) and len(each.predicate) > 0 for each in varying)
        if are_nonempty_ranges and len(reduced_axes) == len(varying):  # No two share an axis, so some element has all.
            return self.with_conditions(others)
        derivation = ("any", varying, *reduced_axes)
        reduced = self.cache.derive(derivation, self.shape, lambda: self._any(self.conjunction(varying), reduced_axes))
        return self.with_conditions([*others, reduced])

    def _any(self, condition: Condition, reduced_axes: Collection[int]) -> Condition:
        array = self.as_array(condition)
        kept_axes = tuple([axis for axis in condition.axes if axis not in reduced_axes])
        if 0 in array.shape:
            return Condition(full([self.shape[axis] for axis in kept_axes], scalar(False), BOOL), kept_axes)
        reduced = extreme("maximum", array, [condition.axes.index(axis) for axis in reduced_axes], keepdims=False)
        return Condition(mark_saved(reduced), kept_axes)  # A matmul can then mask its operand as it reads it.

    def _condition_of(self, predicate: Node, names: Names | None) -> Condition:
        """Return the predicate as a condition, without the axes along which it is broadcast."""
        full_length = [axis for axis in range(-predicate.ndim, 0) if predicate.shape[axis] == self.shape[axis]]
        axes = tuple([axis for axis in full_length if names is None or names[axis] is not None])
        return Condition(rearrange(cast(predicate, BOOL), [axis + predicate.ndim for axis in axes]), axes)

    def _cached_conjunction(self, conditions: tuple[Condition, ...]) -> Condition:
        return self.cache.derive(("and", conditions), self.shape, lambda: self.conjunction(conditions))

    def _combined(self, op_name: str, conditions: Sequence[Condition]) -> Condition:
        axes = tuple(sorted(_axes_of(conditions)))
        return Condition(_combine(op_name, [self.as_array(condition, axes) for condition in conditions]), axes)


def merge_regions(regions: Sequence[Region], store: bool) -> Region:
    """Return the union of the regions, with one condition for all that they do not have in common."""
    first = regions[0]
    common = [condition for condition in first.conditions if all(condition in other.conditions for other in regions)]
    remainders = [tuple([each for each in region.conditions if each not in common]) for region in regions]
    if _one_always_holds(remainders, first.cache):
        return first.with_conditions(common)

    def unite() -> Condition:
        united = first.disjunction([first.conjunction(remainder) for remainder in remainders])
        return Condition(make(_STORED, first.as_array(united)), united.axes) if store else united

    return first.with_conditions([*common, first.cache.derive(("or", store, *remainders), first.shape, unite)])


def _one_always_holds(conjunctions: Sequence[tuple[Condition, ...]], cache: ConditionCache) -> bool:
    """Tell whether one of the conjunctions is empty, or two of them are a single condition and its negation."""
    if not all(conjunctions):
        return True
    singles = [conjunction[0] for conjunction in conjunctions if len(conjunction) == 1]
    negated = [each for each in singles if each.predicate in cache.negations]
    return any(Condition(cache.negations[each.predicate], each.axes) in singles for each in negated)


def _axes_of(conditions: Iterable[Condition]) -> set[int]:
    return {axis for condition in conditions for axis in condition.axes}


def _range_as_array(selected: range, length: int) -> Node:
    """Return a vector of bools that is true at the selected indices."""
    dtype = INT32 if length < 2**31 else INT64
    rising = selected if selected.step > 0 else selected[::-1]
    start, stop, step = (cast(scalar(x), dtype) for x in (rising.start, min(rising.stop, length), rising.step))
    index = promote_to(indices(length), dtype)
    tests = [apply("greater_equal", index, start), apply("less", index, stop)]
    if rising.step > 1:
        tests.append(apply("logical_not", apply("remainder", apply("subtract", index, start), step)))
    return _combine("logical_and", tests)


def _combine(op_name: str, arrays: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(apply, op_name), arrays)
