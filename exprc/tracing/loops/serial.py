"""Runs a loop or a function as one serial kernel in the middle of a traced call, and records that for the replay."""

from __future__ import annotations

import contextlib
import time
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.differentiating import open_marks
from exprc.array.numbers import TracedNumber, revealed
from exprc.config import serial_collectors
from exprc.engines.cpu.engine import CpuEngine, shared_engine
from exprc.engines.cpu.serial import SerialFunction, load_serial, report_serial
from exprc.engines.records import Device
from exprc.engines.runner import runner_of
from exprc.tracing import costs
from exprc.tracing.frames import SourceLine
from exprc.tracing.host_calls import purity
from exprc.tracing.host_calls.step_recording import ResultDescription
from exprc.tracing.loops import choice, own_lists, passing
from exprc.tracing.loops.outcome import Rolled
from exprc.tracing.loops.sites import Site, Version, Wishes
from exprc.tracing.nests import reads, resuming
from exprc.tracing.nests.compiling import CompiledNest
from exprc.tracing.nests.nest import MISMATCH, Tally
from exprc.tracing.nests.reads import FUNCTION
from exprc.tracing.nests.resuming import FELL_THROUGH, Failed
from exprc.tracing.nests.syntax.definitions import names_read
from exprc.tracing.nests.values import Unsupported
from exprc.tracing.replay.codegen import saved_state
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.sources import STEP_VARIABLE
from exprc.tracing.replay.steps import ReplayStep, Risk
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import LazyArray, ReplayConstant, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_loaded: weakref.WeakKeyDictionary[CompiledNest, weakref.WeakKeyDictionary[CpuEngine, SerialFunction | None]]
_loaded = weakref.WeakKeyDictionary()
_second_choices: weakref.WeakSet[CompiledNest] = weakref.WeakSet()

_PYTHON_TAKES_OVER = "Python takes over in the middle of a loop that is compiled"


def roll_call(
    tracer: Tracer,
    site: Site,
    function: types.FunctionType,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_whole_call: bool,
) -> Any:
    """Return the function's result, or MISSING if it has not run. `is_whole_call` means that it is the jitted one."""
    given = site.definition.by_parameter(args, kwargs)
    if given is None:
        return MISSING
    run = _Run(tracer, site, given | {FUNCTION: function}, is_whole_call)
    return run.result() if run.is_wanted(choice.suits_one_thread) else MISSING


def roll_loop(
    tracer: Tracer,
    site: Site,
    variables: dict[str, Any],
    closing: types.FunctionType,
    running: types.CodeType,
    suits: Callable[[Tally], bool],
) -> Rolled | None:
    """Run the loop if it compiles and `suits`, or return None. `running` is the instrumented code that has it."""
    run = _Run(tracer, site, variables | {FUNCTION: closing}, is_whole_call=False)
    result = run.result() if run.is_wanted(suits) else MISSING
    if result is MISSING:
        assert site.loop is not None
        if run.refusal is not None:
            code, line = run.refusal.where or (site.definition.code, site.loop.lineno)
            tracer.note_unrolled(running, site.loop, run.refusal.args[0], SourceLine(code, line))
        return None
    ending, *values = result
    assigned = {name: value for name, value in zip(run.outputs, values, strict=True) if value is not MISSING}
    if type(ending) is Failed:
        return Rolled(assigned, error=ending.error)
    return Rolled(assigned, MISSING if ending is FELL_THROUGH else ending)


def guarded_reads(tracer: Tracer, version: Version, starts: Mapping[str, Any]) -> list[Any]:
    """Make the reads again as traced code would, and guard all that the kernel assumes but does not check."""
    values: list[Any] = []
    for number, read in enumerate(version.assumptions.reads):
        values.append(value := reads.follow_with_guards(tracer, read, values, starts))
        if number in version.assumptions.fixed or reads.is_known(to_real(value)):
            revealed(value)
        elif type(value) is types.FunctionType and tracer.recording and tracer.recording.sources.variable_of(value):
            tracer.guard("{}.__code__ is {}", value, ReplayConstant(value.__code__))
    return values


class _Found(NamedTuple):
    version: Version
    compiled: CompiledNest
    values: list[Any]  # These are what its reads give.


