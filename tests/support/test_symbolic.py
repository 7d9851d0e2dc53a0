"""Code that has run on sizes gives, for all values that pass its guards, what it would give for those values."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from exprc.support.sizes import ceil_div, size_class
from exprc.support.symbolic import Scope, SizeHashed, computed

FUNCTIONS = [
    lambda a, b: (a * 1 + 0, 0 * b, a - a, 3 - a, a // 1, 1 // (b * b + 1), a % 1, -a, abs(b)),
    lambda a, b: (max(a, 4) * min(a, b), a > 2.5, a != 7, b == a),
    lambda a, b: (ceil_div(a, b), divmod(17, b)) if b else (),
    lambda a, b: (size_class(100 * abs(a) + 1), math.ceil(a / 3), computed(float, b) / 2),
    lambda a, b: (len(range(a)), b + 1),
    lambda a, b: (f"{a}", repr(b)),
    lambda a, b: (int(np.zeros(3).sum() + np.int64(2) * a), 2 ** abs(b)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_recorded_function_is_right_wherever_its_guards_hold(function):
    values = [*itertools.product(range(-3, 10), repeat=2)]
    for example in values[::7]:
        scope = Scope()
        recorded = scope.function(function(*map(scope.symbol, example)), is_guarded=True)
        assert recorded(*example) == function(*example)
        for other in values:
            assert recorded(*other) in (None, function(*other))


def test_arithmetic_needs_no_guard_and_a_comparison_only_its_own():
    scope = Scope()
    n = scope.symbol(10)
    recorded = scope.function((ceil_div(n, 4), min(n, 100)), is_guarded=True)
    assert [recorded(x) for x in (-5, 100, 101)] == [(-1, -5), (25, 100), None]


def test_a_swallowed_hash_shows_in_the_scope():
    scope = Scope()
    with contextlib.suppress(SizeHashed):
        assert scope.symbol(3) in {3}
    assert scope.open_hashes == 1
