"""Once a length or an integer has varied, a new one needs no trace and no plan, and gives what NumPy gives."""

import gc
import types
import weakref

import numpy as np
import pytest

import exprc
from exprc import nn
from exprc.tracing.sizes.table import MAX_SIZES
from exprc.tracing.tracer import Tracer
from tests.helpers import python_runs
from tests.precompile.registry_folders import scanned_once
from tests.stacks import sweep


@pytest.fixture
def traces(monkeypatch):
    """This list gains an item for each trace of any kind."""
    made, initialise = [], Tracer.__init__
    monkeypatch.setattr(Tracer, "__init__", lambda self, options: made.append(1) or initialise(self, options))
    return made


def values(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def assert_same(actual, expected):
    if type(expected) is tuple:
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(actual) is type(expected)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def update(x, y):
    x += y
    x[1:] *= 2
    return x


TABLE = values(100, 6)
CASES = {
    "softmax": (softmax, lambda n: (values(n, 2 * n + 1),)),
    "index": (lambda x, n: x[n] * 2, lambda n: (TABLE, n)),
    "slice bound": (lambda x, n: (x[2:n] * 2).sum(0), lambda n: (TABLE, n)),
    "count": (lambda x, n: np.arange(n, dtype=x.dtype) * x[0, 0], lambda n: (TABLE, n)),
    "shape": (lambda x, n: np.ones((n, 6), x.dtype) * x[0], lambda n: (TABLE, n)),
    "NumPy integer": (lambda x, n: x[:n] * x[n] + np.ones((n, 1), x.dtype), lambda n: (TABLE, np.int32(n))),
    "view and numbers": (lambda x, n: (x[:n], x.shape, 2 * len(x)), lambda n: (values(n + 3), n)),
    "write": (update, lambda n: (values(n), values(n + 1)[1:])),
    "gather": (lambda x, i: x[i] + 1, lambda n: (values(n), np.arange(-n, n, dtype=np.int32))),
    "host step": (lambda x: np.sort(x * 2, axis=0)[1:] / len(x), lambda n: (values(n, 6),)),
}
SWEPT_CASES = {
    "mean": (lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1), lambda n: (values(n, 6),)),
    "product": (lambda x: np.tanh(x @ TABLE.T).T @ x, lambda n: (values(n, 6),)),
    "reshape": (lambda x: x.reshape(x.shape[:-1] + (2, 3)).swapaxes(0, 1).reshape(2, -1), lambda n: (values(n, 6),)),  # noqa: RUF005
    "join": (lambda x: np.concatenate([np.diff(x), np.roll(x, 2)]).cumsum(), lambda n: (values(n),)),
    "gaps": (lambda x: x - x.max(0), lambda n: (values(n, n + 9)[:, 1:7],)),
    "Fortran order": (lambda x: x * 2 + x[0], lambda n: (values(6, n).T,)),
    "repeat": (lambda x, n: np.repeat(x[0], n) + 1, lambda n: (TABLE, n)),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=sweep) for name in SWEPT_CASES)])
def test_a_new_size_is_not_traced(engine, traces, name):
    function, arguments = (CASES | SWEPT_CASES)[name]
    jitted = exprc.jit(function, engine=engine, fullgraph=True)
    for n in (20, 21):
        assert_same(jitted(*arguments(n)), function(*arguments(n)))
    traces.clear()
    for n in (33, 17, 22, 23, 24, 25, 26, 40, 20, 33):
        assert_same(jitted(*arguments(n)), function(*arguments(n)))
    assert not traces


def test_lengths_0_and_1_broadcast_as_in_numpy(engine):
    def function(x, y):
        return (x + y).sum(0), np.squeeze(x) * 2

    jitted = exprc.jit(function, engine=engine, fullgraph=True)
    for n, m in [(5, 5), (6, 6), (7, 7), (1, 7), (7, 1), (1, 1), (0, 0), (0, 1), (2, 2), (8, 8)]:
        assert_same(jitted(values(n, 3), values(m, 3)), function(values(n, 3), values(m, 3)))
    with pytest.raises(ValueError, match="7 and 8"):
        jitted(values(7, 3), values(8, 3))


