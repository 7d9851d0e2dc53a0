"""A usage says which elements of a value the output of a backward pass depends on.

A gradient of 0 does not say so. 0 times a NaN slope must give NaN where the element reaches the output, and 0 where
a `where`, a maximum or a subscript has dropped it. So a `Usage` travels back beside each gradient. It becomes kernels
only if some slope has to be masked with it. A usage may be too large, since that can only leave a NaN in.

Axes count from the end here, so that broadcasting leaves their numbers as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from exprc.ir.builders.elementwise import apply
from exprc.ir.graph.axes import axis_map
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.axis_names import Names
from exprc.passes.gradients import rectangles
from exprc.passes.gradients.region_views import region_of_piece, region_of_source
from exprc.passes.gradients.regions import ConditionCache, Region, merge_regions

# The pieces of a split stay apart up to this many, since a matmul may find them whole again without a kernel.
_MAX_REGIONS = 4


@dataclass(frozen=True)
class Usage:
    """A Usage is the set of an array's elements that lie in any of its regions. It always has at least one region."""

    regions: tuple[Region, ...]

    @classmethod
    def of_output(cls, shape: Shape) -> Usage:
        """Return the usage that a backward pass starts from. Those that are derived from it share its cache."""
        return cls((Region(shape, (), ConditionCache()),))

    def everywhere(self, shape: Shape) -> Usage:
        """Return the usage of all of an array of this shape, in the same backward pass."""
        return Usage((self.regions[0].whole(shape),))

    @property
    def shape(self) -> Shape:
        return self.regions[0].shape

    @property
    def is_everywhere(self) -> bool:
        return not self.regions[0].conditions

    def varies_along(self, axis: int) -> bool:
        return any(axis in region.axes for region in self.regions)

    def mask(self) -> Node:
        """Return bools that broadcast to the shape, and are true at the used elements."""
        return functools.reduce(functools.partial(apply, "logical_or"), [region.mask() for region in self.regions])

    def masked(self, value: Node, fill: float = 0.0) -> Node:
        """Return the value with `fill` in the place of each dropped element."""
        return value if self.is_everywhere else apply("where", self.mask(), value, fill)

    # These give other usages of the same array.

    def __and__(self, other: Usage) -> Usage:
        return _simplified([first & second for first in self.regions for second in other.regions])

    def where(self, predicate: Node, names: Names | None = None) -> Usage:
        """Return the used elements at which the predicate is not 0.

        The names of its axes show which of them were broadcast, even where this usage has length 1.
        """
        return self & Usage((self.regions[0].whole(self.shape).where(predicate, names),))

    def split_by(self, predicate: Node, names: Names) -> tuple[Usage, Usage]:
        """Return the used elements at which the predicate holds, and those at which it does not."""
        if_true, if_false = self.regions[0].whole(self.shape).split_by(predicate, names)
        return self & Usage((if_true,)), self & Usage((if_false,))

    def without(self, other: Usage) -> Usage:
        if len(other.regions) == 1 and (outside := rectangles.complement(other.regions[0])):
            return self & _simplified(outside)
        return self.where(apply("logical_not", other.mask()))

    # These carry a usage from a node to one of its operands.

    def projected(self, shape: Shape, new_axes: Mapping[int, int]) -> Usage:
        """Return the usage of an array whose axis `new_axes[k]` is axis k here. Other axes are reduced with "any"."""
        return self._map_regions(lambda region: region.projected(shape, new_axes))

    def unbroadcast(self, shape: Shape, stretched: Collection[int]) -> Usage:
        """Return the usage of an operand that was broadcast, along the `stretched` axes and any of another length."""
        rank = min(len(shape), len(self.shape))
        new_axes = {axis: axis for axis in range(-rank, 0) if axis not in stretched}
        return self.projected(shape, self._of_equal_length(shape, new_axes))

    def through_view(self, view: Node) -> Usage:
        """Return the usage of the array that a view or a gather reads."""
        return self._map_regions(lambda region: region_of_source(region, view))

    def sliced(self, axis: int, start: int, count: int) -> Usage:
        """Return the usage of the piece that takes `count` indices along an axis, from `start` on."""
        return self._map_regions(lambda region: region_of_piece(region, axis, start, count))

    def through_matmul(self, product: Node, number: int) -> tuple[Usage, Usage]:
        """Return the usage of a product's operand, and a usage to mask that operand with.

        A row of the left operand is used if any of that row of the product is, and so is a column of the right one.
        The mask is one small stored array, so that the layers of a model share their kernels. It leaves out whether
        anything at all is used, which the other operand's mask says too. So masked tokens cost the weights nothing.
        """
        shape = product.operands[number].shape
        new_axes = self._of_equal_length(shape, axis_map(product).from_the_end(number))
        exact = [region.projected(shape, new_axes) for region in self.regions]
        rough = [new.without_scalars(keep=old.conditions) for new, old in zip(exact, self.regions, strict=True)]
        if len(rough) > 1 and not _simplified(rough).is_everywhere:
            rough = exact  # The other operand's mask does not say which of several regions is empty.
        mask = _simplified(rough)._map_regions(Region.stored)
        return (mask if rough == exact else _simplified(exact)), mask

    def _map_regions(self, change: Callable[[Region], Region]) -> Usage:
        return _simplified([change(region) for region in self.regions])

    def _of_equal_length(self, shape: Shape, new_axes: Mapping[int, int]) -> dict[int, int]:
        """Leave out the axes along which an array of `shape` was broadcast."""
        return {axis: new_axis for axis, new_axis in new_axes.items() if shape[new_axis] == self.shape[axis]}


def union(usages: Iterable[Usage]) -> Usage:
    """Return the usage of a value that has several readers."""
    return _simplified([region for usage in usages for region in usage.regions])


def _simplified(regions: list[Region]) -> Usage:
    """Return the union of the regions, in as few of them as can be shown to do without looking at data."""
    if len(regions) == 1:
        return Usage((regions[0],))
    nonempty = [region for region in regions if not region.is_empty]
    regions = rectangles.join_adjacent(nonempty or regions[:1])
    if rectangles.cover_everything(regions):
        return Usage((regions[0].whole(regions[0].shape),))
    regions = _without_subsets(regions)
    may_join_later = len(regions) <= _MAX_REGIONS and any(region.has_index_range for region in regions)
    if len(regions) == 1 or may_join_later:
        return Usage(tuple(regions))
    # A union of stored arrays is stored too if it is no larger than they are, and of lower rank than the value.
    axes = regions[0].axes
    is_small = len(axes) < len(regions[0].shape) and all(each.is_stored and each.axes == axes for each in regions)
    return Usage((merge_regions(regions, store=is_small),))


def _without_subsets(regions: Iterable[Region]) -> list[Region]:
    """Leave out the regions that a wider one includes. A loop can make thousands, so only the widest few are tried."""
    kept: list[Region] = []
    for region in sorted(regions, key=lambda each: (len(each.axes), len(each.conditions))):
        if not any(wider.includes(region) for wider in kept[:_MAX_REGIONS]):
            kept.append(region)
    return kept
