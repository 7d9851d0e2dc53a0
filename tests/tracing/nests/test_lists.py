"""Lists, deques and heaps in a serial kernel are Python's."""

import heapq
from collections import deque

import numpy as np
import psutil
import pytest

from exprc import jit
from tests.stacks import sweep
from tests.tracing.nests.checks import check, ramp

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
