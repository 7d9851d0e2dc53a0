"""Reverse-mode differentiation, as a pass from one graph to another.

The pass replaces each `Gradient` with ordinary nodes that compute it, so a backward pass is simplified and fused like
any other code. A *reverse sweep* (`sweep.py`) visits the nodes from the output back to the variables. At each node it
adds up what the node's readers have contributed, and applies the rule for the node's operation. These are its terms:

- A node's *gradient* is its cotangent: the derivative of the output with respect to each of its elements.
- A node is *active* if it depends on a variable in a way that has a derivative. Only active nodes get gradients.
- A *contribution* is what a rule passes to one operand (`contributions.py`). The rules are in `pointwise.py`,
  `attention.py`, `custom.py`, `control_flow.py` and `rules.py`.
- A rule that needs a value of the forward pass either *recomputes* it or has it *saved* (`forward_values.py`).
- A node's *usage* is the set of its elements that the output depends on (`usage.py`). The others are *dropped*, for
  example by a `where`, a maximum or a subscript. A usage travels back beside each gradient, so that a NaN in a dropped
  element can be masked. It is a union of *regions* (`regions.py`), which are kept symbolic for as long as possible.

Every rule is given a gradient that is 0 outside its usage, and must keep that true of what it contributes.

The derivative of a new elementwise op goes in its row of the op table. Any other new operation needs a case in
`_ReverseSweep._apply_rule`.
"""

from collections.abc import Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import in_bodies
from exprc.ir.graph.nodes import Node, rewrite, with_operands
from exprc.passes.gradients.sweep import gradients

_MARKS_FOR_LATER_PASSES = (ir.Mark("saved"), ir.Mark("usage"), ir.Mark("fetched"), ir.Mark("zero"))


def differentiate(roots: Sequence[Node]) -> list[Node]:
    """Replace each `Gradient` with the nodes that compute it.

    The graph must be simplified, and its attention and weighted scans recognised, so that their gradients take those
    forms too. The result has no `Backward` or `CustomGradient`, and only the marks that later passes read.
    """
    return rewrite(_expand_gradients(roots), _drop_annotation)


def _expand_gradients(roots: Sequence[Node]) -> list[Node]:
    """Expand those inside bodies first, so that an outer gradient can pass through them."""
    by_backward: dict[Node, dict[Node, Node]] = {}

    def expand_gradient(node: Node, operands: tuple[Node, ...]) -> Node:
        if not isinstance(node.operation, ir.Gradient):
            return with_operands(node, operands)
        backward, variable = operands
        if backward not in by_backward:
            output, *variables = backward.operands
            by_backward[backward] = gradients(output, variables)
        return by_backward[backward][variable]

    return rewrite(in_bodies(roots, _expand_gradients), expand_gradient)


def _drop_annotation(node: Node, operands: tuple[Node, ...]) -> Node:
    """Replace a node that only guided differentiation with the value that it wraps."""
    is_annotation = isinstance(node.operation, ir.Mark | ir.CustomGradient)
    if is_annotation and node.operation not in _MARKS_FOR_LATER_PASSES:
        return operands[0]
    return with_operands(node, operands)
