"""A replay goes on past an `if` on data for as long as that takes the same way."""

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_alike, call_at, floats, python_runs

X = floats(4, 5)


def normalised(x, out):
    energy = (x * x).sum()
    if energy < 1e-12:
        return x
    out += 1
    return x / np.sqrt(energy)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_each_way_gets_a_replay(engine, fullgraph):
    jitted, out, zeros = jit(normalised, engine=engine, fullgraph=fullgraph), np.zeros(3, np.float32), X * 0
    jitted(X, out), jitted(zeros, out)
    with python_runs() as runs:
        assert_alike(jitted(2 * X, out), X / np.linalg.norm(X))
        assert jitted(zeros, out) is zeros
    assert runs == []
    assert out.tolist() == [2, 2, 2]


def test_a_branch_on_a_number_from_a_host_step():
    jitted = jit(lambda x: x if np.linalg.det(x[:, :4]) * 2 > 0 else -x)
    for sign in (1, -1):
        x = X * np.float32([sign, 1, 1, 1, 1])
        jitted(x)
        assert_alike(call_at("replay", jitted, x), x * np.sign(np.linalg.det(x[:, :4])))


def test_a_branch_on_a_bool_that_numpy_gives():
    def function(x):
        is_close = np.allclose(x, X)
        return (x + 1 if is_close else x * 2), is_close

    jitted = jit(function)
    jitted(X), jitted(-X)
    for x in (X, 3 * X):
        assert_alike(call_at("replay", jitted, x), function(x))


def test_a_branch_after_a_write_to_an_argument_reruns():
    def function(x):
        x += 1
        return x * 2 if x.sum() > 0 else x

    assert "after it has written to an array" in jit(function).explain(X.copy()).reason


def test_a_function_whose_branches_keep_changing_stops_wasting_work():
    jitted = jit(lambda x: x * 2 if x.sum() > 0 else x - 1)
    for sign in (1, -1) * 12:
        assert_alike(jitted(sign * abs(X)), 2 * abs(X) if sign > 0 else -abs(X) - 1)
    assert "changes from call to call" in jitted.explain(X).reason
