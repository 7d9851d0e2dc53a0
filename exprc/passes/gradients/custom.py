"""Applies a hand-written backward rule, and follows the usage through it as far as its formulas allow."""

from collections.abc import Container, Iterator, Sequence

from exprc.ir.builders.elementwise import cast, promote_to
from exprc.ir.builders.views import broadcast_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.nodes import Node, topological, with_operands
from exprc.passes.gradients.saving import saved
from exprc.passes.gradients.shares import Flow
from exprc.passes.gradients.usage import Usage, union

_WHERE = ir.ELEMENTWISE["where"]


def custom_flows(node: Node, gradient: Node, usage: Usage) -> Iterator[Flow]:
    """The usage holds for elementwise multiples of the gradient.

    Any other formula may add a term of its own, such as a decay, which a dropped element keeps.
    """
    output, cotangent, *rest = node.operands
    inputs, formulas = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    order = topological(formulas, without=[output, cotangent, *inputs])
    new, multiples = {cotangent: promote_to(gradient, cotangent.dtype)}, {cotangent: usage}
    for each in order:
        new[each] = with_operands(each, tuple([new.get(operand, operand) for operand in each.operands]))
        if each.shape == node.shape and each.dtype.kind == "f" and _is_multiple(each, multiples):
            # The number in `where(holds, gradient, 0)` is only known when the plan runs.
            numbers = [x for x in each.operands[1:] if x not in multiples] if each.operation is _WHERE else []
            usages = [multiples[x] for x in each.operands if x in multiples]
            multiples[each] = union([*usages, *(usage.everywhere(node.shape).only(x) for x in numbers)])
            new[each] = multiples[each].masked(new[each]) if len(each.operands) == 2 else new[each]
    if node.operation == ir.CustomGradient(only_moves=True):
        multiples = _moved_usages(node, order, inputs, formulas, usage)
    for operand, formula in zip(inputs, formulas, strict=True):
        yield Flow(operand, new.get(formula, formula), multiples.get(formula) or usage.everywhere(operand.shape))


def _is_multiple(node: Node, multiples: Container[Node]) -> bool:
    """Of the gradient, so that it should be 0 wherever that is."""
    given = [operand in multiples for operand in node.operands]
    if not isinstance(node.operation, ir.Elementwise):
        return isinstance(node.operation, ir.Cast) and given[0]
    match node.operation.op.name:
        case "multiply":
            return any(given)
        case "negative" | "divide":
            return given[0]
        case "add" | "subtract":
            return all(given)
        case "where":
            return any(given[1:]) and all(
                x in multiples or isinstance(x.operation, ir.Scalar) for x in node.operands[1:]
            )
    return False


def _moved_usages(
    node: Node, order: Sequence[Node], inputs: Sequence[Node], formulas: Sequence[Node], usage: Usage
) -> dict[Node, Usage]:
    """A rule that only moves and adds gradients does the same for ones that stand at the used elements.

    One sample or channel stands for all that are used alike, and a choice by the inputs' values counts as made.
    """
    cotangent, of_inputs = node.operands[1], set(inputs)
    shape = [n if axis >= 2 or usage.varies_along(axis - node.ndim) else 1 for axis, n in enumerate(node.shape)]
    new = {cotangent: broadcast_to(promote_to(usage.flags(), cotangent.dtype), shape)}
    for each in order:
        if not of_inputs.isdisjoint(each.operands):
            of_inputs.add(each)
        if any(operand in new for operand in each.operands):
            operands = tuple([new.get(operand, operand) for operand in each.operands])
            is_choice = each.operation is _WHERE and each.operands[0] in of_inputs
            new[each] = operands[1] if is_choice else with_operands(each, operands)
    return {x: usage.everywhere(x.shape).only(saved(cast(new[x], BOOL))) for x in formulas if x in new}
