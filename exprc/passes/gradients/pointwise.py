"""The rule for elementwise ops and casts, which applies the derivatives in the op table to nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.elementwise.complex_table import complex_derivative
from exprc.ir.graph.nodes import Node
from exprc.passes.axis_names import Names
from exprc.passes.gradients.contributions import Contribution
from exprc.passes.gradients.usage import Usage

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")
# These pass a gradient on without multiplying it, so a 0 stays 0.
_WITHOUT_SLOPE = ("add", "subtract", "negative", "positive", "where", *_EXTREMES)


def pointwise_rule(
    node: Node, gradient: Node, usage: Usage, value_of: Callable[[Node], Node], names: Mapping[Node, Names]
) -> Iterator[Contribution]:
    """Yield a contribution for each operand, in the node's own shape.

    `value_of` gives the value that the backward pass should read for the node or for one of its operands.
    """
    result = value_of(node)
    values = [value_of(operand) for operand in node.operands]
    gradients = _operand_gradients(node, gradient, usage, result, values)
    usages = _operand_usages(node, usage, values, names)
    is_product = node.operation is ir.ELEMENTWISE["multiply"]
    for operand, operand_gradient, operand_usage in zip(node.operands, gradients, usages, strict=True):
        is_multiplied_by_mask = is_product and operand_usage is not usage
        if operand_gradient is not None and is_multiplied_by_mask:
            operand_gradient = operand_usage.masked(operand_gradient)
        yield Contribution(operand, operand_gradient, operand_usage)


def _operand_gradients(
    node: Node, gradient: Node, usage: Usage, result: Node, values: Sequence[Node]
) -> list[Node | None]:
    """Return each operand's gradient, given the values of the node and of its operands. All are 0 outside `usage`."""
    if not isinstance(node.operation, ir.Elementwise):
        return [gradient]  # A cast passes the gradient on, even if it rounds.
    op = node.operation.op
    values = [promote_to(x, dtype.arithmetic) for x, dtype in zip(values, node.typed.operand_dtypes, strict=True)]
    if op.name == "multiply":
        # Masking the factors leaves the gradient a product, which is what a weighted scan is recognised by.
        values = [usage.masked(value) for value in values]
    arguments = [promote_to(gradient, node.dtype.arithmetic), promote_to(result, node.dtype.arithmetic), *values]
    derivative = complex_derivative(op) if values[-1].dtype.is_complex else op.derivative
    symbols = derivative(_SymbolicOps(), *map(_Symbol, arguments))
    gradients = [None if symbol is None else symbol.node for symbol in symbols]
    if op.name == "multiply" or op.name in _WITHOUT_SLOPE:
        return gradients
    return [None if each is None else usage.masked(each) for each in gradients]


def _operand_usages(node: Node, usage: Usage, values: Sequence[Node], names: Mapping[Node, Names]) -> list[Usage]:
    """Return each operand's usage. It is `usage` itself unless the op drops some of the operand's elements."""
    op_name = node.operation.op.name if isinstance(node.operation, ir.Elementwise) else None
    if op_name == "where":
        return [usage, *usage.split_by(values[0], names[node.operands[0]])]
    if op_name in _EXTREMES:
        # An operand is used where its slope is not 0.
        slopes = _operand_gradients(node, scalar(1.0), usage.everywhere(node.shape), node, values)
        return [usage if slope is None else usage.where(slope, names[node]) for slope in slopes]
    usages = [usage] * len(values)
    if op_name == "multiply":
        for number, other in ((0, 1), (1, 0)):
            if _is_mask(node.operands[other]):
                # A NaN or an infinity gets past a factor of False.
                is_not_finite = apply("logical_not", apply("isfinite", values[number]))
                usages[number] = usage.where(apply("logical_or", values[other], is_not_finite), names[node])
    return usages


def _is_mask(node: Node) -> bool:
    """Tell whether the node is an array of bools, perhaps behind views and casts."""
    while isinstance(node.operation, ir.Cast | ir.View) and node.dtype is not BOOL:
        (node,) = node.operands
    return node.dtype is BOOL


class _Symbol:
    """A Symbol gives a node the operators that the op table's derivatives are written with."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __add__(self, other: _Symbol | float) -> _Symbol:
        return _apply_to_symbols("add", self, other)

    def __sub__(self, other: _Symbol | float) -> _Symbol:
        return _apply_to_symbols("subtract", self, other)

    def __rsub__(self, other: float) -> _Symbol:
        return _apply_to_symbols("subtract", other, self)

    def __mul__(self, other: _Symbol | float) -> _Symbol:
        return _apply_to_symbols("multiply", self, other)

    def __rmul__(self, other: float) -> _Symbol:
        return _apply_to_symbols("multiply", other, self)

    def __truediv__(self, other: _Symbol | float) -> _Symbol:
        return _apply_to_symbols("divide", self, other)

    def __neg__(self) -> _Symbol:
        return _apply_to_symbols("negative", self)


class _SymbolicOps:
    """This is the `f` of a derivative in the op table. Each attribute applies the op of its name, as in `f.cos(x)`."""

    def __getattr__(self, op_name: str) -> Callable[..., _Symbol]:
        return lambda *operands: _apply_to_symbols(op_name, *operands)


def _apply_to_symbols(op_name: str, *operands: _Symbol | float) -> _Symbol:
    return _Symbol(apply(op_name, *(x.node if isinstance(x, _Symbol) else x for x in operands)))
