"""A narrow float is rounded to its own type before anything tests it, so a guard against overflow works."""

import ml_dtypes
import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.float16([300, 2, -400, 1e-4, 2048])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.isfinite(x * x),
        lambda x: np.isinf(x * 300),
        lambda x: np.isposinf(x * 300),
        lambda x: np.nan_to_num(x * x, posinf=7),
        lambda x: np.where(np.isfinite(y := x * x), y, 0),
        lambda x: x * x == 0,
        lambda x: x + 1 > x,
        lambda x: (x * x).astype(bool),
        lambda x: np.logical_not(x * x),
        lambda x: (x * x).all(),
        lambda x: np.count_nonzero(x * x),
        lambda x: np.isfinite((abs(x) * 30).sum()),
    ],
)
def test_a_test_of_float16_is_numpys(engine, function):
    assert_agrees(function, X, level="replay", engine=engine, host_steps=[])


def test_a_comparison_of_bfloat16_is_numpys(engine):
    assert_agrees(lambda x: x + x / x > x, np.array([256, 2], ml_dtypes.bfloat16), level="replay", engine=engine)


def test_a_branch_sees_the_overflow(engine):
    def guarded(x):
        return "kept" if np.isfinite(x * x).all() else "skipped", float((x * x).max()), bool(x.min() * 0 + 1e-8)

    assert_agrees(guarded, X, level="rerun", engine=engine, changes=[lambda x: x.fill(3)])


@pytest.mark.parametrize("whole", [lambda y: y.astype(np.uint8), np.floor, np.ceil, np.rint, np.trunc])
def test_a_value_is_rounded_before_it_is_made_whole(engine, whole):
    def brighten(image):  # NumPy takes the root of bytes in float16
        return whole(np.sqrt(image) * 16)

    image = np.arange(256, dtype=np.uint8)
    assert_same(jit(brighten, engine=engine)(image), brighten(image))


@pytest.mark.parametrize(
    "function",
    [
        *(lambda y: y // 1, lambda y: y % 1, lambda y: y // 0.1, lambda y: 100 // y, lambda y: np.fmod(y, 0.1)),
        *(np.modf, np.frexp, lambda y: np.nextafter(y, 0 * y)),
    ],
)
def test_a_value_is_rounded_before_it_is_taken_apart(engine, function):
    x, y = np.random.default_rng(0).uniform(1, 9, (2, 2000)).astype(np.float16)
    np.testing.assert_array_equal(
        jit(lambda x, y: function(x * y), engine=engine, fullgraph=True)(x, y), function(x * y)
    )
