"""Where NumPy raises because of an array's values. Each function tells the tracer what must hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from exprc.array.expr import Expr, holds_traced, node_of
from exprc.array.protocol import Indices, is_tracing, require
from exprc.engines.backend import fault_error
from exprc.errors import ArgumentError
from exprc.ir.builders import indexing
from exprc.ir.builders.elementwise import Operand, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.ir.kernel.kernel import Fault


def indices_in_range(source: Node, subscript: indexing.Subscript, result: Node) -> None:
    if not (subscript.indices and is_tracing()):
        return
    *views, gather = subscript.path
    assert isinstance(gather, ir.Gather)
    lengths = indexing.read(source, indexing.Subscript(tuple(views))).shape[gather.axis :]
    for index, length in zip(subscript.indices, lengths, strict=False):
        least, greatest = index.dtype.limits
        if least < -length or greatest >= length:
            _require_in_range(Indices(index, length), result)


def _require_in_range(indices: Indices, result: Node) -> None:
    index, length = Expr(indices.node), indices.length
    require(lambda: (index >= -length) & (index < length), fault_error(Fault.INDEX_OUT_OF_RANGE), result, indices)


def exponents_not_negative(exponent: Operand, result: Node) -> None:
    if isinstance(exponent, Node) and exponent.dtype.kind == "i" and result.dtype.is_integer:
        require(lambda: Expr(exponent) >= 0, fault_error(Fault.NEGATIVE_POWER), result)


def assignable(target: Expr, value: Any) -> None:
    """NumPy converts an array to integers in silence, but refuses a number that they cannot hold."""
    dtype = target._node.dtype
    is_numbers = isinstance(value, float | np.number | list | tuple) or (type(value) is Expr and not value.ndim)
    if not (dtype.is_integer and is_numbers):
        return
    if not holds_traced([value]):
        np.empty(np.shape(value), dtype.numpy)[...] = value  # for its errors
    source = node_of(value)
    if np.can_cast(source.dtype.arithmetic.numpy, dtype.numpy):
        return
    number, (least, greatest) = Expr(promote_to(source, source.dtype.arithmetic)), dtype.limits
    bounds = (least - 1.0, greatest + 1.0) if source.dtype.kind == "f" else (least, min(greatest + 1, 2**64 - 1))
    error = ArgumentError("scalar-overflow", f"a number that is assigned does not fit {dtype}.")
    require(lambda: ((number > bounds[0]) | (number == least)) & (number < bounds[1]), error)
