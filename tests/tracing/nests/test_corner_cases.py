"""Rare ways to write a loop give Python's results, whether or not they compile."""

import numpy as np
import pytest

from exprc import jit
from exprc.tracing.values.introspection import name_of
from tests.tracing.nests.checks import assert_same_as_python, check, ramp

X = np.arange(40.0)


def counted(counts, value):
    counts[0] += 1
    return value


def assigns_inside_a_call(x):
    n, m = 0, 3
    for _ in range(30):
        m = counted(x, n := n + 1) + m * 1000003
    return n, m


def assigns_inside_a_generator(x):
    found, total = -1, 0
    for i in range(30):
        if any((found := value) > i for value in x):
            total += found
    return total, found


def deletes_a_variable(x):
    t, _ = 1, object()  # The object keeps the function as a whole from compiling.
    for i in range(30):
        t = x[i]
        del t
    return t  # noqa: F821


def unpacks_what_it_has_just_stored(x):
    for i in range(30):
        x[0], (s, t) = i + 5, x[:2]
    return s, t


def refills_the_list_that_it_goes_through(x):
    items, n, seen = [1, 2, 3, 4], 2**62, []
    for item in items:
        seen.append(item)
        if item == 4:
            items.clear()
            n *= 4
            items += [5, 6, 7, 8, 9, 10]
        for i in range(30):
            x[i] += 1
    return seen, n


def may_continue_an_outer_loop(x, skips=False):
    for _ in range(2):
        n, _ = 2**62, object()
        for i in range(30):
            x[i] += 1
            n *= 2
        else:
            if skips:
                continue
    return n


def calls_a_closure_as_it_raises(x):
    n, _ = 0, object()

    def count():
        return n

    for i in range(30):
        n += 1
        if x[i] > 20:
            raise ValueError(count())


def sorts_in_reverse_by_numpys_bool(x):
    for i in range(30):
        x[i] = sorted([i, 3, 20], reverse=x[i] > 9)[0]


def leaves_one_array_in_two_variables(x):
    for _ in range(300):
        u = v = x[:9] * 2
    return u, v, np.zeros(1 << 17) + 1  # This is too large for the whole function to be one kernel.


@pytest.mark.parametrize(
    "function",
    [
        leaves_one_array_in_two_variables,
        sorts_in_reverse_by_numpys_bool,
        assigns_inside_a_call,
        assigns_inside_a_generator,
        deletes_a_variable,
        unpacks_what_it_has_just_stored,
        refills_the_list_that_it_goes_through,
        may_continue_an_outer_loop,
        calls_a_closure_as_it_raises,
    ],
)
def test_it_does_what_python_does(function):
    assert_same_as_python(function, lambda: [X.copy()])


def test_an_array_that_overlaps_itself_is_updated_as_in_numpy():
    def add(x, y):
        for i in range(30):
            y += x[i]

    assert_same_as_python(add, lambda: [X, np.lib.stride_tricks.as_strided(np.zeros(1), (40,), (0,))])


@pytest.mark.filterwarnings("error")
def test_a_call_of_object_is_named_without_asking_numpy_for_its_old_alias():
    assert name_of(object) == "object"


TOTALS, LOG = np.zeros(40), []


def overflows_and_writes_to_a_global(x):
    n, _ = 2**62, object()
    for i in range(30):
        n *= 2
        TOTALS[i] += 1


def writes_as_it_raises(x):
    object()
    for i in range(30):
        if x[i] > 20:
            x[0] = 77
            raise ValueError


def appends_to_a_global(x):
    object()
    for i in range(30):
        LOG.append(x[i])


@pytest.mark.parametrize("function", [overflows_and_writes_to_a_global, writes_as_it_raises, appends_to_a_global])
def test_explain_changes_nothing(function):
    report = jit(function).explain(x := X.copy())
    assert [kernel.form for kernel in report.kernels] == ["serial"]
    assert (x.tolist(), TOTALS.any(), LOG) == (X.tolist(), False, [])


def test_a_view_is_one_object_under_two_names():
    def follows(x):
        last = earlier = same = x[:5]
        for i in range(100):
            earlier, last = last, x[:5]
            same = last if x[i % 7] < 99 else earlier
        return earlier, last, same

    x = ramp(9)
    earlier, last, same = check(follows, x)(x)
    assert (earlier is last, same is last) == (False, True)


def test_a_division_by_a_large_power_of_two_stays_in_the_kernel():
    def fractions(x):
        for i in range(len(x)):
            x[i] = i / 2**60

    check(fractions, ramp(100))
