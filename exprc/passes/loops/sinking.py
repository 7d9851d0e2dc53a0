"""Computes after a loop the products that its next trip does not wait for, as one product for all trips.

There are two kinds. One leads only to a stacked value, as `h @ w` does where it is a trip's output. The other is a term
of a *total*, which is a carry that the trips only add to, as a weight's gradient is. The loop then stacks
the factors.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from exprc.ir.builders.control_flow import may_fail, outputs_of
from exprc.ir.builders.elementwise import cast, promote_to
from exprc.ir.builders.reductions import accumulate
from exprc.ir.builders.views import matrix_transpose, rearrange, reshape
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, dependents, substituted
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.nodes import Node, make, topological, use_counts, with_operands
from exprc.passes.loops.counted import CountedLoop, rewrite_counted_loops, size, without_views

SMALL_TOTAL = 1 << 11  # A total of so many elements stays in the cache from trip to trip.


def sink_products(roots: Sequence[Node], by_size: bool) -> list[Node]:
    """Move each such product out of its loop, with what follows it. The graph must be simplified, and stays so.

    A total's other terms, such as a bias's gradient, go too where all that they read is stacked anyway.
    """
    return rewrite_counted_loops(roots, _sink, by_size)


class _Addition(NamedTuple):
    """An Addition is one step from a total to its next value. `node` adds its other operand to the one at `place`."""

    node: Node
    place: int

    @property
    def term(self) -> Node:
        return self.node.operands[1 - self.place]

    def of(self, total: Node, term: Node) -> Node:
        if (
            total.operation == ir.Mark("zero")
            and term.type == total.type
            and isinstance(self.node.operation, ir.Elementwise)
        ):
            return term
        return with_operands(self.node, (term, total) if self.place else (total, term))


def _sink(loop: CountedLoop) -> list[Node] | None:
    operation = loop.operation
    may_end_early = operation.interruptible or (operation.resumable and any(map(may_fail, operation.body.nodes)))
    return None if may_end_early else _Sinker(loop).outputs()


class _Sinker:
    """A Sinker splits one loop's body into what stays and what is *late*, which is computed after the loop."""

    def __init__(self, loop: CountedLoop) -> None:
        self.loop, self.order = loop, loop.operation.body.nodes
        self.varying, self.free = loop.varying(self.order), loop.without_carries(self.order)
        self.following = dict(zip(loop.initial, loop.results, strict=False))
        self.stacked = loop.results[len(loop.initial) :]
        uses = use_counts(self.order, loop.results)
        self.totals = {x: found for x in loop.initial if (found := _additions(x, self.following[x], uses))}
        self.terms = [addition.term for additions in self.totals.values() for addition in additions]
        self.summed_products = set(filter(self._is_worth_summing, map(_core, self.terms)))

    def outputs(self) -> list[Node] | None:
        """Return what stands for each output of the loop, or None if nothing can leave it."""
        late = self._late_nodes()
        read = [without_views(x) for node in self.order if node in late for x in node.operands if x not in late]
        links = [node for node in dict.fromkeys(read) if node not in self.free]
        products = [node for node in late - self.summed_products if isinstance(node.operation, ir.Matmul)]
        if not (late and self.loop.has_room_for(links) and self.loop.has_room_for(products)):
            return None
        at_hand = {*links, *(value for value in self.stacked if not value.dtype.is_narrow)}
        sums = [term for term in self.terms if _is_sum(_core(term))]
        summed = {term: value for term in sums if (value := without_views(_core(term).operands[0])) in at_hand}
        links += [value for term, value in summed.items() if term not in late and value not in (*links, *late)]
        late.update(summed)

        # Storing a narrow float would round it, which the trip does not.
        wide = {link: promote_to(link, link.dtype.arithmetic) for link in links}
        rows = list(dict.fromkeys([*(value for value in self.stacked if value not in late), *wide.values()]))
        trips, *outputs = self._loop_without(late, rows)
        last = dict(zip(self.following, outputs, strict=False))
        arrays = dict(zip(rows, outputs[len(last) :], strict=True))
        stacks = {link: promote_to(arrays[wide[link]], link.dtype) for link in links}

        late_rows = [value for value in self.stacked if value in late]
        for value, array in zip(late_rows, self.loop.lifted(late_rows, stacks), strict=True):
            arrays[value] = cast(array, value.dtype)
        for carry, additions in self.totals.items():
            if all(addition.term in late for addition in additions):
                last[carry] = self.loop.initial[carry]
            for addition in additions:
                if addition.term in late:
                    last[carry] = addition.of(last[carry], self._sum_over_trips(addition.term, stacks))
        return [trips, *last.values(), *(arrays[value] for value in self.stacked)]

    def _is_worth_summing(self, node: Node) -> bool:
        """Return whether a node is a product so shallow that adding it up costs more than stacking its factors."""
        if not (isinstance(node.operation, ir.Matmul) and self.varying.issuperset(node.operands)):
            return False
        left, right = node.operands
        if left.shape[:-2] != right.shape[:-2]:
            return False
        are_stacked = all(x in self.free or x in self.stacked for x in map(without_views, node.operands))
        return are_stacked or not self.loop.by_size or max(size(left) + size(right), SMALL_TOTAL) < size(node)

    def _late_nodes(self) -> set[Node]:
        """Return the products to move and all that reads them, leaving out any that the loop itself needs."""
        products = [node for node in self.order if self.loop.gains_from_trips(node, self.varying)]
        steps = {addition.node for additions in self.totals.values() for addition in additions}
        late = dependents(self.order, [*products, *self.summed_products]) - steps
        needed = [value for carry, value in self.following.items() if carry not in self.totals]
        needed += [node for node in late if not self.loop.can_move(node, self.varying)]
        staying = set(topological(needed))
        seeds = [node for node in (*products, *self.summed_products) if node not in staying]
        return dependents(self.order, seeds) - steps - staying

    def _loop_without(self, late: Container[Node], rows: Sequence[Node]) -> list[Node]:
        """Return the outputs of the loop that adds none of the late terms, and stacks these rows."""
        loop, following = self.loop, dict(self.following)
        for carry, additions in self.totals.items():
            following[carry] = carry
            for addition in additions:
                if addition.term not in late:
                    following[carry] = addition.of(following[carry], addition.term)
        body = Body(loop.operation.body.parameters, [*following.values(), *rows])
        operands = (*loop.initial.values(), *loop.rows.values(), *loop.invariants.values())
        return outputs_of(make(loop.operation.with_fields(body=body), *operands))

    def _sum_over_trips(self, term: Node, stacks: Mapping[Node, Node]) -> Node:
        """Return the sum of a term's values. For a product, the trips become a part of its depth."""
        core = _core(term)
        if core in self.summed_products and core not in stacks:
            left, right = self.loop.lifted(core.operands, stacks)
            total = make(ir.Matmul(), matrix_transpose(_end_to_end(matrix_transpose(left))), _end_to_end(right))
        elif _is_sum(core) and core not in stacks:
            assert isinstance(core.operation, ir.Reduce)
            (values,) = self.loop.lifted(core.operands, stacks)
            total = make(ir.Reduce(core.operation.op, (0, *(axis + 1 for axis in core.operation.axes))), values)
        else:
            total = accumulate("add", self.loop.lifted([core], stacks)[0], 0, keepdims=False)
        return substituted([term], {core: total})[0]


