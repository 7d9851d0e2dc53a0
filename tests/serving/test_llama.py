import json
import os
import subprocess
import sys

import numpy as np
import pytest

import exprc
from exprc import ExprcError, nn
from exprc.serving import Generator
from tests.helpers import assert_close, refused, value
from tests.serving.llamas import LlamaCheckpoint
from tests.stacks import slow_on_gpus

IDS = np.arange(18).reshape(2, 9) * 13
TOKENS = [260, 3575, 282, 260, 1798, 30, 198, 198, 504, 3575, 282, 4649, 314, 260, 3575, 282, 260, 1798, 30, 198]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "tie_word_embeddings": True, "rope_theta": 50},
        {"dtype": "float16", "model_type": "mistral", "sliding_window": 3},
        {"model_type": "qwen2", "biased": "qkv"},
        {"attention_bias": True, "biased": "qkvo"},
    ],
    ids=str,
)
def test_the_family_follows_its_formula_in_its_stored_type(engine, tmp_path, options):
    checkpoint = LlamaCheckpoint(tmp_path, **options)
    checkpoint.shard()
    before, model = engine.pool_stats().live_bytes, nn.load_pretrained(tmp_path, engine=engine)
    assert {x.dtype.name for x in model.parameters()} == {options.get("dtype", "float32")}
    assert engine.pool_stats().live_bytes - before < 1.5 * sum(x.nbytes for x in checkpoint.weights.values())
    logits = value(engine, model(IDS))
    assert logits.dtype == np.float32
    assert_close(logits, checkpoint.logits(IDS), 1e-4)


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    (checkpoint := LlamaCheckpoint(tmp_path)).write_config(tie_word_embeddings=True)
    assert_close(exprc.jit(nn.load_pretrained(tmp_path))(IDS), checkpoint.logits(IDS), 1e-4)


def test_each_weight_keeps_its_own_type_unless_one_is_asked_for(tmp_path):
    checkpoint = LlamaCheckpoint(tmp_path, "bfloat16")
    checkpoint.write_weights(checkpoint.weights | {"model.norm.weight": np.full(40, 1.001, np.float32)})
    assert np.asarray(nn.load_pretrained(tmp_path).state_dict()["model.norm.weight"])[0] == np.float32(1.001)
    assert {x.dtype.name for x in nn.load_pretrained(tmp_path, dtype="float16").parameters()} == {"float16"}


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"model_type": "gemma"}, "unsupported-model", "gemma"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported-model", "Classification"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "unsupported-model", "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "unsupported-model", "dynamic"),
        ({"rope_interleaved": True}, "unsupported-model", "rope_interleaved"),
        ({"is_causal": False}, "unsupported-model", "is_causal"),
        (
            {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
            "unsupported-model",
            "layer_",
        ),
        ({"partial_rotary_factor": 0.5}, "unsupported-model", "partial_rotary_factor"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "unsupported-model", "use_sliding_window"),
        ({"rope_scaling": {"type": "linear"}}, "bad-config", "factor"),
        ({"num_key_value_heads": 3}, "bad-config", "num_key_value_heads"),
        ({"hidden_size": None}, "bad-config", "hidden_size"),
        ({"mlp_bias": True}, "missing-weight", "gate_proj.bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, code, named):
    LlamaCheckpoint(tmp_path).write_config(**changes)
    with refused(ExprcError, code, named):
        nn.load_pretrained(tmp_path)


@slow_on_gpus
def test_smollm2_gives_the_tokens_of_transformers(engine):
    try:
        generator = Generator("HuggingFaceTB/SmolLM2-135M", engine=engine, cache_tokens=32)
    except exprc.ExprcError as error:
        if error.code in ("offline", "download-failed") and not os.environ.get("CI"):
            pytest.skip(error.message)
        raise
    count = 20 if engine.device() is exprc.Device.CPU else 3  # the wheel's tests have all 20 on each engine
    request = generator.submit("The capital of France is", count)
    generator.run()
    assert request.tokens == TOKENS[:count]


def test_the_command_takes_a_file_of_prompts(tmp_path, warm_programs):
    """tests/cli/test_prompts.py has the other encodings and line ends."""
    LlamaCheckpoint(tmp_path)
    (path := tmp_path / "prompts").write_bytes("\r".join(["café", "", "  ", " two words"]).encode("cp1252"))
    command = [sys.executable, "-m", "exprc", "generate", tmp_path, "--prompts", path, "--max-new-tokens", "6"]
    options = ["--kv-dtype", "float16", "--temperature", "0.7", "--top-k", "9", "--top-p", "0.8", "--seed", "4"]
    done = subprocess.run([*command, *options], capture_output=True, encoding="utf-8", check=True)
    expected = Generator(tmp_path, kv_dtype="float16").generate(
        ["café", " two words"], 6, temperature=0.7, top_k=9, top_p=0.8, seed=4
    )
    assert [*map(json.loads, done.stdout.splitlines())] == expected and "tokens/s" in done.stderr
    path.write_text("fine\n" + "x" * 200)
    assert (
        "prompts, line 2: the prompt has 200 tokens"
        in subprocess.run(command, capture_output=True, encoding="utf-8").stderr
    )


def test_a_model_that_was_given_may_be_changed_between_requests(tmp_path):
    checkpoint = LlamaCheckpoint(tmp_path)
    generator = Generator(model := nn.load_pretrained(tmp_path))
    generator.generate([5], 3)
    checkpoint.weights["model.norm.weight"] = -checkpoint.weights["model.norm.weight"]
    model.model.norm.weight = nn.Parameter(checkpoint.weights["model.norm.weight"])
    request = generator.submit([5], 3)
    generator.run()
    assert request.tokens == checkpoint.greedy([5], 3)


def test_a_generator_freezes_the_model_that_it_loads_and_holds_it_once(engine, tmp_path):
    checkpoint = LlamaCheckpoint(tmp_path)
    generator = Generator(tmp_path, engine=engine, cache_tokens=32)
    weights = sum(x.nbytes for x in checkpoint.weights.values())
    assert all(x.is_frozen for x in generator._model.state_dict().values())
    assert engine.pool_stats().peak_bytes - generator.cache_bytes < 1.5 * weights
    request = generator.submit(IDS[0].tolist(), 1, stop_tokens=())
    generator.run()
    assert request.tokens == [checkpoint.logits(IDS[:1])[0, -1].argmax()]


def test_a_generator_leaves_a_given_model_as_it_is(tmp_path):
    LlamaCheckpoint(tmp_path)
    model = nn.load_pretrained(tmp_path)
    Generator(model, cache_tokens=32)
    assert not any(x.is_frozen for x in model.state_dict().values())
