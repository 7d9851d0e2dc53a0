"""Measures what `jit` adds to a call, or saves, beside the same function undecorated: `python -m bench.calls`.

Each contender runs in a process of its own, in which `build` makes the call to time.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import operator
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import exprc
from bench import new_lengths, ordinary, report
from bench.contenders import SUBJECT
from bench.options import Options, parse_with_shared_options
from bench.processes import ContenderError, Process
from bench.rounds import Timings, time_rounds

PLAIN = "numpy"
SMALL, LARGE = 16, 2_000_000
# A program's warm call may cost this many times plain Python's, plus these seconds. Its first call may add the last.
WARM_FACTOR, WARM_SECONDS, FIRST_SECONDS = 1.5, 20e-6, 2.0
# The first call traces, and later ones may replay or turn plain, so each of these is checked.
CHECKED_CALLS = 3

Decorator = Callable[..., Any]
Bound = tuple[Callable[..., Any], tuple[Any, ...]]


# The calls that have a bar of their own.


def _multiply_add(jit: Decorator, rng: np.random.Generator, size: int) -> Bound:
    return jit(lambda a, b, c: a * b + c), tuple(rng.random((3, size), np.float32))


def _method(name: str, jit: Decorator, rng: np.random.Generator, size: int) -> Bound:
    class Filter:
        def __init__(self) -> None:
            self.w, self.gain, self.state = rng.random(size), 0.5, np.zeros(size)

        @jit
        def scale(self, x):
            return x * self.w + self.gain

        @jit
        def smooth(self, x):
            self.state = self.gain * self.state + x * self.w
            return self.state

        @jit
        def saturate(self, x):
            return np.tanh(x * self.w) * self.gain + np.exp(-x * x)

        @jit
        def saturate_and_smooth(self, x):
            self.state = self.gain * self.state + np.tanh(x * self.w) + np.exp(-x * x)
            return self.state

    # The method is looked up on every call, as in a user's code, since binding it is part of the cost.
    return operator.methodcaller(name, rng.normal(size=size)), (Filter(),)


def _with_unknown_call(jit: Decorator, rng: np.random.Generator, size: int) -> Bound:
    gains = itertools.cycle([0.5, 0.25, 0.75])

    @jit
    def modulate(x, w):
        return np.tanh(x * w) * next(gains) + np.exp(-x * x)

    return modulate, (rng.normal(size=size), rng.random(size))


def _new_integer(function: Callable[..., Any], jit: Decorator, rng: np.random.Generator, size: int) -> Bound:
    """Each call has another integer. One comes again only long after a replay has forgotten it."""
    jitted, x = jit(function, fullgraph=True), rng.random((size, SMALL))
    integers = itertools.cycle(rng.permutation(np.arange(size // 2, size)).tolist())
    return lambda: jitted(x, next(integers)), ()


_INTEGER_USES = {
    "a factor": lambda x, n: x[0] * n + 1,
    "an index": lambda x, n: x[n] * 2 + 1,
    "a slice bound": lambda x, n: (x[:n, 0] * 2).sum(),
    "a count": lambda x, n: np.arange(n) * x[0, 0],
    "a shape": lambda x, n: np.ones((n, 2)) * x[0, :2],
}


@dataclass(frozen=True)
class Row:
    bind: Callable[[Decorator, np.random.Generator, int], Bound]
    size: int
    bar: float  # the most that exprc's time over plain Python's may be
    allowance: float = 0  # the seconds that exprc may take beyond that


ROWS = {
    "a*b + c on 16 elements": Row(_multiply_add, SMALL, 2),
    "a small method that reads attributes": Row(functools.partial(_method, "scale"), SMALL, 2),
    "a small method that also stores one": Row(functools.partial(_method, "smooth"), SMALL, 3),
    "a method with math functions, 2M elements": Row(functools.partial(_method, "saturate"), LARGE, 1 / 2.5),
    "such a method that also stores": Row(functools.partial(_method, "saturate_and_smooth"), LARGE, 1 / 2),
    "a formula with an unknown call, 2M elements": Row(_with_unknown_call, LARGE, 1 / 2),
    **{
        f"a new integer as {use}": Row(functools.partial(_new_integer, function), 2048, 2, WARM_SECONDS)
        for use, function in _INTEGER_USES.items()
    },
}


# Inside a contender's process.


@dataclass(frozen=True)
class Work:
    """A row of `ROWS`, or else a program: one of `bench.ordinary` at `size`, or one of `file`."""

    name: str
    size: str = ""
    file: Path | None = None


def build(threads: int, target: str | None, contender: str, work: tuple[Any, ...], checked: bool) -> Callable[[], Any]:
    """Returns the call to time. If it is `checked`, it gives its seconds and the values of its result and arguments."""
    function, arguments = _bind(threads, target, contender, Work(*work))

    def checked_call() -> tuple[float, list[Any]]:
        start = time.perf_counter()
        result = function(*arguments)
        return time.perf_counter() - start, list(leaves((result, arguments)))

    return checked_call if checked else functools.partial(function, *arguments)


@functools.cache  # so that the function that was checked is the one that is timed
def _bind(threads: int, target: str | None, contender: str, work: Work) -> Bound:
    def jit(function: Any, fullgraph: bool = False) -> Any:
        if contender != SUBJECT:
            return function
        return exprc.jit(function, engine=exprc.CpuEngine(threads, target), fullgraph=fullgraph)

    rng = np.random.default_rng(0)
    if not work.size and not work.file:
        return ROWS[work.name].bind(jit, rng, ROWS[work.name].size)
    function, make = (cases_in(work.file) if work.file else ordinary.cases(work.size))[work.name]
    return jit(function), tuple(make(rng))


def cases_in(file: Path) -> dict[str, Any]:
    """Runs a file of programs, and returns its `CASES`."""
    spec = importlib.util.spec_from_file_location("measured_programs", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES


def leaves(value: Any) -> Iterator[Any]:
    """Yields copies of the arrays and numbers inside `value`, and the names of the types that hold them."""
    yield type(value).__name__
    if isinstance(value, np.ndarray | np.generic | int | float | complex | str):
        yield np.array(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, np.random.Generator):
        yield from leaves(value.bit_generator.state)
    elif isinstance(value, dict):
        yield from leaves(list(value.items()))
    elif hasattr(value, "__dict__") and not isinstance(value, types.ModuleType) and not callable(value):
        yield from leaves(vars(value))


def agree(actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Tells whether two lists of `leaves` are the same, within rounding."""
    return len(actual) == len(expected) and all(map(_same_leaf, actual, expected))


