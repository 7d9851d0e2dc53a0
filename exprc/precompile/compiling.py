"""Compiles a registry's jobs in worker processes, which start on them while the scan is still finding more."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

from exprc.errors import DeviceError, RegistryError
from exprc.store import entries
from exprc.store.kernel_store import Job
from exprc.support.collector import collect_rarely
from exprc.system import SYSTEM

MAX_WORKERS = 61  # Python's limit on Windows
JOBS_AT_ONCE = 8  # A worker takes this many jobs at a time.
JOBS_WORTH_WORKERS = 64  # Fewer jobs than this do not pay for starting processes.

# This pairs each file's name with its contents, which are None for a job that gives no file.
Files = list[tuple[str, bytes | None]]


class Compilations:
    """A queue of jobs. Use it in a `with` block, whose end stops the workers."""

    def __init__(self) -> None:
        self.count = 0
        self._workers = min(SYSTEM.usable_cpus(), MAX_WORKERS)
        self._pool: ProcessPoolExecutor | None = None
        self._waiting: list[Job[Any]] = []
        self._batches: list[Future[Files]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        if isinstance(error, BrokenProcessPool):
            message = "a process that was compiling kernels has died, perhaps for lack of memory. Run the scan again."
            raise RegistryError("worker-died", message) from None

    def add(self, job: Job[Any]) -> None:
        self.count += 1
        self._waiting.append(job)
        if self._pool is None and self._workers > 1 and self.count >= JOBS_WORTH_WORKERS:
            self._pool = ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"), _start_worker)
        while self._pool and len(self._waiting) >= JOBS_AT_ONCE:
            self._batches.append(self._pool.submit(_build_files, self._waiting[:JOBS_AT_ONCE]))
            del self._waiting[:JOBS_AT_ONCE]

    def files(self) -> Iterator[tuple[str, bytes | None]]:
        """Yield each job's file name and contents. This process compiles the jobs that no worker was given."""
        own = ((job.name, build_file(job)) for job in self._waiting)
        return itertools.chain(own, (file for batch in self._batches for file in batch.result()))


def build_file(job: Job[Any]) -> bytes | None:
    """Return a job's file, or None for a shader that needs float64 on the baseline profile, which lacks it."""
    try:
        return entries.encode(job.name, job.build())
    except DeviceError as error:
        if error.code != "needs-float64":
            raise
    return None


def _build_files(jobs: Sequence[Job[Any]]) -> Files:
    return [(job.name, build_file(job)) for job in jobs]


def _start_worker() -> None:
    collect_rarely()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent alone to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent has been killed would otherwise wait for its next job for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
