"""An element that the result does not use adds exactly 0 to a gradient, and a NaN that it does use still shows."""

import numpy as np
import pytest

from exprc import custom_grad, grad, jit, nn
from tests.dsl.dropped_elements import KEEP, LOSSES, by_differences, inputs
from tests.helpers import assert_close, assert_equal, softmax
from tests.stacks import slow_on_gpus

NAN, INF = np.nan, np.inf
GAPPED = np.float32([1, NAN, 3])
# Between them they have every form of kernel that a usage makes.
ON_EVERY_STACK = ("pairs", "masked_slice", "indices", "running_sums", "attention")


def slopes(engine, function, x):
    return jit(grad(function), engine=engine)(np.float32(x))


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in ON_EVERY_STACK else slow_on_gpus) for x in LOSSES])
def test_dropped_rows_may_hold_anything(engine, name):
    (keep, loss), clean = LOSSES[name], inputs()
    expected = [by_differences(loss, clean, which).astype(np.float32) for which in (0, 1)]
    gradients = jit(grad(loss, (0, 1)), engine=engine)
    for junk in (NAN, INF, -1, 0):
        w, x = (each.astype(np.float32) for each in clean)
        x[~keep] = junk
        of_w, of_x = gradients(w, x)
        np.testing.assert_allclose(of_w, expected[0], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(of_x, expected[1], rtol=1e-4, atol=1e-5)
        assert not of_x[~keep].any()


def entropy(p):
    terms = np.zeros_like(p)
    terms[p > 0] = p[p > 0] * np.log(p[p > 0])
    return terms.sum()


ROOT = custom_grad(np.sqrt, lambda gradient, x: 0.5 * gradient / np.sqrt(x))
CLIPPED = custom_grad(lambda x: x, lambda gradient, x: np.where(x > 2, 0, gradient))
PULLED = custom_grad(lambda x: x, lambda gradient, x: gradient + x)
DECAYING = custom_grad(lambda x: x, lambda gradient, x: gradient + 0.5)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [-1, 0, 4], [0, 0, 0.25]),
        (lambda w: np.nanmean((w - GAPPED) ** 2), [2, 2, 2], [1, 0, -1]),
        (lambda w: np.nanmean((w[0] - GAPPED) ** 2), [1], [-2]),
        (lambda w: np.nansum(w * GAPPED) + np.nanmax(w * GAPPED), [1, 1, 1], [1, 0, 6]),
        (lambda w: np.nanstd(w * GAPPED), [1, 1, 1], [-0.5, 0, 1.5]),
        (np.nanvar, GAPPED, [-1, 0, 1]),
        (lambda w: np.nan_to_num(w * GAPPED).sum(), [1, 1, 1], [1, 0, 3]),
        (lambda w: np.fmax(w * GAPPED, 2).sum(), [1, 1, 1], [0, 0, 3]),
        (lambda x: np.maximum(np.log(x), -100).sum(), [0, 2], [0, 0.5]),
        (lambda x: np.log(x).max(), [0, 2], [0, 0.5]),
        (lambda x: (np.sqrt(x) * (x > 0)).sum(), [0, 4], [0, 0.25]),
        (lambda x: np.sqrt(x * (x > 0)).sum(), [-1, 4], [0, 0.25]),
        (lambda w: np.nansum(CLIPPED(w * GAPPED)), [1, 1, 1], [1, 0, 0]),
        (lambda x: grad(lambda y: np.where(y > 0, PULLED(np.sin(y)), 0).sum())(x)[0], [0, 1], [1, 0]),
        (lambda x: np.where(x.sum() > 0, np.sqrt(x.sum()) * x, 0).sum(), [-1, -2], [0, 0]),
        (lambda x: np.sqrt(x[x > 0]).sum(), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: (1 / x[x != 0]).sum(), [-1, 0, 2], [-1, 0, -0.25]),
        (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0).sum(), [-1, 0, 2], [-1, 0, -0.25]),
        (lambda w: ((w[0] - GAPPED[GAPPED > 0]) ** 2).sum(), [1], [-4]),
        (lambda x: x[x[:, 0] > 0].prod(1).sum(), [[2, 3], [0, INF]], [[3, 2], [0, 0]]),
        (entropy, [-1, 0, 1], [0, 0, 1]),
        (lambda x: np.where(x > 0, ROOT(x), 0).sum(), [-1, 4], [0, 0.25]),
        (lambda x: np.where(x > 0, DECAYING(x * x), 0).sum(), [-1, 4], [-1, 12]),
        (lambda x: grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(x).sum(), [-1, 0, 4], [0, 0, -1 / 32]),
    ],
)
def test_a_dropped_element_adds_nothing(engine, function, x, expected):
    assert_close(slopes(engine, function, x), np.float32(expected))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: np.where(x > -2, np.sqrt(x), 0).sum(), [-3, -1, 0, 4], [0, NAN, INF, 0.25]),
        (lambda x: np.where(x > -2, np.sqrt(x) * 0, 0).sum(), [-3, -1, 4], [0, NAN, 0]),
        (lambda x: (np.sqrt(x)[1:] ** 2).sum(), [0, 0, 4], [0, NAN, 1]),  # 0 would be a wrong number
        (lambda x: (np.sqrt(x) * (x > 0)).sum(), [-1, 4], [NAN, 0.25]),
        (lambda x: np.where(x > 0, y := np.sqrt(x), 0).sum() + y[0], [-1, -1, 4], [NAN, 0, 0.25]),
        (lambda w: np.where(KEEP[:2], np.float32([[NAN, 1], [2, NAN]]) @ w, 0).sum(), [1, 1], [NAN, 1]),
    ],
)
def test_a_nan_that_reaches_the_result_shows(engine, function, x, expected):
    assert_equal(slopes(engine, function, x), np.float32(expected))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, axis=1).sum(), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
        (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 0.5), [0, 1], [0, 1]),
        (lambda x: np.linalg.norm(x[x < 1]), [0, 0, 2], [0, 0, 0]),
        (lambda x: x.std(), [2, 2, 2], [0, 0, 0]),
        (lambda x: np.std(x, 1).sum(), [[2, 2], [1, 3]], [[0, 0], [-0.5, 0.5]]),
        (np.nanstd, [2, NAN, 2], [0, 0, 0]),
        (lambda x: np.hypot(x[0], x[1]) + np.arctan2(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x) + x.std(), [NAN, 0], [NAN, NAN]),
    ],
)
def test_a_length_is_flat_at_zero(engine, function, x, expected):
    assert_close(slopes(engine, function, x), np.float32(expected))


