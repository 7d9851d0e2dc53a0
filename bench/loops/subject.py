"""One program under one contender. All of this runs inside that contender's process."""

import functools
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import exprc
from bench import loops
from bench.calls import PLAIN, agree, cases_in, leaves
from bench.contenders import SUBJECT, Call
from bench.ordinary import Maker
from bench.rebinding import rebound

NUMBA = "numba"
TIMED_SEED = 0


@dataclass(frozen=True)
class Subject:
    contender: str
    name: str
    file: Path | None  # None stands for the built-in programs
    threads: int
    target: str | None


@dataclass(frozen=True)
class CheckedCall:
    seconds: float
    values: list[Any]  # the `leaves` of the result, and of the arguments after the call
    writes: bool  # whether the arguments changed


@dataclass(frozen=True)
class Explained:
    """The part of `explain`'s report that the tables show."""

    level: str
    forms: tuple[str, ...]  # one for each kernel
    host_steps: int
    reason: str


def programs_in(file: Path | None) -> dict[str, tuple[Callable[..., Any], Maker]]:
    return cases_in(file) if file else loops.cases("full")


def checked_call(subject: Subject, seed: int) -> CheckedCall | None:
    """Calls the program on new arguments. Returns None if Numba does not compile it."""
    function, arguments = _load(subject)[0], _arguments(subject, seed)
    before = list(leaves(arguments))
    start = time.perf_counter()
    try:
        result = function(*arguments)
    except Exception:
        # Numba's refusals have no common class, but after any of them it has compiled no signature.
        if subject.contender == NUMBA and not function.signatures:
            return None
        raise
    seconds = time.perf_counter() - start
    return CheckedCall(seconds, list(leaves((result, arguments))), not agree(list(leaves(arguments)), before))


def build(threads: int, target: str | None, subject: Subject, writes: bool) -> Call:
    """Returns the call to time. If the program `writes` to its arguments, every call gets new ones."""
    make = functools.partial(_arguments, subject, TIMED_SEED)
    return Call(_load(subject)[0], make(), make if writes else None)


def explain(subject: Subject) -> Explained:
    report = _load(subject)[0].explain(*_arguments(subject, TIMED_SEED))
    reason = f"{Path(report.line).name}: {report.reason}" if report.line else report.reason
    return Explained(report.level, tuple(kernel.form for kernel in report.kernels), len(report.host_steps), reason)


def _arguments(subject: Subject, seed: int) -> tuple[Any, ...]:
    return tuple(_load(subject)[1](np.random.default_rng(seed)))


@functools.cache  # so that the function that was checked is the one that is timed
def _load(subject: Subject) -> tuple[Any, Maker]:
    function, make = programs_in(subject.file)[subject.name]
    if subject.contender == PLAIN:
        return function, make
    if subject.contender == SUBJECT:
        return exprc.jit(function, engine=exprc.CpuEngine(subject.threads, subject.target)), make
    return _with_numba(function), make


def _with_numba(function: Any) -> Any:
    """Numba calls only what it has compiled, so each helper gets the decorator that its user would add."""
    import numba

    vectorized = {
        name: numba.vectorize(value.pyfunc)
        for name, value in function.__globals__.items()
        if isinstance(value, np.vectorize) and isinstance(value.pyfunc, types.FunctionType)
    }
    return rebound(function, vectorized, numba.njit)