class _Run:
    """One attempt to run a site as a serial kernel."""

    def __init__(self, tracer: Tracer, site: Site, starts: Mapping[str, Any], is_whole_call: bool) -> None:
        self._tracer, self._site, self._starts, self._is_whole_call = tracer, site, starts, is_whole_call
        self._found: _Found | None = None
        self.refusal: Unsupported | None = None
        self.outputs: tuple[str, ...] = ()
        self._own_lists: frozenset[str] = frozenset()

    def _find(self, arrays_overlap: bool = False, is_general: bool = False) -> _Found | None:
        wishes = Wishes(self._tracer.try_depth > 0, arrays_overlap, is_general, self._own_lists)
        version, values = self._site.find(self._starts, wishes)
        if isinstance(version.outcome, Unsupported):
            self.refusal = version.outcome
            return None
        return _Found(version, version.outcome, values)

    def _find_with_own_lists(self) -> _Found | None:
        """Return a version that may change the lists which the call has made, if the site uses any."""
        tracer, site = self._tracer, self._site
        names = site.definition.live_before[site.loop] & names_read([site.loop]) if site.loop else self._starts
        self._own_lists = own_lists.among(tracer, {name: self._starts.get(name) for name in names})
        found = self._find() if self._own_lists else None
        if found and own_lists.are_apart([self._starts[name] for name in self._own_lists], found.values):
            return found
        self._own_lists = frozenset()
        return None

    def is_wanted(self, suits: Callable[[Tally], bool]) -> bool:
        """Return whether the site compiles, and is best run so. This adds no guard, and computes nothing."""
        tracer = self._tracer
        if (
            tracer.gives_tensors
            or tracer.has_dask
            or open_marks.get()
            or (tracer.has_no_data() and not self._is_whole_call)
        ):
            return False
        if tracer.trip is not None or tracer.body_depth:  # Its arrays have no values yet.
            return False
        if (found := self._find_with_own_lists() or self._find()) is None:
            return False
        self._found, tally = found, found.compiled.tally
        engine = tracer.engine()
        if isinstance(engine, CpuEngine) and runner_of(engine).backend.store.strict:  # It is all that a scan has built.
            return self._loaded(arrays_overlap=False) is not None
        has_varying_integer = any(type(x) is TracedNumber and type(x._value) is int for x in found.values)
        if not choice.is_worth_rolling(tally, self._is_whole_call, has_varying_integer):
            return False
        if tracer.engine().device() is Device.GPU:
            return choice.is_scalar_work(tally)
        if not (isinstance(tracer.engine(), CpuEngine) or tracer.has_no_data()):
            return False
        return suits(tally) or self._is_second_choice(found.compiled)

    def _is_second_choice(self, compiled: CompiledNest) -> bool:
        """A function that is one kernel always replays. So that is taken once threaded kernels have failed to."""

        def take(tracer: Tracer) -> bool:
            if tracer.options.must_replay or choice.beats_reruns(compiled.tally, tracer):
                _second_choices.add(compiled)
            return compiled in _second_choices

        if self._is_whole_call and compiled not in _second_choices:
            self._tracer.take_second_choice = take
        return self._is_whole_call and compiled in _second_choices

    def result(self) -> Any:
        """Run the kernel, and return what the traced code is to see as its result, or MISSING if it has not run."""
        tracer, found = self._tracer, self._found
        assert found is not None
        if tracer.has_no_data():
            self._collect()
            tracer.recording = None
            return None
        if self._loaded(arrays_overlap=False) is None:
            return MISSING
        if tracer.effects.pending:  # Python may have to resume, and would read outside state for itself.
            self._barrier(found, "it stores to an object or a variable before a loop that is compiled")
        elif found.compiled.has_other_effects and not self._is_whole_call:
            self._barrier(found, "a loop that is compiled prints, or appends to a list from outside")
        elif self._own_lists:
            with own_lists.staying_local(tracer):
                self._barrier(found, "a loop that is compiled uses a list that the call has made")
        if not tracer.work.is_empty():
            tracer.work.flush([x for x in found.values if type(x) is LazyArray], before_unseen_code=True)
        self._collect()
        for arrays_overlap in (False, True):
            if (loaded := self._loaded(arrays_overlap)) and (result := self._run(*loaded)) is not MISMATCH:
                return result
        return MISSING

    def _loaded(self, arrays_overlap: bool) -> tuple[_Found, SerialFunction] | None:
        """Return the fast kernel with its function. A strict engine that lacks it may have the general one."""
        for is_general in (False, True):
            if (found := self._find(arrays_overlap, is_general)) is None:
                break
            if function := self._function(found.compiled):
                return found, function
        return None

    def _collect(self) -> None:
        """Give the kernels to `scan-exprs`, if that is running."""
        for collected in serial_collectors:
            versions = filter(None, [self._find(is_general=is_general) for is_general in (False, True)])
            collected += [found.compiled.program.kernel for found in versions]

    def _engine(self) -> CpuEngine:
        engine = self._tracer.engine()
        engine = engine if isinstance(engine, CpuEngine) else shared_engine()
        assert isinstance(engine, CpuEngine)
        return engine

    def _function(self, compiled: CompiledNest) -> SerialFunction | None:
        engine, by_engine = self._engine(), _loaded.setdefault(compiled, weakref.WeakKeyDictionary())
        if engine not in by_engine:
            by_engine[engine] = load_serial(engine, compiled.program)
        return by_engine[engine]

    def _barrier(self, found: _Found, why: str) -> None:
        if self._tracer.is_dry_run:  # It stops at the barrier.
            self._report(found.compiled)
            self._profile(found.compiled, None, why)
            self._tracer.costs.saved += int(found.compiled.tally.trips * costs.SERIAL_TRIP)
        self._tracer.barrier(why)

    # Running

    def _run(self, found: _Found, function: SerialFunction) -> Any:
        tracer, compiled = self._tracer, found.compiled
        values = guarded_reads(tracer, found.version, self._starts) if tracer.recording else found.values
        given = [unwrap_computed(values[read]) for read in compiled.arguments]
        if (arguments := passing.with_sources(tracer, given)) is None:
            with contextlib.nullcontext() if compiled.has_other_effects else own_lists.staying_local(tracer):
                self._barrier(found, "a loop that is compiled uses an object that the call has made")
            arguments = [passing.Argument(tracer.real(value), "") for value in given]
        written = [to_real(values[read]) for read in compiled.written]
        real = [argument.value for argument in arguments]
        if tracer.profiler:
            self._time(compiled, function, real, written)
        if not tracer.is_dry_run:
            result = function.call(*real)
        elif self._is_whole_call:
            result = None  # Nothing is left that needs it.
        else:
            result = self._run_dry(found, function, real, written)
        if result is MISMATCH:
            return result
        self.outputs = compiled.outputs or ()
        self._report(compiled)
        tracer.costs.add_serial_run(function.latest_work)
        if tracer.recording is None:
            own = [self._starts[name] for name in self._own_lists]
            own_lists.note_made(tracer, result if type(result) is tuple else [result], own, values)
        with tracer.recorded() as recording:
            result = self._record(recording, compiled, function, [x.source for x in arguments], written, result)
        return result

    def _run_dry(self, found: _Found, function: SerialFunction, arguments: list[Any], written: list[Any]) -> Any:
        """Run the kernel on copies of what it writes to, and put the generators back afterwards."""
        tracer = self._tracer
        pairs = [(array, tracer.work.present(array)) for array in written]
        copies = {id(present): present.copy(order="K") for _, present in pairs}
        try:
            with _without_effects(arguments):
                result = function.call(*[copies.get(id(value), value) for value in arguments])
        except resuming.WouldResume:
            self._barrier(found, _PYTHON_TAKES_OVER)
            raise  # The barrier has ended the dry run.
        for array, present in pairs:
            tracer.work.shadow(array, copies[id(present)])
            with tracer.recorded() as recording:
                recording.sources.remember(copies[id(present)], recording.sources.of(array))
        originals = {id(copies[id(present)]): array for array, present in pairs}
        return (
            tuple([originals.get(id(x), x) for x in result])
            if type(result) is tuple
            else originals.get(id(result), result)
        )

    def _report(self, compiled: CompiledNest) -> None:
        tracer = self._tracer
        if tracer.is_dry_run:
            steps = dict.fromkeys(compiled.tally.host_steps)
            tracer.host_steps += [(name_of(function), SourceLine(code, line)) for function, code, line in steps]
        if tracer.reports is not None:
            is_for_gpu = tracer.engine().device() is Device.GPU
            reason = "a scalar nest is not GPU work, so the CPU runs it" if is_for_gpu else "its loops end there"
            tracer.reports.append(report_serial(self._engine(), compiled.program.kernel, self._what(), reason))

    def _what(self) -> str:
        code, loop = self._site.definition.code, self._site.loop
        return f"the loop at line {loop.lineno}" if loop else f"all of {code.co_name}"

    def _time(self, compiled: CompiledNest, function: SerialFunction, arguments: list[Any], written: list[Any]) -> None:
        """Add the kernel to the profile, unless it refuses its arguments. Each run gets new copies to write to."""
        from exprc.engines.profiling.timing import samples  # This is late because only `profile` needs it.

        def run() -> float | None:
            copies = {id(array): array.copy(order="K") for array in map(self._tracer.work.present, written)}
            given = [copies.get(id(value), value) for value in arguments]
            with _without_effects(arguments):
                start = time.perf_counter()
                return None if function.call(*given) is MISMATCH else time.perf_counter() - start

        if compiled.has_other_effects:
            self._profile(compiled, None, "it prints, or appends to a list from outside")
            return
        try:
            times = [seconds for seconds in samples(run) if seconds is not None]
        except resuming.WouldResume:
            if self._is_whole_call:  # Otherwise the dry run is about to stop there, and says so.
                self._profile(compiled, None, _PYTHON_TAKES_OVER)
            return
        if times:
            self._profile(compiled, sorted(times)[len(times) // 2])

    def _profile(self, compiled: CompiledNest, seconds: float | None, why_untimed: str = "") -> None:
        if profiler := self._tracer.profiler:
            code, loop = self._site.definition.code, self._site.loop
            called = dict.fromkeys(name_of(function) for function, _, _ in compiled.tally.host_steps)
            what = f"{self._what()}, which calls {', '.join(called)}" if called else self._what()
            line = SourceLine(code, loop.lineno if loop else code.co_firstlineno)
            profiler.add_serial_kernel(compiled.program.kernel.key, what, line, seconds, why_untimed)

    # Recording

    def _record(
        self,
        recording: Recording,
        compiled: CompiledNest,
        function: SerialFunction,
        texts: Sequence[str],
        written: Sequence[Any],
        result: Any,
    ) -> Any:
        tracer, sources, site = self._tracer, recording.sources, self._site
        if tracer.try_depth:
            tracer.stop_recording("a loop that is compiled is inside `try` or `with`, whose handlers a replay lacks")
            return result
        recording.check_can_give_up()
        variable = sources.new_variable("r")
        written = recording.from_outside(written)
        call = f"{variable} = {sources.constant(function.call)}({', '.join(texts)})"
        # Giving up drops a generator that a step has made, and so undoes the draws from it.
        sources_by_read = dict(zip(compiled.arguments, texts, strict=True))
        acts_outside = not all(STEP_VARIABLE.fullmatch(sources_by_read.get(read, "")) for read in compiled.drawn_from)
        risk = Risk.FAILS_OR_WRITES if written or acts_outside else Risk.MAY_FAIL
        recording.steps.append(ReplayStep(call, risk, refusal=sources.constant(MISMATCH)))
        recording.array_readers += 1
        if self._is_whole_call:  # The kernel checks its arrays itself, and takes any sizes.
            recording.checked_by_launcher = set(texts)
            recording.whole_result = variable
            return result
        recording.written_arrays += written
        recording.has_drawn_for_good |= acts_outside
        if site.loop is not None and len(result) == 1 and not compiled.may_return:
            return result
        if site.results_vary:
            tracer.stop_recording("the types or the shapes of what a loop gives depend on the data")
            return result
        tracer.guard("not {}.results_vary", ReplayConstant(site))
        description = ResultDescription(tracer, recording, "a loop", constants=(True, False, FELL_THROUGH, MISSING))
        traced_result = description.add(variable, result)
        check = f"({' and '.join(description.conditions)}) or {sources.constant(site)}.note_other_results()"
        recording.add_step(ReplayStep("pass", check=check))
        recording.steps += description.unpacking_steps
        return traced_result


@contextlib.contextmanager
def _without_effects(arguments: Sequence[Any]) -> Iterator[None]:
    """Keep Python from taking over from a kernel, and put back the generators that the kernel may draw from."""
    generators = [*filter(purity.is_generator, arguments), np.random.normal.__self__]  # type: ignore[attr-defined]
    restores = [*map(saved_state, generators)]
    token = resuming.is_forbidden.set(True)
    try:
        yield
    finally:
        resuming.is_forbidden.reset(token)
        for restore in restores:
            restore()
