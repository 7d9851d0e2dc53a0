"""Quicker graphs for large arrays, and for empty ones. Like those of `pairs`, these rewrites look at sizes."""

import math
from collections.abc import Sequence

from exprc.ir.builders import reductions, views
from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT32
from exprc.ir.graph.nodes import Node, make, rewrite, with_operands
from exprc.ir.graph.op_table import OPS
from exprc.passes.fusion.groups import Group

BLOCK = 512  # of a long axis that is searched
FEWEST_BLOCKS = 16
SHORTEST_SEARCH = 32
LARGE_JOIN = 1 << 13  # elements
SHORTEST_RUN = 64  # that a piece must have in one stretch of memory, or neighbouring pieces share cache lines


def shorten_searches(results: Sequence[Node], order: Sequence[Node]) -> list[Node]:
    """For `argmax` and `argmin` along an input's last axis."""
    found = {node: search for node in order if (search := _search(node))}
    return (
        rewrite(results, lambda x, new: _shortened(*found[x]) if x in found else with_operands(x, new))
        if found
        else list(results)
    )


def _search(node: Node) -> tuple[str, Node] | None:
    """The op and the array, if the node is what `place_of_extreme` builds of an input."""
    if not isinstance(node.operation, ir.Reduce) or node.operation.axes != (node.ndim,):
        return None
    searched = _searched(node)
    if searched is None or searched[1].shape[-1] < SHORTEST_SEARCH:
        return None
    source = searched[1]
    while isinstance(source.operation, ir.View):
        (source,) = source.operands
    return searched if source.typed.is_input else None


def _searched(node: Node) -> tuple[str, Node] | None:
    """The op and the operand that `place_of_extreme` made this simplified node of, if it did."""

    def operands(x: Node, op: str) -> tuple[Node, ...]:
        return x.operands if x.operation is ir.ELEMENTWISE[op] else ()

    if not (isinstance(node.operation, ir.Reduce) and node.operation.op is OPS["minimum"]):
        return None
    match operands(node.operands[0], "where"):
        case (found, places, beyond) if found.operation is ir.ELEMENTWISE["logical_or"]:
            equal, is_nan = operands(found.operands[0], "equal"), operands(found.operands[1], "isnan")
        case _:
            return None
    if not (equal and equal[:1] == is_nan and equal[1].operands):
        return None
    x, peak = equal[0], equal[1].operands[0]
    counts = places.operands[0] if isinstance(places.operation, ir.Rearrange) else places
    is_search = (
        isinstance(peak.operation, ir.Reduce)
        and (peak.operands, peak.operation.axes) == ((x,), node.operation.axes)
        and peak.operation.op.name in ("maximum", "minimum")
        and equal[1].shape == (*x.shape[:-1], 1)
        and isinstance(counts.operation, ir.Iota)
        and places.shape[-1] == counts.shape[0] == x.shape[-1]
        and beyond.value == x.shape[-1]
    )
    return (peak.operation.op.name, x) if is_search else None  # type: ignore[union-attr]


def _shortened(op: str, x: Node) -> Node:
    return _by_blocks(op, x) if x.shape[-1] >= BLOCK * FEWEST_BLOCKS else _counted_narrowly(op, x)


def _counted_narrowly(op: str, x: Node) -> Node:
    """Twice as many places fit a vector, and every target has an instruction for the least of them."""
    return reductions.place_of_extreme(op, x, -1, False, INT32)


def _by_blocks(op: str, x: Node) -> Node:
    """Reads the array once, for each block's extreme, and then one block again."""
    last, (count, rest) = x.ndim - 1, divmod(x.shape[-1], BLOCK)
    blocks = views.reshape(views.take_run(x, last, 0, count * BLOCK), (*x.shape[:-1], count, BLOCK))
    peaks = [reductions.extreme(op, blocks, -1, False)]
    peaks += [reductions.extreme(op, views.take_run(x, last, count * BLOCK, rest), -1, True)] if rest else []
    first = apply("multiply", reductions.place_of_extreme(op, views.concat(peaks, last), -1, True), BLOCK)
    # The last block reaches back into the one before it, which holds no extreme if it was passed over.
    start = apply("minimum", first, x.shape[-1] - BLOCK)
    rows = [views.on_axis(indices(n), axis, x.ndim) for axis, n in enumerate(x.shape[:-1])]
    block = make(ir.Gather(0), x, *rows, apply("add", start, indices(BLOCK)))
    return apply("add", views.squeeze(start, last), _counted_narrowly(op, block))


def without_empty_gathers(results: Sequence[Node], order: Sequence[Node]) -> list[Node]:
    """A kernel would move such a gather's check out of its empty loop, and find an index that is not there."""
    empty = {x for x in order if isinstance(x.operation, ir.Gather) and any(0 in y.shape for y in x.operands[1:])}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        return full(node.shape, scalar(0), node.dtype) if node in empty else with_operands(node, operands)

    return rewrite(results, replace) if empty else list(results)


def join_piece_by_piece(results: Sequence[Node], groups: Sequence[Group]) -> list[Node] | None:
    """If these kernels would store a large join, testing every piece for each element, the results without that."""

    def is_worth_it(node: Node) -> bool:
        if not isinstance(node.operation, ir.Concat) or math.prod(node.shape) < LARGE_JOIN:
            return False
        return max(math.prod(piece.shape[node.operation.axis :]) for piece in node.operands) >= SHORTEST_RUN

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node in joins and isinstance(node.operation, ir.Concat):
            return views.written_in_pieces(operands, node.operation.axis)
        return with_operands(node, operands)

    joins = {output.node for group in groups for output in group.outputs if is_worth_it(output.node)}
    return rewrite(results, replace) if joins else None
