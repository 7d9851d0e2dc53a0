"""This module checks the prompts and the numbers that a `Generator` is given, before any work is queued."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from exprc import nn
from exprc.errors import ArgumentError, BoundsError, DTypeError, LimitError


def whole_number(name: str, value: Any, least: int) -> int:
    """Return the option `name` as an int, and refuse anything but an integer from `least` up."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ArgumentError("bad-option", f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def is_sequence(value: Any) -> bool:
    """Return whether the value has items. Text, a mapping and an array without axes count as single values."""
    is_single = isinstance(value, str | bytes | Mapping)
    return isinstance(value, Iterable) and not is_single and getattr(value, "ndim", 1) > 0


def token_ids(name: str, value: Any) -> list[int]:
    """Return the argument `name` as a list of ints, and refuse anything but a sequence of integers."""
    if is_sequence(value):
        ids = list(value)
        if all(isinstance(token, int | np.integer) for token in ids):
            return [int(token) for token in ids]
    raise DTypeError("bad-ids", f"{name} must be a list of token ids.")


def check_prompt(config: nn.DecoderConfig, prompt: Sequence[int]) -> None:
    """Refuse a prompt that is empty, is longer than the model's context, or has an id outside its vocabulary."""
    if not prompt:
        raise ArgumentError("empty-prompt", "the prompt has no tokens, and the model needs one to continue from.")
    if len(prompt) > config.context:
        raise LimitError(
            "context-limit",
            f"the prompt has {len(prompt)} tokens, past the model's context of {config.context}. Shorten it.",
        )
    for token in prompt:
        if not 0 <= token < config.vocabulary:
            raise BoundsError(
                "token-out-of-range",
                f"the prompt has token {token}, and the model's ids are 0 to {config.vocabulary - 1}. "
                "Is the tokenizer this model's own?",
            )


def slots_needed(config: nn.DecoderConfig, prompt: Sequence[int], max_new_tokens: int) -> int:
    """Return how many tokens of cache a request can come to fill. Its last token is never fed back, and fills none."""
    return min(len(prompt) + max(max_new_tokens - 1, 0), config.context)
