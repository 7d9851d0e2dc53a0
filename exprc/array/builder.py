"""Defines `ExprBuilder`, which offers the free functions that the formulas in `numpy_api` are written with.

`Expr` calls the formulas, so they cannot import it. Each is passed a builder instead, named `build`, which knows the
class. A formula uses an expression's own operators and methods where it can, and `build` for the rest:

    build.select(x == 0, 1, build.sin(x) / x)

Every method takes expressions, tensors, arrays or numbers. A Python number is *weak*: it has no dtype of its own, and
takes that of the array that it meets.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.array import requirements
from exprc.array.differentiating import norm_root
from exprc.array.mutation import Strides
from exprc.array.operands import is_expr, node_of, operand_of, optional_dtype, rounded_node_of
from exprc.ir.builders import creation, elementwise, views
from exprc.ir.graph.dtypes import FLOAT64, as_dtype
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.graph.nodes import Node
from exprc.support.symbolic import computed

if TYPE_CHECKING:
    from exprc.array.expr import Expr


def _unary(op: str) -> Callable[[ExprBuilder, Any], Expr]:
    to_node = rounded_node_of if OPS[op].jumps else node_of
    return lambda self, x: self.from_node(elementwise.apply(op, to_node(x)))


class ExprBuilder(FrozenRecord):
    """A builder makes expressions with the constructors that it is given. `expr.BUILDER` is the one instance."""

    from_node: Callable[[Node], Expr]  # `Expr`
    array_from_node: Callable[[Node, Strides | None], Expr]  # `Array`

    # Conversions

    def expr_of(self, value: Any) -> Expr:
        """Return an expression as it is, and make one for any other operand. A Python number stays weak."""
        return value if is_expr(value) else self.from_node(node_of(value))

    def strong(self, value: Any) -> Expr:
        """Convert an argument as NumPy's functions do, so that even a Python number has a dtype of its own."""
        return self.promote(value, self.expr_of(value).dtype)

    def floating(self, value: Any) -> Expr:
        """Return `strong(value)`, with integers and booleans converted to float64."""
        return self.promote(value, self.expr_of(value).dtype if holds_floats(value) else FLOAT64)

    def promote(self, value: Any, dtype: Any) -> Expr:
        """Convert implicitly. Unlike with `astype`, a narrow float keeps the precision of its float32 arithmetic."""
        return self.from_node(elementwise.promote_to(node_of(value), as_dtype(dtype)))

    def astype(self, value: Any, dtype: DTypeLike) -> Expr:
        return self.expr_of(value).astype(dtype)

    def rounded(self, x: Expr) -> Expr:
        """Return `x` with a narrow float rounded to its own type, for a formula whose result jumps."""
        return self.from_node(rounded_node_of(x))

    def as_array(self, x: Expr, strides: Strides | None = None) -> Expr:
        """Return `x` as NumPy's `ndarray` and never as its scalar, even if it has no axes. The default is C order."""
        return self.array_from_node(x._node, strides)

    # New arrays

    def full(self, shape: Any, fill_value: Any, dtype: DTypeLike | None = None) -> Expr:
        value = node_of(fill_value)
        return self.from_node(creation.full(shape, value, optional_dtype(dtype) or value.dtype))

    def arange(self, start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None) -> Expr:
        counts_from_zero = stop is None and step == 1 and isinstance(step, int)
        if counts_from_zero and isinstance(start, int | np.integer):
            indices = creation.indices(computed(int, start) if start > 0 else 0)
            return self.from_node(indices).astype(np.int64 if dtype is None else dtype)
        bounds = (0, start, step) if stop is None else (start, stop, step)
        first, last, stride = (computed(int if isinstance(x, int | np.integer) else float, x) for x in bounds)
        return self.from_node(creation.arange(first, last, stride, optional_dtype(dtype)))

    def concat(self, arrays: Sequence[Any], axis: int | None = 0) -> Expr:
        return self.from_node(views.concat([node_of(piece) for piece in arrays], axis))

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Expr:
        return self.from_node(views.stack([node_of(piece) for piece in arrays], axis))

    def pad(self, x: Any, pad_width: Any, constant: Any = 0) -> Expr:
        return self.from_node(views.pad(node_of(x), pad_width, node_of(constant)))

    # Elementwise functions

    def op(self, name: str, *operands: Any) -> Expr:
        """Apply any row of the op table. This does not round narrow operands for an op that jumps."""
        return self.from_node(elementwise.apply(name, *map(operand_of, operands)))

    def select(self, condition: Any, a: Any, b: Any) -> Expr:
        """Return `a` where the condition holds, and `b` elsewhere. A choice of two Python numbers stays weak."""
        return self.from_node(elementwise.apply("where", rounded_node_of(condition), operand_of(a), operand_of(b)))

    def maximum(self, a: Any, b: Any) -> Expr:
        return self.op("maximum", a, b)

    def power(self, base: Any, exponent: Any) -> Expr:
        base_operand, exponent_operand = operand_of(base), operand_of(exponent)
        result = elementwise.power(base_operand, exponent_operand)
        requirements.exponents_not_negative(self.from_node, exponent_operand, result)
        return self.from_node(result)

    def squared_magnitude(self, x: Any) -> Expr:
        """Return `abs(x) ** 2` without taking a root."""
        return self.from_node(elementwise.squared_magnitude(node_of(x)))

    def norm_root(self, squares: Expr) -> Expr:
        """Return the square root that ends a norm or a standard deviation, whose gradient is finite at zero."""
        return self.from_node(norm_root(node_of(squares)))

    exp, exp2, log2, log1p, sqrt, sin = map(_unary, ("exp", "exp2", "log2", "log1p", "sqrt", "sin"))
    sign, floor, trunc = map(_unary, ("sign", "floor", "trunc"))
    isnan, isinf, isfinite = map(_unary, ("isnan", "isinf", "isfinite"))


def holds_floats(value: Any) -> bool:
    """Return whether the value's elements are floats, or complex numbers, whose parts are."""
    return node_of(value).dtype.is_inexact
