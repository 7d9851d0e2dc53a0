"""This module describes how the tokenizer classes of transformers split text, as parts of a tokenizer.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from exprc.nn.pretrained.options import JsonOptions

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells one
_END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class TokenizerClass:
    """A TokenizerClass has what one class of transformers puts in place of a checkpoint's own tokenizer.json."""

    parts: Callable[[JsonOptions], dict[str, Any]] | None  # it makes the steps; None keeps the file's own
    special_tokens: Mapping[str, str]  # these apply unless the checkpoint names others
    is_byte_level: bool = True
    resets_flags: bool = False  # whether the special tokens lose their stored flags, such as lstrip

    def rebuilt(self, description: dict[str, Any], options: JsonOptions) -> dict[str, Any]:
        """Return the description with this class's steps.

        The vocabulary, the merges, the added tokens and what goes around a prompt are kept.
        """
        if self.parts is None:
            return description
        model = {"type": "BPE"} | {name: description["model"][name] for name in ("vocab", "merges")}
        if not self.is_byte_level:
            model |= {"fuse_unk": True, "byte_fallback": True}
        return description | self.parts(options) | {"model": model}


def _bytes(options: JsonOptions, splits_words: bool = True) -> dict[str, Any]:
    adds_space = bool(options.optional_switch("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": splits_words}


def _gpt2(options: JsonOptions) -> dict[str, Any]:
    return {"normalizer": None, "pre_tokenizer": _bytes(options), "decoder": _bytes(options)}


def _gpt_neox(options: JsonOptions) -> dict[str, Any]:
    return _gpt2(options) | {"normalizer": {"type": "NFC"}}


def _qwen2(options: JsonOptions) -> dict[str, Any]:
    words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [words, _bytes(options, splits_words=False)]
    return _gpt_neox(options) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _llama(options: JsonOptions) -> dict[str, Any]:
    """Return Llama's steps. With `legacy`, a space goes after every added token too, and not only at the start."""
    return _sentence_pieces(options, "always" if options.optional_switch("legacy") else "first")


def _code_llama(options: JsonOptions) -> dict[str, Any]:
    return _sentence_pieces(options, "first")


def _sentence_pieces(options: JsonOptions, where_spaces_go: str) -> dict[str, Any]:
    adds_space = options.optional_switch("add_prefix_space") is not False
    scheme = where_spaces_go if adds_space else "never"
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {
    "prefix_token": f"{_SPACE}<PRE>",
    "middle_token": f"{_SPACE}<MID>",
    "suffix_token": f"{_SPACE}<SUF>",
    "eot_token": f"{_SPACE}<EOT>",
    "fill_token": "<FILL_ME>",
}

AS_STORED = TokenizerClass(None, {})
GPT2 = TokenizerClass(_gpt2, _GPT2_TOKENS)
QWEN2 = TokenizerClass(_qwen2, dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT), resets_flags=True)
CLASSES = {
    **dict.fromkeys(("TokenizersBackend", "PreTrainedTokenizer", "BloomTokenizer"), AS_STORED),
    "GPT2Tokenizer": GPT2,
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, _GPT2_TOKENS | {"pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": QWEN2,
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS, is_byte_level=False),
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, _LLAMA_TOKENS | _INFILLING_TOKENS, is_byte_level=False),
}
