"""Keeps a table of all pairs, such as the distances between two sets of points, out of memory.

These rewrites look at sizes, so their kernels are not those that a registry has for the same formula.
"""

import functools
import math
from collections.abc import Sequence

from exprc.ir.builders import views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import operand_axes
from exprc.ir.graph.nodes import MAX_NODES, Node, make, rewrite, with_operands
from exprc.passes.fusion.groups import Group
from exprc.passes.rewrites.slicing import place_of, run_of
from exprc.support.sizes import ceil_div

OUTER = 16  # a table is at least this many times as large as any array that it is made of
SMALLEST_TABLE = 1 << 16  # elements
MAX_UNROLLED = 128  # nodes, which keeps a kernel well under the partitioner's limit
LARGEST_STORED = 64 << 20  # bytes. Past this, a table is computed and used in strips
STRIP = 16 << 20
MAX_STRIPS = 256  # each is planned on its own


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _tables(order: Sequence[Node]) -> set[Node]:
    if max(map(_size, order), default=0) < SMALLEST_TABLE:
        return set()
    largest: dict[Node, int] = {}
    for node in order:
        largest[node] = _size(node) if node.typed.is_input else max(map(largest.__getitem__, node.operands), default=0)
    return {node for node in order if largest[node] and _size(node) >= max(OUTER * largest[node], SMALLEST_TABLE)}


def unroll_short_sums(results: Sequence[Node], order: Sequence[Node]) -> list[Node]:
    """A table that is a reduction over a few coordinates becomes elementwise, so that its readers can compute it."""
    tables, work = _tables(order), dict[Node, int]()
    for node in order:
        is_fused = node in tables and isinstance(node.operation, ir.Pointwise | ir.Rearrange)
        work[node] = 1 + sum(work[x] for x in node.operands) if is_fused else 2

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if not (node in tables and isinstance(node.operation, ir.Reduce) and len(node.operation.axes) == 1):
            return with_operands(node, operands)
        (axis,), (source,) = node.operation.axes, operands
        if not 1 < source.shape[axis] <= MAX_UNROLLED // min(work[node.operands[0]], MAX_UNROLLED):
            return with_operands(node, operands)
        terms = [place_of(source, axis, place) for place in range(source.shape[axis])]
        total = functools.reduce(functools.partial(make, ir.ELEMENTWISE[node.operation.op.name]), terms)
        return views.rearrange(total, [k for k in range(source.ndim) if k != axis])

    return rewrite(results, replace) if tables else list(results)


def in_strips(results: Sequence[Node], order: Sequence[Node], groups: Sequence[Group]) -> list[Node] | None:
    """If these kernels would store a large table, the results with each reduction of it made from strips."""
    stored = {x.node for group in groups for x in group.outputs if _bytes(x.node) > LARGEST_STORED}
    tables = _tables(order) if stored else set()
    widest: dict[Node, Node] = {}  # for each table that is made of a stored one, the largest such
    for node in order:
        sources = [widest[x] for x in node.operands if x in widest] + [node] * (node in stored)
        if node in tables and sources:
            widest[node] = max(sources, key=_bytes)
    exits = {
        node: max([widest[x] for x in node.operands if x in widest], key=_bytes)
        for node in order
        if node not in tables and any(x in widest for x in node.operands)
    }
    is_needed_whole = any(x in widest for x in results) or not all(map(_can_be_cut, exits))
    if not exits or is_needed_whole or len(order) * MAX_STRIPS > MAX_NODES:
        return None

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in exits:
            return with_operands(node, operands)
        return _from_strips(node, min(ceil_div(_bytes(exits[node]), STRIP), MAX_STRIPS))

    return rewrite(results, replace)


def _bytes(node: Node) -> int:
    return _size(node) * node.dtype.arithmetic.size


def _can_be_cut(node: Node) -> bool:
    return isinstance(node.operation, ir.Reduce | ir.Matmul)


def _from_strips(node: Node, count: int) -> Node:
    """Along an axis of the result, or else along one that it folds."""
    whole = node if _size(node) >= count or not isinstance(node.operation, ir.Reduce) else node.operands[0]
    table = max(node.operands, key=_size)
    axes = [k for k in range(whole.ndim) if whole is not node or _moves(node, k, table)] or [0]
    axis = max(axes, key=whole.shape.__getitem__)
    length = whole.shape[axis]
    step = ceil_div(length, count)
    strips = [run_of(whole, axis, start, min(step, length - start)) for start in range(0, length, step)]
    if whole is node:
        return views.concat(strips, axis)
    assert isinstance(node.operation, ir.Reduce)
    partials = [make(node.operation, strip) for strip in strips]
    if axis not in node.operation.axes:
        return views.concat(partials, axis - sum(k < axis for k in node.operation.axes))
    return make(ir.Reduce(node.operation.op, (0,)), views.stack(partials))


def _moves(node: Node, axis: int, operand: Node) -> bool:
    return (operand_axes(node, axis) or ())[node.operands.index(operand)] is not None
