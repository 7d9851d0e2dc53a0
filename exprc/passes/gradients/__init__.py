"""Replaces each `Gradient` with the nodes that compute it, so that a backward pass fuses like any other code."""

from collections.abc import Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, rewrite, with_operands
from exprc.passes.gradients.sweep import gradients

_FOR_THE_PLANNER = (ir.Mark("saved"), ir.Mark("usage"))


def differentiate(roots: Sequence[Node]) -> list[Node]:
    """Needs a simplified graph whose folds and weighted scans are recognised. Leaves only the marks for the planner."""
    found: dict[Node, dict[Node, Node]] = {}

    def expanded(node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, ir.Gradient):
            backward, variable = operands
            if backward not in found:
                found[backward] = gradients(backward.operands[0], backward.operands[1:])
            return found[backward][variable]
        return with_operands(node, operands)

    def unmarked(node: Node, operands: tuple[Node, ...]) -> Node:
        is_done = isinstance(node.operation, ir.Mark | ir.CustomGradient) and node.operation not in _FOR_THE_PLANNER
        return operands[0] if is_done else with_operands(node, operands)

    return rewrite(rewrite(roots, expanded), unmarked)
