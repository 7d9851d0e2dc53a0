"""A request, and how its tokens are chosen."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from exprc.errors import ExprcError
from exprc.nn.pretrained.generation import GenerationSettings
from exprc.serving.penalties import penalised
from exprc.serving.sampling import Sampling


class Request:
    """What `Generator.submit` gives. `tokens` grows as the generator steps, and leaves out a stop token.

    `finish_reason` is None until it is "stop", "length", "context", "cancelled" or "error".
    """

    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: Sampling,
        settings: GenerationSettings,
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
