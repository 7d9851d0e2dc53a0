"""The gradients of attention are `Attention` nodes too, so memory stays linear in the sequence's length.

Write P for the weights, which are the softmax of the scores, and G for the gradient of the result. With
D = (G * result).sum(-1), the gradients are

    values:  P.mT @ G
    scores:  P * (G @ values.mT - D)

The gradient of any node in the formula of the scores is linear in that of the scores, so it is P times a *factor*. The
gradient of the queries or the keys is then `(P * factor) @ matrix`, which is the "expectation" part of `Attention`.
Each such node recomputes its tiles of the scores, as FlashAttention's backward pass does.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.reductions import accumulate, extreme, matmul
from exprc.ir.builders.views import expand_dims, matrix_transpose
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, with_operands
from exprc.passes.axis_names import Names
from exprc.passes.gradients.attention_scores import ScoreFormula
from exprc.passes.gradients.contributions import Contribution, add_all
from exprc.passes.gradients.forward_values import ForwardValues, mark_saved
from exprc.passes.gradients.pointwise import pointwise_rule
from exprc.passes.gradients.usage import Usage, union

# These are the axes of the scores.
_QUERY_AXIS = -2
_KEY_AXIS = -1


def expand_attention(operation: ir.Attention, scores: Node, *others: Node) -> Node:
    """Write any part of attention but the "average" in plain operations. Their gradients store the scores."""
    if operation.part == "expectation":
        matrix, *factors = others
        weights = apply("exp", scores)
        for factor in factors:
            weights = apply("multiply", weights, factor)
        return matmul(weights, matrix)
    peak = extreme("maximum", scores, _KEY_AXIS, keepdims=False)
    weights = apply("exp", apply("subtract", scores, expand_dims(peak, _KEY_AXIS)))
    mass = accumulate("add", weights, _KEY_AXIS, keepdims=False)
    return {"peak": peak, "mass": mass, "log_mass": apply("log", mass)}[operation.part]


class _Factor(NamedTuple):
    """A node's gradient is the weights times `value`. `usage` has the pairs at which the scores depend on the node."""

    value: Node
    usage: Usage


