"""Times programs with loops under plain Python, Numba and exprc: `python -m bench.loops`."""

import argparse
import importlib.util
import sys
from pathlib import Path

from bench.loops import tables
from bench.loops.measuring import measure
from bench.loops.subject import programs_in
from bench.options import parse_with_shared_options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.loops",
        description="Time jitted programs against plain Python and Numba. A ratio is the peer's time over exprc's.",
        epilog="The exit status is 1 if a program fails or exprc gets it wrong. A missed bar does not change it.",
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="NAME", help="only programs with one of these in their name")
    add("--file", type=Path, help="this module's CASES instead: name -> (function, make(rng) -> args)")
    return parser


def main() -> int:
    parser = _parser()
    given, options = parse_with_shared_options(parser)
    if given.file is not None and not (given.file.is_file() and given.file.suffix == ".py"):
        parser.error(f"--file needs a Python file, and {given.file} is not one")
    file = given.file and given.file.resolve()
    programs = programs_in(file)
    if not (names := [name for name in programs if options.selects(name)]):
        parser.error(f"no program has such a name; choose from {', '.join(programs)}")
    if importlib.util.find_spec("numba") is None:
        parser.error("Numba is not installed; `make bench-loops` installs it")

    results = [measure(name, file, options) for name in names]
    parts = [tables.programs_table(results, options.markdown), tables.summary_table(results, options.markdown)]
    print("\n\n".join(filter(None, [*parts, tables.reasons(results)])))
    for result in results:
        for contender, reason in result.timings.failures.items():
            print(f"error: {contender} failed at {result.name}: {reason}", file=sys.stderr)
    return 1 if any(result.has_failed for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
