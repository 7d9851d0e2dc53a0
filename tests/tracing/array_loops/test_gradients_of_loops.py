"""Gradients through Python's loops, against those of the same loops unrolled, and against finite differences."""

import gc
import inspect

import numpy as np
import pytest

import exprc
from exprc import nn
from exprc.tracing.array_loops import rolling
from tests.helpers import assert_alike, call_at, floats
from tests.precompile.registry_folders import scanned_once

W, XS = floats(4, 4) / 3, floats(2, 24, 4)


def rnn(w, xs):
    h, states = np.zeros((2, 4), np.float32), []
    for t in range(xs.shape[1]):
        h = np.tanh(h @ w + xs[:, t]) * 0.9 + 0.1 * h
        states.append(h)
    return (np.stack(states, 1) ** 2).mean() + h.sum()


def sums_a_loss(w, xs):
    h, loss = xs[:, 0], 0.0
    for x in xs.swapaxes(0, 1):
        h = np.sin(h @ w) + x
        loss += (h * h).mean()
    return loss


def fills_an_array(w, xs):
    out = np.zeros((25, 2, 4), np.float32)
    for t in range(24):
        out[t + 1] = np.tanh(out[t] @ w + xs[:, t])
    return (out * out).sum()


def branches(w, xs):
    h = xs[:, 0]
    for t in range(24):
        h = np.tanh(h @ w) + xs[:, t] if t % 3 else np.cos(h) * 0.5 + w[0] * w[1]
    return h.sum()


def looks_up_rows(w, xs):
    h, tokens = xs[:, 0], (xs[..., 0] > 0) * 2 + (xs[..., 1] > 0)
    for t in range(24):
        h = np.tanh(h * w[tokens[:, t]] + xs[:, t])
    return h.sum()


def nests(w, xs):
    h = xs[:, 0]
    for t in range(24):
        for _ in range(9):
            h = np.tanh(h * w[0] + xs[:, t])
    return h.sum()


def slides_a_window(w, xs):
    h = xs[:, 0]
    for t in range(21):
        h = np.tanh(h + (xs[:, t : t + 4] * w).sum(1))
    return h.sum()


def is_rolled(report):
    return any("trip" in kernel.runs for kernel in report.kernels)


@pytest.mark.parametrize(
    "loss",
    [
        rnn,
        *(
            pytest.param(f, marks=pytest.mark.sweep)
            for f in (sums_a_loss, fills_an_array, branches, looks_up_rows, nests, slides_a_window)
        ),
    ],
)
def test_the_gradient_is_that_of_the_unrolled_loop(engine, monkeypatch, loss):
    jitted = exprc.value_and_grad(exprc.jit(loss, engine=engine), (0, 1))
    jitted(W, XS)
    found = call_at("replay", jitted, W, XS)
    assert is_rolled(jitted.explain(W, XS))
    monkeypatch.setattr(rolling, "UNROLLED_TRIPS", 100)
    unrolled = exprc.value_and_grad(loss, (0, 1))
    assert not is_rolled(unrolled.explain(W, XS))
    assert_alike(found, unrolled(W, XS))


def test_it_agrees_with_finite_differences_of_plain_python():
    w, xs = W.astype(np.float64), floats(2, 24, 4, dtype=np.float64)
    direction = floats(4, 4, seed=5, dtype=np.float64)
    slope = (sums_a_loss(w + 1e-6 * direction, xs) - sums_a_loss(w - 1e-6 * direction, xs)) / 2e-6
    assert (exprc.grad(sums_a_loss)(w, xs) * direction).sum() == pytest.approx(slope, 1e-6)


def test_the_kernels_do_not_grow_with_the_trips():
    short, long = (exprc.grad(rnn).explain(W, floats(2, length, 4)) for length in (30, 300))
    assert len(short.kernels) == len(long.kernels)


def test_the_rows_of_a_dead_list_are_not_computed():
    """A cycle of references would keep them alive until Python happened to collect it."""
    gc.disable()
    try:
        short, long = (exprc.grad(rnn).explain(W, floats(2, length, 4)) for length in (32, 64))
    finally:
        gc.enable()
    assert [kernel.key for kernel in short.kernels] == [kernel.key for kernel in long.kernels]


