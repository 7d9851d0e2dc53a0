"""This table has the formula of each op that takes complex operands. An op without one refuses them.

Products, quotients and powers take the same steps as NumPy's loops, and so overflow and make NaNs where those do.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from exprc.ir.graph.elementwise import complex_functions as functions
from exprc.ir.graph.elementwise.complex_parts import Pair, Real, choose
from exprc.ir.graph.elementwise.op import COSTLY, Derivative, Op

# NumPy multiplies out a power whose exponent is a whole number below this in size.
LEAST_GENERAL_EXPONENT = 100


class ComplexRule(NamedTuple):
    """A ComplexRule holds the columns of an op's row that are different for complex operands."""

    formula: Callable[..., Pair | Real]  # It takes a `Pair` for each complex operand, and a `Real` for any other.
    cost: int  # It is counted in additions.
    derivative: Derivative | None = None  # Without one, the row's own holds for complex numbers too.


def _multiply(a: Pair, b: Pair) -> Pair:
    """Where the CPU has an FMA, NumPy uses it in just this way. So iterations that amplify rounding agree with it."""
    return Pair(a.real.multiply_add(b.real, -(a.imag * b.imag)), a.real.multiply_add(b.imag, a.imag * b.real))


def _slope(z: Pair) -> tuple[Real, Real, Real]:
    """Return whether the real part is the larger, the smaller part over the larger, and |z|² over the larger."""
    is_flat = abs(z.real) >= abs(z.imag)
    larger, smaller = choose(is_flat, z, Pair(z.imag, z.real))
    ratio = smaller / larger
    return is_flat, ratio, larger + smaller * ratio


def _divide(a: Pair, b: Pair) -> Pair:
    """This is Smith's method, which squares nothing. A divisor of zero divides each part by +0."""
    is_flat, ratio, denominator = _slope(b)
    if_flat = Pair(a.real + a.imag * ratio, a.imag - a.real * ratio)
    if_steep = Pair(a.real * ratio + a.imag, a.imag * ratio - a.real)
    return choose(b.is_zero(), a.scaled(math.inf), choose(is_flat, if_flat, if_steep).scaled(1.0 / denominator))


def _reciprocal(z: Pair) -> Pair:
    is_flat, ratio, denominator = _slope(z)
    return Pair(is_flat.select(1.0, ratio) / denominator, -is_flat.select(ratio, 1.0) / denominator)


def _whole_power(base: Pair, exponent: Real) -> Pair:
    """Multiply the squares that the bits of a small whole exponent choose. The first three powers start from no 1."""
    remaining, result, square = abs(exponent), base.like(1.0), base
    for _ in range(LEAST_GENERAL_EXPONENT.bit_length()):
        half = (remaining * 0.5).apply("floor")
        result = choose(remaining > half + half, _multiply(result, square), result)
        remaining, square = half, _multiply(square, square)
    result = choose(exponent < 0.0, _divide(base.like(1.0), result), result)
    second = _multiply(base, base)
    for number, short in enumerate((base, second, _multiply(base, second)), 1):
        result = choose(exponent.equals(float(number)), short, result)
    return result


def _multiply_keeping_infinities(a: Pair, b: Pair) -> Pair:
    """Multiply as C does: an infinite factor gives an infinite product, even where both of its parts would be NaN."""

    def direction(z: Pair) -> Pair:
        def of_part(part: Real) -> Real:
            if_infinite = part.apply("isinf").select(1.0, part.like(0.0)).with_sign_of(part)
            return z.either_part("isinf").select(if_infinite, part.apply("isnan").select(0.0, part))

        return Pair(*map(of_part, z))

    product = _multiply(a, b)
    is_lost = product.real.apply("isnan") & product.imag.apply("isnan")
    has_infinity = a.either_part("isinf") | b.either_part("isinf")
    return choose(is_lost & has_infinity, _multiply(direction(a), direction(b)).scaled(math.inf), product)


def _power(base: Pair, exponent: Pair) -> Pair:
    count = exponent.real
    is_whole = exponent.imag.equals(0.0) & count.equals(count.apply("floor")) & (abs(count) < LEAST_GENERAL_EXPONENT)
    general = functions.exp(_multiply_keeping_infinities(exponent, functions.log(base)))
    of_zero = choose(count > 0.0, base.like(0.0), base.like(math.nan, math.nan))
    result = choose(base.is_zero(), of_zero, choose(is_whole, _whole_power(base, count), general))
    return choose(exponent.is_zero(), base.like(1.0), result)


def _sign(z: Pair) -> Pair:
    """This is z / |z|. One infinite part gives its own direction, and two give NaN."""
    size = z.magnitude()
    real_sign, imag_sign = (part.like(1.0).with_sign_of(part) for part in z)
    if_real_infinite = choose(z.imag.apply("isinf"), z.like(math.nan, math.nan), Pair(real_sign, size.like(0.0)))
    if_infinite = choose(z.real.apply("isinf"), if_real_infinite, Pair(size.like(0.0), imag_sign))
    if_finite = choose(size.equals(0.0), z.like(0.0), Pair(z.real / size, z.imag / size))
    return choose(size.apply("isinf"), if_infinite, if_finite)


