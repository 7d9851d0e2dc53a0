"""The results that array compilers most often get wrong."""

import numpy as np
import pytest

import exprc
from exprc import LimitError, ShapeError, dsl
from exprc.codegen_spirv.schedule import ENOUGH_TILES
from tests.helpers import (
    assert_close,
    assert_equal,
    assert_same,
    floats,
    gelu,
    layer_norm,
    refused,
    softmax,
    value,
    whole,
)
from tests.stacks import slow_on_gpus, slow_on_other_stacks

nan, inf = np.nan, np.inf


def f32(*numbers):
    return np.array(numbers, np.float32)


def test_nan_passes_through_max_and_min(engine):
    a, b = f32(nan, 1), f32(1, nan)
    assert_same(value(engine, dsl.max(a, b)), f32(nan, nan))
    assert_same(value(engine, dsl.min(a, b)), f32(nan, nan))


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 65, 131])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_in_any_lane_passes_through_reductions(engine, length, axis):
    x = floats(length, length)
    np.fill_diagonal(x, nan)
    leaf = dsl.leaf(x)
    largest, smallest, place = dsl.compute(engine, (leaf.max(axis), leaf.min(axis), leaf.argmax(axis)))
    assert np.isnan(largest).all() and np.isnan(smallest).all()
    assert_same(place, np.arange(length))


@pytest.mark.parametrize("place", [0, 70_000, 299_999])
def test_nan_passes_through_a_split_reduction(engine, place):
    x = floats(300_000)
    x[place] = nan
    assert np.isnan(value(engine, dsl.leaf(x).max()))


def test_saturating_functions(engine):
    assert_same(value(engine, gelu(dsl.leaf(f32(-14, 21)))), f32(-0.0, 21))
    assert_same(value(engine, dsl.tanh(f32(100, -100))), f32(1, -1))


def test_powers_of_negative_numbers_and_zero(engine):
    assert_same(value(engine, dsl.leaf(f32(-2, -2, -2, 0)) ** f32(3, 2, 0.5, 0)), f32(-8, 4, nan, 1))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, 2.0])
def test_literal_exponents(engine, exponent):
    x = f32(-2, -0.0, 0, 0.25, 4, inf, -inf, nan)
    with np.errstate(all="ignore"):
        assert_same(value(engine, dsl.leaf(x) ** exponent), x**exponent)


def test_a_value_computed_twice_is_the_same_value(engine):
    assert_same(value(engine, softmax(dsl.leaf(f32(1, 3)) * 1e10)), f32(0, 1))
    rows = floats(40, 70)
    for axis in (0, 1):
        one_hot = (rows == rows.max(axis, keepdims=True)).astype(np.float32)
        assert_same(value(engine, softmax(dsl.leaf(rows) * 1e10, axis)), one_hot)


def test_arithmetic_is_not_contracted_or_folded(engine):
    a, b, c = (floats(1000, seed=seed) for seed in range(3))
    assert_same(value(engine, dsl.leaf(a) * b + c), a * b + c)
    assert_same(value(engine, dsl.leaf(a) / 3), a / 3)
    x = dsl.leaf(f32(nan, inf, -1))
    assert_same(value(engine, x * 0), f32(nan, nan, -0.0))
    assert_same(value(engine, x - x), f32(nan, nan, 0))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10**6,), None), ((10**6, 3), 0), ((10**6, 20), 0), ((20, 10**6), 1), ((1000, 2, 1000), (0, 2))],
)
def test_long_sums_stay_accurate_along_any_axis(engine, shape, axis):
    total = value(engine, dsl.leaf(np.full(shape, 0.1, np.float32)).sum(axis))
    np.testing.assert_allclose(total, 100_000, rtol=1e-6)


@pytest.mark.float64
def test_long_float64_sums_stay_accurate(engine):
    np.testing.assert_allclose(value(engine, dsl.full(10**8, 0.1).sum()), 1e7, rtol=1e-15)


def test_sums_keep_infinities(engine):
    x = np.ones((3, 5000), np.float32)
    x[0, 7], x[1, 7], x[1, 4000], x[2] = inf, inf, -inf, 3e38
    assert_same(value(engine, dsl.leaf(x).sum(1)), f32(inf, nan, inf))
    assert_same(value(engine, dsl.leaf(x.T.copy()).sum(0)), f32(inf, nan, inf))


