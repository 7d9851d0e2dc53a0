"""Runs a program in plain Python and under a decorator, side by side, and compares the two after each call."""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import linecache
import sys
import tempfile
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

import exprc
from exprc.tracing.array_loops.results import LoopRun
from exprc.tracing.costs import Costs
from exprc.tracing.nests.resuming import Resumption
from tests.random_programs.exactness import ExactnessWatch
from tests.random_programs.loops.programs import LoopProgram
from tests.random_programs.programs import Program
from tests.random_programs.snapshots import Snapshot, differences, take_snapshot

Decorator = Callable[[Callable[..., Any]], Any]

_WITHOUT_SOURCE = "<string>"


@dataclass(frozen=True)
class Verdict:
    """What came of one program."""

    program: Program
    difference: str | None = None
    details: str = ""  # the traceback, if the decorated function raised
    level: str | None = None  # from `explain` after the last call, if that gave a report
    launched: bool = False
    rolled: frozenset[str] = frozenset()  # the ways in which loops ran as compiled code: "serial" and "arrays"
    cut_short: bool = False  # the values grew too long for sums to be exact, so the later calls were not made


class _Run:
    """One import of a program, with outside state of its own."""

    def __init__(self, module: types.ModuleType, filename: str) -> None:
        self.module, self.filename = module, filename
        # All results are kept, since a later call must not write into an earlier one's.
        self.results: list[Any] = []
        self.error: Exception | None = None
        self.output = io.StringIO()

    def prepare(self, script: str) -> None:
        exec(compile(script, "<script>", "exec"), vars(self.module))

    def call(self) -> None:
        self.error, result = None, None
        try:
            with contextlib.redirect_stdout(self.output):
                result = self.module.entry(*self.module.arguments)
        except Exception as error:
            self.error = error
        self.results.append(result)

    def explain(self) -> str | None:
        """Returns the level for the last call's arguments, or None if `explain` raises or the decorator has none."""
        self.error, jitted = None, self.module.jit.decorated
        try:
            with contextlib.redirect_stdout(self.output):
                if hasattr(jitted, "explain"):
                    return jitted.explain(*self.module.receiver, *self.module.arguments).level
        except Exception as error:
            self.error = error
        return None

    def error_text(self) -> str:
        return "".join(traceback.format_exception(self.error)) if self.error else ""

    def error_line(self) -> int | None:
        frames = traceback.walk_tb(self.error.__traceback__)
        return next((line for frame, line in reversed([*frames]) if frame.f_code.co_filename == self.filename), None)

    def snapshot(self) -> Snapshot:
        roots = {"arguments": self.module.arguments, **self.module.outside_state(), "stdout": self.output.getvalue()}
        roots |= {f"result {number}": result for number, result in enumerate(self.results, 1)}
        return take_snapshot(roots, self.module.__name__)


class _Recorder:
    """Stands in a program for `jit`, and keeps what the decorator made."""

    def __init__(self, decorator: Decorator) -> None:
        self._decorator = decorator

    def __call__(self, function: Callable[..., Any]) -> Any:
        self.decorated = self._decorator(function)
        return self.decorated


def check_jit(program: Program, engine: Any, always: bool) -> Verdict:
    """Compares `exprc.jit` with plain Python, with `EXPRC_JIT=always` or with that variable unset."""
    launches = engine.stats().launches
    with pytest.MonkeyPatch.context() as patch:
        rolled = _noting_rolled_loops(patch)
        patch.setenv("EXPRC_JIT", "always")
        if not always:
            patch.delenv("EXPRC_JIT")
        try:
            verdict = check(program, functools.partial(exprc.jit, engine=engine))
        except Exception as error:  # from decorating, or from a script that met what a call left behind
            verdict = Verdict(program, f"{error!r} was raised outside a call", traceback.format_exc())
    return dataclasses.replace(verdict, launched=engine.stats().launches > launches, rolled=frozenset(rolled))


