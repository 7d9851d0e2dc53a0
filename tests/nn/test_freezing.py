"""`nn.freeze` gives a model that computes the same, cannot be written, and holds its weights once."""

import copy
import gc
import weakref

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, dsl, jit, nn
from tests.helpers import assert_close, assert_same, call_at, floats, python_runs, refused, value, whole
from tests.nn.layers.test_layer_gradients import CASES

WIDTH = 128
X, W, GAIN = whole(20, WIDTH), whole(WIDTH, WIDTH, seed=1), whole(WIDTH, seed=2)


class Own(nn.Module):
    """A module of a user's own, whose forward pass is `formula(self, *inputs)`."""

    def __init__(self, formula, engine, **arrays):
        self.formula = formula
        for name, array in arrays.items():
            setattr(self, name, nn.Parameter(array, engine=engine))

    def forward(self, *inputs):
        return self.formula(self, *inputs)


def scaled(engine, weight=W):
    return Own(lambda m, x: (x @ m.weight.T) * (m.gain * m.gain + 1), engine, weight=weight, gain=GAIN)


def scaled_by_numpy(x, weight=W):
    return (x @ weight.T) * (GAIN * GAIN + 1)


def ops_of(report):
    return " ".join(kernel._ops for kernel in report.kernels)


def live_bytes(engine):
    gc.collect()
    return engine.pool_stats().live_bytes


def test_a_frozen_model_runs_under_jit_and_compute_at_several_sizes(engine):
    frozen = nn.freeze(scaled(engine))
    jitted = jit(frozen)
    for rows in (20, 7, 9, 1, 11):
        assert_close(jitted(X[:rows]), scaled_by_numpy(X[:rows]))
    with python_runs() as runs:
        assert_close(jitted(X[:13]), scaled_by_numpy(X[:13]))
    assert runs == []
    assert_close(value(engine, frozen(dsl.leaf(X))), scaled_by_numpy(X))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_each_layer_gives_what_it_gave(engine, name):
    build, *inputs = CASES[name]
    layer = build(engine=engine, dtype=np.float32)
    jitted = jit(nn.freeze(layer), engine=engine, fullgraph=True)
    jitted(*inputs)
    assert_close(call_at("replay", jitted, *inputs), value(engine, layer.eval()(*inputs)))


def test_the_given_model_stays_trainable_and_its_writes_never_show(engine):
    model = scaled(engine)
    frozen = nn.freeze(model)
    assert model.training and not frozen.training and type(frozen) is Own
    nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), lr=0.1))(X, X)
    assert not np.array_equal(model.weight.data, W)
    np.asarray(model.gain.data)[...] = 0
    assert_close(jit(frozen)(X), scaled_by_numpy(X))


def test_the_state_dict_and_a_checkpoint_have_the_original_values(engine, tmp_path):
    frozen = nn.freeze(scaled(engine))
    jit(frozen)(X)
    assert_same(frozen.state_dict()["weight"], W)
    assert engine.get_index(frozen.weight.data, 3, 100) == W[3, 100]
    nn.save(tmp_path / "frozen.safetensors", frozen)
    loaded, copied = scaled(engine, W * 0), scaled(engine, W * 0)
    nn.load(tmp_path / "frozen.safetensors", loaded)
    copied.load_state_dict(frozen.state_dict())
    assert_same(loaded.weight.data, W)
    assert_same(copied.weight.data, W)


def assign(model, x):
    model.gain[0] = 1
    return x


def add_in_place(model, x):
    model.weight += 1
    return x


def saved_and_loaded(model, engine, folder):
    nn.save(folder / "other.safetensors", scaled(engine, W * 0))
    nn.load(folder / "other.safetensors", model)


def after_replays(model, engine, _):
    jitted, other = jit(assign), scaled(engine)
    jitted(other, X), jitted(other, X)
    jitted(model, X)


REFUSED = {
    "assignment": lambda m, e, _: jit(assign)(m, X),
    "assignment that has a replay": after_replays,
    "+=": lambda m, e, _: jit(add_in_place)(m, X),
    "out=": lambda m, e, _: jit(lambda w: np.add(w, 1, out=w))(m.weight.data),
    "load_state_dict": lambda m, e, _: m.load_state_dict({"weight": W * 0, "gain": GAIN}),
    "nn.load": saved_and_loaded,
    "an optimizer": lambda m, e, _: nn.SGD(m.parameters(), lr=1),
    "compute_into": lambda m, e, _: dsl.compute_into(e, m.weight + 1, m.weight.data),
    "write": lambda m, e, _: e.write(m.weight.data, W * 0),
    "set_index": lambda m, e, _: e.set_index(m.weight.data, 0, 0, 1.0),
    "a primitive": lambda m, e, _: e.zero(m.weight.data),
    "replace_data": lambda m, e, _: m.weight.replace_data(e.from_matrix(W)),
    "a shared array": lambda m, e, _: np.asarray(m.gain.data, copy=False),
    "DLPack": lambda m, e, _: np.from_dlpack(m.gain.data),
    "set_precision": lambda m, e, _: m.set_precision(nn.PrecisionProfile.float16()),
    "train": lambda m, e, _: m.train(),
    "a gradient by the model": lambda m, e, _: exprc.grad(lambda model: model(X).sum())(m),
    "a gradient by a parameter": lambda m, e, _: exprc.grad(lambda w: m(X).sum())(m.weight),
    "a gradient by a tensor": lambda m, e, _: exprc.grad(lambda w: w.sum())(m.weight.data),
}


