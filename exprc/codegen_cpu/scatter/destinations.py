"""This module shares a scatter's table out among tasks, each of which reads all indices and keeps those of its part.

An element belongs to one part, and gets its stores in order. So the number of parts changes no bit of the result.
"""

from exprc.codegen_cpu.llvm.values import I32, Value
from exprc.codegen_cpu.writer import KernelWriter

# Runs of 2 ** this many elements stay in one part, so that threads seldom write to the same cache line.
_RUN_BITS = 8
_GOLDEN_RATIO = 0x9E37  # Its multiples, modulo 2 ** 16, spread any regular pattern of indices evenly.


def is_in_part(writer: KernelWriter, displacement: Value, part: Value) -> Value:
    """Return whether a store with this displacement belongs to that one of the argument "parts"."""
    mixed = ((displacement >> _RUN_BITS).to(I32) * _GOLDEN_RATIO) & 0xFFFF
    return ((mixed * writer.argument("parts").to(I32)) >> 16).equals(part.to(I32))
