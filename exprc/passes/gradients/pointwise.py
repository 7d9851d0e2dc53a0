"""Applies the op table's derivatives to nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from exprc.ir import operations as ir
from exprc.ir.build.elementwise import apply, promote_to
from exprc.ir.nodes import Node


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


def pointwise_gradients(node: Node, gradient: Node, result: Node, operands: Sequence[Node]) -> list[Node | None]:
    """For each operand of an elementwise op or a cast, before any sum over a broadcast. Rounding passes it on."""
    if not isinstance(node.operation, ir.Elementwise):
        return [gradient]
    given = [promote_to(x, dtype.arithmetic) for x, dtype in zip(operands, node.step.operand_dtypes, strict=True)]
    values = (promote_to(x, node.dtype.arithmetic) for x in (gradient, result))
    found = node.operation.op.derivative(_Ops(), *map(_Symbol, (*values, *given)))
    return [symbol and symbol.node for symbol in found]
