"""This module lays out the records that Python and the native runtime share. Every field is a 64-bit word."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import I64, POINTER, Operand, Value


class Record:
    """A Record is the layout of a C struct of words. Python packs such structs, and generated code reads them."""

    def __init__(self, fields: str, words: int = 0) -> None:
        """`fields` has the names in order, with spaces between them. The record is padded to at least `words`."""
        self.fields = {name: number for number, name in enumerate(fields.split())}
        self.words = max(words, len(self.fields))

    def pack(self, **values: int) -> list[int]:
        """Return the words of one record, in the order of its fields."""
        return [values[name] for name in self.fields]

    def at(self, pointer: Value, number: Operand = 0) -> Fields:
        """Return the fields of record `number`, in the array of these records that starts at `pointer`."""
        return Fields(self, pointer.offset(number * self.words, I64))

    def declare(self, module: Module, name: str, count: int = 1) -> None:
        """Add a global array of `count` of these records to the module, filled with zeros."""
        module.declare(name, f"@{name} = global [{count * self.words} x i64] zeroinitializer, align 128")


class Fields:
    """Fields is one record in generated code. Reading `fields[name]` emits a load, and assigning it emits a store."""

    def __init__(self, record: Record, start: Value) -> None:
        self.record = record
        self.start = start
        self.function: Function = start.function

    def address(self, name: str) -> Value:
        """Return the address of a field."""
        return self.start.offset(self.record.fields[name], I64)

    def pointer(self, name: str) -> Value:
        """Load a field that holds a pointer."""
        return self.function.load(POINTER, self.address(name))

    def __getitem__(self, name: str) -> Value:
        return self.function.load(I64, self.address(name))

    def __setitem__(self, name: str, value: Operand) -> None:
        word = value if isinstance(value, Value) else self.function.constant(I64, value)
        self.function.store(word, self.address(name))

    def table_at(self, name: str) -> Value:
        """Return the address that a field gives as a number of words from this record's start."""
        return self.start.offset(self[name], I64)

    @contextmanager
    def each(self, record: Record, name: str, *carry: Variable) -> Iterator[tuple[Value, Fields]]:
        """Emit a loop over a table of records, and yield each one's number and fields.

        The field `{name}s` gives the table's place, and `{name}_count` its length.
        """
        table = self.table_at(f"{name}s")
        with self.function.for_range(0, self[f"{name}_count"], carry=carry) as number:
            yield number, record.at(table, number)


# The launcher reads a plan as this header, followed by the tables that it points to. A table's place is counted in
# words from the header's start. The arena is the one block of memory that a call works in, and `scratch_start` is in
# bytes from its start. `counters` is a NumPy array of `COUNTERS`.
PLAN = Record(
    "argument_count arguments overlap_count overlaps constant_count constants result_count results step_count steps "
    "arena_class arena_capacity arena_bytes scratch_start counters kernel_count releases_gil interruptible "
    "has_instructions span_count spans written_spans"
)
# This is what an argument must be like. `descriptor` is the address of its NumPy dtype, and `dimensions` is the place
# of its lengths, which are followed by its strides in bytes.
ARGUMENT = Record("kind descriptor rank dimensions written")
# The second argument's start minus the first's must lie in [least, greatest] if `within` is set, and outside if not.
OVERLAP = Record("first second least greatest within")
# An argument's bytes lie from `low` to `high`, counted from its start. The first `written_spans` must meet no other.
SPAN = Record("argument low high")
# This describes a new array that a call returns. Its last three fields are the arguments of the pool's `acquire`.
RESULT = Record("descriptor rank dimensions size_class capacity bytes")
# A step is one phase of one launch. `code` is the kernel's address, and `arguments` the place of its launch arguments.
STEP = Record("code arguments tasks threads scratch_bytes")
# A program has these among its steps. No kernel's address is as low as an opcode. `control_flow.py` defines those.
INSTRUCTION = Record("opcode word operand target unused")
# These are one engine's statistics, which the launcher and the memory pool keep up to date.
COUNTERS = Record("launches blocks live_bytes peak_bytes total_blocks total_bytes")
# Python fills these in when it loads the runtime. First come the type of each `ArgumentKind` and None, and then
# two functions of NumPy's C interface.
IMPORTS = Record("array_type float_type int_type none new_array set_base")

# The frame is the start of a call's arena. It holds the fault, then its own address, and then a word for each
# argument, constant and result.
ARENA_WORD = 1
FIRST_ARGUMENT_WORD = 2


class ArgumentKind(enum.IntEnum):
    """An ArgumentKind says whether an argument must be a NumPy array, a Python float or a Python int."""

    ARRAY = 0
    FLOAT = 1
    INTEGER = 2
