"""This module gathers the *added tokens*, which stay whole wherever they stand in a text.

A checkpoint lists them in up to four files: tokenizer.json, tokenizer_config.json, special_tokens_map.json and
added_tokens.json.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from exprc.nn.pretrained.options import JsonOptions
from exprc.nn.pretrained.source import ModelFiles, corrupt, read_json

_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_DECODER = "added_tokens_decoder"


def token_options(source: ModelFiles, options: JsonOptions, defaults: Mapping[str, str]) -> JsonOptions:
    """Return the options with the special tokens of the tokenizer's class, and those of special_tokens_map.json.

    That file counts only without `added_tokens_decoder`, which replaced it.
    """
    path = None if _DECODER in options.values else source.find("special_tokens_map.json")
    stored = read_json(path) if path else {}
    older = {name: value for name, value in stored.items() if name not in options.overridden}
    return dataclasses.replace(options, values={**defaults, **options.values, **older})


def named_token(options: JsonOptions, name: str) -> str | None:
    """Return the text of the token that an option such as `bos_token` names, or None."""
    value = options.values.get(name)
    return str(_token(options, name, value)["content"]) if value else None


def named_tokens(options: JsonOptions) -> dict[str, str]:
    """Return the text of each special token that has a name, by that name."""
    extra = options.values.get("extra_special_tokens")
    values = options.values | (extra if isinstance(extra, dict) else {})
    named = {name: x for name, x in values.items() if name.endswith("_token") and x and isinstance(x, str | dict)}
    return {name: _token(options, name, value)["content"] for name, value in named.items()}


def add_tokens(
    description: dict[str, Any], source: ModelFiles, options: JsonOptions, resets_flags: bool
) -> dict[str, Any]:
    """Return the description of a tokenizer with the tokens that the other files add.

    A token that is there already keeps its id, and takes their flags.
    """
    special = {token["content"]: token for token in _special_tokens(options)}
    tokens = {token["content"]: token for token in description["added_tokens"]}
    stored = description["model"]["vocab"]
    ids = dict(stored) if isinstance(stored, dict) else {}
    ids = {text: token["id"] for text, token in tokens.items()} | ids
    taken = set(ids.values()) | set(range(len(stored)) if isinstance(stored, list) else ())

    def add(token: dict[str, Any], stated_id: int | None = None) -> None:
        text = token["content"]
        if text not in ids:
            ids[text] = max(taken, default=-1) + 1 if stated_id is None or stated_id in taken else stated_id
            taken.add(ids[text])
        tokens[text] = token | {"id": ids[text]}

    for text, number in _older_added_tokens(source).items():
        if text not in tokens:
            add(_token(options, _DECODER, {"content": text, "special": text in special}), number)
    for number, token in sorted(_listed_tokens(options).items()):
        add(token | {"special": token["special"] or token["content"] in special}, number)
    for text, token in special.items():
        if resets_flags:
            add(_token(options, _DECODER, text, is_special=True))
        elif text not in tokens:
            add(token)

    splits = options.optional_switch("split_special_tokens")
    whole = [token for token in tokens.values() if not (splits and token.get("special"))]
    # The library renumbers an added token that the vocabulary lacks.
    model = description["model"] | ({"vocab": ids} if isinstance(stored, dict) else {})
    return description | {"added_tokens": whole, "model": model}


def _older_added_tokens(source: ModelFiles) -> dict[str, int]:
    if not (path := source.find("added_tokens.json")):
        return {}
    ids = read_json(path)
    if not all(text and type(number) is int and number >= 0 for text, number in ids.items()):
        raise corrupt(path, "it must give each token an id")
    return ids


def _listed_tokens(options: JsonOptions) -> dict[int, dict[str, Any]]:
    listed = options.values.get(_DECODER) or {}
    if not (isinstance(listed, dict) and all(number.isdecimal() and len(number) < 10 for number in listed)):
        raise options.invalid(_DECODER, listed, "an object that gives a token for each id")
    return {int(number): _token(options, _DECODER, token) for number, token in listed.items()}


def _special_tokens(options: JsonOptions) -> Iterator[dict[str, Any]]:
    """Yield the special tokens in the order in which new ones get their ids.

    Any setting whose name ends in `_token` may name one.
    """
    values = options.values
    own = [name for name, value in values.items() if name.endswith("_token") and isinstance(value, str | dict)]
    found = [(name, values.get(name)) for name in dict.fromkeys([*_NAMED, *own])]
    for name in _LISTS:
        listed = values.get(name) or []
        if not isinstance(listed, list | dict):
            raise options.invalid(name, listed, "a list of tokens")
        found += [(name, token) for token in (listed.values() if isinstance(listed, dict) else listed)]
    return (_token(options, name, token, is_special=True) for name, token in found if token)


def _token(options: JsonOptions, name: str, value: Any, is_special: bool = False) -> dict[str, Any]:
    """Return a token with all of its flags, from its text, or from an object with that and some of the flags."""
    given = {"content": value} if isinstance(value, str) else value
    if not (isinstance(given, dict) and isinstance(given.get("content"), str)):
        raise options.invalid(name, value, 'a token: text, or an object with a "content"')
    special = is_special or bool(given.get("special"))
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {flag: bool(given.get(flag, default)) for flag, default in defaults.items()}
    return {"content": given["content"], "special": special, **flags}
