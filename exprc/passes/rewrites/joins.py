"""Writes each piece of a large join (a `Concat`) straight to its place.

A kernel that stores a join has to find out, for every element, which piece it comes from. One write for each piece
does no such test. This rewrite looks at sizes, so its kernels are not those that a registry has for the same formula.
"""

import math
from collections.abc import Collection, Sequence

from exprc.ir.builders import views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.passes.rewrites.rules import apply_rule

# A join of fewer elements than this is not worth a launch for each piece.
LARGE_JOIN = 1 << 13
# Some piece must have this many elements in one stretch of memory, or neighbouring pieces share cache lines.
SHORTEST_RUN = 64


def write_joins_in_pieces(results: Sequence[Node], stored: Collection[Node]) -> list[Node] | None:
    """Return the results with each large join among the `stored` nodes written in pieces, or None if there is none."""
    joins = set(filter(_is_worth_writing_in_pieces, stored))
    return apply_rule(results, _in_pieces, only=joins) if joins else None


def _in_pieces(node: Node) -> Node | None:
    match node:
        case Node(ir.Concat(axis), pieces):
            return views.written_in_pieces(pieces, axis)
    return None


def _is_worth_writing_in_pieces(node: Node) -> bool:
    if not isinstance(node.operation, ir.Concat) or math.prod(node.shape) < LARGE_JOIN:
        return False
    return max(math.prod(piece.shape[node.operation.axis :]) for piece in node.operands) >= SHORTEST_RUN
