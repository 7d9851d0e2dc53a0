"""The rules for `np.linalg.solve` and `np.linalg.inv`. LAPACK takes small matrices one by one, and a kernel in vectors.

The kernel also says whether every pivot was large. Where one was not, a host step asks NumPy after all, so an error for
a singular matrix is NumPy's own, and so is a result that depends much on rounding.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.expr import Expr
from exprc.engines.records import Device
from exprc.tracing.array_calls import operations
from exprc.tracing.array_calls.array_call import OwnOperation, stands_for_expression
from exprc.tracing.counting.operands import countable, uses_registry
from exprc.tracing.python.rules.numpy_calls import fast_path
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

LARGEST_ORDER = 4  # The elimination is unrolled, and grows with the cube of this.
FEWEST_SYSTEMS = 512  # LAPACK solves fewer than this in a small part of the time that compiling takes.
SMALLEST_PIVOT = 2.0**-30  # as a share of the matrix's largest element


@fast_path(np.linalg.solve)
def _solve(tracer: Tracer, /, a: Any, b: Any) -> Any:
    a, b = unwrap_computed(a), unwrap_computed(b)
    matrices, sides = _small_matrices(tracer, a), countable(tracer, b)
    if matrices is not None and sides is not None and not stands_for_expression(b):
        is_alike = sides.shape[:-1] == matrices.shape[:-1] and sides.dtype == matrices.dtype
        if is_alike and sides.shape[-1] <= LARGEST_ORDER:
            return operations.apply(tracer, _SOLVED, *operations.apply(tracer, _ELIMINATE, a, b), a, b)
    return MISSING


@fast_path(np.linalg.inv)
def _inverse(tracer: Tracer, /, a: Any) -> Any:
    if _small_matrices(tracer, a := unwrap_computed(a)) is None:
        return MISSING
    return operations.apply(tracer, _INVERTED, *operations.apply(tracer, _ELIMINATE, a, None), a)


def _small_matrices(tracer: Tracer, a: Any) -> Expr | None:
    """Return the expression for many small square matrices of floats, if kernels on the CPU may work on them."""
    is_on_host = tracer.engine().device() is Device.CPU and not (tracer.needs_kernels or stands_for_expression(a))
    matrices = countable(tracer, a) if is_on_host and tracer.recording and not uses_registry(tracer) else None
    if matrices is None or matrices.dtype.kind != "f" or math.prod(matrices.shape[:-2]) < FEWEST_SYSTEMS:
        return None
    return matrices if matrices.shape[-2] == matrices.shape[-1] <= LARGEST_ORDER else None


def _eliminate(build: ExprBuilder, a: Expr, b: Expr | None) -> tuple[Expr, Expr]:
    """Return the solutions by Gauss's method with partial pivoting, and whether they are sound. NumPy uses float64 too.

    Without `b`, the right-hand sides are the columns of the identity.
    """
    order, wide = a.shape[-1], a.astype(np.float64)
    rows: list[list[Any]] = [[wide[..., i, j] for j in range(order)] for i in range(order)]
    least_pivot = functools.reduce(build.maximum, [abs(x) for row in rows for x in row]) * SMALLEST_PIVOT
    for i, row in enumerate(rows):
        row += (
            [float(i == j) for j in range(order)] if b is None else np.unstack(b.astype(np.float64)[..., i, :], axis=-1)
        )

    for k in range(order):
        for i in range(k + 1, order):
            swaps = abs(rows[i][k]) > abs(rows[k][k])
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k], rows[i] = ([build.select(swaps, pair[1 - side], pair[side]) for pair in pairs] for side in (0, 1))
        for i in range(k + 1, order):
            factor = rows[i][k] / rows[k][k]
            rows[i] = [x - factor * y for x, y in zip(rows[i], rows[k], strict=True)]
    solutions: list[list[Any]] = [[] for _ in range(order)]
    for i in reversed(range(order)):
        for column, rest in enumerate(rows[i][order:]):
            for j in range(i + 1, order):
                rest = rest - rows[i][j] * solutions[j][column]
            solutions[i].append(rest / rows[i][i])

    tests = [abs(rows[k][k]) > least_pivot for k in range(order)] + [build.isfinite(x) for x in solutions[0]]
    elements = [x.astype(a.dtype) for row in solutions for x in row]
    result = build.stack(elements, -1).reshape(*a.shape[:-1], -1)
    return result.copy(), functools.reduce(operator.and_, tests).all()


def _leave_unsolved(a: Any, b: Any) -> tuple[Any, Any]:
    """Stand in for the kernel where NumPy runs the pending work. The host step that follows then does it all."""
    return np.empty((a if b is None else b).shape, a.dtype), np.False_


_ELIMINATE = OwnOperation("np.linalg.solve", _leave_unsolved, _eliminate)
_SOLVED = OwnOperation("np.linalg.solve", lambda x, is_sound, a, b: x if is_sound else np.linalg.solve(a, b))
_INVERTED = OwnOperation("np.linalg.inv", lambda x, is_sound, a: x if is_sound else np.linalg.inv(a))
