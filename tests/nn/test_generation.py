import numpy as np
import pytest

import exprc
from exprc import nn
from exprc.nn import generation
from exprc.nn.generation import greedy_tokens
from tests.nn.checkpoints import Checkpoint

PROMPT = [5, 80, 200]


def generated(engine, checkpoint, prompt, count):
    return list(greedy_tokens(nn.load_pretrained(checkpoint.folder, engine=engine), prompt, count))


def test_cached_decoding_equals_the_full_formula_and_traces_once_a_span(engine, tmp_path, monkeypatch):
    checkpoint = Checkpoint(tmp_path, n_positions=200, tie_word_embeddings=False)
    prompt, spans, step = list(range(120)), [], generation.greedy_step
    monkeypatch.setattr(generation, "greedy_step", lambda *args: (spans.append(args[-1]), step(*args))[1])
    expected = checkpoint.greedy(prompt, 20)
    assert len(set(expected)) > 5
    assert generated(engine, checkpoint, prompt, 20) == expected
    assert spans == [120, 128, 139]


@pytest.mark.parametrize(("length", "count"), [(1, 24), (22, 3), (24, 1)])
def test_generation_ends_where_the_context_is_full(engine, tmp_path, length, count):
    checkpoint, prompt = Checkpoint(tmp_path), list(range(length))
    assert generated(engine, checkpoint, prompt, 10**12) == checkpoint.greedy(prompt, count)


def test_no_tokens_are_generated_when_none_are_asked_for(engine, tmp_path):
    assert generated(engine, Checkpoint(tmp_path), [1], 0) == []


@pytest.mark.parametrize("as_list", [False, True])
def test_a_stop_token_ends_generation_and_is_left_out(engine, tmp_path, as_list):
    checkpoint = Checkpoint(tmp_path, tie_word_embeddings=False)
    tokens = checkpoint.greedy(PROMPT, 8)
    checkpoint.write_config(eos_token_id=[999, tokens[4]] if as_list else tokens[4])
    assert generated(engine, checkpoint, PROMPT, 8) == tokens[: tokens.index(tokens[4])]


def test_a_step_does_not_copy_the_cache(engine, tmp_path):
    model, shape = nn.load_pretrained(Checkpoint(tmp_path).folder, engine=engine), (1, 3, 100_000, 4)
    caches = [(engine.create_tensor(shape), engine.create_tensor(shape)) for _ in range(2)]
    report = exprc.jit(generation.greedy_step).explain(model, np.array([[1]]), np.array([7]), caches, 16)
    assert report.temporary_bytes < 100_000
    assert [kernel.form for kernel in report.kernels].count("scatter") <= 4


@pytest.mark.parametrize(
    ("prompt", "code"),
    [([], "empty-prompt"), ([1] * 25, "context-limit"), ([259], "token-out-of-range"), ([-1], "token-out-of-range")],
)
def test_a_bad_prompt_gets_a_coded_error(engine, tmp_path, prompt, code):
    with pytest.raises(exprc.ExprcError, match=code):
        generated(engine, Checkpoint(tmp_path), prompt, 1)
