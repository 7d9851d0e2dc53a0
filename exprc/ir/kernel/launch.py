"""A launch is a kernel together with the numbers that it runs on: its loops, offsets, sizes and buffers.

`kernel.py` defines addresses, nests and forms. At a point of the loops, address `a` has the value `offsets[a]` plus,
for every loop of every nest, the loop's variable times `loop.strides[a]`.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from exprc.ir.graph.origins import NO_LINES, Lines
from exprc.ir.kernel.kernel import NESTS, Form, Kernel, NestRole


class Buffer(NamedTuple):
    """A buffer names one of the arrays of a plan.

    `space` is "argument", "result", "temporary", "scratch" for a temporary that the GPU backend adds, or "nowhere" for
    an array without elements.
    """

    space: str
    number: int  # Each space numbers its arrays separately.


class Loop(NamedTuple):
    """A loop runs `length` times, and each iteration advances every address of the kernel by its stride."""

    length: int
    strides: tuple[int, ...]  # in elements


Nest: TypeAlias = tuple[Loop, ...]

# A rewrite that needs a temporary array calls a function of this type with the array's size in bytes.
NewBuffer: TypeAlias = Callable[[int], Buffer]


class Table(NamedTuple):
    """This is what a launch of the scatter form knows of the array that it writes."""

    size: int = 0  # in elements. It is 0 if they do not fill the memory from the first one on without a gap.
    takes_any_order: bool = False  # The updates commute, and the program has left their order open.


class Launch(NamedTuple):
    """A launch is one run of a kernel in a plan."""

    kernel: Kernel
    nests: tuple[Nest, ...]  # They come in the order that `NESTS` gives for the kernel's form.
    offsets: tuple[int, ...]  # Each address has this value at the first point.
    sizes: tuple[int, ...]  # The size and combine instructions read these integers.
    buffers: tuple[Buffer, ...]  # Each of the kernel's buffers stands for this array.
    scalars: tuple[int, ...]  # Each scalar is this argument of the plan. The plan's constants follow its last argument.
    reason: str  # It tells the user why fusion ended the kernel where it did.
    table: Table = Table()
    lines: Lines = NO_LINES  # The user's lines that it comes from are known only to `profile`.

    def nests_with(self, role: NestRole) -> tuple[int, ...]:
        """Return the indices of the nests that have this role."""
        return _nests_with(self.kernel.form, len(self.nests), role)

    def loops_with(self, role: NestRole) -> list[Loop]:
        """Return the loops of all the nests that have this role, outermost first."""
        return [loop for index in self.nests_with(role) for loop in self.nests[index]]


@functools.cache
def _nests_with(form: Form, nest_count: int, role: NestRole) -> tuple[int, ...]:
    # A stage of a split matmul holds all of its independent loops in one nest, so roles are counted from the end.
    roles = list(NESTS[form].values())[-nest_count:]
    return tuple([index for index, nest_role in enumerate(roles) if nest_role is role])


def unit_loop(addresses: int) -> Loop:
    """Return a loop of length 1 for a kernel with this many addresses."""
    return Loop(1, (0,) * addresses)


def points(*nests: Iterable[Loop]) -> int:
    """Return the number of iterations of all these loops together."""
    return math.prod([loop.length for nest in nests for loop in nest])
