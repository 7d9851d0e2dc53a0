"""Says which arrays kernels can count, and makes the scatter that counts them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.config import plan_collectors
from exprc.engines.runner import runner_of
from exprc.ir.builders import indexing
from exprc.tracing import costs
from exprc.tracing.host_calls import libraries
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.values.proxies import is_array

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# A table of over this many times the elements is mostly zeros, which NumPy gets from the system without writing them.
SPARSE_TABLE = 16


def countable(tracer: Tracer, array: Any) -> Expr | None:
    """Return the expression of an array of real numbers that has elements and a known shape, and else None."""
    if not is_array(array) or libraries.template_of(array) is not None or tracer.has_dask:
        return None
    if isinstance(array, np.ndarray) and not (array.dtype.char in "?bBhHiIlLqQfd" and array.dtype.isnative):
        return None
    if tracer.recording and tracer.recording.sources.why_unsized(array):
        return None
    expr = lift_after_writes(tracer, array)
    is_plain = isinstance(expr, Expr) and expr.dtype.kind in "biuf" and not expr._node.dtype.is_narrow
    return expr if is_plain and expr.size else None


def fit_as_weights(tracer: Tracer, weights: Any, counted: Expr) -> bool:
    """Return whether there are no weights, or a countable one for each element."""
    return weights is None or ((expr := countable(tracer, weights)) is not None and expr.shape == counted.shape)


def is_better_left_to_numpy(tracer: Tracer, counted: Expr, length: int) -> bool:
    """Return whether NumPy would be quicker for a table of this length. A small call that reruns never pays."""
    is_sparse = length > SPARSE_TABLE * counted.size + costs.NEGLIGIBLE
    return tracer.may_be_plain() and (is_sparse or (tracer.recording is None and counted.size < costs.LARGE_ARRAY))


def uses_registry(tracer: Tracer) -> bool:
    """Return whether the call's kernels go into a registry or must come from one, so that data must not choose them."""
    return bool(plan_collectors) or tracer.has_no_data() or runner_of(tracer.engine()).backend.store.strict


def has_float64(tracer: Tracer) -> bool:
    return runner_of(tracer.engine()).backend.has_float64


def added(build: ExprBuilder, table: Expr, bins: Expr, terms: Any, is_checked: bool = False) -> Expr:
    """Return the table with each term added to its bin, in any order. Unless `is_checked`, every bin must exist."""
    subscript = indexing.parse(table.shape, [bins._node])
    subscript = subscript if is_checked else subscript.known_in_range()
    return build.from_node(indexing.combine("add", table._node, subscript, node_of(terms)))
