"""Recognises `softmax(scores) @ values`, written out with max, exp, sum and divide, where the scores hold a product."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from exprc.ir.builders.elementwise import promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological, use_counts, with_operands


class _Softmax(NamedTuple):
    scores: Node
    peak: Node
    shifted: Node
    weights: Node
    mass: Node


def recognise_attention(roots: Sequence[Node]) -> list[Node]:
    """Needs a simplified graph. Other readers of such a softmax's maximum or sum get them from the same fold."""
    order = topological(roots)
    uses = use_counts(order, roots)
    folds: dict[Node, tuple[str, tuple[Node, ...]]] = {}
    for node in order:
        softmax, product, between = _match(node)
        if softmax and all(uses[each] == 1 for each in between) and not _objection(softmax, uses):
            folds[node] = "average", (softmax.scores, product.operands[1])
            folds |= {softmax.peak: ("peak", (softmax.scores,)), softmax.mass: ("mass", (softmax.scores,))}
    if not folds:
        return list(roots)
    new: dict[Node, Node] = {}
    for node in order:
        if node in folds:
            part, operands = folds[node]
            new[node] = promote_to(make(ir.Attention(part), *map(new.__getitem__, operands)), node.dtype)
        else:
            new[node] = with_operands(node, tuple([new[operand] for operand in node.operands]))
    return [new[root] for root in roots]


def why_not_folded(node: Node, uses: Mapping[Node, int]) -> str | None:
    """For a stored node that looks like a softmax of a product."""
    weights = next((x for x in _pointwise_sources(node, through_views=True) if _is(x, "exp")), None)
    if not (weights and _reaches_product(weights, through_views=True) and _has_row_sum(node)):
        return None
    node = _uncast(node)
    if not (_is(node, "divide") and (softmax := _softmax(*node.operands))):
        return "it is not exp(x - x.max(-1, keepdims=True)) over its sum along the last axis"
    return _objection(softmax, uses) or "the weights are not the left operand of just one product"


def _has_row_sum(node: Node) -> bool:
    return any(isinstance(x.operation, ir.Reduce) for x in _pointwise_sources(node, through_views=True))


def _match(node: Node) -> tuple[_Softmax | None, Node, list[Node]]:
    """The division may come before the product or after it. Also gives the nodes that nothing else may read."""
    if isinstance(node.operation, ir.Matmul) and _is(quotient := _uncast(node.operands[0]), "divide"):
        return _softmax(*quotient.operands), node, [node.operands[0], quotient]
    if _is(node, "divide") and isinstance((product := _uncast(node.operands[0])).operation, ir.Matmul):
        softmax = _softmax(product.operands[0], node.operands[1])
        return (
            softmax if node.dtype.arithmetic is product.dtype.arithmetic else None,
            product,
            [node.operands[0], product],
        )
    return None, node, []


def _softmax(numerator: Node, denominator: Node) -> _Softmax | None:
    weights, mass = _uncast(numerator), _row_reduction(denominator, "add")
    if not (mass and _uncast(mass.operands[0]) is weights and _is(weights, "exp") and weights.ndim >= 2):
        return None
    if not _is(shifted := weights.operands[0], "subtract"):
        return None
    scores, peak = shifted.operands[0], _row_reduction(shifted.operands[1], "maximum")
    if not (peak and peak.operands[0] is scores and scores.dtype.arithmetic is weights.dtype.arithmetic):
        return None
    return _Softmax(scores, peak, shifted, weights, mass)


def _objection(softmax: _Softmax, uses: Mapping[Node, int]) -> str | None:
    if (uses[softmax.scores], uses[softmax.shifted], uses[softmax.weights]) != (2, 1, 2):
        return "its scores or weights are needed elsewhere too"
    if not _reaches_product(softmax.scores, through_views=False):
        return "its scores are not an elementwise function of a matrix product"
    return None


def _pointwise_sources(node: Node, through_views: bool) -> Iterator[Node]:
    seen, queue = {node}, [node]
    for top in queue:
        yield top
        if isinstance(top.operation, ir.Pointwise) or (through_views and isinstance(top.operation, ir.View)):
            queue += [operand for operand in top.operands if operand not in seen]
            seen.update(top.operands)


def _reaches_product(node: Node, through_views: bool) -> bool:
    return any(isinstance(x.operation, ir.Matmul) for x in _pointwise_sources(node, through_views))


def _row_reduction(node: Node, op: str) -> Node | None:
    """The reduction along the last axis that `node` is, with that axis kept."""
    node = _uncast(node.operands[0] if node.operation == ir.Mark("constant") else node)
    if node.operation != ir.Rearrange((*range(node.ndim - 1), None)):
        return None
    (reduced,) = node.operands
    operation = reduced.operation
    is_wanted = isinstance(operation, ir.Reduce) and (operation.op.name, operation.axes) == (op, (node.ndim - 1,))
    return reduced if is_wanted and reduced.ndim == node.ndim - 1 else None


def _is(node: Node, op: str) -> bool:
    return node.operation is ir.ELEMENTWISE[op]


def _uncast(node: Node) -> Node:
    """Without the promotions that change no value."""
    while node.operation == ir.Cast(node.dtype, False) and node.operands[0].dtype.arithmetic is node.dtype.arithmetic:
        (node,) = node.operands
    return node
