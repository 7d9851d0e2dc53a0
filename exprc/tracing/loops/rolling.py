"""Tries to roll a loop before its first trip is traced, and to run a whole function with loops as one kernel.

A sized trace rolls nothing, since what is compiled here outlives the call, and its sizes must not.
The modules that do the work are imported late, so that a program without loops starts sooner.
"""

from __future__ import annotations

import dis
import types
from typing import TYPE_CHECKING, Any

from exprc.tracing import frames
from exprc.tracing.loops.outcome import BetterUnrolled, LoopAddress
from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# A function has a loop or a comprehension only if its code has one of these instructions.
_LOOPING = frozenset(code for name, code in dis.opmap.items() if name == "GET_ITER" or "BACKWARD" in name)
_THIS_PACKAGE = __name__.partition(".")[0]


def is_users(namespace: dict[str, Any]) -> bool:
    """Return whether these globals are not exprc's own, whose loops go through layers and axes, and always unroll."""
    return str(namespace.get("__name__")).partition(".")[0] != _THIS_PACKAGE


def roll_loop(
    tracer: Tracer, address: LoopAddress, frame: types.FrameType, closing: types.FunctionType
) -> tuple[Any, ...] | None:
    """Return None if the loop is to be traced. Otherwise run it, and return what it returns from its function, if any.

    `closing` has the function's globals, and closes over the variables of outer functions.
    """
    if tracer.sizes or not is_users(frame.f_globals):
        return None
    from exprc.tracing.loops import choice, over_arrays, serial
    from exprc.tracing.loops.sites import site_of

    if (site := site_of(address.code, frame.f_globals, address.position)) is None:
        return None
    variables = frames.variables_of(frame)
    rolled = serial.roll_loop(tracer, site, variables, closing, frame.f_code, choice.suits_one_thread)
    try:
        rolled = rolled or over_arrays.roll_loop(tracer, site, address, variables, closing, frame.f_code)
    except BetterUnrolled:
        return None
    rolled = rolled or serial.roll_loop(tracer, site, variables, closing, frame.f_code, choice.beats_tracing)
    if rolled is None:
        return None
    tracer.has_rolled_loop = True
    frames.assign_variables(frame, rolled.variables)
    if rolled.error is not None:
        raise rolled.error
    return () if rolled.returned is MISSING else (rolled.returned,)


def roll_call(tracer: Tracer, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of the call if one kernel has run all of it, and else MISSING."""
    is_whole_call, tracer.outermost = function is tracer.outermost, None
    if tracer.sizes or _LOOPING.isdisjoint(function.__code__.co_code[::2]) or not is_users(function.__globals__):
        return MISSING
    from exprc.tracing.loops import serial
    from exprc.tracing.loops.sites import site_of

    site = site_of(function.__code__, function.__globals__, None)
    result = serial.roll_call(tracer, site, function, args, kwargs, is_whole_call) if site else MISSING
    tracer.has_rolled_loop |= result is not MISSING
    return result


def call_vectorized(tracer: Tracer, function: Any, args: tuple[Any, ...]) -> Any:
    """Return the result of calling an `np.vectorize` object, or MISSING if NumPy is to make the call."""
    from exprc.tracing.loops import vectorized

    return vectorized.call(tracer, function, args)
