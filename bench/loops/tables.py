"""Lays out the programs' figures, and holds them against the bars."""

import operator
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from bench import report
from bench.calls import PLAIN
from bench.contenders import SUBJECT
from bench.loops.measuring import Result
from bench.loops.subject import NUMBA, Explained

# The least that each ratio may be, and the most seconds that a first call may add.
NUMBA_MEAN_BAR, SCALAR_NEST_BAR = 1.3, 0.8
PLAIN_MEAN_BAR, PLAIN_WORST_BAR = 5.0, 0.9
FIRST_CALL_BAR = 1.0


def programs_table(results: Sequence[Result], markdown: bool) -> str:
    times = ["Python, ms", "Numba, ms", "exprc, ms", "Over Python", "Over Numba"]
    headings = ["Program", *times, "First call adds, s", "Numba's, s", "Level", "Kernels"]
    lines = [
        [
            result.name,
            report.milliseconds(result.timings, PLAIN),
            _numba_cell(result),
            report.milliseconds(result.timings, SUBJECT),
            *(_number(result.ratio(peer)) for peer in (PLAIN, NUMBA)),
            *(_number(result.first_call_adds(contender)) for contender in (SUBJECT, NUMBA)),
            *_explained_cells(result.explained),
        ]
        for result in results
    ]
    return report.table(headings, lines, markdown, text_columns=(0, 8, 9))


def _numba_cell(result: Result) -> str:
    if NUMBA not in result.timings.samples and not result.timings.failures:
        return "does not compile"
    return report.milliseconds(result.timings, NUMBA) + (" WRONG" if result.is_numba_wrong else "")


def _explained_cells(explained: Explained | None) -> list[str]:
    if explained is None:
        return [report.ABSENT, report.ABSENT]
    counts = Counter(explained.forms) + Counter({"on the host": explained.host_steps})
    return [explained.level, ", ".join(f"{count} {form}" for form, count in counts.items()) or report.ABSENT]


def summary(results: Sequence[Result]) -> list[list[str]]:
    """Returns a line for each bar: its title, the programs behind the figure, the figure, the bar and the verdict."""
    over_numba = {x.name: ratio for x in results if (ratio := x.ratio(NUMBA)) is not None}
    over_plain = {x.name: ratio for x in results if (ratio := x.ratio(PLAIN)) is not None}
    nests = {x.name: over_numba[x.name] for x in results if x.is_scalar_nest and x.name in over_numba}
    added = {x.name: seconds for x in results if (seconds := x.first_call_adds(SUBJECT)) is not None}
    rows = [
        ("over Numba, geometric mean", *_mean(over_numba), NUMBA_MEAN_BAR, operator.ge),
        ("over Numba, worst scalar nest", *_extreme(min, nests), SCALAR_NEST_BAR, operator.ge),
        ("over Python, geometric mean", *_mean(over_plain), PLAIN_MEAN_BAR, operator.ge),
        ("over Python, worst", *_extreme(min, over_plain), PLAIN_WORST_BAR, operator.ge),
        ("most that a first call adds, s", *_extreme(max, added), FIRST_CALL_BAR, operator.le),
    ]
    # A program that failed is in no figure, so the others cannot show that a bar is met.
    are_all_right = not any(result.has_failed for result in results)
    return [
        [title, of, _number(x), _number(bar), report.met(None if x is None else are_all_right and meets(x, bar))]
        for title, of, x, bar, meets in rows
    ]


def _mean(ratios: Mapping[str, float]) -> tuple[str, float | None]:
    return f"all of {len(ratios)}", statistics.geometric_mean(ratios.values()) if ratios else None


def _extreme(pick: Callable[..., str], figures: Mapping[str, float]) -> tuple[str, float | None]:
    if not figures:
        return report.ABSENT, None
    name = pick(figures, key=figures.get)
    return f"{name}, of {len(figures)}", figures[name]


def summary_table(results: Sequence[Result], markdown: bool) -> str:
    return report.table(["Summary", "Programs", "Figure", "Bar", "Met"], summary(results), markdown, (0, 1))


def reasons(results: Sequence[Result]) -> str:
    """Lists why each program that does not replay does not."""
    return "\n".join(
        f"- {result.name} ({result.explained.level}): {result.explained.reason}"
        for result in results
        if result.explained is not None and result.explained.level != "replay"
    )


def _number(value: float | None) -> str:
    if value is None:
        return report.ABSENT
    return f"{value:.4f}" if 0 < value < 0.01 else f"{value:.2f}"
