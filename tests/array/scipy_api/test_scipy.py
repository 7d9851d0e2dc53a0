"""SciPy's functions under `jit`, against SciPy itself."""

import functools
import itertools

import numpy as np
import pytest

from exprc import dsl, grad, jit
from exprc.array.scipy_api import normal, special
from tests.helpers import assert_agrees, assert_close, assert_twins_agree, call_at, floats, run_python
from tests.ir.graph.test_ops import is_subnormal
from tests.stacks import flushes_subnormals, has_float64, marked, sweep, sweep_on_gpus

scipy = pytest.importorskip("scipy")
pytest.importorskip("scipy.stats")
norm, ndimage = scipy.stats.norm, pytest.importorskip("scipy.ndimage")

EDGES = [0, 1e-30, 1e-5, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 7.5, 8.5, 12.25, 25.5, 37, 1e4, 1e30, np.inf]
POINTS = np.array([*EDGES, *(-float(edge) for edge in EDGES), np.nan])
FLOATS = ["float32", pytest.param("float64", marks=[pytest.mark.float64, sweep_on_gpus])]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def assert_fused_and_right(engine, function, *arguments, floor=0.0):
    """The tolerance in float64 is for SciPy's error in the tails. `floor` is the size below which error is absolute."""
    jitted = jit(function, engine=engine, fullgraph=True)
    actual, expected = jitted(*arguments), function(*arguments)
    assert not jitted.explain(*arguments).host_steps
    for ours, theirs in zip(*(x if type(x) is tuple else (x,) for x in (actual, expected)), strict=True):
        assert type(ours) is type(theirs)
        if flushes_subnormals(engine):
            ours = np.where(is_subnormal(theirs), theirs, ours)
        limits = np.finfo(theirs.dtype)
        tolerance = 16 * limits.eps if theirs.dtype != np.float64 else 3e-13
        np.testing.assert_allclose(ours, theirs, tolerance, floor * tolerance + limits.tiny, strict=True)
        np.testing.assert_array_equal(np.signbit(ours)[theirs == 0], np.signbit(theirs)[theirs == 0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", marked(sweep, list(special.ufunc_formulas), but=["gammaln", "ndtr", "xlogy"]))
def test_a_ufunc_has_scipys_values(engine, name, dtype):
    ufunc = getattr(scipy.special, name)
    operands = [grid.ravel().astype(dtype) for grid in np.meshgrid(*[POINTS] * ufunc.nin)]
    assert_fused_and_right(engine, lambda *x: ufunc(*x), *operands)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gammaln_of_negative_numbers_has_an_absolute_error_where_it_cancels(dtype):
    x = np.random.default_rng(0).uniform(-30, 0, 2000).astype(dtype)
    error = abs(jit(lambda x: scipy.special.gammaln(x), fullgraph=True)(x) - scipy.special.gammaln(x.astype("d")))
    size = np.maximum.reduce([np.ones_like(x), abs(scipy.special.gammaln(x)), scipy.special.gammaln(1 - x)])
    assert (error <= 8 * np.finfo(dtype).eps * size).all()


@pytest.mark.parametrize("name", special.ufunc_formulas)
def test_a_ufunc_has_scipys_dtypes(name):
    ufunc = getattr(scipy.special, name)
    operands = [*(np.ones(2, code) for code in "?bBhilefd"), 2, 0.5, np.float32(2)]
    for chosen in itertools.product(operands, repeat=ufunc.nin):
        if any(type(x) is np.ndarray for x in chosen):
            result = ufunc(*[dsl.leaf(x) if type(x) is np.ndarray else x for x in chosen])
            assert result.dtype == ufunc(*chosen).dtype, chosen


ROWS = np.array([[0, -40, -50], [1e3, 1e3, 3], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, np.inf, 0], [-np.inf, 2, -1]])
WEIGHTS = np.array([[1, 1, 2], [0, 0, 0.5], [1, 2, 3], [0, 1, -3], [0, 0, 1e-30], [1, -1, 4]])
ALONG_AXES = {
    "logsumexp": lambda x, b: scipy.special.logsumexp(x, 1),
    "of everything": lambda x, b: scipy.special.logsumexp(x[:2]),
    "keepdims": lambda x, b: scipy.special.logsumexp(x, axis=(0,), keepdims=True, return_sign=True),
    "weights": lambda x, b: scipy.special.logsumexp(x, -1, b),
    "signed weights": lambda x, b: scipy.special.logsumexp(x, -1, b, return_sign=True),
    "one weight": lambda x, b: scipy.special.logsumexp(x, 1, b=0.25),
    "softmax": lambda x, b: scipy.special.softmax(x, axis=1),
    "log_softmax": lambda x, b: scipy.special.log_softmax(x, axis=1),
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=[pytest.mark.float64, sweep])])
@pytest.mark.parametrize("name", marked(sweep, list(ALONG_AXES), but=["logsumexp"]))
def test_a_function_along_axes_has_scipys_values(engine, name, dtype):
    assert_fused_and_right(engine, ALONG_AXES[name], ROWS.astype(dtype), WEIGHTS.astype(dtype))


