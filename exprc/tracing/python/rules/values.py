"""Rules for the built-in functions that compute, format, or make an object."""

from __future__ import annotations

import cmath
import collections
import functools
import math
import operator
import types
import typing
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.engines.tensor import Tensor
from exprc.tracing.array_calls import operations
from exprc.tracing.host_calls import libraries
from exprc.tracing.pending import concretization
from exprc.tracing.python import classes, containers, formatting, iteration, operators
from exprc.tracing.python.operator_table import BINARY, UNARY
from exprc.tracing.python.rules.registry import Rule, rule_for
from exprc.tracing.syntax.compiling import make_function
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import LazyArray, Method, is_immutable, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# Pure functions of immutable values


def _holds_numbers(tracer: Tracer, value: Any) -> bool:
    """Return whether it is an array whose conversion to a number runs only NumPy's code."""
    is_objects = type(value) is np.ndarray and value.dtype.hasobject
    return tracer.takes_for_array(value) and not is_objects and libraries.template_of(value) is None


def pure(function: Any) -> Rule:
    """Return the rule for a function that only computes. Traced numbers stay traced, and arrays are computed."""

    def rule(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(unwrap_computed, args))
        if any(map(tracer.takes_for_array, args)):
            return _call_on_values(tracer, function, args, kwargs)
        copied_args = [containers.pure_copy(tracer, value) for value in args]
        copied_kwargs = {name: containers.pure_copy(tracer, value) for name, value in kwargs.items()}
        if any(copy is MISSING for copy in (*copied_args, *copied_kwargs.values())):
            return MISSING
        result = tracer.tape.compute(function, tuple(copied_args), copied_kwargs)
        return tracer.local_objects.add(result) if type(result) in (list, set, dict) else result

    return rule


