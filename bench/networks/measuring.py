"""Checks and times the rows, each contender in a process of its own."""

import contextlib
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bench.check import ExpectedResults, WrongResultError
from bench.contenders import SUBJECT
from bench.limits import Machine
from bench.networks import expectations
from bench.networks.expectations import Expected
from bench.networks.rows import Row
from bench.options import Options
from bench.processes import ContenderError, Process
from bench.rounds import Timings, time_rounds

_REFERENCE = "the reference"
# The second call is the first that a library may replay.
_CHECKED_CALLS = 2


@dataclass
class Result:
    row: Row
    timings: Timings = field(default_factory=Timings)
    fma_share: float | None = None
    memory_share: float | None = None
    first_call: float | None = None  # in seconds

    def ratio(self, peer: str) -> float | None:
        """Returns the peer's time over exprc's."""
        medians = self.timings.medians
        return medians[peer] / medians[SUBJECT] if {peer, SUBJECT} <= medians.keys() else None


class Race(contextlib.ExitStack):
    """A Race keeps each contender's process from row to row, since importing a library takes longer than most rows."""

    def __init__(self, options: Options, machine: Machine) -> None:
        super().__init__()
        self._options = options
        self._machine = machine
        self._processes: dict[str, Process] = {}

    def measure(self, row: Row) -> Result:
        result = Result(row)
        folder = expectations.folder_for(row.workload, row.arguments)
        if not folder.exists():
            with result.timings.attempt(_REFERENCE):
                self._process(_REFERENCE).call(expectations.write, folder, row.workload, row.arguments)
        if result.timings.failures:
            return result
        expected = expectations.read(folder)

        ready = []
        for name in (SUBJECT, *row.bars):
            if name in self._options.contenders:
                with result.timings.attempt(name):
                    process = self._process(name)
                    process.prepare_program(row.workload, (name, folder, *row.arguments), calls=0)
                    for _ in range(_CHECKED_CALLS):
                        _check(process.arrays(), expected, row.tolerance)
                    ready.append(process)

        fma_rates: list[float] = []
        time_rounds(result.timings, ready, self._options.rounds, lambda: fma_rates.append(self._machine.fma()))
        if seconds := result.timings.medians.get(SUBJECT):
            read_rate = max(self._machine.read(expected.bytes) for _ in range(2))
            result.fma_share = expected.flops / seconds / statistics.median(fma_rates)
            result.memory_share = expected.bytes / seconds / read_rate
        if row.first_call is not None and SUBJECT in result.timings.medians:
            with result.timings.attempt(SUBJECT):
                result.first_call = self._first_call(row, folder)
        return result

    def _first_call(self, row: Row, folder: Path) -> float:
        """Returns the seconds of exprc's first call, in a new process that has an empty cache."""
        with (
            tempfile.TemporaryDirectory() as cache,
            Process(SUBJECT, self._options, Path(cache), runs_operations=False) as process,
        ):
            process.prepare_program(row.workload, (SUBJECT, folder, *row.arguments), calls=0)
            start = time.perf_counter()
            process.arrays()
            return time.perf_counter() - start

    def _process(self, name: str) -> Process:
        if name not in self._processes:
            self._processes[name] = self.enter_context(Process(name, self._options, runs_operations=False))
        return self._processes[name]


def _check(results: list[np.ndarray], expected: Expected, tolerance: float) -> None:
    try:
        ExpectedResults(expected.results, tolerance).check(results)
    except WrongResultError as error:
        raise ContenderError(str(error)) from None
