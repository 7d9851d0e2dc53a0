"""This module applies a request's settings to the logits of its next token, in transformers' order and arithmetic.

The result depends on the request's own tokens alone, and nothing is kept between steps. So neither the other requests
of a batch nor a preemption can change it.
"""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from exprc.errors import ExprcError
from exprc.nn import GenerationSettings

Logits: TypeAlias = NDArray[np.float32]


def penalised(
    logits: Logits, settings: GenerationSettings, prompt: list[int], tokens: list[int], max_new_tokens: int
) -> Logits:
    """Return the scores of the token after `prompt` and `tokens`. One that may not come next gets minus infinity."""
    if not (np.isfinite(logits.max()) or settings.remove_invalid_values):
        raise ExprcError(
            "not-finite", "the logits are NaN or infinite. The weights or the cache may need a wider dtype."
        )
    scores, history = logits.copy(), prompt + tokens
    with np.errstate(over="ignore", invalid="ignore"):
        for sequence, bias in settings.sequence_bias.items():
            if _has_begun(sequence, history):
                scores[sequence[-1]] += bias
        _lower(scores, prompt, 1 / settings.encoder_repetition_penalty)
        _lower(scores, history, settings.repetition_penalty)
        _ban(scores, _completing(history, history, settings.no_repeat_ngram_size))
        _ban(scores, _completing(prompt, history, settings.encoder_no_repeat_ngram_size))
        _ban(scores, [word[-1] for word in settings.bad_words if _has_begun(word, history)])
        fewest = settings.min_length - len(prompt) if settings.min_new_tokens is None else settings.min_new_tokens
        if len(tokens) < fewest:
            _ban(scores, settings.stop_tokens)
        if len(history) == 1:
            _force(scores, settings.forced_first)
        if len(tokens) == max_new_tokens - 1:
            _force(scores, settings.forced_last)
        if settings.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        if settings.length_decay:
            start, factor = settings.length_decay
            _favour(scores, settings.stop_tokens, factor, len(tokens) - start)
        _ban(scores, settings.suppress_tokens)
        first_free_place = 1 if len(prompt) == 1 and settings.forced_first else 0
        if len(tokens) == first_free_place:
            _ban(scores, settings.begin_suppress_tokens)
    best = scores.max()
    if not best > -np.inf:
        raise ExprcError(
            "no-token-allowed",
            f"the generation settings rule out every token after {len(tokens)} new ones. "
            "Loosen those that ban tokens, such as no_repeat_ngram_size and suppress_tokens.",
        )
    return scores if best < np.inf else np.minimum(scores, np.finfo(np.float32).max)


def _has_begun(sequence: Sequence[int], history: list[int]) -> bool:
    """Return whether the history ends with all of the sequence but its last token."""
    return len(sequence) == 1 or history[1 - len(sequence) :] == list(sequence[:-1])


def _completing(earlier: list[int], history: list[int], size: int) -> list[int]:
    """Return the tokens that would make the history end in a run of `size` tokens which `earlier` has."""
    if not 0 < size <= len(earlier):
        return []
    runs = sliding_window_view(np.array(earlier), size)
    has_begun = (runs[:, :-1] == history[len(history) + 1 - size :]).all(1)
    return list(runs[has_begun, -1])


def _lower(scores: Logits, tokens: list[int], penalty: float) -> None:
    """Lower each token's score by the penalty once, however often the token came."""
    if penalty != 1:
        ids = np.array(tokens)
        before = scores[ids]
        scores[ids] = np.where(before < 0, before * penalty, before / penalty)


def _favour(scores: Logits, tokens: Collection[int], factor: float, steps: int) -> None:
    """Raise each token's score by its magnitude times `factor ** steps - 1`, once `steps` is above 0."""
    for token in _present(scores, tokens):
        score = scores[token]
        if steps > 0 and np.isfinite(score) and score:
            scores[token] += abs(score) * np.float32(np.float64(factor) ** steps - 1)


def _ban(scores: Logits, tokens: Collection[int]) -> None:
    scores[_present(scores, tokens)] = -np.inf


def _force(scores: Logits, tokens: Collection[int]) -> None:
    if tokens:
        scores[:] = -np.inf
        scores[list(tokens)] = 0


def _present(scores: Logits, tokens: Collection[int]) -> list[int]:
    """Return the tokens that are in the vocabulary. Checkpoints list others too, as when theirs was cut down."""
    return [token for token in tokens if 0 <= token < len(scores)]