@sweep
@pytest.mark.parametrize("name", special.formulas)
@pytest.mark.parametrize("x", [np.arange(6).reshape(2, 3), floats(3, 4).T, np.array(1.5)], ids=["int", "F", "0-d"])
def test_a_function_along_axes_takes_what_scipy_takes(name, x):
    function = getattr(scipy.special, name)
    jitted = assert_agrees(lambda x: function(x), x.copy("K"), level="replay")
    assert np.asarray(jitted(x)).strides == np.asarray(function(x)).strides


def test_logsumexp_is_one_kernel_and_of_nothing_is_minus_infinity():
    function = jit(lambda x: scipy.special.logsumexp(x, axis=1), fullgraph=True)
    assert len(function.explain(floats(8, 100)).kernels) == 1
    assert function(floats(2, 0)).tolist() == [-np.inf] * 2


@pytest.mark.parametrize("name", marked(sweep, list(normal.formulas), but=["cdf"]))
def test_the_normal_distribution_has_scipys_values(engine, name):
    if not has_float64(engine):  # SciPy then does the work.
        method = getattr(norm, name)
        np.testing.assert_equal(jit(lambda x: method(x), engine=engine)(POINTS), method(POINTS))
        return
    scale = np.array([[2], [0], [-1], [np.nan], [np.inf]])
    assert_fused_and_right(engine, lambda x, scale: getattr(norm, name)(x, 0.5, scale=scale), POINTS, scale)
    assert_fused_and_right(engine, lambda x: getattr(norm, name)(x), POINTS.astype(np.float32))


