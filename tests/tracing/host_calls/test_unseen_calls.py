"""Code that the tracer does not see gets real arrays, finds all earlier work done, and may change anything."""

import copy
import ctypes
import io
import json
import pickle
import types

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, call_at, floats

X = floats(3, 4)


def through_bytes(x):
    return np.frombuffer((x * 2).tobytes(), np.float32) + 1


def through_a_file(x):
    np.save(file := io.BytesIO(), x + 1)
    file.seek(0)
    return np.load(file) * 2


def nested_in_containers(x):
    parts = {"rows": [x * 2, (x + 1,)], "holder": types.SimpleNamespace(y=-x)}
    return pickle.loads(pickle.dumps(parts))


def callee_writes_to_an_argument(x):
    before = x + 1
    ctypes.memset(x.ctypes.data, 0, 8)
    return before, x + 1


def callee_writes_through_a_view(x):
    y = x * 2
    memoryview(y[1])[2] = 7.0
    return y.sum(0)


def callee_keeps_a_pointer(x):
    window = memoryview(y := x * 2)
    y += 1
    return window[0, 1]


def sorts_in_place(x):
    y = x * 2
    y[1].sort()
    return y + 1


def calls_back(x):
    y = x + 1
    return np.apply_along_axis(lambda row: row - y[0], 1, x * 2)


@pytest.mark.parametrize(
    "function",
    [
        through_bytes,
        through_a_file,
        nested_in_containers,
        callee_writes_to_an_argument,
        callee_writes_through_a_view,
        callee_keeps_a_pointer,
        sorts_in_place,
        calls_back,
        lambda x: json.dumps((x * 2).tolist()),
        lambda x: pickle.loads(pickle.dumps(copy.deepcopy([x * 2]))),
    ],
)
def test_an_unseen_call_reruns(engine, function):
    assert_agrees(function, X, level="rerun", engine=engine)


def test_print_shows_the_values_on_every_call(engine, capsys):
    def noisy(x):
        y = x * 2
        print("first", y[0], f"{y.max():.2f}", [y[1, 1]])
        return y + 1

    jitted = jit(noisy, engine=engine)
    for x in (X, X + 1, X):
        noisy(x)
        expected = capsys.readouterr().out
        call_at("rerun", jitted, x)
        assert capsys.readouterr().out == expected


def test_the_formulas_around_an_unseen_call_still_run_as_kernels(engine):
    jitted = jit(lambda x: np.tanh(pickle.loads(pickle.dumps(np.exp(x) + 1)) * 2), engine=engine)
    jitted(X)
    before = engine.stats()
    call_at("rerun", jitted, X + 1)
    assert (engine.stats().launches - before.launches, engine.stats().compiles) == (2, before.compiles)


def test_scipy(engine):
    ndimage, special = pytest.importorskip("scipy.ndimage"), pytest.importorskip("scipy.special")
    assert_agrees(lambda x: ndimage.uniform_filter(x * 2, 2) + x, X, level="rerun", engine=engine)
    assert_agrees(lambda x: special.gammaln(x * x + 1) + x, X, level="replay", engine=engine)


@pytest.mark.parametrize(
    "argument",
    [np.ma.array(X, mask=X > 0), np.array([1, "a", (2,)], object)],
    ids=["masked", "objects"],
)
def test_an_array_with_a_meaning_of_its_own_keeps_it(argument):
    jitted = jit(lambda x: (x * 2)[1:])
    for result in (jitted(argument), call_at("rerun", jitted, argument)):
        assert type(result) is type(argument) and result.tolist() == (argument * 2)[1:].tolist()
