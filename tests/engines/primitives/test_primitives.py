import copy

import numpy as np
import pytest

from exprc import BoundsError, ComputeEngine, CpuEngine, DeviceError, DTypeError, InitSpec, ShapeError, dsl, jit
from tests.helpers import assert_equal, assert_same, refused, value, whole
from tests.stacks import sweep, sweep_on_older_cpus

X = whole(12, 19)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_matmuls(engine, trans_a, trans_b):
    left, right, bias = whole(3, 13, 17), whole(3, 17, 35), whole(13, 1)
    a, b = (np.concatenate(x.mT if transposed else x) for x, transposed in ((left, trans_a), (right, trans_b)))
    first_a, first_b = engine.from_matrix(a[: len(a) // 3]), engine.from_matrix(b[: len(b) // 3])
    stacked, product = np.concatenate(left @ right) * 0.5, left[0] @ right[0]
    before = engine.stats().launches
    assert_equal(engine.matmul(first_a, first_b, trans_a, trans_b), product)
    assert_equal(engine.matmul_with_bias(first_a, first_b, bias, trans_a, trans_b), product + bias)
    assert_equal(engine.batched_matmul(a, b, 3, trans_a, trans_b, alpha=0.5), stacked)
    assert engine.stats().launches == before + 3
    assert_equal(value(engine, dsl.batched_matmul(a, b, 3, trans_a, trans_b, 0.5)), stacked)
    assert_equal(value(engine, dsl.matmul_with_bias(first_a, first_b, bias, trans_a, trans_b)), product + bias)


def test_integer_matmuls_stay_integers(engine):
    x = X.astype(np.int32)
    assert_equal(engine.batched_matmul(x, x, 1, trans_b=True), x @ x.T)
    with refused(DTypeError, "dtype-conflict"):
        engine.batched_matmul(x, x, 1, trans_b=True, alpha=0.5)


def test_reductions(engine):
    x = engine.from_matrix(X)
    assert_equal(engine.row_reduce_sum(x), X.sum(1, keepdims=True))
    assert_equal(engine.col_reduce_sum(x), X.sum(0, keepdims=True))
    assert_equal(engine.col_reduce_max(x), X.max(0, keepdims=True))
    assert_equal(engine.grouped_reduce_sum(x, 4, 3), X.reshape(4, 3, 19).sum(1))
    assert_equal(engine.grouped_reduce_max(x, 2, 6), X.reshape(2, 6, 19).max(1))


def test_dtype_is_the_storage_of_the_result(engine):
    x = engine.from_matrix(np.full((2, 3), 40000, np.float16))
    assert_equal(engine.row_reduce_sum(x, dtype=np.float32), np.full((2, 1), 120000, np.float32))
    assert_equal(engine.matmul(X, X.T, dtype=np.float16), (X @ X.T).astype(np.float16))


def test_updates_in_place(engine):
    a = engine.from_matrix(X)
    leaf = dsl.leaf(a)
    engine.add_inplace(a, a)
    engine.scale_inplace(a, 0.25)
    engine.accumulate(a, X.astype(np.float16))
    assert_equal(a, X * 1.5)
    engine.set_index(a, 0, 0, value=np.nan)
    engine.zero(a)
    assert_same(dsl.compute(engine, leaf), np.zeros_like(X))


def test_accumulate_rounds_once(engine):
    a = engine.from_matrix(np.array([2048], np.float16))
    engine.accumulate(a, np.array([1.0002], np.float32))  # rounded first, it would be 1 and the sum a tie
    assert_equal(a, np.array([2050], np.float16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, x: e.matmul(x, x), r"matmul: b has shape \(12, 19\), and needs 19 rows"),
        (lambda e, x: e.matmul(X[0], x), r"a has shape \(19,\), and needs two axes"),
        (lambda e, x: e.batched_matmul(x, x, 5), "a multiple of batch = 5 rows"),
        (lambda e, x: e.matmul_with_bias(x, x, X[:1], trans_b=True), r"bias has shape \(1, 19\), and needs \(12, 1\)"),
        (lambda e, x: e.add_inplace(x, X[:1]), r"b has shape \(1, 19\), and needs the shape of a, \(12, 19\)"),
        (lambda e, x: e.row_reduce_sum(X[None]), "two axes"),
        (lambda e, x: e.grouped_reduce_sum(x, 5, 2), r"x has shape \(12, 19\), and needs G·R = 10 rows"),
        (lambda e, x: e.write(x, X[:1]), "needs the size"),
        (lambda e, x: e.read(x, X[:1].copy()), "needs the size"),
    ],
)
def test_a_bad_operand_is_named_and_nothing_is_written(engine, call, message):
    x = engine.from_matrix(X)
    with refused(ShapeError, "bad-operand", message):
        call(engine, x)
    assert_same(x, X)


def test_another_engines_tensor_is_refused(engine, new_engine):
    engine.matmul(engine.from_matrix(X), X.T)
    foreign = new_engine().from_matrix(X)
    for call in (engine.zero, engine.to_matrix, lambda t: engine.matmul(t, X.T), lambda t: engine.write(t, X)):
        with refused(DeviceError, "wrong-engine"):
            call(foreign)
    assert_same(foreign, X)


def test_create_tensor(engine):
    assert isinstance(engine, ComputeEngine)
    assert_same(engine.create_tensor(2, 3), np.zeros((2, 3), np.float32))
    assert_same(engine.create_tensor((4,), dtype=np.int8, init=InitSpec.constant(-3)), np.full(4, -3, np.int8))
    assert engine.create_tensor(0, 5, init=InitSpec.uninitialized()).shape == (0, 5)
    uniform = np.asarray(engine.create_tensor(100_000, init=InitSpec.uniform(-1, 3)))
    normal = np.asarray(engine.create_tensor(100_000, init=InitSpec.normal(5, 2)))
    assert -1 <= uniform.min() < -0.99 and 2.99 < uniform.max() <= 3
    assert abs(normal.mean() - 5) < 0.03 and abs(normal.std() - 2) < 0.03


def test_random_tensors_differ_within_a_run_and_repeat_between_runs(new_engine):
    def run(seed):
        engine = new_engine()
        return np.stack([engine.create_tensor(50, init=InitSpec.normal(0, 1, seed)) for _ in range(2)])

    assert_same(run(1), run(1))
    assert len(np.unique([run(0), run(1), run(2)])) == 300


def test_bad_initialisation(engine):
    with refused(ValueError, "bad-range"):
        InitSpec.uniform(1, 0)
    with refused(ValueError, "bad-range"):
        InitSpec.normal(0, -1)
    with refused(DTypeError, "bad-init"):
        engine.create_tensor(2, init=0)
    with refused(DTypeError, "unsupported-dtype"):
        engine.create_tensor(2, dtype="m8[s]")


def test_from_matrix_and_to_matrix_copy(engine):
    source = whole(2, 3, 4).T
    tensor = engine.from_matrix(source)
    expected, source[...] = source.copy(), 0
    engine.to_matrix(tensor)[...] = 0
    assert (tensor.shape, tensor.dtype, tensor.engine) == ((4, 3, 2), np.float32, engine)
    assert_same(engine.to_matrix(tensor), expected)
    assert_same(engine.to_matrix(tensor, np.int8), expected.astype(np.int8))
    assert_same(engine.from_matrix([[1, 2]], np.float16), np.array([[1, 2]], np.float16))
    assert_same(engine.from_matrix(X.astype(">f4")), X)


def test_read_and_write_keep_the_storage(engine):
    tensor, out = engine.create_tensor(12, 19), np.empty(12 * 19, np.float32)
    expr = dsl.leaf(tensor) + 0
    engine.write(tensor, X.ravel())
    engine.read(tensor, out)
    assert_same(out, X.ravel())
    assert_equal(value(engine, expr), X)
    with refused(DTypeError, "dtype-conflict", "float64"):
        engine.write(tensor, X.astype(np.float64))


def test_single_values(engine):
    tensor = engine.from_matrix(X)
    engine.set_index(tensor, 1, -1, value=0.1)
    engine.set_index(tensor, 2, 0, 7)
    assert (engine.get_index(tensor, 1, 18), engine.get_index(tensor, 2, 0)) == (np.float32(0.1), 7)
    assert (np.asarray(tensor) != X).sum() <= 2
    with refused(BoundsError, "index-out-of-range"):
        engine.set_index(tensor, 12, 0, value=1)
    with refused(BoundsError, "bad-index"):
        engine.get_index(tensor, 1)


def test_batches_nest_and_survive_an_exception(engine):
    tensor = engine.from_matrix(X)
    with pytest.raises(KeyError), engine.batch():
        engine.begin_batch()
        engine.add_inplace(tensor, X)
        engine.flush_batch()
        engine.end_batch()
        assert_equal(engine.to_matrix(tensor), 2 * X)
        engine.add_inplace(tensor, X)
        raise KeyError
    assert_equal(tensor, 3 * X)


def test_a_shallow_copy_is_the_same_memory_and_a_deep_one_is_not(engine):
    def bump_and_read(a, b):
        a += 1
        return b * 1

    tensor = engine.from_matrix(X)
    deep = copy.deepcopy(tensor)
    assert_equal(jit(bump_and_read)(tensor, copy.copy(tensor)), X + 1)
    assert_equal(dsl.compute(engine, dsl.leaf(deep)), X)


@pytest.mark.float64
@pytest.mark.parametrize(("rows", "dtype"), [(1, "f4"), (2, "f8"), (3, "i4"), (7, "f4"), (16, "f8")])
def test_thin_products_in_every_layout(target_engine, rows, dtype):
    thin, large = whole(2, rows, 77, dtype=dtype), whole(77, 133, dtype=dtype)
    for weight in (large, large.T.copy().T):
        x, shifted = dsl.leaf(thin), dsl.leaf(weight) + 1
        assert_equal(value(target_engine, x[0] @ shifted - 2), thin[0] @ (large + 1) - 2)
        assert_equal(value(target_engine, shifted.T @ (x * 2).mT), (large + 1).T @ (thin * 2).mT)


@sweep_on_older_cpus
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=sweep)])
@pytest.mark.float64
def test_a_transposed_left_operand_of_many_rows(target_engine, dtype):
    for depth, rows, columns in ((530, 1001, 70), (40, 193, 19), (33, 775, 17)):
        left, right = whole(depth, rows, dtype=dtype), whole(depth, columns, dtype=dtype)
        assert_equal(value(target_engine, (dsl.leaf(left) + 1).T @ right), (left + 1).T @ right)


@pytest.mark.parametrize(("rows", "columns"), [(0, 4), (4, 0)])
def test_an_empty_product_whose_columns_are_several_loops(rows, columns):
    left, right = whole(rows, 31), whole(5, 31, columns + 1)[..., :columns]
    assert_equal(value(CpuEngine(), dsl.leaf(left) @ right), left @ right)
    assert_equal(value(CpuEngine(), dsl.leaf(right.mT) @ left.T), right.mT @ left.T)
    repeated = np.broadcast_to(whole(5, 31, 1), (5, 31, columns))
    assert_equal(value(CpuEngine(), dsl.leaf(whole(5, rows, 31)) @ repeated), whole(5, rows, 31) @ repeated)
