"""Expressions that depend on nothing outside a traced function, such as `np.arange(5) / 4`.

They are the same on every call. So Python may ask for their values, and the function can still be replayed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.array.protocol import is_tracing
from exprc.engines.tensor import leaf_node
from exprc.ir.graph import operations as ir
from exprc.ir.graph.interpreter import interpret
from exprc.ir.graph.nodes import Node, rewrite, topological, with_operands

MAX_TABLE = 1 << 16  # elements. Up to this, a formula of constants is worked out once and not in each kernel
_UNRESOLVED = (ir.Mark, ir.CustomGradient, ir.Backward, ir.Gradient, ir.OnGrid, ir.ResolveGrid, ir.WithGrid)


class Varying(Node):
    """A leaf whose array or number may be another on the next call."""

    __slots__ = ()


def _is_fixed(node: Node) -> bool:
    return not isinstance(node, Varying) and not isinstance(node.operation, _UNRESOLVED)


def is_constant(node: Node) -> bool:
    if not is_tracing():
        return False
    stack, seen = [node], {node}
    while stack:
        if not _is_fixed(top := stack.pop()):
            return False
        stack += [x for x in top.operands if x not in seen]
        seen.update(top.operands)
    return True


def value_of(node: Node) -> NDArray[Any]:
    """The array is read-only, because a write to it would not reach the expression."""
    value = np.array(interpret([node])[0])
    value.flags.writeable = False
    return value


def with_tables(roots: Sequence[Node], made_by_numpy: set[Node]) -> list[Node]:
    """Each small float formula of NumPy's makers becomes its value, as it would have been without `jit`."""
    fixed: dict[Node, tuple[bool, bool]] = {}  # whether it uses such a maker, and whether it does any arithmetic
    wanted = set(roots)
    for node in topological(roots):
        if _is_fixed(node) and all(x in fixed for x in node.operands):
            made = node in made_by_numpy or any(fixed[x][0] for x in node.operands)
            computes = isinstance(node.operation, ir.Elementwise) and node.dtype.kind == "f"
            fixed[node] = made, computes or any(fixed[x][1] for x in node.operands)
        else:
            wanted.update(node.operands)
    for node in reversed(fixed):
        if node in wanted and math.prod(node.shape) > MAX_TABLE:
            wanted.update(node.operands)

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        is_small = math.prod(node.shape) <= MAX_TABLE and not node.type.weak
        if node in wanted and is_small and fixed.get(node) == (True, True):
            return leaf_node(value_of(node))
        return with_operands(node, operands)

    return rewrite(roots, replace)
