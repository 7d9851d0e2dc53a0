"""Guards."""

from __future__ import annotations

from typing import Any

from exprc.engines.tensor import Tensor

MAX_TEXT = 4096


def layout_of(array: Any) -> tuple[Any, ...]:
    if type(array) is Tensor:
        return array.shape, array.dtype, getattr(array._storage, "strides", None)
    return array.shape, array.dtype, array.strides
