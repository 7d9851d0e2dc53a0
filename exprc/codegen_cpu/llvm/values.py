"""This module defines typed LLVM values, on which Python's operators append instructions to a function.

A Python number takes the other operand's type, and a scalar that meets a vector is splat. No instruction carries a
fast-math or no-wrap flag.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from exprc.errors import InternalError
from exprc.support.caches import cached_property

if TYPE_CHECKING:
    from exprc.codegen_cpu.llvm.builder import Function


@dataclass(frozen=True)
class Type:
    """A Type is a scalar or vector type. Unlike LLVM's own, it knows whether an integer is signed."""

    kind: str  # It is "i" for signed, "u" for unsigned, "f" for a float, "b" for a condition or "p" for a pointer.
    bits: int  # This is the width of one element.
    lanes: int = 1  # A type with one lane is a scalar.

    @cached_property
    def text(self) -> str:
        match self.kind:
            case "f":
                element = {16: "half", 32: "float", 64: "double"}[self.bits]
            case "p":
                element = "ptr"
            case _:
                element = f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    @cached_property
    def suffix(self) -> str:
        """This is how the name of an overloaded intrinsic spells the type."""
        element = {"f": f"f{self.bits}", "p": "p0"}.get(self.kind, f"i{self.bits}")
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    def vector(self, lanes: int) -> Type:
        return _type(self.kind, self.bits, lanes)

    def of_kind(self, kind: str) -> Type:
        return _type(kind, self.bits, self.lanes)

    def literal(self, number: float) -> str:
        """Return the IR text of a constant with this number in every lane. An integer wraps to the type's width."""
        if self.lanes > 1:
            scalar = self.vector(1)
            return f"splat ({scalar.text} {scalar.literal(number)})"
        match self.kind:
            case "f":  # LLVM spells every float as the bits of the equal double.
                rounded = struct.unpack("f", struct.pack("f", number))[0] if self.bits == 32 else number
                return "0x" + struct.pack(">d", rounded).hex()
            case "b":
                return "true" if number else "false"
            case "p":
                return f"inttoptr (i64 {number} to ptr)" if number else "null"
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


_type = functools.cache(Type)

BOOL, POINTER = Type("b", 1), Type("p", 64)
I32, I64 = Type("i", 32), Type("i", 64)
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))

# An Operand is a generated value, or a Python number that becomes a constant of the type that it meets.
Operand: TypeAlias = "Value | float"


