"""This module schedules the reduce form. It chooses which way the lanes run, and whether the sweeps are split.

A reduction's kept loops remain in its result, and its swept loops are reduced away. A sweep is one pass over the swept
loops. A kernel has several sweeps if one reduction needs another's result, as a variance needs the mean.

The lanes run along a swept loop (`rows.py`) or along a kept one (`columns.py`). Both choices change the order in which
a sum is added, so sizes alone decide them, and the number of threads never does. Sliding windows have their own
schedule, in `windows/`.
"""

import math
from collections.abc import Sequence

from exprc.codegen_cpu.loops import MAX_LANES
from exprc.codegen_cpu.reduce.columns import ColumnsVariant, scratch_values
from exprc.codegen_cpu.reduce.rows import RowsVariant, worth_caching
from exprc.codegen_cpu.schedule import (
    Arguments,
    Schedule,
    point_cost,
    should_stream,
    single_point,
    stride_kinds,
    task_points,
    vector_cost,
)
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged, without
from exprc.support.sizes import ceil_div, round_up

ROW_COST = 30  # It takes about this many instructions to start a sweep of a row and to combine its lanes at the end.
COLUMN_PENALTY = 1.1  # This lets rows win a near tie, because their totals stay in registers.
FEW_TILES = 16  # With fewer tiles than this, the sweeps are split into chunks to give the threads work.
MAX_CHUNKS = 64  # Chunks are limited because every later phase combines all of a row's partial results again.
CHUNK_POINTS = 1 << 15  # A sweep gets at most one chunk for every so many points.
CACHED_LENGTH = 1 << 16  # This is the longest row whose costly values stay in the second-level cache.
STRIP_WIDTH = 2048  # The totals of this many columns stay in the first-level cache.
STRIP_POINTS = 1 << 17  # Later sweeps find a strip of this many points still in the second-level cache.


