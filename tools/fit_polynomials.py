"""Writes exprc/support/approximations/coefficients.py, and prints the error of each fit.

Run `python tools/fit_polynomials.py` from the repository's root. It needs mpmath and ruff.
"""

import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import mpmath
import numpy as np
from mpmath import cos, coth, erf, erfc, exp, expm1, log, loggamma, mpf, pi, sin, sqrt

OUTPUT = Path(__file__).parent.parent / "exprc/support/approximations/coefficients.py"
HEADER = '''"""Written by tools/fit_polynomials.py: change that script, not this file.

A polynomial lists its constant term first. A dictionary is keyed by the float's width in bits.
"""
'''
GRID_POINTS = 300

Curve = Callable[[mpf], mpf]
mpmath.mp.dps = 70


def rounded(number: mpf, bits: int) -> float:
    return float(np.float32(float(number))) if bits == 32 else float(number)


def remez(curve: Curve, weight: Curve, low: mpf, high: mpf, terms: int) -> tuple[list[mpf], mpf]:
    """The polynomial with the least largest `weight * (curve - polynomial)` on a grid, and that error."""
    grid = [low + (high - low) * sin(pi * (i + 0.5) / (2 * GRID_POINTS)) ** 2 for i in range(GRID_POINTS)]
    values, weights = [curve(x) for x in grid], [abs(weight(x)) for x in grid]
    nodes = [round(i * (GRID_POINTS - 1) / terms) for i in range(terms + 1)]
    while True:
        rows = [[grid[i] ** k for k in range(terms)] + [(-1) ** j / weights[i]] for j, i in enumerate(nodes)]
        *polynomial, level = mpmath.lu_solve(rows, [values[i] for i in nodes])
        errors = [
            scale * (value - mpmath.fdot(polynomial, [x**k for k in range(terms)]))
            for x, value, scale in zip(grid, values, weights, strict=True)
        ]
        sizes = [abs(error) for error in errors]
        if max(sizes) <= 1.001 * abs(level):
            return polynomial, max(sizes)
        runs = itertools.groupby(range(GRID_POINTS), key=[error > 0 for error in errors].__getitem__)
        nodes = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)


def report(name: str, error: mpf, terms: int, bits: int) -> None:
    print(f"{name}, float{bits}, {terms} terms: {float(error * 2 ** (24 if bits == 32 else 53)):.3f} ULP")


def fit(name: str, curve: Curve, weight: Curve, low: mpf, high: mpf, terms: int, bits: int) -> tuple[float, ...]:
    polynomial, error = remez(curve, weight, mpf(low), mpf(high), terms)
    report(name, error, terms, bits)
    return tuple(rounded(coefficient, bits) for coefficient in polynomial)


def fit_exp(entries: int, terms: int, bits: int) -> tuple[float, ...]:
    reach = log(2) / (2 * entries) * 1.001
    return fit("exp", lambda r: expm1(r) / r, lambda r: r / exp(r), -reach, reach, terms, bits)


def fit_expm1(terms: int, bits: int) -> tuple[float, ...]:
    reach = log(2) / 2 * 1.001
    return fit("expm1", lambda r: (expm1(r) - r) / r**2, lambda r: r**2 / expm1(r), -reach, reach, terms, bits)


def fit_coth(terms: int, bits: int) -> tuple[float, ...]:
    reach = log(2) / 4 * 1.001
    return fit("coth", lambda z: (sqrt(z) * coth(sqrt(z)) - 1) / z, lambda z: z, 0, reach**2, terms, bits)


def fit_log1p(low: mpf, high: mpf, terms: int) -> tuple[float, ...]:
    return fit("log1p", lambda f: (log(1 + f) - f) / f**2, lambda f: f**2 / log(1 + f), low, high, terms, 32)


def fit_atanh(exact_terms: int, terms: int) -> tuple[float, ...]:
    """What remains of the series of `2 atanh(s) / s` in `z = s*s` after its first `exact_terms` terms."""

    def rest(z: mpf) -> mpf:
        series = sum(z**k / (2 * k + 1) for k in range(exact_terms))
        return 2 * (mpmath.atanh(sqrt(z)) / sqrt(z) - series) / z**exact_terms

    return fit("atanh", rest, lambda z: z**exact_terms / 2, 0, (3 - 2 * sqrt(2)) ** 2 * 1.001, terms, 64)


