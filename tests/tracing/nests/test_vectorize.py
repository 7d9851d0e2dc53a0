"""`np.vectorize` of a function that compiles is a map, or else a serial kernel, and has NumPy's dtypes and errors."""

import math

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees
from tests.stacks import sweep
from tests.tracing.nests.checks import assert_same, ramp

X = ramp(300)
FREE = 2.0


def tariff(amount, rate):
    if amount < FREE:
        return 0.0
    return rate * (amount - FREE) if amount < 7 else math.sqrt(amount) + 1 / rate


def halvings(n):
    steps = 0
    while n > 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


def forms(jitted, *arguments):
    return [kernel.form for kernel in jitted.explain(*arguments).kernels]


@pytest.mark.float64
def test_a_function_without_a_loop_fuses_into_a_map(engine, monkeypatch):
    vectorized = np.vectorize(tariff)
    function = lambda x, rate: x - vectorized(x * 2, rate)  # noqa: E731
    if not engine._backend.has_float64:
        assert_same(jit(function, engine=engine)(X, 0.5), function(X, 0.5))
        return
    change = lambda *_: monkeypatch.setitem(globals(), "FREE", 3.5)  # noqa: E731
    jitted = assert_agrees(function, X, 0.5, level="replay", engine=engine, changes=[change])
    assert "serial" not in forms(jitted, X, 0.5)
    with pytest.raises(ZeroDivisionError):
        jitted(X, 0.0)


def test_a_function_that_cannot_fail_is_one_kernel():
    step = np.vectorize(lambda x: 0.0 if x < 1 else 0.2 * (x - 1) if x < 5 else 0.8 + 0.4 * (x - 5))
    assert forms(assert_agrees(lambda x: x - step(x), X, level="replay"), X) == ["map"]


def test_a_function_with_a_loop_is_a_serial_kernel():
    vectorized, numbers = np.vectorize(halvings), np.arange(300).reshape(20, 15)
    assert "serial" in forms(assert_agrees(lambda n: vectorized(n), numbers, level="replay"), numbers)


def test_the_first_element_decides_the_dtype():
    vectorized = np.vectorize(lambda x: 0 if x < 0 else x / 2)
    jitted = jit(lambda x: vectorized(x))
    for first in (-1, 1, -1, 1):
        x = np.r_[first, X]
        assert_same(jitted(x), vectorized(x))


@sweep
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint64, np.bool_, np.complex64])
@pytest.mark.parametrize("otypes", [None, "f", [int]])
def test_the_function_gets_pythons_numbers(dtype, otypes):
    vectorized = np.vectorize(lambda a, b: abs(a) * 100 + b if a != b else b, otypes=otypes)
    function = lambda x: vectorized(x[:, None], x[:3])  # noqa: E731
    x = abs(X).astype(dtype) if dtype is not np.complex64 else (X + 0j).astype(dtype)
    try:
        expected = function(x)
    except (TypeError, OverflowError) as error:
        with pytest.raises(type(error)):
            jit(function)(x)
    else:
        assert_same(jit(function)(x), expected)


def test_an_integer_that_overflows_is_left_to_python():
    vectorized, x = np.vectorize(lambda n: (n * n * n) // (n * n + 1)), np.arange(300) << 30
    assert_same(jit(lambda x: vectorized(x) + 1)(x), vectorized(x) + 1)
