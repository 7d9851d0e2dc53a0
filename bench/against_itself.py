"""The figures whose yardstick is no peer: the cold start, and what float16 storage and attention's masks cost."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import exprc
from bench.check import Reference, WrongResultError
from bench.contenders.with_exprc import Exprc
from bench.environment import worker_environment
from bench.operations import Case
from bench.options import Options
from bench.timing import time_turn


class Comparison(NamedTuple):
    seconds: float
    yardstick: str
    yardstick_seconds: float
    bar: float  # the most that exprc's time over the yardstick's may be


def _interleaved(rounds: int, *measures: Callable[[], float]) -> list[float]:
    samples = [[measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def _cold_start(options: Options) -> Comparison:
    """In strict mode. Both sides have their bytecode cached, as after `pip install`."""
    program = Path(__file__).with_name("first_softmax.py")
    with tempfile.TemporaryDirectory() as folder:
        registry = Path(folder, "registry")
        scan = ["-m", "exprc", "scan-exprs", program, "--dtype=float32", "--out", registry]
        subprocess.run([sys.executable, *scan], check=True, capture_output=True)
        environment = worker_environment(options.threads, options.target, Path(folder)) | {
            "EXPRC_REGISTRY": str(registry),
            "EXPRC_CPU_TARGET": options.target or "",
            "NN_STRICT_CLOSED_WORLD": "1",
            "PYTHONPYCACHEPREFIX": folder,
            "PYTHONDONTWRITEBYTECODE": "",
        }

        def process(*arguments: str | Path) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], env=environment, check=True)
            return time.perf_counter() - start

        ours, numpy = _interleaved(3 * options.rounds, lambda: process(program), lambda: process("-c", "import numpy"))
    return Comparison(ours, "import numpy", numpy, 2.5)


def _float16(options: Options) -> Comparison:
    function = exprc.jit(lambda a, b, c: a * b + c, engine=exprc.CpuEngine(options.threads, options.target))
    singles = Case("multiply_add").make_inputs()
    a, b, c = halves = [array.astype(np.float16) for array in singles]
    if not np.array_equal(function(*halves), (a.astype(np.float32) * b + c).astype(np.float16)):
        raise WrongResultError("a*b + c in float16 differs from NumPy's float32 result, rounded")
    half, single = _interleaved(options.rounds, *(lambda x=x: time_turn(function, x) for x in (halves, singles)))
    return Comparison(half, "float32", single, 1 / 1.6)


def _attention(name: str, yardstick: str, bar: float, options: Options) -> Comparison:
    contender, turns = Exprc(options.threads, options.target), []
    for case in (Case(f"{name}_attention"), Case(yardstick)):
        call = contender.bind(case)
        Reference(case).check([call.function(*call.arguments)])
        turns.append(functools.partial(time_turn, call.function, call.arguments))
    ours, theirs = _interleaved(options.rounds, *turns)
    return Comparison(ours, yardstick.replace("_", " "), theirs, bar)


COMPARISONS = {
    "new process to first softmax, from a registry": _cold_start,
    "a*b + c, 16M, in float16": _float16,
    "attention with a causal mask": functools.partial(_attention, "causal", "attention", 0.65),
    "attention with ALiBi": functools.partial(_attention, "alibi", "causal_attention", 1.25),
    "attention with a window of 256": functools.partial(_attention, "window", "causal_attention", 1.25),
}
