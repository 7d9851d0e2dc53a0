"""The elementary functions of a complex number, as formulas of its two parts.

NumPy takes these from the C library, so their special values and branch cuts are those of C99's Annex G: the sign of a
zero chooses the side of a cut. No formula overflows on the way unless its result does. In the comments, z is x + iy.
"""

import math

from exprc.ir.graph.elementwise.complex_parts import Pair, Real, choose

# From this |x| on, exp(-|x|) is negligible beside exp(|x|) in either precision.
_FAR_FROM_ZERO = 40.0


def _times_i(z: Pair) -> Pair:
    return Pair(-z.imag, z.real)


def _over_i(z: Pair) -> Pair:
    return Pair(z.imag, -z.real)


def _has_no_direction(z: Pair) -> Real:
    """Return whether x is infinite while y is no angle, so that only the size of exp(z) is known."""
    return z.real.apply("isinf") & ~z.imag.apply("isfinite")


def _is_huge(z: Pair) -> Real:
    """Return whether z is so large that 1 vanishes beside it. Below that, its parts can be squared."""
    edge = 2.0**30 if z.real.is_single else 2.0**60
    return (abs(z.real) > edge) | (abs(z.imag) > edge)


# Exponentials, logarithms and roots


def exp(z: Pair) -> Pair:
    """A large exp(x) is applied as two factors, because the cosine or the sine may bring it back into range."""
    x, y = z
    is_large = x > (88.0 if x.is_single else 709.0)
    first = is_large.select(x * 0.5, x).apply("exp")
    second = is_large.select(first, 1.0)
    real, imag = first * y.apply("cos") * second, first * y.apply("sin") * second
    is_undirected = _has_no_direction(z)
    vanishes = is_undirected & (x < 0.0)
    return Pair(is_undirected.select(first, real), (y.equals(0.0) | vanishes).select(y.like(0.0).with_sign_of(y), imag))


def expm1(z: Pair) -> Pair:
    x, y = z
    half_sine = (y * 0.5).apply("sin")
    return Pair(x.apply("expm1") * y.apply("cos") - half_sine * 2.0 * half_sine, x.apply("exp") * y.apply("sin"))


def _log_magnitude(z: Pair) -> Real:
    """Near the unit circle this starts from |z|² - 1, since |z| itself would have lost the digits that count."""
    a, b = abs(z.real), abs(z.imag)
    larger, smaller = (a > b).select(a, b), (a > b).select(b, a)
    is_near_one = (larger > 0.5) & (larger < 2.0)
    ratio = smaller.equals(larger).select(1.0, smaller / larger)
    excess = is_near_one.select((larger - 1.0) * (larger + 1.0) + smaller * smaller, ratio * ratio)
    logarithm = is_near_one.select(0.0, larger.apply("log")) + excess.apply("log1p") * 0.5
    return z.either_part("isinf").select(math.inf, logarithm)


def log(z: Pair) -> Pair:
    return Pair(_log_magnitude(z), z.imag.apply("arctan2", z.real))


def log1p(z: Pair) -> Pair:
    """This is NumPy's own formula, which rounds 1 + z first."""
    moved = Pair(z.real + 1.0, z.imag)
    return Pair(moved.magnitude().apply("log"), moved.imag.apply("arctan2", moved.real))


def sqrt(z: Pair) -> Pair:
    """The larger part is sqrt((|x| + |z|) / 2), in which nothing cancels. The other is y over twice that."""
    x, y = z
    edge, root_of_scale = (2.0**40, 2.0**45) if x.is_single else (2.0**400, 2.0**350)
    size = abs(x) + abs(y)
    is_large, is_small = size > edge, size < 1 / edge

    def factor(if_small: float) -> Real:
        return is_large.select(1 / if_small, is_small.select(if_small, x.like(1.0)))

    a, b = z.scaled(factor(root_of_scale**2))
    larger = ((abs(a) + (a * a + b * b).apply("sqrt")) * 0.5).apply("sqrt") * factor(1 / root_of_scale)
    larger = z.either_part("isinf").select(math.inf, larger)
    smaller = (z.is_zero() | y.apply("isinf")).select(abs(y), abs(y) / (larger + larger))
    is_left = x < 0.0
    return Pair(is_left.select(smaller, larger), is_left.select(larger, smaller).with_sign_of(y))


# Hyperbolic and trigonometric functions


def _growth(x: Real) -> tuple[Real, Real, Real]:
    """Return sinh(x) and cosh(x), each without a common factor, and that factor, which keeps them from overflowing."""
    is_large = abs(x) > _FAR_FROM_ZERO
    reduced = is_large.select(x * 0.5, x)
    cosine = reduced.apply("cosh")
    return reduced.apply("sinh"), cosine, is_large.select(cosine + cosine, 1.0)


