"""Every layer, model and training step replays as kernels alone."""

import functools

import numpy as np
import pytest

from exprc import CpuEngine, jit, nn
from tests.helpers import assert_close, call_at, floats, value
from tests.nn.layers.test_layer_gradients import CASES, LOSSES
from tests.nn.test_training import MODELS

X, Y = floats(8, 5), floats(8, 3)


def replayed(jitted, *inputs):
    jitted(*inputs)
    assert not jitted.explain(*inputs).host_steps
    return call_at("replay", jitted, *inputs)


@pytest.fixture
def whole_step(monkeypatch):
    monkeypatch.setattr("exprc.nn.training.jit", functools.partial(jit, fullgraph=True))
    return nn.train_step


@pytest.mark.parametrize("name", CASES)
def test_a_layer_replays_in_both_modes(name):
    engine, (build, *inputs) = CpuEngine(), CASES[name]
    jitted = jit(layer := build(engine=engine, dtype=np.float32), engine=engine, fullgraph=True)
    replayed(jitted, *inputs)
    layer.eval()
    assert_close(replayed(jitted, *inputs), value(engine, layer(*inputs)))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_replays(engine, name):
    loss, *inputs = LOSSES[name]
    assert_close(replayed(jit(loss, engine=engine, fullgraph=True), *inputs), value(engine, loss(*inputs)))


@pytest.mark.parametrize("name", MODELS)
def test_a_models_training_step_replays(whole_step, name):
    build, *batch = MODELS[name]
    model = build(None)
    replayed(whole_step(model, nn.cross_entropy, nn.SGD(model.parameters())), *batch)


@pytest.mark.parametrize("optimizer", [functools.partial(nn.SGD, momentum=0.9), nn.Adam, nn.AdamW, nn.Muon])
@pytest.mark.parametrize(
    ("profile", "options"),
    [("float32", {}), ("float32", {"accumulate": 2}), ("float32", {"clip_norm": 0.5}), ("master_weights", {})],
    ids=["alone", "accumulate", "clip_norm", "loss scaling"],
)
def test_a_training_step_replays_while_its_rate_changes(whole_step, optimizer, profile, options):
    model = nn.Linear(5, 3).set_precision(getattr(nn.PrecisionProfile, profile)())
    step = whole_step(model, nn.mse_loss, optimizer := optimizer(model.parameters(), 0.01), **options)
    first = replayed(step, X, Y)
    for optimizer.lr in (0.02, 0.03, 0.01):
        last = call_at("replay", step, X, Y)
    assert last < first


def test_a_training_step_with_every_option_replays_on_each_engine(engine, whole_step):
    model = nn.Linear(5, 3, engine=engine).set_precision(nn.PrecisionProfile.master_weights())
    replayed(whole_step(model, nn.mse_loss, nn.AdamW(model.parameters()), accumulate=2, clip_norm=0.5), X, Y)


def test_a_layer_of_the_users_that_looks_at_its_values_trains_by_reruns(engine):
    class Checked(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            assert np.isfinite(y).all()
            return y

    model = Checked(5, 3, bias=False, engine=engine)
    step, weight = nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 0.1)), np.array(model.weight.data)
    for _ in range(3):
        call_at("rerun", step, X, Y)
        weight = weight - 0.1 * 2 * (X @ weight.T - Y).T @ X / Y.size
    assert_close(model.weight.data, weight)
