"""The machine's limits, measured anew for each round, and the least time that they leave a case."""

import statistics
from dataclasses import dataclass

from bench.operations import Case
from exprc.engines.profiling.cpu_limits import CpuLimits

_BURST_SECONDS = 0.015
_BEYOND_CACHES = 512 << 20


@dataclass(frozen=True)
class Floor:
    """The least time that a case could take here, and what sets it."""

    seconds: float
    limit: str


@dataclass(frozen=True)
class Peaks:
    read: float  # bytes a second
    copy: float  # bytes read and written a second, the better of normal and streaming stores
    fma: float  # floating-point operations a second


class Machine(CpuLimits):
    def __init__(self, threads: int, target: str) -> None:
        super().__init__(threads, target, _BURST_SECONDS)

    def peaks(self, rounds: int) -> Peaks:
        samples = [(self.read(_BEYOND_CACHES), self.copy(_BEYOND_CACHES), self.fma()) for _ in range(rounds)]
        return Peaks(*map(statistics.median, zip(*samples, strict=True)))

    def floor(self, case: Case) -> Floor:
        """The rates are measured on the case's own working set, since some fit in a cache."""
        in_place = bool(case.operation.updates)
        memory = self.memory_seconds(case.bytes_read, case.bytes_written, case.working_set, in_place)
        arithmetic = case.flops / self.fma() if case.flops else 0.0
        return Floor(arithmetic, "FMA") if arithmetic > memory else Floor(memory, "memory")
