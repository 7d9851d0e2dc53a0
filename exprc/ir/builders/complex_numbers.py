"""Builds the parts of complex numbers, and the work on them that no single kernel form can do.

A kernel computes and sums complex numbers as pairs of reals. But it has at most one scan, and each of its
reductions carries one real. So the functions here write the rest in terms of what it does have.
"""

import math
from collections.abc import Callable

from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.views import broadcast_to, concat, rearrange, reshape, slice_axis, squeeze
from exprc.ir.graph.nodes import Node


def conjugate(node: Node) -> Node:
    return apply("conjugate", node) if node.dtype.is_complex else node


def on_each_part(function: Callable[[Node], Node], node: Node) -> Node:
    """Return the complex numbers whose parts the function makes of the node's parts."""
    return apply("from_parts", function(apply("real", node)), function(apply("imag", node)))


def product(node: Node, axes: tuple[int, ...]) -> Node:
    """Multiply complex numbers along these axes, by multiplying one half by the other until one factor is left."""
    kept = [axis for axis in range(node.ndim) if axis not in axes]
    shape, count = [node.shape[axis] for axis in kept], math.prod(node.shape[axis] for axis in axes)
    if not count:
        return broadcast_to(promote_to(scalar(1), node.dtype), shape)
    factors = reshape(rearrange(node, [*axes, *kept]), (count, *shape))
    while count > 1:
        half = count // 2
        products = apply("multiply", slice_axis(factors, 0, 0, half), slice_axis(factors, 0, half, half))
        factors = concat([products, slice_axis(factors, 0, count - 1, 1)]) if count % 2 else products
        count -= half
    return squeeze(factors, 0)
