"""This module schedules the map and scatter forms and writes their GLSL.

In a map, an invocation takes one point or one vector of points. In a scatter, it takes one independent point through
all the *turns*, which are the points of the ordered loops, so that stores to one element happen in the right order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.splitting import halves
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.schedule import (
    GENERAL_DEPTH,
    GENERAL_SERIAL_DEPTH,
    Schedule,
    ScheduleOptions,
    coalescing_order,
    loop_arguments,
    padded,
    point_loop_steps,
    vector_windows,
)
from exprc.codegen_spirv.variant import LANES, Traversal
from exprc.ir.kernel.kernel import operands_of
from exprc.ir.kernel.launch import Launch, Loop, NewBuffer, points
from exprc.ir.kernel.loop_nests import merged
from exprc.support.sizes import ceil_div


@dataclass(frozen=True)
class MapTraversal(Traversal):
    depth: int  # This is the number of independent loops.
    ordered_depth: int  # This is the number of loops that each invocation runs in order. A map has none.

    def write(self, writer: ShaderWriter) -> None:
        kernel = writer.kernel
        writer.line(f"uint point = ({GROUP}) * {GROUP_SIZE}u + {LOCAL};")
        writer.line(f"if (point >= {writer.argument('point_count')}) return;")
        addresses = writer.locate("point", self.depth, "point", writer.offsets(), kernel.addresses)
        if not self.ordered_depth:
            with Scope(writer, addresses).each_lane(operands_of(kernel.stores), kernel.stores) as scope:
                scope.store(kernel.stores)
            return
        with writer.block(f"for (uint turn = 0u; turn < {writer.argument('turn_count')}; turn++)"):
            turn = writer.locate("turn", self.ordered_depth, "turn", addresses, kernel.addresses)
            Scope(writer, turn).store(kernel.stores)


def schedule_map(
    launch: Launch, windows: Sequence[Window], options: ScheduleOptions, ordered: Sequence[Loop] = ()
) -> Schedule:
    """Deal the points of the launch's last nest to invocations, each of which runs the `ordered` loops."""
    kernel = launch.kernel
    loops = coalescing_order(kernel, merged(launch.nests[-1]), kernel.addresses)
    if options.general:
        loops = padded(kernel, loops, GENERAL_DEPTH)
    steps_per_point = point_loop_steps(kernel) + 1
    may_vectorise = not options.general and not ordered and LANES * steps_per_point < options.limits.loop_steps
    vectors = vector_windows(launch, windows, loops[0], loops[1:]) if may_vectorise else []
    arguments = loop_arguments("point", loops, bool(vectors)) | loop_arguments("turn", ordered)
    groups = ceil_div(arguments["point_count"], GROUP_SIZE)
    loop_steps = steps_per_point * (LANES if vectors else points(ordered)) + 1
    return Schedule(MapTraversal(len(loops), len(ordered)), arguments, groups, loop_steps, vectors)


def schedule_scatter(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    ordered = merged(launch.nests[0], reorder=False)[::-1]
    if options.general:
        ordered = padded(launch.kernel, ordered, GENERAL_SERIAL_DEPTH)
    return schedule_map(launch, windows, options, ordered)


def split_scatter(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: int) -> Iterable[Launch] | None:
    """Cut the turns in two, whatever `chunks` is. The dispatcher cuts each half again if it is still too long."""
    turns = launch.nests[0]
    if points(turns) <= 1:
        return None
    outermost = next(level for level, loop in enumerate(turns) if loop.length > 1)
    return halves(launch, 0, outermost)
