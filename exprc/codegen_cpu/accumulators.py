"""This module emits the arithmetic of reductions.

A float sum adds the terms of a short block plainly, and then adds the block to its total with compensation. So its
error does not grow with the number of terms.
"""

from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import Value, multiply_add
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type, spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.elementwise.op_table import identity


class Total(NamedTuple):
    """A Total is a running result and, for a float sum, the rounding error that the result has lost so far."""

    value: Value
    error: Value


class Accumulator:
    """An Accumulator emits the steps of one `reduce` or `product` instruction. Its caller holds the running values."""

    def __init__(self, writer: KernelWriter, number: int) -> None:
        instruction = writer.kernel.body[number]
        self.function = writer.function
        self.number = number
        self.op = "add" if instruction.op == "product" else instruction.detail
        self.type = register_type(instruction.dtype)
        self.compensated = self.op == "add" and self.type.kind == "f"
        self._identity = identity(self.op, instruction.dtype)
        term = writer.kernel.body[instruction.operands[0]]
        sums_products = instruction.op == "reduce" and self.op == "add" and term.op == "multiply"
        # There is one operand, the term, or else two factors, which are multiplied and added in one instruction.
        self.operands = term.operands if sums_products else instruction.operands

    def start(self, lanes: int) -> Value:
        """Return a block that holds no terms yet, which is the op's identity in each lane."""
        return self.function.constant(self.type.vector(lanes), self._identity)

    def empty(self, lanes: int) -> Total:
        """Return a total that holds no blocks yet."""
        return Total(self.start(lanes), self.start(lanes))

    def combine(self, new: Value, old: Value) -> Value:
        return spell(self.op, [new, old])

    def step(self, block: Value, scope: Scope) -> Value:
        """Return `block` combined with the term at the scope's point or vector. Inactive lanes keep their value."""
        first, *second = (scope.get_vector(operand) for operand in self.operands)
        result = multiply_add(first, second[0], block) if second else self.combine(first, block)
        return result if scope.mask is None else scope.mask.select(result, block)

    def add_block(self, total: Total, block: Value) -> Total:
        """Return `total` combined with a finished block."""
        if not self.compensated:
            return Total(self.combine(block, total.value), total.error)
        return two_sum(total.value, block + total.error)


def two_sum(a: Value, b: Value) -> Total:
    """Return the rounded sum and its exact error, by Knuth's TwoSum.

    Once the sum is infinite or NaN its error is NaN. That must not flow back into the sum, so it becomes 0.
    """
    value = a + b
    added = value - a
    error = (a - (value - added)) + (b - added)
    return Total(value, error.is_nan().select(0, error))


def reduce_lanes(op: str, vector: Value, lanes: int = 1) -> Value:
    """Combine the two halves of a vector with `op`, again and again, until only `lanes` lanes are left."""
    while (half := vector.type.lanes // 2) >= lanes:
        if half == 1:
            return spell(op, [vector.lane(1), vector.lane(0)])
        vector = spell(op, [vector.shuffle(range(half, 2 * half)), vector.shuffle(range(half))])
    return vector
