"""This module reads generation_config.json.

Each setting that changes a greedy continuation is followed, or else refused by name.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exprc.nn.pretrained.options import JsonOptions, as_list, is_whole
from exprc.nn.pretrained.source import CONFIG_FILE, ModelFiles, read_json

GENERATION_FILE = "generation_config.json"

FOLLOWED = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "sequence_bias",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_length",
    "min_new_tokens",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "remove_invalid_values",
    "eos_token_id",
    "stop_strings",
)
# Each of these is refused unless it is null, or has one of the values here, which change nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": ([],),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "watermarking_config": (),
    "token_healing": (False,),
    "assistant_ensemble_weight": (),
    "max_time": (),
}
SETTINGS = (*FOLLOWED, *_REFUSED, "cache_implementation")


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """These are the generation settings of one request, checked, with the caller's in place of the model's.

    As in transformers, the prompt is called the encoder's input, even where there is no encoder.
    """

    repetition_penalty: float
    encoder_repetition_penalty: float
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int
    sequence_bias: Mapping[tuple[int, ...], float]  # added to a sequence's last token once the others have come
    bad_words: tuple[tuple[int, ...], ...]
    suppress_tokens: frozenset[int]
    begin_suppress_tokens: frozenset[int]
    min_length: int  # this counts the prompt too
    min_new_tokens: int | None  # if set, this takes the place of min_length
    length_decay: tuple[int, float] | None  # after so many tokens, a stop token gains by this factor with each further
    forced_first: frozenset[int]  # the only tokens that may follow a prompt of one token, unless it is empty
    forced_last: frozenset[int]  # likewise, for the last of max_new_tokens
    remove_invalid_values: bool
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]


class GenerationConfig:
    """A GenerationConfig has the settings that a model's files store. They are checked when a request uses them."""

    def __init__(self, source: ModelFiles | None, stop_tokens: frozenset[int], vocabulary: int) -> None:
        self._stored, self._vocabulary = _stored_options(source, stop_tokens), vocabulary

    def for_request(self, settings: Mapping[str, Any]) -> GenerationSettings:
        """Return the stored settings, with the caller's in their place. A value of None turns one off."""
        return _checked_settings(self._stored.overriding(settings, SETTINGS), self._vocabulary)


def _stored_options(source: ModelFiles | None, stop_tokens: frozenset[int]) -> JsonOptions:
    """Read the stored settings. As in transformers, config.json counts only without a generation_config.json."""
    # A file that does not mention the end token is not taken to mean that the model never stops.
    values: dict[str, Any] = {"eos_token_id": sorted(stop_tokens)}
    path = None if source is None else source.find(GENERATION_FILE) or source.find(CONFIG_FILE)
    if path is None:
        return JsonOptions(Path(GENERATION_FILE), values)
    values |= read_json(path)
    is_from_config = path.name == CONFIG_FILE or values.get("_from_model_config")
    if is_from_config and values.get("force_bos_token_to_be_generated"):
        values["forced_bos_token_id"] = values.get("bos_token_id")  # its earlier spelling
    return JsonOptions(path, values)


def _checked_settings(options: JsonOptions, vocabulary: int) -> GenerationSettings:
    _refuse_unsupported(options)
    stop_tokens = options.tokens("eos_token_id")
    return GenerationSettings(
        repetition_penalty=_penalty(options, "repetition_penalty"),
        encoder_repetition_penalty=_penalty(options, "encoder_repetition_penalty"),
        no_repeat_ngram_size=options.optional_count("no_repeat_ngram_size", least=0) or 0,
        encoder_no_repeat_ngram_size=options.optional_count("encoder_no_repeat_ngram_size", least=0) or 0,
        sequence_bias=_sequence_bias(options, vocabulary),
        bad_words=_bad_words(options, vocabulary, stop_tokens),
        suppress_tokens=options.tokens("suppress_tokens"),
        begin_suppress_tokens=options.tokens("begin_suppress_tokens"),
        min_length=options.optional_count("min_length", least=0) or 0,
        min_new_tokens=options.optional_count("min_new_tokens", least=0),
        length_decay=_length_decay(options),
        forced_first=_forced(options, "forced_bos_token_id", vocabulary),
        forced_last=_forced(options, "forced_eos_token_id", vocabulary),
        remove_invalid_values=bool(options.optional_switch("remove_invalid_values")),
        stop_tokens=stop_tokens,
        stop_strings=_stop_strings(options),
    )


