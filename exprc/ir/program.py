"""A plan is the list of launches that compute some results, with everything decided but the arguments' values."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.launch import Buffer, Launch


class Layout(NamedTuple):
    """A Layout says how an array lies in memory. Its strides are counted in elements."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Call(NamedTuple):
    """A Call holds what a plan may assume of its arguments."""

    # An array is described by its layout, and a scalar by its 64-bit dtype.
    arguments: tuple[Layout | DType, ...]
    # For each result, this is the number of the argument that receives it, or None for a new array.
    destinations: tuple[int | None, ...]
    # A key is a destination and another argument that shares its memory. The value is the distance in bytes from the
    # start of the first to the start of the second.
    overlaps: Mapping[tuple[int, int], int] = MappingProxyType({})

    @property
    def writes_in_place(self) -> bool:
        return any(destination is not None for destination in self.destinations)


class Bound(NamedTuple):
    """A Bound says what some integers must be: indices of an axis of this `length` or, with None, at least 0.

    The second kind is for the exponents of an integer power.
    """

    values: Node
    length: int | None


class Plan(NamedTuple):
    """A Plan is what the passes give to a backend. It holds no array, so it serves every call that fits `call`."""

    call: Call
    # These are the values of the scalars that the passes have made. They are numbered after the arguments.
    constants: tuple[float, ...]
    # These are the new arrays that it returns.
    results: tuple[Layout, ...]
    # All temporaries share one arena. These are the size and the offset of each, and the arena's size, in bytes.
    temporary_bytes: tuple[int, ...]
    temporaries: tuple[int, ...]
    arena_bytes: int
    launches: tuple[Launch, ...]
    # These are all that the plan can fail on, or None if only its kernels can tell. The value of a leaf in a bound
    # is the number of an argument, as in `Launch.scalars`.
    bounds: tuple[Bound, ...] | None = ()
    # If the plan writes in place, every fault has shown once these temporaries are stored, and no argument is
    # written before that.
    checks: frozenset[Buffer] = frozenset()
    # These are the destinations whose old elements the plan neither reads nor keeps.
    replaced: frozenset[int] = frozenset()
