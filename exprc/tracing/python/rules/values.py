"""Models of the built-in functions that compute, format, or make an object."""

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
from exprc.tracing.array_calls import operations
from exprc.tracing.host_calls import libraries
from exprc.tracing.pending import concretization
from exprc.tracing.python import containers, iteration, operators
from exprc.tracing.python.rules.registry import Rule, rule_for
from exprc.tracing.syntax.compiling import make_function
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import LazyArray, Method, is_immutable, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# Pure functions of plain values


def _holds_numbers(tracer: Tracer, value: Any) -> bool:
    """Whether it is an array whose conversion to a number runs only NumPy's code."""
    is_objects = type(value) is np.ndarray and value.dtype.hasobject
    return tracer.takes_for_array(value) and not is_objects and libraries.template_of(value) is None


def pure(function: Any) -> Rule:
    def model(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(tracer.takes_for_array, args := tuple(map(unwrap_computed, args)))):
            why = f"Python needs the value of an array for {name_of(function)}"
            if not all(is_immutable(x) or _holds_numbers(tracer, x) for x in (*args, *kwargs.values())):
                return MISSING
            values = [concretization.value_of(tracer, x, why, only_looks=function in (bool, int)) for x in args]
            return function(*values, **{name: concretization.value_of(tracer, x, why) for name, x in kwargs.items()})
        copies = [containers.plain_copy(tracer, x) for x in (*args, *kwargs.values())]
        if any(x is MISSING for x in copies):
            return MISSING
        result = tracer.tape.compute(
            function, tuple(copies[: len(args)]), dict(zip(kwargs, copies[len(args) :], strict=True))
        )
        return tracer.local_objects.add(result) if type(result) in (list, set, dict) else result

    return model


_MATH_FUNCTIONS = [
    function
    for function in (*vars(math).values(), *vars(cmath).values())
    if type(function) is types.BuiltinFunctionType and function not in (math.prod, math.fsum)  # These take iterables.
]
for _function in (int, float, complex, range, ord, chr, bin, hex, oct, bytes, operator.index, *_MATH_FUNCTIONS):
    rule_for(_function)(pure(_function))


@rule_for(round)
def _round(tracer: Tracer, /, number: Any, ndigits: Any = None) -> Any:
    is_formula = (
        type(number := unwrap_computed(number)) is LazyArray and number._library is None and ndigits is not None
    )
    if is_formula and (number._is_dense or tracer.type_of(number) is not np.ndarray):
        return operations.apply(tracer, np.round, number, ndigits)
    return pure(round)(tracer, number, ndigits)


def of_plain_value(tracer: Tracer, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of a string, a number or the like."""
    if type(owner) is str and name == "join" and len(args) == 1:
        args = (iteration.listed(tracer, args[0]),)
        if (result := pure(Method(name))(tracer, owner, *args)) is MISSING:
            return tracer.run_unseen("it joins what is not text", owner.join, *args)
        return result
    if type(owner) is str and name == "format":
        shown = operators.showable(tracer, (args, tuple(kwargs.values())))
        return shown if shown is MISSING else owner.format(*shown[0], **dict(zip(kwargs, shown[1], strict=True)))
    return pure(Method(name))(tracer, owner, *args, **kwargs)


@rule_for(slice)
def _slice(tracer: Tracer, *bounds: Any) -> Any:
    return slice(*bounds)


@rule_for(typing.cast)
def _cast(tracer: Tracer, typ: Any, val: Any) -> Any:
    return val


# Operators


def _binary(name: str) -> Rule:
    return lambda tracer, left, right, /: operators.binary(tracer, name, left, right)


def _unary(name: str) -> Rule:
    return lambda tracer, operand, /: operators.unary(tracer, name, operand)


for _name, _operator in operators.BINARY.items():
    rule_for(_operator.function)(_binary(_name))
for _name, _function in operators.UNARY.items():
    rule_for(_function)(_unary(_name))
rule_for(pow)(_binary("Pow"))
rule_for(abs)(_unary("abs"))
rule_for(bool, operator.truth)(lambda tracer, value=False, /: operators.truth(tracer, value))
rule_for(operator.not_)(lambda tracer, value, /: not operators.truth(tracer, value))
rule_for(operator.getitem)(containers.item)
rule_for(operator.setitem)(containers.store_item)
rule_for(len)(containers.length)


# Text


def _text(function: Any) -> Rule:
    def model(tracer: Tracer, *args: Any) -> Any:
        shown = operators.showable(tracer, args)
        return shown if shown is MISSING else function(*shown)

    return model


for _function in (str, repr, ascii, format):
    rule_for(_function)(_text(_function))


@rule_for(print)
def _print(tracer: Tracer, /, *args: Any, **options: Any) -> Any:
    """Under `grad` it prints copies, and so needs nothing else computed."""
    if not is_differentiating():
        return MISSING
    if tracer.is_dry_run:
        tracer.barrier("it prints")
    tracer.stop_recording("it prints")
    shown = operators.showable(tracer, args)
    return shown if shown is MISSING else print(*shown, **options)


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
    return tracer.local_objects.add(
        collections.deque(iteration.listed(tracer, iterable), containers.as_key(tracer, maxlen))
    )


def _own(function: Any) -> Rule:
    return lambda tracer, /, *args, **kwargs: tracer.local_objects.add(function(*args, **kwargs))


for _function in (functools.partial, types.SimpleNamespace, types.CellType, make_function):
    rule_for(_function)(_own(_function))


@rule_for(np.errstate)
def _errstate(tracer: Tracer, /, **settings: Any) -> Any:
    return tracer.local_objects.add(np.errstate(**settings)) if is_immutable(tuple(settings.values())) else MISSING


def _mapping(kind: Any) -> Rule:
    def model(tracer: Tracer, source: Any = (), /, **named: Any) -> Any:
        return tracer.local_objects.add(kind(containers.pairs_of(tracer, source), **named))

    return model


def _set(kind: Any) -> Rule:
    def model(tracer: Tracer, items: Any = (), /) -> Any:
        return tracer.local_objects.add(kind([containers.as_key(tracer, x) for x in iteration.listed(tracer, items)]))

    return model


for _function in (dict, collections.OrderedDict):
    rule_for(_function)(_mapping(_function))
for _function in (set, frozenset):
    rule_for(_function)(_set(_function))