def _call_on_values(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a pure function on the values of arrays, as for `float(x.sum())`."""
    if not all(is_immutable(value) or _holds_numbers(tracer, value) for value in (*args, *kwargs.values())):
        return MISSING
    if tracer.trip is not None and not kwargs and (number := tracer.trip.convert(function, args)) is not MISSING:
        return number
    why = f"Python needs the value of an array for {name_of(function)}"
    only_looks = function in (bool, int)  # Their results have no gradient to lose.
    real_args = [_as_argument(value, concretization.value_of(tracer, value, why, only_looks)) for value in args]
    real_kwargs = {name: concretization.value_of(tracer, value, why) for name, value in kwargs.items()}
    return function(*real_args, **real_kwargs)


def _as_argument(array: Any, values: Any) -> Any:
    """A tensor of one element converts to a number whatever its shape, but NumPy's array of its values would not."""
    is_tensor = type(array) is Tensor or (type(array) is LazyArray and array._is_dense)
    return values.reshape(())[()] if is_tensor and type(values) is np.ndarray and values.size == 1 else values


_MATH_FUNCTIONS = [
    function
    for function in (*vars(math).values(), *vars(cmath).values())
    if type(function) is types.BuiltinFunctionType and function not in (math.prod, math.fsum)  # These take iterables.
]
for _function in (int, float, complex, range, ord, chr, bin, hex, oct, bytes, operator.index, *_MATH_FUNCTIONS):
    rule_for(_function)(pure(_function))


@rule_for(round)
def _round(tracer: Tracer, /, number: Any, ndigits: Any = None) -> Any:
    number = unwrap_computed(number)
    # Without `ndigits` the result is one of Python's integers, and NumPy's arrays do not take `round` at all.
    is_formula = type(number) is LazyArray and number._library is None and ndigits is not None
    is_formula = is_formula and number._expr.dtype.kind != "c"  # NumPy's complex scalars do not take it either.
    if is_formula and (number._is_dense or classes.type_of(number) is not np.ndarray):
        return operations.apply(tracer, np.round, number, ndigits)
    return pure(round)(tracer, number, ndigits)


def call_immutable_method(tracer: Tracer, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of a string, a number or the like, or return MISSING if that has to be unseen code."""
    if type(owner) is str and name == "join" and len(args) == 1:
        args = (iteration.listed(tracer, args[0]),)
        if (result := pure(Method(name))(tracer, owner, *args)) is MISSING:
            return tracer.run_unseen("it joins what is not text", owner.join, *args)
        return result
    if type(owner) is str and name == "format":
        copies = formatting.printable_copy(tracer, (args, tuple(kwargs.values())))
        if copies is MISSING:
            return MISSING
        copied_args, copied_values = copies
        return owner.format(*copied_args, **dict(zip(kwargs, copied_values, strict=True)))
    return pure(Method(name))(tracer, owner, *args, **kwargs)


@rule_for(slice)
def _slice(tracer: Tracer, *bounds: Any) -> Any:
    return slice(*bounds)


@rule_for(typing.cast)
def _cast(tracer: Tracer, typ: Any, val: Any) -> Any:
    return val


# Operators


def _binary_rule(name: str) -> Rule:
    return lambda tracer, left, right, /: operators.binary(tracer, name, left, right)


def _unary_rule(name: str) -> Rule:
    return lambda tracer, operand, /: operators.unary(tracer, name, operand)


for _name, _operator in BINARY.items():
    rule_for(_operator.function)(_binary_rule(_name))
for _name, _function in UNARY.items():
    rule_for(_function)(_unary_rule(_name))
rule_for(pow)(_binary_rule("Pow"))
rule_for(abs)(_unary_rule("abs"))
rule_for(bool, operator.truth)(lambda tracer, value=False, /: operators.truth(tracer, value))
rule_for(operator.not_)(lambda tracer, value, /: not operators.truth(tracer, value))
rule_for(operator.getitem)(containers.item)
rule_for(operator.setitem)(containers.store_item)
rule_for(len)(containers.length)


# Text


def _text_rule(function: Any) -> Rule:
    def rule(tracer: Tracer, *args: Any) -> Any:
        copies = formatting.printable_copy(tracer, args)
        return MISSING if copies is MISSING else function(*copies)

    return rule


for _function in (str, repr, ascii, format):
    rule_for(_function)(_text_rule(_function))


@rule_for(print)
def _print(tracer: Tracer, /, *args: Any, **options: Any) -> Any:
    """Print copies under `grad`, where a barrier would lose the gradient. Anywhere else, `print` is unseen code."""
    if not is_differentiating():
        return MISSING
    if tracer.is_dry_run:
        tracer.barrier("it prints")
    tracer.stop_recording("it prints")
    copies = formatting.printable_copy(tracer, args)
    return MISSING if copies is MISSING else print(*copies, **options)


# Making objects

rule_for(object.__init__)(lambda tracer, instance, /: None)
rule_for(object)(lambda tracer, /: tracer.local_objects.add(object()))
rule_for(tuple.__new__)(lambda tracer, kind, items, /: tuple.__new__(kind, iteration.listed(tracer, items)))
rule_for(tuple)(lambda tracer, items=(), /: items if type(items) is tuple else tuple(iteration.listed(tracer, items)))
rule_for(list)(lambda tracer, items=(), /: iteration.listed(tracer, items))
rule_for(collections.defaultdict)(
    lambda tracer, factory=None, /: tracer.local_objects.add(collections.defaultdict(factory))
)


@rule_for(object.__new__)
def _new(tracer: Tracer, kind: Any, /) -> Any:
    return MISSING if hasattr(kind, "__del__") else tracer.local_objects.add(object.__new__(kind))


@rule_for(collections.deque)
def _deque(tracer: Tracer, /, iterable: Any = (), maxlen: Any = None) -> Any:
    items = iteration.listed(tracer, iterable)
    return tracer.local_objects.add(collections.deque(items, containers.as_key(tracer, maxlen)))


def _constructor_rule(function: Any) -> Rule:
    """Return the rule for a function that only keeps its arguments in a new object, which may so hold proxies."""
    return lambda tracer, /, *args, **kwargs: tracer.local_objects.add(function(*args, **kwargs))


for _function in (functools.partial, types.SimpleNamespace, types.CellType, make_function):
    rule_for(_function)(_constructor_rule(_function))


@rule_for(np.errstate)
def _errstate(tracer: Tracer, /, **settings: Any) -> Any:
    return tracer.local_objects.add(np.errstate(**settings)) if is_immutable(tuple(settings.values())) else MISSING


def _mapping_rule(kind: Any) -> Rule:
    def rule(tracer: Tracer, source: Any = (), /, **named: Any) -> Any:
        return tracer.local_objects.add(kind(containers.pairs_of(tracer, source), **named))

    return rule


def _set_rule(kind: Any) -> Rule:
    def rule(tracer: Tracer, items: Any = (), /) -> Any:
        keys = [containers.as_key(tracer, item) for item in iteration.listed(tracer, items)]
        return tracer.local_objects.add(kind(keys))

    return rule


for _function in (dict, collections.OrderedDict):
    rule_for(_function)(_mapping_rule(_function))
for _function in (set, frozenset):
    rule_for(_function)(_set_rule(_function))
