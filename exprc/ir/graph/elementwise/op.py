"""A row of the op table, and the forms in which a row gives its expansion and its derivative."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

from exprc.errors import InternalError
from exprc.ir.graph.dtypes import BOOL, FLOAT64, DType
from exprc.ir.graph.elementwise.dtype_rules import DTypeRule, rule_of

COSTLY = 12  # This is the cost of a transcendental function, counted in additions.


class Term(Protocol):
    """A Term is one scalar value inside a kernel."""

    @property
    def dtype(self) -> DType: ...


class Make(Protocol):
    """A Make adds an op to a kernel. A Python number among the operands is a constant of the dtype beside it."""

    def __call__(self, op: str, *operands: Term | float) -> Term: ...

    def convert(self, operand: Term, dtype: DType) -> Term: ...

    def multiply_add(self, a: Term, b: Term | float, addend: Term | float) -> Term:
        """Return `a * b + addend`, which is rounded once where the target has an FMA."""


# An expansion writes an op in terms of simpler ones, so that the code generators have few to spell. It is called as
# `expansion(make, dtype, *operands)` with the operands' dtype, and returns None if the op is primitive for that dtype.
Expansion: TypeAlias = Callable[..., Term | None]

# A derivative is called as `derivative(f, g, y, *operands)`. The attributes of `f` apply ops, as in `f.cos(x)`; `g` is
# the gradient at the result; and `y` is the result. It returns the gradient of each operand, or None where none flows.
Derivative: TypeAlias = Callable[..., tuple[Any, ...]]


def no_gradient(f: Any, g: Any, y: Any, *operands: Any) -> tuple[None, ...]:
    """Pass no gradient on. This is the derivative of a step function, such as `floor`."""
    return (None,) * len(operands)


def _missing_derivative(*arguments: Any) -> NoReturn:
    raise InternalError("no-derivative", "an op that gives floats has no derivative in its row.")


@dataclass(frozen=True, eq=False)
class Op:
    """An Op holds everything that exprc knows about one elementwise function. There is one object for each."""

    name: str
    arity: int
    dtype_rule: DTypeRule
    meaning: Callable[..., Any]  # This computes the op on NumPy arrays of the dtypes that `dtype_rule` gives.
    derivative: Derivative = _missing_derivative  # Every op that can give a float needs one.
    expansion: Expansion | None = None  # Without one, each code generator has to spell the op.
    cost: int = 1  # It is counted in additions. Fusion weighs it against a trip through memory.
    exact: bool = True  # An exact op gives NumPy's bits for floats. Any other is within `ulps` of the true value.
    ulps: int = 3
    # The result jumps, as a test's or a rounding's does. So a narrow float, which is computed in float32, is rounded
    # to its own type before it is an operand, or the result would differ from NumPy's outright.
    jumps: bool = False
    domain: tuple[float, float] = (-50, 50)  # The tests draw most of their operands from this range.

    def __repr__(self) -> str:
        return self.name


def numpy_op(name: str, **columns: Any) -> Op:
    """Return the row for NumPy's ufunc of this name, which supplies the arity, the dtype rule and the meaning."""
    ufunc = getattr(np, name)
    return Op(name, ufunc.nin, rule_of(ufunc), ufunc, **columns)


def primitive_function(name: str, **columns: Any) -> Op:
    """Return the row for a transcendental ufunc that each backend's math library approximates by itself."""
    return numpy_op(name, cost=COSTLY, exact=False, **columns)


def expanded_function(name: str, expansion: Expansion, **columns: Any) -> Op:
    """Return the row for a transcendental ufunc that is written once for every backend, in terms of other ops."""
    return numpy_op(name, expansion=expansion, cost=2 * COSTLY, exact=False, **columns)


def in_float64(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a meaning that computes `function` in float64, and rounds once to the operand's dtype."""
    return lambda x: np.asarray(function(x.astype(FLOAT64.numpy))).astype(x.dtype)


def on_bool(op: str) -> Expansion:
    """Return the expansion that applies `op` to bools, and leaves every other dtype primitive."""
    return lambda make, dtype, *operands: make(op, *operands) if dtype is BOOL else None
