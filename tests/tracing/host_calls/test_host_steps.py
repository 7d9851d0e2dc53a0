"""A NumPy function that has no kernel runs between kernels, and the call still replays."""

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_close, call_at, floats

X = floats(4, 4)
EYE = np.eye(4, dtype=np.float32)
CASES = {
    "sort": lambda x: np.sort(x * 2, axis=0) + 1,
    "argsort": lambda x: np.take_along_axis(x, (-x).argsort(1), 1),
    "median": lambda x: x - np.median(x * x, axis=0),
    "partition": lambda x: np.partition(np.tanh(x), 1)[:, 1],
    "inv": lambda x: np.linalg.inv(x @ x.T + 4 * EYE) @ x,
    "solve": lambda x: np.linalg.solve(x @ x.T + 4 * EYE, x[0]) * 2,
    "eigh": lambda x: np.linalg.eigh(x @ x.T).eigenvalues + 1,
    "accumulate": lambda x: np.hypot.accumulate(x + 1) - x,
    "gcd": lambda x: np.gcd((x * 9).astype(np.int32), 12) + 1,
    "pad": lambda x: np.pad(x + 1, 1, "median") * 2,
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_without_a_kernel_is_a_host_step(engine, name):
    jitted = assert_agrees(CASES[name], X, level="replay", engine=engine, host_steps=[name])
    assert jitted.explain(X).kernels


def test_complex_values_stay_on_the_host(engine):
    def filtered(x):
        return np.fft.irfft(np.fft.rfft(x * 2) * 0.5) + x

    assert_agrees(filtered, X, level="replay", engine=engine)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: x * x + 1, X.astype(np.complex64)),
        (lambda x: x[1:] - x[:-1], np.array(["2020-01-01", "2021-03-04", "2019-05-06"], "datetime64[D]")),
        (lambda x: x * 2, X.astype(np.longdouble)),
    ],
    ids=["complex", "dates", "long double"],
)
def test_a_dtype_without_kernels_replays(engine, function, argument):
    assert_agrees(function, argument, level="replay", engine=engine)


def test_strings_rerun(engine):
    assert_agrees(lambda x, names: x[names == "b"] * 2, X, np.array([*"abcb"]), level="rerun", engine=engine)


def test_a_host_step_reads_the_writes_before_it_and_none_after(engine):
    def ranked(x):
        x[0] *= -1
        ordered = np.sort(x, axis=0)
        x[1] = 0
        ordered[2] += x[0]
        return ordered

    assert_agrees(ranked, X, level="replay", engine=engine, host_steps=["sort"])


def test_a_host_step_follows_a_float_argument(engine):
    jitted = jit(lambda x, share: np.quantile(x + 1, share), engine=engine)
    jitted(X, 0.1)
    for share in (0.5, 0.9):
        assert_close(call_at("replay", jitted, X, share), np.quantile(X + 1, share))


def test_a_host_step_that_fails_leaves_the_writes_before_it(engine):
    def invert(x, marks):
        marks[0] += 1
        inverse = np.linalg.inv(x * 2)
        marks[1] += 1
        return inverse

    jitted, marks = jit(invert, engine=engine), np.zeros(2, np.float32)
    jitted(EYE, marks), call_at("rerun", jitted, EYE, marks)  # a replay could not give up after the first write
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        jitted(EYE * 0, marks)
    assert marks.tolist() == [3, 2]


def test_a_step_that_once_gave_its_own_argument():
    power = jit(lambda a, order: np.linalg.matrix_power(a, np.argsort(order)[0]))
    for order, expected in (([1, 0, 2], 2), ([1, 0, 2], 2), ([2, 1, 0], 4), ([0, 1, 2], 1)):
        assert power(np.array([[2.0]]), np.array(order)).item() == expected


def test_the_time_is_no_constant():
    assert jit(lambda: np.datetime64("now")).explain().level == "rerun"
    assert jit(lambda: np.datetime64("2020-01-01")).explain().level == "replay"


@pytest.mark.filterwarnings("error")
def test_a_step_is_replayed_under_its_errstate():
    @jit
    def growth(x):
        with np.errstate(over="ignore"):
            return np.hypot.accumulate(x)

    growth(x := np.full(2, 1.5e308))
    assert call_at("replay", growth, x).tolist() == [1.5e308, np.inf]


def test_a_large_table_is_made_on_each_call_and_not_kept():
    def triangle(x):
        return np.tri(len(x)) @ x

    assert [len(jit(triangle).explain(np.ones(length)).host_steps) for length in (100, 1000)] == [0, 1]
