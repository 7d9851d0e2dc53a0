"""The records that Python and the native runtime share. Every field is a 64-bit word."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import I64, POINTER, Operand, Value


class Record:
    def __init__(self, fields: str, words: int = 0) -> None:
        """`words` pads the record."""
        self.fields = {name: number for number, name in enumerate(fields.split())}
        self.words = max(words, len(self.fields))

    def pack(self, **values: int) -> list[int]:
        return [values[name] for name in self.fields]

    def at(self, pointer: Value, number: Operand = 0) -> Fields:
        """One of an array of these records."""
        return Fields(self, pointer.offset(number * self.words, I64))

    def declare(self, module: Module, name: str, count: int = 1) -> None:
        module.declare(name, f"@{name} = global [{count * self.words} x i64] zeroinitializer, align 128")


class Fields:
    """A record in generated code."""

    def __init__(self, record: Record, start: Value) -> None:
        self.record = record
        self.start = start
        self.function: Function = start.function

    def address(self, name: str) -> Value:
        return self.start.offset(self.record.fields[name], I64)

    def pointer(self, name: str) -> Value:
        return self.function.load(POINTER, self.address(name))

    def __getitem__(self, name: str) -> Value:
        return self.function.load(I64, self.address(name))

    def __setitem__(self, name: str, value: Operand) -> None:
        word = value if isinstance(value, Value) else self.function.constant(I64, value)
        self.function.store(word, self.address(name))

    def part(self, name: str) -> Value:
        """The place that a field gives in words from this record's start."""
        return self.start.offset(self[name], I64)

    @contextmanager
    def each(self, record: Record, name: str, *carry: Variable) -> Iterator[tuple[Value, Fields]]:
        """The `{name}_count` records at the part `{name}s`, numbered."""
        table = self.part(f"{name}s")
        with self.function.for_range(0, self[f"{name}_count"], carry=carry) as number:
            yield number, record.at(table, number)


# A plan as the launcher reads it: this header, then the tables that it points to.
PLAN = Record(
    "argument_count arguments overlap_count overlaps constant_count constants result_count results step_count steps "
    "arena_class arena_capacity arena_bytes scratch_start counters kernel_count releases_gil interruptible times"
)
ARGUMENT = Record("kind descriptor rank dimensions written")  # dimensions: the lengths, then the strides in bytes
# The second argument's start minus the first's must lie in [least, greatest] exactly if `within` is set.
OVERLAP = Record("first second least greatest within")
RESULT = Record("descriptor rank dimensions size_class capacity bytes")
STEP = Record("code arguments tasks threads scratch_bytes")
COUNTERS = Record("launches blocks live_bytes peak_bytes total_blocks total_bytes")
# Python objects, starting with the type of each `ArgumentKind`, and functions of NumPy's C interface.
IMPORTS = Record("array_type float_type int_type none new_array set_base clock")

# The frame is the start of a call's arena: the fault, its own address, then arguments, constants and results.
ARENA_WORD = 1
FIRST_ARGUMENT_WORD = 2


class ArgumentKind(enum.IntEnum):
    ARRAY = 0
    FLOAT = 1
    INTEGER = 2
