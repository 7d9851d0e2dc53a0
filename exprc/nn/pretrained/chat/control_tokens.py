"""This module keeps a template's control tokens apart from the same characters in a message.

Before the template runs, a *stand-in* replaces the first character of each such place in a message. So every control
token in the template's output is the template's own. Those are then spelled as *aliases* that nobody can guess, the
characters are put back, and a tokenizer that knows the tokens only by their aliases encodes all of the text at once.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from exprc.errors import ArgumentError

_PRIVATE_CHARACTERS = range(0xF0000, 0xFFFFE)


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches the longest of the texts, or nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class StandIns:
    """These are the stand-ins of one conversation."""

    def __init__(self, texts: Iterable[str]) -> None:
        """No stand-in is a character of these texts."""
        taken = {ord(character) for text in texts for character in text}
        self._free = (chr(number) for number in _PRIVATE_CHARACTERS if number not in taken)
        self._by_character: dict[str, str] = {}

    @property
    def are_used(self) -> bool:
        return bool(self._by_character)

    def hide(self, text: str, tokens: Collection[str]) -> str:
        """Hide each of the tokens in the text, and the start of one at its end, which the next text might complete."""
        starts = {token[:length] for token in tokens for length in range(1, len(token))}
        pattern = rf"(?=(?:{any_of(tokens)})|(?:{any_of(starts)})\s*\Z)."
        return re.sub(pattern, lambda found: self._stand_in(found[0]), text, flags=re.DOTALL)

    def reveal(self, text: str) -> str:
        return text.translate({ord(stand_in): character for character, stand_in in self._by_character.items()})

    def _stand_in(self, character: str) -> str:
        if character not in self._by_character:
            if (stand_in := next(self._free, None)) is None:
                raise ArgumentError("bad-text", "the messages use every private character of Unicode's plane 15.")
            self._by_character[character] = stand_in
        return self._by_character[character]


def new_aliases(tokens: Iterable[str]) -> dict[str, str]:
    secret = secrets.token_hex(16)
    return {token: f"<{secret}:{number}>" for number, token in enumerate(tokens)}


def with_aliases(description: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """Describe a tokenizer in which these tokens keep their ids, and no text but an alias gives one."""
    added = [
        token | {"content": aliases[token["content"]], "normalized": False, "single_word": False}
        if token["content"] in aliases
        else token
        for token in description["added_tokens"]
    ]
    model = dict(description["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(text, text): number for text, number in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        is_kept = [aliases.keys().isdisjoint([*pair, "".join(pair)]) for pair in pairs]
        model["merges"] = list(itertools.compress(model["merges"], is_kept))
    return description | {"added_tokens": added, "model": model, "post_processor": None}
