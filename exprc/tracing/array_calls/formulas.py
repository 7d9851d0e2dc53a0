"""Builds the formula of an array operation, by making the call on expressions."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.array.expr import BUILDER, Expr
from exprc.array.numpy_api import dispatch
from exprc.array.numpy_api.creation import MAKERS
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.operands import SelectionBase
from exprc.array.scipy_api import lookup as scipy_lookup
from exprc.tracing import costs
from exprc.tracing.array_calls.accumulations import is_better_left_alone
from exprc.tracing.array_calls.array_call import ArrayCall, OwnOperation
from exprc.tracing.array_calls.matrix_products import MATRIX_PRODUCTS, is_faster_in_numpy
from exprc.tracing.array_calls.samples import sample_of
from exprc.tracing.host_calls import host_steps, purity
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.proxies import Method, Property

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# NumPy's errors of these classes depend on no size and no value, so a sample meets them just as the real call would.
_KIND_ERRORS = (TypeError, AttributeError)


def may_have_formula(tracer: Tracer, function: Any, operands: Operands) -> bool:
    """Return whether it is worth trying to build a formula for one of NumPy's operations."""
    if operands.others or operands.long_lists or not (operands.arrays or function in MAKERS):
        return False
    if host_steps.takes_unsized(tracer, function, operands):
        return False
    if function in MAKERS and any(map(tracer.is_on_another_engine, operands.arrays)):
        return False
    if purity.writes(function) and tracer.is_dask_array(operands.args[0]):
        # A write to an argument goes on, to be refused at the flush. An array that Dask has made is left to Dask.
        return id(operands.args[0]) in tracer.options.dask_ids
    if operands.has_swapped_dtype() or (operands.has_swapped_array() and not _gives_native_byte_order(function)):
        return is_differentiating()  # Kernels write only this machine's byte order, but a gradient needs a formula.
    if function in MATRIX_PRODUCTS and is_faster_in_numpy(tracer, operands):
        return False
    if is_better_left_alone(tracer, function, operands):
        return False
    ends_early = function in purity.SEARCHES and len(operands.args) == 1 and not operands.kwargs
    return not (ends_early and _is_long_real_mask(tracer, operands.args[0]))


def _gives_native_byte_order(function: Any) -> bool:
    """Return whether the function computes new values. Copies and views keep the byte order that they are given."""
    is_arithmetic = purity.is_operator(function) and function is not operator.getitem
    return is_arithmetic or purity.ufunc_of(function) is not None or function in purity.REDUCTIONS


def _is_long_real_mask(tracer: Tracer, array: Any) -> bool:
    """Return whether NumPy could search the array right now, and may be much quicker at that than a kernel."""
    is_long_mask = type(array) is np.ndarray and array.dtype == bool and array.size >= costs.LARGE_ARRAY
    return is_long_mask and not tracer.work.inputs.written and tracer.may_be_plain()


def build_formula(call: ArrayCall) -> Any:
    """Lift the operands, and return the operation's result in terms of expressions. Raise if it has no formula."""
    call.args, call.kwargs = call.operands.expressions()
    result = _call_on_expressions(call)
    _check_kinds_with_numpy(call)
    return result


def _call_on_expressions(call: ArrayCall) -> Any:
    function, args, kwargs = call.function, call.args, call.kwargs
    if function is operator.setitem and not call.is_dense and type(args[0]) is Expr and not args[0].ndim:
        result = NotImplemented  # One of NumPy's scalars cannot be assigned to.
    elif type(function) is OwnOperation and function.formula:
        result = function.formula(BUILDER, *args)
    elif function in MAKERS:
        result = MAKERS[function](BUILDER, *args, **kwargs)
    elif (type(function) is purity.DISPATCHED or _is_scipy_function(function)) and not _has_selection(call):
        result = dispatch.call_function(BUILDER, function, args, kwargs)
    elif call.is_builder or _reaches_expression(function, args):
        return function(*args, **kwargs)
    else:
        result = NotImplemented
    if result is NotImplemented:
        raise unsupported(name_of(function))
    return result


def _is_scipy_function(function: Any) -> bool:
    """Return whether it is a function or a method of SciPy's with a formula. No protocol hands those to expressions."""
    return type(function) is not np.ufunc and scipy_lookup.formula_of(function) is not None


def _has_selection(call: ArrayCall) -> bool:
    return any(isinstance(expr, SelectionBase) for expr in call.operands.exprs)


def _reaches_expression(function: Any, args: tuple[Any, ...]) -> bool:
    """Return whether calling the function brings the operation to an expression's own methods."""
    if type(function) in (Method, Property) or purity.is_operator(function):
        return True
    is_dispatched = purity.ufunc_of(function) is not None or type(function) is purity.DISPATCHED
    return is_dispatched and any(isinstance(argument, Expr | SelectionBase) for argument in args)


def _check_kinds_with_numpy(call: ArrayCall) -> None:
    """Raise if NumPy refuses such operands, since a function's formula may take more than NumPy does.

    NumPy has no say where it lacks the dtype or the array, and a ufunc's own call follows its type rules already.
    """
    function = call.function
    is_ufunc_method = type(function) is not np.ufunc and purity.ufunc_of(function) is not None
    is_function_or_method = type(function) in (purity.DISPATCHED, Method) and function not in MAKERS
    if not (is_ufunc_method or is_function_or_method or _is_scipy_function(function)) or call.is_dense:
        return
    if all(isinstance(expr, Expr) and not expr._node.dtype.is_narrow for expr in call.operands.exprs):
        call.sample = sample_of(function, call.args, call.kwargs, raises=_KIND_ERRORS)
        call.has_sample = True
