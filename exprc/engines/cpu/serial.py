"""This module loads a serial program on the CPU, which turns it into a built-in function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_cpu.serial.records import PROGRAM, RECIPE
from exprc.codegen_cpu.targets import host_targets
from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.report import KernelReport, Report
from exprc.ir.serial.kernel import SerialKernel
from exprc.ir.serial.recipes import Kind, Recipe, SerialProgram
from exprc.store.serial_jobs import SerialJob, SerialRuntimeJob

_NUMBERS_AND_ARRAYS = (Kind.FLOAT, Kind.COMPLEX, Kind.SCALAR, Kind.ARRAY)


class SerialFunction(NamedTuple):
    call: Callable[..., Any]
    words: NDArray[np.int64]

    @property
    def latest_work(self) -> int:
        """This is about the number of statements that the latest call has run."""
        return int(self.words[PROGRAM.fields["work"]])


def load_serial(engine: CpuEngine, program: SerialProgram) -> SerialFunction | None:
    """Return the program as a function, or None if the engine is strict and no registry has its code."""
    loader, store = engine._cpu.loader, engine._cpu.store
    older_targets = host_targets()[: host_targets().index(loader.target)] if store.strict else ()
    jobs = [SerialJob(program.kernel, target.name) for target in (loader.target, *reversed(older_targets))]
    kernel = next(filter(None, (store.get(job, program.kernel.key) for job in jobs)), None)
    if kernel is None or (runtime := store.get(SerialRuntimeJob(loader.target.architecture), None)) is None:
        return None
    tables = _RecipeTables()
    header = PROGRAM.pack(
        code=kernel.address,
        argument_count=len(program.arguments),
        arguments=tables.add(program.arguments),
        exits=tables.add(program.exits),
        host_calls=tables.add([recipe for call in program.host_calls for recipe in call]),
        must_stop=tables.add([program.must_stop]),
        slot_count=program.slot_count,
        word_count=program.word_count,
        counters=id(loader.counters),
        work=0,
        is_losing=False,
    )
    words = np.array(header + tables.words, np.int64)
    return SerialFunction(runtime.function(loader.runtime, words, program, kernel, loader.counters), words)


def report_serial(engine: CpuEngine, kernel: SerialKernel, lines: str, reason: str) -> Report:
    """Describe a kernel that has been made of these lines."""
    code = (SerialJob(kernel, engine.target),)
    return Report((KernelReport(kernel.key, reason, "serial", "at run time", lines, code),), 0)


class _RecipeTables:
    """This collects the words that follow a program's header. The program keeps the recipes' subjects alive."""

    def __init__(self) -> None:
        self.words: list[int] = []

    def add(self, recipes: Sequence[Recipe]) -> int:
        """Append a table, and return its place."""
        rows = [self._packed(recipe) for recipe in recipes]
        start = PROGRAM.words + len(self.words)
        self.words += [word for row in rows for word in row]
        return start

    def _packed(self, recipe: Recipe) -> list[int]:
        dtype = np.dtype(recipe.subject if recipe.kind in _NUMBERS_AND_ARRAYS else None)
        return RECIPE.pack(
            kind=recipe.kind,
            subject=id(recipe.subject),
            place=recipe.place,
            part_count=len(recipe.parts),
            parts=self.add(recipe.parts) if recipe.parts else 0,
            rank=recipe.rank,
            slot=recipe.slot,
            size=dtype.itemsize,
            is_complex=dtype.kind == "c",
            is_written=recipe.is_written,
            is_apart=recipe.is_apart,
            most_elements=recipe.most_elements,
        )
