"""The ops for sums and products, signs, roots, rounding and extremes. `op.py` explains the columns of a row."""

import math
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.elementwise.dtype_rules import rule_of
from exprc.ir.graph.elementwise.op import (
    Derivative,
    Expansion,
    Make,
    Op,
    Term,
    expanded_function,
    no_gradient,
    numpy_op,
    on_bool,
)


def _identity_unless_float(make: Make, dtype: DType, x: Term) -> Term | None:
    return None if dtype.kind == "f" else x


def _absolute(make: Make, dtype: DType, x: Term) -> Term | None:
    if dtype.kind == "i":
        return make("maximum", x, make("negative", x))
    return _identity_unless_float(make, dtype, x)


def _absolute_derivative(f: Any, g: Any, y: Any, x: Any) -> tuple[Any]:
    return (g * f.sign(x),)


def _sign(make: Make, dtype: DType, x: Term) -> Term:
    magnitude = make("absolute", x)  # This keeps NaN, and clears the sign of zero as NumPy does.
    return make("where", make("greater", x, 0), 1, make("where", make("less", x, 0), -1, magnitude))


def _cbrt(make: Make, dtype: DType, x: Term) -> Term:
    """Guess the root from a logarithm, and improve it by one step of Newton's method."""
    size = make("absolute", x)
    guess = make("exp2", make("multiply", make("log2", size), 1 / 3))
    error = make("subtract", make("divide", size, make("square", guess)), guess)
    root = make("copysign", make("add", guess, make("multiply", error, 1 / 3)), x)
    return make("where", make("bitwise_or", make("equal", x, 0), make("isinf", x)), x, root)


def _hypot(make: Make, dtype: DType, a: Term, b: Term) -> Term:
    """Scale very large and very small operands by a power of two first, so that their squares stay in range."""
    edge, scale = (2.0**40, 2.0**90) if dtype.size == 4 else (2.0**400, 2.0**700)
    size = make("add", make("absolute", a), make("absolute", b))
    is_large, is_small = make("greater", size, edge), make("less", size, 1 / edge)

    def scaled(x: Term, factor_if_small: float) -> Term:
        unless_large = make("where", is_small, make("multiply", x, factor_if_small), x)
        return make("where", is_large, make("multiply", x, 1 / factor_if_small), unless_large)

    squares = [make("square", scaled(x, scale)) for x in (a, b)]
    length = scaled(make("sqrt", make("add", *squares)), 1 / scale)
    return make("where", make("bitwise_or", make("isinf", a), make("isinf", b)), math.inf, length)


def over_length(f: Any, length: Any, x: Any) -> Any:
    """Divide by a length in a derivative. At the origin, where a length has a corner, the divisor is 1 instead."""
    return x / f.where(f.equal(length, 0.0), 1.0, length)


def _ignoring_nan(op: str) -> Expansion:
    """Return the expansion that applies `op`, but gives the other operand where one is NaN."""

    def expand(make: Make, dtype: DType, a: Term, b: Term) -> Term:
        return make("where", make("isnan", a), b, make("where", make("isnan", b), a, make(op, a, b)))

    return expand


def _extreme_derivative(beats: str, skips_nan: bool) -> Derivative:
    """Return the derivative that gives the whole gradient to the operand that wins, and half to each in a tie."""

    def share(f: Any, g: Any, own: Any, other: Any) -> Any:
        wins = f.logical_or(getattr(f, beats)(own, other), f.isnan(other if skips_nan else own))
        return f.where(wins, g, f.where(f.equal(own, other), 0.5 * g, 0.0))

    return lambda f, g, y, a, b: (share(f, g, a, b), share(f, g, b, a))


ROWS = (
    # Sums and products
    numpy_op("add", derivative=lambda f, g, y, a, b: (g, g), expansion=on_bool("bitwise_or")),
    numpy_op("subtract", derivative=lambda f, g, y, a, b: (g, -g)),
    numpy_op("multiply", derivative=lambda f, g, y, a, b: (g * b, g * a), expansion=on_bool("bitwise_and")),
    numpy_op(
        "square", derivative=lambda f, g, y, x: (g * (x + x),), expansion=lambda make, dtype, x: make("multiply", x, x)
    ),
    # Signs
    numpy_op("negative", derivative=lambda f, g, y, x: (-g,)),
    numpy_op("positive", derivative=lambda f, g, y, x: (g,), expansion=lambda make, dtype, x: x),
    numpy_op("absolute", derivative=_absolute_derivative, expansion=_absolute),
    numpy_op("fabs", derivative=_absolute_derivative, expansion=lambda make, dtype, x: make("absolute", x)),
    numpy_op("sign", derivative=no_gradient, expansion=_sign, jumps=True),
    numpy_op("copysign", derivative=lambda f, g, y, a, b: (g * f.sign(a) * f.copysign(1.0, b), None)),
    numpy_op("signbit", expansion=lambda make, dtype, x: make("less", make("copysign", 1, x), 0)),
    # Roots
    numpy_op("sqrt", derivative=lambda f, g, y, x: (g / (y + y),), cost=5, domain=(0, 1e6)),
    # This square root ends a norm. It differs from `sqrt` only in its derivative, which is 0 at the norm's corner.
    Op(
        "norm_root",
        arity=1,
        dtype_rule=rule_of(np.sqrt),
        meaning=np.sqrt,
        derivative=lambda f, g, y, x: (f.where(f.equal(y, 0.0), 0.0, g / (y + y)),),
        expansion=lambda make, dtype, x: make("sqrt", x),
        cost=5,
        domain=(0, 1e6),
    ),
    Op(
        "rsqrt",
        arity=1,
        dtype_rule=rule_of(np.sqrt),
        meaning=lambda x: 1 / np.sqrt(x),
        derivative=lambda f, g, y, x: (-0.5 * g * y * y * y,),
        expansion=lambda make, dtype, x: make("divide", 1, make("sqrt", x)),
        cost=10,
        domain=(0, 1e6),
    ),
    expanded_function("cbrt", _cbrt, derivative=lambda f, g, y, x: (g / (3.0 * y * y),), domain=(-5, 5)),
    expanded_function(
        "hypot",
        _hypot,
        derivative=lambda f, g, y, a, b: (g * over_length(f, y, a), g * over_length(f, y, b)),
        domain=(-5, 5),
    ),
    # Rounding
    numpy_op("floor", derivative=no_gradient, expansion=_identity_unless_float, jumps=True),
    numpy_op("ceil", derivative=no_gradient, expansion=_identity_unless_float, jumps=True),
    numpy_op("trunc", derivative=no_gradient, expansion=_identity_unless_float, jumps=True),
    numpy_op("rint", derivative=no_gradient, expansion=_identity_unless_float, jumps=True),
    # Extremes
    numpy_op("maximum", derivative=_extreme_derivative("greater", skips_nan=False), expansion=on_bool("bitwise_or")),
    numpy_op("minimum", derivative=_extreme_derivative("less", skips_nan=False), expansion=on_bool("bitwise_and")),
    numpy_op("fmax", derivative=_extreme_derivative("greater", skips_nan=True), expansion=_ignoring_nan("maximum")),
    numpy_op("fmin", derivative=_extreme_derivative("less", skips_nan=True), expansion=_ignoring_nan("minimum")),
)
