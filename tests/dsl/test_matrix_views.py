"""The 2-D views, each against its formula at (r, c)."""

import numpy as np
import pytest

from exprc import ShapeError, dsl
from tests.helpers import assert_close, assert_equal, refused, softmax, value, whole


def table(rows, cols, formula, dtype=np.float32):
    return np.array([[formula(r, c) for c in range(cols)] for r in range(rows)], dtype)


X = whole(12, 19)


def test_indices_take_the_type_of_what_they_meet(engine):
    assert (dsl.row().shape, dsl.col().shape) == ((None, 1), (1, None))
    expr = dsl.leaf(X) + dsl.row() * 100 + dsl.col() / 2 + dsl.batch()
    assert_equal(value(engine, expr), table(12, 19, lambda r, c: X[r, c] + 100 * r + c / 2))
    assert_equal(value(engine, dsl.row() * 10 + dsl.col(), 3, 4), table(3, 4, lambda r, c: 10 * r + c, np.int64))


def test_one_open_expression_serves_two_grids(engine):
    r = dsl.row() + dsl.col()
    small, large = dsl.compute(engine, (dsl.leaf(X[:2, :3]) * 0 + r, dsl.leaf(X) * 0 + r))
    assert_equal(small, table(2, 3, lambda r, c: r + c))
    assert_equal(large, table(12, 19, lambda r, c: r + c))


def test_a_single_row_fixes_the_grid_unless_a_shape_is_given(engine):
    expr = dsl.leaf(X[:1]) + dsl.row()
    assert_equal(value(engine, expr), X[:1])
    assert_equal(value(engine, expr, 3, 19), table(3, 19, lambda r, c: X[0, c] + r))


def test_broadcasts(engine):
    v, w = engine.from_matrix(X[:, :1]), engine.from_matrix(X[:1])
    assert_equal(value(engine, dsl.row_broadcast(v) * dsl.col_broadcast(w)), X[:, :1] * X[:1])
    assert_equal(value(engine, dsl.row_broadcast(v), 12, 5), table(12, 5, lambda r, c: X[r, 0]))


