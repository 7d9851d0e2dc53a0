"""This module schedules the scatter form. One task makes all the stores to an element, so they keep their order.

There are three ways to have many tasks. Independent points never share an element. A scatter whose turns may come in
any order gets partial tables, which adds such points. Failing both, the table is shared out by destination.
"""

from exprc.codegen_cpu.map import LINE_COST, STRIDED_WIDTH, cheapest_loop, schedule_map
from exprc.codegen_cpu.scatter.elements import BLOCK, INTERLEAVED_LINES, LONG_BLOCK, SCRATCH_BYTES, ElementsVariant
from exprc.codegen_cpu.scatter.rows import RowsVariant
from exprc.codegen_cpu.schedule import (
    TASK_WORK,
    Arguments,
    NewBuffer,
    Schedule,
    Stride,
    memory_addresses,
    point_cost,
    single_point,
    stride_kinds,
    task_points,
    vector_cost,
)
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged, without
from exprc.ir.kernel.scatter import (
    longest_turn_loop,
    may_have_partial_tables,
    partial_table_bytes,
    update_of,
    with_partial_tables,
)
from exprc.support.sizes import ceil_div, round_up

# A contiguous row of this many elements is worth a vector of its own.
SHORTEST_ROW = 8
# Updating one element by itself costs about this many additions in a vector.
ELEMENT_COST = 8
# A chunk has at least this many updates, which take some ten microseconds.
SHORTEST_CHUNK = 1 << 13
# It also has this many for each element of its table, so that filling and merging that adds about a tenth to its time.
UPDATES_PER_ELEMENT = 8
MAX_CHUNKS = 64
# Tables up to this size are updated several at a time, as they then fit the nearest cache together.
INTERLEAVED_TABLE_BYTES = 8 << 10
# From this size on, waiting for memory takes longer than reading every index once for each thread.
SHARED_OUT_TABLE_BYTES = 2 << 20
# From this size on, a row takes longer than the mispredicted branch that skips it.
SHARED_OUT_ROW_BYTES = 256


def split_scatter(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    """Give the scatter partial tables, if its turns may come in any order and far outnumber its elements."""
    if not may_have_partial_tables(launch):
        return [launch]
    most = points(*launch.nests) // max(SHORTEST_CHUNK, UPDATES_PER_ELEMENT * launch.table.size)
    chunks = min(most, longest_turn_loop(launch), MAX_CHUNKS)
    if chunks < 2:
        return [launch]
    return with_partial_tables(launch, 1 << (chunks.bit_length() - 1), new_buffer)  # Threads share these evenly.


def schedule_scatter(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Let the lanes run along the rows that the indices pick, or along the turns if there are no such rows."""
    kernel = launch.kernel
    turns, loops = merged(launch.nests[0], reorder=launch.table.takes_any_order), merged(launch.nests[1])
    if not (general or turns) and loops:
        return schedule_map(launch, target, threads, general)
    row = cheapest_loop(kernel, loops, target, single_point([False] * len(kernel.swept)))
    if general or not turns or update_of(kernel) is None:
        return _by_rows(launch, turns, loops, row, threads, general)
    inner = turns[-1]
    is_contiguous = row.strides[kernel.stores[0].address] == 1
    if row.length >= SHORTEST_ROW and is_contiguous:
        return _by_rows(launch, turns, loops, row, threads, general)
    by_row, by_turn = (vector_cost(kernel, loop, kernel.addresses, target, LINE_COST) for loop in (row, inner))
    if inner.length < SHORTEST_ROW and by_row < by_turn:
        return _by_rows(launch, turns, loops, row, threads, general)
    return _by_elements(launch, turns[:-1], inner, loops, threads)


def _by_rows(launch: Launch, turns: list[Loop], loops: list[Loop], row: Loop, threads: int, general: bool) -> Schedule:
    """A task has every line, but only `width` points of each, and only the rows that go to its part of the table."""
    kernel = launch.kernel
    lines = (*without(loops, row), *turns)
    strides, count = stride_kinds(kernel, row, kernel.addresses, general), points(lines)
    total = count * row.length
    if count > 1 and any(strides[address] is Stride.ANY for address in memory_addresses(kernel)):
        width = STRIDED_WIDTH
    else:
        width = round_up(ceil_div(task_points(total, point_cost(kernel)), max(count, 1)), 256)
    width = max(min(width, row.length), 1)

    arguments, across = Arguments(), ceil_div(row.length, width)
    work = total * point_cost(kernel)
    row_bytes = width * kernel.buffers[kernel.stores[0].buffer].size
    parts = _parts(threads, across, work) if row_bytes >= SHARED_OUT_ROW_BYTES else 1
    arguments.set_axis("vector", row)
    arguments.set_lines("lines", lines, len(kernel.swept))
    arguments.set(width=width, parts=parts, line_count=count, streaming=False)
    return Schedule(RowsVariant(strides), arguments, [across * parts if count else 0], work)


def _by_elements(launch: Launch, runs: list[Loop], inner: Loop, loops: list[Loop], threads: int) -> Schedule:
    """A task has every turn for `height` independent points. `runs` are the loops of turns around the `inner` one."""
    kernel, count = launch.kernel, points(loops)
    turn_count, cost = points(runs) * inner.length, point_cost(kernel) + ELEMENT_COST
    table_bytes, address = partial_table_bytes(launch), kernel.stores[0].address
    # Points whose elements lie side by side, as those of a short row do, stay together.
    together = points([loop for loop in loops if abs(loop.strides[address]) < SHORTEST_ROW])
    interleaved = min(INTERLEAVED_LINES, ceil_div(count, threads)) if table_bytes <= INTERLEAVED_TABLE_BYTES else 1
    wanted = task_points(count * turn_count, cost) // max(turn_count, 1)
    height = round_up(max(wanted, 1), max(together, interleaved, 1))

    arguments, tiles, work = Arguments(), ceil_div(count, height), count * turn_count * cost
    is_slow_to_reach = table_bytes >= SHARED_OUT_TABLE_BYTES and point_cost(kernel) <= 4 * ELEMENT_COST
    parts = _parts(threads, tiles, work) if is_slow_to_reach else 1
    arguments.set_axis("vector", inner)
    arguments.set_lines("runs", runs, len(kernel.swept))
    arguments.set_lines("lines", loops, len(kernel.swept))
    arguments.set(height=height, parts=parts, line_count=count, run_count=points(runs))
    arguments.set(block=LONG_BLOCK if parts > 1 else BLOCK)
    variant = ElementsVariant(stride_kinds(kernel, inner, kernel.addresses))
    return Schedule(variant, arguments, [tiles * parts if turn_count else 0], work, SCRATCH_BYTES)


def _parts(threads: int, tasks: int, work: int) -> int:
    """Return how many parts to share the table out in. Each reads all indices, so there is at most one a thread."""
    return max(min(threads // max(tasks, 1), work // (4 * TASK_WORK)), 1)
