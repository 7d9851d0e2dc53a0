"""Measures what a call and a compile cost when there is next to no work to do."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.check import Reference
from bench.contenders import SUBJECT
from bench.operations import Case
from bench.options import Options
from bench.processes import ContenderError, Process
from bench.rounds import Timings, run_rounds


@dataclass(frozen=True)
class Latency:
    title: str
    yardstick: str  # the peer that the bar refers to
    bar: float  # the most that exprc's time over the yardstick's may be


@dataclass(frozen=True)
class LatencyResult:
    latency: Latency
    timings: Timings

    @property
    def title(self) -> str:
        return self.latency.title

    @property
    def ratio(self) -> float | None:
        medians = self.timings.medians
        if SUBJECT not in medians or self.latency.yardstick not in medians:
            return None
        return medians[SUBJECT] / medians[self.latency.yardstick]


WARM_CALL = Latency("warm jit call, a*b + c on 16 elements", "numpy", 3)
BUILT_CALL = Latency("dsl.compute of the same, building included", "numpy", 12)
COMPILE = Latency("compiling softmax", "jax", 1)
NEW_SHAPE = Latency("a known expression at a new shape", "jax", 1 / 50)
LATENCIES = (WARM_CALL, BUILT_CALL, COMPILE, NEW_SHAPE)

_UNRELATED = Case("multiply_add", {"size": 1 << 20})  # large enough to start every thread pool
# Small, so that running the kernel is a negligible part of a first call.
_FIRST_SOFTMAX = Case("softmax", {"rows": 32, "cols": 256})
_LATER_SOFTMAXES = [
    Case("softmax", {"rows": rows, "cols": cols})
    for rows, cols in ((24, 320), (40, 192), (31, 251), (20, 384), (37, 211))
]
_MOST_FRESH_PROCESSES = 5
# These take many seconds to reach their second compile, and no bar refers to them.
_SLOW_COMPILERS = ("numba", "torch.compile")
_MOST_SLOW_PROCESSES = 3


def measure_latencies(
    latencies: Sequence[Latency], processes: Sequence[Process], options: Options
) -> Iterator[LatencyResult]:
    if WARM_CALL in latencies:
        yield LatencyResult(WARM_CALL, run_rounds(Case("multiply_add", {"size": 16}), processes, options.rounds))
    if BUILT_CALL in latencies:
        untraced = [process for process in processes if process.name in (SUBJECT, "numpy", "numexpr")]
        case = Case("multiply_add", {"size": 16}, traced=False)
        yield LatencyResult(BUILT_CALL, run_rounds(case, untraced, options.rounds))
    if COMPILE in latencies or NEW_SHAPE in latencies:
        results = _measure_first_calls([process.name for process in processes], options)
        yield from (result for result in results if result.latency in latencies)


def _measure_first_calls(names: Sequence[str], options: Options) -> tuple[LatencyResult, LatencyResult]:
    compiling, reshaping = Timings(), Timings()
    for number in range(min(options.rounds, _MOST_FRESH_PROCESSES)):
        slow = _SLOW_COMPILERS if options.all_peers and number < _MOST_SLOW_PROCESSES else ()
        for name in names:
            if name not in (SUBJECT, "jax", *slow):
                continue
            with (
                tempfile.TemporaryDirectory() as empty_cache,
                Process(name, options, Path(empty_cache)) as process,
                compiling.attempt(name),
            ):
                _first_call(process, _UNRELATED, compiles=True)
                compiling.add(name, _first_call(process, _FIRST_SOFTMAX, compiles=True))
                if name not in _SLOW_COMPILERS:
                    with reshaping.attempt(name):
                        for case in _LATER_SOFTMAXES:
                            reshaping.add(name, _first_call(process, case, compiles=False))
    return LatencyResult(COMPILE, compiling), LatencyResult(NEW_SHAPE, reshaping)


def _first_call(process: Process, case: Case, compiles: bool) -> float:
    """Seconds to the first result. A contender that counts its compiles must do as `compiles` says."""
    before = process.compiles()
    seconds = process.prepare(case, Reference(case))
    assert seconds is not None
    if before is not None and (process.compiles() != before) != compiles:
        problem = "compiled nothing, so no compile was timed" if compiles else "compiled again"
        raise ContenderError(f"{case.name} at {case.dimensions} {problem}")
    return seconds
