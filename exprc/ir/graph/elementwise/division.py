"""The ops that divide, and their remainders. `op.py` explains the columns of a row."""

from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.elementwise.dtype_rules import rule_of
from exprc.ir.graph.elementwise.op import COSTLY, Make, Op, Term, no_gradient, numpy_op


def _reciprocal_meaning(x: Any) -> Any:
    """For an integer 0, NumPy's result depends on the CPU. Ours is 0, as for any zero divisor."""
    return np.reciprocal(x) if x.dtype.kind == "f" else np.where(x == 0, x, np.reciprocal(x))


def _reciprocal(make: Make, dtype: DType, x: Term) -> Term:
    return make("divide" if dtype.kind == "f" else "quotient", 1, x)


def _fmod(make: Make, dtype: DType, a: Term, b: Term) -> Term | None:
    if dtype.kind == "f":
        return None
    rest = make("subtract", a, make("multiply", make("quotient", a, b), b))
    return make("where", make("equal", b, 0), 0, rest)


def _is_past_floor(make: Make, rest: Term, divisor: Term) -> Term:
    """Return whether dividing toward zero, which left `rest`, ended above the floor."""
    signs_differ = make("bitwise_xor", make("less", rest, 0), make("less", divisor, 0))
    return make("bitwise_and", make("not_equal", rest, 0), signs_differ)


def _remainder(make: Make, dtype: DType, a: Term, b: Term) -> Term:
    rest = make("fmod", a, b)
    floored = make("where", _is_past_floor(make, rest, b), make("add", rest, b), rest)
    if dtype.kind != "f":
        return floored
    return make("where", make("equal", rest, 0), make("copysign", 0, b), floored)


def _floor_divide(make: Make, dtype: DType, a: Term, b: Term) -> Term:
    rest = make("fmod", a, b)
    truncated = make("divide", make("subtract", a, rest), b) if dtype.kind == "f" else make("quotient", a, b)
    floored = make("where", _is_past_floor(make, rest, b), make("subtract", truncated, 1), truncated)
    if dtype.kind != "f":
        return floored
    # The division above can miss a whole number by a rounding error. As Python and NumPy do, take the nearest.
    below, ratio = make("floor", floored), make("divide", a, b)
    whole = make("where", make("greater", make("subtract", floored, below), 0.5), make("add", below, 1), below)
    signed = make("where", make("equal", floored, 0), make("copysign", 0, ratio), whole)
    return make("where", make("equal", b, 0), ratio, signed)


ROWS = (
    numpy_op("divide", derivative=lambda f, g, y, a, b: (g / b, -(g / b) * (a / b)), cost=5),
    Op(
        "reciprocal",
        arity=1,
        dtype_rule=rule_of(np.reciprocal),
        meaning=_reciprocal_meaning,
        derivative=lambda f, g, y, x: (-g * y * y,),
        expansion=_reciprocal,
        cost=5,
    ),
    # This is C's integer division, except that a zero divisor gives 0 and overflow wraps.
    Op("quotient", arity=2, dtype_rule=rule_of(np.left_shift), meaning=lambda a, b: (a - np.fmod(a, b)) // b, cost=5),
    numpy_op(
        "fmod", derivative=lambda f, g, y, a, b: (g, -g * f.rint((a - y) / b)), expansion=_fmod, cost=COSTLY, jumps=True
    ),
    numpy_op(
        "remainder",
        derivative=lambda f, g, y, a, b: (g, -g * f.floor_divide(a, b)),
        expansion=_remainder,
        cost=COSTLY,
        jumps=True,
    ),
    numpy_op("floor_divide", derivative=no_gradient, expansion=_floor_divide, cost=COSTLY, jumps=True),
)