def test_a_key_that_a_large_number_masks_adds_nothing():
    def loss(q, k):
        return (softmax(np.where(KEEP, q @ k.T, -1e9)) @ values).sum()

    q, k = inputs()
    values = k**2
    expected = [by_differences(loss, (q, k), which) for which in (0, 1)]
    k[~KEEP] = NAN
    for found, wanted in zip(grad(loss, (0, 1))(q, k), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-7)


def test_a_table_of_distances_is_not_stored():
    points = np.zeros((2000, 8), np.float32)
    distances = grad(lambda a, b: np.linalg.norm(a[:, None] - b, axis=-1).sum())
    assert distances.explain(points, points.copy()).temporary_bytes < 10 * points.nbytes


def diffused(u, rate):
    for _ in range(3):
        u = u.copy()
        u[1:-1, 1:-1] += rate * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return (u**2).sum()


def leaky(w, x):
    return (np.where((y := x @ w) > 0, y, 0.1 * y) ** 2).sum()


@pytest.mark.parametrize(("function", "most"), [(diffused, 30), (leaky, 5)])
def test_a_formula_that_drops_nothing_needs_no_kernel_to_find_that_out(function, most):
    x = np.zeros((64, 64), np.float32)
    kernels = grad(function, (0, 1)).explain(x, x[:1, :1].copy() if function is diffused else x.copy()).kernels
    assert len(kernels) <= most


def assigned_back(w, x, keep):
    y, z = x @ w, np.ones_like(x)
    z[keep] = (rows := y[keep]) / len(rows)
    return (z**2).sum()


def flipped_in_place(w, x, keep):
    rows = (x * w[0])[keep]
    rows.T[0] *= -2
    return (rows**3).sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x, keep: ((x[keep] @ w - np.sqrt(x)[keep]) ** 2).mean(),
        lambda w, x, keep: np.dot(y := np.log(x @ w[0])[keep], y),
        lambda w, x, keep: np.cumsum((x @ w).T[:, keep], 1)[0, -1] * len(x[keep]),
        flipped_in_place,
        assigned_back,
    ],
)
def test_selected_rows_work_where_their_shape_is_needed(loss):
    function, (w, x) = grad(loss), inputs()
    for keep in (KEEP, np.arange(len(x)) > 1):
        expected = by_differences(lambda w, keep=keep: loss(w, x, keep), [w], 0)
        np.testing.assert_allclose(function(w, np.where(keep[:, None], x, NAN), keep), expected, rtol=1e-6, atol=1e-6)


def test_a_loss_takes_selected_items(engine):
    function = jit(grad(lambda p, y: nn.mse_loss(p[y > 0], y[y > 0])), engine=engine)
    assert_close(function(np.float32([2, 2, 2]), GAPPED), np.float32([1, 0, -1]))
