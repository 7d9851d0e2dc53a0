"""Lays the networks' results out as text or Markdown."""

from collections.abc import Sequence
from importlib import metadata

from bench import report
from bench.contenders import SUBJECT
from bench.networks.contenders import JAX, LABELS, NUMBA, ONNX_RUNTIME
from bench.networks.measuring import Result
from bench.options import Options
from bench.report import ABSENT

_HEADINGS = ("Row", "exprc, ms", "Peer", "Its ms", "Ratio", "Bar", "Met", "Of FMA limit", "Of read limit")
_PACKAGES = {"exprc": SUBJECT, "torch": "torch", "onnxruntime": ONNX_RUNTIME, "jax": JAX, "numba": NUMBA}


def header(results: Sequence[Result], options: Options, target: str) -> str:
    timed = {name for result in results for name in result.timings.medians}
    versions = {
        contender: metadata.version(package)
        for package, contender in _PACKAGES.items()
        if any(name.startswith(contender) for name in timed)
    }
    if options.target and ONNX_RUNTIME in versions:
        versions[ONNX_RUNTIME] += " (with all of this processor's instructions, since it cannot be held to a target)"
    return report.header(options, target, {LABELS[name]: version for name, version in versions.items()}, None)


def rows_table(results: Sequence[Result], options: Options) -> str:
    return report.table(_HEADINGS, [x for each in results for x in lines(each, options)], options.markdown, (0, 2))


def lines(result: Result, options: Options) -> list[list[str]]:
    """Returns a line for each peer that took part, or one line if none did. Only the first has exprc's figures."""
    ours = [result.row.title, report.milliseconds(result.timings, SUBJECT)]
    shares = [ABSENT if share is None else f"{share:.0%}" for share in (result.fma_share, result.memory_share)]
    peers = [
        [LABELS[peer], report.milliseconds(result.timings, peer), *report.verdict(result.ratio(peer), bar)]
        for peer, bar in result.row.bars.items()
        if peer in options.contenders
    ]
    first, *others = peers or [[ABSENT] * 5]
    return [[*ours, *first, *shares], *(["", "", *peer, "", ""] for peer in others), *_first_call_lines(result)]


def _first_call_lines(result: Result) -> list[list[str]]:
    """Returns a line that sets the first call against its limit as if that were a peer, if it was timed."""
    if result.first_call is None or (limit := result.row.first_call) is None:
        return []
    ours, theirs = f"{1e3 * result.first_call:.0f}", f"{1e3 * limit:.0f}"
    verdict = report.verdict(limit / result.first_call, 1.0)
    return [["  its first call, on an empty cache", ours, "the limit", theirs, *verdict, "", ""]]
