"""A loop or a trip that cannot be rolled is still right, and `explain` says why."""

import numpy as np
import pytest

import exprc
from exprc import CpuEngine
from exprc.tracing.array_loops import exploring
from tests.helpers import assert_alike, floats, is_rolled, line_of

X = floats(6, seed=1)


def prints(x):
    for _ in range(3000):
        x = np.cos(x)
        print(end="")
    return x


def grows(x):
    for _ in range(1500):
        x = np.append(x, 1)
    return x


def carries_a_view_of_what_it_writes(x):
    table = np.zeros((3000, 6))
    last = x
    for row in table:
        row += last
        last = row
    last += 1
    return table


def takes_from_an_iterator(x):
    numbers = iter(range(3000))
    for _ in range(3000):
        x = x * 0.5 + next(numbers)
    return x


def changes_a_set(x):
    seen = {0}
    for _ in range(3000):
        x = np.cos(x)
        seen.add(len(seen))
    return x, len(seen)


def changes_an_outer_variable(x):
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return np.cos(x)

    for _ in range(3000):
        x = step(x)
    return x, calls


def takes_longer_slices(x):
    for i in range(3000):
        x = np.cos(x + x[: i % 6].sum()) / 8
    return x


def draws(x):
    random = np.random.default_rng(0)
    for _ in range(3000):
        x = x * 0.5 + random.normal(size=6)
    return x


@pytest.mark.parametrize(
    ("function", "line", "reason"),
    [
        (prints, 3, "it calls print"),
        (grows, 1, "`x` changes its type or its shape on every trip"),
        (carries_a_view_of_what_it_writes, 3, "it carries a view"),
        (takes_from_an_iterator, 2, "it may take items from an iterator"),
        (changes_a_set, 2, "it changes a set"),
        (changes_an_outer_variable, 8, "a variable of an outer function"),
        (takes_longer_slices, 2, "a slice whose length changes"),
        (draws, 3, "it draws random numbers"),
    ],
)
def test_a_loop_that_cannot_be_rolled_is_right_and_says_why(monkeypatch, function, line, reason):
    monkeypatch.delenv("EXPRC_JIT")
    jitted = exprc.jit(function)
    assert_alike(jitted(X.copy()), function(X.copy()))
    explanation = jitted.explain(X.copy())
    assert explanation.level == "plain"
    assert f"{line_of(function, line)} " in explanation.reason and reason in explanation.reason


def test_nested_loops_share_one_limit_on_traces(monkeypatch):
    def function(x):
        for _ in range(10):
            while x.sum() < 9:
                x = x + 1 if x[0] > 0 else x + 2
            x = x - 3 if x[1] > 0 else x - 2
        return x

    assert is_rolled(exprc.jit(function), X)
    monkeypatch.setattr(exploring, "MAX_TRACES", 12)
    monkeypatch.delenv("EXPRC_JIT")
    jitted = exprc.jit(function)
    assert_alike(jitted(X), function(X))
    assert "too many ways" in jitted.explain(X).reason


def test_a_rolled_loop_is_not_said_to_be_uncompiled(monkeypatch):
    def function(x):
        seen = []
        for _ in range(200):
            x = np.cos(x, dtype=np.float16).astype(np.float32)
            seen.append(x)
        return sum(seen)

    monkeypatch.undo()  # The serial compiler then declines it first.
    monkeypatch.delenv("EXPRC_JIT", raising=False)
    assert exprc.jit(function).explain(X).reason.endswith("on each of its many trips")


def test_python_runs_the_trips_that_print(capsys):
    def train(x):
        for step in range(3000):
            x = np.cos(x)
            if step % 1000 == 0:
                print(step, f"{x.sum():.3f}")
        return x

    expected, printed = train(X), capsys.readouterr().out
    engine = CpuEngine()
    assert_alike(exprc.jit(train, engine=engine)(X), expected)
    assert capsys.readouterr().out == printed
    assert engine.stats().launches > 3000
