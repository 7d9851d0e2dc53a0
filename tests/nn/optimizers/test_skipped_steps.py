"""A training step that is not finite changes nothing, is counted, and raises an error if it goes on for long."""

import copy
import functools

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, ExprcError, nn
from exprc.nn.module import named_tensors
from tests.helpers import assert_close, assert_equal, call_at, floats, python_runs, refused
from tests.stacks import slow_on_gpus

X, Y = floats(8, 5), floats(8, 3)
WITH_MOMENTUM = functools.partial(nn.SGD, momentum=0.9, dampening=0.5)


def spoiled(array, value=np.nan):
    result = array.copy()
    result[1, 2] = value
    return result


def contents(model, optimizer):
    """All that a run depends on."""
    state = {key: x for key, x in optimizer.state_buffers.items() if not key[1].startswith("skipped")}
    return {key: np.asarray(x.data).tobytes() for key, x in (named_tensors(model) | state).items()}


def network(engine):
    layers = nn.Linear(5, 3, bias=False, engine=engine), nn.BatchNorm(3, affine=False, engine=engine)
    return nn.Sequential(*layers, nn.Dropout(0.3, engine=engine))


def linear(engine=None):
    return (model := nn.Linear(5, 3, bias=False, engine=engine)), np.array(model.weight.data)


@pytest.mark.parametrize(
    ("kind", "profile", "options"),
    [
        (nn.AdamW, "float32", {"accumulate": 2, "clip_norm": 0.5}),
        pytest.param(WITH_MOMENTUM, "bfloat16", {}, marks=slow_on_gpus),
        pytest.param(nn.Adam, "all_float16", {}, marks=slow_on_gpus),
        pytest.param(functools.partial(nn.Muon, ns_steps=1), "master_weights", {}, marks=slow_on_gpus),
    ],
    ids=["AdamW", "SGD", "Adam", "Muon"],
)
def test_a_run_with_bad_batches_equals_the_run_without(new_engine, kind, profile, options):
    runs = []
    for bad_batches in ([], [(spoiled(X), Y), (X, spoiled(Y, np.inf))]):
        model = network(new_engine()).set_precision(getattr(nn.PrecisionProfile, profile)())
        step = nn.train_step(model, nn.mse_loss, optimizer := kind(model.parameters(), 0.01), **options)
        losses = []
        for _ in range(4):
            assert not any(np.isfinite(step(*batch)) for batch in bad_batches)
            losses.append(float(step(X, Y)))
        runs.append((losses, contents(model, optimizer)))
        assert optimizer.skipped_steps == 4 * len(bad_batches)
    assert runs[0] == runs[1] and len(set(losses)) == 4


@slow_on_gpus
def test_a_finite_loss_is_returned_though_its_gradient_is_not(engine):
    model = network(engine)
    optimizer = nn.SGD(model.parameters(), 1)
    step = nn.train_step(model, lambda y, factor: np.sqrt(np.abs(y * factor).sum()) + 7, optimizer)
    before = contents(model, optimizer)
    assert step(X, np.float32(0)) == 7  # the root's slope is infinite
    assert contents(model, optimizer) == before and optimizer.skipped_steps == 1


def test_batch_norm_keeps_its_statistics_in_a_good_step_whose_variance_overflows():
    layer = nn.BatchNorm(3)
    step = nn.train_step(layer, lambda y, _: y.sum(), optimizer := nn.SGD(layer.parameters(), 1))
    step(Y * np.float32(1e25), Y)
    assert_close([layer.running_mean.data, layer.running_var.data, layer.bias.data], [[0] * 3, [1] * 3, [-8] * 3])
    assert optimizer.skipped_steps == 0


@pytest.mark.parametrize("way", ["train_step", "grad"])
def test_a_good_step_may_store_what_is_not_finite_in_a_buffer(way):
    (model, weight), last, x = linear(), nn.Buffer(X * 0), spoiled(spoiled(X)[::-1], -np.inf)

    def remembering(x):
        last[...] = x
        return np.where(np.isfinite(x), x, 0)

    whole, optimizer = nn.Sequential(remembering, model), nn.SGD(model.parameters(), 1)
    whole.last = last
    if way == "grad":
        optimizer.step(exprc.grad(lambda whole, x: whole(x).sum())(whole, x))
    else:
        nn.train_step(whole, lambda y, _: y.sum(), optimizer)(x, Y)
    assert_equal(last.data, x)
    assert_close(model.weight.data, weight - np.where(np.isfinite(x), x, 0).sum(0))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("kind", [WITH_MOMENTUM, nn.Adam, nn.AdamW], ids=["SGD", "Adam", "AdamW"])
