"""Accumulation. Float sums add short blocks plainly and the blocks with compensation, so error does not grow."""

from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import Value, multiply_add
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type, spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.elementwise.op_table import identity


class Total(NamedTuple):
    """A running result, and for a float sum the rounding error that it has lost so far."""

    value: Value
    lost: Value


class Accumulator:
    """A fold or product instruction."""

    def __init__(self, writer: KernelWriter, number: int) -> None:
        instruction = writer.kernel.body[number]
        self.function = writer.function
        self.number = number
        self.op = "add" if instruction.op == "product" else instruction.detail
        self.type = register_type(instruction.dtype)
        self.compensated = self.op == "add" and self.type.kind == "f"
        self._identity = identity(self.op, instruction.dtype)
        term = writer.kernel.body[instruction.operands[0]]
        fuses = instruction.op == "reduce" and self.op == "add" and term.op == "multiply"
        self.operands = term.operands if fuses else instruction.operands

    def start(self, lanes: int) -> Value:
        return self.function.constant(self.type.vector(lanes), self._identity)

    def empty(self, lanes: int) -> Total:
        return Total(self.start(lanes), self.start(lanes))

    def combine(self, new: Value, old: Value) -> Value:
        return spell(self.op, [new, old])

    def step(self, block: Value, scope: Scope) -> Value:
        """`block` with the scope's point or vector folded in."""
        first, *second = (scope.wide(operand) for operand in self.operands)
        result = multiply_add(first, second[0], block) if second else self.combine(first, block)
        return result if scope.mask is None else scope.mask.select(result, block)

    def add_block(self, total: Total, block: Value) -> Total:
        if not self.compensated:
            return Total(self.combine(block, total.value), total.lost)
        return two_sum(total.value, block + total.lost)


def two_sum(a: Value, b: Value) -> Total:
    """Knuth's. Once the sum is infinite or NaN its error is NaN, which must not flow back in."""
    value = a + b
    added = value - a
    lost = (a - (value - added)) + (b - added)
    return Total(value, lost.is_nan().select(0, lost))


def across_lanes(op: str, vector: Value, lanes: int = 1) -> Value:
    """The vector's halves folded together until `lanes` are left."""
    while (half := vector.type.lanes // 2) >= lanes:
        if half == 1:
            return spell(op, [vector.lane(1), vector.lane(0)])
        vector = spell(op, [vector.shuffle(range(half, 2 * half)), vector.shuffle(range(half))])
    return vector
