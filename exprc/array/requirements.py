"""Tells the tracer where NumPy would raise because of an array's values.

A *requirement* is a boolean expression that must hold everywhere, with the error to raise if it does not. The tracer
tests it before anything happens that the error would have prevented. Outside `jit`, no requirement is recorded.
Each function takes `from_node`, the constructor of `Expr`, to write its condition with.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.operands import contains_symbolic, is_expr, node_of
from exprc.array.protocol import Indices, is_tracing, require
from exprc.engines.backend import fault_error
from exprc.errors import ArgumentError
from exprc.ir.builders import indexing
from exprc.ir.builders.elementwise import Operand, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node
from exprc.ir.kernel.kernel import Fault

if TYPE_CHECKING:
    from exprc.array.expr import Expr


def indices_in_range(
    from_node: Callable[[Node], Expr], source: Node, subscript: indexing.Subscript, result: Node
) -> None:
    """Require that the subscript's arrays of indices stay inside `source`. `result` is the read or the write."""
    if not (subscript.indices and is_tracing()):
        return
    *views, gather = subscript.path
    assert isinstance(gather, ir.Gather)
    if gather.in_range:
        return
    lengths = indexing.read(source, indexing.Subscript(tuple(views))).shape[gather.axis :]
    for index, length in zip(subscript.indices, lengths, strict=False):
        least, greatest = index.dtype.limits
        if least < -length or greatest >= length:
            _require_in_range(from_node(index), length, result)


def _require_in_range(index: Expr, length: int, result: Node) -> None:
    error = fault_error(Fault.INDEX_OUT_OF_RANGE)
    require(lambda: (index >= -length) & (index < length), error, result, Indices(index._node, length))


def exponents_not_negative(from_node: Callable[[Node], Expr], exponent: Operand, result: Node) -> None:
    """Require that no integer is raised to a negative power. `result` is the power."""
    if isinstance(exponent, Node) and exponent.dtype.kind == "i" and result.dtype.is_integer:
        require(lambda: from_node(exponent) >= 0, fault_error(Fault.NEGATIVE_POWER), result)


def assigned_numbers_fit(from_node: Callable[[Node], Expr], value: Any, dtype: DType) -> None:
    """Require that numbers which are assigned to an array of integers fit its dtype.

    NumPy converts an array to integers silently, but refuses a number, or a list of numbers, that they cannot hold.
    """
    is_numbers = isinstance(value, float | np.number | list | tuple) or (is_expr(value) and value._is_number())
    if not (dtype.is_integer and is_numbers):
        return
    if not contains_symbolic([value]):
        np.empty(np.shape(value), dtype.numpy)[...] = value  # This lets NumPy raise its own errors.
    source = node_of(value)
    if np.can_cast(source.dtype.arithmetic.numpy, dtype.numpy):
        return
    number = from_node(promote_to(source, source.dtype.arithmetic))
    least, greatest = dtype.limits
    if source.dtype.kind == "f":
        below, above = least - 1.0, greatest + 1.0
    else:
        below, above = least, min(greatest + 1, 2**64 - 1)
    error = ArgumentError("scalar-overflow", f"a number that is assigned does not fit {dtype}.")
    require(lambda: ((number > below) | (number == least)) & (number < above), error)
