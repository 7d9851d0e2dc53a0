"""Schedules the contract form. Tiles change no bits, so they may follow the threads. Chunks follow sizes alone."""

import itertools

from exprc.codegen_cpu.matmul.gemm import LEFT_ELEMENTS, GemmVariant, Packing, Tile, register_tile
from exprc.codegen_cpu.matmul.gemv import ONE_ROW_BYTES, GemvVariant
from exprc.codegen_cpu.matmul.small_gemm import SmallGemmVariant
from exprc.codegen_cpu.reduce.schedule import schedule_reduce
from exprc.codegen_cpu.schedule import (
    Arguments,
    NewBuffer,
    Schedule,
    classify,
    memory_addresses,
    point_cost,
    scattered,
    task_points,
)
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import MAX_LANES
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.matmul import matrix_loops, parts_of
from exprc.support.sizes import ceil_div, power_of_two_from, round_up

BLOCK_BYTES = 2048  # of one line of a block of the swept axis
RIGHT_BYTES = 512 << 10  # of the packed right operand
SUMS_BYTES = 2 << 20  # of a tile's partial sums
PACKING_ROWS, PACKING_COLUMNS = 12, 8  # packing a task's operands takes as long as so many more of each
SMALLEST_TILED = 32  # elements of one result matrix
DEEP, SMALLEST_DEEP_TILED = 8192, 257
LARGEST_CHUNKED = 1 << 15  # elements of a result. Chunks make 64 × 64 up to twice as fast, and 256 × 256 little faster
CHUNK_DEPTH, MAX_CHUNKS = 1024, 32  # at least and at most
SLIM_DEPTH, SLIM_VECTORS, SLIM_LEFT_COST = 32, 2, 3  # at most
SLIM_ROWS = 1024  # at least, in all the matrices. Below, it would only add variants
THIN_ROWS, THIN_COLUMNS = 16, 32  # at most and at least
THIN_DEPTHS = range(32, 8193)  # below, adding a dot product's lanes costs more than it; above, plain sums lose accuracy
THIN_TASK_BYTES = 1 << 20  # of the large operand
THIN_SUMS_BYTES = 24 << 10


