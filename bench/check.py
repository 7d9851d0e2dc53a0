"""Compares a contender's float32 results with the formula in float64."""

import math
from collections.abc import Sequence

import numpy as np

from bench.formulas import Formulas
from bench.operations import Case


class WrongResultError(Exception):
    """A result that must not be timed."""


class ExpectedResults:
    def __init__(self, expected: Sequence[np.ndarray], tolerance: float) -> None:
        self.expected = expected
        # Values near zero come from cancellation, so their error is judged against the typical value.
        self._allowed = [tolerance * (np.abs(array) + np.sqrt(np.mean(array * array))) for array in expected]

    def check(self, results: Sequence[np.ndarray]) -> None:
        if len(results) != len(self.expected):
            raise WrongResultError(f"expected {len(self.expected)} results, got {len(results)}")
        for number, (result, expected, allowed) in enumerate(zip(results, self.expected, self._allowed, strict=True)):
            if result.dtype != np.float32 or result.shape != expected.shape:
                raise WrongResultError(
                    f"result {number} is {result.dtype} {result.shape}, not float32 {expected.shape}"
                )
            right = np.abs(result - expected) <= allowed  # false for NaN
            if not right.all():
                index = tuple(map(int, np.unravel_index(np.argmin(right), expected.shape)))
                raise WrongResultError(
                    f"result {number} is wrong in {np.count_nonzero(~right)} of {right.size} places;"
                    f" at {index} it is {result[index]:.7g}, and float64 gives {expected[index]:.7g}"
                )


class Reference(ExpectedResults):
    def __init__(self, case: Case) -> None:
        inputs = [array.astype(np.float64) for array in case.make_inputs()]
        returned = getattr(Formulas(np, _erf, _sigmoid), case.name)(*inputs)
        written = [inputs[index] for index in case.operation.written]
        super().__init__(written or [np.asarray(returned)], case.operation.tolerance)


def _erf(x: np.ndarray) -> np.ndarray:
    try:
        from scipy.special import erf
    except ImportError:  # `layer_bench.py` runs without the peers
        erf = np.vectorize(math.erf, otypes=[np.float64])
    return erf(x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))
