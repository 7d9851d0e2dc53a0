"""Writes each product of complex matrices in terms of what kernels have: real products, and complex sums."""

import functools
from collections.abc import Sequence

from exprc.ir.builders.elementwise import apply
from exprc.ir.builders.reductions import accumulate
from exprc.ir.builders.views import concat, expand_dims, matrix_transpose, slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.passes.rewrites.rules import apply_rule

# Up to this depth, one kernel that adds the terms one by one beats four products that each write the whole result.
LARGEST_UNROLLED_DEPTH = 8
# Each real product with so small a result would run as a reduction, and one complex reduction does the work of four.
LARGEST_SUMMED_RESULT = 31
# Up to so many rows or columns, a product takes as long as reading the other operand does.
LARGEST_NARROW_SIDE = 16


def split_complex_products(roots: Sequence[Node], by_size: bool) -> list[Node]:
    """Leave no complex `Matmul`. Only `by_size` allows the forms that suit particular lengths."""

    def split(node: Node) -> Node | None:
        if not (isinstance(node.operation, ir.Matmul) and node.dtype.is_complex):
            return None
        left, right = node.operands
        (rows, depth), columns = left.shape[-2:], right.shape[-1]
        if _has_new_axis(right, -1) or (by_size and columns == 1):
            return accumulate("add", apply("multiply", left, matrix_transpose(right)), -1, keepdims=True)
        if _has_new_axis(left, -2) or (by_size and rows == 1):
            return accumulate("add", apply("multiply", matrix_transpose(left), right), -2, keepdims=True)
        if by_size and 0 < depth <= LARGEST_UNROLLED_DEPTH:
            return _unrolled(left, right)
        if by_size and rows * columns <= LARGEST_SUMMED_RESULT:
            terms = apply("multiply", expand_dims(left, -1), expand_dims(right, -3))
            return accumulate("add", terms, -2, keepdims=False)
        if by_size and 0 < min(rows, columns) <= LARGEST_NARROW_SIDE < max(rows, columns):
            return _by_two_products(left, right)
        return _by_four_products(left, right)

    return apply_rule(roots, split)


def _has_new_axis(node: Node, axis: int) -> bool:
    """Tell whether the axis has length 1 by construction, as that of a vector has."""
    while isinstance(node.operation, ir.Cast):
        (node,) = node.operands
    return isinstance(node.operation, ir.Rearrange) and node.operation.axes[axis] is None


def _parts(node: Node) -> tuple[Node, Node]:
    return apply("real", node), apply("imag", node)


def _combined(real_real: Node, real_imag: Node, imag_real: Node, imag_imag: Node) -> Node:
    """Return the complex product, given the product of each part of the left operand with each part of the right."""
    return apply("from_parts", apply("subtract", real_real, imag_imag), apply("add", real_imag, imag_real))


def _unrolled(left: Node, right: Node) -> Node:
    terms = [
        apply("multiply", slice_axis(left, left.ndim - 1, step, 1), slice_axis(right, right.ndim - 2, step, 1))
        for step in range(left.shape[-1])
    ]
    return functools.reduce(functools.partial(apply, "add"), terms)


def _by_four_products(left: Node, right: Node) -> Node:
    """Three products would do, but their sums can cancel far more than the result does."""
    right_parts = _parts(right)
    return _combined(*[make(ir.Matmul(), a, b) for a in _parts(left) for b in right_parts])


def _by_two_products(left: Node, right: Node) -> Node:
    """Put the narrow operand's two parts side by side, so that the other operand is read twice and not four times."""
    if left.shape[-2] < right.shape[-1]:
        return matrix_transpose(_by_two_products(matrix_transpose(right), matrix_transpose(left)))
    both, columns = concat(_parts(right), -1), right.shape[-1]
    products = [make(ir.Matmul(), part, both) for part in _parts(left)]
    return _combined(*[slice_axis(each, each.ndim - 1, start, columns) for each in products for start in (0, columns)])
