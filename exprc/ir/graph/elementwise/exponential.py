"""The exponentials, logarithms and powers, and the functions made of them: hyperbolic ones, `sigmoid` and `erf`.

`op.py` explains the columns of a row.
"""

import math
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.elementwise.dtype_rules import rule_of
from exprc.ir.graph.elementwise.op import COSTLY, Make, Op, Term, expanded_function, in_float64, primitive_function

_SHORT_LN2 = 0.693359375  # This is a little over ln 2, and is exact when taken from any exponent that matters.


def _power_derivative(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The slopes are 0, and not NaN, for an exponent of 0 and for a power of 0."""
    is_flat = f.logical_and(f.equal(a, 0.0), f.greater_equal(b, 0.0))
    return g * f.where(f.equal(b, 0.0), 0.0, b * f.power(a, b - 1.0)), g * f.where(is_flat, 0.0, y * f.log(a))


def _growth(make: Make, x: Term) -> tuple[Term, Term, Term]:
    """Return the three terms that `sinh` and `cosh` share.

    The first says whether exp(-|x|) is negligible. Where it is, the second is exp(|x|) / 2, which does not overflow
    early. Elsewhere the third is expm1(|x|).
    """
    size = make("absolute", x)
    is_large = make("greater", size, 40)
    grown = make("expm1", make("where", is_large, make("subtract", size, _SHORT_LN2), size))
    half = make("add", grown, make("multiply", grown, math.exp(_SHORT_LN2) / 2 - 1))
    return is_large, half, grown


def _sinh(make: Make, dtype: DType, x: Term) -> Term:
    is_large, half, grown = _growth(make, x)
    twice = make("add", grown, make("divide", grown, make("add", grown, 1)))
    return make("copysign", make("where", is_large, half, make("multiply", twice, 0.5)), x)


def _cosh(make: Make, dtype: DType, x: Term) -> Term:
    is_large, half, grown = _growth(make, x)
    rest = make("add", make("divide", 0.5, make("add", grown, 1)), 0.5)
    return make("where", is_large, half, make("add", make("multiply", grown, 0.5), rest))


def _logarithm(make: Make, x: Term, excess: Term) -> Term:
    """Return log(1 + excess), or log(2x) where the two agree and the excess might overflow."""
    is_large = make("greater", x, 2.0**30)
    logarithm = make("log1p", make("where", is_large, make("subtract", x, 1), excess))
    return make("where", is_large, make("add", logarithm, math.log(2)), logarithm)


def _arcsinh(make: Make, dtype: DType, x: Term) -> Term:
    size, square = make("absolute", x), make("square", x)
    excess = make("add", size, make("divide", square, make("add", make("sqrt", make("add", square, 1)), 1)))
    return make("copysign", _logarithm(make, size, excess), x)


def _arccosh(make: Make, dtype: DType, x: Term) -> Term:
    above = make("subtract", x, 1)
    square = make("where", make("less", x, 1), -1, make("add", make("add", above, above), make("square", above)))
    return _logarithm(make, x, make("add", above, make("sqrt", square)))


def _arctanh(make: Make, dtype: DType, x: Term) -> Term:
    size = make("absolute", x)
    twice = make("add", size, size)
    ratio = make("divide", twice, make("subtract", 1, size))
    excess = make("where", make("less", size, 0.5), make("add", twice, make("multiply", ratio, size)), ratio)
    return make("copysign", make("multiply", make("log1p", excess), 0.5), x)


def _sigmoid_meaning(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


ROWS = (
    # Exponentials and logarithms
    primitive_function("exp", derivative=lambda f, g, y, x: (g * y,)),
    primitive_function("exp2", derivative=lambda f, g, y, x: (g * y * math.log(2),)),
    primitive_function("expm1", derivative=lambda f, g, y, x: (g * f.exp(x),)),
    primitive_function("log", derivative=lambda f, g, y, x: (g / x,), domain=(0, 1e3)),
    primitive_function("log2", derivative=lambda f, g, y, x: (g / (x * math.log(2)),), domain=(0, 1e3)),
    primitive_function("log10", derivative=lambda f, g, y, x: (g / (x * math.log(10)),), domain=(0, 1e3)),
    primitive_function("log1p", derivative=lambda f, g, y, x: (g / (x + 1.0),), domain=(-1, 10)),
    primitive_function("power", derivative=_power_derivative, domain=(-8, 8)),
    # Hyperbolic functions
    expanded_function("sinh", _sinh, derivative=lambda f, g, y, x: (g * f.cosh(x),), domain=(-5, 5)),
    expanded_function("cosh", _cosh, derivative=lambda f, g, y, x: (g * f.sinh(x),), domain=(-5, 5)),
    primitive_function("tanh", derivative=lambda f, g, y, x: (g * (1.0 - y * y),), domain=(-10, 10)),
    expanded_function("arcsinh", _arcsinh, derivative=lambda f, g, y, x: (g / f.hypot(x, 1.0),), domain=(-5, 5)),
    expanded_function(
        "arccosh", _arccosh, derivative=lambda f, g, y, x: (g * f.rsqrt(x - 1.0) * f.rsqrt(x + 1.0),), domain=(1, 5)
    ),
    expanded_function(
        "arctanh", _arctanh, derivative=lambda f, g, y, x: (g / ((1.0 - x) * (x + 1.0)),), domain=(-1, 1)
    ),
    # Functions that NumPy lacks
    Op(
        "sigmoid",
        arity=1,
        dtype_rule=rule_of(np.exp),
        meaning=in_float64(_sigmoid_meaning),
        derivative=lambda f, g, y, x: (g * y * (1.0 - y),),
        cost=COSTLY,
        exact=False,
    ),
    Op(
        "erf",
        arity=1,
        dtype_rule=rule_of(np.exp),
        meaning=in_float64(np.vectorize(math.erf, "d")),
        derivative=lambda f, g, y, x: (g * f.exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
        cost=COSTLY,
        exact=False,
        domain=(-5, 5),
    ),
)
