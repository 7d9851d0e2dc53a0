"""The reverse sweep, which walks from an output back to its variables and applies a rule at each node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from exprc.errors import ArgumentError, DTypeError, InternalError
from exprc.ir.builders.complex_numbers import conjugate
from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.reductions import accumulate
from exprc.ir.builders.views import broadcast_to, expand_dims
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological
from exprc.ir.graph.origins import tracked
from exprc.passes.axis_names import name_axes
from exprc.passes.gradients.attention import AttentionRule, expand_attention
from exprc.passes.gradients.contributions import (
    Contribution,
    GradientTerm,
    WritableView,
    sum_terms,
    terms_of_source,
    zero_gradient,
)
from exprc.passes.gradients.control_flow import branch_rule, loop_rule
from exprc.passes.gradients.custom import CustomOperands, custom_rule
from exprc.passes.gradients.forward_values import ForwardValues
from exprc.passes.gradients.pointwise import pointwise_rule
from exprc.passes.gradients.rules import concat_rule, matmul_rule, reduce_rule, scan_rule, scatter_rule
from exprc.passes.gradients.usage import Usage, union
from exprc.passes.gradients.windows import shear_rule, window_rule


def gradients(output: Node, variables: Sequence[Node]) -> dict[Node, Node]:
    """Return the gradient of `output`, which is one number, with respect to each variable.

    Gradients are float32 or wider on the way, and are rounded to a variable's dtype only when they are stored. The
    sweep multiplies by complex derivatives as they are, so the direction of steepest ascent is its result's conjugate.
    """
    seed = full(output.shape, scalar(1), output.dtype.arithmetic)
    reached = _ReverseSweep([output], variables).run([seed], [Usage.of_output(output.shape)])
    results = {}
    for variable in variables:
        gradient = reached[variable].gradient if variable in reached else zero_gradient(variable)
        results[variable] = promote_to(conjugate(gradient), variable.dtype)
    return results


def _sweep_body(seeds: Sequence[tuple[Node, Node]], variables: Sequence[Node], sums: Mapping[Node, Node]) -> list[Node]:
    """This is the `Sweep` over the body of a loop or a branch, all of whose results count as used."""
    outputs, usage = [output for output, _ in seeds], Usage.of_output(())
    sweep = _ReverseSweep(outputs, variables)
    for variable, total in sums.items():
        sweep.start_from(variable, total, usage)
    reached = sweep.run([seed for _, seed in seeds], [usage.everywhere(output.shape) for output in outputs])
    return [reached[x].gradient if x in reached else sums.get(x) or zero_gradient(x) for x in variables]


class _VariableGradient(NamedTuple):
    gradient: Node
    usages: list[Usage]  # There is one for each reader. Their union is left to the callers that need it.


class _ReverseSweep:
    """Holds what each node has received from the readers that the sweep has visited so far."""

    def __init__(self, outputs: Sequence[Node], variables: Sequence[Node]) -> None:
        self._outputs = outputs
        self._origins = tracked.get()
        self._order = topological(outputs)
        self._variables = set(variables)
        self._active = _active_nodes(self._order, self._variables)
        self._names = name_axes(self._order)
        self._forward = ForwardValues(self._order, self._names)
        self._terms: dict[Node, list[GradientTerm]] = defaultdict(list)
        self._usages: dict[Node, list[Usage]] = defaultdict(list)
        # For each loop and branch, these are the gradients of its outputs by number.
        self._of_outputs: dict[Node, dict[int, Node]] = defaultdict(dict)

    def start_from(self, variable: Node, total: Node, usage: Usage) -> None:
        """Have the variable's gradient added to `total`, which is done in place where only a part of it changes."""
        self._terms[variable].append(GradientTerm(total))
        self._usages[variable].append(usage.everywhere(variable.shape))

    def run(self, seeds: Sequence[Node], output_usages: Sequence[Usage]) -> dict[Node, _VariableGradient]:
        """Carry the outputs' gradients and usages back, and return those of each variable that they reach."""
        reached = {}
        for output, seed, usage in zip(self._outputs, seeds, output_usages, strict=True):
            self._receive(Contribution(output, seed, usage), reader=output)
        for node in reversed(self._order):
            if node in self._of_outputs:
                self._pass_through_control(node, output_usages[0])
            terms = self._terms.pop(node, None)
            if not terms:
                continue
            usages = self._usages.pop(node)
            if node in self._variables:
                gradient = sum_terms(node, terms)
                reached[node] = _VariableGradient(gradient, usages)
                terms = [GradientTerm(gradient)]  # A variable may itself depend on another.
            if not self._active.isdisjoint(_differentiable_operands(node)):
                self._pass_to_operands(node, terms, union(usages))
        return reached

    def _pass_through_control(self, node: Node, any_usage: Usage) -> None:
        """Give the operands of a loop or a branch their gradients. All of their elements count as used."""
        given = dict(sorted(self._of_outputs.pop(node).items()))
        match node.operation:
            case ir.Loop():
                found = loop_rule(node, given, self._active, _sweep_body, _active_nodes)
            case ir.Branch():
                found = branch_rule(node, given, self._active, _sweep_body)
            case ir.HostCall(_, name):
                raise DTypeError("gradient-lost", f"{name} has no gradient. Pass its operands through stop_gradient.")
        for operand, gradient in found:
            self._receive(Contribution(operand, gradient, any_usage.everywhere(operand.shape)), reader=node)

    def _pass_to_operands(self, node: Node, terms: Sequence[GradientTerm], usage: Usage) -> None:
        if isinstance(node.operation, ir.Output):
            self._of_outputs[node.operands[0]][node.operation.number] = sum_terms(node, terms)
        elif isinstance(node.operation, WritableView):
            source = node.operands[0]
            self._terms[source] += terms_of_source(node, terms)
            self._usages[source].append(usage.through_view(node))
        else:
            for contribution in self._apply_rule(node, sum_terms(node, terms), usage):
                self._receive(contribution, reader=node)

    def _apply_rule(self, node: Node, gradient: Node, usage: Usage) -> Iterable[Contribution]:
        """Return what the node contributes to its operands. `gradient` is 0 outside `usage`, and so are those."""
        forward, names = self._forward, self._names
        match node.operation:
            case ir.Elementwise() | ir.Cast():
                return pointwise_rule(node, gradient, usage, forward.recomputed, names)
            case ir.Broadcast() | ir.Mark():
                return [Contribution(node.operands[0], gradient, usage)]
            case ir.Concat():
                return concat_rule(node, gradient, usage)
            case ir.Window():
                return [window_rule(node, gradient, usage)]
            case ir.Shear():
                return [shear_rule(node, gradient, usage)]
            case ir.Reduce():
                return [reduce_rule(node, gradient, usage, forward, names)]
            case ir.Matmul():
                return matmul_rule(node, gradient, usage, forward)
            case ir.Attention("average"):
                return AttentionRule(node, gradient, usage, forward, self._active, names).contributions()
            case ir.Attention():
                return _expanded_attention_rule(node, gradient, usage)
            case ir.Scan():
                return scan_rule(node, gradient, usage, forward)
            case ir.Scatter():
                return scatter_rule(node, gradient, usage, forward)
            case ir.CustomGradient():
                return custom_rule(node, gradient, usage)
        raise InternalError("unknown-operation", f"no gradient for {node.operation}.")

    def _receive(self, contribution: Contribution, reader: Node) -> None:
        """Bring a contribution to its operand's shape, by summing over the axes that were broadcast, and record it."""
        node, gradient, usage = contribution
        if gradient is None or node not in self._active:
            return
        if gradient.dtype.is_complex and not node.dtype.is_complex:
            gradient = apply("real", gradient)
        gradient = expand_dims(gradient, range(node.ndim - gradient.ndim))
        leading = gradient.ndim - node.ndim
        stretched = self._stretched_axes(node, reader, gradient)
        if leading or stretched:
            summed_axes = [*range(leading), *(gradient.ndim + axis for axis in stretched)]
            gradient = expand_dims(accumulate("add", gradient, summed_axes, keepdims=False), stretched)
        if gradient.shape != node.shape:
            gradient = broadcast_to(gradient, node.shape)
        self._terms[node].append(GradientTerm(promote_to(gradient, node.dtype.arithmetic)))
        self._usages[node].append(usage.unbroadcast(node.shape, stretched))
        if self._origins:  # A gradient comes from the line of the forward operation whose rule has made it.
            self._origins.label([self._terms[node][-1].value], self._origins.of([reader]))

    def _stretched_axes(self, node: Node, reader: Node, gradient: Node) -> list[int]:
        """Return the node's axes, counted from the end, along which the reader broadcasts it.

        The names show a broadcast even to a length of 1. Summing there too gives a formula one graph at every size.
        """
        is_pointwise = isinstance(reader.operation, ir.Pointwise)
        axes = []
        for axis in range(-node.ndim, 0):
            gains_name = is_pointwise and self._names[node][axis] is None and self._names[reader][axis] is not None
            gains_length = node.shape[axis] == 1 and gradient.shape[axis] != 1
            if gains_name or gains_length:
                axes.append(axis)
        return axes


