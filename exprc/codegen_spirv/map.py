"""This module schedules the map form and writes its GLSL. An invocation takes one point or one vector of points.

A scatter may use the same traversal. An invocation then takes its point through all the ordered loops.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.schedule import (
    GENERAL_DEPTH,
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
from exprc.ir.kernel.launch import Launch, Loop, points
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
