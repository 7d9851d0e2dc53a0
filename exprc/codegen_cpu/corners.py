"""Decides a comparison of indices for a whole rectangle, from its corners. Most blocks of a mask lie on one side."""

from collections.abc import Sequence
from typing import NamedTuple

from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.values import BOOL, U64, Value
from exprc.ir.dtypes import INT64
from exprc.ir.kernel import Kernel

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


class Verdict(NamedTuple):
    holds: Value  # whether every comparison is the same all over the rectangle
    values: dict[int, Value]


def affine_comparisons(kernel: Kernel, root: int) -> list[int]:
    """Those that `root` needs whose sides are sums of multiples of positions."""
    degrees: dict[int, int] = {}
    found = []
    for number in kernel.reached([root], kernel.is_accumulated):
        op, dtype, operands, _ = kernel.body[number]
        if not all(operand in degrees for operand in operands):
            continue
        degree = (sum if op == "multiply" else max)([int(op == "position"), *map(degrees.__getitem__, operands)])
        if op in _ORDERINGS and degree:
            found.append(number)
        elif (
            dtype is INT64
            and degree <= 1
            and op in ("position", "size", "scalar", "literal", "add", "subtract", "multiply")
        ):
            degrees[number] = degree
    return found


def decide(comparisons: list[int], corners: Sequence[Scope]) -> Verdict:
    """Only where no integer on the way leaves 32 bits at a corner, so that none can wrap between them."""
    kernel, values = corners[0].writer.kernel, {number: corners[0].get(number) for number in comparisons}
    holds = corners[0].writer.function.constant(BOOL, 1)
    for corner in corners:
        for number in kernel.reached(comparisons):
            value = corner.get(number)
            holds &= value.equals(values[number]) if number in values else (value + 2**31).bitcast(U64) < 2**32
    return Verdict(holds, values)
