"""Carries a region of a view, a gather or a join back to the elements of the operand that it came from.

A condition that is a range of indices stays one wherever it can. Axes count from the end, as they do in a region.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import cast, scalar
from exprc.ir.builders.views import broadcast_to, pad, reshape, slice_axis
from exprc.ir.builders.windows import overlap_add, window_chain
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import AxisKind, axis_map
from exprc.ir.graph.dtypes import BOOL, INT32
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.gradients.forward_values import mark_saved
from exprc.passes.gradients.regions import Condition, Region


def region_of_source(region: Region, view: Node) -> Region:
    """Return the elements that a region of a view or a gather reads from its source, or of windows from theirs."""
    source = view.operands[0]
    match view.operation:
        case ir.Rearrange():
            return region.projected(source.shape, axis_map(view).from_the_end(0))
        case ir.Slice():
            conditions = _through_slice(region, view)
        case ir.Window():
            source, conditions = window_chain(view)[0], _through_windows(region, view)
        case ir.Gather():
            conditions = _through_gather(region, view)
        case _:
            conditions = _through_reshape(region, source.shape)
    return Region(source.shape, tuple(conditions), region.cache)


def region_of_piece(region: Region, axis: int, start: int, count: int) -> Region:
    """Return the part of a region that lies in `count` indices along an axis, as a region of that piece."""
    shape = list(region.shape)
    shape[axis] = count
    varying, others = region.partition([axis])

    def cut(condition: Condition) -> Condition:
        selected = condition.contiguous_range
        if selected is not None:
            return Condition(range(max(selected.start - start, 0), min(selected.stop - start, count)), condition.axes)
        return Condition(
            slice_axis(region.as_array(condition), condition.axes.index(axis), start, count), condition.axes
        )

    return Region(tuple(shape), (*others, *map(cut, varying)), region.cache)


def _through_slice(region: Region, view: Node) -> list[Condition]:
    assert isinstance(view.operation, ir.Slice)
    source, source_axes = view.operands[0], axis_map(view).from_the_end(0)
    parts = enumerate(view.operation.parts, start=-source.ndim)
    taken = {axis: _as_range(part) for axis, part in parts if part is not None}
    conditions = []
    for condition in region.conditions:
        predicate, axes = condition.with_axes_renamed(source_axes)
        is_sliced = any(axis in taken for axis in axes)
        if is_sliced and isinstance(predicate, range):
            outer = taken[axes[0]]
            start = outer.start + predicate.start * outer.step
            predicate = _as_range((start, predicate.step * outer.step, len(predicate)))
        elif is_sliced and isinstance(predicate, Node):
            predicate = _embed(predicate, [source.shape[axis] for axis in axes], [taken.get(axis) for axis in axes])
        conditions.append(Condition(predicate, axes))
    # Those conditions are false outside the slice. Any other sliced axis needs a condition of its own.
    bounded = {axis for condition in conditions for axis in condition.axes}
    return conditions + [Condition(selected, (axis,)) for axis, selected in taken.items() if axis not in bounded]


def _as_range(part: tuple[int, int, int] | int) -> range:
    """Return the indices that one part of a `Slice` takes."""
    start, step, count = (part, 1, 1) if isinstance(part, int) else part
    return range(start, start + step * count, step)


def _embed(array: Node, shape: Sequence[int], ranges: Sequence[range | None]) -> Node:
    """Return bools of `shape` that hold the array at these indices, and are false elsewhere. None is a whole axis."""
    if all(each is None or each.step == 1 for each in ranges):  # Unlike a scatter, padding takes no kernel of its own.
        widths = [
            (0, 0) if each is None else (each.start, length - each.stop)
            for each, length in zip(ranges, shape, strict=True)
        ]
        return pad(array, widths, scalar(False))
    parts = tuple([None if each is None else (each.start, each.step, len(each)) for each in ranges])
    return make(ir.Scatter((ir.Slice(parts),)), full(shape, scalar(False), BOOL), array)


def _through_gather(region: Region, gather: Node) -> list[Condition]:
    """Count how often the region reads each element of the source, by a scatter at the gather's own indices."""
    assert isinstance(gather.operation, ir.Gather)
    source, *index_arrays = gather.operands
    axes = axis_map(gather)
    source_axes = axes.from_the_end(0)
    index_axes = [axis - gather.ndim for axis in axes.axes_missing_from(0)]
    gathered_axes = [axis - source.ndim for axis in axes.axes_of_kind(0, AxisKind.GATHERED)]

    # The counts span only the gathered axes, and those that the conditions on the indices vary along too.
    varying, others = region.partition(index_axes)
    condition = region.conjunction(varying) if varying else Condition(scalar(True), ())
    read_axes = sorted({*condition.axes, *index_axes})
    count_axes = sorted([*gathered_axes, *(source_axes[axis] for axis in condition.axes if axis in source_axes)])

    reads = broadcast_to(cast(region.as_array(condition, read_axes), INT32), [region.shape[k] for k in read_axes])
    zeros = full([source.shape[axis] for axis in count_axes], scalar(0), INT32)
    path = (ir.Gather(count_axes.index(gathered_axes[0]), gather.operation.in_range),)
    counts = make(ir.Scatter(path, accumulate=True), zeros, reads, *index_arrays)
    return [*(each.with_axes_renamed(source_axes) for each in others), Condition(cast(counts, BOOL), tuple(count_axes))]