def test_slices_clamp_and_indices_raise_as_in_numpy():
    def function(x, n):
        return x[n:].sum(), x[:n:2] + 1, x[n::-1] + 1

    x, jitted, element = values(12), exprc.jit(function, fullgraph=True), exprc.jit(lambda x, n: x[n] + 1)
    for n in (5, 6, 7, *range(-14, 15)):
        assert_same(jitted(x, n), function(x, n))
        if -12 <= n < 12:
            assert element(x, n) == x[n] + 1
        else:
            with pytest.raises(IndexError):
                element(x, n)


def test_a_count_of_booleans_ends_where_numpys_does():
    jitted = exprc.jit(lambda x, n: np.arange(n, dtype=bool) & x)
    for n in (1, 2):
        assert_same(jitted(np.ones(1, bool), n), np.arange(n, dtype=bool))
    with pytest.raises(TypeError, match="booleans"):
        jitted(np.ones(1, bool), 3)


def test_a_branch_on_a_length_is_checked_on_each_call():
    def function(x):
        if x.shape == (9,):
            return -x
        return x + 1 if len(x) % 3 else x * 2

    jitted = exprc.jit(function, fullgraph=True)
    for n in range(5, 16):
        assert_same(jitted(values(n)), function(values(n)))


def test_an_index_out_of_range_raises_at_a_new_length(engine):
    jitted, indices = exprc.jit(lambda x, i: x[i], engine=engine, fullgraph=True), np.int32([0, 7])
    for n in (10, 9, 8):
        assert_same(jitted(values(n), indices), values(n)[indices])
    with pytest.raises(IndexError):
        jitted(values(7), indices)


def test_arrays_that_overlap_only_at_a_new_length_are_noticed(engine):
    jitted = exprc.jit(update, engine=engine)
    for n in range(5, 20):
        actual, expected = values(40), values(40)
        jitted(actual[15 : 15 + n], actual[:n])
        update(expected[15 : 15 + n], expected[:n])
        assert_same(actual, expected)


def test_state_that_grows_is_not_traced_again(traces):
    state = types.SimpleNamespace(cache=values(5, 6), calls=0)

    @exprc.jit(fullgraph=True)
    def append(row):
        state.cache = np.concatenate([state.cache, row[None] * 2])
        state.calls += 1

    for number, row in enumerate(TABLE[:12]):
        if number == 3:
            traces.clear()
        append(row)
    assert_same(state.cache, np.concatenate([values(5, 6), TABLE[:12] * 2]))
    assert (state.calls, traces) == (12, [])


def test_a_short_loop_takes_new_lengths_and_a_long_one_still_rolls(traces):
    def function(x, trips):
        y = x * 2
        for _ in range(trips):
            y = y * 0.5 + x
        return y

    jitted = exprc.jit(function, fullgraph=True)
    for n in range(20, 26):
        if n == 22:
            traces.clear()
        assert_same(jitted(values(n), 2), function(values(n), 2))
    assert not traces
    for n, trips in [(3, 2), (30, 50_000), (31, 50_001), (4, 2)]:
        assert_same(jitted(values(n), trips), function(values(n), trips))


def test_a_generator_is_drawn_from_once_for_each_call():
    def function(rng, n):
        return rng.random(n)[:8] * 2

    jitted, ours, theirs = exprc.jit(function, fullgraph=True), np.random.default_rng(1), np.random.default_rng(1)
    for n in (12, 11, 10, 9, 8, 7, 6, 1, 0, 12):
        assert_same(jitted(ours, n), function(theirs, n))


def test_tensors_take_new_lengths(engine, traces):
    jitted = exprc.jit(softmax)
    for n in range(20, 28):
        if n == 22:
            traces.clear()
        assert_same(np.asarray(jitted(engine.from_matrix(values(n, 41)))), softmax(values(n, 41)))
    assert not traces


