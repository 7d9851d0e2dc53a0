"""Where a replay would be slower than the undecorated function, the work is left to Python or to NumPy."""

import contextlib
import types

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_close, call_at, floats, python_runs


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT")


@pytest.mark.parametrize(("classes", "level"), [(2, "replay"), (500, "plain")])
def test_a_mask_that_selects_few_rows_is_left_to_numpy(classes, level):
    rows, labels = floats(5000, 100), np.arange(5000) % classes
    assert_agrees(lambda rows, labels: np.exp(rows[labels == 1]).mean(0), rows, labels, level=level)


def test_so_is_an_assignment_under_one():
    def clear(rows, mask):
        rows[mask] = 0

    assert_agrees(clear, floats(5000, 200), np.arange(5000) == 7, level="plain")


def test_a_search_of_a_long_mask_is_a_host_step():
    mask = np.arange(1 << 18) > 5
    assert_agrees(lambda mask: mask.argmax(), mask, level="replay", host_steps=["argmax"])
    assert_agrees(lambda mask: (~mask).any(), mask, level="replay", host_steps=[])


@pytest.mark.parametrize(("count", "level"), [(3, "replay"), (300, "plain"), (5000, "plain")])
def test_a_loop_over_many_objects_runs_plain(count, level):
    @jit
    def move(particles):
        for particle in particles:
            particle.place += particle.speed * 0.5

    particles = [types.SimpleNamespace(place=float(number), speed=2.0) for number in range(count)]
    move(particles), call_at(level, move, particles)
    assert_close([particle.place for particle in particles], np.arange(count) + 2.0)


def test_calls_that_keep_raising_stop_being_traced():
    @jit
    def validate(x):
        raise ValueError(f"{x.ndim} axes")

    with python_runs() as runs:
        for _ in range(20):
            with contextlib.suppress(ValueError):
                validate(floats(3))
    assert runs[0] == "traced" and runs[-1] == "plain"
