"""The gradients of attention, as more folds. Each computes its tile of scores again, so memory stays linear.

With P the weights and D the sum of the result times its gradient, the scores' gradient is
P · (gradient @ values.mT - D). What reaches any value inside the scores is linear in that, and so is P times a factor.
"""

from collections import defaultdict
from collections.abc import Container, Iterator

from exprc.ir import operations as ir
from exprc.ir.build.elementwise import apply, parameter, promote_to
from exprc.ir.build.makers import full
from exprc.ir.build.reductions import accumulate, extreme, matmul
from exprc.ir.build.views import expand_dims, swapaxes
from exprc.ir.nodes import Node, make, topological, with_operands
from exprc.passes.gradients.pointwise import pointwise_gradients
from exprc.passes.gradients.saving import Forward, saved
from exprc.passes.gradients.shares import added


def _transposed(node: Node) -> Node:
    return swapaxes(node, -1, -2)


def written_out(fold: ir.Fold, scores: Node, *others: Node) -> Node:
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
    def __init__(self, node: Node, gradient: Node, forward: Forward, active: Container[Node]) -> None:
        (self.scores, self.values), self.forward, self.active = node.operands, forward, active
        self.dtype, self.gradient = node.dtype.arithmetic, gradient
        # Apart, because their sum would lose the second where scores are large, as under a mask of -1e9.
        self.peak, self.log_mass = (expand_dims(saved(make(ir.Fold(x), self.scores)), -1) for x in ("peak", "log_mass"))
        self.expected = saved(accumulate("add", apply("multiply", gradient, forward.stored(node)), -1, True))
        self.tile = self._tile()

    def _tile(self) -> list[Node]:
        """The scores' products, and the elementwise nodes from there on."""
        edges, seen, stack = set(), {self.scores}, [self.scores]
        while stack:
            if not isinstance((top := stack.pop()).operation, ir.Pointwise):
                edges.add(top)
                continue
            stack += [operand for operand in top.operands if operand not in seen]
            seen.update(top.operands)
        products = [x for x in edges if isinstance(x.operation, ir.Contract) and x.shape[-2:] == self.scores.shape[-2:]]
        tile: dict[Node, None] = {}
        for node in topological([self.scores], without=edges):
            tile |= dict.fromkeys([x for x in node.operands if x in products])
            if any(operand in tile for operand in node.operands):
                tile[node] = None
        return list(tile) or [x for x in products if x is self.scores]

    def _product(self, left: Node, right: Node) -> Node:
        """One that no other fold shares, which would make it be stored."""
        return make(ir.Contract(), saved(promote_to(left, self.dtype)), promote_to(right, self.dtype))

    def _again(self) -> tuple[Node, dict[Node, Node]]:
        """The logarithms of the weights, and the factor for each product and for each node that the tile reads."""
        copies: dict[Node, Node] = {}

        def value(node: Node) -> Node:
            return copies.get(node) or self.forward.again(node)

        for node in self.tile:
            if isinstance(node.operation, ir.Contract):
                copies[node] = promote_to(self._product(*map(self.forward.stored, node.operands)), node.dtype)
            else:
                copies[node] = with_operands(node, tuple(map(value, node.operands)))
        spread = self._product(self.gradient, _transposed(self.forward.stored(self.values)))
        factors = defaultdict(list, {self.scores: [apply("subtract", spread, self.expected)]})
        for node in reversed(self.tile):
            if node in factors and not isinstance(node.operation, ir.Contract):
                found = pointwise_gradients(node, added(factors.pop(node)), copies[node], [*map(value, node.operands)])
                for operand, factor in zip(node.operands, found, strict=True):
                    if factor is not None and operand in self.active:
                        factors[operand].append(promote_to(factor, self.dtype))
        # A product may round otherwise here than it did for the peak.
        shifted = apply("minimum", 0.0, apply("subtract", value(self.scores), self.peak))
        logarithms = promote_to(apply("subtract", shifted, self.log_mass), self.dtype)
        return logarithms, {node: added(terms) for node, terms in factors.items()}

    def _fold(self, target: Node | None, values: Node, over_queries: bool) -> Node:
        logarithms, factors = self._again()
        tiles = [logarithms, *([] if target is None else [factors[target]])]
        first, *factor = map(_transposed, tiles) if over_queries else tiles
        return make(ir.Fold("expectation"), first, promote_to(values, self.dtype), *factor)

    def shares(self) -> Iterator[tuple[Node, Node]]:
        """Each node with a gradient, which may still be broadcast."""
        if self.values in self.active:
            yield self.values, self._fold(None, self.gradient, over_queries=True)
        for target in self._again()[1] if self.scores in self.active else ():
            rows, keys = (1, 1, *target.shape)[-2:]
            if target in self.tile:
                left, right = target.operands
                if left in self.active:
                    yield left, self._fold(target, _transposed(self.forward.stored(right)), over_queries=False)
                if right in self.active:
                    yield right, _transposed(self._fold(target, self.forward.stored(left), over_queries=True))
            elif 1 in (rows, keys):
                ones = full((self.scores.shape[-1 if keys == 1 else -2], 1), parameter(1), self.dtype)
                sums = self._fold(target, ones, over_queries=keys != 1)
                yield target, sums if keys == 1 else _transposed(sums)
            else:
                logarithms, factors = self._again()
                masked = apply("equal", logarithms, float("-inf"))
                yield target, apply("where", masked, 0.0, apply("multiply", apply("exp", logarithms), factors[target]))
