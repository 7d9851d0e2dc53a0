"""Finds the matrices in a launch of the contract form."""

from typing import NamedTuple

from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop
from exprc.ir.kernel.loop_nests import merged, without


class Part(NamedTuple):
    """An instruction, and the addresses that it reads without going through a product."""

    value: int
    addresses: list[int]


class Parts(NamedTuple):
    """The addresses that each part of a contraction uses."""

    left: list[int]
    right: list[int]
    epilogue: list[int]


def parts_of(kernel: Kernel) -> Parts:
    product = kernel.product
    left, right = (kernel.addresses_of(kernel.reached([operand])) for operand in kernel.body[product].operands)
    return Parts(left, right, kernel.addresses_of(kernel.epilogue, kernel.stores))


def matrix_loops(launch: Launch) -> tuple[list[Loop], Loop, Loop, Loop]:
    """The batch loops, the rows, the columns and the depth."""
    *outer, (depth,) = launch.nests
    batch, parts = merged(loop for nest in outer for loop in nest), parts_of(launch.kernel)

    def take_longest(unmoved: list[int]) -> Loop:
        """A batch loop along which one operand stands still is as good as the other operand's own axis."""
        free = [loop for loop in batch if not any(loop.strides[address] for address in unmoved)]
        longest = max(free, key=lambda loop: loop.length, default=Loop(1, ()))
        batch[:] = without(batch, longest)
        return longest

    rows, columns = take_longest(parts.right), take_longest(parts.left)
    return batch, rows, columns, depth
