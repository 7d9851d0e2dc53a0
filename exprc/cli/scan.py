"""The command `scan-exprs` builds or checks a registry, and shows its progress. `precompile/` does the work."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def scan_exprs(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The registry's folder.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...", help="module, module:function or a .py file. With none, exprc's own layers."
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="A CPU target; repeat it for more. Default: all of this architecture."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="D", help="A storage type; repeat it for more. Default: float32 and float16."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and fail if the registry is stale.")] = False,
) -> None:
    """Build a registry of compiled kernels, so that a program never waits for a compiler."""
    from exprc.precompile import building

    recipe = building.Recipe(sources or (), target or (), dtype or ())
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with bar, contextlib.redirect_stdout(sys.stderr):  # What the sources print is not our output.
        task = bar.add_task("Scanning", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, description="Compiling", completed=done, total=total)
            has_passed_a_tenth = done * 10 // total > (done - 1) * 10 // total
            if bar.disable and has_passed_a_tenth and total >= 100:
                print(f"compiled {done} of {total}", file=sys.stderr, flush=True)

        manifest = building.check(recipe, out) if check else building.build(recipe, out, show)
    summary = f"{len(manifest.kernels) - 1} kernels in {len(manifest.checksums)} files"
    print(f"{out} is up to date: {summary}" if check else f"Wrote {out}: {summary}", flush=True)