def _expanded_attention_rule(node: Node, gradient: Node, usage: Usage) -> Iterator[Contribution]:
    """Differentiate a part of attention that has no rule of its own, by a sweep over its definition."""
    assert isinstance(node.operation, ir.Attention)
    variables = [make(ir.Mark("variable"), operand) for operand in node.operands]
    definition = expand_attention(node.operation, *variables)
    for variable, reached in _ReverseSweep([definition], variables).run([gradient], [usage]).items():
        yield Contribution(variable.operands[0], reached.gradient, union(reached.usages))


def _differentiable_operands(node: Node) -> Sequence[Node]:
    if not node.dtype.is_inexact or node.operation == ir.Mark("constant"):
        return ()
    if isinstance(node.operation, ir.CustomGradient):
        return CustomOperands.of(node).inputs
    return node.operands


def _active_nodes(order: Sequence[Node], variables: set[Node]) -> set[Node]:
    """Return the variables, and the nodes that depend on one through differentiable operands."""
    active = set(variables)
    for node in order:
        if not active.isdisjoint(_differentiable_operands(node)):
            active.add(node)
        if isinstance(node.operation, ir.CustomGradient) and node.operands[0] in active:
            _refuse_captured_variables(CustomOperands.of(node), variables)
    return active


def _refuse_captured_variables(custom: CustomOperands, variables: set[Node]) -> None:
    """Raise if a function reaches a variable other than through its inputs, since its backward would miss that."""
    inputs = set(custom.inputs)
    reached = {custom.output}
    for node in reversed(topological([custom.output], without=inputs)):
        if node in reached:
            reached.update(_differentiable_operands(node))
    if variables & (reached - inputs):
        raise ArgumentError(
            "captured-variable",
            "a function with a hand-written backward reads a value that needs a gradient, and is not an argument "
            "by itself. Pass it as one, or wrap it in exprc.stop_gradient.",
        )
