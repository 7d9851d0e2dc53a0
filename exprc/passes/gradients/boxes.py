"""Regions that slices make. They depend on no data, so the planner can often tell that together they are everything."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from exprc.passes.gradients.regions import Condition, Region

_MOST_CELLS = 256  # that the boxes' edges cut an array into. A stencil of three axes makes 125


def _box(region: Region) -> dict[int, range] | None:
    """The places along each axis that it does not take whole, if that is all there is to it."""
    runs = {x.axes[0]: x.holds for x in region.conditions if isinstance(x.holds, range) and x.holds.step == 1}
    return runs if len(runs) == len(region.conditions) else None


def outside(region: Region) -> list[Region]:
    """The slabs on each side of a box. There are none for any other region."""
    sides = [
        Condition(places, (axis,))
        for axis, run in (_box(region) or {}).items()
        for places in (range(run.start), range(run.stop, region.shape[axis]))
    ]
    return [replace(region, conditions=(side,)) for side in sides]


def cover_all(regions: Sequence[Region]) -> bool:
    """Whether the boxes among them do. Tests one corner of each cell between their edges."""
    found = [box for region in regions if (box := _box(region)) is not None]
    edges: dict[int, set[int]] = defaultdict(lambda: {0})
    for box in found:
        for axis, run in box.items():
            edges[axis] |= {x for x in (run.start, run.stop) if x < regions[0].shape[axis]}
    if len(found) < 2 or math.prod(map(len, edges.values())) > _MOST_CELLS:
        return False
    corners = (dict(zip(edges, places, strict=True)) for places in itertools.product(*edges.values()))
    return all(any(all(corner[k] in run for k, run in box.items()) for box in found) for corner in corners)


def with_runs_joined(regions: Sequence[Region]) -> list[Region]:
    """Those that differ only in a run of places are merged where the runs touch, as the pieces of a split do."""
    others, runs = [], defaultdict(list)
    for region in regions:
        last = region.conditions[-1] if region.conditions else None
        if last and isinstance(last.holds, range) and last.holds.step == 1:
            runs[region.conditions[:-1], last.axes].append((last.holds.start, last.holds.stop))
        else:
            others.append(region)
    for (rest, axes), bounds in runs.items():
        joined: list[range] = []
        for start, stop in sorted(bounds):
            if joined and start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(stop, joined[-1].stop))
            else:
                joined.append(range(start, stop))
        is_whole = len(bounds) > 1 and joined == [range(regions[0].shape[axes[0]])]
        others += [
            replace(regions[0], conditions=rest if is_whole else (*rest, Condition(run, axes))) for run in joined
        ]
    return others
