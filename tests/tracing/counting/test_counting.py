"""`np.bincount` and `np.histogram` under `jit`, against NumPy."""

import numpy as np
import pytest

from exprc import grad, jit, load_registry
from tests.helpers import assert_agrees, assert_close, assert_equal, call_at, floats, python_runs, whole
from tests.precompile.registry_folders import scanned_once
from tests.stacks import has_float64, marked, sweep, sweep_on_gpus

LONG = 40_003  # enough for partial tables on both engines, with some turns left over


def keys_below(length, count=LONG, dtype=np.int64, seed=0):
    return np.random.default_rng(seed).integers(0, length, count).astype(dtype)


def assert_counted_in_kernels(engine, function, *arguments, needs_float64=False):
    """The results are NumPy's exactly, and NumPy does no more than make edges, unless the device cannot do the rest."""
    if needs_float64 and not has_float64(engine):
        np.testing.assert_equal(jit(function, engine=engine)(*arguments), function(*arguments))
        return
    jitted = jit(function, engine=engine, fullgraph=True)
    jitted(*arguments)
    actual, expected = call_at("replay", jitted, *arguments), function(*arguments)
    assert {step.name for step in jitted.explain(*arguments).host_steps} <= {"np.histogram_bin_edges"}
    for ours, theirs in zip(*(x if type(x) is tuple else (x,) for x in (actual, expected)), strict=True):
        assert_equal(ours, theirs)


# np.bincount


@pytest.mark.parametrize("dtype", marked(sweep, ["int64", "int8", "uint8", "bool", "uint32"], but=["int64"]))
@pytest.mark.parametrize("minlength", [0, 300])
def test_bincount_counts(engine, dtype, minlength):
    assert_counted_in_kernels(engine, lambda keys: np.bincount(keys, minlength=minlength), keys_below(99, dtype=dtype))


@sweep_on_gpus
@pytest.mark.parametrize("length", marked(sweep, [1, 100, 3000, 500_000], but=[100]))
def test_bincount_sums_weights_of_computed_keys(engine, length):
    def function(keys, weights):
        return np.bincount(keys // 2, weights=weights * 2)

    assert_counted_in_kernels(engine, function, keys_below(2 * length), whole(LONG), needs_float64=True)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("minlength", [0, 6])
def test_a_replay_never_keeps_a_length_that_the_keys_do_not_give(engine, minlength, as_tensor):
    jitted = jit(lambda keys: np.bincount(keys, minlength=minlength) * 2, engine=engine)
    for greatest in (4, 4, 2, 9, 4, 5, 6):
        keys = np.array([0, greatest, 1, 1], np.int32)
        assert_equal(
            jitted(engine.from_matrix(keys) if as_tensor else keys), np.bincount(keys, minlength=minlength) * 2
        )


@sweep_on_gpus
def test_a_length_that_varies_is_left_open_by_one_replay(engine):
    def shares(keys):
        counts = np.bincount(keys)
        return 100 * counts // counts.sum()

    jitted = jit(shares, engine=engine)
    jitted(keys_below(5)), jitted(keys_below(9))
    with python_runs() as runs:
        for length in (1, 7, 20, 9):
            assert_close(jitted(keys_below(length)), shares(keys_below(length)))
    assert runs == [] and "scatter" in [kernel.form for kernel in jitted.explain(keys_below(3)).kernels]
    assert_close(jitted(keys_below(900)), shares(keys_below(900)))


@sweep_on_gpus
@pytest.mark.parametrize("dtype", ["int64", "int8"])
@pytest.mark.parametrize("minlength", [0, 300])
def test_a_negative_key_raises_numpys_error_after_the_writes_before_it(engine, minlength, dtype):
    def function(keys, log):
        log += 1
        counts = np.bincount(keys, minlength=minlength)
        log += 1
        return counts

    jitted, log = jit(function, engine=engine), np.zeros(1, np.float32)
    for _ in range(2):
        jitted(np.array([0, 2, 1], dtype), log)
    with pytest.raises(ValueError, match="negative"):
        jitted(np.array([0, 2, -1], dtype), log)
    assert log == 5


def test_an_index_error_in_the_keys_is_numpys():
    with pytest.raises(IndexError, match="out of bounds"):
        jit(lambda labels, rows: np.bincount(labels[rows], minlength=3))(np.arange(3), np.array([1, 7]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.bincount(x * 0.5),
        lambda x: np.bincount(x[None]),
        lambda x: np.bincount(x, x[1:]),
        lambda x: np.bincount(x, minlength=-1),
        lambda x: np.bincount(x, size=3),
        lambda x: np.histogram(x, 0),
        lambda x: np.histogram(x, 2.5),
        lambda x: np.histogram(x, 3, (2, 1)),
        lambda x: np.histogram(x / 0),
        lambda x: np.histogram(x, [0, 2, 1]),
        lambda x: np.histogram(x, weights=x[1:]),
        lambda x: np.histogram(x, 100, (1, 1 + 1e-15)),
    ],
)
def test_a_mistake_raises_numpys_error(function):
    x = np.arange(1, 6)
    with np.errstate(all="ignore"):
        with pytest.raises((TypeError, ValueError)) as expected:
            function(x)
        with pytest.raises(expected.type) as actual:
            jit(function)(x)
    assert str(expected.value) in str(actual.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.bincount(x[:0], minlength=2),
        lambda x: np.bincount([1, 1, 4], x[:3]),
        lambda x: np.bincount(x[x > 2]),
        lambda x: np.bincount(x * 100_000),
        lambda x: np.histogram(x[:0]),
        lambda x: np.histogram(x, "auto"),
        lambda x: np.histogram(x[x > 2], 3),
        lambda x: np.histogram(x + 2**60, 2, (2**60, 2**60 + 4096)),
        lambda x: np.histogram(x, [0, 2, 9], weights=np.where(x == 1, np.nan, 1)),
    ],
)
def test_what_kernels_do_not_take_is_left_to_numpy(function):
    jitted, x = jit(function), np.arange(6)
    for _ in range(2):
        np.testing.assert_equal(jitted(x), function(x))


