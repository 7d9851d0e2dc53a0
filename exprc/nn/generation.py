"""Greedy decoding with a KV cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from exprc import jit
from exprc.dsl import Expr
from exprc.errors import ArgumentError, BoundsError, LimitError
from exprc.nn.cache import LayerCache
from exprc.nn.gpt2 import GPT2, GPT2Config

# A step attends over a power of two of slots, so that it is traced once for each doubling and not for each token.
# Below this many, attention is too small a share of a step to repay another trace.
SMALLEST_SPAN = 128


def check_prompt(config: GPT2Config, prompt: Sequence[int]) -> None:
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


def room_after(config: GPT2Config, prompt: Sequence[int]) -> int:
    """How many tokens can follow the prompt. The last one is never fed back, so it needs no position."""
    return config.context - len(prompt) + 1


def greedy_tokens(model: GPT2, prompt: Sequence[int], max_new_tokens: int) -> Iterator[int]:
    """The likeliest next token, again and again, until a stop token (which is left out) or the end of the context."""
    config, engine = model._config, model._engine
    check_prompt(config, prompt)
    count = min(max_new_tokens, room_after(config, prompt))
    slots = len(prompt) + count - 1
    shape = (1, config.heads, slots, config.head_width)
    caches = [[engine.create_tensor(shape, dtype=config.dtype) for _ in "kv"] for _ in range(config.layers)]
    step = jit(greedy_step, engine=engine)
    fresh, end = list(prompt), len(prompt)
    for number in range(count):
        span = min(slots, max(SMALLEST_SPAN, 1 << (end - 1).bit_length())) if number else end
        chosen = step(model, np.array([fresh], np.int64), np.arange(end - len(fresh), end), caches, span)
        token = int(engine.get_index(chosen, 0))
        if token in config.stop_tokens:
            return
        yield token
        fresh, end = [token], end + 1


def greedy_step(model: GPT2, ids: Expr, positions: Expr, caches: Sequence[Any], span: int) -> Expr:
    """Add `ids` to the caches, attend over their first `span` slots, and choose each sequence's next token."""
    visible = [LayerCache(keys[:, :, :span], values[:, :, :span]) for keys, values in caches]
    return model._next_logits(ids, positions, visible).argmax(-1)
