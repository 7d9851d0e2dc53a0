"""The rules for `np.median`, `np.quantile` and `np.percentile`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.expr import Expr
from exprc.errors import ExprcError
from exprc.ir.builders.arguments import axes_of
from exprc.tracing.array_calls import operations
from exprc.tracing.array_calls.array_call import OwnOperation
from exprc.tracing.counting.operands import countable, has_float64, uses_registry
from exprc.tracing.python.rules.numpy_calls import fast_path
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

LONGEST_NETWORK = 27  # This takes in windows of 5 × 5 and 3 × 3 × 3. Longer networks do not fit one kernel.
FEWEST_NETWORKS = 256  # NumPy finds fewer medians than this in a small part of the time that compiling takes.


@fast_path(np.median)
def _median(tracer: Tracer, /, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    values = countable(tracer, a := unwrap_computed(a))
    if values is None or type(keepdims) is not bool:
        return MISSING
    if axis is None and not keepdims and values.dtype == np.float64:
        return operations.apply(tracer, _WHOLE_MEDIAN, a)
    axes = _short_axes(tracer, values, axis)
    return operations.apply(tracer, _SHORT_MEDIANS, a, axes, keepdims) if axes else MISSING


# Many medians of a few elements each


def _short_axes(tracer: Tracer, values: Expr, axis: Any) -> tuple[int, ...]:
    """Return the axes that the medians are taken over, or none unless a kernel should take them."""
    if not all(type(each) is int for each in (axis if type(axis) is tuple else (axis,))) or uses_registry(tracer):
        return ()
    try:
        axes = axes_of(axis, values.ndim)
    except ExprcError:
        return ()
    length = math.prod([values.shape[each] for each in axes])
    are_many = values.size >= FEWEST_NETWORKS * length or tracer.needs_kernels
    has_dtype = values.dtype == np.float32 or has_float64(tracer)
    return tuple(axes) if length <= LONGEST_NETWORK and are_many and has_dtype else ()


def _comparisons(length: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs of places that Batcher's odd-even merge sort puts in order, one after another."""
    run = 1  # The places are sorted in runs of this length, which are merged in twos.
    while run < length:
        distance = run
        while distance:
            for low in range(distance % run, length - distance):
                is_first_of_pair = (low - distance % run) % (2 * distance) < distance
                if is_first_of_pair and low // (2 * run) == (low + distance) // (2 * run):
                    yield low, low + distance
            distance //= 2
        run *= 2


def _short_medians(build: ExprBuilder, values: Expr, axes: tuple[int, ...], keepdims: bool) -> Expr:
    """Sort by minima and maxima, of which only those that lead to the middle are computed. They pass a NaN on."""
    values, places = build.floating(values), []
    for index in np.ndindex(*[values.shape[axis] for axis in axes]):
        at = dict(zip(axes, index, strict=True))
        places.append(values[tuple([at.get(axis, slice(None)) for axis in range(values.ndim)])])
    for low, high in _comparisons(len(places)):
        places[low], places[high] = (build.op(op, places[low], places[high]) for op in ("minimum", "maximum"))
    middle = len(places) // 2
    median = places[middle] if len(places) % 2 else (places[middle - 1] + places[middle]) / 2
    shape = [1 if axis in axes else length for axis, length in enumerate(values.shape)]
    return (median.reshape(shape) if keepdims else median).copy()


_SHORT_MEDIANS = OwnOperation(
    "np.median", lambda a, axes, keepdims: np.median(a, axes, keepdims=keepdims), _short_medians
)

# One quantile of a whole array. NumPy partitions at several places at once, which it cannot do in vectors.


def _neighbours(a: Any, place: int) -> tuple[Any, Any] | None:
    """Return the elements at this place of the sorted array and at the next, or None if NumPy had better decide."""
    if not (0 <= place < a.size - 1):
        return None
    elements = a.flatten("K")
    elements.partition(place)
    low, high = elements[place], np.minimum.reduce(elements[place + 1 :])  # A NaN would be among these.
    return (low, high) if max(abs(low), abs(high)) < 1e300 and low <= high else None


def _whole_median(a: Any) -> Any:
    if (pair := _neighbours(a, (a.size - 1) // 2)) is None:
        return np.median(a)
    return pair[0] if a.size % 2 else (pair[0] + pair[1]) / 2


def _whole_quantile(function: Callable[..., Any], whole: int) -> OwnOperation:
    """Return the host step for a function whose `q` is `whole` at the maximum. It interpolates as NumPy does."""

    def quantile(a: Any, q: float) -> Any:
        position = (a.size - 1) * (q / whole)
        if not 0 <= position < a.size or (pair := _neighbours(a, int(position))) is None:
            return function(a, q)
        (low, high), share = pair, position - int(position)
        return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)

    return OwnOperation(f"np.{function.__name__}", quantile)


def _add_quantile_rule(function: Callable[..., Any], whole: int) -> None:
    operation = _whole_quantile(function, whole)

    @fast_path(function)
    def rule(tracer: Tracer, /, a: Any, q: Any) -> Any:
        values = countable(tracer, unwrap_computed(a)) if type(to_real(q)) in (int, float) else None
        return MISSING if values is None or values.dtype != np.float64 else operations.apply(tracer, operation, a, q)


_WHOLE_MEDIAN = OwnOperation("np.median", _whole_median)
_add_quantile_rule(np.quantile, 1)
_add_quantile_rule(np.percentile, 100)
