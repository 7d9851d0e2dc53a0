"""This module moves a block's integer arithmetic to lanes of 32 bits, which convert to float32 in one instruction.

Bytes are widened as they are read, since x86 cannot shift them. NumPy's int64, which any `arange` brings in, is
narrowed, since it takes twice the registers and AVX2 cannot convert it. Both are done only where the bounds of the
values show that the result stays the same.

A kernel does not know its scalars, so `w & 15` has no bound. Where one is needed, the block *assumes* that such a
scalar is small, or a divisor a power of two. The kernel tests that before its loops, or else runs the plain block.
"""

from typing import NamedTuple

from exprc.codegen_cpu.matmul.unrolled.block import Block, Code, Group
from exprc.ir.graph.dtypes import INT32, UINT32, UINT64, DType
from exprc.ir.kernel.kernel import Instruction

SMALL = 1 << 12  # A value that is assumed to be small is from 0 to this.
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_WRAPPING = ("add", "subtract", "multiply")


class Assumption(NamedTuple):
    """An Assumption is that an instruction of the plain block is "small", or a "power of two"."""

    number: int
    kind: str


class Narrowed(NamedTuple):
    """This block may also have the ops "trailing_zeros", and "shift_down", whose count is less than the width."""

    block: Block
    assumptions: tuple[Assumption, ...]


def fixed_values(block: Block) -> set[int]:
    """Return the instructions that have the same value in every block."""
    fixed: set[int] = set()
    for number, (op, _, operands, detail) in enumerate(block.body):
        if not block.streams[detail[0]].moves if op == "read" else op != "look_up" and fixed.issuperset(operands):
            fixed.add(number)
    return fixed


def narrowed(block: Block) -> Narrowed:
    """Return the block with its integers in 32 bits. It makes assumptions only if some would stay slow without."""
    exact = _Narrower(block, may_assume=False)
    if exact.is_slow:
        assuming = _Narrower(block, may_assume=True)
        return Narrowed(assuming.result, tuple(assuming.assumptions))
    return Narrowed(exact.result, ())


def _within(bounds: tuple[int, int], dtype: DType) -> bool:
    return dtype.limits[0] <= bounds[0] and bounds[1] <= dtype.limits[1]


