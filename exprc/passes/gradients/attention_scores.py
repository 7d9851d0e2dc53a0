"""The formula of an attention's scores, and the pairs of a query and a key that its masks drop."""

import math
from collections import defaultdict
from collections.abc import Mapping

from exprc.ir.builders.elementwise import apply
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, topological
from exprc.passes.axis_names import Names
from exprc.passes.gradients.forward_values import ForwardValues
from exprc.passes.gradients.usage import Usage, union


class ScoreFormula:
    """A ScoreFormula holds the nodes that an attention kernel computes tile by tile, and never stores.

    Those are the products, such as `queries @ keys.mT`, and the elementwise nodes that lead from them to the scores.
    The other operands of those elementwise nodes, such as a mask, a scale or a bias, are the formula's *side inputs*.

    The usages that this class gives are sets of pairs of a query and a key. Their conditions read only side inputs,
    because a condition that read a product would make that be stored.
    """

    def __init__(self, scores: Node, all_pairs: Usage, forward: ForwardValues, names: Mapping[Node, Names]) -> None:
        self.nodes = _formula_nodes(scores)  # They are in topological order.
        self._scores, self._all_pairs, self._forward, self._names = scores, all_pairs, forward, names

    def unmasked_pairs(self) -> Usage:
        """Return the pairs, without those whose score is -inf whatever the products are."""
        unmasked: dict[Node, Usage] = {}
        for node in self.nodes:
            unmasked[node] = self._unmasked_at(node, unmasked)
        return unmasked.get(self._scores, self._all_pairs)

    def usages(self, scores_usage: Usage) -> dict[Node, Usage]:
        """Carry the usage of the scores back to each product and each side input."""
        received = defaultdict(list, {self._scores: [scores_usage]})
        for node in reversed(self.nodes):
            if node not in received or isinstance(node.operation, ir.Matmul):
                continue
            usage = union(received.pop(node))
            operand_usages = [usage] * len(node.operands)
            if node.operation is ir.ELEMENTWISE["where"] and node.operands[0] not in self.nodes:
                operand_usages[1:] = self._split(usage, node.operands[0])
            for operand, operand_usage in zip(node.operands, operand_usages, strict=True):
                received[operand].append(operand_usage)
        return {node: union(usages) for node, usages in received.items()}

    def _unmasked_at(self, node: Node, earlier: Mapping[Node, Usage]) -> Usage:
        """Return the pairs at which a node may be other than -inf, given the same for the formula's earlier nodes."""
        recomputed = self._forward.recomputed

        def unmasked(operand: Node) -> Usage:
            if operand in earlier:
                return earlier[operand]
            return self._all_pairs.where(apply("not_equal", recomputed(operand), -math.inf), self._names[operand])

        def unmasked_after_scaling(score: Node, scale: Node) -> Usage:
            value = recomputed(scale)
            keeps_mask = apply("logical_and", apply("greater", value, 0), apply("isfinite", value))
            return union([unmasked(score), self._all_pairs.where(apply("logical_not", keeps_mask), self._names[scale])])

        op_name = node.operation.op.name if isinstance(node.operation, ir.Elementwise) else None
        match op_name, node.operands:
            case "where", (condition, if_true, if_false) if condition not in earlier:
                true_pairs, false_pairs = self._split(self._all_pairs, condition)
                return union([true_pairs & unmasked(if_true), false_pairs & unmasked(if_false)])
            case "add", (first, second):
                return unmasked(first) & unmasked(second)
            case "multiply" | "divide", (score, scale) if scale not in earlier:
                return unmasked_after_scaling(score, scale)
            case "multiply", (scale, score) if scale not in earlier:
                return unmasked_after_scaling(score, scale)
            case "subtract", (first, _):
                return unmasked(first)
            case None, (operand,) if operand.dtype.kind == "f":  # This is a cast.
                return unmasked(operand)
        return self._all_pairs

    def _split(self, usage: Usage, condition: Node) -> tuple[Usage, Usage]:
        return usage.split_by(self._forward.recomputed(condition), self._names[condition])


def _formula_nodes(scores: Node) -> list[Node]:
    """Return the products that the scores are an elementwise function of, and the nodes from those to the scores."""
    sources = _pointwise_sources(scores)
    products = {x for x in sources if isinstance(x.operation, ir.Matmul) and x.shape[-2:] == scores.shape[-2:]}
    if scores in products:
        return [scores]
    nodes: dict[Node, None] = {}  # This is a set that keeps its order.
    for node in topological([scores], without=sources):
        for operand in node.operands:
            if operand in products:
                nodes[operand] = None
        if any(operand in nodes for operand in node.operands):
            nodes[node] = None
    return list(nodes)


def _pointwise_sources(root: Node) -> set[Node]:
    """Return the nearest nodes, from the root down, that are not elementwise ops or casts."""
    sources, seen, stack = set(), {root}, [root]
    while stack:
        node = stack.pop()
        if isinstance(node.operation, ir.Pointwise):
            stack += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
        else:
            sources.add(node)
    return sources
