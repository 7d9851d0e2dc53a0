"""This module turns text into token ids and back, with the tokenizers library."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from exprc.errors import ExprcError, brief
from exprc.nn.pretrained.added_tokens import named_token
from exprc.nn.pretrained.chat.template import ChatTemplate, Encode
from exprc.nn.pretrained.extra import require
from exprc.nn.pretrained.options import JsonOptions, spelled
from exprc.nn.pretrained.source import ModelFiles, corrupt
from exprc.nn.pretrained.tokenizer_files import ENDS, check_text, describe_tokenizer, way_past
from exprc.system import SYSTEM

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to, until the rest arrive


class Tokenizer:
    """A Tokenizer turns a pretrained model's text into token ids and back. `Decoder.tokenizer` returns one."""

    def __init__(self, source: ModelFiles, settings: Mapping[str, Any] | None = None) -> None:
        """Read the checkpoint's tokenizer, with `settings` in place of those of tokenizer_config.json."""
        require("tokenizers")
        self._source, self._settings = source, dict(settings or {})
        path, description, options = describe_tokenizer(source, self._settings)
        # As Python's objects, the vocabulary takes twice the memory of the library's copy. So that goes first.
        text = json.dumps(description)
        del description
        self._codec = _codec_of(path, text)
        SYSTEM.trim_heap()
        self._chat: ChatTemplate | None = None
        self._ends = self._chosen_ends(options) if any(map(options.is_set, ENDS)) else None

    @property
    def chat(self) -> ChatTemplate:
        """This is the model's chat template, which gives the ids of a conversation. It is read on first use."""
        if self._chat is None:
            path, description, options = describe_tokenizer(self._source, self._settings)
            self._chat = ChatTemplate(
                self._source,
                options,
                description,
                _encoder(self._codec),
                lambda x: _encoder(_codec_of(path, json.dumps(x))),
            )
        return self._chat

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt, with the special tokens that the model puts around one."""
        check_text(text)
        if self._ends is None:
            return list(self._codec.encode(text).ids)
        before, after = self._ends
        return [*before, *self._codec.encode(text, add_special_tokens=False).ids, *after]

    def completes(self, history: Sequence[int], strings: Iterable[str]) -> bool:
        """Return whether the text of the history's last token is, or holds, the end of one of the strings."""
        text, new = self._decode(history), "".join(self.continuation(history[:-1], history[-1:]))
        return bool(new) and any(string in text[1 - len(new) - len(string) :] for string in strings)

    def continuation(self, prompt: Sequence[int], tokens: Iterable[int], is_whole: bool = True) -> Iterator[str]:
        """Yield the text of the `tokens` after `prompt` as they arrive, in pieces that never split a character.

        With `is_whole`, no more tokens will come, and bytes that are left over come as replacement characters.
        """
        # The prompt may end within a character. Its tokens from that character on wait with the new ones.
        ends = range(len(prompt), max(len(prompt) - _LONGEST_CHARACTER, -1), -1)
        clean = next((end for end in ends if not self._decode(prompt[:end]).endswith(_INCOMPLETE)), len(prompt))
        before, pending = list(prompt[:clean]), list(prompt[clean:])
        known = self._after(before, pending)  # the prompt's own text, of which new bytes may complete the end
        held = ""
        for token in tokens:
            pending.append(token)
            text = self._after(before, pending)
            first_new = next((place for place, x in enumerate(known) if text[place : place + 1] != x), len(known))
            held = text[first_new:]
            if held and not held.endswith(_INCOMPLETE):
                yield held
                before, pending, known, held = pending, [], "", ""
        if is_whole and held:
            yield held

    def _after(self, before: list[int], tokens: list[int]) -> str:
        """Return the text of `tokens`, which can depend on the tokens `before` them.

        Some decoders spoil the earlier text too, over one stray byte. The tokens are then decoded alone.
        """
        start, whole = self._decode(before), self._decode(before + tokens)
        return whole[len(start) :] if whole.startswith(start) else self._decode(tokens)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._codec.decode(list(ids), skip_special_tokens=False))

    def _chosen_ends(self, options: JsonOptions) -> list[list[int]]:
        """Return the ids that go before every prompt, and those that go after it.

        Where tokenizer_config.json and tokenizer.json disagree on them, transformers 4 obeys the first for Llama, and
        transformers 5 the second. Which of them the model was trained with cannot be told, so the caller has to say.
        """
        ends = self._stored_ends()
        for side, name in enumerate(ENDS):
            wanted, token = options.optional_switch(name), named_token(options, name.removeprefix("add_"))
            if wanted is None or wanted == bool(ends[side]):
                continue
            if wanted and token is None:  # there is nothing to add
                if name in options.overridden:
                    raise options.invalid(name, wanted, f"false, since {options.path} names no such token")
            elif name in options.overridden:
                ends[side] = [self._codec.token_to_id(token)] if wanted else []
            else:
                raise ExprcError(
                    "bad-config",
                    f"{name} is {spelled(wanted)} in {options.path}, but tokenizer.json says the opposite. "
                    f"To say which is right, {way_past(name, wanted)}.",
                )
        return ends

    def _stored_ends(self) -> list[list[int]]:
        """Return the ids that tokenizer.json puts around a text. It has several ways to say so, so this tries one."""
        whole, bare = (list(self._codec.encode("a", add_special_tokens=adds).ids) for adds in (True, False))
        start = next(start for start in range(len(whole), -1, -1) if whole[start : start + len(bare)] == bare)
        return [whole[:start], whole[start + len(bare) :]]


def _codec_of(path: Path, description: str) -> Any:
    """Return the library's tokenizer for a description in JSON that has been made of the file at `path`."""
    try:
        tokenizer = require("tokenizers").Tokenizer.from_str(description)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # needed from 1.0 on
    except Exception as error:  # the library raises the base class
        raise corrupt(path, brief(error)) from error


def _encoder(codec: Any) -> Encode:
    return lambda text: list(codec.encode(text, add_special_tokens=False).ids)
