"""What a replayed plan costs the host. Unlike the device's time, this carries over from a software device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import exprc

BAR_SECONDS = 10e-6  # for each dispatch
CALLS = 50  # few enough that the host never waits for the device
ROUNDS = 40


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


def _attention(queries: Any, keys: Any, values: Any) -> Any:
    scores = queries @ keys.T
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values @ keys


def _twelve_layers(x: Any, keys: Any, values: Any) -> Any:
    for _ in range(12):
        x = _attention(x, keys, values)
    return x


PLANS = {"a*b + c": _multiply_add, "attention and a projection": _attention, "12 such layers": _twelve_layers}


@dataclass(frozen=True)
class HostCost:
    title: str
    dispatches: int
    submissions: float  # for each call
    call_seconds: float  # the whole jitted call
    runtime_seconds: float  # its part in the Vulkan runtime, driver included


def measure_host_costs(engine: exprc.GpuEngine, rounds: int = ROUNDS) -> list[HostCost]:
    return [_measure(engine, title, formula, rounds) for title, formula in PLANS.items()]


def _measure(engine: exprc.GpuEngine, title: str, formula: Callable[..., Any], rounds: int) -> HostCost:
    jitted, runtime = exprc.jit(formula), engine._gpu.runtime
    tensors = [engine.from_matrix(np.full((8, 8), 0.5, np.float32)) for _ in range(3)]
    recordings: list[Any] = []
    runtime.run = lambda recording, run=runtime.run: [recordings.append(recording), run(recording)]
    before = engine.stats().launches
    result = jitted(*tensors)  # kept, because the last recording writes to it
    del runtime.run
    dispatches = engine.stats().launches - before

    def replay() -> None:
        runtime.run(recordings[-1])
        runtime.submit()

    runtime_seconds = _thread_seconds(engine, replay, rounds)
    del result
    before = runtime.submissions
    call_seconds = _thread_seconds(engine, lambda: jitted(*tensors), rounds)
    return HostCost(title, dispatches, (runtime.submissions - before) / (rounds * CALLS), call_seconds, runtime_seconds)


def _thread_seconds(engine: exprc.GpuEngine, call: Callable[[], Any], rounds: int) -> float:
    """By this thread's own clock, because a software device competes for the same cores."""
    samples = []
    for _ in range(rounds):
        with engine.batch():  # an empty one, which waits
            pass
        start = time.thread_time()
        for _ in range(CALLS):
            call()
        samples.append((time.thread_time() - start) / CALLS)
    return statistics.median(samples)
