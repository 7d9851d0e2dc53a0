"""Finds the registries of this process. A registry is a folder of compiled kernels that `scan-exprs` has built."""

from __future__ import annotations

import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from exprc.errors import DTypeError, RegistryError
from exprc.store.manifest import Manifest, read_manifest

BUILT_IN = Path(__file__).parent.parent / "_registry"  # A wheel has this folder, and an editable install does not.
ENTRY_POINTS = "exprc.registries"
# As sources of `scan-exprs`, these stand for all of exprc's own code, and for what an install from source builds.
FULL_CATALOGUE, CORE_CATALOGUE = "exprc", "exprc:core"


class Registry(NamedTuple):
    folder: Path
    rebuild_command: str | None  # The built-in registry has none.


_loaded: dict[Path, Registry] = {}


def load_registry(path: str | os.PathLike[str]) -> None:
    """Add a folder that `scan-exprs` built, for all engines. If any of it is damaged, none of it is added.

    A registry that another version of exprc built has no kernel for this one. It gives a warning that says how to
    build it again.
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError("not-a-path", f"load_registry takes a folder's path, not {type(path).__name__}.")
    folder = Path(path).expanduser().absolute()
    manifest = read_manifest(folder)
    if damaged := manifest.damaged_files(folder):
        raise RegistryError(
            "damaged-registry",
            f"{len(damaged)} of the files in {folder} are missing or damaged, such as {damaged[0]}. "
            f"Run: {manifest.rebuild_command(folder)}",
        )
    _loaded[folder] = _open(folder, manifest)


def _open(folder: Path, manifest: Manifest) -> Registry:
    command = manifest.rebuild_command(folder)
    if manifest.is_stale:
        warnings.warn(f"the kernels in {folder} are for another version of exprc. Run: {command}", stacklevel=3)
    return Registry(folder, command)


@functools.lru_cache(maxsize=64)
def _open_or_warn(folder: Path) -> Registry | None:
    """Open a registry that the program did not ask for itself. Its files are checked only as they are read."""
    try:
        return _open(folder, read_manifest(folder))
    except RegistryError as error:
        warnings.warn(f"a registry is left out: {error.message}", stacklevel=2)
        return None


@functools.cache
def _installed_folders() -> list[Path]:
    """Find the registries that other packages ship, without importing those packages.

    An entry point names a package, or a folder in one as `package:folder`.
    """
    from importlib import metadata  # This import is slow, which is why the built-in registry is searched first.

    folders = []
    for point in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda point: point.value):
        package, *inside = point.value.replace(":", ".").replace(" ", "").split(".")
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
        roots = spec.submodule_search_locations if spec else None
        candidates = [Path(root, *inside) for root in roots or ()]
        folders += [folder for folder in candidates if folder.is_dir()]  # An editable install has none.
    return folders


def has_full_built_in() -> bool:
    """Return whether this install came with the full registry of exprc's own code, as the published wheel does."""
    try:
        return FULL_CATALOGUE in read_manifest(BUILT_IN).scan
    except RegistryError:
        return False


def registries(named: Sequence[Path]) -> Iterator[Registry]:
    """Yield the registries in the order that they are searched. `named` holds the folders of EXPRC_REGISTRY."""
    yield from filter(None, map(_open_or_warn, named))
    yield from list(_loaded.values())
    if BUILT_IN.is_dir():
        yield Registry(BUILT_IN, None)
    yield from filter(None, map(_open_or_warn, _installed_folders()))
