"""Recognises `(cumsum(terms) * weights).sum(axis)`, whose running sums are a state that need not be stored."""

from collections.abc import Sequence

from exprc.ir.builders.scans import scan
from exprc.ir.builders.views import expand_dims, rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, topological, use_counts, with_operands


def weigh_scans(roots: Sequence[Node]) -> list[Node]:
    """Needs a simplified graph. Running sums that several such products read are summed again for each."""
    order = topological(roots)
    uses = use_counts(order, roots)
    new: dict[Node, Node] = {}

    def weighted(node: Node, axis: int, sums: Node, weights: Node) -> Node | None:
        view = sums.operation
        axes, source = (view.axes, sums.operands[0]) if isinstance(view, ir.Rearrange) else (range(sums.ndim), sums)
        operation, rank = source.operation, source.ndim
        if not (isinstance(operation, ir.Scan) and not operation.is_weighted):
            return None
        fits = sums.shape == node.operands[0].shape and None not in axes and len(axes) == rank
        if not fits or axes[axis] == rank - 1 or not (sums.dtype is weights.dtype is node.dtype):
            return None
        steps = axes.index(rank - 1)
        moved = [*(k for k in range(rank) if k not in (axis, steps)), axis, steps]
        operands = {
            x: rearrange(new[y], [axes[k] for k in moved])
            for x, y in zip(operation.roles, source.operands, strict=True)
        }
        operands["weights"] = rearrange(expand_dims(new[weights], range(rank - weights.ndim)), moved)
        kept = [k for k in moved if k != axis]
        return rearrange(scan(**operands, reverse=operation.reverse), [kept.index(k) for k in sorted(kept)])

    def match(node: Node) -> Node | None:
        operation = node.operation
        if not (isinstance(operation, ir.Reduce) and operation.op.name == "add" and len(operation.axes) == 1):
            return None
        (product,), (axis,) = node.operands, operation.axes
        if product.operation is not ir.ELEMENTWISE["multiply"] or uses[product] > 1:
            return None
        return weighted(node, axis, *product.operands) or weighted(node, axis, *product.operands[::-1])

    for node in order:
        new[node] = match(node) or with_operands(node, tuple([new[operand] for operand in node.operands]))
    return [new[root] for root in roots]
