"""Models of the built-in functions that take iterables. Each is the real one, on items and callbacks that are seen."""

from __future__ import annotations

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.tracing.python import attributes, containers, iteration, operators
from exprc.tracing.python.rules.registry import Rule, rule_for
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def callback(function: Any) -> Callable[..., Any]:
    """For C code that calls it, whether or not the call is still being traced."""

    def call(*args: Any) -> Any:
        tracer = iteration.current()
        return tracer.call(function, *args) if tracer else to_real(function)(*to_real(args))

    return call


def _test(function: Any) -> Callable[[Any], bool]:
    def test(item: Any) -> bool:
        outcome = item if function is None else callback(function)(item)
        return operators.truth(tracer, outcome) if (tracer := iteration.current()) else bool(to_real(outcome))

    return test


def _iterator(function: Any, iterables: slice, first: Callable[[Any], Any] | None = None) -> Rule:
    """`iterables` picks those among the arguments. `first` converts a function that comes before them."""

    def model(tracer: Tracer, /, *args: Any, **options: Any) -> Any:
        places = range(len(args))[iterables]
        rest = [x for place, x in enumerate(args) if place not in places and not (first and place == 0)]
        if not places or not is_immutable((*rest, *options.values())):
            return MISSING
        given = [iteration.iterate(tracer, x) if place in places else x for place, x in enumerate(args)]
        given = [x if place in places or first else containers.as_key(tracer, x) for place, x in enumerate(given)]
        given[0] = first(args[0]) if first else given[0]
        made = function(*given, **{name: containers.as_key(tracer, x) for name, x in options.items()})
        return tracer.local_objects.add(iteration.counted(made) if function in _HOLDING else made)

    return model


# These keep items for later, which may be lazy arrays that must come out real.
_HOLDING = (itertools.product, itertools.pairwise, itertools.combinations, itertools.permutations, itertools.cycle)

_function: Any
for _function in (zip, itertools.chain, itertools.product, itertools.zip_longest):
    rule_for(_function)(_iterator(_function, slice(None)))
for _function in (enumerate, itertools.islice, *_HOLDING[1:]):
    rule_for(_function)(_iterator(_function, slice(1)))
rule_for(map)(_iterator(map, slice(1, None), callback))
rule_for(filter)(_iterator(filter, slice(1, 2), _test))


@rule_for(itertools.count)
def _count(tracer: Tracer, /, *args: Any) -> Any:
    return (
        tracer.local_objects.add(itertools.count(*containers.as_key(tracer, args))) if is_immutable(args) else MISSING
    )


@rule_for(itertools.repeat)
def _repeat(tracer: Tracer, value: Any, /, *times: Any) -> Any:
    return tracer.local_objects.add(iteration.counted(itertools.repeat(value, *containers.as_key(tracer, times))))


@rule_for(np.ndindex)
def _ndindex(tracer: Tracer, /, *shape: Any) -> Any:
    return tracer.local_objects.add(np.ndindex(*containers.as_key(tracer, shape))) if is_immutable(shape) else MISSING


@rule_for(iter)
def _iter(tracer: Tracer, iterable: Any, /) -> Any:
    is_iterator = hasattr(type(iterable), "__next__") and iterable not in tracer.local_objects
    return MISSING if is_iterator else iteration.iterate(tracer, iterable)


@rule_for(next)
def _next(tracer: Tracer, iterator: Any, default: Any = MISSING, /) -> Any:
    if iterator not in tracer.local_objects and not attributes.special_method(tracer, iterator, "__next__"):
        return MISSING
    if type(iterator) is types.GeneratorType and default is MISSING:
        return next(iterator)
    if (item := iteration.following(tracer, iterator)) is MISSING and default is MISSING:
        raise StopIteration
    return default if item is MISSING else item


rule_for(reversed)(lambda tracer, sequence, /: iteration.backwards(tracer, sequence))


# Folding


def _operate(name: str, left: Any, right: Any) -> Any:
    """The call may turn plain between two items."""
    tracer = iteration.current()
    return (
        operators.binary(tracer, name, left, right)
        if tracer
        else operators.BINARY[name].function(to_real(left), to_real(right))
    )


def _leading_plain_values(items: Iterator[Any]) -> tuple[list[Any], Iterator[Any] | None]:
    """Those that come first, and the rest, or None if there is no other. The rest are taken only in their turn."""
    numbers: list[Any] = []
    for item in items:
        if not is_immutable(item := unwrap_computed(item)):
            return numbers, itertools.chain([item], items)
        numbers.append(item)
    return numbers, None


def _total(function: Any, name: str, identity: int) -> Rule:
    def model(tracer: Tracer, items: Any, /, start: Any = identity) -> Any:
        numbers, rest = _leading_plain_values(iteration.iterate(tracer, items))
        if rest is None and is_immutable(
            start
        ):  # since Python 3.12, the real function adds floats more exactly than `+`
            return tracer.tape.compute(function, (numbers,), {"start": start})
        return functools.reduce(functools.partial(_operate, name), itertools.chain(numbers, rest or ()), start)

    return model


rule_for(sum)(_total(sum, "Add", 0))
rule_for(math.prod)(_total(math.prod, "Mult", 1))
rule_for(math.fsum)(
    lambda tracer, items, /: tracer.tape.compute(
        math.fsum, ([containers.as_key(tracer, x) for x in iteration.listed(tracer, items)],), {}
    )
)
rule_for(any)(lambda tracer, items, /: any(map(_test(None), iteration.iterate(tracer, items))))
rule_for(all)(lambda tracer, items, /: all(map(_test(None), iteration.iterate(tracer, items))))
rule_for(functools.reduce)(
    lambda tracer, function, items, /, *start: functools.reduce(
        callback(function), iteration.iterate(tracer, items), *start
    )
)


class _Ranked:
    """An item's key, for the real `min`, `max` and `sorted` to compare."""

    def __init__(self, key: Any) -> None:
        self._key = key

    def __lt__(self, other: _Ranked) -> bool:
        return _test(None)(_operate("Lt", self._key, other._key))

    def __gt__(self, other: _Ranked) -> bool:
        return _test(None)(_operate("Gt", self._key, other._key))


def _ordering(function: Any) -> Rule:
    def model(tracer: Tracer, first: Any, /, *others: Any, key: Any = None, **options: Any) -> Any:
        if others and (function is sorted or options):
            return MISSING
        items: Any = map(unwrap_computed, [first, *others] if others else iteration.iterate(tracer, first))
        if key is None and function is not sorted:
            numbers, rest = _leading_plain_values(items)
            if numbers and rest is None:
                return tracer.tape.compute(function, (numbers,), {})
            items = itertools.chain(numbers, rest or ())
        if "reverse" in options:
            options["reverse"] = _test(None)(options["reverse"])
        result = function(items, key=lambda item: _Ranked(item if key is None else callback(key)(item)), **options)
        return tracer.local_objects.add(result) if function is sorted else result

    return model


for _function in (min, max, sorted):
    rule_for(_function)(_ordering(_function))
