"""The rules for joins, reductions, matrix products, scans and scatters.

Each takes a node with its gradient and usage, and gives the contributions to the node's operands.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from exprc.ir.builders import indexing
from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.builders.reductions import accumulate, matmul
from exprc.ir.builders.scans import scan, shifted_resets
from exprc.ir.builders.views import broadcast_to, expand_dims, matrix_transpose, reshape, slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map
from exprc.ir.graph.dtypes import BOOL, INT32, INT64
from exprc.ir.graph.nodes import Node
from exprc.passes.axis_names import Names
from exprc.passes.gradients.contributions import Contribution
from exprc.passes.gradients.convolutions import convolution_rule, with_own_rule
from exprc.passes.gradients.forward_values import ForwardValues, mark_saved
from exprc.passes.gradients.usage import Usage


def concat_rule(node: Node, gradient: Node, usage: Usage) -> Iterator[Contribution]:
    """Give each piece its own slice of the gradient."""
    assert isinstance(node.operation, ir.Concat)
    axis, start = node.operation.axis, 0
    for piece in node.operands:
        count = piece.shape[axis]
        yield Contribution(
            piece, slice_axis(gradient, axis, start, count), usage.sliced(axis - node.ndim, start, count)
        )
        start += count


def reduce_rule(
    node: Node, gradient: Node, usage: Usage, forward: ForwardValues, names: Mapping[Node, Names]
) -> Contribution:
    """Spread the gradient along the reduced axes. Elements that tie for a maximum or minimum share it equally."""
    assert isinstance(node.operation, ir.Reduce)
    (operand,) = node.operands
    op_name, axes = node.operation.op.name, node.operation.axes
    usage = usage.projected(operand.shape, axis_map(node).from_the_end(0))
    gradient = expand_dims(gradient, axes)
    if op_name == "add":
        return Contribution(operand, broadcast_to(gradient, operand.shape), usage)
    if op_name == "multiply":
        others = _product_of_others(forward.recomputed(operand), axes)
        return Contribution(operand, usage.masked(apply("multiply", gradient, others)), usage)
    # These must be the very values that were compared, because a recomputed one may round differently.
    x, extreme = forward.saved(operand), expand_dims(forward.saved(node), axes)
    is_extreme = apply("logical_or", apply("equal", x, extreme), apply("isnan", x))
    ties = accumulate("add", is_extreme, axes, keepdims=True, dtype=gradient.dtype)
    gradient = apply("where", is_extreme, apply("divide", gradient, ties), 0.0)
    return Contribution(operand, gradient, usage.where(is_extreme, names[operand]))


def _product_of_others(x: Node, axes: tuple[int, ...]) -> Node:
    """Return, for each element, the product of the other elements along `axes`. Nothing is divided by zero."""

    def sum_of_others(terms: Node) -> Node:
        return apply("subtract", accumulate("add", terms, axes, keepdims=True), terms)

    is_zero = apply("equal", x, 0.0)
    nonzero = apply("where", is_zero, 1.0, x)
    nonzero_product = apply("divide", accumulate("multiply", nonzero, axes, keepdims=True), nonzero)
    zero_count = accumulate("add", is_zero, axes, keepdims=True, dtype=INT32)
    other_zero_count = apply("subtract", zero_count, cast(is_zero, INT32))
    # If exactly one other element is zero, a second derivative needs that element itself as a factor.
    other_zeros = sum_of_others(apply("where", is_zero, x, 0.0))
    zero_factor = apply("where", apply("equal", other_zero_count, 1), other_zeros, 0.0)
    has_no_other_zero = apply("equal", other_zero_count, 0)
    return apply("where", has_no_other_zero, nonzero_product, apply("multiply", zero_factor, nonzero_product))


def matmul_rule(node: Node, gradient: Node, usage: Usage, forward: ForwardValues) -> Iterator[Contribution]:
    """Multiply the gradient by the transpose of the other operand, with the dropped rows and columns set to 0."""
    if convolution := with_own_rule(node):
        yield from convolution_rule(node, convolution, gradient, usage, forward)
        return
    left, right = node.operands
    left_usage, left_mask = usage.through_matmul(node, 0)
    right_usage, right_mask = usage.through_matmul(node, 1)
    a = left_mask.masked(forward.recomputed(left))
    b = right_mask.masked(forward.recomputed(right))
    if left.ndim == 2 and right.ndim > 2:
        left_gradient = _product_over_batch(matrix_transpose(gradient), matrix_transpose(b))
    else:
        left_gradient = matmul(gradient, matrix_transpose(b))
    if right.ndim == 2 and left.ndim > 2:
        right_gradient = _product_over_batch(a, gradient)
    else:
        right_gradient = matmul(matrix_transpose(a), gradient)
    yield Contribution(left, left_mask.masked(left_gradient), left_usage)
    yield Contribution(right, right_mask.masked(right_gradient), right_usage)


def _product_over_batch(first: Node, second: Node) -> Node:
    """Return `first.mT @ second`, summed over the batch. This is the gradient of a matrix that a batch shares.

    The batch becomes part of the product's own sum. Otherwise a product for each sample would be stored.
    """

    def stack_rows(node: Node) -> Node:
        return reshape(node, (math.prod(node.shape[:-1]), node.shape[-1]))

    return matmul(matrix_transpose(stack_rows(first)), stack_rows(second))


def scan_rule(node: Node, gradient: Node, usage: Usage, forward: ForwardValues) -> Iterator[Contribution]:
    """Run the gradient through a scan in the other direction, which stops at the same resets."""
    assert isinstance(node.operation, ir.Scan)
    reverse = node.operation.reverse
    operands = dict(zip(node.operation.roles, node.operands, strict=True))
    values = {role: promote_to(forward.recomputed(x), x.dtype.arithmetic) for role, x in operands.items()}
    shape, resets, weights = operands["terms"].shape, values.get("resets"), values.get("weights")
    backward_resets = None if resets is None else shifted_resets(resets, reverse)

    # From here on, `usage` and `gradient` are those of the running sums, which weights would reduce to the result.
    if weights is not None:
        usage = usage.projected(shape, axis_map(node).from_the_end(0))
    terms_usage = _usage_of_terms(usage, backward_resets, not reverse)
    if weights is not None:
        gradient = expand_dims(gradient, -2)
        sums = scan(terms_usage.masked(values["terms"]), values["start"], resets, reverse=reverse)
        yield Contribution(operands["weights"], apply("multiply", sums, gradient), usage)
        gradient = apply("multiply", gradient, usage.masked(weights))
    if gradient.shape != shape:
        gradient = broadcast_to(gradient, shape)

    yield Contribution(operands["terms"], scan(gradient, None, backward_resets, reverse=not reverse), terms_usage)
    if resets is not None:
        is_before_first_reset = apply("equal", scan(cast(resets, INT32), reverse=reverse), 0)
        gradient = apply("where", is_before_first_reset, gradient, 0.0)
    yield Contribution(operands["start"], gradient, usage)


def _usage_of_terms(sums_usage: Usage, resets: Node | None, reverse: bool) -> Usage:
    """Return the terms that are part of a running sum which is used. The other arguments are the backward scan's."""
    if not sums_usage.varies_along(-1):
        return sums_usage
    is_used = cast(sums_usage.mask(), INT32)
    if resets is not None:
        is_used = broadcast_to(is_used, np.broadcast_shapes(is_used.shape, resets.shape))
    used_sums = scan(is_used, None, resets, reverse=reverse)
    return sums_usage.everywhere(sums_usage.shape).where(mark_saved(cast(used_sums, BOOL)))


