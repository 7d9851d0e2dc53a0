"""The special functions of statistics: the normal distribution's tails, the gamma function's logarithm and `logit`.

Each is written once for every backend, in terms of other ops. `op.py` explains the columns of a row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import FLOAT64, DType
from exprc.ir.graph.elementwise.dtype_rules import rule_of
from exprc.ir.graph.elementwise.op import COSTLY, Derivative, Expansion, Make, Op, Term, in_float64

_ROOT_HALF = math.sqrt(0.5)
_TAILS_END = 40  # Beyond this, exp(-x²/2) is 0 and exp(x²) is infinite in every float.
_STIRLING_START = 8  # The asymptotic series of the gamma function and of its derivative are used from here on.
# These are the Bernoulli numbers B(2k) / 2k, which make digamma's asymptotic series.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12, -3617 / 8160)


def _coefficients(name: str, dtype: DType) -> Any:
    from exprc.support.approximations import coefficients  # This is late because most programs never need it.

    return getattr(coefficients, name)[8 * dtype.size]


def _polynomial(make: Make, x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluate a polynomial whose coefficients start with the constant term."""
    last, second_last, *others = reversed(coefficients)
    total = make.multiply_add(x, last, second_last)
    for coefficient in others:
        total = make.multiply_add(total, x, coefficient)
    return total


# The normal distribution's tails


def _scaled_tail(make: Make, size: Term) -> Term:
    """Return exp(size²) erfc(size), for a size that is not negative."""
    finite = make("where", make("greater", size, 2.0**60), 2.0**60, size)
    share = make("divide", finite, make("add", finite, 4))
    offset, terms = make("subtract", share, 0.5), _coefficients("ERFCX", size.dtype)
    # The even and the odd terms are two chains of additions, which a processor overlaps.
    even, odd = (_polynomial(make, make("square", offset), terms[first::2]) for first in (0, 1))
    rest = make.multiply_add(odd, offset, even)
    return make("divide", make.multiply_add(share, rest, 0.5), make("add", size, 0.5))


def _exp_of_square(make: Make, size: Term, factor: float) -> Term:
    """Return exp(factor · size²), where the factor is a power of two or its negative.

    The exponential would magnify the rounding of the square some hundred times, so what that loses is put back. It is
    found by cutting the size into halves whose products are exact.
    """
    size = make("where", make("greater", size, _TAILS_END), _TAILS_END, size)
    spread = make("multiply", size, 2.0**27 + 1 if size.dtype.size == 8 else 2.0**12 + 1)
    high = make("subtract", spread, make("subtract", spread, size))
    square, cross = make("square", size), make("multiply", make("subtract", size, high), make("add", size, high))
    lost = make("add", make("subtract", make("square", high), square), cross)
    correction = make.multiply_add(lost, factor, 1)
    return make("multiply", make("exp", make("multiply", square, factor)), correction)


def _erfc(make: Make, dtype: DType, x: Term) -> Term:
    size = make("absolute", x)
    tail = make("multiply", _exp_of_square(make, size, -1), _scaled_tail(make, size))
    return make("where", make("less", x, 0), make("subtract", 2, tail), tail)


def _erfcx(make: Make, dtype: DType, x: Term) -> Term:
    size = make("absolute", x)
    growth, tail = _exp_of_square(make, size, 1), _scaled_tail(make, size)
    return make("where", make("less", x, 0), make("subtract", make("add", growth, growth), tail), tail)


def _normal_tail(make: Make, x: Term) -> tuple[Term, Term]:
    """Return the probability that a standard normal number exceeds |x|: first times exp(x²/2), and then as it is."""
    size = make("absolute", x)
    scaled = make("multiply", _scaled_tail(make, make("multiply", size, _ROOT_HALF)), 0.5)
    return scaled, make("multiply", _exp_of_square(make, size, -0.5), scaled)


def _ndtr(make: Make, dtype: DType, x: Term) -> Term:
    _, tail = _normal_tail(make, x)
    return make("where", make("less", x, 0), tail, make("subtract", 1, tail))


def _log_ndtr(make: Make, dtype: DType, x: Term) -> Term:
    scaled, tail = _normal_tail(make, x)
    lower = make("subtract", make("log", scaled), make("multiply", make("multiply", x, 0.5), x))
    return make("where", make("less", x, 0), lower, make("log1p", make("negative", tail)))


def _erfcx_meaning(x: float) -> float:
    if not x > 4:
        high = math.floor(x * 2**20) / 2**20 if x > -_TAILS_END else x  # Its square is exact.
        return float(np.exp(high * high)) * math.exp((x - high) * (x + high) if x != high else 0) * math.erfc(x)
    fraction = x  # This becomes Laplace's continued fraction.
    for depth in range(60, 0, -1):
        fraction = x + depth / 2 / fraction
    return 1 / math.sqrt(math.pi) / fraction


def _ndtr_meaning(x: float) -> float:
    size = min(abs(x), _TAILS_END)
    if math.isnan(size):
        return x
    high = math.floor(size * 2**20) / 2**20
    scaled = _erfcx_meaning(size * _ROOT_HALF) / 2 * math.exp((high - size) * (high + size) / 2)
    tail = scaled * math.exp(-high * high / 2)
    return tail if x < 0 else 1 - tail


