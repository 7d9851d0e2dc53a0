import numpy as np
import pytest

from bench.check import Reference, WrongResultError
from bench.operations import Case

CASE = Case("multiply_add", {"size": 33})


def right_result() -> np.ndarray:
    a, b, c = CASE.make_inputs()
    return a * b + c


def test_float32_rounding_is_accepted() -> None:
    Reference(CASE).check([right_result()])


@pytest.mark.parametrize("error", [1e-3, np.nan, np.inf])
def test_one_wrong_element_is_rejected(error: float) -> None:
    result = right_result()
    result[-1] += error
    with pytest.raises(WrongResultError, match=r"1 of 33 places; at \(32,\)"):
        Reference(CASE).check([result])


def test_another_dtype_or_shape_is_rejected() -> None:
    for result in (right_result().astype(np.float64), right_result()[None]):
        with pytest.raises(WrongResultError, match=r"not float32 \(33,\)"):
            Reference(CASE).check([result])


def test_an_update_that_skips_the_weights_is_rejected() -> None:
    case = Case("adamw", {"size": 33})
    reference = Reference(case)
    _, mean, square = (array.astype(np.float32) for array in reference.expected)
    with pytest.raises(WrongResultError, match="result 0 is wrong"):
        reference.check([case.make_inputs()[0], mean, square])
