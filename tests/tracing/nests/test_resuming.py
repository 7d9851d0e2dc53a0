"""Where a serial kernel cannot do what Python would, Python carries on from that very statement."""

import math
import traceback

import numpy as np
import pytest

import exprc
from tests.stacks import sweep
from tests.tracing.nests.checks import check, ramp

X = ramp(40)


def runs_off_the_end(x, y):
    for i in range(len(x)):
        y[i] += 1
        x[i] = x[i + 3]


def swaps_with_a_bad_index(x, order):
    for i, j in enumerate(order):
        x[i], x[j] = x[j], x[i] + 1


def factorials(n):
    product, marks = 1, 0
    for outer in range(3):
        for k in range(1, n):
            if k % 7 == 0:
                continue
            product *= k
            marks += 1
            if marks == 70:
                break
        else:
            marks += 1000 * outer
        while product % 2 == 0:
            product //= 2
    return product, marks, outer


def counted_square(counts, value):
    counts[0] += 1
    value *= value
    counts[1] += 1
    return value


def overflows_inside_a_helper(counts, n):
    def grown(value):
        return counted_square(counts, value) + offset

    total, offset = 2, 1
    for _ in range(n):
        if (total := grown(total)) < 0:
            break
    return total


def overflows_after_a_helper(counts):
    total = 1
    while counts[0] < 100:
        total += counted_square(counts, 3) * total
    return total


def reads_what_a_helper_then_changes(counts):
    total = 1
    while counts[0] < 100:
        total = int(counts[1] + 2) * total + counted_square(counts, total % 5 << 30) + int(counts[0])
    return total


def raises_its_own(x):
    for i, value in enumerate(x):
        x[i] = 0
        if value == 9:
            message = f"{value} at {i}"
            raise ValueError(message)


def divides(x):
    for i in range(len(x)):
        x[i] = 1 / float(x[i])


def takes_roots(x):
    for i in range(len(x)):
        x[i] = math.sqrt(x[i] + 8) + math.log(x[i] + 20)


def stores_too_much(x):
    small = x.astype(np.int8)
    for i in range(len(x)):
        x[i] = small[i] = i * i


def gets_a_complex_root(x):
    total = 0.0
    for value in x:
        total += float(value) ** 0.5
    return total


def adds_rows_that_differ(x):
    for i in range(2, len(x)):
        x[:i] += x[i : 2 * i]


def gathers_out_of_range(x, picks):
    for i in range(len(x)):
        x[i] = x[picks[i : i + 5]].sum()


def solves_a_singular_system(x):
    for i in range(len(x)):
        x[i] = np.linalg.solve(np.array([[x[i] - 9, 0.0], [0.0, 1.0]]), x[:2])[1]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (runs_off_the_end, [X, X + 1]),
        (swaps_with_a_bad_index, [X, np.arange(40) * 3 - 20]),
        (factorials, [40]),
        (overflows_inside_a_helper, [np.zeros(2), 12]),
        (overflows_after_a_helper, [np.zeros(2)]),
        (reads_what_a_helper_then_changes, [np.zeros(2)]),
        (raises_its_own, [X]),
        (divides, [X]),
        pytest.param(takes_roots, [X], marks=sweep),
        pytest.param(stores_too_much, [X], marks=sweep),
        pytest.param(gets_a_complex_root, [X], marks=sweep),
        pytest.param(adds_rows_that_differ, [X], marks=sweep),
        pytest.param(gathers_out_of_range, [X, np.arange(40) * 2 - 30], marks=sweep),
        pytest.param(solves_a_singular_system, [X], marks=sweep),
    ],
)
def test_python_carries_on_with_the_writes_so_far(function, arguments):
    check(function, *arguments, resumes=True, tolerance=1e-15 if function is gets_a_complex_root else 0)


def test_arrays_are_the_same_objects_after_python_has_taken_over():
    def grow(x, n):
        row, made = x[::2], np.ones(3)
        alias, total = made, 1
        for _ in range(n):
            total *= 1000
            alias += 1
            row[0] += 1
        return x, row, made, alias

    jitted, x = check(grow, X, 300, resumes=True), X.copy()
    same, row, made, alias = jitted(x, 300)
    assert same is x and made is alias and row.base is x


def test_a_handler_finds_the_variables_as_the_error_left_them():
    def count_until_error(x):
        done, total = 0, 0.0
        try:
            while True:
                total += x[done]
                done += 1
        except IndexError:
            return done, total

    check(count_until_error, X, resumes=True, level="rerun")


def test_an_error_has_exprcs_code_and_the_users_frames():
    def element(x, i):
        return x[2 * i]

    def total(x):
        result = 0
        for i in range(len(x)):
            result += element(x, i)

    jitted = exprc.jit(total)
    for _ in range(2):
        with pytest.raises(IndexError) as caught:
            jitted(X)
        assert caught.value.code == "index-out-of-range"
        assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["total", "element"]


def test_a_read_only_array_is_not_written():
    def clear(x):
        for i in range(len(x)):
            x[i] = 0

    jitted, frozen = check(clear, X), X.copy()
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jitted(frozen)
    np.testing.assert_array_equal(frozen, X)
