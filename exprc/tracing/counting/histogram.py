"""The rule for `np.histogram`. NumPy makes the edges in a host step, and a kernel compares each element with them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.expr import Expr
from exprc.array.numbers import revealed
from exprc.engines.records import Device
from exprc.tracing.array_calls import operations
from exprc.tracing.array_calls.array_call import OwnOperation
from exprc.tracing.counting import operands
from exprc.tracing.host_calls import host_steps
from exprc.tracing.pending.operands import Operands
from exprc.tracing.python.rules.numpy_calls import fast_path
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import Method, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_NARROWEST_BIN = 32  # in ULP. It keeps a guess within a third of a bin, even with a GPU's division.
_FEWEST_GUESSED = 1 << 12  # For fewer elements, testing whether given edges are even takes longer than it saves.
# Each element is compared with all of up to this many uneven edges. Past that, NumPy's sort is quicker on a CPU.
_MOST_COMPARED_EDGES = 64


@fast_path(np.histogram)
def _histogram(
    tracer: Tracer, /, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a, bins, range, density, weights = map(unwrap_computed, (a, bins, range, density, weights))
    values, bins = operands.countable(tracer, a), revealed(bins)
    if values is None or values.dtype == bool or not operands.fit_as_weights(tracer, weights, values):
        return MISSING
    is_flag = density is None or type(density) is bool
    return _in_kernels(tracer, a, values, bins, range, bool(density), weights) if is_flag else MISSING


def _in_kernels(tracer: Tracer, a: Any, values: Expr, bins: Any, ends: Any, density: bool, weights: Any) -> Any:
    """Return the counts and the edges, or MISSING to leave the call to NumPy."""
    is_count = type(bins) is int or isinstance(bins, np.integer)
    if isinstance(bins, str) or operands.is_better_left_to_numpy(tracer, values, int(bins) if is_count else 0):
        return MISSING
    if is_count:
        if ends is None:
            ends = tuple([operations.apply(tracer, Method(name), a) for name in ("min", "max")])
        edges, are_even = _host_step(tracer, _COUNTED_EDGES, values.dtype, bins, ends), True
    elif weights is not None and not tracer.needs_kernels:
        return MISSING  # NumPy takes differences of running sums here, which spread a NaN among the weights.
    else:
        may_guess = values.size >= _FEWEST_GUESSED and not operands.uses_registry(tracer)
        edges = _host_step(tracer, _EVEN_EDGES, values.dtype, bins) if may_guess else MISSING
        if not (are_even := edges is not MISSING):
            edges = _host_step(tracer, _GIVEN_EDGES, bins)
    if edges is MISSING or (table := operands.countable(tracer, edges)) is None:
        return MISSING
    compared = _float_for(values.dtype, table.dtype) if are_even else np.result_type(values.dtype, table.dtype)
    is_long_search = not are_even and len(table) > _MOST_COMPARED_EDGES and tracer.may_be_plain()
    if is_long_search or ((density or compared == np.float64) and not operands.has_float64(tracer)):
        return MISSING
    sums_in_float64 = tracer.engine().device() is Device.CPU
    return operations.apply(tracer, _COUNT, a, edges, weights, are_even, density, sums_in_float64), edges


# Edges. Each of these functions raises for edges that its kernel would not get right.


def _host_step(tracer: Tracer, operation: OwnOperation, *args: Any) -> Any:
    """Return the result of a host step, or MISSING if it raises. A replay then gives up, and NumPy decides."""
    return host_steps.call(tracer, operation, Operands(tracer, args, {}, copies_long_lists=False), None)


def _float_for(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which elements are compared with even edges."""
    return np.result_type(*dtypes, 0.0)


def _check_spread(dtype: np.dtype[Any], edges: Any) -> None:
    """Raise unless the bins are wide enough for rounding to move neither an edge nor a guess by much of one."""
    first, last, limits = float(edges[0]), float(edges[-1]), np.finfo(_float_for(dtype, edges.dtype))
    size = max(abs(first), abs(last), float(limits.tiny / limits.eps))
    narrowest_span = _NARROWEST_BIN * float(limits.eps) * size * (len(edges) - 1)
    # Integers are compared as floats, so those around the edges must be exact.
    if not (narrowest_span <= last - first <= float(limits.max) / 4 and (dtype.kind == "f" or size < 2**53)):
        raise ArithmeticError


