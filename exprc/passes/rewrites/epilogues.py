"""Moves elementwise work from after a reshape to before it, where it can be a matrix product's epilogue."""

from collections.abc import Sequence

from exprc.ir.builders.grid import fit
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands


def sink_reshapes(roots: Sequence[Node]) -> list[Node]:
    """Turn `f(reshape(a @ b), c)` into `reshape(f(a @ b, reshape(c)))`, unless a reduction fuses with `f`.

    Every operand of `f` that comes from an accumulation must be such a product, and all must be reshaped alike.
    """
    reduced = _fused_with_reductions(topological(roots))
    products: set[Node] = set()  # These nodes of the new graph are a product or part of its epilogue.
    accumulated: set[Node] = set()  # These nodes of the new graph are an accumulation, or have one anywhere below.

    def noted(node: Node) -> Node:
        operation = node.operation
        if isinstance(operation, ir.Accumulation) or not accumulated.isdisjoint(node.operands):
            accumulated.add(node)
        is_epilogue = isinstance(operation, ir.Pointwise | ir.Rearrange) and not products.isdisjoint(node.operands)
        if is_epilogue or isinstance(operation, ir.Matmul):
            products.add(node)
        return node

    def is_reshaped_product(node: Node) -> bool:
        return isinstance(node.operation, ir.Reshape) and node.operands[0] in products

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, ir.Reshape) and is_reshaped_product(operands[0]):
            (product,) = operands = operands[0].operands
            if product.shape == node.shape:  # So a convolution gets back the axes that its formula had merged.
                return product
        if isinstance(node.operation, ir.Pointwise) and node not in reduced:
            reshapes = [operand for operand in operands if operand in accumulated]
            if all(map(is_reshaped_product, reshapes)) and _are_alike(reshapes, node):
                moved = [_before_reshape(operand, reshapes) for operand in operands]
                return noted(make(ir.Reshape(node.shape), noted(make(node.operation, *moved))))
        return noted(with_operands(node, operands))

    return rewrite(roots, replace)


def _fused_with_reductions(order: Sequence[Node]) -> set[Node]:
    """Return the nodes that a reduction or an attention node reads, directly or through elementwise work."""
    reduced: set[Node] = set()
    for node in reversed(order):
        is_on_the_way = node in reduced and isinstance(node.operation, ir.Pointwise)
        if is_on_the_way or isinstance(node.operation, ir.Reduce | ir.Attention):
            reduced.update(node.operands)
    return reduced


def _are_alike(reshapes: Sequence[Node], reader: Node) -> bool:
    """Return whether there is a reshape, and all of them go from one shape to the reader's."""
    shapes = {(reshape.operands[0].shape, reshape.shape) for reshape in reshapes}
    return len(shapes) == 1 and reshapes[0].shape == reader.shape


def _before_reshape(operand: Node, reshapes: Sequence[Node]) -> Node:
    """Return the operand in the shape that the products have before these reshapes. A scalar stays as it is."""
    if operand in reshapes:
        return operand.operands[0]
    if not operand.ndim:
        return operand
    return make(ir.Reshape(reshapes[0].operands[0].shape), fit(operand, reshapes[0].shape))