def log_table() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Reciprocals near the middles of 32 slices of [1, 2), chosen so that their logarithms round well."""
    rounded_ln2 = mpf(rounded(log(2), 32))
    entries = [(1.0, 0.0)]
    for index in range(1, 31):
        # Just below 1, the entry cancels against the rounded ln 2, so it must carry the same error.
        shift = rounded_ln2 - log(2) if index >= 16 else 0
        middle = rounded(1 / (1 + mpf(index + 0.5) / 32), 32)
        exact = {middle + k * 2.0**-24: shift - log(middle + k * 2.0**-24) for k in range(-500, 500)}
        _, best = min((abs(value - rounded(value, 32)), inverse) for inverse, value in exact.items())
        entries.append((best, rounded(exact[best], 32)))
    inverses, logarithms = zip(*entries, (0.5, float(rounded_ln2)), strict=True)
    return inverses, logarithms


def fit_sine(terms: int, bits: int) -> tuple[float, ...]:
    return fit("sin", lambda z: (sin(sqrt(z)) / sqrt(z) - 1) / z, lambda z: z, 0, 0.8**2, terms, bits)


def fit_cosine(terms: int, bits: int) -> tuple[float, ...]:
    return fit("cos", lambda z: (cos(sqrt(z)) - 1) / z, lambda z: z, 0, 0.8**2, terms, bits)


def fit_odd(name: str, terms: int, bits: int) -> tuple[float, ...]:
    curve = getattr(mpmath, name)
    return fit(name, lambda z: (curve(sqrt(z)) / sqrt(z) - 1) / z, lambda z: z, 0, 0.25, terms, bits)


def fit_erf(terms: int, bits: int) -> tuple[float, ...]:
    return fit("erf", lambda z: erf(sqrt(z)) / sqrt(z) - 1, lambda z: sqrt(z) / erf(sqrt(z)), 0, 1, terms, bits)


def fit_log_erfc(end: int, terms: int, bits: int) -> tuple[float, ...]:
    # The floor on the weight keeps the far end close enough that erf reaches 1 where it should.
    floor = erfc(end) * 1000
    return fit("log erfc", lambda t: log(erfc(1 + t)), lambda t: erfc(1 + t) + floor, 0, end - 1, terms, bits)


def erf_pieces(entries: int, step: float, degree: int) -> tuple[float, tuple[tuple[float, ...], ...]]:
    def piece(center: mpf) -> tuple[float, ...]:
        def slope(r: mpf) -> mpf:
            return (erf(center + r) - erf(center)) / r

        low, high = -step / 2 if center else 0, step / 2
        rest = fit("erf piece", slope, lambda r: r / erf(center + r), low, high, degree, 32)
        return rounded(erf(center), 32), *rest

    return step, tuple(zip(*(piece(mpf(index * step)) for index in range(entries)), strict=True))


def fit_erfcx(terms: int, bits: int) -> tuple[float, ...]:
    """Fit erfcx over the whole half-line, which s = x / (x + 4) maps to [0, 1). The variable is s - 1/2."""

    def scaled(t: mpf) -> mpf:
        x = 4 * (0.5 + t) / (0.5 - t)
        return (x + 0.5) * erfc(x) * exp(x * x)

    def curve(t: mpf) -> mpf:
        return (scaled(t) - 0.5) / (t + 0.5)

    return fit("erfcx", curve, lambda t: (t + 0.5) / scaled(t), -0.5, 0.5, terms, bits)


def fit_log_gamma(degree: int, bits: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the numerator and the denominator of a ratio, which needs half the terms that a polynomial would.

    It goes through the curve at points that are spaced as Chebyshev's are, on a logarithmic scale.
    """

    def line(x: mpf) -> mpf:
        return x / 2 + 1.25

    def curve(x: mpf) -> mpf:
        return (x - 1) * (x - 2) / loggamma(x) - line(x)

    def points(count: int) -> list[mpf]:
        return [16 ** (sin(pi * (i + 0.5) / (2 * count)) ** 2) / 2 + mpf("1e-20") for i in range(count)]

    nodes = points(2 * degree + 1)
    rows = [[x**k for k in range(degree + 1)] + [-curve(x) * x**k for k in range(1, degree + 1)] for x in nodes]
    solution = [rounded(term, bits) for term in mpmath.lu_solve(rows, [curve(x) for x in nodes])]
    above, below = solution[: degree + 1], [1.0, *solution[degree + 1 :]]

    def ratio(x: mpf) -> mpf:
        return sum(term * x**k for k, term in enumerate(above)) / sum(term * x**k for k, term in enumerate(below))

    errors = [abs((ratio(x) - curve(x)) / (curve(x) + line(x))) for x in points(GRID_POINTS)]
    report("log gamma", max(errors), len(solution), bits)
    return tuple(above), tuple(below)


