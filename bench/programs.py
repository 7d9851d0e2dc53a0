"""Whole programs. Each contender gets a new process, so that its peak of memory is the program's own."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bench.contenders import CONTENDERS, SUBJECT
from bench.limits import Machine
from bench.options import Options
from bench.processes import ContenderError, Process
from bench.rounds import Timings, time_rounds
from bench.serving import MODELS
from exprc import nn


@dataclass(frozen=True)
class Program:
    title: str
    package: str  # has a module for each contender, whose `build(threads, target, *arguments)` gives the call to time
    bars: Mapping[str, float]  # by peer: the least that its time over exprc's may be. The first's results are the check
    agree: Callable[[Any, Any], bool]
    arguments: tuple[Any, ...] = ()
    checked_calls: int = 1
    streamed: int = 0  # how often a call must read the weights of the model that `arguments` names


class ProgramResult(NamedTuple):
    program: Program
    timings: Timings
    peak_bytes: dict[str, int]  # resident, above what importing took
    bandwidth_share: float | None  # of the machine's read limit

    @property
    def title(self) -> str:
        return self.program.title


def _same_start(tokens: list[list[list[int]]], expected: list[list[list[int]]]) -> bool:
    """Later tokens may part ways where a peer computes in bfloat16."""
    return np.shape(tokens) == np.shape(expected) and tokens[0][0][:4] == expected[0][0][:4]


PROGRAMS = (
    Program(
        "training step of a GPT",
        "bench.training",
        {"torch": 1.5, "jax": 1.0},
        lambda losses, expected: np.allclose(losses, expected, rtol=1e-4),
        checked_calls=4,
    ),
    *(
        Program(
            f"{what}, {title}", "bench.serving", {"transformers": bar}, _same_start, (name, *sizes), streamed=streamed
        )
        for title, name in MODELS.items()
        for what, sizes, bar, streamed in (
            ("decoding 32 tokens", (1, 1, 32), 2.5, 32),
            ("decoding 32 tokens for 8", (8, 1, 32), 1.0, 0),
            ("prefill of 128 tokens", (1, 128, 1), 2.0, 0),
        )
    ),
)


def measure_program(program: Program, machine: Machine, options: Options) -> ProgramResult:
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
        reads: list[float] = []
        time_rounds(
            timings,
            processes,
            options.rounds,
            lambda: reads.extend([machine.peaks(1).read] if program.streamed else []),
        )
        for process in processes:
            with timings.attempt(process.name):
                peaks[process.name] = process.peak_bytes()
    share = None
    if program.streamed and SUBJECT in timings.medians:
        weights = sum(x.size * x.dtype.itemsize for x in nn.load_pretrained(program.arguments[0]).parameters())
        share = program.streamed * weights / timings.medians[SUBJECT] / np.median(reads)
    return ProgramResult(program, timings, peaks, share)
