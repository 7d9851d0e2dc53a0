"""The functions of CPython and NumPy that a serial kernel has its own loops for."""

import bisect
import heapq
import itertools

import numpy as np
import pytest

from exprc import jit
from tests.tracing.nests.checks import assert_same_as_python, check, ramp

X = ramp(60)


def sorts(x):
    found = []
    for i in range(len(x)):
        found.append((x[i], i % 3))
    found.sort(key=lambda pair: pair[0], reverse=True)
    return found, sorted(list(a * b for a, b in found)), min(range(len(x)), key=lambda i: abs(x[i] - 2))  # noqa: C400, C414


def searches(x):
    ordered, total = sorted(x), 0
    for value in x:
        total += bisect.bisect_left(ordered, value) * bisect.bisect(ordered, value) + max(x, key=abs)
    return total


def combines(x):
    total = 0.0
    for i, j in itertools.combinations(range(1, len(x), 2), 2):
        total = total / 2 + x[i] - j
    for i, j, sign in itertools.product(range(7), range(2, 9), (-1, 1)):
        total = total / 2 + sign * x[i] * j
    for index in np.ndindex(3, 4, 5):
        total = total / 2 + x[index[0] * index[2] + index[1]]
    return total


@pytest.mark.parametrize("function", [sorts, pytest.param(searches, marks=pytest.mark.sweep), combines])
def test_built_in_functions_give_pythons_results(function):
    check(function, X)


def test_python_sorts_a_list_with_a_nan():
    check(sorts, np.where(X == 3, np.nan, X), resumes=True)


def test_a_key_with_an_effect_is_called_once_for_each_item():
    def noisy(x, calls):
        def key(i):
            calls[0] += 1
            return i**40

        return [max(range(int(n) % 5 + 1), key=key) for n in x]

    assert_same_as_python(noisy, lambda: (X[:6], np.zeros(1)))


def test_a_built_in_key_with_an_effect_is_not_called_again_when_python_takes_over():
    def merges(x):
        heaps, total = [[5, 6] * 300, [1, 2] * 300], 1
        for value in x:
            total = len(min(heaps, key=heapq.heappop)) + total * 3 + int(value)
        return total

    assert_same_as_python(merges, lambda: (np.arange(400),))


def test_python_resumes_in_the_middle_of_a_product():
    def overflows(n):
        total = 1
        for i, j in np.ndindex(n, n):
            for a, b in itertools.combinations(range(3), 2):
                total = total * 3 + i - j + a * b
        return total

    check(overflows, 20, resumes=True)


def orders(x):
    return [np.sort(x[: i % 41 + 1])[i % 2 - 1] + np.median(x[i // 2 : i]) for i in range(1, len(x))]


def selects(x):
    total = 0
    for i in range(len(x)):
        (places,) = np.nonzero(x[:i] > 0)
        total += places.sum() + len(np.where(x < i)[0]) + x[x > x[i]].sum() + np.flatnonzero(x)[i % 4]
    return total


def moves(x):
    out, edges = np.zeros((len(x), 6)), np.arange(-9.0, 9.0, 2.0) // 4
    for i in range(len(x) - 6):
        out[i] = np.roll(x[i : i + 6], i - 20).cumsum() + x[i : i + 4].var()
        out[i, :3] += np.cross(x[i : i + 3], x[i + 3 : i + 6]) @ np.eye(3)
        out[i, 4] += np.searchsorted(edges, x[i] / 2) + 10 * edges.searchsorted(x[i], side="right")
    return out


def joins(x):
    grown, grid = np.zeros(0, np.int32), x[:30].reshape(5, 6)
    for i in range(len(x)):
        grown = np.hstack([np.append(grown, i), 7])
        grid = np.roll(np.concatenate([grid[:, i % 7 :], grid[:, : i % 7] + 1], axis=-1), i - 9, 0)
        grid[:2] = np.vstack([np.concatenate(([i], grid[0, 1:])), grid[:4].var(0) > grid[:, :4].std(1)[0]])
    rows, columns = np.meshgrid(np.linspace(-1, x[0] / 7, len(x)), np.linspace(0.1, 2, 7, endpoint=False))
    return grown, grid, rows, columns, np.meshgrid(x, x[:3], grown, indexing="ij")


@pytest.mark.parametrize("function", [orders, selects, moves, joins])
def test_functions_of_vectors_give_numpys_results(function):
    steps = {step.name for step in check(function, X).explain(X).host_steps}
    assert steps <= {"np.sort", "np.median", "np.arange"}


@pytest.mark.sweep
@pytest.mark.parametrize("x", [np.where(X == 3, np.nan, X), X.astype(np.float32), X.astype(np.int32)])
def test_sorts_and_medians_of_other_numbers(x):
    check(orders, x)


def test_a_host_step_may_give_several_results():
    def turns(a):
        for i in range(40):
            q, r = np.linalg.qr(a)
            row, column = np.unravel_index(i % 9, (3, 3))
            a[row, column] = q[0, 0] + r[1, 2] + i
        return a

    check(turns, ramp(3, 3))


def powers(moduli):
    results = []
    for modulus in moduli:
        m = int(modulus)
        results.append((pow(m // 3 - 5, 1234567, m), (m - 1) * -(m // 7) % m, (m // 2) * (m - 2) % m))
    return results


def test_products_modulo_a_number_may_pass_64_bits():
    moduli = np.random.default_rng(0).integers(1, 2 ** np.arange(1, 63).repeat(8))
    check(powers, np.array([*moduli, 1, 2**63 - 1, 2**63 - 25]))
    check(powers, np.array([*moduli, -(2**40), 0]), resumes=True)


def reports(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        if i % 25 == 0:
            print(f"{i:>{4}}: {total!r} {total:.2f}", x[:2], "%d%%" % i, "{}".format([i]), sep="|")  # noqa: UP031, UP032
    return total


def test_a_loop_prints_what_python_would(capsys):
    reports(X)
    expected, jitted = capsys.readouterr().out, jit(reports, fullgraph=True)
    assert [step.name for step in jitted.explain(X).host_steps] == ["print"]
    assert [jitted(X), jitted(X), capsys.readouterr().out] == [X.sum(), X.sum(), 2 * expected]
