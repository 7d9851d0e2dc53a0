"""Helpers' variables and random draws, which NumPy's dispatch does not bring to a trace."""

import random
import threading
import time
import types

import numpy as np
import pytest
from numpy import zeros
from numpy.random import default_rng

from exprc import ExprcError, jit
from tests.helpers import assert_close, assert_same, floats, refused

TABLE = np.float32([10, 20, 30])
GENERATOR = np.random.default_rng(0)
BITS = np.random.PCG64(0)
RATE, RECORDS = 1.0, np.ones(3, [("mass", float)])


def looked_up(ids):
    result = zeros(len(ids) + 1, np.float32)
    result[1:] = TABLE[ids]
    return result


def test_a_helpers_variables_are_live(engine, monkeypatch):
    function, ids = jit(lambda ids: looked_up(ids) + 1, engine=engine), np.array([2, 0])
    assert function(ids).tolist() == [1, 31, 11]
    monkeypatch.setitem(globals(), "TABLE", TABLE * 2)
    assert function(ids).tolist() == [1, 61, 21]
    TABLE[0] = 0
    assert function(ids).tolist() == [1, 61, 1]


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


def test_a_callbacks_variables_and_untraceable_arrays_are_watched(monkeypatch):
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


def test_state_that_the_function_changes_is_not_replayed_or_left_traced():
    state, cache = types.SimpleNamespace(steps=0, weights=np.ones(1)), {}

    def step(x):
        state.steps += 1
        state.weights *= 2
        return x * state.steps * state.weights * cache.setdefault("window", np.hanning(3))[1]

    def keep(x):
        state.weights = state.weights + x

    compiled = jit(step)
    assert [compiled(np.ones(1))[0] for _ in range(3)] == [2, 8, 24] and type(cache["window"]) is np.ndarray
    with refused(ExprcError, "traced-value"):
        jit(keep)(np.ones(1))
    assert state.weights.tolist() == [8]


def test_an_untraced_array_cannot_change_after_its_use():
    def shifted(x):
        grid = np.mgrid[:3]
        before = x + grid
        grid -= 2
        return before

    with refused(ExprcError, "untraced-output"):
        jit(shifted)(floats(3))


def seeded(x):
    np.random.seed(3)  # noqa: NPY002
    return x + np.random.rand(5).astype("f") + np.random.default_rng(4).random(5, "f")  # noqa: NPY002


def test_draws_are_numpys_own_on_every_call(engine):
    def function(x, generator, scale):
        noise = generator.standard_normal(x.shape, "f")
        noise *= scale
        return (x + noise)[generator.permutation(len(x))]

    compiled, ours, theirs = jit(function, engine=engine), np.random.default_rng(1), np.random.default_rng(1)
    for _ in range(3):
        assert_close(compiled(floats(5), ours, 0.5), function(floats(5), theirs, 0.5))
    compiled = jit(seeded, engine=engine)
    assert_close([compiled(floats(5)), compiled(floats(5))], [seeded(floats(5))] * 2)


def test_a_new_layout_skips_no_draw(engine):
    def shake(x, y, generator):
        x += y * generator.random(4, "f")

    def run(function):
        a, b, generator = floats(8), floats(8, seed=1), np.random.default_rng(1)
        for x, y in [(a[:4], b[:4]), (a[::2], b[:4]), (a[:4], a[1:5]), (a[:4], a[2:6]), (a[:4], b[:4])] * 2:
            function(x, y, generator)
        return a, generator.random()

    for actual, expected in zip(run(jit(shake, engine=engine)), run(shake), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.randn(3),  # noqa: NPY002
        lambda x: x + GENERATOR.normal(size=3),
        lambda x: x + default_rng().normal(size=3),
        lambda x: x + np.random.default_rng().random(3),
    ],
)
def test_draws_are_fresh(function):
    compiled = jit(function)
    assert len({compiled(floats(3)).tobytes() for _ in range(4)}) == 4


class Sampler:
    def __init__(self):
        self.parts = {"generator": np.random.default_rng(0)}

    def by_attribute(self, x):
        return x + self.parts["generator"].random(3)

    def by_method(self, x):
        return x + self.draw()

    def by_new_generator(self, x):
        return x + np.random.default_rng().random()

    def draw(self):
        return GENERATOR.random()


def importing(x):
    from numpy.random import rand

    return x + rand(3)  # noqa: NPY002


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + GENERATOR.random(),
        lambda x: x + random.random(),
        lambda x: GENERATOR.shuffle(np.arange(3)),
        Sampler().by_attribute,
        Sampler().by_method,
        importing,
        Sampler().by_new_generator,
        lambda x: x + np.random.Generator(np.random.PCG64()).random(3),
        lambda x: x + np.random.Generator(BITS).random(3),
        lambda x: x + random.Random().random(),
    ],
)
def test_a_draw_that_would_be_replayed_is_refused(function):
    with refused(ExprcError, "random-draw"):
        jit(function)(floats(3))


@pytest.fixture
def drawing_thread():
    stop = threading.Event()

    def draw():
        while not stop.wait(1e-4):
            random.random(), np.random.rand()  # noqa: NPY002

    thread = threading.Thread(target=draw)
    thread.start()
    yield
    stop.set()
    thread.join()


def slowly(value):
    time.sleep(0.02)
    return value


class Scale:
    def __init__(self):
        self.factor = np.float32(np.random.randint(2, 3))  # noqa: NPY002

    def __call__(self, x):
        return slowly(x) * self.factor


def test_another_threads_draws_are_not_taken_for_the_functions(drawing_thread):
    x = floats(3)
    assert np.array_equal(jit(Scale())(x), x * 2)


CHANCE, PICK, MODULE = random.random, np.random.randint, random


@pytest.mark.parametrize(
    "flip",
    [
        lambda: random.random() < 2,
        lambda: CHANCE() < 2,
        lambda: MODULE.choice([True, True]),
        lambda: PICK(2) < 2,
        lambda: BITS.random_raw() >= 0,
    ],
)
def test_a_draw_that_picks_a_branch_is_refused_beside_another_threads(flip, drawing_thread):
    with refused(ExprcError, "random-draw"):
        jit(lambda x: slowly(x) if flip() else -x)(floats(3))
