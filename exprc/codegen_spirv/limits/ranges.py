"""This module bounds the addresses and integers of a launch, so that shaders can do most arithmetic in 32 bits."""

import math

from exprc.ir.graph.dtypes import INT64
from exprc.ir.kernel.kernel import literal_value
from exprc.ir.kernel.launch import Launch


def extent(launch: Launch, address: int) -> tuple[int, int]:
    """Return the least and the greatest value of an address."""
    moves = [strides[address] * max(length - 1, 0) for nest in launch.nests for length, strides in nest]
    offset = launch.offsets[address]
    return offset + sum(min(move, 0) for move in moves), offset + sum(max(move, 0) for move in moves)


def int32_values(launch: Launch) -> tuple[int, ...]:
    """Return the int64 instructions that cannot leave 32 bits in this launch. Most index arithmetic is among them."""
    bounds: dict[int, int] = {}  # No value of the instruction has a greater magnitude than this.
    for number in launch.kernel.live:
        op, dtype, operands, detail = launch.kernel.body[number]
        if dtype is not INT64:
            continue
        values = operands[1:] if op == "where" else operands
        operand_bounds = [bounds.get(value, math.inf) for value in values]
        bound = math.inf
        match op:
            case "position":
                bound = max(map(abs, extent(launch, detail)))
            case "size":
                bound = abs(launch.sizes[detail])
            case "literal":
                bound = abs(literal_value(detail))
            case "combine" if math.inf not in operand_bounds:
                terms = zip(operand_bounds, detail, strict=True)
                bound = sum(max(operand_bound, 1) * abs(launch.sizes[size]) for operand_bound, size in terms)
            case "add" | "subtract" | "negative":
                bound = sum(operand_bounds)
            case "quotient" | "where" | "maximum" | "minimum":
                bound = max(operand_bounds)
        if bound < 2**31:
            bounds[number] = int(bound)
    return tuple(bounds)
