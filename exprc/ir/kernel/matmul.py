"""These functions find the operands and the loops of the matrix product in a launch of the matmul form."""

from typing import NamedTuple

from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop
from exprc.ir.kernel.loop_nests import merged, without


class Part(NamedTuple):
    """A part is an expression in a kernel that a schedule evaluates in a loop of its own, such as a matrix operand."""

    value: int  # This is the number of its last instruction.
    addresses: list[int]  # It reads these, not counting what it reads through an accumulation.


class MatmulParts(NamedTuple):
    """These are the addresses that the two operands and the epilogue of a matmul kernel use."""

    left: list[int]
    right: list[int]
    epilogue: list[int]


def parts_of(kernel: Kernel) -> MatmulParts:
    """Sort the addresses of a matmul kernel by the part that uses them."""
    return MatmulParts(*map(list, kernel.product_addresses))


def matrix_loops(launch: Launch) -> tuple[list[Loop], Loop, Loop, Loop]:
    """Return the batch loops, the rows, the columns and the depth.

    The rows are the longest independent loop along which the right operand stands still, and the columns likewise for
    the left. So a batch of matrices that all meet the same right operand can become one tall matrix.
    """
    *independent, (depth,) = launch.nests
    batch = merged(loop for nest in independent for loop in nest)
    parts = parts_of(launch.kernel)

    def take_longest(fixed_addresses: list[int]) -> Loop:
        candidates = [loop for loop in batch if not any(loop.strides[address] for address in fixed_addresses)]
        longest = max(candidates, key=lambda loop: loop.length, default=Loop(1, ()))
        batch[:] = without(batch, longest)
        return longest

    rows, columns = take_longest(parts.right), take_longest(parts.left)
    return batch, rows, columns, depth


def matrix_nests(launch: Launch) -> tuple[list[Loop], list[Loop], list[Loop], list[Loop]]:
    """Return the loops of the batch, the rows, the columns and the depth, each with the outermost first.

    The rows are all the independent loops along which the right operand stands still, and the columns likewise for the
    left. The depth keeps its order.
    """
    *independent, depth = launch.nests
    parts = parts_of(launch.kernel)
    batch, rows, columns = [], [], []
    for loop in merged(loop for nest in independent for loop in nest):
        if not any(loop.strides[address] for address in parts.right):
            rows.append(loop)
        elif not any(loop.strides[address] for address in parts.left):
            columns.append(loop)
        else:
            batch.append(loop)
    return batch, rows, columns, list(depth)
