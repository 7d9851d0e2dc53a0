"""generation_config.json. Most tests put fixed logits in the model's place, so that the tokens can be written out."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from exprc import ExprcError, nn
from exprc.cli import app
from exprc.serving import Generator
from exprc.serving.steps import Stepper
from tests.helpers import refused
from tests.nn.pretrained.tokenizer_folders import sentence_pieces, write_json
from tests.serving.llamas import LlamaCheckpoint

A, B, C, D, E = b"abcde"


@pytest.fixture
def llama(tmp_path):
    return LlamaCheckpoint(tmp_path)


@pytest.fixture
def logits(monkeypatch):
    """Whatever came before, a has 4, b has 3, c has 1, d has -1, e has -1.5, and the others have -9."""
    row = np.full(259, -9, np.float32)
    row[[A, B, C, D, E]] = 4, 3, 1, -1, -1.5
    monkeypatch.setattr(Stepper, "logits", lambda self, feeds: [row] * len(feeds))
    return row


FOLLOWED = [
    ({}, "x", "aaaaaa"),
    ({"repetition_penalty": 5.0}, "x", "abcaaa"),
    ({"repetition_penalty": 2}, "a", "baaaaa"),
    ({"repetition_penalty": 2.0, "suppress_tokens": [A, B, C]}, "x", "dedddd"),
    ({"encoder_repetition_penalty": 1.5}, "b", "bbbbbb"),
    ({"no_repeat_ngram_size": 1}, "b", "acde\0\1"),
    ({"no_repeat_ngram_size": 2}, "x", "aabaca"),
    ({"no_repeat_ngram_size": 3}, "aaa", "baacaa"),
    ({"encoder_no_repeat_ngram_size": 2}, "aab", "acacac"),
    ({"sequence_bias": [[[A, C], 3.5], [[C, D], 6], [[B], 0.5]]}, "x", "acdacd"),
    ({"sequence_bias": [[[E], float("inf")]]}, "x", "eeeeee"),
    ({"sequence_bias": [[[B], 2.0]], "repetition_penalty": 2.0}, "ab", "bbbbbb"),
    ({"bad_words_ids": [[A, A], [B, A, B]]}, "x", "abacab"),
    ({"bad_words_ids": [[A], [B]], "eos_token_id": B}, "x", ""),
    ({"suppress_tokens": [A, 999]}, "x", "bbbbbb"),
    ({"begin_suppress_tokens": [A, B]}, "xy", "caaaaa"),
    ({"eos_token_id": A, "min_length": 5}, "xy", "bbb"),
    ({"eos_token_id": [A, B], "min_length": 5, "min_new_tokens": 2}, "x", "cc"),
    ({"eos_token_id": C, "exponential_decay_length_penalty": [1, 1.7]}, "x", "aaaa"),
    ({"eos_token_id": D, "exponential_decay_length_penalty": [-9, 1e30], "min_new_tokens": 1}, "x", "a"),
    ({"forced_bos_token_id": E, "begin_suppress_tokens": [A]}, "x", "ebaaaa"),
    ({"forced_bos_token_id": E}, "xy", "aaaaaa"),
    ({"forced_eos_token_id": [E, D]}, "x", "aaaaad"),
    ({"stop_strings": "aaa"}, "x", "aaa"),
    ({"stop_strings": ["xaa", "y"]}, "yx", "aa"),
    ({"stop_strings": ["l"], "sequence_bias": [[[A, 257], 20.0]]}, "x", "all"),
]


@pytest.mark.parametrize(("settings", "prompt", "expected"), FOLLOWED, ids=str)
def test_a_setting_is_followed_from_either_file_or_from_the_caller(llama, logits, settings, prompt, expected):
    model = nn.load_pretrained(llama.folder)
    assert Generator(model).generate(prompt, 6, **settings) == expected
    llama.write_config(**settings)
    assert Generator(llama.folder).generate(prompt, 6) == expected
    llama.write_config(suppress_tokens=[A, B, C, D, E], num_beams=4)  # which the other file now hides
    write_json(llama.folder, generation_config=settings)
    assert (generator := Generator(model)).generate(prompt, 6) == expected
    assert generator.generate(prompt, 6, **dict.fromkeys(settings)) == "aaaaaa"


def test_the_end_tokens_of_generation_config_replace_those_of_config(llama, logits):
    llama.write_config(eos_token_id=A)
    write_json(llama.folder, generation_config={"eos_token_id": B})
    assert Generator(llama.folder).generate("x", 3) == "aaa"
    write_json(llama.folder, generation_config={"min_new_tokens": 2})
    assert Generator(llama.folder).generate("x", 3) == "bb"
    assert Generator(llama.folder).generate("x", 3, stop_tokens=np.array([A, B])) == "cc"


def test_a_stop_string_in_the_prompt_does_not_end_a_character_that_follows_it(llama, logits):
    write_json(llama.folder, tokenizer=sentence_pieces())
    spelling = [[[10, 0xC3], 20], [[0xC3, 0xA9], 20], [[0xA9, 10], 20]]
    request = (generator := Generator(llama.folder)).submit([10], 9, sequence_bias=spelling, stop_strings="\n")
    generator.run()
    assert (request.text, request.finish_reason) == ("é\n", "stop")


def test_sampling_draws_from_the_penalised_logits(llama, logits):
    text = Generator(llama.folder).generate("x", 40, temperature=9, top_k=2, seed=0, suppress_tokens={A})
    assert set(text) == {"b", "c"}


def test_a_ban_does_not_hide_logits_that_are_not_finite(llama, logits):
    logits[A] = np.nan
    with refused(ExprcError, "not-finite"):
        Generator(llama.folder).generate("x", 2, suppress_tokens=[A])
    assert Generator(llama.folder).generate("x", 2, remove_invalid_values=True) == "bb"


def test_a_request_that_may_take_no_token_ends_alone(llama, logits):
    other = (generator := Generator(llama.folder)).submit("x", 2)
    with refused(ExprcError, "no-token-allowed"):
        generator.generate("x", 2, suppress_tokens=range(259))
    generator.run()
    assert other.text == "aa"


REFUSED = {
    "num_beams": 4,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "constraints": [{}],
    "force_words_ids": [[1]],
    "guidance_scale": 1.5,
    "watermarking_config": {},
    "token_healing": True,
    "assistant_ensemble_weight": 0.5,
    "max_time": 2.0,
    "cache_implementation": "quantized",
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_implemented_is_refused_by_name_until_it_is_turned_off(llama, logits, name):
    generator = Generator(write_json(llama.folder, generation_config={name: REFUSED[name]}))
    with refused(ExprcError, "unsupported-model", rf"{name} = .*generation_config\.json.*{name}=None"):
        generator.submit("x")
    with refused(ExprcError, "bad-option", name):
        generator.submit("x", **{name: REFUSED[name]})
    assert generator.generate("x", 2, **{name: None}) == "aa"


def test_values_that_change_no_greedy_token_are_accepted(llama, logits):
    neutral = {"num_beams": 1, "guidance_scale": 1.0, "token_healing": False, "bad_words_ids": None, "min_length": 0}
    neutral |= {"penalty_alpha": 0.6, "top_k": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    neutral |= {"do_sample": True, "temperature": 9.0, "length_penalty": 2.0, "cache_implementation": "static"}
    assert Generator(write_json(llama.folder, generation_config=neutral)).generate("x", 3) == "aaa"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 0),
        ("repetition_penalty", "1.1"),
        ("no_repeat_ngram_size", -1),
        ("bad_words_ids", [1, 2]),
        ("bad_words_ids", [[259]]),
        ("sequence_bias", [[[1], float("nan")]]),
        ("sequence_bias", [[[], 1.0]]),
        ("forced_eos_token_id", 259),
        ("exponential_decay_length_penalty", [1]),
        ("stop_strings", [""]),
        ("suppress_tokens", "a"),
    ],
)
def test_a_bad_value_is_named(llama, name, value):
    with refused(ExprcError, "bad-option", name):
        Generator(llama.folder).submit("x", **{name: value})
    with refused(ExprcError, "bad-config", rf"{name} is .*generation_config\.json"):
        Generator(write_json(llama.folder, generation_config={name: value})).submit("x")


def test_a_setting_that_does_not_exist_is_refused(llama):
    with refused(ExprcError, "bad-option", "repetition_penalti"):
        Generator(llama.folder).submit("x", repetition_penalti=2)


def test_each_request_of_a_crowded_batch_has_its_own_penalty(engine, llama):
    def expected(prompt, penalty):
        ids = list(prompt)
        for _ in range(12):
            scores = llama.logits([ids])[0, -1]
            for token in set(ids):
                scores[token] *= penalty if scores[token] < 0 else 1 / penalty
            ids.append(int(scores.argmax()))
        return ids[len(prompt) :]

    write_json(llama.folder, generation_config={"repetition_penalty": 3.0})
    generator = Generator(llama.folder, engine=engine, cache_tokens=20, block_size=2, max_batch=2, prefill_chunk=8)
    requests = [generator.submit([5, 80], 12), generator.submit([5, 80], 12, repetition_penalty=0.5)]
    generator.run()
    assert generator.preemptions and expected([5, 80], 3) != expected([5, 80], 1)
    assert [request.tokens for request in requests] == [expected([5, 80], 3), expected([5, 80], 0.5)]


def test_the_command_follows_the_settings_and_takes_others(llama, logits):
    def run(*options):
        return CliRunner().invoke(app, ["generate", str(llama.folder), "x", "--max-new-tokens", "4", *options])

    write_json(llama.folder, generation_config={"repetition_penalty": 5.0, "num_beams": 2})
    assert "--set num_beams=null" in run().exception.message
    assert run("--set", "num_beams=null").stdout == "abca\n"
    assert run("--set", "num_beams=1", "--repetition-penalty", "1").stdout == "aaaa\n"
    assert run("--set", "num_beams=1", "--set", f"stop_strings={json.dumps(['b'])}").stdout == "ab\n"
    ban = f"bad_words_ids=[[258, {A}]]"
    assert run("--set", "num_beams=1", "--set", "add_eos_token=true", "--set", ban).stdout == "baca\n"
    assert run("--set", "num_beams").exit_code == 2
