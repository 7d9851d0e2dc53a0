"""Runs the model on some sequences' next tokens. Lengths and tables are data, so few plans serve every step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exprc import jit
from exprc.dsl import Expr
from exprc.nn.pretrained.decoder import Decoder, Pass
from exprc.serving.cache import SPARE_BLOCK, PagedCache
from exprc.support.sizes import power_of_two_from

SHORTEST_CHUNK = 8
MEASURED_TOKENS = 64  # for the scales of a float8 cache


class Feed(NamedTuple):
    tokens: Sequence[int]
    start: int  # the position of the first
    blocks: Sequence[int]


class Stepper:
    def __init__(self, model: Decoder, cache: PagedCache) -> None:
        self._model, self._cache = model, cache
        self._table_width = min(cache.blocks, cache.blocks_for(model._config.context))
        self._prefill, self._decode = (jit(self._logits, engine=model._engine) for _ in range(2))
        if cache.has_scales:
            self._measure_scales()

    def logits(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        """(feeds, vocabulary), for the token after each feed. Both counts are padded to powers of two."""
        longest, size = max(len(feed.tokens) for feed in feeds), self._cache.block_size
        shape = power_of_two_from(len(feeds)), 1 if longest == 1 else max(power_of_two_from(longest), SHORTEST_CHUNK)
        ids, positions, slots = (np.zeros(shape, np.int64) for _ in range(3))
        tables, last = np.full((shape[0], self._table_width), SPARE_BLOCK, np.int32), np.zeros(shape[0], np.int64)
        for row, (tokens, start, blocks) in enumerate(feeds):
            count, places = len(tokens), np.arange(start, start + len(tokens))
            tables[row, : len(blocks)], last[row] = blocks, count - 1
            ids[row, :count], positions[row, :count] = tokens, places
            slots[row, :count] = tables[row, places // size] * size + places % size
        arrays = ids, positions, slots, tables
        result: NDArray[Any] = self._prefill(*arrays, last) if longest > 1 else self._decode(*arrays)
        return result[: len(feeds), 0]

    def _logits(self, ids: Expr, positions: Expr, slots: Expr, tables: Expr, last: Expr | None = None) -> Expr:
        return self._model._logits(
            ids, Pass(self._model._config, positions, self._cache.remembering(slots, tables), last)
        )

    def _measure_scales(self) -> None:
        """On the same made-up tokens every time, so that no request's result depends on another's."""
        config, cache = self._model._config, self._cache
        count = min(MEASURED_TOKENS, config.context, cache.blocks * cache.block_size)
        tokens = np.random.default_rng(0).integers(0, config.vocabulary, count).tolist()
        for _ in range(2):  # the first scale is too coarse to measure a head whose values are small
            self.logits([Feed(tokens, 0, range(1, 1 + cache.blocks_for(count)))])
            cache.rescale(cache.block_size + np.arange(count))
