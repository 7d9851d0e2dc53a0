"""A serial kernel draws the very numbers that the plain function would, and leaves the generator in the same state."""

import threading

import numpy as np
import pytest

from exprc import jit
from tests.tracing.nests.checks import assert_same, assert_same_as_python, check


def with_a_generator(rng, n):
    out = np.zeros((n, 9))
    for i in range(n):
        out[i, :3] = rng.random(), rng.uniform(-1, i + 2), rng.standard_normal()
        out[i, 3:6] = rng.normal(1, scale=2), rng.exponential(3), rng.standard_exponential()
        out[i, 6:] = rng.integers(i + 1), rng.integers(-(2**40), 2**40), rng.poisson(3)
    return out, rng.integers(5), rng.random()


def with_the_global_generator(n):
    total = 0.0
    for i in range(n):
        if np.random.rand() < 0.5 or np.random.random() < np.random.uniform(0, 1):  # noqa: NPY002
            total += np.random.randint(i + 1) + np.random.randint(-5, 2**30) + np.random.normal()  # noqa: NPY002
    return total, np.random.randint(9)  # noqa: NPY002


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
def test_a_generator_gives_the_same_numbers(bits):
    make = lambda: (np.random.Generator(bits(1)), 50)  # noqa: E731
    jitted = jit(with_a_generator, fullgraph=True)
    for _ in range(2):
        ours, theirs = make(), make()
        assert_same((jitted(*ours), ours[0].random()), (with_a_generator(*theirs), theirs[0].random()))
    assert [step.name.rpartition(".")[2] for step in jitted.explain(*make()).host_steps] == ["poisson"]


def test_the_global_generator_gives_the_same_numbers():
    def seeded(function):
        np.random.seed(3)  # noqa: NPY002
        return function(100), np.random.random()  # noqa: NPY002

    jitted = jit(with_the_global_generator, fullgraph=True)
    for _ in range(2):
        assert_same(seeded(jitted), seeded(with_the_global_generator))


def test_a_draw_is_not_made_again_when_python_takes_over():
    def walk(rng, x):
        for i in range(100):
            x[0] += (rng.random() < 0.5 and rng.random()) + x[i] + rng.normal(0, 5 - i)

    check(walk, np.random.default_rng(0), np.ones(3), resumes=True)
    check(walk, np.random.default_rng(0), np.ones(50), resumes=True)


def test_a_draw_from_items_whose_types_vary_is_made_once():
    def picks(rng, x):
        options = [1, 2, 3]
        for i in range(len(x)):
            x[i] = rng.choice(options)
            if i == 200:
                options.append(0.5)

    assert_same_as_python(picks, lambda: (np.random.default_rng(0), np.zeros(400)))


def test_threads_that_share_a_generator_get_each_number_once():
    @jit
    def fill(rng, out):
        for i in range(len(out)):
            out[i] = rng.random()

    fill(np.random.default_rng(), np.zeros(200_000))
    shared, rows = np.random.default_rng(5), np.zeros((3, 200_000))
    threads = [threading.Thread(target=fill, args=(shared, row)) for row in rows]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    np.testing.assert_array_equal(np.sort(rows, None), np.sort(np.random.default_rng(5).random(rows.size)))
