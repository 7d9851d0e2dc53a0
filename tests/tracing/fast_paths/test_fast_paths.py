"""Medians, quantiles, scalars and small linear systems under `jit`, against NumPy."""

import numpy as np
import pytest

from exprc import grad, jit
from tests.helpers import assert_agrees, assert_close, assert_equal, floats, whole
from tests.stacks import marked, sweep

# Medians and quantiles


@pytest.mark.parametrize("length", marked(sweep, [1, 2, 3, 4, 5, 8, 9, 12, 25, 27], but=[4]))
def test_short_medians_are_exact_and_pass_nan_on(engine, length):
    x = floats(2000, length)
    x[np.arange(length), np.arange(length)], x[length, 0] = np.nan, np.inf
    jitted = jit(lambda x: np.median(x, axis=1), engine=engine, fullgraph=True)
    assert not jitted.explain(x).host_steps
    assert_equal(jitted(x), np.median(x, axis=1))


@sweep
@pytest.mark.parametrize(
    ("function", "host_steps"),
    [
        (lambda x: np.median(x, (0, -1), keepdims=True), []),
        (lambda x: np.median(x.astype(np.int8).T, axis=0), []),
        (lambda x: np.median(x, 1), ["median"]),
        (lambda x: np.median(x, 0, None, False), ["median"]),
    ],
)
def test_medians_have_numpys_shape_and_dtype(function, host_steps):
    assert_agrees(function, whole(3, 300, 2), level="replay", host_steps=host_steps)


@sweep
def test_the_gradient_of_a_short_median_goes_to_the_middle_element():
    x = floats(4, 5)
    assert_close(jit(grad(lambda x: np.median(x, axis=1).sum()))(x), x == np.median(x, axis=1, keepdims=True))


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
@pytest.mark.parametrize("extreme", [0, np.nan, np.inf, -np.inf, 1.7e308])
def test_one_quantile_of_a_whole_array_has_numpys_bits(size, extreme):
    def function(x, q):
        return np.percentile(x, q * 100), np.quantile(x, q), np.percentile(x, 75), np.median(x)

    jitted, x = jit(function, fullgraph=True), floats(size, dtype=np.float64)
    x[size // 2 :: 3] += extreme
    before = x.copy()
    with np.errstate(all="ignore"):
        for q in (0.0, 0.05, 1 / 3, 0.5, 0.77, 0.9999, 1.0):
            for actual, expected in zip(jitted(x, q), function(x, q), strict=True):
                assert type(actual) is type(expected)
                assert_equal(actual, expected)
    assert_equal(x, before)


@pytest.mark.parametrize("q", [-1e-9, 100.5, np.nan])
def test_a_quantile_out_of_range_raises_numpys_error(q):
    jitted = jit(lambda x, q: np.percentile(x, q))
    jitted(np.arange(9.0), 5.0)
    with pytest.raises(ValueError, match="range"):
        jitted(np.arange(9.0), q)


# Scalars


def test_a_replay_converts_angles_and_takes_powers_with_numpys_types_and_bits():
    def function(x):
        return np.radians(x), np.deg2rad(x), np.degrees(x), np.rad2deg(x), (-np.cos(x)) ** 2, (-2) ** round(x / 400)

    jitted = jit(function, fullgraph=True)
    for x in (*(floats(200, dtype=np.float64) * 360).tolist(), np.float64(3), np.float32(3), 3):
        assert [*map(repr, jitted(x))] == [*map(repr, function(x))]


# Small systems


def matrices(order, dtype):
    """They are well conditioned, but need their rows exchanged."""
    a = floats(600, order, order, dtype=dtype) / 8 + np.eye(order, dtype=dtype)
    return np.stack([np.random.default_rng(number).permutation(each) for number, each in enumerate(a)])


@pytest.mark.parametrize("case", marked(sweep, [(1, "f8"), (2, "f4"), (3, "f8"), (4, "f8")], but=[(3, "f8")]), ids=str)
def test_many_small_systems_are_solved_in_a_kernel(case, monkeypatch):
    a, b = matrices(*case), floats(600, case[0], 2, dtype=case[1])
    expected = np.linalg.solve(a, b), np.linalg.inv(a)
    jitted = jit(lambda a, b: (np.linalg.solve(a, b), np.linalg.inv(a)), fullgraph=True)
    monkeypatch.setattr("numpy.linalg._linalg._umath_linalg", None)
    for _ in range(2):
        for ours, theirs in zip(jitted(a, b), expected, strict=True):
            assert ours.dtype == theirs.dtype and ours.flags.c_contiguous
            assert_close(ours, theirs, 50 * np.finfo(ours.dtype).eps)


def test_numpy_decides_for_a_matrix_that_is_singular_or_nearly_so():
    jitted = jit(lambda a, b: np.linalg.solve(a, b))
    a, b = matrices(2, np.float64), floats(600, 2, 1, dtype=np.float64)
    jitted(a, b)
    for last in ([[1, 2], [1, 2 + 1e-14]], [[1, np.nan], [0, 1]]):
        a[-1] = last
        assert_equal(jitted(a, b), np.linalg.solve(a, b))
    a[-1] = [[1, 2], [2, 4]]
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        jitted(a, b)
