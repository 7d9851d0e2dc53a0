"""Applies a rule, which is a pattern and its replacement, to every node of a graph.

A node matches the pattern `Node(operation, operands)`, and an elementwise op matches `ir.Elementwise(Op(name))`. A rule
returns the node that replaces its argument, or None to keep it. This is a whole rewrite:

    def cancel_negations(roots: Sequence[Node]) -> list[Node]:
        return apply_rule(roots, _cancel_negation)

    def _cancel_negation(node: Node) -> Node | None:
        match node:
            case Node(ir.Elementwise(Op("negative")), [Node(ir.Elementwise(Op("negative")), [x])]):
                return x
        return None
"""

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from exprc.ir.graph.nodes import Node, rewrite, with_operands

Rule: TypeAlias = Callable[[Node], Node | None]


def apply_rule(roots: Sequence[Node], rule: Rule, only: Container[Node] | None = None) -> list[Node]:
    """Go over the graph once from its leaves up, and return the new roots.

    The rule sees each node with its operands already rewritten, and its replacement must have the node's shape and
    dtype. If an analysis of the original graph has chosen where the rule may apply, `only` holds those original nodes.
    """

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        rebuilt = with_operands(node, operands)
        return (rule(rebuilt) or rebuilt) if only is None or node in only else rebuilt

    return rewrite(roots, replace)
