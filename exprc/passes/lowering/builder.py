"""Builds a kernel's instructions: numbers its values, expands composite ops, and turns indices into addresses."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op import Term
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Fault, Instruction
from exprc.passes.lowering.indices import Index, Place


class Value(NamedTuple):
    """A Value is the result of the instruction with this number."""

    number: int
    dtype: DType


class KernelBuilder:
    """A KernelBuilder collects a kernel's instructions, and the addresses and sizes that its launch supplies.

    Equal instructions are emitted once. Equal addresses and sizes are not merged, because the kernel would then depend
    on which numbers happen to be equal.
    """

    def __init__(self) -> None:
        self.instructions: dict[Instruction, int] = {}  # in order, each with its number
        self.addresses: list[Index] = []
        self.sizes: list[int] = []

    def emit(self, op: str, dtype: DType, operands: Iterable[int] = (), detail: Any = None) -> Value:
        """Emit one instruction as it is. `Instruction` lists the ops that are not in the op table."""
        instruction = Instruction(op, dtype, tuple(operands), detail)
        return Value(self.instructions.setdefault(instruction, len(self.instructions)), dtype)

    def __call__(self, op: str, *operands: Term | float) -> Value:
        """Emit an op of the op table, or its expansion. The operands must already have the dtypes that it takes."""
        without_condition = operands[1:] if op == "where" else operands
        dtype = next(x.dtype for x in without_condition if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.emit("literal", dtype, (), repr(x)) for x in operands]
        expansion = OPS[op].expansion
        if expansion and isinstance(expanded := expansion(self, dtype, *values), Value):
            return expanded
        return self.emit(op, BOOL if op in COMPARISONS else dtype, [value.number for value in values])

    def convert(self, operand: Any, dtype: DType) -> Value:
        value: Value = operand
        return value if value.dtype is dtype else self.emit("convert", dtype, [value.number])

    def size(self, number: int) -> Value:
        """Return an integer that comes with the launch, so that the kernel does not depend on it."""
        return self.emit("size", INT64, (), self._add_size(number))

    def all(self, conditions: Iterable[int]) -> int:
        """Return the number of an instruction that tells whether all these hold."""
        return self.emit("all", BOOL, conditions).number

    def require(self, condition: Value, fault: Fault, place: Place) -> Value:
        """Return the condition, and report the fault if it fails anywhere that `place` is meaningful."""
        is_meaningful = self.all(dict.fromkeys([each for index in place for each in index.conditions]))
        return self.emit("require", condition.dtype, (condition.number, is_meaningful), int(fault))

    def after(self, value: Value, others: Iterable[Value]) -> Value:
        """Return the value, such that the others are evaluated wherever it is. That keeps a `require` alive."""
        for other in others:
            value = self.emit("after", value.dtype, (value.number, other.number))
        return value

    def address(self, index: Index) -> tuple[int, int]:
        """Return the number of an address for the index's loops and offset, and that of a `combine` of its terms."""
        self.addresses.append(index)
        sizes = tuple([self._add_size(stride) for stride in index.terms.values()])
        return len(self.addresses) - 1, self.emit("combine", INT64, index.terms, sizes).number

    def value_of(self, index: Index) -> Value:
        """Return the index as an integer that instructions can work on."""
        address, displacement = self.address(index)
        position = self.emit("position", INT64, (), address)
        return self("add", position, Value(displacement, INT64)) if index.terms else position

    def _add_size(self, number: int) -> int:
        self.sizes.append(number)
        return len(self.sizes) - 1
