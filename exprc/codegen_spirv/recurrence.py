"""This module schedules and writes the recurrence form. An invocation takes one line through all of its steps."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import literal, spell, variable_type
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.scan.schedule import CHUNK_STEPS, MAX_CHUNKS, SHORTEST_CHUNK, SMALL_STATE
from exprc.codegen_spirv.schedule import (
    FULL_OCCUPANCY,
    GENERAL_DEPTH,
    Schedule,
    ScheduleOptions,
    coalescing_order,
    loop_arguments,
    padded,
    point_loop_steps,
)
from exprc.codegen_spirv.variant import Traversal
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, NewBuffer, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.recurrence import in_parallel, in_sequence, recurrence_parts, running_total
from exprc.ir.kernel.scan import MAX_STATE, scan_loops
from exprc.support.sizes import ceil_div


@dataclass(frozen=True)
class RecurrenceTraversal(Traversal):
    depth: int  # This is the number of loops over the lines.
    max_state: int  # The inner loop has this bound, so that a driver can keep the carries in registers.

    def write(self, writer: ShaderWriter) -> None:
        kernel, parts, line = writer.kernel, recurrence_parts(writer.kernel), writer.line
        line(f"uint point = ({GROUP}) * {GROUP_SIZE}u + {LOCAL};")
        line(f"if (point >= {writer.argument('point_count')}) return;")
        first = Scope(writer, writer.locate("point", self.depth, "point", writer.offsets(), kernel.addresses))
        for carry in parts.starts:
            line(f"{variable_type(first.dtype(carry))} carry{carry}[{self.max_state}];")
        with self._each_state(first, ()) as scope:
            for carry, start in parts.starts.items():
                line(f"carry{carry}[j] = {scope.get(start)};")
        if not parts.sums:
            first.hoist(parts.state_roots, parts.changing)
        with writer.block(f"for (uint turn = 0u; turn < {writer.argument('step_count')}; turn++)"):
            swept = [address for address in kernel.addresses if kernel.swept[address]]
            self._write_step(first.at(writer.locate("step", 1, "turn", first.addresses, swept)))
        with self._each_state(first, parts.starts) as scope:
            scope.store(kernel.kept_stores)

    def _write_step(self, step: Scope) -> None:
        parts, line = recurrence_parts(step.kernel), step.writer.line
        for total in parts.sums:
            line(f"{variable_type(step.dtype(total))} v{total} = {literal(0, step.dtype(total))};")
        with self._each_state(step, parts.starts) as scope:
            for carry, update in parts.updates.items():
                line(f"carry{carry}[j] = {scope.get(update)};")
            for total, term in parts.sums.items():
                line(f"v{total} = {spell('add', step.dtype(total), f'v{total}', scope.get(term))};")
            scope.store(parts.state_stores)
        step.known.update(parts.sums)
        step.store(parts.sum_stores)

    @contextmanager
    def _each_state(self, outer: Scope, carries: Iterable[int]) -> Iterator[Scope]:
        """Yield the scope of each point `j` of the inner loop, in which these carries have their current values."""
        writer, has_loop = outer.writer, self.max_state > 1
        bound = f"j < {self.max_state}u && j < {writer.argument('inner_count')}" if has_loop else ""
        with writer.block(f"for (uint j = 0u; {bound}; j++)" if has_loop else ""):
            if has_loop:
                scope = outer.at(writer.locate("inner", 1, "j", outer.addresses, outer.kernel.addresses))
            else:
                writer.line("const uint j = 0u;")
                scope = outer.at(outer.addresses)
            for carry in carries:
                writer.line(f"{variable_type(scope.dtype(carry))} v{carry} = carry{carry}[j];")
                scope.known.add(carry)
            yield scope


def schedule_recurrence(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    kernel, general = launch.kernel, options.general
    steps, inner = scan_loops(launch)
    lines = coalescing_order(kernel, merged(launch.nests[0]), kernel.addresses)
    lines = padded(kernel, lines, GENERAL_DEPTH if general else 2)
    max_state, per_step = 1, point_loop_steps(kernel) + 1
    if recurrence_parts(kernel).sums:
        max_state = MAX_STATE if general or inner.length > SMALL_STATE else SMALL_STATE
        per_step *= inner.length + 2
    arguments = loop_arguments("point", lines) | loop_arguments("step", [steps]) | loop_arguments("inner", [inner])
    groups, loop_steps, chunks = ceil_div(points(lines), GROUP_SIZE), (steps.length + 2) * per_step, 1
    if _has_parallel_chunks(kernel) and not general:
        chunks = max(min(steps.length // CHUNK_STEPS, FULL_OCCUPANCY // points(lines), MAX_CHUNKS), 1)
    return Schedule(RecurrenceTraversal(len(lines), max_state), arguments, groups, loop_steps, chunks=chunks)


def _has_parallel_chunks(kernel: Kernel) -> bool:
    return running_total(kernel) is not None and not kernel.kept_stores


def split_recurrence(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: int) -> Iterable[Launch] | None:
    steps = points(launch.nests[1])
    if steps <= SHORTEST_CHUNK:
        return None
    cut = in_parallel if _has_parallel_chunks(launch.kernel) else in_sequence
    return cut(launch, max(ceil_div(steps, chunks), SHORTEST_CHUNK), new_buffer)
