"""Takes apart a loop whose trips are known beforehand, so that work can move out of it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from exprc.ir.builders.control_flow import may_fail, output_types
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, dependents
from exprc.ir.graph.nodes import Node, make, rewrite, with_operands
from exprc.passes.loops.lifting import can_lift, for_every_trip, lifted
from exprc.passes.rewrites.simplify import simplify

# A trip's product of so many rows is as efficient as a taller one, and its result stays in the cache.
MANY_ROWS = 256
# The arrays that a pass adds have at most so many elements, or else so many times those of the loop's largest array.
MAX_NEW_ELEMENTS, MAX_GROWTH = 1 << 25, 4


class CountedLoop:
    """A CountedLoop has a loop's parameters by their roles, each with the operand that it stands for."""

    def __init__(self, operation: ir.Loop, operands: Sequence[Node], by_size: bool) -> None:
        operation = operation.with_fields(body=Body(operation.body.parameters, simplify(operation.body.results)))
        self.operation, self.length, self.by_size = operation, operation.length or 0, by_size
        self.counter, *parameters = operation.body.parameters
        given, first_invariant = list(zip(parameters, operands, strict=True)), operation.carried + operation.sliced
        self.initial = dict(given[: operation.carried])
        self.rows = dict(given[operation.carried : first_invariant])
        self.invariants = dict(given[first_invariant:])
        self.results = operation.body.results
        self._largest = max(math.prod(shape) for shape, _ in output_types(operation))
        self._largest = max([self._largest, *map(size, operands)])

    def varying(self, order: Iterable[Node]) -> set[Node]:
        """Return the parameters that change from trip to trip, and those of the nodes that depend on one."""
        return dependents(order, [self.counter, *self.initial, *self.rows])

    def can_move(self, node: Node, varying: set[Node]) -> bool:
        """Return whether a node can be computed outside the loop, if its operands are.

        A failure in a resumable loop belongs to its trip, so whatever may fail stays there.
        """
        is_known = (
            can_lift(node, varying) if node in varying else not isinstance(node.operation, ir.Control | ir.Output)
        )
        return is_known and not (self.operation.resumable and may_fail(node))

    def without_carries(self, order: Sequence[Node]) -> set[Node]:
        """Return those of the nodes, which are in topological order, that can be computed without running the loop."""
        varying, found = self.varying(order), {self.counter, *self.rows, *self.invariants}
        for node in order:
            is_movable = node not in self.initial if node.value is not None else self.can_move(node, varying)
            if is_movable and found.issuperset(node.operands):
                found.add(node)
        return found

    def gains_from_trips(self, product: Node, varying: set[Node]) -> bool:
        """Return whether a node is a product by a matrix that every trip reads, and is faster for all trips at once."""
        if (
            not isinstance(product.operation, ir.Matmul)
            or product not in varying
            or varying.issuperset(product.operands)
        ):
            return False
        left, right = product.operands
        return not self.by_size or (left.shape[-2] if left in varying else right.shape[-1]) < MANY_ROWS

    def has_room_for(self, values: Iterable[Node]) -> bool:
        """Return whether the arrays that hold these values of every trip are small enough."""
        return self.length * sum(map(size, values)) <= max(MAX_NEW_ELEMENTS, MAX_GROWTH * self._largest)

    def lifted(self, values: Sequence[Node], stacks: Mapping[Node, Node]) -> list[Node]:
        """Return the values on every trip. `stacks` has those of the nodes that only the loop can compute."""
        arrays = {self.counter: make(ir.Iota(self.length, True)), **self.rows, **stacks}
        return [for_every_trip(array, self.length) for array in lifted(values, self.length, arrays, self.invariants)]


def rewrite_counted_loops(
    roots: Sequence[Node], change: Callable[[CountedLoop], Sequence[Node] | None], by_size: bool
) -> list[Node]:
    """Give the outputs of each counted loop that has a product the replacements that `change` returns, if any."""
    outputs: dict[Node, Sequence[Node] | None] = {}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, ir.Output) and isinstance(loop := operands[0].operation, ir.Loop):
            if operands[0] not in outputs:
                is_suitable = _is_suitable(loop)
                outputs[operands[0]] = change(CountedLoop(loop, operands[0].operands, by_size)) if is_suitable else None
            if found := outputs[operands[0]]:
                return found[node.operation.number]
        return with_operands(node, operands)

    graph = rewrite(roots, replace)
    return simplify(graph) if any(outputs.values()) else graph


def _is_suitable(loop: ir.Loop) -> bool:
    """A gradient that is yet to be taken inside a body must find there all that leads from its variables."""
    kinds = {type(node.operation) for node in loop.body.nodes}
    is_counted = loop.length is not None and loop.length > 0 and not loop.stops
    return is_counted and ir.Matmul in kinds and kinds.isdisjoint((ir.Backward, ir.CustomGradient))


def size(node: Node) -> int:
    return math.prod(node.shape)


def without_views(node: Node) -> Node:
    """Return the value that a node is a view of, or else the node."""
    while isinstance(node.operation, ir.View):
        (node,) = node.operands
    return node