def test_variance_far_from_zero(engine):
    assert_same(value(engine, dsl.leaf(f32(10000, 10001, 10002)).var()), np.float32(0.6666667))


def test_masked_scores(engine):
    assert_same(value(engine, softmax(dsl.leaf(f32(-inf, 0)))), f32(0, 1))
    for length in (1, 7, 16, 100, 200_000):
        assert np.isnan(value(engine, softmax(dsl.leaf(np.full(length, -inf, np.float32))))).all()


def test_division_is_correctly_rounded(engine):
    assert value(engine, dsl.leaf(f32(1)) / 3).view(np.uint32) == 0x3EAAAAAB


def test_integer_division(engine):
    least = np.iinfo(np.int32).min
    a, b = dsl.leaf(np.array([-7, 7, 5, least], np.int32)), np.array([3, -3, 0, -1], np.int32)
    assert_same(value(engine, a // b), np.array([-3, -3, 0, least], np.int32))
    assert_same(value(engine, a % b), np.array([2, -2, 0, 0], np.int32))


def test_floats_cast_to_integers_saturate(engine):
    x = dsl.leaf(f32(nan, inf, -inf, 3e9, -3e9, -1.9, 1.9))
    least, greatest = -(2**31), 2**31 - 1
    assert_same(value(engine, x.astype(np.int32)), np.array([0, greatest, least, greatest, least, -1, 1], np.int32))


def test_rounding_to_float16(target_engine):
    assert_same(
        value(target_engine, dsl.leaf(f32(2049, 2051, 65520)).astype(np.float16)), np.array([2048, 2052, inf], "e")
    )


def test_float16_is_only_storage(engine):
    x = dsl.leaf(np.full(3, 40000, np.float16))
    assert_same(value(engine, x.mean()), np.float16(40000))
    assert_same(value(engine, (x + x) / 4), np.full(3, 20000, np.float16))
    assert_same(value(engine, (x + x).astype(np.float16) / 4), np.full(3, inf, np.float16))


def test_an_output_may_overlap_an_input(engine):
    x = whole(70, 70)
    expected = x + x.T
    assert dsl.compute_into(engine, dsl.leaf(x) + dsl.leaf(x).T, x) is x
    assert_same(x, expected)
    for source, target in ((np.s_[:-1], np.s_[1:]), (np.s_[1:], np.s_[:-1]), (np.s_[::-1], np.s_[:])):
        x = whole(100_000)
        expected = x.copy()
        expected[target] = x[source] * 2
        dsl.compute_into(engine, dsl.leaf(x[source]) * 2, x[target])
        assert_same(x, expected)


def test_a_plan_for_separate_arrays_is_not_replayed_on_overlapping_ones(engine):
    x, other = whole(1000), np.empty(999, np.float32)
    for out in (other, x[1:], other, x[:-1]):
        expected = x[:-1] * 2
        dsl.compute_into(engine, dsl.leaf(x[:-1]) * 2, out)
        assert_same(out, expected)


def test_two_outputs_may_swap(engine):
    a, b = whole(50, seed=1), whole(50, seed=2)
    old_a, old_b = a.copy(), b.copy()
    dsl.compute_into(engine, (dsl.leaf(b), dsl.leaf(a)), (a, b))
    assert_same(a, old_b)
    assert_same(b, old_a)


def _unaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def _field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


WRITABLE_LAYOUTS = {
    "fortran": np.asfortranarray,
    "negative": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": _unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "field": _field,
}
READ_ONLY_LAYOUTS = {
    "zero-stride": lambda x: np.broadcast_to(x[:1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS | READ_ONLY_LAYOUTS)
def test_any_layout_is_read(engine, layout):
    x = (WRITABLE_LAYOUTS | READ_ONLY_LAYOUTS)[layout](whole(19, 37))
    plain = x.astype(np.float32)
    for _ in range(2):
        assert_equal(value(engine, dsl.leaf(x) * 2 + dsl.leaf(x).sum(0)), plain * 2 + plain.sum(0))


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_any_layout_is_written(engine, layout):
    start = whole(19, 37)
    x = WRITABLE_LAYOUTS[layout](start.copy())
    for _ in range(2):
        dsl.compute_into(engine, dsl.leaf(x) + 1, x)
    assert_same(x.astype(np.float32), start + 2)


@pytest.mark.parametrize("layout", READ_ONLY_LAYOUTS)
def test_a_read_only_output_is_refused(engine, layout):
    x = whole(19, 37)
    dsl.compute_into(engine, dsl.leaf(x) + 1, np.empty_like(x))
    out = READ_ONLY_LAYOUTS[layout](x)
    with refused(ValueError, "read-only-output"):
        dsl.compute_into(engine, dsl.leaf(x) + 1, out)
    assert_same(out[0], x[0])


def test_arrays_without_axes(engine):
    x = np.array(3, np.float32)
    assert_same(value(engine, dsl.leaf(x) * 2 + dsl.leaf(x).sum()), np.array(9, np.float32))
    dsl.compute_into(engine, dsl.leaf(x) + 1, x)
    assert x == 4


def test_empty_axes(engine):
    nothing = dsl.leaf(np.empty((3, 0), np.float32))
    assert_same(value(engine, nothing.sum(1)), np.zeros(3, np.float32))
    assert_same(value(engine, nothing.prod(1)), np.ones(3, np.float32))
    assert_same(value(engine, nothing.mean(1)), np.full(3, nan, np.float32))
    assert_same(value(engine, nothing.max(0)), np.empty(0, np.float32))
    assert_same(value(engine, nothing + 1), np.empty((3, 0), np.float32))
    assert (value(engine, nothing.any()), value(engine, nothing.all())) == (False, True)
    for columns in (1, 40):
        assert_same(value(engine, nothing @ np.empty((0, columns), np.float32) + 1), np.ones((3, columns), np.float32))
    for reduction in (nothing.max, nothing.min, nothing.argmax):
        with refused(ShapeError, "empty-reduction"):
            reduction(1)


def test_a_grid_past_32_bit_offsets():
    """The GPU splits a grid long before this, which its own tests reach with small limits."""
    engine = exprc.CpuEngine()
    length = 2**31 + 77
    x = dsl.compute(engine, dsl.full(length, 3, np.uint8))
    engine.set_index(x, -5, 200)
    dsl.compute_into(engine, dsl.leaf(x) + 1, x)
    assert [engine.get_index(x, place) for place in (0, 2**31 + 1, -5, -1)] == [4, 4, 201, 4]
    assert value(engine, dsl.leaf(x).sum()) == 4 * (length - 1) + 201
    assert value(engine, dsl.leaf(x)[np.array([length - 5])]) == 201


@pytest.mark.float64
def test_scalars_are_never_confused(engine):
    flags = np.array([True, False])
    for scalar in (1, 1.0, True, np.float32(1), np.int8(1)):
        assert_same(value(engine, dsl.leaf(flags) + scalar), flags + scalar)
    for zero in (0.0, -0.0, 0.0):
        assert_same(value(engine, dsl.leaf(f32(1)) * zero), f32(zero))


@pytest.mark.float64
def test_python_integers_of_any_size(engine):
    small, large = np.array([1, -1], np.int8), np.array([2**64 - 1, 0], np.uint64)
    assert_same(value(engine, dsl.leaf(small) < 300), small < 300)
    assert_same(value(engine, dsl.leaf(large) > -1), large > -1)
    assert_same(value(engine, dsl.leaf(large) == 2**64 - 1), large == 2**64 - 1)
    assert_same(value(engine, dsl.leaf(large) < 2**64), large < 2**64)
    assert_same(value(engine, dsl.leaf(f32(1)) * 10**30), f32(1) * 10**30)
    for too_large in (300, dsl.rparam(300), 10**30):
        with refused(OverflowError, "scalar-overflow"):
            dsl.leaf(small) + too_large


@pytest.mark.parametrize("count", [70, pytest.param(700, marks=slow_on_gpus)])
def test_more_inputs_than_one_kernel_takes(engine, count):
    arrays = [whole(33, seed=seed) for seed in range(count)]
    assert_equal(value(engine, sum(map(dsl.leaf, arrays))), sum(arrays))
    assert_same(value(engine, dsl.stack(arrays)), np.stack(arrays))


def test_a_chain_five_thousand_deep(engine):
    expr = expected = floats(33)
    expr = dsl.leaf(expr)
    for _ in range(2500):
        expr, expected = expr * 0.999 + 0.5, expected * 0.999 + 0.5
    assert_same(value(engine, expr), expected)


@pytest.mark.parametrize(
    ("step", "count"),
    [
        pytest.param(lambda x: x + x, 100, id="doubling"),
        pytest.param(lambda x: np.maximum(x[1:], x[:-1]), 100, id="stencil"),
        pytest.param(lambda x: np.concatenate([x[1:], x[:1]]), 100, id="rolling"),
        pytest.param(lambda x: x - x.max(), 100, id="reducing", marks=slow_on_gpus),
        pytest.param(lambda x: x - x.max(), 25, id="reducing briefly"),
    ],
)
@slow_on_other_stacks
def test_reuses_do_not_multiply(engine, step, count):
    expected = floats(150)
    expr = dsl.leaf(expected)
    for _ in range(count):
        expr, expected = step(expr), step(expected)
    assert_same(value(engine, expr), expected)


def test_deep_chains_of_views(engine):
    expected = whole(6, 4)
    expr = dsl.leaf(expected)
    for _ in range(300):
        expr, expected = expr.T.reshape(6, 4)[::-1], expected.T.reshape(6, 4)[::-1]
    assert_same(value(engine, expr), expected)


def test_limits(engine):
    highest = whole(*[2, 1] * 8)
    assert_equal(value(engine, dsl.leaf(highest).T.sum((1, 5))), highest.T.sum((1, 5)))
    with refused(LimitError, "rank-limit"):
        dsl.leaf(highest)[None]
    with refused(LimitError, "size-limit"):
        dsl.zeros((2**30, 2**30))
    expr = dsl.leaf(highest)
    for _ in range(100_000):
        expr = -expr
    with refused(LimitError, "node-limit"):
        dsl.compute(engine, expr)


def test_each_sample_of_a_batch_is_as_when_run_alone(engine):
    weight, gain = floats(48, 40), floats(48)

    @exprc.jit(engine=engine)
    def block(x):
        return softmax(gelu(layer_norm(x, gain, 0.5) @ weight))

    batch = floats(3, 5, 48)
    assert_close(block(batch), np.concatenate([block(batch[k : k + 1]) for k in range(3)]))


@pytest.mark.parametrize(("matrices", "enough_tiles"), [(2, 2), pytest.param(130, ENOUGH_TILES, marks=slow_on_gpus)])
def test_a_deep_product_is_summed_in_blocks(engine, monkeypatch, matrices, enough_tiles):
    """With 130 matrices, no engine splits the depth to share out the work. Nor does a GPU that two tiles fill."""
    monkeypatch.setattr("exprc.codegen_spirv.matmul.schedule.ENOUGH_TILES", enough_tiles)
    tenths, ones = dsl.leaf(np.full(8000, 0.1, np.float32)), dsl.leaf(np.ones((8000, 6), np.float32))
    scales = np.ones((matrices, 6, 1), np.float32)
    np.testing.assert_allclose(value(engine, (tenths * scales) @ (ones * scales[:, :1])), 800, rtol=1e-5)


def test_float_arithmetic_on_indices_takes_the_arrays_type(engine):
    x, (rows, cols) = floats(5, 7), np.indices((5, 7), np.float32)
    biased = dsl.leaf(x) + (dsl.col() - dsl.row()) * 0.1 + dsl.leaf(x) * dsl.sqrt(dsl.row())
    assert_same(value(engine, biased), x + (cols - rows) * np.float32(0.1) + x * np.sqrt(rows))


@pytest.mark.parametrize("shape", [(3, 4001), (8192,), (3, 9001), (2, 2, 70_001)], ids=str)
def test_the_first_extreme_or_nan_of_a_long_axis_is_found(engine, shape):
    search = exprc.jit(lambda x: (x.argmax(-1), x.argmin(-1), x.argmax()), engine=engine)
    for places, special in (([], 0), ([-1], 9), ([-700, -3], 9), ([511, 512], -9), ([4000, -2], np.nan)):
        x = floats(*shape).round()
        x[..., places] = special
        for actual, expected in zip(search(x), (x.argmax(-1), x.argmin(-1), x.argmax()), strict=True):
            assert_same(actual, expected)


def test_a_large_join_is_written_piece_by_piece(engine):
    """The empty piece needs no kernel."""
    join, x = exprc.jit(lambda x: np.concatenate([x, x[:, :0], -x[:, ::-2]], 1), engine=engine), floats(300, 200)
    assert_same(join(x), join.__wrapped__(x))
    assert [kernel.reason for kernel in join.explain(x).kernels] == ["it writes into a part of an array"] * 2
