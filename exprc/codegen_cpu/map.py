"""This module schedules and writes the map form.

The lanes follow whichever loop is cheapest, and all other loops count lines. A task is a tile of `height` lines by
`width` points.
"""

from collections.abc import Sequence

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
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points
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


def cheapest_loop(kernel: Kernel, loops: Sequence[Loop], target: Target, default: Loop) -> Loop:
    """Return the loop along which vectors cost the least."""
    return min(
        reversed(loops),
        key=lambda loop: vector_cost(kernel, loop, kernel.addresses, target, LINE_COST),
        default=default,
    )


def schedule_map(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Choose the vector axis and the tile, for the loops of the launch's last nest."""
    kernel = launch.kernel
    loops = merged(launch.nests[-1])
    vector = cheapest_loop(kernel, loops, target, single_point([True] * len(kernel.swept)))
    lines = without(loops, vector)
    strides, count = stride_kinds(kernel, vector, kernel.addresses, general), points(lines)
    total = count * vector.length
    per_task = task_points(total, point_cost(kernel))
    if count > 1 and any(strides[address] is Stride.ANY for address in memory_addresses(kernel)):
        width = STRIDED_WIDTH
    else:
        width = round_up(per_task, 256)
    width = max(min(width, vector.length), 1)
    height = max(per_task // width, 1)

    arguments, across = Arguments(), ceil_div(vector.length, width)
    arguments.set_axis("vector", vector)
    arguments.set_lines("lines", lines, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count)
    arguments.set(streaming=width >= 256 and should_stream(kernel, launch.buffers, total))
    return Schedule(MapVariant(strides), arguments, [across * ceil_div(count, height)], total * point_cost(kernel))
