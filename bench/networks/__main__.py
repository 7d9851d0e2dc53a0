"""Times networks and their layers against their peers: `python -m bench.networks`."""

import argparse
import os
import sys
from dataclasses import replace

from bench import report
from bench.interference import Interference
from bench.limits import Machine
from bench.networks import tables
from bench.networks.contenders import LABELS
from bench.networks.measuring import Race
from bench.networks.rows import ROWS
from bench.options import parse_with_shared_options
from exprc.codegen_cpu.targets import choose_target
from exprc.config import read_settings
from exprc.errors import ExprcError

# By default glibc gives large blocks back to the system, and PyTorch then spends most of a small row on page faults.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.networks",
        description="Time networks against ONNX Runtime and PyTorch. A ratio is the peer's time over exprc's.",
        epilog="The exit status is 1 if a contender fails or is wrong. A missed bar does not change it.",
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="TEXT", help="only rows with one of these in their title")
    add("--target", default=read_settings().cpu_target, help="exprc's target, to which PyTorch is held too")
    add("--only", nargs="+", choices=LABELS, default=list(LABELS), metavar="NAME", help=", ".join(LABELS))
    return parser


def main() -> int:
    parser = _parser()
    given, options = parse_with_shared_options(parser)
    options = replace(options, target=given.target, contenders=given.only)
    if not (rows := [row for row in ROWS if options.selects(row.title)]):
        parser.error("no row has such a title; choose from:\n  " + "\n  ".join(row.title for row in ROWS))
    target = choose_target(options.target).name

    os.environ.update(_KEEP_FREED_MEMORY)  # for every contender's process
    interference = Interference()
    with Race(options, Machine(options.threads, target)) as race:
        results = []
        for number, row in enumerate(rows, 1):
            report.progress(f"row {number} of {len(rows)}: {row.title}")
            results.append(race.measure(row))
    report.progress("")
    print(tables.header(results, options, target), tables.rows_table(results, options), sep="\n\n")

    if warning := interference.warning():
        print(warning, file=sys.stderr)
    for result in results:
        for contender, reason in result.timings.failures.items():
            print(f"error: {contender} failed at {result.row.title}: {reason}", file=sys.stderr)
    return 1 if any(result.timings.failures for result in results) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ExprcError as error:
        sys.exit(f"error: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)
