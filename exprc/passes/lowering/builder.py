"""Builds a kernel's instructions: numbers its values, expands composite ops, and turns indices into addresses."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

from exprc.ir.graph.dtypes import BOOL, COMPLEX64, COMPLEX128, FLOAT32, INT64, DType
from exprc.ir.graph.elementwise.complex_parts import Pair, Real
from exprc.ir.graph.elementwise.complex_table import COMPLEX_RULES
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op import Term
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import ACCUMULATIONS, FUSED, Fault, Instruction
from exprc.passes.lowering.indices import Index, Place, linear


class Value(NamedTuple):
    """A Value is the result of the instruction with this number."""

    number: int
    dtype: DType


class KernelBuilder:
    """A KernelBuilder collects a kernel's instructions, and the addresses and sizes that its launch supplies.

    Equal instructions are emitted once. Equal addresses and sizes are not merged, because the kernel would then depend
    on which numbers happen to be equal.

    A complex value is a `pair` instruction. Whatever is done with it is done with its `parts`, so it never gets code.
    """

    def __init__(self) -> None:
        self.instructions: dict[Instruction, int] = {}  # in order, each with its number
        self.addresses: list[Index] = []
        self.sizes: list[int] = []
        self.pairs: list[int] = []  # `Kernel.pairs` explains these addresses.
        self._parts: dict[Term, tuple[Value, Value]] = {}
        self._indispensable: set[int] = set()  # These instructions depend on a check or on an accumulation.

    def emit(self, op: str, dtype: DType, operands: Iterable[int] = (), detail: Any = None) -> Value:
        """Emit one instruction as it is. `Instruction` lists the ops that are not in the op table."""
        instruction = Instruction(op, dtype, tuple(operands), detail)
        number = self.instructions.setdefault(instruction, len(self.instructions))
        if op == "require" or op in ACCUMULATIONS or not self._indispensable.isdisjoint(instruction.operands):
            self._indispensable.add(number)
        return Value(number, dtype)

    def __call__(self, op: str, *operands: Term | float) -> Value:
        """Emit an op of the op table, or its expansion. The operands must already have the dtypes that it takes."""
        without_condition = operands[1:] if op == "where" else operands
        dtype = next(x.dtype for x in without_condition if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.literal(x, dtype) for x in operands]
        if dtype.is_complex:
            return self._on_complex(op, values)
        expansion = OPS[op].expansion
        if expansion and isinstance(expanded := expansion(self, dtype, *values), Value):
            return expanded
        return self.emit(op, BOOL if op in COMPARISONS else dtype, [value.number for value in values])

    def _on_complex(self, op: str, values: list[Value]) -> Value:
        operands = [
            Pair(*[Real(self, y) for y in self.parts(x)]) if x.dtype.is_complex else Real(self, x) for x in values
        ]
        result = COMPLEX_RULES[op].formula(*operands)
        return self.pair(result.real.term, result.imag.term) if isinstance(result, Pair) else cast(Value, result.term)

    def literal(self, number: Any, dtype: DType) -> Value:
        if dtype.is_complex:
            return self.convert(self.literal(number, dtype.part), dtype)
        return self.emit("literal", dtype, (), repr(number))

    def multiply_add(self, a: Term, b: Term | float, addend: Term | float) -> Value:
        """Return `a * b + addend`, which is rounded once where the target has an FMA."""
        added = addend if isinstance(addend, Value) else self.literal(addend, a.dtype)
        return self.emit("add", a.dtype, (self("multiply", a, b).number, added.number), FUSED)

    def pair(self, real: Any, imag: Any) -> Value:
        """Return the complex value that has these parts."""
        value = self.emit("pair", COMPLEX64 if real.dtype is FLOAT32 else COMPLEX128, (real.number, imag.number))
        self._parts[value] = real, imag
        return value

    def dropping(self, kept: Any, dropped: Any) -> Value:
        """Return `kept`, but keep `dropped` alive if the kernel needs a check or an accumulation that it depends on."""
        value: Value = kept
        return self.after(value, [dropped]) if dropped.number in self._indispensable else value

    def parts(self, value: Value) -> tuple[Value, ...]:
        """Return the two parts of a complex value, or any other value by itself."""
        return self._parts.get(value, (value,))

    def on_each_part(self, function: Callable[[Value], Value], value: Value) -> Value:
        """Apply a function to a real value, or to both parts of a complex one."""
        return self.pair(*map(function, self.parts(value))) if value.dtype.is_complex else function(value)

    def convert(self, operand: Any, dtype: DType) -> Value:
        value: Value = operand
        if value.dtype is dtype:
            return value
        if not dtype.is_complex:
            return (
                self("not_equal", value, 0.0) if value.dtype.is_complex else self.emit("convert", dtype, [value.number])
            )
        real, imag, *_ = *self.parts(value), self.literal(0.0, dtype.part)
        return self.pair(self.convert(real, dtype.part), self.convert(imag, dtype.part))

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
        if value.dtype.is_complex:
            checks = list(others)
            return self.on_each_part(lambda part: self.after(part, checks), value)
        for other in others:
            value = self.emit("after", value.dtype, (value.number, other.number))
        return value

    def address(self, index: Index) -> tuple[int, int]:
        """Return the number of an address for the index's loops and offset, and that of a `combine` of its terms."""
        self.addresses.append(index)
        sizes = tuple([self._add_size(stride) for stride in index.terms.values()])
        return len(self.addresses) - 1, self.emit("combine", INT64, index.terms, sizes).number

    def part_addresses(self, element: Index, dtype: DType) -> tuple[list[int], int]:
        """Return what `address` does for an array's element, but with an address for each of the element's parts."""
        if not dtype.is_complex:
            address, displacement = self.address(element)
            return [address], displacement
        real, displacement = self.address(linear([(element, 2)]))
        self.addresses.append(linear([(element, 2)], offset=1))
        self.pairs.append(real)
        return [real, real + 1], displacement

    def value_of(self, index: Index) -> Value:
        """Return the index as an integer that instructions can work on."""
        address, displacement = self.address(index)
        position = self.emit("position", INT64, (), address)
        return self("add", position, Value(displacement, INT64)) if index.terms else position

    def _add_size(self, number: int) -> int:
        self.sizes.append(number)
        return len(self.sizes) - 1
