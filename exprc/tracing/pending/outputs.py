"""Decides what a flush does with each lazy array, and gives those that it computes the form that NumPy would have.

A lazy array's formula has one or two *parts*, which are what kernels compute. An expression is its own part. The shape
of a selection `x[mask]` depends on the data, so its parts are all the values and the mask. NumPy selects afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array import mutation
from exprc.array.differentiating import open_marks, with_history
from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.ir.builders.grid import fit, widened_shape
from exprc.ir.graph.bodies import inside_bodies
from exprc.ir.graph.nodes import Node
from exprc.tracing.pending import layouts
from exprc.tracing.pending.dask_results import depends_on_dask
from exprc.tracing.replay.sources import lazy_variable
from exprc.tracing.replay.steps import ReplayStep
from exprc.tracing.values.proxies import LazyArray, tree_leaves, tree_map

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def parts_of(expr: Any) -> list[Expr]:
    return [expr] if isinstance(expr, Expr) else [expr._values, expr._mask]


def nodes_of(lazies: Sequence[LazyArray]) -> list[Node]:
    """Return the node of each part of each lazy array."""
    return [part._node for lazy in lazies for part in parts_of(lazy._expr)]


def root_of(part: Expr) -> Node:
    """Return the node to compute for a part. A formula of grid indices gets a definite shape here."""
    return fit(part._node, widened_shape(part._node))


def assemble(expr: Any, parts: Sequence[Any]) -> Any:
    """Return the value of an expression or a selection, given the values of its parts."""
    if isinstance(expr, Expr):
        return parts[0]
    values, mask = parts
    leading_axes = [slice(None) for _ in range(expr._selected_axis)]
    key: Any = (*leading_axes, np.asarray(mask))
    selected = np.asarray(values)[key]
    return values.engine.from_matrix(selected) if type(values) is Tensor else selected


class LiveArrays:
    """The lazy arrays that are alive at a flush, sorted by what becomes of each."""

    def __init__(self, tracer: Tracer, alive: Sequence[LazyArray], wanted: Sequence[Any], is_last: bool) -> None:
        self.computed: list[LazyArray] = []
        # NumPy takes these views of the real arrays afterwards.
        self.views: list[LazyArray] = []
        # These views stay lazy, because a tensor has no views. Their bases become real.
        self.dense_views: list[LazyArray] = []
        # These keep their formulas: a gradient passes through them, they belong to the body of a loop, or they are
        # better left until they are wanted.
        self.staying: list[LazyArray] = []
        must_stay = with_history(nodes_of(alive)) if open_marks.get() else set()
        must_stay |= inside_bodies(nodes_of(alive)) if tracer.body_depth else set()
        wanted_ids = {id(array) for array in wanted}
        for lazy in alive:
            expr, nodes = lazy._expr, nodes_of([lazy])
            may_stay = not (is_last or id(lazy) in wanted_ids)
            # Values would fix the dtype of a weak formula, and the shape of a formula of grid indices.
            is_adaptable = any(node.type.weak or node.type.grid for node in nodes)
            is_for_dask = tracer.has_dask and any(map(depends_on_dask, nodes))
            if not must_stay.isdisjoint(nodes) or (may_stay and (is_adaptable or is_for_dask)):
                self.staying.append(lazy)
            elif lazy._origin is not None:
                self.views.append(lazy)
            elif may_stay and isinstance(expr, Expr) and mutation.base_of(expr) is not expr:
                self.dense_views.append(lazy)
            else:
                self.computed.append(lazy)

    def bases_still_shown(self) -> dict[int, Expr]:
        """Return the bases of the arrays that stay lazy, by identity."""
        parts = [part for lazy in (*self.dense_views, *self.staying) for part in parts_of(lazy._expr)]
        return {id(base): base for base in map(mutation.base_of, parts)}


class OutputArray:
    """This is a new array that a flush computes.

    Kernels write in C order. So the array is computed with its axes in the order in which NumPy would have laid them
    out, and is transposed back afterwards.
    """

    def __init__(self, expr: Expr, lazy: LazyArray | None, variable: str, as_tensor: bool) -> None:
        self.expr = expr
        self.lazy = lazy  # It is None for a base that only views hold.
        self.variable = variable  # A replay has the array in this variable.
        self._as_tensor = as_tensor
        has_memory_order = not as_tensor and lazy is not None and not lazy._is_dense and lazy._expr is expr
        self._order = layouts.memory_order(expr) if has_memory_order else None
        self.root = layouts.transposed(root_of(expr), self._order) if self._order else root_of(expr)
        self.value: Any = None

    def is_for_dask(self, is_last: bool) -> bool:
        """Return whether it depends on a Dask array, or is a result that was made like one."""
        return depends_on_dask(self.root) or (is_last and self.lazy is not None and self.lazy._is_dense)

    def finish(self, tracer: Tracer, array: Any) -> None:
        """Take the computed array, and give it its own order of axes, or make it a scalar."""
        is_python_number = self.lazy is not None and self.lazy._on_use is not None
        conversion = ""
        if self._order:
            axes = tuple(map(self._order.index, range(len(self._order))))
            array, conversion = array.transpose(axes), f".transpose{axes}"
        elif mutation.is_number(self.expr) and not self._as_tensor:
            array, conversion = (array.item(), ".item()") if is_python_number else (array[()], "[()]")
        if recording := tracer.recording:
            if conversion:
                recording.steps.append(ReplayStep(f"{self.variable} = {self.variable}{conversion}"))
            if not is_python_number:
                array = recording.step_result(array, self.variable)
        self.value = array


class ViewOrigin(NamedTuple):
    """The call that takes a view. It keeps the view's base alive."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    path: tuple[int, ...]  # the indices that lead to the view, if the call has several results


def with_bases(lazies: Sequence[LazyArray]) -> list[LazyArray]:
    """Return these lazy arrays, and those that they are views of."""
    found = list(lazies)
    for lazy in found:  # The list grows during the loop, which so reaches the bases of bases.
        if lazy._origin:
            found += [operand for operand in tree_leaves(lazy._origin.args) if type(operand) is LazyArray]
    return found


def take_view(tracer: Tracer, lazy: LazyArray) -> None:
    """Give a view its value, by repeating the call that took it on the real arrays."""
    origin, variable = lazy._origin, lazy_variable(lazy._number)
    assert origin is not None
    with tracer.recorded() as recording:
        call = recording.sources.call(origin.function, origin.args, origin.kwargs)
        subscripts = "".join([f"[{index}]" for index in origin.path])
        recording.steps.append(ReplayStep(f"{variable} = {call}{subscripts}"))
    kwargs = {name: tree_map(tracer.work.present, value) for name, value in origin.kwargs.items()}
    view = origin.function(*tree_map(tracer.work.present, origin.args), **kwargs)
    for index in origin.path:
        view = view[index]
    lazy._value = view
    lazy._origin = lazy._expr = None
    if tracer.recording and isinstance(view, np.generic):  # It is a row of what a loop has stacked.
        lazy._value = tracer.recording.step_result(view, variable)
    elif tracer.recording and not tracer.recording.sources.variable_of(view):
        tracer.recording.sources.remember(view, variable)
