"""The trigonometric ops and their inverses. `op.py` explains the columns of a row.

The expansion of an inverse finds a small angle from a polynomial, and then adds a count of eighth turns to it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.elementwise.arithmetic import over_length
from exprc.ir.graph.elementwise.op import Make, Term, expanded_function, primitive_function

# For each width of float, π/4 comes in two parts. The first ends in two zero bits, so up to four times it is exact.
_QUARTER_PI = {32: (3294199 / 2**22, math.pi / 4 - 3294199 / 2**22), 64: (math.pi / 4, 3.061616997868383e-17)}


def _odd_series(make: Make, name: str, x: Term, square: Term) -> Term:
    """Return x + x · square · P(square), where the coefficients of P are those called `name`."""
    from exprc.support.approximations import coefficients  # This is late because most programs never need it.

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
    """Return whether |x| is over 1/2, and an angle: the arccosine of |x| if it is, and its arcsine otherwise."""
    size = make("absolute", x)
    is_large = make("greater", size, 0.5)
    square = make("where", is_large, make("multiply", make("subtract", 1, size), 0.5), make("square", size))
    angle = _odd_series(make, "ASIN", make("where", is_large, make("sqrt", square), size), square)
    return is_large, make("where", is_large, make("add", angle, angle), angle)


def _arcsin(make: Make, dtype: DType, x: Term) -> Term:
    is_large, angle = _arcsine_near_zero(make, x)
    count = make("multiply", make.convert(is_large, dtype), 2)
    return make("copysign", _plus_eighth_turns(make, make("where", is_large, make("negative", angle), angle), count), x)


def _arccos(make: Make, dtype: DType, x: Term) -> Term:
    is_large, angle = _arcsine_near_zero(make, x)
    signed = make("copysign", angle, x)
    count = make("where", is_large, make("subtract", 2, make("copysign", 2, x)), 2)
    return _plus_eighth_turns(make, make("where", is_large, signed, make("negative", signed)), count)


def _first_quadrant(make: Make, rise: Term, run: Term) -> tuple[Term, Term]:
    """Return a small angle and a count of eighth turns, which add up to the angle of a slope.

    One of `rise` and `run` must be neither huge nor 0.
    """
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


def _mirrored(make: Make, condition: Term, angle: Term, count: Term, whole: int) -> tuple[Term, Term]:
    """Where the condition holds, take the angle and its count of eighth turns away from `whole` eighth turns."""
    new_angle = make("where", condition, make("negative", angle), angle)
    new_count = make("where", condition, make("subtract", whole, count), count)
    return new_angle, new_count


def _arctan(make: Make, dtype: DType, x: Term) -> Term:
    one = make("absolute", make("copysign", 1, x))
    return make("copysign", _plus_eighth_turns(make, *_first_quadrant(make, make("absolute", x), one)), x)


def _arctan2(make: Make, dtype: DType, y: Term, x: Term) -> Term:
    rise, run = make("absolute", y), make("absolute", x)
    is_diagonal, is_huge = make("equal", rise, run), make("greater", make("add", rise, run), 2.0**100)
    rise, run = (make("where", is_huge, make("multiply", part, 0.25), part) for part in (rise, run))
    rise = make("where", is_diagonal, make.convert(make("not_equal", y, 0), dtype), rise)
    angle, count = _first_quadrant(make, rise, make("where", is_diagonal, 1, run))
    return make("copysign", _plus_eighth_turns(make, *_mirrored(make, make("signbit", x), angle, count, 4)), y)


def _arctan2_derivative(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    length = f.hypot(a, b)
    return tuple([over_length(f, length, g * over_length(f, length, x)) for x in (b, -a)])


ROWS = (
    primitive_function("sin", derivative=lambda f, g, y, x: (g * f.cos(x),)),
    primitive_function("cos", derivative=lambda f, g, y, x: (-g * f.sin(x),)),
    primitive_function("tan", derivative=lambda f, g, y, x: (g * (y * y + 1.0),)),
    expanded_function(
        "arcsin", _arcsin, derivative=lambda f, g, y, x: (g * f.rsqrt((1.0 - x) * (x + 1.0)),), domain=(-1, 1)
    ),
    expanded_function(
        "arccos", _arccos, derivative=lambda f, g, y, x: (-g * f.rsqrt((1.0 - x) * (x + 1.0)),), domain=(-1, 1)
    ),
    expanded_function("arctan", _arctan, derivative=lambda f, g, y, x: (g / (x * x + 1.0),), domain=(-5, 5)),
    expanded_function("arctan2", _arctan2, derivative=_arctan2_derivative, domain=(-5, 5)),
)
