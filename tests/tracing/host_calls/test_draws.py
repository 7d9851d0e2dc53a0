"""Each call makes the random draws that plain Python makes."""

import random
import threading
import time

import numpy as np
import pytest
from numpy.random import default_rng

from exprc import jit
from tests.helpers import assert_agrees, assert_alike, assert_close, call_at, floats

GENERATOR = np.random.default_rng(0)
BITS = np.random.PCG64(0)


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
    assert_close([compiled(floats(5)), call_at("replay", compiled, floats(5))], [seeded(floats(5))] * 2)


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
    call_at("replay", compiled, floats(3))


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


def shuffled(x):
    GENERATOR.shuffle(order := np.arange(3))
    return x[order]


def seed_everything():
    random.seed(0), np.random.seed(0)  # noqa: NPY002
    GENERATOR.bit_generator.state = BITS.state = np.random.PCG64(0).state


@pytest.mark.parametrize(
    ("level", "make"),
    [
        ("replay", lambda: lambda x: x + GENERATOR.random()),
        ("replay", lambda: Sampler().by_attribute),
        ("replay", lambda: Sampler().by_method),
        ("rerun", lambda: lambda x: x + random.random()),
        ("rerun", lambda: shuffled),
        ("replay", lambda: importing),
        ("rerun", lambda: lambda x: x + np.random.Generator(BITS).random(3)),
        ("rerun", lambda: lambda x: x if GENERATOR.random() < 0.5 else -x),
    ],
)
def test_a_seeded_source_gives_pythons_draws(level, make):
    jitted, plain, x = jit(make()), make(), floats(3)
    seed_everything()
    actual = [jitted(x) for _ in range(4)] + [call_at(level, jitted, x)]
    seed_everything()
    assert_alike(actual, [plain(x) for _ in range(5)])


@pytest.mark.parametrize(
    ("level", "function"),
    [
        ("replay", Sampler().by_new_generator),
        ("rerun", lambda x: x + np.random.Generator(np.random.PCG64()).random(3)),
        ("rerun", lambda x: x + random.Random().random()),
    ],
)
def test_a_new_source_gives_fresh_draws(level, function):
    jitted = jit(function)
    results = [jitted(floats(3)) for _ in range(3)] + [call_at(level, jitted, floats(3))]
    assert len({result.tobytes() for result in results}) == 4


def test_draws_keep_their_order_and_may_depend_on_the_data(engine):
    def function(x, generator):
        generator.random(2)  # which nothing reads
        noise = generator.normal(x * 2, abs(x)).astype(np.float32)
        return x[generator.integers(0, 3, 5)], noise + generator.random(3, np.float32)

    assert_agrees(function, floats(3), default_rng(0), level="replay", engine=engine)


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


def test_another_threads_draws_change_nothing(drawing_thread):
    x = floats(3)
    assert np.array_equal(jit(Scale())(x), x * 2)


CHANCE, PICK, MODULE = random.random, np.random.randint, random


@pytest.mark.parametrize(
    "flip",
    [
        lambda: random.random() < 0.5,
        lambda: CHANCE() < 0.5,
        lambda: MODULE.choice([True, False]),
        lambda: PICK(2) < 1,
        lambda: BITS.random_raw() % 2,
    ],
)
def test_a_draw_picks_a_branch_anew_beside_another_threads(flip, drawing_thread):
    jitted = jit(lambda x: x if flip() else -x)
    assert {call_at("rerun", jitted, np.ones(1))[0] for _ in range(40)} == {1, -1}