class _Narrower:
    """Each instruction is emitted as it is, and each integer also as its lowest 32 bits. Unused ones get no code."""

    def __init__(self, block: Block, may_assume: bool) -> None:
        self.body, self.may_assume, self.fixed = block.body, may_assume, fixed_values(block)
        self.code, self.is_slow = Code(), False
        self.assumptions: dict[Assumption, None] = {}
        self.bounds: dict[int, tuple[int, int]] = {}
        self.wraps: set[int] = set()  # The exact result of these instructions may lie outside their type.
        self.plain: dict[int, int] = {}
        self.low: dict[int, int] = {}
        for number, instruction in enumerate(block.body):
            instruction = self._decided(instruction)
            self.plain[number] = self._plain(number, instruction)
            if instruction.dtype.is_integer:
                exact = self._bounds(number, instruction)
                if exact is None or not _within(exact, instruction.dtype):
                    self.wraps.add(number)
                self.bounds[number] = instruction.dtype.limits if exact is None or number in self.wraps else exact
                self.low[number] = self._low(number, instruction)
        self.result = Block(tuple(self.code.body), block.streams, tuple(map(self._renumbered, block.groups)))

    def _renumbered(self, group: Group) -> Group:
        terms = tuple([(place, self.plain[number]) for place, number in group.terms])
        return Group(group.sum, terms, tuple([(op, self.plain[number]) for op, number in group.factors]))

    def _truth(self, number: int) -> bool | None:
        """Return a condition's value, if the bounds decide it."""
        op, _, operands, _ = self.body[number]
        if op == "less" and operands[0] in self.bounds:
            (least, greatest), (low, high) = (self.bounds[operand] for operand in operands)
            return True if greatest < low else False if least >= high else None
        if op in ("bitwise_and", "bitwise_xor"):
            first, second = map(self._truth, operands)
            if op == "bitwise_and" and False in (first, second):
                return False
            return None if first is None or second is None else first != second if op == "bitwise_xor" else True
        if op == "equal" and Assumption(operands[0], "power of two") in self.assumptions:
            return False if self.bounds[operands[1]] == (0, 0) else None
        return None

    def _decided(self, instruction: Instruction) -> Instruction:
        """Turn a choice that is decided into a conversion, which does nothing. Signs bring such choices in."""
        op, dtype, operands, _ = instruction
        holds = self._truth(operands[0]) if op == "where" else None
        return instruction if holds is None else Instruction("convert", dtype, (operands[1 if holds else 2],))

    def _plain(self, number: int, instruction: Instruction) -> int:
        op, dtype, operands, detail = instruction
        leaves_integers = op == "look_up" or (op == "convert" and dtype.kind == "f" and operands[0] in self.bounds)
        if leaves_integers and _within(self.bounds[operands[0]], INT32):
            return self.code.emit(op, dtype, [self.low[operands[0]]], detail)
        self.is_slow |= (leaves_integers or op == "quotient") and number not in self.fixed
        return self.code.emit(op, dtype, [self.plain[operand] for operand in operands], detail)

    def _assume(self, number: int, kind: str) -> None:
        """Assume something of an operand if it is fixed. A scalar of 8 or 16 bits has bounds enough without."""
        is_wanted = kind == "power of two" or max(map(abs, self.bounds[number])) >= 1 << 16
        if self.may_assume and number in self.fixed and is_wanted:
            self.assumptions[Assumption(number, kind)] = None
            self.bounds[number] = int(kind == "power of two"), min(SMALL, self.bounds[number][1])

    def _bounds(self, number: int, instruction: Instruction) -> tuple[int, int] | None:
        """Return bounds for the exact result of an instruction, if there are any."""
        op, _, operands, detail = instruction
        if op == "constant":
            return min(detail), max(detail)
        if op == "convert":
            return self.bounds.get(operands[0])
        if op not in (*_BITWISE, *_WRAPPING, "right_shift", "quotient", "where"):
            return None
        if number not in self.fixed and op not in ("right_shift", "where"):
            for operand in operands[op == "quotient" :]:
                self._assume(operand, "power of two" if op == "quotient" else "small")
        (a, b), (c, d) = (self.bounds[operand] for operand in operands[-2:])
        match op:
            case "add":
                return a + c, b + d
            case "subtract":
                return a - d, b - c
            case "multiply":
                return min(corners := (a * c, a * d, b * c, b * d)), max(corners)
            case "where":
                return min(a, c), max(b, d)
            case "bitwise_and" if a >= 0 or c >= 0:
                return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
            case "right_shift":
                return min(a, 0), max(b, 0)
            case "quotient":
                return (min(a, 0), max(b, 0)) if c > 0 else None
        span = 1 << max(b, d, ~a, ~c).bit_length()
        return -span if min(a, c) < 0 else 0, span - 1

    def _low(self, number: int, instruction: Instruction) -> int:
        """Emit the lowest 32 bits of an integer, from those of its operands where they decide them."""
        op, dtype, operands, _ = instruction
        emit, low = self.code.emit, self.low
        keeps_low_bits = dtype.size >= 4 or number not in self.wraps
        if number not in self.fixed:
            if op == "convert" and operands[0] in low and keeps_low_bits:
                return low[operands[0]]
            if op in _BITWISE or (op in _WRAPPING and keeps_low_bits):
                return emit(op, INT32, [low[operand] for operand in operands])
            if op == "where":
                return emit(op, INT32, [self.plain[operands[0]], low[operands[1]], low[operands[2]]])
            if op == "right_shift" and _within(self.bounds[operands[0]], INT32):
                return emit("shift_down", INT32, [low[operands[0]], self._count(operands[1], 31, INT32)])
            if op == "right_shift" and _within(self.bounds[operands[0]], UINT32):
                unsigned = emit("convert", UINT32, [low[operands[0]]])
                return emit("convert", INT32, [emit(op, UINT32, [unsigned, self._count(operands[1], 32, UINT32)])])
            is_shift = op == "quotient" and Assumption(operands[1], "power of two") in self.assumptions
            if is_shift and self.bounds[operands[0]][0] >= 0 and _within(self.bounds[operands[0]], INT32):
                return emit("shift_down", INT32, [low[operands[0]], emit("trailing_zeros", INT32, [low[operands[1]]])])
        return emit("convert", INT32, [self.plain[number]])

    def _count(self, number: int, most: int, dtype: DType) -> int:
        """Emit the count of a shift, cut off at `most`. A negative count shifts as far as a large one does."""
        emit, unsigned = self.code.emit, UINT64 if self.body[number].dtype.size == 8 else UINT32
        count = emit("convert", unsigned, [self.plain[number]])
        return emit("convert", dtype, [emit("minimum", unsigned, [count, self.code.constant(unsigned, most)])])