@sweep
@pytest.mark.parametrize("parameters", [(1, 2), (np.float32(1), np.float32(3)), (0, np.float32(3)), ([0, 1, 2], 1)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_normal_distribution_promotes_as_scipy_does(parameters, dtype):
    x = np.arange(3, dtype=dtype)
    np.testing.assert_allclose(
        jit(lambda x: norm.cdf(x, *parameters), fullgraph=True)(x), norm.cdf(x, *parameters), 1e-14, strict=True
    )


def test_a_frozen_distribution_replays_and_sees_new_parameters():
    def widen(frozen, x):
        frozen.kwds["scale"] = 5.0

    def function(frozen, x):
        return frozen.pdf(x) + frozen.cdf(x)

    jitted, frozen, x = jit(function), norm(1.0, scale=2.0), floats(50)
    for change in (lambda *_: None, widen):
        change(frozen, x)
        jitted(frozen, x)
        assert_close(call_at("replay", jitted, frozen, x), function(frozen, x), 1e-14)
    assert len(jitted.explain(frozen, x).kernels) == 1
    for other in (scipy.stats.laplace(1.0, scale=5.0), type(norm)(a=0, name="cut")(1.0, scale=5.0)):
        assert_close(jitted(other, x), function(other, x), 1e-14)


def test_numbers_alone_replay():
    assert_twins_agree(
        lambda: (lambda x, z: x * norm.cdf(z) * scipy.special.gammaln(z), floats(9), 0.3), level="replay"
    )


def test_a_replaced_function_is_the_one_that_runs(monkeypatch):
    jitted, x, original = jit(lambda x: scipy.special.logsumexp(x)), floats(9), scipy.special.logsumexp
    jitted(x)
    monkeypatch.setattr(scipy.special, "logsumexp", functools.wraps(original)(lambda x: x.sum()))
    assert_close(jitted(x), x.sum())


def test_scipys_error_state_is_obeyed():
    jitted, x = jit(lambda x: scipy.special.gammaln(x) + 1), np.zeros(9)
    assert np.isinf(jitted(x)).all()
    with scipy.special.errstate(singular="raise"), pytest.raises(scipy.special.SpecialFunctionError):
        jitted(x)


def test_mistakes_raise_scipys_errors():
    with pytest.raises(TypeError, match="unexpected keyword"):
        jit(lambda x: norm.cdf(x, width=2))(floats(4))
    with pytest.raises(np.exceptions.AxisError):
        jit(lambda x: scipy.special.logsumexp(x, axis=3))(floats(4))


FILTERS = {
    "reflect": lambda x: ndimage.gaussian_filter(x, 1.5),
    "mirror": lambda x: ndimage.gaussian_filter(x.T, (0, 2), mode="mirror"),
    "constant": lambda x: ndimage.gaussian_filter(x, [0.1, 1], mode="constant", cval=3, truncate=2.0),
    "nearest": lambda x: ndimage.gaussian_filter1d(x, 2, 0, mode="nearest"),
    "wrap": lambda x: ndimage.gaussian_filter1d(x, sigma=0.7, mode="wrap"),
}


@sweep_on_gpus
@pytest.mark.parametrize("name", marked(sweep, list(FILTERS), but=["reflect"]))
def test_a_gaussian_filter_has_scipys_values(engine, name):
    assert_fused_and_right(engine, FILTERS[name], floats(20, 30), floor=1)


def into_output(x):
    ndimage.gaussian_filter(x, 1, output=x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ndimage.gaussian_filter(x, 1, order=1),
        lambda x: ndimage.gaussian_filter((9 * x).astype(int), 3),
        into_output,
    ],
)
def test_other_gaussian_filters_are_left_to_scipy(function):
    jitted, ours, theirs = jit(function), floats(5, 6), floats(5, 6)
    for _ in range(2):
        np.testing.assert_equal((jitted(ours), ours), (function(theirs), theirs))


def density(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


SLOPES = {
    "gammaln": (lambda x: scipy.special.gammaln(x), lambda x: scipy.special.digamma(x)),
    "log_ndtr": (
        lambda x: scipy.special.log_ndtr(9 * x),
        lambda x: 9 * np.exp(norm.logpdf(9 * x) - norm.logcdf(9 * x)),
    ),
    "xlogy": (
        lambda x: scipy.special.xlogy(x, np.full_like(x, 3)) + scipy.special.xlogy(np.zeros_like(x), x),
        lambda x: np.log(3) + 0 * x,
    ),
    "log_expit": (lambda x: scipy.special.log_expit(x), lambda x: scipy.special.expit(-x)),
    "logsumexp": (lambda x: scipy.special.logsumexp(x), lambda x: scipy.special.softmax(x)),
    "weights": (
        lambda x: scipy.special.logsumexp(x / 2, b=x),
        lambda x: np.exp(x / 2) * (1 + x / 2) / (x * np.exp(x / 2)).sum(),
    ),
    "cdf": (lambda x: norm.cdf(1, x, 2), lambda x: -density((1 - x) / 2) / 2),
    "pdf": (lambda x: norm.pdf(x), lambda x: -x * density(x)),
}


@sweep_on_gpus
@pytest.mark.parametrize("name", marked(sweep, list(SLOPES), but=["gammaln", "logsumexp"]))
def test_gradients(engine, name):
    """There is a tie for the maximum, and a zero, where a formula that chose a constant would lose the slope."""
    if name in ("cdf", "pdf") and not has_float64(engine):
        pytest.skip("SciPy's distributions compute in float64")
    function, slope = SLOPES[name]
    x = np.array([-4.3, -0.6, 0.01, 1.25, 9.5, 9.5, *[0] * (name != "gammaln")], "d" if has_float64(engine) else "f")
    gradient = jit(grad(lambda x: function(x).sum()), engine=engine, fullgraph=True)(x)
    assert_close(gradient, slope(x.astype("d")), 1e-12 if x.dtype == np.float64 else 2e-5)


@sweep
def test_exprc_does_not_import_scipy():
    run_python("""
        import sys, numpy as np, exprc
        exprc.jit(lambda x: np.cumsum(np.hypot(np.logaddexp(x, 1), 2)))(np.ones(3))
        assert "scipy" not in sys.modules
    """)
