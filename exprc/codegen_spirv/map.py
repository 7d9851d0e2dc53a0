"""The map form, where an invocation takes one point or four, and the scatter form, where it takes a line in order."""

from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE, Limits
from exprc.codegen_spirv.limits.ranges import Window
from exprc.codegen_spirv.schedule import (
    GENERAL_DEPTH,
    GENERAL_SERIAL_DEPTH,
    LANES,
    Schedule,
    coalescing,
    loop_arguments,
    padded,
    point_steps,
    vector_windows,
)
from exprc.ir.kernel.kernel import Form, operands_of
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.loop_nests import merged
from exprc.support.sizes import ceil_div


@dataclass(frozen=True)
class MapTraversal:
    depth: int
    ordered_depth: int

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


def schedule_map(launch: Launch, windows: Sequence[Window], limits: Limits, general: bool) -> Schedule:
    kernel = launch.kernel
    loops = coalescing(kernel, merged(launch.nests[-1]), kernel.addresses)
    ordered = merged(launch.nests[0], reorder=False)[::-1] if kernel.form is Form.SCATTER else []
    if general:
        loops = padded(kernel, loops, GENERAL_DEPTH)
        ordered = padded(kernel, ordered, GENERAL_SERIAL_DEPTH * (kernel.form is Form.SCATTER))
    point = point_steps(kernel) + 1
    vectors = (
        []
        if general or ordered or LANES * point >= limits.loop_steps
        else vector_windows(launch, windows, loops[0], loops[1:])
    )
    arguments = loop_arguments("point", loops, bool(vectors)) | loop_arguments("turn", ordered)
    groups, steps = ceil_div(arguments["point_count"], GROUP_SIZE), point * (LANES if vectors else points(ordered)) + 1
    return Schedule(MapTraversal(len(loops), len(ordered)), arguments, groups, steps, vectors)
