"""For a worker: the training row's step, which also tells the peak of its engine's pool."""

from collections.abc import Callable

from bench.training.with_exprc import step_on
from exprc import CpuEngine


def build(threads: int, target: str | None) -> Callable[[], tuple[float, int]]:
    step = step_on(engine := CpuEngine(threads, target))
    return lambda: (step(), engine.pool_stats().peak_bytes)
