"""Replaces the masks of an operation by the indices that they select, which gives `x[mask]` a known shape.

Some operations have no formula on a selection. NumPy would usually take those over, but a gradient cannot pass through
NumPy. So under a gradient the masks are computed, and the operation is tried again with `np.nonzero(mask)`.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.operands import SelectionBase
from exprc.tracing.pending import concretization
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def has_masks(tracer: Tracer, function: Any, operands: Operands) -> bool:
    """Return whether the operation has a mask that `replace_masks` would replace."""
    if _selections(operands):
        return True
    return any(_is_mask(tracer, index) for index in _subscript(tracer, function, operands))


def replace_masks(tracer: Tracer, function: Any, operands: Operands) -> tuple[Any, ...]:
    """Return the arguments with indices for each mask in a subscript. Each selection is changed in place."""
    for lazy in _selections(operands):
        selection = lazy._expr
        mask = tracer.work.new_lazy(selection._mask.copy(), is_dsl=True, is_dense=True)
        leading_axes = [slice(None) for _ in range(selection._selected_axis)]
        lazy._expr = selection._values[(*leading_axes, *_selected_indices(tracer, mask))]
    subscript = _subscript(tracer, function, operands)
    if not subscript:
        return operands.args
    indices: list[Any] = []
    for index in subscript:
        indices += _selected_indices(tracer, index) if _is_mask(tracer, index) else [index]
    array, _, *assigned = operands.args
    return array, tuple(indices), *assigned


def _selected_indices(tracer: Tracer, mask: Any) -> tuple[Any, ...]:
    why = "it needs the shape of x[mask], which depends on the data"
    return np.nonzero(concretization.value_of(tracer, mask, why))


def _selections(operands: Operands) -> list[LazyArray]:
    """Return each `x[mask]` among the operands that has no view, and is none."""
    lazies = {id(array): array for array in operands.arrays if type(array) is LazyArray}
    selections = [lazy for lazy in lazies.values() if isinstance(lazy._expr, SelectionBase)]
    return [lazy for lazy in selections if not lazy._expr._is_shared]


def _subscript(tracer: Tracer, function: Any, operands: Operands) -> tuple[Any, ...]:
    """Return the items of a subscript that has just one array. Only then has a mask's shape been checked."""
    if function is not operator.getitem and function is not operator.setitem:
        return ()
    key = operands.args[1]
    items = key if type(key) is tuple else (key,)
    arrays = [item for item in items if tracer.takes_for_array(item) or type(item) is list]
    return items if len(arrays) == 1 else ()


def _is_mask(tracer: Tracer, index: Any) -> bool:
    array = index._expr if type(index) is LazyArray else index
    return bool(tracer.takes_for_array(index) and array.dtype == bool and array.ndim)
