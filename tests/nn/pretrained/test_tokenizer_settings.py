"""The files beside a tokenizer.json. The ids are spelled out in tokenizer_folders.py."""

import pytest

from exprc import ExprcError
from exprc.nn.pretrained.source import locate
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.serving import Generator
from tests.helpers import refused
from tests.nn.pretrained.checkpoints import Checkpoint
from tests.nn.pretrained.tokenizer_folders import BYTE_LEVEL, byte_pairs, sentence_pieces, write_json

END = "<|endoftext|>"
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}


def tokenizer(folder, model_type, stored, options, **files):
    write_json(folder, config={"model_type": model_type}, tokenizer=stored(), tokenizer_config=options, **files)
    return Tokenizer(locate(folder))


@pytest.mark.parametrize(
    ("model_type", "options", "text", "expected"),
    [
        ("gpt2", {"add_bos_token": False, "model_max_length": 1}, "he12", [256, 259]),
        ("gpt2", {"add_prefix_space": True}, "he", [32, 256]),
        ("gpt2", {"split_special_tokens": True}, END, [*END.encode()]),
        ("gpt2", {"pad_token": "<p>", "additional_special_tokens": ["[X]"]}, "a[X]<p>", [97, 261, 260]),
        ("gpt2", {"extra_special_tokens": {"image_token": "<i>"}}, "<i>", [260]),
        ("gpt2", {"added_tokens_decoder": {"260": {"content": "<n>", "lstrip": True}}}, "a <n> ", [97, 260, 32]),
        ("gpt2", {"added_tokens_decoder": {"258": {"content": END, "rstrip": True}}}, f"{END} a", [258, 97]),
        ("llama", {"tokenizer_class": "Qwen2Tokenizer"}, "12e\u0301", [*"12é".encode()]),
        ("qwen2", LLAMA | {"add_bos_token": True, "bos_token": None}, "12", [*b"12"]),
        ("llama", LLAMA, "he", [256]),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True}, "he", [256]),
    ],
)
def test_byte_pairs(tmp_path, model_type, options, text, expected):
    assert tokenizer(tmp_path, model_type, byte_pairs, options).encode(text) == expected


@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("llama", LLAMA | {"add_bos_token": True, "add_eos_token": False, "legacy": False}, [257, 261, 258, 260]),
        ("llama", LLAMA | {"legacy": True}, [257, 261, 258, 261]),
        ("llama", LLAMA | {"add_prefix_space": False}, [257, 260, 258, 260]),
        ("llama", {"tokenizer_class": "CodeLlamaTokenizer", "legacy": None}, [257, 261, 258, 260]),
        ("mistral", LLAMA | {"add_bos_token": True, "legacy": False}, [257, 261, 258, 261]),
    ],
)
def test_sentence_pieces(tmp_path, model_type, options, expected):
    assert (loaded := tokenizer(tmp_path, model_type, sentence_pieces, options)).encode("a</s>a") == expected
    assert "".join(loaded.continuation([257, 261], [261, 0xC3, 0xA9])) == " aé"


def test_gpt2s_class_keeps_the_steps_that_the_model_was_trained_with(tmp_path):
    def with_digits():
        steps = [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]
        return byte_pairs() | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    options = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False}
    assert tokenizer(tmp_path, "llama", with_digits, options).encode("he12") == [256, *b"12"]


def test_the_older_lists_of_tokens_count_too(tmp_path):
    older = {"added_tokens": {"<a>": 260}, "special_tokens_map": {"pad_token": {"content": "<p>", "rstrip": True}}}
    assert (loaded := tokenizer(tmp_path, "gpt2", byte_pairs, {}, **older)).encode("<p> <a>") == [261, 260]
    assert "".join(loaded.continuation([97], [260, 261])) == "<a><p>"


@pytest.mark.parametrize(
    ("stored", "name", "value", "obeyed", "overruled"),
    [
        (byte_pairs, "add_bos_token", True, [258, 98], [98]),
        (byte_pairs, "add_eos_token", True, [98, 258], [98]),
        (sentence_pieces, "add_bos_token", False, [259, 98], [257, 259, 98]),
    ],
)
def test_the_caller_decides_where_the_files_disagree(tmp_path, stored, name, value, obeyed, overruled):
    with refused(ExprcError, "bad-config", rf"{name} is .*tokenizer_config\.json.*--set {name}="):
        tokenizer(tmp_path, "gpt2", stored, {name: value})
    assert Tokenizer(locate(tmp_path), {name: value}).encode("b") == obeyed
    assert Tokenizer(locate(tmp_path), {name: not value}).encode("b") == overruled


@pytest.mark.parametrize(
    ("model_type", "name", "value", "way_past"),
    [
        ("gpt2", "tokenizer_class", "BertTokenizer", "TokenizersBackend"),
        ("llama", "auto_map", {"AutoTokenizer": ["own.Tokenizer", None]}, None),
        ("llama", "fast_tokenizer_files", ["tokenizer.4.0.json"], None),
        ("mistral", "fix_mistral_regex", True, None),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, model_type, name, value, way_past):
    with refused(ExprcError, "unsupported-model", rf"{name} = .*'{name}': {way_past!r}"):
        tokenizer(tmp_path, model_type, byte_pairs, {name: value})
    assert Tokenizer(locate(tmp_path), {name: way_past}).encode("he") == [256]


@pytest.mark.parametrize(
    "options",
    [
        {"add_prefix_space": "yes"},
        {"added_tokens_decoder": ["a"]},
        {"added_tokens_decoder": {"x": {"content": "a"}}},
        {"added_tokens_decoder": {"1": {}}},
        {"pad_token": 3},
        {"additional_special_tokens": "<a>"},
    ],
)
def test_a_bad_value_is_named(tmp_path, options):
    with refused(ExprcError, "bad-config", rf"{next(iter(options))} is .*tokenizer_config\.json"):
        tokenizer(tmp_path, "gpt2", byte_pairs, options)


def test_a_generator_takes_settings_in_place_of_the_files(tmp_path):
    write_json(Checkpoint(tmp_path).folder, tokenizer_config={"add_prefix_space": True})
    settings = {"add_prefix_space": False, "add_bos_token": True}
    assert Generator(tmp_path, tokenizer_settings=settings).submit("he").prompt == [258, 256]
    with refused(ExprcError, "bad-option", "add_bos"):
        Generator(tmp_path, tokenizer_settings={"add_bos": True}).submit("he")