@pytest.mark.parametrize("n", [2, 4, 12])
def test_rotate_half(engine, n):
    expected = table(12, 19, lambda r, c: -X[r + n // 2, c] if r % n < n // 2 else X[r - n // 2, c])
    assert_equal(value(engine, dsl.rotate_half(X, n)), expected)


def test_row_mod_and_row_access(engine):
    t = whole(7, 25)
    assert_equal(value(engine, dsl.leaf(X) + dsl.row_mod(t, 5)), table(12, 19, lambda r, c: X[r, c] + t[r % 5, c]))
    assert_equal(value(engine, dsl.row_access(t, 4, 3), 8, 25), table(8, 25, lambda r, c: t[4 + r % 3, c]))
    assert_equal(value(engine, dsl.row_mod(t[:, :1], 2), 5, 3), table(5, 3, lambda r, c: t[r % 2, 0]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_row_gather_gives_zero_out_of_range(engine, dtype):
    labels = (np.arange(19) - 3).astype(dtype)[None]
    if dtype is np.float32:
        labels[0, 5] = np.nan
    expected = table(1, 19, lambda r, c: X[int(labels[0, c]), c] if 0 <= labels[0, c] < 12 else 0)
    assert_equal(value(engine, dsl.row_gather(X, labels), 1, 19), expected)
    assert_equal(value(engine, dsl.leaf(X) - dsl.row_gather(dsl.leaf(X) * 2, labels)), X - 2 * expected)
    loss = dsl.col_reduce_max(X) - dsl.row_gather(X, labels)
    assert_equal(dsl.compute_reduce(engine, loss), X.max(0, keepdims=True) - expected)


def test_grouped_reductions(engine):
    assert_equal(value(engine, dsl.grouped_reduce_sum(X, 4)), X.reshape(3, 4, 19).sum(1))
    assert_equal(
        value(engine, dsl.grouped_reduce_max(dsl.leaf(X) * 2, 3) + dsl.row()),
        table(4, 19, lambda r, c: 2 * X[3 * r : 3 * r + 3, c].max() + r),
    )


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (dsl.row_reduce_sum, X.sum(1, keepdims=True)),
        (dsl.row_reduce_max, X.max(1, keepdims=True)),
        (dsl.col_reduce_sum, X.sum(0, keepdims=True)),
        (dsl.col_reduce_max, X.max(0, keepdims=True)),
    ],
)
def test_only_compute_widens_a_line_reduction(engine, view, expected):
    expr = view(X) * 2
    assert expr.shape == expected.shape
    assert_equal(dsl.compute_reduce(engine, expr), expected * 2)
    assert_equal(dsl.compute_reduce(engine, expr, 12, 19), expected * 2)
    assert_equal(value(engine, expr), np.broadcast_to(expected * 2, X.shape))
    assert_equal(value(engine, expr.T), expected.T * 2)
    assert_equal(value(engine, expr.sum()), expected.sum() * 2)


def test_a_reduction_of_a_reduction_sees_its_own_shape(engine):
    total = dsl.col_reduce_sum(dsl.row_reduce_sum(X))
    assert_equal(dsl.compute_reduce(engine, total), X.sum(keepdims=True))
    assert_equal(value(engine, total), np.full((12, 1), X.sum()))


def test_compute_into_accumulates_a_bias_gradient(engine):
    bias = engine.from_matrix(X[:, :1])
    expr = dsl.leaf(bias) + dsl.row_reduce_sum(X)
    before = engine.stats().launches
    assert dsl.compute_into(engine, expr, bias) is bias
    assert engine.stats().launches == before + 1
    assert_equal(bias, X[:, :1] + X.sum(1, keepdims=True))


def test_open_axes_pass_through_line_reductions(engine):
    t = whole(5, 19)
    tiled = table(12, 19, lambda r, c: t[r % 5, c])
    assert_equal(dsl.compute_reduce(engine, dsl.row_reduce_sum(dsl.row_mod(t, 5)), 12, 19), tiled.sum(1, keepdims=True))
    assert_equal(value(engine, dsl.leaf(X) - dsl.col_reduce_sum(dsl.row_mod(t, 5))), X - tiled.sum(0))
    assert_equal(
        value(engine, dsl.leaf(X) + dsl.row_reduce_sum(dsl.row(), dtype=np.float32)),
        table(12, 19, lambda r, c: X[r, c] + 19 * r),
    )
    assert_equal(value(engine, dsl.select(dsl.row() < dsl.col(), X, 0).sum(0)), np.triu(X, 1).sum(0))


@pytest.mark.parametrize("batch", [1, 3])
def test_indices_follow_the_blocks_of_a_batched_matmul(engine, batch):
    q, k, slopes, padding = whole(batch * 7, 4) / 8, whole(batch * 9, 4, seed=1) / 8, whole(2) / 8, whole(1, batch * 9)
    scores = dsl.batch_mod(slopes, 2) * (dsl.col() - dsl.row()) + dsl.matmul(q, k, trans_b=True, batch=batch)
    scores = dsl.select(dsl.col() <= dsl.row(), scores + dsl.batch_col(padding, 9) + dsl.batch(), -np.inf)
    e = dsl.exp(scores - dsl.row_reduce_max(scores))

    def score(r, c):
        b, row = divmod(r, 7)
        return slopes[b % 2] * (c - row) + q[r] @ k[b * 9 + c] + padding[0, b * 9 + c] + b if c <= row else -np.inf

    assert_equal(value(engine, scores), table(batch * 7, 9, score))
    assert_close(value(engine, e / dsl.row_reduce_sum(e)), softmax(table(batch * 7, 9, score, np.float64)))


@pytest.mark.parametrize(
    ("expr", "code"),
    [
        (dsl.row() + dsl.col(), "open-axis"),
        (dsl.row_broadcast(X[:, :1]), "open-axis"),
        (dsl.col_broadcast(X[:1]) + dsl.row(), "open-axis"),
        (dsl.row_mod(X, 3), "open-axis"),
        (dsl.row_gather(X, np.zeros((1, 19), int)), "open-axis"),
        (dsl.row_reduce_sum(X) + dsl.row_reduce_sum(X[:, :5]), "grid-conflict"),
    ],
)
def test_the_grid_is_never_guessed(engine, expr, code):
    with refused(ShapeError, code, r"dsl.compute\(engine, expr, rows, cols\)"):
        dsl.compute(engine, expr)
    assert dsl.compute(engine, expr, 12, 19).shape == (12, 19)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dsl.row_broadcast(X), r"v has shape \(12, 19\), and needs \(rows, 1\)"),
        (lambda: dsl.col_broadcast(X[0]), "needs two axes"),
        (lambda: dsl.rotate_half(X, 5), "even"),
        (lambda: dsl.row_access(X, 10, 3), "at least 13 rows"),
        (lambda: dsl.row_mod(X[:, :4], 3) + X, "19 columns"),
        (lambda: dsl.row_gather(X, np.zeros((1, 4), int)), r"labels has shape \(1, 4\), and needs \(1, 19\)"),
        (lambda: dsl.grouped_reduce_sum(X, 5), "multiple of R = 5"),
        (lambda: dsl.batch_mod(X, 2), "vector"),
        (lambda: dsl.batch_col(X[0, :5], 19) + X, "at least 19 elements"),
    ],
)
def test_a_bad_operand_is_named(engine, build, message):
    with refused(ShapeError, "bad-operand", message):
        dsl.compute(engine, build())
