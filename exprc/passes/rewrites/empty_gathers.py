"""Removes gathers that have no indices.

A kernel moves the check of an index out of the loops that the index does not depend on. If one of those loops is
empty, the check would still run, and could fail on an index that is never used.
"""

from collections.abc import Sequence

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.passes.rewrites.rules import apply_rule


def remove_empty_gathers(roots: Sequence[Node]) -> list[Node]:
    """Guarantee that no gather has an empty array of indices."""
    return apply_rule(roots, lambda node: full(node.shape, scalar(0), node.dtype) if is_empty_gather(node) else None)


def is_empty_gather(node: Node) -> bool:
    return isinstance(node.operation, ir.Gather) and any(0 in index.shape for index in node.operands[1:])
