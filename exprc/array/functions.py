"""Defines the DSL's array functions, which `exprc.dsl` exports. Each takes expressions, tensors, arrays or numbers.

The functions that NumPy's formulas need too are implemented by `ExprBuilder`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.array.expr import BUILDER, Expr
from exprc.array.numbers import TracedNumber
from exprc.array.operands import node_of, operand_of, rounded_node_of, subscript_items
from exprc.engines.tensor import Tensor
from exprc.errors import ShapeError
from exprc.ir.builders import creation, indexing
from exprc.ir.builders.arguments import integers
from exprc.ir.builders.elementwise import apply, check_same_kind, scalar, typed_input
from exprc.ir.builders.grid import own_shape
from exprc.ir.builders.windows import window
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.nodes import Node

# Leaves


def leaf(tensor_or_array: Any) -> Expr:
    """Return an expression for a tensor or array. Its elements are read when the expression is computed."""
    kind = type(tensor_or_array)
    if kind is np.ndarray or kind is Tensor:  # The usual case is kept short, because it adds to latency.
        data = tensor_or_array if kind is np.ndarray else tensor_or_array._storage
        return Expr(Node(typed_input(data.shape, data.dtype), (), tensor_or_array))
    return _expr_of(tensor_or_array)


def _expr_of(value: Any) -> Expr:
    return value if isinstance(value, Expr) else Expr(node_of(value))


def rparam(value: Any) -> Expr:
    """Return a number that is passed at launch, so a new value compiles nothing. It takes the type of what it meets."""
    if type(value) is TracedNumber:
        return Expr(node_of(value.as_python_number()))
    return Expr(scalar(value.item() if isinstance(value, np.generic) else value))


# New arrays


def full(shape: Any, fill_value: Any, dtype: DTypeLike | None = None) -> Expr:
    return BUILDER.full(shape, fill_value, dtype)


def zeros(shape: Any, dtype: DTypeLike = np.float64) -> Expr:
    return full(shape, 0, as_dtype(dtype).numpy)


def ones(shape: Any, dtype: DTypeLike = np.float64) -> Expr:
    return full(shape, 1, as_dtype(dtype).numpy)


def arange(start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None) -> Expr:
    return BUILDER.arange(start, stop, step, dtype)


def uniform(shape: Any, seed: Any, dtype: DTypeLike = np.float32) -> Expr:
    """Return random numbers in [0, 1). Each depends only on the seed and on its flat index."""
    return Expr(creation.uniform(shape, node_of(seed), as_dtype(dtype)))


def normal(shape: Any, seed: Any, dtype: DTypeLike = np.float32) -> Expr:
    """Return random numbers with mean 0 and variance 1. Each depends only on the seed and on its flat index."""
    return Expr(creation.normal(shape, node_of(seed), as_dtype(dtype)))


# Elementwise functions


def _unary(op: str, name: str = "", doc: str = "") -> Callable[[Any], Expr]:
    to_node = rounded_node_of if OPS[op].jumps else node_of

    def function(x: Any) -> Expr:
        return Expr(apply(op, to_node(x)))

    function.__name__ = function.__qualname__ = name or op
    function.__doc__ = doc or f"Return what `np.{op}` does, for each element."
    return function


exp, exp2, expm1, log, log2, log10, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sqrt, sin, cos, tan, tanh, sign = map(_unary, ("sqrt", "sin", "cos", "tan", "tanh", "sign"))
floor, ceil, trunc, isnan, isinf, isfinite = map(_unary, ("floor", "ceil", "trunc", "isnan", "isinf", "isfinite"))
abs = _unary("absolute", "abs")
rsqrt = _unary("rsqrt", doc="Return `1 / sqrt(x)`.")
erf = _unary("erf", doc="Return the error function of each element.")
sigmoid = _unary("sigmoid", doc="Return `1 / (1 + exp(-x))`, in a way that is accurate for very negative `x` too.")


def round(x: Any) -> Expr:
    """Round to the nearest whole number, and from a half to the even one."""
    return _expr_of(x).round()


def max(a: Any, b: Any) -> Expr:
    """Return the larger of each pair, or NaN if either is. To reduce, use the method."""
    return Expr(apply("maximum", operand_of(a), operand_of(b)))


def min(a: Any, b: Any) -> Expr:
    """Return the smaller of each pair, or NaN if either is. To reduce, use the method."""
    return Expr(apply("minimum", operand_of(a), operand_of(b)))


def pow(a: Any, b: Any) -> Expr:
    return BUILDER.power(a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Expr:
    return _expr_of(x).clip(min, max)


def select(cond: Any, a: Any, b: Any) -> Expr:
    """Return `a` where `cond` holds, else `b`. A choice of two Python numbers takes the type of what it meets."""
    return BUILDER.select(cond, a, b)


# Views, joins and scatters


def reshape(x: Any, *shape: Any) -> Expr:
    return _expr_of(x).reshape(*shape)


def transpose(x: Any, axes: Sequence[int] | None = None, *, dtype: DTypeLike | None = None) -> Expr:
    transposed = _expr_of(x).transpose(axes)
    return transposed if dtype is None else transposed.astype(dtype)


def swapaxes(x: Any, axis1: int, axis2: int) -> Expr:
    return _expr_of(x).swapaxes(axis1, axis2)


def broadcast_to(x: Any, *shape: Any) -> Expr:
    return _expr_of(x).broadcast_to(*shape)


def astype(x: Any, dtype: DTypeLike) -> Expr:
    return _expr_of(x).astype(dtype)


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Expr:
    return BUILDER.concat(arrays, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Expr:
    return BUILDER.stack(arrays, axis)


def pad(x: Any, pad_width: Any, constant_values: Any = 0) -> Expr:
    """Pad as `np.pad` does with one constant."""
    return BUILDER.pad(x, pad_width, constant_values)


def windows(x: Any, widths: Any, steps: Any = 1, dilations: Any = 1) -> Expr:
    """Return a view of the sliding windows over the last axes of `x`, of which there is one for each width.

    Those axes then count the windows, and as many new last axes have the places within one. `steps` and `dilations`
    are each one number, or one for each width.
    """
    node, widths = node_of(x), integers(widths, "a window's length")
    steps, dilations = (integers(each, "a step or a dilation") for each in (steps, dilations))
    steps, dilations = (each * len(widths) if len(each) == 1 else each for each in (steps, dilations))
    if len(widths) > node.ndim or not len(widths) == len(steps) == len(dilations):
        raise ShapeError(
            "bad-length", f"widths {widths}, steps {steps} and dilations {dilations} do not suit shape {node.shape}."
        )
    for axis, sliding in enumerate(zip(widths, steps, dilations, strict=True), node.ndim - len(widths)):
        node = window(node, axis, *sliding)
    return Expr(node)


def scatter(dst: Any, indices: Any, values: Any) -> Expr:
    """Return `dst` with the rows at `indices` replaced. Where an index repeats, the last one wins."""
    return _scatter(node_of(dst), indices, node_of(values), accumulate=False)


def scatter_add(dst: Any, indices: Any, values: Any) -> Expr:
    """Return `dst` with `values` added to the rows at `indices`. Repeats add up, in order."""
    return _scatter(node_of(dst), indices, node_of(values), accumulate=True)


def _scatter(base: Node, indices: Any, values: Node, accumulate: bool) -> Expr:
    check_same_kind(values, base.dtype)
    rows = [item if isinstance(item, Node) else node_of(item) for item in subscript_items((indices,))]
    return Expr(indexing.write(base, indexing.parse(own_shape(base), rows), values, accumulate))
