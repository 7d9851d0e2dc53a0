"""A type holds what is known about a node's result before anything runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from exprc.errors import LimitError
from exprc.ir.graph.dtypes import DType
from exprc.support.caches import BoundedCache
from exprc.support.symbolic import SizeHashed, cache_key

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 16
MAX_ELEMENTS = 2**48

OPEN = -1  # a length that nothing has fixed yet
CONFLICT = -2  # a length of the grid that two operands disagree on


class Grid(NamedTuple):
    """This is what the 2-D views of layer code contribute to the shape of the final result."""

    rows: int
    cols: int
    block: int = 0  # rows in one block of a batched matmul; 0 without one
    pending: bool = False  # whether some node below still waits for the grid


@dataclass(frozen=True, eq=False)
class TensorType:
    """Made by `tensor_type`. Equal types are usually one object, which makes them fast cache keys."""

    shape: Shape
    dtype: DType
    weak: bool  # takes the other operand's dtype, as a Python scalar does
    grid: Grid | None


def tensor_type(shape: Shape, dtype: DType, weak: bool, grid: Grid | None) -> TensorType:
    key = shape, dtype, weak, grid
    try:
        known = _types.get(key)
    except SizeHashed as error:
        known = _types.get(key := cache_key(key, error))
    return known or _types.keep(key, _checked_type(shape, dtype, weak, grid))


_types: BoundedCache[tuple[Any, ...], TensorType] = BoundedCache(1 << 14)


def _checked_type(shape: Shape, dtype: DType, weak: bool, grid: Grid | None) -> TensorType:
    if len(shape) > MAX_RANK:
        raise LimitError("rank-limit", f"an array of {len(shape)} axes is past the limit of {MAX_RANK}.")
    elements = 1
    for length in shape:
        elements *= max(length, 1)
    if elements > MAX_ELEMENTS:
        raise LimitError("size-limit", f"shape {describe(shape)} is past the limit of 2**48 elements.")
    return TensorType(shape, dtype, weak, grid)


def describe(shape: Shape) -> str:
    return str(tuple(None if length == OPEN else length for length in shape))


def dense_strides(shape: Shape) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))
