"""The gradients of reductions, matrix products, scans and writes."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from exprc.ir.builders import indexing
from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.builders.reductions import accumulate, matmul
from exprc.ir.builders.scans import scan, shifted_resets
from exprc.ir.builders.views import broadcast_to, expand_dims, rearrange, reshape, swapaxes
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, INT32, INT64
from exprc.ir.graph.nodes import Node
from exprc.passes.axis_names import Names
from exprc.passes.gradients.saving import Forward, saved
from exprc.passes.gradients.shares import Flow
from exprc.passes.gradients.usage import Usage


def reduction_flow(node: Node, gradient: Node, usage: Usage, forward: Forward, names: Mapping[Node, Names]) -> Flow:
    assert isinstance(node.operation, ir.Reduce)
    (operand,), op, axes = node.operands, node.operation.op.name, node.operation.axes
    kept = [axis - operand.ndim for axis in range(operand.ndim) if axis not in axes]
    usage = usage.moved(operand.shape, dict(zip(range(-node.ndim, 0), kept, strict=True)))
    gradient = expand_dims(gradient, axes)
    if op == "add":
        return Flow(operand, broadcast_to(gradient, operand.shape), usage)
    if op == "multiply":
        others = _product_of_others(forward.again(operand), axes)
        return Flow(operand, usage.masked(apply("multiply", gradient, others)), usage)
    # The very values that were compared: one that is computed again may round differently. Ties share.
    x = forward.stored(operand)
    is_extreme = apply("logical_or", apply("equal", x, expand_dims(forward.stored(node), axes)), apply("isnan", x))
    ties = accumulate("add", is_extreme, axes, True, gradient.dtype)
    shares = apply("where", is_extreme, apply("divide", gradient, ties), 0.0)
    return Flow(operand, shares, usage.only(is_extreme, names[operand]))


def _product_of_others(x: Node, axes: tuple[int, ...]) -> Node:
    """Without dividing by a zero."""
    is_zero = apply("equal", x, 0.0)
    safe = apply("where", is_zero, 1.0, x)
    others = apply("divide", accumulate("multiply", safe, axes, True), safe)
    zeros = apply("where", is_zero, x, 0.0)  # a second derivative needs the one other zero as a factor
    count = apply("subtract", accumulate("add", is_zero, axes, True, INT32), cast(is_zero, INT32))
    other = apply(
        "where", apply("equal", count, 1), apply("subtract", accumulate("add", zeros, axes, True), zeros), 0.0
    )
    return apply("where", apply("equal", count, 0), others, apply("multiply", other, others))


def product_flows(operands: Sequence[Node], values: Sequence[Node], gradient: Node, usage: Usage) -> Iterator[Flow]:
    """A row of the left operand is used if any of that row of the product is, and so is a right column."""
    (left, right), (a, b) = operands, values
    (rows, of_left), (columns, of_right) = usage.lines(left.shape, -1), usage.lines(right.shape, -2)
    a, b = of_left.masked(a), of_right.masked(b)
    if left.ndim == 2 < right.ndim:  # the batch joins the sum, where a product for each sample would be stored
        to_left = matmul(_rows(swapaxes(gradient, -1, -2), True), _rows(swapaxes(b, -1, -2)))
    else:
        to_left = matmul(gradient, swapaxes(b, -1, -2))
    if right.ndim == 2 < left.ndim:
        to_right = matmul(_rows(a, True), _rows(gradient))
    else:
        to_right = matmul(swapaxes(a, -1, -2), gradient)
    yield Flow(left, of_left.masked(to_left), rows)
    yield Flow(right, of_right.masked(to_right), columns)


def _rows(node: Node, transposed: bool = False) -> Node:
    """With all axes but the last made one."""
    flat = reshape(node, (math.prod(node.shape[:-1]), node.shape[-1]))
    return rearrange(flat, (1, 0)) if transposed else flat


def scan_flows(node: Node, values: Sequence[Node], gradient: Node, usage: Usage) -> Iterator[Flow]:
    assert isinstance(node.operation, ir.Scan)
    roles, reverse = node.operation.roles, node.operation.reverse
    operands = dict(zip(roles, node.operands, strict=True))
    given = {role: promote_to(x, x.dtype.arithmetic) for role, x in zip(roles, values, strict=True)}
    shape, resets, weights = operands["terms"].shape, given.get("resets"), given.get("weights")
    backward_resets = resets and shifted_resets(resets, reverse)
    if weights:
        usage = usage.moved(shape, {k: k - (k < -1) for k in range(-node.ndim, 0)})
    of_terms = _before_used_steps(usage, backward_resets, not reverse)
    if weights:
        gradient = expand_dims(gradient, -2)
        sums = scan(of_terms.masked(given["terms"]), given["start"], resets, reverse=reverse)
        yield Flow(operands["weights"], apply("multiply", sums, gradient), usage)
        gradient = apply("multiply", gradient, usage.masked(weights))
    if gradient.shape != shape:
        gradient = broadcast_to(gradient, shape)
    yield Flow(operands["terms"], scan(gradient, None, backward_resets, reverse=not reverse), of_terms)
    if resets:
        gradient = apply("where", apply("equal", scan(cast(resets, INT32), reverse=reverse), 0), gradient, 0.0)
    yield Flow(operands["start"], gradient, usage)


def _before_used_steps(usage: Usage, resets: Node | None, reverse: bool) -> Usage:
    """The terms that are part of a running sum which is used."""
    if not usage.varies_along(-1):
        return usage
    votes = cast(usage.flags(), INT32)
    votes = broadcast_to(votes, np.broadcast_shapes(votes.shape, resets.shape)) if resets else votes
    return usage.everywhere(usage.shape).only(saved(cast(scan(votes, None, resets, reverse=reverse), BOOL)))


def scatter_flows(node: Node, gradient: Node, usage: Usage) -> Iterator[Flow]:
    assert isinstance(node.operation, ir.Scatter)
    base, value, *places = node.operands
    subscript = indexing.Subscript(node.operation.path, tuple(places))
    window = indexing.read(gradient, subscript)
    of_value = written = usage.everywhere(window.shape)
    if not usage.is_everywhere:
        of_value = of_value.only(indexing.read(broadcast_to(usage.flags(), base.shape), subscript))
    if node.operation.accumulate:
        yield from (Flow(base, gradient, usage), Flow(value, window, of_value))
        return
    view = window
    for _ in subscript.path:
        written, view = written.beneath(view), view.operands[0]
    yield Flow(base, indexing.write(gradient, subscript, scalar(0)), usage.without(written))
    if places:  # where an index repeats, only the last value is written
        turns = reshape(indices(math.prod(value.shape)), value.shape)
        last = indexing.read(indexing.write(full(base.shape, scalar(0), INT64), subscript, turns), subscript)
        is_last = apply("equal", last, turns)
        window, of_value = apply("where", is_last, window, 0.0), of_value.only(is_last)
    yield Flow(value, window, of_value)
