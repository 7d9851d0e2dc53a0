"""Interleaved rounds, so that a slow spell of the machine falls on every contender alike."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from bench.check import Reference
from bench.operations import Case
from bench.processes import ContenderError, Process


@dataclass
class Timings:
    samples: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def medians(self) -> Mapping[str, float]:
        return {name: statistics.median(samples) for name, samples in self.samples.items() if name not in self.failures}

    def add(self, name: str, seconds: float) -> None:
        self.samples.setdefault(name, []).append(seconds)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record a contender's failure, and carry on with the others."""
        try:
            yield
        except ContenderError as error:
            self.failures[name] = str(error)


def run_rounds(
    case: Case, processes: Sequence[Process], rounds: int, after_round: Callable[[], None] = lambda: None
) -> Timings:
    timings = Timings()
    reference = Reference(case)
    ready = []
    for process in processes:
        with timings.attempt(process.name):
            if process.prepare(case, reference) is not None:
                ready.append(process)
    time_rounds(timings, ready, rounds, after_round)
    return timings


def time_rounds(
    timings: Timings, ready: list[Process], rounds: int, after_round: Callable[[], None] = lambda: None
) -> None:
    for _ in range(rounds):
        for process in ready:
            if process.name not in timings.failures:
                with timings.attempt(process.name):
                    timings.add(process.name, process.time())
        ready = ready[1:] + ready[:1]  # nobody always goes first
        after_round()
