"""Runs a graph on the call's engine, and records the launch for a replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from exprc.array.constants import Varying
from exprc.array.numbers import TracedNumber
from exprc.array.protocol import Indices
from exprc.engines.backend import Executable
from exprc.engines.engine import recipe_of
from exprc.engines.records import Device
from exprc.engines.report import report
from exprc.engines.runner import Runner, runner_of, storages
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node, signature
from exprc.passes.memory.checks import trusting
from exprc.tracing.pending.inputs import InputArray
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.steps import ReplayStep, Risk

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class GraphLaunch:
    """A plan for some new arrays, and for the writes to some real ones. The `tested` indices are in range."""

    def __init__(
        self,
        tracer: Tracer,
        new: Sequence[Node],
        written: Sequence[InputArray] = (),
        is_last: bool = False,
        tested: Sequence[Indices] = (),
    ) -> None:
        self._tracer, self._count = tracer, len(new)
        self.runner = runner_of(tracer.engine())
        self._roots = trusting([*new, *(memory.expr._node for memory in written)], set(tested))
        description, leaves = signature([*self._roots, *(memory.leaf for memory in written)])
        # Literals become constants of a plan only if that will be replayed. Otherwise a new one must not plan again.
        self._is_for_replay = keeps_literals = is_last and tracer.recording is not None
        self._leaves = [x for x in leaves if x.typed.is_input or isinstance(x, Varying) or not keeps_literals]
        literals = [
            repr(x.value) if keeps_literals and not (x.typed.is_input or isinstance(x, Varying)) else "" for x in leaves
        ]
        self._values = [_argument(leaf) for leaf in self._leaves]
        places = {id(value): number for number, value in enumerate(self._values)}
        self._written = [places[id(memory.leaf.value)] for memory in written]
        self._destinations = [*[None] * len(new), *self._written]
        self._key = (tuple(self._destinations), tuple(literals), *description)

    def explain(self, may_fail: bool) -> None:
        """Report the plan, and end the recording where running it would."""
        risk = self._risk(may_fail)
        sources = self._sources(risk)
        if recording := self._tracer.recording:
            self._note_arrays(recording, [*map(self.runner.argument, self._values)], sources)
        self._report()

    def _report(self) -> None:
        if self._tracer.reports is None:
            return
        arguments = [*map(self.runner.argument, self._values)]
        plan = self.runner.plan(self._roots, self._leaves, arguments, self._destinations)
        self._tracer.reports.append(report(plan, self.runner.backend))

    def _risk(self, may_fail: bool) -> Risk:
        if self._written:
            return Risk.FAILS_OR_WRITES if may_fail else Risk.WRITES
        return Risk.MAY_FAIL if may_fail else Risk.NONE

    def _sources(self, risk: Risk) -> list[str]:
        with self._tracer.recorded() as recording:
            if risk.may_fail:
                recording.check_can_give_up()
            return [_source(recording, leaf) for leaf in self._leaves]
        return []

    def look(self) -> list[Any]:
        """The new arrays, for the tracer's own use. A replay does not compute them, and no report lists them."""
        return self._launch()[2]

    def run(self, names: Sequence[str] = (), may_fail: bool = False) -> list[Any]:
        """The new arrays, as storages. A replay has them in the variables `names`."""
        sources = self._sources(risk := self._risk(may_fail))
        if self._tracer.is_dry_run:
            self._report()
        program, arguments, new = self._launch()
        if self._tracer.recording:
            self._record(self._tracer.recording, program, arguments, sources, names, risk)
        return new

    def _launch(self) -> tuple[Executable, list[Any], list[Any]]:
        """Gives the program, its arguments and the new arrays."""
        program, arguments, result = self.runner.launch(
            self._key, self._roots, self._leaves, self._values, self._destinations, self._is_for_replay
        )
        return program, arguments, list(storages(self.runner.finish(result, self._values, arguments, self._written)))

    def _record(
        self,
        recording: Recording,
        program: Executable,
        arguments: list[Any],
        sources: list[str],
        names: Sequence[str],
        risk: Risk,
    ) -> None:
        values = self._values
        is_taken = self._note_arrays(recording, arguments, sources)
        if all(is_taken):
            sources = [
                f"{x}._storage" if type(value) is Tensor else x for x, value in zip(sources, values, strict=True)
            ]
        else:
            program = _converting(self.runner, program, self._written)
        result = names[0] if self._count == 1 else recording.sources.new_variable("r")
        call = f"{result} = {recording.sources.constant(program)}({', '.join(sources)})"
        recording.steps.append(ReplayStep(call, risk, error=recording.sources.constant(self.runner.backend.error)))
        if self._count > 1:
            recording.steps.append(ReplayStep(f"{', '.join(names)} = {result}"))

    def _note_arrays(self, recording: Recording, arguments: list[Any], sources: list[str]) -> list[bool]:
        """Gives, for each argument, whether the program takes it as it is and so checks it."""
        is_taken = [type(x) is Tensor or x is y for x, y in zip(self._values, arguments, strict=True)]
        if not recording.steps:
            recording.checked_by_launcher = {source for source, taken in zip(sources, is_taken, strict=True) if taken}
        recording.array_readers += 1
        for number in self._written:
            recording.written_arrays.append(self._values[number])
        return is_taken

    def confirm(self, storage: Any, name: str) -> None:
        """Raise now the error that a GPU would leave with this new array, and so with all of the launch's."""
        backend, recording = self.runner.backend, self._tracer.recording
        if recording and backend.device is Device.GPU:
            recording.steps.append(ReplayStep(f"{recording.sources.constant(backend.confirm)}({name})"))
        backend.confirm(storage)

    def to_user(self, storage: Any, name: str, as_tensor: bool) -> Any:
        """A new array as a tensor, or else on the host."""
        backend, recording = self.runner.backend, self._tracer.recording
        if as_tensor:
            if recording:
                engine = recording.sources.constant(self.runner.engine)
                recording.steps.append(ReplayStep(f"{name} = {recording.sources.constant(Tensor)}({engine}, {name})"))
            return Tensor(self.runner.engine, storage)
        if backend.device is Device.CPU:
            return storage
        if recording:
            recording.steps.append(ReplayStep(f"{name} = {recording.sources.constant(backend.download)}({name})"))
        return backend.download(storage)


