"""Runs what a scan was pointed at, and collects the launches of every plan that it loads."""

import contextlib
import importlib
import importlib.util
import inspect
import itertools
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from exprc import InitSpec, Spec, config, jit
from exprc.array import trees
from exprc.dsl import anchors
from exprc.dsl.anchors import Anchor
from exprc.engines.cpu.engine import default_engine
from exprc.errors import RegistryError
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Plan
from exprc.passes.widening import widened
from exprc.precompile import modes
from exprc.precompile.backward import run_gradients
from exprc.precompile.dry_engine import DryEngine

BUILT_IN = "exprc"  # as a source, exprc's own layers
NARROW = ("float16", "bfloat16", "float8_e4m3fn")
MOST_LENGTHS_TRIED = 6  # at 1, in every combination


class Findings:
    """Each launch, with the places where it was found."""

    def __init__(self) -> None:
        self.launches: defaultdict[Launch, set[str]] = defaultdict(set)
        self.sparse: set[str] = set()  # places whose kernels get only their general variants and those that were seen

    @contextlib.contextmanager
    def watching(self, place: str, only_fallbacks: bool = False) -> Iterator[None]:
        """A narrow kernel that rounds before its end has no float32 twin to fall back on, and needs its own."""

        def observe(plan: Plan) -> None:
            for launch in plan.launches:
                if not only_fallbacks:
                    self.launches[launch].add(place)
                elif any(instruction.op == "narrow" for instruction in launch.kernel.body):
                    self.launches[launch._replace(kernel=widened(launch.kernel))].add(place)

        config.plan_observers.append(observe)
        try:
            yield
        finally:
            config.plan_observers.remove(observe)


def find_launches(sources: Sequence[str], dtypes: Sequence[str]) -> Findings:
    findings = Findings()
    for source in sources:
        if source == BUILT_IN:
            _scan_catalogue(findings, dtypes)
        else:
            _scan_source(findings, source, dtypes)
    return findings


def _scan_catalogue(findings: Findings, dtypes: Sequence[str]) -> None:
    from exprc.precompile import catalogue

    for entry, dtype in itertools.product(catalogue.entries(), dtypes):
        with findings.watching(entry.place):
            entry.run(DryEngine(), dtype)
    findings.sparse.update(entry.place for entry in catalogue.entries() if entry.is_sparse)


def _scan_source(findings: Findings, source: str, dtypes: Sequence[str]) -> None:
    where, colon, function = source.rpartition(":") if ":" in Path(source).name else (source, "", "")
    label = Path(where).name
    anchors.collectors.append(declared := list[Anchor]())
    try:
        with findings.watching(label), _blaming(f"importing {where}"):
            module = _imported(where)
        if colon:
            if not callable(run := getattr(module, function, None)):
                raise RegistryError("bad-source", f"{where} has no function called {function!r}.")
            with findings.watching(f"{label}:{function}"), _blaming(f"running {source}"):
                run()
    finally:
        anchors.collectors.pop()
    _imported_anchors.extend(declared)
    own = [x for x in _imported_anchors if _owner(x).__module__.partition(".")[0] == module.__name__.partition(".")[0]]
    for anchor in {id(x): x for x in (*declared, *own)}.values():
        place = _place(anchor)
        for dtype in dict.fromkeys([*dtypes, *NARROW]):
            is_asked = dtype in dtypes
            activity = f"tracing {place}" + f" in {dtype}" * (dtype != "float32")
            with findings.watching(place, not is_asked), _blaming(activity), _ignoring_errors(not is_asked):
                _dry_run(anchor, dtype, is_asked)
    if not (colon or declared or own):
        raise RegistryError(
            "nothing-to-scan",
            f"{source} and the modules that it imports declare no anchor. "
            "Add @exprc.anchor(exprc.Spec(shape)) to its functions and layers, "
            f"or scan {source}:FUNCTION to record what a function computes.",
        )


# A module is imported once, perhaps by an earlier source.
_imported_anchors: list[Anchor] = []


def _owner(anchor: Anchor) -> Any:
    return anchor.target if hasattr(anchor.target, "__qualname__") else type(anchor.target)


def _place(anchor: Anchor) -> str:
    return f"{_owner(anchor).__module__}.{_owner(anchor).__qualname__}"


