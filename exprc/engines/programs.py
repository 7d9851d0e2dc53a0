"""Runs a program a step at a time from Python, for a backend that has no launcher of its own for one.

Each block is an ordinary executable, so a GPU replays the dispatches that it has recorded for it. The host waits for
the device only to read a condition, to call NumPy, and now and then so that a long loop does not queue without end.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from exprc.errors import ExprcError
from exprc.ir.program import Block, Host, If, Layout, Loop, Program, Step, Swap

if TYPE_CHECKING:
    from exprc.engines.backend import Backend, Executable
    from exprc.engines.profiling.stopwatch import Stopwatch

LoadBlock: TypeAlias = Callable[[Block, Sequence[Any]], "Executable"]

TRIPS_PER_BATCH = 64  # A batch is one submission, and the host waits for it.
_CODES_OF_FAULTS = ("index-out-of-range", "negative-power")


class _Failure(Exception):
    """A block has returned the code that is this exception's argument, or a host call has raised its cause."""


class SteppedProgram:
    """This is a loaded program, whose method `run` is the `Executable`. It loads each block when that first runs."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        arguments: Sequence[Any],
        load_block: LoadBlock,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._stopwatch = stopwatch  # It gets the times of the host calls.
        self._backend = backend
        self._program = program
        self._load_block = load_block
        self._types = [*map(type, arguments)]
        self._description = self._describe(arguments)
        self._executables: dict[int, list[Executable]] = {}  # by the block's identity
        self._has_pretended = False

    def _describe(self, arguments: Sequence[Any]) -> list[Any]:
        """Return all that the plans have assumed of arguments of the right types."""
        call, backend = self._program.call, self._backend
        arrays = [x for x, layout in zip(arguments, call.arguments, strict=True) if isinstance(layout, Layout)]
        written = [arguments[number] for number in call.destinations if number is not None]
        distances = [backend.distance(first, second) for first in written for second in arrays]
        return [*map(backend.layout, arrays), *distances]

    def run(self, *arguments: Any) -> Any:
        if not self._backend.has_data:
            return self._pretend()
        if [*map(type, arguments)] != self._types or self._describe(arguments) != self._description:
            return 0
        values = dict(enumerate(arguments))
        try:
            self._run(self._program.steps, values, is_resumable=False)
        except _Failure as failure:
            if failure.__cause__ is not None:
                raise failure.__cause__ from None
            return failure.args[0]
        results = tuple([values[slot] for slot in self._program.results])
        return results[0] if len(results) == 1 else results or None

    def _pretend(self) -> Any:
        """Return arrays without values. Only the first call is accepted, so that the precompiler sees each planned."""
        if self._has_pretended:
            return 0
        self._has_pretended = True
        results = tuple(map(self._allocate, self._program.results))
        return results[0] if len(results) == 1 else results or None

    def _run(self, steps: Sequence[Step], values: dict[int, Any], is_resumable: bool) -> None:
        for step in steps:
            match step:
                case Block():
                    self._run_block(step, values, is_resumable)
                case Swap(first, second):  # The spare's array is let go of, since the next trip makes a new one.
                    values[first] = values.pop(second)
                case If(condition, if_true, if_false):
                    self._run(if_true if self._backend.download(values[condition]) else if_false, values, is_resumable)
                case Host():
                    self._call_host(step, values)
                case Loop():
                    self._run_loop(step, values, is_resumable)

    def _run_block(self, block: Block, values: dict[int, Any], is_resumable: bool) -> None:
        arguments = [values[slot] for slot in block.arguments]
        for slot in block.results:
            values.pop(slot, None)  # This lets the plan use the same memory as on the last trip.
        known = self._executables.setdefault(id(block), [])
        for executable in known:
            if type(result := executable(*arguments)) is not int or result:
                break
        else:
            known.append(self._load_block(block, arguments))
            result = known[-1](*arguments)
        if type(result) is int:
            raise _Failure(result)
        arrays = result if type(result) is tuple else (result,)
        if block.results and block.plan.bounds != () and is_resumable:
            self._backend.confirm(arrays[0])
        values.update(zip(block.results, arrays, strict=False))

    def _call_host(self, step: Host, values: dict[int, Any]) -> None:
        backend, start = self._backend, time.perf_counter()
        arrays = [backend.download(values[slot]) for slot in step.arguments]
        try:
            results = step.call.function(*arrays)
        except Exception as error:
            raise _Failure from error
        for slot, result in zip(step.results, results, strict=True):
            values[slot] = self._allocate(slot)
            backend.upload(values[slot], np.asarray(result))
        if self._stopwatch:
            self._stopwatch.add(step, time.perf_counter() - start)

    def _allocate(self, slot: int) -> Any:
        layout = self._program.layout(slot)
        return self._backend.allocate(layout.shape, layout.dtype)

    def _run_loop(self, loop: Loop, values: dict[int, Any], is_in_resumable: bool) -> None:
        backend, catches = self._backend, loop.resumable and not is_in_resumable
        count = (loop.length or 0) if loop.limit is None else int(backend.download(values[loop.limit]))
        values |= {slot: self._allocate(slot) for slot in loop.unset}
        values[loop.counter] = 0

        def goes_on() -> bool:
            return values[loop.counter] < count and (loop.stop is None or not backend.download(values[loop.stop]))

        is_over = False
        while not is_over:
            backend.begin_batch()
            try:
                for _ in range(TRIPS_PER_BATCH):
                    if is_over := not goes_on():
                        break
                    self._run(loop.steps, values, is_in_resumable or catches)
                    values[loop.counter] += 1
            except (_Failure, ExprcError) as error:
                if not catches or (isinstance(error, ExprcError) and error.code not in _CODES_OF_FAULTS):
                    raise
                is_over = True
            finally:
                backend.end_batch()
