"""Tiny checkpoints, none of whose sizes a group or a panel divides, against their formulas on the decoded weights."""

import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from exprc.errors import ArgumentError, BoundsError, ExprcError
from exprc.nn.pretrained import loading
from exprc.nn.quantized import layers
from exprc.serving import Generator
from tests.helpers import assert_close, refused, value
from tests.nn.pretrained.checkpoints import Checkpoint
from tests.serving.llamas import LlamaCheckpoint
from tests.stacks import sweep_on_gpus

IDS = np.array([[0, 258, 31, 32, 100], [7, 7, 256, 64, 1]])


def decoded(state, name, shape):
    """Return the stored matrix that the buffers under `name` stand for, by the layout that the manual gives."""
    codes = np.asarray(state[f"{name}.codes"])
    if codes.dtype == np.uint8:
        codes = np.stack([codes % 16, codes // 16], 3).reshape(*codes.shape[:2], 32, 64)
    scales, minimums = (
        np.asarray(state.get(f"{name}.{part}", 0)).astype(np.float64) for part in ("scales", "minimums")
    )
    matrix = (codes * scales + minimums).transpose(0, 3, 1, 2).reshape(64 * len(codes), -1)
    return (matrix.T if ".c_" in name else matrix)[: shape[0], : shape[1]]


def take_decoded_weights(checkpoint, model):
    """Have the checkpoint's formula use the model's weights, after checking that those are near the stored ones."""
    state = model.state_dict()
    for name, stored in checkpoint.weights.items():
        assert (name in state) == (stored.ndim == 1 or "wpe" in name)
        if name not in state:
            weight, stored = decoded(state, name, stored.shape), stored.astype(np.float64)
            step = np.ptp(stored) / 15 if f"{name}.minimums" in state else abs(stored).max() / 126
            assert abs(weight - stored).max() <= (0.75 if f"{name}.minimums" in state else 0.5) * step
            checkpoint.weights[name] = weight


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (
            lambda folder: LlamaCheckpoint(folder, "bfloat16", "qkv", model_type="qwen2", tie_word_embeddings=True),
            "int4",
        ),
        pytest.param(Checkpoint, "int8", marks=sweep_on_gpus),
        pytest.param(LlamaCheckpoint, "int8", marks=pytest.mark.sweep),
        pytest.param(
            lambda folder: Checkpoint(folder, n_embd=96, tie_word_embeddings=False), "int4", marks=pytest.mark.sweep
        ),
    ],
)
def test_a_quantised_model_follows_its_formula(engine, tmp_path, monkeypatch, make, kind):
    monkeypatch.setattr(loading, "PIECE", 1)  # Each matrix is then read a panel at a time.
    monkeypatch.setattr(layers, "PIECE", 1)
    checkpoint = make(tmp_path)
    model = nn.load_pretrained(tmp_path, engine=engine, quantize=kind)
    take_decoded_weights(checkpoint, model)
    assert_close(value(engine, model(IDS)), checkpoint.logits(IDS), 3e-4)


def test_a_generator_quantises_the_model_that_it_loads(tmp_path):
    checkpoint = Checkpoint(tmp_path, n_embd=96)
    take_decoded_weights(checkpoint, nn.load_pretrained(tmp_path, quantize="int4"))
    generator = Generator(tmp_path, quantize="int4")
    request = generator.submit([5, 6, 7], 6)
    generator.run()
    assert request.tokens == checkpoint.greedy([5, 6, 7], 6)


@pytest.mark.parametrize("kind", ["int2", "INT8", 8, True, ["int8"]], ids=str)
def test_an_unknown_kind_is_refused_before_any_file_is_read(tmp_path, kind):
    for load in (nn.load_pretrained, Generator):
        with refused(ArgumentError, "bad-option", "quantize must be 'int8', 'int4' or None"):
            load(tmp_path / "absent", quantize=kind)


def test_a_generator_does_not_quantise_a_model_that_it_is_given(tmp_path):
    Checkpoint(tmp_path)
    with refused(ArgumentError, "bad-option", "cannot change a loaded model"):
        Generator(nn.load_pretrained(tmp_path), quantize="int8")


@pytest.mark.parametrize("token", [-1, 259, 320])
def test_an_id_outside_the_table_is_refused_even_in_its_padding(tmp_path, token):
    Checkpoint(tmp_path)
    model = nn.load_pretrained(tmp_path, quantize="int8")
    with refused(BoundsError, "index-out-of-range"):
        value(model.engine, model.transformer.wte(np.array([token])))


@pytest.mark.parametrize("number", [np.nan, -np.inf, 3e38])
def test_a_weight_that_no_code_can_stand_for_is_named(tmp_path, number):
    checkpoint = Checkpoint(tmp_path)
    checkpoint.weights["transformer.h.1.mlp.c_fc.weight"][3, 40] = number
    checkpoint.write_weights(checkpoint.weights)
    with refused(ExprcError, "corrupt-checkpoint", "h.1.mlp.c_fc.weight.*cannot be quantised"):
        nn.load_pretrained(tmp_path, quantize="int4")


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_zeros_equal_weights_and_any_magnitude_survive(kind):
    ramp = np.linspace(-1, 1, 40)
    matrix = np.array([0 * ramp, 0 * ramp + 0.75, 1e-30 * ramp, 1e30 * ramp, 3 + ramp], np.float32)
    weight = layers.QuantizedWeight(5, 40, kind, exprc.CpuEngine())
    weight.fill(lambda start, stop: matrix[start:stop], 64)
    rows = value(weight.codes.data.engine, weight.rows(dsl.arange(5)))
    assert (abs(rows - matrix) <= abs(matrix).max(1, keepdims=True) / 16).all()


def test_a_checkpoint_has_the_codes_and_fills_only_a_model_of_the_same_kind(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    saved = nn.load_pretrained(tmp_path, quantize="int4")
    nn.save(tmp_path / "saved.safetensors", saved)
    checkpoint.write_weights({name: -weight for name, weight in checkpoint.weights.items()})
    other = nn.load_pretrained(tmp_path, quantize="int4")
    nn.load(tmp_path / "saved.safetensors", other)
    for name, tensor in saved.state_dict().items():
        assert np.asarray(tensor).tobytes() == np.asarray(other.state_dict()[name]).tobytes()
    with refused(ExprcError, "missing-weight"):
        nn.load(tmp_path / "saved.safetensors", nn.load_pretrained(tmp_path))


@sweep_on_gpus
def test_gradients_pass_through_the_matrices_and_reach_the_other_parameters(engine, tmp_path):
    checkpoint = Checkpoint(tmp_path, n_layer=1)
    model = nn.load_pretrained(tmp_path, engine=engine, quantize="int4")
    take_decoded_weights(checkpoint, model)
    gradients = exprc.jit(exprc.grad(lambda model: model(IDS)[0, -1, 3]), engine=engine)(model)
    assert set(gradients) == {name for name, x in checkpoint.weights.items() if x.ndim == 1 or "wpe" in name}
    name, sides = "transformer.h.0.ln_1.bias", []
    bias = checkpoint.weights[name].astype(np.float64)
    for step in (1e-5, -1e-5):
        checkpoint.weights[name] = bias + step * np.eye(12)[2]
        sides.append(checkpoint.logits(IDS)[0, -1, 3])
    assert_close(np.asarray(gradients[name])[2], (sides[0] - sides[1]) / 2e-5, 1e-4)
