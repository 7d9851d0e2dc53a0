import functools
import threading

import numpy as np
import pytest

from exprc import ExprcError, LimitError, config, jit, nn
from exprc.serving import Generator
from exprc.serving.sampling import Sampling
from tests.helpers import assert_close, python_runs, refused
from tests.nn.pretrained.checkpoints import Checkpoint
from tests.serving.llamas import LlamaCheckpoint
from tests.stacks import slow_on_gpus

PROMPT = [5, 80, 200]


def tokens(generator, prompt, count, **options):
    request = generator.submit(prompt, count, **options)
    generator.run()
    assert generator.free_blocks == generator.total_blocks
    return request.tokens


@pytest.fixture
def llama(tmp_path):
    return LlamaCheckpoint(tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_chunks_and_decoding_equal_the_formula_with_one_plan_for_each(engine, tmp_path, monkeypatch, family):
    if family == "gpt2":
        checkpoint = Checkpoint(tmp_path, n_positions=200, tie_word_embeddings=False)
    else:
        checkpoint = LlamaCheckpoint(
            tmp_path, model_type=family, **{"sliding_window": 20} if family == "mistral" else {}
        )
    generator, plans = Generator(tmp_path, engine=engine, prefill_chunk=32, cache_tokens=160), []
    monkeypatch.setattr("exprc.engines.runner.plan_collectors", [plans, *config.plan_collectors])
    expected = checkpoint.greedy(prompt := list(range(120)), 20)
    assert len(set(expected)) > 5 and tokens(generator, prompt, 20) == expected and len(plans) == 2
    for plan in plans:
        forms = [launch.kernel.form.value for launch in plan.launches]
        assert (forms.count("attention"), forms.count("scatter")) == (2, 4) and plan.arena_bytes < 40_000


@pytest.mark.parametrize(("family", "kv_dtype"), [("gpt2", "float32"), ("llama", "float16"), ("llama", "fp8")])
def test_the_steps_replay(tmp_path, monkeypatch, family, kv_dtype):
    (Checkpoint if family == "gpt2" else LlamaCheckpoint)(tmp_path)
    monkeypatch.setattr("exprc.serving.steps.jit", functools.partial(jit, fullgraph=True))
    generator = Generator(tmp_path, kv_dtype=kv_dtype)
    first = tokens(generator, PROMPT, 3)
    with python_runs() as runs:
        tokens(generator, PROMPT[::-1], 5)
        assert tokens(generator, PROMPT, 3) == first
    assert runs == []


@slow_on_gpus
def test_requests_that_crowd_a_small_pool_get_what_they_get_alone(engine, llama):
    model, random = nn.load_pretrained(llama.folder, engine=engine), np.random.default_rng(1)
    asked = [
        (
            random.integers(0, 259, random.integers(1, 40)),
            int(random.integers(1, 30)),
            {"temperature": n % 2, "seed": n},
        )
        for n in range(32)
    ]
    generator, requests = Generator(model, cache_tokens=96, block_size=4, prefill_chunk=16), []
    for prompt, count, options in asked:
        requests.append(generator.submit(prompt, count, **options))
        for _ in range(random.integers(3)):
            generator.step()
    generator.run()
    assert generator.preemptions > 3 and generator.free_blocks == generator.total_blocks == 24
    for request, (prompt, count, options) in zip(requests, asked, strict=True):
        alone = tokens(generator, prompt, count, **options) if options["temperature"] else llama.greedy(prompt, count)
        assert (request.tokens, request.finish_reason) == (alone, "length")


@pytest.mark.parametrize(("kv_dtype", "share", "tolerance"), [("float16", 2, 0.01), ("fp8", 4, 0.25)])
def test_narrow_caches_are_smaller_and_near(engine, llama, monkeypatch, kv_dtype, share, tolerance):
    llama.weights["model.layers.0.self_attn.v_proj.weight"][:6] *= 1000  # past float8's range, but for its head's scale
    llama.weights["model.layers.0.self_attn.o_proj.weight"][:, :12] /= 1000
    llama.weights["model.layers.1.self_attn.v_proj.weight"] /= 1000  # and below its smallest step
    llama.weights["model.layers.1.self_attn.o_proj.weight"] *= 1000
    llama.write_weights(llama.weights)
    narrow, seen = Generator(llama.folder, engine=engine, kv_dtype=kv_dtype), []
    assert narrow.cache_bytes * share == Generator(llama.folder).cache_bytes
    monkeypatch.setattr(Sampling, "choose", lambda self, logits, draw: seen.append(logits) or 7)
    tokens(narrow, PROMPT, 12)
    expected = llama.logits([PROMPT + [7] * 11])[0, 2:]
    assert 0 < np.linalg.norm(seen - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(("length", "count"), [(1, 24), (22, 3), (24, 1)])
def test_generation_ends_where_the_context_is_full(engine, tmp_path, length, count):
    checkpoint, prompt = Checkpoint(tmp_path), list(range(length))
    assert tokens(Generator(tmp_path, engine=engine), prompt, 10**12) == checkpoint.greedy(prompt, count)


def test_stop_tokens_end_generation_and_are_left_out(llama):
    expected = llama.greedy(PROMPT, 8)
    assert tokens(Generator(llama.folder), PROMPT, 0) == []
    llama.write_config(eos_token_id=[999, expected[6]])
    assert tokens(Generator(llama.folder), PROMPT, 8) == expected[: expected.index(expected[6])]
    (llama.folder / "generation_config.json").write_text(f'{{"eos_token_id": {expected[2]}}}')
    assert tokens(generator := Generator(llama.folder), PROMPT, 8) == expected[:2]
    assert tokens(generator, PROMPT, 8, stop_tokens=[]) == expected


def test_cancelling_frees_blocks_at_once(llama):
    generator = Generator(llama.folder, max_batch=1)
    running, waiting, last = (generator.submit(PROMPT, 9) for _ in range(3))
    generator.step()
    assert generator.free_blocks < generator.total_blocks
    waiting.cancel(), running.cancel()
    assert generator.free_blocks == generator.total_blocks
    generator.run()
    assert [(len(x.tokens), x.finish_reason) for x in (running, waiting, last)] == [
        (1, "cancelled"),
        (0, "cancelled"),
        (9, "length"),
    ]
    next(stream := generator.stream("hello", 100))
    stream.close()
    generator.stream("never read", 100).close()
    assert generator.free_blocks == generator.total_blocks and not generator.step()


def test_streaming_never_splits_a_character(llama, monkeypatch):
    script = iter("é€😀!".encode() * 2)
    monkeypatch.setattr(Sampling, "choose", lambda *_: next(script))
    generator = Generator(llama.folder)
    assert list(generator.stream("a", 10)) == ["é", "€", "😀", "!"]
    request, texts = generator.submit("a", 10), set()
    while generator.step():
        texts.add(request.text)
    assert texts == {"", "é", "é€", "é€😀"} and request.text == "é€😀!"


def test_threads_share_a_generator(llama):
    generator, results = Generator(llama.folder, cache_tokens=64), {}
    threads = [threading.Thread(target=lambda x=x: results.update({x: generator.generate(x, 20)})) for x in "abcdef"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [results[x] for x in "abcdef"] == generator.generate(list("abcdef"), 20)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((1, 0, 1), [0.1, 0.5, 0.25, 0.15, 0]),
        ((0.5, 0, 1), [0.01, 0.25, 0.0625, 0.0225, 0]),
        ((1, 2, 1), [0, 2, 1, 0, 0]),
        ((1, 0, 0.8), [0, 0.5, 0.25, 0.15, 0]),
        ((1, 3, 0.8), [0, 2, 1, 0, 0]),
        ((1e-300, 9, 1), [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_has_the_right_distribution(options, weights):
    logits = np.float32([*np.log([0.1, 0.5, 0.25, 0.15]), -np.inf])
    chosen = [Sampling(*options, None).choose(logits, draw) for draw in np.arange(1000) / 1000]
    assert_close(np.bincount(chosen, minlength=5) / 1000, np.divide(weights, sum(weights)), 1.1e-3)


def test_seeds(llama):
    generator = Generator(llama.folder)
    runs = [tuple(tokens(generator, PROMPT, 9, temperature=2, seed=seed)) for seed in (1, 1, 2, None, None)]
    assert runs[0] == runs[1] and len(set(runs)) == 4


def test_bad_requests_are_refused_at_once(llama):
    generator = Generator(llama.folder, cache_tokens=32)
    assert len(tokens(generator, [1] * 20, 13)) == 13
    with refused(LimitError, "cache-limit"):
        generator.submit([1] * 20, 14)
    for code, call in (
        ("empty-prompt", lambda: generator.submit("")),
        ("context-limit", lambda: generator.submit([1] * 161)),
        ("token-out-of-range", lambda: generator.submit([259])),
        ("token-out-of-range", lambda: generator.generate([[1], [-1]], 2)),
        ("bad-ids", lambda: generator.submit(["a", "b"])),
        ("bad-ids", lambda: generator.generate(None)),
        ("bad-ids", lambda: generator.submit(np.array(3))),
        ("token-out-of-range", lambda: generator.submit([1], 2, stop_tokens=[259])),
        ("cache-limit", lambda: generator.stream("hello", 100)),
        ("cache-limit", lambda: Generator(llama.folder, cache_tokens=10**13)),
        ("bad-option", lambda: generator.submit([1], 2, top_p=0)),
        ("bad-option", lambda: generator.submit([1], 2, temperature=np.nan)),
        ("bad-option", lambda: Generator(llama.folder, block_size=3)),
        ("unsupported-dtype", lambda: Generator(llama.folder, kv_dtype="int8")),
        ("bad-argument", lambda: Generator(nn.ReLU())),
    ):
        with refused(ExprcError, code):
            call()
    assert not generator.step()


def test_logits_that_are_not_finite_end_that_request_alone(llama):
    llama.weights["model.embed_tokens.weight"][9] = np.nan
    llama.write_weights(llama.weights)
    generator = Generator(llama.folder)
    bad, good = generator.submit([9], 3), generator.submit([5], 3)
    with refused(ExprcError, "not-finite"):
        generator.run()
    generator.run()
    assert (bad.finish_reason, good.tokens) == ("error", llama.greedy([5], 3))
    bad = generator.submit([9], 3)
    assert generator.generate([5], 3) == good.text and bad.finish_reason == "error"
    with refused(ExprcError, "not-finite"):
        list(generator.stream([9], 3))
