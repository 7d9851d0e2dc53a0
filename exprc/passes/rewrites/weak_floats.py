"""Gives float arithmetic on `row()`, `col()` and `batch()` the type of the array that it meets."""

from collections.abc import Generator, Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import FLOAT32, FLOAT64, DType
from exprc.ir.graph.nodes import Node, make, recurse, rewrite, with_operands


def _is_weak_float_array(node: Node) -> bool:
    return node.typed.type.weak and node.dtype is FLOAT64 and node.ndim > 0


def narrow_weak_floats(roots: Sequence[Node]) -> list[Node]:
    """Needs a settled graph. Guarantees that `x + (col() - row()) * 0.5` has no float64 array unless `x` is one."""
    done: dict[Node, Node] = {}

    def in_float32(node: Node) -> Generator[Node, Node, Node]:
        if not (_is_weak_float_array(node) and isinstance(node.operation, ir.Elementwise | ir.View)):
            return make(ir.Cast(FLOAT32, False), node)
        operands = list(node.operands)
        for number, dtype in enumerate(node.typed.operand_dtypes or [FLOAT64]):
            if dtype is FLOAT64:
                operands[number] = yield operands[number]
        return make(node.operation, *operands)

    def meeting(operand: Node, dtype: DType) -> Node:
        if _is_weak_float_array(operand) and dtype.arithmetic is FLOAT32:
            return make(ir.Cast(dtype, False), recurse(in_float32, operand, done))
        return operand

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, ir.Pointwise):
            operands = tuple(map(meeting, operands, node.typed.operand_dtypes or [node.dtype]))
        return with_operands(node, operands)

    return rewrite(roots, replace)
