"""Stored checkpoints of every format open and resume. `formats/write.py` made them."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (safetensors needs NumPy to know bfloat16)
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from exprc import ExprcError, nn
from exprc.nn.checkpoints.saving import FORMAT
from tests.helpers import assert_close, refused
from tests.nn.checkpoints.formats.write import X, Y, hidden, narrow, scaled

FOLDER = Path(__file__).parent / "formats"


def saved_again(tmp_path, *run):
    nn.save(tmp_path / "again", *run)
    return load_file(tmp_path / "again")


def described(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["exprc"])


def gradient_of_weight(stored):
    return 2 * (X @ stored["weight"].T + stored["bias"] - Y).T @ X / Y.size


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_every_bit_of_a_stored_run_is_loaded_and_newer_state_starts_at_zero(engine, tmp_path, number):
    run, path = narrow(engine), FOLDER / f"{number}-narrow.safetensors"
    for state in run[1].state_buffers.values():
        engine.write(state.data, np.ones(state.shape, state.dtype))
    nn.load(path, *run)
    stored, again = load_file(path), saved_again(tmp_path, *run)
    assert {name: again[name].tobytes() for name in stored} == {name: x.tobytes() for name, x in stored.items()}
    newer = again.keys() - stored.keys()
    assert bool(newer) == (number < FORMAT) and not any(again[name].any() for name in newer)
    assert described(path)["format"] == number and described(tmp_path / "again")["format"] == 2


def test_format_1_leaves_what_it_could_not_hold_as_it_is_and_resumes(engine):
    (model, optimizer), path = hidden(engine), FOLDER / "1-hidden.safetensors"
    model.projection = nn.Buffer([5.0], engine=engine)
    model.load_state_dict(model.state_dict() | {"keyed.1": np.zeros(1)})
    with pytest.warns(UserWarning, match="format 1.* keyed.1#1, projection, parts.gain"):
        nn.load(path, model, optimizer)
    kept = model.parts.gain, model.keyed[1], model.keyed["1"], model.projection
    assert [float(x.data) for x in kept] == [7, 1, 2, 5]
    nn.train_step(model, nn.mse_loss, optimizer)(X, Y)
    stored = load_file(path)
    velocity = 0.9 * stored["optimizer/weight/momentum_buffer"] + gradient_of_weight(stored)
    assert_close(model.weight.data, stored["weight"] - 0.01 * velocity)


@pytest.mark.parametrize(
    ("file", "gained", "name"),
    [
        ("1-hidden", lambda: nn.Parameter([3.0]), "extra"),
        ("1-hidden", lambda: nn.BatchNorm(1, affine=False), "extra.running_mean"),
        ("2-hidden", lambda: nn.Buffer([3.0]), "extra"),
    ],
)
def test_what_a_file_could_have_held_is_missed_unless_that_is_allowed(file, gained, name):
    model, path = hidden()[0], FOLDER / f"{file}.safetensors"
    model.extra = gained()
    optimizer = nn.SGD([x for x in model.parameters() if x is not model.keyed[1]], momentum=0.9)
    before = float(model.state_dict()[name])
    with refused(ExprcError, "missing-weight", f"lacks {name}.*allow_missing"):
        nn.load(path, model, optimizer)
    nn.load(path, model, optimizer, allow_missing=True)
    assert float(model.state_dict()[name]) == before and optimizer.lr == 0.01
    assert np.asarray(model.weight.data).tobytes() == load_file(path)["weight"].tobytes()


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_run_that_was_saved_after_a_bad_batch_trains_on(number):
    """Format 1 has NaN in its accumulated sums."""
    (model, optimizer), path = scaled(), FOLDER / f"{number}-scaled.safetensors"
    nn.load(path, model, optimizer)
    step, stored = nn.train_step(model, nn.mse_loss, optimizer, accumulate=2), load_file(path)
    for _ in range(2):
        step(X, Y)
    velocity = 0.9 * stored["optimizer/weight/momentum_buffer"] + gradient_of_weight(stored)
    np.testing.assert_allclose(stored["weight"] - model.weight.data, 0.01 * velocity, rtol=2**-8)  # float16 products
    assert optimizer.skipped_steps == number - 1
