"""Each name of the DSL means what NumPy means by it, and bad input is refused where it is written."""

import math

import numpy as np
import pytest

from exprc import BoundsError, DeviceError, DTypeError, ShapeError, dsl
from tests.helpers import assert_close, assert_equal, assert_same, floats, refused, value, whole

X = whole(4, 5, 6)
IDS = np.array([[3, -1], [0, 2]])


def test_functions(engine):
    x = floats(50) * 3
    wide = x.astype(np.float64)
    names = ["exp", "exp2", "expm1", "sin", "cos", "tan", "tanh", "abs", "sign", "floor", "ceil", "round", "trunc"]
    names += ["isnan", "isinf", "isfinite"]
    cases = [(getattr(dsl, name)(x), getattr(np, name)(wide)) for name in names]
    cases += [
        (getattr(dsl, name)(abs(x)), getattr(np, name)(abs(wide))) for name in ["log", "log2", "log10", "log1p", "sqrt"]
    ]
    cases += [
        (dsl.rsqrt(abs(x)), abs(wide) ** -0.5),
        (dsl.erf(x), np.vectorize(math.erf)(wide)),
        (dsl.sigmoid(x), 1 / (1 + np.exp(-wide))),
        (dsl.pow(2, x), 2**wide),
        (dsl.clip(x, -1, 2), wide.clip(-1, 2)),
        (dsl.max(x, 0) + dsl.min(1, x), np.maximum(wide, 0) + np.minimum(1, wide)),
        (dsl.select(x > 0, x, -1), np.where(x > 0, wide, -1)),
    ]
    for actual, (_, expected) in zip(dsl.compute(engine, tuple(expr for expr, _ in cases)), cases, strict=True):
        assert actual.dtype == (bool if expected.dtype == bool else np.float32)
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: (3 - x, 3 / (x + 9), 3 // (x + 9), 3 % (x + 9), -x, +x, abs(x), *divmod(x, 3), X - x),
        lambda x: (1 & x, 1 | x, 1 ^ x, ~x, 1 << (x & 3), 64 >> (x & 3), x << 2, x >> 1, 2 ** (x & 3), x > 1, x != 1),
        lambda x: (x.sum(), x.prod(-1), x.max((0, 2)), x.min(1, keepdims=True), x.any(0), x.all((0, 1)), x.sum(())),
        lambda x: (
            x.argmax(),
            x.argmin(1),
            x.argmax(keepdims=True),
            (x > 0).argmax(-1),
            (x > 0).sum(0),
            (x > 0).max(1),
        ),
        lambda x: (
            x.reshape(-1, 6),
            x.reshape((2, -1)),
            x.transpose(1, 2, 0),
            x.T,
            x.mT,
            x.swapaxes(0, 1),
            x.flatten(),
        ),
        lambda x: (x[1], x[-1, ::-2], x[..., None, 2:100], x[None, :, 1:1], x[1, 2, 3], x[:1].squeeze(), x[()]),
        lambda x: (x[IDS], x[:, IDS], x[IDS, :, IDS], x[1, :, IDS], x[:, IDS, 1], x[[0, 1], ..., None, [2]], x[[]]),
        lambda x: (
            x[0] @ x[1].T,
            x @ x[0, 0],
            x[0, :, 0] @ x,
            x[0, 0] @ x[0, 0],
            X[0].astype("i") @ x.mT,
            (x > 0) @ (x.mT > 0),
        ),
    ],
)
@pytest.mark.float64
def test_operators_and_methods(engine, formula):
    x = X.astype(np.int16)
    for actual, expected in zip(dsl.compute(engine, formula(dsl.leaf(x))), formula(x), strict=True):
        assert_equal(actual, expected)


@pytest.mark.float64
def test_statistics(engine):
    def statistics(x):
        return x.mean(), x.mean((0, 2), keepdims=True), x.var(1), x.var(-1, ddof=1), x.std(0), x.sum(0, np.float64)

    for x in (X, X.astype(np.int8)):
        for actual, expected in zip(dsl.compute(engine, statistics(dsl.leaf(x))), statistics(x), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected)


def test_joins_and_pads(engine):
    ints = X.astype(np.int8)
    assert_equal(value(engine, dsl.concat([X, ints[:, :2], X[:, :0]], 1)), np.concatenate([X, ints[:, :2]], 1))
    assert_equal(value(engine, dsl.concat([X, X[0]], None)), np.concatenate([X, X[0]], None))
    assert_equal(value(engine, dsl.stack([X, dsl.leaf(X) * 2], -1)), np.stack([X, X * 2], -1))
    assert_equal(value(engine, dsl.broadcast_to(X[:, :1], (2, 4, 3, 6))), np.broadcast_to(X[:, :1], (2, 4, 3, 6)))
    for widths in (1, (2, 0), ((0, 0), (1, 2), (0, 3))):
        assert_equal(value(engine, dsl.pad(X, widths, constant_values=7)), np.pad(X, widths, constant_values=7))


