"""Each variant and tiling edge, at sizes that reach it, with scratch and shared memory against guard pages."""

import numpy as np
import pytest

from exprc import CpuEngine, dsl
from exprc.codegen_cpu.map import MapVariant
from exprc.codegen_cpu.matmul.gemm import GemmVariant
from exprc.codegen_cpu.matmul.gemv import GemvVariant
from exprc.codegen_cpu.matmul.small_gemm import SmallGemmVariant
from exprc.codegen_cpu.reduce.columns import ColumnsVariant
from exprc.codegen_cpu.reduce.rows import RowsVariant
from exprc.codegen_cpu.targets import host_targets
from tests.random_expressions.checks import assert_same
from tests.random_expressions.guarded_engine import GuardedEngine
from tests.random_expressions.memory import Layout, Placed


def sweeps(axis):
    """Three passes that share a costly value, as softmax does, but exact."""

    def function(x):
        costly = np.fmod(x - x.max(axis, keepdims=True), 3)
        return costly - costly.sum(axis, keepdims=True)

    return function


# The function, its operands' shapes and dtype, and the variant that it is meant to reach.
CASES = {
    "map tiles": (lambda a, b: a * b + 1, [(37, 4099), (4099,)], "f4", MapVariant, {}),
    "map strided": (lambda a, b: a.T + b, [(130, 257), (257, 130)], "f2", MapVariant, {}),
    "rows cached": (sweeps(1), [(19, 1031)], "f4", RowsVariant, {"caches": True}),
    "rows cached wide": (sweeps(1), [(3, 4096)], "f8", RowsVariant, {"caches": True}),
    "rows split": (sweeps(1), [(3, 70001)], "f4", RowsVariant, {"split": True}),
    "rows segmented": (sweeps((0, 2)), [(5, 7, 131)], "f4", RowsVariant, {"segmented": True, "split": False}),
    "rows split by segments": (sweeps((0, 2)), [(301, 2, 257)], "f8", RowsVariant, {"segmented": True, "split": True}),
    "rows of bytes": (lambda x: x.max(1), [(2, 99999)], "i1", RowsVariant, {"split": True}),
    "columns strips": (sweeps(1), [(3, 9, 4161)], "f8", ColumnsVariant, {"split": False}),
    "columns split": (sweeps(0), [(2051, 127)], "f4", ColumnsVariant, {"split": True}),
    "columns split lines": (sweeps(1), [(2, 515, 1089)], "f8", ColumnsVariant, {"split": True}),
    "gemm blocks": (lambda a, b, c: a @ b + c, [(37, 801), (801, 1061), (1061,)], "f4", GemmVariant, {}),
    "gemm transposed": (lambda a, b: a.T @ b.T, [(401, 25), (67, 401)], "f8", GemmVariant, {}),
    "gemm swapped": (lambda a, b: (a @ b).T, [(35, 385), (385, 49)], "f4", GemmVariant, {"swapped": True}),
    "gemm batches": (lambda a, b: (a + 1) @ b.mT, [(3, 1, 13, 17), (4, 33, 17)], "i4", GemmVariant, {}),
    "gemm int64": (lambda a, b: a.T @ b, [(200, 13), (200, 31)], "i8", GemmVariant, {}),
    "gemv rows": (lambda a, b: a @ b, [(31, 9027), (9027,)], "f4", RowsVariant, {}),
    "gemv columns": (lambda a, b: a @ b, [(8771,), (8771, 305)], "f4", ColumnsVariant, {}),
    "gemv dots": (lambda a, b: a @ b, [(131, 1027), (1027,)], "f4", GemvVariant, {"swapped": True, "tile_rows": 1}),
    "gemv dots in tiles": (lambda a, b: a @ b.T + 1, [(13, 97), (333, 97)], "f8", GemvVariant, {"swapped": False}),
    "gemv one row": (lambda a, b: a @ b, [(771,), (771, 2305)], "f4", GemvVariant, {"one_row": True}),
    "gemv one row, short": (lambda a, b: a @ (b + 1), [(3, 1, 37), (3, 37, 33)], "f8", GemvVariant, {"one_row": True}),
    "gemv several rows": (lambda a, b: a @ b, [(3, 771), (771, 2305)], "f4", GemvVariant, {"tile_rows": 0}),
    "small": (lambda a, b, c: a @ b.T + c, [(5003, 3), (7, 3), (7,)], "f4", SmallGemmVariant, {"swapped": False}),
    "small swapped": (lambda a, b: (a @ b).T, [(3, 5), (5, 4099)], "f8", SmallGemmVariant, {"swapped": True}),
    "small batches": (lambda a, b: a @ b, [(3, 701, 5, 6), (701, 6, 8)], "i4", SmallGemmVariant, {}),
    "small narrow": (lambda a, b: a @ b, [(1031, 2, 2), (1031, 2, 2)], "f2", SmallGemmVariant, {}),
}
cases = pytest.mark.parametrize("name", CASES)


def whole_numbers(shapes, dtype):
    numbers = np.random.default_rng(0)
    return [Placed(numbers.integers(-4, 6, shape).astype(dtype)).array for shape in shapes]


@cases
@pytest.mark.parametrize("target", [target.name for target in host_targets()])
def test_a_variant_is_exact_and_stays_in_its_memory(target, name):
    function, shapes, dtype, variant, fields = CASES[name]
    operands = whole_numbers(shapes, dtype)
    for threads in (1, 7):
        engine = GuardedEngine(target, threads)
        assert_same(dsl.compute(engine, function(*map(dsl.leaf, operands))), function(*operands))
        (scheduled,) = engine.schedules
        assert type(scheduled.variant) is variant
        assert {field: getattr(scheduled.variant, field) for field in fields} == fields


@cases
def test_bits_do_not_depend_on_the_thread_count(name):
    function, shapes, dtype, *_ = CASES[name]
    numbers = np.random.default_rng(0)
    expr = function(*(dsl.leaf((3 * numbers.standard_normal(shape)).astype(dtype)) for shape in shapes))
    assert len({np.asarray(dsl.compute(CpuEngine(threads), expr)).tobytes() for threads in (1, 2, 3, 7)}) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize(("shape", "launches"), [((8224, 40), 2), ((2, 9001, 23), 3), ((8192, 40), 1)])
def test_a_deep_product_is_cut_along_its_depth_by_its_sizes_alone(shape, launches, dtype):
    def gram(x):
        return (x + 1).mT @ x - 2

    (x,), engine = whole_numbers([shape], dtype), GuardedEngine(host_targets()[-1].name, 3)
    assert_same(dsl.compute(engine, gram(dsl.leaf(x))), gram(x))
    assert len(engine.schedules) == launches
    expr = gram(dsl.leaf((x * 1.1).astype(dtype)))
    assert len({np.asarray(dsl.compute(CpuEngine(threads), expr)).tobytes() for threads in (1, 2, 7)}) == 1


@pytest.mark.parametrize("misalignment", [0, 1, 4, 20])
def test_streaming_stores_take_outputs_of_any_alignment(target_engine, misalignment):
    (x,) = whole_numbers([(2**21 + 5,)], "f4")
    outputs = Placed(x, Layout(at_end=False, misalignment=misalignment)), Placed(x.astype("f8"))
    dsl.compute_into(target_engine, (dsl.leaf(x) + 1, dsl.leaf(x) * 2), tuple(each.array for each in outputs))
    for output, expected in zip(outputs, (x + 1, x.astype("f8") * 2), strict=True):
        assert_same(output.array, expected)
        output.assert_gaps_untouched()
