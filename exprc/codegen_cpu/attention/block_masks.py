"""This module decides the comparisons in an attention mask for a whole block of keys, from the block's two ends.

A causal or sliding-window mask compares indices, and most blocks lie wholly on one side of each comparison. Such a
block is skipped, or is scored without evaluating the comparisons for each key.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import BOOL, U64, Value, any_lane
from exprc.codegen_cpu.scope import Scope
from exprc.ir.graph.dtypes import INT64
from exprc.ir.kernel.kernel import Kernel

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


class Verdict(NamedTuple):
    """A Verdict is what `decide` finds out about one block, as values of the generated code."""

    is_uniform: Value  # Each comparison has one value for all of the block's keys and all of the queries.
    values: dict[int, Value]  # These are those values, by instruction. They mean nothing unless `is_uniform`.


def affine_comparisons(kernel: Kernel, root: int, moving: Container[int]) -> list[int]:
    """Return the orderings that `root` needs and whose two sides change by a fixed amount from key to key.

    `moving` holds the instructions that change with the key. Such an ordering flips at most once along the keys.
    """
    degrees: dict[int, int] = {}  # An integer that is constant along the keys has degree 0, and an affine one has 1.
    found = []
    for number in kernel.reached([root], lambda number: kernel.is_accumulated(number) or number not in moving):
        op, dtype, operands, _ = kernel.body[number]
        if number not in moving or op == "position":
            if dtype is INT64:
                degrees[number] = 1 if number in moving else 0
        elif operands and all(operand in degrees for operand in operands):
            of_operands = [degrees[operand] for operand in operands]
            if op in _ORDERINGS:
                found.append(number)
            elif op in ("add", "subtract"):
                degrees[number] = max(of_operands)
            elif op == "multiply" and sum(of_operands) <= 1:
                degrees[number] = sum(of_operands)
    return found


def decide(comparisons: list[int], ends: Sequence[Scope], moving: Container[int]) -> Verdict:
    """Emit a test of whether each comparison has one value in all lanes of both `ends`, and so everywhere between.

    The test also fails if an integer on the way needs more than 32 bits at an end, so that none can wrap between them.
    """
    kernel, mask = ends[0].writer.kernel, ends[0].mask
    values = {number: ends[0].get_vector(number).lane(0) for number in comparisons}
    fails = ends[0].writer.function.constant(BOOL, 0)
    for end in ends:
        for number in kernel.reached(comparisons, lambda number: number not in moving):
            value = end.get(number)
            if number in values:
                fails |= value.differs(values[number])
            else:
                fails |= (value + 2**31).bitcast(U64) >= 2**32
    return Verdict(~any_lane(fails if mask is None else fails & mask), values)
