"""`dsl.scan`, against the Python loop that defines it."""

import collections

import numpy as np
import pytest

import exprc
from exprc import BoundsError, CpuEngine, DTypeError, ShapeError, dsl
from exprc.errors import ArgumentError
from tests.helpers import assert_close, assert_equal, call_at, floats, refused, value
from tests.precompile.registry_folders import scanned_once

W, H, XS = floats(8, 8, seed=1) / 3, floats(3, 8, seed=2), floats(6, 3, 8, seed=3)


def by_python(step, carry, *xs, reverse=False):
    ys = [None] * len(xs[0])
    for row in sorted(range(len(ys)), reverse=reverse):
        carry, ys[row] = step(carry, *[x[row] for x in xs])
    return carry, np.stack(ys)


def rnn(w, h, xs, scan=dsl.scan, **options):
    def step(h, x):
        h = np.tanh(h @ w + x)
        return h, h * 2

    return scan(step, h, xs, **options)


@pytest.mark.parametrize("reverse", [False, True])
def test_it_gives_the_last_carry_and_the_stacked_values(engine, reverse):
    found = dsl.compute(engine, rnn(dsl.leaf(W), H, XS, reverse=reverse))
    for actual, expected in zip(found, rnn(W, H, XS, by_python, reverse=reverse), strict=True):
        assert_close(np.asarray(actual), expected)


def test_a_jitted_scan_replays_on_new_arrays(engine):
    jitted = exprc.jit(rnn, engine=engine)
    jitted(W, H, XS)
    for actual, expected in zip(call_at("replay", jitted, -W, H, 2 * XS), rnn(-W, H, 2 * XS, by_python), strict=True):
        assert_close(actual, expected)


def test_carries_and_values_may_be_nested():
    Pair = collections.namedtuple("Pair", "a b")

    def fibonacci(pair, x):
        return Pair(pair.b, pair.a + pair.b), {"sum": pair.a + x["p"], "none": None, "both": (x["p"], x["q"])}

    def run(p):
        return dsl.scan(fibonacci, Pair(np.int64(0), np.int64(1)), {"p": p, "q": -p})

    p = np.arange(10)
    last, ys = exprc.jit(run)(p)
    assert last == Pair(55, 89)
    assert ys["none"] is None
    assert_equal(ys["sum"], np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34]) + p)
    assert_equal(ys["both"][1], -p)


def test_carries_that_swap_or_are_shifted(engine):
    def step(carry, x):
        a, b, c = carry
        return (b, a, np.roll(c, 1) + a * x), c[0]

    start, xs = (floats(5, seed=1), floats(5, seed=2), floats(5, seed=3)), floats(7)
    (last, ys), (expected_last, expected_ys) = dsl.scan(step, start, xs), by_python(step, start, xs)
    for actual, expected in zip(dsl.compute(engine, (*last, ys)), (*expected_last, expected_ys), strict=True):
        assert_close(np.asarray(actual), expected)


def test_a_python_number_takes_the_dtype_of_the_step():
    last, ys = dsl.scan(lambda total, x: (total + x, total), 0, floats(5))
    assert last.dtype == ys.dtype == np.float32
    assert_close(value(CpuEngine(), last), floats(5).sum())
    halves, _ = dsl.scan(lambda x: (x / 2, None), 1, length=3)
    assert_equal(value(CpuEngine(), halves), np.array(0.125))


def test_no_rows_leave_the_carry_as_it_starts(engine):
    last, ys = dsl.compute(engine, rnn(dsl.leaf(W), H, XS[:0]))
    assert_equal(np.asarray(last), H)
    assert ys.shape == (0, 3, 8)


def test_the_result_may_be_written_over_an_operand(engine):
    h = engine.from_matrix(H)
    dsl.compute_into(engine, rnn(dsl.leaf(W), h, XS)[0] + h, h)
    assert_close(np.asarray(h), rnn(W, H, XS, by_python)[0] + H)


def test_scans_nest_and_follow_each_other(engine):
    def twice(scan):
        _, ys = scan(lambda w, xs: (w * 0.5, rnn(w, H, xs, scan)[0]), W, np.stack([XS, -XS]))
        return rnn(W.T, H, ys * 2, scan)[0]

    assert_close(value(engine, twice(dsl.scan)), twice(by_python))


def test_a_bad_index_raises_and_nothing_is_written(engine):
    table, out = dsl.leaf(floats(4)), engine.from_matrix(np.float32(7))
    last, _ = dsl.scan(lambda total, index: (total + table[index], None), 0.0, np.array([0, 3, 4, 1]))
    with refused(BoundsError, "index-out-of-range"):
        dsl.compute_into(engine, last, out)
    assert np.asarray(out) == 7


@pytest.mark.parametrize("run", [lambda f: f(), lambda f: exprc.jit(f)()], ids=["dsl", "jit"])
@pytest.mark.parametrize(
    ("error", "code", "call"),
    [
        (ShapeError, "carry-changed", lambda: dsl.scan(lambda c, x: (c + x, None), 0.0, XS)),
        (DTypeError, "carry-changed", lambda: dsl.scan(lambda c, x: (c + x, None), H.astype(np.float16), XS)),
        (ArgumentError, "carry-changed", lambda: dsl.scan(lambda c, x: ((c, c), None), H, XS)),
        (ShapeError, "shape-conflict", lambda: dsl.scan(lambda c, x, y: (c, x), H, XS, XS[1:])),
        (ShapeError, "shape-conflict", lambda: dsl.scan(lambda c, x: (c, x), H, XS, length=2)),
        (ShapeError, "no-length", lambda: dsl.scan(lambda c, x: (c, x), H, 1.0)),
        (ArgumentError, "no-length", lambda: dsl.scan(lambda c: (c, c), H)),
        (DTypeError, "not-a-pair", lambda: dsl.scan(lambda c, x: c + x, H, XS)),
        (DTypeError, "not-a-function", lambda: dsl.scan(H, H, XS)),
        (DTypeError, "data-dependent", lambda: dsl.scan(lambda c, x: (c if x.sum() > 0 else x, None), H, XS)),
    ],
)
def test_a_mistake_has_a_code(run, error, code, call):
    with refused(error, code):
        run(call)


