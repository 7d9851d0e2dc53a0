"""The command `scan-exprs` builds or checks a registry. `precompile/` does the work."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer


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
        typer.Option(
            metavar="T", help="A CPU target, or host for this machine's; repeat it for more. Default: all of this kind."
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="D", help="A storage type; repeat it for more. Default: float32 and float16."),
    ] = None,
    spirv: Annotated[
        str, typer.Option(metavar="S", help="The GPU profiles to build for: all, baseline or none. Default: all.")
    ] = "",
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and fail if the registry is stale.")] = False,
) -> None:
    """Build a registry of compiled kernels, so that a program never waits for a compiler."""
    from exprc.cli.progress_bar import showing_progress
    from exprc.precompile import building
    from exprc.precompile.recipe import Recipe

    recipe = Recipe(sources or (), target or (), dtype or (), spirv)
    # What the sources print is not our output.
    with showing_progress() as progress, contextlib.redirect_stdout(sys.stderr):
        manifest = building.check(recipe, out, progress) if check else building.build(recipe, out, progress)
    summary = f"{len(manifest.kernels) - 1} kernels in {len(manifest.checksums)} files"
    print(f"{out} is up to date: {summary}" if check else f"Wrote {out}: {summary}", flush=True)
