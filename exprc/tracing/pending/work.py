"""The operations that a call has made on lazy arrays, and has not yet run."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from exprc.array import constants, mutation
from exprc.array.differentiating import open_marks, with_history, without_value
from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.errors import DTypeError, ExprcError
from exprc.ir.graph.nodes import Node
from exprc.tracing import costs
from exprc.tracing.frames import traceback_at
from exprc.tracing.pending import launching, masks, outputs
from exprc.tracing.pending import requirements as checks
from exprc.tracing.pending.eager import PendingOperation, run_eagerly
from exprc.tracing.pending.inputs import InputArray, InputArrays, copy_leaves
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.pending.outputs import Fates, OutputArray, nodes_of, parts_of
from exprc.tracing.pending.requirements import Requirement
from exprc.tracing.values.proxies import LazyArray, to_real

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class PendingWork:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._numbers = itertools.count()
        self._alive: weakref.WeakValueDictionary[int, LazyArray] = weakref.WeakValueDictionary()
        self.inputs = InputArrays()
        self.operations: list[PendingOperation] = []
        self.requirements: list[Requirement] = []
        self.masked: list[masks.Masked] = []
        self.made_by_numpy: set[Node] = set()
        self.can_run_eagerly = True  # every pending operation means the same on real arrays
        # `explain` writes nothing. This has each array that it would have written, and what that would now hold.
        self._shadows: dict[int, tuple[Any, Any]] = {}

    def new_lazy(self, expr: Any, *, is_dsl: bool, is_dense: bool, library: Any = None) -> LazyArray:
        number = next(self._numbers)
        lazy = self._alive[number] = LazyArray(expr, number, is_dsl=is_dsl, is_dense=is_dense, library=library)
        return lazy

    def __contains__(self, lazy: LazyArray) -> bool:
        return lazy._number in self._alive

    def forget(self, lazies: Iterable[LazyArray]) -> None:
        """These need not, or cannot, be computed."""
        for lazy in lazies:
            self._alive.pop(lazy._number, None)

    def forget_cotangents(self) -> None:
        """A hand-written `backward` has ended. What it made of its gradient has a value only in the backward pass."""
        alive = list(self._alive.values())
        unknown = without_value(nodes_of(alive))
        self.forget([lazy for lazy in alive if not unknown.isdisjoint(nodes_of([lazy]))])

    def is_empty(self) -> bool:
        return not (self.operations or self._alive or self.inputs.written)

    def present(self, value: Any) -> Any:
        """The real value, with what `explain` would have written to it."""
        value = to_real(value)
        return self._shadows[id(value)][1] if id(value) in self._shadows else value

    def peek(self, expr: Any) -> Any:
        """The present value of an expression, on the host. Nothing else is computed, and nothing is written."""
        self.verify()
        launch = GraphLaunch(self._tracer, [*map(outputs.root_of, parts_of(expr))])
        value = outputs.assembled(expr, [launch.to_user(storage, "", as_tensor=False) for storage in launch.run()])
        return value[()] if mutation.is_number(expr) else value

    # Errors

    def verify(self) -> None:
        """Raise now whatever the pending operations would raise because of their values."""
        if not self.requirements:
            return
        if self._tracer.has_no_data():
            checks.show_to_scan(self._tracer, self.requirements)
        elif not checks.hold(self._tracer, self.requirements):
            self._fail()
        self.requirements = []

    def _fail(self) -> None:
        """A requirement does not hold, and nothing has been written. NumPy has the last word, if it can be asked."""
        tracer = self._tracer
        tracer.abandon_recording()
        if self.can_run_eagerly and not tracer.is_dry_run:
            self._redo()
            return
        requirements, self.requirements = self.requirements, []
        failed = next((x for x in requirements if not checks.hold(tracer, [x])), requirements[0])
        earlier = dict(failed.versions)
        for memory in self.inputs.written:
            memory.expr._node = earlier.get(memory, memory.leaf)
        tracer.effects.drop_from(failed.effects)
        self.forget([lazy for lazy in self._alive.values() if lazy._number >= failed.first_lazy])
        self.can_run_eagerly = False
        tracer.journals.note_failure(failed.first_lazy)
        raise failed.error.with_traceback(traceback_at(failed.line))

    def next_number(self) -> int:
        return next(self._numbers)

    def flush_for_error(self) -> None:
        """The call is raising. Its writes are made, and no kernel is compiled for a variable that only it holds."""
        tracer = self._tracer
        if self.can_run_eagerly and tracer.may_use_numpy():
            self._redo()
            return
        tracer.local_objects.drop_unused()
        reachable = tracer.local_objects.arrays_in([*tracer.effects.values(), *tracer.local_objects])
        kept = {id(lazy) for lazy in outputs.with_parents([x for x in reachable if type(x) is LazyArray])}
        self.forget([lazy for lazy in self._alive.values() if id(lazy) not in kept])
        self.flush(is_last=True)

    # Running

    def flush(self, wanted: Sequence[Any] = (), *, is_last: bool = False, before_unseen_code: bool = False) -> None:
        """Make the pending writes, and compute each lazy array that is alive and need not stay lazy.

        What is `wanted` is computed even if it had better stay. If `before_unseen_code`, unseen code runs next.
        """
        self._tracer.local_objects.drop_unused()
        if self.is_empty():
            self.inputs.start_again()
            return
        fates = Fates(self._tracer, list(self._alive.values()), wanted, is_last)
        stored = sum(map(costs.pass_over, [*nodes_of(fates.computed), *(x.leaf for x in self.inputs.written)]))
        if not is_last and any(lazy._on_use for lazy in fates.computed):
            self._tracer.stop_recording("Python holds a number that comes from an array")
        if self._is_for_numpy(fates.computed, stored):
            self._redo()
        elif not self._launch(fates, stored, is_last, before_unseen_code):
            self._fail()

    def _is_for_numpy(self, computed: Sequence[LazyArray], stored: int) -> bool:
        tracer = self._tracer
        if any(lazy._library is not None for lazy in computed):
            tracer.stop_recording("it needs one of another library's arrays as that library would give it")
            if not self.can_run_eagerly:
                tracer.refuse(
                    DTypeError(
                        "unsupported-array",
                        "this needs an operation of the array's own library, which cannot follow a layer or a "
                        "gradient. Pass np.asarray of the array.",
                    )
                )
            return not tracer.is_dry_run
        if any(not isinstance(lazy._expr, Expr) for lazy in computed):
            tracer.stop_recording("the shape of `x[mask]` depends on the data")
            stored = tracer.costs.passes  # a kernel would compute the elements that the mask drops
        if self.can_run_eagerly and tracer.may_be_plain() and masks.select_too_few(tracer, self.masked):
            tracer.stop_recording("a mask selects few elements, and a kernel would compute them all")
            tracer.costs.passes = 0  # so nothing counts as saved
        is_cheaper = tracer.costs.saving(stored) < costs.LAUNCH or tracer.plain_reason is not None
        return is_cheaper and self.can_run_eagerly and tracer.recording is None and tracer.may_use_numpy()

    def _redo(self) -> None:
        operations, alive = self.operations, dict(self._alive)
        self._finish(alive.values())
        self.inputs.start_again()
        if failure := run_eagerly(operations, alive, may_be_handled=self._tracer.try_depth > 0):
            self._tracer.effects.drop_from(failure.effects)
            raise failure.error

    def _finish(self, done: Iterable[LazyArray]) -> None:
        self.forget(done)
        self.operations, self.requirements, self.masked, self.made_by_numpy = [], [], [], set()
        self.can_run_eagerly = not self._alive
        self._tracer.costs.operations = self._tracer.costs.passes = 0

    def _launch(self, fates: Fates, stored: int, is_last: bool, before_unseen_code: bool) -> bool:
        """False if a requirement does not hold, and then nothing has been written."""
        tracer, memories, bases = self._tracer, self.inputs, fates.bases()
        tracer.costs.add_launch(stored)
        new = self._outputs(fates)
        written = [memory for memory in memories.written if memory.is_written]
        if len(written) < len(memories.written):  # no program would check that array against the others
            tracer.stop_recording("it writes an array's own values back into it")
        if written and tracer.journals.have_assigned():  # a replay could not put that back after an error
            tracer.stop_recording("it needs a value in the middle of a forward pass that has assigned to a buffer")
        self._keep_valid(fates.staying, written, before_unseen_code)
        for_kernels = self._cut_into_chunks(new, written, is_last) if tracer.has_dask else new
        if tracer.recording and self.made_by_numpy:
            self._use_tables(for_kernels, written)
        if not self._run(for_kernels, written, is_last):
            return False
        if tracer.is_dry_run and is_last:
            return True
        tracer.journals.note_success()
        kept = [(x.owner, x.data, x.expr) for base in bases.values() if (x := memories.of(base))]
        kept += [(x.value, x.value, x.expr) for x in new if id(x.expr) in bases]
        parts = iter(new)
        for lazy in fates.computed:
            values = [next(parts).value for _ in parts_of(lazy._expr)]
            lazy._value, lazy._expr = outputs.assembled(lazy._expr, values), None
        for lazy in fates.views:
            outputs.take_view(tracer, lazy)
        self._finish(fates.computed + fates.views)
        memories.start_again([(owner, self.present(data), expr) for owner, data, expr in kept])
        return True

    def _outputs(self, fates: Fates) -> list[OutputArray]:
        """The parts of each array to compute, in order, and then the bases that only views hold."""
        as_tensors = self._tracer.gives_tensors
        new = [
            OutputArray(x, lazy, f"s{lazy._number}", as_tensors)
            for lazy in fates.computed
            for x in parts_of(lazy._expr)
        ]
        for base in [mutation.base_of(lazy._expr) for lazy in fates.dense_views]:
            if self.inputs.of(base) is None and not any(output.expr is base for output in new):
                new.append(OutputArray(base, None, f"s{self.next_number()}", as_tensors))
        return new

    def _keep_valid(
        self, staying: Sequence[LazyArray], written: Sequence[InputArray], before_unseen_code: bool
    ) -> None:
        """A formula that stays pending must not see what is written next, by this launch or by unseen code."""
        tracer, marks = self._tracer, open_marks.get()
        if marks and not with_history(arrays := [memory.expr._node for memory in written]).isdisjoint(arrays):
            tracer.refuse_to_lose_gradient(
                "it is written into an array from outside or from NumPy, which must now get its values. "
                "Write `a = a * w` for `a *= w`"
            )
        roots = [*nodes_of(staying), *(marks or ())]
        changing = None if before_unseen_code else {id(memory.leaf.value) for memory in written}
        for memory in written if roots else ():  # the leaf that a write goes to must stay the real array
            memory.leaf = constants.Varying(memory.leaf.typed, (), memory.leaf.value)
        if copy_leaves(roots, changing):
            tracer.stop_recording("it writes to an array that a pending formula reads")

    def _use_tables(self, new: Sequence[OutputArray], written: Sequence[InputArray]) -> None:
        roots = [*(output.root for output in new), *(memory.expr._node for memory in written)]
        nodes = iter(constants.with_tables(roots, self.made_by_numpy))
        for output in new:
            output.root = next(nodes)
        for memory in written:
            memory.expr._node = next(nodes)

    def _cut_into_chunks(
        self, new: Sequence[OutputArray], written: Sequence[InputArray], is_last: bool
    ) -> list[OutputArray]:
        """Give Dask arrays to the outputs that depend on one. The rest are left."""
        chunked = [output for output in new if output.is_chunked(is_last)]
        if any(output.lazy is not None and output.lazy._expr is not output.expr for output in chunked):
            self._tracer.refuse_without_data("the shape of `x[mask]` depends on the data")
        arrays = launching.as_dask_arrays(self._tracer, [output.root for output in chunked], written)
        for output, array in zip(chunked, arrays, strict=True):
            output.value = array
        self.requirements = [x for x in self.requirements if not launching.depends_on_dask(x.holds()._node)]
        return [output for output in new if output not in chunked]

    def _run(self, new: Sequence[OutputArray], written: Sequence[InputArray], is_last: bool) -> bool:
        tracer, roots = self._tracer, [output.root for output in new]
        only_plans, tested = tracer.is_dry_run and is_last, []
        if tracer.has_no_data():
            self.verify()
        if self.requirements and checks.need_own_test(tracer, self.requirements, roots, written):
            if not checks.hold(tracer, self.requirements, only_plans):
                return False
            tested, self.requirements = checks.on_host(self.requirements), []
        if not (roots or written):
            return True
        if only_plans:
            GraphLaunch(tracer, roots, written, is_last, tested).explain(may_fail=bool(self.requirements))
            return True
        shadowed, written = (written, []) if tracer.is_dry_run else ([], written)
        launch = GraphLaunch(tracer, [*roots, *(memory.expr._node for memory in shadowed)], written, is_last, tested)
        names = [*(output.name for output in new), *(f"s{self.next_number()}" for _ in shadowed)]
        try:
            made = launch.run(names, may_fail=bool(self.requirements))
            if made and (
                tracer.effects.pending or tracer.journals.need_outcome() or not (is_last and tracer.gives_tensors)
            ):
                launch.confirm(made[0], names[0])  # the function has more to do than to return these tensors
        except ExprcError as error:
            if error.code in checks.FAULTS and self.requirements and not checks.hold(tracer, self.requirements):
                return False
            self._finish(list(self._alive.values()))
            self.inputs.start_again()
            tracer.effects.drop_from(0)  # none of the writes was made, and the stores may count on them
            tracer.journals.note_failure()
            tracer.refuse(error)
        storages = iter(made)
        for output in new:
            output.finish(tracer, launch.to_user(next(storages), output.name, tracer.gives_tensors))
        for memory, name in zip(shadowed, names[len(new) :], strict=True):
            array = launch.to_user(next(storages), name, as_tensor=type(memory.data) is Tensor)
            self._shadows[id(memory.owner)] = memory.owner, array
            if tracer.recording:  # a replay would have written here
                tracer.recording.sources.remember(array, name)
                tracer.recording.written_arrays.append(memory.data)
        return True