def sinh(z: Pair) -> Pair:
    x, y = z
    odd, even, factor = _growth(x)
    real, imag = odd * y.apply("cos") * factor, even * y.apply("sin") * factor
    real = (x.equals(0.0) & ~y.apply("isfinite")).select(x, real)
    return Pair(_has_no_direction(z).select(math.inf, real), y.equals(0.0).select(y, imag))


def cosh(z: Pair) -> Pair:
    x, y = z
    odd, even, factor = _growth(x)
    real, imag = even * y.apply("cos") * factor, odd * y.apply("sin") * factor
    imag = (x.equals(0.0) & ~y.apply("isfinite")).select(0.0, imag)
    imag = y.equals(0.0).select(y * x.like(1.0).with_sign_of(x), imag)
    return Pair(_has_no_direction(z).select(math.inf, real), imag)


def tanh(z: Pair) -> Pair:
    """This is (sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), whose denominator cannot cancel."""
    x, y = z
    odd, even, cosine = x.apply("sinh"), x.apply("cosh"), y.apply("cos")
    circular, denominator = y.apply("sin") * cosine, odd * odd + cosine * cosine
    is_saturated = (abs(x) > _FAR_FROM_ZERO) & (y.apply("isfinite") | x.apply("isinf"))
    real = is_saturated.select(x.like(1.0).with_sign_of(x), odd * even / denominator)
    imag = is_saturated.select(circular / even, circular) / is_saturated.select(even, denominator)
    is_on_real_axis = y.equals(0.0) | _has_no_direction(z)
    return Pair(x.equals(0.0).select(x, real), is_on_real_axis.select(y.like(0.0).with_sign_of(y), imag))


def sin(z: Pair) -> Pair:
    return _over_i(sinh(_times_i(z)))


def cos(z: Pair) -> Pair:
    return cosh(_times_i(z))


def tan(z: Pair) -> Pair:
    return _over_i(tanh(_times_i(z)))


# Their inverses. The first ones follow Kahan, "Branch cuts for complex elementary functions" (1987).


def _roots_and_height(z: Pair) -> tuple[Pair, Pair, Real]:
    """Return sqrt(1 - z), sqrt(1 + z), and the imaginary part of arcsin(z)."""
    x, y = z
    below, above = sqrt(Pair(1.0 - x, -y)), sqrt(Pair(x + 1.0, y))
    height = (below.real * above.imag - below.imag * above.real).apply("arcsinh")
    return below, above, _is_huge(z).select(_log_magnitude(z) + math.log(2), height).with_sign_of(y)


def arcsin(z: Pair) -> Pair:
    x, y = z
    below, above, height = _roots_and_height(z)
    run = _is_huge(z).select(abs(y), below.real * above.real - below.imag * above.imag)
    return Pair(x.equals(0.0).select(x, x.apply("arctan2", run)), height)


def _arccos_angle(z: Pair, below: Pair, above: Pair) -> Real:
    is_huge = _is_huge(z)
    angle = is_huge.select(abs(z.imag), below.real).apply("arctan2", is_huge.select(z.real, above.real))
    return z.real.equals(0.0).select(math.pi / 2, is_huge.select(angle, angle + angle))


def arccos(z: Pair) -> Pair:
    below, above, height = _roots_and_height(z)
    return Pair(_arccos_angle(z, below, above), -height)


def arcsinh(z: Pair) -> Pair:
    return _over_i(arcsin(_times_i(z)))


def arccosh(z: Pair) -> Pair:
    angle, height = arccos(z)
    return Pair(abs(height), angle.with_sign_of(z.imag))


def arctanh(z: Pair) -> Pair:
    """This is half of log((1 + z) / (1 - z)). It is worked out for |x|, and far away it is 1 / z ± iπ/2."""
    x, y = abs(z.real), z.imag
    distance = Pair(1.0 - x, y).magnitude()
    is_near_pole = distance < 2.0**-30  # The square of the distance could underflow there.
    logarithm = is_near_pole.select(math.log(2) - distance.apply("log"), (x * 4.0 / distance / distance).apply("log1p"))
    real = logarithm * is_near_pole.select(0.5, x.like(0.25))
    imag = (y + y).apply("arctan2", (1.0 - x) * (x + 1.0) - y * y) * 0.5
    far_real = z.either_part("isinf").select(0.0, x / distance / distance)
    far_imag = y.apply("isnan").select(y, y.like(math.pi / 2).with_sign_of(y))
    is_far = _is_huge(z) & (~x.apply("isnan") | y.apply("isinf"))
    real, imag = choose(is_far, Pair(far_real, far_imag), Pair(real, imag))
    return Pair(x.equals(0.0).select(x, real).with_sign_of(z.real), imag)


def arctan(z: Pair) -> Pair:
    return _over_i(arctanh(_times_i(z)))
