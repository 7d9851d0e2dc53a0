import ml_dtypes
import numpy as np
import pytest

from exprc.ir.graph.interpreter import _rounded_to_odd


@pytest.mark.parametrize(
    ("dtype", "sign", "power"), [("i4", -1, 30), ("i8", 1, 40), ("i8", 1, 60), ("i8", -1, 62), ("u8", 1, 63)]
)
def test_an_integer_beside_a_tie_of_bfloat16_is_rounded_once(dtype, sign, power):
    below, step = 2**power, 2 ** (power - 7)
    tie = below + step // 2
    for number, expected in ((tie - 1, below), (tie, below), (tie + 1, below + step), (tie + step, below + 2 * step)):
        for shape in ((), (2,)):
            rounded = _rounded_to_odd(np.full(shape, sign * number, dtype)).astype(ml_dtypes.bfloat16)
            assert (rounded.astype(np.float64) == float(sign * expected)).all()


@pytest.mark.parametrize(("number", "dtype", "expected"), [(-(2**63), "i8", -(2.0**63)), (2**64 - 1, "u8", 2.0**64)])
def test_the_most_distant_integers_are_rounded_too(number, dtype, expected):
    assert float(_rounded_to_odd(np.array(number, dtype)).astype(ml_dtypes.bfloat16)) == expected
