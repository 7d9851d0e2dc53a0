"""Long lists of a loop's results, which a rerun gives to NumPy whole."""

import numpy as np
import pytest

import exprc
from exprc.tracing.pending import operands


@pytest.fixture(autouse=True)
def chooses_by_cost(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT", raising=False)


def trajectory(start, writes):
    y = np.array(start)  # It starts with integers, so the list's items differ in type.
    ys = [y]
    for _ in range(500):
        y = y + 0.01 * np.array([y[1], -y[0]])
        ys.append(y)
    if writes:
        y *= 2
    return np.array(ys)


@pytest.mark.parametrize("writes", [False, True])
def test_a_long_list_of_arrays_is_stacked_as_it_is_at_that_moment(writes):
    jitted = exprc.jit(trajectory)
    for _ in range(2):
        np.testing.assert_allclose(jitted([1, 0], writes), trajectory([1, 0], writes), rtol=1e-12)


def test_the_rows_of_a_long_list_are_not_traced_one_by_one(monkeypatch):
    lifted, lift = [], operands.lift
    monkeypatch.setattr(operands, "lift", lambda tracer, value: lifted.append(value) or lift(tracer, value))
    assert exprc.jit(trajectory)([1, 0], False).shape == (501, 2)
    assert len(lifted) < 50
