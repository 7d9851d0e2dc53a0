"""Random formulas of views, masks and products. NumPy says which inputs each drops, and what its gradient is."""

import numpy as np
import pytest

from exprc import grad
from tests.dsl.dropped_elements import by_differences
from tests.stacks import marked, sweep


def _axis(random, x):
    return int(random.integers(x.ndim))


def _mask(random, x):
    return random.random([length if random.random() < 0.6 else 1 for length in x.shape]) < 0.7


def _subscript(random, x):
    def part(length):
        first, last = sorted(random.integers(length, size=2).tolist())
        return [slice(None), slice(first, last + 1), slice(last, None, -1), slice(first, None, 2)][random.integers(4)]

    key = [part(length) for length in x.shape]
    axis, kind = _axis(random, x), random.random()
    if kind < 0.3:
        key[axis] = random.integers(-x.shape[axis], x.shape[axis], 3)
    elif kind < 0.5 and x.ndim > 1:
        key[axis] = int(random.integers(x.shape[axis]))
    return tuple(key)


def _reshaped(random, x, w):
    first = int(random.choice([n for n in range(1, x.size + 1) if x.size % n == 0]))
    shapes = [(first, -1), (-1,), (*x.shape[:-2], -1), (1, first, -1), (x.shape[0], 1, -1)]
    return x.reshape(shapes[random.integers(len(shapes))])


def _assigned(random, x, w):
    key, y = _subscript(random, x), x.copy()
    y[key] = np.sin(x[key] * w[0, 0]) if random.random() < 0.5 else w[0, 1]
    return y


def _halves(random, x, w):
    axis = _axis(random, x)
    first, second = np.array_split(x, 2, axis)
    return np.concatenate([np.sin(second), np.where(_mask(random, first), first * first, 0.5)], axis)


def _product(random, x, w):
    if random.random() < 0.3 and x.ndim > 1:
        return x @ np.where(_mask(random, x), x, 0.2).mT * 0.2
    weights = w.ravel()[np.arange(x.shape[-1] * 3) % w.size].reshape(-1, 3)
    return np.sin(x @ weights if random.random() < 0.6 or x.ndim == 1 else weights.T @ x.mT)


STEPS = (
    lambda random, x, w: np.where(_mask(random, x), x, 0.3),
    lambda random, x, w: np.where(_mask(random, x), w[1, 0], x) + np.where(_mask(random, x), np.cos(x), 0),
    lambda random, x, w: np.tanh(x * w[1, 1]),
    lambda random, x, w: x[_subscript(random, x)],
    lambda random, x, w: x.transpose(random.permutation(x.ndim).tolist()),
    lambda random, x, w: np.sin(x.sum(_axis(random, x), keepdims=x.ndim == 1)),
    lambda random, x, w: x * x.mean(_axis(random, x), keepdims=True),
    lambda random, x, w: np.sin(np.cumsum(x, _axis(random, x))),
    lambda random, x, w: x[..., None] * w[0, :2] if x.ndim < 4 else x,
    _reshaped,
    _assigned,
    _halves,
    _product,
)


@pytest.mark.parametrize(
    "seed",
    [*marked(sweep, range(12), but=range(4)), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 600))],
)
def test_what_numpy_drops_adds_nothing(seed):
    def loss(w, x):
        random, y = np.random.default_rng(seed), np.sqrt(x) * w[2, 2]
        for step in random.integers(len(STEPS), size=6):
            y = STEPS[step](random, y, w)
        return np.where(_mask(random, y), y * y, 0).sum()

    random = np.random.default_rng(seed)
    w, x = random.uniform(0.5, 1, (3, 3)), random.uniform(0.5, 1, (2, 4, 3))
    expected = [by_differences(loss, (w, x), which) for which in (0, 1)]
    for place in np.ndindex(x.shape):
        number, x[place] = x[place], np.nan
        x[place] = number if np.isnan(loss(w, x)) else np.nan
    for found, wanted in zip(grad(loss, (0, 1))(w, x), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)
