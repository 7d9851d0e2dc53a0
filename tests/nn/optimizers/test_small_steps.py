"""Steps that are too small for a 16-bit weight, or for 16-bit state, still add up."""

import numpy as np
import pytest

from exprc import nn
from tests.helpers import assert_close, assert_equal, floats
from tests.stacks import slow_on_gpus

START = np.array([1, -0.5, 0.015625, 96], np.float32)


def weights(engine, profile):
    """`profile` is a preset, or else the dtype of a parameter that has none."""
    model = nn.Module()
    if profile.startswith("dtype="):
        model.weight = nn.Parameter(START.astype(profile.removeprefix("dtype=")), engine=engine)
        return model
    model.weight = nn.Parameter(START, engine=engine)
    return model.set_precision(getattr(nn.PrecisionProfile, profile)())


def assert_rounds_from(parameter, expected, slack=0.0):
    """Within half of a last place, and `slack` of the distance from the start."""
    half_place = 2.0 ** np.floor(np.log2(abs(expected))) * (2**-11 if parameter.dtype == np.float16 else 2**-8)
    error = abs(np.asarray(parameter.data).astype(np.float64) - expected)
    np.testing.assert_array_less(error, half_place * 1.01 + slack * abs(expected - START))


@pytest.mark.parametrize(
    "profile",
    [
        "bfloat16",
        "all_float16",
        *(pytest.param(x, marks=slow_on_gpus) for x in ("float16", "dtype=float16", "dtype=bfloat16")),
    ],
)
def test_small_steps_and_weight_decay_add_up(engine, profile):
    model = weights(engine, profile)
    optimizer, expected = nn.SGD(model.parameters(), 1e-3, weight_decay=0.05), START.astype(np.float64)
    for _ in range(400):
        optimizer.step([START / 20])
        expected = expected * (1 - 1e-3 * 0.05) - 1e-3 * START / 20
    assert_rounds_from(model.weight, expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_adams_moments_neither_stall_nor_underflow_in_16_bits(dtype):
    """The gradients fall to a quarter, which the second moment follows by a thousandth a step."""
    model = weights(None, "float32").set_precision(nn.PrecisionProfile(optimizer=dtype))
    optimizer, expected, mean, square = nn.Adam(model.parameters(), 1e-3), START.astype(np.float64), 0, 0
    for count in range(1, 3001):
        gradient = np.array([0.7, 1e-4, 1e-6, 1e-8], np.float32) / (1 if count < 1500 else 4)
        optimizer.step([gradient])
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient.astype(np.float64) ** 2
        expected -= 1e-3 * mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
    np.testing.assert_allclose(model.weight.data - START, expected - START, 0.02)


@pytest.mark.parametrize("profile", ["bfloat16", "all_float16"])
def test_a_weight_that_is_overwritten_leaves_its_remainder_behind(profile):
    model = weights(None, profile)
    optimizer = nn.SGD(model.parameters(), 1e-4)
    optimizer.step([START])
    model.load_state_dict({"weight": (loaded := np.array([0, 2**-12, -(2**-14), 2**-10], np.float32))})
    optimizer.step([START * 0])
    assert_equal(np.asarray(model.weight.data).astype(np.float32), loaded)
    for _ in range(100):
        optimizer.step([loaded])
    np.testing.assert_allclose(np.asarray(model.weight.data).astype(np.float32), loaded * 0.99, 2**-8)


@slow_on_gpus
@pytest.mark.parametrize("profile", ["bfloat16", "all_float16"])
def test_a_norms_gain_and_the_loss_follow_float32s(engine, profile):
    x, model = floats(16, 4), nn.RMSNorm(4, engine=engine).set_precision(getattr(nn.PrecisionProfile, profile)())
    normal = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True))
    step, gain = nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 4e-4)), np.ones(4)
    for _ in range(600):
        loss, expected = step(x, (1.5 * normal).astype(np.float32)), ((normal * (gain - 1.5)) ** 2).mean()
        gain = gain - 4e-4 * 2 * (normal**2 * (gain - 1.5)).sum(0) / x.size
    assert_close(np.asarray(model.weight.data).astype(np.float64), gain, 2**-8)
    np.testing.assert_allclose(loss, expected, 0.02)
