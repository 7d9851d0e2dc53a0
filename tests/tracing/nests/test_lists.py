"""Lists, deques and heaps in a serial kernel are Python's."""

import contextlib
import heapq
from collections import deque

import numpy as np
import psutil
import pytest

from exprc import CpuEngine, jit
from tests.helpers import python_runs
from tests.stacks import sweep
from tests.tracing.nests.checks import assert_same_as_python, check, ramp

X = ramp(40)


def collects(x):
    peaks, mixed = [], [None]
    for i in range(1, len(x) - 1):
        if x[i - 1] < x[i] > x[i + 1]:
            peaks.append(i)
            mixed.append((i, x[i] > 3) if x[i] < 8 else x[i] * 1j)
    return np.array(peaks), peaks[::-2], mixed, len(peaks) in peaks


def fills_a_table(x):
    table = [[0] * (len(x) + 1) for _ in range(8)]
    for i in range(1, 8):
        for j, value in enumerate(x, 1):
            table[i][j] = max(table[i - 1][j], table[i][j - 1], table[i - 1][j - 1] + value)
    return table


def shares_rows(x):
    row = [0.0, 1.0]
    table, alias = [row] * 3 + [[2.0]], row
    for i, value in enumerate(x):
        table[i % 3][i % 2] += value
        alias += [1.0] if i == 7 else []
    return table, row


def swaps_rows(x):
    previous = list(range(len(x) + 1))
    for a in x[::-1]:
        current = [previous[0] + 1]
        for j, b in enumerate(x):
            current.append(min(previous[j] + int(a != b), previous[j + 1] + 1, current[-1] + 1))
        previous = current
    return previous[-1], sum(previous), previous.index(min(previous))


def grows_while_it_is_gone_through(x):
    queue, total = [1], 0
    for node in queue:
        total += x[node]
        if node < 19:
            queue.extend((2 * node, 2 * node + 1))
    return total, queue


def searches_breadth_first(x):
    queue, stack = deque([(0, 0)]), []
    while queue and len(stack) < 50:
        node, depth = queue.popleft()
        stack.append(depth)
        for step in (3, 7):
            if node + step < len(x) and x[node + step] != 0:
                queue.append((node + step, depth + 1))
    return stack.pop() + stack.pop(0) * stack.pop(3), stack, queue


def keeps_a_heap(x):
    heap, order = [(value, -i) for i, value in enumerate(x[:9])], []
    heapq.heapify(heap)
    for i, value in enumerate(x):
        heapq.heappush(heap, (value, i))
        if i % 3 == 0:
            order.append(heapq.heappop(heap)[1])
    return heap, order


