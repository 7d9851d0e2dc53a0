"""An exception is NumPy's own, has its code at every level, and comes where plain Python raises it."""

import contextlib
import pickle
import traceback
import types

import numpy as np
import pytest

from exprc import ExprcError, jit
from tests.helpers import assert_agrees, assert_alike, call_at, floats, python_runs

X, IDS = floats(3, 4), np.int32([2, 0, 1])
MISTAKES = [
    ("shape-conflict", lambda x: x + x.T),
    ("shape-conflict", lambda x: x @ x),
    ("shape-conflict", lambda x: np.concatenate([x, x.T])),
    ("bad-reshape", lambda x: x.reshape(5, 5)),
    ("bad-axis", lambda x: x.sum(2)),
    ("bad-index", lambda x: x[0, 0, 0]),
    ("index-out-of-range", lambda x: x[3]),
    ("index-out-of-range", lambda x: x[x.argmax(1) + 9]),
    ("empty-reduction", lambda x: x[:0].max()),
    ("dtype-conflict", lambda x: x & x),
    ("scalar-overflow", lambda x: x.astype(np.int8) + 300),
    ("read-only-output", lambda x: x.diagonal().fill(0)),
    ("no-length", lambda x: len(x[0, 0, ...])),
]


def raised(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.value


def users_line(error):
    return [(x.name, x.lineno) for x in traceback.extract_tb(error.__traceback__) if x.filename == __file__][-1]


def assert_raises_as(actual, expected, code=None):
    assert isinstance(actual, type(expected)) and str(actual) == str(expected)
    assert users_line(actual) == users_line(expected)
    if code is not None:
        assert isinstance(actual, ExprcError) and actual.code == code


@pytest.mark.parametrize("level", ["replay", "rerun", "plain"])
@pytest.mark.parametrize(("code", "mistake"), MISTAKES)
def test_a_mistake_raises_the_same_at_every_level(monkeypatch, level, code, mistake):
    def function(x, is_wrong):
        if level != "replay":
            float(x.sum())
        return mistake(x * 2) if is_wrong else x + 1

    if level == "plain":
        monkeypatch.delenv("EXPRC_JIT")
    jitted = jit(function)
    jitted(X, False), call_at(level, jitted, X, False)
    with python_runs() as runs:
        error = raised(jitted, X, True)
    assert runs == ["plain" if level == "plain" else "traced"]
    assert_raises_as(error, raised(function, X, True), code)


def test_a_coded_error_pickles():
    error = raised(jit(lambda x: x.sum(2)), X)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, np.exceptions.AxisError) and (copy.code, str(copy)) == ("bad-axis", str(error))


def gather(x, ids, state):
    x[0] += 1
    state.log.append("before")
    state.before = x * 2
    picked = x[ids]
    x[1] += 1
    state.log.append("after")
    state.after = picked
    return picked


def unused_gather(x, ids, state):
    x[0] += 1
    x[ids]
    state.log.append("after")


def scatter(x, ids, state):
    state.before = x + 1
    x[:, 0] += 1
    x[ids] = 7
    x[:, 1] += 1


def in_a_helper(x, ids, state):
    x *= 2
    return gather(x, ids, state) + 1


def first_of_two(x, ids, state):
    y = x[ids]
    x += 1
    return y + x[:, ids * 2 - 1].sum()


@pytest.mark.parametrize("level", ["replay", "rerun"])
@pytest.mark.parametrize("function", [gather, unused_gather, scatter, in_a_helper, first_of_two])
def test_a_bad_index_leaves_exactly_the_earlier_writes_and_stores(engine, level, function):
    def at_level(x, ids, state):
        if level == "rerun":
            float(x.sum())
        return function(x, ids, state)

    jitted, bad = jit(at_level, engine=engine), np.int32([0, 5, 1])
    ours, theirs = ((X.copy(), types.SimpleNamespace(log=[])) for _ in range(2))
    for ids in (bad, IDS, IDS, bad, bad, IDS):
        given, plain = (ours[0], ids, ours[1]), (theirs[0], ids, theirs[1])
        if ids is bad:
            assert_raises_as(raised(jitted, *given), raised(at_level, *plain), "index-out-of-range")
        else:
            assert_alike(jitted(*given), at_level(*plain))
        assert_alike(ours, theirs)
    call_at(level, jitted, *given)


