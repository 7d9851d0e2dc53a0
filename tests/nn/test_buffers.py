"""A buffer is saved and assigned as a parameter is, and is never trained."""

import copy
import types

import numpy as np
import pytest

import exprc
from exprc import nn
from tests.helpers import assert_close, assert_same, call_at, floats, refused

X, Y = floats(8, 4), floats(8, 2)


class Centred(nn.Module):
    def __init__(self, engine, seed=0):
        self.projection = nn.Buffer(np.random.default_rng(seed).standard_normal((4, 3), np.float32), engine=engine)
        self.mean = nn.Buffer([0.0, 0.0, 0.0], engine=engine)
        self.calls = nn.Buffer(0, engine=engine)
        self.head = nn.Linear(3, 2, engine=engine)

    def forward(self, x):
        features = x @ self.projection
        if self.training:
            self.mean[...] = 0.9 * self.mean + 0.1 * features.mean(0)
            self.calls += 1
        return self.head(features - self.mean)


def test_a_buffer_is_assigned_by_a_step_and_not_trained(engine):
    model = Centred(engine)
    projection = np.array(model.projection.data)
    step = nn.train_step(model, nn.mse_loss, nn.AdamW(model.parameters(), 0.1))
    step(X, Y)
    for _ in range(2):
        call_at("replay", step, X, Y)
    assert_same(np.asarray(model.projection.data), projection)
    assert_close(model.mean.data, (1 - 0.9**3) * (X @ projection).mean(0))
    assert np.asarray(model.calls.data) == 3


def test_a_buffer_is_state_and_has_no_gradient():
    model = Centred(None).set_precision(nn.PrecisionProfile.float16())
    assert list(model.state_dict()) == ["projection", "mean", "calls", "head.weight", "head.bias"]
    assert list(exprc.grad(lambda model, x: model(x).sum())(model, X)) == ["head.weight", "head.bias"]
    assert len([*model.parameters()]) == 2 and model.mean.dtype == np.float32


def test_a_buffer_comes_back_from_a_checkpoint_a_state_dict_and_a_copy(engine, tmp_path):
    first, second, third = (Centred(engine, seed) for seed in range(3))
    nn.save(tmp_path / "run", first)
    nn.load(tmp_path / "run", second)
    third.load_state_dict(first.state_dict() | {"projection": first.projection})
    for model in (second, third, copy.deepcopy(first)):
        assert type(model.projection) is nn.Buffer and model.projection.data is not first.projection.data
        assert_same(np.asarray(model.projection.data), np.random.default_rng(0).standard_normal((4, 3), np.float32))


def test_a_buffer_is_not_lost_or_trained_in_silence():
    model = Centred(None)
    with refused(exprc.DTypeError, "not-a-parameter", r"mean\[\.\.\.\] = value"):
        model.mean = model.mean * 0.9
    with refused(exprc.DTypeError, "not-a-parameter", "mean"):
        exprc.jit(lambda x: setattr(model, "mean", x + 1))(X[0, :3])
    with refused(exprc.ExprcError, "not-tracing"):
        model.mean[...] = 1
    with refused(exprc.ExprcError, "not-tracing"):
        model.mean += 1
    with refused(exprc.ExprcError, "bad-option", "nn.Parameter"):
        model.mean.requires_grad = True
    with refused(exprc.DTypeError, "not-a-parameter"):
        nn.SGD([model.mean])
    assert np.asarray(model.state_dict()["mean"]).tolist() == [0, 0, 0]


class Averaging(nn.Module):
    """Rebinds what it should assign into."""

    def __init__(self, stats, key):
        self.stats, self.key = stats, key

    def forward(self, x):
        if isinstance(self.stats, types.SimpleNamespace):
            self.stats.mean = 0.9 * self.stats.mean + 0.1 * x.mean(0)
        else:
            self.stats[self.key] = 0.9 * self.stats[self.key] + 0.1 * x.mean(0)
        return x


HOLDERS = {
    "object": lambda x: Averaging(types.SimpleNamespace(mean=x), "mean"),
    "dict": lambda x: Averaging({"mean": x}, "mean"),
    "list": lambda x: Averaging([x], 0),
}


@pytest.mark.parametrize("run", [lambda m: m(X), lambda m: m.forward(X), lambda m: exprc.jit(m)(X)])
@pytest.mark.parametrize("kind", [nn.Buffer, nn.Parameter])
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_rebinding_inside_another_object_is_refused(tmp_path, hold, kind, run):
    run(layer := hold(kind(X[0])))
    model = nn.Sequential(layer)
    for use in (model.state_dict, lambda: nn.save(tmp_path / "run", model)):
        with refused(exprc.DTypeError, "not-a-parameter", f"Sequential.0.stats.{layer.key} was a parameter or buffer"):
            use()
    assert not (tmp_path / "run").exists()


def test_rebinding_is_refused_in_a_copy_in_a_dict_filled_later_and_through_a_new_dict():
    filled, rebuilt = Averaging({}, "mean"), HOLDERS["dict"](nn.Buffer(X[0]))
    filled.stats["mean"] = nn.Buffer(X[0])
    for model in (twin := copy.deepcopy(filled), filled):
        exprc.jit(model)(X)
    rebuilt.stats = {"mean": 0.5}
    for model in (filled, twin, rebuilt):
        with refused(exprc.DTypeError, "not-a-parameter", "stats.mean"):
            model.state_dict()


def test_a_buffer_inside_another_object_may_be_replaced_moved_or_deleted():
    model = Averaging({name: nn.Buffer(0) for name in "abc"} | {"list": [nn.Buffer(0), X, nn.Buffer(0), X]}, None)
    assert len(model.state_dict()) == 5
    model.stats["a"], model.stats["b"] = nn.Buffer(1), None
    del model.stats["c"], model.stats["list"][0]
    assert list(model.state_dict()) == ["stats.a", "stats.list.1"]
    model.stats["list"].insert(0, X)
    assert list(model.state_dict()) == ["stats.a", "stats.list.2"]
    del model.stats
    model.stats = {"a": X}
    assert not model.state_dict()


def test_a_layer_may_be_replaced_by_one_with_constants():
    model = nn.Sequential(HOLDERS["dict"](nn.Buffer(0)))
    model.head = HOLDERS["dict"](nn.Buffer(0))
    assert len(model.state_dict()) == 2
    model.head = HOLDERS["dict"](X)
    assert list(model.state_dict()) == ["0.stats.mean"]
