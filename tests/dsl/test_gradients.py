"""Gradients of every op, view and kernel form: by finite differences in float64, and on each engine in float32."""

import numpy as np
import pytest

import exprc
from exprc import (
    CpuEngine,
    DTypeError,
    ExprcError,
    ShapeError,
    dsl,
    grad,
    gradcheck,
    jit,
    stop_gradient,
    value_and_grad,
)
from exprc.array.expr import Expr
from exprc.ir.builders.elementwise import apply
from exprc.ir.graph.elementwise.op_table import OPS
from tests.helpers import assert_close, assert_equal, floats, python_runs, refused, softmax, value
from tests.stacks import slow_on_gpus, sweep_on_gpus

IDS = np.array([[3, 0, 3], [1, 3, -1]])
STARTS = np.array([[0, 0, 1, 0, 0, 1, 0, 0, 0, 1]])


def gives_floats(op):
    try:
        return apply(op.name, *[dsl.leaf(np.ones(2))._node] * op.arity).dtype.kind == "f" and op.name != "where"
    except DTypeError:
        return False


def check(engine, function, *inputs):
    if isinstance(engine, CpuEngine):
        assert gradcheck(engine, function, *(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
    assert gradcheck(engine, function, *inputs)


@pytest.mark.parametrize("op", list(filter(gives_floats, OPS.values())), ids=str)
def test_every_op(engine, op):
    low, high = (0.3, 3) if op.domain[0] >= -1 or op.name == "power" else (-1.4, 1.4)
    low, high = {(-1, 1): (-0.8, 0.8), (0, 1): (0.2, 0.8), (1, 5): (1.3, 3)}.get(op.domain, (low, high))
    random = np.random.default_rng(1)
    operands = [random.uniform(low, high, shape).astype(np.float32) for shape in [(3, 5), (5,)][: op.arity]]
    check(engine, lambda *x: Expr(apply(op.name, *(each._node for each in x))), *operands)


def assigned(x, y):
    return dsl.scatter(x, np.array([2, 0, 2]), y) * dsl.scatter_add(x, np.array([1, 1, 3]), y)


def attend(q, k, v, score=lambda scores: scores, window=None):
    behind = dsl.arange(q.shape[-2])[:, None] + (k.shape[-2] - q.shape[-2]) - dsl.arange(k.shape[-2])
    return softmax(np.where((behind >= 0) & (behind < (window or 10**6)), score(q @ k.mT), -np.inf)) @ v


def log_sum_exp_too(q, k, v):
    scores = q @ k.mT
    peak = scores.max(-1, keepdims=True)
    mass = (weights := np.exp(scores - peak)).sum(-1, keepdims=True)
    return weights / mass @ v, peak + np.log(mass)


def second_order(function):
    return lambda *x: grad(lambda *x: (function(*x) ** 2).sum())(*x)


QKV = (2, 7, 3), (2, 9, 3), (2, 9, 5)
FORMULAS = {
    "select": (lambda x, y: dsl.select(x > y, x * y, y).clip(-0.5, 0.7), (4, 5), (4, 1)),
    "stretched axes": (lambda x, y: x * y + x, (1, 5, 1), (4, 1, 3)),
    "one value twice": (lambda x: x * x + dsl.exp(x) * dsl.exp(x), (4,)),
    "sums": (lambda x: (x.sum(), x.mean(0), x.var((0, 2), keepdims=True), x.std(-1)), (3, 4, 5)),
    "extremes": (lambda x: (x.max(), x.min(1), (x * 2).max((0, 2))), (3, 4, 5)),
    "product": (lambda x: (x.prod(1), (x * (dsl.arange(4) != 1)).prod(1), (x * (dsl.arange(4) > 1)).prod(1)), (3, 4)),
    "transposes": (
        lambda x: (x.transpose(1, 2, 0).reshape(4, -1), x.T[None], x.reshape(-1).broadcast_to(2, 60)),
        (3, 4, 5),
    ),
    "slices": (lambda x: (x[1:, ::-2] * x[:-1, ::2], x[0], x.T.reshape(2, -1)[1, 2:], x[:, 0:0], x), (4, 5)),
    "joins": (lambda x, y: (dsl.concat([x, y, x], 1), dsl.stack([x] * 9), dsl.pad(x, 2, y[0, 0])), (3, 2), (3, 4)),
    "gathers": (lambda x: (x[IDS], (x * x)[:, IDS], x[IDS, IDS], x.T[1:][IDS[1, :1]][0]), (4, 5)),
    "scatters": (assigned, (4, 5), (3, 5)),
    "casts": (lambda x: x.astype(np.float32) * x.astype(np.int32), (4,)),
    "matrices": (lambda a, b, v: (a @ b, a @ v, v @ b, v @ v), (7, 5), (5, 6), (5,)),
    "batches": (lambda a, b, w: (a @ b, a @ w, w @ b), (2, 1, 3, 4), (3, 4, 5), (4, 4)),
    "two layers": (lambda x, w, b: dsl.tanh(dsl.tanh(x @ w + b) @ w.T) + x, (2, 9, 6), (6, 7), (7,)),
    "softmax": (lambda x, w: (softmax(x, 0), softmax(x @ w)), (4, 5), (5, 3)),
    "2-D views": (
        lambda x, t: (
            dsl.rotate_half(x, 2) * dsl.row_mod(t, 2) + dsl.row_reduce_max(x) * dsl.col() + dsl.row_gather(x, IDS[:1])
        ),
        (4, 3),
        (2, 3),
    ),
    "grouped": (lambda x: (dsl.grouped_reduce_max(x, 2), dsl.batched_matmul(x, x, 2, True, False, 0.5)), (4, 3)),
    "moving": (lambda x: (dsl.gather_rows(x, IDS), dsl.outer_col(x, x, 2, x), dsl.rearrange_3d(x, 4, 2, 3)), (4, 6)),
    "windows": (lambda x: dsl.col2im(dsl.im2col(x, 2, 3, 3, 2, 1, 1, 4, 4) ** 2, 2, 3, 3, 2, 1, 1, 4, 4), (18, 2)),
    "cumsum": (lambda x: (x.cumsum(0) * x.cumsum(1), x.cumsum()), (4, 5)),
    "prefix scan": (
        lambda k, v, p, r, a, b: dsl.scan_prefix_outer(k, v, p, r, 3, 2, True, a, b, STARTS, return_state=True),
        *[(12, 5)] * 4,
        (12, 3),
        (6, 3),
    ),
    "suffix scan": (lambda d, x, y: dsl.scan_suffix_outer(d, x, y, 3, 1, True, STARTS), (18, 5), (6, 5), (6, 5)),
    "attention": (lambda q, k, v: softmax(q @ k.mT) @ v, *QKV),
    "causal attention": (attend, (70, 3), (131, 3), (131, 5)),
    "one query": (lambda q, k, v: attend(q, k, v, window=1500), (1, 3), (2500, 3), (2500, 2)),
    "self-attention": (lambda x: attend(x, x, x, window=3), (2, 7, 3)),
    "soft-capping": (lambda q, k, v: attend(q, k, v, lambda scores: 2 * dsl.tanh(scores / 2)), *QKV),
    "learned scores": (
        lambda q, k, v, heat, keys, pairs: attend(q, k, v, lambda scores: scores * heat + keys + pairs),
        *QKV,
        (2, 1, 1),
        (9,),
        (7, 9),
    ),
    "two products": (lambda q, k, v: attend(q, k, v, lambda scores: scores * (q[..., :2] @ v[..., :2].mT)), *QKV),
    "grouped heads": (attend, (2, 3, 7, 4), (2, 1, 7, 4), (2, 1, 7, 4)),
    "shared scores": (attend, (7, 4), (7, 4), (3, 7, 2)),
    "log-sum-exp": (log_sum_exp_too, *QKV),
    "second order": (second_order(lambda x, w: dsl.sin(x @ w).cumsum(0)[IDS].max(0)), (4, 3), (3, 5)),
    "second order of attention": (second_order(attend), *QKV),
}


def marks_of(name):
    """Each attention brings four or five large shaders, which differ only in how they score."""
    is_long = name in ("two products", "learned scores", "second order of attention", "self-attention", "soft-capping")
    repeats_others = name in ("attention", "shared scores", "two layers", "second order")
    marks = [pytest.mark.float64] * (name == "casts") + [slow_on_gpus] * is_long
    return marks + [sweep_on_gpus] * repeats_others


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in FORMULAS])
def test_formulas(engine, name):
    function, *shapes = FORMULAS[name]
    check(engine, function, *(floats(*shape, seed=seed) for seed, shape in enumerate(shapes)))


