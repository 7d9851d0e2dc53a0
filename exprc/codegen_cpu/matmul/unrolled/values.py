"""This module emits the instructions of a block, which `block.py` and `integers.py` define."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import BOOL, I64, U32, U64, Type, Value, any_lane, larger, multiply_add, smaller
from exprc.codegen_cpu.math import x86
from exprc.codegen_cpu.matmul.unrolled.block import Block
from exprc.codegen_cpu.matmul.unrolled.integers import SMALL, Assumption, fixed_values
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import convert, from_memory, memory_type, register_type, spell, to_memory
from exprc.codegen_cpu.writer import FAULT_WORD
from exprc.ir.kernel.kernel import Fault


class Prefetching(NamedTuple):
    """The first read of each cache line in a block asks for the line that lies so many bytes on in its stream."""

    distances: list[Value]
    level: int  # of the cache


class BlockValues:
    """This emits a block's values on demand, and once. `pointers` say where its streams start.

    A value that is the same in every lane stays a scalar.
    """

    def __init__(self, matrix: Scope, block: Block, lanes: int, pointers: list[Value]) -> None:
        self.matrix, self.function, self.block, self.lanes = matrix, matrix.writer.function, block, lanes
        self._pointers = pointers
        self._prefetching: Prefetching | None = None
        self._prefetched: set[tuple[int, int]] = set()  # Each is a stream, and a cache line from its start.
        self.values: dict[int, Value] = {}
        self._rows: dict[tuple[int, int, int], list[Value]] = {}  # These rows for look-ups are in registers.
        self._greatest_indices: dict[tuple[int, Type], Value] = {}  # These are by the length of their rows.

    def at(self, pointers: list[Value], prefetching: Prefetching) -> "BlockValues":
        """Return the values of another block, which start with those that have been emitted here."""
        inner = BlockValues(self.matrix, self.block, self.lanes, pointers)
        inner.values, inner._rows, inner._prefetching = dict(self.values), self._rows, prefetching
        return inner

    def hoist(self) -> None:
        """Emit whatever is the same in every block."""
        fixed = fixed_values(self.block)
        needed = self._missing(self.block.roots)
        for number in needed:
            op, dtype, _, detail = self.block.body[number]
            if number in fixed:
                self.get(number)
            elif op == "look_up" and detail not in self._rows:
                self._rows[detail] = self._row_in_registers(*detail) if dtype.size == 4 else []

    def holds(self, assumptions: Iterable[Assumption]) -> Value:
        """Return whether all of these hold, in every lane."""
        fails = self.function.constant(BOOL, 0)
        for number, kind in assumptions:
            value = self.get(number).to(I64).bitcast(U64)
            fails |= any_lane(value > SMALL)
            if kind == "power of two":
                fails |= any_lane(value.equals(0) | (value & (value - 1)).differs(0))
        return ~fails

    def check_indices(self) -> None:
        """Report a fault if a look-up has been outside its row."""
        function = self.function
        for (length, _), greatest in self._greatest_indices.items():
            with function.when(any_lane(greatest >= length), rare=True):
                fault = function.constant(I64, Fault.INDEX_OUT_OF_RANGE)
                function.store(fault, self.matrix.writer.frame.offset(FAULT_WORD, I64))

    def get(self, number: int) -> Value:
        for missing in self._missing([number]):
            self.values[missing] = self._evaluate(missing)
        return self.values[number]

    def _missing(self, roots: Iterable[int]) -> list[int]:
        found, stack = set(), list(roots)
        while stack:
            if (number := stack.pop()) not in found and number not in self.values:
                found.add(number)
                stack += self.block.body[number].operands
        return sorted(found)

    def _evaluate(self, number: int) -> Value:
        body, function = self.block.body, self.function
        op, dtype, numbers, detail = body[number]
        operands, type = [self.values[operand] for operand in numbers], register_type(dtype)
        match op:
            case "constant":
                return function.sequence(type, detail) if len(detail) > 1 else function.constant(type, detail[0])
            case "invariant":
                return self.matrix.get(detail)
            case "read":
                return self._read(*detail)
            case "look_up":
                return self._look_up(operands[0], detail)
            case "convert":
                return convert(operands[0], dtype)
            case "narrow":
                return from_memory(to_memory(operands[0], detail), detail)
            case "shift_down":
                return operands[0] >> operands[1]
            case "trailing_zeros":
                wide = operands[0].type
                return function.call(wide, f"llvm.cttz.{wide.suffix}", operands[0], function.constant(BOOL, 0))
            case "add" | "subtract" if dtype.kind == "f" and body[numbers[0]].op == "multiply":
                # A scale and a minimum then cost one instruction, and round once.
                a, b = (self.values[factor] for factor in body[numbers[0]].operands)
                return multiply_add(a, b, operands[1] if op == "add" else -operands[1])
        return spell(op, operands)

    def _read(self, stream: int, distances: Sequence[int]) -> Value:
        """Load the elements at these distances, and none before the first or after the last of them."""
        function, dtype = self.function, self.matrix.writer.kernel.buffers[self.block.streams[stream].buffer]
        element, least, span = memory_type(dtype), min(distances), max(distances) - min(distances) + 1
        start = self._pointers[stream]
        self._prefetch(stream, {distance * dtype.size // CACHE_LINE for distance in distances})
        if span <= 2 * self.lanes:
            stored = function.load(element.vector(span), start.offset(least, element))
            lanes = [distance - least for distance in distances]
            return from_memory(stored if lanes == list(range(span)) else stored.shuffle(lanes), dtype)
        stored = function.constant(element.vector(len(distances)), 0)
        for lane, distance in enumerate(distances):
            loaded = function.load(element, start.offset(distance, element))
            stored = function.emit(stored.type, f"insertelement {stored}, {loaded}, i32 {lane}")
        return from_memory(stored, dtype)

    def _prefetch(self, stream: int, lines: set[int]) -> None:
        for line in sorted(lines):
            if self._prefetching and (stream, line) not in self._prefetched:
                self._prefetched.add((stream, line))
                ahead = self._pointers[stream].offset(self._prefetching.distances[stream])
                self.function.prefetch(ahead.offset(line * CACHE_LINE), level=self._prefetching.level)

    def _row_start(self, buffer: int, address: int) -> Value:
        writer = self.matrix.writer
        return writer.buffer(buffer).offset(self.matrix.offsets[address], memory_type(writer.kernel.buffers[buffer]))

    def _row_in_registers(self, buffer: int, address: int, length: int) -> list[Value]:
        """Return the registers that hold a row of floats, or none if the target cannot index so many."""
        target, dtype = self.function.target, self.matrix.writer.kernel.buffers[buffer]
        lanes = target.vector_bytes // 4
        if dtype.is_integer or "avx2" not in target.host_features or not 1 < length <= 2 * lanes:
            return []
        row = from_memory(
            self.function.load(memory_type(dtype).vector(length), self._row_start(buffer, address)), dtype
        )
        starts = range(0, length, lanes)
        return [row.shuffle([min(start + lane, length - 1) for lane in range(lanes)]) for start in starts]

    def _look_up(self, index: Value, row: tuple[int, int, int]) -> Value:
        buffer, address, length = row
        index = index.bitcast(index.type.of_kind("u"))
        key = length, index.type
        self._greatest_indices[key] = larger(index, self._greatest_indices.get(key, index))
        registers = self._rows[row]
        if registers and index.type.lanes > 1:
            index = index.to(U32)
            if self.function.target.has_avx512 or len(registers) == 1:
                return x86.permuted(registers, index)
            low, high = (x86.permuted([register], index) for register in registers)
            return ((index << 28).bitcast(index.type.of_kind("i")) < 0).select(high, low)
        dtype = self.matrix.writer.kernel.buffers[buffer]
        element = memory_type(dtype)
        pointers = self._row_start(buffer, address).offset(smaller(index, length - 1), element)
        return from_memory(self.function.load(element.vector(index.type.lanes), pointers), dtype)
