"""Optimizers, `train_step` and the precision profiles."""

import copy

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, DTypeError, config, nn
from tests.helpers import assert_close, assert_equal, floats, python_runs, refused
from tests.stacks import slow_on_every_engine, slow_on_gpus, slow_on_other_stacks, sweep_on_gpus

X, Y = floats(8, 5), floats(8, 3)
IMAGES, IDS = floats(8, 1, 4, 4), np.arange(8 * 6).reshape(8, 6) % 5
MODELS = {
    "MLP": (lambda engine: nn.MLP((5, 16, 3), engine=engine), X, np.arange(8) % 3),
    "CNN": (lambda engine: nn.CNN(4, 1, 3, (6,), engine=engine), IMAGES, np.arange(8) % 3),
    "ViT": (lambda engine: nn.ViT(4, 1, 3, 2, 8, 1, 2, engine=engine), IMAGES, np.arange(8) % 3),
    "GPT": (lambda engine: nn.GPT(5, 6, 8, 1, 2, 0.1, engine=engine), IDS, (IDS + 1) % 5),
    "LinearGPT": (lambda engine: nn.LinearGPT(5, 8, 1, 2, engine=engine), IDS, (IDS + 1) % 5),
}
PROFILES = ("float32", "float16", "master_weights", "all_float16", "bfloat16")


def arrays(model):
    return [np.array(parameter.data) for parameter in model.parameters()]


def gradient_of_mse(weight, x=X, y=Y):
    return 2 * (x.astype(np.float64) @ weight.T - y).T @ x / y.size


def linear(engine):
    model = nn.Linear(5, 3, bias=False, engine=engine)
    return model, arrays(model)[0].astype(np.float64)


def training_case(name, profile):
    """Outside the stress runs, the smallest model has every profile and each other has one."""
    marks = {
        ("CNN", "all_float16"): (),
        ("ViT", "float16"): slow_on_gpus,
        ("GPT", "master_weights"): (slow_on_other_stacks, sweep_on_gpus),
        ("LinearGPT", "bfloat16"): slow_on_gpus,
    }
    return pytest.param(name, profile, marks=() if name == "MLP" else marks.get((name, profile), slow_on_every_engine))


@pytest.mark.parametrize(("name", "profile"), [training_case(name, profile) for name in MODELS for profile in PROFILES])
def test_every_models_loss_falls(engine, name, profile):
    build, *batch = MODELS[name]
    model = build(engine).set_precision(precision := getattr(nn.PrecisionProfile, profile)())
    optimizer = nn.AdamW(model.parameters(), lr=0.02)
    step = nn.train_step(model, nn.cross_entropy, optimizer)
    losses = [float(step(*batch)) for _ in range(25)]
    assert losses[-1] < 0.6 * losses[0]
    assert {x.dtype for x in model.parameters()} == {precision.param}
    assert {x.dtype for (number, _), x in optimizer.state_buffers.items() if number is not None} == {
        precision.optimizer
    }


def test_adamw_under_a_changing_rate_traces_and_compiles_once(engine, monkeypatch):
    (model, weight), plans = linear(engine), []
    monkeypatch.setattr("exprc.engines.runner.plan_collectors", [plans, *config.plan_collectors])
    optimizer, mean, square = nn.AdamW(model.parameters(), weight_decay=0.1), 0, 0
    step = nn.train_step(model, nn.mse_loss, optimizer)
    for count, rate in enumerate([0.1, 0, np.float32(0.25), 1, 0.03], 1):
        optimizer.lr, gradient = rate, gradient_of_mse(weight)
        assert_close(step(X, Y), ((X @ weight.T - Y) ** 2).mean())
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weight = weight * (1 - 0.1 * rate) - rate * mean / (1 - 0.9**count) / (
            np.sqrt(square / (1 - 0.999**count)) + 1e-8
        )
        assert_close(model.weight.data, weight)
    assert len(plans) == 1


def test_muon_and_momentum_follow_their_formulas(engine):
    def orthogonal(matrix):
        left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        return left * values @ right

    (first, by_muon), (second, by_sgd), blended, velocity = linear(engine), linear(engine), 0, 0
    muon = nn.train_step(first, nn.mse_loss, nn.Muon(first.parameters(), 0.1, weight_decay=0))
    sgd = nn.train_step(second, nn.mse_loss, nn.SGD(second.parameters(), 0.1, 0.9))
    for _ in range(3):
        muon(X, Y), sgd(X, Y)
        blended, velocity = (
            0.95 * blended + 0.05 * (gradient := gradient_of_mse(by_muon)),
            0.9 * velocity + gradient_of_mse(by_sgd),
        )
        by_muon, by_sgd = by_muon - 0.1 * orthogonal(0.95 * blended + 0.05 * gradient), by_sgd - 0.1 * velocity
    assert_close(arrays(first) + arrays(second), [by_muon, by_sgd], 1e-4)