@sweep
def test_dask_counts_its_own_arrays():
    x = pytest.importorskip("dask.array").from_array(np.arange(9.0), 4)
    assert_equal(jit(lambda x: np.histogram(x, 3, (0, 9), density=False)[0])(x), np.array([3, 3, 3]))


# np.histogram


def around(edges, dtype):
    """Each edge and the floats on either side of it, and what lies outside them all."""
    edges = edges.astype(dtype)
    beside = [np.nextafter(edges, dtype(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([edges, *beside, np.array([np.nan, np.inf, -np.inf, 1e30], dtype)])
    return x[(x == 0) | ~(abs(x) < np.finfo(dtype).tiny)]  # A GPU may flush a subnormal to zero.


RANGES = [(37, (-1.3, 2.9)), (1, (0, 1)), (1000, (0, 0.1)), (50, (1000.0, 1000.3)), (3, (5, 5))]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=sweep_on_gpus)])
def test_an_element_on_or_beside_an_edge_goes_to_numpys_bin(engine, dtype):
    for count, ends in RANGES:
        x = around(np.histogram_bin_edges(np.empty(0, dtype), count, ends), dtype)

        def function(x, count, ends):
            return np.histogram(x, count, ends)

        assert_counted_in_kernels(engine, function, x, count, ends, needs_float64=dtype is np.float64)


EDGES = {
    "even": np.linspace(-1, 2, 31, dtype=np.float32),
    "uneven": np.array([-np.inf, -1, 0, 0, 0.1, 2, 2], np.float32),
    "many": np.sort(floats(200)),
}


@sweep_on_gpus
@pytest.mark.parametrize("name", marked(sweep, list(EDGES), but=["uneven"]))
def test_given_edges_are_followed_and_given_back(engine, name):
    edges = EDGES[name]
    x = np.concatenate([around(edges, np.float32), floats(5000)])
    assert_counted_in_kernels(engine, lambda x, edges: np.histogram(x, edges), x, edges)
    assert jit(lambda x, edges: np.histogram(x, edges)[1], engine=engine)(x, edges) is edges


@sweep
def test_a_replay_sees_edges_that_are_no_longer_even():
    def bend(x, edges):
        edges[:] = np.sort(edges) ** 3

    x = floats(5000)
    jitted, edges = jit(lambda x, edges: np.histogram(x, edges)[0]), np.linspace(-2, 2, 9)
    for change in (lambda *_: None, bend):
        change(x, edges)
        for _ in range(2):
            assert_equal(jitted(x, edges), np.histogram(x, edges)[0])


