"""An error or Ctrl-C in a rolled loop leaves the writes that Python would have made."""

import itertools
import types

import numpy as np
import pytest

import exprc
from exprc import CpuEngine
from tests.helpers import assert_alike, floats

X = floats(6, seed=1)


def past_the_end(x, out):
    for i in range(100):
        x += 1
        out[i] = x.sum()


def bad_index_from_data(x, out):
    for _ in range(100):
        x += 1
        out[0] = out[(x[0] > 45).astype(int) * 99]


def divides_by_zero(x, out):
    for i in range(100):
        x += 1
        out += 1 / (50 - i)


def too_large_for_the_dtype(x, out):
    small = np.zeros(3, np.int8)
    for i in range(200):
        x += 1
        out[:3] = small + i


def raises_itself(x, out):
    while True:
        x += 1
        if x[0] > 30:
            raise ValueError("too large")


def singular(x, out):
    for i in range(100):
        x += 1
        out[:2] = np.linalg.inv(np.eye(2, dtype=np.float32) * (50 - i))[0]


def unused_element(x, out):
    for i in range(100):
        x += 1
        out[i]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (past_the_end, IndexError),
        (bad_index_from_data, IndexError),
        (divides_by_zero, ZeroDivisionError),
        (too_large_for_the_dtype, OverflowError),
        (raises_itself, ValueError),
        (singular, np.linalg.LinAlgError),
        (unused_element, IndexError),
    ],
)
@pytest.mark.float64
@pytest.mark.sweep_on("gpu", "kompute")
def test_an_error_leaves_the_writes_that_python_would_have_made(engine, function, error):
    jitted = exprc.jit(function, engine=engine)
    for _ in range(2):
        ours, theirs = (X.copy(), np.zeros(40, np.float32)), (X.copy(), np.zeros(40, np.float32))
        launches = engine.stats().launches
        with pytest.raises(error):
            jitted(*ours)
        with pytest.raises(error):
            function(*theirs)
        assert_alike(ours, theirs)
        assert engine.stats().launches > launches + 25


@pytest.mark.parametrize("has_attribute", [False, True])
def test_ctrl_c_ends_an_endless_loop_after_a_whole_trip(ctrl_c, has_attribute):
    def spin(a, b, state):
        while state.limit > a[0] or state.limit < 0:
            a += 1
            b[:] = np.roll(b, 1) + 1
            if has_attribute:
                state.trips += 1

    engine = CpuEngine()
    jitted, state = exprc.jit(spin, engine=engine), types.SimpleNamespace(limit=50.0, trips=0)
    jitted(np.zeros(100), np.zeros(100), state)
    state.limit, state.trips = -1.0, 0
    a, b, blocks = np.zeros(100), np.zeros(100), engine.pool_stats().total_blocks
    ctrl_c(lambda: next(filter(lambda _: engine.pool_stats().total_blocks > blocks, itertools.count())))
    with pytest.raises(KeyboardInterrupt):
        jitted(a, b, state)
    assert {*a, *b} == {a[0]}
    assert a[0] == state.trips if has_attribute else a[0] > 0
