"""Text to token ids and back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from exprc.errors import ArgumentError, brief
from exprc.nn.pretrained.extra import require
from exprc.nn.pretrained.source import Source, corrupt, read_json, read_text

_END_OF_TEXT = "<|endoftext|>"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to, until the rest arrive


class Tokenizer:
    def __init__(self, source: Source) -> None:
        tokenizers = require("tokenizers")
        path, description = _description(source)
        # A tokenizer saved during training may pad or cut its input, which would change a prompt in silence.
        description |= {"padding": None, "truncation": None}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._codec = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since 1.0
        except Exception as error:  # the library raises the base class
            raise corrupt(path, brief(error)) from error

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError("bad-text", f"the prompt is not valid UTF-8 at character {error.start + 1}.") from None
        return list(self._codec.encode(text).ids)

    def continuation(self, prompt: Sequence[int], tokens: Iterable[int], is_whole: bool = True) -> Iterator[str]:
        """The text of `tokens` as they arrive, in pieces that never split a character.

        If they are the whole of it, bytes that are left over at the end come as replacement characters.
        """
        ends = range(len(prompt), max(len(prompt) - _LONGEST_CHARACTER, -1), -1)
        clean = next((end for end in ends if not self._decode(prompt[:end]).endswith(_INCOMPLETE)), len(prompt))
        before, pending = list(prompt[:clean]), list(prompt[clean:])
        known = self._after(before, pending)  # the prompt's own text, of which new bytes may complete the end
        is_held = False
        for token in tokens:
            pending.append(token)
            text = self._after(before, pending)
            piece = text[next((n for n, x in enumerate(known) if text[n : n + 1] != x), len(known)) :]
            if not (is_held := not piece or piece.endswith(_INCOMPLETE)):
                yield piece
                before, pending, known = pending, [], ""
        if is_whole and is_held and piece:
            yield piece

    def _after(self, before: list[int], tokens: list[int]) -> str:
        """A token's text can depend on what precedes it. Some decoders spoil that too, over one stray byte."""
        start, whole = self._decode(before), self._decode(before + tokens)
        return whole[len(start) :] if whole.startswith(start) else self._decode(tokens)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._codec.decode(list(ids), skip_special_tokens=False))


def _description(source: Source) -> tuple[Path, dict[str, Any]]:
    if path := source.find("tokenizer.json"):
        return path, read_json(path)
    if (path := source.find("vocab.json")) and (merges := source.find("merges.txt")):
        return path, _byte_pairs(source, read_json(path), _merges(merges))
    raise source.missing("tokenizer.json", "It needs that, or vocab.json and merges.txt.")


def _merges(path: Path) -> list[list[str]]:
    lines = read_text(path).splitlines()
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    if odd := next((pair for pair in pairs if len(pair) != 2), None):
        raise corrupt(path, f"{' '.join(odd)!r} is not a pair of tokens")
    return pairs


def _byte_pairs(source: Source, vocabulary: dict[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    """What tokenizer.json would hold for GPT-2's older files. Unlike the library's classes, that format is stable."""
    added, options, config = (
        read_json(path) if (path := source.find(file)) else {}
        for file in ("added_tokens.json", "tokenizer_config.json", "config.json")
    )
    kind = options.get("tokenizer_class") or config.get("model_type")  # Qwen2 splits text in its own way
    if kind not in (None, "gpt2", "llama", "mistral", "GPT2Tokenizer", "GPT2TokenizerFast") or options.get(
        "add_bos_token"
    ):
        raise source.missing("tokenizer.json", "vocab.json and merges.txt describe only GPT-2's plain tokenizer.")
    added |= {token["content"]: int(number) for number, token in options.get("added_tokens_decoder", {}).items()}
    whole = ({_END_OF_TEXT: vocabulary[_END_OF_TEXT]} if _END_OF_TEXT in vocabulary else {}) | added
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(options.get("add_prefix_space")), "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": text, **flags} for text, number in whole.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary | added, "merges": merges},
    }
