"""This module sizes the register tile, which is the part of a matrix product whose sums stay in vector registers.

The matmul and attention forms both multiply one register tile at a time.
"""

from typing import NamedTuple

from exprc.codegen_cpu.targets import Target


class Tile(NamedTuple):
    """A Tile has `rows` rows of `vectors` registers, each of which holds `lanes` sums."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def register_tile(target: Target, element_bytes: int, vectors: int | None = None) -> Tile:
    """Return a tile that leaves registers for a row of the right operand and a broadcast element of the left.

    Without `vectors` it is the widest. A narrower one has more rows, up to what the general registers can point at.
    """
    widest = 4 if target.registers == 32 else 2
    vectors = vectors or widest
    return Tile(6 if vectors == widest else 8, vectors, target.vector_bytes // element_bytes)
