"""Schedules the reduce form: which way lanes run, and whether a sweep is split. Sizes alone decide, never threads."""

import math
from collections.abc import Sequence

from exprc.codegen_cpu.reduce.columns import ColumnsVariant, held_values
from exprc.codegen_cpu.reduce.rows import RowsVariant, worth_keeping
from exprc.codegen_cpu.schedule import (
    Arguments,
    Schedule,
    classify,
    point_cost,
    single_point,
    streams,
    task_points,
    vector_cost,
)
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import MAX_LANES
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged, without
from exprc.support.sizes import ceil_div, round_up

ROW_COST = 30  # instructions to start a sweep and fold its lanes together
COLUMN_PENALTY = 1.1  # on a near tie, rows win: their state stays in registers
FEW_TILES = 16  # with fewer, threads are fed by splitting the sweeps
MAX_CHUNKS = 64  # every later phase folds all of a row's partial results again
CHUNK_POINTS = 1 << 15
KEPT_LENGTH = 1 << 16  # the longest row whose costly values stay in the second-level cache
STRIP_WIDTH = 2048  # columns whose totals stay in the first-level cache
STRIP_POINTS = 1 << 17  # what several sweeps find again in the second-level cache


def schedule_reduce(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Also takes the contractions that are too thin to tile, for which every nest but the last is kept."""
    kernel = launch.kernel
    kept, swept = merged(loop for nest in launch.nests[:-1] for loop in nest), merged(launch.nests[-1])
    moving = [address for address in kernel.addresses if kernel.swept[address]]

    def cheapest(loops: Sequence[Loop], per_line: int) -> tuple[float, Loop]:
        costs = [(vector_cost(kernel, loop, moving, target, per_line), loop) for loop in reversed(loops)]
        return min(costs, key=lambda pair: pair[0])

    row_cost, along = cheapest(swept or [single_point(kernel.swept)], ROW_COST * len(kernel.sweeps))
    if kept and not general and (across := cheapest(kept, 0))[0] * COLUMN_PENALTY < row_cost:
        schedule = _by_columns(kernel, without(kept, across[1]), across[1], swept, target)
    else:
        schedule = _by_rows(kernel, kept, without(swept, along), along, moving, general)
    total = points(*launch.nests)
    schedule.arguments.set(streaming=bool(kernel.swept_stores) and streams(kernel, launch.buffers, total))
    return schedule


def _phases(kernel: Kernel, tiles: int, chunks: int) -> list[int]:
    if chunks == 1:
        return [tiles]
    return [tiles * chunks] * len(kernel.sweeps) + [tiles * (chunks if kernel.swept_stores else 1)]


def _by_rows(
    kernel: Kernel, kept: Sequence[Loop], segments: Sequence[Loop], vector: Loop, moving: list[int], general: bool
) -> Schedule:
    count, segment_count = points(kept), points(segments)
    length, cost = segment_count * vector.length, point_cost(kernel)
    chunks = max(min(length // CHUNK_POINTS, MAX_CHUNKS), 1) if count < FEW_TILES and not general else 1
    height = 1 if chunks > 1 else max(task_points(count, length * cost + 16 * ROW_COST), 1)
    arguments = Arguments()
    arguments.set(vector_step=0, vector_span=vector.length, segments_step=0, segments_span=segment_count)
    if chunks > 1:
        by_segments = segment_count >= chunks or vector.length < CHUNK_POINTS
        name, total = ("segments", segment_count) if by_segments else ("vector", vector.length)
        span = round_up(ceil_div(total, chunks), 1 if by_segments else 1024)
        arguments.set(**{f"{name}_step": span, f"{name}_span": span})
        chunks = ceil_div(total, span)
    segmented = bool(segments) or general
    keeps = chunks == 1 and not segmented and length <= KEPT_LENGTH and bool(worth_keeping(kernel))
    pitch = 8 * round_up(length + MAX_LANES, MAX_LANES)
    arguments.axis("vector", vector)
    arguments.lines("lines", kept, len(kernel.swept))
    arguments.lines("segments", segments, len(kernel.swept))
    arguments.set(height=height, line_count=count, segment_count=segment_count, chunks=chunks, kept_pitch=pitch)
    return Schedule(
        RowsVariant(classify(kernel, vector, moving, general), segmented, chunks > 1, keeps),
        arguments,
        _phases(kernel, ceil_div(count, height), chunks),
        count * (length * cost + ROW_COST),
        scratch_bytes=pitch * len(worth_keeping(kernel)) * keeps,
        shared_bytes=8 * count * chunks * sum(map(len, kernel.sweeps)) * (chunks > 1),
    )


def _by_columns(kernel: Kernel, lines: Sequence[Loop], vector: Loop, swept: Sequence[Loop], target: Target) -> Schedule:
    count, rows, cost = points(lines), points(swept), point_cost(kernel)
    total = count * vector.length * rows
    # Without our prefetching, one sum gains more from long runs of memory than it loses in the cache (Zen 3, GEMV).
    widest = STRIP_WIDTH * (1 if len(held_values(kernel)) > 1 else 2 if target.has_avx512 else 4)
    if len(kernel.sweeps) + bool(kernel.swept_stores) > 1 and rows * 2 * MAX_LANES <= STRIP_POINTS:
        widest = min(widest, STRIP_POINTS // max(rows, 1))
    strips = max(ceil_div(vector.length, widest), 1)
    strips = round_up(strips, 8) if strips > 8 else strips  # so that threads get equal shares
    chunks = 1
    if (tiles := max(count * strips, 1)) < FEW_TILES and total >= 4 * CHUNK_POINTS:
        chunks = max(min(total // CHUNK_POINTS // tiles, math.isqrt(rows // 64), MAX_CHUNKS // tiles), 1)
        strips = max(strips, min(ceil_div(FEW_TILES, count * chunks), vector.length // 1024))
    width = round_up(ceil_div(max(vector.length, 1), strips), MAX_LANES)
    height = 1 if chunks > 1 else task_points(count, min(width, vector.length) * (rows + 1) * cost)
    chunk_rows = round_up(ceil_div(max(rows, 1), chunks), 8)
    chunks, across, pitch = ceil_div(max(rows, 1), chunk_rows), ceil_div(vector.length, width), 8 * (width + MAX_LANES)
    arguments = Arguments()
    arguments.axis("vector", vector)
    arguments.lines("lines", lines, len(kernel.swept))
    arguments.lines("rows", swept, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count, pitch=pitch)
    arguments.set(chunks=chunks, chunk_rows=chunk_rows, row_count=rows)
    return Schedule(
        ColumnsVariant(classify(kernel, vector, kernel.addresses), chunks > 1),
        arguments,
        _phases(kernel, across * ceil_div(count, height), chunks),
        count * vector.length * (rows + 1) * cost,
        scratch_bytes=pitch * 2 * len(held_values(kernel)),
        shared_bytes=pitch * count * across * chunks * sum(map(len, kernel.sweeps)) * (chunks > 1),
    )