def _sign_derivative(f: Any, g: Any, y: Any, x: Any) -> tuple[Any]:
    """Only a move across the direction of `x` turns the sign."""
    size = f.absolute(x)
    return (f.conjugate(y) * f.from_parts(0.0, f.imag(g * y) / f.where(f.equal(size, 0.0), 1.0, size)),)


def _equal(a: Pair, b: Pair) -> Real:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


def _ordering(strict_op: str, op: str) -> ComplexRule:
    """Return the rule that compares the real parts, and in a tie the imaginary ones. Any NaN gives False."""

    def compare(a: Pair, b: Pair) -> Real:
        has_no_nan = ~(a.imag.apply("isnan") | b.imag.apply("isnan"))
        return (a.real.apply(strict_op, b.real) & has_no_nan) | (a.real.equals(b.real) & a.imag.apply(op, b.imag))

    return ComplexRule(compare, 6)


def _on_each_part(op: str) -> ComplexRule:
    return ComplexRule(lambda *operands: Pair(*(x.apply(op, *others) for x, *others in zip(*operands, strict=True))), 2)


def _on_truth_values(op: str) -> ComplexRule:
    return ComplexRule(lambda z, *others: (~z.is_zero()).apply(op, *[~other.is_zero() for other in others]), 4)


COMPLEX_RULES: dict[str, ComplexRule] = {
    # Parts
    "real": ComplexRule(lambda z: z.real.without(z.imag), 0),
    "imag": ComplexRule(lambda z: z.imag.without(z.real), 0),
    "conjugate": ComplexRule(lambda z: Pair(z.real, -z.imag), 1),
    "absolute": ComplexRule(Pair.magnitude, 2 * COSTLY, lambda f, g, y, x: (g * f.conjugate(f.sign(x)),)),
    "sign": ComplexRule(_sign, 4 * COSTLY, _sign_derivative),
    # Arithmetic
    **{op: _on_each_part(op) for op in ("add", "subtract", "negative", "positive", "rint")},
    "multiply": ComplexRule(_multiply, 4),
    "square": ComplexRule(lambda z: _multiply(z, z), 4),
    "divide": ComplexRule(_divide, 3 * COSTLY),
    "reciprocal": ComplexRule(_reciprocal, 2 * COSTLY),
    "power": ComplexRule(_power, 24 * COSTLY),
    # Roots, exponentials and logarithms
    "sqrt": ComplexRule(functions.sqrt, 4 * COSTLY),
    "rsqrt": ComplexRule(lambda z: _divide(z.like(1.0), functions.sqrt(z)), 7 * COSTLY),
    "exp": ComplexRule(functions.exp, 4 * COSTLY),
    "exp2": ComplexRule(lambda z: functions.exp(z.scaled(math.log(2))), 4 * COSTLY),
    "expm1": ComplexRule(functions.expm1, 5 * COSTLY),
    "log": ComplexRule(functions.log, 6 * COSTLY),
    "log2": ComplexRule(lambda z: functions.log(z).scaled(math.log2(math.e)), 6 * COSTLY),
    "log10": ComplexRule(lambda z: functions.log(z).scaled(math.log10(math.e)), 6 * COSTLY),
    "log1p": ComplexRule(functions.log1p, 6 * COSTLY),
    # Trigonometric and hyperbolic functions, and their inverses
    **{op: ComplexRule(getattr(functions, op), 6 * COSTLY) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{op: ComplexRule(getattr(functions, op), 16 * COSTLY) for op in ("arcsin", "arccos", "arccosh")},
    **{op: ComplexRule(getattr(functions, op), 10 * COSTLY) for op in ("arctan", "arctanh")},
    "arcsinh": ComplexRule(functions.arcsinh, 16 * COSTLY, lambda f, g, y, x: (g * f.rsqrt(x * x + 1.0),)),
    # Comparisons, tests and choices
    "equal": ComplexRule(_equal, 3),
    "not_equal": ComplexRule(lambda a, b: ~_equal(a, b), 3),
    **{op: _ordering(op.removesuffix("_equal"), op) for op in ("less", "less_equal", "greater", "greater_equal")},
    "isnan": ComplexRule(lambda z: z.either_part("isnan"), 3),
    "isinf": ComplexRule(lambda z: z.either_part("isinf"), 3),
    "isfinite": ComplexRule(lambda z: z.real.apply("isfinite") & z.imag.apply("isfinite"), 3),
    **{op: _on_truth_values(op) for op in ("logical_and", "logical_or", "logical_xor", "logical_not")},
    "where": ComplexRule(choose, 2),
}


def complex_derivative(op: Op) -> Derivative:
    return COMPLEX_RULES[op.name].derivative or op.derivative
