"""Folds NumPy's operations on constants, such as `np.linalg.inv(np.eye(3))`.

Such a call runs once, while it is recorded. Its arrays become *tables*, which the replay holds and its kernels read.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import constants, mutation
from exprc.array.expr import Array, Expr
from exprc.engines.tensor import leaf_node
from exprc.errors import ExprcError
from exprc.tracing.pending.eager import PendingOperation, with_placeholders
from exprc.tracing.pending.layouts import memory_order
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.proxies import LazyArray, is_immutable

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_HELD_BYTES = 4 << 20  # A larger table is made on each call, since a function keeps a replay for each shape.
MAX_INTERPRETED = 1 << 20  # A constant formula with more elements than this is left to kernels.


def are_constant(operands: Operands) -> bool:
    """Return whether the operands are the same on every call, and `value_of` can compute them without a flush."""
    return not operands.has_traced_numbers and all(map(_is_constant, operands.arrays))


def _is_constant(array: Any) -> bool:
    is_formula = type(array) is LazyArray and isinstance(array._expr, Expr)
    return is_formula and math.prod(array._expr._node.shape) <= MAX_INTERPRETED and array._expr._is_constant()


def value_of(operand: Any) -> Any:
    """Return a constant's value, with the memory order that NumPy would have given it. It cannot be written to."""
    if type(operand) is not LazyArray:
        return operand
    expr = operand._expr
    value, order = constants.value_of(expr._node), memory_order(expr)
    if order:
        value = np.ascontiguousarray(value.transpose(order)).transpose(np.argsort(order))
        value.flags.writeable = False
    return value[()] if mutation.is_number(expr) else value


def arrays_in(result: Any) -> list[Any]:
    """Return the NumPy arrays in a result, which may be nested in tuples and lists."""
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays_in(item)]
    return [result] if isinstance(result, np.ndarray) else []


def can_hold(result: Any) -> bool:
    """Return whether the result has only immutable values and separate, contiguous arrays that kernels can read.

    A view of an operand does not count, which shows by its being read-only.
    """
    arrays = arrays_in(result)
    are_apart = not any(np.may_share_memory(*pair) for pair in itertools.combinations(arrays, 2))
    return are_apart and sum(array.nbytes for array in arrays) <= MAX_HELD_BYTES and _is_table(result)


def _is_table(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_table, value))
    if type(value) is not np.ndarray:
        return is_immutable(value)
    try:
        leaf_node(value)
    except ExprcError:
        return False
    return bool(value.flags.writeable and value.flags.forc and value.dtype.isnative)


def hold(tracer: Tracer, function: Any, operands: Operands, result: Any) -> Any:
    """Return the result with lazy arrays for its tables, so that the function never gets what a replay holds."""
    lazy_result = _with_lazy_tables(tracer, result)
    if arrays_in(result):
        results = with_placeholders(tuple(lazy_result) if isinstance(lazy_result, tuple) else lazy_result)
        tracer.work.operations.append(PendingOperation(function, *operands.converted(with_placeholders), results))
        tracer.costs.add_operation(1, passes=0)
    return lazy_result


def _with_lazy_tables(tracer: Tracer, value: Any) -> Any:
    if type(value) is not np.ndarray:
        return tracer.local_objects.rebuilt(value, functools.partial(_with_lazy_tables, tracer))
    table = Array(leaf_node(value), value.strides)
    tracer.work.made_by_numpy.add(table._node)
    return tracer.work.new_lazy(table, is_dsl=False, is_dense=tracer.gives_tensors)
