"""Carries out Python's operators and truth tests, on numbers, arrays, containers and the user's objects."""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.tracing.array_calls import operations
from exprc.tracing.host_calls import unseen
from exprc.tracing.pending import concretization
from exprc.tracing.python import classes, container_methods, containers, formatting, operator_methods
from exprc.tracing.python.operator_table import BINARY, COMPARISONS, UNARY
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_OPERATORS_OF_COMPLEX = frozenset(("Add", "Sub", "Mult", "Div", "Pow", "Eq", "NotEq"))


def binary(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    """Apply the operator that has this name in `BINARY`."""
    left, right = unwrap_computed(left), unwrap_computed(right)
    function, without_store = BINARY[name].function, BINARY[name].without_store
    if name in ("Is", "IsNot"):
        return _are_identical(tracer, left, right) == (name == "Is")
    # np.float64 is a subclass of float, so Python's complex number takes it for one and never asks NumPy.
    is_for_complex = classes.type_of(left) is complex and (without_store or name) in _OPERATORS_OF_COMPLEX
    if is_for_complex and classes.type_of(right) is np.float64:
        right = concretization.as_python_float(tracer, right)
    if is_immutable(left) and is_immutable(right):
        return tracer.tape.record(BINARY[without_store or name].function, left, right)
    if name in ("In", "NotIn"):
        return containers.contains(tracer, right, left, lambda item: _are_equal(tracer, item, left)) == (name == "In")
    if name == "Mod" and type(left) is str and (copy := formatting.printable_copy(tracer, right)) is not MISSING:
        return left % copy
    if without_store and (is_immutable(left) or type(left) is tuple or _is_lazy_scalar(left)):
        return binary(tracer, without_store, left, right)  # The left operand cannot be changed in place.
    if name in ("Pow", "Pow=") and tracer.takes_for_array(left) and _is_traced_half(right):
        right = revealed(right)  # NumPy then takes a square root, which differs from a power at -0 and at -inf.
    if name in ("Pow", "Pow=") and _is_traced_whole_power_of_complex(tracer, left, right):
        right = revealed(right)  # The power is then a few products, and needs no logarithm.
    if (result := _of_arrays(tracer, name, left, right)) is not MISSING:
        return result
    if (result := _of_containers(tracer, name, left, right)) is not MISSING:
        return result
    result = operator_methods.call_methods(tracer, name, left, right)
    if result is NotImplemented:
        return _are_identical(tracer, left, right) == (name == "Eq")
    return unseen.call_on_host(tracer, function, (left, right), {}) if result is MISSING else result


def unary(tracer: Tracer, name: str, operand: Any) -> Any:
    """Apply the operator that has this name in `UNARY`."""
    function, operand = UNARY[name], unwrap_computed(operand)
    if is_immutable(operand):
        return tracer.tape.record(function, operand)
    if tracer.takes_for_array(operand):
        return operations.apply(tracer, function, operand)
    if method := classes.special_method(tracer, operand, f"__{function.__name__}__"):
        return tracer.call(method, operand)
    return unseen.call_on_host(tracer, function, (operand,), {})


def truth(tracer: Tracer, value: Any) -> bool:
    if type(value) is LazyArray and value._on_use:
        concretization.expect_bool(tracer, value)
    value = unwrap_computed(value)
    kind = type(value)
    if kind is tuple or is_immutable(value):  # A traced number guards its own truth.
        return bool(value)
    if tracer.takes_for_array(value):
        return concretization.truth_of(tracer, value)
    if method := classes.special_method(tracer, value, "__bool__"):
        return truth(tracer, tracer.call(method, value))
    if classes.class_attribute(tracer, kind, "__bool__") is not MISSING:
        return bool(tracer.run_unseen(f"it tests a {kind.__name__}", bool, value))
    return classes.class_attribute(tracer, kind, "__len__") is MISSING or containers.length(tracer, value) > 0


# Arrays


def _of_arrays(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    """Apply the operator if NumPy would do it, and otherwise return MISSING."""
    is_left_array, is_right_array = tracer.takes_for_array(left), tracer.takes_for_array(right)
    if not (is_left_array or is_right_array):
        return MISSING
    function = BINARY[name].function
    array, other = (left, right) if is_left_array else (right, left)
    is_sequence = type(other) in (list, tuple, str, bytes)
    if (is_left_array and is_right_array) or (is_immutable(other) and not is_sequence):
        operands = _as_float_beside(tracer, name, left, right), _as_float_beside(tracer, name, right, left)
        return operations.apply(tracer, function, *operands)
    changes_sequence = BINARY[name].without_store and other is left
    if not is_sequence or changes_sequence:
        return MISSING
    # The sequence has an operator of its own for these, which takes a scalar for a count, or formats the array.
    is_for_sequence = _is_lazy_scalar(array) or (isinstance(other, str | bytes) and name not in COMPARISONS)
    return MISSING if is_for_sequence else operations.apply(tracer, function, left, right)


def _is_lazy_scalar(value: Any) -> bool:
    return type(value) is LazyArray and type(value._expr) is Expr and not value._expr.ndim


def _is_traced_half(exponent: Any) -> bool:
    return _is_outside_float(exponent) and bool(exponent == 0.5)


def _is_traced_whole_power_of_complex(tracer: Tracer, base: Any, exponent: Any) -> bool:
    is_numpys = type(base) is np.ndarray or (type(base) is LazyArray and base._library is None)
    if not (is_numpys and _is_outside_float(exponent) and tracer.attribute(base, "dtype").kind == "c"):
        return False
    return bool(exponent % 1 == 0)


def _is_outside_float(value: Any) -> bool:
    return type(value) is TracedNumber and type(value._value) is float and not value._is_data


def _as_float_beside(tracer: Tracer, name: str, operand: Any, other: Any) -> Any:
    """Make a traced integer a float where NumPy would do so anyway, since a float can stay a run-time value."""
    is_traced_integer = type(operand) is TracedNumber and type(operand._value) is int
    is_numpys = type(other) is np.ndarray or (type(other) is LazyArray and other._library is None)
    if (
        is_traced_integer
        and name not in ("Pow", "Pow=")
        and is_numpys
        and tracer.attribute(other, "dtype").kind in "fc"
    ):
        return tracer.tape.record(float, operand)
    return operand


# Containers


def _of_containers(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    """Apply the operator if built-in containers would do it, and otherwise return MISSING."""
    kinds = type(left), type(right)
    # Python asks the right side to add before it extends a list.
    if name == "Add=" and kinds[0] is list and not _has_reflected_add(tracer, right):
        container_methods.call_method(tracer, left, "extend", (right,), {})
        return left
    if name == "Add" and kinds in ((list, list), (tuple, tuple)):
        items = containers.items_of(tracer, left) + containers.items_of(tracer, right)
        return tracer.local_objects.add(items) if kinds[0] is list else tuple(items)
    if name == "Mult" and (kinds[0] in (list, tuple)) != (kinds[1] in (list, tuple)):
        sequence, count = (left, right) if kinds[0] in (list, tuple) else (right, left)
        if is_immutable(count):
            items = containers.items_of(tracer, sequence) * containers.as_key(tracer, count)
            return tracer.local_objects.add(items) if type(sequence) is list else tuple(items)
    if name == "BitOr" and kinds == (dict, dict):
        return tracer.local_objects.add(containers.as_dict(tracer, left) | containers.as_dict(tracer, right))
    if name == "BitOr" and _can_be_in_union(left) and _can_be_in_union(right):
        return left | right
    if BINARY[name].without_store:
        return MISSING
    copies = containers.pure_copy(tracer, left), containers.pure_copy(tracer, right)
    if any(copy is MISSING for copy in copies):
        return MISSING
    result = tracer.tape.record(BINARY[name].function, *copies)
    return tracer.local_objects.add(result) if type(result) in (list, set, dict) else result


def _has_reflected_add(tracer: Tracer, value: Any) -> bool:
    return classes.class_attribute(tracer, classes.type_of(value), "__radd__") is not MISSING


def _can_be_in_union(value: Any) -> bool:
    return value is None or isinstance(value, type | types.UnionType)


# Identity and equality


def _are_identical(tracer: Tracer, left: Any, right: Any) -> bool:
    """Return `left is right`, and guard that it stays so."""
    for one, other in ((left, right), (right, left)):
        # NumPy has only two boolean objects, so identity with one of them is a question of value.
        if type(other) is np.bool_ and (_is_lazy_scalar(one) or type(one) is TracedNumber):
            return concretization.value_of(tracer, one, "Python needs the value of an array", only_looks=True) is other
    result = tracer.real(left) is tracer.real(right)
    recording = tracer.recording
    if recording is None or type(to_real(left)) is not type(to_real(right)) or isinstance(left, type):
        return result  # The guards on types and classes settle it.
    is_left_outside = type(left) is TracedNumber or recording.sources.is_outside(left)
    is_right_outside = type(right) is TracedNumber or recording.sources.is_outside(right)
    if is_left_outside and is_right_outside:
        tracer.guard("{} is {}" if result else "{} is not {}", left, right)
    elif is_immutable(left) and is_immutable(right):
        if isinstance(left, int | float | str | bytes | tuple) and type(left) is not bool and left == right:
            tracer.stop_recording("it asks whether two equal values are one object")
    elif is_left_outside or is_right_outside:
        outside, other = (left, right) if is_left_outside else (right, left)
        is_new = type(other) is LazyArray or other in tracer.local_objects or recording.sources.variable_of(other)
        if not is_new:  # It is a constant of the code, which another call may pass in.
            tracer.guard("id({}) != {}", outside, id(other))
    return result


def _are_equal(tracer: Tracer, item: Any, wanted: Any) -> bool:
    """Compare as a container does in a search: by identity first, and then by `==`."""
    item, wanted = unwrap_computed(item), unwrap_computed(wanted)
    if is_immutable((item, wanted)):
        return bool(tracer.tape.record(operator.contains, (item,), wanted))
    return _are_identical(tracer, item, wanted) or truth(tracer, binary(tracer, "Eq", item, wanted))
