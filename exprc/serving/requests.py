"""This module defines a `Request`, which the caller holds, and the `SequenceState` that the generator keeps for it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from exprc.errors import ExprcError
from exprc.nn import GenerationSettings, Tokenizer
from exprc.serving.penalties import penalised
from exprc.serving.sampling import Sampling


class Request:
    """A Request is what `Generator.submit` returns. `tokens` grows as the generator steps, and has no stop token.

    `finish_reason` is None until it is "stop", "length", "context", "cancelled" or "error". For the last of these,
    `error` has the exception.
    """

    def __init__(
        self, prompt: list[int], text_of: Callable[["Request"], str], cancel: Callable[["Request"], None]
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.error: ExprcError | None = None
        self._text_of, self._cancel = text_of, cancel

    @property
    def done(self) -> bool:
        """This is true once the request will get no more tokens."""
        return self.finish_reason is not None

    @property
    def text(self) -> str:
        """This is the continuation so far, without a character whose bytes are still to come."""
        return self._text_of(self)

    def cancel(self) -> None:
        """End the request and free its blocks. It keeps the tokens that it has."""
        self._cancel(self)

    def __repr__(self) -> str:
        return f"Request({len(self.prompt)} + {len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"


class SequenceState:
    """A SequenceState has an unfinished request's place in the cache, and chooses its tokens.

    `tokenizer` is needed only to find stop strings, and is None if the settings have none.
    """

    def __init__(
        self,
        request: Request,
        max_new_tokens: int,
        sampling: Sampling,
        settings: GenerationSettings,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.request = request
        self.blocks: list[int] = []
        self.cached = 0  # the number of tokens whose keys and values the blocks hold
        self._max_new_tokens, self._sampling, self._settings = max_new_tokens, sampling, settings
        self._tokenizer = tokenizer
        self._entropy = np.random.SeedSequence(sampling.seed).entropy

    @property
    def length(self) -> int:
        """This counts the prompt's tokens and the new ones together."""
        return len(self.request.prompt) + len(self.request.tokens)

    def uncached(self) -> list[int]:
        """Return the tokens that the model has yet to read."""
        prompt, tokens = self.request.prompt, self.request.tokens
        return prompt[self.cached :] + tokens[max(self.cached - len(prompt), 0) :]

    def extend(self, logits: NDArray[np.float32], context: int) -> None:
        """Choose the next token from its logits, and finish the request if that ends it."""
        request, settings = self.request, self._settings
        scores = penalised(logits, settings, request.prompt, request.tokens, self._max_new_tokens)
        token = self._sampling.choose(scores, self._draw() if self._sampling.temperature else 0)
        if token in settings.stop_tokens:
            request.finish_reason = "stop"
            return
        request.tokens.append(token)
        if self._tokenizer and self._tokenizer.completes(request.prompt + request.tokens, settings.stop_strings):
            request.finish_reason = "stop"
        elif len(request.tokens) == self._max_new_tokens:
            request.finish_reason = "length"
        elif self.length > context:
            request.finish_reason = "context"

    def _draw(self) -> float:
        """Return a random number that depends on the seed and the token's place, and not on batching or preemption."""
        seeds = np.random.SeedSequence(self._entropy, spawn_key=(len(self.request.tokens),))
        return np.random.default_rng(seeds).random()
