"""Times the functions. A peer that cannot run one, or gets it wrong, has no figure for it."""

import contextlib
import statistics
import sys
from typing import Any

import numpy as np

from bench import report
from bench.contenders import CONTENDERS, SUBJECT
from bench.everyday.functions import INPUTS
from bench.options import Options, parse_options
from bench.processes import Process
from bench.rounds import Timings, time_rounds

PEERS = ("numpy", "numexpr", "numba", "jax")


def _agree(result: Any, expected: Any) -> bool:
    if isinstance(expected, tuple):
        return all(map(_agree, result, expected))
    tolerance = 1e-4 if expected.dtype == np.float32 else 1e-8
    return np.shape(result) == expected.shape and np.allclose(result, expected, tolerance, tolerance)


def _measure(name: str, processes: list[Process], options: Options) -> dict[str, float]:
    """The first process is NumPy's, whose result is the check."""
    timings, ready, expected = Timings(), [], None
    for process in processes:
        with timings.attempt(process.name):
            (result,) = process.prepare_program("bench.everyday.contenders", (process.name, name), 1)
            expected = result if expected is None else expected
            ready += [process] if result is not None and _agree(result, expected) else []
    time_rounds(timings, ready, options.rounds)
    if SUBJECT not in timings.medians:
        sys.exit(f"error: exprc failed at {name}: {timings.failures.get(SUBJECT, 'its result is wrong')}")
    return dict(timings.medians)


def run(options: Options) -> None:
    peers = [name for name in PEERS if name in options.contenders or name == "numpy"]
    names = [function.__name__ for function in INPUTS if options.selects(function.__name__)]
    if not names:
        sys.exit(f"error: --rows matches none of {', '.join(function.__name__ for function in INPUTS)}")
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(Process(name, options)) for name in (*peers, SUBJECT)]
        results = {name: _measure(name, processes, options) for name in names}
    ratios = {peer: {name: x[peer] / x[SUBJECT] for name, x in results.items() if peer in x} for peer in peers}
    lines = [
        [name, f"{x[SUBJECT] * 1e3:.3g}", *[f"{ratios[p][name]:.2f}" if p in x else "–" for p in peers]]
        for name, x in results.items()
    ]
    means = [f"{statistics.geometric_mean(x.values()):.2f} over {len(x)}" if x else "–" for x in ratios.values()]
    headings = ["Function", "exprc, ms", *[CONTENDERS[peer].label for peer in peers]]
    print(report.table(headings, [*lines, ["geometric mean", "", *means]], options.markdown, text_columns=(0,)))


if __name__ == "__main__":
    run(parse_options())