def test_attention_on_every_target_and_in_general_variants(target_engine, only_general):
    operands = [floats(2, 70, 5, seed=seed) for seed in range(3)]
    assert gradcheck(target_engine, attend, *operands)
    tensors = [*map(dsl.leaf, operands)]
    expected = dsl.compute(CpuEngine(), grad(lambda *x: (attend(*x, window=9) ** 2).sum(), (0, 1, 2))(*tensors))
    actual = dsl.compute(
        only_general(target_engine), grad(lambda *x: (attend(*x, window=9) ** 2).sum(), (0, 1, 2))(*tensors)
    )
    assert_close(np.array(actual), np.array(expected), 1e-4)


def test_masked_keys_reach_no_gradient(engine):
    q, k, v = (floats(40, 4, seed=seed) for seed in range(3))
    function = jit(
        grad(lambda q, k, v: (softmax(np.where(dsl.arange(len(k)) < 30, q @ k.mT, -np.inf)) @ v).sum(), (0, 1, 2)),
        engine=engine,
    )
    clean = function(q, k, v)
    k[30:] = v[30:] = np.nan
    assert_close(np.array(function(q, k, v)), np.array(clean))


def linear_attention(q, k, v):
    return (np.cumsum(k[..., :, None] * v[..., None, :], -3) * q[..., None]).sum(-2)


