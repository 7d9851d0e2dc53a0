"""Measures a row of the main table."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.contenders import SUBJECT
from bench.limits import Floor, Machine
from bench.options import Options
from bench.processes import Process
from bench.rounds import Timings, run_rounds
from bench.rows import Row


@dataclass(frozen=True)
class RowResult:
    title: str
    bar: float
    timings: Timings
    floor: Floor
    in_mean: bool

    @property
    def fastest_peer(self) -> str | None:
        peers = {name: seconds for name, seconds in self.timings.medians.items() if name != SUBJECT}
        return min(peers, key=peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        medians = self.timings.medians
        if self.fastest_peer is None or SUBJECT not in medians:
            return None
        return medians[self.fastest_peer] / medians[SUBJECT]


def measure_row(row: Row, processes: Sequence[Process], machine: Machine, options: Options) -> RowResult:
    case = row.case(options.awkward)
    floors: list[Floor] = []
    timings = run_rounds(case, processes, options.rounds, lambda: floors.append(machine.floor(case)))
    floors.sort(key=lambda floor: floor.seconds)
    return RowResult(row.title(options.awkward), row.bar, timings, floors[(len(floors) - 1) // 2], row.in_mean)
