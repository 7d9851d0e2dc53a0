"""The contract form as a tiled matrix product.

A workgroup takes one tile of the result. For each block of the swept axis it evaluates both operands into shared
memory, and each invocation multiplies its part in registers. The sums then go through the epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from exprc.codegen_spirv.profiles import GROUP_SIZE
from exprc.codegen_spirv.reach import Window
from exprc.codegen_spirv.reduce import schedule_reduce
from exprc.codegen_spirv.schedule import LANES, Schedule, loop_arguments, point_steps, scattered
from exprc.codegen_spirv.scope import Scope
from exprc.codegen_spirv.spelling import glsl_type, literal, vector_type
from exprc.codegen_spirv.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.ir.contractions import matrix_loops, parts_of
from exprc.ir.plan import Launch, Loop, points
from exprc.sizes import ceil_div

# A workgroup's invocations, as a grid over the tile.
ACROSS = 16
DOWN = GROUP_SIZE // ACROSS
BLOCK = 16  # of the swept axis. The largest tile's two panels then fit the 16 KiB that every device has
THIN = 4  # up to this many rows or columns, a tile would be mostly padding, and the product runs as a reduction
ENOUGH_TILES = 128  # about one for each multiprocessor of a large GPU
CHUNK_DEPTH = 512  # the least that repays writing a tile of partial sums


@dataclass(frozen=True)
class GemmTraversal:
    batch_depth: int
    side: int  # an invocation holds side × side sums
    swapped: bool  # computes the transposed product, because the result is stored that way

    def write(self, writer: ShaderWriter) -> None:
        kernel, side, argument = writer.kernel, self.side, writer.argument
        ((number,),), parts = kernel.sweeps, parts_of(kernel)
        scalar = glsl_type(kernel.body[number].dtype)
        zero = literal(0, writer.held_as(kernel.body[number].dtype))
        vector, quads = vector_type(scalar, LANES), range(side // LANES)
        writer.line(f"uint tile = {GROUP};")
        writer.line(f"if (tile >= {argument('tile_count')}) return;")
        writer.line(f"uint strip = tile / {argument('tiles_across')}, matrix = strip / {argument('tiles_down')};")
        writer.line(f"uint first_row = (strip - matrix * tiles_down) * {DOWN * side}u;")
        writer.line(f"uint first_column = (tile - strip * tiles_across) * {ACROSS * side}u;")
        writer.line(f"uint own_row = {LOCAL} / {ACROSS}u, own_column = {LOCAL} % {ACROSS}u;")
        matrix = writer.locate("batch", self.batch_depth, "matrix", writer.offsets(), kernel.addresses)
        for row in range(side):
            writer.line(f"{vector} {', '.join(f'sum{row}_{quad} = {vector}(0)' for quad in quads)};")
        operands = list(zip(kernel.body[number].operands, parts[:2], strict=True))[:: -1 if self.swapped else 1]
        sides = (("row", DOWN), ("column", ACROSS))
        with writer.block(f"for (uint start = 0u; start < {argument('depth_count')}; start += {BLOCK}u)"):
            for (name, threads), (value, addresses) in zip(sides, operands, strict=True):
                self._fill_panel(writer, name, threads, scalar, zero, matrix, value, addresses)
            writer.barrier()
            with writer.block(f"for (uint k = 0u; k < {BLOCK}u; k++)"):
                for (name, threads), quad in product(sides, quads):
                    first = f"k * {self._pitch(threads)}u + {LANES}u * own_{name} + "
                    lanes = (f"{name}_panel[{first}{quad * LANES * threads + lane}u]" for lane in range(LANES))
                    writer.line(f"{vector} {name}s{quad} = {vector}({', '.join(lanes)});")
                for row, quad in product(range(side), quads):
                    writer.line(f"sum{row}_{quad} += rows{row // LANES}[{row % LANES}] * columns{quad};")
            writer.line("barrier();")
        # Only this copy is indexed at run time, which keeps the sums in registers and the epilogue written once.
        sums = ", ".join(f"sum{row}_{quad}" for row, quad in product(range(side), quads))
        writer.line(f"{vector} sums[] = {vector}[]({sums});")
        with writer.block(f"for (uint cell = 0u; cell < {side * side}u; cell++)"):
            writer.line(f"uint row = first_row + own_row + cell / {side}u * {DOWN}u;")
            writer.line(f"uint column = first_column + own_column + cell % {side}u * {ACROSS}u;")
            with writer.block(f"if (row < {argument('row_count')} && column < {argument('column_count')})"):
                writer.line(f"{scalar} v{number} = sums[cell / {LANES}u][cell % {LANES}u];")
                cell = _moved(writer, matrix, parts.epilogue, row="row", column="column")
                Scope(writer, cell, [number]).store(kernel.stores)

    def _pitch(self, threads: int) -> int:
        """Padded, so that writes along the depth fall in different banks and reads stay aligned."""
        return threads * self.side + LANES

    def _fill_panel(
        self,
        writer: ShaderWriter,
        name: str,
        threads: int,
        scalar: str,
        zero: str,
        matrix: Addresses,
        value: int,
        addresses: list[int],
    ) -> None:
        """An invocation's lines lie `threads` apart, so that stores coalesce. In the panel they lie in fours."""
        lines, along_depth = threads * self.side, writer.argument(f"{name}s_run_along_depth")
        writer.declarations[f"shared {scalar} {name}_panel[{BLOCK * self._pitch(threads)}];"] = None
        with writer.block(f"for (uint turn = 0u; turn < {lines * BLOCK // GROUP_SIZE}u; turn++)"):
            writer.line(f"uint item = turn * {GROUP_SIZE}u + {LOCAL};")
            writer.line(f"uint k = {along_depth} != 0u ? item % {BLOCK}u : item / {lines}u;")
            writer.line(f"uint line = {along_depth} != 0u ? item / {BLOCK}u : item % {lines}u;")
            writer.line(f"{scalar} element = {zero};")
            with writer.block(
                f"if (first_{name} + line < {writer.argument(f'{name}_count')} && start + k < depth_count)"
            ):
                moved = _moved(writer, matrix, addresses, depth="start + k", **{name: f"first_{name} + line"})
                writer.line(f"element = {Scope(writer, moved).get(value)};")
            four = LANES * threads
            slot = f"line / {four}u * {four}u + line % {threads}u * {LANES}u + line / {threads}u % {LANES}u"
            writer.line(f"{name}_panel[k * {self._pitch(threads)}u + {slot}] = element;")


