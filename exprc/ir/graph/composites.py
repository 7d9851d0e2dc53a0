"""The math functions that are written once for every backend, as expansions into the primitive ones."""

import math
from collections.abc import Mapping, Sequence

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.expansions import Make, Term

# In two parts. The first ends in two zero bits, so that up to four times it is exact.
_QUARTER_PI = {32: (3294199 / 2**22, math.pi / 4 - 3294199 / 2**22), 64: (math.pi / 4, 3.061616997868383e-17)}
_SHORT_LN2 = 0.693359375  # a little over ln 2, and exact when taken from any exponent that matters


def _odd_series(make: Make, name: str, x: Term, square: Term) -> Term:
    from exprc.support.approximations import coefficients  # late, because most programs never need it

    by_width: Mapping[int, Sequence[float]] = getattr(coefficients, name)
    last, *others = reversed(by_width[8 * x.dtype.size])
    total = make("multiply", square, last)
    for coefficient in others:
        total = make("multiply", make("add", total, coefficient), square)
    return make("add", x, make("multiply", x, total))


def _plus_eighth_turns(make: Make, angle: Term, count: Term) -> Term:
    high, low = _QUARTER_PI[8 * angle.dtype.size]
    return make("add", make("multiply", count, high), make("add", angle, make("multiply", count, low)))


def _arcsine_near_zero(make: Make, x: Term) -> tuple[Term, Term]:
    """Whether |x| is over 1/2, and there the arccosine of |x|; elsewhere its arcsine."""
    size = make("absolute", x)
    is_large = make("greater", size, 0.5)
    square = make("where", is_large, make("multiply", make("subtract", 1, size), 0.5), make("square", size))
    angle = _odd_series(make, "ASIN", make("where", is_large, make("sqrt", square), size), square)
    return is_large, make("where", is_large, make("add", angle, angle), angle)


def arcsin(make: Make, dtype: DType, x: Term) -> Term:
    is_large, angle = _arcsine_near_zero(make, x)
    count = make("multiply", make.convert(is_large, dtype), 2)
    return make("copysign", _plus_eighth_turns(make, make("where", is_large, make("negative", angle), angle), count), x)


def arccos(make: Make, dtype: DType, x: Term) -> Term:
    is_large, angle = _arcsine_near_zero(make, x)
    signed = make("copysign", angle, x)
    count = make("where", is_large, make("subtract", 2, make("copysign", 2, x)), 2)
    return _plus_eighth_turns(make, make("where", is_large, signed, make("negative", signed)), count)


def _first_quadrant(make: Make, rise: Term, run: Term) -> tuple[Term, Term]:
    """A small angle and a count of eighth turns, which add up to that of a slope. One of its parts is not huge or 0."""
    is_steep = make("greater", rise, run)
    small, large = make("where", is_steep, run, rise), make("where", is_steep, rise, run)
    is_middle = make("greater", small, make("multiply", large, 0.5))
    ratio = make(
        "divide",
        make("where", is_middle, make("subtract", small, large), small),
        make("where", is_middle, make("add", small, large), large),
    )
    angle = _odd_series(make, "ATAN", ratio, make("square", ratio))
    return _mirrored(make, is_steep, angle, make.convert(is_middle, rise.dtype), 2)


def _mirrored(make: Make, holds: Term, angle: Term, count: Term, whole: int) -> tuple[Term, Term]:
    return make("where", holds, make("negative", angle), angle), make(
        "where", holds, make("subtract", whole, count), count
    )


def arctan(make: Make, dtype: DType, x: Term) -> Term:
    one = make("absolute", make("copysign", 1, x))
    return make("copysign", _plus_eighth_turns(make, *_first_quadrant(make, make("absolute", x), one)), x)


