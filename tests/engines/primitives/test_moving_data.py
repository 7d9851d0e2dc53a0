"""The primitives that move data, each against its formula written as loops."""

import itertools

import numpy as np
import pytest

from exprc import DTypeError, ShapeError, dsl, jit
from tests.helpers import assert_equal, assert_same, refused, value, whole

X = whole(12, 19)
stored_types = pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
LABELS = {
    "int64": np.array([[3, 11, -1], [12, 3, 2**40]]),
    "uint8": np.array([3, 11, 255, 12, 3, 0], np.uint8),
    "float32": np.array([3, 11, -1, np.nan, 3, np.inf], np.float32),
}
# C, H, W, k, stride, pad
GEOMETRIES = [(3, 7, 5, 3, 1, 1), (2, 9, 8, 3, 2, 0), (1, 4, 6, 2, 3, 2), (2, 3, 3, 1, 1, 0), (1, 2, 2, 4, 1, 1)]


@stored_types
def test_new_tensors_share_nothing_with_their_source(engine, dtype):
    x = X.astype(dtype)
    source = engine.from_matrix(x)
    results = (
        engine.slice_rows(source, 2, 7),
        engine.slice_rows(source, 12, 0),
        engine.clone(source),
        engine.transpose(source),
    )
    engine.zero(source)
    for actual, expected in zip(results, (x[2:9], x[:0], x, x.T), strict=True):
        assert_same(actual, expected)
    assert_same(engine.transpose(x, dtype=np.float32), X.T)


def test_in_jit_a_write_to_a_clone_or_slice_stays_there(engine):
    @jit(engine=engine)
    def overwrite(x):
        copy, rows = dsl.clone(x), dsl.slice_rows(x, 1, 2)
        rows[...] = 5
        x += 1
        return copy, rows

    x = X.copy()
    for actual, expected in zip((*overwrite(x), x), (X, np.full((2, 19), 5, np.float32), X + 1), strict=True):
        assert_same(actual, expected)


@stored_types
def test_writes_keep_the_storage(engine, dtype):
    expected = X.astype(dtype)
    dst = engine.from_matrix(expected)
    leaf, launches = dsl.leaf(dst), engine.stats().launches
    engine.insert_rows(dst, 9, expected[:3] * 2)
    assert engine.stats().launches - launches <= (1 if dtype != np.float16 else 4)  # the tier `cast` converts
    expected[9:] = expected[:3] * 2
    assert_same(value(engine, leaf), expected)
    engine.insert_rows(dst, 0, dst)
    engine.copy_from(dst, X[::-1].astype(np.int8))
    assert_same(value(engine, leaf), X[::-1].astype(dtype))


@stored_types
@pytest.mark.parametrize("kind", LABELS)
def test_gather_and_scatter_skip_what_is_out_of_range(engine, dtype, kind):
    table, labels = X.astype(dtype), LABELS[kind]
    grad, gathered, added = whole(6, 19, dtype=dtype), np.zeros((6, 19), dtype), table.copy()
    for number, label in enumerate(labels.ravel().tolist()):
        if 0 <= label < 12:
            gathered[number] = table[int(label)]
            added[int(label)] += grad[number]
    assert_same(engine.gather_rows(table, labels), gathered)
    dst = engine.from_matrix(table)
    engine.scatter_add_rows(dst, labels, grad)
    assert_equal(dst, added)


def test_a_skipped_index_touches_nothing(engine):
    special = np.array([[-0.0, np.nan, np.inf]], np.float32)
    assert_same(engine.gather_rows(special, np.array([1])), np.zeros((1, 3), np.float32))
    dst = engine.from_matrix(special)
    engine.scatter_add_rows(dst, np.array([-1]), special[:, ::-1])
    assert_same(dst, special)
    assert_same(engine.gather_rows(X[:0], np.array([0, 1])), np.zeros((2, 19), np.float32))
    engine.scatter_add_rows(X[:0].copy(), np.array([0]), X[:1])


def test_repeats_add_up_in_float32(engine):
    dst = engine.create_tensor(2, 3, dtype=np.float16)
    engine.scatter_add_rows(dst, np.ones(3000, np.int32), np.ones((3000, 3), np.float16))
    assert_same(dst, np.array([[0] * 3, [3000] * 3], np.float16))


@pytest.mark.parametrize(("M", "B", "N"), [(5, 3, 17), (1, 4, 1), (3, 0, 2)])
def test_rearrange_3d(engine, M, B, N):
    x, expected = whole(M, B * N), np.empty((B * M, N), np.float32)
    for b, m, n in np.ndindex(B, M, N):
        expected[b * M + m, n] = x[m, b * N + n]
    assert_same(engine.rearrange_3d(x, M, B, N), expected)
    assert_same(engine.rearrange_3d(expected, M, B, N, inverse=True), x)


def with_outputs(C, H, W, k, stride, pad):
    return C, H, W, k, stride, pad, (H + 2 * pad - k) // stride + 1, (W + 2 * pad - k) // stride + 1


def windows(x, C, H, W, k, stride, pad, OH, OW):
    B = x.shape[1]
    out = np.zeros((C * k * k, OH * OW * B), x.dtype)
    for c, i, j, oh, ow, b in np.ndindex(C, k, k, OH, OW, B):
        h, w = oh * stride + i - pad, ow * stride + j - pad
        if 0 <= h < H and 0 <= w < W:
            out[(c * k + i) * k + j, (oh * OW + ow) * B + b] = x[c * H * W + h * W + w, b]
    return out


