"""Reasoning about the regions that slices make.

A region is a *rectangle* if each of its conditions is a contiguous range of indices. Rectangles depend on no data, so
the pass can often tell that several of them make up a whole array, which then needs no mask.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from exprc.passes.gradients.regions import Condition, Region

# A rectangle has a range of indices for each axis that it does not take whole.
_Rectangle: TypeAlias = dict[int, range]

# The rectangles' edges may cut an array into this many cells. A stencil over three axes makes 125.
_MAX_CELLS = 256


def complement(region: Region) -> list[Region]:
    """Return the slabs on each side of a rectangle. The list is empty for any other region, and for a whole array."""
    slabs = []
    for axis, inside in (_as_rectangle(region) or {}).items():
        for outside in (range(inside.start), range(inside.stop, region.shape[axis])):
            slabs.append(region.with_conditions([Condition(outside, (axis,))]))
    return slabs


def cover_everything(regions: Sequence[Region]) -> bool:
    """Tell whether two or more rectangles among the regions together cover the whole array.

    Their edges cut the array into cells that lie wholly inside or outside each, so one corner stands for its cell.
    """
    shape = regions[0].shape
    rectangles = [rectangle for rectangle in map(_as_rectangle, regions) if rectangle is not None]
    cell_starts: dict[int, set[int]] = defaultdict(lambda: {0})
    for rectangle in rectangles:
        for axis, inside in rectangle.items():
            cell_starts[axis] |= {edge for edge in (inside.start, inside.stop) if edge < shape[axis]}
    if len(rectangles) < 2 or math.prod(map(len, cell_starts.values())) > _MAX_CELLS:
        return False
    for indices in itertools.product(*cell_starts.values()):
        corner = dict(zip(cell_starts, indices, strict=True))
        if not any(_contains(rectangle, corner) for rectangle in rectangles):
            return False
    return True


def join_adjacent(regions: Sequence[Region]) -> list[Region]:
    """Merge the regions that differ only in their last range where those ranges touch, as a split's pieces do."""
    joined = []
    ranges_by_rest: dict[tuple[tuple[Condition, ...], int], list[range]] = defaultdict(list)
    for region in regions:
        last_range = region.conditions[-1].contiguous_range if region.conditions else None
        if last_range is None:
            joined.append(region)
        else:
            (axis,) = region.conditions[-1].axes
            ranges_by_rest[region.conditions[:-1], axis].append(last_range)
    for (rest, axis), ranges in ranges_by_rest.items():
        merged = _merge_ranges(ranges)
        if len(ranges) > 1 and merged == [range(regions[0].shape[axis])]:
            joined.append(replace(regions[0], conditions=rest))
        else:
            joined += [replace(regions[0], conditions=(*rest, Condition(each, (axis,)))) for each in merged]
    return joined


def _as_rectangle(region: Region) -> _Rectangle | None:
    rectangle = {}
    for condition in region.conditions:
        inside = condition.contiguous_range
        if inside is None or condition.axes[0] in rectangle:
            return None
        rectangle[condition.axes[0]] = inside
    return rectangle


def _contains(rectangle: _Rectangle, point: Mapping[int, int]) -> bool:
    return all(point[axis] in inside for axis, inside in rectangle.items())


def _merge_ranges(ranges: Iterable[range]) -> list[range]:
    """Return the fewest contiguous ranges that hold the same indices, in rising order."""
    merged: list[range] = []
    for start, stop in sorted((each.start, each.stop) for each in ranges):
        if merged and start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(range(start, stop))
    return merged