def _moved(writer: ShaderWriter, start: Addresses, addresses: list[int], **indices: str) -> Addresses:
    for name, index in indices.items():
        start = writer.locate(name, 1, index, start, addresses)
    return start


def schedule_contract(launch: Launch, windows: Sequence[Window]) -> Schedule:
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    batch, rows, columns, depth = matrix_loops(launch)
    dtype = kernel.body[kernel.sweeps[0][0]].dtype
    if min(rows.length, columns.length) <= THIN or glsl_type(dtype) == "uvec2":
        return schedule_reduce(launch, windows)

    stored = [store.address for store in kernel.stores]
    swapped = scattered(kernel, rows, stored) < scattered(kernel, columns, stored)
    left, right = (parts.right, parts.left) if swapped else (parts.left, parts.right)
    rows, columns = (columns, rows) if swapped else (rows, columns)

    def tiles(side: int) -> tuple[int, int]:
        return ceil_div(rows.length, DOWN * side), ceil_div(columns.length, ACROSS * side)

    fills_large_tiles = rows.length > DOWN * LANES and columns.length > ACROSS * LANES and dtype.size == 4
    side = 8 if fills_large_tiles and points(batch) * tiles(8)[0] * tiles(8)[1] >= ENOUGH_TILES else LANES
    down, across = tiles(side)
    count = points(batch) * down * across
    batch = batch[::-1] or [Loop(1, (0,) * len(kernel.swept))]
    arguments = loop_arguments("batch", batch) | {"tile_count": count, "tiles_down": down, "tiles_across": across}
    for name, loop in (("row", rows), ("column", columns), ("depth", depth)):
        arguments |= loop_arguments(name, [loop])
    for name, loop, addresses in (("row", rows, left), ("column", columns, right)):
        arguments[f"{name}s_run_along_depth"] = scattered(kernel, depth, addresses) < scattered(kernel, loop, addresses)
    point = point_steps(kernel) + 1
    steps = (ceil_div(depth.length, BLOCK) + 1) * (3 * side * point + BLOCK + 4) + side * side * point
    chunks = max(min(depth.length // CHUNK_DEPTH, ENOUGH_TILES // count), 1)
    return Schedule(GemmTraversal(len(batch), side, swapped), arguments, count, steps, chunks=chunks)
