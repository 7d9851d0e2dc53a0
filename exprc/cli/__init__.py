"""This package is the `exprc` command. Each subcommand has a file; this one lists them and reports their errors."""

import io
import os
import sys

import typer

import exprc
from exprc.cli import cache, demo, devices, generate, scan
from exprc.support.collector import collect_rarely
from exprc.system import SYSTEM

__traceable__ = True  # jit sees into the functions of this package

app = typer.Typer(
    help="A fused-expression JIT compiler.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, devices.devices, generate.generate, scan.scan_exprs):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def main() -> None:
    _run(app, "exprc")


def scan_exprs() -> None:
    alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    alone.command()(scan.scan_exprs)
    _run(alone, "scan-exprs")


def _set_up_output() -> None:
    """Keep a model's text and the names of files whole in a file or a pipe, and never fail on a character."""
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            is_ours_to_choose = not (stream.isatty() or os.environ.get("PYTHONIOENCODING"))
            stream.reconfigure(encoding=SYSTEM.redirected_encoding if is_ours_to_choose else None, errors=errors)


def _run(command: typer.Typer, name: str) -> None:
    """Run a command, and print an error of exprc's as one line under the name of its public class.

    It ends quietly on Ctrl-C, and on a closed pipe as long as commands flush what they print.
    """
    collect_rarely()
    _set_up_output()
    try:
        command(prog_name=name)
    except exprc.ExprcError as error:
        public = next(kind for kind in type(error).__mro__ if kind.__name__ in exprc.__all__)
        print(f"{public.__name__} [{error.code}]: {error.message}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:  # Typer itself knows a closed pipe only by the error that POSIX gives.
        if not SYSTEM.is_closed_pipe(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        sys.exit(1)
