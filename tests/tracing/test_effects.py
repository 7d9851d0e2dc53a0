"""What a function stores outside itself is stored on every call, as real arrays."""

import collections
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_close, assert_same, assert_twins_agree, call_at, floats

X = floats(3, 4)
LATEST, CALLS = None, 0


def new_state():
    containers = {"log": [], "table": {}, "seen": set(), "recent": collections.deque(maxlen=2)}
    return types.SimpleNamespace(mean=np.zeros(4, np.float32), count=0, rate=1.0, **containers)


def moving_average(x, state):
    state.mean = 0.75 * state.mean + x.mean(0)
    return x - state.mean


def in_place(x, state):
    state.mean += x[0]
    state.mean[1:3] *= 0.5


def counter(x, state):
    state.count += 1
    return x * state.count


def decay(x, state):
    state.rate *= 0.5
    return x * state.rate


def appended(x, state):
    state.log.append(x.sum(0))
    state.log.append("done")


def item(x, state):
    state.table["peak"] = x.max()
    state.table["pair"] = (x + 1, [x * 2])
    return state.table["peak"] + state.table["pair"][1][0]


def new_and_deleted(x, state):
    state.scratch = x * 2
    result = state.scratch + 1
    del state.scratch
    return result, hasattr(state, "scratch")


def swapped(x, state):
    state.mean, old = x[0] * 1, state.mean
    return old - state.mean


def by_name(x, state):
    for name in ("low", "high"):
        setattr(state, name, x * len(name))


@pytest.mark.parametrize("function", [moving_average, in_place, counter, decay, appended, item, swapped, by_name])
def test_a_store_is_replayed(engine, function):
    assert_agrees(function, X, new_state(), level="replay", engine=engine)


def test_a_deletion_reruns(engine):
    assert_agrees(new_and_deleted, X, new_state(), level="rerun", engine=engine)


def test_a_store_starts_from_what_the_caller_has_put_there(engine):
    changes = lambda x, state: state.mean.fill(3), lambda x, state: setattr(state, "mean", x[1].copy())
    assert_agrees(moving_average, X, new_state(), level="replay", engine=engine, changes=changes)


def test_a_history_of_python_numbers_reruns(engine):
    def record(x, state):
        state.recent.append(float((x * x)[0].sum()))
        state.seen.add(int(x.argmax()))
        return x / max(state.recent)

    assert_agrees(record, X, new_state(), level="rerun", engine=engine)


def test_a_nonlocal_variable(engine):
    def build():
        total = np.zeros(4, np.float32)

        def accumulate(x):
            nonlocal total
            before, total = total, total + x[0]
            return before

        return accumulate, X.copy()

    assert_twins_agree(build, level="replay", engine=engine)


def test_a_global_variable(engine, monkeypatch):
    def remember(x):
        global LATEST, CALLS
        LATEST, CALLS = x * 2, CALLS + 1

    monkeypatch.setitem(globals(), "LATEST", None)
    monkeypatch.setitem(globals(), "CALLS", 0)
    jitted = jit(remember, engine=engine)
    for number in range(1, 5):
        call_at("replay", jitted, X + number) if number > 2 else jitted(X + number)
        assert type(LATEST) is np.ndarray and type(CALLS) is int and number == CALLS
        assert_close(LATEST, (X + number) * 2)


@pytest.mark.parametrize(("level", "look"), [("replay", lambda y: y), ("rerun", lambda y: float(y[0, 0]))])
def test_an_array_that_is_stored_twice_and_returned_is_one_array(engine, level, look):
    def keep(x, state):
        state.first = y = x + 1
        state.log.append(y)
        look(y)
        return y

    jitted, state = jit(keep, engine=engine), new_state()
    first, second = jitted(X, state), call_at(level, jitted, X, state)
    assert state.log[0] is first and state.log[1] is second is state.first and not np.shares_memory(first, second)


def test_a_value_that_is_made_on_the_first_call_is_kept(engine):
    def windowed(x, state):
        if "window" not in state.table:
            state.table["window"] = x[0] * 2
        return x * state.table["window"]

    assert_agrees(windowed, X, new_state(), level="replay", engine=engine, changes=[lambda x, s: s.table.clear()])


def test_two_names_for_one_object_see_each_others_stores(engine):
    def through_both(x, pair):
        pair[0].mean = x[0] * 2
        return pair[1].mean + 1

    def join(x, pair):
        pair[1] = pair[0]

    def part(x, pair):
        pair[1] = new_state()

    assert_agrees(through_both, X, [new_state(), new_state()], level="replay", engine=engine, changes=[join, part])


def test_a_guard_that_fails_after_a_store_does_not_repeat_it(engine):
    def step(x, state):
        state.mean += x[0]
        state.log.append(1)
        return x * 2 if state.mode == "double" else -x

    (state := new_state()).mode = "double"
    changes = [lambda x, state: setattr(state, "mode", "negate")]
    assert_agrees(step, X, state, level="replay", engine=engine, changes=changes)


@pytest.mark.parametrize("is_branching", [False, True])
def test_threads_lose_no_count(is_branching):
    state, tally, total = types.SimpleNamespace(calls=0), {"calls": 0}, 0

    @jit
    def counting(x):
        nonlocal total
        state.calls += 1
        tally["calls"] -= 1
        total += 2
        y = np.tanh(x)
        return -y if is_branching and float(y.sum()) < 0 else y

    x = floats(100_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(counting, [x] * 200))
    call_at("rerun" if is_branching else "replay", counting, x)
    assert (state.calls, tally["calls"], total) == (201, -201, 402)


def test_a_property_that_is_added_later_takes_the_store():
    class State:
        gain = 1.0

    @jit
    def scale(x, state):
        state.wanted = 5.0
        return x * state.gain

    state, x = State(), floats(3)
    scale(x, state), call_at("replay", scale, x, state)
    State.wanted = property(None, lambda self, gain: setattr(self, "gain", gain))
    assert_same(scale(x, state), x * 5)


def test_an_array_that_is_restored_may_be_the_one_that_is_cleared():
    @jit
    def clear_and_restore(kept, cleared):
        copy = kept.copy()
        cleared[:] = 0
        kept[:] = copy

    clear_and_restore(np.ones(2), np.ones(2))
    clear_and_restore(both := np.ones(2), both)
    assert both.tolist() == [1, 1]


def test_a_count_whose_right_side_changes_it():
    def advance(parser):
        parser.place += 1
        return 2

    def parse(parser, x):
        parser.place += advance(parser)
        return x * parser.place

    assert_agrees(parse, types.SimpleNamespace(place=0), floats(3), level="replay")


def test_threads_lose_no_count_without_source():
    exec("def counting(state, x):\n state.calls += 1\n return x * 2", names := {})
    state, x, counting = types.SimpleNamespace(calls=0), floats(100_000), jit(names["counting"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(counting, [state] * 400, [x] * 400))
    assert state.calls == 400


def test_two_ways_to_one_dict_may_part():
    @jit
    def scale(x, owner, table):
        owner.gain = 9.0
        return x * table["gain"]

    owner, x = types.SimpleNamespace(gain=1.0), floats(3)
    assert_same(scale(x, owner, vars(owner)), x * 9)
    assert_same(scale(x, owner, {"gain": 1.0}), x)
