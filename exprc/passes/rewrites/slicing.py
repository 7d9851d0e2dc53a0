"""Which part of its operands a part of a node needs, and the graph that computes only that part."""

from collections.abc import Generator
from typing import TypeAlias

from exprc.ir.builders.views import broadcast_to, rearrange, take_run
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, recurse

_Key: TypeAlias = tuple[Node, int]


def operand_axes(node: Node, axis: int) -> tuple[int | None, ...] | None:
    """For each operand, the axis on which a run along `axis` of the node needs the same run, if any.

    None if a run of the node is not the same operation on runs of its operands.
    """
    behind = node.ndim - axis

    def lined_up(operand: Node, behind: int = behind) -> int | None:
        own = operand.ndim - behind
        return own if own >= 0 and operand.shape[own] == node.shape[axis] != 1 else None

    match node.operation:
        case ir.Elementwise() | ir.Cast() | ir.Broadcast() | ir.Mark() | ir.Copy() | ir.Iota():
            return tuple(map(lined_up, node.operands))
        case ir.Rearrange(axes):
            return (axes[axis],)
        case ir.Slice(parts):
            kept = [k for k, part in enumerate(parts) if not isinstance(part, int)][axis]
            return (kept,) if parts[kept] is None else None
        case ir.Concat(along) if along != axis:
            return (axis,) * len(node.operands)
        case ir.Reduce(_, axes):
            return ([k for k in range(node.operands[0].ndim) if k not in axes][axis],)
        case ir.Gather(first):
            source, *indices = node.operands
            after = source.ndim - first - len(indices)
            if axis < first or behind <= after:
                return (axis if axis < first else source.ndim - behind, *[None] * len(indices))
            return (None, *[lined_up(index, behind - after) for index in indices])
        case ir.Attention() if node.operation.is_per_row:
            return (axis,)
        case ir.Matmul() | ir.Attention():
            skipped = [behind == (2 if number == 1 else 1) for number in range(len(node.operands))]
            return tuple([None if skips else lined_up(x) for x, skips in zip(node.operands, skipped, strict=True)])
        case ir.Scan() if behind > 1:
            return tuple([lined_up(x, behind + node.operation.is_weighted) for x in node.operands])
    return None


def run_of(node: Node, axis: int, start: int, count: int) -> Node:
    """`count` places along `axis`, taken as near to the leaves as can be."""

    def visit(key: _Key) -> Generator[_Key, Node, Node]:
        whole, along = key
        axes = operand_axes(whole, along)
        if not axes or isinstance(whole.operation, ir.Mark):
            return take_run(whole, along, start, count)
        operands = []
        for operand, own in zip(whole.operands, axes, strict=True):
            operands.append(operand if own is None else (yield operand, own))
        if isinstance(whole.operation, ir.Broadcast):
            return broadcast_to(operands[0], (*whole.shape[:along], count, *whole.shape[along + 1 :]))
        return make(whole.operation, *operands)

    return recurse(visit, (node, axis), {})


def place_of(node: Node, axis: int, place: int) -> Node:
    """One place along `axis`, which stays as one of length 1 by construction."""

    def visit(key: _Key) -> Generator[_Key, Node, Node]:
        whole, along = key
        axes = operand_axes(whole, along)
        if not axes or not isinstance(whole.operation, ir.Pointwise | ir.Rearrange):
            picked = make(ir.Slice(tuple([place if k == along else None for k in range(whole.ndim)])), whole)
            return rearrange(picked, [None if k == along else k - (k > along) for k in range(whole.ndim)])
        operands = []
        for operand, own in zip(whole.operands, axes, strict=True):
            operands.append(operand if own is None else (yield operand, own))
        return make(whole.operation, *operands)

    return recurse(visit, (node, axis), {})
