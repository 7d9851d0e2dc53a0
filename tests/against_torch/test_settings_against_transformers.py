"""generation_config.json and tokenizer_config.json give the tokens that they give in transformers."""

import functools
import itertools

import pytest

from exprc import nn
from exprc.nn.pretrained.source import locate
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.serving import Generator
from tests.nn.pretrained.tokenizer_folders import FLAGS, byte_pairs, sentence_pieces, write_json
from tests.serving.llamas import LlamaCheckpoint

pytestmark = pytest.mark.torch

PROMPTS, COUNT = ([7], [5, 80, 200, 5, 80], list(range(0, 259, 3))), 20


def generation_settings(plain):
    """`plain` is what follows each prompt without any, so that each of these has something to change."""
    first, second, _ = plain
    stop = {"eos_token_id": [second[3], first[2]]}
    alone = [
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.7},
        {"encoder_repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[9], 9.0]]},
        {"encoder_no_repeat_ngram_size": 1},
        {"sequence_bias": [[[9], 2.5], [[7, 11], 9.0], [second[1:4], -9.0], [[1, 2, 3, 4], 1.0]]},
        {"bad_words_ids": [[7, first[0]], second[2:5], [first[5]]]},
        {"suppress_tokens": [*second[:3], 999]},
        {"begin_suppress_tokens": [second[0], first[0]]},
        {"forced_bos_token_id": 3},
        {"forced_eos_token_id": [4, 2]},
    ]
    return [
        *alone,
        {name: value for settings in alone for name, value in settings.items()},
        {"repetition_penalty": 0.5, "encoder_repetition_penalty": 2.0, "encoder_no_repeat_ngram_size": 2},
        {"forced_bos_token_id": first[0], "begin_suppress_tokens": first[:2]},
        stop | {"min_length": 9},
        stop | {"min_length": 30, "min_new_tokens": 3},
        stop | {"bad_words_ids": [[second[3]], [first[1]]]},
        {"eos_token_id": 258, "exponential_decay_length_penalty": [3, 1.4]},
        {"eos_token_id": 258, "exponential_decay_length_penalty": [0, 3.0], "min_new_tokens": 9},
        {"remove_invalid_values": True, "suppress_tokens": first[:1]},
        {"stop_strings": [bytes([token]).decode() for token in first[4:] + second[4:] if token < 128]},
    ]


def test_greedy_tokens(tmp_path, request):
    """One generator takes each of the settings in turn, since every new one would make its plans again."""
    import torch
    import transformers

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # more only wait for each other, on a model so small
    checkpoint = LlamaCheckpoint(tmp_path)
    generator = Generator(write_json(tmp_path, tokenizer=byte_pairs()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    plain = [checkpoint.greedy(prompt, COUNT) for prompt in PROMPTS]
    for settings in generation_settings(plain):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(write_json(tmp_path, generation_config=settings))
        ours, expected = [generator.submit(prompt, COUNT, **settings) for prompt in PROMPTS], []
        generator.run()
        for ids in (torch.tensor([prompt]) for prompt in PROMPTS):
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": COUNT, "tokenizer": tokenizer}
            tokens = theirs.generate(ids, **options)[0, ids.shape[1] :].tolist()
            stops = torch.tensor(settings.get("eos_token_id", []))
            expected.append(tokens[:-1] if (stops == tokens[-1]).any() else tokens)
        assert [each.tokens for each in ours] == expected != plain, settings


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    import transformers

    LlamaCheckpoint(tmp_path, repetition_penalty=1.5, eos_token_id=3)
    for files, expected in (({}, (1.5, {3})), ({"generation_config": {"eos_token_id": 4}}, (1, {4}))):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(write_json(tmp_path, **files)).generation_config
        ours = nn.load_pretrained(tmp_path).generation_config().for_request({})
        assert (ours.repetition_penalty, ours.stop_tokens) == expected
        assert (theirs.repetition_penalty or 1, {theirs.eos_token_id}) == expected


TEXTS = ["hello 12", " a a", "a<|endoftext|> a<s>a </s>a", "a <new> a<new>a [X]", "cafe\u0301  1\n\n'S", ""]
TOKENIZER_FILES = [
    {},
    {"tokenizer_config": {"add_prefix_space": True}},
    {"tokenizer_config": {"add_prefix_space": False, "legacy": True}},
    {"tokenizer_config": {"legacy": True}},
    {"tokenizer_config": {"split_special_tokens": True, "pad_token": "<new>"}},
    {"tokenizer_config": {"additional_special_tokens": ["[X]"], "image_token": "<new>"}},
    {"tokenizer_config": {"pad_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}}},
    {"special_tokens_map": {"mask_token": {"content": "<new>", "rstrip": True}, "sep_token": "[X]"}},
]


@pytest.mark.parametrize(
    ("model_type", "name", "stored"),
    [
        ("gpt2", None, byte_pairs),
        ("gpt2", "PreTrainedTokenizerFast", byte_pairs),
        ("llama", None, sentence_pieces),
        ("llama", "GPT2Tokenizer", byte_pairs),
        ("llama", "GPTNeoXTokenizerFast", byte_pairs),
        ("llama", "LlamaTokenizer", sentence_pieces),
        ("llama", "LlamaTokenizerFast", byte_pairs),
        ("llama", "CodeLlamaTokenizer", sentence_pieces),
        ("mistral", "LlamaTokenizer", sentence_pieces),
        ("qwen2", "Qwen2Tokenizer", byte_pairs),
        ("qwen2", "LlamaTokenizerFast", byte_pairs),
    ],
)
def test_a_prompts_ids(tmp_path_factory, model_type, name, stored):
    import transformers

    size = len(stored()["model"]["vocab"])
    listed = {str(token.pop("id")): token for token in stored()["added_tokens"]}
    more = [
        {"added_tokens": {"<new>": size}},
        {"tokenizer_config": {"added_tokens_decoder": listed | {str(size): {"content": "<new>", "lstrip": True}}}},
        {"tokenizer_config": {"added_tokens_decoder": {x: y | FLAGS | {"rstrip": True} for x, y in listed.items()}}},
    ]
    ends = [{}, {"add_bos_token": False, "add_eos_token": True}]
    for files, given in itertools.product([*TOKENIZER_FILES, *more], ends):
        options = {"tokenizer_class": name, "eos_token": listed["258"]["content"]} | files.get("tokenizer_config", {})
        folder = write_json(tmp_path_factory.mktemp("model"), config={"model_type": model_type}, tokenizer=stored())
        write_json(folder, **files | {"tokenizer_config": options})
        ours, theirs = Tokenizer(locate(folder), given), transformers.AutoTokenizer.from_pretrained(folder, **given)
        assert [*map(ours.encode, TEXTS)] == theirs(TEXTS)["input_ids"], (files, given)
