"""This module deals the tiles of attention to workgroups, and decides when its keys should be cut into chunks."""

from collections.abc import Iterable, Sequence

from exprc.codegen_spirv.attention.tiles import DEPTH_NAMES, HEIGHT, WIDTH, AttentionTraversal
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.matmul.panels import BLOCK
from exprc.codegen_spirv.matmul.tiling import tile_arguments
from exprc.codegen_spirv.schedule import (
    ENOUGH_TILES,
    GENERAL_DEPTH,
    Schedule,
    ScheduleOptions,
    coalesces_better,
    loop_arguments,
    padded,
    point_loop_steps,
)
from exprc.codegen_spirv.variant import LANES
from exprc.ir.kernel.attention import attention_loops, attention_parts, split_keys
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, NewBuffer, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div

CHUNK_KEYS = 512  # A chunk needs this many keys to repay merging it with the others.


def schedule_attention(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    kernel, parts = launch.kernel, attention_parts(launch.kernel)
    rows, columns, depths, keys = attention_loops(launch)
    batch = padded(kernel, merged(launch.nests[0])[::-1], GENERAL_DEPTH if options.general else 2)
    arguments = tile_arguments(batch, [rows], [columns], HEIGHT, WIDTH) | loop_arguments("key", [keys])
    for name, product, depth in zip(DEPTH_NAMES, parts.products, depths, strict=False):
        arguments |= loop_arguments(name, [depth])
        arguments[f"rows_run_along_{name}"] = coalesces_better(kernel, depth, rows, product.of_rows.addresses)
        arguments[f"keys_run_along_{name}"] = coalesces_better(kernel, depth, keys, product.of_keys.addresses)
    if parts.values:
        arguments["columns_run_along_key"] = coalesces_better(kernel, keys, columns, parts.values.addresses)
    tiles = arguments["tile_count"]
    epilogue_steps = LANES**2 * (point_loop_steps(kernel) + 2)
    loop_steps = ceil_div(keys.length, WIDTH) * _block_loop_steps(kernel, depths) + epilogue_steps
    chunks = 1 if options.general else max(min(keys.length // CHUNK_KEYS, ENOUGH_TILES // tiles), 1)
    return Schedule(AttentionTraversal(len(batch)), arguments, tiles, loop_steps, chunks=chunks)


def _block_loop_steps(kernel: Kernel, depths: list[Loop]) -> int:
    """Return the most loop iterations that an invocation spends on one block of keys."""
    parts = attention_parts(kernel)

    def element_steps(part: Part | None) -> int:
        instructions = kernel.reached([part.value] if part else [], kernel.is_accumulated)
        return 1 + point_loop_steps(kernel, tuple(instructions))

    def product_steps(depth: int, *operands: Part | None) -> int:
        return (ceil_div(depth, BLOCK) + 1) * (3 * LANES * max(map(element_steps, operands)) + BLOCK + 4)

    score_steps = sum(
        product_steps(depth.length, product.of_rows, product.of_keys)
        for depth, product in zip(depths, parts.products, strict=True)
    )
    cell_steps = LANES**2 * sum(map(element_steps, (parts.hidden, parts.score, parts.factor)))
    return score_steps + cell_steps + product_steps(WIDTH, parts.values) + WIDTH


def split_attention(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: int) -> Iterable[Launch] | None:
    return split_keys(launch, chunks, new_buffer) if points(launch.nests[-1]) > 1 else None