@pytest.mark.parametrize("route", REFUSED)
def test_a_write_or_a_gradient_is_refused(engine, route, tmp_path):
    frozen = nn.freeze(scaled(engine))
    with refused(exprc.ExprcError, "frozen-parameter"):
        REFUSED[route](frozen, engine, tmp_path)
    assert_same(frozen.weight.data, W)
    assert_same(frozen.gain.data, GAIN)


def test_no_array_that_is_read_from_a_frozen_tensor_leads_to_its_memory(engine):
    gain = nn.freeze(scaled(engine)).gain.data
    array = np.asarray(gain)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 99
    array.flags.writeable = True
    for each in (array, np.array(gain), engine.to_matrix(gain), next(engine.read_pieces(gain, WIDTH))):
        each[...] = 99
    assert_same(gain, GAIN)


def test_running_statistics_cannot_be_updated(engine):
    frozen = nn.freeze(nn.BatchNorm(WIDTH, engine=engine))
    assert not nn.Sequential(frozen).train()[0].training
    frozen.training = True
    for call in (frozen, jit(frozen)):
        with refused(ValueError, "frozen-parameter"):
            call(X)
    assert_same(frozen.running_mean.data, np.zeros(WIDTH, np.float32))


def test_gradients_pass_through_a_frozen_model_to_its_input(engine):
    frozen = nn.freeze(scaled(engine))
    gradient = exprc.grad(lambda x: (frozen(x) * X).sum())(X)
    assert_close(gradient, (X * (GAIN * GAIN + 1)) @ W)


def test_a_head_trains_on_a_frozen_backbone(engine):
    head = Own(lambda m, x: x + m.bias, engine, bias=GAIN)
    model = nn.Sequential(nn.freeze(scaled(engine)), head).train()
    expected = (2 * (scaled_by_numpy(X) + GAIN - X) / X.size).sum(0)
    gradients = exprc.grad(lambda m: nn.mse_loss(m(X), X))(model)
    assert list(gradients) == ["1.bias"]
    assert_close(gradients["1.bias"], expected, 1e-4)
    nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), lr=1))(X, X)
    assert_close(head.bias.data, GAIN - expected, 1e-4)


def test_a_norm_leaves_a_multiplication_and_an_addition(engine):
    norm = nn.BatchNorm(WIDTH, engine=engine)
    mean, variance, bias = floats(WIDTH), floats(WIDTH, seed=1) ** 2, floats(WIDTH, seed=2)
    values = {"running_mean": mean, "running_var": variance, "weight": GAIN, "bias": bias}
    norm.load_state_dict(norm.state_dict() | values)
    frozen = nn.freeze(norm)
    assert ops_of(jit(frozen).explain(X)) == ops_of(dsl.explain(engine, frozen(X))) == "multiply, add"
    assert_close(jit(frozen)(X), (X - mean) / np.sqrt(variance.astype(float) + 1e-5) * GAIN + bias, 1e-4)


def test_a_fold_is_computed_once_for_all_shapes(engine):
    frozen = nn.freeze(Own(lambda m, x: x * dsl.exp(m.gain / 8), engine, gain=GAIN))
    before = engine.stats().launches
    for rows in (3, 4, 3):
        assert_close(value(engine, frozen(X[:rows])), X[:rows] * np.exp(GAIN / 8))
    assert engine.stats().launches - before == 1 + 3


def test_a_number_in_a_fold_may_change(engine):
    jitted = jit(nn.freeze(Own(lambda m, x, t: x / (m.gain * t), engine, gain=abs(GAIN) + 1)))
    for t in (1.0, 2.0, 0.0, -0.0, 2.0):
        with np.errstate(divide="ignore"):
            assert_close(jitted(abs(X) + 1, t), (abs(X) + 1) / ((abs(GAIN) + 1) * t))


def test_a_graph_may_turn_out_to_need_none_of_its_arguments(engine):
    def squared_twice(model, _):
        start = model.gain, dsl.arange(3, dtype=np.float32)
        return dsl.scan(lambda both: ((both[0] + both[0], both[1] * both[1]), None), start, length=2)[0][1]

    jitted = jit(nn.freeze(Own(squared_twice, engine, gain=GAIN)))
    assert_same(jitted(X), np.float32([0, 1, 16]))
    assert jitted.profile(X).kernels


