"""Runs a graph on the call's engine, and records the launch as steps of the replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from exprc.array.constants import Varying
from exprc.array.numbers import TracedNumber
from exprc.array.protocol import Indices
from exprc.engines.backend import Executable
from exprc.engines.frozen.binding import Binder, BoundExecutable
from exprc.engines.records import Device
from exprc.engines.runner import Runner, runner_of, storages
from exprc.engines.tensor import Tensor
from exprc.ir.graph.nodes import Node, signature
from exprc.passes.memory.checks import trusting
from exprc.tracing.pending.inputs import InputArray
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.steps import ReplayStep, Risk

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class GraphLaunch:
    """One plan, which computes some new arrays and makes the writes to some real ones."""

    def __init__(
        self,
        tracer: Tracer,
        new: Sequence[Node],
        written: Sequence[InputArray] = (),
        is_last: bool = False,
        in_range: Sequence[Indices] = (),
        purpose: str = "",
    ) -> None:
        """The indices `in_range` have been tested already, so the plan does not check them again.

        If the plan computes nothing that the user asked for, `explain` gives its `purpose` as each kernel's reason.
        """
        self._tracer = tracer
        self._purpose = purpose
        self.timed_as: GraphLaunch | None = None  # A profile times this in its place, as a real call would run it.
        self._runner = runner_of(tracer.engine())
        self._new_count = len(new)
        self._roots = trusting([*new, *(target.expr._node for target in written)], set(in_range))
        structure, leaves = signature([*self._roots, *(target.leaf for target in written)])

        # Literals become constants of a plan only if that will be replayed. Otherwise a new one must not plan again.
        self._is_for_replay = is_last and tracer.recording is not None
        self._leaves: list[Node] = []  # These are the plan's arguments.
        literals = []
        for leaf in leaves:
            if self._is_for_replay and _is_literal(leaf):
                literals.append(repr(leaf.value))
            else:
                literals.append("")
                self._leaves.append(leaf)
        self._values = [*map(_value_of, self._leaves)]

        # A root's destination is the position of the argument that it is written to, or None for a new array.
        positions = {id(value): position for position, value in enumerate(self._values)}
        self._written_positions = [positions[id(target.leaf.value)] for target in written]
        self._destinations = [*(None for _ in new), *self._written_positions]
        self._key = (tuple(self._destinations), tuple(literals), *structure)

    def run(self, variables: Sequence[str] = (), may_fail: bool = False) -> list[Any]:
        """Run the plan, and return the storages of the new arrays. A replay has them in these variables."""
        risk = self._risk(may_fail)
        sources = self._sources(risk)
        if self._tracer.is_dry_run:
            self._report()
        executable, arguments, new = self._launch()
        if self._tracer.recording:
            self._record(self._tracer.recording, executable, arguments, sources, variables, risk)
        return new

    def run_unrecorded(self) -> list[Any]:
        """Run the plan for the tracer's own use. A replay does not repeat it, and no report lists it."""
        _, _, new = self._launch()
        return new

    def explain(self, may_fail: bool) -> None:
        """Report the plan without running it, and end the recording where running it would."""
        sources = self._sources(self._risk(may_fail))
        if recording := self._tracer.recording:
            self._note_arrays(recording, self._arguments(), sources)
        self._report()

    def confirm(self, storage: Any, variable: str) -> None:
        """Raise now the error that a GPU would leave with this new array, and so with all those of the launch."""
        backend = self._runner.backend
        if (recording := self._tracer.recording) and backend.device is Device.GPU:
            recording.steps.append(ReplayStep(f"{recording.sources.constant(backend.confirm)}({variable})"))
        backend.confirm(storage)

    def user_array(self, storage: Any, variable: str, as_tensor: bool) -> Any:
        """Return a new array as a tensor, or else as a NumPy array. A replay converts its variable likewise."""
        backend, engine, recording = self._runner.backend, self._runner.engine, self._tracer.recording
        if as_tensor:
            if recording:
                engine_name, class_name = map(recording.sources.constant, (engine, Tensor))
                recording.steps.append(ReplayStep(f"{variable} = {class_name}({engine_name}, {variable})"))
            return Tensor(engine, storage)
        if backend.device is Device.CPU:
            return storage
        if recording:
            download = recording.sources.constant(backend.download)
            recording.steps.append(ReplayStep(f"{variable} = {download}({variable})"))
        return backend.download(storage)

    def _arguments(self) -> list[Any]:
        return [*map(self._runner.argument, self._values)]

    def _launch(self) -> tuple[Executable, list[Any], list[Any]]:
        """Run the plan, and return its executable, that executable's arguments, and the new arrays."""
        executable, arguments, result = self._runner.launch(
            self._key, self._roots, self._leaves, self._values, self._destinations, self._is_for_replay
        )
        new = self._runner.finish(result, self._values, arguments, self._written_positions)
        return executable, arguments, list(storages(new))

    def _report(self) -> None:
        if profiler := self._tracer.profiler:
            timed = self.timed_as or self
            profiler.add_graph(self._runner, timed._roots, timed._leaves, timed._arguments(), timed._destinations)
        if self._tracer.reports is not None:
            from exprc.engines.report import report  # This is late because only `explain` needs it.

            plan = self._runner.plan(self._roots, self._leaves, self._arguments(), self._destinations)
            found = report(plan, self._runner.backend)
            if self._purpose:
                found = replace(found, kernels=tuple([replace(each, reason=self._purpose) for each in found.kernels]))
            self._tracer.reports.append(found)

    # Recording

    def _risk(self, may_fail: bool) -> Risk:
        if (recording := self._tracer.recording) and self._written_outside(recording):
            return Risk.FAILS_OR_WRITES if may_fail else Risk.WRITES
        return Risk.MAY_FAIL if may_fail else Risk.NONE

    def _written_outside(self, recording: Recording) -> list[Any]:
        return recording.from_outside([self._values[position] for position in self._written_positions])

    def _sources(self, risk: Risk) -> list[str]:
        """Return the source of each argument. If a replay could not repeat the launch, end the recording instead."""
        with self._tracer.recorded() as recording:
            if risk.may_fail:
                recording.check_can_give_up()
            return [_source_of(recording, leaf) for leaf in self._leaves]
        return []

    def _record(
        self,
        recording: Recording,
        executable: Executable,
        arguments: list[Any],
        sources: list[str],
        variables: Sequence[str],
        risk: Risk,
    ) -> None:
        constant = recording.sources.constant
        if isinstance(executable, BoundExecutable):
            guard_frozen_layouts(recording, executable.binder, sources)
        if self._note_arrays(recording, arguments, sources):
            pairs = zip(sources, self._values, strict=True)
            sources = [f"{source}._storage" if type(value) is Tensor else source for source, value in pairs]
        else:
            executable = with_conversions(self._runner, executable, self._written_positions)
        result = variables[0] if self._new_count == 1 else recording.sources.new_variable("r")
        call = f"{result} = {constant(executable)}({', '.join(sources)})"
        recording.steps.append(ReplayStep(call, risk, error=constant(self._runner.backend.error)))
        if self._new_count > 1:
            recording.steps.append(ReplayStep(f"{', '.join(variables)} = {result}"))

    def _note_arrays(self, recording: Recording, arguments: list[Any], sources: list[str]) -> bool:
        """Note what the launch reads and writes, and return whether the executable takes every argument as it is.

        The launcher checks the layout of an argument that it takes as it is, so that may need no guard.
        """
        pairs = zip(self._values, arguments, strict=True)
        are_direct = [type(value) is Tensor or value is argument for value, argument in pairs]
        if not recording.steps:
            checked = {source for source, is_direct in zip(sources, are_direct, strict=True) if is_direct}
            recording.checked_by_launcher = checked
        recording.array_readers += 1
        recording.written_arrays += self._written_outside(recording)
        return all(are_direct)