def _refuse_unsupported(options: JsonOptions) -> None:
    values = options.values
    refused = [name for name, neutral in _REFUSED.items() if values.get(name) not in (None, *neutral)]
    if "penalty_alpha" in refused and values.get("top_k") in (0, 1):  # which leaves contrastive search no choice
        refused.remove("penalty_alpha")
    if values.get("cache_implementation") == "quantized":  # the other caches hold the same values
        refused.append("cache_implementation")
    if refused:
        name = refused[0]
        raise options.unsupported(name, f"To go without it, give the request {name}=None, or use --set {name}=null.")


def _penalty(options: JsonOptions, name: str) -> float:
    return options.positive(name) if options.is_set(name) else 1.0


def _forced(options: JsonOptions, name: str, vocabulary: int) -> frozenset[int]:
    tokens = options.tokens(name)
    if tokens and not _is_sequence(list(tokens), vocabulary):
        raise options.invalid(name, options.values[name], f"an id from 0 to {vocabulary - 1}, a list of them, or null")
    return tokens


def _sequence_bias(options: JsonOptions, vocabulary: int) -> dict[tuple[int, ...], float]:
    def is_pair(pair: Any) -> bool:
        match pair:
            case [ids, int() | float() as bias]:
                return _is_sequence(ids, vocabulary) and (abs(bias) < 1e308 or bias in (-math.inf, math.inf))
        return False

    pairs = options.values["sequence_bias"] if options.is_set("sequence_bias") else []
    if not (isinstance(pairs, list) and all(map(is_pair, pairs))):
        raise options.invalid("sequence_bias", pairs, f"a list of [[id, …], bias], with ids from 0 to {vocabulary - 1}")
    return {tuple(map(int, ids)): float(bias) for ids, bias in pairs}


def _bad_words(options: JsonOptions, vocabulary: int, stop_tokens: frozenset[int]) -> tuple[tuple[int, ...], ...]:
    """Return the sequences of ids that may never come. A stop token is never a bad word by itself."""
    words = options.values["bad_words_ids"] if options.is_set("bad_words_ids") else []
    if not (isinstance(words, list) and all(_is_sequence(word, vocabulary) for word in words)):
        raise options.invalid("bad_words_ids", words, f"a list of lists of ids from 0 to {vocabulary - 1}")
    return tuple([tuple(map(int, word)) for word in words if len(word) > 1 or word[0] not in stop_tokens])


def _length_decay(options: JsonOptions) -> tuple[int, float] | None:
    name = "exponential_decay_length_penalty"
    value = options.values.get(name)
    match value:
        case None:
            return None
        case [start, int() | float() as factor] if is_whole(start) and abs(start) < 1 << 62 and 0 <= factor < 1e38:
            return int(start), float(factor)
    raise options.invalid(name, value, "[start, factor]: a whole number, and a number from 0 up")


def _stop_strings(options: JsonOptions) -> tuple[str, ...]:
    value = options.values.get("stop_strings")
    strings = as_list(value)
    if not all(isinstance(text, str) and text for text in strings):
        raise options.invalid("stop_strings", value, "text that is not empty, a list of such, or null")
    return tuple(strings)


def _is_sequence(ids: Any, vocabulary: int) -> bool:
    """Return whether `ids` is a list of at least one id, all within the vocabulary."""
    return isinstance(ids, list) and bool(ids) and all(is_whole(token) and 0 <= token < vocabulary for token in ids)