def _noting_rolled_loops(patch: pytest.MonkeyPatch) -> set[str]:
    """Returns a set that gains "serial" or "arrays" when a traced call runs a loop in that way."""
    ways: set[str] = set()

    def noting(way: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            ways.add(way)
            return original(*args, **kwargs)

        return method

    patch.setattr(Resumption, "__call__", noting("serial", Resumption.__call__))  # It may raise out of the kernel.
    patch.setattr(Costs, "add_serial_run", noting("serial", Costs.add_serial_run))
    patch.setattr(LoopRun, "run", noting("arrays", LoopRun.run))
    return ways


def check(program: Program, decorator: Decorator) -> Verdict:
    """Compares `decorator` with plain Python, as far as the first difference."""
    with (
        warnings.catch_warnings(action="ignore"),
        _source_file(program) as filename,
        _imported(program, filename, "plain", lambda function: function) as plain,
        _imported(program, filename, "decorated", decorator) as decorated,
    ):
        watch = ExactnessWatch(filename, program.source)
        for number, script in enumerate(program.scripts, 1):
            plain.prepare(script)
            with contextlib.nullcontext() if isinstance(program, LoopProgram) else watch:
                plain.call()
            if not watch.is_exact:
                return Verdict(program, cut_short=True)
            decorated.prepare(script)
            decorated.call()
            if difference := _error_difference(plain, decorated) or _state_difference(program, plain, decorated):
                return Verdict(program, f"after call {number}, {difference}", decorated.error_text())
        return _check_explain(program, plain, decorated)


def _check_explain(program: Program, plain: _Run, decorated: _Run) -> Verdict:
    """`explain` must change nothing, and may raise only where a call would."""
    level = decorated.explain()
    if difference := _state_difference(program, plain, decorated):
        return Verdict(program, f"after explain, {difference}")
    if decorated.error is not None:
        plain.call()
        if plain.error is None:
            return Verdict(program, f"explain {_ending(decorated)}, where Python returned", decorated.error_text())
    return Verdict(program, level=level)


@contextlib.contextmanager
def _source_file(program: Program) -> Iterator[str]:
    if not program.has_source:
        yield _WITHOUT_SOURCE
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"program_{program.seed}.py")
        path.write_text(program.source)
        yield str(path)
        linecache.cache.pop(str(path), None)  # or a long run would keep the text of every program


@contextlib.contextmanager
def _imported(program: Program, filename: str, role: str, decorator: Decorator) -> Iterator[_Run]:
    name = f"{role}_program_{program.seed}"
    spec = importlib.util.spec_from_file_location(name, filename) if program.has_source else None
    module = sys.modules[name] = importlib.util.module_from_spec(spec) if spec else types.ModuleType(name)
    module.jit = _Recorder(decorator)
    try:
        if spec:
            spec.loader.exec_module(module)
        else:
            exec(program.source, vars(module))
        yield _Run(module, filename)
    finally:
        del sys.modules[name]


def _error_difference(plain: _Run, decorated: _Run) -> str | None:
    if plain.error is None and decorated.error is None:
        return None
    if plain.error is not None and decorated.error is not None:
        # NumPy raises some private subclasses, which nobody can catch by name.
        public = next(kind for kind in type(plain.error).__mro__ if "._" not in f"{kind.__module__}.{kind.__name__}")
        # Python 3.11 joins a store and the load after it in hot code, and then blames the line of the store.
        has_no_true_line = public is UnboundLocalError and sys.version_info < (3, 12)
        lines = decorated.error_line(), plain.error_line()
        if isinstance(decorated.error, public) and (has_no_true_line or lines[0] == lines[1]):
            return None
    return f"it {_ending(decorated)}, where Python {_ending(plain)}"


def _ending(run: _Run) -> str:
    if run.error is None:
        return "returned"
    message = " ".join(str(run.error).split())[:120]
    return f"raised {type(run.error).__name__} at line {run.error_line()} ({message})"


def _state_difference(program: Program, plain: _Run, decorated: _Run) -> str | None:
    rounded = "result" if program.rounds_its_result else None
    return next(differences(plain.snapshot(), decorated.snapshot(), rounded), None)
