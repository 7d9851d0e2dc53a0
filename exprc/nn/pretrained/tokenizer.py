"""Text to token ids and back."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from exprc.errors import ArgumentError, ExprcError, brief
from exprc.nn.pretrained.added_tokens import named_token
from exprc.nn.pretrained.extra import require
from exprc.nn.pretrained.options import JsonOptions, spelled
from exprc.nn.pretrained.source import ModelFiles, corrupt
from exprc.nn.pretrained.tokenizer_files import ENDS, describe_tokenizer, way_past

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to, until the rest arrive


class Tokenizer:
    def __init__(self, source: ModelFiles, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` replace those of tokenizer_config.json."""
        tokenizers = require("tokenizers")
        path, description, options = describe_tokenizer(source, settings or {})
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._codec = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since 1.0
        except Exception as error:  # the library raises the base class
            raise corrupt(path, brief(error)) from error
        self._ends = self._chosen_ends(options) if any(map(options.is_set, ENDS)) else None

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError("bad-text", f"the prompt is not valid UTF-8 at character {error.start + 1}.") from None
        if self._ends is None:
            return list(self._codec.encode(text).ids)
        return [*self._ends[0], *self._codec.encode(text, add_special_tokens=False).ids, *self._ends[1]]

    def completes(self, history: Sequence[int], strings: Iterable[str]) -> bool:
        """Whether the last token's text is, or holds, the end of one of the strings."""
        text, new = self._decode(history), "".join(self.continuation(history[:-1], history[-1:]))
        return bool(new) and any(string in text[1 - len(new) - len(string) :] for string in strings)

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

    def _chosen_ends(self, options: JsonOptions) -> list[list[int]]:
        """The ids that go before every prompt, and those that go after it.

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
        """What tokenizer.json puts around a text. It has several ways to say so, hence the trial."""
        whole, bare = (list(self._codec.encode("a", add_special_tokens=adds).ids) for adds in (True, False))
        start = next(start for start in range(len(whole), -1, -1) if whole[start : start + len(bare)] == bare)
        return [whole[:start], whole[start + len(bare) :]]
