"""Loops, branches and calls in a serial kernel do what Python's do."""

import collections

import numpy as np
import pytest

from exprc import jit
from tests.stacks import sweep
from tests.tracing.nests.checks import check, ramp

X = ramp(40)
Point = collections.namedtuple("Point", "x y")


def breaks_and_continues(x):
    total, skipped = 0, 0
    for i in range(len(x)):
        if x[i] < 0:
            skipped += 1
            continue
        for j in range(i, len(x), 3):
            if x[j] > 7:
                break
            total += x[j]
        else:
            total -= 1
    return total, skipped, i


def first_above(x, limit):
    for position, value in enumerate(x, 1):
        if value > limit:
            return position, value
    return None


def while_with_else(x, n):
    i = 0
    while i < n:
        i += 1
        if x[i] == 9:
            break
    else:
        i = -1.5
    return i


def zipped(x, y):
    out = np.zeros(len(y))
    for k, (a, b, c) in enumerate(zip(reversed(x), y, range(100, 0, -3), strict=False)):
        out[k] = a * b + c
    return out


def carried_tuples(x):
    state, previous = (0, (1.0, 2)), None
    for value in x:
        count, (a, b) = state
        state = count + 1, (b, a + value) if previous is None or previous < value else (a, b)
        previous = value
    return state, previous


def swaps(x):
    for end in range(len(x) - 1, 0, -1):
        for i in range(end):
            if x[i] > x[i + 1]:
                x[i], x[i + 1] = x[i + 1], x[i]


def neighbours(x):
    grid, count = x.reshape(5, 8), 0
    for i in range(5):
        for j in range(8):
            for di, dj in [(0, 1), (1, 0), (0, -1), (-1, 0)]:
                count += 0 <= i + di < 5 and 0 <= j + dj < 8 and grid[i + di, j + dj] > grid[i, j]
    return count


def folds(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = sum(x[j] * j for j in range(i) if j % 2) + max(abs(v) for v in x[: i + 1]) + any(v > 8 for v in x[i:])
    return out, min(x), sum(x, 0.5), all(x > -20)


def clamp(value, low=-3, *, high=4):
    if value < low:
        return low
    return min(value, high)


def push(heap, size, value):
    while size and heap[(size - 1) // 2] > value:
        heap[size] = heap[(size - 1) // 2]
        size = (size - 1) // 2
    heap[size] = value
    return 1


def helpers(x):
    def scaled(value):
        return factor * clamp(value, high=6)

    heap, size, factor = np.zeros_like(x), 0, 1
    for value in x:
        size += push(heap, size, scaled(value))
        factor = -factor
    return heap, size


def apply_often(function, value, n):
    for _ in range(n):
        value = function(value)
    return value


def passes_functions(x):
    step = 0.5
    return apply_often(lambda v: v / 2 + step, x[0], len(x) * 10), apply_often(clamp, 9, 300)


def short_circuits(x):
    total = 0
    for i in range(len(x)):
        total += (x[i] > 0 and i) or (not x[i - 1] and -0.5)
        if (double := 2 * x[i]) in (4, 6) or i is None:
            total += double
    return total


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (breaks_and_continues, [X]),
        (carried_tuples, [X]),
        (helpers, [X]),
        (zipped, [X, ramp(30)]),
        (swaps, [X]),
        pytest.param(neighbours, [X], marks=sweep),
        pytest.param(folds, [X], marks=sweep),
        pytest.param(passes_functions, [X], marks=sweep),
        pytest.param(short_circuits, [X], marks=sweep),
    ],
)
def test_a_nest_does_what_python_does(function, arguments):
    check(function, *arguments)


@pytest.mark.parametrize(("function", "limits"), [(first_above, [8.0, 0.0, 9.0]), (while_with_else, [39, 0, 2])])
def test_one_kernel_takes_each_way_out(function, limits):
    jitted = jit(function, fullgraph=True)
    for limit in limits:
        check(function, X, limit, jitted=jitted)


def test_a_variable_keeps_its_first_type_when_there_is_no_trip():
    def total(x, n):
        result = 0
        for i in range(n):
            result += x[i]
        return result

    jitted = jit(total)
    for dtype, n in [(np.float32, 40), (np.float32, 0), (np.float32, 1), (np.float32, -3), (np.int8, 40)]:
        check(total, X.astype(dtype), n, jitted=jitted)


def test_a_variable_that_no_trip_has_assigned_is_unbound():
    def last_large(x, limit):
        for value in x:
            if value > limit:
                found = value
        return found

    check(last_large, X, 100.0, resumes=True, jitted=check(last_large, X, 5.0))


def test_only_the_loop_is_compiled_where_the_rest_cannot_be():
    def summary(x, *, names=("low", "high")):
        low = high = x[0] * 1
        for value in x:
            low, high = min(low, value), max(high, value)
        return dict(zip(names, (low, high), strict=True))["high"] - x

    assert "the loop at line" in str(check(summary, X).explain(X))


def test_a_loop_returns_from_its_function():
    def find(x):
        for i in range(len(x)):
            if x[i] > 8:
                return x[i:]
        return {}

    check(find, X)
    check(find, -abs(X))


class Filter:
    order = 2

    def __init__(self):
        self.__taps, self.origin, self.options = ramp(8), Point(1.0, 2), {"gain": 0.5}

    def tap(self, k):
        return self.__taps[k] * self.options["gain"]

    def run(self, x):
        out, (offset, step) = np.zeros(len(x)), self.origin
        for i in range(8, len(x)):
            for k in range(0, 8, step):
                out[i] += self.tap(k) * x[i - k] ** self.order + offset * self.origin.y
        return out


def test_what_a_nest_reads_from_objects_is_read_on_each_call():
    jitted, instance = jit(Filter.run), Filter()
    for change in ("pass", "it.order = 3", "it.options['gain'] = 2", "it.origin = Point(0.5, 4)", "it.tap = abs"):
        exec(change, {"it": instance, "Point": Point})
        check(Filter.run, instance, X, jitted=jitted, make=lambda: (instance, X))


MODULUS = 7


def test_a_global_integer_may_change(monkeypatch):
    def residues(n):
        total = 0
        for i in range(n):
            total += i % MODULUS
        return total

    jitted = jit(residues)
    for modulus in (7, 8, -5, 7):
        monkeypatch.setitem(globals(), "MODULUS", modulus)
        check(residues, 1000, jitted=jitted)