@pytest.mark.sweep_on("gpu", "kompute")
def test_a_wide_weights_gradient_is_one_product_after_the_loop(engine, monkeypatch):
    def loss(w, xs):
        h = xs[0]
        for x in xs:
            h = np.tanh(np.sin(h @ w) @ w + x)
        return h.sum()

    w, xs = floats(64, 64) / 16, floats(12, 8, 64)
    jitted = exprc.grad(exprc.jit(loss, engine=engine), (0, 1))
    outside = [kernel for kernel in jitted.explain(w, xs).kernels if "trip" not in kernel.runs]
    assert sum(kernel.form == "matmul" for kernel in outside) == 2
    found = jitted(w, xs)
    monkeypatch.setattr(rolling, "UNROLLED_TRIPS", 100)
    assert_alike(found, exprc.grad(loss, (0, 1))(w, xs))


def test_a_loop_that_stops_on_data_unrolls_under_a_gradient():
    def loss(x):
        while x.max() > 1:
            x = x / 2
        return (x * x).sum()

    x = np.array([3.0, 13.0])
    assert_alike(exprc.grad(loss)(x), 2 * x / 16**2)


def test_a_loop_that_takes_a_gradient_on_each_trip():
    def descend(w, x, slope):
        for _ in range(50):
            w = w - 0.05 * slope(w, x)
        return w

    slope = exprc.grad(lambda w, x: (np.tanh(x @ w) ** 2).sum())
    jitted = exprc.jit(descend)
    expected = descend(W, XS[0], lambda w, x: x.T @ (2 * np.tanh(x @ w) / np.cosh(x @ w) ** 2))
    assert_alike(jitted(W, XS[0], slope), expected)
    assert is_rolled(jitted.explain(W, XS[0], slope))


def test_a_module_with_a_loop(monkeypatch):
    class Recurrent(nn.Module):
        def __init__(self):
            self.cell = nn.Linear(4, 4)

        def forward(self, xs):
            h = xs[:, 0]
            for t in range(xs.shape[1]):
                h = np.tanh(self.cell(h) + xs[:, t]) * 0.9 + 0.1 * h
            return h.sum()

    def gradients():
        slopes = exprc.grad(lambda model, xs: model(xs))
        return is_rolled(slopes.explain(model, XS)), [np.asarray(each) for each in slopes(model, XS).values()]

    model = Recurrent()
    was_rolled, found = gradients()
    monkeypatch.setattr(rolling, "UNROLLED_TRIPS", 100)
    assert was_rolled
    assert_alike((False, found), gradients())


@pytest.mark.slow
def test_a_registry_serves_a_solver_and_a_gradient_for_any_number_of_trips(new_process, new_engine):
    def solve(m):
        e = m.copy()
        for _ in range(100):
            step = e - 0.3 * np.sin(e) - m
            e -= step
            if np.abs(step).max() < 1e-5:
                break
        return e

    def loss(w, xs):
        h = xs[0]
        for x in xs:
            h = np.tanh(h @ w + x)
        return h.sum()

    anchors = """
    solve = exprc.anchor(exprc.Spec((6,)))(solve)
    slope = exprc.anchor(exprc.Spec((4, 4)), exprc.Spec((5, 2, 4)))(lambda w, xs: exprc.grad(loss)(w, xs))
    """
    source = inspect.getsource(solve) + inspect.getsource(loss) + anchors
    sequences = [floats(length, 2, 4) for length in (3, 50)]
    expected = [exprc.grad(loss)(W, xs) for xs in sequences]
    registry = scanned_once(source)
    new_process()
    exprc.load_registry(registry)
    strict = new_engine(strict=True)
    assert_alike(exprc.jit(solve, engine=strict)(floats(9)), solve(floats(9)))
    assert_alike([exprc.grad(exprc.jit(loss, engine=strict))(W, xs) for xs in sequences], expected)
    assert strict.stats().compiles == 0 < strict.stats().registry_hits
