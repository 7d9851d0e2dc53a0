"""Checks a range of seeds on the CPU: `python -m tests.random_programs FIRST COUNT [--always] [--loops]`."""

import argparse
import collections
import sys
import time

import exprc
from tests.random_programs.checks import check_jit
from tests.random_programs.loops import programs as with_loops
from tests.random_programs.programs import PRELUDE, generate


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.random_programs", description="Compare jit with plain Python on random programs."
    )
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds; with 1, the whole program is printed")
    parser.add_argument("--always", action="store_true", help="run with EXPRC_JIT=always")
    parser.add_argument("--float32", action="store_true", help="take the programs that the tests give to a GPU")
    parser.add_argument("--loops", action="store_true", help="take the programs with loops")
    options = parser.parse_args()

    engine, totals, start = exprc.CpuEngine(), collections.Counter(differ=0), time.perf_counter()
    for seed in range(options.first, options.first + options.count):
        program = with_loops.generate(seed) if options.loops else generate(seed, options.float32)
        if options.count == 1:
            print(f"{with_loops.PRELUDE if options.loops else PRELUDE}{program}\n", flush=True)
        verdict = check_jit(program, engine, options.always)
        if verdict.difference:
            print(f"seed {seed}: {verdict.difference}", flush=True)
        if options.count == 1:
            print(verdict.details, end="")
        totals.update(differ=bool(verdict.difference), launched=verdict.launched, cut_short=verdict.cut_short)
        totals.update([verdict.level, *verdict.rolled])
    print(
        f"{totals['differ']} of {options.count} differ; {totals['cut_short']} cut short to stay exact;",
        f"{totals['replay']} replay, {totals['rerun']} rerun, {totals['plain']} plain;",
        f"{totals['serial']} ran a serial kernel, {totals['arrays']} a loop over arrays;",
        f"{totals['launched']} launched kernels; {engine.stats().compiles} compiles;",
        f"{time.perf_counter() - start:.0f} s",
    )
    return 1 if totals["differ"] else 0


if __name__ == "__main__":
    sys.exit(main())
