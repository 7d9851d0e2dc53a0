"""Runs the selected rows and latencies. Tables go to standard output, and progress to standard error."""

import contextlib
import sys
from collections.abc import Sequence

from bench import report
from bench.against_itself import COMPARISONS
from bench.contenders import CONTENDERS
from bench.interference import Interference
from bench.latency import LATENCIES, LatencyResult, measure_latencies
from bench.limits import Machine
from bench.options import Options, parse_options
from bench.processes import ContenderError, Process
from bench.programs import PROGRAMS, ProgramResult, measure_program
from bench.rows import ROWS
from bench.throughput import RowResult, measure_row
from exprc.codegen_cpu.targets import choose_target
from exprc.errors import ExprcError


def run(options: Options) -> int:
    target = choose_target(options.target).name
    rows = [
        row
        for row in ROWS
        if options.selects(row.title(False), row.title(options.awkward), row.operation, "throughput")
    ]
    latencies = [latency for latency in LATENCIES if options.selects(latency.title, "latency")]
    comparisons = [title for title in COMPARISONS if options.selects(title)]
    programs = [program for program in PROGRAMS if options.selects(program.title, "programs")]
    if not (rows or latencies or comparisons or programs):
        titles = [
            *(row.title(options.awkward) for row in ROWS),
            *(x.title for x in (*LATENCIES, *PROGRAMS)),
            *COMPARISONS,
        ]
        sys.exit("error: --rows matches none of these:\n  " + "\n  ".join(titles))

    interference = Interference()
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(Process(name, options)) for name in options.contenders]
        descriptions = {CONTENDERS[process.name].label: _start(process) for process in processes}
        machine = Machine(options.threads, target)
        peaks = machine.peaks(min(options.rounds, 3)) if rows else None
        print(report.header(options, target, descriptions, peaks), flush=True)

        row_results = []
        for number, row in enumerate(rows, 1):
            report.progress(f"row {number} of {len(rows)}: {row.title(options.awkward)}")
            row_results.append(measure_row(row, processes, machine, options))
        if rows:
            _show(report.throughput_table(row_results, options))
        if rows and options.all_peers:
            _show(report.peers_table(row_results, options.contenders, options))

        latency_results = []
        if latencies:
            report.progress("latencies")
            latency_results = list(measure_latencies(latencies, processes, options))
            _show(report.latency_table(latency_results, options))
    if comparisons:
        _show(report.comparisons_table({title: COMPARISONS[title](options) for title in comparisons}, options))
    program_results = [measure_program(program, machine, options) for program in programs]
    if programs:
        _show(report.programs_table(program_results, options))
    if warning := interference.warning():
        print(warning, file=sys.stderr)
    return _report_failures([*row_results, *latency_results, *program_results])


def _start(process: Process) -> str:
    report.progress(f"starting {CONTENDERS[process.name].label}")
    try:
        return process.start()
    except ContenderError as error:
        sys.exit(
            f"error: {process.name} did not start: {error}\n"
            "`make bench` installs the peers, and --contenders leaves some out."
        )
    finally:
        report.progress("")


def _report_failures(results: Sequence[RowResult | LatencyResult | ProgramResult]) -> int:
    failures = [
        f"error: {name} failed at {result.title}: {reason}"
        for result in results
        for name, reason in result.timings.failures.items()
    ]
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


def _show(table: str) -> None:
    report.progress("")
    print(f"\n{table}", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(run(parse_options()))
    except ExprcError as error:
        sys.exit(f"error: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)
