"""Describes the values that a loop carries: how they are nested, and the *form* of each, which a carry must keep."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber
from exprc.array.operands import node_of
from exprc.array.trees import MAX_DEPTH, Structure
from exprc.ir.builders.control_flow import as_weak
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, DType, as_dtype
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.tracing.pending import layouts
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.python import containers
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_NUMBER_DTYPES = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}


class Kind(enum.Enum):
    ARRAY = enum.auto()
    SCALAR = enum.auto()  # This is one of NumPy's.
    NUMBER = enum.auto()  # This is one of Python's.
    DIFFERENTIATED = enum.auto()  # This is one of Python's floats that a gradient passes through, so it has a formula.


class Form(NamedTuple):
    """A Form is all that Python's code can tell of an array or a number without its values."""

    kind: Kind
    shape: Shape
    dtype: DType
    order: tuple[int, ...] | None = None  # This is an array's memory order.


class Value(NamedTuple):
    """A Value is one leaf of what a variable holds, as it is at one moment. What is no array or number has no form."""

    object: Any
    form: Form | None = None
    node: Node | None = None
    base: Expr | None = None  # An array shows the memory of this one.

    @property
    def flags(self) -> tuple[bool, bool]:
        """These say whether it stands for an expression of the DSL, and whether it has no views."""
        if type(self.object) is LazyArray:
            return self.object._is_dsl, self.object._is_dense
        return isinstance(self.object, Expr), self.base is not None and type(self.object) is not np.ndarray


class Tree(NamedTuple):
    """A Tree is a value that has been taken apart."""

    structure: Structure
    leaves: list[Value]
    containers: list[Any]  # These are its lists and dicts.


def value_of(tracer: Tracer, value: Any) -> Value:
    value = unwrap_computed(value)
    real = to_real(value)
    if tracer.takes_for_array(value) and not (type(value) is np.ndarray and value.dtype.kind not in "biufc"):
        expr = lift_after_writes(tracer, value)
        if not isinstance(expr, Expr):
            return Value(value)
        if expr._node.type.weak:
            is_float = expr._node.dtype is FLOAT64 and not expr._node.ndim
            return Value(value, Form(Kind.DIFFERENTIATED, (), FLOAT64), expr._node) if is_float else Value(value)
        node = resolve_grid(expr._node)
        if mutation.is_number(expr):
            return Value(value, Form(Kind.SCALAR, (), node.dtype), node)
        form = Form(Kind.ARRAY, node.shape, node.dtype, layouts.memory_order(expr))
        return Value(value, form, node, mutation.base_of(expr))
    if type(real) in _NUMBER_DTYPES and (type(real) is not int or abs(real) < 2**63):
        return Value(value, Form(Kind.NUMBER, (), _NUMBER_DTYPES[type(real)]), node_of(value))
    if isinstance(real, np.generic) and real.dtype.kind in "biufc":
        return Value(value, Form(Kind.SCALAR, (), as_dtype(real.dtype)), node_of(value))
    return Value(value)


def are_same(first: Any, second: Any) -> bool:
    """Return whether two values are one object, or constants that no code can tell apart."""
    first, second = unwrap_computed(first), unwrap_computed(second)
    if first is second:
        return True
    is_constant = type(first) is type(second) and type(first) not in (TracedNumber, tuple) and is_immutable(first)
    return is_constant and type(first) is not slice and repr(first) == repr(second)


def flatten(tracer: Tracer, value: Any) -> Tree:
    """Take tuples, lists and dicts apart. Each read from one that comes from outside is guarded."""
    leaves: list[Value] = []
    found: list[Any] = []
    return Tree(_structure_of(tracer, value, leaves, found, 0), leaves, found)


def _structure_of(tracer: Tracer, part: Any, leaves: list[Value], found: list[Any], depth: int) -> Structure:
    kind = type(part)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    if depth > MAX_DEPTH or not (is_named_tuple or kind in (tuple, list, dict)):
        leaves.append(value_of(tracer, part))
        return None
    if kind in (list, dict):
        found.append(part)
    pairs = containers.as_dict(tracer, part) if kind is dict else None
    items = containers.items_of(tracer, part) if pairs is None else pairs.values()
    inner = [_structure_of(tracer, item, leaves, found, depth + 1) for item in items]
    return kind, None if pairs is None else tuple(pairs), tuple(inner)


def unflatten(tracer: Tracer, structure: Structure, leaves: Iterator[Any]) -> Any:
    """Put a value together from the next leaves. Its lists and dicts are new local objects."""
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    items = [unflatten(tracer, each, leaves) for each in inner]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    return tracer.local_objects.add(items if keys is None else dict(zip(keys, items, strict=True)))


def new_array(tracer: Tracer, node: Node, form: Form, flags: tuple[bool, bool]) -> LazyArray:
    """Return a lazy array or scalar of this form. One for a Python number is a scalar of the same dtype."""
    node = as_weak(node) if form.kind is Kind.DIFFERENTIATED else node
    expr = layouts.laid_out(Expr(node), form.order) if form.kind is Kind.ARRAY else Expr(node)
    return tracer.work.new_lazy(expr, is_dsl=flags[0], is_dense=flags[1])