def test_a_fold_of_narrow_floats_is_not_rounded(engine):
    gain = np.full(WIDTH, 2**-12, np.float16)
    frozen = nn.freeze(Own(lambda m, x: x * (1 + m.gain), engine, gain=gain))
    assert_close(jit(frozen)(X), X * (1 + 2**-12), 1e-7)


def test_one_replay_serves_frozen_models_of_one_structure(engine):
    jitted = jit(lambda model, x: model(x))
    jitted(nn.freeze(first := scaled(engine)), X)
    with python_runs() as runs:
        for factor in (2, 3):
            first.load_state_dict({"weight": W * factor, "gain": GAIN})
            assert_close(jitted(nn.freeze(first), X), scaled_by_numpy(X, W * factor))
    assert runs == []
    assert_close(jitted(first, X), scaled_by_numpy(X, W * 3))


def test_tied_weights_stay_tied_and_are_read_by_a_gather_too(engine):
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH, engine=engine), nn.Linear(WIDTH, WIDTH, False, engine=engine))
    model[1].weight = model[0].weight = nn.Parameter(W, engine=engine)
    frozen, ids = nn.freeze(model), np.arange(20) * 6
    assert frozen[0].weight is frozen[1].weight
    assert_close(jit(frozen)(ids), W[ids] @ W.T)


def test_a_replay_that_has_written_does_not_meet_a_weight_that_was_laid_out_since():
    engine = CpuEngine()
    frozen = nn.freeze(scaled(engine))

    @jit
    def count_and_add(count, x):
        count += 1
        return np.sort(count * x[0]) + frozen.weight[3]

    count = np.zeros(WIDTH, np.float32)
    count_and_add(count, X), call_at("replay", count_and_add, count, X)
    jit(frozen)(X)
    assert_close(count_and_add(count, X), np.sort(3 * X[0]) + W[3])


def test_functions_and_formulas_in_attributes_use_the_copy(engine):
    class Closed(nn.Module):
        def __init__(self):
            layers = [scaled(engine)]
            self.inner, self.turned = layers[0], layers[0].weight.T
            self.run = lambda x, owner=self: layers[0](x) + x @ self.turned + owner.inner.gain

        def forward(self, x):
            return self.run(x)

    frozen = nn.freeze(model := Closed())
    model.load_state_dict({"inner.weight": W * 0, "inner.gain": GAIN * 0})
    assert_close(jit(frozen)(X), scaled_by_numpy(X) + X @ W.T + GAIN)


def test_a_model_whose_copy_would_share_a_parameter_is_refused(engine):
    class Sharing(Own):
        def __deepcopy__(self, memo):
            return copy.copy(self)

    model = Sharing(None, engine, weight=W)
    with refused(ValueError, "hidden-parameter", "weight"):
        nn.freeze(model)
    assert model.training and not model.weight.data.is_frozen
    with refused(TypeError, "not-a-layer"):
        nn.freeze(np.sum)


def test_the_weights_are_held_once_and_are_freed_with_the_model():
    engine = CpuEngine()
    model = nn.Sequential(scaled(engine), scaled(engine), scaled(engine))
    weights = live_bytes(engine)
    frozen, jitted = nn.freeze(model), jit(lambda model, x: model(x))
    del model
    assert engine.pool_stats().idle_bytes < 2 * W.nbytes
    value(engine, frozen[0].weight.sum())  # This plan is made while the weight is still dense.
    for rows in (20, 7, 9):
        jitted(frozen, X[:rows]), value(engine, frozen(dsl.leaf(X[:rows])))
    assert value(engine, frozen[0].weight.sum()) == W.sum()
    assert weights <= live_bytes(engine) < 1.02 * weights
    assert engine.pool_stats().idle_bytes < W.nbytes
    del frozen
    assert live_bytes(engine) == 0 and engine.pool_stats().idle_bytes < 2 * W.nbytes


def test_decoded_weights_are_never_kept():
    engine, codes = CpuEngine(), W.astype(np.int8)
    model = Own(lambda m, x: x @ ((m.codes & 15) * m.gain[:, None]).T, engine, codes=codes, gain=GAIN)
    weights, frozen = live_bytes(engine), nn.freeze(model)
    del model
    assert_close(jit(frozen)(X), X @ ((codes & 15) * GAIN[:, None]).T)
    assert live_bytes(engine) == weights


def test_a_costly_matrix_is_folded(engine):
    frozen = nn.freeze(Own(lambda m, x: x @ (m.w + m.a @ m.b), engine, w=W, a=W[:, :2], b=W[:2]))
    assert len(jit(frozen).explain(X).kernels) == 1
    assert_close(jit(frozen)(X), X @ (W + W[:, :2] @ W[:2]))


def test_a_model_that_has_run_at_several_sizes_is_freed_without_the_collector():
    engine, jitted = CpuEngine(), jit(lambda model, x: model(x))
    frozen = nn.freeze(scaled(engine))
    gc.disable()
    try:
        jitted(frozen, X[:7]), jitted(frozen, X[:9])
        held = weakref.ref(frozen)
        del frozen
        assert held() is None
    finally:
        gc.enable()
