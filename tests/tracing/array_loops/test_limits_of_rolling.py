"""A loop over arrays keeps Python's exact integers, and is given up on if exploring it would take too long."""

import numpy as np

import exprc
from exprc.tracing.array_loops import exploring, rolling, trips


def test_a_long_integer_is_compared_with_a_float_exactly():
    def count_matches(x):
        n, matches = 2**53 + 1, 0
        for _ in range(40):
            x, n = x + 1, n + 1
            if n == float(n):
                matches += 1
        return x, matches

    jitted = exprc.jit(count_matches, fullgraph=True)
    assert [jitted(np.zeros(6))[1] for _ in range(2)] == [20, 20]


def test_long_integers_are_divided_before_they_are_rounded():
    def thirds(x):
        n, third = 2**53 - 39, 0.0
        for _ in range(40):
            x, n = x + 1, n + 1
            third = n / 3
        return x, third

    assert exprc.jit(thirds)(np.zeros(6))[1] == (2**53 + 1) // 3


def test_an_empty_range_that_is_rolled_for_a_registry_assigns_nothing(monkeypatch):
    def skips_five(x):
        i = -1
        for i in range(5, len(x)):
            x = x * 0.5 + i
        for _ in range(20):
            for j in range(5, len(x)):
                x += j
            x += 1
        return x.tolist(), i

    monkeypatch.setattr(rolling, "plan_collectors", [[]])
    assert exprc.jit(skips_five)(np.ones(2)) == ([21, 21], -1)


def test_a_nest_with_too_many_ways_through_it_is_explored_only_once(monkeypatch):
    def nest(x):
        for _ in range(10):
            for _ in range(10):
                x = x + 1 if x.max() < 50 else x - 2
        return x

    outer_traces, trace = [], exploring.Explorer._trace

    def counted(self, schedule):
        outer_traces.append(self.loop.outline.loop.lineno == nest.__code__.co_firstlineno + 1)
        return trace(self, schedule)

    monkeypatch.setattr(exploring, "MAX_TRACES", 5)
    monkeypatch.setattr(exploring.Explorer, "_trace", counted)
    jitted = exprc.jit(nest)
    for length in (6, 7):
        outer_traces.clear()
        np.testing.assert_array_equal(jitted(np.zeros(length)), nest(np.zeros(length)))
        assert sum(outer_traces) == (length == 6)


def test_a_nest_is_right_wherever_its_traces_run_out(monkeypatch):
    monkeypatch.setattr(trips, "MAX_OPERATIONS", 50)  # So a trip in which the inner loop unrolls is too long.
    for limit in range(3, 13):

        def nest(x):
            for _ in range(10):
                for _ in range(200):
                    x = x + 1
                x = x * 0.5 if x.min() > 400 else x + 2
            return x

        nest.__code__ = nest.__code__.replace(co_name=f"nest_{limit}")  # What is learnt of a loop stays with its code.
        monkeypatch.setattr(exploring, "MAX_TRACES", limit)
        np.testing.assert_array_equal(exprc.jit(nest)(np.zeros(6)), nest(np.zeros(6)))