class AttentionRule:
    """Builds the contributions of one "average", to its values and to whatever its scores are computed from."""

    def __init__(
        self,
        node: Node,
        gradient: Node,
        usage: Usage,
        forward: ForwardValues,
        active: Container[Node],
        names: Mapping[Node, Names],
    ) -> None:
        self._scores, self._values = node.operands
        self._gradient, self._forward, self._active, self._names = gradient, forward, active, names
        self._dtype = node.dtype.arithmetic

        # These two stay apart, because their sum would lose the second where scores are large, as under a mask of -1e9.
        self._peak = self._row_statistic("peak")
        self._log_mass = self._row_statistic("log_mass")
        result = usage.masked(forward.saved(node))
        self._row_dots = mark_saved(accumulate("add", apply("multiply", gradient, result), -1, keepdims=True))  # D

        # There is a pair of a query and a key for each sample of the result, even if the samples share their scores.
        pairs_shape = (*node.shape[:-1], self._scores.shape[_KEY_AXIS])
        self._all_pairs = usage.everywhere(pairs_shape)
        self._used_queries = usage.projected(pairs_shape, {axis: axis for axis in range(-node.ndim, _KEY_AXIS)})
        if usage.varies_along(-1):
            _, self._used_columns = usage.through_matmul(node, 1)
        else:
            self._used_columns = usage.everywhere(self._values.shape)
        self._formula = ScoreFormula(self._scores, self._all_pairs, forward, names)

    def contributions(self) -> Iterator[Contribution]:
        used_pairs = self._used_queries & self._formula.unmasked_pairs()
        if self._values in self._active:
            log_weights = self._log_weights(self._recompute_formula())
            gradient = self._expectation(matrix_transpose(log_weights), self._gradient)
            used_keys = _usage_of_matrix(self._values, used_pairs, {_KEY_AXIS: -2})
            yield Contribution(self._values, gradient, used_keys & self._used_columns)
        if self._scores not in self._active:
            return
        usages = self._formula.usages(used_pairs)
        for target in self._factors(self._recompute_formula()):
            if target in self._formula.nodes:
                yield from self._contributions_of_product(target, usages[target])
            else:
                yield Contribution(target, self._gradient_of_side_input(target), usages[target])

    def _contributions_of_product(self, product: Node, usage: Usage) -> Iterator[Contribution]:
        """Yield the contributions to the operands of one of the formula's products, which are queries and keys."""
        queries, keys = product.operands  # The keys are the columns of theirs.
        if queries in self._active:
            gradient = self._sum_over_keys(product, matrix_transpose(self._forward.saved(keys)))
            yield Contribution(queries, gradient, _usage_of_matrix(queries, usage, {_QUERY_AXIS: -2}))
        if keys in self._active:
            gradient = matrix_transpose(self._sum_over_queries(product, self._forward.saved(queries)))
            yield Contribution(keys, gradient, _usage_of_matrix(keys, usage, {_KEY_AXIS: -1}))

    def _gradient_of_side_input(self, target: Node) -> Node:
        """Return the gradient of a scale or a bias. If keys or queries share it, a product with ones sums over them."""
        query_count, key_count = (1, 1, *target.shape)[-2:]
        if key_count == 1:
            return self._sum_over_keys(target, self._column_of_ones(_KEY_AXIS))
        if query_count == 1:
            return matrix_transpose(self._sum_over_queries(target, self._column_of_ones(_QUERY_AXIS)))
        log_weights, factor = self._log_weights_and_factor(target)
        weighted = apply("multiply", apply("exp", log_weights), factor)
        return apply("where", apply("equal", log_weights, -math.inf), 0.0, weighted)

    def _sum_over_keys(self, target: Node, matrix: Node) -> Node:
        """Return the target's gradient times a matrix that has a row for each key."""
        log_weights, factor = self._log_weights_and_factor(target)
        return self._expectation(log_weights, matrix, factor)

    def _sum_over_queries(self, target: Node, matrix: Node) -> Node:
        """Return the transpose of the target's gradient times a matrix that has a row for each query."""
        log_weights, factor = self._log_weights_and_factor(target)
        return self._expectation(matrix_transpose(log_weights), matrix, matrix_transpose(factor))

    def _log_weights_and_factor(self, target: Node) -> tuple[Node, Node]:
        """Return the two halves of the target's gradient. A pair that does not reach it is masked, NaNs and all."""
        value_of = self._recompute_formula()
        factor = self._factors(value_of)[target]
        return factor.usage.masked(self._log_weights(value_of), -math.inf), factor.value

    def _recompute_formula(self) -> Callable[[Node], Node]:
        """Copy the formula of the scores, and return a function that gives the value of its nodes and side inputs.

        Each `Attention` node needs a copy of its own, because a product that two of them shared would be stored.
        """
        copies: dict[Node, Node] = {}

        def value_of(node: Node) -> Node:
            return copies[node] if node in copies else self._forward.recomputed(node)

        for node in self._formula.nodes:
            if isinstance(node.operation, ir.Matmul):
                left, right = map(self._forward.saved, node.operands)
                copies[node] = promote_to(self._unshared_product(left, right), node.dtype)
            else:
                copies[node] = with_operands(node, tuple(map(value_of, node.operands)))
        return value_of

    def _log_weights(self, value_of: Callable[[Node], Node]) -> Node:
        """Return the logarithm of P, with -inf for the queries that are dropped."""
        # A product may round differently here than it did for the peak, so the difference may be above 0.
        shifted = apply("minimum", 0.0, apply("subtract", value_of(self._scores), self._peak))
        log_weights = promote_to(apply("subtract", shifted, self._log_mass), self._dtype)
        return self._used_queries.masked(log_weights, -math.inf)

    def _factors(self, value_of: Callable[[Node], Node]) -> dict[Node, _Factor]:
        """Return the factor of each active product and side input, by a reverse sweep over the formula."""
        values = self._used_columns.masked(self._forward.saved(self._values))
        weights_gradient = self._unshared_product(self._gradient, matrix_transpose(values))
        terms = defaultdict(list, {self._scores: [apply("subtract", weights_gradient, self._row_dots)]})
        usages = defaultdict(list, {self._scores: [self._all_pairs]})
        for node in reversed(self._formula.nodes):
            if node not in terms or isinstance(node.operation, ir.Matmul):
                continue
            factor, usage = add_all(terms.pop(node)), union(usages[node])
            for operand, term, operand_usage in pointwise_rule(node, factor, usage, value_of, self._names):
                if term is not None and operand in self._active:
                    terms[operand].append(promote_to(term, self._dtype))
                    usages[operand].append(operand_usage)
        return {node: _Factor(add_all(terms[node]), union(usages[node])) for node in terms}

    def _unshared_product(self, left: Node, right: Node) -> Node:
        """Return `left @ right`, with a mark that keeps it from being merged with an equal product."""
        return make(ir.Matmul(), mark_saved(promote_to(left, self._dtype)), promote_to(right, self._dtype))

    def _expectation(self, log_weights: Node, matrix: Node, *factor: Node) -> Node:
        return make(ir.Attention("expectation"), log_weights, promote_to(matrix, self._dtype), *factor)

    def _row_statistic(self, part: str) -> Node:
        return expand_dims(mark_saved(make(ir.Attention(part), self._scores)), _KEY_AXIS)

    def _column_of_ones(self, scores_axis: int) -> Node:
        return full((self._scores.shape[scores_axis], 1), scalar(1), self._dtype)


def _usage_of_matrix(matrix: Node, pairs: Usage, shared_axis: dict[int, int]) -> Usage:
    """Return the usage of the queries, the keys or the values, with the batch axes of the pairs.

    `shared_axis` maps the pairs' axis of queries or of keys to the same axis of the matrix.
    """
    batch_axes = {axis: axis for axis in range(-len(pairs.shape), -2)}
    return pairs.projected((*pairs.shape[:-2], *matrix.shape[-2:]), batch_axes | shared_axis)
