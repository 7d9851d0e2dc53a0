"""This module schedules the scan form, which computes prefix sums along the steps of independent lines.

The lanes normally run across lines (`strips.py`). With few lines, the steps are first cut into chunks that count as
lines of their own, unless the lines are best added an element at a time (`interleaved.py`). Sizes alone decide all of
this, so the number of threads changes no bits.
"""

from exprc.codegen_cpu.scan.interleaved import InterleavedScanVariant
from exprc.codegen_cpu.scan.strips import BLOCK_STEPS, Panel, StripScanVariant, scan_lanes, scratch_elements
from exprc.codegen_cpu.schedule import (
    Arguments,
    NewBuffer,
    Schedule,
    point_cost,
    scattered,
    should_stream,
    stride_kinds,
    task_points,
)
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.loop_nests import merged, without
from exprc.ir.kernel.scan import PLAIN_STEPS, scan_loops, scan_parts, split_steps
from exprc.support.sizes import ceil_div, round_up

FEW_LINES = 16  # Fewer lines leave lanes idle, so their steps are cut into chunks.
CHUNKS, MIN_SPAN = 256, 64  # They are cut into about this many chunks, of at least so many steps.
SHORT_BLOCK_STEPS = 16  # A block has only this many steps where each is a stream of memory, or a panel is large.
STRIP_WIDTH = 512  # A strip has at most this many lines.
ENOUGH_TASKS = 8  # Wide strips are made narrower to bring a launch up to this many tasks.
INTERLEAVED_LINES = range(2, 9)  # `InterleavedScanVariant` takes so many lines.
INTERLEAVED_MAX_COST = 12  # A costlier body gains more from vectors than it takes to gather their lanes.


def _interleaved_lines(launch: Launch) -> Loop | None:
    """Return the loop over the lines if they are few, long, cheap and strided along the steps, and otherwise None."""
    kernel, loops, steps = launch.kernel, merged(launch.nests[0]), scan_loops(launch)[0]
    if len(loops) != 1 or loops[0].length not in INTERLEAVED_LINES or steps.length < FEW_LINES * MIN_SPAN:
        return None
    is_cheap = "weights" not in scan_parts(kernel).operands and point_cost(kernel) <= INTERLEAVED_MAX_COST
    return loops[0] if is_cheap and scattered(kernel, steps, kernel.addresses) else None