@pytest.mark.parametrize(("geometry", "batch"), list(zip(GEOMETRIES, itertools.cycle((3, 1, 20)))), ids=str)
def test_im2col_and_its_adjoint(engine, geometry, batch):
    geometry = with_outputs(*geometry)
    x = whole(np.prod(geometry[:3]), batch)
    expected = windows(x, *geometry)
    assert_same(engine.im2col(x, *geometry), expected)
    assert_same(engine.im2col(x, *geometry, dtype=np.float16), expected.astype(np.float16))
    y = whole(*expected.shape, seed=1)
    back = np.asarray(engine.col2im(y, *geometry))
    assert (expected * y).sum() == (x * back).sum()
    numbered = windows(np.arange(1, x.size + 1).reshape(x.shape), *geometry)
    assert_equal(back, np.bincount(numbered.ravel(), y.ravel(), x.size + 1)[1:].reshape(x.shape).astype(np.float32))


def test_a_convolution_never_stores_its_windows(engine):
    geometry = with_outputs(3, 9, 7, 3, 2, 1)
    x, filters, bias = whole(3 * 9 * 7, 5), whole(10, 27), whole(10, 1)
    convolved = dsl.max(dsl.matmul_with_bias(filters, dsl.im2col(x, *geometry), bias), 0)
    report = dsl.explain(engine, convolved)
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)
    assert_equal(value(engine, convolved), np.maximum(filters @ windows(x, *geometry) + bias, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_outer_col(engine, dtype):
    groups, dk, steps = 6, 3, 11
    p, r, scale = (whole(groups * dk, steps, seed=seed, dtype=dtype) for seed in range(3))
    plain, scaled = np.empty((2, groups * dk * dk, steps), dtype)
    for g, i, j in np.ndindex(groups, dk, dk):
        row = g * dk * dk + i * dk + j
        plain[row] = p[g * dk + i] * r[g * dk + j]
        scaled[row] = plain[row] * scale[g * dk]
    assert_same(engine.outer_col(p, r, dk), plain)
    assert_same(engine.outer_col(p, r, dk, scale), scaled)
    assert_same(value(engine, dsl.outer_col(p, r, dk, scale)), scaled)


def test_the_dsl_has_the_same_names(engine):
    geometry = with_outputs(1, 3, 4, 2, 1, 1)
    calls = {
        "slice_rows": (X, 1, 4),
        "clone": (X,),
        "transpose": (X,),
        "gather_rows": (X, LABELS["int64"]),
        "rearrange_3d": (X, 4, 3, 19, True),
        "im2col": (X, *geometry),
        "col2im": (whole(4, 40), *geometry),
    }
    for name, arguments in calls.items():
        expected = np.asarray(getattr(engine, name)(*arguments, dtype=np.int16))
        assert_same(value(engine, getattr(dsl, name)(*arguments, dtype=np.int16)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, x: e.slice_rows(x, 10, 3), r"slice_rows: src has shape \(12, 19\), and needs at least 13 rows"),
        (lambda e, x: e.transpose(X[0]), "a has shape .* two axes"),
        (lambda e, x: e.insert_rows(x, 11, X[:2]), "dst has shape .* at least 13 rows"),
        (lambda e, x: e.insert_rows(x, 0, X[:2, :1]), "src has shape .* 19 columns"),
        (lambda e, x: e.copy_from(x, X.T), r"array has shape \(19, 12\), and needs the shape of dst"),
        (lambda e, x: e.gather_rows(X[0], np.array([0])), "table has shape .* two axes"),
        (lambda e, x: e.scatter_add_rows(x, np.array([0, 1]), X[:1]), r"grad has shape .* \(2, 19\)"),
        (lambda e, x: e.rearrange_3d(x, 12, 2, 9), r"x has shape .* \(12, 18\)"),
        (lambda e, x: e.im2col(x, 1, 4, 4, 2, 1, 0, 3, 3), "C·H·W = 16 rows"),
        (lambda e, x: e.im2col(x, 1, 3, 4, 2, 1, 0, 3, 3), r"\(OH, OW\) is \(3, 3\).* gives \(2, 3\)"),
        (lambda e, x: e.col2im(x, 3, 3, 4, 2, 1, 0, 2, 3), "a multiple of OH·OW = 6 columns"),
        (lambda e, x: e.outer_col(x, x, 5), "a multiple of dk = 5 rows"),
        (lambda e, x: e.outer_col(x, x, 3, X[:4]), "scale has shape .* the shape of p"),
    ],
)
def test_a_bad_operand_is_named_and_nothing_is_written(engine, call, message):
    x = engine.from_matrix(X)
    with refused(ShapeError, "bad-operand", message):
        call(engine, x)
    assert_same(x, X)


def test_bad_numbers_and_types(engine):
    with refused(ShapeError, "bad-length", "start"):
        engine.slice_rows(X, -1, 1)
    with refused(ShapeError, "bad-length", "stride"):
        engine.im2col(X, 1, 3, 4, 2, 0, 0, 2, 3)
    with refused(DTypeError, "bad-index", "not bool"):
        engine.gather_rows(X, X > 0)
    with refused(DTypeError, "dtype-conflict"):
        engine.insert_rows(X.astype(np.int32), 0, X)
