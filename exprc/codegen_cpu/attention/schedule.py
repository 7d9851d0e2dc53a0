"""Schedules the fold form. Sizes alone decide whether lanes run across queries, and whether the keys are split."""

from exprc.codegen_cpu.attention import decode, tiles
from exprc.codegen_cpu.attention.decode import DecodeVariant
from exprc.codegen_cpu.attention.tiles import AttentionTilesVariant
from exprc.codegen_cpu.matmul.gemm import register_tile
from exprc.codegen_cpu.schedule import Arguments, NewBuffer, Schedule, Strides, Variant, classify
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import MAX_LANES
from exprc.ir.kernel.attention import attention_loops, attention_parts, split_keys
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div, round_up

FEW_ROWS = 4  # up to this many queries, packing the keys costs more than it saves
TILE_ROWS = 256  # queries that share a packed block of keys; twice as many where the threads have work enough
ENOUGH_TASKS = 32
CHUNK_KEYS = 1024  # the fewest that repay a merge


def _tasks(launch: Launch) -> int:
    rows = points(launch.nests[1])
    return points(launch.nests[0]) * (rows if rows <= FEW_ROWS else ceil_div(rows, TILE_ROWS))


def _key_chunks(launch: Launch) -> int:
    if not points(*launch.nests[:3]):
        return 1
    enough = ENOUGH_TASKS if points(launch.nests[1]) <= FEW_ROWS else ENOUGH_TASKS // 2  # a tile's merge costs more
    return max(min(enough // _tasks(launch), points(launch.nests[-1]) // CHUNK_KEYS), 1)


def split_attention(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    chunks = _key_chunks(launch)
    return list(split_keys(launch, chunks, new_buffer)) if chunks > 1 else [launch]


def schedule_attention(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    kernel, parts, batch = launch.kernel, attention_parts(launch.kernel), merged(launch.nests[0])
    rows, columns, depths, keys = attention_loops(launch)
    size, deepest = kernel.body[parts.mass].dtype.size, max([1, *(depth.length for depth in depths)])
    arguments = Arguments()
    arguments.lines("batch", batch, len(kernel.swept))
    for name, loop in (
        ("rows", rows),
        ("columns", columns),
        ("keys", keys),
        *((f"depth{n}", x) for n, x in enumerate(depths)),
    ):
        arguments.axis(name, loop)

    def along(loop: Loop, *each: Part | None) -> Strides:
        return classify(kernel, loop, [address for part in each if part for address in part.addresses], general)

    values, epilogue = along(columns, parts.values), classify(kernel, columns, parts.epilogue, general)
    factors = tuple([along(depth, x.of_rows, x.of_keys) for depth, x in zip(depths, parts.products, strict=True)])
    variant: Variant
    if general or rows.length <= FEW_ROWS:
        variant = DecodeVariant(factors, along(keys, parts.score, parts.factor), values, epilogue)
        height, elements = 1, decode.scratch_elements(len(depths), deepest, columns.length)
    else:
        variant = AttentionTilesVariant(factors, along(rows, parts.score, parts.factor), values, epilogue)
        width = register_tile(target, size).columns
        most = TILE_ROWS * (2 if _tasks(launch) >= 16 * threads else 1)  # which changes no bit
        height = round_up(ceil_div(rows.length, ceil_div(rows.length, most)), width)
        # Odd multiples of a cache line, so that the keys of a block share no set.
        pitches = [round_up(length + MAX_LANES // 4, 32) + 16 for length in (deepest, columns.length)]
        arguments.set(depth_pitch=pitches[0], columns_pitch=pitches[1])
        elements = tiles.scratch_elements(len(depths), height, width, *pitches)
    down = ceil_div(rows.length, height)
    arguments.set(height=height, tiles_down=down, streaming=0)
    work = points(batch) * rows.length * keys.length * (len(depths) * deepest + columns.length + 16) // 2
    return Schedule(
        variant, arguments, [points(batch) * down * bool(columns.length)], work, arguments.scratch(elements, size)
    )
