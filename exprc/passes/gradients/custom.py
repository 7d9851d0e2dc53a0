"""This is the rule for a function with a hand-written backward. It follows the usage as far as the formulas allow."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from exprc.ir.builders.complex_numbers import conjugate
from exprc.ir.builders.elementwise import cast, promote_to
from exprc.ir.builders.views import broadcast_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.nodes import Node, topological, with_operands
from exprc.passes.gradients.contributions import Contribution
from exprc.passes.gradients.forward_values import mark_saved
from exprc.passes.gradients.usage import Usage, union

_WHERE = ir.ELEMENTWISE["where"]


class CustomOperands(NamedTuple):
    """These are the operands of a `CustomGradient`, by their roles."""

    output: Node
    cotangent: Node  # This stands for the output's gradient in the formulas.
    inputs: Sequence[Node]
    formulas: Sequence[Node]  # There is one for the gradient of each input.

    @classmethod
    def of(cls, node: Node) -> CustomOperands:
        output, cotangent, *rest = node.operands
        count = len(rest) // 2
        return cls(output, cotangent, rest[:count], rest[count:])


def custom_rule(node: Node, gradient: Node, usage: Usage) -> Iterator[Contribution]:
    """Put the gradient in the place of the cotangent in each formula.

    The usage carries over to a formula that is an elementwise multiple of the gradient. Any other formula may add a
    term of its own, such as a decay, which a dropped element keeps. So all of that input counts as used.

    The formulas take and give complex gradients as the user sees them, which are the conjugates of the sweep's.
    """
    custom = CustomOperands.of(node)
    order = topological(custom.formulas, without=[custom.output, custom.cotangent, *custom.inputs])
    substituted = {custom.cotangent: promote_to(conjugate(gradient), custom.cotangent.dtype)}
    usages = {custom.cotangent: usage}  # Only the multiples of the gradient have one.
    for step in order:
        substituted[step] = with_operands(step, _substitute(step.operands, substituted))
        if step.shape == node.shape and step.dtype.is_inexact and _is_multiple(step, usages):
            usages[step] = _usage_of_multiple(step, usages, usage.everywhere(node.shape))
            if len(step.operands) == 2:  # The other operand may be a NaN.
                substituted[step] = usages[step].masked(substituted[step])
    if node.operation == ir.CustomGradient(only_moves=True):
        usages = _usages_of_moves(custom, order, usage)
    for operand, formula in zip(custom.inputs, custom.formulas, strict=True):
        operand_usage = usages[formula] if formula in usages else usage.everywhere(operand.shape)
        yield Contribution(operand, conjugate(substituted.get(formula, formula)), operand_usage)


def _substitute(nodes: Sequence[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    return tuple([replacements.get(node, node) for node in nodes])


def _is_multiple(node: Node, multiples: Container[Node]) -> bool:
    """Tell whether the node is a multiple of the gradient, so that it should be 0 wherever the gradient is."""
    is_multiple = [operand in multiples for operand in node.operands]
    if not isinstance(node.operation, ir.Elementwise):
        return isinstance(node.operation, ir.Cast) and is_multiple[0]
    match node.operation.op.name:
        case "multiply":
            return any(is_multiple)
        case "negative" | "divide":
            return is_multiple[0]
        case "add" | "subtract":
            return all(is_multiple)
        case "where":
            others = [branch for branch in node.operands[1:] if branch not in multiples]
            return any(is_multiple[1:]) and all(isinstance(other.operation, ir.Scalar) for other in others)
    return False


def _usage_of_multiple(node: Node, usages: Mapping[Node, Usage], everywhere: Usage) -> Usage:
    parts = [usages[operand] for operand in node.operands if operand in usages]
    if node.operation is _WHERE:
        # The number in `where(condition, gradient, 0)` is only known when the plan runs. Unless it is 0, all is used.
        parts += [everywhere.where(branch) for branch in node.operands[1:] if branch not in usages]
    return union(parts)


def _usages_of_moves(custom: CustomOperands, order: Sequence[Node], usage: Usage) -> dict[Node, Usage]:
    """Return the usage of each formula of a backward that only moves, chooses and adds gradients.

    The formulas are run on an array with ones at the used elements, and an input is used where they give more than 0.
    They leave the first two axes alone, so one sample or channel stands for all that are used alike. A choice that
    depends on the inputs' values counts as made.
    """
    cotangent = custom.cotangent
    shape = list(cotangent.shape)
    for axis in range(min(2, cotangent.ndim)):
        if not usage.varies_along(axis - cotangent.ndim):
            shape[axis] = 1
    counts = {cotangent: broadcast_to(promote_to(usage.mask(), cotangent.dtype), shape)}
    depends_on_inputs = set(custom.inputs)
    for step in order:
        if not depends_on_inputs.isdisjoint(step.operands):
            depends_on_inputs.add(step)
        if any(operand in counts for operand in step.operands):
            operands = _substitute(step.operands, counts)
            is_choice = step.operation is _WHERE and step.operands[0] in depends_on_inputs
            counts[step] = operands[1] if is_choice else with_operands(step, operands)
    return {
        formula: usage.everywhere(formula.shape).where(mark_saved(cast(counts[formula], BOOL)))
        for formula in custom.formulas
        if formula in counts
    }