def fit_stirling(terms: int, bits: int) -> tuple[float, ...]:
    def curve(z: mpf) -> mpf:
        x = 1 / sqrt(z)
        return x * (loggamma(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2)

    return fit("Stirling", curve, lambda z: sqrt(z) / loggamma(8), 0, 1 / 64, terms, bits)


def powers_of_two(entries: int, bits: int) -> tuple[float, ...]:
    return tuple(rounded(2 ** (mpf(index) / entries), bits) for index in range(entries))


def fixed_point(formula: Callable[[], mpf], fraction_bits: int) -> str:
    with mpmath.workprec(fraction_bits + 64):
        digits = f"{int(mpmath.floor(formula() * 2**fraction_bits)):x}"
    lines = " ".join(repr(digits[start : start + 80]) for start in range(0, len(digits), 80))
    return f"int({lines}, 16)"


def definitions() -> list[tuple[str, str, object]]:
    inverses, logarithms = log_table()
    return [
        ("EXP", "exp(r) = 1 + r P(r) for |r| <= ln(2)/2.", {32: fit_exp(1, 5, 32), 64: fit_exp(1, 11, 64)}),
        (
            "EXP_PRECISE",
            "The same, for uses with less error to spare.",
            {32: fit_exp(1, 6, 32), 64: fit_exp(1, 11, 64)},
        ),
        ("EXP_TABLE", "2**(i/n) for i below n.", {32: powers_of_two(32, 32), 64: powers_of_two(16, 64)}),
        (
            "EXP_AFTER_TABLE",
            "exp(r) = 1 + r P(r) for |r| <= ln(2)/2n.",
            {32: fit_exp(32, 2, 32), 64: fit_exp(16, 6, 64)},
        ),
        (
            "EXP_PRECISE_AFTER_TABLE",
            "The same, for uses with less error to spare.",
            {32: fit_exp(32, 3, 32), 64: fit_exp(16, 6, 64)},
        ),
        (
            "EXPM1",
            "expm1(r) = r + r² P(r) for |r| <= ln(2)/2.",
            {32: fit_expm1(6, 32), 64: fit_expm1(11, 64)},
        ),
        ("COTH", "r coth(r) = 1 + r² P(r²) for |r| <= ln(2)/4.", {32: fit_coth(2, 32), 64: fit_coth(5, 64)}),
        (
            "LOG1P",
            "float32 log(1 + f) = f + f² P(f) for 1 + f in [√½, √2].",
            fit_log1p(sqrt(0.5) - 1, sqrt(2) - 1, 8),
        ),
        ("LOG_INVERSES", "float32 1/c for a c in each 32nd of [1, 2).", inverses),
        ("LOG_TABLE", "log(c).", logarithms),
        ("LOG1P_AFTER_TABLE", "As LOG1P, for f in [-1/64, 1/32].", fit_log1p(-1 / 64, 1 / 32, 3)),
        ("ATANH", "float64 2 atanh(s) = 2s + s³ P(s²) for |s| <= 3 - 2√2.", fit_atanh(1, 7)),
        ("ATANH_PRECISE", "2 atanh(s) = 2s + 2s³/3 + s⁵ P(s²), to 64 bits.", fit_atanh(2, 8)),
        ("SINE", "sin(r) = r + r³ P(r²) for |r| <= 0.8.", {32: fit_sine(3, 32), 64: fit_sine(6, 64)}),
        ("COSINE", "cos(r) = 1 + r² P(r²) for |r| <= 0.8.", {32: fit_cosine(4, 32), 64: fit_cosine(7, 64)}),
        *(
            (
                name.upper(),
                f"{name}(x) = x + x³ P(x²) for |x| <= 1/2.",
                {32: fit_odd(name, 5, 32), 64: fit_odd(name, 12, 64)},
            )
            for name in ("asin", "atan")
        ),
        ("ERF", "erf(x) = x + x P(x²) for |x| <= 1.", {32: fit_erf(7, 32), 64: fit_erf(12, 64)}),
        (
            "LOG_ERFC",
            "log(erfc(1 + t)) = P(t) until erf rounds to 1.",
            {32: fit_log_erfc(4, 7, 32), 64: fit_log_erfc(6, 17, 64)},
        ),
        (
            "ERF_PIECES",
            "By table length: (step, rows), where float32 erf(i step + r) = sum of rows[k][i] r**k.",
            {8: erf_pieces(8, 17 / 32, 6), 16: erf_pieces(16, 17 / 64, 5)},
        ),
        (
            "ERFCX",
            "exp(x²) erfc(x) = (1/2 + s P(s - 1/2)) / (x + 1/2) for x >= 0, where s = x / (x + 4).",
            {32: fit_erfcx(11, 32), 64: fit_erfcx(23, 64)},
        ),
        (
            "LOG_GAMMA",
            "(P, Q), where log(gamma(x)) = (x - 1) (x - 2) / (x/2 + 5/4 + P(x) / Q(x)) for x in [1/2, 8].",
            {32: fit_log_gamma(5, 32), 64: fit_log_gamma(11, 64)},
        ),
        (
            "STIRLING",
            "log(gamma(x)) = (x - 1/2) log(x) - x + log(2π)/2 + P(1/x²) / x for x >= 8.",
            {32: fit_stirling(2, 32), 64: fit_stirling(5, 64)},
        ),
        ("LN2_BITS", "ln(2) × 2**256.", fixed_point(lambda: log(2), 256)),
        ("LN10_BITS", "ln(10) × 2**256.", fixed_point(lambda: log(10), 256)),
        ("PI_BITS", "π × 2**256.", fixed_point(lambda: pi, 256)),
        ("TWO_OVER_PI_BITS", "2/π × 2**1280.", fixed_point(lambda: 2 / pi, 1280)),
    ]


def main() -> None:
    body = "".join(f"\n# {meaning}\n{name} = {value}\n" for name, meaning, value in definitions())
    OUTPUT.write_text(HEADER + body, encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", OUTPUT], check=True)


if __name__ == "__main__":
    main()