class Value:
    """A Value is a constant, a parameter or an instruction's result. Its `str` is how an instruction names it.

    Python's `==` and `!=` keep their usual meaning, so generated comparisons are written `equals` and `differs`.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function = function
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    def __bool__(self) -> bool:
        raise InternalError("value-as-bool", "a generated value has no truth while it is being generated.")

    def like(self, number: float) -> Value:
        """Return a constant of this value's type."""
        return self.function.constant(self.type, number)

    def splat(self, lanes: int) -> Value:
        """Return a vector with this scalar in every lane. A value that has so many lanes is returned as it is."""
        if self.type.lanes == lanes:
            return self
        wide = self.type.vector(lanes)
        first = self.function.emit(wide, f"insertelement {wide.text} poison, {self}, i32 0")
        return self.function.emit(wide, f"shufflevector {first}, {wide.text} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, index: int) -> Value:
        if self.type.lanes == 1:
            return self
        return self.function.emit(self.type.vector(1), f"extractelement {self}, i32 {index}")

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Return the chosen lanes, numbered through this vector and then through `other`."""
        second = other if other is not None else f"{self.type.text} poison"
        mask = self.function.sequence(I32, indices)
        return self.function.emit(self.type.vector(len(indices)), f"shufflevector {self}, {second}, {mask}")

    def bitcast(self, type: Type) -> Value:
        """Return the same bits as another type. A `type` whose elements are as wide as ours takes our lane count."""
        if type.bits == self.type.bits:
            type = type.vector(self.type.lanes)
        if type.text == self.type.text:
            return Value(self.function, type, self.name)
        return self.function.emit(type, f"bitcast {self} to {type.text}")

    def to(self, element: Type) -> Value:
        """Convert each lane as C does. A float outside the integer's range gives poison."""
        source, result = self.type, element.vector(self.type.lanes)
        if source.text == result.text:
            return Value(self.function, result, self.name)
        widens = result.bits > source.bits
        if "p" in (source.kind, result.kind):
            opcode = "ptrtoint" if source.kind == "p" else "inttoptr"
        elif source.kind == result.kind == "f":
            opcode = "fpext" if widens else "fptrunc"
        elif source.kind == "f":
            opcode = "fptosi" if result.kind == "i" else "fptoui"
        elif result.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = ("sext" if source.kind == "i" else "zext") if widens else "trunc"
        return self.function.emit(result, f"{opcode} {self} to {result.text}")

    def offset(self, count: Operand, element: Type = U8) -> Value:
        """Return this pointer moved by `count` elements, bytes by default. A vector count gives a pointer a lane."""
        index = count if isinstance(count, Value) else self.function.constant(I64, count)
        result = POINTER.vector(max(self.type.lanes, index.type.lanes))
        return self.function.emit(result, f"getelementptr {element.text}, {self}, {index}")

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Return `if_true` in the lanes where this condition holds, and `if_false` in the others."""
        first, second = unify(if_true, if_false)
        lanes = max(self.type.lanes, first.type.lanes)
        first, second = first.splat(lanes), second.splat(lanes)
        return self.function.emit(first.type, f"select {self}, {first}, {second}")

    def equals(self, other: Operand) -> Value:
        return _compare("oeq", "eq", "eq", self, other)

    def differs(self, other: Operand) -> Value:
        """Emit `!=`, which is the one comparison that is true for NaN."""
        return _compare("une", "ne", "ne", self, other)

    def is_nan(self) -> Value:
        return _compare("uno", "ne", "ne", self, self)

    def __lt__(self, other: Operand) -> Value:
        return _compare("olt", "slt", "ult", self, other)

    def __le__(self, other: Operand) -> Value:
        return _compare("ole", "sle", "ule", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _compare("ogt", "sgt", "ugt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return _compare("oge", "sge", "uge", self, other)

    def __add__(self, other: Operand) -> Value:
        return _binary("fadd", "add", "add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _binary("fsub", "sub", "sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return _binary("fmul", "mul", "mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """Divide as C does: integers round toward zero, and must not be divided by zero."""
        return _binary("fdiv", "sdiv", "udiv", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Value:
        """Take the remainder of integers as C does, with the sign of the dividend."""
        return _binary("", "srem", "urem", self, other)

    def __and__(self, other: Operand) -> Value:
        return _binary("", "and", "and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _binary("", "or", "or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _binary("", "xor", "xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return _binary("", "shl", "shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return _binary("", "ashr", "lshr", self, other)

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __radd__ = __add__
    __rmul__ = __mul__


def unify(*operands: Operand) -> list[Value]:
    """Return the operands with one lane count. Python numbers take the type of the value with the most lanes."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda value: value.type.lanes)
    return [x.splat(widest.type.lanes) if isinstance(x, Value) else widest.like(x) for x in operands]


def intrinsic(name: str, *operands: Operand) -> Value:
    """Call an LLVM intrinsic whose operands and result all have one type, such as `sqrt`, `fabs` or `floor`."""
    values = unify(*operands)
    result = values[0].type
    return values[0].function.call(result, f"llvm.{name}.{result.suffix}", *values)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """Return `a*b + c`, which for floats is rounded once where the target has FMA and twice elsewhere."""
    x, y, z = unify(a, b, c)
    return intrinsic("fma", x, y, z) if x.type.kind == "f" and x.function.target.has_fma else x * y + z


def smaller(a: Operand, b: Operand) -> Value:
    """Return `a if a < b else b`, which is `b` when either is NaN. This is one instruction on x86."""
    x, y = unify(a, b)
    return (x < y).select(x, y)


def larger(a: Operand, b: Operand) -> Value:
    """Return `a if a > b else b`, which is `b` when either is NaN. This is one instruction on x86."""
    x, y = unify(a, b)
    return (x > y).select(x, y)


def any_lane(condition: Value) -> Value:
    """Return a scalar that says whether the condition holds in any lane."""
    lanes = condition.type.lanes
    return condition if lanes == 1 else condition.bitcast(Type("u", lanes)).differs(0)


def transposed(square: list[Value]) -> list[Value]:
    """Transpose a square of vectors. Each round swaps off-diagonal blocks of half the size of the last round's."""
    size = len(square)
    step = size // 2
    while step:
        low = [lane + size - step if lane & step else lane for lane in range(size)]
        high = [lane + size if lane & step else lane + step for lane in range(size)]
        square = [
            square[row - step].shuffle(high, square[row])
            if row & step
            else square[row].shuffle(low, square[row + step])
            for row in range(size)
        ]
        step //= 2
    return square


def _binary(floating: str, signed: str, unsigned: str, a: Value, b: Operand) -> Value:
    x, y = unify(a, b)
    opcode = {"f": floating, "i": signed}.get(x.type.kind, unsigned)
    return x.function.emit(x.type, f"{opcode} {x}, {y.name}")


def _compare(floating: str, signed: str, unsigned: str, a: Value, b: Operand) -> Value:
    x, y = unify(a, b)
    opcode = {"f": f"fcmp {floating}", "i": f"icmp {signed}"}.get(x.type.kind, f"icmp {unsigned}")
    return x.function.emit(BOOL.vector(x.type.lanes), f"{opcode} {x}, {y.name}")
