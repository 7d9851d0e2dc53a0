"""The inside of a contender's process: it answers the requests of `bench.processes`."""

import faulthandler
import importlib
import re
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from bench.contenders import Call, Contender, collect_results, load_contender
from bench.operations import Case
from bench.timing import time_turn


class Worker:
    _contender: Contender
    _call: Call | None = None

    def load(self, name: str, threads: int, target: str | None) -> str:
        self._contender = load_contender(name, threads, target)
        return self._contender.describe()

    def prepare(self, case: Case) -> tuple[list[np.ndarray], float] | None:
        """Make `case` the current one. Gives the first call's results and seconds, or None to sit it out."""
        self._call = None  # the last case's arrays go before the next one's come
        self._call = call = self._contender.bind(case)
        if call is None:
            return None
        start = time.perf_counter()
        returned = call.function(*call.arguments)
        seconds = time.perf_counter() - start
        return collect_results(case, call, returned), seconds

    def prepare_program(self, module: str, arguments: tuple[object, ...], calls: int) -> list[object]:
        build = importlib.import_module(module).build
        self._imported_bytes = resident_bytes("VmRSS")
        built = build(*arguments)
        self._call = built if isinstance(built, Call) else Call(built, ())
        return [self._call.function(*self._call.arguments) for _ in range(calls)]

    def arrays(self) -> list[np.ndarray]:
        assert self._call is not None
        returned = self._call.function(*self._call.arguments)
        return [np.asarray(each) for each in (returned if isinstance(returned, tuple) else (returned,))]

    def call(self, function: Callable[..., object], arguments: tuple[object, ...]) -> object:
        return function(*arguments)

    def peak_bytes(self) -> int:
        return resident_bytes("VmHWM") - self._imported_bytes

    def time(self) -> float:
        assert self._call is not None
        return time_turn(self._call.function, self._call.arguments, self._call.renew)

    def compiles(self) -> int | None:
        return self._contender.compiles()


def resident_bytes(field: str) -> int:
    """0 where there is no /proc."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+)", status.read_text() if status.exists() else "")
    return int(found[1]) * 1024 if found else 0


def serve(connection: Connection) -> None:
    worker = Worker()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, getattr(worker, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send((False, f"{type(error).__name__}: {error}".splitlines()[0]))


if __name__ == "__main__":
    faulthandler.enable()
    serve(Connection(int(sys.argv[1])))
