"""This module deals the lines of a scan to invocations, and decides when its steps should be cut into chunks."""

from collections.abc import Iterable, Sequence

from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.scan.lines import ScanTraversal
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
from exprc.ir.kernel.launch import Launch, NewBuffer, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.scan import MAX_STATE, PLAIN_STEPS, scan_loops, scan_parts, split_steps
from exprc.support.sizes import ceil_div

SMALL_STATE = 32  # A weighted scan with at most this many sums gets a variant that needs fewer registers.
CHUNK_STEPS = 128  # A chunk needs this many steps to repay two more dispatches.
MAX_CHUNKS = 2048  # One invocation scans the totals of all the chunks of a line.
SHORTEST_CHUNK = 2  # With chunks of one step, the scan of their totals would be as long as the original.


def schedule_scan(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    kernel, general = launch.kernel, options.general
    steps, inner = scan_loops(launch)
    lines = coalescing_order(kernel, merged(launch.nests[0]), kernel.addresses)
    lines = padded(kernel, lines, GENERAL_DEPTH if general else 2)
    max_state = 1
    if "weights" in scan_parts(kernel).operands:
        max_state = MAX_STATE if general or inner.length > SMALL_STATE else SMALL_STATE
    arguments = loop_arguments("point", lines) | loop_arguments("step", [steps]) | loop_arguments("inner", [inner])
    # This bound also covers the reduction that sums a chunk, which then needs no stages of its own.
    loop_steps = (steps.length + 1) * (inner.length + 3) * (point_loop_steps(kernel) + 4)
    chunks = 1 if general else max(min(steps.length // CHUNK_STEPS, FULL_OCCUPANCY // points(lines), MAX_CHUNKS), 1)
    if launch.nests[2]:  # Sums along an inner loop are not compensated, so chunks must bound their error.
        chunks = max(chunks, ceil_div(steps.length, PLAIN_STEPS))
    groups = ceil_div(points(lines), GROUP_SIZE)
    return Schedule(ScanTraversal(len(lines), max_state), arguments, groups, loop_steps, chunks=chunks)


def split_scan(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: int) -> Iterable[Launch] | None:
    steps = points(launch.nests[1])
    if steps <= SHORTEST_CHUNK:
        return None
    return split_steps(launch, max(ceil_div(steps, chunks), SHORTEST_CHUNK), new_buffer)
