"""The DSL's functions. Each takes expressions, tensors, arrays or numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.array.expr import Expr, node_of, operand_of, optional_dtype, power, subscript_items, tested
from exprc.array.numbers import TracedNumber
from exprc.engines.tensor import Tensor
from exprc.ir.builders import creation, indexing, views
from exprc.ir.builders.elementwise import apply, check_same_kind, scalar, typed_input
from exprc.ir.builders.grid import own_shape
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.nodes import Node

# The ops that test their operands, and so see a narrow float rounded to its own type.
TESTS = frozenset(
    (*COMPARISONS, "isnan", "isinf", "isfinite", "sign", "logical_and", "logical_or", "logical_xor", "logical_not")
) | {"floor", "ceil", "trunc", "rint"}

# Leaves


def leaf(tensor_or_array: Any) -> Expr:
    """An expression for a tensor or array. Its elements are read when the expression is computed."""
    kind = type(tensor_or_array)
    if kind is np.ndarray or kind is Tensor:  # the usual case, kept short
        data = tensor_or_array if kind is np.ndarray else tensor_or_array._storage
        return Expr(Node(typed_input(data.shape, data.dtype), (), tensor_or_array))
    return expr_of(tensor_or_array)


def expr_of(value: Any) -> Expr:
    return value if isinstance(value, Expr) else Expr(node_of(value))


def rparam(value: Any) -> Expr:
    """A number that arrives at launch, so that a new value compiles nothing. It takes the type of what it meets."""
    if type(value) is TracedNumber:
        return Expr(node_of(value.as_python_float()))
    return Expr(scalar(value.item() if isinstance(value, np.generic) else value))


# Makers


def full(shape: Any, fill_value: Any, dtype: DTypeLike | None = None) -> Expr:
    value = node_of(fill_value)
    return Expr(creation.full(shape, value, optional_dtype(dtype) or value.dtype))


def zeros(shape: Any, dtype: DTypeLike = np.float64) -> Expr:
    return full(shape, 0, as_dtype(dtype).numpy)


def ones(shape: Any, dtype: DTypeLike = np.float64) -> Expr:
    return full(shape, 1, as_dtype(dtype).numpy)


def arange(start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None) -> Expr:
    if stop is None and step == 1 and isinstance(start, int | np.integer) and isinstance(step, int):
        return Expr(creation.indices(int(start) if start > 0 else 0)).astype(np.int64 if dtype is None else dtype)
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (int(x) if isinstance(x, int | np.integer) else float(x) for x in bounds)
    return Expr(creation.arange(first, last, stride, optional_dtype(dtype)))


def uniform(shape: Any, seed: Any, dtype: DTypeLike = np.float32) -> Expr:
    """Random numbers in [0, 1). Each depends only on the seed and on its flat index."""
    return Expr(creation.uniform(shape, node_of(seed), as_dtype(dtype)))


def normal(shape: Any, seed: Any, dtype: DTypeLike = np.float32) -> Expr:
    """Random numbers with mean 0 and variance 1. Each depends only on the seed and on its flat index."""
    return Expr(creation.normal(shape, node_of(seed), as_dtype(dtype)))


# Elementwise


def _unary(op: str, name: str = "", meaning: str = "") -> Callable[[Any], Expr]:
    def function(x: Any) -> Expr:
        return Expr(apply(op, tested(x) if op in TESTS else node_of(x)))

    function.__name__ = function.__qualname__ = name or op
    function.__doc__ = meaning or f"As `np.{op}`."
    return function


exp, exp2, expm1, log, log2, log10, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sqrt, sin, cos, tan, tanh, sign = map(_unary, ("sqrt", "sin", "cos", "tan", "tanh", "sign"))
floor, ceil, trunc, isnan, isinf, isfinite = map(_unary, ("floor", "ceil", "trunc", "isnan", "isinf", "isfinite"))
abs = _unary("absolute", "abs")
rsqrt = _unary("rsqrt", meaning="`1 / sqrt(x)`.")
erf = _unary("erf", meaning="The error function.")
sigmoid = _unary("sigmoid", meaning="`1 / (1 + exp(-x))`, accurate for very negative `x` too.")


def round(x: Any) -> Expr:
    """To the nearest whole number, and from a half to the even one."""
    return expr_of(x).round()


def max(a: Any, b: Any) -> Expr:
    """The larger of each pair, or NaN if either is. To reduce, use the method."""
    return Expr(apply("maximum", operand_of(a), operand_of(b)))


def min(a: Any, b: Any) -> Expr:
    """The smaller of each pair, or NaN if either is. To reduce, use the method."""
    return Expr(apply("minimum", operand_of(a), operand_of(b)))


def pow(a: Any, b: Any) -> Expr:
    return power(a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Expr:
    return expr_of(x).clip(min, max)


def select(cond: Any, a: Any, b: Any) -> Expr:
    """`a` where `cond` holds, else `b`. A choice of two Python numbers takes the type of what it meets."""
    return Expr(apply("where", expr_of(cond)._tested(), operand_of(a), operand_of(b)))


# Views


def reshape(x: Any, *shape: Any) -> Expr:
    return expr_of(x).reshape(*shape)


def transpose(x: Any, axes: Sequence[int] | None = None, *, dtype: DTypeLike | None = None) -> Expr:
    transposed = expr_of(x).transpose(axes)
    return transposed if dtype is None else transposed.astype(dtype)


def swapaxes(x: Any, axis1: int, axis2: int) -> Expr:
    return expr_of(x).swapaxes(axis1, axis2)


def broadcast_to(x: Any, *shape: Any) -> Expr:
    return expr_of(x).broadcast_to(*shape)


def astype(x: Any, dtype: DTypeLike) -> Expr:
    return expr_of(x).astype(dtype)


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Expr:
    return Expr(views.concat([node_of(piece) for piece in arrays], axis))


def stack(arrays: Sequence[Any], axis: int = 0) -> Expr:
    return Expr(views.stack([node_of(piece) for piece in arrays], axis))


def pad(x: Any, pad_width: Any, constant_values: Any = 0) -> Expr:
    """As `np.pad` with one constant."""
    return Expr(views.pad(node_of(x), pad_width, node_of(constant_values)))


def scatter(dst: Any, indices: Any, values: Any) -> Expr:
    """`dst` with the rows at `indices` replaced. Where an index repeats, the last one wins."""
    return _scatter(node_of(dst), indices, node_of(values), accumulate=False)


def scatter_add(dst: Any, indices: Any, values: Any) -> Expr:
    """`dst` with `values` added to the rows at `indices`. Repeats add up, in order."""
    return _scatter(node_of(dst), indices, node_of(values), accumulate=True)


def _scatter(base: Node, indices: Any, values: Node, accumulate: bool) -> Expr:
    check_same_kind(values, base.dtype)
    rows = [item if isinstance(item, Node) else node_of(item) for item in subscript_items((indices,))]
    return Expr(indexing.write(base, indexing.parse(own_shape(base), rows), values, accumulate))