def arctan2(make: Make, dtype: DType, y: Term, x: Term) -> Term:
    rise, run = make("absolute", y), make("absolute", x)
    is_diagonal, is_huge = make("equal", rise, run), make("greater", make("add", rise, run), 2.0**100)
    rise, run = (make("where", is_huge, make("multiply", part, 0.25), part) for part in (rise, run))
    rise = make("where", is_diagonal, make.convert(make("not_equal", y, 0), dtype), rise)
    angle, count = _first_quadrant(make, rise, make("where", is_diagonal, 1, run))
    return make("copysign", _plus_eighth_turns(make, *_mirrored(make, make("signbit", x), angle, count, 4)), y)


def _growth(make: Make, x: Term) -> tuple[Term, Term, Term]:
    """Whether exp(-|x|) is negligible; there exp(|x|)/2, which does not overflow early; and elsewhere expm1(|x|)."""
    size = make("absolute", x)
    is_large = make("greater", size, 40)
    grown = make("expm1", make("where", is_large, make("subtract", size, _SHORT_LN2), size))
    return is_large, make("add", grown, make("multiply", grown, math.exp(_SHORT_LN2) / 2 - 1)), grown


def sinh(make: Make, dtype: DType, x: Term) -> Term:
    is_large, half, grown = _growth(make, x)
    twice = make("add", grown, make("divide", grown, make("add", grown, 1)))
    return make("copysign", make("where", is_large, half, make("multiply", twice, 0.5)), x)


def cosh(make: Make, dtype: DType, x: Term) -> Term:
    is_large, half, grown = _growth(make, x)
    rest = make("add", make("divide", 0.5, make("add", grown, 1)), 0.5)
    return make("where", is_large, half, make("add", make("multiply", grown, 0.5), rest))


def _logarithm(make: Make, x: Term, excess: Term) -> Term:
    """log(1 + excess), or log(2x) where the two agree and the excess might overflow."""
    is_large = make("greater", x, 2.0**30)
    logarithm = make("log1p", make("where", is_large, make("subtract", x, 1), excess))
    return make("where", is_large, make("add", logarithm, math.log(2)), logarithm)


def arcsinh(make: Make, dtype: DType, x: Term) -> Term:
    size, square = make("absolute", x), make("square", x)
    excess = make("add", size, make("divide", square, make("add", make("sqrt", make("add", square, 1)), 1)))
    return make("copysign", _logarithm(make, size, excess), x)


def arccosh(make: Make, dtype: DType, x: Term) -> Term:
    above = make("subtract", x, 1)
    square = make("where", make("less", x, 1), -1, make("add", make("add", above, above), make("square", above)))
    return _logarithm(make, x, make("add", above, make("sqrt", square)))


def arctanh(make: Make, dtype: DType, x: Term) -> Term:
    size = make("absolute", x)
    twice = make("add", size, size)
    ratio = make("divide", twice, make("subtract", 1, size))
    excess = make("where", make("less", size, 0.5), make("add", twice, make("multiply", ratio, size)), ratio)
    return make("copysign", make("multiply", make("log1p", excess), 0.5), x)


def hypot(make: Make, dtype: DType, a: Term, b: Term) -> Term:
    edge, scale = (2.0**40, 2.0**90) if dtype.size == 4 else (2.0**400, 2.0**700)
    size = make("add", make("absolute", a), make("absolute", b))
    is_large, is_small = make("greater", size, edge), make("less", size, 1 / edge)

    def scaled(x: Term, if_small: float) -> Term:
        others = make("where", is_small, make("multiply", x, if_small), x)
        return make("where", is_large, make("multiply", x, 1 / if_small), others)

    length = scaled(make("sqrt", make("add", *(make("square", scaled(x, scale)) for x in (a, b)))), 1 / scale)
    return make("where", make("bitwise_or", make("isinf", a), make("isinf", b)), math.inf, length)


def cbrt(make: Make, dtype: DType, x: Term) -> Term:
    size = make("absolute", x)
    guess = make("exp2", make("multiply", make("log2", size), 1 / 3))
    error = make("subtract", make("divide", size, make("square", guess)), guess)  # for one step of Newton's method
    root = make("copysign", make("add", guess, make("multiply", error, 1 / 3)), x)
    return make("where", make("bitwise_or", make("equal", x, 0), make("isinf", x)), x, root)
