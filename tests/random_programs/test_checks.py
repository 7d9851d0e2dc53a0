"""The comparison passes a decorator that changes nothing, and catches each kind of fault."""

import contextlib
import copy
import io

import numpy as np
import pytest

from tests.random_programs.checks import check
from tests.random_programs.programs import generate

SEEDS = range(60)


def changing_results(change):
    """Returns a faulty way to call a function, which passes each NumPy value of the result through `change`."""

    def visit(value):
        if type(value) is tuple:
            return tuple(map(visit, value))
        return change(value) if isinstance(value, np.ndarray | np.generic) else value

    return lambda function, arguments: visit(function(*arguments))


def call_on_copies(function, arguments):
    return function(*[copy.copy(x) if isinstance(x, np.ndarray) else x for x in arguments])


def call_twice(function, arguments):
    function(*arguments)
    return function(*arguments)


def call_silently(function, arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


def lose_the_line(function, arguments):
    try:
        return function(*arguments)
    except Exception as error:
        raise error.with_traceback(None) from None


FAULTS = {
    "lost writes": call_on_copies,
    "repeated effects": call_twice,
    "lost output": call_silently,
    "lost line": lose_the_line,
    "0-d for a scalar": changing_results(np.asarray),
    "copy for a view": changing_results(lambda x: x.copy(order="K") if x.base is not None else x),
    "C order": changing_results(lambda x: x.copy() if x.base is None and np.isfortran(x) else x),
}


def differing_seeds(call):
    def decorator(function):
        return lambda *arguments: call(function, arguments)

    return (seed for seed in SEEDS if check(generate(seed), decorator).difference)


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(8)


def test_a_decorator_that_changes_nothing_passes():
    assert not list(differing_seeds(lambda function, arguments: function(*arguments)))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_decorator_is_caught(fault):
    assert next(differing_seeds(FAULTS[fault]), None) is not None
