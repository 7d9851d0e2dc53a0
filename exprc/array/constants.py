"""Finds and evaluates the constants of a traced function, such as `np.arange(5) / 4`.

A *constant* is an expression that depends on nothing outside the function, so it is the same on every call. Python may
therefore ask for its values, and the call can still be replayed. A *table* is a constant that has been evaluated once
into an array.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exprc.array.protocol import is_tracing
from exprc.engines.tensor import leaf_node
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Parameter
from exprc.ir.graph.interpreter import interpret
from exprc.ir.graph.nodes import Node, rewrite, topological, with_operands
from exprc.support.symbolic import Size, has_sizes

# A constant of up to this many elements may become a table. A larger one stays a formula, which each kernel computes.
MAX_TABLE = 1 << 16

# These operations have no value until a pass has replaced them.
_UNRESOLVED = (ir.Mark, ir.CustomGradient, ir.Backward, ir.Gradient, ir.OnGrid, ir.ResolveGrid, ir.WithGrid)


class Varying(Node):
    """A leaf of this class holds an array or number that may be different on the next call."""

    __slots__ = ()


def _may_be_constant(node: Node) -> bool:
    """Return whether the node is a constant, provided that its operands are."""
    is_unknown = isinstance(node, Varying) or type(node.value) in (Parameter, Size) or has_sizes(node.shape)
    return not (is_unknown or isinstance(node.operation, (*_UNRESOLVED, ir.Control)))  # NumPy is slow at a loop.


def is_constant(node: Node) -> bool:
    """Return whether the node is a constant of the function that is being traced. Outside a trace, none is."""
    if not is_tracing():
        return False
    stack, seen = [node], {node}
    while stack:
        if not _may_be_constant(top := stack.pop()):
            return False
        stack += [operand for operand in top.operands if operand not in seen]
        seen.update(top.operands)
    return True


def value_of(node: Node) -> NDArray[Any]:
    """Evaluate a constant. The array is read-only, because a write to it would not reach the expression."""
    value = np.array(interpret([node])[0])
    value.flags.writeable = False
    return value


class _Ingredients(NamedTuple):
    """This says what a constant is made of, counting all the nodes below it."""

    has_numpy_source: bool  # Some node came from a function such as `np.arange` or `np.zeros`.
    has_float_arithmetic: bool


def with_tables(roots: Sequence[Node], made_by_numpy: set[Node]) -> list[Node]:
    """Replace small constants by tables, if they do float arithmetic on one of the nodes in `made_by_numpy`.

    Without `jit`, NumPy would have computed those arrays too. Only the outermost small constants are replaced.
    """
    constants: dict[Node, _Ingredients] = {}
    candidates = set(roots)
    for node in topological(roots):
        if _may_be_constant(node) and all(operand in constants for operand in node.operands):
            operands = [constants[operand] for operand in node.operands]
            is_float_arithmetic = isinstance(node.operation, ir.Elementwise) and node.dtype.is_inexact
            constants[node] = _Ingredients(
                node in made_by_numpy or any(operand.has_numpy_source for operand in operands),
                is_float_arithmetic or any(operand.has_float_arithmetic for operand in operands),
            )
        else:
            candidates.update(node.operands)
    for node in reversed(constants):
        if node in candidates and math.prod(node.shape) > MAX_TABLE:
            candidates.update(node.operands)

    def becomes_table(node: Node) -> bool:
        if node not in candidates or node not in constants or node.type.weak or math.prod(node.shape) > MAX_TABLE:
            return False
        return constants[node].has_numpy_source and constants[node].has_float_arithmetic

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        return leaf_node(value_of(node)) if becomes_table(node) else with_operands(node, operands)

    return rewrite(roots, replace)