def test_clipping_and_accumulation(engine):
    model, weight = linear(engine)
    step = nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 1), clip_norm=0.01, accumulate=2)
    for _ in range(2):
        step(X[:4], Y[:4])
        assert_close(model.weight.data, weight, 1e-6)
        step(X[4:], Y[4:])
        weight = weight - 0.01 * (gradient := gradient_of_mse(weight)) / np.linalg.norm(gradient)
        assert_close(model.weight.data, weight, 1e-6)


def test_loss_scaling_keeps_small_gradients_and_skips_an_overflow(engine):
    model, weight = linear(engine)
    optimizer = nn.SGD(model.set_precision(nn.PrecisionProfile.master_weights()).parameters(), 1e6)
    step = nn.train_step(model, lambda output, target, factor: nn.mse_loss(output, target) * factor, optimizer)
    step(X, (Y, 1e9))
    assert_equal(model.weight.data, weight.astype(np.float32))
    assert float(optimizer.state_buffers[None, "loss_scale"].data) == 2048
    step(X, (Y, 1e-7))
    assert_close((weight - np.asarray(model.weight.data)) * 10, gradient_of_mse(weight), 5e-3)


@pytest.mark.parametrize("jitted", [False, True])
def test_a_loop_of_ones_own_with_groups(engine, jitted):
    model = nn.Linear(5, 3, engine=engine)
    (weight, bias), groups = arrays(model), [{"params": [model.weight]}, {"params": [model.bias], "lr": 0}]
    optimizer, gradient = nn.SGD(groups, 1), exprc.grad(lambda model, x, y: nn.mse_loss(model(x), y))
    step = (exprc.jit if jitted else lambda function: function)(lambda x, y: optimizer.step(gradient(model, x, y)))
    for rate in (0.1, 0.2):
        optimizer.param_groups[0]["lr"] = rate
        step(X, Y)
        weight = weight - rate * gradient_of_mse(weight, X, Y - bias)
    assert_close(model.weight.data, weight)
    assert_equal(model.bias.data, bias)


def test_updates_are_in_place_and_memory_is_flat():
    model = nn.GPT(5, 6, 8, 2, 2, engine=(engine := CpuEngine()))
    step = nn.train_step(model, nn.cross_entropy, nn.AdamW(model.parameters()))
    assert not any("also read" in kernel.reason for kernel in step.explain(IDS, IDS).kernels)
    step(IDS, IDS)
    before = engine.pool_stats().peak_bytes, engine.stats().compiles
    for _ in range(1000):
        step(IDS, IDS)
    assert (engine.pool_stats().peak_bytes, engine.stats().compiles) == before


def test_a_copy_of_a_model_trains_apart():
    model = nn.CNN(4, 1, 3, (6,))
    twin, before = copy.deepcopy(model), arrays(model)
    nn.train_step(twin, nn.cross_entropy, nn.SGD(twin.parameters(), 1))(IMAGES, np.arange(8) % 3)
    assert all(map(np.array_equal, arrays(model), before)) and not np.array_equal(arrays(twin)[0], before[0])


def test_an_optimizer_is_copied_with_its_model():
    model = nn.Linear(5, 3)
    optimizer = nn.SGD([{"params": model.weight}, {"params": model.bias, "lr": 0}], 1)
    (twin, its_own), before = copy.deepcopy((model, optimizer)), arrays(model)
    its_own.step([np.ones_like(x) for x in before])
    assert_close(twin.weight.data, before[0] - 1)
    assert np.array_equal(twin.bias.data, before[1]) and all(map(np.array_equal, arrays(model), before))


def test_a_jitted_function_of_gradients_serves_two_models():
    halve, slopes = exprc.jit(lambda g: {name: x / 2 for name, x in g.items()}), exprc.grad(lambda m: m(X).sum())
    for model, weight in (linear(None), linear(None)):
        nn.SGD(model.parameters(), 1).step(halve(slopes(model)))
        assert_close(model.weight.data, weight - X.sum(0) / 2)


def test_a_precision_leaves_integers_alone():
    model = nn.Linear(5, 3)
    model.ids = nn.Parameter(np.array([50257]))
    assert np.asarray(model.set_precision(nn.PrecisionProfile.float16()).ids.data).tolist() == [50257]


