"""The command `scan-exprs` builds or checks a registry. `precompile/` does the work."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from exprc.errors import RegistryError


def scan_exprs(
    out: Annotated[str, typer.Option(metavar="DIR", help="The registry's folder, whose other kernels are removed.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...",
            help="module, module:function, a .py file, or exprc:core. With none, all of exprc's own layers.",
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
        typer.Option(
            metavar="D",
            help="float16, bfloat16 or float8_e4m3fn, beside float32; repeat it for more. Default: float16.",
        ),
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

    if not out:
        raise RegistryError("cannot-write", "--out is empty. Name a folder.")
    recipe, folder = Recipe(sources or (), target or (), dtype or (), spirv), Path(out)
    # What the sources print is not our output.
    with showing_progress() as progress, contextlib.redirect_stdout(sys.stderr):
        manifest = building.check(recipe, folder, progress) if check else building.build(recipe, folder, progress)
    summary = f"{len(manifest.kernels) - 1} kernels in {len(manifest.checksums)} files"
    print(f"{folder} is up to date: {summary}" if check else f"Wrote {folder}: {summary}", flush=True)