@pytest.mark.parametrize(
    "mix", [attend, linear_attention, lambda q, k, v: attend(q, k, v, lambda s: dsl.tanh(s) * q[0, 0, 0])]
)
def test_backward_passes_are_linear_in_memory(mix):
    def loss(x, w):
        return (mix(*(x @ w).reshape(2, -1, 3, 32).transpose(2, 0, 1, 3)) ** 2).sum()

    x = np.zeros((2, 8192, 32), np.float32)
    assert value_and_grad(loss, (0, 1)).explain(x, floats(32, 96)).temporary_bytes < 14 * x.nbytes


def test_the_scores_are_not_stored_when_the_values_gradient_comes_first():
    x = np.zeros((4096, 8), np.float32)
    assert grad(lambda v, q: attend(q, q, v).sum(), (0, 1)).explain(x, x.copy()).temporary_bytes < 14 * x.nbytes


def test_cheap_values_are_computed_again():
    def loss(x, first, second):
        hidden = x @ first
        return ((0.5 * hidden * (1 + dsl.tanh(0.8 * (hidden + 0.04 * hidden**3))) @ second) ** 2).sum()

    report = grad(loss, (1, 2)).explain(floats(512, 8), floats(8, 512), floats(512, 8))
    assert report.temporary_bytes < 3.1 * 512 * 512 * 4  # before and after the activation, and one gradient


def test_arrays_in_give_arrays_out_and_nothing_is_traced_twice(engine):
    def loss(weights, x, scale):
        return ((x @ weights["w"] + weights["b"][0]) * scale).sum(), x.max()

    weights, x = {"w": floats(3, 2), "b": [floats(2)]}, floats(4, 3)
    function = value_and_grad(jit(loss, engine=engine), has_aux=True)
    for scale in (2.0, 3.0):
        with python_runs() as runs:
            (total, extra), found = function(weights, x, scale)
        assert len(runs) == (scale == 2.0)
        assert_close(total, (x @ weights["w"] + weights["b"][0]).sum() * scale)
        assert_close(found["w"], np.tile(x.sum(0)[:, None], 2) * scale)
        assert_equal(found["b"][0], np.full(2, 4 * scale, np.float32))
        assert extra == x.max()


def test_numbers_unused_arguments_and_one_array_twice():
    assert grad(lambda x: x**3)(2.0) == 12 and grad(grad(lambda x: x**3))(2.0) == 12
    x = floats(3)
    assert_equal(
        np.array(grad(lambda a, b, c: (a * a * b).sum(), (0, 1, 2))(x, x, x)), np.array([2 * x * x, x * x, 0 * x])
    )
    assert grad(lambda x: (x * x).sum())(x.astype(np.float16)).dtype == np.float16


def test_an_inner_gradient_does_not_see_the_outer_variable():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0) == 1


def test_writes_inside_the_function(engine):
    def loss(x):
        y = x * 2
        y[1:] = y[:-1] * x[1:]
        return y.sum()

    assert_equal(jit(grad(loss), engine=engine)(np.float32([1, 2, 3])), np.float32([6, 8, 4]))


def test_kinks_and_ties(engine):
    x = dsl.leaf(np.float32([0, 2, 2]))
    found = [
        grad(f)(x)
        for f in (lambda x: abs(x).sum(), lambda x: x.max(), lambda x: dsl.max(x, 0).sum(), lambda x: (x**0.0).sum())
    ]
    assert_equal(
        [value(engine, each) for each in found], np.float32([[0, 1, 1], [0, 0.5, 0.5], [0.5, 1, 1], [0, 0, 0]])
    )


