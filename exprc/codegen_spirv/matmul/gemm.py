"""The contract form as a tiled matrix product.

A workgroup takes one tile of the result. For each block of the swept axis it evaluates both operands into shared
memory, and each invocation multiplies its part in registers. The sums then go through the epilogue.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from exprc.codegen_spirv import panels
from exprc.codegen_spirv.glsl.spelling import glsl_type, vector_type
from exprc.codegen_spirv.glsl.writer import LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import MatrixShape
from exprc.codegen_spirv.limits.ranges import Window
from exprc.codegen_spirv.matmul.cooperative import TILE, CooperativeTraversal, has_float16_operands
from exprc.codegen_spirv.panels import ACROSS, BLOCK, DOWN
from exprc.codegen_spirv.reduce import schedule_reduce
from exprc.codegen_spirv.schedule import (
    ENOUGH_TILES,
    LANES,
    Schedule,
    Traversal,
    loop_arguments,
    padded,
    point_steps,
    scattered,
)
from exprc.codegen_spirv.tiles import finish_cell, locate_tile, operands_in_order
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.matmul import matrix_loops, parts_of
from exprc.support.sizes import ceil_div

RUN = 256  # terms that are summed apart before they join the total, so that error grows as it does on the CPU
THIN = 4  # up to this many rows or columns, a tile would be mostly padding, and the product runs as a reduction
CHUNK_DEPTH = 512  # the least that repays writing a tile of partial sums


@dataclass(frozen=True)
class GemmTraversal:
    batch_depth: int
    side: int  # an invocation holds side × side sums
    swapped: bool  # computes the transposed product, because the result is stored that way

    def write(self, writer: ShaderWriter) -> None:
        kernel, side = writer.kernel, self.side
        product_number = kernel.product
        scalar = glsl_type(kernel.body[product_number].dtype)
        vector, quads = vector_type(scalar, LANES), range(side // LANES)
        cells = list(product(range(side), quads))
        matrix = locate_tile(writer, self.batch_depth, DOWN * side, ACROSS * side)
        writer.line(f"uint own_row = {LOCAL} / {ACROSS}u, own_column = {LOCAL} % {ACROSS}u;")
        # Only these are indexed at run time, which keeps a run's sums in registers and the epilogue written once.
        writer.line(f"{vector} totals[] = {vector}[]({', '.join([f'{vector}(0)'] * len(cells))});")
        with writer.block(f"for (uint run = 0u; run < {writer.argument('depth_count')}; run += {RUN}u)"):
            panels.declare_sums(writer, vector, side)
            with writer.block(f"for (uint start = run; start < min(run + {RUN}u, depth_count); start += {BLOCK}u)"):
                for panel, operand in zip(("row", "column"), operands_in_order(kernel, self.swapped), strict=True):
                    panels.fill(writer, panel, side, matrix, operand)
                panels.multiply(writer, vector, side)
            for number, (row, quad) in enumerate(cells):
                writer.line(f"totals[{number}] += sum{row}_{quad};")
        with writer.block(f"for (uint cell = 0u; cell < {side * side}u; cell++)"):
            writer.line(f"uint row = first_row + own_row + cell / {side}u * {DOWN}u;")
            writer.line(f"uint column = first_column + own_column + cell % {side}u * {ACROSS}u;")
            finish_cell(writer, matrix, f"totals[cell / {LANES}u][cell % {LANES}u]")


def schedule_matmul(launch: Launch, windows: Sequence[Window], matrix: MatrixShape | None) -> Schedule:
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    batch, rows, columns, depth = matrix_loops(launch)
    dtype = kernel.body[kernel.product].dtype
    if min(rows.length, columns.length) <= THIN or glsl_type(dtype) == "uvec2":
        return schedule_reduce(launch, windows)

    stored = [store.address for store in kernel.stores]
    swapped = scattered(kernel, rows, stored) < scattered(kernel, columns, stored)
    left, right = (parts.right, parts.left) if swapped else (parts.left, parts.right)
    rows, columns = (columns, rows) if swapped else (rows, columns)

    def tiles(height: int, width: int) -> tuple[int, int]:
        return ceil_div(rows.length, height), ceil_div(columns.length, width)

    fills_large_tiles = rows.length > DOWN * LANES and columns.length > ACROSS * LANES and dtype.size == 4
    side = 8 if fills_large_tiles and points(batch) * math.prod(tiles(8 * DOWN, 8 * ACROSS)) >= ENOUGH_TILES else LANES
    batch = padded(kernel, batch[::-1], 1)
    traversal: Traversal = GemmTraversal(len(batch), side, swapped)
    down, across = tiles(DOWN * side, ACROSS * side)
    if matrix and has_float16_operands(kernel):  # it takes no more steps than the largest other tile
        traversal, (down, across), side = CooperativeTraversal(len(batch), swapped, matrix), tiles(TILE, TILE), 8
    count = points(batch) * down * across
    arguments = loop_arguments("batch", batch) | {"tile_count": count, "tiles_down": down, "tiles_across": across}
    for name, loop in (("row", rows), ("column", columns), ("depth", depth)):
        arguments |= loop_arguments(name, [loop])
    for name, loop, addresses in (("row", rows, left), ("column", columns, right)):
        arguments[f"{name}s_run_along_depth"] = scattered(kernel, depth, addresses) < scattered(kernel, loop, addresses)
    point = point_steps(kernel) + 1
    steps = (ceil_div(depth.length, BLOCK) + 1) * (3 * side * point + 3 * BLOCK) + side * side * point
    chunks = max(min(depth.length // CHUNK_DEPTH, ENOUGH_TILES // count), 1)
    return Schedule(traversal, arguments, count, steps, chunks=chunks)