def _through_windows(region: Region, windows: Node) -> list[Condition]:
    """Count how often the region reads each element of the source, as the gradient of the windows does."""
    source, chain = window_chain(windows)
    window_axes = [*(view.axis - windows.ndim for view in chain), *range(-len(chain), 0)]
    varying, others = region.partition(window_axes)
    source_axes = {axis - len(chain): axis for axis in range(-source.ndim, 0)}
    conditions = [each.with_axes_renamed(source_axes) for each in others]
    if not varying and all(view.step == view.dilation == 1 for view in chain):
        return conditions

    # The counts span only the windows' axes, and those that the conditions on them vary along too.
    condition = region.conjunction(varying) if varying else Condition(scalar(True), ())
    read_axes = sorted({*condition.axes, *window_axes})
    count_axes = [source_axes[axis] for axis in read_axes if axis in source_axes]
    reads = broadcast_to(cast(region.as_array(condition, read_axes), INT32), [region.shape[k] for k in read_axes])
    chain = [view.with_fields(axis=count_axes.index(view.axis - source.ndim)) for view in chain]
    counts = overlap_add(reads, chain, tuple([source.shape[axis] for axis in count_axes]), {})
    return [*conditions, Condition(mark_saved(cast(counts, BOOL)), tuple(count_axes))]


class _AxisGroup(NamedTuple):
    """An AxisGroup holds neighbouring axes of a reshape's result, and those of its source with the same elements."""

    result: list[int]
    source: list[int]


def _through_reshape(region: Region, source_shape: Shape) -> list[Condition]:
    if not region.conditions or 0 in source_shape:
        return []
    groups = _group_axes(region.shape, source_shape)
    return [_reshape_condition(region, condition, groups, source_shape) for condition in region.conditions]


def _reshape_condition(
    region: Region, condition: Condition, groups: Sequence[_AxisGroup], source_shape: Shape
) -> Condition:
    groups = [group for group in groups if any(axis in condition.axes for axis in group.result)]
    result_axes = [axis for group in groups for axis in group.result]
    source_axes = tuple([axis for group in groups for axis in group.source])
    if all(len(group.result) == len(group.source) == 1 for group in groups):
        return condition.with_axes_renamed(dict(zip(result_axes, source_axes, strict=True)))

    # A range along the outermost of the axes that one source axis was split into is a longer range along that one.
    selected = condition.contiguous_range
    if selected is not None and condition.axes[0] == result_axes[0] and len(source_axes) == 1:
        stride = math.prod(region.shape[axis] for axis in result_axes[1:])
        return Condition(range(selected.start * stride, selected.stop * stride), source_axes)

    array = region.as_array(condition, result_axes)
    if len(result_axes) != len(condition.axes):
        array = broadcast_to(array, [region.shape[axis] for axis in result_axes])
    return Condition(reshape(array, [source_shape[axis] for axis in source_axes]), source_axes)


def _group_axes(result_shape: Shape, source_shape: Shape) -> list[_AxisGroup]:
    """Return the smallest groups of axes that a reshape turns into each other, in order."""
    result_axes, source_axes = list(range(-len(result_shape), 0)), list(range(-len(source_shape), 0))
    groups: list[_AxisGroup] = []
    while result_axes and source_axes:
        group = _AxisGroup([result_axes.pop()], [source_axes.pop()])
        result_size, source_size = result_shape[group.result[0]], source_shape[group.source[0]]
        while result_size != source_size:
            if result_size < source_size:
                group.result.insert(0, result_axes.pop())
                result_size *= result_shape[group.result[0]]
            else:
                group.source.insert(0, source_axes.pop())
                source_size *= source_shape[group.source[0]]
        groups.insert(0, group)
    # The axes that are left over have length 1, and join the first group.
    first = groups.pop(0) if groups else _AxisGroup([], [])
    return [_AxisGroup(result_axes + first.result, source_axes + first.source), *groups]
