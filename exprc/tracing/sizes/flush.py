"""Flushes the pending work of a sized trace: plans it on sizes, and records it for any values of those."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.protocol import Indices
from exprc.engines.records import Device
from exprc.engines.runner import storages
from exprc.engines.sized_plans import SizedPlan
from exprc.engines.tensor import Tensor
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, check_size
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.program import Call, Layout, Plan
from exprc.passes.blocks import has_control_flow
from exprc.passes.memory.checks import trusting
from exprc.support.symbolic import examples, has_sizes
from exprc.tracing.pending import requirements
from exprc.tracing.pending.flush import KernelFlush
from exprc.tracing.pending.inputs import InputArray
from exprc.tracing.pending.launching import GraphLaunch, guard_frozen_layouts, with_conversions
from exprc.tracing.pending.outputs import LiveArrays, OutputArray
from exprc.tracing.replay.steps import ReplayStep
from exprc.tracing.sizes.table import Step

if TYPE_CHECKING:
    from exprc.tracing.sizes.tracer import SizedTracer


class SizedFlush(KernelFlush):
    """The last flush runs nothing. Its outputs are stand-ins without memory, of which only views are taken."""

    _tracer: SizedTracer

    def __init__(self, tracer: SizedTracer, live: LiveArrays, is_last: bool) -> None:
        super().__init__(tracer, live, is_last, before_unseen_code=False)
        self._only_plans = False

    def _give_values(self, new: Sequence[OutputArray], bases: dict[int, Expr]) -> None:
        views = [] if self._is_last else [(view, view._expr) for view in self._live.views]
        super()._give_values(new, bases)
        for view, expr in views:
            array, size = view._value, expr.itemsize
            if type(array) is np.ndarray:  # NumPy is free to choose the stride of an axis of length 1.
                pairs = zip(expr.shape, mutation.strides_of(expr), array.strides, strict=True)
                strides = [(real if length == 1 else stride) // size for length, stride, real in pairs]
                self._tracer.sizes.add_computed(array, expr.shape, strides)

    def _compute(self, new: Sequence[OutputArray]) -> bool:
        tracer, work, written = self._tracer, self._work, self._written
        roots, variables = [output.root for output in new], [output.variable for output in new]
        in_range: list[Indices] = []
        if work.requirements and requirements.need_own_test(tracer, work.requirements, roots, written):
            in_range = self._record_tests()
        if not (roots or written):
            return True
        launch = SizedLaunch(tracer, roots, written, [each for each in in_range if not has_sizes([each.length])])
        plan = launch.record(variables, may_fail=bool(work.requirements))
        if roots and not self._may_leave_error_for_later():
            launch.record_confirmation(variables[0])
        arrays = map(_stand_in, roots) if self._is_last else launch.run_example(plan, tracer.gives_tensors)
        for output, array in zip(new, arrays, strict=True):
            launch.record_conversion(output.variable, tracer.gives_tensors)
            output.finish(tracer, array)
            order = output._order or range(output.root.ndim)
            in_order = sorted(zip(order, output.root.shape, dense_strides(output.root.shape), strict=True))
            tracer.sizes.add_computed(output.value, [x[1] for x in in_order], [x[2] for x in in_order])
        return True

    def _record_tests(self) -> list[Indices]:
        """Record what `requirements.all_hold` does, and return the indices that the host tests."""
        tracer, pending = self._tracer, self._work.requirements
        on_host, self._work.requirements = requirements.indices_on_host(pending), []
        if not all(requirements.test_on_host(tracer, indices) for indices in on_host):
            tracer.abandon()
        if for_kernel := [requirement for requirement in pending if requirement.indices not in on_host]:
            recording = tracer.live_recording()
            launch = SizedLaunch(tracer, [requirements.conjunction(for_kernel)])
            variable = recording.sources.new_variable("r")
            launch.record([variable], may_fail=True)
            launch.record_conversion(variable, as_tensor=False)
            recording.steps[-1] = recording.steps[-1]._replace(check=variable)
        return on_host


def _stand_in(root: Node) -> Any:
    return np.broadcast_to(np.zeros((), root.dtype.numpy), examples(root.shape))


class SizedLaunch(GraphLaunch):
    """A replay takes this launch's executable from the table of its sizes."""

    _tracer: SizedTracer

    def __init__(
        self,
        tracer: SizedTracer,
        new: Sequence[Node],
        written: Sequence[InputArray] = (),
        in_range: Sequence[Indices] = (),
    ) -> None:
        with tracer.sizes.scope.without_guards():  # It reads sizes only for a key, which is not used.
            super().__init__(tracer, new, written, is_last=True)
        self._roots = trusting(self._roots, set(in_range))

    def record(self, variables: Sequence[str], may_fail: bool) -> SizedPlan:
        """Plan the work, and record the steps that leave its new arrays in these variables."""
        tracer, runner, risk = self._tracer, self._runner, self._risk(may_fail)
        sources, arguments, recording = self._sources(risk), self._arguments(), tracer.live_recording()
        plan = self._plan(arguments)
        if plan.binder:
            guard_frozen_layouts(recording, plan.binder, sources)
        if self._note_arrays(recording, arguments, sources):
            pairs = zip(sources, self._values, strict=True)
            sources = [f"{source}._storage" if type(value) is Tensor else source for source, value in pairs]
            step = Step(plan, None, None)
        else:
            adapted = functools.partial(with_conversions, runner, written_positions=self._written_positions)
            step = Step(plan, runner.argument, adapted)
        result = variables[0] if self._new_count == 1 else recording.sources.new_variable("r")
        call = f"{result} = {tracer.add_launch(step)}({', '.join(sources)})"
        recording.steps.append(ReplayStep(call, risk, error=recording.sources.constant(runner.backend.error)))
        if self._new_count > 1:
            recording.steps.append(ReplayStep(f"{', '.join(variables)} = {result}"))
        return plan

    def run_example(self, plan: SizedPlan, as_tensors: bool) -> list[Any]:
        """Run the plan, which must write to no argument, at the sizes of this call. Return the new arrays."""
        runner, arguments = self._runner, self._arguments()
        executable = plan.load(examples(self._tracer.sizes.scope.symbols), arguments)
        if executable is None or type(result := executable(*arguments)) is int:
            self._tracer.abandon()
        if as_tensors:
            return [Tensor(runner.engine, storage) for storage in storages(result)]
        return [x if runner.backend.device is Device.CPU else runner.backend.download(x) for x in storages(result)]

    def _plan(self, arguments: list[Any]) -> SizedPlan:
        tracer, runner, binder = self._tracer, self._runner, None
        roots, leaves, destinations = self._roots, self._leaves, self._destinations
        check_size(len(leaves))
        if has_control_flow(roots):
            tracer.abandon()
        if call := runner.bound_call(roots, leaves, arguments, destinations):
            binder, roots, leaves, arguments, destinations = call
        described = tuple(map(self._described, leaves, arguments))
        written = [number for number in destinations if number is not None]
        is_written_twice = len(set(written)) < len(written)
        if is_written_twice or runner.overlaps(described, arguments, written):
            tracer.abandon()
        plan = runner.plan_for(roots, leaves, Call(described, tuple(destinations)))
        assert isinstance(plan, Plan)
        tracer.launch_count += len(plan.launches)
        plan = plan._replace(bounds=None) if plan.bounds else plan  # A bound is a graph, which has sizes of its own.
        return SizedPlan(runner, plan, tracer.sizes.scope, binder)

    def _described(self, leaf: Node, argument: Any) -> Layout | DType:
        """Describe an argument by its sizes. A converted array is dense. The executable refuses any other layout."""
        sized = self._tracer.sizes.of_array(leaf.value)
        if sized is None:
            return self._runner.described(leaf, argument)
        layout = self._runner.backend.layout(argument)
        for strides in (sized.strides, dense_strides(sized.shape)):
            if strides is not None and examples(strides) == layout.strides:
                return Layout(layout.dtype, sized.shape, strides)
        self._tracer.abandon()

    def record_confirmation(self, variable: str) -> None:
        """Record what `confirm` does."""
        backend, recording = self._runner.backend, self._tracer.live_recording()
        if backend.device is Device.GPU:
            recording.steps.append(ReplayStep(f"{recording.sources.constant(backend.confirm)}({variable})"))

    def record_conversion(self, variable: str, as_tensor: bool) -> None:
        """Record what `user_array` does."""
        backend, recording = self._runner.backend, self._tracer.live_recording()
        constant = recording.sources.constant
        if as_tensor:
            engine = constant(self._runner.engine)
            recording.steps.append(ReplayStep(f"{variable} = {constant(Tensor)}({engine}, {variable})"))
        elif backend.device is not Device.CPU:
            recording.steps.append(ReplayStep(f"{variable} = {constant(backend.download)}({variable})"))