def test_scatter(engine):
    rows, values = np.array([2, 0, 2, -1]), whole(4, 5, 6, seed=1)
    replaced, increased = X.copy(), X.copy()
    replaced[rows] = values
    np.add.at(increased, rows, values)
    x = X.copy()
    assert_equal(value(engine, dsl.scatter(x, rows, values)), replaced)
    assert_equal(value(engine, dsl.scatter_add(x, rows, values)), increased)
    assert_equal(x, X)
    dsl.compute_into(engine, dsl.scatter_add(x, rows, values), x)
    assert_equal(x, increased)
    assert_equal(value(engine, dsl.scatter_add(dsl.zeros(4, int), rows, 1)), np.array([1, 0, 2, 1]))


@pytest.mark.float64
def test_makers(engine):
    assert_same(value(engine, dsl.zeros((2, 3))), np.zeros((2, 3)))
    assert_same(value(engine, dsl.ones(3, np.int8)), np.ones(3, np.int8))
    for fill in (2, 2.5, True, np.float32(1)):
        assert_same(value(engine, dsl.full((2, 1), fill)), np.full((2, 1), fill))
    for bounds in ((5,), (2, 9), (9, 2, -3), (3, 3), (5, 1), (0, 1, 0.1), (0.5, 7)):
        assert_same(value(engine, dsl.arange(*bounds)), np.arange(*bounds))
    assert_same(value(engine, dsl.arange(0, 1, 0.1, np.float32)), np.arange(0, 1, 0.1, np.float32))


@pytest.mark.float64
def test_makers_are_not_stored(engine):
    noise = dsl.normal((30, 30), 1)
    report = dsl.explain(engine, noise + noise.T + dsl.ones(30) + dsl.arange(30))
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.float64
def test_random_makers_have_their_distributions(engine, dtype):
    count = 400_000
    uniform, normal = (value(engine, maker(count, 7, dtype)) for maker in (dsl.uniform, dsl.normal))
    assert uniform.dtype == normal.dtype == dtype and uniform.min() >= 0 and uniform.max() < 1
    ranks, bound = (np.arange(count) + 0.5) / count, 2 / math.sqrt(count)  # Kolmogorov-Smirnov at 0.1%
    assert abs(np.sort(uniform) - ranks).max() < bound
    assert abs(np.vectorize(math.erf)(np.sort(normal) / math.sqrt(2)) / 2 + 0.5 - ranks).max() < bound
    other = value(engine, dsl.uniform(count, 8, dtype))
    correlations = np.corrcoef([uniform[1:], uniform[:-1], other[1:], other[:-1], normal[1:]])
    assert abs(correlations - np.eye(5)).max() < 2 * bound


def test_a_random_element_depends_on_its_seed_and_index_alone(engine):
    flat = value(engine, dsl.uniform(60, 3))
    assert_same(value(engine, dsl.uniform((6, 10), dsl.leaf(np.array(3))).T[2:]), flat.reshape(6, 10).T[2:])
    assert not np.array_equal(value(engine, dsl.uniform(60, 3 + 2**40)), flat)


def test_an_expression_describes_itself():
    x = dsl.leaf(X)[0] > 0
    assert (x.shape, x.ndim, x.dtype, len(x), x.size) == ((5, 6), 2, np.dtype(bool), 5, 30)
    assert repr(x) == "Expr(shape=(5, 6), dtype=bool)"


def test_rparam_takes_the_type_of_the_array(engine):
    for number in (0.1, np.float64(0.1)):
        assert_same(value(engine, dsl.leaf(X) * (1 - dsl.rparam(number))), X * (1 - 0.1))


def test_compute_takes_a_shape_and_dtypes(engine):
    x = dsl.leaf(X[0, 0])
    assert_same(value(engine, x, 2, 6, dtype=np.int8), np.tile(X[0, 0], (2, 1)).astype(np.int8))
    first, second, third = dsl.compute(engine, (x, x, x + 1), dtype=(None, None, np.float64))
    assert [t.dtype for t in (first, second, third)] == [np.float32, np.float32, np.float64]
    assert not np.shares_memory(first, second) and not np.shares_memory(first, X)
    assert_same(second, X[0, 0])


def test_leaves_are_read_at_compute(engine):
    x = np.zeros(3, np.float32)
    expr = dsl.leaf(x) + 1
    x[:] = 4
    assert_same(value(engine, expr), np.full(3, 5, np.float32))


def test_augmented_assignment_changes_neither_the_leaf_nor_other_names(engine):
    x = np.zeros(3, np.float32)
    expr = other = dsl.leaf(x)
    expr += 1
    assert (value(engine, expr).sum(), value(engine, other).sum(), x.sum()) == (3, 0, 0)


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_array_out_of_range(engine, index):
    ids = np.zeros(37, np.int64)
    ids[-1] = index
    for expr in (dsl.leaf(X)[ids], dsl.leaf(X[:, 0, 0])[ids], dsl.ones(4)[ids], dsl.scatter(X, ids, 1)):
        with refused(BoundsError, "index-out-of-range"):
            value(engine, expr)
    assert_equal(value(engine, dsl.leaf(X)[ids[:-1]]), X[ids[:-1]])


