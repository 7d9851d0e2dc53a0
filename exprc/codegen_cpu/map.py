"""The map form, and the scatter form, which is a map whose lines run in order. A task is a tile of lines."""

from dataclasses import dataclass

from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.schedule import (
    Arguments,
    Schedule,
    Stride,
    Strides,
    classify,
    memory_addresses,
    point_cost,
    single_point,
    streams,
    task_points,
    vector_cost,
)
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import KernelWriter, Lines, VectorAxis
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.loop_nests import merged, without
from exprc.support.sizes import ceil_div, round_up

LINE_COST = 6  # instructions to start a line
# A strided operand touches a cache line per element. Tiles this narrow find it still cached for the next line.
STRIDED_WIDTH = 64


@dataclass(frozen=True)
class MapVariant:
    strides: Strides

    def write(self, writer: KernelWriter) -> None:
        kernel, launch = writer.kernel, Scope.of_launch(writer)
        axis, lines = VectorAxis(writer, "vector", self.strides), Lines(writer, "lines", kernel.addresses)
        across, down = writer.split_task("tiles_across")
        start, stop = writer.block(across, "width", axis.length)
        with lines.each(launch.offsets, *writer.block(down, "height", writer.argument("line_count"))) as offsets:
            store_line(launch.at(offsets), axis, kernel.stores, start, stop)
        finish_streaming(writer)


def schedule_map(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    return _schedule(launch, target, general, ordered=False)


def schedule_scatter(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    return _schedule(launch, target, general, ordered=True)


def _schedule(launch: Launch, target: Target, general: bool, ordered: bool) -> Schedule:
    kernel = launch.kernel
    loops = merged(launch.nests[-1])
    vector = min(
        reversed(loops),
        key=lambda loop: vector_cost(kernel, loop, kernel.addresses, target, LINE_COST),
        default=single_point([not ordered] * len(kernel.swept)),
    )
    lines = (*without(loops, vector), *(merged(launch.nests[0], reorder=False) if ordered else ()))
    strides, count = classify(kernel, vector, kernel.addresses, general), points(lines)
    total = count * vector.length
    grain = task_points(total, point_cost(kernel))
    narrow = count > 1 and any(strides[address] is Stride.ANY for address in memory_addresses(kernel))
    width = STRIDED_WIDTH if narrow else round_up(ceil_div(grain, max(count, 1)) if ordered else grain, 256)
    width = max(min(width, vector.length), 1)
    height = max(count if ordered else grain // width, 1)

    arguments, across = Arguments(), ceil_div(vector.length, width)
    arguments.axis("vector", vector)
    arguments.lines("lines", lines, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count)
    arguments.set(streaming=not ordered and width >= 256 and streams(kernel, launch.buffers, total))
    return Schedule(MapVariant(strides), arguments, [across * ceil_div(count, height)], total * point_cost(kernel))
