"""A block of two operands in shared memory, and its product in each invocation's registers.

An invocation holds `side` × `side` sums. Its lines lie a grid's width apart in the tile, so that stores coalesce, and
in fours in a panel, so that it reads them as vectors.
"""

from itertools import product

from exprc.codegen_spirv.glsl.spelling import glsl_type
from exprc.codegen_spirv.glsl.writer import Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.schedule import LANES
from exprc.codegen_spirv.tiles import each_element
from exprc.ir.kernel.matmul import Part

# A workgroup's invocations, as a grid over the tile.
ACROSS = 16
DOWN = GROUP_SIZE // ACROSS
BLOCK = 16  # of the swept axis. The largest tile's two panels then fit the 16 KiB that every device has

_THREADS = {"row": DOWN, "column": ACROSS}


def _pitch(panel: str, side: int) -> int:
    """Padded, so that writes along the depth fall in different banks and reads stay aligned."""
    return _THREADS[panel] * side + LANES


def declare_sums(writer: ShaderWriter, vector: str, side: int) -> None:
    for row in range(side):
        writer.line(f"{vector} {', '.join(f'sum{row}_{n} = {vector}(0)' for n in range(side // LANES))};")


def fill(
    writer: ShaderWriter, panel: str, side: int, matrix: Addresses, operand: Part, lines: str = "", depth: str = "depth"
) -> None:
    """`lines` and `depth` name the operand's loops. The first is by default the panel's own."""
    threads, scalar = _THREADS[panel], glsl_type(writer.kernel.body[operand.value].dtype)
    writer.declarations[f"shared {scalar} {panel}_panel[{BLOCK * _pitch(panel, side)}];"] = None
    with each_element(writer, lines or panel, threads * side, BLOCK, matrix, operand, depth):
        four = LANES * threads
        slot = f"line / {four}u * {four}u + line % {threads}u * {LANES}u + line / {threads}u % {LANES}u"
        writer.line(f"{panel}_panel[k * {_pitch(panel, side)}u + {slot}] = element;")


def quad(vector: str, panel: str, side: int, number: int) -> str:
    """Four of the invocation's lines, at `k`."""
    first, start = f"k * {_pitch(panel, side)}u + {LANES}u * own_{panel}", number * LANES * _THREADS[panel]
    return f"{vector}({', '.join(f'{panel}_panel[{first} + {start + lane}u]' for lane in range(LANES))})"


def multiply(writer: ShaderWriter, vector: str, side: int) -> None:
    quads = range(side // LANES)
    writer.line("barrier();")
    with writer.block(f"for (uint k = 0u; k < {BLOCK}u; k++)"):
        for panel, number in product(_THREADS, quads):
            writer.line(f"{vector} {panel}s{number} = {quad(vector, panel, side, number)};")
        for row, number in product(range(side), quads):
            writer.line(f"sum{row}_{number} += rows{row // LANES}[{row % LANES}] * columns{number};")
    writer.line("barrier();")
