import json

import pytest

import exprc
from exprc.nn.pretrained.source import locate
from exprc.nn.pretrained.tokenizer import Tokenizer
from tests.nn.pretrained.checkpoints import Checkpoint


@pytest.fixture
def folder(tmp_path):
    return Checkpoint(tmp_path).folder


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_vocabulary_and_merges_are_enough(folder, encoding, newline):
    (folder / "merges.txt").write_text((folder / "merges.txt").read_text(), encoding, newline=newline)
    assert Tokenizer(locate(folder)).encode("hello é<|endoftext|>") == [256, 257, *"o é".encode(), 258]


def test_added_tokens_stay_whole(folder):
    (folder / "added_tokens.json").write_text('{"<pad>": 259}')
    assert Tokenizer(locate(folder)).encode("a<pad>") == [97, 259]
    (folder / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"260": {"content": "<s>"}}}')
    assert Tokenizer(locate(folder)).encode("<s>a<pad>") == [260, 97, 259]


def test_streaming_never_splits_a_character(folder):
    assert list(Tokenizer(locate(folder)).continuation([97], "é😀x日".encode())) == ["é", "😀", "x", "日"]


def test_a_character_that_the_prompt_began_is_finished(folder):
    assert list(Tokenizer(locate(folder)).continuation(b"a\xe2\x82", b"\xacb")) == ["€", "b"]


def test_a_prompts_own_replacement_character_is_not_repeated(folder):
    assert list(Tokenizer(locate(folder)).continuation("a\ufffd".encode(), "éx".encode())) == ["é", "x"]


@pytest.mark.parametrize("options", [{"tokenizer_class": "Qwen2Tokenizer"}, {"add_bos_token": True}])
def test_merges_alone_do_not_describe_another_tokenizer(folder, options):
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    with pytest.raises(exprc.ExprcError, match=r"missing-file.*tokenizer\.json"):
        Tokenizer(locate(folder))


def test_a_stray_byte_spoils_no_finished_text_under_byte_fallback(folder):
    model = {"type": "BPE", "vocab": {f"<0x{n:02X}>": n for n in range(256)}, "merges": [], "byte_fallback": True}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model, "decoder": decoder}))
    pieces = Tokenizer(locate(folder)).continuation("你好".encode(), "😀\n世".encode() + b"\xe7")
    assert list(pieces) == ["😀", "\n", "世", "\ufffd"]


def test_bytes_that_make_no_character_are_replaced(folder):
    assert list(Tokenizer(locate(folder)).continuation([97], b"\xffx\xf0\x9f")) == ["\ufffdx", "\ufffd"]


def test_an_id_that_only_pads_the_vocabulary_has_no_text(folder):
    assert list(Tokenizer(locate(folder)).continuation([97], [300, 98])) == ["b"]


def test_text_that_is_not_utf8_is_refused(folder):
    with pytest.raises(exprc.ExprcError, match="bad-text"):
        Tokenizer(locate(folder)).encode("a\udcff")


@pytest.mark.parametrize(("file", "text"), [("tokenizer.json", "{}"), ("vocab.json", "[]"), ("merges.txt", "a b c")])
def test_a_damaged_tokenizer_is_named(folder, file, text):
    (folder / file).write_text(text)
    with pytest.raises(exprc.ExprcError, match=f"corrupt-checkpoint.*{file}"):
        Tokenizer(locate(folder))


def test_a_missing_tokenizer_is_named(folder):
    (folder / "merges.txt").unlink()
    with pytest.raises(exprc.ExprcError, match=r"missing-file.*merges\.txt"):
        Tokenizer(locate(folder))
