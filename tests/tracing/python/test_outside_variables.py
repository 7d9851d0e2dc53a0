"""A call follows the globals and closure variables that its function and its helpers read."""

import os
import time
import types

import numpy as np
from numpy import zeros

from exprc import jit
from tests.helpers import assert_agrees, assert_close, assert_same, assert_twins_agree, call_at, floats

TABLE = np.float32([10, 20, 30])
RATE, RECORDS = 1.0, np.ones(3, [("mass", float)])


def looked_up(ids):
    result = zeros(len(ids) + 1, np.float32)
    result[1:] = TABLE[ids]
    return result


def test_a_helpers_variables_are_live(engine, monkeypatch):
    function, ids = jit(lambda ids: looked_up(ids) + 1, engine=engine), np.array([2, 0])
    assert function(ids).tolist() == [1, 31, 11]
    monkeypatch.setitem(globals(), "TABLE", TABLE * 2)
    assert call_at("replay", function, ids).tolist() == [1, 61, 21]
    TABLE[0] = 0
    assert call_at("replay", function, ids).tolist() == [1, 61, 1]


def test_functions_keep_their_identity():
    choices = types.SimpleNamespace(helper=looked_up, reduce=np.mean)
    assert jit(lambda ids: (choices.helper is looked_up, choices.reduce is np.mean))(np.arange(2)) == (True, True)


def test_a_result_never_shares_the_traces_constants():
    function = jit(lambda x: np.array([1.0, 2.0]))
    function(floats(2))[0] = 9
    assert function(floats(2)).tolist() == [1, 2]


def test_makers_follow_a_float_argument():
    def function(x, end):
        return np.arange(0, end, 0.5), np.linspace(0, end, 4) * x, np.full(2, end), np.array([end, 1])

    compiled = jit(function)
    for end in (2.0, 3.0, 2.0):
        for actual, expected in zip(compiled(floats(4), end), function(floats(4), end), strict=True):
            assert_same(actual, expected)


def test_a_callbacks_variables_and_untraceable_arrays_are_followed(monkeypatch):
    def slope(y):
        return -RATE * y + TABLE * 2

    def euler(function, y):
        return (y + function(y)) * (RECORDS["mass"] * 2)

    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    compiled = jit(lambda y: euler(slope, y))
    for change in (
        dict,
        lambda: monkeypatch.setitem(globals(), "RATE", 3.0),
        lambda: TABLE.fill(1),
        lambda: RECORDS.fill(2),
    ):
        change()
        assert_close(compiled(floats(3)), euler(slope, floats(3)))
    call_at("replay", compiled, floats(3))


def test_a_small_captured_array_can_be_looked_at():
    matrix, shifts = np.diag([2.0, 4]), np.array([1])
    compiled = jit(lambda x: np.roll(np.linalg.inv(matrix) @ x, shifts[0]))
    assert compiled(np.ones(2)).tolist() == [0.25, 0.5]
    matrix[0, 0], shifts[0] = 1, 0
    assert compiled(np.ones(2)).tolist() == [1, 0.25]


def test_a_caller_and_its_helper_see_each_others_globals(monkeypatch):
    def double():
        global RATE
        RATE *= 2

    def function(x, rate):
        global RATE
        RATE = rate
        double()
        return np.ones(1) * RATE + x

    monkeypatch.setitem(globals(), "RATE", 1.0)
    compiled = jit(function)
    assert [compiled(np.zeros(1), rate)[0] for rate in (5.0, 3.0, 3.0)] == [10, 6, 6] and type(RATE) is float


def test_state_that_the_function_changes_goes_on_changing():
    state, cache = types.SimpleNamespace(steps=0, weights=np.ones(1)), {}

    def step(x):
        state.steps += 1
        state.weights *= 2
        return x * state.steps * state.weights * cache.setdefault("window", np.hanning(3))[1]

    def keep(x):
        state.weights = state.weights + x

    compiled = jit(step)
    assert [compiled(np.ones(1))[0] for _ in range(3)] == [2, 8, 24] and type(cache["window"]) is np.ndarray
    (compiled := jit(keep))(np.ones(1))
    call_at("replay", compiled, np.ones(1))
    assert type(state.weights) is np.ndarray and state.weights.tolist() == [10]


def test_an_array_that_numpy_made_may_change_after_its_use():
    def shifted(x):
        grid = np.mgrid[:3]
        before = x + grid
        grid -= 2
        return before

    assert_agrees(shifted, floats(3), level="replay")


def test_a_change_to_a_helper_is_followed(engine, monkeypatch):
    def helper(x, gain=2.0, *, bias=1.0):
        return np.tanh(x) * gain + bias

    def other(x, gain=2.0, *, bias=1.0):
        return np.sin(x) * gain - bias

    changes = [
        lambda x: setattr(helper, "__defaults__", (3.0,)),
        lambda x: helper.__kwdefaults__.update(bias=floats(3)),
        lambda x: setattr(helper, "__code__", other.__code__),
        lambda x: monkeypatch.setattr(np, "sin", np.cos),
        lambda x: monkeypatch.setitem(globals(), "abs", np.negative),
    ]
    assert_agrees(lambda x: abs(helper(x)), floats(3), level="replay", engine=engine, changes=changes)


def test_one_changed_element_of_a_large_array_is_seen(engine):
    table = np.zeros(100_003, np.float32)
    changes = [lambda x, place=place: table.__setitem__(place, place) for place in (1, 50_021, 100_002)]
    assert_agrees(lambda x: x + np.sort(table)[-1], floats(3), level="replay", engine=engine, changes=changes)


def test_a_captured_array_may_change_its_type_and_layout(engine):
    held = {"weight": floats(3, 3)}
    others = floats(3, 3).T, floats(3), np.int16([1, 2, 3]), np.float32(2), 3, True, [np.float32(1)] * 3
    changes = [lambda x, other=other: held.update(weight=other) for other in others]
    assert_agrees(lambda x: x * held["weight"], floats(3), level="replay", engine=engine, changes=changes)


def test_the_environment_and_the_clock_are_read_on_every_call(monkeypatch):
    changes = [lambda x: monkeypatch.setenv("GAIN_OF_A_TEST", "3")]
    assert_agrees(lambda x: x * int(os.environ.get("GAIN_OF_A_TEST", 1)), floats(3), level="rerun", changes=changes)
    stamped = jit(lambda x: (x + 1, time.perf_counter_ns()))
    assert stamped(floats(3))[1] < call_at("rerun", stamped, floats(3))[1]


def test_an_outside_iterator_advances(engine):
    def build():
        batches = iter(floats(9, 3))
        return lambda x: x + next(batches), floats(3)

    assert_twins_agree(build, level="rerun", engine=engine)