def schedule_reduce(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Schedule a reduction by rows or by columns, whichever takes fewer instructions.

    It also takes the matrix products that are not worth tiling, for which every nest but the last is kept.
    """
    kernel = launch.kernel
    kept, swept = merged(loop for nest in launch.nests[:-1] for loop in nest), merged(launch.nests[-1])
    moving = [address for address in kernel.addresses if kernel.swept[address]]

    def cheapest(loops: Sequence[Loop], per_line: int) -> tuple[float, Loop]:
        costs = [(vector_cost(kernel, loop, moving, target, per_line), loop) for loop in reversed(loops)]
        return min(costs, key=lambda pair: pair[0])

    row_cost, along = cheapest(swept or [single_point(kernel.swept)], ROW_COST * len(kernel.sweeps))
    # Without a sweep, nothing hides the cost of starting a line of columns.
    column_cost, across = cheapest(kept, 0 if swept else ROW_COST) if kept and not general else (math.inf, None)
    if across is not None and column_cost * COLUMN_PENALTY < row_cost:
        schedule = _schedule_columns(kernel, without(kept, across), across, swept, target)
    else:
        schedule = _schedule_rows(kernel, kept, without(swept, along), along, moving, general)
    total = points(*launch.nests)
    schedule.arguments.set(streaming=bool(kernel.swept_stores) and should_stream(kernel, launch.buffers, total))
    return schedule


def _phases(kernel: Kernel, tiles: int, chunks: int) -> list[int]:
    """Return each phase's number of tasks. A split launch has a phase for each sweep, and a last one that stores."""
    if chunks == 1:
        return [tiles]
    storing_tasks = tiles * chunks if kernel.swept_stores else tiles
    return [tiles * chunks] * len(kernel.sweeps) + [storing_tasks]


def _schedule_rows(
    kernel: Kernel, kept: Sequence[Loop], segments: Sequence[Loop], vector: Loop, moving: list[int], general: bool
) -> Schedule:
    """Give each task `height` whole rows, or if there are only a few long rows, one chunk of one.

    `vector` is the swept loop that the lanes follow, and `segments` are the other swept loops.
    """
    count, segment_count = points(kept), points(segments)
    length, cost = segment_count * vector.length, point_cost(kernel)
    chunks = max(min(length // CHUNK_POINTS, MAX_CHUNKS), 1) if count < FEW_TILES and not general else 1
    height = 1 if chunks > 1 else max(task_points(count, length * cost + 16 * ROW_COST), 1)
    arguments = Arguments()
    # A chunk covers a span of the vector axis and a span of the segments. At most one of them is ever cut.
    arguments.set(vector_step=0, vector_span=vector.length, segments_step=0, segments_span=segment_count)
    if chunks > 1:
        by_segments = segment_count >= chunks or vector.length < CHUNK_POINTS
        name, total = ("segments", segment_count) if by_segments else ("vector", vector.length)
        span = round_up(ceil_div(total, chunks), 1 if by_segments else 1024)
        arguments.set(**{f"{name}_step": span, f"{name}_span": span})
        chunks = ceil_div(total, span)
    segmented = bool(segments) or general
    caches = chunks == 1 and not segmented and length <= CACHED_LENGTH and bool(worth_caching(kernel))
    pitch = 8 * round_up(length + MAX_LANES, MAX_LANES)  # This is in bytes, with room for elements of any type.
    arguments.set_axis("vector", vector)
    arguments.set_lines("lines", kept, len(kernel.swept))
    arguments.set_lines("segments", segments, len(kernel.swept))
    arguments.set(height=height, line_count=count, segment_count=segment_count, chunks=chunks, cached_pitch=pitch)
    return Schedule(
        RowsVariant(stride_kinds(kernel, vector, moving, general), segmented, chunks > 1, caches),
        arguments,
        _phases(kernel, ceil_div(count, height), chunks),
        count * (length * cost + ROW_COST),
        scratch_bytes=pitch * len(worth_caching(kernel)) if caches else 0,
        shared_bytes=8 * count * chunks * sum(map(len, kernel.sweeps)) if chunks > 1 else 0,
    )


def _schedule_columns(
    kernel: Kernel, lines: Sequence[Loop], vector: Loop, swept: Sequence[Loop], target: Target
) -> Schedule:
    """Give each task a strip of `width` columns in `height` lines, or if strips are few, one chunk of a strip's rows.

    `vector` is the kept loop that the lanes follow, and `lines` are the other kept loops. A strip is as wide as the
    caches allow, because wide strips read memory in long runs.
    """
    count, rows, cost = points(lines), points(swept), point_cost(kernel)
    total = count * vector.length * rows
    # Without our prefetching, one sum gains more from long runs of memory than it loses in the cache (Zen 3, GEMV).
    widest = STRIP_WIDTH
    if len(scratch_values(kernel)) <= 1:
        widest *= 2 if target.has_avx512 else 4
    passes = len(kernel.sweeps) + bool(kernel.swept_stores)
    if passes > 1 and rows * 2 * MAX_LANES <= STRIP_POINTS:
        widest = min(widest, STRIP_POINTS // max(rows, 1))
    strips = max(ceil_div(vector.length, widest), 1)
    strips = round_up(strips, 8) if strips > 8 else strips  # This gives the threads equal shares.
    chunks, tiles = 1, max(count * strips, 1)
    if tiles < FEW_TILES and total >= 4 * CHUNK_POINTS:
        chunks = max(min(total // CHUNK_POINTS // tiles, math.isqrt(rows // 64), MAX_CHUNKS // tiles), 1)
        strips = max(strips, min(ceil_div(FEW_TILES, count * chunks), vector.length // 1024))
    width = round_up(ceil_div(max(vector.length, 1), strips), MAX_LANES)
    height = 1 if chunks > 1 else task_points(count, min(width, vector.length) * (rows + 1) * cost)
    chunk_rows = round_up(ceil_div(max(rows, 1), chunks), 8)
    chunks, across = ceil_div(max(rows, 1), chunk_rows), ceil_div(vector.length, width)
    pitch = 8 * (width + MAX_LANES)  # This is in bytes, with room for elements of any type.
    arguments = Arguments()
    arguments.set_axis("vector", vector)
    arguments.set_lines("lines", lines, len(kernel.swept))
    arguments.set_lines("rows", swept, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count, pitch=pitch)
    arguments.set(chunks=chunks, chunk_rows=chunk_rows, row_count=rows)
    return Schedule(
        ColumnsVariant(stride_kinds(kernel, vector, kernel.addresses), chunks > 1),
        arguments,
        _phases(kernel, across * ceil_div(count, height), chunks),
        count * vector.length * (rows + 1) * cost,
        scratch_bytes=pitch * 2 * len(scratch_values(kernel)),
        shared_bytes=pitch * count * across * chunks * sum(map(len, kernel.sweeps)) if chunks > 1 else 0,
    )
