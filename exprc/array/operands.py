"""Converts whatever a user may pass as an operand to a node of the graph.

An operand may be an expression, a tensor, a traced number, a Python number, or anything that NumPy makes an array of.
A narrow float (one of under 32 bits) is computed in float32, and is rounded to its own type only where that shows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from exprc.array.numbers import TracedNumber
from exprc.engines.tensor import leaf_node
from exprc.ir.builders import elementwise, views
from exprc.ir.builders.elementwise import Operand
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.nodes import Node
from exprc.support.symbolic import Size

if TYPE_CHECKING:
    from exprc.array.expr import Expr


class ExprBase:
    """The base class of `Expr`, by which the modules below `Expr` recognise an expression and reach its node."""

    __slots__ = ("__weakref__", "_node")

    _node: Node


class SelectionBase:
    """The base class of `x[mask]`, whose shape depends on the data. An `Expr` leaves a mixed operation to it."""


def is_expr(value: Any) -> TypeGuard[Expr]:
    return isinstance(value, ExprBase)


def node_of(value: Any) -> Node:
    """Return the node of an expression, or make one for any other operand."""
    if isinstance(value, ExprBase):
        return value._node
    if type(value) is TracedNumber:
        return value.scalar()
    if isinstance(value, list | tuple) and contains_symbolic(value):
        return views.stack([node_of(item) for item in value])
    return leaf_node(value)


def operand_of(value: Any) -> Operand:
    """Return `node_of(value)`, but leave a Python number as it is, so that the op can look at its value."""
    return value if type(value) in (int, float, bool, Size) else node_of(value)


def rounded_node_of(value: Any) -> Node:
    """Return `node_of(value)` with a narrow float rounded to its own type, as NumPy would have stored it."""
    node = node_of(value)
    return elementwise.cast(node, node.dtype) if node.dtype.is_narrow else node


def rounded_operand_of(value: Any) -> Operand:
    """Return `rounded_node_of(value)`, but leave a Python number as it is."""
    return value if type(value) in (int, float, bool, Size) else rounded_node_of(value)


def contains_symbolic(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether the nested lists and tuples hold an expression or a traced number."""
    for item in items:
        if isinstance(item, ExprBase | TracedNumber | Size):
            return True
        if isinstance(item, list | tuple) and contains_symbolic(item):
            return True
    return False


def optional_dtype(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def subscript_items(key: Any) -> list[Any]:
    """Return the items of the subscript `x[key]`, with a node in place of each array of indices and each mask."""
    return [_subscript_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def _subscript_item(item: Any) -> Any:
    if isinstance(item, list | tuple | range):
        return node_of(item if len(item) else np.zeros(0, np.int64))  # NumPy would make floats of an empty list.
    is_array = hasattr(item, "shape") and not isinstance(item, np.generic)
    return node_of(item) if is_array else item