def edits(x):
    items = [1, 2, 3]
    for i, value in enumerate(x):
        items.insert(int(value), i)
        if i % 4 == 0 and i // 2 in items:
            items.remove(i // 2)
            items.reverse()
        items[0], items[-1] = items[-1], items[0] + items.count(3)
    other = items.copy()
    items.clear()
    return [v for v in reversed(other) if v % 2], items


def records_arrays(x):
    state, history = x[:3], []
    for value in x:
        state = state * 0.5 + value
        history.append(state)
        state[0] += history[0][1]
    return np.array(history), history[-1] is None


@pytest.mark.parametrize(
    "function",
    [
        *(collects, fills_a_table, keeps_a_heap),
        *[
            pytest.param(function, marks=sweep)
            for function in (
                shares_rows,
                swaps_rows,
                grows_while_it_is_gone_through,
                searches_breadth_first,
                edits,
                records_arrays,
            )
        ],
    ],
)
def test_lists_are_pythons(function):
    check(function, X)


def pops_too_often(x):
    stack = list(x)
    for i in range(len(x)):
        x[i] = stack.pop() + stack.pop()


def overflows_with_lists(x):
    row = [1]
    table = [row, row]
    for _ in row:
        row.append(row[-1] * 1000 + 1) if len(row) < len(x) else None
    return table, table[0][-1] == table[1][-1] == row[-1]


@pytest.mark.parametrize("function", [pops_too_often, overflows_with_lists])
def test_python_carries_on_with_the_lists_so_far(function):
    check(function, X, resumes=True)


def test_a_list_from_outside_is_read_on_each_call():
    def weigh(neighbours, weights):
        total = 0
        for node in range(len(neighbours)):
            for other, cost in neighbours[node]:
                total += weights[other] * cost
        return total

    jitted, graph = jit(weigh), [[(j, 0.5 * i) for j in range(i % 5)] for i in range(30)]
    for weights in ([1.5, 2.0, 3.0, 4.0], [1, 2.5, 3, 4, 5], [True, False, True, True]):
        check(weigh, graph, weights, jitted=jitted)
    check(weigh, graph, [1.5], jitted=jitted, resumes=True)


def test_appends_to_a_list_from_outside_are_made_in_order():
    def log_all(x, log):
        for i in range(len(x)):
            log.append((i, x[i : i + 2]))
            x[i] = x[2 * i]

    check(log_all, X, ["start"], resumes=True)


def test_a_list_from_outside_that_is_changed_is_left_to_python():
    def bump(items, log):
        for i in range(100):
            log.append(items[i])
            items[i] += len(items)

    for shares in (False, True):
        ours, theirs = list(range(100)), list(range(100))
        jit(bump)(ours, ours if shares else []), bump(theirs, theirs if shares else [])
        assert ours == theirs


def test_lists_that_a_loop_drops_are_freed():
    @jit(fullgraph=True)
    def churn(trips):
        kept = [[0] * 100]
        for i in range(trips):
            kept = [[i] * 100, kept[0]]
        return kept[0][5] + kept[1][99]

    churn(1000)
    before = psutil.Process().memory_info().rss
    assert churn(1_000_000) == 1_999_997
    assert psutil.Process().memory_info().rss - before < 50 << 20


def test_the_arrays_in_lists_that_a_loop_drops_are_freed():
    def stages(y, trips):
        for _ in range(trips):
            slopes = [y * 0.001 + stage for stage in range(4)]
            for j in range(0, len(y), 2):
                y[j] = slopes[j % 4][j]

    engine = CpuEngine()
    jitted = jit(stages, engine=engine, fullgraph=True)
    jitted(np.ones(1000), 1000)
    assert [kernel.form for kernel in jitted.explain(np.ones(1000), 1000).kernels] == ["serial"]
    assert 4 * 8000 <= engine.pool_stats().peak_bytes < 100 * 8000


def test_a_position_may_be_a_narrow_integer():
    def moves(places):
        items = list(range(300))
        for place in places:
            items.insert(place, items.pop(place) + 1)
        return items

    check(moves, np.array([3, -2, 127, -128] * 50, np.int8))


def test_only_a_list_is_a_heap():
    def orders(x):
        for i in range(len(x)):
            x[i] = -x[i]
        heapq.heapify(x)

    assert_same_as_python(orders, lambda: (ramp(400),))


# In the functions below, `with` keeps the whole from being one kernel, so their loops get the lists from the tracer.


def fills_a_table(x):
    with contextlib.suppress(KeyError):
        table, log = [[0] * len(x) for _ in range(4)], []
    first = table[0]
    for i in range(1, len(x)):
        for row in range(4):
            table[row][i] = table[row - 1][i - 1] + x[i]
    for i in range(3000):
        log.append([i, i])
        table.append(table.pop(0))
    for i in range(len(log)):
        log[i][0] += table[i % 4][-1]
    return table, log[::100], first


def test_loops_change_the_lists_that_the_call_has_made():
    jitted = jit(fills_a_table)
    for _ in range(3):
        with python_runs() as runs:
            table, log, first = jitted(X)
        assert (table, log, first) == fills_a_table(X)
        assert first is table[0]
        assert runs == ["traced"]


def has_one_row_twice(x):
    with contextlib.suppress(KeyError):
        table = [[0] * len(x)] * 3
    for i in range(len(x)):
        for row in range(3):
            table[row][i] += x[i]
    return table


def has_two_names(x):
    with contextlib.suppress(KeyError):
        items = same = [0] * len(x)
    for i in range(len(x)):
        items[i] = same[i - 1] + x[i]
    return items


def fails_midway(x):
    with contextlib.suppress(KeyError):
        items = [0] * 20
    try:
        for i in range(len(x)):
            items[i] = x[i]
    except IndexError:
        return items


@pytest.mark.parametrize("function", [has_one_row_twice, has_two_names, fails_midway])
def test_a_changed_copy_never_shows(function):
    assert_same_as_python(function, lambda: (X,))


def test_the_length_of_a_list_is_read_after_a_loop_has_appended_to_it():
    def log_and_count(x, log):
        with contextlib.suppress(KeyError):
            x = x + 1
        for i in range(len(x)):
            if x[i] > 0:
                log.append(i)
        return len(log)

    jitted, ours, theirs = jit(log_and_count), [], []
    jitted.explain(X, ours)
    for x in (X, X, -X, X):
        assert (jitted(x, ours), ours) == (log_and_count(x, theirs), theirs)
        ours.clear(), theirs.clear()
