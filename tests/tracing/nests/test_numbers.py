"""Operators and functions on single numbers have Python's and NumPy's types, values and errors in a serial kernel."""

import itertools
import linecache
import math
import warnings

import numpy as np
import pytest

from exprc import jit
from exprc.engines.cpu.engine import shared_engine
from tests.stacks import marked, sweep
from tests.tracing.nests.checks import assert_same, check, ramp, resumptions

INTEGERS = [0, 1, -1, 2, -7, 63, 64, 300, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -2.5, 0.1, 3.0, 1e30, -1e308, 5e-324, math.inf, -math.inf, math.nan]
SAMPLES = {
    bool: [False, True],
    int: INTEGERS,
    float: FLOATS,
    complex: [0j, 1 + 2j, -0.5j, -3 + 0.25j, 1e300 + 1e300j],
    np.bool_: [np.False_, np.True_],
    np.complex64: [np.complex64(x) for x in (0j, 1 + 2j, -3 + 0.25j)],
    **{kind: [*np.array(INTEGERS).astype(kind)] for kind in (np.int8, np.uint8, np.int32, np.int64, np.uint64)},
}
with np.errstate(all="ignore"):
    SAMPLES |= {kind: [*np.array(FLOATS).astype(kind)] for kind in (np.float32, np.float64)}

OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "<", "<=", "==", "!="]
PAIRS = [
    *[(int, int), (float, float), (int, float), (np.float64, int), (np.int64, np.int64), (np.uint8, int)],
    *[
        (float, np.float32),
        (np.int32, np.uint64),
        (np.int64, np.uint64),
        (bool, bool),
        (np.bool_, bool),
        (int, np.int8),
    ],
    *[(complex, complex), (complex, np.float64), (np.complex64, float), (np.int32, np.float32), (np.uint64, int)],
]
FUNCTIONS = [
    *[
        "-a",
        "abs(a)",
        "~a",
        "not a",
        "int(a)",
        "float(a)",
        "round(a)",
        "a ** 2",
        "a ** 3",
        "a ** 7",
        "a ** 0.5",
        "a ** -1",
    ],
    *[
        "a // 8",
        "a % 8",
        "a % -8",
        "2 ** a",
        "(-1) ** a",
        "(a * 6364136223846793005 + (a << 40)) & 0xFFFFFFFF",
        "divmod(a, 3)",
    ],
    *[
        f"math.{name}(a)"
        for name in ("sqrt", "exp", "log", "log1p", "sin", "acos", "tanh", "floor", "ceil", "isnan", "isqrt")
    ],
    *["math.gcd(a, 12)", "math.atan2(a, -1)", "math.lgamma(a)", "max(a, 1.0)", "min(1, a)", "np.sqrt(a)", "np.sign(a)"],
    *["np.float32(a)", "np.uint8(a)", "np.maximum(a, 0)", "np.clip(a, 0, 5)", "complex(a)", "a.real", "round(a, 1)"],
]
INEXACT = ("**", "math.", "abs", "j")


def in_a_loop(formula):
    """A function of `a` and `b` that works out the formula on each of its trips, and has source of its own."""
    name = f"<test_{formula}>"
    text = f"def function(a, b, n):\n    while n:\n        result, n = {formula}, n - 1\n    return result\n"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace := {"math": math, "np": np})
    return namespace["function"]


def outcome(function, *arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)
    except (ArithmeticError, TypeError, ValueError, AttributeError) as error:
        return str(error)


def compare(formula, cases):
    """Returns how many cases a kernel has finished by itself."""
    function, finished = in_a_loop(formula), 0
    jitted = jit(function)
    for a, b in cases:
        is_huge = (
            formula in ("a ** b", "a << b", "2 ** a")
            and type(a) is int
            and abs(complex(b if "b" in formula else a)) > 1000
        )
        if is_huge and type(b) is int:
            continue
        expected, launches = outcome(function, a, b, 2), _launches()
        with resumptions() as resumed:
            actual = outcome(jitted, a, b, 2)
        is_inexact = any(word in formula for word in INEXACT) or np.iscomplexobj(expected)
        precision = np.finfo(expected).eps if is_inexact and isinstance(expected, float | complex | np.inexact) else 0
        try:
            assert_same(actual, expected, 3 * float(precision))
            if isinstance(expected, float | np.floating) and expected == 0:
                assert math.copysign(1, actual) == math.copysign(1, expected)
        except AssertionError as error:
            raise AssertionError(f"{formula} for {a!r} and {b!r}") from error
        finished += _launches() > launches and not resumed
    return finished


def _launches():
    return shared_engine().stats().launches


@pytest.mark.parametrize(
    "kinds", marked(sweep, PAIRS, but=PAIRS[:1]), ids=lambda kinds: "-".join(x.__name__ for x in kinds)
)
def test_operators(kinds):
    cases = list(itertools.product(*map(SAMPLES.get, kinds)))
    assert sum(compare(f"a {operator} b", cases) for operator in OPERATORS) > 3 * len(cases)


@sweep
@pytest.mark.parametrize("kind", [int, float, np.float32, np.int64])
def test_functions(kind):
    cases = [(a, 0) for a in SAMPLES[kind]]
    assert sum(compare(formula, cases) for formula in FUNCTIONS) > len(FUNCTIONS) * len(cases) // 2


def test_the_functions_of_math_give_pythons_bits():
    def wander(x, n):
        for _ in range(n):
            x = 3 * math.sin(x) + math.exp(-abs(x)) * math.cos(7 * x) + math.log(1 + x * x)
        return x

    check(wander, 0.3, 1000)


def test_a_hash_never_leaves_the_kernel():
    def hashed(data):
        h = 2166136261
        for byte in data:
            h = ((h ^ int(byte)) * 1099511628211 + (h << 40)) % 2**62
        return h

    check(hashed, ramp(50, dtype=np.uint8))
