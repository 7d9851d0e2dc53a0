"""A matrix that every trip multiplies by is copied once, if another layout is faster, and so is a far row."""

import numpy as np
import pytest

import exprc
from exprc import dsl
from tests.helpers import assert_close, floats
from tests.stacks import sweep

W = floats(128, 128) / 12


def copies_of_the_weight(jitted, *arguments):
    lines = str(jitted.explain(*arguments)).splitlines()
    return sum(" 16384 " in line and "a copy" in line and line.endswith("once") for line in lines)


@pytest.mark.parametrize(
    ("rows", "is_transposed", "trips", "copies"),
    [
        (3, False, 20, 1),
        (3, True, 20, 0),
        (3, False, 4, 0),
        (21, True, 20, 1),
        pytest.param(21, False, 20, 1, marks=sweep),
        pytest.param(1, True, 20, 1, marks=sweep),
        pytest.param(1, False, 20, 0, marks=sweep),
    ],
)
def test_a_scan_reads_its_weight_from_a_copy(rows, is_transposed, trips, copies):
    def step(h, w):
        return np.tanh(h @ (w.T if is_transposed else w) + 0.5)

    jitted = exprc.jit(lambda h, w: dsl.scan(lambda h: (step(h, w), None), h, length=trips)[0])
    start = floats(rows, 128)
    for w in (W, -W):
        expected = start
        for _ in range(trips):
            expected = step(expected, w)
        assert_close(jitted(start, w), expected, 1e-4)
    assert copies_of_the_weight(jitted, start, W) == copies


def test_so_does_a_python_loop_of_any_length():
    def settle(h, w, trips):
        for _ in range(trips):
            h = np.tanh(h @ w + 0.5)
        return h

    jitted, start = exprc.jit(settle), floats(12, 128)
    for trips in (100, 101, 0, 300):
        assert_close(jitted(start, W, trips), settle(start, W, trips), 1e-4)
    assert copies_of_the_weight(jitted, start, W, 100) == 1


@pytest.mark.parametrize(("trips", "fetches"), [(20, 0), (600, 1)])
def test_a_row_of_a_large_array_is_fetched_first(trips, fetches):
    def step(h, x):
        return np.tanh(h @ W + x), None

    jitted, xs = exprc.jit(lambda h, xs: dsl.scan(step, h, xs)[0]), floats(trips, 4, 128)
    expected = xs[0]
    for x in xs:
        expected, _ = step(expected, x)
    assert_close(jitted(xs[0], xs), expected, 1e-4)
    assert sum("into the cache" in kernel.reason for kernel in jitted.explain(xs[0], xs).kernels) == fetches


@sweep
@pytest.mark.parametrize("rows", [1, 5, 21])
def test_a_weight_of_an_odd_width(rows):
    w, expected = floats(75, 75) / 10, floats(rows, 75)
    found = exprc.jit(lambda h: dsl.scan(lambda h: (np.tanh(h @ w + 0.5), None), h, length=20)[0])(expected)
    for _ in range(20):
        expected = np.tanh(expected @ w + 0.5)
    assert_close(found, expected, 1e-4)
