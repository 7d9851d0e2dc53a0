"""Products whose large operand is decoded, in the ways that people write it, against NumPy on the same formula.

The numbers are small and whole, so that every order of summing gives the same bits.
"""

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, dsl
from exprc.codegen_cpu.matmul.unrolled.writer import UnrolledVariant
from exprc.codegen_cpu.targets import TARGETS, host_targets
from exprc.store.cpu_jobs import CpuJob
from tests.helpers import refused, value
from tests.random_expressions.checks import assert_same
from tests.random_expressions.guarded_engine import GuardedEngine
from tests.random_expressions.memory import Placed

F = np.float32
BEST = host_targets()[-1].name


class Weights:
    """Each public method gives a matrix of (columns, depth), from arrays that `wrap` has been applied to."""

    def __init__(self, columns, depth, group, wrap=lambda array: array):
        self.n, self.k, self.group, self.groups, self._wrap = columns, depth, group, -(-depth // group), wrap

    def _array(self, dtype, shape, low=None, high=None):
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if low is None else (low, high)
        return self._wrap(Placed(np.random.default_rng(shape).integers(low, high, shape).astype(dtype)).array)

    def _scales(self, dtype=F):
        return self._array(dtype, (self.n, self.groups), -2, 4)

    def _bytes(self):
        return self._array(np.uint8, (self.n, self.k // 2))

    def _grouped(self, codes):
        return codes.reshape(self.n, self.groups, self.group)

    def _scaled(self, codes, dtype=F):
        return (self._grouped(codes) * self._scales(dtype)[..., None]).reshape(self.n, self.k)

    def _nibbles(self):
        packed = self._bytes()
        return np.stack([packed & 15, packed >> 4], -1).reshape(self.n, self.k)

    def _down_columns(self, codes):
        scales = self._array(F, (self.groups, 1, self.n), -2, 4)
        return (codes.reshape(self.groups, self.group, self.n) * scales).reshape(self.k, self.n).T

    def reshaped(self):
        return self._scaled(self._array(np.int8, (self.n, self.k)))

    def repeated(self):
        return self._array(np.int8, (self.n, self.k)) * np.repeat(self._scales(), self.group, 1)[:, : self.k]

    def indexed(self):
        steps = (dsl if self._wrap is dsl.leaf else np).arange(self.k)
        return self._array(np.int8, (self.n, self.k)) * self._scales()[:, steps // self.group]

    def by_row(self):
        return self._nibbles() * self._array(F, (self.n, 1), 1, 4)

    def divided(self):
        divisors = 2 ** self._array(np.int8, (self.n, self.groups, 1), 0, 3).astype(F)
        return (self._grouped(self._array(np.int8, (self.n, self.k))) / divisors).reshape(self.n, self.k)

    def zero_points(self):
        zeros = self._array(np.uint8, (self.n, self.groups, 1))
        return self._scaled(self._grouped(self._array(np.uint8, (self.n, self.k))).astype(F) - zeros, np.float16)

    def wrapping_zero_points(self):
        return self._scaled(self._grouped(self._nibbles()) - self._array(np.uint8, (self.n, self.groups, 1), 0, 16))

    def minimums(self):
        minimums = self._array(F, (self.n, self.groups, 1), -9, 9)
        return (self._grouped(self._scaled(self._nibbles())) + minimums).reshape(self.n, self.k)

    def stacked(self):
        return self._scaled(self._nibbles().astype(np.int8) - 8)

    def signed_nibbles(self):
        packed = self._array(np.int8, (self.n, self.k // 2))
        return self._scaled(np.stack([(packed << 4) >> 4, packed >> 4], -1))

    def joined_in_groups(self):
        packed = self._bytes().reshape(self.n, self.groups, self.group // 2)
        return self._scaled(np.concatenate([packed & 15, packed >> 4], -1).astype(F) - 8, np.float16)

    def joined_halves(self):
        packed = self._bytes()
        return self._scaled(np.concatenate([packed & 15, packed >> 4], -1).astype(F) - 8)

    def remainders(self):
        packed = self._bytes()
        return self._scaled(np.stack([packed % 16, packed // 16], -1).astype(F) - 8)

    def remainders_by_no_power_of_two(self):
        packed = self._bytes()
        return self._scaled(np.stack([packed % 11, packed // 11], -1).astype(F))

    def _words(self, dtype, counts, mask=15):
        words = self._array(dtype, (self.n, self.k // 8, 1))
        return self._scaled((((words >> self._wrap(counts)) & mask).astype(np.int64) - 8).astype(F))

    def words(self):
        return self._words(np.int32, np.arange(0, 32, 4, dtype=np.int32))

    def words_in_int64(self):
        return self._words(np.uint32, np.arange(0, 32, 4))

    def words_shifted_too_far(self):
        return self._words(np.int32, np.array([0, 31, 32, 63, 64, -1, 2**32, 5]))

    def unsigned_words_shifted_too_far(self):
        return self._words(np.uint32, np.array([0, 31, 32, 63, 64, -1, 2**32, 5]))

    def words_with_a_mask_that_is_not_small(self):
        words = self._array(np.int32, (self.n, self.k)).astype(np.int64)
        return self._scaled((words & 2**40).astype(F) / 2**40)

    def table(self):
        return self._scaled(self._array(F, (16,), -50, 50)[self._nibbles()])

    def long_table(self):
        return self._scaled(self._array(np.float16, (256,), -50, 50)[self._array(np.uint8, (self.n, self.k))].astype(F))

    def transposed(self):
        return self._down_columns(self._array(np.int8, (self.k, self.n)))

    def transposed_words(self):
        counts = self._wrap(np.arange(0, 32, 4, dtype=np.int32)[:, None])
        return self._down_columns(((self._array(np.int32, (self.k // 8, 1, self.n)) >> counts) & 15).astype(F) - 8)

    def packed_along_columns(self):
        packed = self._array(np.uint8, (self.k, self.n // 2))
        return self._down_columns(np.stack([packed & 15, packed >> 4], -1))

    def panels(self):
        panels = self._array(np.float16, (-(-self.n // 64), self.k, 64), -9, 9)
        return panels.transpose(1, 0, 2).reshape(self.k, -1)[:, : self.n].astype(F).T

    def in_float64(self):
        return self._scaled(self._nibbles(), np.float64)


FORMULAS = [name for name in vars(Weights) if not name.startswith("_")]
OTHER_SIZES = [(1, 262, 96, 48), (2, 130, 144, 16), (7, 128, 256, 128)]  # rows, columns, depth and group
QUICK = ("indexed", "joined_in_groups", "words_in_int64", "table", "packed_along_columns", "minimums")


def product_and_expected(name, rows, *sizes):
    x = Placed(np.random.default_rng(0).integers(-3, 4, (rows, sizes[1])).astype(F)).array
    expected = x @ getattr(Weights(*sizes), name)().T + 1
    return dsl.leaf(x) @ getattr(Weights(*sizes, dsl.leaf), name)().T + 1, expected


def check(name, target, rows, *sizes):
    product, expected = product_and_expected(name, rows, *sizes)
    engine = GuardedEngine(target, 3)
    assert_same(dsl.compute(engine, product), expected)
    (scheduled,) = engine.schedules
    assert type(scheduled.variant) is UnrolledVariant
    return scheduled.variant


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in FORMULAS])
def test_a_formula_is_unrolled_and_exact(name):
    check(name, BEST, 1, 70, 160, 32)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("target", "sizes"), [*zip([x.name for x in host_targets()] * 3, OTHER_SIZES, strict=False)], ids=str
)
def test_other_rows_groups_and_targets(target, sizes, name):
    check(name, target, *sizes)


@pytest.mark.parametrize("name", ["repeated", "indexed"])
def test_the_last_group_may_be_short(name):
    check(name, BEST, 3, 67, 135, 32)


@pytest.mark.parametrize("name", ["stacked", pytest.param("packed_along_columns", marks=pytest.mark.sweep)])
def test_halves_of_bytes_are_unrolled_for_many_rows_too(name):
    check(name, BEST, 75, 70, 608, 32)


def test_many_rows_keep_decoded_panels_on_the_right_where_they_are_packed_once():
    product, expected = product_and_expected("panels", 128, 1536, 576, 32)
    engine = GuardedEngine(BEST)
    assert_same(dsl.compute(engine, product), expected)
    assert not engine.schedules[0].variant.swapped


def test_a_deep_product_of_several_rows_is_not_cut_into_chunks():
    check("reshaped", BEST, 2, 32, 11008, 32)


def test_a_scale_leaves_its_sum_and_a_byte_is_read_once():
    (block,) = check("stacked", BEST, 1, 64, 256, 32).blocks
    assert all(len(group.factors) == 1 and len(group.terms) > 1 for group in block.groups)
    bytes_read = [len(x.detail[1]) for x in block.body if x.op == "read" and x.dtype.name == "uint8"]
    assert 2 * sum(bytes_read) == sum(len(group.terms) for group in block.groups) * TARGETS[BEST].vector_bytes // 4


@pytest.mark.parametrize("name", ["table", "remainders", "transposed_words"])
def test_the_code_compiles_for_aarch64(name, monkeypatch):
    jobs = []
    monkeypatch.setattr("exprc.store.cpu_jobs.CpuJob", lambda *fields: jobs.append(CpuJob(*fields)) or jobs[-1])
    dsl.compute(CpuEngine(target=host_targets()[0].name), product_and_expected(name, 1, 64, 128, 32)[0])
    assert type(jobs[-1].variant) is UnrolledVariant
    assert jobs[-1]._replace(target="aarch64").build().code


@pytest.mark.parametrize("name", ["minimums", "joined_in_groups", "indexed"])
@pytest.mark.parametrize("rows", [1, 20])
def test_every_engine_agrees(engine, name, rows):
    product, expected = product_and_expected(name, rows, 64, 128, 32)
    assert_same(value(engine, product), expected)


def test_each_matrix_of_a_batch_has_its_own_weights_and_either_side_may_be_decoded():
    random = np.random.default_rng(0)
    codes, scales = random.integers(-99, 99, (3, 70, 5, 32), np.int8), random.integers(1, 4, (3, 70, 5, 1)).astype(F)
    x, engine = random.integers(-3, 4, (3, 160, 2)).astype(F), GuardedEngine(BEST, 2)
    product = (dsl.leaf(codes) * scales).reshape(3, 70, 160) @ x
    assert_same(dsl.compute(engine, product), (codes * scales).reshape(3, 70, 160) @ x)
    assert engine.schedules[0].variant.swapped


def test_rounding_is_that_of_float32_and_independent_of_the_threads():
    random = np.random.default_rng(0)
    codes, scales = random.integers(0, 256, (40, 400, 32), np.uint8), random.random((40, 400, 1), F)
    codes[0] = 128  # A zero point that left the sum would leave noise here.
    x = 100 + random.standard_normal(12800, F)
    product = ((dsl.leaf(codes).astype(F) - 128) * scales).reshape(40, -1) @ x
    results = [np.asarray(dsl.compute(CpuEngine(threads), product)) for threads in (1, 3)]
    matrix = ((codes - 128.0) * scales).reshape(40, -1)
    assert results[0].tobytes() == results[1].tobytes()
    assert (abs(results[0] - matrix @ x) <= 1e-7 * (abs(matrix) @ abs(x))).all()


def test_an_infinite_weight_beside_the_padding_stays_infinite():
    codes, scales = np.ones((64, 135), np.int8), np.full((64, 5), np.inf, F)
    matrix, engine = codes + np.repeat(dsl.leaf(scales), 32, 1)[:, :135], GuardedEngine(BEST)
    assert (value(engine, matrix @ np.ones(135, F)) == np.inf).all()
    assert type(engine.schedules[0].variant) is UnrolledVariant


def test_an_index_outside_a_table_is_an_error():
    codes, table, x = np.zeros((64, 64), np.uint8), np.arange(16, dtype=F), np.ones(128, F)
    codes[63, 63], engine = 16, GuardedEngine(BEST)
    with refused(IndexError, "index-out-of-range"):
        dsl.compute(engine, dsl.leaf(table)[np.repeat(dsl.leaf(codes), 2, 1)] @ x)
    assert type(engine.schedules[0].variant) is UnrolledVariant


def test_a_jitted_formula_is_one_kernel_and_has_gradients():
    random = np.random.default_rng(0)
    packed, table = random.integers(0, 256, (64, 64), np.uint8), random.standard_normal(16, F)
    scales, x = random.random((64, 4), F), random.standard_normal((1, 128), F)

    def entries(packed, table):
        return table[np.stack([packed & 15, packed >> 4], -1).reshape(64, 128)]

    def linear(x, scales, packed, table):
        return x @ (entries(packed, table) * scales[:, np.arange(128) // 32]).T

    assert "\n1 kernel," in str(exprc.jit(linear).explain(x, scales, packed, table))
    by_x, by_scales = exprc.grad(lambda x, s: linear(x, s, packed, table).sum(), (0, 1))(x, scales)
    np.testing.assert_allclose(by_x[0], (entries(packed, table) * scales.repeat(32, 1)).sum(0), atol=1e-4)
    np.testing.assert_allclose(by_scales, (entries(packed, table) * x).reshape(64, 4, 32).sum(-1), atol=1e-4)
