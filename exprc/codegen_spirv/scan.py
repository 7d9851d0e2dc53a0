"""The scan form. An invocation takes one line through all of its steps, and holds that line's sums."""

from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal, spell, suffix, vector_type
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.schedule import (
    FULL_OCCUPANCY,
    GENERAL_DEPTH,
    Schedule,
    coalescing,
    loop_arguments,
    padded,
    point_steps,
)
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.scan import MAX_STATE, PLAIN_STEPS, scan_loops, scan_parts
from exprc.support.sizes import ceil_div

SMALL_STATE = 32
LEAST_SPAN = 128  # steps that repay two more dispatches
MAX_CHUNKS = 2048  # one invocation scans their totals


@dataclass(frozen=True)
class ScanTraversal:
    depth: int
    room: int  # for a line's sums. The loop over them has this bound, so that a driver can keep them in registers

    def write(self, writer: ShaderWriter) -> None:
        kernel, parts, line = writer.kernel, scan_parts(writer.kernel), writer.line
        dtype, operands = kernel.body[parts.number].dtype, parts.operands
        scalar, zero, result = glsl_type(dtype), literal(0, writer.held_as(dtype)), f"v{parts.number}"
        is_compensated = dtype.kind == "f" and "weights" not in operands
        held = vector_type(scalar, 2) if is_compensated else scalar
        each_sum = f"for (uint j = 0u; j < {self.room}u && j < {writer.argument('inner_count')}; j++)"

        def state(value: str) -> str:
            return f"{held}({value}, {zero})" if is_compensated else value

        def at_sum(outer: Scope, addresses: Addresses) -> Scope:
            return outer.at(writer.locate("inner", 1, "j", addresses, kernel.addresses))

        line(f"uint point = ({GROUP}) * {GROUP_SIZE}u + {LOCAL};")
        line(f"if (point >= {writer.argument('point_count')}) return;")
        first = Scope(writer, writer.locate("point", self.depth, "point", writer.offsets(), kernel.addresses))
        line(f"{held} sums[{self.room}];")
        with writer.block(each_sum):
            line(f"sums[j] = {state(at_sum(first, first.addresses).get(operands['start'].value))};")
        with writer.block(f"for (uint turn = 0u; turn < {writer.argument('step_count')}; turn++)"):
            index = "step_count - 1u - turn" if parts.reverse else "turn"
            step = first.at(writer.locate("step", 1, index, first.addresses, kernel.addresses))
            line(f"{scalar} {result} = {zero};")
            with writer.block(each_sum):
                scope = at_sum(step, step.addresses)
                values = {role: scope.get(part.value) for role, part in operands.items() if role != "start"}
                if "resets" in values:
                    line(f"if ({values['resets']}) sums[j] = {state(zero)};")
                term = values["terms"]
                term = f"({spell('multiply', dtype, term, values['factors'])})" if "factors" in values else term
                if is_compensated:
                    line(f"sums[j] = summed_{suffix(dtype)}(sums[j], {term});")
                else:
                    line(f"sums[j] = {spell('add', dtype, 'sums[j]', term)};")
                total = "sums[j].x" if is_compensated else "sums[j]"
                if "weights" in values:
                    total = spell("add", dtype, result, f"({spell('multiply', dtype, total, values['weights'])})")
                line(f"{result} = {total};")
            step.known.add(parts.number)
            step.store(kernel.stores)


def schedule_scan(launch: Launch, general: bool) -> Schedule:
    kernel, (steps, inner) = launch.kernel, scan_loops(launch)
    lines = padded(
        kernel, coalescing(kernel, merged(launch.nests[0]), kernel.addresses), GENERAL_DEPTH if general else 2
    )
    room = MAX_STATE if general or inner.length > SMALL_STATE else SMALL_STATE
    traversal = ScanTraversal(len(lines), room if "weights" in scan_parts(kernel).operands else 1)
    arguments = loop_arguments("point", lines) | loop_arguments("step", [steps]) | loop_arguments("inner", [inner])
    # Enough for the reduction that sums a chunk too, which then needs no stages of its own.
    loop_steps = (steps.length + 1) * (inner.length + 3) * (point_steps(kernel) + 4)
    chunks = 1 if general else max(min(steps.length // LEAST_SPAN, FULL_OCCUPANCY // points(lines), MAX_CHUNKS), 1)
    chunks = max(chunks, ceil_div(steps.length, PLAIN_STEPS)) if launch.nests[2] else chunks
    return Schedule(traversal, arguments, ceil_div(points(lines), GROUP_SIZE), loop_steps, chunks=chunks)
