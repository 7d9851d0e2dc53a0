"""One backward pass: from a result to its variables, with a rule for each kind of node."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from exprc.errors import ArgumentError, InternalError
from exprc.ir import operations as ir
from exprc.ir.build import indexing
from exprc.ir.build.elementwise import apply, cast, parameter, promote_to
from exprc.ir.build.makers import full, indices
from exprc.ir.build.reductions import accumulate, matmul
from exprc.ir.build.scans import scan, shifted_resets
from exprc.ir.build.views import broadcast_to, expand_dims, rearrange, reshape, swapaxes, take_run
from exprc.ir.dtypes import INT32, INT64
from exprc.ir.nodes import Node, make, topological, with_operands
from exprc.passes.axes import name_axes
from exprc.passes.gradients.folds import Attention, written_out
from exprc.passes.gradients.pointwise import pointwise_gradients
from exprc.passes.gradients.saving import Forward
from exprc.passes.gradients.shares import Share, beneath, total, zeros_like

_Shares = Iterator[tuple[Node, Node | None]]  # operands, each with a gradient that may still be broadcast


def gradients(output: Node, seed: Node | None, variables: Sequence[Node]) -> dict[Node, Node]:
    """`seed` is the gradient at `output`, by default 1. Gradients are float32 or wider until a result is stored."""
    sweep = _Sweep(output, variables)
    sweep.give(output, full(output.shape, parameter(1), output.dtype.arithmetic) if seed is None else seed, output)
    found = sweep.run()
    return {x: promote_to(found.get(x) or zeros_like(x), x.dtype) for x in variables}


def _differentiable_operands(node: Node) -> Sequence[Node]:
    if node.dtype.kind != "f" or node.operation == ir.Mark("constant"):
        return ()
    return _custom_inputs(node) if isinstance(node.operation, ir.Custom) else node.operands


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
            if isinstance(node.operation, ir.Custom) and node.operands[0] in self.active:
                self._check_captures(node)
        self.shares: dict[Node, list[Share]] = defaultdict(list)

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

    def run(self) -> dict[Node, Node]:
        found = {}
        for node in reversed(self.order):
            if not (shares := self.shares.pop(node, None)):
                continue
            if node in self.variables:
                found[node] = total(node, shares)
                shares = [Share(found[node])]
            if self.active.isdisjoint(_differentiable_operands(node)):
                continue
            if isinstance(node.operation, ir.Rearrange | ir.Reshape | ir.Slice):
                self.shares[node.operands[0]] += beneath(node, shares)
            elif isinstance(node.operation, ir.Gather):
                self.shares[node.operands[0]].append(Share(total(node, shares), (node,)))
            else:
                for operand, gradient in self._rule(node, total(node, shares)):
                    self.give(operand, gradient, node)
        return found

    def give(self, node: Node, gradient: Node | None, reader: Node) -> None:
        """Sums over the axes that broadcasting added, also where they only happen to have length 1."""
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

    def _rule(self, node: Node, gradient: Node) -> _Shares:
        again, operands = self.forward.again, node.operands
        match node.operation:
            case ir.Elementwise() | ir.Cast():
                yield from zip(
                    operands, pointwise_gradients(node, gradient, again(node), [*map(again, operands)]), strict=True
                )
            case ir.Broadcast() | ir.Mark():
                yield operands[0], gradient
            case ir.Concat(axis):
                start = 0
                for piece in operands:
                    yield piece, take_run(gradient, axis, start, piece.shape[axis])
                    start += piece.shape[axis]
            case ir.Reduce(op, axes):
                yield operands[0], self._reduction(node, op.name, axes, expand_dims(gradient, axes))
            case ir.Contract():
                yield from self._product(operands[0], operands[1], gradient)
            case ir.Fold("average"):
                yield from Attention(node, gradient, self.forward, self.active).shares()
            case ir.Fold():
                marked = [make(ir.Mark("variable"), operand) for operand in operands]
                found = gradients(written_out(node.operation, *marked), gradient, marked)
                yield from zip(operands, map(found.get, marked), strict=True)
            case ir.Scan():
                yield from self._scan(node.operation, operands, gradient)
            case ir.Scatter():
                yield from self._scatter(node.operation, operands, gradient)
            case ir.Custom():
                yield from self._custom(node, gradient)
            case other:
                raise InternalError("unknown-operation", f"no gradient for {other}.")

    def _reduction(self, node: Node, op: str, axes: tuple[int, ...], gradient: Node) -> Node:
        if op == "add":
            return broadcast_to(gradient, node.operands[0].shape)
        if op == "multiply":  # the product of the others, without dividing by a zero
            x = self.forward.again(node.operands[0])
            is_zero = apply("equal", x, 0.0)
            safe = apply("where", is_zero, 1.0, x)
            others = apply("divide", accumulate("multiply", safe, axes, True), safe)
            zeros = apply("where", is_zero, x, 0.0)  # a second derivative needs the one other zero as a factor
            count = apply("subtract", accumulate("add", is_zero, axes, True, INT32), cast(is_zero, INT32))
            other = apply(
                "where", apply("equal", count, 1), apply("subtract", accumulate("add", zeros, axes, True), zeros), 0.0
            )
            return apply(
                "multiply", gradient, apply("where", apply("equal", count, 0), others, apply("multiply", other, others))
            )
        # The very values that were compared: one that is computed again may round differently. Ties share.
        x = self.forward.stored(node.operands[0])
        is_extreme = apply(
            "logical_or", apply("equal", x, expand_dims(self.forward.stored(node), axes)), apply("isnan", x)
        )
        ties = accumulate("add", is_extreme, axes, True, gradient.dtype)
        return apply("where", is_extreme, apply("divide", gradient, ties), 0.0)

    def _product(self, left: Node, right: Node, gradient: Node) -> _Shares:
        a, b = self.forward.again(left), self.forward.again(right)
        if left.ndim == 2 < right.ndim:  # the batch joins the sum, where a product for each sample would be stored
            yield left, matmul(_rows(swapaxes(gradient, -1, -2), True), _rows(swapaxes(b, -1, -2)))
        else:
            yield left, matmul(gradient, swapaxes(b, -1, -2))
        if right.ndim == 2 < left.ndim:
            yield right, matmul(_rows(a, True), _rows(gradient))
        else:
            yield right, matmul(swapaxes(a, -1, -2), gradient)

    def _scan(self, operation: ir.Scan, operands: Sequence[Node], gradient: Node) -> _Shares:
        given = dict(zip(operation.roles, operands, strict=True))
        values = {role: promote_to(self.forward.again(x), x.dtype.arithmetic) for role, x in given.items()}
        resets, reverse = values.get("resets"), operation.reverse
        if weights := values.pop("weights", None):
            gradient = expand_dims(gradient, -2)
            yield given["weights"], apply("multiply", scan(**values, reverse=reverse), gradient)
            gradient = apply("multiply", gradient, weights)
        if gradient.shape != given["terms"].shape:
            gradient = broadcast_to(gradient, given["terms"].shape)
        yield given["terms"], scan(gradient, None, resets and shifted_resets(resets, reverse), reverse=not reverse)
        if resets:
            gradient = apply("where", apply("equal", scan(cast(resets, INT32), reverse=reverse), 0), gradient, 0.0)
        yield given["start"], gradient

    def _scatter(self, operation: ir.Scatter, operands: Sequence[Node], gradient: Node) -> _Shares:
        base, value, *places = operands
        subscript = indexing.Subscript(operation.path, tuple(places))
        window = indexing.read(gradient, subscript)
        if operation.accumulate:
            yield from ((base, gradient), (value, window))
            return
        yield base, indexing.write(gradient, subscript, parameter(0))
        if places:  # where an index repeats, only the last value is written
            turns = reshape(indices(math.prod(value.shape)), value.shape)
            last = indexing.read(indexing.write(full(base.shape, parameter(0), INT64), subscript, turns), subscript)
            window = apply("where", apply("equal", last, turns), window, 0.0)
        yield value, window

    def _custom(self, node: Node, gradient: Node) -> _Shares:
        output, cotangent, *rest = node.operands
        inputs, formulas = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        new = {cotangent: promote_to(gradient, cotangent.dtype)}
        for each in topological(formulas, without=[output, cotangent, *inputs]):
            new[each] = with_operands(each, tuple([new.get(operand, operand) for operand in each.operands]))
        yield from ((operand, new.get(formula, formula)) for operand, formula in zip(inputs, formulas, strict=True))


def _rows(node: Node, transposed: bool = False) -> Node:
    """With all axes but the last made one."""
    flat = reshape(node, (math.prod(node.shape[:-1]), node.shape[-1]))
    return rearrange(flat, (1, 0)) if transposed else flat
