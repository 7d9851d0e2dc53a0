"""The paged KV cache. A sequence's keys and values lie in blocks from one pool, which its block table lists."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import ComputeEngine, InitSpec, dsl, nn
from exprc.dsl import Expr
from exprc.errors import DTypeError
from exprc.nn.dtypes import dtype_of
from exprc.nn.pretrained.decoder import DecoderConfig, Remember
from exprc.support.sizes import ceil_div

SPARE_BLOCK = 0  # takes the writes of padding, and fills the unused part of a table
FLOAT8_STEP, FLOAT8_LIMIT = 2.0**-9, 448
FIRST_SCALE = 64  # so that nothing saturates while the scales are measured
HEADROOM = 4  # over the largest value that was measured. Float8's relative error does not depend on it
_NICKNAMES = {"fp32": "float32", "fp16": "float16", "fp8": "float8_e4m3fn", "float8": "float8_e4m3fn"}


def cache_dtype(given: DTypeLike) -> np.dtype[Any]:
    name = _NICKNAMES.get(given, given) if isinstance(given, str) else dtype_of(given).name
    if name not in ("float32", "float16", "float8_e4m3fn"):
        raise DTypeError("unsupported-dtype", f"the KV cache can be float32, float16 or fp8, not {name}.")
    return dtype_of(name)


class _Store:
    """The keys or the values of one layer, as (slots, KV heads, features). Float8 has a scale for each head."""

    def __init__(self, engine: ComputeEngine, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> None:
        # A masked key adds nothing whatever it holds, so memory is not touched before it is needed.
        self.slots = nn.Parameter(engine.create_tensor(shape, dtype=dtype, init=InitSpec.uninitialized()))
        self.scales = (
            nn.Parameter(engine.from_matrix(np.full((shape[1], 1), FIRST_SCALE, np.float32)))
            if dtype.itemsize == 1
            else None
        )

    def extended(self, written: Expr, new: Expr, read: Expr) -> Expr:
        self.slots[written] = new if self.scales is None else new / self.scales
        stored = self.slots[read].astype(np.float32)
        return stored if self.scales is None else stored * self.scales

    def rescale(self, measured: Expr) -> None:
        assert self.scales is not None
        largest = dsl.max(abs(self.slots[measured].astype(np.float32)).max((0, 2))[:, None], FLOAT8_STEP)
        dsl.compute_into(self.scales.data.engine, largest * self.scales * (HEADROOM / FLOAT8_LIMIT), self.scales.data)


class PagedCache:
    def __init__(
        self, engine: ComputeEngine, config: DecoderConfig, blocks: int, block_size: int, dtype: np.dtype[Any]
    ) -> None:
        self.blocks, self.block_size, self.has_scales = blocks, block_size, dtype.itemsize == 1
        shape = ((blocks + 1) * block_size, config.kv_heads, config.head_width)
        self._layers = [[_Store(engine, shape, dtype) for _ in range(2)] for _ in range(config.layers)]
        self.bytes = 2 * config.layers * int(np.prod(shape)) * dtype.itemsize
        self.free = list(range(blocks, SPARE_BLOCK, -1))  # the last is taken first, so that few pages are ever touched

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def remembering(self, written: Expr, tables: Expr) -> Remember:
        """For a jitted step, whose tokens go to the slots `written`. `tables` are (batch, blocks)."""
        places, size = dsl.arange(tables.shape[1] * self.block_size), self.block_size
        read = tables[:, places >> size.bit_length() - 1] * size + (places & size - 1)

        def remember(layer: int, keys: Expr, values: Expr) -> tuple[Expr, Expr]:
            first, second = self._layers[layer]
            return first.extended(written, keys, read), second.extended(written, values, read)

        return remember

    def rescale(self, slots: np.ndarray[Any, Any]) -> None:
        """Fits the scales to what these slots hold, which is then spoiled."""
        for layer in self._layers:
            for store in layer:
                store.rescale(dsl.leaf(slots))
