"""`cumsum` and the state scans, each against its formula written as loops."""

import numpy as np
import pytest

from exprc import CpuEngine, ShapeError, dsl, grad, jit
from tests.helpers import assert_close, assert_equal, assert_same, floats, refused, value, whole
from tests.stacks import sweep_on_gpus, sweep_on_older_cpus


def small(*shape, seed=0, dtype=np.float32):
    """So small that the scans' sums of products are exact in float32."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def boundaries(batch, steps):
    starts = np.random.default_rng(steps).random((1, batch * steps)) < 3 / max(steps, 6)
    starts[:, :1] = True
    return starts.astype(np.float32) * -2


def prefix(k, v, p, r, dk, heads, causal=True, a0=None, b0=None, boundary=None):
    rows, steps = k.shape
    out, last_a, last_b = np.zeros((5, rows, steps)), np.zeros((rows, dk)), np.zeros((rows, dk))
    for head in range(rows // dk):
        own = slice(head * dk, (head + 1) * dk)
        a, b = (
            np.zeros((dk, dk)) if x is None else np.tile(x, (rows // len(x), 1))[own].astype(float) for x in (a0, b0)
        )
        ks, vs, ps, rs = (x[own].astype(float) for x in (k, v, p, r))
        if not causal:
            a, b = a + ks @ ks.T, b + vs @ ks.T
        for t in range(steps):
            if causal and boundary is not None and boundary[0, head // heads * steps + t]:
                a, b = np.zeros((2, dk, dk))
            if causal:
                a, b = a + np.outer(ks[:, t], ks[:, t]), b + np.outer(vs[:, t], ks[:, t])
            out[:3, own, t] = b @ ps[:, t], a @ ps[:, t], b.T @ rs[:, t]
            out[3, own, t], out[4, own, t] = ps[:, t] @ a @ ps[:, t], rs[:, t] @ b @ ps[:, t]
        last_a[own], last_b[own] = a, b
    return out.reshape(5 * rows, steps), last_a, last_b


def suffix(d, x, y, dk, heads, causal=True, boundary=None):
    rows, steps = x.shape
    out = np.zeros((3, rows, steps))
    for head in range(rows // dk):
        own, state = slice(head * dk, (head + 1) * dk), 0
        for t in reversed(range(steps)):
            state = d[head * dk * dk : (head + 1) * dk * dk, t].reshape(dk, dk).astype(float) + (state if causal else 0)
            out[:, own, t] = state @ x[own, t], state @ y[own, t], state.T @ y[own, t]
            if boundary is not None and boundary[0, head // heads * steps + t]:
                state = 0
    return out.reshape(3 * rows, steps)


@pytest.mark.parametrize("shape", [(1,), (33,), (70001,), (3, 2500), (37, 131), (2, 600, 19), (0, 4), (4, 0), ()])
def test_cumsum_along_every_axis(target_engine, shape):
    x = whole(*shape)
    for axis in (None, *range(x.ndim)):
        assert_equal(value(target_engine, (dsl.leaf(x) * 2).cumsum(axis) + 1), (x * 2).cumsum(axis) + 1)


@pytest.mark.float64
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.int64, np.float16, np.float64])
def test_cumsum_has_numpys_dtypes(engine, dtype):
    x = abs(whole(5, 70)).astype(dtype)
    for axis, wanted in ((0, None), (1, None), (1, dtype)):
        assert_same(
            jit(np.cumsum, engine=engine)(x, axis, dtype=x.dtype if wanted else None), np.cumsum(x, axis, wanted)
        )
    assert_same(jit(lambda x: np.add.accumulate(x), engine=engine)(x), np.add.accumulate(x))


@pytest.mark.parametrize("columns", [2, 8, 9])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int32])
def test_cumsum_down_a_few_columns(target_engine, columns, dtype):
    x = small(1501, columns, dtype=dtype)
    assert_same(value(target_engine, dsl.leaf(x).cumsum(0, dtype)), x.cumsum(0, dtype))


@pytest.mark.parametrize("shared", [True, False])
def test_resets_and_gradients_down_a_few_columns(target_engine, shared):
    x, weights = small(1501, 3), small(1501, 3, seed=1)
    resets = np.random.default_rng(0).random((1501, 1 if shared else 3)) < 0.01
    sums, gradient = x.copy(), weights.copy()
    for step in range(1, len(x)):
        sums[step] += sums[step - 1] * ~resets[step]
        gradient[-1 - step] += gradient[-step] * ~resets[-step]
    assert_equal(value(target_engine, dsl.leaf(x).cumsum(0, resets=resets)), sums)
    backward = jit(grad(lambda x: (dsl.leaf(x).cumsum(0, resets=resets) * weights).sum()), engine=target_engine)
    assert_equal(backward(x), gradient)


def test_cumsum_keeps_infinities_and_nans_in_place(engine):
    x = whole(3, 3000)
    x[0, 700], x[1, 70], x[1, 2000], x[2, 2999] = np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_equal(value(engine, dsl.leaf(x).cumsum(1)), x.cumsum(1))


@pytest.mark.parametrize("shape", [(1_000_000, 1), (300_000, 3), (60_000, 16)])
def test_a_long_cumsum_stays_accurate(engine, shape):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(value(engine, dsl.leaf(x).cumsum(0)), x.cumsum(0, np.float64), rtol=5e-7)


def test_cumsum_of_views_into_its_own_input(engine):
    x = whole(40, 40)
    tensor = engine.from_matrix(x)
    dsl.compute_into(engine, dsl.leaf(tensor).T[:, ::-1].cumsum(1)[:, ::-1], tensor)
    assert_equal(tensor, x.T[:, ::-1].cumsum(1)[:, ::-1])


def test_scans_meet_reductions_products_and_each_other(engine):
    def formula(x):
        sums = x.cumsum(1)
        return sums - x.sum(1, keepdims=True), sums.cumsum(0).max(1), (x @ x.T).cumsum(1) @ x, x[0].cumsum() * x

    for actual, expected in zip(jit(formula, engine=engine)(x := small(19, 23)), formula(x), strict=True):
        assert_equal(actual, expected)


@pytest.mark.parametrize("features", [5, 128, 130])
def test_a_state_that_is_summed_at_each_step_is_not_stored(engine, features):
    def linear_attention(q, k, v):
        return (np.cumsum(k[..., :, None] * v[..., None, :], 1) * q[..., None]).sum(-2)

    q, k, v = small(2, 75, features), small(2, 75, features, seed=1), small(2, 75, 21)
    fused = jit(linear_attention, engine=engine)
    assert_equal(fused(q, k, v), linear_attention(q, k, v))
    report = fused.explain(q, k, v)
    assert [kernel.form for kernel in report.kernels] == ["scan"] * (1 + (features > 128))
    assert report.temporary_bytes <= 2 * v.nbytes


# batch, heads, dk, steps
SIZES = [
    pytest.param(2, 3, 5, 37, marks=[sweep_on_gpus, sweep_on_older_cpus]),
    (3, 2, 33, 70),
    pytest.param(1, 1, 1, 1, marks=sweep_on_older_cpus),
    pytest.param(1, 1, 3, 1500, marks=sweep_on_older_cpus),
    pytest.param(1, 2, 128, 19, marks=sweep_on_older_cpus),
    pytest.param(2, 2, 4, 0, marks=sweep_on_older_cpus),
]


@pytest.mark.parametrize(("batch", "heads", "dk", "steps"), SIZES)
@pytest.mark.parametrize("causal", [True, False])
def test_prefix_scan(target_engine, batch, heads, dk, steps, causal):
    vectors = [small(batch * heads * dk, steps, seed=n) for n in range(4)]
    given = {
        "a0": small(batch * heads * dk, dk),
        "b0": small(heads * dk, dk, seed=1),
        "boundary": boundaries(batch, steps),
    }
    for options in ({}, given):
        actual = target_engine.scan_prefix_outer(*vectors, dk, heads, causal, return_state=True, **options)
        for tensor, expected in zip(actual, prefix(*vectors, dk, heads, causal, **options), strict=True):
            assert_equal(tensor, expected.astype(np.float32))


@pytest.mark.parametrize(("batch", "heads", "dk", "steps"), SIZES)
@pytest.mark.parametrize("causal", [True, False])
def test_suffix_scan(target_engine, batch, heads, dk, steps, causal):
    rows = batch * heads * dk
    operands = small(rows * dk, steps), small(rows, steps, seed=1), small(rows, steps, seed=2)
    for boundary in (None, boundaries(batch, steps)):
        actual = target_engine.scan_suffix_outer(*operands, dk, heads, causal, boundary)
        assert_equal(actual, suffix(*operands, dk, heads, causal, boundary).astype(np.float32))


def test_general_variants(engine, only_general):
    only_general(engine)
    vectors, boundary = [small(10, 1100, seed=n) for n in range(4)], boundaries(1, 1100)
    actual = value(engine, dsl.scan_prefix_outer(*vectors, 5, 2, boundary=boundary))
    assert_equal(actual, prefix(*vectors, 5, 2, boundary=boundary)[0].astype(np.float32))
    actual = value(engine, dsl.scan_suffix_outer(d := small(50, 1100), *vectors[:2], 5, 2, boundary=boundary))
    assert_equal(actual, suffix(d, *vectors[:2], 5, 2, boundary=boundary).astype(np.float32))
    assert_equal(value(engine, dsl.leaf(x := whole(50_000)).cumsum()), x.cumsum())


def test_float16_operands_have_float32_states(engine):
    vectors = [(floats(12, 300, seed=n) * 20).astype(np.float16) for n in range(4)]
    expected = prefix(*vectors, 3, 2)[0]
    actual = engine.scan_prefix_outer(*vectors, 3, 2, dtype=np.float32)
    assert_close(
        np.asarray(actual) / abs(expected).max(1, keepdims=True), expected / abs(expected).max(1, keepdims=True)
    )
    d, x = whole(36, 300, dtype=np.float16), small(12, 300, dtype=np.float16)
    assert_equal(engine.scan_suffix_outer(d, x, x, 3, 2), suffix(d, x, x, 3, 2).astype(np.float16))


def test_a_boundary_keeps_a_nan_in_its_document(engine):
    vectors, boundary = [small(4, 1200, seed=n) for n in range(4)], np.arange(1200)[None] == 90
    clean = prefix(*vectors, 4, 1, boundary=boundary)
    vectors[0][1, 50] = np.nan
    out, *states = engine.scan_prefix_outer(*vectors, 4, 1, boundary=boundary, return_state=True)
    assert np.isnan(np.asarray(out)[0, 50:90]).all()
    assert_equal(np.asarray(out)[:, 90:], clean[0][:, 90:].astype(np.float32))
    assert_equal(states, np.float32(clean[1:]))


def test_decoding_carries_the_states(engine):
    vectors, states, columns = [small(12, 6, seed=n) for n in range(4)], (None, None), []
    for t in range(6):
        out, *states = engine.scan_prefix_outer(*(x[:, t : t + 1] for x in vectors), 3, 2, True, *states, None, True)
        columns.append(np.asarray(out))
    assert_equal(np.hstack(columns), prefix(*vectors, 3, 2)[0].astype(np.float32))


def test_bits_do_not_depend_on_threads():
    x = floats(300_000)
    assert_same(*(value(CpuEngine(threads), dsl.leaf(x).cumsum()) for threads in (1, 3)))


def test_bad_operands_are_named(engine):
    x, d = small(12, 5), small(36, 5)
    for call, message in (
        (lambda: engine.scan_prefix_outer(x, x, x, x, 5, 2), r"k has shape \(12, 5\), and needs a multiple"),
        (lambda: engine.scan_prefix_outer(x, x, x[:, :4], x, 3, 2), r"p has shape \(12, 4\), and needs \(12, 5\)"),
        (lambda: engine.scan_prefix_outer(x[0], x, x, x, 3, 2), "k has shape .* two axes"),
        (lambda: engine.scan_prefix_outer(x, x, x, x, 3, 2, b0=x), r"b0 .* needs \(12, 3\), or \(6, 3\)"),
        (lambda: engine.scan_prefix_outer(x, x, x, x, 3, 2, boundary=x[:1]), r"boundary .* \(1, 10\)"),
        (lambda: engine.scan_suffix_outer(x, x, x, 3, 2), r"d has shape \(12, 5\), and needs \(36, 5\)"),
        (lambda: engine.scan_suffix_outer(d, x, d, 3, 2), "y has shape"),
    ):
        with refused(ShapeError, "bad-operand", message):
            call()
    with refused(ShapeError, "bad-length", "dk"):
        engine.scan_suffix_outer(d, x, x, 0, 2)


def test_a_long_weighted_scan_stays_accurate(engine):
    x = np.full((16, 2, 50_000), 0.1, np.float32)
    np.testing.assert_allclose(value(engine, (dsl.leaf(x).cumsum(-1) * x[0, :, :1]).sum(1))[:, -1], 1000, rtol=2e-5)
