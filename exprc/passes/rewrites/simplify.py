"""Merges equal nodes and folds views. It does no algebra: `x * 0`, `x - x` and `x / c` must keep NumPy's bits."""

from collections.abc import Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, leaf_identity, make, rewrite, with_operands

# Two of these can be equal because two sizes happen to be, and that must not change a kernel.
_HOLDS_SIZES = (ir.Iota, ir.Slice, ir.Reshape, ir.Broadcast, ir.Scatter)


def simplify(roots: Sequence[Node]) -> list[Node]:
    """Needs a settled graph. Afterwards each array has one input node, and a value written twice is one node."""
    known: dict[object, Node] = {}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        operation = node.operation
        if node.value is not None:
            return known.setdefault(leaf_identity(node), node)
        if isinstance(operation, ir.Rearrange):
            (source,), axes = operands, operation.axes
            if isinstance(source.operation, ir.Rearrange):
                axes = tuple([None if axis is None else source.operation.axes[axis] for axis in axes])
                (source,) = source.operands
            if axes == tuple(range(source.ndim)):
                return source
            node, operands = make(ir.Rearrange(axes), source), (source,)
        if isinstance(operation, (*_HOLDS_SIZES, ir.Mark)):
            return with_operands(node, operands)
        return known.setdefault((node.operation, operands), with_operands(node, operands))

    return rewrite(roots, replace)