def _depth_chunks(launch: Launch) -> int:
    """Into how many a deep product is cut. Tasks that shared its small result would each read an operand whole."""
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    batch, rows, columns, depth = matrix_loops(launch)
    size = rows.length * columns.length
    if depth.length <= DEEP or min(rows.length, columns.length) <= 1 or size < SMALLEST_TILED:
        return 1
    if size < SMALLEST_DEEP_TILED and not scattered(kernel, depth, [*parts.left, *parts.right]):
        return 1  # dot products are faster as a reduction, which has chunks of its own
    return min(depth.length // CHUNK_DEPTH, MAX_CHUNKS) if 0 < points(batch) * size <= LARGEST_CHUNKED else 1


def split_matmul(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    chunks = 1 if strict else _depth_chunks(launch)  # a registry holds no stages of a product for the CPU
    if chunks <= 1:
        return [launch]
    from exprc.ir.kernel.stages import staged

    return list(staged(launch, chunks, new_buffer))


def schedule_matmul(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    if general:
        return schedule_reduce(launch, target, threads, general)
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    batch, rows, columns, depth = matrix_loops(launch)
    if thin := _thin(launch, target, threads, batch, rows, columns, depth):
        return thin
    if min(rows.length, columns.length) <= 1:
        return schedule_reduce(
            launch, target, threads, general
        )  # each element of the larger operand is used once: a GEMV

    stored = [store.address for store in kernel.stores]
    swapped = scattered(kernel, rows, stored) < scattered(kernel, columns, stored)
    left, right = (parts.right, parts.left) if swapped else (parts.left, parts.right)
    rows, columns = (columns, rows) if swapped else (rows, columns)
    if slim := _slim(kernel, target, swapped, batch, rows, columns, depth):
        return slim
    is_deep = points(batch) == 1 and depth.length >= DEEP  # one tile would be one task
    if rows.length * columns.length < (SMALLEST_DEEP_TILED if is_deep else SMALLEST_TILED):
        return schedule_reduce(launch, target, threads, general)
    variant = GemmVariant(
        swapped,
        _packing(kernel, left, depth, rows, on_tie=True),
        _packing(kernel, right, depth, columns, on_tie=False),
        classify(kernel, columns, parts.epilogue),
    )
    schedule = _tiled(kernel, target, threads, variant, points(batch), rows.length, columns.length, depth.length)
    _set_loops(schedule.arguments, kernel, batch, rows, columns, depth)
    return schedule


def _set_loops(arguments: Arguments, kernel: Kernel, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop) -> None:
    arguments.lines("batch", batch, len(kernel.swept))
    for name, loop in (("rows", rows), ("columns", columns), ("depth", depth)):
        arguments.axis(name, loop if loop.strides else unit_loop(len(kernel.swept)))


def _thin(
    launch: Launch, target: Target, threads: int, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop
) -> Schedule | None:
    kernel, parts, swapped = launch.kernel, parts_of(launch.kernel), columns.length < rows.length
    thin, large = (parts.right, parts.left) if swapped else (parts.left, parts.right)
    rows, columns = (columns, rows) if swapped else (rows, columns)
    size = kernel.body[kernel.product].dtype.size
    if not (0 < rows.length <= THIN_ROWS and columns.length >= THIN_COLUMNS and depth.length in THIN_DEPTHS):
        return None
    has_dots = not scattered(kernel, depth, large)
    if not has_dots and scattered(kernel, columns, large):
        return None
    tile_rows = min(power_of_two_from(rows.length), target.registers // 4) if has_dots else 0
    along = classify(kernel, depth, thin), classify(kernel, depth if has_dots else columns, large)
    padded_rows, elements = round_up(rows.length, max(tile_rows, 1)), columns.length * depth.length
    across = (
        ceil_div(elements * size, THIN_TASK_BYTES)
        if has_dots
        else ceil_div(columns.length * rows.length * size, THIN_SUMS_BYTES)
    )
    across = round_up(across * points(batch), threads) // points(batch) if points(batch) else 1
    one_row = rows.length == 1 and not has_dots
    width = round_up(ceil_div(columns.length, across), ONE_ROW_BYTES // size if one_row else 16)
    across, pitches = (
        ceil_div(columns.length, width),
        (round_up(depth.length, 32) + 16, round_up(width, 32) + MAX_LANES + 16),
    )
    arguments = Arguments()
    arguments.set(width=width, tiles_across=across, padded_rows=padded_rows, streaming=0)
    arguments.set(thin_pitch=pitches[0], sums_pitch=pitches[1])
    _set_loops(arguments, kernel, batch, rows, columns, depth)
    scratch = arguments.scratch({"thin": padded_rows * pitches[0], "sums": padded_rows * pitches[1]}, size)
    variant = GemvVariant(swapped, tile_rows, one_row, *along, classify(kernel, columns, parts.epilogue))
    return Schedule(variant, arguments, [points(batch) * across], points(batch) * elements * (rows.length + 3), scratch)


def _slim(
    kernel: Kernel, target: Target, swapped: bool, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop
) -> Schedule | None:
    product, parts, count = kernel.body[kernel.product], parts_of(kernel), points(batch)
    lanes = target.vector_bytes // product.dtype.size
    is_cheap = sum(kernel.body[n].cost for n in kernel.reached([product.operands[swapped]])) <= SLIM_LEFT_COST
    fits = 0 < depth.length <= SLIM_DEPTH and columns.length <= SLIM_VECTORS * lanes
    if not (fits and is_cheap and count * rows.length >= SLIM_ROWS):
        return None
    lanes = min(lanes, max(power_of_two_from(columns.length), 4))
    cost = 8 * (depth.length + point_cost(kernel))
    grain = round_up(task_points(count * rows.length, cost), 4)
    height, matrices = min(grain, rows.length), max(grain // rows.length, 1)
    arguments, down = Arguments(), ceil_div(rows.length, height)
    arguments.set(height=height, tiles_down=down, matrices=matrices, matrix_count=count)
    _set_loops(arguments, kernel, batch, rows, columns, depth)
    right, epilogue = (classify(kernel, columns, x) for x in (parts.left if swapped else parts.right, parts.epilogue))
    tasks, scratch = down * ceil_div(count, matrices), depth.length * target.vector_bytes
    return Schedule(
        SmallGemmVariant(swapped, lanes, right, epilogue), arguments, [tasks], count * rows.length * cost, scratch
    )


def _packing(kernel: Kernel, addresses: list[int], depth: Loop, other: Loop, on_tie: bool) -> Packing:
    def cost(loop: Loop) -> int:
        """A position that moves along the lanes usually feeds a gather."""
        computed = sum(loop.strides[a] != 0 for a in addresses if a not in memory_addresses(kernel))
        return 2 * scattered(kernel, loop, addresses) + computed

    along_depth = on_tie if cost(depth) == cost(other) else cost(depth) < cost(other)
    return Packing(along_depth, classify(kernel, depth if along_depth else other, addresses))


def _task_shape(
    tile: Tile, threads: int, batch: int, rows: int, columns: int, down: int, across: int
) -> tuple[int, int]:
    """The height and width of a task's part of the result, which has at least so many parts `down` and `across`."""
    fewest = down, across
    # Every cut packs one operand again, so cut the longer side, and only until the threads have even shares.
    while threads > 1 and (tasks := batch * down * across) < 8 * threads and tasks % threads:
        height, width = rows // (down + 1), columns // (across + 1)
        if width >= tile.columns and (width >= height or height < tile.rows):
            across += 1
        elif height >= tile.rows:
            down += 1
        else:
            break

    def shape(down: int, across: int) -> tuple[int, int]:
        return round_up(ceil_div(rows, down), tile.rows), round_up(ceil_div(columns, across), tile.columns)

    def time(shape: tuple[int, int]) -> int:
        tasks = batch * ceil_div(rows, shape[0]) * ceil_div(columns, shape[1])
        return ceil_div(tasks, threads) * (shape[0] + PACKING_ROWS) * (shape[1] + PACKING_COLUMNS)

    # Rounding to whole register tiles can make the shares uneven again.
    near = [range(max(count - 1, least), count + 2) for count, least in zip((down, across), fewest, strict=True)]
    return min([shape(down, across), *itertools.starmap(shape, itertools.product(*near))], key=time)


def _tiled(
    kernel: Kernel, target: Target, threads: int, variant: GemmVariant, batch: int, rows: int, columns: int, depth: int
) -> Schedule:
    size = kernel.body[kernel.product].dtype.size
    tile = register_tile(target, size)
    blocks = max(ceil_div(depth, BLOCK_BYTES // size), 1)
    block = round_up(ceil_div(max(depth, 1), blocks), 16)
    across = ceil_div(columns, min(RIGHT_BYTES // (block * size), 1024))
    down = ceil_div(rows * ceil_div(columns, across) * size, SUMS_BYTES) if blocks > 1 else 1
    work = batch * rows * columns * (depth + 8) // 2
    height, width = _task_shape(tile, threads, batch, rows, columns, down, across)
    down, across = ceil_div(rows, height), ceil_div(columns, width)

    panel_depth, sums_pitch = block + 1, width + MAX_LANES + 16  # odd multiples of a cache line share no set
    right_start = LEFT_ELEMENTS * size
    sums_start = round_up(right_start + width * panel_depth * size, 64)
    arguments = Arguments()
    arguments.set(height=height, width=width, tiles_down=down, tiles_across=across, block=block, streaming=0)
    arguments.set(panel_depth=panel_depth, sums_pitch=sums_pitch, right_start=right_start, sums_start=sums_start)
    scratch = sums_start + (height if blocks > 1 else tile.rows) * sums_pitch * size
    return Schedule(variant, arguments, [batch * down * across], work, scratch)