def test_a_gradient_takes_new_lengths(engine, traces):
    gradient, w = exprc.grad(exprc.jit(lambda w, x: ((x * w) ** 2).mean(), engine=engine)), values(6)
    for n in range(20, 28):
        if n == 22:
            traces.clear()
        assert_same(gradient(w, values(n, 6)), 2 * w * (values(n, 6) ** 2).mean(0) / 6)
    assert not traces


def test_a_gradient_through_a_slice_that_changes_is_right():
    gradient = exprc.grad(lambda x, n: (x[:n] ** 2).sum())
    for n in range(3, 12):
        assert_same(gradient(values(10), n), 2 * values(10) * (np.arange(10) < n))


@sweep
def test_a_transformer_takes_new_lengths_and_keeps_its_kernels(engine, traces):
    model, tokens = nn.GPT(50, 64, 16, 2, 2, engine=engine), np.arange(40, dtype=np.int32)[None]
    jitted = exprc.jit(model, fullgraph=True)
    launches = engine.stats().launches
    whole = jitted(tokens)
    per_call = engine.stats().launches - launches
    jitted(tokens[:, :30].copy())
    traces.clear()
    for n in (29, 23, 35):
        launches = engine.stats().launches
        assert_same(jitted(tokens[:, :n].copy()), whole[:, :n])
        assert engine.stats().launches - launches == per_call
    assert not traces


@sweep
def test_a_registry_serves_new_lengths_in_strict_mode(new_process, new_engine, traces):
    registry = scanned_once("""
        @exprc.anchor(exprc.Spec((4, 8)))
        def softmax(x):
            weights = np.exp(x - x.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True)
    """)
    new_process()
    exprc.load_registry(registry)
    strict = new_engine(strict=True)
    jitted = exprc.jit(softmax, engine=strict, fullgraph=True)
    for n in range(20, 36):
        if n == 22:
            traces.clear()
        assert_same(jitted(values(n, 3 * n)), softmax(values(n, 3 * n)))
    assert not traces
    assert strict.stats().compiles == 0


def test_a_new_size_has_the_bits_of_a_trace_for_that_size():
    jitted = exprc.jit(softmax, fullgraph=True)
    for shape in [(5 + n, 3**n + n) for n in range(1, 10)] + [(n, 50 + n) for n in range(5, 20)]:
        np.testing.assert_array_equal(jitted(values(*shape)), exprc.jit(softmax)(values(*shape)))


def test_a_function_that_needs_each_length_is_seldom_traced_in_vain(traces):
    jitted = exprc.jit(lambda x: x * int(str(len(x))[-1]), fullgraph=True)
    for n in range(5, 45):
        assert_same(jitted(values(n)), values(n) * (n % 10))
    assert len(traces) <= 2 * 40 + 8  # `fullgraph` makes two traces for each length.


def test_small_arrays_run_plain_where_each_new_length_would_be_loaded(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT", raising=False)
    monkeypatch.setattr("exprc.engines.sized_plans.MAX_SHORTCUT_LAUNCHES", 0)
    jitted = exprc.jit(lambda x: x + 1)
    with python_runs() as runs:
        for n in range(256, 512):
            assert_same(jitted(values(n)), values(n) + 1)
    assert runs.count("plain") > 128


def test_many_sizes_keep_no_array_and_few_executables():
    engine = exprc.CpuEngine()
    jitted, references = exprc.jit(lambda x: x + 1, engine=engine), []
    gc.collect()
    for n in range(5, 5 + 4 * MAX_SIZES):
        references.append(weakref.ref(x := np.zeros(n)))
        assert jitted(x).sum() == n
    del x
    gc.collect()
    assert not any(reference() is not None for reference in references)
    (table,) = [each for each in jitted.__call__.__globals__.values() if hasattr(each, "sizes_served")]
    assert len(table) <= MAX_SIZES < table.sizes_served
