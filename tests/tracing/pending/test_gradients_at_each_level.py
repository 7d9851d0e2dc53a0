"""Under `grad` a value may be compared or printed. What would lose its gradient in silence is refused."""

import math
import pickle
import types

import numpy as np
import pytest

from exprc import ExprcError, grad, jit, nn, stop_gradient, value_and_grad
from tests.helpers import assert_close, call_at, floats, refused

X = floats(5)


def test_a_branch_gives_the_gradient_of_the_side_that_is_taken(engine):
    def loss(x):
        y = x * 3
        return (y * y).sum() if y.sum() > 0 else np.sin(y).sum()

    slope = jit(grad(loss), engine=engine)
    for _ in range(2):
        assert_close(call_at("rerun", slope, abs(X)), 18 * abs(X))
        assert_close(call_at("rerun", slope, -abs(X)), 3 * np.cos(3 * X))


def test_a_loop_that_ends_on_the_data(engine):
    def loss(x):
        while abs(x).max() > 1:
            x = x / 2
        return x.sum()

    slope = jit(grad(loss), engine=engine)
    for peak, expected in ((0.5, 1), (3, 0.25), (7, 0.125)):
        assert_close(call_at("rerun", slope, np.float32([peak, 0])), [expected] * 2)


def test_a_printed_value_keeps_its_history(engine, capsys):
    def loss(x):
        y = x * 2
        print(y, f"{y.max():.2f}")
        return (y * y).sum()

    value, slope = call_at("rerun", jit(value_and_grad(loss), engine=engine), X)
    assert capsys.readouterr().out == f"{X * 2} {X.max() * 2:.2f}\n"
    assert_close(value, 4 * (X * X).sum())
    assert_close(slope, 8 * X)


def test_stores_and_draws_replay(engine):
    def loss(x, state):
        state.calls += 1
        state.noise = state.generator.random(5, np.float32)
        return (x * state.noise).sum()

    state, twin = types.SimpleNamespace(calls=0, generator=np.random.default_rng(0)), np.random.default_rng(0)
    slope = jit(grad(loss), engine=engine)
    for number in range(4):
        assert_close(call_at("replay", slope, X, state) if number > 1 else slope(X, state), twin.random(5, np.float32))
    assert state.calls == 4 and type(state.noise) is np.ndarray


LOSING = {
    "float": lambda y: float(y[0]),
    "item": lambda y: y[0].item(),
    "tolist": lambda y: y.tolist()[0],
    "math": lambda y: math.sin(y[0]),
    "unseen code": lambda y: pickle.loads(pickle.dumps(y))[0],
    "inside a list": lambda y: pickle.loads(pickle.dumps([y]))[0][0],
    "a host step": lambda y: np.median(y),
}


@pytest.mark.parametrize("name", LOSING)
def test_losing_a_gradient_is_refused_even_if_it_is_caught(name):
    def catching(x):
        try:
            factor = LOSING[name](x * 2)
        except Exception:
            factor = 1.0
        return (x * factor).sum()

    for loss in (lambda x: (x * LOSING[name](x * 2)).sum(), catching):
        with refused(ExprcError, "gradient-lost", "stop_gradient"):
            grad(loss)(X)


@pytest.mark.parametrize("name", LOSING)
def test_a_value_that_went_through_stop_gradient_may_go_anywhere(engine, name):
    slope = jit(grad(lambda x: (x * LOSING[name](stop_gradient(x * 2))).sum()), engine=engine)
    slope(X)
    assert_close(call_at("rerun", slope, X + 1), np.full(5, LOSING[name]((X + 1) * 2)))


def test_what_has_no_gradient_may_go_anywhere(engine):
    def loss(x, data):
        return (x * pickle.loads(pickle.dumps(data * 2))).sum() * int((x > 0).sum())

    assert_close(call_at("rerun", jit(grad(loss), engine=engine), X, X + 1), (X + 1) * 2 * (X > 0).sum())


def test_a_gradient_may_be_looked_at_afterwards(engine):
    def clipped(x):
        slope = grad(lambda x: (x * x).sum())(x)
        return slope / max(float(np.linalg.norm(slope)), 1.0)

    assert_close(call_at("rerun", jit(clipped, engine=engine), X * 9), X / np.linalg.norm(X))


def test_a_gradient_through_a_real_array_is_never_dropped(engine):
    def loss(w, x, rng, reads_the_host):
        noise = rng.random(3, np.float32)
        noise *= w
        return (noise * (np.median(x) if reads_the_host else 1)).sum()

    gradient, arguments = grad(jit(loss, engine=engine)), (floats(3), floats(3), np.random.default_rng(0))
    assert_close(gradient(*arguments, False), np.random.default_rng(0).random(3, np.float32))
    with refused(ExprcError, "gradient-lost"):
        gradient(*arguments, True)


def test_a_length_and_a_formatted_value_lose_no_gradient(capsys):
    def loss(w, x):
        chosen = (w * x)[x > 0]
        print("%.1f" % chosen.sum())  # noqa: UP031
        return chosen.sum() / len(chosen)

    assert_close(grad(loss)(np.ones(3), np.arange(3.0)), [0, 0.5, 1])
    assert capsys.readouterr().out == "3.0\n"


def test_a_gradient_pickles():
    assert_close(pickle.loads(pickle.dumps(grad(np.sum)))(np.zeros(2)), [1, 1])


def test_running_statistics_are_no_obstacle_to_a_branch(engine):
    def loss(layer, x):
        y = layer(x)
        return (y * x).sum() if y.max() > 0 else y.sum()

    x = floats(8, 4)
    branching, straight = (nn.BatchNorm(4, engine=engine) for _ in range(2))
    expected = grad(lambda layer, x: (layer(x) * x).sum())(straight, x)
    assert_close(grad(loss)(branching, x)["weight"], np.asarray(expected["weight"]))
    assert_close(branching.running_mean.data, 0.1 * x.mean(0))
