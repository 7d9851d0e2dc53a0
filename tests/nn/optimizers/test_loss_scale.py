"""Overflows lower the loss scale, and bad batches do not leave it low."""

import numpy as np
import pytest

import exprc
from exprc import nn
from tests.helpers import assert_close, floats
from tests.stacks import slow_on_gpus

X = floats(16, 5)
Y = X @ floats(5, 3) / 4


class Run:
    """Plain gradient descent with `master_weights`, and beside it the same in float64."""

    def __init__(self, engine, factor=1e-3):
        self.model = nn.Linear(5, 3, bias=False, engine=engine).set_precision(nn.PrecisionProfile.master_weights())
        self.optimizer, self.factor = nn.SGD(self.model.parameters(), 0.05 / factor), factor
        self.step = nn.train_step(self.model, self._loss, self.optimizer)
        self.start = np.array(self.model.weight.data, np.float64)

    def _loss(self, output, target, factor, slope):
        """`slope` adds nothing to the loss, and that much to the gradient of each output."""
        return nn.mse_loss(output, target) * factor + (output - exprc.stop_gradient(output)).sum() * slope

    def train(self, count, x=X, slope=0.0):
        return [float(self.step(x, (Y, self.factor, slope))) for _ in range(count)]

    @property
    def scale(self):
        return float(self.optimizer.state_buffers[None, "loss_scale"].data)

    def expected(self, updates):
        weight = self.start
        for _ in range(updates):
            weight = weight - 0.05 * 2 * (X @ weight.T - Y).T @ X / Y.size
        return weight

    def assert_has_made(self, least, most):
        """So many updates, by how far the weights have come."""
        distances = [np.linalg.norm(self.expected(n) - self.start) for n in (least, most)]
        assert distances[0] * 0.995 < np.linalg.norm(self.model.weight.data - self.start) < distances[1] * 1.005


def test_batches_with_nan_leave_the_scale_alone(engine):
    run = Run(engine)
    assert np.isnan(run.train(200, X * np.float32(np.nan))).all() and run.scale == 2**12
    run.train(20)
    assert_close(run.model.weight.data, run.expected(20), 1e-3)


@slow_on_gpus
def test_the_scale_climbs_back_after_batches_whose_loss_alone_is_finite(engine):
    run = Run(engine)
    assert np.isfinite(run.train(200, slope=1e30)).all()
    run.train(1)
    assert run.scale == 2**12 and run.optimizer.skipped_steps == 200
    run.train(19)
    run.assert_has_made(19, 20)


@slow_on_gpus
def test_no_update_is_lost_after_batches_whose_slope_is_infinite(engine):
    run = Run(engine)
    run.step = nn.train_step(run.model, lambda y, _, shift: run._loss(y, Y, 1e-3, 0.0) + kink(y, shift), run.optimizer)
    for count in (200, 40, 1):
        for shift in (*[0.0] * count, 1e30):
            assert np.isfinite(run.step(X, (Y, shift)))
    assert_close(run.model.weight.data, run.expected(3), 1e-3)
    assert run.scale == 2**12 and run.optimizer.skipped_steps == 241


def with_slope(y, slope):
    return (y * np.float32(1)).sum() * slope


def kink(y, shift):
    """Its slope is infinite without a shift, and next to nothing with a large one."""
    return np.sqrt(y - exprc.stop_gradient(y) + shift).sum()


@slow_on_gpus
def test_bad_batches_among_good_ones_do_not_wear_the_scale_down(engine):
    run = Run(engine)
    for _ in range(40):
        run.train(2, slope=1e30), run.train(1)
    assert_close(run.model.weight.data, run.expected(40), 1e-3)


@slow_on_gpus
def test_a_scale_that_is_too_high_falls_and_stays_down(engine):
    run = Run(engine, factor=1e6)
    largest = abs(2e6 * (X @ run.start.T - Y) / Y.size).max()
    halvings = int(np.ceil(np.log2(largest * 2**12 / 65520)))
    run.train(halvings + 30)
    assert (run.optimizer.skipped_steps, run.scale) == (halvings, 2.0 ** (12 - halvings))
    assert_close(run.model.weight.data, run.expected(30), 1e-3)


@pytest.mark.parametrize("profile", ["master_weights", "float16"])
@pytest.mark.parametrize(("size", "slope"), [(1e-5, 100.0), (1e-5, 1e6), (10.0, 4e4)])
def test_an_overflow_settles_whatever_size_the_weights_gradients_have(profile, size, slope):
    model = nn.Linear(5, 3, bias=False).set_precision(getattr(nn.PrecisionProfile, profile)())
    step = nn.train_step(model, with_slope, optimizer := nn.SGD(model.parameters(), 1e-9))
    for _ in range(60):
        step(X * np.float32(size), slope)
    assert optimizer.skipped_steps == np.ceil(np.log2(slope * 2**12 / 65520))


@slow_on_gpus
@pytest.mark.parametrize("other", [0.0, 1e-3])
def test_batches_with_small_gradients_do_not_raise_the_scale_past_the_large_ones(engine, other):
    model = nn.Linear(5, 3, bias=False, engine=engine).set_precision(nn.PrecisionProfile.master_weights())
    step = nn.train_step(model, with_slope, optimizer := nn.SGD(model.parameters(), 1e-9))
    for _ in range(30):
        step(X, 40.0), step(X, other)
    assert optimizer.skipped_steps == 2  # 40 * 2**10 fits


def test_a_frozen_layer_before_the_trained_ones_takes_no_part_in_the_backward_pass():
    frozen, head = nn.Linear(5, 5), nn.Linear(5, 3)
    model = nn.Sequential(frozen, lambda h: np.asarray(h) * np.float32(1), head)
    model.set_precision(nn.PrecisionProfile.master_weights())
    bias = np.array(head.bias.data)
    nn.train_step(model, lambda y, _: y.sum(), nn.SGD(head.parameters(), 0.5))(X, Y)
    assert_close(head.bias.data, bias - 0.5 * len(X))


def test_a_checkpoint_with_a_sunk_scale_recovers(tmp_path):
    saved, run = Run(None), Run(None)
    saved.train(1)
    for name, value in (("loss_scale", np.float32(2**-24)), ("steps_at_scale", np.int32(200))):
        (tensor := saved.optimizer.state_buffers[None, name].data).engine.write(tensor, np.array(value))
    nn.save(tmp_path / "run", saved.model, saved.optimizer)
    nn.load(tmp_path / "run", run.model, run.optimizer)
    run.start = np.array(run.model.weight.data, np.float64)
    run.train(20)
    run.assert_has_made(19, 20)
