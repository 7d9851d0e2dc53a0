"""Checks and times one program under plain Python, Numba and exprc."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bench.calls import CHECKED_CALLS, PLAIN, agree
from bench.contenders import SUBJECT
from bench.loops import subject
from bench.loops.subject import NUMBA, TIMED_SEED, CheckedCall, Explained, Subject
from bench.options import Options
from bench.processes import ContenderError, Process
from bench.rounds import Timings, time_rounds

# The first call has the arguments of the timed ones. The later ones have new values, which a wrong replay would miss.
SEEDS = range(TIMED_SEED, TIMED_SEED + CHECKED_CALLS)


@dataclass
class Result:
    name: str
    timings: Timings = field(default_factory=Timings)
    first_seconds: dict[str, float] = field(default_factory=dict)
    is_numba_wrong: bool = False
    explained: Explained | None = None

    @property
    def has_failed(self) -> bool:
        """Whether exprc has no figure, because it or plain Python raised or the two differ."""
        return bool({PLAIN, SUBJECT} & self.timings.failures.keys())

    @property
    def is_scalar_nest(self) -> bool:
        """Whether exprc runs the program with serial kernels and no others."""
        return self.explained is not None and set(self.explained.forms) == {"serial"}

    def ratio(self, peer: str) -> float | None:
        """Returns the peer's warm time over exprc's."""
        medians = self.timings.medians
        return medians[peer] / medians[SUBJECT] if {peer, SUBJECT} <= medians.keys() else None

    def first_call_adds(self, contender: str) -> float | None:
        warm = self.timings.medians.get(contender)
        return None if warm is None else self.first_seconds[contender] - warm


def measure(name: str, file: Path | None, options: Options, peers: Sequence[str] = (NUMBA,)) -> Result:
    """Starts new processes with an empty cache, so that the first call compiles all that it needs."""
    result = Result(name)
    subjects = {each: Subject(each, name, file, options.threads, options.target) for each in (PLAIN, SUBJECT, *peers)}
    with contextlib.ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {each: stack.enter_context(Process(each, options, cache)) for each in subjects}

        ready, expected = [], []
        for contender, process in processes.items():
            with result.timings.attempt(contender):
                if not (calls := _checked_calls(process, subjects[contender])):
                    continue
                expected = expected or calls
                _check(result, contender, calls, expected)
                result.first_seconds[contender] = calls[0].seconds
                process.prepare_program(subject.__name__, (subjects[contender], expected[0].writes), 0)
                ready.append(process)
            if result.has_failed:
                return result

        time_rounds(result.timings, ready, options.rounds)
        if not result.has_failed:
            with result.timings.attempt(SUBJECT):
                result.explained = processes[SUBJECT].call(subject.explain, subjects[SUBJECT])
    return result


def _checked_calls(process: Process, program: Subject) -> list[CheckedCall]:
    """Returns a call for each seed, or none if the contender does not compile the program."""
    first = process.call(subject.checked_call, program, SEEDS[0])
    return [first, *(process.call(subject.checked_call, program, seed) for seed in SEEDS[1:])] if first else []


def _check(result: Result, contender: str, calls: Sequence[CheckedCall], expected: Sequence[CheckedCall]) -> None:
    for number, (actual, plain) in enumerate(zip(calls, expected, strict=True), 1):
        if contender == NUMBA:
            result.is_numba_wrong |= not agree_in_value(actual.values, plain.values)
        elif not agree(actual.values, plain.values):
            raise ContenderError(f"call {number} differs from plain Python's")


def agree_in_value(actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Tells whether two lists of `leaves` are the same, but for the types that hold the numbers.

    Numba returns Python's numbers for NumPy's, and widens narrow ones, and that alone does not make it wrong.
    """
    actual, expected = ([leaf for leaf in each if isinstance(leaf, np.ndarray)] for each in (actual, expected))
    return len(actual) == len(expected) and all(map(_same_value, actual, expected))


def _same_value(actual: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind in "fc" and np.can_cast(actual.dtype, expected.dtype, "same_kind"):
        return agree([actual.astype(expected.dtype)], [expected])
    return agree([actual], [expected]) or np.array_equal(actual, expected)
