"""*Lifts* an array: gives the expression that stands for it, as the pending work leaves it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.tensor_ref import TensorRef
from exprc.engines.tensor import Tensor
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node, rewrite, signature, with_operands
from exprc.tracing.pending.inputs import OverlapsPendingWrite
from exprc.tracing.values.proxies import LazyArray, ReplayConstant, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def lift(tracer: Tracer, array: Any) -> Any:
    """Return the expression for a lazy or real array, or raise `OverlapsPendingWrite`."""
    kind = type(array)
    if kind is LazyArray:
        return _lift_lazy(tracer, array)
    if issubclass(kind, TensorRef):  # A layer's parameter asks the tracer for its tensor by itself.
        return array
    if issubclass(kind, Expr):
        return _lift_outside_expression(tracer, array)
    return _lift_real(tracer, array)


def lift_after_writes(tracer: Tracer, array: Any) -> Any:
    """Return what `lift` does, after a flush if the array overlaps one with a pending write."""
    try:
        return lift(tracer, array)
    except OverlapsPendingWrite:
        flush_overlapping_write(tracer)
        return lift(tracer, unwrap_computed(array))


def flush_overlapping_write(tracer: Tracer) -> None:
    """Make the pending writes after `OverlapsPendingWrite`, so that the array can be lifted again."""
    tracer.stop_recording("it uses an array after writing to another that overlaps it")
    tracer.work.flush()


def _lift_lazy(tracer: Tracer, lazy: LazyArray) -> Any:
    if lazy not in tracer.work:
        lazy._require_value()  # This raises, because the array has been dropped without a value.
    if isinstance(lazy._expr, Expr):
        base = tracer.work.inputs.of(mutation.base_of(lazy._expr))
        if base is not None and base.is_outdated:
            raise OverlapsPendingWrite
    return lazy._expr


def _lift_real(tracer: Tracer, array: Any) -> Expr:
    inputs, kind = tracer.work.inputs, type(array)
    if (expr := inputs.find(array)) is not None:
        return expr
    tracer.check_known(array)
    data = tracer.work.present(array)
    if kind is Tensor:
        tracer.note_tensor(array)
    elif foreign.is_dask_array(array):
        foreign.as_array(array)  # This raises for a Dask array that exprc cannot take.
    elif kind is not np.ndarray:
        convert = np.asarray if kind is np.memmap else foreign.as_array
        data = tracer.observe(convert(data), "{}({})", ReplayConstant(convert), array)
    return inputs.add(array, data)


def _lift_outside_expression(tracer: Tracer, expr: Expr) -> Expr:
    """Rebuild an expression from outside on its lifted arrays. It never changes, but its arrays' elements may."""
    tracer.guard_identity(expr)
    arrays = tracer.observe(tuple(_arrays_of(expr)), "(*{}({}),)", ReplayConstant(_arrays_of), expr)
    lifted = {id(array): lift(tracer, array)._node for array in arrays}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        return lifted[id(node.value)] if node.typed.is_input else with_operands(node, operands)

    return Expr(rewrite([expr._node], replace)[0])


def _arrays_of(expr: Expr) -> list[Any]:
    _, leaves = signature([expr._node])
    return [leaf.value for leaf in leaves if leaf.typed.is_input]
