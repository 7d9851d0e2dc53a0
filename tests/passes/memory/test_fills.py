"""The gradient of a split is written piece by piece, and is filled with zeros only if the pieces leave a gap."""

import numpy as np
import pytest

import exprc
from tests.helpers import assert_equal, whole
from tests.stacks import sweep

X = whole(96, 120)


@pytest.mark.parametrize(
    ("split", "fills"),
    [
        (lambda x: [x[:, 80:], x[:, :40], x[:, 40:80].T], 0),
        (lambda x: [x[:, :40], x[:, 40:119]], 1),
        pytest.param(lambda x: [*x.reshape(96, 3, 40).transpose(1, 0, 2)], 0, marks=sweep),
        pytest.param(lambda x: [x[:, :40], *x[:, 40:].reshape(96, 2, 40).swapaxes(0, 1)], 0, marks=sweep),
        pytest.param(lambda x: [x[:, :40], x[:, 40:].reshape(96, 2, 40)[:, 0]], 1, marks=sweep),
        pytest.param(lambda x: [x[:, :40], x[:, 41:]], 1, marks=sweep),
        pytest.param(lambda x: [x[:, :60], x[:, 59:119]], 1, marks=sweep),
        pytest.param(lambda x: [x[:, :60], x[:, 60:], x[:, :60]], 1, marks=sweep),
        pytest.param(lambda x: [x[:40], x[:, 40:96]], 1, marks=sweep),
    ],
)
def test_the_gradient_of_pieces(engine, split, fills):
    expected = np.zeros_like(X)
    for number, (piece, values) in enumerate(zip(split(expected), split(X), strict=True), 1):
        piece += 2 * number * values
    jitted = exprc.jit(exprc.grad(lambda x: sum((n * y * y).sum() for n, y in enumerate(split(x), 1))), engine=engine)
    assert_equal(jitted(X), expected)
    assert sum("overwritten" in kernel.reason for kernel in jitted.explain(X).kernels) == fills


@sweep
def test_a_gap_that_opens_at_another_length_is_filled():
    jitted = exprc.jit(exprc.grad(lambda x: (x[:100] ** 2).sum() + (x[100:200] ** 2).sum()))
    for rows in (300, 250, 200, 210, 200):
        x = whole(rows, 50)
        assert_equal(jitted(x), 2 * x * (np.arange(rows) < 200)[:, None])
