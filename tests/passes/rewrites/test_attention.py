"""`softmax(score(q @ k.mT)) @ v` as one attention kernel, against the unfused formula in float64."""

import numpy as np
import pytest

import exprc
from exprc import dsl
from exprc.codegen_spirv.limits.profiles import Limits
from tests.helpers import assert_close, floats, softmax, value
from tests.precompile.registry_folders import scanned_once
from tests.random_expressions.guarded_engine import GuardedEngine
from tests.stacks import STACKS, new_gpu_engine, slow_on_gpus

inf = np.inf


def places(x, rows, keys):
    """Each query's position, as the last of the keys', and each key's."""
    arange = dsl.arange if isinstance(x, dsl.Expr) else np.arange
    return arange(rows)[:, None] + (keys - rows), arange(keys)


def documents(length):
    return np.sort(np.random.default_rng(0).integers(0, 4, length)).astype(np.int32)


def same_document(s, i, j):
    numbers = documents(j.shape[0])
    numbers = dsl.leaf(numbers) if isinstance(s, dsl.Expr) else numbers
    return np.where(numbers[np.maximum(i, 0)] == numbers, s, -inf)


def additive(s, i, j):
    rows, keys = s.shape[-2:]
    return s + np.where(np.arange(keys) > np.arange(rows)[:, None] + 70, -inf, floats(rows, keys)).astype(np.float32)


