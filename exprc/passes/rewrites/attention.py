"""Recognises `softmax(scores) @ values`, written out with max, exp, sum and divide, where the scores hold a product.

It becomes an `Attention` node, whose kernel stores neither the scores nor the weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from exprc.ir.builders.elementwise import promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.nodes import Node, make, rewrite, topological, use_counts, with_operands


class _Softmax(NamedTuple):
    """These are the nodes of `weights / mass`."""

    scores: Node
    peak: Node  # scores.max(-1)
    shifted: Node  # scores - peak
    weights: Node  # exp(shifted)
    mass: Node  # weights.sum(-1)


class _Match(NamedTuple):
    softmax: _Softmax
    values: Node
    between: tuple[Node, ...]  # These link the division and the product, and nothing else may read them.


def recognise_attention(roots: Sequence[Node]) -> list[Node]:
    """Replace each such product with an `Attention` node. The graph must be simplified.

    Other readers of the softmax's maximum or sum get those from `Attention` nodes too, and so from the same kernel.
    """
    order = topological(roots)
    uses = use_counts(order, roots)
    replacements: dict[Node, tuple[ir.Attention, tuple[Node, ...]]] = {}  # Each has its operands in the old graph.
    for node in order:
        found = _match(node)
        if found and all(uses[link] == 1 for link in found.between) and not _objection(found.softmax, uses):
            scores = found.softmax.scores
            replacements[node] = ir.Attention("average"), (scores, found.values)
            replacements[found.softmax.peak] = ir.Attention("peak"), (scores,)
            replacements[found.softmax.mass] = ir.Attention("mass"), (scores,)
    if not replacements:
        return list(roots)
    new: dict[Node, Node] = {}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node in replacements:
            operation, sources = replacements[node]
            new[node] = promote_to(make(operation, *[new[source] for source in sources]), node.dtype)
        else:
            new[node] = with_operands(node, operands)
        return new[node]

    return rewrite(roots, replace)


def why_not_attention(node: Node, uses: Mapping[Node, int]) -> str | None:
    """Say why a stored node that looks like a softmax of a product was not recognised, or return None for any other."""
    sources = list(_pointwise_sources(node, through_views=True))
    weights = next((source for source in sources if source.operation is ir.ELEMENTWISE["exp"]), None)
    has_reduction = any(isinstance(source.operation, ir.Reduce) for source in sources)
    if not (weights and has_reduction and _reaches_product(weights, through_views=True)):
        return None
    match _uncast(node):
        case Node(ir.Elementwise(Op("divide")), [numerator, denominator]):
            if softmax := _softmax(numerator, denominator):
                return _objection(softmax, uses) or "the weights are not the left operand of just one product"
    return "it is not exp(x - x.max(-1, keepdims=True)) over its sum along the last axis"


def _match(node: Node) -> _Match | None:
    """Match `(weights / mass) @ values` or `(weights @ values) / mass`, with any promotions between the two steps."""
    if not (isinstance(node.operation, ir.Matmul) or node.operation is ir.ELEMENTWISE["divide"]):
        return None
    left, right = node.operands
    inner = _uncast(left)
    match node.operation, inner:
        case ir.Matmul(), Node(ir.Elementwise(Op("divide")), [weights, mass]):
            softmax, values = _softmax(weights, mass), right
        case ir.Elementwise(), Node(ir.Matmul(), [weights, values]) if node.dtype.arithmetic is inner.dtype.arithmetic:
            softmax = _softmax(weights, right)
        case _:
            return None
    return _Match(softmax, values, (left, inner)) if softmax else None


def _softmax(numerator: Node, denominator: Node) -> _Softmax | None:
    """Match `exp(scores - scores.max(-1, keepdims=True))` over its own sum along the last axis."""
    weights, mass = _uncast(numerator), _row_reduction(denominator, "add")
    if not (mass and _uncast(mass.operands[0]) is weights and weights.ndim >= 2):
        return None
    match weights:
        case Node(ir.Elementwise(Op("exp")), [Node(ir.Elementwise(Op("subtract")), [scores, shift]) as shifted]):
            peak = _row_reduction(shift, "maximum")
            if peak and peak.operands[0] is scores and scores.dtype.arithmetic is weights.dtype.arithmetic:
                return _Softmax(scores, peak, shifted, weights, mass)
    return None


def _row_reduction(node: Node, op: str) -> Node | None:
    """If the node is a reduction by `op` along the last axis, with that axis kept, return the `Reduce` in it."""
    node = _uncast(node.operands[0] if node.operation == ir.Mark("constant") else node)
    last = node.ndim - 1
    match node:
        case Node(ir.Rearrange(axes), [Node(ir.Reduce(Op(name), [axis])) as reduced]):
            if name == op and axis == reduced.ndim == last and axes == (*range(last), None):
                return reduced
    return None


def _objection(softmax: _Softmax, uses: Mapping[Node, int]) -> str | None:
    """Say why this softmax cannot be part of an attention kernel, or return None if it can."""
    if (uses[softmax.scores], uses[softmax.shifted], uses[softmax.weights]) != (2, 1, 2):
        return "its scores or weights are needed elsewhere too"
    if not _reaches_product(softmax.scores, through_views=False):
        return "its scores are not an elementwise function of a matrix product"
    if any(source.dtype.is_complex for source in _pointwise_sources(softmax.scores, through_views=True)):
        return "its scores are made of complex numbers"
    return None


def _pointwise_sources(node: Node, through_views: bool) -> Iterator[Node]:
    """Yield the node and all that it reads through elementwise ops and casts, the nearest first."""
    seen, queue = {node}, [node]
    for source in queue:
        yield source
        if isinstance(source.operation, ir.Pointwise) or (through_views and isinstance(source.operation, ir.View)):
            queue += [operand for operand in source.operands if operand not in seen]
            seen.update(source.operands)


def _reaches_product(node: Node, through_views: bool) -> bool:
    return any(isinstance(source.operation, ir.Matmul) for source in _pointwise_sources(node, through_views))


def _uncast(node: Node) -> Node:
    """Look through the promotions that change no value."""
    while node.operation == ir.Cast(node.dtype, False) and node.operands[0].dtype.arithmetic is node.dtype.arithmetic:
        (node,) = node.operands
    return node
