"""Reads a tensor's bytes a piece at a time, for a writer that must not hold them all."""

import math
from collections.abc import Iterator

import numpy as np

from exprc.engines.gpu.memory import GpuArray
from exprc.engines.tensor import Tensor

# A GPU stages each copy in a pooled block of its size class, and keeps that block. Up to here they add up to little.
PIECE_BYTES = 1 << 20


def pieces_of(tensor: Tensor) -> Iterator[bytes]:
    """In C order. Each is a copy, so it stays as it is when the tensor changes."""
    size, length = math.prod(tensor.shape), PIECE_BYTES // tensor.dtype.itemsize
    if not isinstance(storage := tensor._storage, GpuArray):
        flat = np.asarray(tensor, order="C").reshape(-1)
        for start in range(0, size, length):
            yield flat[start : start + length].tobytes()
        return
    backend = tensor.engine._backend
    backend.confirm(storage)
    for start in range(0, size, length):
        with backend.guard.lock:  # type: ignore[attr-defined]
            piece = backend.memory.read(storage, start, (min(length, size - start),))  # type: ignore[attr-defined]
        yield piece.tobytes()