def _same_leaf(actual: Any, expected: Any) -> bool:
    if isinstance(actual, str) or isinstance(expected, str):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind not in "fc":
        return np.array_equal(actual, expected)
    tolerance = max(1e-7, 1000 * float(np.finfo(expected.dtype).eps))
    return np.allclose(actual, expected, tolerance, tolerance, equal_nan=True)


# The measurement and its tables.


@dataclass(frozen=True)
class Measurement:
    """Seconds, by contender."""

    first: dict[str, float]
    warm: dict[str, float]


def measure(work: Work, options: Options) -> Measurement:
    """Starts new processes with an empty cache, so that the first call compiles all that it needs."""
    with contextlib.ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = [stack.enter_context(Process(name, options, cache)) for name in (PLAIN, SUBJECT)]
        calls = {process.name: _prepare(process, work) for process in processes}
        for number, ((_, expected), (_, actual)) in enumerate(zip(calls[PLAIN], calls[SUBJECT], strict=True), 1):
            if not agree(actual, expected):
                raise ContenderError(f"call {number} differs from plain Python's")
        timings = Timings()
        time_rounds(timings, processes, options.rounds)
    if timings.failures:
        raise ContenderError("; ".join(timings.failures.values()))
    return Measurement({name: each[0][0] for name, each in calls.items()}, dict(timings.medians))


