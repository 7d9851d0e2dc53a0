"""Contenders in processes of their own, of which only one runs at a time."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from bench.check import Reference, WrongResultError
from bench.environment import ROOT, worker_environment
from bench.operations import Case
from bench.options import Options

_STANDARD_ERROR = 2


class ContenderError(Exception):
    """A contender raised, crashed or broke a rule of the measurement."""


class Process:
    """A `bench.worker` that is stopped between requests, because idle thread pools spin."""

    def __init__(
        self, name: str, options: Options, cache: Path | None = None, root: Path = ROOT, *, runs_operations: bool = True
    ) -> None:
        """The worker imports `bench` and `exprc` from `root`. One that runs only programs may have any name."""
        self._runs_operations = runs_operations
        self.name = name
        self._options = options
        self._cache = cache
        self._root = root
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> str:
        """Import the library, and give its description."""
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "bench.worker", str(theirs.fileno())],
                cwd=self._root,
                env=worker_environment(self._options.threads, self._options.target, self._cache),
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # standard output is for the tables
                pass_fds=[theirs.fileno()],
                # Signals then reach its helpers too, and the kernel hangs up a stopped group if we die.
                process_group=0,
            )
        if not self._runs_operations:
            return self.name
        return str(self._request("load", self.name, self._options.threads, self._options.target))

    def prepare(self, case: Case, reference: Reference) -> float | None:
        """Run `case` once and check it. Gives that call's seconds, or None if the contender sits it out."""
        answer = self._request("prepare", case)
        if answer is None:
            return None
        results, seconds = answer
        try:
            reference.check(results)
        except WrongResultError as error:
            raise ContenderError(str(error)) from None
        return float(seconds)

    def prepare_program(self, module: str, arguments: tuple[Any, ...], calls: int) -> list[Any]:
        """Gives the results of its first calls."""
        return list(
            self._request("prepare_program", module, (self._options.threads, self._options.target, *arguments), calls)
        )

    def arrays(self) -> list[np.ndarray]:
        """Calls the prepared program, and gives its results as NumPy arrays, whichever library made them."""
        return list(self._request("arrays"))

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Runs a module's function in this process, and gives its result."""
        return self._request("call", function, arguments)

    def peak_bytes(self) -> int:
        return int(self._request("peak_bytes"))

    def time(self) -> float:
        return float(self._request("time"))

    def compiles(self) -> int | None:
        return self._request("compiles")

    def close(self) -> None:
        if self._child is not None:
            self._signal(signal.SIGKILL)
            self._child.wait()
            self._connection.close()
            self._child = None

    def _request(self, method: str, *arguments: object) -> Any:
        if self._child is None:
            self.start()  # also after a crash, which then costs one row and not the run
        child = self._child
        assert child is not None
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            succeeded, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise ContenderError(f"its process ended with status {child.returncode}") from None
        self._signal(signal.SIGSTOP)
        if not succeeded:
            raise ContenderError(answer)
        return answer

    def _signal(self, number: int) -> None:
        assert self._child is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)
