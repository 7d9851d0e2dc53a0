"""Python's operators and truth tests, on arrays, numbers, containers and the user's classes."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.tracing.array_calls import operations
from exprc.tracing.host_calls import unseen
from exprc.tracing.pending import concretization
from exprc.tracing.python import attributes, containers, iteration
from exprc.tracing.values.introspection import MISSING, is_heap_type, type_name
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class Operator(NamedTuple):
    function: Callable[[Any, Any], Any]
    method: str = ""
    reflected: str = ""
    without_store: str = ""  # for an augmented assignment, the name of the plain operator


_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod"}
_ARITHMETIC |= {"Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"}
_ARITHMETIC |= {"BitAnd": "and", "BitOr": "or", "BitXor": "xor"}
_COMPARISONS = {"Lt": "lt gt", "LtE": "le ge", "Gt": "gt lt", "GtE": "ge le", "Eq": "eq eq", "NotEq": "ne ne"}
# By the names of the syntax tree's classes.
BINARY: dict[str, Operator] = {
    **{name: Operator(getattr(operator, f"__{x}__"), f"__{x}__", f"__r{x}__") for name, x in _ARITHMETIC.items()},
    **{f"{name}=": Operator(getattr(operator, f"__i{x}__"), f"__i{x}__", "", name) for name, x in _ARITHMETIC.items()},
    **{name: Operator(getattr(operator, x[:2]), f"__{x[:2]}__", f"__{x[3:]}__") for name, x in _COMPARISONS.items()},
    "Is": Operator(operator.is_),
    "IsNot": Operator(operator.is_not),
    "In": Operator(lambda item, container: item in container),
    "NotIn": Operator(lambda item, container: item not in container),
    "divmod": Operator(divmod, "__divmod__", "__rdivmod__"),
}
UNARY: dict[str, Callable[[Any], Any]] = {
    "USub": operator.neg,
    "UAdd": operator.pos,
    "Invert": operator.invert,
    "abs": operator.abs,
}


def binary(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    left, right, this = unwrap_computed(left), unwrap_computed(right), BINARY[name]
    if name in ("Is", "IsNot"):
        return _are_identical(tracer, left, right) == (name == "Is")
    if is_immutable(left) and is_immutable(right):
        return tracer.tape.record(
            BINARY[this.without_store].function if this.without_store else this.function, left, right
        )
    if name in ("In", "NotIn"):
        return containers.contains(tracer, right, left, lambda item: are_equal(tracer, item, left)) == (name == "In")
    if name == "Mod" and type(left) is str and (shown := showable(tracer, right)) is not MISSING:
        return left % shown
    is_array = tracer.takes_for_array(left), tracer.takes_for_array(right)
    if this.without_store and (is_immutable(left) or type(left) is tuple or _is_scalar(left)):
        return binary(tracer, this.without_store, left, right)
    if name in ("Pow", "Pow=") and is_array[0] and _is_a_half(right):
        right = revealed(right)
    if any(is_array):
        other = right if is_array[0] else left
        if all(is_array) or (is_immutable(other) and not _is_sequence(other)):
            return operations.apply(tracer, this.function, *_as_floats(tracer, name, left, right))
        if _is_sequence(other) and not (this.without_store and other is left):
            is_scalar = _is_scalar(left if is_array[0] else right) or (
                isinstance(other, str | bytes) and name not in _COMPARISONS
            )
            if not is_scalar:  # which a sequence would take for a count
                return operations.apply(tracer, this.function, left, right)
    if (result := _of_containers(tracer, name, left, right)) is not MISSING:
        return result
    if (result := _of_classes(tracer, name, left, right)) is not MISSING:
        return result
    return unseen.call_on_host(tracer, this.function, (left, right), {})


def _is_a_half(exponent: Any) -> bool:
    """NumPy's `**` then takes a square root, which differs from a power at -0 and at minus infinity."""
    is_run_time_float = type(exponent) is TracedNumber and type(exponent._value) is float and not exponent._is_data
    return is_run_time_float and bool(exponent == 0.5)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, str, bytes)


def _is_scalar(value: Any) -> bool:
    return type(value) is LazyArray and type(value._expr) is Expr and not value._expr.ndim