def test_a_deep_chain():
    def loss(x):
        for _ in range(1500):
            x = x + 0.001
        return x.sum()

    assert_equal(grad(loss)(np.zeros(3)), np.ones(3))


def test_stop_gradient(engine):
    x = floats(5)
    assert_equal(jit(grad(lambda x: (x * stop_gradient(x)).sum()), engine=engine)(x), x)
    assert_equal(value(engine, stop_gradient(dsl.leaf(x))), x)


def test_custom_grad_and_a_wrong_one(engine):
    @exprc.custom_grad
    def scaled_square(x, scale, ids):
        return (x * x * scale)[ids]

    for factor in (2, 2.01):

        @scaled_square.backward
        def _(gradient, x, scale, ids, factor=factor):
            spread = dsl.scatter_add(np.zeros_like(x), ids, gradient)
            return spread * factor * x * scale, spread * x * x, None

        assert gradcheck(engine, scaled_square, floats(4), floats(4, seed=1), IDS, raise_exception=False) == (
            factor == 2
        )
    with refused(ExprcError, "gradient-mismatch", r"input 0 is wrong: at \(\d,\)"):
        gradcheck(engine, scaled_square, floats(4), floats(4, seed=1), IDS)


def test_mistakes_are_named():
    x = floats(3)
    for error, code, function in (
        (ShapeError, "not-a-scalar", grad(lambda x: x)),
        (DTypeError, "not-a-scalar", grad(lambda x: (x.sum(), x))),
        (DTypeError, "not-differentiable", grad(lambda x: x.argmax())),
        (DTypeError, "not-differentiable", lambda x: grad(np.sum)(x.astype(int))),
        (ValueError, "bad-argnums", grad(np.sum, 1)),
        (ValueError, "bad-backward", grad(exprc.custom_grad(np.sum, lambda g, x: (g, g)))),
        (ShapeError, "bad-backward", grad(exprc.custom_grad(np.sum, lambda g, x: g))),
        (ValueError, "captured-variable", grad(lambda x: exprc.custom_grad(lambda y: x * y, lambda g, y: g)(x).sum())),
    ):
        with refused(error, code):
            function(x)


def test_a_row_that_a_large_number_masks_has_even_weights(engine):
    q, k, v = (floats(6, 4, seed=seed) for seed in range(3))
    mask = np.float32([[-1e9], *[[0]] * 5])
    found = jit(grad(lambda v: (softmax(dsl.leaf(q) @ k.T + mask) @ v).sum()), engine=engine)(v)
    assert_close(found, np.tile(softmax(q @ k.T + mask).sum(0)[:, None], 4))


def test_the_second_derivative_of_a_product_at_zero():
    assert_equal(grad(lambda a: grad(np.prod)(a).sum())(np.array([0.0, 2, 3])), np.array([5.0, 3, 2]))


def test_gradcheck_judges_each_gradient_by_its_own_size():
    engine, x = CpuEngine(), floats(3)
    uneven = exprc.custom_grad(lambda a, b: a * 1e5 + b * 0.1, lambda g, a, b: (g * 1e5, g * -0.1))
    assert not gradcheck(engine, uneven, x, x, raise_exception=False)
    assert not gradcheck(
        engine, exprc.custom_grad(lambda a: a * 1e-6, lambda g, a: g * -1e-6), x, raise_exception=False
    )
    assert gradcheck(engine, lambda a: a + 1e7, x.astype(float)) and gradcheck(engine, np.log, np.array([1e-5]))


GAPPED = np.float32([1, np.nan, 3])


def test_a_float_keeps_its_weak_type_under_a_mask():
    def loss(w, x):
        return (w * x[x > 0] ** 2).sum() + np.multiply(w, x, out=np.zeros_like(x), where=x > 0).sum()

    result, slope = value_and_grad(loss)(2.0, GAPPED)
    assert (result.dtype, result, slope) == (np.float32, 28, 14)


@pytest.mark.float64
def test_interpolation_has_a_slope_at_its_knots(engine):
    slopes = jit(grad(lambda x: np.interp(x, [0, 1, 2], [0, 2, 4]).sum()), engine=engine)
    assert_close(slopes(np.array([-1, 0, 0.5, 1, 2, 3])), np.array([0.0, 2, 2, 2, 2, 0]))


@pytest.mark.parametrize("argnums", [range(2), [0, 1], np.arange(2)])
def test_any_sequence_of_argnums_gives_a_tuple(argnums):
    a, b = np.arange(3.0), np.arange(3.0) + 1
    np.testing.assert_array_equal(grad(lambda a, b: (a * b * b).sum(), argnums)(a, b), [b * b, 2 * a * b])