def test_mistakes_are_named():
    model = nn.Linear(5, 3)
    for error, code, call in (
        (DTypeError, "not-a-parameter", lambda: nn.SGD(model)),
        (DTypeError, "not-a-parameter", lambda: nn.SGD([])),
        (ValueError, "bad-option", lambda: nn.SGD(model.parameters(), lr=-1)),
        (ValueError, "bad-option", lambda: nn.SGD([model.bias, nn.Parameter(model.bias.data)])),
        (DTypeError, "dtype-conflict", lambda: nn.SelfAttention(5, 1)(X[None], np.ones((1, 8), int))),
        (ValueError, "shape-conflict", lambda: nn.SelfAttention(5, 1)(X[None], None, np.ones((2, 8, 8), bool))),
        (ValueError, "bad-option", lambda: nn.Adam(model.parameters(), betas=(0.9, 1))),
        (ValueError, "bad-option", lambda: nn.SGD([{"params": [model.bias], "rate": 1}])),
        (ValueError, "bad-option", lambda: nn.train_step(nn.Linear(5, 3), nn.mse_loss, nn.SGD(model.parameters()))),
        (ValueError, "shape-conflict", lambda: nn.SGD(model.parameters()).step([X])),
        (DTypeError, "bad-argument", lambda: nn.train_step(model, nn.SGD(model.parameters()), nn.mse_loss)),
        (DTypeError, "unsupported-dtype", lambda: nn.PrecisionProfile(np.int8)),
    ):
        with refused(error, code):
            call()


def test_gradients_reach_their_own_parameters_in_any_order():
    model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False))
    before, gradients = arrays(model), exprc.grad(lambda model: model(X).sum())(model)
    nn.SGD([model[1].weight, model[0].weight], 1).step(nn.clip_by_norm(gradients, 1e9))
    assert_close(arrays(model), np.subtract(before, [*gradients.values()]))


def test_a_gradient_does_not_pass_through_what_was_computed_before():
    model, weight = linear(None)
    gradient = exprc.grad(lambda model, target: (model(X) * target).sum())
    assert_close(exprc.jit(lambda: gradient(model, model(X)))()["weight"], (X @ weight.T).T @ X)
    assert_close(exprc.grad(lambda a, b: (a * b).sum())(model.weight, model.weight), weight)
    square = exprc.grad(lambda model: (model.weight**2).sum())
    square(model)
    model.weight = nn.Parameter(np.ones((3, 5), np.float32))
    assert_close(square(model)["weight"], np.full((3, 5), 2))


@pytest.mark.parametrize("gradient", [1e-2, 1e-5, 5e-7])
def test_float16_adam_comes_to_rest_when_gradients_stop(gradient):
    (model := nn.Linear(1, 1, bias=False)).load_state_dict({"weight": np.zeros((1, 1))})
    optimizer = nn.Adam(model.set_precision(nn.PrecisionProfile(optimizer="float16")).parameters())
    for value in (gradient, *[0] * 300):
        optimizer.step([np.full((1, 1), value, np.float32)])
    assert -0.007 < float(model.weight.data) < 0


def test_a_masked_nan_target_and_an_overflow_leave_no_trace(engine):
    found = exprc.grad(nn.mse_loss)(np.zeros(3), np.array([1, np.nan, 2]), np.array([1, 0, 1]))
    assert_close(found, [-1, 0, -2])
    model = nn.Sequential(nn.Linear(5, 3, engine=engine), nn.BatchNorm(3, engine=engine), nn.Dropout())
    nn.train_step(model.set_precision(nn.PrecisionProfile.master_weights()), nn.mse_loss, nn.SGD(model.parameters()))(
        X * 1e6, Y
    )
    assert all(np.isfinite(tensor).all() for tensor in map(np.asarray, model.state_dict().values()))


def test_switching_modes_traces_each_once():
    model = nn.Dropout()
    jitted = exprc.jit(lambda x: model(x))
    with python_runs() as runs:
        for mode in (True, False) * 3:
            assert (model.train(mode) and jitted(X) == X).all() != mode
    assert len(runs) == 2


@pytest.mark.parametrize(
    ("layer", "name", "new"),
    [
        (lambda: nn.LayerNorm(4), "eps", lambda: 10.0),
        (lambda: nn.RMSNorm(4), "eps", lambda: 10.0),
        (lambda: nn.Softmax(), "dim", lambda: 0),
        (lambda: nn.RotaryPositions(), "base", lambda: 2.0),
        (lambda: nn.Linear(4, 4), "weight", lambda: nn.Parameter(np.eye(4, dtype="f"))),
        (lambda: nn.FeedForward(4), "activation", lambda: nn.ReLU()),
    ],
)
def test_a_change_to_a_built_in_layer_traces_again(layer, name, new):
    model, x = nn.Sequential(layer()), np.arange(12, dtype="f").reshape(3, 4) / 5
    jitted = exprc.jit(model)
    before = jitted(x)
    setattr(model[0], name, new())
    assert not np.allclose(jitted(x), before)
    assert_close(jitted(x), exprc.jit(model)(x))


@pytest.mark.parametrize(
    ("kind", "option"), [(nn.SGD, {"lr": True}), (nn.Adam, {"betas": True}), (nn.Muon, {"ns_steps": 2.7})]
)
def test_an_option_of_the_wrong_kind_is_refused(kind, option):
    with pytest.raises(exprc.ExprcError, match="bad-option"):
        kind(nn.Linear(2, 2).parameters(), **option)
