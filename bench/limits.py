"""The machine's read, copy and FMA limits, from loops that share no code with exprc's kernels."""

import ctypes
import os
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.limit_loops import BLOCK_BYTES, Loops
from bench.operations import Case

# Each thread repeats its loop in native code for about this long, which hides the cost of starting it.
_BURST_SECONDS = 0.015
_BEYOND_CACHES = 512 << 20
_PAGE_BYTES = 4096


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


class Machine:
    def __init__(self, threads: int, target: str) -> None:
        self._threads = threads
        self._loops = Loops(target)
        self._memory = np.empty(0, np.uint8)
        self._repeats: dict[tuple[str, int], int] = {}

    def peaks(self, rounds: int) -> Peaks:
        samples = [(self.read(_BEYOND_CACHES), self.copy(_BEYOND_CACHES), self.fma()) for _ in range(rounds)]
        return Peaks(*map(statistics.median, zip(*samples, strict=True)))

    def floor(self, case: Case) -> Floor:
        """Each byte written is paired with a byte read and moves at the copy rate; the rest are only read.

        The rates are measured on the case's own working set, since some fit in a cache.
        """
        paired = case.bytes_written
        memory = max(0, case.bytes_read - paired) / self.read(case.working_set)
        memory += 2 * paired / self.copy(case.working_set, in_place=bool(case.operation.updates))
        arithmetic = case.flops / self.fma() if case.flops else 0.0
        return Floor(arithmetic, "FMA") if arithmetic > memory else Floor(memory, "memory")

    def read(self, working_set: int) -> float:
        starts, length = self._slices(working_set, self._threads)
        jobs = [(start, start, length) for start in starts]
        return max(self._rate(name, jobs) for name in self._loops.reads)

    def copy(self, working_set: int, in_place: bool = False) -> float:
        starts, length = self._slices(working_set, self._threads * (1 if in_place else 2))
        sources, destinations = starts[: self._threads], starts[-self._threads :]
        jobs = [(source, destination, length) for source, destination in zip(sources, destinations, strict=True)]
        return 2 * max(self._rate(name, jobs) for name in self._loops.copies)

    def fma(self) -> float:
        starts, length = self._slices(0, self._threads)
        return self._loops.flops_per_byte * self._rate("fma", [(start, start, length) for start in starts])

    def _slices(self, working_set: int, count: int) -> tuple[list[int], int]:
        """The addresses and common length of `count` page-aligned slices that make up the working set."""
        length = max(1, working_set // count // BLOCK_BYTES) * BLOCK_BYTES
        if self._memory.nbytes < count * length + _PAGE_BYTES:
            # Written, because pages that were never touched all share one frame of zeros.
            self._memory = np.ones((count * length + _PAGE_BYTES) // 4, np.float32)
        first = self._memory.ctypes.data + -self._memory.ctypes.data % _PAGE_BYTES
        return [first + index * length for index in range(count)], length

    def _rate(self, name: str, jobs: Sequence[tuple[int, int, int]]) -> float:
        """Bytes a second that the threads step through together, one job each."""
        length = jobs[0][2]
        if (name, length) not in self._repeats:
            trial = 1 + (32 << 20) // length
            seconds = self._run(name, jobs, trial) / trial
            self._repeats[name, length] = max(1, round(_BURST_SECONDS / seconds))
        repeats = self._repeats[name, length]
        return len(jobs) * length * repeats / self._run(name, jobs, repeats)

    def _run(self, name: str, jobs: Sequence[tuple[int, int, int]], repeats: int) -> float:
        loop = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._loops.address(name))
        barrier = threading.Barrier(len(jobs))
        moments = []

        def work(number: int, *job: int) -> None:
            _pin(number, len(jobs))
            loop(*job, 1)  # fills this core's caches
            barrier.wait()
            moments.append(time.perf_counter())
            loop(*job, repeats)
            moments.append(time.perf_counter())

        threads = [threading.Thread(target=work, args=(number, *job)) for number, job in enumerate(jobs)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return max(moments) - min(moments)


def _pin(number: int, threads: int) -> None:
    """A burst is too short for the scheduler to part two threads that it has put on one CPU."""
    if hasattr(os, "sched_getaffinity") and len(cpus := sorted(os.sched_getaffinity(0))) == threads:
        os.sched_setaffinity(0, [cpus[number]])