def _log_ndtr_meaning(x: float) -> float:
    if x < -1:
        return float(np.log(_erfcx_meaning(-x * _ROOT_HALF) / 2)) - x / 2 * x
    return math.log1p(-_ndtr_meaning(-x))


# The gamma function


def _log_gamma(make: Make, dtype: DType, x: Term) -> Term:
    """Use a ratio of polynomials from 1/2 to 8 and Stirling's series above. Below, gamma(x) is gamma(x + 1) / x."""
    size = make("absolute", x)
    is_small, is_large, logarithm = make("less", size, 0.5), make("greater", size, _STIRLING_START), make("log", size)
    moved = make("where", is_small, make("add", size, 1), size)
    above, below = (_polynomial(make, moved, terms) for terms in _coefficients("LOG_GAMMA", dtype))
    divisor = make("add", make.multiply_add(moved, 0.5, 1.25), make("divide", above, below))
    zeros = make("multiply", make("subtract", size, 1), make("where", is_small, size, make("subtract", size, 2)))
    # One division serves both methods.
    ratio = make("divide", make("where", is_large, 1, zeros), make("where", is_large, size, divisor))
    near = make("add", ratio, make("where", is_small, make("negative", logarithm), 0))
    series = make("multiply", _polynomial(make, make("square", ratio), _coefficients("STIRLING", dtype)), ratio)
    leading = make("multiply", make("subtract", size, 0.5), make("subtract", logarithm, 1))
    return make("where", is_large, make("add", leading, make("add", series, (math.log(2 * math.pi) - 1) / 2)), near)


def _log_gamma_derivative(f: Any, g: Any, y: Any, x: Any) -> tuple[Any]:
    """The slope is digamma, which is its asymptotic series at x + 8, less the reciprocals of x to x + 7."""
    size = f.absolute(x)
    moved = size + _STIRLING_START
    inverse = f.reciprocal(moved)
    series = inverse * inverse * _DIGAMMA_SERIES[-1]
    for term in reversed(_DIGAMMA_SERIES[:-1]):
        series = (series + term) * (inverse * inverse)
    rest = series + inverse * 0.5
    for step in reversed(range(_STIRLING_START)):
        rest = rest + f.reciprocal(size + step)
    return (f.where(f.less(x, 0.0), -g, g) * (f.log(moved) - rest),)


def _log_gamma_meaning(x: float) -> float:
    """`math.lgamma` loses its relative accuracy around the zeros at 1 and 2, so the fitted ratio serves there."""
    size = abs(x)
    if not 0.5 <= size <= _STIRLING_START:
        return math.inf if size == 0 or size > 2.5e305 else math.lgamma(size)
    above, below = (float(np.polyval(terms[::-1], size)) for terms in _coefficients("LOG_GAMMA", FLOAT64))
    return (size - 1) * (size - 2) / (size / 2 + 1.25 + above / below) + 0.0


# The logarithm of the odds


def _logit(make: Make, dtype: DType, x: Term) -> Term:
    """Take log1p of how far the larger odds exceed 1, which is accurate around 1/2. Huge odds are scaled down."""
    lead = make("subtract", make("add", x, x), 1)
    lesser = make("where", make("less", x, 0.5), make("add", x, 0.0), make("subtract", 1, x))
    is_tiny = make("less", make("absolute", lesser), 2.0**-120)
    excess = make("divide", make("absolute", lead), make("where", is_tiny, make("multiply", lesser, 2.0**60), lesser))
    logarithm = make("log1p", excess)
    return make("copysign", make("where", is_tiny, make("add", logarithm, 60 * math.log(2)), logarithm), lead)


def _logit_meaning(x: Any) -> Any:
    return np.where(abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x)))


def _row(name: str, expansion: Expansion, meaning: Callable[[Any], Any], derivative: Derivative, **columns: Any) -> Op:
    usual: dict[str, Any] = {"cost": 5 * COSTLY, "exact": False, "ulps": 8, "domain": (-8, 8)}
    return Op(name, 1, rule_of(np.exp), in_float64(meaning), derivative, expansion, **usual | columns)


def _each(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return np.vectorize(function, "d")


ROWS = (
    _row("erfc", _erfc, _each(math.erfc), lambda f, g, y, x: (g * f.exp(-(x * x)) * (-2 / math.sqrt(math.pi)),)),
    _row("erfcx", _erfcx, _each(_erfcx_meaning), lambda f, g, y, x: (g * (x * y - 1 / math.sqrt(math.pi)) * 2.0,)),
    _row("ndtr", _ndtr, _each(_ndtr_meaning), lambda f, g, y, x: (g * f.exp(x * x * -0.5) / math.sqrt(2 * math.pi),)),
    _row(
        "log_ndtr",
        _log_ndtr,
        _each(_log_ndtr_meaning),
        lambda f, g, y, x: (g * math.sqrt(2 / math.pi) / f.erfcx(x * -_ROOT_HALF),),
    ),
    # This is log(gamma(|x|)). The formula of SciPy's `gammaln` reflects it for negative numbers.
    _row("log_gamma", _log_gamma, _each(_log_gamma_meaning), _log_gamma_derivative, domain=(0, 20)),
    _row("logit", _logit, _logit_meaning, lambda f, g, y, x: (g / (x * (1.0 - x)),), cost=2 * COSTLY, domain=(0, 1)),
)
