"""The gradients of attention, as more folds. Each computes its tile of scores again, so memory stays linear.

With P the weights and D the sum of the result times its gradient, the scores' gradient is
P · (gradient @ values.mT - D). What reaches any value inside the scores is linear in that, and so is P times a factor.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.reductions import accumulate, extreme, matmul
from exprc.ir.builders.views import expand_dims, swapaxes
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological, with_operands
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.axis_names import Names
from exprc.passes.gradients.pointwise import pointwise_flows
from exprc.passes.gradients.saving import Forward, saved
from exprc.passes.gradients.shares import Flow, added
from exprc.passes.gradients.usage import Usage, union


def _transposed(node: Node) -> Node:
    return swapaxes(node, -1, -2)


def written_out(fold: ir.Attention, scores: Node, *others: Node) -> Node:
    """In plain operations, for the parts whose gradients store the scores."""
    if fold.part == "expectation":
        weights = apply("exp", scores)
        for factor in others[1:]:
            weights = apply("multiply", weights, factor)
        return matmul(weights, others[0])
    peak = extreme("maximum", scores, -1, False)
    mass = accumulate("add", apply("exp", apply("subtract", scores, expand_dims(peak, -1))), -1, False)
    return {"peak": peak, "mass": mass, "log_mass": apply("log", mass)}[fold.part]


class Attention:
    def __init__(
        self,
        node: Node,
        gradient: Node,
        usage: Usage,
        forward: Forward,
        active: Container[Node],
        names: Mapping[Node, Names],
    ) -> None:
        (self.scores, self.values), self.forward, self.active, self.names = node.operands, forward, active, names
        self.dtype, self.gradient = node.dtype.arithmetic, gradient
        # Apart, because their sum would lose the second where scores are large, as under a mask of -1e9.
        self.peak, self.log_mass = (
            expand_dims(saved(make(ir.Attention(x), self.scores)), -1) for x in ("peak", "log_mass")
        )
        result = usage.masked(forward.stored(node))
        self.expected = saved(accumulate("add", apply("multiply", gradient, result), -1, True))
        self.tile = self._tile()
        pairs = (*node.shape[:-1], self.scores.shape[-1])
        self.queries = usage.moved(pairs, {k: k for k in range(-node.ndim, -1)})
        self.everywhere = usage.everywhere(pairs)
        is_by_column = usage.varies_along(-1)
        self.columns = usage.lines(self.values.shape, -2)[1] if is_by_column else usage.everywhere(self.values.shape)

    def _tile(self) -> list[Node]:
        """The scores' products, and the elementwise nodes from there on."""
        edges, seen, stack = set(), {self.scores}, [self.scores]
        while stack:
            if not isinstance((top := stack.pop()).operation, ir.Pointwise):
                edges.add(top)
                continue
            stack += [operand for operand in top.operands if operand not in seen]
            seen.update(top.operands)
        products = [x for x in edges if isinstance(x.operation, ir.Matmul) and x.shape[-2:] == self.scores.shape[-2:]]
        tile: dict[Node, None] = {}
        for node in topological([self.scores], without=edges):
            tile |= dict.fromkeys([x for x in node.operands if x in products])
            if any(operand in tile for operand in node.operands):
                tile[node] = None
        return list(tile) or [x for x in products if x is self.scores]

    def _product(self, left: Node, right: Node) -> Node:
        """One that no other fold shares, which would make it be stored."""
        return make(ir.Matmul(), saved(promote_to(left, self.dtype)), promote_to(right, self.dtype))

    def _again(self) -> tuple[Node, dict[Node, tuple[Node, Usage]]]:
        """The logarithms of the weights; and for each product and each node that the tile reads, the factor, with
        the pairs of a query and a key where the tile does not drop it."""
        copies: dict[Node, Node] = {}

        def value(node: Node) -> Node:
            return copies.get(node) or self.forward.again(node)

        for node in self.tile:
            if isinstance(node.operation, ir.Matmul):
                copies[node] = promote_to(self._product(*map(self.forward.stored, node.operands)), node.dtype)
            else:
                copies[node] = with_operands(node, tuple(map(value, node.operands)))
        spread = self._product(self.gradient, _transposed(self.columns.masked(self.forward.stored(self.values))))
        factors = defaultdict(list, {self.scores: [apply("subtract", spread, self.expected)]})
        usages = defaultdict(list, {self.scores: [self.everywhere]})
        for node in reversed(self.tile):
            if node in factors and not isinstance(node.operation, ir.Matmul):
                usage, values = union(usages[node]), [*map(value, (node, *node.operands))]
                for flow in pointwise_flows(node, added(factors.pop(node)), usage, values, self.names):
                    if flow.gradient is not None and flow.operand in self.active:
                        factors[flow.operand].append(promote_to(flow.gradient, self.dtype))
                        usages[flow.operand].append(flow.usage)
        # A product may round otherwise here than it did for the peak.
        shifted = apply("minimum", 0.0, apply("subtract", value(self.scores), self.peak))
        logarithms = self.queries.masked(promote_to(apply("subtract", shifted, self.log_mass), self.dtype), -math.inf)
        return logarithms, {node: (added(terms), union(usages[node])) for node, terms in factors.items()}

    def _weights(self, target: Node | None) -> list[Node]:
        """The logarithms, and the target's factor. A pair that does not reach it is hidden, NaNs and all."""
        logarithms, factors = self._again()
        if target is None:
            return [logarithms]
        factor, usage = factors[target]
        return [usage.masked(logarithms, -math.inf), factor]

    def _fold(self, target: Node | None, values: Node, over_queries: bool) -> Node:
        tiles = self._weights(target)
        first, *factor = map(_transposed, tiles) if over_queries else tiles
        return make(ir.Attention("expectation"), first, promote_to(values, self.dtype), *factor)

    def _unmasked(self) -> Usage:
        """The pairs whose score is not -inf whatever the products are. It holds no product, which would be stored."""
        found: dict[Node, Usage] = {}

        def of(node: Node) -> Usage:
            return found[node] if node in found else where(apply("not_equal", again(node), -math.inf), node)

        def where(holds: Node, like: Node) -> Usage:
            return self.everywhere.only(holds, self.names[like])

        def scaled(score: Node, scale: Node) -> Usage:
            is_usual = apply("logical_and", apply("greater", again(scale), 0), apply("isfinite", again(scale)))
            return union([of(score), where(apply("logical_not", is_usual), scale)])

        again = self.forward.again
        for node in self.tile:
            op = node.operation.op.name if isinstance(node.operation, ir.Elementwise) else None
            match op, node.operands:
                case "where", (holds, first, second) if holds not in found:
                    chosen, other = self.everywhere.branches(again(holds), self.names[holds])
                    found[node] = union([chosen & of(first), other & of(second)])
                case "add", (first, second):
                    found[node] = of(first) & of(second)
                case "multiply" | "divide", (score, scale) if scale not in found:
                    found[node] = scaled(score, scale)
                case "multiply", (scale, score) if scale not in found:
                    found[node] = scaled(score, scale)
                case "subtract", (first, _):
                    found[node] = of(first)
                case None, (operand,) if operand.dtype.kind == "f":
                    found[node] = of(operand)
                case _:
                    found[node] = self.everywhere
        return found.get(self.scores, self.everywhere)

    def _usages(self, pairs: Usage) -> dict[Node, Usage]:
        """From that of the scores, for each product and each node that the tile reads. These hold no product either."""
        found = defaultdict(list, {self.scores: [pairs]})
        for node in reversed(self.tile):
            if node in found and not isinstance(node.operation, ir.Matmul):
                usage, first = union(found.pop(node)), node.operands[0]
                usages = [usage] * len(node.operands)
                if node.operation is ir.ELEMENTWISE["where"] and first not in self.tile:
                    usages[1:] = usage.branches(self.forward.again(first), self.names[first])
                for operand, each in zip(node.operands, usages, strict=True):
                    found[operand].append(each)
        return {node: union(usages) for node, usages in found.items()}

    def flows(self) -> Iterator[Flow]:
        pairs = self.queries & self._unmasked()

        def along(usage: Usage, axis: int, shape: Shape, place: int) -> Usage:
            """For an array with the pairs' `axis` at `place`."""
            batch = {k: k for k in range(-len(usage.shape), -2)}
            return usage.moved((*usage.shape[:-2], *shape[-2:]), batch | {axis: place})

        if self.values in self.active:
            to_values = self._fold(None, self.gradient, over_queries=True)
            yield Flow(self.values, to_values, along(pairs, -1, self.values.shape, -2) & self.columns)
        usages, stored = self._usages(pairs), self.forward.stored
        for target in self._again()[1] if self.scores in self.active else ():
            rows, keys = (1, 1, *target.shape)[-2:]
            if target in self.tile:
                left, right = target.operands
                if left in self.active:
                    to_left = self._fold(target, _transposed(stored(right)), over_queries=False)
                    yield Flow(left, to_left, along(usages[target], -2, left.shape, -2))
                if right in self.active:
                    to_right = _transposed(self._fold(target, stored(left), over_queries=True))
                    yield Flow(right, to_right, along(usages[target], -1, right.shape, -1))
            elif 1 in (rows, keys):
                ones = full((self.scores.shape[-1 if keys == 1 else -2], 1), scalar(1), self.dtype)
                sums = self._fold(target, ones, over_queries=keys != 1)
                yield Flow(target, sums if keys == 1 else _transposed(sums), usages[target])
            else:
                logarithms, factor = self._weights(target)
                weighted = apply("multiply", apply("exp", logarithms), factor)
                yield Flow(target, apply("where", apply("equal", logarithms, -math.inf), 0.0, weighted), usages[target])
