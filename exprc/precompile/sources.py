"""Runs the sources that `scan-exprs` was given, and collects the launches of every plan that they load.

A source is a module or a file, whose anchors are run, or `module:function`, whose function is called as well.
"""

import contextlib
import importlib
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from exprc import config
from exprc.dsl import anchors
from exprc.dsl.anchors import Anchor
from exprc.errors import RegistryError
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Plan
from exprc.ir.serial.kernel import SerialKernel
from exprc.passes.widening import widened
from exprc.precompile.anchor_runs import ignoring_errors_if, owner_of, place_of, run_anchor
from exprc.precompile.dry_engine import DryEngine
from exprc.precompile.probes import Sizes
from exprc.store.registries import CORE_CATALOGUE, FULL_CATALOGUE

NARROW = ("float16", "bfloat16", "float8_e4m3fn")


class Finding(NamedTuple):
    """These launches were made by one anchor or source, which `place` names, and are to be tried at these sizes."""

    place: str
    sizes: Sizes
    launches: list[Launch]
    serial_kernels: Sequence[SerialKernel] = ()


def find_launches(sources: Sequence[str], dtypes: Sequence[str]) -> Iterator[Finding]:
    """Run the sources, and yield what each part of them launches as soon as it has run."""
    for source in sources:
        if source in (FULL_CATALOGUE, CORE_CATALOGUE):
            yield from _run_catalogue(source == CORE_CATALOGUE, dtypes)
        else:
            yield from _run_source(source, dtypes)


@contextlib.contextmanager
def _collecting() -> Iterator[list[Launch]]:
    """Give a list that, after the block, has the launches of the plans that were loaded in it."""
    config.plan_collectors.append(plans := list[Plan]())
    launches: list[Launch] = []
    try:
        yield launches
    finally:
        config.plan_collectors.pop()
    launches += dict.fromkeys(launch for plan in plans for launch in plan.launches)


@contextlib.contextmanager
def _collecting_serial_kernels() -> Iterator[list[SerialKernel]]:
    config.serial_collectors.append(kernels := list[SerialKernel]())
    try:
        yield kernels
    finally:
        config.serial_collectors.pop()


def _fallbacks(launches: Sequence[Launch]) -> list[Launch]:
    """Return what must be built for launches in a narrow dtype that the user has not asked for.

    They can fall back on the float32 kernels, except for a kernel that rounds before its end, which needs its own twin.
    """
    rounding = [launch for launch in launches if any(step.op == "narrow" for step in launch.kernel.body)]
    return [launch._replace(kernel=widened(launch.kernel)) for launch in rounding]


def _run_catalogue(only_core: bool, dtypes: Sequence[str]) -> Iterator[Finding]:
    from exprc.precompile import catalogue

    for entry, dtype in itertools.product(catalogue.core_entries() if only_core else catalogue.entries(), dtypes):
        with _collecting() as launches:
            entry.run(DryEngine(), dtype)
        yield Finding(entry.place, entry.sizes, launches)


def _run_source(source: str, dtypes: Sequence[str]) -> Iterator[Finding]:
    where, colon, function = source.rpartition(":") if ":" in Path(source).name else (source, "", "")
    label, called, serial_kernels = Path(where).name, list[Launch](), list[SerialKernel]()
    anchors.collectors.append(declared := list[Anchor]())
    try:
        with _collecting() as imported, _blaming(f"importing {where}"):
            module = _import(where)
        if colon:
            if not callable(run := getattr(module, function, None)):
                raise RegistryError("bad-source", f"{where} has no function called {function!r}.")
            with _collecting() as called, _collecting_serial_kernels() as serial_kernels, _blaming(f"running {source}"):
                run()
    finally:
        anchors.collectors.pop()
    _imported_anchors.extend(declared)
    to_run = {id(anchor): anchor for anchor in (*declared, *_anchors_in_package_of(module))}
    if not (colon or to_run):
        raise RegistryError(
            "nothing-to-scan",
            f"{source} and the modules that it imports declare no anchor. "
            "Add @exprc.anchor(exprc.Spec(shape)) to its functions and layers, "
            f"or scan {source}:FUNCTION to record what a function computes.",
        )
    yield Finding(label, Sizes.USUAL_AND_ONES, imported)
    yield Finding(f"{label}:{function}", Sizes.USUAL_AND_ONES, called, serial_kernels)
    for anchor in to_run.values():
        yield from _run_in_each_dtype(anchor, dtypes)


# A module is imported only once, perhaps by an earlier source, so the anchors of all sources are kept.
_imported_anchors: list[Anchor] = []


def _anchors_in_package_of(module: ModuleType) -> list[Anchor]:
    package = module.__name__.partition(".")[0]
    return [anchor for anchor in _imported_anchors if owner_of(anchor).__module__.partition(".")[0] == package]


def _run_in_each_dtype(anchor: Anchor, asked_dtypes: Sequence[str]) -> Iterator[Finding]:
    place, is_nest = place_of(anchor), False
    for dtype, resized in itertools.product(dict.fromkeys([*asked_dtypes, *NARROW]), (False, True)):
        is_asked = dtype in asked_dtypes
        activity = f"tracing {place}" if dtype == "float32" else f"tracing {place} in {dtype}"
        if is_nest and not is_asked:  # A serial kernel has no narrow floats.
            continue
        with (
            _collecting() as launches,
            _collecting_serial_kernels() as nests,
            _blaming(activity),
            ignoring_errors_if(not is_asked),
        ):
            run_anchor(anchor, dtype, is_asked, resized)
        wanted = launches if is_asked else _fallbacks(launches)
        is_nest |= bool(nests)
        yield Finding(place, Sizes.USUAL, wanted, nests)
        if not resized:
            unvaried = [launch for launch in wanted if not _is_varied_by_tracing(launch)]
            yield Finding(place, Sizes.USUAL_AND_ONES, unvaried)


def _is_varied_by_tracing(launch: Launch) -> bool:
    """Return whether tracing the anchor at other lengths is sure to show each loop both at 1 and above it.

    A length of 1 may be a layer's own, which tracing cannot change, and equal lengths change only together.
    """
    lengths = [loop.length for nest in launch.nests for loop in nest]
    return 1 not in lengths and len(set(lengths)) == len(lengths)


@contextlib.contextmanager
def _blaming(activity: str) -> Iterator[None]:
    """Turn an exception into an error that names the activity and the user's own line, in place of a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, RegistryError):
            raise
        if isinstance(error, SystemExit) and not error.code:
            return
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users_file(Path(frame.filename))]
        where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
        raise RegistryError("source-failed", f"{activity} failed{where}: {type(error).__name__}: {error}") from error


def _is_users_file(file: Path) -> bool:
    ours = (Path(__file__).parent.parent, Path(contextlib.__file__), Path(importlib.__file__).parent)
    return file.is_file() and not any(map(file.is_relative_to, ours))


def _import(where: str) -> ModuleType:
    """Import a source as `python FILE` or `python -m MODULE` would find it, but not under the name `__main__`."""
    path = Path(where).absolute()
    folder = str(path.parent if where.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not where.endswith(".py"):
        is_name = all(part.isidentifier() for part in where.split("."))
        package = where.partition(".")[0]  # `find_spec` raises for a submodule of a package that does not exist.
        if not (is_name and importlib.util.find_spec(package) and importlib.util.find_spec(where)):
            raise RegistryError("bad-source", f"there is no module {where!r}. A source is a module or a .py file.")
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise RegistryError("bad-source", f"there is no file {where}.")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
