"""Lays the results out as text or Markdown."""

import math
import platform
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.against_itself import Comparison
from bench.contenders import CONTENDERS, SUBJECT
from bench.latency import LatencyResult
from bench.limits import Peaks
from bench.options import Options
from bench.programs import ProgramResult
from bench.rounds import Timings
from bench.rows import GEOMETRIC_MEAN_BAR, ROWS
from bench.throughput import RowResult

ABSENT = "–"


def header(options: Options, target: str, descriptions: Mapping[str, str], peaks: Peaks | None) -> str:
    """`descriptions` has each library's version, by its label."""
    versions = [f"{label} {description}" for label, description in descriptions.items()]
    lines = [
        f"{_processor()}; threads: {options.threads}; target: {target}; rounds: {options.rounds}",
        ", ".join([f"Python {platform.python_version()}", *versions]),
    ]
    if peaks is not None:
        lines.append(
            f"Limits: read {peaks.read / 1e9:.1f} GB/s, copy {peaks.copy / 1e9:.1f} GB/s,"
            f" FMA {peaks.fma / 1e9:.0f} GFLOP/s. A row's own limit is measured at its working set's size."
        )
    return "\n".join(f"- {line}" if options.markdown else line for line in lines)


def throughput_table(results: Sequence[RowResult], options: Options) -> str:
    headings = [
        "Row",
        "exprc, ms",
        "Fastest peer",
        "Its ms",
        "NumPy, ms",
        "Ratio",
        "Bar",
        "Met",
        "Share of limit",
    ]
    lines = []
    for result in results:
        peer, ours = result.fastest_peer, result.timings.medians.get(SUBJECT)
        lines.append(
            [
                result.title,
                milliseconds(result.timings, SUBJECT),
                CONTENDERS[peer].label if peer else ABSENT,
                milliseconds(result.timings, peer) if peer else ABSENT,
                milliseconds(result.timings, "numpy"),
                *verdict(result.ratio, result.bar),
                f"{result.floor.seconds / ours:.0%} of {result.floor.limit}" if ours else ABSENT,
            ]
        )
    ratios = [result.ratio for result in results if result.ratio is not None and result.in_mean]
    if len(ratios) == sum(row.in_mean for row in ROWS):
        judged = verdict(statistics.geometric_mean(ratios), GEOMETRIC_MEAN_BAR)
        lines.append(["geometric mean", "", "", "", "", *judged, ""])
    elif len(ratios) > 1:  # the bar is for the whole table
        mean = f"{statistics.geometric_mean(ratios):.2f}"
        lines.append([f"geometric mean of {len(ratios)} rows", "", "", "", "", mean, "", "", ""])
    return table(headings, lines, options.markdown, text_columns=(0, 2))


def peers_table(results: Sequence[RowResult], names: Sequence[str], options: Options) -> str:
    headings = ["Row, ms", *(CONTENDERS[name].label for name in names), "Limit"]
    lines = [
        [
            result.title,
            *(milliseconds(result.timings, name) for name in names),
            _figure(result.floor.seconds * 1e3),
        ]
        for result in results
    ]
    return table(headings, lines, options.markdown, text_columns=(0,))


def latency_table(results: Sequence[LatencyResult], options: Options) -> str:
    lines = []
    for result in results:
        latency, medians, ratio = result.latency, result.timings.medians, result.ratio
        peers = sorted((seconds, name) for name, seconds in medians.items() if name != SUBJECT)
        shown = [
            f"{CONTENDERS[name].label} {_duration(seconds)}"
            for rank, (seconds, name) in enumerate(peers)
            if options.all_peers or rank == 0 or name == latency.yardstick
        ]
        ours = _duration(medians[SUBJECT]) if SUBJECT in medians else milliseconds(result.timings, SUBJECT)
        lines.append(
            [
                latency.title,
                ours,
                ", ".join(shown) or ABSENT,
                ABSENT if ratio is None else f"{_figure(ratio)}×",
                f"≤ {latency.bar:g}× {CONTENDERS[latency.yardstick].label}",
                met(None if ratio is None else ratio <= latency.bar),
            ]
        )
    return table(["Latency", "exprc", "Peers", "Ratio", "Bar", "Met"], lines, options.markdown, (0, 2, 4))


def programs_table(results: Sequence[ProgramResult], options: Options) -> str:
    lines = []
    for program, timings, peaks, share in results:
        for peer, bar in program.bars.items():
            both = [timings.medians[name] for name in (peer, SUBJECT) if name in timings.medians]
            times = [milliseconds(timings, name) for name in (SUBJECT, peer)]
            memory = [f"{peaks[name] / 1e6:.0f}" if peaks.get(name) else ABSENT for name in (SUBJECT, peer)]
            judged = verdict(both[0] / both[1] if len(both) == 2 else None, bar)
            lines.append(
                [
                    program.title,
                    times[0],
                    CONTENDERS[peer].label,
                    times[1],
                    *judged,
                    *memory,
                    f"{share:.0%}" if share else ABSENT,
                ]
            )
    headings = [
        "Program",
        "exprc, ms",
        "Peer",
        "Its ms",
        "Ratio",
        "Bar",
        "Met",
        "exprc, MB",
        "Its MB",
        "Share of bandwidth",
    ]
    return table(headings, lines, options.markdown, (0, 2))


def comparisons_table(results: Mapping[str, Comparison], options: Options) -> str:
    lines = [
        [
            title,
            _duration(ours),
            f"{name} {_duration(theirs)}",
            f"{ours / theirs:.2f}×",
            f"≤ {bar:g}×",
            met(ours / theirs <= bar),
        ]
        for title, (ours, name, theirs, bar) in results.items()
    ]
    return table(["Figure", "exprc", "Yardstick", "Ratio", "Bar", "Met"], lines, options.markdown, (0, 2, 4))


def verdict(ratio: float | None, bar: float | None) -> list[str]:
    figures = [ABSENT if each is None else f"{each:.2f}" for each in (ratio, bar)]
    return [*figures, met(None if ratio is None or bar is None else ratio >= bar)]


def met(is_met: bool | None) -> str:
    return {None: ABSENT, True: "yes", False: "NO"}[is_met]


def milliseconds(timings: Timings, name: str) -> str:
    if name in timings.failures:
        return "FAILED"
    return _figure(timings.medians[name] * 1e3) if name in timings.medians else ABSENT


def _duration(seconds: float) -> str:
    return f"{_figure(seconds * 1e6)} µs" if seconds < 1e-3 else f"{_figure(seconds * 1e3)} ms"


def _figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def table(headings: Sequence[str], lines: Sequence[Sequence[str]], markdown: bool, text_columns: Sequence[int]) -> str:
    if markdown:
        rule = ["---" if column in text_columns else "--:" for column in range(len(headings))]
        rows = ("| " + " | ".join(line) + " |" for line in (headings, rule, *lines))
        return "\n".join(rows).replace("*", r"\*")
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column in text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in (headings, ["-" * width for width in widths], *lines)
    )


def progress(text: str) -> None:
    """Replaces the terminal's last line."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often report a bare brand name; the numbers tell the generation.
    numbers = ", ".join(f"{name} {fields[name]}" for name in ("cpu family", "model") if name in fields)
    return f"{fields['model name']} ({numbers})" if numbers else fields["model name"]
