"""Measures the rates at which the CPU's threads read, copy and multiply."""

import ctypes
import functools
import math
import threading
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_cpu.targets import TARGETS
from exprc.engines.profiling.limit_loops import BLOCK_BYTES, Loops
from exprc.engines.profiling.limits import Limits
from exprc.support.forks import new_lock
from exprc.system import SYSTEM

_PAGE_BYTES = 4096
_LONGEST_WAIT_SECONDS = 2
_FIRST_BURST_BYTES = 32 << 20
_SHORTEST_BURST = 0.75  # A burst that takes less than this share of its time does not count, and is made longer.

_Job = tuple[int, int, int]  # a loop's source, destination and bytes


class CpuLimits(Limits):
    """This measures a rate anew whenever it is asked for one."""

    def __init__(self, threads: int, target: str, burst_seconds: float) -> None:
        """Each thread repeats its loop in native code for about `burst_seconds`, which hides the cost of its start."""
        self._threads = threads
        self._burst_seconds = burst_seconds
        self._loops = Loops(TARGETS[target])
        self._memory: NDArray[np.float32] = np.empty(0, np.float32)
        self._repeats: dict[tuple[str, int], int] = {}

    def read(self, working_set: int) -> float:
        starts, length = self._slices(working_set, self._threads)
        jobs = [(start, start, length) for start in starts]
        return max(self._rate(name, jobs) for name in self._loops.reads)

    def copy(self, working_set: int, in_place: bool = False) -> float:
        """This is the better of normal and streaming stores."""
        starts, length = self._slices(working_set, self._threads * (1 if in_place else 2))
        sources, destinations = starts[: self._threads], starts[-self._threads :]
        jobs = [(source, destination, length) for source, destination in zip(sources, destinations, strict=True)]
        return 2 * max(self._rate(name, jobs) for name in self._loops.copies)

    def fma(self) -> float:
        starts, length = self._slices(0, self._threads)
        return self._loops.flops_per_byte * self._rate("fma", [(start, start, length) for start in starts])

    def release_memory(self) -> None:
        self._memory = np.empty(0, np.float32)

    def _slices(self, working_set: int, count: int) -> tuple[list[int], int]:
        """Return the addresses and the common length of `count` page-aligned slices that make up the working set."""
        length = max(1, working_set // count // BLOCK_BYTES) * BLOCK_BYTES
        if self._memory.nbytes < count * length + _PAGE_BYTES:
            # It is written, because pages that were never touched all share one frame of zeros.
            self._memory = np.ones((count * length + _PAGE_BYTES) // 4, np.float32)
        first = self._memory.ctypes.data + -self._memory.ctypes.data % _PAGE_BYTES
        return [first + index * length for index in range(count)], length

    def _rate(self, name: str, jobs: Sequence[_Job]) -> float:
        """Return the bytes a second that the threads step through together, one job each."""
        length = jobs[0][2]
        repeats = self._repeats.get((name, length), 1 + _FIRST_BURST_BYTES // length)
        while (seconds := self._run(name, jobs, repeats)) < self._burst_seconds * _SHORTEST_BURST:
            repeats = math.ceil(repeats * self._burst_seconds / seconds)
        self._repeats[name, length] = repeats
        return len(jobs) * length * repeats / seconds

    def _run(self, name: str, jobs: Sequence[_Job], repeats: int) -> float:
        loop = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._loops.address(name))
        ready: list[int] = []
        moments: list[float] = []

        def work(number: int, job: _Job, memory: object) -> None:
            """It holds the memory, which Ctrl-C may otherwise free while the loop runs."""
            # A burst is too short for the scheduler to part two threads that it has put on one CPU.
            SYSTEM.give_thread_own_cpu(number, len(jobs))
            loop(*job, 1)  # This fills the core's caches.
            ready.append(number)
            # Threads that poll start closer together than ones that are woken. After Ctrl-C, some may never come.
            deadline = time.perf_counter() + _LONGEST_WAIT_SECONDS
            while len(ready) < len(jobs) and time.perf_counter() < deadline:
                time.sleep(0)
            moments.append(time.perf_counter())
            loop(*job, repeats)
            moments.append(time.perf_counter())

        threads = [threading.Thread(target=work, args=(*each, self._memory), daemon=True) for each in enumerate(jobs)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return max(moments) - min(moments)


class KeptCpuLimits(Limits):
    """This measures each rate once, briefly. A working set is rounded down to a power of two."""

    _BURST_SECONDS = 0.003
    _TRIES = 3  # Other programs can only slow a burst down, so the best one counts.
    _LARGEST_WORKING_SET = 256 << 20  # This is beyond the caches of all but a few servers.

    def __init__(self, threads: int, target: str) -> None:
        self._machine = CpuLimits(threads, target, self._BURST_SECONDS)
        self._fma = max(self._machine.fma() for _ in range(4 * self._TRIES))
        self._rates: dict[tuple[bool, int], float] = {}
        self._lock = new_lock()

    def fma(self) -> float:
        return self._fma

    def read(self, working_set: int) -> float:
        return self._rate(working_set, copies=False)

    def copy(self, working_set: int, in_place: bool = False) -> float:
        return self._rate(working_set, copies=True)

    def _rate(self, working_set: int, copies: bool) -> float:
        size = 1 << (min(max(working_set, 4 * BLOCK_BYTES), self._LARGEST_WORKING_SET).bit_length() - 1)
        with self._lock:
            if (copies, size) not in self._rates:
                measure = self._machine.copy if copies else self._machine.read
                self._rates[copies, size] = max(measure(size) for _ in range(self._TRIES))
                self._machine.release_memory()
            return self._rates[copies, size]


@functools.cache
def cpu_limits(threads: int, target: str) -> Limits:
    return KeptCpuLimits(threads, target)