CALLS = {
    "range from data": (lambda x: np.histogram(x * 2), floats(LONG)),
    "transposed": (lambda x: np.histogram(x.T[::2], 7, (-1, 1)), floats(300, 200)),
    "weights": (lambda x: np.histogram(x, 5, (-4, 4), weights=x * 2), whole(LONG)),
    "integer weights": (lambda x: np.histogram(x, 5, (-4, 4), weights=x > 0)[0], whole(100)),
    "constant": (lambda x: np.histogram(x * 0 + 3, 4), whole(100)),
    "bytes": (lambda x: np.histogram(x, 256, (0, 256)), keys_below(256, dtype=np.uint8)),
    "signed bytes": (lambda x: np.histogram(x, 7), keys_below(256, dtype=np.int8)),
    "integers": (lambda x: np.histogram(x, np.arange(0, 50, 5)), keys_below(60)),
    "density": (lambda x: np.histogram(x, [-2, 0, 1, 5], density=True), whole(64)),
}


@sweep_on_gpus
@pytest.mark.parametrize("name", marked(sweep, list(CALLS), but=["range from data", "weights", "bytes"]))
def test_histogram_gives_numpys_counts_and_edges(engine, name):
    function, x = CALLS[name]
    assert_counted_in_kernels(engine, function, x, needs_float64=x.dtype != np.float32 or name == "density")


def test_a_new_range_replays_and_the_edges_are_the_callers_own():
    jitted = jit(lambda x, top: (*np.histogram(x, 4, (0, top)), np.histogram(x, 2, (0, 1))[1]))
    x = floats(100)
    jitted(x, 1.0)[2][:] = 7
    with python_runs() as runs:
        counts, edges, fixed = jitted(x, 2.5)
    assert runs == [] and fixed.tolist() == [0, 0.5, 1]
    np.testing.assert_equal((counts, edges), np.histogram(x, 4, (0, 2.5)))


@sweep
def test_a_function_that_reruns_counts_too():
    def function(keys, x):
        if float(x.sum()) > 1e9:
            return None
        return np.bincount(keys + 1, x), *np.histogram(x * 2, 9), *np.histogram(x, np.linspace(0, 1, 5))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXPRC_JIT", "always")
        assert_agrees(function, keys_below(9, 5000), floats(5000), level="rerun")


# Registries


@sweep
def test_a_scan_serves_counting_and_special_functions_at_other_sizes(new_process, new_engine):
    special = pytest.importorskip("scipy.special")
    source = """
        from scipy import special

        @exprc.anchor(exprc.Spec((50,), "int32"), exprc.Spec((50,)))
        def counted(keys, x):
            peaks = np.zeros(200, np.float32)
            np.maximum.at(peaks, keys, x)
            counts = np.bincount(keys + 1), np.bincount(keys, minlength=60)
            return peaks, *counts, np.histogram(special.ndtr(x), 3, (0, 1))[0], np.histogram(x, 5)[0]
    """

    def counted(keys, x):
        peaks = np.zeros(200, np.float32)
        np.maximum.at(peaks, keys, x)
        counts = np.bincount(keys + 1), np.bincount(keys, minlength=60)
        return peaks, *counts, np.histogram(special.ndtr(x), 3, (0, 1))[0], np.histogram(x, 5)[0]

    registry = scanned_once(source)
    new_process()
    load_registry(registry)
    jitted = jit(counted, engine=(strict := new_engine(strict=True)))
    for length, count in ((9, 50), (99, LONG), (99, LONG), (98, LONG)):
        arguments = keys_below(length, count, np.int32), whole(count)
        np.testing.assert_equal(jitted(*arguments), counted(*arguments))
    assert strict.stats().compiles == 0 < strict.stats().registry_hits


# Gradients


@sweep_on_gpus
def test_the_gradient_of_bincounts_weights(engine):
    if not has_float64(engine):
        pytest.skip("np.bincount sums in float64")
    keys, weights = keys_below(5, 50), floats(50, dtype=np.float64)
    gradient = jit(grad(lambda weights, keys: (np.bincount(keys, weights) ** 2).sum()), engine=engine, fullgraph=True)
    for _ in range(2):
        assert_close(gradient(weights, keys), 2 * np.bincount(keys, weights)[keys], 1e-12)
        keys = np.minimum(keys, 3)


@sweep_on_gpus
def test_the_gradient_of_a_histograms_weights(engine):
    x, scale = floats(50), np.array([1, 2, 3], np.float32)

    def loss(weights, x, scale):
        return (np.histogram(x, 3, (-1, 2), weights=weights)[0] * scale).sum()

    expected = np.where((x >= -1) & (x <= 2), np.floor(x) + 2, 0)
    assert_close(jit(grad(loss), engine=engine, fullgraph=True)(floats(50, seed=1), x, scale), expected)
