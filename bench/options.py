"""The command line of `python -m bench`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.contenders import CONTENDERS
from exprc.config import read_settings
from exprc.system import SYSTEM


@dataclass(frozen=True)
class Options:
    rows: Sequence[str]
    contenders: Sequence[str]
    rounds: int
    threads: int
    target: str | None
    awkward: bool
    markdown: bool
    all_peers: bool

    def selects(self, *names: str) -> bool:
        return not self.rows or any(part.lower() in name.lower() for part in self.rows for name in names)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time exprc against its peers and the machine's limits.",
        epilog="The exit status is 1 if a contender fails or is wrong. A missed bar does not change it.",
    )
    settings = read_settings()
    add = parser.add_argument
    add(
        "--rows",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="only rows with one of these in their title or operation, or 'throughput', 'latency' or 'programs'",
    )
    add("--contenders", nargs="+", default=list(CONTENDERS), metavar="NAME", help=", ".join(CONTENDERS))
    add("--rounds", type=positive, default=7, help="interleaved rounds a row (default: %(default)s)")
    add(
        "--threads",
        type=positive,
        default=settings.threads or SYSTEM.usable_cpus(),
        help="for everyone (default: %(default)s)",
    )
    add(
        "--target",
        default=settings.cpu_target,
        help="exprc's target; x86-64-v3 and x86-64-v2 hold the peers to the same instructions",
    )
    add("--awkward", action="store_true", help="sizes that are no multiple of a vector, such as 4093×1021")
    add("--markdown", action="store_true", help="print Markdown tables")
    add(
        "--all-peers",
        action="store_true",
        help="print every peer's time, and also time Numba's and torch.compile's slow compilers",
    )
    parsed = parser.parse_args(arguments)
    names = [name for text in parsed.contenders for name in text.lower().split(",") if name]
    if unknown := [name for name in names if name not in CONTENDERS]:
        parser.error(f"no contender is called {unknown[0]!r}; choose from {', '.join(CONTENDERS)}")
    parsed.contenders = [name for name in CONTENDERS if name in names]
    return Options(**vars(parsed))


def parse_with_shared_options(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Options]:
    """Parses the command line of a smaller benchmark, whose `parser` has `rows` and options of its own."""
    defaults = parse_options([])
    add = parser.add_argument
    add("--rounds", type=positive, default=defaults.rounds, help="interleaved rounds a row (default: %(default)s)")
    add("--threads", type=positive, default=defaults.threads, help="for everyone (default: %(default)s)")
    add("--markdown", action="store_true", help="print Markdown tables")
    given = parser.parse_args()
    shared = {name: getattr(given, name) for name in ("rows", "rounds", "threads", "markdown")}
    return given, replace(defaults, **shared)