def _as_floats(tracer: Tracer, name: str, left: Any, right: Any) -> tuple[Any, Any]:
    """A traced integer stays a run-time value where NumPy would make a float of it anyway."""

    def converted(number: Any, array: Any) -> Any:
        is_integer = type(number) is TracedNumber and type(number._value) is int and name.rstrip("=") != "Pow"
        is_ours = type(array) is np.ndarray or (type(array) is LazyArray and array._library is None)
        return (
            tracer.tape.record(float, number)
            if is_integer and is_ours and tracer.attribute(array, "dtype").kind == "f"
            else number
        )

    return converted(left, right), converted(right, left)


def _are_identical(tracer: Tracer, left: Any, right: Any) -> bool:
    for one, other in ((left, right), (right, left)):
        if type(other) is np.bool_ and (_is_scalar(one) or type(one) is TracedNumber):  # there are only two of these
            return bool(
                concretization.value_of(tracer, one, "Python needs the value of an array", only_looks=True) is other
            )
    result = tracer.real(left) is tracer.real(right)
    recording, both = tracer.recording, (left, right)
    if recording is None or type(to_real(left)) is not type(to_real(right)) or isinstance(left, type):
        return result
    is_outside = [type(x) is TracedNumber or recording.sources.is_outside(x) for x in both]
    if all(is_outside):
        tracer.guard("{} is {}" if result else "{} is not {}", left, right)
    elif all(map(is_immutable, both)):
        if isinstance(left, int | float | str | bytes | tuple) and type(left) is not bool and left == right:
            tracer.stop_recording("it asks whether two equal values are one object")
    elif any(is_outside):  # the other is new, or else a constant of the code
        outside, other = both if is_outside[0] else both[::-1]
        if not (type(other) is LazyArray or other in tracer.local_objects or recording.sources.variable_of(other)):
            tracer.guard("id({}) != {}", outside, id(other))
    return result


def are_equal(tracer: Tracer, item: Any, wanted: Any) -> bool:
    """As a container compares its items."""
    item, wanted = unwrap_computed(item), unwrap_computed(wanted)
    if is_immutable((item, wanted)):
        return bool(tracer.tape.record(operator.contains, (item,), wanted))
    return _are_identical(tracer, item, wanted) or truth(tracer, binary(tracer, "Eq", item, wanted))


def _adds_from_the_right(tracer: Tracer, value: Any) -> bool:
    return attributes.class_attribute(tracer, attributes.type_of(tracer, value), "__radd__") is not MISSING


