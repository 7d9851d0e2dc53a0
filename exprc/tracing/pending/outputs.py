"""What becomes of each lazy array when the pending work runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.differentiating import open_marks, with_history
from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.ir.builders.grid import fit, widened_shape
from exprc.ir.graph.nodes import Node
from exprc.tracing.pending import launching, layouts
from exprc.tracing.replay.steps import ReplayStep
from exprc.tracing.values.proxies import LazyArray, tree_leaves, tree_map

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def parts_of(expr: Any) -> list[Expr]:
    """The arrays to compute for an expression, or for a selection by a mask."""
    return [expr] if isinstance(expr, Expr) else [expr._values, expr._mask]


def nodes_of(lazies: Sequence[LazyArray]) -> list[Node]:
    return [part._node for lazy in lazies for part in parts_of(lazy._expr)]


def root_of(expr: Expr) -> Node:
    return fit(expr._node, widened_shape(expr._node))


def assembled(expr: Any, parts: Sequence[Any]) -> Any:
    """The value of an expression or a selection, from those of its parts."""
    if isinstance(expr, Expr):
        return parts[0]
    values, mask = parts
    key: Any = (*[slice(None)] * expr._selected_axis, np.asarray(mask))
    chosen = np.asarray(values)[key]
    return values.engine.from_matrix(chosen) if type(values) is Tensor else chosen


def with_parents(lazies: Sequence[LazyArray]) -> list[LazyArray]:
    """These lazy arrays, and those that they are views of."""
    found = list(lazies)
    for lazy in found:
        found += [x for x in tree_leaves(lazy._origin.args) if type(x) is LazyArray] if lazy._origin else []
    return found


class Fates:
    """The lazy arrays that are alive, by what becomes of each."""

    def __init__(self, tracer: Tracer, alive: Sequence[LazyArray], wanted: Sequence[Any], is_last: bool) -> None:
        self.computed: list[LazyArray] = []
        self.views: list[LazyArray] = []  # which NumPy takes of the real arrays afterwards
        self.dense_views: list[
            LazyArray
        ] = []  # which stay lazy, because a tensor has no views. Their bases become real
        self.staying: list[LazyArray] = []
        tied = with_history(nodes_of(alive)) if open_marks.get() else set()
        wanted_ids = {id(array) for array in wanted}
        for lazy in alive:
            expr, nodes, may_stay = lazy._expr, nodes_of([lazy]), not (is_last or id(lazy) in wanted_ids)
            is_formula = any(node.type.weak or node.type.grid for node in nodes)  # whose values would mean less
            is_chunked = tracer.has_dask and any(map(launching.depends_on_dask, nodes))
            if not tied.isdisjoint(nodes) or (may_stay and (is_formula or is_chunked)):
                self.staying.append(lazy)
            elif lazy._origin is not None:
                self.views.append(lazy)
            elif may_stay and isinstance(expr, Expr) and mutation.base_of(expr) is not expr:
                self.dense_views.append(lazy)
            else:
                self.computed.append(lazy)

    def bases(self) -> dict[int, Expr]:
        """By identity, the arrays that lazy ones still show afterwards."""
        parts = [part for lazy in (*self.dense_views, *self.staying) for part in parts_of(lazy._expr)]
        return {id(base): base for base in map(mutation.base_of, parts)}


class OutputArray:
    """A new array. It is computed with its axes in the order in which NumPy would have laid them out."""

    def __init__(self, expr: Expr, lazy: LazyArray | None, name: str, as_tensor: bool) -> None:
        self.expr, self.lazy, self._as_tensor = expr, lazy, as_tensor
        self.name = name  # of its variable in the replay
        is_ordered = not as_tensor and lazy is not None and not lazy._is_dense and lazy._expr is expr
        self._order = layouts.memory_order(expr) if is_ordered else None
        self.root = layouts.turned(root_of(expr), self._order) if self._order else root_of(expr)
        self.value: Any = None

    def is_chunked(self, is_last: bool) -> bool:
        """Whether it depends on a Dask array, or is a result that was made like one."""
        return launching.depends_on_dask(self.root) or (is_last and self.lazy is not None and self.lazy._is_dense)

    def finish(self, tracer: Tracer, array: Any) -> None:
        suffix, is_pythons = "", self.lazy is not None and self.lazy._on_use is not None
        if self._order:
            axes = tuple(map(self._order.index, range(len(self._order))))
            array, suffix = array.transpose(axes), f".transpose{axes}"
        elif mutation.is_number(self.expr) and not self._as_tensor:
            array, suffix = (array.item(), ".item()") if is_pythons else (array[()], "[()]")
        if recording := tracer.recording:
            if suffix:
                recording.steps.append(ReplayStep(f"{self.name} = {self.name}{suffix}"))
            array = array if is_pythons else recording.step_result(array, self.name)
        self.value = array


def take_view(tracer: Tracer, lazy: LazyArray) -> None:
    """Give a view its value, by the call that took it, now on the real arrays."""
    origin, name = lazy._origin, f"s{lazy._number}"
    assert origin is not None
    with tracer.recorded() as recording:
        call = recording.sources.call(origin.function, origin.args, origin.kwargs)
        recording.steps.append(ReplayStep(f"{name} = {call}{''.join(f'[{number}]' for number in origin.place)}"))
    kwargs = {key: tree_map(tracer.work.present, value) for key, value in origin.kwargs.items()}
    view = origin.function(*tree_map(tracer.work.present, origin.args), **kwargs)
    for number in origin.place:
        view = view[number]
    lazy._value, lazy._origin, lazy._expr = view, None, None
    if tracer.recording and not tracer.recording.sources.variable_of(view):
        tracer.recording.sources.remember(view, name)
