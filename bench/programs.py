"""Whole programs. Each contender gets a new process, so that its peak of memory is the program's own."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bench.contenders import CONTENDERS, SUBJECT
from bench.options import Options
from bench.processes import ContenderError, Process
from bench.rounds import Timings, time_rounds


@dataclass(frozen=True)
class Program:
    title: str
    package: str  # has a module for each contender, whose `build(threads, target, *arguments)` gives the call to time
    bars: Mapping[str, float]  # by peer: the least that its time over exprc's may be. The first's results are the check
    agree: Callable[[Any, Any], bool]
    arguments: tuple[Any, ...] = ()
    checked_calls: int = 1


class ProgramResult(NamedTuple):
    program: Program
    timings: Timings
    peak_bytes: dict[str, int]  # resident, above what importing took

    @property
    def title(self) -> str:
        return self.program.title


PROGRAMS = (
    Program(
        "training step of a GPT",
        "bench.training",
        {"torch": 1.5, "jax": 1.0},
        lambda losses, expected: np.allclose(losses, expected, rtol=1e-4),
        checked_calls=4,
    ),
)


def measure_program(program: Program, options: Options) -> ProgramResult:
    timings, peaks, outcomes = Timings(), {}, []
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(Process(x, options)) for x in (*program.bars, SUBJECT) if x in options.contenders
        ]
        for process in processes:
            with timings.attempt(process.name):
                module = f"{program.package}.{CONTENDERS[process.name].module}"
                outcomes.append(process.prepare_program(module, program.arguments, program.checked_calls))
                if not program.agree(outcomes[-1], outcomes[0]):
                    raise ContenderError(f"it gives {outcomes[-1]}, and {processes[0].name} gives {outcomes[0]}")
        time_rounds(timings, processes, options.rounds)
        for process in processes:
            with timings.attempt(process.name):
                peaks[process.name] = process.peak_bytes()
    return ProgramResult(program, timings, peaks)
