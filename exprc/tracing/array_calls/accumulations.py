"""Tells which running products and calls of `ufunc.accumulate` are better left to NumPy or to Dask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.tracing.host_calls.purity import ufunc_of
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.proxies import LazyArray, Method

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_PRODUCTS = (np.cumprod, np.nancumprod, np.cumulative_prod, Method("cumprod"))
# Each step of these waits for an exponential and a logarithm, which take a kernel 1.3 times as long as NumPy on Zen 5.
COSTLY_ACCUMULATIONS = (np.logaddexp.accumulate, np.logaddexp2.accumulate)
FEWEST_LINES = 4  # From this many lines on, a kernel takes their steps side by side.
MOST_ELEMENTS = 1 << 10  # With no more than this, the kernel loses less than a host step would.


def is_better_left_alone(tracer: Tracer, function: Any, operands: Operands) -> bool:
    """Return whether the call's formula is a loop that would be slow, or would take a Dask array as one chunk."""
    is_accumulate = ufunc_of(function) not in (None, np.add) and function.__name__ == "accumulate"
    if not (is_accumulate or function in _PRODUCTS) or not operands.args:
        return False
    if any(map(tracer.stands_for_dask, operands.arrays)):
        return not is_differentiating()
    return function in COSTLY_ACCUMULATIONS and _has_too_few_lines(tracer, operands)


def _has_too_few_lines(tracer: Tracer, operands: Operands) -> bool:
    """Return whether the array has a few long lines along the call's axis, and NumPy may accumulate them."""
    first = operands.args[0]
    array = first._expr if type(first) is LazyArray else first
    axis = operands.args[1] if len(operands.args) > 1 else operands.kwargs.get("axis", 0)
    if not isinstance(array, np.ndarray | Expr) or type(axis) is not int or not -array.ndim <= axis < array.ndim:
        return False
    is_slow = MOST_ELEMENTS < array.size < FEWEST_LINES * array.shape[axis]
    return is_slow and not is_differentiating() and tracer.may_be_plain()