def _additions(carry: Node, following: Node, uses: Mapping[Node, int]) -> list[_Addition]:
    """Return the steps from a carry to its next value, if they only add to it and nothing else reads it meanwhile."""
    if uses[carry] != 1 or not carry.dtype.is_inexact or carry.dtype.is_narrow:
        return []
    reading = dependents(topological([following]), [carry])
    additions, node = [], following
    while node is not carry:
        if uses[node] != 1 or node not in reading or any(x.dtype is not carry.dtype for x in node.operands):
            return []
        match node.operation:
            case ir.Elementwise(Op("add")):
                additions.append(_Addition(node, 0 if node.operands[0] in reading else 1))
            case ir.Scatter(_, True, "add") if len(node.operands) == 2 and node.operands[0] in reading:
                additions.append(_Addition(node, 0))
            case _:
                return []
        node = node.operands[additions[-1].place]
        if node.shape != carry.shape:
            return []
    return additions[::-1]


def _core(term: Node) -> Node:
    """Return the value that a term only reorders."""
    while isinstance(term.operation, ir.Rearrange | ir.Reshape):
        (term,) = term.operands
    return term


def _is_sum(node: Node) -> bool:
    return isinstance(node.operation, ir.Reduce) and node.operation.op.name == "add"


def _end_to_end(matrices: Node) -> Node:
    """Turn lifted matrices of shape (trips, …, rows, columns) into (…, trips × rows, columns)."""
    trips, *batch, rows, columns = matrices.shape
    axes = [*range(1, 1 + len(batch)), 0, matrices.ndim - 2, matrices.ndim - 1]
    return reshape(rearrange(matrices, axes), (*batch, trips * rows, columns))
