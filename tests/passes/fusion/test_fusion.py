"""How many kernels a formula takes, and what makes a new one."""

import numpy as np
import pytest

import exprc
from exprc import dsl
from tests.helpers import assert_close, assert_equal, floats, gelu, layer_norm, run_python, softmax, value, whole


def check(engine, kernels, function, *arrays):
    """`function` takes that many kernels, and gives what NumPy gives in float64."""
    jitted = exprc.jit(function, engine=engine)
    report = jitted.explain(*arrays)
    assert len(report.kernels) == kernels, report
    actual, expected = jitted(*arrays), function(*(x.astype("d") if x.dtype.kind == "f" else x for x in arrays))
    for one, other in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        assert_close(one, other, 2e-4)
    return report


@pytest.mark.parametrize("axis", [0, 1, (0, 1)])
def test_softmax_is_one_kernel(engine, axis):
    assert check(engine, 1, lambda x: softmax(x, axis), floats(37, 70)).temporary_bytes == 0


@pytest.mark.parametrize(("axis", "shape"), [(1, (70,)), (0, (37, 1))])
def test_layer_norm_is_one_kernel(engine, axis, shape):
    check(engine, 1, lambda x, g, b: layer_norm(x, g, b, axis), floats(37, 70), floats(*shape), floats(*shape, seed=1))


def test_softmax_and_layer_norm_from_2d_views_are_one_kernel(engine):
    x, gain = engine.from_matrix(floats(37, 70)), engine.from_matrix(floats(37, 1))
    e = dsl.exp(dsl.leaf(x) - dsl.row_reduce_max(x))
    centred = dsl.leaf(x) - dsl.col_reduce_sum(x) / 37
    normalised = centred * dsl.rsqrt(dsl.col_reduce_sum(centred * centred) / 37 + 1e-5) * dsl.row_broadcast(gain)
    wide = np.asarray(x, np.float64)
    for expr, expected in (
        (e / dsl.row_reduce_sum(e), softmax(wide)),
        (normalised, layer_norm(wide, np.asarray(gain), 0, 0)),
    ):
        assert len(dsl.explain(engine, expr).kernels) == 1
        assert_close(value(engine, expr), expected)


def test_rope_is_one_kernel(engine):
    def rope(x, angles):
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    check(engine, 1, rope, floats(2, 3, 10, 16), floats(10, 16))
    x, table = floats(48, 10), floats(16, 10)
    expr = dsl.leaf(x) * dsl.row_mod(table, 16) + dsl.rotate_half(x, 16) * dsl.row_mod(table, 16)
    assert len(dsl.explain(engine, expr).kernels) == 1


def adamw(p, m, v, g, lr=1e-3):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - lr * (m / 0.1 / (np.sqrt(v / 0.001) + 1e-8) + 0.01 * p), m, v


def test_an_adamw_step_is_one_kernel_with_three_outputs(engine):
    state = [floats(37, 70, seed=seed) ** 2 for seed in range(4)]
    check(engine, 1, adamw, *state)

    @exprc.jit(engine=engine)
    def in_place(p, m, v, g):
        p[...], m[...], v[...] = adamw(p, m, v, g)

    report, expected = in_place.explain(*state), adamw(*state)
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)
    in_place(*state)
    for actual, wanted in zip(state, expected, strict=False):
        assert_equal(actual, wanted)


@pytest.mark.parametrize("shape", [(1, 48), (37, 48), (2, 19, 48)])
def test_linear_bias_gelu_is_one_kernel(engine, shape):
    check(engine, 1, lambda x, w, b: gelu(x @ w.T + b), floats(*shape), floats(70, 48), floats(70))


def test_operands_and_an_epilogue_after_a_reshape_fuse_into_the_product(engine):
    def layer(x, w, b):
        return gelu((np.maximum(x, 0).reshape(-1, 48) @ (w * 0.5)).reshape(2, 19, 70) + b)

    check(engine, 1, layer, floats(2, 19, 48), floats(48, 70), floats(70))


def test_a_mask_fuses_into_a_batched_2d_matmul(engine):
    scores = dsl.matmul(floats(60, 8), floats(60, 8, seed=1), trans_b=True, batch=3)
    assert len(dsl.explain(engine, dsl.select(dsl.col() <= dsl.row(), scores * 0.5, -np.inf)).kernels) == 1


def test_statistics_come_out_of_the_kernel_that_uses_them(engine):
    def normalise(x):
        mean = x.mean(1, keepdims=True)
        scale = 1 / np.sqrt(((x - mean) ** 2).mean(1, keepdims=True))
        return mean, (x - mean) * scale, scale

    check(engine, 1, normalise, floats(37, 70))
    check(engine, 1, lambda x: (x.sum(0), x.max(0), x.argmin(0)), floats(37, 70))
    check(engine, 1, lambda x, w: (x * w).sum() / w.sum(), floats(500), floats(500) ** 2)


def test_a_transformer_block_has_no_kernel_to_spare(engine):
    def block(x, qkv, out, up, down):
        q, k, v = (layer_norm(x, 1.0, 0.0) @ qkv).reshape(2, 9, 3, 4, 8).transpose(2, 0, 3, 1, 4)
        x = x + (softmax(q @ k.mT / 3) @ v).transpose(0, 2, 1, 3).reshape(2, 9, 32) @ out
        return x + gelu(layer_norm(x, 1.0, 0.0) @ up) @ down

    weights = [floats(*shape) / 6 for shape in ((32, 96), (32, 32), (32, 64), (64, 32))]
    report = check(engine, 7, block, floats(2, 9, 32), *weights)
    assert [kernel.form for kernel in report.kernels][1:3] == ["matmul", "attention"]