def _counted_edges(dtype: np.dtype[Any], count: int, ends: Any) -> Any:
    edges = np.histogram_bin_edges(np.empty(0, dtype), count, ends)
    _check_spread(dtype, edges)
    return edges


def _even_edges(dtype: np.dtype[Any], bins: Any) -> Any:
    """Take edges that lie close to those of equal bins, as `np.linspace` and `np.arange` make them."""
    edges = np.asarray(bins)
    _check_spread(dtype, edges)
    first, width = float(edges[0]), (float(edges[-1]) - float(edges[0])) / (len(edges) - 1)
    if not (edges.ndim == 1 and abs(np.arange(len(edges)) * width + first - edges).max() <= width / 16):
        raise ArithmeticError
    return edges


def _given_edges(bins: Any) -> Any:
    edges = np.asarray(bins)
    if not (edges.ndim == 1 and len(edges) > 1 and (edges[:-1] <= edges[1:]).all()):
        raise ArithmeticError
    return edges


_COUNTED_EDGES, _EVEN_EDGES, _GIVEN_EDGES = (
    OwnOperation("np.histogram_bin_edges", function) for function in (_counted_edges, _even_edges, _given_edges)
)

# Counts. The bins are numbered from 1, and there is a spare one at either end for what lies outside.


def _guessed_bins(build: ExprBuilder, values: Expr, edges: Expr) -> Expr:
    """Guess the nearest of some even edges by arithmetic, and let a comparison with that edge decide."""
    dtype = _float_for(values.dtype, edges.dtype)
    x, edges, count = values.astype(dtype), edges.astype(dtype), len(edges) - 1
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    nearest = build.select(is_inside, (x - edges[0]) * (count / (edges[-1] - edges[0])) + 0.5, 0).astype(np.int32)
    bins = (nearest + (x >= edges[nearest.astype(np.uint32)])).clip(None, count)  # The last bin has both its edges.
    return build.select(is_inside, bins, 0)


def _searched_bins(build: ExprBuilder, values: Expr, edges: Expr) -> Expr:
    if len(edges) <= _MOST_COMPARED_EDGES:
        passed = (values[..., None] >= edges).sum(-1, np.int32)
    else:
        passed = edges.searchsorted(values, "right")
    return build.select(values == edges[-1], len(edges) - 1, passed)


def _count(
    build: ExprBuilder,
    values: Expr,
    edges: Expr,
    weights: Expr | None,
    are_even: bool,
    density: bool,
    sums_in_float64: bool,
) -> Expr:
    """A GPU sums float32 weights as they are, since each of its partial tables gets only a few."""
    terms = build.strong(1) if weights is None else weights
    result_dtype = terms.dtype
    if terms.dtype.kind != "f" or sums_in_float64:
        terms = terms.astype(np.float64 if terms.dtype.kind == "f" else np.int64)
    if values.itemsize == 1:  # Each of the 256 values is counted first, and then needs its bin only once.
        terms = operands.added(build, build.full(256, 0, terms.dtype), values.astype(np.uint8), terms)
        values = build.arange(256).astype(values.dtype)
    bins = (_guessed_bins if are_even else _searched_bins)(build, values, edges)
    table = operands.added(build, build.full(len(edges) + 1, 0, terms.dtype), bins.astype(np.uint32), terms)
    counts = table[1:-1].astype(result_dtype)
    return counts / (edges[1:] - edges[:-1]).astype(np.float64) / counts.sum() if density else counts


def _count_with_numpy(a: Any, edges: Any, weights: Any, are_even: bool, density: bool, sums_in_float64: bool) -> Any:
    """Equal bins are asked for by their ends, which is quicker, wherever those give the same edges again."""
    count, ends = len(edges) - 1, (edges[0], edges[-1])
    histogram = functools.partial(np.histogram, a, density=density, weights=weights)
    if are_even and np.array_equal(np.histogram_bin_edges(np.empty(0, a.dtype), count, ends), edges):
        return histogram(count, ends)[0]
    return histogram(edges)[0]


_COUNT = OwnOperation("np.histogram", _count_with_numpy, _count, stays_in_range=True)
