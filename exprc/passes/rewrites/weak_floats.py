"""Gives float arithmetic on `row()`, `col()` and `batch()` the type of the array that it meets.

Those indices are weak, as Python's numbers are, so `col() * 0.5` is a weak array of float64 until it meets another.
"""

from collections.abc import Generator, Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import FLOAT32, FLOAT64, DType
from exprc.ir.graph.nodes import Node, make, recurse, rewrite, with_operands


def narrow_weak_floats(roots: Sequence[Node]) -> list[Node]:
    """Guarantee that `x + (col() - row()) * 0.5` has no float64 array unless `x` is one.

    The graph must have no grid view.
    """
    narrowed: dict[Node, Node] = {}

    def as_operand(operand: Node, dtype: DType) -> Node:
        if _is_weak_float_array(operand) and dtype.arithmetic is FLOAT32:
            return make(ir.Cast(dtype, False), recurse(_in_float32, operand, narrowed))
        return operand

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, ir.Pointwise):
            operands = tuple(map(as_operand, operands, node.typed.operand_dtypes or [node.dtype]))
        return with_operands(node, operands)

    return rewrite(roots, replace)


def _is_weak_float_array(node: Node) -> bool:
    return node.typed.type.weak and node.dtype is FLOAT64 and node.ndim > 0


def _in_float32(node: Node) -> Generator[Node, Node, Node]:
    """Compute the node in float32, with the conversion as near to the leaves as its weak arithmetic reaches."""
    if not (_is_weak_float_array(node) and isinstance(node.operation, ir.Elementwise | ir.View)):
        return make(ir.Cast(FLOAT32, False), node)
    operands = list(node.operands)
    for place, dtype in enumerate(node.typed.operand_dtypes or [FLOAT64]):
        if dtype is FLOAT64:
            operands[place] = yield operands[place]
    return make(node.operation, *operands)