def test_each_cut_says_why(engine):
    report = check(engine, 2, lambda x: x - x.sum(0) - x.sum(1, keepdims=True), floats(37, 70))
    assert "other axes" in report.kernels[0].reason
    assert report.kernels[1].reason == "it is a result"


def test_a_broadcast_result_is_not_computed_again_for_each_copy(engine):
    check(engine, 2, lambda v, w, y: v @ w + y, floats(1, 48), floats(48, 70), floats(37, 70))


def test_writing_one_row_in_place_touches_one_row(engine):
    @exprc.jit(engine=engine)
    def append(cache, position, row):
        cache[position] = row
        return cache.sum(0)

    cache, row = whole(64, 16), whole(1, 16)
    report = append.explain(cache, np.array([5]), row)
    assert ([kernel.form for kernel in report.kernels], report.temporary_bytes) == (["scatter", "reduce"], 0)
    assert_equal(append(cache, np.array([5]), row), cache.sum(0))
    assert_equal(cache[5:6], row)


def test_a_new_scalar_value_compiles_nothing(engine):
    x, ids = dsl.leaf(floats(100)), dsl.leaf(np.arange(100, dtype=np.int32))

    def run(number):
        dsl.compute(engine, (x * (number / 7) + dsl.rparam(float(number)), ids // number < number))
        return engine.stats().compiles

    assert run(3) == run(1) == run(0) == run(-1) == run(10**9)


@pytest.mark.parametrize("function", [softmax, lambda x: softmax(x, 0), lambda x: gelu(x) + x[0], lambda x: x @ x.T])
def test_a_new_shape_compiles_nothing(engine, function):
    """On the GPU, rows that are not whole vectors, or are too short for a workgroup, select another variant."""
    on_cpu = engine.device() is exprc.Device.CPU
    shapes = ((65, 127), (100, 100), (33, 500), (200, 90)) if on_cpu else ((68, 124), (100, 100), (36, 200), (200, 92))
    jitted = exprc.jit(function, engine=engine)
    jitted(floats(64, 128))
    before = engine.stats()
    for shape in shapes:
        assert_close(jitted(floats(*shape)), function(floats(*shape).astype("d")), 2e-4)
    assert engine.stats().compiles == before.compiles
    assert engine.stats().launches == before.launches + 4


@pytest.mark.float64
def test_keys_ignore_sizes_even_ones_and_equal_ones(engine):
    def keys(batch, time, width, out):
        x, w = dsl.leaf(floats(batch, time, width)), dsl.leaf(floats(width, out))
        y = softmax(layer_norm(x, floats(width), 0.0) @ w).reshape(batch * time, out)[::-1] + dsl.arange(out)
        return [kernel.key for kernel in dsl.explain(engine, y).kernels]

    assert keys(2, 3, 5, 7) == keys(4, 4, 4, 4) == keys(1, 1, 1, 1) == keys(1, 300, 1, 2)


def test_keys_are_the_same_in_every_process():
    program = """
        import numpy as np
        from exprc import CpuEngine, dsl
        x = dsl.leaf(np.ones((4, 4), np.float32))
        print([kernel.key for kernel in dsl.explain(CpuEngine(), dsl.exp(x @ x).var(0) + x.T[::2]).kernels])
    """
    assert run_python(program, PYTHONHASHSEED="1").stdout == run_python(program, PYTHONHASHSEED="2").stdout


def test_explain_runs_nothing_and_shows_vector_code(engine):
    before = engine.stats()
    x = dsl.leaf(floats(6, 8))
    report = dsl.explain(engine, dsl.tan(x) + x.prod(1, keepdims=True))
    assert engine.stats() == before
    (kernel,) = report.kernels
    assert (" x float>" if engine.device() is exprc.Device.CPU else "vec4 load") in kernel.source
    assert kernel.key in str(report) and "ends because" in str(report)
    assert "&lt;" in report._repr_html_() and " x float>" not in report._repr_html_()


def test_writes_into_slices_that_lie_apart_share_a_kernel(engine):
    def turned(x, angles):
        result = np.zeros((5, 20), np.float32)
        result[:, :7], result[:, 9:16] = x * np.cos(angles), x * np.sin(angles)
        return result

    def overlapping(x, angles):
        result = np.zeros((5, 20), np.float32)
        result[:, :7], result[:, 6:13] = x * np.cos(angles), x * np.sin(angles)
        return result

    check(engine, 2, turned, floats(5, 7), floats(5, 7, seed=1))
    check(engine, 3, overlapping, floats(5, 7), floats(5, 7, seed=1))


def test_writes_that_share_a_kernel_read_the_old_values(engine):
    def turn(points, a):
        x, y = points[:, 0], points[:, 1]
        points[:, 0], points[:, 1] = x * a - y, x + y * a

    actual, expected = floats(50, 3), floats(50, 3)
    exprc.jit(turn, engine=engine)(actual, floats(50))
    turn(expected, floats(50))
    assert_close(actual, expected)
