"""Work past a device's limits is split. Lowered limits reach each split at a small size."""

import numpy as np
import pytest

from exprc import DeviceError, LimitError, dsl
from exprc.codegen_spirv import dispatches
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE, MAX_GROUPS, Limits, Profile
from tests.helpers import assert_close, assert_equal, assert_same, refused, softmax, value, whole
from tests.random_expressions import checks
from tests.random_expressions.test_random_programs import PURE_MIXES, for_programs, scales
from tests.stacks import new_gpu_engine

TIGHT = Limits(bindings=8, page_bytes=4096, loop_steps=4000)


def centred(x, axis):
    return x - x.max(axis, keepdims=True) + (x - x.min(axis, keepdims=True)).sum(axis, keepdims=True)


CASES = {
    "map": (lambda a, b: a * b + 1, [(70, 301), (301,)]),
    "transpose": (lambda a: a.T + 1, [(130, 90)]),
    "reversed": (lambda a: a[::-1] - a, [(9001,)]),
    "rows": (lambda a: centred(a, 1), [(7, 3001)]),
    "columns": (lambda a: centred(a, 0), [(3001, 7)]),
    "everything": (lambda a: (a.sum(), a.argmax()), [(30, 1001)]),
    "product": (lambda a, b: a @ b + 1, [(20, 130), (130, 50)]),
    "deep product": (lambda a, b: a @ b.T, [(5, 3000), (6, 3000)]),
    "vector product": (lambda a, b: a @ b, [(30,), (30, 301)]),
    "many arrays": (lambda *x: (sum(x), x[0] * x[-1]), [(33,)] * 20),
    "many outputs": (lambda a: tuple(a * k for k in range(12)), [(5, 7)]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_work_is_split_to_fit(stack_name, name, dtype):
    function, shapes = CASES[name]
    operands = [whole(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    expected = function(*operands)
    actual = dsl.compute(new_gpu_engine(stack_name, limits=TIGHT), function(*map(dsl.leaf, operands)))
    for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        assert_equal(*pair)


@scales
def test_random_programs_on_a_small_device(scale):
    engine = new_gpu_engine(
        profile=Profile(float64=True), limits=Limits(bindings=12, page_bytes=1 << 15, loop_steps=9000)
    )
    for_programs(40 * scale, PURE_MIXES, lambda program: checks.check_compute(program, engine), "small", "device-limit")
    for_programs(20 * scale, ["writes"], lambda program: checks.check_jit(program, engine), "small", "device-limit")


def test_a_gather_and_a_scatter_reach_every_page(stack_name):
    engine, table = new_gpu_engine(stack_name, limits=TIGHT), whole(100, 30)
    rows = np.array([99, 0, 50, -1, 34], np.int32)
    assert_equal(value(engine, dsl.leaf(table)[rows]), table[rows])
    expected = table.copy()
    np.add.at(expected, rows, 1)
    assert_equal(value(engine, dsl.scatter_add(table, rows, 1)), expected)


def test_what_cannot_be_split_is_refused(stack_name):
    with refused(LimitError, "device-limit", "bindings"):
        value(new_gpu_engine(stack_name, limits=TIGHT), dsl.leaf(whole(10_000))[np.array([5])])


def test_more_workgroups_than_one_axis_takes(gpu):
    length = (MAX_GROUPS + 2) * GROUP_SIZE + 1
    assert_equal(value(gpu, dsl.arange(length).astype(np.int32)), np.arange(length, dtype=np.int32))
    rows = dsl.arange(MAX_GROUPS + 70).astype(np.int32)
    assert_equal(
        value(gpu, (rows[:, None] + dsl.arange(129).astype(np.int32)).max(1)),
        np.arange(128, MAX_GROUPS + 198, dtype=np.int32),
    )


def test_folded_grids_in_every_form(gpu, monkeypatch):
    monkeypatch.setattr(dispatches, "MAX_GROUPS", 3)
    a, b = whole(200, 40), whole(40, 150)
    assert_equal(value(gpu, centred(dsl.leaf(a) @ b, 1)), centred(a @ b, 1))


def test_a_tensor_past_the_real_buffer_range(gpu):
    length = gpu._gpu.limits.page_bytes // 4 + 1000
    x = dsl.leaf(dsl.compute(gpu, dsl.arange(length).astype(np.int32)))
    assert_equal(
        value(gpu, x[np.array([0, -1001, -1000, -1])]), np.array([0, length - 1001, length - 1000, length - 1], "i4")
    )
    assert value(gpu, x.max()) == length - 1


def test_loops_past_the_software_drivers_cap(gpu):
    rows = np.arange(150_000, dtype=np.int32) % 3
    assert_equal(value(gpu, dsl.scatter_add(dsl.zeros(3, np.int32), rows, 1)), np.full(3, 50_000, np.int32))
    ones = dsl.leaf(np.ones(200_000, np.float32)).broadcast_to(5, 200_000)
    assert_equal(value(gpu, ones @ ones.T), np.full((5, 5), 200_000, np.float32))


def test_attention_whose_loops_are_split_only_for_the_cap(gpu, only_general):
    """A general variant takes as many keys as the cap allows. Any that the driver left out would change the mean."""
    keys, values = np.ones((20_000, 3), np.float32), np.arange(20_000, dtype=np.float32).repeat(2).reshape(-1, 2)
    mean = softmax(dsl.leaf(keys[:5]) @ keys.T) @ values
    assert dsl.explain(gpu, mean).kernels[0].form == "attention"
    assert_close(value(only_general(gpu), mean), np.full((5, 2), 9999.5))


def test_more_arguments_than_push_constants_hold(gpu):
    operands = [whole(2, 3, 2, 3, 2, 3, seed=seed) for seed in range(6)]
    orders = [np.random.default_rng(seed).permutation([0, 2, 4]).tolist() for seed in range(6)]

    def mixed(arrays):
        return sum(
            x.transpose(a, 5, b, 3, c, 1) * k for k, (x, (a, b, c)) in enumerate(zip(arrays, orders, strict=True))
        )

    assert "parameters[table + 20u]" in dsl.explain(gpu, mixed(map(dsl.leaf, operands))).kernels[0].source
    assert_equal(value(gpu, mixed(map(dsl.leaf, operands))), mixed(operands))


def test_positions_past_32_bits(gpu):
    places = dsl.arange(2**40)[2**33 + 5 :: 2**36]
    assert_equal(value(gpu, places * 3), np.arange(2**33 + 5, 2**40, 2**36) * 3)


def test_without_float64_it_is_moved_and_converted_but_never_narrowed(stack_name):
    engine = new_gpu_engine(stack_name, profile=Profile())
    x = np.array([0.1, -0.0, 1e300, 1e-42, np.nan, 2049.0000001])
    with np.errstate(over="ignore"):
        for dtype in (np.float64, np.float32, np.float16):
            narrow = x[::-1].astype(dtype)
            assert_same(value(engine, dsl.leaf(x)[::-1].astype(dtype)), narrow)
            assert_same(value(engine, dsl.leaf(narrow).astype(np.float64)), narrow.astype(np.float64))
    for arithmetic in (dsl.leaf(x) + 1, dsl.leaf(x).sum(), dsl.arange(3) / 2, dsl.leaf(x)[None] @ x):
        with refused(DeviceError, "needs-float64", "shaderFloat64"):
            dsl.compute(engine, arithmetic)