@contextlib.contextmanager
def _blaming(activity: str) -> Iterator[None]:
    """Names the user's own line in place of a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, RegistryError):
            raise
        if isinstance(error, SystemExit) and not error.code:
            return
        frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_users(Path(x.filename))]
        where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
        raise RegistryError("source-failed", f"{activity} failed{where}: {type(error).__name__}: {error}") from error


def _ignoring_errors(is_a_guess: bool) -> contextlib.suppress:
    return contextlib.suppress(*[Exception] * is_a_guess)


def _is_users(file: Path) -> bool:
    ours = (Path(__file__).parent.parent, Path(contextlib.__file__), Path(importlib.__file__).parent)
    return file.is_file() and not any(map(file.is_relative_to, ours))


def _imported(where: str) -> ModuleType:
    """As `python FILE` and `python -m MODULE` would find it, but not as `__main__`."""
    path = Path(where).absolute()
    folder = str(path.parent if where.endswith(".py") else Path.cwd())
    sys.path[:0] = [folder] * (folder not in sys.path)
    if not where.endswith(".py"):
        is_name = all(part.isidentifier() for part in where.split("."))
        if not (is_name and importlib.util.find_spec(where.partition(".")[0]) and importlib.util.find_spec(where)):
            raise RegistryError("bad-source", f"there is no module {where!r}. A source is a module or a .py file.")
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise RegistryError("bad-source", f"there is no file {where}.")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _dry_run(anchor: Anchor, dtype: str, is_asked: bool) -> None:
    """In the mode that its layers are in, and then in the others. `dtype` stands in for float32."""
    engine = DryEngine()
    token = default_engine.set(engine)
    try:
        function = _callable(anchor.target, {"engine": engine, "dtype": as_dtype(dtype).numpy})
        _trace(anchor, function, engine, dtype)
        models = modes.models_within_reach(function, anchor.args, anchor.kwargs)  # after a call, which may build one
        with modes.keeping_modes(models):
            for mode in modes.other_modes(models):
                try:
                    _trace(anchor, function, engine, dtype)
                except Exception as error:  # a layer may take other arguments in this mode, which another anchor gives
                    if is_asked:
                        why = f"{type(error).__name__}: {error}"
                        warnings.warn(f"an anchor of {_place(anchor)} is left out in {mode} mode: {why}", stacklevel=1)
    finally:
        default_engine.reset(token)


def _trace(anchor: Anchor, function: Any, engine: DryEngine, dtype: str) -> None:
    """A length of 1 can change where kernels are cut, so each is also tried at 1."""
    values = list[Any]()
    structure = trees.flatten((anchor.args, anchor.kwargs), values)
    lengths = sorted({length for value in values if isinstance(value, Spec) for length in value.shape if length > 1})

    def given(value: Any, ones: Sequence[int], as_array: bool = False) -> Any:
        if not isinstance(value, Spec):
            return value
        shape = tuple([1 if length in ones else length for length in value.shape])
        stored = dtype if value.dtype == "float32" else value.dtype
        tensor = engine.create_tensor(shape, dtype=stored, init=InitSpec.uninitialized())
        return np.zeros(shape, tensor.dtype) if as_array else tensor

    for count in range(len(lengths) + 1 if len(lengths) <= MOST_LENGTHS_TRIED else 2):
        for ones in itertools.combinations(lengths, count):
            args, kwargs = trees.unflatten(structure, iter([given(value, ones) for value in values]))
            with _ignoring_errors(bool(ones)):
                jit(function, engine=engine)(*args, **kwargs)
                if anchor.grad:
                    run_gradients(engine, function, args, kwargs)
            # For NumPy's arrays a result may be a view or be laid out in another order, which takes other kernels.
            args, kwargs = trees.unflatten(structure, iter([given(value, ones, True) for value in values]))
            with _ignoring_errors(is_a_guess=True):
                jit(function, engine=engine)(*args, **kwargs)


def _callable(target: Any, offered: dict[str, Any]) -> Any:
    """A class, or a method's class, is built with no arguments but those `offered` that it takes."""

    def built(kind: Any) -> Any:
        return kind(**{name: value for name, value in offered.items() if name in inspect.signature(kind).parameters})

    if isinstance(target, type):
        return built(target)
    if hasattr(target, "__qualname__") and next(iter(inspect.signature(target).parameters), None) == "self":
        owner: Any = sys.modules[target.__module__]
        for name in target.__qualname__.split(".")[:-1]:
            owner = getattr(owner, name)
        return target.__get__(built(owner))
    return target
