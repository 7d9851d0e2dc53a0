"""Follows Python's protocol for a binary operator, where the operands' classes define it in Python.

Python asks one operand's method and then the other's, until one does not *decline* by returning NotImplemented. The
tracer can follow that only if each of the methods is written in Python, or is known to decline.
"""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.numbers import TracedNumber
from exprc.tracing.python import classes
from exprc.tracing.python.operator_table import BINARY, COMPARISONS
from exprc.tracing.values.introspection import MISSING, is_heap_type, type_name
from exprc.tracing.values.proxies import is_immutable, to_real

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class _Candidate(NamedTuple):
    """A call `owner.method(other)` that Python may try."""

    owner: Any
    method: str
    other: Any


def call_methods(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    """Return the operator's result, or MISSING if it has to be unseen code.

    The result is NotImplemented if both operands decline `==` or `!=`, where Python goes on to compare identities.
    """
    operator = BINARY[name]
    if operator.without_store:
        if classes.class_attribute(tracer, type(left), operator.method) is not MISSING:
            in_place = classes.special_method(tracer, left, operator.method)
            if in_place is None or tracer.takes_for_array(left):
                return MISSING
            if (result := tracer.call(in_place, left, right)) is not NotImplemented:
                return result
        return call_methods(tracer, operator.without_store, left, right)
    candidates = _candidates(name, left, right)
    functions = [_function_of(tracer, *candidate) for candidate in candidates]
    if MISSING in functions:
        return MISSING
    for function, (owner, _, other) in zip(functions, candidates, strict=True):
        if function and (result := tracer.call(function, owner, other)) is not NotImplemented:
            return result
    if name in ("Eq", "NotEq"):
        return NotImplemented
    if any(functions):  # Leaving the error to Python would run them again.
        names = " and ".join(f"'{type_name(classes.type_of(operand))}'" for operand in (left, right))
        raise TypeError(f"unsupported operand type(s) for {operator.method.strip('_')}: {names}")
    return MISSING


def _candidates(name: str, left: Any, right: Any) -> list[_Candidate]:
    """Return the calls in the order in which Python tries them. A right operand of a subclass may come first."""
    operator = BINARY[name]
    forward, reflected = _Candidate(left, operator.method, right), _Candidate(right, operator.reflected, left)
    if type(left) is type(right):
        return [forward, reflected] if name in COMPARISONS else [forward]
    if issubclass(type(right), type(left)):
        inherited = classes.lookup(type(left), operator.reflected)
        if name in COMPARISONS or classes.lookup(type(right), operator.reflected) is not inherited:
            return [reflected, forward]
    return [forward, reflected]


def _function_of(tracer: Tracer, owner: Any, method: str, other: Any) -> Any:
    """Return the method if it is written in Python, None if it would decline, and otherwise MISSING."""
    if tracer.takes_for_array(owner) or isinstance(owner, np.generic):
        other_opts_out = classes.class_attribute(tracer, type(other), "__array_ufunc__") is None
        other_comes_first = method.startswith("__r") and classes.special_method(tracer, other, f"__{method[3:]}")
        return None if other_opts_out or other_comes_first else MISSING
    found = classes.class_attribute(tracer, type(to_real(owner)), method)
    if type(found) is types.FunctionType:
        return found
    is_default_ne = method == "__ne__" and found is vars(object)["__ne__"]
    if is_default_ne and classes.lookup(type(owner), "__eq__") is not vars(object)["__eq__"]:  # It negates `__eq__`.
        return None if is_immutable(owner) else MISSING
    if found is MISSING or getattr(found, "__objclass__", None) is object:
        return None
    # A string's `%` takes any operand.
    return None if method != "__mod__" and _built_in_declines(owner, other) else MISSING


def _built_in_declines(owner: Any, other: Any) -> bool:
    """Return whether the owner is an immutable value whose operators know nothing of the other's class."""
    if not is_immutable(owner):
        return False
    if all(is_heap_type(base) or base is object for base in type(other).__mro__):
        return True
    is_number_or_none = type(owner) in (type(None), int, float, bool, TracedNumber)
    return is_number_or_none and not isinstance(other, int | float | complex)