def _step_span(launch: Launch) -> int | None:
    """Return how many steps make one chunk, or None if the steps are not cut.

    They are cut if there are few lines, or if a weighted scan is too long to add without compensation. The span is an
    odd number of cache lines of float32, so that chunks which run side by side share no cache set.
    """
    if _interleaved_lines(launch):
        return None
    lines, steps = points(launch.nests[0]), points(launch.nests[1])
    span = steps
    if 0 < lines < FEW_LINES and steps >= FEW_LINES * MIN_SPAN:
        span = max(steps // CHUNKS, MIN_SPAN)
    if launch.nests[2] and steps > PLAIN_STEPS:
        span = min(span, PLAIN_STEPS // 2)
    return round_up(span - 16, 32) + 16 if span < steps else None


def split_scan(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    """Return the launches that sum chunks of the steps, scan those sums and scan each chunk, or else just `launch`."""
    span = _step_span(launch)
    return list(split_steps(launch, span, new_buffer)) if span else [launch]


def schedule_scan(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Schedule a scan as one serial task if its few lines alternate in memory, and otherwise in strips."""
    lines = None if general else _interleaved_lines(launch)
    if lines is None:
        return _schedule_strips(launch, target, general)
    steps, arguments = scan_loops(launch)[0], Arguments()
    arguments.set_axis("vector", lines)
    arguments.set_axis("steps", steps)
    return Schedule(InterleavedScanVariant(lines.length), arguments, [1], 8 * lines.length * steps.length)


def _schedule_strips(launch: Launch, target: Target, general: bool) -> Schedule:
    """Run the lanes along the cheapest of the loops over lines, and give each task `height` strips of `width` lines."""
    kernel, parts, loops = launch.kernel, scan_parts(launch.kernel), merged(launch.nests[0])
    steps, inner = scan_loops(launch)
    size = kernel.body[parts.number].dtype.size
    lanes = scan_lanes(target, size)

    def variant_for(vector: Loop) -> StripScanVariant:
        axes = {"vector": vector, "steps": steps, "inner": inner}
        panels = [(role, _choose_panel(kernel, x.addresses, axes, general, role)) for role, x in parts.operands.items()]
        return StripScanVariant(tuple(panels), _choose_panel(kernel, parts.epilogue, axes, general, "sums"))

    def cost(vector: Loop) -> float:
        """Estimate the instructions for one step, with idle lanes counted, if the lanes run along `vector`."""
        variant, axes, total = variant_for(vector), {"vector": vector, "steps": steps}, 2.0 * inner.length
        for role, panel in (*variant.panels, ("sums", variant.epilogue)):
            if panel.by_line and role != "start":
                addresses = parts.operands[role].addresses if role in parts.operands else parts.epilogue
                transposing = 4 if panel.along == "steps" else 0
                gathering = 2 * lanes * scattered(kernel, axes[panel.along], addresses)
                total += (1 + transposing + gathering) * (inner.length if panel.by_inner else 1)
        return total * round_up(vector.length, lanes) / max(vector.length, 1)

    vector = min(reversed(loops), key=cost, default=unit_loop(len(kernel.swept)))
    variant, lines = variant_for(vector), without(loops, vector)
    count, work_per_line = points(lines), steps.length * (inner.length + point_cost(kernel))
    stores_across_lines = variant.epilogue.along == "vector"
    width = lanes
    if stores_across_lines or inner.length > 1:  # A wider strip reads longer runs, and its vectors share panels.
        for_threads = min(ENOUGH_TASKS // max(count, 1), vector.length // 128)
        strips = max(ceil_div(vector.length, STRIP_WIDTH), for_threads, 1)
        width = round_up(ceil_div(max(vector.length, 1), strips), lanes)
    has_large_panel = any(panel.by_line and panel.by_inner for role, panel in variant.panels if role != "start")
    block = SHORT_BLOCK_STEPS if has_large_panel or (stores_across_lines and inner.length == 1) else BLOCK_STEPS
    height, across = task_points(count, min(width, vector.length) * work_per_line), ceil_div(vector.length, width)

    arguments = Arguments()
    for name, loop in (("vector", vector), ("steps", steps), ("inner", inner)):
        arguments.set_axis(name, loop)
    arguments.set_lines("lines", lines, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count, block=block)
    arguments.set(streaming=should_stream(kernel, launch.buffers, points(*launch.nests[:2])))
    scratch = arguments.lay_out_scratch(scratch_elements(variant, lanes, width, block, inner.length), size)
    tasks = across * ceil_div(count, height) if steps.length else 0
    return Schedule(variant, arguments, [tasks], count * vector.length * work_per_line, scratch)


def _choose_panel(kernel: Kernel, addresses: list[int], axes: dict[str, Loop], general: bool, role: str) -> Panel:
    """Lay out one operand, or for the role "sums" the results, and pick the loop along which it gathers least."""

    def moves(name: str) -> bool:
        return general or any(axes[name].strides[address] for address in addresses)

    by_line = role in ("start", "sums") or moves("vector")
    by_inner = role != "sums" and moves("inner")
    if general or role == "start":
        choices = ["vector"]
    elif by_line:
        choices = ["vector", "steps"]
    else:
        choices = ["steps", "inner"] if by_inner else ["steps"]
    along = min(choices, key=lambda name: (axes[name].length == 1, scattered(kernel, axes[name], addresses)))
    return Panel(along, stride_kinds(kernel, axes[along], addresses, general), by_line, by_inner)
