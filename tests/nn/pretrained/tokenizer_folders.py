"""Tiny tokenizer.json files of the two sorts that language models have, and the files that lie beside them."""

import json

from tests.nn.pretrained.checkpoints import vocabulary

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def byte_pairs():
    """Each byte is its own id. Then come "he", "ll", the end of text as 258, and "12" as 259."""
    return {
        "version": "1.0",
        "added_tokens": [{"id": 258, "content": "<|endoftext|>", **FLAGS}],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary() | {"12": 259}, "merges": ["h e", "l l", "1 2"]},
    }


def sentence_pieces():
    """As Llama 2's. Each byte is its own id. Then come <unk>, <s> as 257, </s>, "▁" as 259, "a" and "▁a" as 261."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<unk>", "<s>", "</s>", "▁", "a", "▁a"]
    start, first, second = (
        {kind: {"id": name, "type_id": 0}}
        for kind, name in (("SpecialToken", "<s>"), ("Sequence", "A"), ("Sequence", "B"))
    )
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": pieces[number], **FLAGS} for number in (256, 257, 258)],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [257], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "vocab": {piece: number for number, piece in enumerate(pieces)},
            "merges": ["▁ a"],
            "unk_token": "<unk>",
            "byte_fallback": True,
        },
    }


def write_json(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder
