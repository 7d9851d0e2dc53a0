"""Moves elementwise work from after a reshape to before it, where it can be a matrix product's epilogue."""

from collections.abc import Sequence

from exprc.ir.builders.grid import fit
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands


def sink_reshapes(roots: Sequence[Node]) -> list[Node]:
    """Turns `f(reshape(a @ b), c)` into `reshape(f(a @ b, reshape(c)))`, unless a reduction fuses with `f`."""
    order = topological(roots)
    reduced: set[Node] = set()
    for node in reversed(order):
        if isinstance(node.operation, ir.Reduce | ir.Attention) or (
            node in reduced and isinstance(node.operation, ir.Pointwise)
        ):
            reduced.update(node.operands)
    products: set[Node] = set()  # new nodes that are a product and its epilogue
    accumulated: set[Node] = set()  # new nodes with a reduction or a product anywhere below

    def is_reshaped_product(node: Node) -> bool:
        return isinstance(node.operation, ir.Reshape) and node.operands[0] in products

    def note(node: Node) -> Node:
        operation = node.operation
        if isinstance(operation, ir.Accumulation) or not accumulated.isdisjoint(node.operands):
            accumulated.add(node)
        if isinstance(operation, ir.Matmul) or (
            isinstance(operation, ir.Pointwise) and products.intersection(node.operands)
        ):
            products.add(node)
        return node

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        deep = [operand for operand in operands if operand in accumulated]
        if isinstance(node.operation, ir.Pointwise) and node not in reduced and all(map(is_reshaped_product, deep)):
            shapes = {(operand.operands[0].shape, operand.shape) for operand in deep}
            if len(shapes) == 1 and deep[0].shape == node.shape:
                before = ir.Reshape(deep[0].operands[0].shape)
                moved = [
                    x.operands[0] if x in deep else make(before, fit(x, node.shape)) if x.ndim else x for x in operands
                ]
                return note(make(ir.Reshape(node.shape), note(make(node.operation, *moved))))
        return note(with_operands(node, operands))

    return rewrite(roots, replace)
