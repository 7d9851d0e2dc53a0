"""Holds the operations that a call has made on lazy arrays and has not yet run, and decides how they are run.

The work is kept in two forms. Each lazy array has a formula, and a flush compiles the formulas of those that are still
alive into kernels. The calls are also listed in order, so that NumPy can run them eagerly instead.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from exprc.array import mutation
from exprc.array.differentiating import without_value
from exprc.array.expr import Expr
from exprc.errors import DTypeError
from exprc.ir.graph.bodies import inside_bodies
from exprc.ir.graph.nodes import Node
from exprc.passes.blocks import has_control_flow
from exprc.tracing import costs
from exprc.tracing.frames import traceback_at
from exprc.tracing.pending import masks, outputs
from exprc.tracing.pending.eager import PendingOperation, run_eagerly
from exprc.tracing.pending.flush import KernelFlush
from exprc.tracing.pending.inputs import InputArrays
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.pending.outputs import LiveArrays, nodes_of, parts_of
from exprc.tracing.pending.requirements import Requirement, all_hold, plan_every_test
from exprc.tracing.values.proxies import LazyArray, to_real

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_NEEDS_VALUES = "Python needs the values of an array"


class PendingWork:
    """This holds the pending work of one traced call."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._numbers = itertools.count()
        # These are the uncomputed lazy arrays, by number. One that the function has dropped is never stored.
        self._alive: weakref.WeakValueDictionary[int, LazyArray] = weakref.WeakValueDictionary()
        self.inputs = InputArrays()
        self.operations: list[PendingOperation] = []
        self.requirements: list[Requirement] = []
        self.masked: list[masks.MaskedOperation] = []
        # These are the results of functions such as `np.arange`. A replay may hold them as constant tables.
        self.made_by_numpy: set[Node] = set()
        # This is true while every pending operation means the same on real arrays.
        self.can_run_eagerly = True
        # A dry run writes nothing. This has each array that it would have written, and what that would now hold.
        self._shadows: dict[int, tuple[Any, Any]] = {}

    # Lazy arrays

    def next_number(self) -> int:
        """Return a number that is above that of every lazy array so far, and below that of every later one."""
        return next(self._numbers)

    def new_lazy(self, expr: Any, *, is_dsl: bool, is_dense: bool, library: Any = None) -> LazyArray:
        lazy = LazyArray(expr, self.next_number(), is_dsl=is_dsl, is_dense=is_dense, library=library)
        self._alive[lazy._number] = lazy
        if profiler := self._tracer.profiler:
            profiler.note_nodes(nodes_of([lazy]), self._tracer.line())
        return lazy

    def __contains__(self, lazy: LazyArray) -> bool:
        return lazy._number in self._alive

    def is_empty(self) -> bool:
        return not (self.operations or self._alive or self.inputs.written)

    def _forget(self, lazies: Iterable[LazyArray]) -> None:
        """Take lazy arrays out of the work, because they need not or cannot be computed."""
        for lazy in lazies:
            self._alive.pop(lazy._number, None)

    def alive(self) -> list[LazyArray]:
        return list(self._alive.values())

    def forget_from(self, first_number: int) -> None:
        """Drop all the lazy arrays from this number on."""
        self._forget([lazy for lazy in self._alive.values() if lazy._number > first_number])

    def forget_cotangents(self) -> None:
        """Drop what a hand-written `backward` has made of its gradient, which has values only in the backward pass."""
        alive = list(self._alive.values())
        unknown = without_value(nodes_of(alive))
        self._forget([lazy for lazy in alive if not unknown.isdisjoint(nodes_of([lazy]))])

    def forget_placeholders(self, first_number: int) -> None:
        """Drop the lazy arrays from this number on that belong to a trip of a loop whose body has been built."""
        recent = [lazy for lazy in self._alive.values() if lazy._number > first_number]
        unknown = inside_bodies(nodes_of(recent))
        self._forget([lazy for lazy in recent if not unknown.isdisjoint(nodes_of([lazy]))])

    def finish(self, done: Iterable[LazyArray]) -> None:
        """Note that the pending operations have run. The lazy arrays that are not `done` keep their formulas."""
        self._forget(done)
        self.operations, self.requirements, self.masked, self.made_by_numpy = [], [], [], set()
        self.can_run_eagerly = not self._alive  # The calls that made the remaining ones are no longer listed.
        self._tracer.costs.operations = self._tracer.costs.passes = 0

    def discard(self) -> None:
        """Drop all the pending work, including its writes."""
        self.finish(list(self._alive.values()))
        self.inputs.reset()

    # Looking at values

    def shadow(self, array: Any, contents: Any) -> None:
        """Note what a dry run would have written to the array."""
        self._shadows[id(array)] = array, contents

    def present(self, value: Any) -> Any:
        """Return the real value, or in its place what a dry run would have written to it."""
        value = to_real(value)
        return self._shadows[id(value)][1] if id(value) in self._shadows else value

    def peek(self, expr: Any) -> Any:
        """Return the present value of an expression, on the host. Nothing else is computed, and nothing is written."""
        self._tracer.leave_trip(_NEEDS_VALUES)
        self.verify()
        launch = GraphLaunch(self._tracer, [*map(outputs.root_of, parts_of(expr))])
        parts = [launch.user_array(storage, "", as_tensor=False) for storage in launch.run()]
        value = outputs.assemble(expr, parts)
        return value[()] if mutation.is_number(expr) else value

    # Flushing

    def flush(self, wanted: Sequence[Any] = (), *, is_last: bool = False, before_unseen_code: bool = False) -> None:
        """Make the pending writes, and compute each lazy array that is alive and need not stay lazy.

        What is `wanted` is computed even if it had better stay lazy. The last flush of a call wants everything.
        """
        self._tracer.leave_trip(_NEEDS_VALUES)
        self._tracer.local_objects.drop_unused()
        if self.is_empty():
            self.inputs.reset()
            return
        live = LiveArrays(self._tracer, list(self._alive.values()), wanted, is_last)
        stored = [*nodes_of(live.computed), *(target.leaf for target in self.inputs.written)]
        store_cost = sum(map(costs.pass_over, stored))
        if not is_last and any(lazy._on_use for lazy in live.computed):
            self._tracer.stop_recording("Python holds a number that comes from an array")
        if self._is_for_numpy(live.computed, store_cost):
            self._run_eagerly()
            return
        self._tracer.costs.add_launch(store_cost)
        roots = [*nodes_of(live.computed), *(target.expr._node for target in self.inputs.written)]
        try:
            has_succeeded = KernelFlush(self._tracer, live, is_last, before_unseen_code).run()
        except BaseException:
            if has_control_flow(
                roots
            ):  # After Ctrl-C the call makes its pending writes, but a loop must not run again.
                self.discard()
            raise
        if not has_succeeded:
            self._fail()

    def _is_for_numpy(self, computed: Sequence[LazyArray], store_cost: int) -> bool:
        """Return whether to run the work eagerly, and end the recording if the work is of a kind that cannot replay."""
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
            store_cost = tracer.costs.passes  # A kernel would compute the elements that the mask drops.
        if self.can_run_eagerly and tracer.may_be_plain() and masks.select_too_few(tracer, self.masked):
            tracer.stop_recording("a mask selects few elements, and a kernel would compute them all")
            tracer.costs.passes = 0  # Now nothing counts as saved.
        is_cheaper = tracer.costs.saving(store_cost) < costs.LAUNCH or tracer.plain_reason is not None
        return is_cheaper and self.can_run_eagerly and tracer.recording is None and tracer.may_use_numpy()

    def _run_eagerly(self) -> None:
        operations, alive = self.operations, dict(self._alive)
        self.discard()
        if failure := run_eagerly(operations, alive, may_be_handled=self._tracer.try_depth > 0):
            self._tracer.effects.drop_from(failure.stores_before)
            raise failure.error

    # Errors

    def verify(self) -> None:
        """Raise now whatever the pending operations would raise because of their values."""
        self._tracer.leave_trip("it has `try` or `with`")
        if not self.requirements:
            return
        if self._tracer.has_no_data():
            plan_every_test(self._tracer, self.requirements)
        elif not all_hold(self._tracer, self.requirements):
            self._fail()
        self.requirements = []

    def _fail(self) -> None:
        """Deal with a requirement that does not hold, before anything has been written.

        NumPy has the last word if it can run the work. Otherwise the work is cut back to what came before the failing
        operation, and exprc's own error is raised.
        """
        tracer = self._tracer
        tracer.abandon_recording()
        if self.can_run_eagerly and not tracer.is_dry_run:
            self._run_eagerly()
            return
        requirements, self.requirements = self.requirements, []
        failing = (requirement for requirement in requirements if not all_hold(tracer, [requirement]))
        failed = next(failing, requirements[0])
        versions = dict(failed.versions)
        for target in self.inputs.written:
            target.expr._node = versions.get(target, target.leaf)
        tracer.effects.drop_from(failed.stores_before)
        self._forget([lazy for lazy in self._alive.values() if lazy._number >= failed.first_lazy])
        self.can_run_eagerly = False
        tracer.journals.note_failure(failed.first_lazy)
        raise failed.error.with_traceback(traceback_at(failed.line))

    def flush_for_error(self) -> None:
        """Make the writes of a call that is raising. No kernel is compiled for an array that only a variable holds."""
        tracer = self._tracer
        if self.can_run_eagerly and tracer.may_use_numpy():
            self._run_eagerly()
            return
        tracer.local_objects.drop_unused()
        reachable = tracer.local_objects.arrays_in([*tracer.effects.values(), *tracer.local_objects])
        kept = outputs.with_bases([array for array in reachable if type(array) is LazyArray])
        kept_ids = set(map(id, kept))
        self._forget([lazy for lazy in self._alive.values() if id(lazy) not in kept_ids])
        self.flush(is_last=True)
