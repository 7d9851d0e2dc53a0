"""This module chooses the size and the spread of the teams that reduce each row, which `teams.py` describes."""

from collections.abc import Iterable, Sequence

from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.reduce.teams import ReduceTraversal
from exprc.codegen_spirv.schedule import (
    FULL_OCCUPANCY,
    GENERAL_DEPTH,
    GENERAL_SERIAL_DEPTH,
    Schedule,
    ScheduleOptions,
    coalesces_better,
    coalescing_order,
    loop_arguments,
    padded,
    point_loop_steps,
    vector_windows,
)
from exprc.codegen_spirv.variant import LANES
from exprc.ir.kernel.launch import Launch, NewBuffer, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.stages import staged
from exprc.support.sizes import ceil_div, power_of_two_from

COALESCED_WIDTH = 32  # The loads of this many invocations make one memory transaction.
# If each member runs more iterations than this, a split is worth two more dispatches, where the device has room.
SHORT_SWEEP = 64
FEWEST_ITERATIONS = 8  # A member should run about this many iterations at least, where the schedule has a choice.


def schedule_reduce(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    """Schedule a reduction, or a matmul that runs as one. Every nest but the last is kept."""
    kernel, general = launch.kernel, options.general
    moving = [address for address in kernel.addresses if kernel.swept[address]]
    kept = coalescing_order(kernel, merged(loop for nest in launch.nests[:-1] for loop in nest), moving)
    swept = coalescing_order(kernel, merged(launch.nests[-1]), moving)
    if general:
        kept, swept = padded(kernel, kept, GENERAL_DEPTH), padded(kernel, swept, GENERAL_SERIAL_DEPTH)
    rows, length = points(kept), points(swept)

    vectors: list[Window] = []
    if rows > 1 and coalesces_better(kernel, kept[0], swept[0], moving):
        spread = _spread_across_rows(rows, length)
        team = GROUP_SIZE // spread
    else:
        if not general:
            vectors = vector_windows(launch, windows, swept[0], [*kept, *swept[1:]])
        if vectors:
            length //= LANES
        spread, team = 1, _team_along_row(rows, length)
    arguments = loop_arguments("row", kept) | loop_arguments("swept", swept, bool(vectors))
    arguments |= {"team": team, "spread": spread}

    iterations = ceil_div(length, team)  # of each member, in one sweep
    steps_per_iteration = (point_loop_steps(kernel) + 1) * (LANES if vectors else 1) + 2
    sweeping_steps = (len(kernel.sweeps) + 1) * (iterations + 1) * steps_per_iteration
    combining_steps = (GROUP_SIZE + 2) * sum(map(len, kernel.sweeps))
    chunks = 1
    if iterations > SHORT_SWEEP and not general:
        chunks = max(min(iterations // FEWEST_ITERATIONS, 2 * FULL_OCCUPANCY // (rows * team)), 1)
    traversal = ReduceTraversal(len(kept), len(swept), whole_group=team == GROUP_SIZE and not general)
    groups = ceil_div(rows, GROUP_SIZE // team)
    return Schedule(traversal, arguments, groups, sweeping_steps + combining_steps, vectors, chunks)


def _spread_across_rows(rows: int, length: int) -> int:
    """Return how many neighbouring rows a workgroup takes where memory runs across the rows."""
    # Teams need only one member if the rows alone fill the device, and never many more than a row has points.
    least = GROUP_SIZE if rows >= FULL_OCCUPANCY else GROUP_SIZE // power_of_two_from(length)
    return min(max(COALESCED_WIDTH, least), power_of_two_from(rows))


def _team_along_row(rows: int, length: int) -> int:
    """Return the size of a team where memory runs along each row."""
    team = min(power_of_two_from(length), GROUP_SIZE)
    if rows * COALESCED_WIDTH < FULL_OCCUPANCY:
        return team
    # The device is full anyway, and more loads for each member cost less than more members to combine.
    return min(team, max(COALESCED_WIDTH, power_of_two_from(length // FEWEST_ITERATIONS)))


def split_reduce(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: int) -> Iterable[Launch] | None:
    """Cut the sweep of a reduction, or the depth of a matmul, into chunks."""
    return staged(launch, chunks, new_buffer, page_bytes) if points(launch.nests[-1]) > 1 else None
