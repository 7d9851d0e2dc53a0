"""Makes lazy arrays of an operation's formulas, so that each behaves as NumPy's own result would.

A result is one of the operands itself, a view of one, a scalar, or a new array with the memory order that NumPy gives.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Array, Expr, view_of
from exprc.array.numpy_api.creation import MAKERS
from exprc.array.operands import SelectionBase
from exprc.tracing.array_calls import samples
from exprc.tracing.array_calls.array_call import ArrayCall, stands_for_expression
from exprc.tracing.host_calls import libraries, purity
from exprc.tracing.pending import layouts
from exprc.tracing.pending.outputs import ViewOrigin
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import Method

# A sample would mislead about the order of these: a tiny array may have the new shape already, and keeps its own.
_RESHAPES = (np.reshape, Method("reshape"))


def operand_bases(call: ArrayCall) -> set[int]:
    """Return the identities of the arrays that a view among the results would show."""
    operands = call.operands
    arrays = [expr for expr in operands.exprs if id(expr) in operands.originals and isinstance(expr, Expr)]
    return {id(mutation.base_of(array)) for array in arrays}


def as_lazy(call: ArrayCall, result: Any, bases: set[int], path: tuple[int, ...] = ()) -> Any:
    """Return what the traced code gets for a result. `path` has the indices that lead to it among several."""
    tracer, operands, kind = call.tracer, call.operands, type(result)
    if kind is tuple or kind is list:
        items = [as_lazy(call, item, bases, (*path, index)) for index, item in enumerate(result)]
        return tuple(items) if kind is tuple else tracer.local_objects.add(items)
    if not isinstance(result, Expr | SelectionBase):
        return tracer.sizes.traced(result) if tracer.sizes else result
    original = operands.originals.get(id(result))
    if original is not None:
        # A function of the DSL that gives back an array has made an expression of it, which is another object.
        makes_expression = call.is_builder and not (
            stands_for_expression(original) or libraries.is_keeping(call.function)
        )
        if not makes_expression or isinstance(result, SelectionBase):
            return original
        result = view_of(result, result._node, result._node)
    is_view = _is_view(call, result, bases)
    if not is_view and isinstance(result, Expr):
        result = _new_array(call, result, path)
    lazy = tracer.work.new_lazy(result, is_dsl=call.is_dsl, is_dense=call.is_dense, library=call.library)
    if is_view and not call.is_dense:
        lazy._origin = ViewOrigin(call.function, operands.args, operands.kwargs, path)
    return lazy


def _is_view(call: ArrayCall, result: Any, bases: set[int]) -> bool:
    if isinstance(result, SelectionBase):
        return call.function is operator.getitem and isinstance(call.args[0], SelectionBase)
    return id(mutation.base_of(result)) in bases


def _new_array(call: ArrayCall, result: Expr, path: tuple[int, ...]) -> Expr:
    """Return the result as an array that shares memory with no other, or as a scalar.

    Without axes, an `Array` stands for a 0-d array, and a bare `Expr` for one of NumPy's scalars.
    """
    is_maker = call.function in MAKERS
    if is_maker:
        call.tracer.work.made_by_numpy.add(result._node)
    if call.is_dense:
        is_own_base = mutation.base_of(result) is result
        return result if is_own_base and not is_maker else Array(result._node)
    if is_maker and not call.operands.exprs:
        return result if type(result) is Array else Array(result._node)
    if result.ndim == 1 or _gives_c_order(call):
        return Expr(result._node)
    sample = MISSING if result.ndim and call.function in _RESHAPES else _sample_at(call, path)
    if sample is MISSING and not result.ndim and not mutation.is_number(result):
        return Array(result._node)
    return samples.laid_out_like(result, sample)


def _gives_c_order(call: ArrayCall) -> bool:
    """Return whether the result is known, without a sample, to be in C order, or a scalar if it has no axes."""
    function = call.function
    if function is operator.getitem:
        return False
    is_bare_ufunc = type(function) is np.ufunc and not call.kwargs
    if not (is_bare_ufunc or purity.is_operator(function) or function in purity.REDUCTIONS):
        return False
    return all(layouts.memory_order(expr) is None for expr in call.operands.exprs if isinstance(expr, Expr))


def _sample_at(call: ArrayCall, path: tuple[int, ...]) -> Any:
    """Return the sample of the result that the path leads to, or MISSING."""
    if not call.has_sample:
        call.sample = samples.sample_of(call.function, call.args, call.kwargs)
        call.has_sample = True
    sample = call.sample
    for index in path:
        sample = sample[index] if type(sample) in (tuple, list) and index < len(sample) else MISSING
    return sample
