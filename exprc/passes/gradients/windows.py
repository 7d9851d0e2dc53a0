"""The rules for sliding windows and for shears. Both read their gradients through views, and scatter nothing."""

import math
from collections.abc import Sequence

from exprc.ir.builders.reductions import accumulate
from exprc.ir.builders.views import padded_piece, rearrange
from exprc.ir.builders.windows import overlap_add, unsheared, window_chain
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Parameter
from exprc.ir.graph.nodes import Node
from exprc.passes.gradients.contributions import Contribution
from exprc.passes.gradients.usage import Usage


def window_rule(node: Node, gradient: Node, usage: Usage) -> Contribution:
    """Have each element sum the windows that cover it.

    Windows along several axes are summed all at once, and no sum is made for padding that needs no gradient.
    """
    source, chain = window_chain(node)
    if 0 in node.shape:
        return Contribution(source, None, usage.everywhere(source.shape))
    source, usage, margins = without_padding(source, chain, usage.through_view(node))
    terms = _terms_of_sum(gradient)
    if terms is None or terms.shape[0] > math.prod(view.width for view in chain):
        return Contribution(source, overlap_add(gradient, chain, source.shape, margins), usage)
    # Several filters read each window. An image for each filter is smaller than a sum for each place of each window.
    chain = [ir.Window(view.axis + 1, view.width, view.step, view.dilation) for view in chain]
    margins = {axis + 1: margin for axis, margin in margins.items()}
    images = overlap_add(terms, chain, (terms.shape[0], *source.shape), margins)
    return Contribution(source, accumulate("add", images, 0, keepdims=False, dtype=images.dtype), usage)


def _terms_of_sum(node: Node) -> Node | None:
    """Return an array whose sum over its first axis is the node, if that is a sum over one axis, or else None."""
    match node.operation:
        case ir.Reduce(op, (axis,)) if op.name == "add":
            (terms,) = node.operands
            return rearrange(terms, [axis, *(each for each in range(terms.ndim) if each != axis)])
        case ir.Rearrange(axes) if (inner := _terms_of_sum(node.operands[0])) is not None:
            return rearrange(inner, [0, *(None if axis is None else axis + 1 for axis in axes)])
    return None


def without_padding(source: Node, chain: Sequence[ir.Window], usage: Usage) -> tuple[Node, Usage, dict[int, int]]:
    """Take off the numbers that pad the source along its windows' axes, since they have no gradient.

    Return what is left, its usage, and how many elements came before it along each of those axes.
    """
    margins = {view.axis: 0 for view in chain}
    while isinstance(join := source.operation, ir.Concat) and (piece := padded_piece(source)) and all(piece.shape):
        before, _, after = source.operands
        if not (_is_number(before) and _is_number(after) and join.axis in margins):
            break
        margins[join.axis] += before.shape[join.axis]
        source, usage = piece, usage.sliced(join.axis - piece.ndim, before.shape[join.axis], piece.shape[join.axis])
    return source, usage, margins


def _is_number(node: Node) -> bool:
    """Tell whether the node only repeats a number that is given at launch, which has no gradient."""
    while isinstance(node.operation, ir.Broadcast | ir.Cast):
        (node,) = node.operands
    return isinstance(node.operation, ir.Scalar) and not isinstance(node.value, Parameter)


def shear_rule(node: Node, gradient: Node, usage: Usage) -> Contribution:
    """Shear the gradient back. Only a second derivative needs this."""
    assert isinstance(node.operation, ir.Shear)
    (source,), sheared_axis = node.operands, node.operation.axis - node.ndim
    other_axes = {axis: axis for axis in range(-node.ndim, 0) if axis != sheared_axis}
    return Contribution(source, unsheared(gradient, node.operation), usage.projected(source.shape, other_axes))
