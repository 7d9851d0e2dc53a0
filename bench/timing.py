"""The clock."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

# Long enough to wake a thread pool and to refill the caches after another contender's turn.
WARMUP_SECONDS = 0.02
TURN_SECONDS = 0.05
# Short calls are timed in batches, so that reading the clock costs under 0.1%.
BATCH_SECONDS = 2e-4


def time_calls(function: Callable[..., Any], arguments: Sequence[Any], count: int = 1) -> float:
    """Seconds a call. Each result is dropped at once, so freeing it is part of the time."""
    calls = itertools.repeat(tuple(arguments), count)
    start = time.perf_counter()
    for each in calls:
        function(*each)
    return (time.perf_counter() - start) / count


def time_turn(
    function: Callable[..., Any], arguments: Sequence[Any], renew: Callable[[], Sequence[Any]] | None = None
) -> float:
    """One contender's turn in a round: the median seconds of a warm call.

    With `renew`, each call gets new arguments from it instead, which are made while the clock is stopped.
    """

    def time_batch(count: int) -> float:
        return time_calls(function, arguments, count) if renew is None else time_calls(function, renew())

    gc.disable()
    try:
        estimate = _sample(time_batch, 1, WARMUP_SECONDS)
        return _sample(time_batch, max(1, round(BATCH_SECONDS / estimate)), TURN_SECONDS)
    finally:
        gc.enable()


def _sample(time_batch: Callable[[int], float], count: int, seconds: float) -> float:
    deadline = time.perf_counter() + seconds
    samples = [time_batch(count)]
    while time.perf_counter() < deadline:
        samples.append(time_batch(count))
    return statistics.median(samples)
