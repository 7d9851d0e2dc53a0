"""Builds sliding windows, folds slices into them, and adds them up again, which is their gradient."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from exprc.errors import ShapeError
from exprc.ir.builders.arguments import at_least, axis_of
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.reductions import accumulate
from exprc.ir.builders.views import pad_axis, rearrange, reshape, slice_axis, with_gaps
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape
from exprc.support.sizes import ceil_div

_Part: TypeAlias = tuple[int, int, int] | int | None  # `ir.Slice` has one for each axis.


def window(node: Node, axis: Any, width: Any, step: Any = 1, dilation: Any = 1) -> Node:
    """Return the windows along one axis, which then counts them. A new last axis has the places within one."""
    node = resolve_grid(node)
    view = ir.Window(
        axis_of(axis, node.ndim),
        at_least(0, width, "a window's length"),
        at_least(1, step, "a window's step"),
        at_least(1, dilation, "a window's dilation"),
    )
    if view.span > node.shape[view.axis]:
        raise ShapeError(
            "bad-length", f"a window that spans {view.span} elements does not fit axis {axis} of shape {node.shape}."
        )
    return make(view, node)


def window_chain(node: Node) -> tuple[Node, list[ir.Window]]:
    """Return what the node is windows of, and those windows in the order they were taken. Each has its own axis."""
    chain: list[ir.Window] = []
    while isinstance(view := node.operation, ir.Window):
        if any(later.axis in (view.axis, node.ndim - 1) for later in chain):
            break
        chain.insert(0, view)
        (node,) = node.operands
    return node, chain


def sliced_windows(windows: Node, parts: Sequence[_Part]) -> Node:
    """Return a slice of windows, with its rising runs turned into steps, dilations and a slice of their source."""
    source, chain = window_chain(windows)
    is_run = [isinstance(part, tuple) and part[1] > 0 and part[2] > 0 for part in parts]
    if not any(is_run) or 0 in windows.shape:
        return make(ir.Slice(tuple(parts)), windows)
    runs = {axis: part for axis, part in enumerate(parts) if is_run[axis] and isinstance(part, tuple)}
    of_source: list[_Part] = [runs.get(axis) for axis in range(source.ndim)]
    for number, (places, view) in enumerate(enumerate(chain, source.ndim)):
        first, every, count = runs.get(view.axis, (0, 1, windows.shape[view.axis]))
        first_place, every_place, width = runs.get(places, (0, 1, view.width))
        chain[number] = ir.Window(view.axis, width, view.step * every, view.dilation * every_place)
        start = first * view.step + first_place * view.dilation
        of_source[view.axis] = _run_under(chain[number], start, count, source.shape[view.axis])
    result = _sliced(source, of_source)
    for view in chain:
        result = make(view, result)
    return _sliced(result, [None if axis in runs else part for axis, part in enumerate(parts)])


def windows_from(source: Node, view: ir.Window, start: int, count: int) -> Node:
    """Return `count` windows, of which the first begins at `start`. The caller knows them to be in range."""
    run = _run_under(view, start, count, source.shape[view.axis])
    return make(view, _sliced(source, [run if axis == view.axis else None for axis in range(source.ndim)]))


def _run_under(view: ir.Window, start: int, count: int, length: int) -> _Part:
    """Return the part of an axis that has just these windows, or None if the whole axis does."""
    if start == 0 and view.count(length) == count:
        return None
    return start, 1, (count - 1) * view.step + view.span


def _sliced(node: Node, parts: Sequence[_Part]) -> Node:
    return node if all(part is None for part in parts) else make(ir.Slice(tuple(parts)), node)


def overlap_add(values: Node, chain: Sequence[ir.Window], shape: Shape, margins: Mapping[int, int]) -> Node:
    """Return an array of `shape`, each element of which sums the values at the places where the windows read it.

    The windows were taken after padding, which added `margins[axis]` elements before an axis that has an entry.

    Each element gathers its own terms through views, so nothing is scattered. With a step s, the element s·q + r is
    read only at the places s·t + r, by the windows q - t. So each *phase* r is a sum over t as for a step of 1, and
    the phases are interleaved afterwards.
    """
    rank, lengths = len(shape), list(shape)
    phases: dict[int, int] = {}  # For an axis with a step, this is the axis that has its phases once they are summed.
    for places, view in enumerate(chain, rank):
        shift, length, margin = view.dilation, shape[view.axis], margins.get(view.axis, 0)
        if view.step > 1:  # The windows are widened in front, until the margin is a whole number of steps.
            values = _in_phases(values, places, view, -margin % view.step)
            phases[view.axis] = rank + len(phases)
            shift, length, margin = 1, ceil_div(length, view.step), ceil_div(margin, view.step)
            lengths[view.axis] = length * view.step
        reach = shift * (values.shape[places] - 1)
        padded = pad_axis(values, view.axis, reach, max(margin + length - values.shape[view.axis], 0))
        values = make(ir.Shear(view.axis, places, -shift), slice_axis(padded, view.axis, margin, length + reach))
    sums = accumulate("add", values, range(rank, rank + len(chain)), keepdims=False, dtype=values.dtype)
    if not phases:
        return sums
    order = [each for axis in range(rank) for each in (axis, phases.get(axis)) if each is not None]
    whole = reshape(rearrange(sums, order), lengths)
    return _sliced(whole, [(0, 1, shape[axis]) if axis in phases else None for axis in range(rank)])


def unsheared(values: Node, view: ir.Shear) -> Node:
    """Return an array of the shape of a shear's source, with these values where it reads, and zeros elsewhere."""
    reach = abs(view.shift) * (values.shape[view.along] - 1)
    return make(ir.Shear(view.axis, view.along, -view.shift), pad_axis(values, view.axis, reach, reach))


def _in_phases(values: Node, places: int, view: ir.Window, zeros_before: int) -> Node:
    """Split the axis of a window's places into whole steps, and a new last axis of the phases within a step."""
    if view.dilation > 1:
        values = slice_axis(with_gaps(values, places, view.dilation - 1), places, 0, view.span)
    padded = pad_axis(values, places, zeros_before, -(zeros_before + view.span) % view.step)
    return make(ir.Window(places, view.step, view.step), padded)
