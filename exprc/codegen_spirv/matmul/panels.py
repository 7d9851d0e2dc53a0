"""This module fills two panels in shared memory, and multiplies them in each invocation's registers.

A *panel* holds one block of an operand, and is called "row" or "column" after the side of the tile that it feeds. An
invocation holds `side` × `side` sums. Its lines lie a whole grid of invocations apart in the tile, so that stores
coalesce, and they lie in fours in a panel, so that it reads them as vectors.
"""

import itertools

from exprc.codegen_spirv.glsl.spelling import glsl_type
from exprc.codegen_spirv.glsl.writer import Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.matmul.tiling import each_element
from exprc.codegen_spirv.variant import LANES
from exprc.ir.kernel.matmul import Part

# A workgroup's invocations form a grid of this size over the tile, in which each is at `own_row` and `own_column`.
ACROSS = 16
DOWN = GROUP_SIZE // ACROSS
BLOCK = 16  # With blocks of this depth, the largest tile's two panels fit the 16 KiB that every device has.

_INVOCATIONS = {"row": DOWN, "column": ACROSS}


def _pitch(panel: str, side: int) -> int:
    """Return a panel's stride along the depth. Padding puts such writes in different banks, and keeps reads aligned."""
    return _INVOCATIONS[panel] * side + LANES


def declare_sums(writer: ShaderWriter, vector: str, side: int) -> None:
    """Declare an invocation's sums as zeroed variables `sum<row>_<number>`, of the GLSL type `vector`."""
    for row in range(side):
        variables = ", ".join(f"sum{row}_{number} = {vector}(0)" for number in range(side // LANES))
        writer.line(f"{vector} {variables};")


def fill(
    writer: ShaderWriter, panel: str, side: int, matrix: Addresses, operand: Part, lines: str = "", depth: str = "depth"
) -> None:
    """Evaluate a block of the operand into a panel.

    `lines` and `depth` are the names of the operand's loops. The first is by default the name of the panel.
    """
    invocations, scalar = _INVOCATIONS[panel], glsl_type(writer.kernel.body[operand.value].dtype)
    writer.declare(f"shared {scalar} {panel}_panel[{BLOCK * _pitch(panel, side)}];")
    with each_element(writer, lines or panel, invocations * side, BLOCK, matrix, operand, depth):
        band = LANES * invocations  # This many lines hold one vector for each invocation.
        slot = f"line / {band}u * {band}u + line % {invocations}u * {LANES}u + line / {invocations}u % {LANES}u"
        writer.line(f"{panel}_panel[k * {_pitch(panel, side)}u + {slot}] = element;")


def read_vector(vector: str, panel: str, side: int, number: int) -> str:
    """Return the expression for the invocation's lines at the depth `k`, taking the `number`th four of them."""
    first = f"k * {_pitch(panel, side)}u + {LANES}u * own_{panel}"
    band_start = number * LANES * _INVOCATIONS[panel]
    elements = ", ".join(f"{panel}_panel[{first} + {band_start + lane}u]" for lane in range(LANES))
    return f"{vector}({elements})"


def multiply(writer: ShaderWriter, vector: str, side: int) -> None:
    """Add the product of the two panels to the sums. Barriers keep this apart from the fills before and after it."""
    numbers = range(side // LANES)
    writer.line("barrier();")
    with writer.block(f"for (uint k = 0u; k < {BLOCK}u; k++)"):
        for panel, number in itertools.product(("row", "column"), numbers):
            writer.line(f"{vector} {panel}s{number} = {read_vector(vector, panel, side, number)};")
        for row, number in itertools.product(range(side), numbers):
            writer.line(f"sum{row}_{number} += rows{row // LANES}[{row % LANES}] * columns{number};")
    writer.line("barrier();")
