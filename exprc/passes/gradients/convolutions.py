"""The rule for a convolution, whose two gradients are products over windows again, with no stored columns."""

import math
from collections.abc import Iterator, Sequence

from exprc.ir.builders.convolutions import Spread, transposed_convolution, unfolded
from exprc.ir.builders.reductions import matmul
from exprc.ir.builders.views import expand_dims, matrix_transpose, rearrange, reshape
from exprc.ir.builders.windows import window_chain
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.passes.convolutions import Convolution, as_convolution
from exprc.passes.gradients.contributions import Contribution
from exprc.passes.gradients.forward_values import ForwardValues
from exprc.passes.gradients.usage import Usage
from exprc.passes.gradients.windows import without_padding


def with_own_rule(node: Node) -> Convolution | None:
    """Return a convolution that sums over the places of its windows and not over their positions, or else None."""
    convolution = as_convolution(node)
    if convolution is None or node.dtype.is_complex or 0 in node.shape:
        return None
    source, chain = window_chain(convolution.windows)
    has_every_axis = len(convolution.groups + convolution.rows + convolution.depth) == convolution.windows.ndim
    sums_places = set(convolution.depth) >= set(range(source.ndim, convolution.windows.ndim))
    keeps_positions = set(convolution.rows) >= {view.axis for view in chain}
    filters_by_group = convolution.filters.shape[: len(convolution.groups)] == node.shape[: len(convolution.groups)]
    return convolution if has_every_axis and sums_places and keeps_positions and filters_by_group else None


def convolution_rule(
    node: Node, convolution: Convolution, gradient: Node, usage: Usage, forward: ForwardValues
) -> Iterator[Contribution]:
    """Give the filters the product of the windows and the gradient, and the image a transposed convolution.

    It is the image that is masked, and not its windows. A NaN that a used window reads may then show in more places.
    """
    windows, groups, rows, depth, filters = convolution
    source, chain = window_chain(windows)
    left_usage, left_mask = usage.through_matmul(node, 0)
    filters_usage, filters_mask = usage.through_matmul(node, 1)

    image = forward.saved(source)
    if not left_mask.is_everywhere:
        image = _usage_of_source(left_mask, node.operands[0]).masked(image)
    for view in chain:
        image = make(view, image)
    group_shape, count = node.shape[: len(groups)], math.prod(node.shape[len(groups) : -1])
    columns = reshape(unfolded(image, [*groups, *rows], depth), (*group_shape, count, filters.shape[-2]))
    of_filters = matmul(matrix_transpose(columns), reshape(gradient, (*group_shape, count, node.shape[-1])))
    if filters.ndim > 2:
        of_filters = expand_dims(of_filters, range(len(groups), filters.ndim - 2))
    yield Contribution(filters, filters_mask.masked(of_filters), filters_usage)

    image, image_usage, margins = without_padding(source, chain, _usage_of_source(left_usage, node.operands[0]))
    spreads = [Spread(view.step, view.dilation, margins[view.axis], image.shape[view.axis]) for view in chain]
    of_image = _image_gradient(convolution, gradient, filters_mask.masked(forward.recomputed(filters)), spreads)
    yield Contribution(image, of_image if left_mask.is_everywhere else image_usage.masked(of_image), image_usage)


def _usage_of_source(usage: Usage, operand: Node) -> Usage:
    """Carry the usage of a product's operand down to what it has windows of."""
    while not isinstance(operand.operation, ir.Window):
        usage, (operand,) = usage.through_view(operand), operand.operands
    return usage.through_view(operand)


def _image_gradient(convolution: Convolution, gradient: Node, filters: Node, spreads: Sequence[Spread]) -> Node:
    """Put the gradient's and the filters' axes in the order of a transposed convolution, and its result's back."""
    windows, groups, rows, depth, _ = convolution
    source, chain = window_chain(windows)
    positions, places = [view.axis for view in chain], list(range(source.ndim, windows.ndim))
    batch, channels = [axis for axis in rows if axis not in positions], [axis for axis in depth if axis not in places]

    def lengths(axes: Sequence[int]) -> list[int]:
        return [windows.shape[axis] for axis in axes]

    result_axes = [*groups, *rows]
    values = rearrange(gradient, [*map(result_axes.index, [*groups, *batch, *positions]), len(result_axes)])
    filter_axes, outputs = [*groups, *depth], filters.shape[-1]
    filters = reshape(filters, (*lengths(filter_axes), outputs))
    filters = rearrange(
        filters, [*map(filter_axes.index, groups + places), len(filter_axes), *map(filter_axes.index, channels)]
    )
    if len(channels) != 1:
        filters = reshape(filters, (*lengths(groups + places), outputs, math.prod(lengths(channels))))
    image = transposed_convolution(values, filters, spreads, len(groups))
    if len(channels) != 1:
        image = reshape(image, (*image.shape[:-1], *lengths(channels)))
    image_axes = [*groups, *batch, *positions, *channels]
    return rearrange(image, [image_axes.index(axis) for axis in range(source.ndim)])