class Diverged(Exception):
    pass


def test_the_users_own_exception_is_left_as_it_is_and_holds_real_arrays(engine):
    def step(x, log):
        x += 1
        log.append(x * 2)
        raise Diverged(x.sum(0))

    jitted, ours, theirs = jit(step, engine=engine), (X.copy(), []), (X.copy(), [])
    for _ in range(2):
        actual, expected = raised(jitted, *ours), raised(step, *theirs)
        assert type(actual) is Diverged and users_line(actual) == users_line(expected)
        assert_alike((actual.args, ours), (expected.args, theirs))


def caught(x, ids):
    try:
        x[0] += 1
        y = x[ids]
        x[1] += 1
    except IndexError:
        y = -x
    finally:
        x[2] += 1
    return y


def suppressed(x, ids):
    with contextlib.suppress(IndexError):
        x[:, 0] = x[ids, 1]
    return x * 2


@pytest.mark.parametrize("function", [caught, suppressed])
def test_the_function_may_catch_a_bad_index(engine, function):
    jitted, ours, theirs = jit(function, engine=engine), X.copy(), X.copy()
    for ids in (IDS, IDS, IDS + 3, IDS, IDS + 3):
        assert_alike((jitted(ours, ids), ours), (function(theirs, ids), theirs))
    assert_agrees(function, X, IDS + 3, level="rerun", engine=engine)


def test_a_later_try_does_not_catch_an_earlier_bad_index(engine):
    def function(x, ids):
        y = x[ids]
        try:
            return float(y.sum())
        except IndexError:
            return 0.0

    jitted = assert_agrees(function, X, IDS, level="rerun", engine=engine)
    assert_raises_as(raised(jitted, X, IDS + 3), raised(function, X, IDS + 3), "index-out-of-range")


@pytest.mark.parametrize(
    "function",
    [lambda x: x.missing, lambda x: undefined(x), lambda x: {}[x.ndim], lambda x: 1 if x > 0 else 2, lambda x: x()],  # noqa: F821
)
def test_pythons_own_errors_are_unchanged(function):
    assert_raises_as(raised(jit(function), X), raised(function, X))


@pytest.mark.parametrize("shift", [lambda ids: ids, lambda ids: ids + 0], ids=["given", "computed"])
def test_nothing_after_a_bad_index_is_drawn_or_appended(engine, shift):
    def function(x, ids, state, rng):
        state["log"] = log = ["before"]
        y = x[shift(ids)]
        log.append("after")
        return y + rng.random()

    jitted, ours, theirs = jit(function, engine=engine), ({}, np.random.default_rng(0)), ({}, np.random.default_rng(0))
    for _ in range(2):
        assert_alike(jitted(X, IDS, *ours), function(X, IDS, *theirs))
    assert_raises_as(raised(jitted, X, IDS + 3, *ours), raised(function, X, IDS + 3, *theirs), "index-out-of-range")
    assert_alike(ours, theirs)


def assign_to_itself(x):
    x[...] = x


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.array([x[0], 300], np.int8), OverflowError),
        (lambda x: np.array([x[0] * np.nan, 1], int), ValueError),
        (assign_to_itself, ValueError),
    ],
)
def test_what_numpy_refuses_is_refused(function, error):
    x = np.ones(2)
    x.flags.writeable = False
    for each in (function, jit(function)):
        with pytest.raises(error):
            each(x)


def test_a_handler_takes_only_what_it_would_take_from_numpy(engine):
    def largest(x):
        try:
            return x[x > 100].max()
        except IndexError:
            return 0

    assert_raises_as(raised(jit(largest, engine=engine), X), raised(largest, X), "empty-reduction")


@pytest.mark.parametrize("direction", [lambda x: x.max() > 0, lambda x: 1.0, lambda x: None, lambda x: x.argmax()])
def test_sorted_takes_the_directions_that_this_python_takes(direction):
    def function(x):
        try:
            return sorted([2, 3, 1], reverse=direction(x)), x * 2
        except TypeError as error:
            return str(error), x * 3

    assert_alike(jit(function)(np.arange(3.0)), function(np.arange(3.0)))