def _of_containers(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    kinds = type(left), type(right)
    # Python asks the right side to add before it extends a list.
    if name == "Add=" and kinds[0] is list and not _adds_from_the_right(tracer, right):
        containers.call_method(tracer, left, "extend", (right,), {})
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
    if name == "BitOr" and all(x is None or isinstance(x, type | types.UnionType) for x in (left, right)):
        return left | right
    if not BINARY[name].without_store:
        copies = [containers.plain_copy(tracer, x) for x in (left, right)]
        if not any(x is MISSING for x in copies):
            result = tracer.tape.record(BINARY[name].function, *copies)
            return tracer.local_objects.add(result) if type(result) in (list, set, dict) else result
    return MISSING


def _of_classes(tracer: Tracer, name: str, left: Any, right: Any) -> Any:
    """Python's protocol for operators, as long as each method that it reaches is written in Python."""
    this = BINARY[name]
    if this.without_store:
        if attributes.class_attribute(tracer, type(left), this.method) is not MISSING:
            if (method := attributes.special_method(tracer, left, this.method)) is None or tracer.takes_for_array(left):
                return MISSING
            if (result := tracer.call(method, left, right)) is not NotImplemented:
                return result
        return _of_classes(tracer, this.without_store, left, right)
    turns = [(left, this.method, right), (right, this.reflected, left)]
    if type(left) is type(right) and name not in _COMPARISONS:
        turns.pop()
    elif type(left) is not type(right) and issubclass(type(right), type(left)):
        overrides = attributes.lookup(type(right), this.reflected) is not attributes.lookup(type(left), this.reflected)
        turns = turns[::-1] if overrides or name in _COMPARISONS else turns
    methods = [_method(tracer, *turn) for turn in turns]
    if MISSING in methods:
        return MISSING
    for method, (owner, _, other) in zip(methods, turns, strict=True):
        if method and (result := tracer.call(method, owner, other)) is not NotImplemented:
            return result
    if name in ("Eq", "NotEq"):
        return _are_identical(tracer, left, right) == (name == "Eq")
    if any(methods):  # which must not run again
        names = " and ".join(f"'{type_name(attributes.type_of(tracer, x))}'" for x in (left, right))
        raise TypeError(f"unsupported operand type(s) for {this.method.strip('_')}: {names}")
    return MISSING


def _method(tracer: Tracer, owner: Any, name: str, other: Any) -> Any:
    """A function written in Python, None for a method that would decline, or MISSING for any other."""
    if tracer.takes_for_array(owner) or isinstance(owner, np.generic):
        defers = attributes.class_attribute(tracer, type(other), "__array_ufunc__") is None
        is_reflected = name.startswith("__r") and attributes.special_method(tracer, other, f"__{name[3:]}")
        return None if defers or is_reflected else MISSING
    found = attributes.class_attribute(tracer, type(to_real(owner)), name)
    if type(found) is types.FunctionType:
        return found
    if (
        name == "__ne__"
        and found is vars(object)[name]
        and attributes.lookup(type(owner), "__eq__") is not vars(object)["__eq__"]
    ):
        return None if is_immutable(owner) else MISSING
    is_of_object = found is MISSING or getattr(found, "__objclass__", None) is object
    is_unrelated = is_immutable(owner) and all(is_heap_type(x) or x is object for x in type(other).__mro__)
    declines = (
        is_immutable(owner)
        and type(owner) in (type(None), int, float, bool, TracedNumber)
        and not isinstance(other, int | float | complex)
    )
    return None if is_of_object or ((is_unrelated or declines) and name != "__mod__") else MISSING


def unary(tracer: Tracer, name: str, operand: Any) -> Any:
    function = UNARY[name]
    if is_immutable(operand := unwrap_computed(operand)):
        return tracer.tape.record(function, operand)
    if tracer.takes_for_array(operand):
        return operations.apply(tracer, function, operand)
    if method := attributes.special_method(tracer, operand, f"__{function.__name__}__"):
        return tracer.call(method, operand)
    return unseen.call_on_host(tracer, function, (operand,), {})


def truth(tracer: Tracer, value: Any) -> bool:
    kind = type(value := unwrap_computed(value))
    if kind is bool or value is None:
        return bool(value)
    if is_immutable(value) or kind is tuple:
        return bool(value)
    if tracer.takes_for_array(value):
        return bool(concretization.value_of(tracer, value, "it branches on an array's value", only_looks=True))
    if method := attributes.special_method(tracer, value, "__bool__"):
        return truth(tracer, tracer.call(method, value))
    if attributes.class_attribute(tracer, kind, "__bool__") is not MISSING:
        return bool(tracer.run_unseen(f"it tests a {kind.__name__}", bool, value))
    return attributes.class_attribute(tracer, kind, "__len__") is MISSING or containers.length(tracer, value) > 0


def formatted(tracer: Tracer, value: Any, conversion: Callable[[Any], str] | None, specification: str) -> str:
    def text(shown: Any) -> str:
        return format(conversion(shown) if conversion else shown, specification)

    if (shown := showable(tracer, value)) is MISSING:
        return str(tracer.run_unseen(f"it formats a {type(value).__name__}", text, value))
    return text(shown)


def showable(tracer: Tracer, value: Any) -> Any:
    """A copy to print, if printing it runs none of the user's code. A gradient loses nothing by that. Else MISSING."""
    kind = type(value := unwrap_computed(value))
    if kind is TracedNumber or (tracer.takes_for_array(value) and not tracer.is_foreign(value)):
        if (kind is np.ndarray and value.dtype.hasobject) or (kind is LazyArray and value._library is not None):
            return MISSING
        return concretization.value_of(tracer, value, "it prints an array's value", only_looks=True)
    if kind in (list, tuple):
        items = [showable(tracer, item) for item in iteration.listed(tracer, value)[:1000]]
        return MISSING if len(items) == 1000 or any(x is MISSING for x in items) else kind(items)
    if kind is dict and value in tracer.local_objects:
        items = showable(tracer, tracer.local_objects.add([*value.items()]))
        return items if items is MISSING else dict(items)
    return containers.as_key(tracer, value) if is_immutable(value) else MISSING
