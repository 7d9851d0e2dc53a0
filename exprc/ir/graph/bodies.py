"""A body is the graph inside a loop or one arm of a branch, as a function of its parameters.

A body is *closed*: whatever it reads from the graph around it is an operand of its node, and arrives as a parameter. So
it holds no array, and walks over the outer graph need not enter it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, TypedOperation, leaf_identity, make, rewrite, topological, with_operands
from exprc.ir.graph.origins import tracked


class Parameter:
    """This is the value of a leaf that stands for an operand of a loop or a branch."""

    __slots__ = ()


def parameter_like(node: Node) -> Node:
    """Return a new leaf of the node's type, which is a scalar if the node is one."""
    if node.value is not None:
        return Node(node.typed, (), Parameter())
    return Node(TypedOperation(ir.Input(node.shape, node.dtype), node.type, (), True), (), Parameter())


class Body:
    """Bodies of the same structure are equal, so that a loop which is built again finds its plan.

    Any leaf that is no parameter is a scalar that a pass has made.
    """

    def __init__(self, parameters: Iterable[Node], results: Iterable[Node]) -> None:
        self.parameters = tuple(parameters)
        self.results = tuple(results)
        self.nodes = topological(self.results)
        self._structure = self._describe()
        self._hash = hash(self._structure)

    def _describe(self) -> tuple[Any, ...]:
        places = {node: place for place, node in enumerate(self.parameters)}
        description: list[Any] = [(node.operation, node.type.weak) for node in self.parameters]
        for node in self.nodes:
            if node not in places:
                places[node] = len(description)
                description.append((node.operation, repr(node.value), *[places[x] for x in node.operands]))
        if origins := tracked.get():  # Operations are interned, and an equal body from elsewhere has other lines.
            description += [origins.token, origins.of(self.nodes)]
        return tuple(description), tuple([places[result] for result in self.results])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._structure == other._structure

    def __hash__(self) -> int:
        return self._hash

    def __call__(self, *arguments: Node) -> list[Node]:
        """Return the results as nodes of the graph that has these arguments."""
        return substituted(self.results, dict(zip(self.parameters, arguments, strict=True)))


def substituted(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Return the roots with other nodes in the place of some. What lies below those is not looked at."""
    new = dict(replacements)
    for node in topological(roots, without=replacements):
        new[node] = with_operands(node, tuple([new[operand] for operand in node.operands]))
    return [new[root] for root in roots]


def close(
    alternatives: Sequence[Sequence[Node]], own: Sequence[Node], outside: Collection[Node]
) -> tuple[list[Body], list[Node]]:
    """Return a body for each list of results, and the nodes of the outer graph that any of them reads.

    The bodies share their parameters: first one for each of `own`, and then one for each of those nodes. The nodes in
    `outside` stay outside, as every leaf does.
    """
    roots = [result for results in alternatives for result in results]
    replacements = {node: parameter_like(node) for node in own}
    order = topological(roots, without=[*own, *outside])
    inside = {node for node in order if node.value is None}
    captured: dict[object, Node] = {}
    for node in [*(operand for reader in order for operand in reader.operands), *roots]:
        if node not in inside and node not in replacements:
            first = captured.setdefault(leaf_identity(node), node)
            replacements[node] = parameter_like(node) if first is node else replacements[first]
    parameters = [replacements[node] for node in (*own, *captured.values())]
    results = iter(substituted(roots, replacements))
    return [Body(parameters, [next(results) for _ in each]) for each in alternatives], list(captured.values())


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Return the sources, and those of the nodes that depend on one. The nodes are in topological order."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def bodies_of(operation: ir.Operation) -> tuple[Body, ...]:
    match operation:
        case ir.Loop(body):
            return (body,)
        case ir.Branch(if_true, if_false):
            return if_true, if_false
    return ()


def with_bodies(operation: ir.Operation, change: Callable[[Body], Body]) -> ir.Operation:
    """Return the operation with a function applied to each of its bodies."""
    match operation:
        case ir.Loop(body):
            return operation.with_fields(body=change(body))
        case ir.Branch(if_true, if_false):
            return ir.Branch(change(if_true), change(if_false))
    return operation


def in_bodies(roots: Sequence[Node], change: Callable[[Sequence[Node]], Sequence[Node]]) -> list[Node]:
    """Return the graph with a pass applied to the bodies of its loops and branches."""

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        operation = with_bodies(node.operation, lambda body: Body(body.parameters, change(body.results)))
        return with_operands(node, operands) if operation is node.operation else make(operation, *operands)

    has_bodies = any(isinstance(node.operation, ir.Output) for node in topological(roots))
    return rewrite(roots, replace) if has_bodies else list(roots)


def inside_bodies(roots: Sequence[Node]) -> set[Node]:
    """Return the nodes under the roots that depend on a parameter, and so have values only on a trip of some loop."""
    order = topological(roots)
    return dependents(order, [node for node in order if type(node.value) is Parameter])
