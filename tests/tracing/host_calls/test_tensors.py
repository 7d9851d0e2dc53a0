"""Tensors go through host steps, branches and unseen calls, and stay tensors."""

import types

import numpy as np
import pytest

from exprc import Tensor, jit
from tests.helpers import assert_close, call_at, floats, refused

X = floats(3, 4)


def written_on_one_side(x):
    if x.sum() > 0:
        x[0] *= -2
    return x + 1


def sorted_in_place(x):
    x.sort()
    return x * 2


@pytest.mark.parametrize(
    ("level", "function"),
    [
        ("rerun", lambda x: np.sort(x * 2) + 1),
        ("replay", lambda x: x * 2 if x.sum() > 0 else x - 1),
        ("rerun", lambda x: x / float(abs(x).max())),
        ("rerun", lambda x: x[x > 0] * 2),
        ("replay", written_on_one_side),
        ("rerun", sorted_in_place),
    ],
)
def test_a_tensor_gives_what_an_array_gives(engine, level, function):
    jitted = jit(function)
    for array in (X + 1, X - 1):
        jitted(engine.from_matrix(array))
    for array in (X + 2, X - 2):
        result = call_at(level, jitted, tensor := engine.from_matrix(array))
        assert type(result) is Tensor and result.engine is engine
        assert_close(result, function(array))
        assert_close(tensor, array)


@pytest.mark.parametrize("level", ["replay", "rerun"])
def test_a_stored_result_is_a_tensor(engine, level):
    def accumulate(x, state):
        state.total = state.total + x
        return level == "rerun" and float(state.total.sum()) > 0

    jitted, x = jit(accumulate), engine.from_matrix(X)
    state = types.SimpleNamespace(total=engine.from_matrix(X))
    jitted(x, state), call_at(level, jitted, x, state)
    assert type(state.total) is Tensor
    assert_close(state.total, X * 3)


def test_a_bad_index_leaves_the_earlier_writes_to_a_tensor(engine):
    @jit
    def function(x, ids):
        x += 1
        y = x[ids]
        x += 1
        return y

    tensor = engine.from_matrix(X)
    function(tensor, np.int32([1]))
    with refused(IndexError, "index-out-of-range"):
        np.asarray(function(tensor, np.int32([7])))
    assert_close(tensor, X + 3)