SCORES = {
    "plain": lambda s, i, j: s,
    "causal": lambda s, i, j: np.where(j <= i, s * 0.25, -inf),
    "padding": lambda s, i, j: np.where(j < np.array([j.shape[0], j.shape[0] // 3 + 1])[:, None, None, None], s, -inf),
    "window": lambda s, i, j: np.where((j <= i) & (i - j < 20), s, -inf),
    "same document": same_document,
    "alibi": lambda s, i, j: np.where(
        j <= i, s + np.float32([0.5, 0.1, 0.01])[:, None, None] * (j - i).astype(s.dtype), -inf
    ),
    "soft cap": lambda s, i, j: np.tanh(s / 5) * 5,
    "additive": additive,
}


def attend(score, q, k, v):
    s = q @ k.mT
    return softmax(score(s, *places(s, *s.shape[-2:]))) @ v


def operands(rows, keys, depth=16, columns=12, dtype=np.float32, leading=(2, 3)):
    shapes = ((rows, depth), (keys, depth), (keys, columns))
    return [floats(*leading, *shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def check(engine, function, arrays, tolerance=2e-5):
    with np.errstate(invalid="ignore"):
        expected = function(*(x.astype(np.float64) if x.dtype.kind not in "ib" else x for x in arrays))
    expr = function(*map(dsl.leaf, arrays))
    assert [kernel.form for kernel in dsl.explain(engine, expr).kernels] == ["attention"]
    assert_close(value(engine, expr, dtype=np.float32), expected, tolerance)


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize(("rows", "keys"), [(101, 203), (1, 131)])
def test_each_variant_is_one_attention_kernel(engine, name, rows, keys):
    check(engine, lambda *x: attend(SCORES[name], *x), operands(rows, keys))


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (5, 7, 3, 1), (3, 200, 33, 70), (300, 97, 0, 5), (270, 290, 67, 131), (40, 30, 8, 0), (0, 4, 4, 4)],
    ids=str,
)
def test_awkward_sizes_stay_in_their_memory(target_engine, target_name, sizes):
    """With more queries than keys, the first queries see nothing, and are NaN."""
    engine = target_engine if target_name in STACKS else GuardedEngine(target_name)
    check(engine, lambda *x: attend(SCORES["causal"], *x), operands(*sizes, leading=(2,)))


@pytest.mark.parametrize("rows", [1, 9])
def test_few_queries_against_a_long_cache_split_the_keys(engine, rows):
    length = np.array(2500)

    def decode(q, k, v, length):
        return attend(lambda s, i, j: np.where(j < length, s, -inf), q, k, v)

    check(engine, decode, [*operands(rows, 4999, leading=(2,)), length])
    if engine.device() is exprc.Device.CPU:
        assert engine.stats().launches > 1


@pytest.mark.parametrize(("first", "last"), [(0, 1), (511, 513), (512, 1024), (600, 610), (1023, 1041), (1899, 1900)])
def test_one_query_sees_a_stretch_of_a_long_cache(target_engine, first, last):
    def decode(q, k, v, first, last):
        return attend(lambda s, i, j: np.where((j >= first) & (j < last), s, -inf), q, k, v)

    check(target_engine, decode, [*operands(1, 1900, leading=(2,)), np.array(first), np.array(last)])


@pytest.mark.float64
@pytest.mark.parametrize("rows", [2, 37])
def test_float64(engine, rows):
    arrays = operands(rows, 150, dtype=np.float64)
    assert_close(
        value(engine, attend(SCORES["causal"], *map(dsl.leaf, arrays))), attend(SCORES["causal"], *arrays), 1e-13
    )


@pytest.mark.parametrize("rows", [1, 50])
def test_grouped_heads_and_narrow_keys_read_through_a_table(engine, rows):
    def paged(q, k, v, table):
        k, v = (x[table].reshape(-1, 2, 16).swapaxes(0, 1)[:, None] for x in (k, v))
        return attend(SCORES["causal"], q.reshape(2, 3, rows, 16), k, v).reshape(6, rows, 16)

    pools = [floats(9, 16, 2, 16, seed=seed).astype(dtype) for seed, dtype in enumerate(("float16", "bfloat16"))]
    check(engine, paged, [floats(6, rows, 16), *pools, np.array([7, 0, 3, 8, 2])])


@pytest.mark.parametrize("rows", [2, 60])
def test_a_masked_key_adds_nothing_whatever_it_holds(engine, rows):
    q, k, v = operands(rows, 150, leading=())
    shown = np.arange(150) % 7 != 3
    shown[:100] = False  # the whole first block too
    expected = softmax(q.astype("d") @ k[shown].T) @ v[shown]
    k[~shown], v[~shown] = np.nan, np.resize([np.nan, inf, -inf], 12)
    for masked in (lambda s: np.where(shown, s, -inf), lambda s: s + np.where(shown, 0, -inf).astype("f")):
        assert_close(value(engine, softmax(masked(dsl.leaf(q) @ k.T)) @ v), expected, 2e-5)
    v[149, 0], expected[:, 0] = np.nan, np.nan
    assert_close(value(engine, softmax(np.where(shown, dsl.leaf(q) @ k.T, -inf)) @ v), expected, 2e-5)


def test_the_masks_value_is_a_run_time_one(engine):
    function = exprc.jit(lambda q, k, v, low: attend(lambda s, i, j: np.where(j <= i, s, low), q, k, v), engine=engine)
    arrays = operands(40, 140)
    for low in (-inf, 0.0, -inf):
        assert_close(function(*arrays, low), function.__wrapped__(*arrays, low), 2e-5)


def test_huge_scores_and_nans(engine):
    q, k, v = operands(20, 130, leading=())
    q[3] = np.nan
    expected = v[(q @ k.T).argmax(1)]
    expected[3] = np.nan
    assert_close(value(engine, softmax(dsl.leaf(q) @ k.T * 1e10) @ v), expected)


@pytest.mark.parametrize(("rows", "keys"), [(70, 99), (1, 3000)])
def test_dividing_last_with_an_epilogue_and_the_log_sum_exp(engine, rows, keys):
    def with_statistics(q, k, v):
        s = q @ k.mT
        s = SCORES["causal"](s, *places(s, rows, keys))
        peak = s.max(-1, keepdims=True)
        weights = np.exp(s - peak)
        mass = weights.sum(-1, keepdims=True)
        return weights @ v / mass * 2 + q, (peak + np.log(mass))[..., 0]

    arrays = operands(rows, keys, columns=16, leading=(2,))
    exprs = with_statistics(*map(dsl.leaf, arrays))
    report = dsl.explain(engine, exprs)
    assert ([kernel.form for kernel in report.kernels], report.temporary_bytes) == (["attention"], 0)
    for pair in zip(dsl.compute(engine, exprs), with_statistics(*(x.astype("d") for x in arrays)), strict=True):
        assert_close(*pair, 2e-5)


def test_the_result_may_replace_the_queries(engine):
    q, k, v = operands(45, 45, columns=16)
    expected = softmax(q @ k.mT) @ v + q
    assert_close(dsl.compute_into(engine, softmax(dsl.leaf(q) @ k.mT) @ v + q, q), expected, 2e-5)


def test_operands_and_scores_may_hold_other_products(engine):
    def layer(x, weight):
        q, k = x @ weight, x @ weight.T
        return softmax((q @ k.T + x @ x.T) * 0.01) @ (q + 1) + x @ weight

    x, weight = floats(30, 16), floats(16, 16)
    expr = layer(dsl.leaf(x), weight)
    assert [kernel.form for kernel in dsl.explain(engine, expr).kernels].count("attention") == 1
    assert_close(value(engine, expr), layer(x.astype("d"), weight), 1e-4)


UNFUSED = {
    "needed elsewhere": lambda s, v: softmax(s) @ v + s[:, :1],
    "last axis": lambda s, v: softmax(s, 0) @ v,
    "not an elementwise function": lambda s, v: softmax(s[::-1]) @ v,
    "just one product": lambda s, v: softmax(s) @ v + softmax(s) @ (v * v),
}


@pytest.mark.parametrize("why", UNFUSED)
def test_explain_says_why_there_is_no_attention_kernel(engine, why):
    q, k, v = operands(20, 20, leading=())
    expr = UNFUSED[why](dsl.leaf(q) @ k.T, v)
    kernels = dsl.explain(engine, expr).kernels
    assert "attention" not in [kernel.form for kernel in kernels] and any(why in kernel.reason for kernel in kernels)
    assert_close(value(engine, expr), UNFUSED[why](q.astype("d") @ k.T, v), 2e-5)


@pytest.mark.parametrize("tokens", [5120, pytest.param(16384, marks=slow_on_gpus)])  # scores of 100 MiB and 1 GiB
def test_memory_is_linear_in_the_tokens(engine, tokens):
    tensors = [engine.from_matrix(x) for x in operands(tokens, tokens, 8, 8, leading=())]
    result = np.asarray(dsl.compute(engine, attend(SCORES["window"], *map(dsl.leaf, tensors))))
    assert engine.pool_stats().peak_bytes - 4 * result.nbytes < 64 << 20
    assert_close(result[-50:], attend(SCORES["window"], *(np.asarray(x)[-99:] for x in tensors))[-50:], 2e-5)


def random_attention(seed):
    """Operands that broadcast against each other in any way, in any layout, under a mask of any shape."""
    random = np.random.default_rng(seed)
    batch, (rows, keys, depth, columns) = random.integers(1, 4, 2), random.choice([1, 2, 5, 17, 70], 4)

    def array(*last, dtype=np.float32):
        leading = [random.choice([1, length]) for length in batch][random.integers(3) :]
        x = random.standard_normal((*leading, *last)).astype(dtype)
        return [x, np.asfortranarray(x), x[..., ::-1].copy()[..., ::-1]][random.integers(3)]

    shown = array(random.choice([1, rows]), random.choice([1, keys])) > -0.8
    arrays = [array(rows, depth), array(keys, depth, dtype=np.float16), array(keys, columns), array(1, keys), shown]
    one_query, turned = rows == 1 and random.random() < 0.7, random.random() < 0.5

    def function(q, k, v, bias, shown):
        result = softmax(np.where(shown, (q[..., 0, :][..., None, :] if one_query else q) @ k.mT + bias, -inf)) @ v
        return (result + 1).mT if turned else result

    return function, arrays


@pytest.mark.parametrize("mode", ["fast", "general"])
def test_random_shapes_and_layouts(engine, only_general, mode):
    for seed in range(12 if engine.device() is exprc.Device.CPU else 5):
        function, arrays = random_attention(seed + 100 * (mode == "general"))
        check(only_general(engine) if mode == "general" and not seed else engine, function, arrays, 1e-4)


@pytest.mark.parametrize("mode", ["fast", "general"])
def test_a_small_device_splits_the_queries_and_the_keys(stack_name, only_general, mode):
    engine = new_gpu_engine(
        stack_name, limits=Limits(bindings=31, page_bytes=1 << 16 if mode == "general" else 2048, loop_steps=1500)
    )
    arrays = operands(70, 400, leading=(2,))
    check(only_general(engine) if mode == "general" else engine, lambda *x: attend(SCORES["causal"], *x), arrays)


def test_a_scan_serves_other_sizes_split_or_not(new_process, new_engine):
    source = """
        from tests.passes.rewrites.test_attention import SCORES, attend

        @exprc.anchor(*[exprc.Spec((2, 8, 16))] * 3)
        def causal(q, k, v):
            return attend(SCORES["causal"], q, k, v)
    """
    exprc.load_registry(scanned_once(source))
    engine = new_engine(strict=True)
    for sizes in ((1, 1, 1, 1), (1, 9000), (33, 9000, 5, 7), (70, 70)):
        check(engine, lambda *x: attend(SCORES["causal"], *x), operands(*sizes, leading=(1,)))


def test_a_mask_whose_indices_wrap_is_not_judged_by_its_corners(engine):
    def attention(q, k, v, places):
        return softmax(np.where(places * 2**62 + places[:, None] * 0 >= 0, q @ k.mT, -np.inf)) @ v

    q, k, v = (floats(130, 8, seed=seed) for seed in range(3))
    expr = attention(*map(dsl.leaf, (q, k, v)), dsl.arange(130))
    assert_close(value(engine, expr), attention(q, k, v, np.arange(130)))


SHOWN = np.arange(20) < 17
ADDED = np.where(SHOWN, 0, -np.inf)


@pytest.mark.float64
@pytest.mark.parametrize("queries", [2, 19])
@pytest.mark.parametrize(
    ("score", "kernels"),
    [
        (lambda q, k: q @ k.mT / np.sqrt(8), 1),
        (lambda q, k: q @ k.mT + ADDED, 1),
        (lambda q, k: (q.astype(np.float64) @ k.mT).astype(np.float32), 2),
        (lambda q, k: ((q * 9).astype(np.int8) @ (k * 9).astype(np.int8).mT).astype(np.float32) * 0.1, 2),
    ],
)
def test_a_product_of_another_dtype_than_the_scores(engine, queries, score, kernels):
    q, k, v = floats(queries, 8), floats(20, 8), floats(20, 8, seed=1)
    expr = softmax(score(dsl.leaf(q), dsl.leaf(k))) @ v
    assert_close(value(engine, expr), softmax(score(q, k)) @ v)
    assert len(dsl.explain(engine, expr).kernels) == kernels


@pytest.mark.float64
@pytest.mark.parametrize(
    "masked",
    [
        lambda scores: scores + dsl.leaf(ADDED).astype(np.float32),
        pytest.param(lambda scores: scores + dsl.log(np.float32(SHOWN)), marks=slow_on_gpus),
        pytest.param(lambda scores: 0.5 * (2 * scores + np.float32(ADDED)), marks=slow_on_gpus),
        lambda scores: np.where(SHOWN, scores * 2, -np.inf) / 2,
        pytest.param(lambda scores: scores - np.float32(-ADDED), marks=slow_on_gpus),
    ],
)
def test_every_way_to_mask_hides_a_nan(engine, masked):
    q, k, v = floats(9, 8), floats(20, 8), floats(20, 8, seed=1)
    k[17:] = v[17:] = np.nan
    assert_close(value(engine, softmax(masked(dsl.leaf(q) @ k.T)) @ v), softmax(q @ k[:17].T) @ v[:17])


@pytest.mark.parametrize("mix", [lambda w, v: w * 2 @ v, lambda w, v: w.astype(np.float16) @ v, lambda w, v: v.T @ w.T])
def test_a_near_miss_says_that_it_is_one(engine, mix):
    x = dsl.leaf(floats(9, 9))
    assert any(
        "softmax cannot be fused" in kernel.reason for kernel in dsl.explain(engine, mix(softmax(x @ x), x)).kernels
    )
