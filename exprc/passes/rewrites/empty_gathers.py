"""Removes gathers that have no indices.

A kernel moves the check of an index out of the loops that the index does not depend on. If one of those loops is
empty, the check would still run, and could fail on an index that is never used.
"""

from collections.abc import Sequence

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, rewrite, with_operands


def remove_empty_gathers(results: Sequence[Node], order: Sequence[Node]) -> list[Node]:
    """Needs the graph in topological `order`. Guarantees that no gather has an empty array of indices."""
    empty = set(filter(_is_empty_gather, order))

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        return full(node.shape, scalar(0), node.dtype) if node in empty else with_operands(node, operands)

    return rewrite(results, replace) if empty else list(results)


def _is_empty_gather(node: Node) -> bool:
    return isinstance(node.operation, ir.Gather) and any(0 in index.shape for index in node.operands[1:])
