"""Measures a transformer's first call at a new sequence length, in warm calls at that length."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import exprc
from bench import report
from bench.contenders import SUBJECT
from bench.options import Options
from bench.processes import Process
from exprc import nn

TITLE = "a new sequence length in a six-layer transformer"
BAR = 3
VOCABULARY, CONTEXT, WIDTH, LAYERS, HEADS = 1000, 512, 384, 6, 12
# Short sequences are the hard case, since their warm calls are the quickest.
LENGTHS = np.random.default_rng(0).permutation(np.arange(8, 65))[:32].tolist()
WARM_CALLS = 3


def build(threads: int, target: str | None) -> Callable[[], tuple[float, float, bool]]:
    """Returns a call that takes the next length. It gives the first and the warm seconds, and whether it was right."""
    engine = exprc.CpuEngine(threads, target)
    model = nn.GPT(VOCABULARY, CONTEXT, WIDTH, LAYERS, HEADS, engine=engine)
    jitted, lengths = exprc.jit(model, fullgraph=True), iter(LENGTHS)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (1, max(LENGTHS)))
    # No position sees a later one, so the logits of a prefix are a prefix of these.
    expected = exprc.jit(model)(tokens)

    def timed(ids: np.ndarray) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        logits = jitted(ids)
        return time.perf_counter() - start, logits

    def at_next_length() -> tuple[float, float, bool]:
        ids = tokens[:, : next(lengths)].copy()
        first, logits = timed(ids)
        warm = statistics.median(timed(ids)[0] for _ in range(WARM_CALLS))
        return first, warm, np.allclose(logits, expected[:, : ids.shape[1]], 1e-3, 1e-3)

    return at_next_length


def print_table(options: Options) -> bool:
    """Measures and prints the row. Returns whether every result was right."""
    with tempfile.TemporaryDirectory() as cache, Process(SUBJECT, options, Path(cache)) as process:
        calls = process.prepare_program(__name__, (), len(LENGTHS))[1:]  # The first length is no new one.
    costs = [first / warm for first, warm, _ in calls]
    cost, is_right = statistics.median(costs), all(right for _, _, right in calls)
    warm = statistics.median(warm for _, warm, _ in calls)
    headings = ["First call", "warm, ms", "median cost", "bar", "met", "lengths over the bar", "greatest cost"]
    over = f"{sum(each > BAR for each in costs)} of {len(costs)}"
    line = [f"{warm * 1e3:.2f}", f"{cost:.2f}", f"{BAR:.2f}", report.met(cost <= BAR), over, f"{max(costs):.0f}"]
    cells = line if is_right else ["FAILED", *[""] * (len(line) - 1)]
    print(report.table(headings, [[TITLE, *cells]], options.markdown, text_columns=(0,)), end="\n\n", flush=True)
    return is_right
