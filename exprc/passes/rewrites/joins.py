"""Writes each piece of a large join (a `Concat`) straight to its place.

A kernel that stores a join has to find out, for every element, which piece it comes from. One write for each piece
does no such test, and the kernel that computes a piece can make that write itself. So a convolution stores its result
inside the padding that the next one needs. This rewrite looks at sizes, so its kernels are not those that a registry
has for the same formula.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from exprc.ir.builders import views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, use_counts
from exprc.passes.layouts import Channels, find_channels, layout_of
from exprc.passes.rewrites.rules import apply_rule

_Parts: TypeAlias = tuple[tuple[int, int, int] | None, ...]  # These are the fields of a `Slice`.

# A join of fewer elements than this is not worth a launch for each piece.
LARGE_JOIN = 1 << 13
# Some piece must have this many elements in one stretch of memory, or neighbouring pieces share cache lines.
SHORTEST_RUN = 48


def write_joins_in_pieces(
    results: Sequence[Node], order: Sequence[Node], stored: Collection[Node]
) -> list[Node] | None:
    """Return the results with each large join among the `stored` nodes written in pieces, or None if there is none.

    So is a join of images that a reshape interleaves, as the phases of a transposed convolution are.
    """
    reshaped = [node.operands[0] for node in order if isinstance(node.operation, ir.Reshape)]
    large = [x for x in (*stored, *reshaped) if isinstance(x.operation, ir.Concat) and math.prod(x.shape) >= LARGE_JOIN]
    if not large:
        return None
    channels, uses = find_channels(order), use_counts(order, results)
    joins = {
        join
        for join in large
        if (join in stored or join in channels)
        and _has_long_run(join, () if join in results else channels.get(join, ()))
    }
    inner = {piece for join in joins for piece in _inner_joins(join) if uses[piece] == 1}
    return apply_rule(results, _in_pieces, only=joins - inner) if joins else None


def _inner_joins(join: Node) -> Iterator[Node]:
    for piece in join.operands:
        if isinstance(piece.operation, ir.Concat):
            yield piece
            yield from _inner_joins(piece)


def _in_pieces(join: Node) -> Node:
    joined = views.unset(join.shape, join.dtype)
    # Padding comes last, or its memory would be taken, and its lines fetched, long before the other pieces are ready.
    for piece, parts in sorted(
        _pieces(join, (None,) * join.ndim), key=lambda each: isinstance(each[0].operation, ir.Broadcast)
    ):
        joined = make(ir.Scatter((ir.Slice(parts),)), joined, piece)
    return joined


def _pieces(node: Node, parts: _Parts) -> Iterator[tuple[Node, _Parts]]:
    """Yield the pieces of a node that lies at `parts`, each with its own. Those of a join along another axis count."""
    if not isinstance(node.operation, ir.Concat) or parts[axis := node.operation.axis]:
        yield node, parts
        return
    start = 0
    for piece in node.operands:
        if length := piece.shape[axis]:
            yield from _pieces(piece, (*parts[:axis], (start, 1, length), *parts[axis + 1 :]))
        start += length


def _has_long_run(join: Node, channels: Channels) -> bool:
    assert isinstance(join.operation, ir.Concat)
    axis = join.operation.axis
    return max(piece.shape[axis] for piece in join.operands) * layout_of(join, channels).strides[axis] >= SHORTEST_RUN
