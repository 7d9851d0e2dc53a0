"""Carries out a call of an array operation: as pending work if it has a formula, and otherwise as a host call.

Whether it has a formula shows only by building one. Where that fails for a reason that can be mended, such as a shape
that is still lazy, the reason is removed and the call starts again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.engines.tensor import plain_array
from exprc.errors import ExprcError
from exprc.interop import foreign
from exprc.tracing.array_calls import foreign_operands, mask_indices
from exprc.tracing.array_calls.array_call import ArrayCall
from exprc.tracing.array_calls.formulas import build_formula, may_have_formula
from exprc.tracing.array_calls.queueing import enqueue
from exprc.tracing.array_calls.samples import sample_of
from exprc.tracing.error_codes import UNSUPPORTED_CODES
from exprc.tracing.host_calls import host_steps, libraries, unseen
from exprc.tracing.pending import concretization
from exprc.tracing.pending.inputs import OverlapsPendingWrite
from exprc.tracing.pending.lifting import flush_overlapping_write, lift
from exprc.tracing.pending.operands import Operands
from exprc.tracing.sizes.numpy_integers import as_python_integers
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# The errors with these codes depend on no size, so a sample meets them too, unless NumPy takes more than exprc does.
_CODES_ABOUT_KINDS = (
    "bad-axis",
    "bad-index",
    "bad-pad",
    "dtype-conflict",
    "not-an-integer",
    "outputs-overlap",
    "untraced-output",
)


def apply(tracer: Tracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of NumPy's operations. Without a formula it is a host step, or failing that, unseen code."""
    if tracer.sizes:
        args = as_python_integers(tracer, function, args)
    operands = Operands(tracer, args, kwargs, copies_long_lists=is_differentiating())
    if tracer.plain_reason is not None:  # The call has turned plain in the middle of a built-in function.
        return tracer.call(function, *args, **kwargs)
    if tracer.trip is not None and (result := tracer.trip.through_windows(function, operands)) is not MISSING:
        return result
    refusal = None
    if may_have_formula(tracer, function, operands):
        result, refusal = _attempt(ArrayCall(tracer, function, operands, is_builder=False))
        if tracer.trip is not None and type(result) is LazyArray and result._on_use:  # NumPy gives a Python number.
            return tracer.trip.python_number(tracer.work.new_lazy(result._expr, is_dsl=False, is_dense=False))
        if result is not MISSING:
            return result
    if tracer.trip is not None:
        return tracer.trip.call_host(function, operands, refusal)
    result = host_steps.call(tracer, function, operands, refusal)
    return unseen.call_on_host(tracer, function, args, kwargs, refusal) if result is MISSING else result


def build(tracer: Tracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of exprc's own functions of expressions, which are marked with `builds`."""
    operands = Operands(tracer, args, kwargs, copies_long_lists=True)
    if any(map(foreign.is_array_like, operands.others)):
        converted = tuple([_with_array_likes_converted(tracer, argument) for argument in operands.args])
        operands = Operands(tracer, converted, kwargs, copies_long_lists=True)
    result, _ = _attempt(ArrayCall(tracer, function, operands, is_builder=True))
    return result


def _with_array_likes_converted(tracer: Tracer, value: Any) -> Any:
    """Make an array of each object whose own code gives its elements. That code is unseen."""
    if type(value) in (list, tuple):
        return tracer.local_objects.add([_with_array_likes_converted(tracer, item) for item in value])
    if not foreign.is_array_like(value) or isinstance(value, np.generic) or tracer.takes_for_array(value):
        return value
    return tracer.run_unseen(f"it converts a {type(value).__name__}", plain_array, value)


def _attempt(call: ArrayCall) -> tuple[Any, ExprcError | None]:
    """Add the call to the pending work and return its result, or return MISSING and perhaps exprc's error."""
    tracer, function, operands = call.tracer, call.function, call.operands
    outer, tracer.array_call = tracer.array_call, call
    try:
        if not foreign_operands.may_fuse(call):
            return MISSING, None
        result = build_formula(call)
    except OverlapsPendingWrite:
        call.undo_writes()
        flush_overlapping_write(tracer)
        return _start_again(call, operands.args, operands.kwargs), None
    except Exception as error:
        code = getattr(error, "code", "")
        needs_integers = code == "not-an-integer" and any(map(_is_integer_scalar, operands.exprs))
        has_no_formula = isinstance(error, AttributeError) or code in UNSUPPORTED_CODES
        needs_indices = has_no_formula and is_differentiating() and mask_indices.has_masks(tracer, function, operands)
        can_mend = needs_integers or needs_indices
        if call.is_builder and not can_mend:
            raise
        call.undo_writes()
        if not can_mend:
            return MISSING, _refusal(call, error)
    else:
        return enqueue(call, result), None
    finally:
        tracer.array_call = outer
    if needs_indices:
        return _start_again(call, mask_indices.replace_masks(tracer, function, operands), operands.kwargs), None
    return _start_again(call, *operands.converted(functools.partial(_computed_if_integer, tracer))), None


def _refusal(call: ArrayCall, error: Exception) -> ExprcError | None:
    """Return the error with which a formula has failed, if its code should go on the exception that NumPy raises.

    NumPy decides what is a mistake, wherever it can be asked. Where the real call would cost too much, such as a dry
    run's end or a gradient, exprc's own error is raised, unless a sample shows that NumPy takes the operands.
    """
    if not isinstance(error, ExprcError):
        return None
    is_costly_to_ask = call.is_dense or is_differentiating() or call.tracer.is_dry_run or call.tracer.fullgraph
    if error.code in UNSUPPORTED_CODES or not is_costly_to_ask:
        error.__context__ = None
        return error.with_traceback(None)  # The traceback would keep the operands alive.
    sample_can_tell = error.code in _CODES_ABOUT_KINDS and call.args
    if not sample_can_tell or sample_of(call.function, call.args, call.kwargs) is MISSING:
        raise error
    return None


def _is_integer_scalar(expr: Any) -> bool:
    return isinstance(expr, Expr) and not expr.ndim and expr._node.dtype.is_integer


def _computed_if_integer(tracer: Tracer, operand: Any) -> Any:
    """Return the value of an array that is one integer, since a length, an axis or a slice's bound cannot be lazy."""
    is_array = tracer.takes_for_array(operand) and libraries.template_of(operand) is None
    if is_array and _is_integer_scalar(lift(tracer, operand)):
        return concretization.value_of(tracer, operand, "a shape depends on the data")[()]
    return operand


def _start_again(call: ArrayCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for value in (*args, *kwargs.values()):
        _note_lists_as_local(call.tracer, value)
    operate = build if call.is_builder else apply
    return operate(call.tracer, call.function, *args, **kwargs)


def _note_lists_as_local(tracer: Tracer, value: Any) -> None:
    """Each list among the arguments is by now the operation's own copy, which has no source and needs no guard."""
    if type(value) is list:
        tracer.local_objects.add(value)
    if type(value) in (list, tuple):
        for item in value:
            _note_lists_as_local(tracer, item)
