"""A complex matrix product is right in each of the forms that its sizes choose."""

import numpy as np
import pytest

from exprc import dsl
from tests.helpers import assert_equal, value, whole
from tests.stacks import sweep

SHAPES = {
    "four products": ((17, 9), (9, 18)),
    "few columns": ((2, 20, 9), (9, 3)),
    "few rows": ((3, 9), (2, 9, 20)),
    "shallow": ((5, 2, 3), (3, 40)),
    "small result": ((2, 4, 9), (9, 3)),
    "one column": ((4, 9), (9, 1)),
    "one row": ((1, 9), (2, 9, 4)),
    "no depth": ((3, 0), (0, 2)),
    "no columns": ((3, 2), (2, 0)),
}


@pytest.mark.parametrize("name", ["four products", *(pytest.param(name, marks=sweep) for name in [*SHAPES][1:])])
def test_each_form_is_exact_on_whole_numbers(engine, name):
    left, right = (whole(*shape) + 1j * whole(*shape, seed=1) for shape in SHAPES[name])
    assert left.dtype == np.complex64
    assert_equal(value(engine, dsl.leaf(left) @ right), left @ right)
