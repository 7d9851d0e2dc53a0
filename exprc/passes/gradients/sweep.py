"""One backward pass: from a result to its variables, with a rule for each kind of node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from exprc.errors import ArgumentError, InternalError
from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import promote_to, scalar
from exprc.ir.builders.reductions import accumulate
from exprc.ir.builders.views import broadcast_to, expand_dims, take_run
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological
from exprc.passes.axis_names import name_axes
from exprc.passes.gradients.attention import Attention, written_out
from exprc.passes.gradients.custom import custom_flows
from exprc.passes.gradients.pointwise import pointwise_flows
from exprc.passes.gradients.rules import product_flows, reduction_flow, scan_flows, scatter_flows
from exprc.passes.gradients.saving import Forward
from exprc.passes.gradients.shares import Flow, Share, beneath, total, zeros_like
from exprc.passes.gradients.usage import Usage, union


def gradients(output: Node, variables: Sequence[Node]) -> dict[Node, Node]:
    """Of one number. Gradients are float32 or wider until a result is stored."""
    seed = full(output.shape, scalar(1), output.dtype.arithmetic)
    found = _Sweep(output, variables).run(seed, Usage.of_output(output.shape))
    return {x: promote_to(found[x][0] if x in found else zeros_like(x), x.dtype) for x in variables}


def _differentiable_operands(node: Node) -> Sequence[Node]:
    if node.dtype.kind != "f" or node.operation == ir.Mark("constant"):
        return ()
    return _custom_inputs(node) if isinstance(node.operation, ir.CustomGradient) else node.operands


def _custom_inputs(node: Node) -> Sequence[Node]:
    return node.operands[2 : 1 + len(node.operands) // 2]


class _Sweep:
    def __init__(self, output: Node, variables: Sequence[Node]) -> None:
        self.order, self.variables = topological([output]), set(variables)
        self.names = name_axes(self.order)
        self.forward = Forward(self.order, self.names)
        self.active = set(variables)
        for node in self.order:
            if not self.active.isdisjoint(_differentiable_operands(node)):
                self.active.add(node)
            if isinstance(node.operation, ir.CustomGradient) and node.operands[0] in self.active:
                self._check_captures(node)
        self.shares: dict[Node, list[Share]] = defaultdict(list)
        self.usages: dict[Node, list[Usage]] = defaultdict(list)

    def _check_captures(self, node: Node) -> None:
        inputs, reached = set(_custom_inputs(node)), {node.operands[0]}
        for each in reversed(topological([node.operands[0]], without=inputs)):
            reached.update(_differentiable_operands(each) if each in reached else ())
        if self.variables & reached - inputs:
            raise ArgumentError(
                "captured-variable",
                "a function with a hand-written backward reads a value that needs a gradient, and is not an argument "
                "by itself. Pass it as one, or wrap it in exprc.stop_gradient.",
            )

    def run(self, seed: Node, usage: Usage) -> dict[Node, tuple[Node, list[Usage]]]:
        """From the output's gradient and usage to those of each variable that is reached, a usage for each reader."""
        found = {}
        self._give(Flow(self.order[-1], seed, usage), self.order[-1])
        for node in reversed(self.order):
            if not (shares := self.shares.pop(node, None)):
                continue
            if node in self.variables:
                shares = [Share(total(node, shares))]
                found[node] = shares[0].value, self.usages[node]
            if self.active.isdisjoint(_differentiable_operands(node)):
                continue
            usage = union(self.usages.pop(node))
            if isinstance(node.operation, ir.Rearrange | ir.Reshape | ir.Slice | ir.Gather):
                is_gather, source = isinstance(node.operation, ir.Gather), node.operands[0]
                self.shares[source] += [Share(total(node, shares), (node,))] if is_gather else beneath(node, shares)
                self.usages[source].append(usage.beneath(node))
            else:
                for flow in self._rule(node, total(node, shares), usage):
                    self._give(flow, node)
        return found

    def _give(self, flow: Flow, reader: Node) -> None:
        """Sums over the axes that broadcasting added, also where they only happen to have length 1."""
        node, gradient, usage = flow
        if gradient is None or node not in self.active:
            return
        gradient = expand_dims(gradient, range(node.ndim - gradient.ndim))
        extra, own = gradient.ndim - node.ndim, []
        for axis in range(-node.ndim, 0):
            is_added = (
                isinstance(reader.operation, ir.Pointwise)
                and self.names[node][axis] is None is not self.names[reader][axis]
            )
            own += [axis + node.ndim] * (is_added or node.shape[axis] == 1 != gradient.shape[axis])
        if extra or own:
            summed = accumulate("add", gradient, (*range(extra), *(extra + k for k in own)), False)
            gradient = expand_dims(summed, own)
        gradient = gradient if gradient.shape == node.shape else broadcast_to(gradient, node.shape)
        self.shares[node].append(Share(promote_to(gradient, node.dtype.arithmetic)))
        self.usages[node].append(usage.summed(node.shape, [k - node.ndim for k in own]))

    def _rule(self, node: Node, gradient: Node, usage: Usage) -> Iterator[Flow]:
        """`gradient` is 0 outside `usage`, and each rule keeps that true of what it gives."""
        again, operands = self.forward.again, node.operands
        match node.operation:
            case ir.Elementwise() | ir.Cast():
                yield from pointwise_flows(node, gradient, usage, [*map(again, (node, *operands))], self.names)
            case ir.Broadcast() | ir.Mark():
                yield Flow(operands[0], gradient, usage)
            case ir.Concat(axis):
                start = 0
                for piece in operands:
                    count = piece.shape[axis]
                    yield Flow(piece, take_run(gradient, axis, start, count), usage.run(axis - node.ndim, start, count))
                    start += count
            case ir.Reduce():
                yield reduction_flow(node, gradient, usage, self.forward, self.names)
            case ir.Matmul():
                yield from product_flows(operands, [*map(again, operands)], gradient, usage)
            case ir.Attention("average"):
                yield from Attention(node, gradient, usage, self.forward, self.active, self.names).flows()
            case ir.Attention():
                marked = [make(ir.Mark("variable"), operand) for operand in operands]
                reached = _Sweep(written_out(node.operation, *marked), marked).run(gradient, usage)
                for variable, (share, usages) in reached.items():
                    yield Flow(variable.operands[0], share, union(usages))
            case ir.Scan():
                yield from scan_flows(node, [*map(again, operands)], gradient, usage)
            case ir.Scatter():
                yield from scatter_flows(node, gradient, usage)
            case ir.CustomGradient():
                yield from custom_flows(node, gradient, usage)
            case other:
                raise InternalError("unknown-operation", f"no gradient for {other}.")
