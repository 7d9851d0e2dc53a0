"""The layers that PyTorch lacks, and what layers keep between calls, against formulas written here."""

import numpy as np
import pytest

from exprc import BoundsError, LimitError, ShapeError, dsl, grad, jit, nn
from tests.dsl.dropped_elements import by_differences
from tests.helpers import assert_close, assert_equal, floats, refused, softmax, value
from tests.stacks import slow_on_gpus

X = floats(2, 7, 24)


def weights_of(layer):
    state = {name: floats(*tensor.shape) / 4 for name, tensor in layer.state_dict().items()}
    layer.load_state_dict(state)
    return {name: array.astype(np.float64) for name, array in state.items()}


def rotary(x):
    half = x.shape[-1] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(
        1j * np.arange(len(x))[:, None] / 1e4 ** (np.arange(half) / half)
    )
    return np.concatenate([turned.real, turned.imag], -1)


def by_head(weights, x, mix):
    """Of one sample, for six heads of four features, with two KV heads."""
    q, k, v = np.split(x @ weights["in_proj_weight"].T + weights["in_proj_bias"], [24, 32], -1)
    heads = [mix(n, q[:, 4 * n :][:, :4], k[:, n // 3 * 4 :][:, :4], v[:, n // 3 * 4 :][:, :4]) for n in range(6)]
    return np.hstack(heads) @ weights["out_proj.weight"].T + weights["out_proj.bias"]


@pytest.mark.parametrize("positions", [nn.RotaryPositions(), nn.ALiBi()])
def test_causal_attention_with_grouped_heads(engine, positions):
    layer = nn.CausalAttention(24, 6, num_kv_heads=2, positions=positions, engine=engine)
    behind, weights = np.arange(7)[:, None] - np.arange(7), weights_of(layer)

    def mix(head, q, k, v):
        slope = 2.0 ** -[2, 4, 6, 8, 1, 3][head]
        scores = q @ k.T / 2 - slope * behind if isinstance(positions, nn.ALiBi) else rotary(q) @ rotary(k).T / 2
        return softmax(np.where(behind >= 0, scores, -np.inf)) @ v

    assert_close(value(engine, layer(X)), [by_head(weights, x, mix) for x in X])
    assert [kernel.form for kernel in dsl.explain(engine, layer(X)).kernels].count("attention") == 1


@pytest.mark.parametrize("kind", [bool, pytest.param(float, marks=slow_on_gpus)])
def test_a_query_that_sees_no_key_gives_zeros(engine, kind):
    def loss(layer, x, mask):
        return ((output := layer(x, mask)) ** 2).sum(), output

    layer, is_padding = nn.CausalAttention(8, 1, bias=False, engine=engine), np.arange(7) < 3
    x, mask = floats(7, 8), is_padding if kind is bool else np.where(is_padding, -np.inf, 0).astype(np.float32)
    weights = weights_of(layer)

    def unpadded(projection):
        q, k, v = np.split(x[3:] @ projection.T, 3, -1)
        return softmax(np.where(np.tri(4), q @ k.T / 8**0.5, -np.inf)) @ v @ weights["out_proj.weight"].T

    gradients, output = jit(grad(loss, has_aux=True), engine=engine)(layer, x, mask)
    assert_close(output, np.pad(unpadded(weights["in_proj_weight"]), [(3, 0), (0, 0)]))
    expected = by_differences(lambda w: (unpadded(w) ** 2).sum(), [weights["in_proj_weight"]], 0)
    assert_close(gradients["in_proj_weight"], expected, 1e-4)
    assert [kernel.form for kernel in dsl.explain(engine, layer(x, mask)).kernels].count("attention") == 1


@slow_on_gpus
def test_a_missing_pixel_reaches_no_weight(engine):
    def loss(model, x):
        return nn.mse_loss(model(x), np.zeros(is_kept.shape, np.float32), is_kept)

    layers = nn.Conv2d(1, 2, 2, engine=engine), nn.Conv2d(2, 2, 2, engine=engine), nn.MaxPool2d(2)
    model, x, is_kept = nn.Sequential(*layers), floats(2, 1, 6, 6), np.ones((2, 2, 2, 2), bool)
    is_kept[1, :, 0, 0] = False
    function = jit(grad(loss), engine=engine)
    clean = function(model, x)
    x[1, 0, 1, 1] = np.nan
    for name, gradient in function(model, x).items():
        assert np.isfinite(gradient).all() and np.any(gradient)
        assert_close(gradient, np.asarray(clean[name]))


def test_nan_in_padding_reaches_no_weight():
    def loss(model, x):
        return nn.mse_loss(model[2](model[1](model[0](x), is_padding)), np.ones_like(x), ~is_padding[..., None])

    model = [nn.LayerNorm(24), nn.CausalAttention(24, 6, positions=nn.RotaryPositions()), nn.FeedForward(24)]
    is_padding, padded = np.array([np.arange(7) < 2, np.arange(7) > 4]), X.copy()
    padded[is_padding] = np.nan
    function = grad(lambda module, x: loss(model, x))
    clean, found = (function(nn.Sequential(*model), x) for x in (X, padded))
    for name, gradient in found.items():
        assert np.isfinite(gradient).all()
        assert_close(gradient, np.asarray(clean[name]))


def test_linear_attention_with_documents_and_in_steps(engine):
    layer = nn.LinearAttention(24, 6, num_kv_heads=2, engine=engine)
    weights = weights_of(layer)

    def mix(head, q, k, v):
        q, k = (np.maximum(rotary(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)), 0) for x in (q, k))
        scores = np.tril(q @ k.T)
        return scores @ v / (scores.sum(-1, keepdims=True) + 1e-4)

    expected = np.array([by_head(weights, x, mix) for x in X])
    assert_close(value(engine, layer(X)), expected, 1e-4)
    documents = [
        np.vstack([by_head(weights, part, mix) for part in np.split(x, [start])])
        for x, start in zip(X, (2, 5), strict=True)
    ]
    assert_close(value(engine, layer(X, np.arange(7) == [[2], [5]])), documents, 1e-4)
    step, state = jit(layer.step, engine=engine), None
    for start, stop in ((0, 3), (3, 4), (4, 7)):
        output, state = step(X[:, start:stop], state)
        assert_close(output, expected[:, start:stop], 1e-4)


def test_a_linear_gpt_decodes_as_it_reads(engine):
    model, ids = nn.LinearGPT(11, 16, 2, 2, engine=engine), np.array([[3, 1, 4, 1, 5]])
    step, states, logits = jit(model.step), None, []
    for position in range(5):
        output, states = step(ids[:, position : position + 1], states)
        logits.append(output)
    assert_close(np.concatenate(logits, 1), value(engine, model(ids)), 1e-4)


def test_added_positions(engine):
    angles = np.arange(7)[:, None] / 1e4 ** (np.arange(0, 24, 2) / 24)
    assert_close(
        value(engine, nn.SinusoidalPositions()(X)), X + np.dstack([np.sin(angles), np.cos(angles)]).reshape(7, 24)
    )
    learned = nn.LearnedPositions(9, 24, engine=engine)
    table = np.asarray(learned.weight.data)
    assert_equal(value(engine, learned(X)), X + table[:7])
    assert_equal(value(engine, learned(X, np.arange(2, 9))), X + table[2:])
    with refused(LimitError, "context-limit"):
        learned(floats(10, 24))


def test_gates_and_ternary_weights(engine):
    gate, values = X[..., :12], X[..., 12:]
    assert_close(value(engine, nn.SwiGLU()(X)), gate / (1 + np.exp(-gate)) * values)
    assert_close(value(engine, nn.SquaredReLUGLU()(gate, values)), np.maximum(gate, 0) ** 2 * values)
    weights = weights_of(layer := nn.BitLinear(24, 5, engine=engine))
    scale = abs(weights["weight"]).mean()
    assert_close(
        value(engine, layer(X)), X @ (np.round(weights["weight"] / scale).clip(-1, 1) * scale).T + weights["bias"]
    )


def test_dropout_draws_afresh_and_follows_the_mode(engine):
    layer, ones = nn.Dropout(0.25, engine=engine), np.ones(20_000, np.float32)
    jitted = jit(layer, engine=engine)
    draws = [jitted(ones), jitted(ones), value(engine, layer(ones)), value(engine, layer(ones)), jitted(ones)]
    assert len({draw.tobytes() for draw in draws}) == 5
    for draw in draws:
        assert set(draw) == {0, np.float32(1 / 0.75)} and abs(draw.mean() - 1) < 0.02
    layer.eval()
    assert_equal(jitted(ones), ones)
    assert not value(engine, nn.Dropout(1, engine=engine)(ones)).any()


def test_a_dropout_may_be_built_inside_a_jitted_function(engine):
    jitted = jit(lambda x: nn.Dropout(0.5, engine=engine)(x), engine=engine)
    draws = [jitted(np.ones(200, np.float32)) for _ in range(3)]
    assert len({draw.tobytes() for draw in draws}) == 3 and all(set(draw) == {0, 2} for draw in draws)


@pytest.mark.parametrize("jitted", [False, True])
def test_batch_norm_keeps_running_statistics(engine, jitted):
    layer = nn.BatchNorm(7, momentum=0.5, engine=engine)
    run = jit(layer, engine=engine) if jitted else lambda x: value(engine, layer(x))
    for _ in range(2):
        assert_close(run(X), (X - X.mean((0, 2), keepdims=True)) / np.sqrt(X.var((0, 2), keepdims=True) + 1e-5))
    mean, variance = 0.75 * X.mean((0, 2), keepdims=True), 0.25 + 0.75 * X.var((0, 2), keepdims=True, ddof=1)
    layer.eval()
    assert_close(run(X), (X - mean) / np.sqrt(variance + 1e-5))
    assert np.asarray(layer.state_dict()["num_batches_tracked"]) == 2


def test_cross_entropy_with_masks_and_extreme_logits(engine):
    logits = np.float32([[1e4, 0, -np.inf], [0, 0, 0], [np.nan, 0, 0]])
    assert_close(
        value(engine, nn.cross_entropy(logits, np.array([1, 2, 99]), np.array([1, 1, 0]))), (1e4 + np.log(3)) / 2
    )
    assert_close(value(engine, nn.cross_entropy(logits[:1], np.float32([[0.5, 0.5, 0]]))), 5e3)
    for label in (3, -1):
        with refused(BoundsError, "index-out-of-range"):
            value(engine, nn.cross_entropy(logits[1:2], np.array([label])))


def test_wrong_shapes_are_named():
    for call, code in (
        (lambda: nn.mse_loss(floats(4, 1), floats(4)), "shape-conflict"),
        (lambda: nn.cross_entropy(floats(4, 3), floats(4)), "shape-conflict"),
        (lambda: nn.Conv2d(3, 4, 3)(floats(1, 2, 5, 5)), "shape-conflict"),
        (lambda: nn.MaxPool2d(3)(floats(1, 2, 2, 5)), "shape-conflict"),
        (lambda: nn.PatchEmbedding(2, 4, 3)(floats(1, 2, 5, 6)), "shape-conflict"),
        (lambda: nn.BatchNorm(4)(floats(1, 4)), "shape-conflict"),
        (lambda: nn.SwiGLU()(floats(3)), "shape-conflict"),
        (lambda: nn.SelfAttention(24, 6)(floats(24)), "shape-conflict"),
        (lambda: nn.SelfAttention(24, 5), "bad-size"),
        (lambda: nn.SelfAttention(24, 6, num_kv_heads=4), "bad-size"),
        (lambda: nn.Conv2d(3, 4, 0), "bad-size"),
    ):
        with refused(ShapeError, code):
            call()
