"""A kernel computes every element under a mask, and NumPy only those that it selects. This chooses between the two."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.expr import Expr
from exprc.array.operands import SelectionBase
from exprc.errors import ExprcError
from exprc.ir.graph.nodes import Node
from exprc.tracing import costs
from exprc.tracing.pending import concretization
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.pending.operands import Operands
    from exprc.tracing.tracer import Tracer


class Masked(NamedTuple):
    """One pending operation under a mask."""

    mask: Node
    passes: int  # over all the elements, in the unit of `costs`


def masked_work(function: Any, arrays: Sequence[Any]) -> list[Masked]:
    """`arrays` are an operation's results and then its operands, as expressions or selections."""
    selection: Any = next((x for x in arrays if isinstance(x, SelectionBase)), None)
    if selection is not None:
        values = selection._values._node
        return [Masked(selection._mask._node, costs.pass_over(values) * costs.weight_of(values))]
    if function is operator.setitem:
        masks = [x for x in arrays[1:] if x.dtype == bool and x.ndim]
        return [Masked(mask._node, costs.pass_over(arrays[0]._node)) for mask in masks[:1]]
    return []


def select_too_few(tracer: Tracer, pending: Sequence[Masked]) -> bool:
    """Whether kernels would take longer than NumPy. The masks are computed only where that could be so."""
    loss = sum(work.passes for work in pending) // costs.KERNEL_SPEEDUP - tracer.costs.passes
    if loss < 3 * costs.NEGLIGIBLE:
        return False
    masks = list({work.mask: None for work in pending})
    try:
        counts = dict(zip(masks, GraphLaunch(tracer, [Expr(mask).sum()._node for mask in masks]).look(), strict=True))
    except ExprcError:  # which the operations themselves will raise, in their turn
        return False
    for mask, passes in pending:
        selected = int(counts[mask])
        loss -= selected * costs.SELECTED_ELEMENT + passes * selected // max(math.prod(mask.shape), 1)
    return loss > costs.NEGLIGIBLE


def are_among(tracer: Tracer, function: Any, operands: Operands) -> bool:
    """Whether an operation has a mask that `by_places` would replace."""
    return bool(_selections(operands)) or any(_is_mask(tracer, item) for item in _key(tracer, function, operands))


def by_places(tracer: Tracer, function: Any, operands: Operands) -> tuple[Any, ...]:
    """The arguments with `np.nonzero(mask)` for each mask, which is computed. Selections get a shape that way."""

    def places(mask: Any) -> tuple[Any, ...]:
        return np.nonzero(
            concretization.value_of(tracer, mask, "it needs the shape of x[mask], which depends on the data")
        )

    for lazy in _selections(operands):
        selection = lazy._expr
        mask = tracer.work.new_lazy(selection._mask.copy(), is_dsl=True, is_dense=True)
        lazy._expr = selection._values[(*[slice(None)] * selection._selected_axis, *places(mask))]
    if not (key := _key(tracer, function, operands)):
        return operands.args
    array, _, *value = operands.args
    return array, tuple([x for item in key for x in (places(item) if _is_mask(tracer, item) else [item])]), *value


def _selections(operands: Operands) -> list[LazyArray]:
    """Each `x[mask]` that has no view, and is none."""
    lazies = {id(x): x for x in operands.arrays if type(x) is LazyArray and isinstance(x._expr, SelectionBase)}
    return [lazy for lazy in lazies.values() if not lazy._expr._is_shared]


def _key(tracer: Tracer, function: Any, operands: Operands) -> tuple[Any, ...]:
    """A subscript's items, if it has one array. Only then has a mask's shape been checked."""
    if function is not operator.getitem and function is not operator.setitem:
        return ()
    items = key if type(key := operands.args[1]) is tuple else (key,)
    return items if sum(tracer.takes_for_array(item) or type(item) is list for item in items) == 1 else ()


def _is_mask(tracer: Tracer, item: Any) -> bool:
    array = item._expr if type(item) is LazyArray else item
    return bool(tracer.takes_for_array(item) and array.dtype == bool and array.ndim)
