"""Runs the sources that `scan-exprs` was given, and collects the launches of every plan that they load.

A source is a module or a file, whose anchors are run, or `module:function`, whose function is called as well.
"""

import contextlib
import importlib
import importlib.util
import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from exprc import config
from exprc.dsl import anchors
from exprc.dsl.anchors import Anchor
from exprc.errors import RegistryError
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Plan
from exprc.passes.widening import widened
from exprc.precompile.anchor_runs import ignoring_errors_if, owner_of, place_of, run_anchor
from exprc.precompile.dry_engine import DryEngine

BUILT_IN = "exprc"  # This source stands for the catalogue of exprc's own layers.
NARROW = ("float16", "bfloat16", "float8_e4m3fn")


class Findings:
    """The launches that have been found, each with its *places*: the names of the anchors or sources that made it.

    The kernels of a place in `sparse` get only their general variants and those that were seen.
    """

    def __init__(self) -> None:
        self.launches: defaultdict[Launch, set[str]] = defaultdict(set)
        self.sparse: set[str] = set()

    @contextlib.contextmanager
    def watching(self, place: str, only_fallbacks: bool = False) -> Iterator[None]:
        """Record the launches of the plans that are loaded in this block.

        `only_fallbacks` is for a narrow dtype that the user has not asked for. Its kernels can fall back on the float32
        ones, except for a kernel that rounds before its end, so only the float32 twin of such a kernel is recorded.
        """
        config.plan_collectors.append(plans := list[Plan]())
        try:
            yield
        finally:
            config.plan_collectors.pop()
            for plan in plans:
                self._add(plan, place, only_fallbacks)

    def _add(self, plan: Plan, place: str, only_fallbacks: bool) -> None:
        for launch in plan.launches:
            if not only_fallbacks:
                self.launches[launch].add(place)
            elif any(instruction.op == "narrow" for instruction in launch.kernel.body):
                self.launches[launch._replace(kernel=widened(launch.kernel))].add(place)


def find_launches(sources: Sequence[str], dtypes: Sequence[str]) -> Findings:
    findings = Findings()
    for source in sources:
        if source == BUILT_IN:
            _run_catalogue(findings, dtypes)
        else:
            _run_source(findings, source, dtypes)
    return findings


def _run_catalogue(findings: Findings, dtypes: Sequence[str]) -> None:
    from exprc.precompile import catalogue

    for entry, dtype in itertools.product(catalogue.entries(), dtypes):
        with findings.watching(entry.place):
            entry.run(DryEngine(), dtype)
    findings.sparse.update(entry.place for entry in catalogue.entries() if entry.is_sparse)


def _run_source(findings: Findings, source: str, dtypes: Sequence[str]) -> None:
    where, colon, function = source.rpartition(":") if ":" in Path(source).name else (source, "", "")
    label = Path(where).name
    anchors.collectors.append(declared := list[Anchor]())
    try:
        with findings.watching(label), _blaming(f"importing {where}"):
            module = _import(where)
        if colon:
            if not callable(run := getattr(module, function, None)):
                raise RegistryError("bad-source", f"{where} has no function called {function!r}.")
            with findings.watching(f"{label}:{function}"), _blaming(f"running {source}"):
                run()
    finally:
        anchors.collectors.pop()
    _imported_anchors.extend(declared)
    to_run = {id(anchor): anchor for anchor in (*declared, *_anchors_in_package_of(module))}
    for anchor in to_run.values():
        _run_in_each_dtype(findings, anchor, dtypes)
    if not (colon or to_run):
        raise RegistryError(
            "nothing-to-scan",
            f"{source} and the modules that it imports declare no anchor. "
            "Add @exprc.anchor(exprc.Spec(shape)) to its functions and layers, "
            f"or scan {source}:FUNCTION to record what a function computes.",
        )


# A module is imported only once, perhaps by an earlier source, so the anchors of all sources are kept.
_imported_anchors: list[Anchor] = []


def _anchors_in_package_of(module: ModuleType) -> list[Anchor]:
    package = module.__name__.partition(".")[0]
    return [anchor for anchor in _imported_anchors if owner_of(anchor).__module__.partition(".")[0] == package]


def _run_in_each_dtype(findings: Findings, anchor: Anchor, asked_dtypes: Sequence[str]) -> None:
    place = place_of(anchor)
    for dtype in dict.fromkeys([*asked_dtypes, *NARROW]):
        is_asked = dtype in asked_dtypes
        activity = f"tracing {place}" if dtype == "float32" else f"tracing {place} in {dtype}"
        with findings.watching(place, not is_asked), _blaming(activity), ignoring_errors_if(not is_asked):
            run_anchor(anchor, dtype, is_asked)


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
