"""Builds convolutions and their transposes, as matrix products that read sliding windows.

A convolution is `(*groups, *rows, depth) @ (*groups, 1, …, depth, columns)`. Its left operand is a view of an image's
windows. The *rows* are the axes of the batch and the windows' positions, each still by itself, so that the work that
follows can be the product's epilogue. The *depth* merges the channels and the places within a window.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import scalar
from exprc.ir.builders.reductions import matmul
from exprc.ir.builders.views import concat, expand_dims, pad_axis, rearrange, reshape, slice_axis, with_gaps
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.support.sizes import ceil_div


def unfolded(windows: Node, leading: Sequence[int | None], depth: Sequence[int]) -> Node:
    """Return the windows with their `leading` axes in this order, and then one that merges those of the `depth`."""
    ordered = rearrange(windows, [*leading, *depth])
    return make(ir.Reshape((*ordered.shape[: len(leading)], math.prod(ordered.shape[len(leading) :]))), ordered)


class Spread(NamedTuple):
    """A Spread says where a transposed convolution puts its terms along one axis.

    The value at position q, times the filter's place t, is added to pixel `q * step + t * dilation - margin`. The
    result has the pixels from 0 to `length`.
    """

    step: int
    dilation: int
    margin: int
    length: int


class _Phases(NamedTuple):
    """With a step s, the pixels s·q + r are the *phase* r, and take only the places s·j + r of a filter.

    So each phase is an ordinary convolution. These consecutive ones have equally many places, and share a product.
    """

    first: int
    width: int  # how many phases these are
    places: int


def transposed_convolution(values: Node, filters: Node, spreads: Sequence[Spread], groups: int) -> Node:
    """Return the image of which each pixel sums the terms that `spreads` put there.

    `values` is (*groups, *batch, *positions, inputs), and `filters` is (*groups, *places, inputs, outputs), where
    `groups` counts those axes. The result is (*groups, *batch, *pixels, outputs).
    """
    rank, spreads = len(spreads), list(spreads)
    first_position = values.ndim - 1 - rank
    phases_by_axis = []
    for number, spread in enumerate(spreads):
        if spread.step > 1 and spread.dilation > 1:  # This is rare, so it simply takes steps of 1 over added zeros.
            values = with_gaps(values, first_position + number, spread.step - 1)
            spread = spreads[number] = spread._replace(step=1)
        phases_by_axis.append(_phases(filters.shape[groups + number], spread.step))
    values = _under_pixels(values, spreads, filters.shape[groups:-2])

    # With a step, each axis of a piece's positions is followed by one of phases. The last axis is joined first.
    pieces = [_piece(values, filters, spreads, each, groups) for each in itertools.product(*phases_by_axis)]
    for number in reversed(range(rank)):
        if len(phases_by_axis[number]) > 1:
            pieces = [
                concat(pair, first_position + 2 * number + 1) for pair in zip(pieces[::2], pieces[1::2], strict=True)
            ]
    (joined,) = pieces
    return joined if all(spread.step == 1 for spread in spreads) else _interleaved(joined, spreads)


def _phases(width: int, step: int) -> list[_Phases]:
    places, longer = divmod(width, step)
    return [each for each in (_Phases(0, longer, places + 1), _Phases(longer, step - longer, places)) if each.width]


def _position_count(spread: Spread) -> int:
    """Count the q for which some pixel s·q + r, before the margin is taken off, lies in the result."""
    return ceil_div(spread.margin + spread.length, spread.step) - spread.margin // spread.step


def _under_pixels(values: Node, spreads: Sequence[Spread], widths: Sequence[int]) -> Node:
    """Pad or crop the positions, so that the windows of the phases with the most places are just those needed."""
    parts: list[tuple[int, int, int] | None] = [None] * values.ndim
    for axis, spread, width in zip(itertools.count(values.ndim - 1 - len(spreads)), spreads, widths):
        reach = (ceil_div(width, spread.step) - 1) * spread.dilation
        before, count = reach - spread.margin // spread.step, _position_count(spread) + reach
        after = count - before - values.shape[axis]
        if width > 1 or before or after:
            values, parts[axis] = pad_axis(values, axis, max(before, 0), max(after, 0)), (max(-before, 0), 1, count)
    return make(ir.Slice(tuple(parts)), values) if any(parts) else values


def _piece(values: Node, filters: Node, spreads: Sequence[Spread], chosen: Sequence[_Phases], groups: int) -> Node:
    """Return the convolution that gives these phases. Its result has axes for them only if there is a step."""
    rank, leading = len(spreads), values.ndim - 1
    shape = (*values.shape[: leading - rank], *map(_position_count, spreads))
    phase_shape = (*[phases.width for phases in chosen], filters.shape[-1])
    pairs = [axis for number in range(rank) for axis in (leading - rank + number, leading + number)]
    interleaved = [*range(leading - rank), *pairs, leading + rank]
    if any(not phases.places for phases in chosen):
        return rearrange(full((*shape, *phase_shape), scalar(0), values.dtype.arithmetic), interleaved)
    has_steps = any(spread.step > 1 for spread in spreads)

    # A window's first place meets the filter's last one. Fewer places leave out the first of the values.
    for axis, spread, phases in zip(itertools.count(leading - rank), spreads, chosen):
        if phases.first:
            values = slice_axis(values, axis, 1, values.shape[axis] - 1)
        values = make(ir.Window(axis, phases.places, 1, spread.dilation), values)
    for axis, spread, phases in zip(itertools.count(groups), spreads, chosen):
        if has_steps:
            length = (phases.places - 1) * spread.step + phases.width
            filters = make(ir.Window(axis, phases.width, spread.step), slice_axis(filters, axis, phases.first, length))
    backwards = {groups + number: (phases.places - 1, -1, phases.places) for number, phases in enumerate(chosen)}
    filters = make(ir.Slice(tuple(map(backwards.get, range(filters.ndim)))), filters)

    left, inputs = unfolded(values, range(leading), range(leading, values.ndim)), groups + rank
    order = [*range(groups), inputs, *range(groups, inputs), *range(inputs + 2, filters.ndim), inputs + 1]
    columns = math.prod(phase_shape)
    right = reshape(rearrange(filters, order), (*filters.shape[:groups], left.shape[-1], columns))
    product = matmul(left, expand_dims(right, range(groups, leading - 1)))
    if any(phases.width > 1 for phases in chosen):
        return rearrange(reshape(product, (*shape, *phase_shape)), interleaved)
    return expand_dims(product, range(leading - rank + 1, leading + rank, 2)) if has_steps else product


def _interleaved(phases: Node, spreads: Sequence[Spread]) -> Node:
    """Merge each axis of positions with that of its phases into an axis of pixels, and take the margins off."""
    first = phases.ndim - 1 - 2 * len(spreads)
    lengths = [_position_count(spread) * spread.step for spread in spreads]
    whole = reshape(phases, (*phases.shape[:first], *lengths, phases.shape[-1]))
    inside = [(spread.margin % spread.step, 1, spread.length) for spread in spreads]
    return make(ir.Slice((*[None] * first, *inside, None)), whole)
