"""Plans: the launches that compute some results, with everything decided but the arguments' values."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.launch import Buffer, Launch


class Layout(NamedTuple):
    """An array's type, with strides in elements."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


@dataclass(frozen=True)
class Call:
    """What a plan may assume of its arguments. An argument is an array's layout or a scalar's 64-bit dtype."""

    arguments: tuple[Layout | DType, ...]
    # For each result, the argument that receives it, or None for a new array.
    destinations: tuple[int | None, ...]
    # (destination, other argument) for those that share memory, with the bytes from the first's start to the second's.
    overlaps: dict[tuple[int, int], int] = field(default_factory=dict)


class Bound(NamedTuple):
    """What some integers must be: indices of an axis of this `length` or, with None, exponents from 0 up."""

    values: Node
    length: int | None


@dataclass(frozen=True)
class Plan:
    call: Call
    constants: tuple[float, ...]
    results: tuple[Layout, ...]  # the new arrays
    temporary_bytes: tuple[int, ...]
    temporaries: tuple[int, ...]  # the offset of each in one arena, in bytes
    arena_bytes: int
    launches: tuple[Launch, ...]
    # All that it can fail on, or None if only its kernels can tell. A leaf's value is a number, as in `Launch.scalars`.
    bounds: tuple[Bound, ...] | None = ()
    # If it writes in place, every fault has shown once these temporaries are stored, and no argument is before that.
    checks: frozenset[Buffer] = frozenset()
    replaced: frozenset[int] = frozenset()  # the destinations whose old elements it neither reads nor keeps