@pytest.mark.parametrize(
    ("build", "error", "code", "message"),
    [
        (lambda x: x[0] + x[0, :, 0], ValueError, "shape-conflict", r"add \(5, 6\) and \(5,\).*\n.*b\[:, None\]"),
        (lambda x: x @ x, ValueError, "shape-conflict", "6 and 5"),
        (lambda x: x @ 2, ValueError, "shape-conflict", "scale"),
        (lambda x: x.reshape(7, -1), ValueError, "bad-reshape", None),
        (lambda x: x.reshape(7, 7), ValueError, "bad-reshape", "120 elements"),
        (lambda x: x.sum(3), IndexError, "bad-axis", "axis 3"),
        (lambda x: x.sum((0, 0)), ValueError, "bad-axis", "twice"),
        (lambda x: x.sum(1.0), TypeError, "not-an-integer", None),
        (lambda x: x.transpose(0, 1), ValueError, "bad-axis", None),
        (lambda x: x[0, 0].mT, ValueError, "bad-axis", None),
        (lambda x: x[4], IndexError, "index-out-of-range", "index 4"),
        (lambda x: x[0, 0, 0, 0], IndexError, "bad-index", None),
        (lambda x: x[x > 0], TypeError, "bad-index", "select"),
        (lambda x: x[x], TypeError, "bad-index", "integers"),
        (lambda x: x[::0], ValueError, "bad-index", None),
        (lambda x: x & x, TypeError, "dtype-conflict", "float32"),
        (lambda x: x + np.timedelta64(1, "s"), TypeError, "unsupported-dtype", "timedelta"),
        (lambda x: x + "one", TypeError, "unsupported-dtype", None),
        (lambda x: x + None, TypeError, "not-an-array", "NoneType"),
        (lambda x: x + [[1], [1, 2]], ValueError, "ragged-array", None),  # noqa: RUF005
        (lambda x: x + np.ma.ones(6), TypeError, "unsupported-array", "MaskedArray"),
        (lambda x: x.astype("fraction"), TypeError, "unsupported-dtype", None),
        (lambda x: x.astype(int) ** -1, ValueError, "negative-power", None),
        (lambda x: bool(x > 0), TypeError, "data-dependent", "select"),
        (lambda x: np.asarray(x), TypeError, "data-dependent", "compute"),
        (lambda x: x.__setitem__(0, 1), ValueError, "not-tracing", "compute_into"),
        (lambda x: dsl.concat([x, x[:, 1:]]), ValueError, "shape-conflict", None),
        (lambda x: dsl.concat([]), ValueError, "nothing-to-join", None),
        (lambda x: dsl.pad(x, -1), ValueError, "bad-length", None),
        (lambda x: dsl.pad(x, (1, 2, 3)), ValueError, "bad-pad", None),
        (lambda x: dsl.broadcast_to(x, (5, 6)), ValueError, "shape-conflict", None),
        (lambda x: dsl.zeros(-1), ValueError, "bad-length", None),
        (lambda x: dsl.arange(0, 1, 0), ValueError, "bad-range", None),
        (lambda x: dsl.uniform(3, 0.5), TypeError, "bad-seed", None),
        (lambda x: dsl.uniform(3, 0, int), TypeError, "dtype-conflict", None),
        (lambda x: dsl.rparam(X), TypeError, "not-a-number", None),
    ],
)
def test_bad_input_is_refused_where_it_is_written(build, error, code, message):
    with refused(error, code, message):
        build(dsl.leaf(X))


def test_a_refused_compute_writes_nothing(engine, new_engine):
    out, other = np.full((5, 6), 9, np.float32), np.full((5, 6), 9, np.int32)
    good = dsl.leaf(X[0])
    for exprs, outs, error, code in [
        ((good, good), (out, other), DTypeError, "dtype-conflict"),
        ((good, dsl.leaf(X)), (out, out.copy()), ShapeError, "shape-conflict"),
        ((good, good), (out, out), ValueError, "outputs-overlap"),
        ((good, good), (out, out[::-1]), ValueError, "outputs-overlap"),
        (good, np.lib.stride_tricks.as_strided(out, strides=(4, 4)), ValueError, "outputs-overlap"),
        ((good, good), (out,), ValueError, "count-mismatch"),
        ((good, good), (out, [1, 2]), DTypeError, "not-an-array"),
        (good + new_engine().from_matrix(X[0]), out, DeviceError, "wrong-engine"),
        ((good, good), (out, new_engine().from_matrix(X[0])), DeviceError, "wrong-engine"),
    ]:
        with refused(error, code):
            dsl.compute_into(engine, exprs, outs)
    assert (out == 9).all() and (other == 9).all()


def test_the_engine_comes_first():
    with refused(DTypeError, "not-an-engine"):
        dsl.compute(dsl.leaf(X), dsl.leaf(X))


def test_swapaxes_and_reflected_divmod(engine):
    x = np.float32([[1, -2, 4]])
    assert_same(value(engine, dsl.swapaxes(x, 0, 1)), x.T)
    assert_same(value(engine, dsl.stack(divmod(3, dsl.leaf(x)))), np.stack(divmod(3, x)))
