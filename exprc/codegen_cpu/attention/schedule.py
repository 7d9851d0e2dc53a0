"""This module schedules the attention form, whose rows are the queries and whose columns are those of the values.

A few queries run one at a time (`decode.py`), which is also the general variant. More run in tiles, with the lanes
across them (`tiles.py`). If that leaves few tasks, the keys are split into chunks. Both choices change the order in
which sums are added, so sizes alone decide them, and the number of threads never does.
"""

import functools

from exprc.codegen_cpu.attention import decode, tiles
from exprc.codegen_cpu.attention.decode import DecodeVariant
from exprc.codegen_cpu.attention.tiles import AttentionTilesVariant
from exprc.codegen_cpu.loops import MAX_LANES
from exprc.codegen_cpu.register_tile import register_tile
from exprc.codegen_cpu.schedule import Arguments, NewBuffer, Schedule, Strides, Variant, stride_kinds
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.attention import attention_loops, attention_parts, split_keys
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div, round_up

FEW_ROWS = 4  # Up to this many queries, packing the keys costs more than it saves.
TILE_ROWS = 256  # So many queries share a packed block of keys, or twice as many if the threads have enough work.
ENOUGH_TASKS = 32  # The keys are split into chunks to bring a launch up to this many tasks.
CHUNK_KEYS = 1024  # A chunk of fewer keys would not repay the merging of its results.


def _task_count(launch: Launch) -> int:
    """Return how many tasks the launch has with its keys unsplit and tiles of `TILE_ROWS`."""
    rows = points(launch.nests[1])
    return points(launch.nests[0]) * (rows if rows <= FEW_ROWS else ceil_div(rows, TILE_ROWS))


def _key_chunks(launch: Launch) -> int:
    """Return into how many chunks the keys are cut, which is 1 unless tasks are few and keys are many."""
    if not points(*launch.nests[:3]):
        return 1
    enough = ENOUGH_TASKS if points(launch.nests[1]) <= FEW_ROWS else ENOUGH_TASKS // 2  # Tiles cost more to merge.
    return max(min(enough // _task_count(launch), points(launch.nests[-1]) // CHUNK_KEYS), 1)


def split_attention(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    """Return the launches that attend to chunks of the keys and then merge their results, or else just `launch`."""
    chunks = _key_chunks(launch)
    return list(split_keys(launch, chunks, new_buffer)) if chunks > 1 else [launch]


def schedule_attention(launch: Launch, target: Target, threads: int, general: bool, plain: bool = False) -> Schedule:
    """Choose the variant by the number of queries, and give each task `height` queries of one matrix of the batch.

    The strips are no wider than the queries need, unless `plain`.
    """
    kernel, parts, batch = launch.kernel, attention_parts(launch.kernel), merged(launch.nests[0])
    rows, columns, depths, keys = attention_loops(launch)
    size, deepest = kernel.body[parts.mass].dtype.size, max([1, *(depth.length for depth in depths)])
    arguments = Arguments()
    arguments.set_lines("batch", batch, len(kernel.swept))
    for name, loop in (("rows", rows), ("columns", columns), ("keys", keys)):
        arguments.set_axis(name, loop)
    for number, depth in enumerate(depths):
        arguments.set_axis(f"depth{number}", depth)

    def along(loop: Loop, *each: Part | None) -> Strides:
        return stride_kinds(kernel, loop, [address for part in each if part for address in part.addresses], general)

    values, epilogue = along(columns, parts.values), stride_kinds(kernel, columns, parts.epilogue, general)
    products = tuple([along(depth, x.of_rows, x.of_keys) for depth, x in zip(depths, parts.products, strict=True)])
    variant: Variant
    plainer = None
    if general or rows.length <= FEW_ROWS:
        variant = DecodeVariant(products, along(keys, parts.score, parts.factor), values, epilogue)
        height, elements = 1, decode.scratch_elements(len(depths), deepest, columns.length)
    else:
        tile = register_tile(target, size)
        if not plain and rows.length <= tile.columns // 2:
            tile = tile._replace(vectors=1 if rows.length <= tile.lanes else tile.vectors // 2)
            plainer = functools.partial(schedule_attention, launch, target, threads, general, plain=True)
        variant = AttentionTilesVariant(
            tile.vectors, products, along(rows, parts.score, parts.factor), values, epilogue
        )
        width = tile.columns
        # The height of a task changes no bits, so it may depend on the number of threads.
        max_height = TILE_ROWS * (2 if _task_count(launch) >= 16 * threads else 1)
        height = round_up(ceil_div(rows.length, ceil_div(rows.length, max_height)), width)
        depth_pitch, columns_pitch = _pitch(deepest), _pitch(columns.length)
        arguments.set(depth_pitch=depth_pitch, columns_pitch=columns_pitch)
        elements = tiles.scratch_elements(len(depths), height, width, depth_pitch, columns_pitch)
    down = ceil_div(rows.length, height)
    arguments.set(height=height, tiles_down=down, streaming=0)
    work = points(batch) * rows.length * keys.length * (len(depths) * deepest + columns.length + 16) // 2
    tasks = points(batch) * down if columns.length else 0
    return Schedule(variant, arguments, [tasks], work, arguments.lay_out_scratch(elements, size), plainer=plainer)


def _pitch(length: int) -> int:
    """Return the distance between packed lines of this length, with room for a last vector to run past the end.

    For float32 it is an odd multiple of a cache line, so that the keys of a block share no cache set.
    """
    return round_up(length + MAX_LANES // 4, 32) + 16
