"""Running products and `ufunc.accumulate`, against NumPy."""

import numpy as np
import pytest

import exprc
from exprc import DTypeError, ShapeError, dsl
from exprc.array.numpy_api.accumulations import ACCUMULATED
from tests.helpers import floats, refused, value

sweep = pytest.mark.sweep


def assert_as_numpy(engine, function, x, rtol=0.0):
    with np.errstate(all="ignore"):
        expected = function(x)
    actual = value(engine, function(dsl.leaf(x)))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if rtol and expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol)
    else:
        np.testing.assert_array_equal(actual, expected)


def test_a_product_is_one_kernel_with_its_formula_and_has_numpys_bits(engine):
    x, curve = floats(7, 90) / 50, exprc.jit(lambda x: np.cumprod(1 + x, axis=1), engine=engine, fullgraph=True)
    assert np.array_equal(curve(x), np.cumprod(1 + x, axis=1))
    assert [kernel.form for kernel in curve.explain(x).kernels] == ["recurrence"]


def test_a_maximum_keeps_a_nan(engine):
    x = floats(301).cumsum()
    x[200] = np.nan
    assert_as_numpy(engine, np.maximum.accumulate, x)


@sweep
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, np.float16, np.float32])
@pytest.mark.parametrize("ufunc", ACCUMULATED, ids=lambda ufunc: ufunc.__name__)
def test_each_ufunc_gives_numpys_values_and_dtype(engine, ufunc, dtype):
    x = floats(70, 5) * 2
    if np.dtype(dtype).kind == "f":
        x[0, 1], x[9, 2], x[0, 3], x[5, 3], x[3, 4] = np.nan, np.nan, -np.inf, np.inf, 0
    x = x.astype(dtype) if np.dtype(dtype).kind == "f" else (x.astype(np.int64) | (x < 4)).astype(dtype)
    try:
        result = ufunc.accumulate(x[:1]).dtype
    except TypeError:
        with refused(DTypeError, "dtype-conflict"):
            ufunc.accumulate(dsl.leaf(x))
        return
    if result == np.float64 and not isinstance(engine, exprc.CpuEngine):
        pytest.skip("not every device has float64")
    is_exact = ufunc not in (np.logaddexp, np.logaddexp2, np.divide)
    rtol = 0 if is_exact else 16 * np.finfo(result).eps
    assert_as_numpy(engine, ufunc.accumulate, x, rtol)
    assert_as_numpy(engine, lambda x: ufunc.accumulate(x.T, 1), x[:, 1:3].copy(), rtol)
    assert_as_numpy(engine, ufunc.accumulate, x[:, 2].copy(), rtol)


@sweep
@pytest.mark.parametrize("length", [1, 15, 16, 17, 1000, 100_003])
@pytest.mark.parametrize("ufunc", [np.minimum, np.fmax, np.bitwise_xor, np.multiply])
def test_a_line_of_any_length_is_right(engine, ufunc, length):
    x = floats(length).cumsum()
    assert_as_numpy(engine, ufunc.accumulate, x if ufunc in (np.minimum, np.fmax) else x.astype(np.int32) | 1)


@sweep
@pytest.mark.parametrize(
    "function",
    [
        np.cumprod,
        lambda x: np.cumprod(x.T),
        lambda x: np.cumprod(x[0, 0, 0]),
        lambda x: np.cumprod(x[:0], 0),
        lambda x: np.cumprod(x[:0], 1),
        lambda x: np.cumprod(x, -2).reshape(3, -1),
        lambda x: np.cumprod(x * 3, 2, np.int16),
        lambda x: np.cumprod(x + 1j * x[::-1], 1),
        lambda x: np.nancumprod(np.where(x > 0, x, np.nan), 1),
        lambda x: np.cumulative_prod(x, axis=1, include_initial=True),
        lambda x: np.cumulative_sum(x[0, 0], include_initial=True),
    ],
)
def test_the_functions_take_numpys_options(engine, function):
    assert_as_numpy(engine, function, floats(3, 4, 5), rtol=1e-6)


def test_bad_arguments_are_refused():
    x = dsl.leaf(floats(3, 4))
    with refused(ShapeError, "bad-axis"):
        np.cumulative_prod(x)
    with refused(ShapeError, "bad-axis"):
        np.maximum.accumulate(x, 2)
    with refused(DTypeError, "bad-argument"):
        np.maximum.accumulate(x[0, 0])


def test_the_gradient_of_a_product_is_right_at_zeros(engine):
    x = np.array([[2, 0, 3, 4], [0, 5, 0, 2], [1, 2, 3, 4]], np.float32)
    gradient = exprc.jit(exprc.grad(lambda x: np.cumprod(x, 1).sum()), engine=engine)(x)
    assert gradient.tolist() == [[1, 32, 0, 0], [6, 0, 0, 0], [33, 16, 10, 6]]


@sweep
@pytest.mark.parametrize("ufunc", [np.maximum, np.fmin, np.subtract, np.divide, np.logaddexp])
def test_gradcheck_passes(ufunc):
    x = floats(5, 3).astype(np.float64) + 3
    assert exprc.gradcheck(exprc.CpuEngine(), lambda x: (ufunc.accumulate(x) ** 2).sum(), x)


def test_new_lengths_and_selections_are_right():
    def curves(x):
        return x.cumprod(0), np.cumprod(x[x > 0]), x[x > 0].cumprod(), np.minimum.accumulate(x, 1)

    jitted, plain_sizes = exprc.jit(curves), exprc.jit(lambda x: np.cumprod(1 + x, 1))
    for rows, columns in ((5, 7), (6, 9), (8, 3), (21, 40), (3, 3)):
        x = floats(rows, columns)
        assert all(map(np.array_equal, jitted(x), curves(x)))
        assert np.array_equal(plain_sizes(x), np.cumprod(1 + x, 1))


def test_one_long_line_of_logaddexp_is_left_to_numpy(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT")
    jitted = exprc.jit(lambda x: np.logaddexp.accumulate(x, 0))
    assert [step.name for step in jitted.explain(floats(4000)).host_steps] == ["np.logaddexp.accumulate"]
    assert not jitted.explain(floats(500, 8)).host_steps


def test_dask_keeps_its_chunks():
    x = floats(12, 6)
    result = exprc.jit(lambda x: np.cumprod(x * 2, 1))(pytest.importorskip("dask.array").from_array(x, (4, 6)))
    assert result.chunks == ((4, 4, 4), (6,))
    np.testing.assert_allclose(result.compute(), np.cumprod(x * 2, 1), rtol=1e-6)
