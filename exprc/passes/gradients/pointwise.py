"""Applies the op table's derivatives to nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.nodes import Node
from exprc.passes.axis_names import Names
from exprc.passes.gradients.shares import Flow
from exprc.passes.gradients.usage import Usage

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")
# These pass a gradient on without multiplying it, so a 0 stays 0.
_WITHOUT_SLOPE = ("add", "subtract", "negative", "positive", "where", *_EXTREMES)


def _operator(op: str, reflected: bool = False) -> Callable[[_Symbol, Any], _Symbol]:
    return lambda self, other: _applied(op, *((other, self) if reflected else (self, other)))


class _Symbol:
    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "subtract", "multiply", "divide"))
    __rsub__, __rmul__ = _operator("subtract", reflected=True), _operator("multiply", reflected=True)

    def __neg__(self) -> _Symbol:
        return _applied("negative", self)


def _applied(op: str, *operands: _Symbol | float) -> _Symbol:
    return _Symbol(apply(op, *(x.node if isinstance(x, _Symbol) else x for x in operands)))


class _Ops:
    def __getattr__(self, op: str) -> Callable[..., _Symbol]:
        return lambda *operands: _applied(op, *operands)


def pointwise_flows(
    node: Node, gradient: Node, usage: Usage, values: Sequence[Node], names: Mapping[Node, Names]
) -> Iterator[Flow]:
    """For an elementwise op or a cast, before any sum over a broadcast. `values` are its own and its operands'."""
    result, *operands = values
    found = _gradients(node, gradient, usage, result, operands)
    for operand, share, used in zip(node.operands, found, _usages(node, usage, operands, names), strict=True):
        is_masked_product = node.operation is ir.ELEMENTWISE["multiply"] and used is not usage
        yield Flow(operand, used.masked(share) if share and is_masked_product else share, used)


def _gradients(node: Node, gradient: Node, usage: Usage, result: Node, operands: Sequence[Node]) -> list[Node | None]:
    """`gradient` is 0 outside `usage`, and so are these. Rounding passes it on."""
    if not isinstance(node.operation, ir.Elementwise):
        return [gradient]
    op = node.operation.op
    given = [promote_to(x, dtype.arithmetic) for x, dtype in zip(operands, node.typed.operand_dtypes, strict=True)]
    if op.name == "multiply":  # the gradient stays a product, which a weighted scan is recognised by
        given = [*map(usage.masked, given)]
    values = (promote_to(x, node.dtype.arithmetic) for x in (gradient, result))
    found = [symbol and symbol.node for symbol in op.derivative(_Ops(), *map(_Symbol, (*values, *given)))]
    return found if op.name in ("multiply", *_WITHOUT_SLOPE) else [x and usage.masked(x) for x in found]


def _usages(node: Node, usage: Usage, operands: Sequence[Node], names: Mapping[Node, Names]) -> list[Usage]:
    name = node.operation.op.name if isinstance(node.operation, ir.Elementwise) else None
    if name == "where":
        return [usage, *usage.branches(operands[0], names[node.operands[0]])]
    if name in _EXTREMES:
        shares = _gradients(node, scalar(1.0), usage.everywhere(node.shape), node, operands)
        return [usage.only(share, names[node]) if share else usage for share in shares]
    if name == "multiply":
        pairs = zip(node.operands[::-1], operands[::-1], operands, strict=True)
        # A NaN or an infinity gets past a factor of False.
        return [
            usage.only(apply("logical_or", factor, apply("logical_not", apply("isfinite", x))), names[node])
            if _is_mask(other)
            else usage
            for other, factor, x in pairs
        ]
    return [usage] * len(operands)


def _is_mask(node: Node) -> bool:
    while isinstance(node.operation, ir.Cast | ir.View) and node.dtype is not BOOL:
        (node,) = node.operands
    return node.dtype is BOOL
