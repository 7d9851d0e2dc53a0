"""Hands a function's unchanged source to a peer that must also be given the function's helpers."""

import types
from collections.abc import Callable
from typing import Any


def rebound(function: Any, changes: dict[str, Any], wrap: Callable[[Any], Any]) -> Any:
    """Returns `wrap` of a copy of the function. Its globals have `changes`, and its module's functions wrapped too."""
    scope = function.__globals__ | changes

    def wrapped(original: types.FunctionType) -> Any:
        copy = types.FunctionType(original.__code__, scope, None, original.__defaults__, original.__closure__)
        copy.__kwdefaults__ = original.__kwdefaults__
        return wrap(copy)

    for name, value in function.__globals__.items():
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            scope[name] = wrapped(value)
    return wrapped(function)
