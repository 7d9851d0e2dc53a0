"""Products leave a loop where its trips need not wait for them, and the loop still gives what Python's does."""

import numpy as np
import pytest

import exprc
from exprc import BoundsError, CpuEngine, dsl
from tests.helpers import assert_close, floats, refused
from tests.stacks import sweep, sweep_on_gpus

XS, H, W, U = floats(6, 3, 96), floats(3, 96), floats(96, 96, seed=1) / 10, floats(96, 96, seed=2) / 10


def by_python(step, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for row in sorted(range(len(xs)), reverse=reverse):
        carry, ys[row] = step(carry, xs[row])
    return carry, np.stack(ys)


def twice(h):
    return h, h


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1)


def gated(z, h):
    return twice(np.tanh(z[:, :48]).repeat(2, 1) * h + z[:, 48:].repeat(2, 1))


def with_output(h, x, w, u):
    h = np.tanh(h @ w + x)
    return h, normed(h @ u + x)


def per_head(h, x, w, u):
    def heads(v, matrices):
        return (v.reshape(3, 2, 48).swapaxes(0, 1) @ matrices[:48].reshape(2, 48, 48)).swapaxes(0, 1).reshape(3, 96)

    return twice(np.tanh(heads(x, u) + heads(h, w)))


# Each step comes with the number of products that its trips must make.
STEPS = {
    "plain": (lambda h, x, w, u: twice(np.tanh(x @ u + h @ w)), 1),
    "transposed": (lambda h, x, w, u: twice(np.tanh(x @ u.T + h @ w.T + u[0])), 1),
    "on the left": (lambda h, x, w, u: twice(np.tanh(u @ x.T + w @ h.T).T), 1),
    "vectors": (lambda h, x, w, u: twice(np.tanh(u @ x[0] + h[0] @ w) + h), 1),
    "joined": (lambda h, x, w, u: twice(np.tanh(np.concatenate([x, h], -1) @ np.concatenate([u, w]))), 1),
    "joined vectors": (lambda h, x, w, u: twice(np.tanh(np.hstack([w, u]) @ np.concatenate([h[0], x[1]])) + h), 1),
    "normed": (lambda h, x, w, u: twice(np.tanh(normed(x @ u) + normed(h @ w))), 1),
    "sliced weights": (lambda h, x, w, u: twice(np.tanh(x[:, :95] @ u[1:] + h[:, 48:] @ w[:48])), 1),
    "with an output": (with_output, 1),
    "per head": (per_head, 1),
    "elementwise": (lambda h, x, w, u: gated(x @ u @ w, h), 0),
    "chained": (lambda h, x, w, u: twice(np.tanh(np.tanh(h @ w + x) @ u)), 2),
}


def products_in_trips(jitted, *arguments):
    return sum(kernel.form == "matmul" and bool(kernel.runs) for kernel in jitted.explain(*arguments).kernels)


def loop_of(name, scan, reverse=False):
    return lambda xs, h, w, u: scan(lambda h, x: STEPS[name][0](h, x, w, u), h, xs, reverse=reverse)


def cases(*unmarked):
    return [name if name in unmarked else pytest.param(name, marks=sweep) for name in STEPS]


@pytest.mark.parametrize("name", cases("joined", "with an output"))
def test_only_the_products_on_the_carries_way_stay(engine, name):
    jitted = exprc.jit(loop_of(name, dsl.scan, reverse=True), engine=engine)
    assert products_in_trips(jitted, XS, H, W, U) == STEPS[name][1]
    for actual, expected in zip(jitted(XS, H, W, U), loop_of(name, by_python, True)(XS, H, W, U), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", cases("transposed"))
def test_a_backward_trip_makes_no_product_for_a_weight(engine, name):
    def loss(*arrays, scan=dsl.scan):
        last, ys = loop_of(name, scan)(*arrays)
        return (ys * XS).sum() + (last * H).sum()

    jitted, arrays = exprc.jit(exprc.grad(loss, (0, 1, 2, 3)), engine=engine), [XS, H, W, U]
    assert products_in_trips(jitted, *arrays) == 2 * STEPS[name][1]
    for place, gradient in enumerate(jitted(*arrays)):
        direction = floats(*gradient.shape, seed=7, dtype=np.float64)
        moved = [
            [x + step * direction if n == place else x.astype(float) for n, x in enumerate(arrays)]
            for step in (1e-6, -1e-6)
        ]
        slope = (loss(*moved[0], scan=by_python) - loss(*moved[1], scan=by_python)) / 2e-6
        assert_close((gradient * direction).sum(), slope, 1e-4)


def python_loop(xs, h, w, u):
    outputs, total = [], np.zeros_like(w)
    for t in range(xs.shape[1] - 1, 0, -1):
        h = np.tanh(xs[:, t] @ u + h @ w)
        total = total + h.T @ xs[:, t - 1]
        outputs.append(h @ u)
    return np.stack(outputs), total


@sweep_on_gpus
def test_a_python_loop_loses_its_products_too(engine):
    jitted = exprc.jit(python_loop, engine=engine)
    for trips in (60, 70, 85):
        arrays = floats(16, trips, 64), floats(16, 64), floats(64, 64) / 16, floats(64, 64, seed=1) / 8
        for actual, expected in zip(jitted(*arrays), python_loop(*arrays), strict=True):
            assert_close(actual, expected, 1e-4)
    assert products_in_trips(jitted, *arrays) == 1


def test_a_total_that_the_trips_read_stays_in_the_loop():
    def step(total, x):
        return total + x.T @ x, x @ total

    for actual, expected in zip(dsl.compute(CpuEngine(), dsl.scan(step, W, XS)), by_python(step, W, XS), strict=True):
        assert_close(np.asarray(actual), expected, 1e-4)


def test_a_lookup_moves_with_its_product_and_is_still_checked():
    def run(ids, table, scan=dsl.scan):
        return scan(lambda h, row: twice(np.tanh(table[row] @ U + h @ W)), H, ids)[1]

    jitted, ids = exprc.jit(run), np.arange(18).reshape(6, 3) * 11 - 92
    assert products_in_trips(jitted, ids, W) == 1
    assert_close(jitted(ids, W), run(ids, W, by_python))
    with refused(BoundsError, "index-out-of-range"):
        jitted(ids + 1, W)


@sweep
def test_a_moved_product_of_narrow_floats_is_not_rounded():
    xs, u = np.float16([[[1, 2**-12]]] * 3), np.ones((2, 2), np.float16)

    def step(h, x):
        return h @ np.eye(2, dtype=np.float32) + (x @ u - np.float32(1)), None

    assert_close(np.asarray(dsl.compute(CpuEngine(), dsl.scan(step, H[:1, :2] * 0, xs)[0])), [[3 * 2**-12] * 2], 0)


def test_a_product_stays_if_all_trips_together_would_be_far_larger_than_the_loops_arrays():
    def run(xs, h, w, u):
        return dsl.scan(lambda h, x: (np.tanh(x @ u + h) * np.tanh(h @ w), None), h, xs)[0]

    h, w, u = floats(1, 1024), floats(1024, 1), floats(2, 1024)
    assert products_in_trips(exprc.jit(run), np.zeros((1000, 1, 2), np.float32), h, w, u) == 1
    assert products_in_trips(exprc.jit(run), np.zeros((100_000, 1, 2), np.float32), h, w, u) == 2
