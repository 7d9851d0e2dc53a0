"""Keeps a table of all pairs, such as the distances between two sets of points, out of memory.

A *table* is a node that broadcasting has made far larger than any array that it is computed from. These rewrites look
at sizes, so their kernels are not those that a registry has for the same formula.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from exprc.ir.builders import views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import operand_axes
from exprc.ir.graph.nodes import MAX_NODES, Node, make, rewrite, topological, with_operands
from exprc.passes.rewrites.rules import apply_rule
from exprc.passes.rewrites.simplify import simplify
from exprc.passes.rewrites.slicing import place_of, run_of
from exprc.support.sizes import ceil_div

TABLE_GROWTH = 16  # A table is at least this many times as large as any array that it is made of.
SMALLEST_TABLE = 1 << 16  # A table has at least this many elements.
MAX_UNROLLED = 128  # Unrolling makes at most this many nodes, which keeps a kernel well under the partitioner's limit.
LARGEST_STORED = 64 << 20  # Past this many bytes, a table is computed and used in strips.
STRIP_BYTES = 16 << 20
MAX_STRIPS = 256  # Their number is limited because each strip is planned on its own.


def unroll_short_reductions(roots: Sequence[Node]) -> list[Node]:
    """Make a table that is a reduction over a few coordinates elementwise, so that its readers can compute it.

    A simplified graph stays simplified.
    """
    order = topological(roots)
    tables = _tables(order)
    if not tables:
        return list(roots)
    nodes_per_term: dict[Node, int] = {}  # It takes this many nodes to compute a node at one coordinate.
    for node in order:
        is_fused = node in tables and isinstance(node.operation, ir.Pointwise | ir.Rearrange)
        nodes_per_term[node] = 1 + sum(nodes_per_term[operand] for operand in node.operands) if is_fused else 2

    def is_short_reduction(node: Node) -> bool:
        match node:
            case Node(ir.Reduce(_, [axis]), [source]):
                return 1 < source.shape[axis] <= MAX_UNROLLED // nodes_per_term[source]
        return False

    short = set(filter(is_short_reduction, tables))
    return simplify(apply_rule(roots, _unrolled, only=short)) if short else list(roots)


def _unrolled(node: Node) -> Node | None:
    match node:
        case Node(ir.Reduce(op, [axis]), [source]):
            terms = [place_of(source, axis, place) for place in range(source.shape[axis])]
            total = functools.reduce(functools.partial(make, ir.ELEMENTWISE[op.name]), terms)
            return views.rearrange(total, [k for k in range(source.ndim) if k != axis])
    return None


def compute_tables_in_strips(
    results: Sequence[Node], order: Sequence[Node], stored: Iterable[Node]
) -> list[Node] | None:
    """If a large table is among the `stored` nodes, return the results with each reader of it made from strips.

    Return None if there is none, or if it is needed whole: as a result, or by anything but a reduction or a product.
    """
    too_large = {node for node in stored if _bytes(node) > LARGEST_STORED}
    if not too_large or len(order) * MAX_STRIPS > MAX_NODES:
        return None
    tables = _tables(order)
    # These map a node to the largest stored table that it is made of: `inside` for tables, and `readers` for others.
    inside: dict[Node, Node] = {}
    readers: dict[Node, Node] = {}
    for node in order:
        sources = [inside[operand] for operand in node.operands if operand in inside]
        if node in tables and node in too_large:
            sources.append(node)
        if sources:
            (inside if node in tables else readers)[node] = max(sources, key=_bytes)
    can_cut_readers = all(isinstance(reader.operation, ir.Reduce | ir.Matmul) for reader in readers)
    if not readers or not can_cut_readers or any(result in inside for result in results):
        return None

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in readers:
            return with_operands(node, operands)
        return _from_strips(node, min(ceil_div(_bytes(readers[node]), STRIP_BYTES), MAX_STRIPS))

    return rewrite(results, replace)


def _from_strips(reader: Node, count: int) -> Node:
    """Compute the reader of a table in `count` strips.

    They are cut along the longest axis of its result that runs through the table. A reduction whose result is too
    small for that is cut along the longest axis of its operand.
    """
    if isinstance(reader.operation, ir.Reduce) and _size(reader) < count:
        return _reduction_from_strips(reader.operation, reader.operands[0], count)
    table_place = reader.operands.index(max(reader.operands, key=_size))
    through_table = [k for k in range(reader.ndim) if (operand_axes(reader, k) or ())[table_place] is not None]
    axis = max(through_table or [0], key=reader.shape.__getitem__)
    return views.concat(_strips(reader, axis, count), axis)


def _reduction_from_strips(reduction: ir.Reduce, table: Node, count: int) -> Node:
    axis = max(range(table.ndim), key=table.shape.__getitem__)
    partials = [make(reduction, strip) for strip in _strips(table, axis, count)]
    if axis in reduction.axes:
        return make(ir.Reduce(reduction.op, (0,)), views.stack(partials))
    return views.concat(partials, axis - sum(reduced < axis for reduced in reduction.axes))


def _strips(node: Node, axis: int, count: int) -> list[Node]:
    length = node.shape[axis]
    step = ceil_div(length, count)
    return [run_of(node, axis, start, min(step, length - start)) for start in range(0, length, step)]


def _tables(order: Sequence[Node]) -> set[Node]:
    if max(map(_size, order), default=0) < SMALLEST_TABLE:
        return set()
    largest_input: dict[Node, int] = {}
    tables = set()
    for node in order:
        below = max(map(largest_input.__getitem__, node.operands), default=0)
        largest = largest_input[node] = _size(node) if node.typed.is_input else below
        if largest and _size(node) >= max(TABLE_GROWTH * largest, SMALLEST_TABLE):
            tables.add(node)
    return tables


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _bytes(node: Node) -> int:
    return _size(node) * node.dtype.arithmetic.size
