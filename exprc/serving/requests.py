"""A request, and how its tokens are chosen."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import ArgumentError, BoundsError, DTypeError, ExprcError, LimitError
from exprc.nn.pretrained.decoder import DecoderConfig
from exprc.serving.penalties import penalised
from exprc.serving.settings import Settings


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ArgumentError("bad-option", f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def is_sequence(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes) and getattr(given, "ndim", 1) > 0


def token_ids(name: str, given: Any) -> list[int]:
    ids: list[Any] = list(given) if is_sequence(given) else [None]
    if not all(isinstance(token, int | np.integer) for token in ids):
        raise DTypeError("bad-ids", f"{name} must be a list of token ids.")
    return [*map(int, ids)]


def check_prompt(config: DecoderConfig, prompt: Sequence[int]) -> None:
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


def slots_needed(config: DecoderConfig, prompt: Sequence[int], max_new_tokens: int) -> int:
    """The last token is never fed back, so it needs no position."""
    return min(len(prompt) + max(max_new_tokens - 1, 0), config.context)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, int | float | np.number) and 0 <= self.temperature < math.inf):
            raise ArgumentError("bad-option", f"temperature must be a number from 0 up, not {self.temperature!r}.")
        if not (isinstance(self.top_p, int | float | np.number) and 0 < self.top_p <= 1):
            raise ArgumentError("bad-option", f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        whole_number("top_k", self.top_k, 0)
        whole_number("seed", 0 if self.seed is None else self.seed, 0)

    def choose(self, logits: NDArray[np.float32], draw: float) -> int:
        """`draw` is uniform in [0, 1). Temperature comes first, then top-k, then top-p, as in transformers."""
        best = int(logits.argmax())
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        if 0 < self.top_k < len(logits):
            weights[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            sums = falling.cumsum()
            weights[weights < falling[np.searchsorted(sums, self.top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        return int(np.searchsorted(sums, draw * sums[-1], "right"))


class Request:
    """What `Generator.submit` gives. `tokens` grows as the generator steps, and leaves out a stop token.

    `finish_reason` is None until it is "stop", "length", "context", "cancelled" or "error".
    """

    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: Sampling,
        settings: Settings,
        spell: Callable[["Request"], str],
        has_stop_string: Callable[["Request"], bool],
        cancel: Callable[["Request"], None],
    ) -> None:
        self.prompt, self.tokens = prompt, list[int]()
        self.finish_reason: str | None = None if max_new_tokens else "length"
        self._max_new_tokens, self._sampling, self._settings = max_new_tokens, sampling, settings
        self._spell, self._has_stop_string, self._cancel = spell, has_stop_string, cancel
        self._entropy = np.random.SeedSequence(sampling.seed).entropy
        self._error: ExprcError | None = None
        self._blocks: list[int] = []
        self._cached = 0  # tokens whose keys and values its blocks hold

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def text(self) -> str:
        """The continuation so far, without a character whose bytes are still to come."""
        return self._spell(self)

    def cancel(self) -> None:
        """End it and free its blocks. It keeps the tokens that it has."""
        self._cancel(self)

    def __repr__(self) -> str:
        return f"Request({len(self.prompt)} + {len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"

    @property
    def _length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def _uncached(self) -> list[int]:
        return self.prompt[self._cached :] + self.tokens[max(self._cached - len(self.prompt), 0) :]

    def _extend(self, logits: NDArray[np.float32], context: int) -> None:
        """A draw depends on the seed and on the token's place alone, and so not on batching or preemption."""
        seeds = (
            np.random.SeedSequence(self._entropy, spawn_key=(len(self.tokens),)) if self._sampling.temperature else None
        )
        scores = penalised(logits, self._settings, self.prompt, self.tokens, self._max_new_tokens)
        token = self._sampling.choose(scores, np.random.default_rng(seeds).random() if seeds else 0)
        if token in self._settings.stop_tokens:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        if self._has_stop_string(self):
            self.finish_reason = "stop"
        elif len(self.tokens) == self._max_new_tokens or self._length > context:
            self.finish_reason = "length" if len(self.tokens) == self._max_new_tokens else "context"
