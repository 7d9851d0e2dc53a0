"""float16, bfloat16 and float8 as storage. Expected values are float32 NumPy, rounded by `ml_dtypes`."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from tests.helpers import assert_close, floats, softmax, value, whole

F16, BF16, F8 = (np.dtype(x) for x in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn))
narrow = pytest.mark.parametrize("dtype", [F16, BF16, F8], ids=str)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def rounded(x, dtype):
    return (np.clip(x, -448, 448) if dtype == F8 else x).astype(dtype)


def assert_bits(actual, expected):
    """Any NaN is as good as another."""
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    is_nan, bits = np.isnan(expected.astype(np.float32)), f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


def every_pattern(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def ties(dtype):
    """The finite numbers from zero up, and what lies halfway between neighbours, in float64."""
    numbers = every_pattern(dtype)[: 256**dtype.itemsize // 2]
    numbers = numbers[np.isfinite(numbers.astype(np.float32))]
    return numbers, (numbers[:-1].astype(np.float64) + numbers[1:].astype(np.float64)) / 2


@narrow
def test_every_pattern_widens_and_comes_back(target_engine, dtype):
    for patterns in (every_pattern(dtype), every_pattern(dtype)[1:]):  # in whole vectors, and not
        assert_bits(value(target_engine, dsl.leaf(patterns).astype(np.float32)), patterns.astype(np.float32))
        assert_bits(value(target_engine, dsl.leaf(patterns.astype(np.float32)).astype(dtype)), patterns)


@narrow
def test_every_tie_and_its_neighbours_round_to_nearest_even(target_engine, dtype):
    middle = ties(dtype)[1].astype(np.float32)
    beyond = np.array([464, 465, 500, 65519, 65520, 3.3961e38, 3.3962e38, np.inf, np.nan], np.float32)
    x = np.concatenate([middle, np.nextafter(middle, np.inf), np.nextafter(middle, 0), beyond])
    x = np.concatenate([x, -x])
    assert_bits(value(target_engine, dsl.leaf(x).astype(dtype)), rounded(x, dtype))


@narrow
def test_float64_is_rounded_once(target_engine, dtype):
    numbers, middle = ties(dtype)
    normal = middle > (2e-38 if isinstance(target_engine, exprc.GpuEngine) else 0)
    for direction, expected in ((np.inf, numbers[1:]), (0, numbers[:-1])):
        actual = value(target_engine, dsl.leaf(np.nextafter(middle, direction)).astype(dtype))
        assert_bits(actual[normal], expected[normal])


def test_float8_saturates(engine):
    assert value(engine, dsl.leaf(np.float32([500, -np.inf])).astype(F8)).tolist() == [448, -448]
    assert engine.get_index(engine.create_tensor(2, dtype="float8_e4m3fn", init=exprc.InitSpec.constant(1e9)), 1) == 448


FORMS = {
    "map": lambda a, b: a * b + 1,
    "strided map": lambda a, b: a.T[::2] - b[1::2],
    "rows": lambda a, b: (a * b).sum(1),
    "columns": lambda a, b: a - (a + b).max(0),
    "product": lambda a, b: a @ b,
    "transposed product": lambda a, b: a.T @ b.T + a,
    "vector product": lambda a, b: a @ b[0],
    "gather": lambda a, b: a[np.array([3, 0, 3])] * b[:3],
    "concat": lambda a, b: np.concatenate([a, b], 1),
}


@narrow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_and_writes_it(engine, dtype, form):
    a, b = whole(38, 38, seed=1), whole(38, 38, seed=2)
    assert_bits(
        value(engine, FORMS[form](*(dsl.leaf(x.astype(dtype)) for x in (a, b))) + 0.0),
        rounded(FORMS[form](a, b) + 0.0, dtype),
    )


@narrow
def test_a_scatter_sums_in_float32(engine, dtype):
    rows, steps = np.array([1, 1, 0, 1, 1, 1]), np.full((6, 3), 0.375, dtype)
    start = np.full((3, 3), {F16: 1024, BF16: 128, F8: 8}[dtype], np.float32)
    actual = value(engine, dsl.scatter_add(start.astype(dtype), rows, steps))
    assert_bits(actual, rounded(start + np.float32([[1], [5], [0]]) * 0.375, dtype))


def test_they_mix_in_one_kernel(engine):
    a, b, c = (floats(9, 33, seed=seed).astype(dtype) for seed, dtype in enumerate((F16, BF16, F8)))
    expr = dsl.leaf(a) * b + c
    assert len(dsl.explain(engine, expr).kernels) == 1
    assert_bits(value(engine, expr), a.astype("f") * b.astype("f") + c.astype("f"))
    assert_close(
        value(engine, dsl.leaf(c) @ b.T, dtype=np.float32), rounded(c.astype("f") @ b.astype("f").T, np.float32), 1e-4
    )


def test_promotion():
    def promoted(first, second):
        operands = [dsl.zeros(1, x) if isinstance(x, np.dtype) else x for x in (first, second)]
        assert (operands[0] + operands[1]).dtype == dsl.select(True, *operands).dtype
        return (operands[0] + operands[1]).dtype

    assert [promoted(*pair) for pair in itertools.combinations((F16, BF16, F8), 2)] == [np.float32, F16, BF16]
    for dtype in (BF16, F8):
        others = [2, 0.5, dtype, *map(np.dtype, ("bool", "int16", "int32", "float32", "float64"))]
        assert [promoted(dtype, x) for x in others] == [*[dtype] * 4, "float32", "float64", "float32", "float64"]
        assert dsl.exp(dsl.zeros(1, dtype)).dtype == dsl.zeros(2, dtype).mean().dtype == dtype


@narrow
def test_jit_layers_and_primitives_take_it(engine, dtype):
    x = whole(5, 8).astype(dtype)

    @exprc.jit(engine=engine)
    def halve(x):
        x *= 0.5
        return softmax(x)

    assert halve(x).dtype == dtype
    assert_bits(x, (whole(5, 8) / 2).astype(dtype))
    layer = nn.Linear(8, 4, dtype=dtype, engine=engine)
    layer.load_state_dict({"weight": whole(4, 8), "bias": whole(4).astype(dtype)})
    assert_bits(value(engine, layer(x)), rounded(whole(5, 8) / 2 @ whole(4, 8).T + whole(4), dtype))
    draws = value(engine, dsl.uniform(4000, 1, dtype=dtype)).astype(np.float32)
    assert draws.min() >= 0 and draws.max() < 1 and abs(draws.mean() - 0.5) < 0.05


@narrow
def test_a_python_number_is_compared_as_it_would_be_stored(engine, dtype):
    x = dsl.leaf(np.array([0.1, 448], dtype))
    tests = dsl.compute(engine, (x == 0.1, x >= 0.1, 0.1 < x, x < 1000, x < np.inf))  # noqa: SIM300
    assert [np.asarray(test).tolist() for test in tests] == [
        [True, False],
        [True, True],
        [False, True],
        *[[True, True]] * 2,
    ]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integers_round_to_bfloat16_once(engine, dtype):
    info = np.iinfo(dtype)
    steps = [2 ** (top - 7) for top in range(9, info.bits - (info.kind == "i"))]
    numbers = [128 * step + step // 2 + nudge for step in steps for nudge in (-1, 0, 1)]
    expected = [128 * step + step * (nudge > 0) for step in steps for nudge in (-1, 0, 1)]
    for sign in (1, -1) if info.kind == "i" else (1,):
        cast = dsl.leaf(np.array([sign * number for number in numbers], dtype)).astype(BF16)
        assert_bits(
            value(engine, cast), np.array([float(sign * number) for number in expected], np.float32).astype(BF16)
        )