def test_a_value_of_the_step_cannot_leave_it():
    leaked = []
    dsl.scan(lambda c, x: (c, leaked.append(x)), H, XS)
    with refused(ArgumentError, "traced-value"):
        dsl.compute(CpuEngine(), leaked[0] + 1)


def test_the_kernels_and_the_memory_do_not_grow_with_the_trips():
    engine, peaks = CpuEngine(), []
    for length in (10, 1_000_000):
        last, _ = dsl.scan(lambda x: (np.roll(x, 1) + 1, None), np.zeros(4), length=length)
        assert_equal(value(engine, last), np.full(4, float(length)))
        peaks.append((engine.pool_stats().peak_bytes, engine.stats().compiles))
    assert peaks[0] == peaks[1]


def test_explain_says_which_kernels_repeat():
    report = dsl.explain(CpuEngine(), rnn(dsl.leaf(W), H, XS)[0])
    assert [kernel.form for kernel in report.kernels if kernel.runs == "6 trips"] == ["matmul"]
    assert "runs" in repr(report)


def rnn_loss(w, h, xs):
    last, ys = rnn(w, h, xs)
    return (last * last).sum() + np.sin(ys).sum()


def test_the_gradient_is_that_of_the_unrolled_loop(engine):
    def unrolled(w, h, xs):
        last, ys = rnn(w, h, xs, by_python)
        return (last * last).sum() + np.sin(ys).sum()

    found = exprc.grad(exprc.jit(rnn_loss, engine=engine), (0, 1, 2))(W, H, XS)
    for actual, expected in zip(found, exprc.grad(unrolled, (0, 1, 2))(W, H, XS), strict=True):
        assert_close(actual, expected)


def _reversed(w, h, xs):
    return rnn(w, h, xs, reverse=True)[1]


def _with_counter_and_lookups(w, h, xs):
    def step(carry, x):
        h, t = carry
        return (h * w[t] + dsl.stop_gradient(h) * x, t + 1), h.max(1)

    (last, _), ys = dsl.scan(step, (h, 0), xs)
    return last.sum() + ys.sum()


def _nested(w, h, xs):
    return dsl.scan(lambda h, x: (rnn(w, h * x, xs)[0], None), h, xs[:2])[0]


def _of_a_gradient(w, h, xs):
    return exprc.grad(rnn_loss)(w, h, xs)


def _with_a_gradient_inside(w, h, xs):
    def descend(w, x):
        return w - 0.1 * exprc.grad(lambda w: np.tanh(x @ w + h).sum())(w), None

    return dsl.scan(descend, w, xs)[0]


@pytest.mark.parametrize(
    "function",
    [
        rnn_loss,
        _with_counter_and_lookups,
        *(
            pytest.param(f, marks=pytest.mark.sweep)
            for f in (_reversed, _nested, _of_a_gradient, _with_a_gradient_inside)
        ),
    ],
)
def test_gradcheck_passes(function):
    assert exprc.gradcheck(CpuEngine(), function, W[:4, :4], H[:2, :4], XS[:3, :2, :4])


def test_the_gradient_runs_the_loop_once_and_keeps_only_what_it_reads():
    def report(loss, length):
        return exprc.value_and_grad(loss).explain(W, H, np.zeros((length, 3, 8), np.float32))

    def nonlinear(w, h, xs):
        return rnn(w, h, xs)[0].sum()

    def linear(w, h, xs):
        return dsl.scan(lambda h, x: (h * 0.5 + x * w[0], None), h, xs)[0].sum()

    short, long = report(nonlinear, 10), report(nonlinear, 1010)
    assert [kernel.key for kernel in short.kernels] == [kernel.key for kernel in long.kernels]
    assert sum(kernel.form == "matmul" for kernel in short.kernels) == 3
    assert long.temporary_bytes - short.temporary_bytes <= 1000 * 2 * H.nbytes  # the carry, and the product
    assert report(linear, 1010).temporary_bytes == report(linear, 10).temporary_bytes


@pytest.mark.slow
def test_a_registry_serves_a_scan_and_its_gradient_in_strict_mode(new_process, new_engine):
    source = """
        @exprc.anchor(exprc.Spec((8, 8)), exprc.Spec((3, 8)), exprc.Spec((5, 3, 8)))
        def loss(w, h, xs):
            return exprc.value_and_grad(lambda w: dsl.scan(lambda h, x: (np.tanh(h @ w + x), None), h, xs)[0].sum())(w)
    """

    def loss(w, h, xs):
        return exprc.value_and_grad(lambda w: dsl.scan(lambda h, x: (np.tanh(h @ w + x), None), h, xs)[0].sum())(w)

    expected = exprc.value_and_grad(lambda w: rnn(w, H, XS, by_python)[0].sum())(W)
    registry = scanned_once(source)
    new_process()
    exprc.load_registry(registry)
    strict = new_engine(strict=True)
    for actual, wanted in zip(exprc.jit(loss, engine=strict)(W, H, XS), expected, strict=True):
        assert_close(actual, wanted)
    assert strict.stats().compiles == 0 < strict.stats().registry_hits
