"""This module chooses how a matrix product runs: as a reduction, in register tiles, or on cooperative matrices."""

from collections.abc import Sequence

from exprc.codegen_spirv.glsl.spelling import is_word_pair
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.matmul.cooperative import TILE, CooperativeTraversal, has_float16_operands
from exprc.codegen_spirv.matmul.gemm import GemmTraversal
from exprc.codegen_spirv.matmul.panels import ACROSS, BLOCK, DOWN
from exprc.codegen_spirv.matmul.tiling import tile_arguments
from exprc.codegen_spirv.reduce.schedule import schedule_reduce
from exprc.codegen_spirv.schedule import (
    ENOUGH_TILES,
    Schedule,
    ScheduleOptions,
    coalesces_better,
    loop_arguments,
    padded,
    point_loop_steps,
)
from exprc.codegen_spirv.variant import LANES, Traversal
from exprc.ir.graph.dtypes import DType
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.matmul import matrix_loops, matrix_nests, parts_of
from exprc.support.sizes import ceil_div

GEMV_LINES = 4  # With at most this many rows or columns a tile would be mostly padding, so a reduction runs instead.
CHUNK_DEPTH = 512  # A chunk needs this depth to repay writing a tile of partial sums.
SMALL_SIDE, LARGE_SIDE = LANES, 2 * LANES  # An invocation holds a square of sums with one of these sides.


def schedule_matmul(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    if options.general:
        return schedule_reduce(launch, windows, options)
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    dtype, stored = kernel.body[kernel.product].dtype, [store.address for store in kernel.stores]
    matrix = options.profile.matrix if has_float16_operands(kernel) else None
    batch, rows, columns, (depth,) = matrix_nests(launch)
    if matrix:  # Its tiles are within a single loop each way.
        batch, longest_rows, longest_columns, _ = matrix_loops(launch)
        rows, columns = [longest_rows], [longest_columns]
    if min(points(rows), points(columns)) <= GEMV_LINES or is_word_pair(dtype):
        return schedule_reduce(launch, windows, options)

    # Neighbouring invocations store neighbouring columns, so those must be the loop along which the stores coalesce.
    left, right = parts.left, parts.right
    swapped = coalesces_better(kernel, rows[-1], columns[-1], stored)
    if swapped:
        left, right, rows, columns = right, left, columns, rows
    batch = padded(kernel, batch[::-1], 1)

    traversal: Traversal
    if matrix:
        traversal, height, width = CooperativeTraversal(len(batch), swapped, matrix), TILE, TILE
        side = LARGE_SIDE  # This only bounds the loop steps, of which it takes no more than the largest register tile.
    else:
        side = _register_side(points(batch), points(rows), points(columns), dtype)
        traversal = GemmTraversal(len(batch), side, swapped, len(rows), len(columns))
        height, width = DOWN * side, ACROSS * side
    arguments = tile_arguments(batch, rows[::-1], columns[::-1], height, width) | loop_arguments("depth", [depth])
    arguments["rows_run_along_depth"] = coalesces_better(kernel, depth, rows[-1], left)
    arguments["columns_run_along_depth"] = coalesces_better(kernel, depth, columns[-1], right)

    tiles, steps_per_point = arguments["tile_count"], point_loop_steps(kernel) + 1
    steps_per_block = 3 * side * steps_per_point + 3 * BLOCK
    loop_steps = (ceil_div(depth.length, BLOCK) + 1) * steps_per_block + side * side * steps_per_point
    chunks = max(min(depth.length // CHUNK_DEPTH, ENOUGH_TILES // tiles), 1)
    return Schedule(traversal, arguments, tiles, loop_steps, chunks=chunks)


def _register_side(matrices: int, rows: int, columns: int, dtype: DType) -> int:
    """Choose the large side if the result overflows a small tile both ways, and has enough large ones for a GPU."""
    suits_large_tiles = rows > DOWN * SMALL_SIDE and columns > ACROSS * SMALL_SIDE and dtype.size == 4
    large_tiles = matrices * ceil_div(rows, DOWN * LARGE_SIDE) * ceil_div(columns, ACROSS * LARGE_SIDE)
    return LARGE_SIDE if suits_large_tiles and large_tiles >= ENOUGH_TILES else SMALL_SIDE