def _prepare(process: Process, work: Work) -> list[tuple[float, list[Any]]]:
    """Makes the checked calls and returns what they gave. The process is then ready to be timed."""
    which = (process.name, dataclasses.astuple(work))
    calls = process.prepare_program("bench.calls", (*which, True), CHECKED_CALLS)
    process.prepare_program("bench.calls", (*which, False), 0)
    return calls


def _warm_cells(measurement: Measurement, bar: float) -> list[str]:
    plain, ours = measurement.warm[PLAIN], measurement.warm[SUBJECT]
    return [
        f"{plain * 1e6:,.2f}",
        f"{ours * 1e6:,.2f}",
        f"{ours / plain:.2f}",
        f"{bar:.2f}",
        report.met(ours / plain <= bar),
    ]


def _row_cells(work: Work, measurement: Measurement) -> list[str]:
    row = ROWS[work.name]
    return _warm_cells(measurement, row.bar + row.allowance / measurement.warm[PLAIN])


def _program_cells(work: Work, measurement: Measurement) -> list[str]:
    added = measurement.first[SUBJECT] - measurement.first[PLAIN]
    warm = _warm_cells(measurement, WARM_FACTOR + WARM_SECONDS / measurement.warm[PLAIN])
    return [*warm, f"{added:.2f}", f"{FIRST_SECONDS:.2f}", report.met(added <= FIRST_SECONDS)]


def _print_table(
    headings: list[str], works: list[Work], cells: Callable[[Work, Measurement], list[str]], options: Options
) -> bool:
    """Measures and prints each of `works`. Returns whether all of them ran and were right."""
    lines, are_right = [], True
    for work in works:
        title = f"{work.name}, {work.size}" if work.size else work.name
        try:
            lines.append([title, *cells(work, measure(work, options))])
        except ContenderError as error:
            print(f"error: {title}: {error}", file=sys.stderr)
            lines.append([title, "FAILED", *[""] * (len(headings) - 2)])
            are_right = False
    if lines:
        print(report.table(headings, lines, options.markdown, text_columns=(0,)), end="\n\n", flush=True)
    return are_right


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.calls",
        description="Time jitted calls against plain Python. A cost is exprc's time over plain Python's.",
        epilog="The exit status is 1 if a call fails or is wrong. A missed bar does not change it.",
    )
    add = parser.add_argument
    add("--rows", nargs="+", default=[], metavar="TEXT", help="only names with one of these, or 'calls' or 'programs'")
    add("--sizes", nargs="+", default=ordinary.SIZES, choices=ordinary.SIZES, help="of the built-in programs")
    add("--programs", type=Path, metavar="FILE", help="only this module's CASES: name -> (function, make(rng) -> args)")
    return parser


def main() -> int:
    parser = _parser()
    given, options = parse_with_shared_options(parser)
    if given.programs is None:
        rows = [Work(name) for name in ROWS if options.selects(name, "calls")]
        programs = [Work(name, size) for name in ordinary.cases("small") for size in given.sizes]
    elif given.programs.is_file() and given.programs.suffix == ".py":
        rows, programs = [], [Work(name, file=given.programs.resolve()) for name in cases_in(given.programs)]
    else:
        parser.error(f"--programs needs a Python file, and {given.programs} is not one")
    programs = [work for work in programs if options.selects(work.name, "programs")]
    has_lengths = given.programs is None and options.selects(new_lengths.TITLE, "calls")
    if not (rows or programs or has_lengths):
        parser.error("--rows matches nothing")

    warm = ["plain, µs", "exprc, µs", "cost", "bar", "met"]
    first = ["first call adds, s", "bar", "met"]
    rows_are_right = _print_table(["Warm call", *warm], rows, _row_cells, options)
    lengths_are_right = not has_lengths or new_lengths.print_table(options)
    programs_are_right = _print_table(["Program", *warm, *first], programs, _program_cells, options)
    return 0 if rows_are_right and lengths_are_right and programs_are_right else 1


if __name__ == "__main__":
    sys.exit(main())
