"""Recognises `(cumsum(terms) * weights).sum(axis)`, whose running sums are a state that need not be stored."""

from collections.abc import Sequence

from exprc.ir.builders.scans import scan
from exprc.ir.builders.views import expand_dims, rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.nodes import Node, topological, use_counts
from exprc.passes.rewrites.rules import apply_rule


def recognise_state_scans(roots: Sequence[Node]) -> list[Node]:
    """Turn each such sum into one weighted `Scan`, if nothing else reads its product. The graph must be simplified.

    Running sums that several such products read are summed again for each.
    """
    nodes = topological(roots)
    uses = use_counts(nodes, roots)
    sole_readers = {node for node in nodes if isinstance(node.operation, ir.Reduce) and uses[node.operands[0]] == 1}
    return apply_rule(roots, _state_scan, only=sole_readers) if sole_readers else list(roots)


def _state_scan(node: Node) -> Node | None:
    match node:
        case Node(ir.Reduce(Op("add"), [axis]), [Node(ir.Elementwise(Op("multiply")), [a, b]) as product]):
            return _weighted_scan(product, axis, a, b) or _weighted_scan(product, axis, b, a)
    return None


def _weighted_scan(product: Node, axis: int, sums: Node, weights: Node) -> Node | None:
    """Return the product's sum over `axis` as one scan, if `sums` is a plain scan or a transpose of one."""
    rank = sums.ndim
    match sums:
        case Node(ir.Scan(reverse, roles, is_weighted=False), operands):
            axes: tuple[int | None, ...] = tuple(range(rank))
        case Node(ir.Rearrange(axes), [Node(ir.Scan(reverse, roles, is_weighted=False), operands) as source]):
            if None in axes or source.ndim != rank:
                return None
        case _:
            return None
    steps = axes.index(rank - 1)  # The sums run along this axis of the product.
    if sums.shape != product.shape or axis == steps or not (sums.dtype is weights.dtype is product.dtype):
        return None
    # A weighted scan runs along its last axis, and sums over the one before that.
    moved = [*(k for k in range(rank) if k not in (axis, steps)), axis, steps]
    by_role = {role: rearrange(x, [axes[k] for k in moved]) for role, x in zip(roles, operands, strict=True)}
    by_role["weights"] = rearrange(expand_dims(weights, range(rank - weights.ndim)), moved)
    kept = [k for k in moved if k != axis]
    return rearrange(scan(**by_role, reverse=reverse), [kept.index(k) for k in sorted(kept)])
