"""This module schedules the recurrence form. No choice here changes a bit of the result.

The lanes normally run across lines (`strips.py`). With few lines and costly work beside the carries, they run along the
steps of that work (`single_lines.py`). They follow the steps too where those can be grouped (`running_totals.py`).
"""

from exprc.codegen_cpu.recurrence.running_totals import RunningTotalVariant
from exprc.codegen_cpu.recurrence.single_lines import PANEL_BYTES, SingleLineVariant, chain_of
from exprc.codegen_cpu.recurrence.strips import StripRecurrenceVariant
from exprc.codegen_cpu.schedule import Arguments, Schedule, point_cost, scattered, stride_kinds, task_points
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.loop_nests import merged, without
from exprc.ir.kernel.recurrence import recurrence_parts, running_total
from exprc.ir.kernel.scan import scan_loops
from exprc.support.sizes import ceil_div, round_up

FEW_LANES = 4  # A short loop over lines gets this many lanes, as does cheap work that accesses each lane on its own.
CHEAP = 12  # Up to this cost, work gains less from wide vectors than it takes to fill their lanes.
SHORT_BLOCK, LONG_BLOCK = 8, 512  # A block has this many steps: few where each step is a stream of memory.
STRIP_STATES = 1024  # A strip holds at most this many sets of carries, unless one vector has more.
ENOUGH_TASKS = 8  # Strips are made narrower to bring a launch up to this many tasks.
MIN_RUN = 128  # A strip that is made narrower still reads this many neighbouring elements at each step.
SERIAL_STEP_COST = 16  # A step waits for the one before it for about as long as this many additions in vectors take.


def schedule_recurrence(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Run the lanes along the cheapest loop over the lines, and give each task `height` strips of `width` lines."""
    kernel, loops, (steps, inner) = launch.kernel, merged(launch.nests[0]), scan_loops(launch)
    swept = [address for address in kernel.addresses if kernel.swept[address]]
    widest = max(kernel.body[carry].dtype.size for carry, _ in kernel.carries)
    all_lanes = target.vector_bytes // max(widest, 4)

    def lanes_along(loop: Loop) -> int:
        is_bound_by_memory = scattered(kernel, loop, swept) and point_cost(kernel) <= CHEAP
        choices = [FEW_LANES] if is_bound_by_memory else [all_lanes, FEW_LANES]
        return 1 if general else next((lanes for lanes in choices if lanes <= loop.length), 1)

    def cost(loop: Loop) -> float:
        return point_cost(kernel) / lanes_along(loop) + scattered(kernel, loop, swept)

    vector = min(reversed(loops), key=cost, default=unit_loop(len(kernel.swept)))
    lanes, lines = lanes_along(vector), without(loops, vector)
    is_awkward = lanes == 1 or scattered(kernel, vector, swept) > scattered(kernel, steps, swept)
    if is_awkward and not general and steps.length >= 2 * all_lanes and running_total(kernel):
        return _schedule_running_totals(launch, all_lanes)
    if lanes == 1 and not general and steps.length >= all_lanes and _has_costly_work_beside_chain(launch):
        return _schedule_single_lines(launch, all_lanes)

    has_sums = bool(recurrence_parts(kernel).sums)
    inner_addresses = tuple([x for x in kernel.addresses if has_sums and (general or inner.strides[x])])
    variant = StripRecurrenceVariant(lanes, stride_kinds(kernel, vector, kernel.addresses, lanes == 1), inner_addresses)
    count, is_scattered = points(lines), scattered(kernel, vector, swept)
    work_per_line = steps.length * inner.length * max(point_cost(kernel), SERIAL_STEP_COST // lanes)
    narrowest = lanes if is_scattered or has_sums else MIN_RUN
    for_threads = min(ENOUGH_TASKS // max(count, 1), vector.length // narrowest)
    strips = max(ceil_div(vector.length * inner.length, STRIP_STATES), for_threads, 1)
    width = round_up(ceil_div(max(vector.length, 1), strips), lanes)
    height, across = task_points(count, width * work_per_line), ceil_div(vector.length, width)

    arguments = Arguments()
    for name, loop in (("vector", vector), ("steps", steps), ("inner", inner)):
        arguments.set_axis(name, loop)
    arguments.set_lines("lines", lines, len(kernel.swept))
    block = LONG_BLOCK if is_scattered or width == lanes else SHORT_BLOCK
    arguments.set(width=width, height=height, tiles_across=across, line_count=count, block=block)
    scratch = width * inner.length * sum(kernel.body[number].dtype.size for number in variant.held(kernel))
    work = count * vector.length * work_per_line
    return Schedule(variant, arguments, [across * ceil_div(count, height)], work, round_up(scratch, 64))


def _schedule_running_totals(launch: Launch, lanes: int) -> Schedule:
    kernel, lines, steps = launch.kernel, merged(launch.nests[0]), scan_loops(launch)[0]
    arguments, count, work_per_line = (
        Arguments(),
        points(lines),
        steps.length * (point_cost(kernel) + lanes.bit_length()),
    )
    arguments.set_axis("steps", steps)
    arguments.set_lines("lines", lines, len(kernel.swept))
    arguments.set(height=(height := task_points(count, work_per_line)), line_count=count)
    variant = RunningTotalVariant(lanes, stride_kinds(kernel, steps, kernel.addresses))
    return Schedule(variant, arguments, [ceil_div(count, height)], count * work_per_line)


def _has_costly_work_beside_chain(launch: Launch) -> bool:
    kernel, parts = launch.kernel, recurrence_parts(launch.kernel)
    beside = parts.changing.intersection(kernel.live).difference(chain_of(kernel).members)
    return not parts.sums and sum(kernel.body[number].cost for number in beside) > CHEAP


def _schedule_single_lines(launch: Launch, lanes: int) -> Schedule:
    kernel, lines, steps = launch.kernel, merged(launch.nests[0]), scan_loops(launch)[0]
    arguments, chain = Arguments(), chain_of(kernel)
    arguments.set_axis("steps", steps)
    arguments.set_lines("lines", lines, len(kernel.swept))
    variant = SingleLineVariant(lanes, stride_kinds(kernel, steps, kernel.addresses))
    work = points(lines) * steps.length * (point_cost(kernel) + SERIAL_STEP_COST)
    return Schedule(variant, arguments, [points(lines)], work, PANEL_BYTES * (len(chain.inputs) + len(chain.outputs)))
