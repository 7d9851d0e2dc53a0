"""Which elements of a value the result of a backward pass uses.

A gradient of 0 does not say so: 0 times a NaN slope must give NaN where the element reaches the result, and 0 where
a `where`, a maximum or a subscript has dropped it. So a `Usage` travels back beside each gradient. It becomes kernels
only if some slope has to be masked with it. Calling an element used that is not can only leave a NaN in.

Axes count from the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from exprc.ir.builders.elementwise import apply
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.axis_names import Names
from exprc.passes.gradients import boxes
from exprc.passes.gradients.regions import Region, either

# The pieces of a split stay apart up to this many, since a product may find them whole again without a kernel.
_MAX_REGIONS = 4


@dataclass(frozen=True)
class Usage:
    """The elements in any of the regions."""

    regions: tuple[Region, ...]

    @classmethod
    def of_output(cls, shape: Shape) -> Usage:
        return cls((Region(shape, (), {}),))

    @property
    def shape(self) -> Shape:
        return self.regions[0].shape

    @property
    def is_everywhere(self) -> bool:
        return not self.regions[0].conditions

    def everywhere(self, shape: Shape) -> Usage:
        return Usage((Region(shape, (), self.regions[0].known),))

    def flags(self) -> Node:
        """Bools that broadcast to the shape."""
        return functools.reduce(functools.partial(apply, "logical_or"), [each.flags() for each in self.regions])

    def masked(self, value: Node, elsewhere: float = 0.0) -> Node:
        return value if self.is_everywhere else apply("where", self.flags(), value, elsewhere)

    def only(self, holds: Node, names: Names | None = None) -> Usage:
        """Narrowed to where `holds`. The names of its axes tell which were added, also where ours have length 1."""
        return self & self.everywhere(self.shape)._each(lambda region: region.only(holds, names))

    def branches(self, holds: Node, names: Names) -> tuple[Usage, Usage]:
        """Where `holds`, and where it does not."""
        first, second = self.everywhere(self.shape).regions[0].branches(holds, names)
        return self & Usage((first,)), self & Usage((second,))

    def without(self, other: Usage) -> Usage:
        if len(other.regions) == 1 and (rest := boxes.outside(other.regions[0])):
            return self & _of(rest)
        return self.only(apply("logical_not", other.flags()))

    def __and__(self, other: Usage) -> Usage:
        return _of([first & second for first in self.regions for second in other.regions])

    def varies_along(self, axis: int) -> bool:
        return any(axis in region.axes for region in self.regions)

    def moved(self, shape: Shape, places: Mapping[int, int]) -> Usage:
        """For an array whose axis `places[k]` is our axis k. Along our other axes, any element counts."""
        return self._each(lambda region: region.moved(shape, places))

    def summed(self, shape: Shape, axes: Collection[int] = ()) -> Usage:
        """For an operand that was broadcast to our shape, or is summed over along `axes`."""
        return self.moved(shape, self._lined_up(shape, axes))

    def lines(self, shape: Shape, axis: int) -> tuple[Usage, Usage]:
        """For an operand of a product, whose `axis` is the depth. Also gives what to mask that operand with.

        The mask is one small stored array, so that the layers of a model share their kernels. It leaves out whether
        anything at all is used, which the other operand's says too. So masked tokens cost the weights nothing.
        """
        places = self._lined_up(shape, [axis])
        exact = [region.moved(shape, places) for region in self.regions]
        rough = [new.without_scalars(but=old.conditions) for new, old in zip(exact, self.regions, strict=True)]
        if len(rough) > 1 and not _of(rough).is_everywhere:  # the other operand's does not say which region is empty
            rough = exact
        mask = _of(rough)._each(Region.stored)
        return mask if rough == exact else _of(exact), mask

    def beneath(self, view: Node) -> Usage:
        """For the array that a view or a gather reads."""
        return self._each(lambda region: region.beneath(view))

    def run(self, axis: int, start: int, count: int) -> Usage:
        """For `count` places along an axis."""
        return self._each(lambda region: region.run(axis, start, count))

    def _each(self, change: Callable[[Region], Region]) -> Usage:
        return _of([*map(change, self.regions)])

    def _lined_up(self, shape: Shape, without: Collection[int]) -> dict[int, int]:
        rank = min(len(shape), len(self.shape))
        return {k: k for k in range(-rank, 0) if k not in without and shape[k] == self.shape[k]}


def union(usages: Iterable[Usage]) -> Usage:
    """That of a value with several readers."""
    return _of([region for usage in usages for region in usage.regions])


def _of(regions: list[Region]) -> Usage:
    """With as few regions as can be shown without data."""
    if len(regions) == 1:
        return Usage((regions[0],))
    regions = boxes.with_runs_joined([region for region in regions if not region.is_empty] or regions[:1])
    if boxes.cover_all(regions):
        return Usage((replace(regions[0], conditions=()),))
    widest: list[Region] = []
    for region in sorted(regions, key=lambda each: (len(each.axes), len(each.conditions))):
        if not any(other.includes(region) for other in widest[:_MAX_REGIONS]):  # a loop can make thousands
            widest.append(region)
    if len(widest) == 1 or (len(widest) <= _MAX_REGIONS and any(region.has_places for region in widest)):
        return Usage(tuple(widest))
    is_small = all(region.is_stored and len(region.axes) < len(region.shape) for region in widest)
    return Usage((either(widest, is_small and all(region.axes == widest[0].axes for region in widest)),))
