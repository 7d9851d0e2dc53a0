"""This module has the paged KV cache.

A sequence's keys and values lie in *blocks* from one pool, which its block table lists. A *slot* holds one token's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl, nn
from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.errors import DTypeError

SPARE_BLOCK = 0  # it takes the writes of padding, and fills the unused part of a table
FLOAT8_STEP, FLOAT8_LIMIT = 2.0**-9, 448  # the smallest positive float8, and the largest
FIRST_SCALE = 64  # so that nothing saturates while the scales are measured
# A scale leaves this much room over the largest value that was measured. Float8's relative error does not depend on it.
HEADROOM = 4
_NICKNAMES = {"fp32": "float32", "fp16": "float16", "fp8": "float8_e4m3fn", "float8": "float8_e4m3fn"}


def cache_dtype(given: DTypeLike) -> np.dtype[Any]:
    """Return the dtype that `kv_dtype` names, and refuse one that the cache cannot have."""
    name = _NICKNAMES.get(given, given) if isinstance(given, str) else dsl.zeros((), given).dtype.name
    if name not in ("float32", "float16", "float8_e4m3fn"):
        raise DTypeError("unsupported-dtype", f"the KV cache can be float32, float16 or fp8, not {name}.")
    return dsl.zeros((), name).dtype  # NumPy alone does not know the name of float8


class _Store:
    """A _Store has the keys or the values of one layer, as (slots, KV heads, features).

    In float8 it also has a scale for each head.
    """

    def __init__(self, engine: ComputeEngine, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> None:
        # A masked key adds nothing whatever it holds, so memory is not touched before it is needed.
        self.slots = nn.Parameter(engine.create_tensor(shape, dtype=dtype, init=InitSpec.uninitialized()))
        self.scales: nn.Parameter | None = None
        if dtype.itemsize == 1:
            self.scales = nn.Parameter(engine.from_matrix(np.full((shape[1], 1), FIRST_SCALE, np.float32)))

    def extended(self, written: Expr, new: Expr, read: Expr) -> Expr:
        """Store `new` in the slots `written`, and return what the slots `read` then hold, as float32."""
        self.slots[written] = new if self.scales is None else new / self.scales
        stored = self.slots[read].astype(np.float32)
        return stored if self.scales is None else stored * self.scales

    def rescale(self, measured: Expr) -> None:
        """Set each head's scale from the largest value that it has in the slots `measured`."""
        assert self.scales is not None
        largest = dsl.max(abs(self.slots[measured].astype(np.float32)).max((0, 2))[:, None], FLOAT8_STEP)
        dsl.compute_into(self.scales.data.engine, largest * self.scales * (HEADROOM / FLOAT8_LIMIT), self.scales.data)


class PagedCache:
    """A PagedCache has the keys and values of every layer, with room for `tokens`. `free` lists its unused blocks."""

    def __init__(
        self, engine: ComputeEngine, config: nn.DecoderConfig, tokens: int, block_size: int, dtype: np.dtype[Any]
    ) -> None:
        self.block_size, self.has_scales = block_size, dtype.itemsize == 1
        self.blocks = blocks = self.blocks_for(tokens)
        shape = ((blocks + 1) * block_size, config.kv_heads, config.head_width)
        self._layers = [[_Store(engine, shape, dtype) for _ in range(2)] for _ in range(config.layers)]
        self.bytes = 2 * config.layers * int(np.prod(shape)) * dtype.itemsize
        self.free = list(range(blocks, SPARE_BLOCK, -1))  # the last is taken first, so that few pages are ever touched

    def blocks_for(self, tokens: int) -> int:
        """Return how many blocks it takes to hold so many tokens."""
        return (tokens + self.block_size - 1) // self.block_size

    def remembering(self, written: Expr, tables: Expr) -> Callable[[int, Expr, Expr], tuple[Expr, Expr]]:
        """Return the `remember` of `Decoder.logits` for a jitted step, whose tokens go to the slots `written`.

        `tables` has shape (batch, blocks).
        """
        size = self.block_size  # it is a power of two, so a shift and a mask divide by it
        places = dsl.arange(tables.shape[1] * size)
        read = tables[:, places >> (size.bit_length() - 1)] * size + (places & (size - 1))

        def remember(layer: int, keys: Expr, values: Expr) -> tuple[Expr, Expr]:
            key_store, value_store = self._layers[layer]
            return key_store.extended(written, keys, read), value_store.extended(written, values, read)

        return remember

    def rescale(self, slots: np.ndarray[Any, Any]) -> None:
        """Fit the scales to what these slots hold. That spoils their contents."""
        for layer in self._layers:
            for store in layer:
                store.rescale(dsl.leaf(slots))
