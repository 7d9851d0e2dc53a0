"""This module checks that chunks are what their Dask array declares.

Dask takes a declared dtype and shape on trust, and kernels are planned from them before any chunk exists.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exprc.engines.tensor import plain_array
from exprc.errors import DTypeError, ShapeError


class Declared(NamedTuple):
    """This is what a Dask array declares of one chunk."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # A length is None if nothing relies on it.

    def conformed(self, chunk: Any) -> Any:
        """Check a chunk, and return it in the declared dtype. An array of another library keeps its class."""
        if not isinstance(getattr(chunk, "dtype", None), np.dtype):
            chunk = plain_chunk(chunk)
        if not self._allows_shape(chunk.shape):
            wanted = ", ".join("any" if length is None else str(length) for length in self.shape)
            raise ShapeError(
                "chunk-shape",
                f"a Dask array has a chunk of shape {chunk.shape} where it declares ({wanted}). Give the true chunks= "
                "to the map_blocks that made it, or call compute_chunk_sizes() on it.",
            )
        if chunk.dtype == self.dtype:
            return chunk
        # Dask computes in the chunk's dtype, so even widening it changes results, such as `~` of a bool.
        if 0 not in chunk.shape and not np.can_cast(chunk.dtype, self.dtype, "equiv"):
            raise DTypeError(
                "chunk-dtype",
                f"a Dask array that declares {self.dtype} has a chunk of {chunk.dtype}. Declare the true dtype where "
                f"it is made, or afterwards with x.map_blocks(np.asarray, dtype='{chunk.dtype}').",
            )
        return chunk.astype(self.dtype)

    def _allows_shape(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.shape):
            return False
        return all(wanted in (None, length) for wanted, length in zip(self.shape, shape, strict=True))


def plain_chunk(chunk: Any) -> NDArray[Any]:
    """Return the chunk as a NumPy array for a kernel, or raise an error if it would lose its meaning there."""
    try:
        array = plain_array(chunk)
    except DTypeError:
        array = None
    if array is None or (array.dtype == object and not isinstance(chunk, np.ndarray)):
        raise DTypeError(
            "unsupported-array",
            f"a Dask array has a chunk that is a {type(chunk).__name__}, which would lose its meaning in a kernel. "
            "Turn its chunks into plain NumPy arrays with map_blocks, or use it outside exprc.jit.",
        )
    return array


def checked(array: Any) -> Any:
    """Return the Dask array with a check of each chunk. Dask's `rechunk` would cast and cut a wrong one in silence."""
    return array.map_blocks(_checked_chunk, dtype=array.dtype, meta=array._meta)


def _checked_chunk(chunk: Any, block_info: Any = None) -> Any:
    return Declared(block_info[None]["dtype"], block_info[None]["chunk-shape"]).conformed(chunk)


def rechunked(array: Any, chunks: tuple[tuple[int, ...], ...]) -> Any:
    """Return the Dask array with these chunks. If they are new, the old ones are checked first."""
    return array if array.chunks == chunks else checked(array).rechunk(chunks)
