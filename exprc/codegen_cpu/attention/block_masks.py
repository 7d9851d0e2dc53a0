"""Decides a comparison of indices for a whole block of keys, from its two ends. Most of a mask's lie on one side."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import BOOL, U64, Value, any_lane
from exprc.codegen_cpu.scope import Scope
from exprc.ir.graph.dtypes import INT64
from exprc.ir.kernel.kernel import Kernel

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


class Verdict(NamedTuple):
    holds: Value  # whether every comparison is the same all over the block
    values: dict[int, Value]


def affine_comparisons(kernel: Kernel, root: int, moving: Container[int]) -> list[int]:
    """Those that `root` needs whose sides change by a fixed amount from key to key. Values not `moving` do not."""
    degrees: dict[int, int] = {}
    found = []
    for number in kernel.reached([root], lambda number: kernel.is_accumulated(number) or number not in moving):
        op, dtype, operands, _ = kernel.body[number]
        if number not in moving or op == "position":
            degrees |= {number: int(number in moving)} if dtype is INT64 else {}
        elif operands and all(operand in degrees for operand in operands):
            degree = (sum if op == "multiply" else max)([degrees[operand] for operand in operands])
            found += [number] * (op in _ORDERINGS)
            degrees |= {number: degree} if op in ("add", "subtract", "multiply") and degree <= 1 else {}
    return found


def decide(comparisons: list[int], ends: Sequence[Scope], moving: Container[int]) -> Verdict:
    """Only where no integer on the way leaves 32 bits at an end, so that none can wrap between them."""
    kernel, mask = ends[0].writer.kernel, ends[0].mask
    values = {number: ends[0].wide(number).lane(0) for number in comparisons}
    fails = ends[0].writer.function.constant(BOOL, 0)
    for end in ends:
        for number in kernel.reached(comparisons, lambda number: number not in moving):
            value = end.get(number)
            fails |= value.differs(values[number]) if number in values else (value + 2**31).bitcast(U64) >= 2**32
    return Verdict(~any_lane(fails if mask is None else fails & mask), values)
