"""Chooses which values of the forward pass a backward pass keeps, and which it computes again."""

from collections.abc import Generator, Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, recurse, with_operands
from exprc.passes.axis_names import Names


def saved(node: Node) -> Node:
    return make(ir.Mark("saved"), node)


def reorders(node: Node) -> bool:
    """Whether it is a reshape of a transpose, which the forward pass stores."""
    return isinstance(node.operation, ir.Reshape) and isinstance(node.operands[0].operation, ir.Rearrange)


class Forward:
    """An elementwise value is computed again if it comes from one array of its own rank, and else it is kept."""

    def __init__(self, order: Sequence[Node], names: dict[Node, Names]) -> None:
        self._accumulated: set[Node] = set()
        self._origins: dict[Node, Node] = {}  # the largest array that a value is computed again from
        self._again: dict[Node, Node] = {}
        self._saved: dict[Node, Node] = {}

        def rank(node: Node) -> int:
            return sum(name is not None for name in names[node])

        for node in order:
            operation, sources = node.operation, [x for x in node.operands if x in self._accumulated]
            if not (sources or isinstance(operation, ir.Accumulation)):
                continue
            self._accumulated.add(node)
            self._origins[node] = node
            if isinstance(operation, ir.Mark | ir.CustomGradient) and node.operands[0] in self._origins:
                self._origins[node] = self._origins[node.operands[0]]
            elif isinstance(operation, ir.View) and not reorders(node):
                self._origins[node] = self._origins[sources[0]]
            elif isinstance(operation, ir.Pointwise):
                large = {self._origins[x] for x in sources if rank(x) == rank(node)}
                is_statistic = any(isinstance(x.operation, ir.Reduce) for x in large) or None in names[node]
                if len(large) <= 1 and not is_statistic:
                    self._origins[node] = large.pop() if large else self._origins[sources[0]]

    def again(self, node: Node) -> Node:
        """The node's value, from the nearest that are kept."""
        return recurse(self._visit, node, self._again)

    def _visit(self, node: Node) -> Generator[Node, Node, Node]:
        if node not in self._accumulated:
            return node
        if self._origins[node] is node or isinstance(node.operation, ir.CustomGradient):
            return self._keep(node)
        operands = []
        for operand in node.operands:
            operands.append((yield operand))
        return with_operands(node, tuple(operands))

    def stored(self, node: Node) -> Node:
        """The node's value as the forward pass had it, for what reads it many times or needs its very bits."""
        views = []
        while isinstance(node.operation, ir.View) and not reorders(node):
            views.append(node.operation)
            (node,) = node.operands
        node = self._keep(node) if node in self._accumulated else node
        for view in reversed(views):
            node = make(view, node)
        return node

    def _keep(self, node: Node) -> Node:
        return self._saved.get(node) or self._saved.setdefault(node, saved(node))
