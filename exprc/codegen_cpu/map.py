"""This module schedules and writes the map form, and the scatter form, which is a map whose lines run in order.

The lanes follow whichever loop is cheapest, and all other loops count lines. A task is a tile of `height` lines by
`width` points. A scatter's tile has every line, so that one thread makes all stores to an element, in order.
"""

from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.loops import Lines, VectorAxis
from exprc.codegen_cpu.schedule import (
    Arguments,
    Schedule,
    Stride,
    Strides,
    memory_addresses,
    point_cost,
    should_stream,
    single_point,
    stride_kinds,
    task_points,
    vector_cost,
)
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.loop_nests import merged, without
from exprc.support.sizes import ceil_div, round_up

# Starting a line costs about this many instructions.
LINE_COST = 6
# A strided operand touches a cache line per element. Tiles this narrow find it still cached for the next line.
STRIDED_WIDTH = 64


class MapVariant(FrozenRecord):
    """This variant computes and stores each line of its task's tile."""

    strides: Strides  # These run along the vector axis.

    def write(self, writer: KernelWriter) -> None:
        kernel, launch = writer.kernel, Scope.of_launch(writer)
        axis, lines = VectorAxis(writer, "vector", self.strides), Lines(writer, "lines", kernel.addresses)
        across, down = writer.task_coordinates("tiles_across")
        start, stop = writer.block_range(across, "width", axis.length)
        first_line, stop_line = writer.block_range(down, "height", writer.argument("line_count"))
        with lines.each(launch.offsets, first_line, stop_line) as offsets:
            store_line(launch.at(offsets), axis, kernel.stores, start, stop)
        finish_streaming(writer)


def schedule_map(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    return _schedule(launch, target, general, ordered=False)


def schedule_scatter(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    return _schedule(launch, target, general, ordered=True)


def _schedule(launch: Launch, target: Target, general: bool, ordered: bool) -> Schedule:
    """Choose the vector axis and the tile. With `ordered`, the loops of the launch's first nest keep their order."""
    kernel = launch.kernel
    loops = merged(launch.nests[-1])
    vector = min(
        reversed(loops),
        key=lambda loop: vector_cost(kernel, loop, kernel.addresses, target, LINE_COST),
        default=single_point([not ordered] * len(kernel.swept)),
    )
    ordered_loops = merged(launch.nests[0], reorder=False) if ordered else ()
    lines = (*without(loops, vector), *ordered_loops)
    strides, count = stride_kinds(kernel, vector, kernel.addresses, general), points(lines)
    total = count * vector.length
    per_task = task_points(total, point_cost(kernel))
    if count > 1 and any(strides[address] is Stride.ANY for address in memory_addresses(kernel)):
        width = STRIDED_WIDTH
    else:
        width = round_up(ceil_div(per_task, max(count, 1)) if ordered else per_task, 256)
    width = max(min(width, vector.length), 1)
    height = max(count if ordered else per_task // width, 1)

    arguments, across = Arguments(), ceil_div(vector.length, width)
    arguments.set_axis("vector", vector)
    arguments.set_lines("lines", lines, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count)
    arguments.set(streaming=not ordered and width >= 256 and should_stream(kernel, launch.buffers, total))
    return Schedule(MapVariant(strides), arguments, [across * ceil_div(count, height)], total * point_cost(kernel))