def scatter_rule(node: Node, gradient: Node, usage: Usage, forward: ForwardValues) -> Iterator[Contribution]:
    """Give the value the gradient of the elements that it was written to, and the base that of those it keeps."""
    assert isinstance(node.operation, ir.Scatter)
    base, value, *index_arrays = node.operands
    subscript = indexing.Subscript(node.operation.path, tuple(index_arrays))
    value_gradient = indexing.read(gradient, subscript)
    value_usage = usage.everywhere(value_gradient.shape)
    if not usage.is_everywhere:
        value_usage = value_usage.where(indexing.read(broadcast_to(usage.mask(), base.shape), subscript))
    if node.operation.op != "add":
        slopes_of = _product_slopes if node.operation.op == "multiply" else _extreme_slopes
        base_slope, value_slope = slopes_of(node, subscript, forward)
        yield Contribution(base, usage.masked(apply("multiply", gradient, base_slope)), usage)
        yield Contribution(value, value_usage.masked(apply("multiply", value_gradient, value_slope)), value_usage)
        return
    if node.operation.accumulate:
        yield Contribution(base, gradient, usage)
        yield Contribution(value, value_gradient, value_usage)
        return

    # The nodes that read the value's gradient are the subscript's views, so they lead back to what was overwritten.
    overwritten, view = usage.everywhere(value_gradient.shape), value_gradient
    for _ in subscript.path:
        overwritten = overwritten.through_view(view)
        view = view.operands[0]
    yield Contribution(base, indexing.write(gradient, subscript, scalar(0)), usage.without(overwritten))

    if any(index.ndim for index in index_arrays):  # One index along each axis cannot repeat.
        is_last = _is_last_write(base, subscript, value)
        value_gradient = apply("where", is_last, value_gradient, 0.0)
        value_usage = value_usage.where(is_last)
    yield Contribution(value, value_gradient, value_usage)


