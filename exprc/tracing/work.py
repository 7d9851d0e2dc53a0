"""The operations that a call has made on lazy arrays, and has not yet run."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array import constants, mutation
from exprc.array.differentiating import open_marks, with_history
from exprc.array.expr import Expr
from exprc.engines.records import Device
from exprc.engines.tensor import Tensor
from exprc.errors import ExprcError
from exprc.ir.build.grid import fit, widened_shape
from exprc.ir.nodes import Node
from exprc.tracing import checks, costs, launching, layouts
from exprc.tracing.checks import Requirement
from exprc.tracing.frames import traceback_at
from exprc.tracing.launching import Launch
from exprc.tracing.memory import Memories, Memory, copy_leaves
from exprc.tracing.recording import Step
from exprc.tracing.redo import Operation, redo
from exprc.tracing.tape import with_values
from exprc.tracing.values import Lazy

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class _Sorted(NamedTuple):
    """The lazy arrays that are alive, by what becomes of each."""

    computed: list[Lazy]
    views: list[Lazy]  # which NumPy takes of the real arrays afterwards
    dense_views: list[Lazy]  # which stay lazy, because a tensor has no views. Their bases become real
    staying: list[Lazy]


class Work:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._numbers = itertools.count()
        self._alive: weakref.WeakValueDictionary[int, Lazy] = weakref.WeakValueDictionary()
        self.memories = Memories()
        self.operations: list[Operation] = []
        self.requirements: list[Requirement] = []
        self.made_by_numpy: set[Node] = set()
        self.can_redo = True  # every pending operation means the same on real arrays
        self.shadows: dict[
            int, tuple[Any, Any]
        ] = {}  # for `explain`: each array that is written, and what it would hold

    def new_lazy(self, expr: Any, *, is_dsl: bool, is_dense: bool, library: Any = None) -> Lazy:
        number = next(self._numbers)
        lazy = self._alive[number] = Lazy(expr, number, is_dsl=is_dsl, is_dense=is_dense, library=library)
        return lazy

    def __contains__(self, number: int) -> bool:
        return number in self._alive

    def forget(self, lazies: Iterable[Lazy]) -> None:
        """These will never be computed."""
        for lazy in lazies:
            self._alive.pop(lazy._number, None)

    def is_empty(self) -> bool:
        return not (self.operations or self._alive or self.memories.written)

    def peek(self, expr: Any) -> Any:
        """The present value of an expression, on the host. Nothing else is computed, and nothing is written."""
        self.verify()
        launch = Launch(self._tracer, [*map(_root, _parts(expr))])
        parts = [launch.to_user(storage, "", as_tensor=False) for storage in launch.run()]
        return _selected(expr, *parts) if len(parts) > 1 else parts[0][()] if mutation.is_number(expr) else parts[0]

    # Errors

    def verify(self) -> None:
        """Raise now whatever the pending operations would raise because of their values."""
        if self.requirements and not self._tracer.has_no_data():
            requirements, self.requirements = self.requirements, []
            if not checks.hold(self._tracer, requirements):
                self._fail(requirements)

    def _fail(self, requirements: Sequence[Requirement]) -> None:
        tracer = self._tracer
        tracer.abandon_recording()
        if self.can_redo and not tracer.is_explaining:
            self._redo()
            return
        failed = next((x for x in requirements if not checks.hold(tracer, [x])), requirements[0])
        earlier = dict(failed.versions)
        for memory in self.memories.written:
            memory.expr._node = earlier.get(memory, memory.leaf)
        tracer.effects.drop_from(failed.effects)
        if not tracer.protected:  # nothing will catch the error, so no variable is needed again
            self._alive.clear()
        raise failed.error.with_traceback(traceback_at(failed.line))

    # Running

    def flush(self, wanted: Sequence[Any] = (), *, is_last: bool = False, is_exposed: bool = False) -> None:
        """Make the pending writes, and compute each lazy array that is alive and need not stay lazy.

        What is `wanted` is computed even if it had better stay. If `is_exposed`, unseen code runs next.
        """
        self._tracer.own.drop_unused()
        if self.is_empty():
            self.memories.start_again()
            return
        lazies = self._sorted({id(x) for x in wanted}, is_last)
        stored = sum(math.prod(part._node.shape) for lazy in lazies.computed for part in _parts(lazy._expr))
        stored += sum(memory.expr.size for memory in self.memories.written)
        if self._needs_numpy(lazies.computed, stored, is_last):
            self._redo()
            return
        self._tracer.costs.add_launch(stored)
        try:
            self._launch(lazies, is_last, is_exposed)
        except _Failed as failure:
            requirements = failure.args[0]
        else:
            return
        self._fail(requirements)

    def flush_for_error(self) -> None:
        """The call is raising. Its writes and stores are made, and only NumPy is asked for its other variables."""
        tracer = self._tracer
        if self.can_redo and tracer.may_use_numpy():
            self._redo()
            return
        kept = {id(x) for x in tracer.own.arrays_in(tracer.effects.values())}
        for lazy in list(self._alive.values()):
            if id(lazy) in kept:
                kept.update(map(id, _parents(lazy)))
        self.forget([x for x in self._alive.values() if id(x) not in kept])
        self.flush(is_last=True)

    def _sorted(self, wanted: set[int], is_last: bool) -> _Sorted:
        alive, lazies = list(self._alive.values()), _Sorted([], [], [], [])
        tied = (
            with_history([part._node for lazy in alive for part in _parts(lazy._expr)]) if open_marks.get() else set()
        )
        for lazy in alive:
            expr, must_run = lazy._expr, is_last or id(lazy) in wanted
            nodes = [part._node for part in _parts(expr)]
            is_formula = any(node.type.weak or node.type.grid for node in nodes)  # whose values would mean less
            is_chunked = self._tracer.is_chunked and any(map(launching.is_chunked, nodes))
            if not tied.isdisjoint(nodes) or (not must_run and (is_formula or is_chunked)):
                lazies.staying.append(lazy)
            elif lazy._origin is not None:
                lazies.views.append(lazy)
            elif not must_run and isinstance(expr, Expr) and mutation.base_of(expr) is not expr:
                lazies.dense_views.append(lazy)
            else:
                lazies.computed.append(lazy)
        return lazies

    def _needs_numpy(self, computed: Sequence[Lazy], stored: int, is_last: bool) -> bool:
        tracer = self._tracer
        if any(lazy._library is not None for lazy in computed):
            tracer.stop_recording("it gives one of another library's arrays to code that exprc cannot see into")
            if not self.can_redo:
                tracer.refuse_library()
            return not tracer.is_explaining
        if any(not isinstance(lazy._expr, Expr) for lazy in computed):
            tracer.stop_recording("the shape of `x[mask]` depends on the data")
            stored = tracer.costs.passes
        is_cheaper = tracer.costs.saving(stored) < costs.LAUNCH or tracer.is_turning_plain
        return is_cheaper and self.can_redo and tracer.recording is None and tracer.may_use_numpy()

    def _redo(self) -> None:
        operations, alive = self.operations, dict(self._alive)
        self._finish(alive.values())
        self.memories.start_again()
        if failure := redo(operations, alive):
            self._tracer.effects.drop_from(failure.effects)
            raise failure.error

    def _finish(self, done: Iterable[Lazy]) -> None:
        self.forget(done)
        self.operations, self.requirements, self.made_by_numpy = [], [], set()
        self.can_redo = not self._alive
        self._tracer.costs.operations = self._tracer.costs.passes = 0

    def _launch(self, lazies: _Sorted, is_last: bool, is_exposed: bool) -> None:
        tracer, memories = self._tracer, self.memories
        outputs = [_Output(part, lazy, tracer.gives_tensors) for lazy in lazies.computed for part in _parts(lazy._expr)]
        bases = {id(base): base for lazy in lazies.dense_views + lazies.staying for base in _bases(lazy)}
        hidden = {id(mutation.base_of(lazy._expr)) for lazy in lazies.dense_views} - {id(x.expr) for x in outputs}
        outputs += [_Output(bases[key], None, tracer.gives_tensors) for key in hidden if not memories.of(bases[key])]
        written = [memory for memory in memories.written if memory.is_written]
        self._keep_valid(lazies.staying, written, is_exposed)
        if tracer.is_chunked:
            outputs = self._cut_into_chunks(outputs, written)
        if tracer.is_explaining and is_last:
            if outputs or written:
                Launch(tracer, [output.root for output in outputs], written, is_last).explain()
            return
        self._run(outputs, written, is_last)
        kept = [(x.owner, x.data, x.expr) for base in bases.values() if (x := memories.of(base))]
        kept += [(x.value, x.value, x.expr) for x in outputs if id(x.expr) in bases]
        for _, group in itertools.groupby(outputs, lambda output: id(output.lazy)):
            _bind([*group])
        for lazy in lazies.views:
            self._take_view(lazy)
        self._finish(lazies.computed + lazies.views)
        memories.start_again((owner, self.shadows.get(id(owner), (owner, data))[1], expr) for owner, data, expr in kept)

    def _keep_valid(self, staying: Sequence[Lazy], written: Sequence[Memory], is_exposed: bool) -> None:
        tracer, marks = self._tracer, open_marks.get()
        if marks and is_exposed:
            arrays = [memory.expr._node for memory in written if type(memory.data) is not Tensor]
            if not with_history(arrays).isdisjoint(arrays):
                tracer.refuse_to_lose_gradient(
                    "code that exprc cannot see into could read an array that it is written to"
                )
        roots = [*(part._node for lazy in staying for part in _parts(lazy._expr)), *(marks or ())]
        changing = None if is_exposed else {id(memory.leaf.value) for memory in written}
        # The leaf that a write goes to must stay the real array.
        for memory in written if roots else ():
            memory.leaf = constants.Varying(memory.leaf.step, (), memory.leaf.value)
        if copy_leaves(roots, changing):
            tracer.stop_recording("it writes to an array that a pending formula reads")

    def _run(self, outputs: Sequence[_Output], written: Sequence[Memory], is_last: bool) -> None:
        tracer, requirements = self._tracer, self.requirements
        if tracer.recording and self.made_by_numpy:
            nodes = constants.with_tables(
                [*(x.root for x in outputs), *(x.expr._node for x in written)], self.made_by_numpy
            )
            for output, node in zip(outputs, nodes, strict=False):
                output.root = node
            for memory, node in zip(written, nodes[len(outputs) :], strict=True):
                memory.expr._node = node
        roots = [output.root for output in outputs]
        if requirements and self._needs_own_check(roots, written):
            self.requirements = []
            if not checks.hold(tracer, requirements):
                raise _Failed(requirements)
        if tracer.is_explaining:  # the writes go to new arrays, which the rest of the call then reads
            roots, shadowed, written = [*roots, *(memory.expr._node for memory in written)], written, []
        if not (roots or written):
            return
        launch = Launch(tracer, roots, written, is_last)
        names = [f"s{x.lazy._number}" if x.lazy is not None else self._new_name() for x in outputs]
        names += [self._new_name() for _ in roots[len(outputs) :]]
        try:
            new = launch.run(names, may_fail=bool(self.requirements))
        except ExprcError as error:
            if error.code in checks.FAULTS and self.requirements and not checks.hold(tracer, self.requirements):
                raise _Failed(self.requirements) from None
            self._finish(list(self._alive.values()))
            self.memories.start_again()
            tracer.refuse(error)
        for output, storage, name in zip(outputs, new, names, strict=False):
            output.finish(tracer, launch.to_user(storage, name, tracer.gives_tensors), name)
        for memory, storage in zip(shadowed, new[len(outputs) :], strict=True) if tracer.is_explaining else ():
            self.shadows[id(memory.owner)] = memory.owner, launch.to_user(storage, "", type(memory.data) is Tensor)

    def _new_name(self) -> str:
        return f"s{next(self._numbers)}"

    def _needs_own_check(self, roots: Sequence[Node], written: Sequence[Memory]) -> bool:
        tracer = self._tracer
        if tracer.has_no_data():
            return False
        if tracer.engine().device() is not Device.CPU:  # a check waits for the device
            return bool(written or tracer.effects.pending or not tracer.gives_tensors)
        return bool(written) or not checks.tested_by_kernels(self.requirements, roots)

    def _cut_into_chunks(self, outputs: list[_Output], written: Sequence[Memory]) -> list[_Output]:
        """Give Dask arrays to the outputs that depend on one. The rest are left."""
        chunked = [output for output in outputs if launching.is_chunked(output.root)]
        arrays = launching.as_dask_arrays(self._tracer, [output.root for output in chunked], written)
        for output, array in zip(chunked, arrays, strict=True):
            if not isinstance(output.lazy._expr, Expr):  # type: ignore[union-attr]
                self._tracer.refuse_without_data("the shape of `x[mask]` depends on the data")
            output.lazy._value = array  # type: ignore[union-attr]
        self.requirements = [x for x in self.requirements if not launching.is_chunked(x.holds()._node)]
        return [output for output in outputs if output not in chunked]

    def _take_view(self, lazy: Lazy) -> None:
        origin, name = lazy._origin, f"s{lazy._number}"
        assert origin is not None
        if self._tracer.recording:
            with self._tracer.recorded() as recording:
                place = "".join(f"[{number}]" for number in origin.place)
                recording.steps.append(
                    Step(f"{name} = {recording.call(origin.function, origin.args, origin.kwargs)}{place}")
                )
        kwargs = {key: self._shadowed(value) for key, value in origin.kwargs.items()}
        view = origin.function(*self._shadowed(origin.args), **kwargs)
        for number in origin.place:
            view = view[number]
        lazy._value, lazy._origin = view, None
        if self._tracer.recording and not self._tracer.recording.known(view):
            self._tracer.recording.remember(view, name)

    def _shadowed(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._shadowed, value))
        return self.shadows.get(id(value := with_values(value)), (value, value))[1]


class _Failed(Exception):
    """Some of the requirements in the argument do not hold, and nothing has been written."""


class _Output:
    """A new array. It is computed with its axes in the order in which NumPy would have laid them out."""

    def __init__(self, expr: Expr, lazy: Lazy | None, as_tensor: bool) -> None:
        self.expr, self.lazy, self._as_tensor = expr, lazy, as_tensor
        is_ordered = not as_tensor and lazy is not None and not lazy._is_dense and lazy._expr is expr
        self._order = layouts.memory_order(expr) if is_ordered else None
        self.root = layouts.turned(_root(expr), self._order) if self._order else _root(expr)
        self.value: Any = None

    def finish(self, tracer: Tracer, array: Any, name: str) -> None:
        suffix = ""
        if self._order:
            axes = tuple(map(self._order.index, range(len(self._order))))
            array, suffix = array.transpose(axes), f".transpose{axes}"
        elif mutation.is_number(self.expr) and not self._as_tensor:
            array, suffix = array[()], "[()]"
        if recording := tracer.recording:
            recording.steps += [Step(f"{name} = {name}{suffix}")] if suffix else []
            array = recording.made(array, name)
        self.value = array


def _bind(parts: Sequence[_Output]) -> None:
    if (lazy := parts[0].lazy) is not None:
        values = [part.value for part in parts]
        lazy._value = values[0] if isinstance(lazy._expr, Expr) else _selected(lazy._expr, *values)
        lazy._expr = None


def _parts(expr: Any) -> list[Expr]:
    """The arrays to compute for an expression, or for a selection by a mask."""
    return [expr] if isinstance(expr, Expr) else [expr._values, expr._mask]


def _bases(lazy: Lazy) -> list[Expr]:
    return [mutation.base_of(part) for part in _parts(lazy._expr)]


def _parents(lazy: Lazy) -> list[Lazy]:
    """The lazy arrays that a view is taken from, directly or not."""
    pending, found = [*(lazy._origin.args if lazy._origin else ())], []
    while pending:
        if type(value := pending.pop()) is Lazy:
            found += [value, *_parents(value)]
        elif type(value) in (tuple, list):
            pending += value
    return found


def _root(expr: Expr) -> Node:
    return fit(expr._node, widened_shape(expr._node))


def _selected(selection: Any, values: Any, mask: Any) -> Any:
    chosen = np.asarray(values)[(*[slice(None)] * selection._at, np.asarray(mask))]
    return values.engine.from_matrix(chosen) if type(values) is Tensor else chosen
