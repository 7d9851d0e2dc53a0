"""Chooses which values of the forward pass a backward pass saves, and which it recomputes."""

from collections.abc import Generator, Mapping, Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Parameter
from exprc.ir.graph.nodes import Node, make, recurse, with_operands
from exprc.passes.axis_names import Names, named_rank


def mark_saved(node: Node) -> Node:
    """Return the node's value behind a mark. Fusion counts that as a read, so recomputation goes no further back."""
    return make(ir.Mark("saved"), node)


def _is_free_view(node: Node) -> bool:
    """Tell whether the node is a view that takes no copy. The forward pass stores a reshape of a transpose."""
    if isinstance(node.operation, ir.Reshape):
        return not isinstance(node.operands[0].operation, ir.Rearrange)
    return isinstance(node.operation, ir.View)


def _is_row(operand: Node, reader: Node) -> bool:
    """Tell whether an operand is a parameter of a loop's body that is as large as its reader."""
    return type(operand.value) is Parameter and operand.shape == reader.shape


class ForwardValues:
    """Gives the rules of a backward pass the values of the forward pass.

    A value that depends on no reduction, matmul, attention or scan is cheap, and is simply read where it is needed.
    Every other value has a *checkpoint*, which is the largest saved array that it is recomputed from. A value that is
    saved is its own checkpoint. An elementwise value is recomputed if it comes from one array of its own rank.
    """

    def __init__(self, order: Sequence[Node], names: Mapping[Node, Names]) -> None:
        self._names = names
        self._checkpoints: dict[Node, Node] = {}
        self._recomputed: dict[Node, Node] = {}
        self._saved: dict[Node, Node] = {}
        for node in order:
            costly_operands = [operand for operand in node.operands if operand in self._checkpoints]
            if costly_operands or isinstance(node.operation, ir.Accumulation):
                self._checkpoints[node] = self._choose_checkpoint(node, costly_operands)

    def recomputed(self, node: Node) -> Node:
        """Return the node's value, computed from the nearest values that are saved."""
        return recurse(self._recompute, node, self._recomputed)

    def saved(self, node: Node) -> Node:
        """Return the node's value as the forward pass had it, for a rule that reads it often or needs its very bits."""
        views = []
        while _is_free_view(node):
            views.append(node.operation)
            (node,) = node.operands
        value = self._save(node) if node in self._checkpoints else node
        for view in reversed(views):
            value = make(view, value)
        return value

    def _choose_checkpoint(self, node: Node, costly_operands: Sequence[Node]) -> Node:
        checkpoints, names = self._checkpoints, self._names
        if isinstance(node.operation, ir.Mark | ir.CustomGradient):
            return checkpoints.get(node.operands[0], node)
        if _is_free_view(node):
            return checkpoints[costly_operands[0]]
        if not isinstance(node.operation, ir.Pointwise):
            return node
        rank = named_rank(names[node])
        large = {checkpoints[operand] for operand in costly_operands if named_rank(names[operand]) == rank}
        # A statistic, such as the inverse of a row's norm, is small enough to save.
        is_statistic = None in names[node] or any(isinstance(each.operation, ir.Reduce) for each in large)
        # Saving the sum of a product and a trip's row, as of a cell's gates, spares the backward trip one of two reads.
        adds_row = node.operation is ir.ELEMENTWISE["add"] and any(_is_row(x, node) for x in node.operands)
        if is_statistic or len(large) > 1 or (large and adds_row):
            return node
        return large.pop() if large else checkpoints[costly_operands[0]]

    def _recompute(self, node: Node) -> Generator[Node, Node, Node]:
        if node not in self._checkpoints:
            return node
        if self._checkpoints[node] is node or isinstance(node.operation, ir.CustomGradient):
            return self._save(node)
        operands = []
        for operand in node.operands:
            operands.append((yield operand))
        return with_operands(node, tuple(operands))

    def _save(self, node: Node) -> Node:
        """Mark each node only once, because two marks are never merged."""
        if node not in self._saved:
            self._saved[node] = mark_saved(node)
        return self._saved[node]