def _extreme_slopes(node: Node, subscript: indexing.Subscript, forward: ForwardValues) -> tuple[Node, Node]:
    """Return the slopes of a scatter's maximum or minimum, for its base and its value. Those that tie share 1."""

    def is_extreme(x: Node, extreme: Node) -> Node:
        return cast(apply("logical_or", apply("equal", x, extreme), apply("isnan", x)), node.dtype)

    base, value, extreme = map(forward.saved, (*node.operands[:2], node))
    in_base, in_value = is_extreme(base, extreme), is_extreme(value, indexing.read(extreme, subscript))
    ties = indexing.combine("add", in_base, subscript, in_value)
    return apply("divide", in_base, ties), apply("divide", in_value, indexing.read(ties, subscript))


def _product_slopes(node: Node, subscript: indexing.Subscript, forward: ForwardValues) -> tuple[Node, Node]:
    """Return the slopes of a scatter's product, for its base and its value. Nothing is divided by zero."""
    base, value = map(forward.recomputed, node.operands[:2])
    is_zero = apply("equal", value, 0.0)
    nonzero = apply("where", is_zero, 1.0, value)

    def over_turns(op: str, start: int, terms: Node) -> Node:
        return indexing.combine(op, full(base.shape, scalar(start), terms.dtype), subscript, terms)

    def of_other_zeros(terms: Node) -> Node:
        return apply("subtract", indexing.read(over_turns("add", 0, terms), subscript), terms)

    # If exactly one other value is zero, a second derivative needs that value itself as a factor.
    count, zeros = of_other_zeros(cast(is_zero, INT32)), of_other_zeros(apply("where", is_zero, value, 0.0))
    zero_factor = apply("where", apply("equal", count, 0), 1.0, apply("where", apply("equal", count, 1), zeros, 0.0))
    product = indexing.read(indexing.combine("multiply", base, subscript, nonzero), subscript)
    return over_turns("multiply", 1, value), apply("multiply", apply("divide", product, nonzero), zero_factor)


def _is_last_write(base: Node, subscript: indexing.Subscript, value: Node) -> Node:
    """Return which elements of the value end up in the base. Where an index repeats, only the last one does."""
    write_order = reshape(indices(math.prod(value.shape)), value.shape)
    last_writers = indexing.write(full(base.shape, scalar(0), INT64), subscript, write_order)
    return apply("equal", indexing.read(last_writers, subscript), write_order)