def test_an_infinite_weight_stays_and_the_others_train(kind, decay, dtype):
    parameter = nn.Parameter(np.array([1, -np.inf], dtype))
    (optimizer := kind([parameter], 0.25, weight_decay=decay)).step([np.array([2, 0], np.float32)])
    expected = {nn.Adam: 0.75, nn.AdamW: 0.75 - decay / 4}.get(kind, 0.5 - decay / 4)
    assert_close(np.asarray(parameter.data, np.float64), [expected, -np.inf], 1e-3)
    assert all(np.isfinite(np.asarray(x.data)).all() for x in optimizer.state_buffers.values())
    optimizer.step([np.array([2, np.inf], np.float32)])
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("kind", [nn.SGD, nn.Adam, nn.Muon])
def test_a_step_that_would_overflow_a_float16_weight_is_skipped(kind):
    parameter = nn.Parameter(weight := np.full((1, 1), 6e4, np.float16))
    (optimizer := kind([parameter], 2e4, weight_decay=0)).step([np.full((1, 1), -1, np.float32)])
    assert_equal(parameter.data, weight)
    assert optimizer.skipped_steps == 1


class Peak(nn.Module):
    def __init__(self, looks):
        self.peak, self.calls, self.looks = nn.Buffer([-np.inf] * 3), nn.Buffer(np.int32(0)), looks

    def forward(self, y):
        self.peak[:2] = np.maximum(self.peak[:2], exprc.stop_gradient(y).max(0)[:2])
        self.calls += 1
        if self.looks and y.sum() > 1e9:  # which makes the assignments at once
            raise AssertionError
        return y


@pytest.mark.parametrize("level", ["replay", "rerun"])
def test_any_buffer_that_the_forward_pass_assigns_is_taken_back(level):
    (model, weight), watcher = linear(), Peak(looks=level == "rerun")  # not even a part of the model
    step = nn.train_step(model, lambda y, target: nn.mse_loss(watcher(y), target), nn.SGD(model.parameters(), 0))
    for batch in ((X * 2, spoiled(Y)), (X, Y), (spoiled(X), Y)):
        step(*batch)
    call_at(level, step, X * 3, spoiled(Y))
    assert_close(watcher.peak.data, [*(X @ weight.T).max(0)[:2], -np.inf])
    assert int(np.asarray(watcher.calls.data)) == 1


def test_batch_norm_by_itself_takes_no_statistics_that_are_not_finite():
    layer = nn.BatchNorm(3)
    for forward in (layer, exprc.jit(layer)):
        forward(spoiled(Y))
    layer(Y)
    assert_close(layer.running_mean.data, 0.1 * Y.mean(0))
    assert_close(layer.running_var.data, 0.9 + 0.1 * Y.var(0, ddof=1))
    assert int(np.asarray(layer.num_batches_tracked.data)) == 1


def test_a_loop_of_ones_own_skips_every_parameter_for_one_bad_number(engine):
    model = nn.Linear(5, 3, engine=engine)
    optimizer, weight = nn.Adam(model.parameters(), 0.1), np.array(model.weight.data)
    before, gradients = contents(model, optimizer), [floats(3, 5), floats(3)]
    for bad in (np.nan, -np.inf, 1e20):  # the square of the last would stay in the second moment for ever
        optimizer.step([gradients[0], np.array([1, bad, 1], np.float32)])
    optimizer.step(gradients, loss=np.inf)
    assert contents(model, optimizer) == before and optimizer.skipped_steps == 4
    optimizer.step(gradients, loss=1.0)
    assert_close(model.weight.data, weight - 0.1 * np.sign(gradients[0]))  # with a first step's bias correction


@slow_on_gpus
def test_a_loop_of_ones_own_leaves_the_statistics_and_the_draws_alone(engine):
    optimizer = nn.SGD((model := network(engine)).parameters(), 0.1)
    gradient, before = exprc.grad(lambda model, x, y: nn.mse_loss(model(x), y)), contents(model, optimizer)
    optimizer.step(gradient(model, X, spoiled(Y)))
    assert contents(model, optimizer) == before and optimizer.skipped_steps == 1
    gradient(model, X, Y)
    assert_close(model[1].running_mean.data, 0.1 * (X @ np.asarray(model[0].weight.data).T).mean(0))


def test_a_parameter_without_elements_hides_nothing():
    empty, full = nn.Parameter(np.zeros(0, np.float32)), nn.Parameter([1.0])
    nn.SGD([empty, full]).step([np.zeros(0, np.float32), np.full(1, np.nan, np.float32)])
    assert float(full.data) == 1


