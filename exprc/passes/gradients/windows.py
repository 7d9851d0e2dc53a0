"""The rules for sliding windows and for shears. Both read their gradients through views, and scatter nothing."""

from exprc.ir.builders.windows import overlap_add, unsheared, window_chain
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.passes.gradients.contributions import Contribution
from exprc.passes.gradients.usage import Usage


def window_rule(node: Node, gradient: Node, usage: Usage) -> Contribution:
    """Have each element sum the windows that cover it. Windows along several axes are summed all at once."""
    source, chain = window_chain(node)
    if 0 in node.shape:
        return Contribution(source, None, usage.everywhere(source.shape))
    return Contribution(source, overlap_add(gradient, chain, source.shape), usage.through_view(node))


def shear_rule(node: Node, gradient: Node, usage: Usage) -> Contribution:
    """Shear the gradient back. Only a second derivative needs this."""
    assert isinstance(node.operation, ir.Shear)
    (source,), sheared_axis = node.operands, node.operation.axis - node.ndim
    other_axes = {axis: axis for axis in range(-node.ndim, 0) if axis != sheared_axis}
    return Contribution(source, unsheared(gradient, node.operation), usage.projected(source.shape, other_axes))
