"""This module runs the model on the next tokens of some sequences.

Lengths and block tables are data, so that few plans serve every step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exprc.dsl import Expr, jit, sealed
from exprc.nn import Decoder
from exprc.serving.cache import SPARE_BLOCK, PagedCache

SHORTEST_CHUNK = 8  # a shorter chunk of a prompt is padded to this, and so needs no plan of its own
MEASURED_TOKENS = 64  # the scales of a float8 cache are measured on so many tokens


class Feed(NamedTuple):
    """A Feed is the next tokens of one sequence, with the sequence's block table."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    blocks: Sequence[int]


class Stepper:
    """A Stepper runs the model as two jitted functions: one reads chunks of prompts, and one decodes single tokens."""

    def __init__(self, model: Decoder, cache: PagedCache) -> None:
        self._model, self._cache = model, cache
        self._table_width = min(cache.blocks, cache.blocks_for(model.config.context))
        self._prefill, self._decode = (jit(self._logits, engine=model.engine) for _ in range(2))
        if cache.has_scales:
            self._measure_scales()

    def take_over_model(self) -> None:
        """Rely on nobody else holding the model. A step then need not check thousands of its layers' attributes."""
        self._prefill, self._decode = (jit(self._sealed_logits, engine=self._model.engine) for _ in range(2))

    def logits(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        """Cache the feeds' keys and values, and return the logits of the token after each, as (feeds, vocabulary).

        The number of feeds and their length are both padded to powers of two.
        """
        longest, block_size = max(len(feed.tokens) for feed in feeds), self._cache.block_size
        batch = _next_power_of_two(len(feeds))
        time = 1 if longest == 1 else max(_next_power_of_two(longest), SHORTEST_CHUNK)
        ids, positions, slots = (np.zeros((batch, time), np.int64) for _ in range(3))
        tables = np.full((batch, self._table_width), SPARE_BLOCK, np.int32)
        last = np.zeros(batch, np.int64)
        for row, (tokens, start, blocks) in enumerate(feeds):
            count, places = len(tokens), np.arange(start, start + len(tokens))
            tables[row, : len(blocks)], last[row] = blocks, count - 1
            ids[row, :count], positions[row, :count] = tokens, places
            slots[row, :count] = tables[row, places // block_size] * block_size + places % block_size
        arrays = ids, positions, slots, tables
        result: NDArray[Any] = self._prefill(*arrays, last) if longest > 1 else self._decode(*arrays)
        return result[: len(feeds), 0]

    def _logits(self, ids: Expr, positions: Expr, slots: Expr, tables: Expr, last: Expr | None = None) -> Expr:
        return self._model.logits(ids, positions, self._cache.remembering(slots, tables), last)

    @sealed
    def _sealed_logits(self, *arrays: Expr) -> Expr:
        return self._logits(*arrays)

    def _measure_scales(self) -> None:
        """Fit a float8 cache's scales to the same made-up tokens every time, so that no request affects another."""
        config, cache = self._model.config, self._cache
        count = min(MEASURED_TOKENS, config.context, cache.blocks * cache.block_size)
        tokens = np.random.default_rng(0).integers(0, config.vocabulary, count).tolist()
        for _ in range(2):  # the first scale is too coarse to measure a head whose values are small
            self.logits([Feed(tokens, 0, range(1, 1 + cache.blocks_for(count)))])
            cache.rescale(cache.block_size + np.arange(count))


def _next_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