@slow_on_gpus
def test_finite_gradients_whose_norm_overflows_are_clipped(engine):
    for size in (1e20, 1e38):
        (clipped,) = exprc.jit(nn.clip_by_norm, engine=engine)([Y * np.float32(size)], 2.0)
        assert_close(clipped, 2 * Y / np.linalg.norm(Y))
    model, weight = linear(engine)
    step = nn.train_step(model, lambda y, factor: (y * factor).sum(), nn.SGD(model.parameters(), 1), clip_norm=2)
    step(X, Y * np.float32(1e30))
    assert_close(model.weight.data, weight - 2 * Y.T @ X / np.linalg.norm(Y.T @ X))


def test_a_huge_gradient_is_skipped_only_if_its_update_cannot_be_stored():
    (model, weight), gradient = linear(), floats(3, 5)
    (optimizer := nn.SGD(model.parameters(), 1e10)).step([gradient * np.float32(1e30)])
    assert_equal(model.weight.data, weight)
    optimizer.lr = 1e-30
    optimizer.step([gradient * np.float32(1e30)])
    assert_close(model.weight.data, weight - gradient)

    steps = []
    for size in (1, 1e30):  # Muon's step does not depend on the gradient's size
        model.load_state_dict({"weight": weight * 0})
        nn.Muon(model.parameters(), 1, ns_steps=0).step([gradient * np.float32(size)])
        steps.append(np.array(model.weight.data))
    assert_close(steps, [-gradient / np.linalg.norm(gradient)] * 2)

    model.set_precision(nn.PrecisionProfile.all_float16())
    before = contents(model, optimizer := nn.Adam(model.parameters()))
    optimizer.step([gradient * np.float32(1e9)])
    assert contents(model, optimizer) == before and optimizer.skipped_steps == 1


@pytest.mark.parametrize("way", ["train_step", pytest.param("own jit", marks=slow_on_gpus)])
def test_three_hundred_in_a_row_are_an_error_that_changes_nothing(engine, way):
    model, weight = linear(engine)
    optimizer, gradient = nn.SGD(model.parameters(), 0.1), exprc.grad(lambda model, x, y: nn.mse_loss(model(x), y))
    step = nn.train_step(model, nn.mse_loss, optimizer)
    if way == "own jit":
        step = exprc.jit(lambda x, y: optimizer.step(gradient(model, x, y)), fullgraph=True)
    step(bad := spoiled(X), Y)
    with python_runs() as runs:
        for x in (*[bad] * 298, X, *[bad] * 299):
            step(x, Y)
        for count in (300, 301):
            with refused(ExprcError, "not-finite", f"last {count} training steps.*NaN"):
                step(bad, Y)
        step(X, Y), step(bad, Y)
    for _ in range(2):
        weight = weight - 0.1 * 2 * (X @ weight.T - Y).T @ X / Y.size
    assert_close(model.weight.data, weight)
    assert optimizer.skipped_steps == 601 and not runs


def test_the_counts_go_with_a_checkpoint_and_with_a_copy(tmp_path):
    (model, _), bad = linear(CpuEngine()), [spoiled(floats(3, 5))]
    first, second = (nn.SGD(model.parameters()) for _ in range(2))
    for _ in range(299):
        first.step(bad)
    nn.save(tmp_path / "run", model, first)
    nn.load(tmp_path / "run", model, second)
    for optimizer in (second, copy.deepcopy(first)):
        with refused(ExprcError, "not-finite"):
            optimizer.step(bad)
        assert (first.skipped_steps, optimizer.skipped_steps) == (299, 300)


def test_a_step_does_not_wait_for_the_gpu(vulkan, monkeypatch):
    (model, _), runtime, waits = linear(vulkan), vulkan._backend.runtime, []
    step = nn.train_step(model, nn.mse_loss, optimizer := nn.SGD(model.parameters(), 0.1))
    step(*(batch := [vulkan.from_matrix(x) for x in (spoiled(X), Y)]))
    with monkeypatch.context() as patch:
        for name in ("wait", "read"):
            patch.setattr(runtime, name, lambda *_, name=name: waits.append(name))
        for _ in range(10):
            step(*batch)
    assert not waits and optimizer.skipped_steps == 11


def test_a_step_is_the_same_while_numpy_raises_for_nan():
    model, weight = linear()
    step = nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 0.1))
    with np.errstate(all="raise"):
        losses = [step(x, Y) for x in (spoiled(X), X)]
    assert_close(losses, [np.nan, ((X @ weight.T - Y) ** 2).mean()])
    assert_close(model.weight.data, weight - 0.1 * 2 * (X @ weight.T - Y).T @ X / Y.size)
