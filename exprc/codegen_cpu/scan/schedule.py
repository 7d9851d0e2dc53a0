"""Schedules the scan form. Sizes alone decide which loop the lanes follow, and whether the steps are split."""

from exprc.codegen_cpu.scan.interleaved import SerialScanVariant
from exprc.codegen_cpu.scan.strips import BLOCK, Panel, ScanVariant, scan_lanes, scratch_elements
from exprc.codegen_cpu.schedule import (
    Arguments,
    NewBuffer,
    Schedule,
    classify,
    point_cost,
    scattered,
    streams,
    task_points,
)
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.loop_nests import merged, without
from exprc.ir.kernel.scan import PLAIN_STEPS, scan_loops, scan_parts, split_steps
from exprc.support.sizes import ceil_div, round_up

FEW_LINES = 16  # fewer leave lanes idle, so the steps are cut into chunks
CHUNKS, LEAST_SPAN = 256, 64
SHORT_BLOCK = 16  # steps, where each is a stream of memory or a panel is large
STRIP_WIDTH = 512  # lines, where memory runs across them
ENOUGH_TASKS = 8
SERIAL_LINES, SERIAL_COST = range(2, 9), 12  # a costlier body gains more from lanes than their gathering takes


def _serial_lines(launch: Launch) -> Loop | None:
    """The loop over the lines, if they are best added an element at a time."""
    kernel, loops, steps = launch.kernel, merged(launch.nests[0]), scan_loops(launch)[0]
    if len(loops) != 1 or loops[0].length not in SERIAL_LINES or steps.length < FEW_LINES * LEAST_SPAN:
        return None
    is_cheap = "weights" not in scan_parts(kernel).operands and point_cost(kernel) <= SERIAL_COST
    return loops[0] if is_cheap and scattered(kernel, steps, kernel.addresses) else None


def _step_span(launch: Launch) -> int | None:
    """An odd number of cache lines, so that chunks which run side by side share no set."""
    if _serial_lines(launch):
        return None
    steps = points(launch.nests[1])
    longest = PLAIN_STEPS if launch.nests[2] else steps
    is_few = 0 < points(launch.nests[0]) < FEW_LINES and steps >= FEW_LINES * LEAST_SPAN
    span = min(max(steps // CHUNKS, LEAST_SPAN) if is_few else steps, longest // 2 if steps > longest else steps)
    return round_up(span - 16, 32) + 16 if span < steps else None


def split_scan(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    span = _step_span(launch)
    return list(split_steps(launch, span, new_buffer)) if span else [launch]


def schedule_scan(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    kernel, parts, loops = launch.kernel, scan_parts(launch.kernel), merged(launch.nests[0])
    (steps, inner), size = scan_loops(launch), kernel.body[parts.number].dtype.size
    lanes, arguments = scan_lanes(target, size), Arguments()
    if not general and (few := _serial_lines(launch)):
        arguments.axis("vector", few)
        arguments.axis("steps", steps)
        return Schedule(SerialScanVariant(few.length), arguments, [1], 8 * few.length * steps.length)

    def variant_for(vector: Loop) -> ScanVariant:
        axes = {"vector": vector, "steps": steps, "inner": inner}
        panels = [(x, _panel(kernel, part.addresses, axes, general, x)) for x, part in parts.operands.items()]
        return ScanVariant(tuple(panels), _panel(kernel, parts.epilogue, axes, general, "sums"))

    def cost(vector: Loop) -> float:
        variant, axes, total = variant_for(vector), {"vector": vector, "steps": steps}, 2.0 * inner.length
        for role, panel in (*variant.panels, ("sums", variant.epilogue)):
            if panel.by_line and role != "start":
                addresses = parts.operands[role].addresses if role in parts.operands else parts.epilogue
                each = 1 + 4 * (panel.along == "steps") + 2 * lanes * scattered(kernel, axes[panel.along], addresses)
                total += each * (inner.length if panel.by_inner else 1)
        return total * round_up(vector.length, lanes) / max(vector.length, 1)

    vector = min(reversed(loops), key=cost, default=unit_loop(len(kernel.swept)))
    variant, lines = variant_for(vector), without(loops, vector)
    count, work = points(lines), steps.length * (inner.length + point_cost(kernel))
    runs_across = variant.epilogue.along == "vector"
    width = lanes
    if runs_across or inner.length > 1:  # a wider strip reads longer runs, and shares its panels
        strips = max(ceil_div(vector.length, STRIP_WIDTH), min(ENOUGH_TASKS // max(count, 1), vector.length // 128), 1)
        width = round_up(ceil_div(max(vector.length, 1), strips), lanes)
    is_large = any(panel.by_line and panel.by_inner for role, panel in variant.panels if role != "start")
    block = SHORT_BLOCK if is_large or (runs_across and inner.length == 1) else BLOCK
    height, across = task_points(count, min(width, vector.length) * work), ceil_div(vector.length, width)
    for name, loop in (("vector", vector), ("steps", steps), ("inner", inner)):
        arguments.axis(name, loop)
    arguments.lines("lines", lines, len(kernel.swept))
    arguments.set(width=width, height=height, tiles_across=across, line_count=count, block=block)
    arguments.set(streaming=streams(kernel, launch.buffers, points(*launch.nests[:2])))
    scratch = arguments.scratch(scratch_elements(variant, lanes, width, block, inner.length), size)
    tasks = across * ceil_div(count, height) * bool(steps.length)
    return Schedule(variant, arguments, [tasks], count * vector.length * work, scratch)


def _panel(kernel: Kernel, addresses: list[int], axes: dict[str, Loop], general: bool, role: str) -> Panel:
    def moves(name: str) -> bool:
        return general or any(axes[name].strides[address] for address in addresses)

    by_line, by_inner = role in ("start", "sums") or moves("vector"), role != "sums" and moves("inner")
    choices = (
        ["vector"]
        if general or role == "start"
        else ["vector", "steps"]
        if by_line
        else ["steps", *["inner"] * by_inner]
    )
    along = min(choices, key=lambda name: (axes[name].length == 1, scattered(kernel, axes[name], addresses)))
    return Panel(along, classify(kernel, axes[along], addresses, general), by_line, by_inner)
