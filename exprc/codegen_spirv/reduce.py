"""The reduce form. A team of invocations shares each row, and a workgroup holds one team or several.

`spread` invocations lie between the members of a team. It is 1 where memory runs along a row. Where it runs across
rows, neighbouring invocations take neighbouring rows instead, so that loads coalesce either way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.accumulators import Accumulator
from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.ranges import Window
from exprc.codegen_spirv.schedule import (
    FULL_OCCUPANCY,
    GENERAL_DEPTH,
    GENERAL_SERIAL_DEPTH,
    LANES,
    Schedule,
    coalescing,
    loop_arguments,
    padded,
    point_steps,
    scattered,
    vector_windows,
)
from exprc.ir.kernel.kernel import Store, operands_of
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.loop_nests import merged
from exprc.support.sizes import ceil_div, power_of_two_from

COALESCED_WIDTH = 32  # invocations whose loads make one transaction
# A sweep of more steps than this is worth two more dispatches, if the device has room for its chunks.
SHORT_SWEEP = 64
CHUNK_STEPS = 8


@dataclass(frozen=True)
class ReduceTraversal:
    row_depth: int
    swept_depth: int
    whole_group: bool  # a team is a workgroup

    def write(self, writer: ShaderWriter) -> None:
        kernel, team, spread = writer.kernel, writer.argument("team"), writer.argument("spread")
        writer.line(f"uint member = {LOCAL} / {spread} % {team};")
        writer.line(
            f"uint row = ({GROUP}) * ({GROUP_SIZE}u / team) + {LOCAL} / (spread * team) * spread + {LOCAL} % spread;"
        )
        # Invocations past the last row still have to reach every barrier.
        writer.line(f"bool has_row = row < {writer.argument('row_count')};")
        row = Scope(writer, writer.locate("row", self.row_depth, "row", writer.offsets(), kernel.addresses))
        for numbers in kernel.sweeps:
            folds = [Accumulator(writer, number) for number in numbers]
            for fold in folds:
                fold.start()
            with writer.block("if (has_row)"):
                self._sweep(row.at(row.addresses), folds, [])
            for fold in folds:
                fold.finish(self.whole_group)
            row.known.update(numbers)
        if swept := kernel.swept_stores:
            with writer.block("if (has_row)"):
                self._sweep(row.at(row.addresses), [], swept)
        if once := kernel.kept_stores:
            with writer.block("if (has_row && member == 0u)"):
                row.store(once)

    def _sweep(self, row: Scope, folds: Sequence[Accumulator], stores: Sequence[Store]) -> None:
        writer, kernel = row.writer, row.kernel
        roots = [operand for fold in folds for operand in fold.operands] + operands_of(stores)
        row.hoist(roots, kernel.swept_values)
        with writer.block(f"for (uint place = member; place < {writer.argument('swept_count')}; place += team)"):
            with row.at(self._addresses(row, roots, stores)).each_lane(roots, stores) as point:
                for fold in folds:
                    fold.add_point(point)
                point.store(stores)
            for fold in folds:
                fold.end_step()

    def _addresses(self, row: Scope, roots: list[int], stores: Sequence[Store]) -> Addresses:
        kernel = row.kernel
        used = kernel.addresses_of(kernel.reached(roots, row.known.__contains__), stores)
        return row.writer.locate(
            "swept", self.swept_depth, "place", row.addresses, filter(kernel.swept.__getitem__, used)
        )


def schedule_reduce(launch: Launch, windows: Sequence[Window], general: bool = False) -> Schedule:
    """Also takes the contractions that are too thin to tile, for which every nest but the last is kept."""
    kernel = launch.kernel
    moving = [address for address in kernel.addresses if kernel.swept[address]]
    kept = coalescing(kernel, merged(loop for nest in launch.nests[:-1] for loop in nest), moving)
    swept = coalescing(kernel, merged(launch.nests[-1]), moving)
    if general:
        kept, swept = padded(kernel, kept, GENERAL_DEPTH), padded(kernel, swept, GENERAL_SERIAL_DEPTH)
    rows, length, vectors = points(kept), points(swept), []
    if rows > 1 and scattered(kernel, kept[0], moving) < scattered(kernel, swept[0], moving):
        narrowest = GROUP_SIZE if rows >= FULL_OCCUPANCY else GROUP_SIZE // power_of_two_from(length)
        spread = min(max(COALESCED_WIDTH, narrowest), power_of_two_from(rows))
        team = GROUP_SIZE // spread
    else:
        vectors = [] if general else vector_windows(launch, windows, swept[0], [*kept, *swept[1:]])
        length //= LANES if vectors else 1
        spread, team = 1, min(power_of_two_from(length), GROUP_SIZE)
        if rows * COALESCED_WIDTH >= FULL_OCCUPANCY:  # then more loads for each member beat more members to combine
            team = min(team, max(COALESCED_WIDTH, power_of_two_from(length // CHUNK_STEPS)))
    arguments = loop_arguments("row", kept) | loop_arguments("swept", swept, bool(vectors))
    arguments |= {"team": team, "spread": spread}
    each = ceil_div(length, team)
    point = (point_steps(kernel) + 1) * (LANES if vectors else 1) + 2
    steps = (len(kernel.sweeps) + 1) * (each + 1) * point + (GROUP_SIZE + 2) * sum(map(len, kernel.sweeps))
    chunks = min(each // CHUNK_STEPS, 2 * FULL_OCCUPANCY // (rows * team)) if each > SHORT_SWEEP and not general else 1
    traversal = ReduceTraversal(len(kept), len(swept), team == GROUP_SIZE and not general)
    return Schedule(traversal, arguments, ceil_div(rows, GROUP_SIZE // team), steps, vectors, max(chunks, 1))