def _is_literal(leaf: Node) -> bool:
    """Return whether the leaf is a number that would be the same in a replay."""
    return not (leaf.typed.is_input or isinstance(leaf, Varying))


def _value_of(leaf: Node) -> Any:
    """Return the leaf's array or number. An executable takes only Python's own numbers."""
    if type(leaf.value) is not TracedNumber:
        return leaf.value
    return float(leaf.value._value) if leaf.dtype.kind == "f" else int(leaf.value._value)


def _source_of(recording: Recording, leaf: Node) -> str:
    """Return the expression by which a replay gets what `_value_of` returns."""
    if not isinstance(leaf, Varying):
        return recording.sources.constant(leaf.value)
    source = recording.sources.of(leaf.value)
    if leaf.typed.is_input or type(leaf.value._value) in (int, float):
        return source
    return f"float({source})" if leaf.dtype.kind == "f" else f"int({source})"


def guard_frozen_layouts(recording: Recording, binder: Binder, sources: Sequence[str]) -> None:
    """Guard that the next step will not refuse its frozen arguments, if the replay could not give up by then."""
    if any(step.risk.writes or step.risk is Risk.DRAWS for step in recording.steps):
        frozen = ", ".join([f"{sources[number]}._storage" for number in binder.frozen_numbers])
        recording.guards.add(f"{recording.sources.constant(binder.takes)}({frozen})")


def with_conversions(runner: Runner, executable: Executable, written_positions: list[int]) -> Callable[..., Any]:
    """Wrap an executable for arrays that must first be converted, or copied to the device."""

    def run(*values: Any) -> Any:
        arguments = [*map(runner.argument, values)]
        result = executable(*arguments)
        return result if type(result) is int else runner.finish(result, values, arguments, written_positions)

    return run
