"""A launch is a kernel together with the numbers that it runs on: its loops, offsets, sizes and buffers."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from exprc.ir.kernel.kernel import Kernel


class Buffer(NamedTuple):
    """Where an array is."""

    space: str  # "argument", "result", "temporary", a GPU's "scratch", or "nowhere" for an array without elements
    number: int  # among those of its space


class Loop(NamedTuple):
    length: int
    strides: tuple[int, ...]  # for each of the kernel's addresses, in elements


Nest: TypeAlias = tuple[Loop, ...]


class Launch(NamedTuple):
    kernel: Kernel
    nests: tuple[Nest, ...]  # as the kernel's form lists them
    offsets: tuple[int, ...]  # for each address
    sizes: tuple[int, ...]
    buffers: tuple[Buffer, ...]
    scalars: tuple[int, ...]  # numbers of arguments. Those past the last argument are the plan's constants
    reason: str  # why the kernel ends where it does


def unit_loop(addresses: int) -> Loop:
    return Loop(1, (0,) * addresses)


def points(*nests: Iterable[Loop]) -> int:
    return math.prod([loop.length for nest in nests for loop in nest])