def _argument(leaf: Node) -> Any:
    if type(leaf.value) is not TracedNumber:
        return leaf.value
    return (float if leaf.dtype.kind == "f" else int)(leaf.value._value)


def _source(recording: Recording, leaf: Node) -> str:
    if not isinstance(leaf, Varying):
        return recording.sources.constant(leaf.value)
    name = recording.sources.of(leaf.value)
    if leaf.typed.is_input or type(leaf.value._value) in (int, float):
        return name
    return f"{'float' if leaf.dtype.kind == 'f' else 'int'}({name})"


def _converting(runner: Runner, program: Executable, written: list[int]) -> Callable[..., Any]:
    """The program, for arrays that the device must first copy or convert."""

    def run(*values: Any) -> Any:
        arguments = [*map(runner.argument, values)]
        result = program(*arguments)
        return result if type(result) is int else runner.finish(result, values, arguments, written)

    return run


def depends_on_dask(node: Node) -> bool:
    """Whether the node depends on a Dask array."""
    return any(foreign.is_chunked(leaf.value) for leaf in signature([node])[1])


def as_dask_arrays(tracer: Tracer, roots: Sequence[Node], written: Sequence[InputArray]) -> list[Any]:
    from exprc.interop.dask.arrays import chunked_results

    if any(depends_on_dask(memory.expr._node) for memory in written):
        raise ArgumentError(
            "read-only-output", "on Dask arrays a function cannot write to an argument. Write `x = x + y`."
        )
    if not roots:
        return []
    engine = tracer.options.engine
    return chunked_results(roots, None if engine is None else recipe_of(engine))
