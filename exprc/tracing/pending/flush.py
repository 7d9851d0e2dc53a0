"""Flushes the pending work through kernels: one plan computes the live lazy arrays and makes the pending writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from exprc.array import constants, mutation
from exprc.array.differentiating import open_marks, with_history
from exprc.array.expr import Expr
from exprc.array.protocol import Indices
from exprc.engines.tensor import Tensor
from exprc.errors import ExprcError
from exprc.tracing.pending import outputs, requirements
from exprc.tracing.pending.dask_results import as_dask_arrays, depends_on_dask
from exprc.tracing.pending.inputs import InputArray, copy_leaves
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.pending.outputs import LiveArrays, OutputArray, nodes_of, parts_of
from exprc.tracing.replay.sources import lazy_variable

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class KernelFlush:
    """One flush that kernels carry out."""

    def __init__(self, tracer: Tracer, live: LiveArrays, is_last: bool, before_unseen_code: bool) -> None:
        self._tracer = tracer
        self._work = tracer.work
        self._live = live
        self._is_last = is_last
        self._before_unseen_code = before_unseen_code
        self._only_plans = tracer.is_dry_run and is_last  # Nothing is left in such a call that needs the values.
        self._written = [target for target in tracer.work.inputs.written if target.is_changed]

    def run(self) -> bool:
        """Run the work. Return False if a requirement does not hold, and then nothing has been written."""
        tracer = self._tracer
        bases = self._live.bases_still_shown()
        new = self._outputs()
        self._check_writes()
        self._protect_staying_formulas()
        for_kernels = self._leave_to_dask(new) if tracer.has_dask else new
        if tracer.recording and self._work.made_by_numpy:
            self._use_tables(for_kernels)
        if not self._compute(for_kernels):
            return False
        if not self._only_plans:
            tracer.journals.note_success()
            self._give_values(new, bases)
        return True

    # Preparing the graph

    def _outputs(self) -> list[OutputArray]:
        """Return the parts of each array to compute, in order, and then the bases that only views hold."""
        as_tensors, new = self._tracer.gives_tensors, []
        for lazy in self._live.computed:
            new += [OutputArray(part, lazy, lazy_variable(lazy._number), as_tensors) for part in parts_of(lazy._expr)]
        for view in self._live.dense_views:
            base = mutation.base_of(view._expr)
            if self._work.inputs.of(base) is None and not any(output.expr is base for output in new):
                new.append(OutputArray(base, None, self._new_variable(), as_tensors))
        return new

    def _new_variable(self) -> str:
        return lazy_variable(self._work.next_number())

    def _check_writes(self) -> None:
        """End the recording at writes that a replay could not repeat, and refuse those that lose a gradient."""
        tracer, written = self._tracer, self._written
        if len(written) < len(self._work.inputs.written):  # No executable would check that array against the others.
            tracer.stop_recording("it writes an array's own values back into it")
        if written and tracer.journals.have_assigned():  # A replay could not roll that back after an error.
            tracer.stop_recording("it needs a value in the middle of a forward pass that has assigned to a buffer")
        new_contents = [target.expr._node for target in written]
        if open_marks.get() and not with_history(new_contents).isdisjoint(new_contents):
            tracer.refuse_to_lose_gradient(
                "it is written into an array from outside or from NumPy, which must now get its values. "
                "Write `a = a * w` for `a *= w`"
            )

    def _protect_staying_formulas(self) -> None:
        """Keep the formulas that stay pending from seeing what is written next, by this launch or by unseen code."""
        roots = [*nodes_of(self._live.staying), *(open_marks.get() or ())]
        if not roots:
            return
        changing = None if self._before_unseen_code else {id(target.leaf.value) for target in self._written}
        for target in self._written:  # The old leaf may now get a copy, but the write must go to the real array.
            target.leaf = constants.Varying(target.leaf.typed, (), target.leaf.value)
        if copy_leaves(roots, changing):
            self._tracer.stop_recording("it writes to an array that a pending formula reads")

    def _leave_to_dask(self, new: Sequence[OutputArray]) -> list[OutputArray]:
        """Give Dask arrays to the outputs that depend on one, and return the other outputs."""
        for_dask = [output for output in new if output.is_for_dask(self._is_last)]
        if any(output.lazy is not None and output.lazy._expr is not output.expr for output in for_dask):
            self._tracer.refuse_without_data("the shape of `x[mask]` depends on the data")
        arrays = as_dask_arrays(self._tracer, [output.root for output in for_dask], self._written)
        for output, array in zip(for_dask, arrays, strict=True):
            output.value = array
        self._work.requirements = [
            requirement for requirement in self._work.requirements if not depends_on_dask(requirement.holds()._node)
        ]
        return [output for output in new if output not in for_dask]

    def _use_tables(self, new: Sequence[OutputArray]) -> None:
        """Replace constant formulas by tables, which are computed once and not on each replay."""
        roots = [*(output.root for output in new), *(target.expr._node for target in self._written)]
        nodes = iter(constants.with_tables(roots, self._work.made_by_numpy))
        for output in new:
            output.root = next(nodes)
        for target in self._written:
            target.expr._node = next(nodes)

    # Launching

    def _compute(self, new: Sequence[OutputArray]) -> bool:
        """Give the outputs their values, and make the writes. Return False if a requirement does not hold."""
        tracer, work, written = self._tracer, self._work, self._written
        roots = [output.root for output in new]
        in_range: list[Indices] = []
        if tracer.has_no_data():
            work.verify()
        if work.requirements and requirements.need_own_test(tracer, work.requirements, roots, written):
            if not requirements.all_hold(tracer, work.requirements, self._only_plans):
                return False
            in_range = requirements.indices_on_host(work.requirements)
            work.requirements = []
        if not (roots or written):
            return True
        if self._only_plans:
            GraphLaunch(tracer, roots, written, self._is_last, in_range).explain(may_fail=bool(work.requirements))
            return True

        # A dry run must not write, so it computes the new contents of each target as one more new array.
        shadowed, written = (written, []) if tracer.is_dry_run else ([], written)
        all_roots = [*roots, *(target.expr._node for target in shadowed)]
        launch = GraphLaunch(tracer, all_roots, written, self._is_last, in_range)
        if shadowed and tracer.profiler:  # A write to one row must not be timed as a copy of its array.
            launch.timed_as = GraphLaunch(tracer, roots, shadowed, self._is_last, in_range)
        shadow_variables = [self._new_variable() for _ in shadowed]
        storages = self._launch(launch, [*(output.variable for output in new), *shadow_variables])
        if storages is None:
            return False
        for output, storage in zip(new, storages[: len(new)], strict=True):
            output.finish(tracer, launch.user_array(storage, output.variable, tracer.gives_tensors))
        for target, variable, storage in zip(shadowed, shadow_variables, storages[len(new) :], strict=True):
            self._shadow(target, launch.user_array(storage, variable, type(target.data) is Tensor), variable)
        return True

    def _launch(self, launch: GraphLaunch, variables: Sequence[str]) -> list[Any] | None:
        """Return the storages of the new arrays, or None if the kernels find that a requirement does not hold."""
        tracer, work = self._tracer, self._work
        try:
            storages = launch.run(variables, may_fail=bool(work.requirements))
            if storages and not self._may_leave_error_for_later():
                launch.confirm(storages[0], variables[0])
        except ExprcError as error:
            may_be_requirement = error.code in requirements.KERNEL_ERROR_CODES and work.requirements
            if may_be_requirement and not requirements.all_hold(tracer, work.requirements):
                return None
            work.discard()
            tracer.effects.drop_from(0)  # None of the writes was made, and the stores may count on them.
            tracer.journals.note_failure()
            tracer.refuse(error)
        return storages

    def _may_leave_error_for_later(self) -> bool:
        """Return whether the function has only to return the new tensors, which report a GPU's error when read."""
        tracer = self._tracer
        has_more_to_do = tracer.effects.pending or tracer.journals.need_outcome()
        return self._is_last and tracer.gives_tensors and not has_more_to_do

    def _shadow(self, target: InputArray, contents: Any, variable: str) -> None:
        self._work.shadow(target.owner, contents)
        if recording := self._tracer.recording:  # A replay would have written here.
            recording.sources.remember(contents, variable)
            recording.written_arrays += recording.from_outside([target.data])

    # Handing out the results

    def _give_values(self, new: Sequence[OutputArray], bases: dict[int, Expr]) -> None:
        """Give the lazy arrays their values. The bases that lazy arrays still show become inputs of the next work."""
        work, live = self._work, self._live
        old_inputs = filter(None, map(work.inputs.of, bases.values()))
        kept = [(array.owner, array.data, array.expr) for array in old_inputs]
        kept += [(output.value, output.value, output.expr) for output in new if id(output.expr) in bases]
        remaining = iter(new)
        for lazy in live.computed:
            parts = [next(remaining).value for _ in parts_of(lazy._expr)]
            lazy._value = outputs.assemble(lazy._expr, parts)
            lazy._expr = None
        for view in live.views:
            outputs.take_view(self._tracer, view)
        work.finish(live.computed + live.views)
        work.inputs.reset([(owner, work.present(data), expr) for owner, data, expr in kept])
