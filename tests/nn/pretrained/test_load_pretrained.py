import json
import sys

import ml_dtypes
import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from exprc.system import SYSTEM
from tests.nn.pretrained.checkpoints import Checkpoint, gelu, gelu_tanh
from tests.stacks import marked, sweep_on_gpus

IDS = np.random.default_rng(1).integers(0, 259, (3, 7))


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path)


def assert_matches(engine, checkpoint, activation=gelu_tanh):
    logits = dsl.compute(engine, nn.load_pretrained(checkpoint.folder, engine=engine)(dsl.leaf(IDS)))
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, checkpoint.logits(IDS, activation), atol=2e-5)


def assert_refused(folder, code, cause):
    with pytest.raises(exprc.ExprcError) as caught:
        nn.load_pretrained(folder)
    assert caught.value.code == code
    assert cause in caught.value.message


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": False},
        {"n_inner": 20},
        {"n_inner": None},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"layer_norm_epsilon": 0.1},
    ],
    ids=str,
)
def test_logits_follow_the_configuration(engine, tmp_path, options):
    assert_matches(engine, Checkpoint(tmp_path, **options))


@pytest.mark.parametrize(
    ("name", "formula"),
    {
        "gelu_pytorch_tanh": gelu_tanh,
        "gelu": gelu,
        "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
        "silu": lambda x: x / (1 + np.exp(-x)),
        "relu": lambda x: np.maximum(x, 0),
        "relu2": lambda x: np.maximum(x, 0) ** 2,
        "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
        "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
        "tanh": np.tanh,
    }.items(),
)
def test_logits_follow_the_activation(engine, tmp_path, name, formula):
    assert_matches(engine, Checkpoint(tmp_path, activation_function=name), formula)


def test_names_need_no_prefix_and_masks_and_other_heads_are_passed_over(engine, checkpoint):
    others = {"h.0.attn.bias": np.ones((1, 1, 24, 24), np.uint8), "multiple_choice_head.summary.bias": np.ones(1)}
    checkpoint.write_weights({name.removeprefix("transformer."): x for name, x in checkpoint.weights.items()} | others)
    assert_matches(engine, checkpoint)


def test_a_tied_table_may_be_stored_as_the_head_alone(engine, checkpoint):
    checkpoint.write_weights({name.replace("transformer.wte", "lm_head"): x for name, x in checkpoint.weights.items()})
    assert_matches(engine, checkpoint)


def test_a_tied_table_is_held_once(engine, checkpoint):
    model = nn.load_pretrained(checkpoint.folder, engine=engine)
    assert set(model.state_dict()) == {*checkpoint.weights, "lm_head.weight"}
    assert sum(x.size for x in model.parameters()) == sum(x.size for x in checkpoint.weights.values())
    assert engine.stats().launches == 0  # nothing was initialised at random
    assert engine.pool_stats().peak_bytes < engine.pool_stats().live_bytes + model.lm_head.weight.size


def test_shards_load(engine, checkpoint):
    checkpoint.shard()
    assert_matches(engine, checkpoint)


@pytest.mark.parametrize("dtype", marked(sweep_on_gpus, [np.float16, ml_dtypes.bfloat16, np.float64], but=[np.float16]))
def test_other_floats_load_as_float32(engine, checkpoint, dtype):
    checkpoint.weights = {name: x.astype(dtype) for name, x in checkpoint.weights.items()}
    checkpoint.write_weights(checkpoint.weights)
    assert_matches(engine, checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(engine, checkpoint, encoding):
    path = checkpoint.folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_matches(engine, checkpoint)


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"model_type": "mamba"}, "unsupported-model", "mamba"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "unsupported-model", "SequenceClassification"),
        ({"add_cross_attention": True}, "unsupported-model", "add_cross_attention"),
        ({"activation_function": "prelu"}, "unsupported-model", "prelu"),
        ({"n_head": 5}, "bad-config", "n_head"),
        ({"n_embd": "12"}, "bad-config", "n_embd"),
        ({"vocab_size": None}, "bad-config", "vocab_size"),
        ({"scale_attn_weights": "false"}, "bad-config", "scale_attn_weights"),
        ({"eos_token_id": "end"}, "bad-config", "eos_token_id"),
        ({"n_layer": 10**9}, "weight-shape", "2 layers"),
        ({"n_inner": 20}, "weight-shape", "mlp.c_"),
        ({"tie_word_embeddings": False}, "missing-weight", "lm_head.weight"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused_by_name(checkpoint, changes, code, cause):
    checkpoint.write_config(**changes)
    assert_refused(checkpoint.folder, code, cause)


@pytest.mark.parametrize(
    ("name", "array", "code"),
    [
        ("transformer.h.0.crossattention.c_attn.bias", np.ones(3), "unexpected-weight"),
        ("transformer.ln_f.bias", np.ones(12, np.int8), "weight-dtype"),
        ("transformer.ln_f.bias", np.ones((1, 12)), "weight-shape"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused_by_name(checkpoint, name, array, code):
    checkpoint.write_weights(checkpoint.weights | {name: array})
    assert_refused(checkpoint.folder, code, name)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("end", [0, 30, -1])
def test_a_truncated_file_is_named(checkpoint, file, end):
    path = checkpoint.folder / file
    path.write_bytes(path.read_bytes()[:end])
    assert_refused(checkpoint.folder, "corrupt-checkpoint", file)


@pytest.mark.parametrize("file", ["config.json", "model-1.safetensors"])
def test_a_missing_file_is_named(checkpoint, file):
    checkpoint.shard()
    (checkpoint.folder / file).unlink()
    assert_refused(checkpoint.folder, "missing-file", file)


def test_a_git_lfs_pointer_is_recognised(checkpoint):
    (checkpoint.folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(checkpoint.folder, "corrupt-checkpoint", "git lfs pull")


def test_pickled_weights_are_refused(checkpoint):
    (checkpoint.folder / "model.safetensors").rename(checkpoint.folder / "pytorch_model.bin")
    assert_refused(checkpoint.folder, "pickled-weights", "pytorch_model.bin")


@pytest.mark.parametrize("shard", ["../model.safetensors", "C:/model.safetensors", "C:model.safetensors", "absolute"])
def test_shards_must_be_inside_the_folder(checkpoint, shard):
    inner = checkpoint.folder / "inner"
    inner.mkdir()
    (checkpoint.folder / "config.json").rename(inner / "config.json")
    shard = str(checkpoint.folder / "model.safetensors") if shard == "absolute" else shard
    (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"wte.weight": shard}}))
    assert_refused(inner, "unsafe-path", repr(shard))


def test_a_path_that_is_no_folder_is_named(checkpoint):
    assert_refused(checkpoint.folder / "absent", "model-not-found", "absent")
    assert_refused(checkpoint.folder / "config.json", "model-not-found", "is a file")


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused("owner/model", "missing-extra", SYSTEM.command_line(["pip", "install", "exprc[models]"]))


@pytest.mark.parametrize(
    ("ids", "code"),
    [
        (np.zeros((1, 25), int), "context-limit"),
        (np.zeros((1, 0), int), "bad-ids"),
        (np.zeros(3, int), "bad-ids"),
        (np.zeros((3, 7)), "bad-ids"),
        (np.full((3, 7), 259), "index-out-of-range"),
        (np.full((3, 7), -1), "index-out-of-range"),
    ],
)
def test_bad_ids_get_a_coded_error(engine, checkpoint, ids, code):
    with pytest.raises(exprc.ExprcError, match=code):
        np.asarray(dsl.compute(engine, nn.load_pretrained(checkpoint.folder, engine=engine)(dsl.leaf(ids))))
