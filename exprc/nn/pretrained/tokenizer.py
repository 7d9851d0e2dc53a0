"""Text to token ids and back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from exprc.errors import ArgumentError
from exprc.nn.pretrained.extra import require
from exprc.nn.pretrained.source import Source, brief, corrupt, read_json, read_text

_END_OF_TEXT = "<|endoftext|>"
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

    def text_after(self, prompt: Sequence[int], tokens: Sequence[int], is_whole: bool) -> str:
        text = self._decode([*prompt, *tokens])[len(self._decode(list(prompt))) :]
        return text if is_whole else text.rstrip(_INCOMPLETE)

    def continuation(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` as they arrive, in pieces that never split a character."""
        ids = list(prompt)  # a token's text can depend on what comes before it
        text = self._decode(ids)
        shown = len(text)
        for token in tokens:
            ids.append(token)
            text = self._decode(ids)
            if piece := text[shown:].rstrip(_INCOMPLETE):
                shown += len(piece)
                yield piece
        if rest := text[shown:]:
            yield rest

    def _decode(self, ids: list[int]) -> str:
        return str(self._codec.decode(ids, skip_special_tokens=False))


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
    added, options = (
        read_json(path) if (path := source.find(file)) else {}
        for file in ("added_tokens.json", "tokenizer_config.json")
    )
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
