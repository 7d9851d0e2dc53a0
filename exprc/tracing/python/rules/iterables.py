"""Rules for the built-in functions that take iterables.

Each calls the real function, so that Python's own order and errors are kept. It only passes in traced iterators for the
iterables, and wrappers for the callbacks that lead back to the tracer.
"""

from __future__ import annotations

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.tracing.pending import concretization
from exprc.tracing.python import classes, containers, hooks, iteration
from exprc.tracing.python.rules.registry import Rule, rule_for
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import is_immutable, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def _callback(function: Any) -> Callable[..., Any]:
    """Wrap a function for C code to call, whether or not the call is still being traced by then."""

    def call(*args: Any) -> Any:
        tracer = iteration.current()
        return tracer.call(function, *args) if tracer else to_real(function)(*to_real(args))

    return call


def _predicate(function: Any) -> Callable[[Any], bool]:
    """Wrap the function of `filter`, where None stands for the item's own truth."""
    return lambda item: hooks.truth(item if function is None else _callback(function)(item))


# Making iterators

# These keep items for later, which may be lazy arrays that must come out real.
_HOLDING = (itertools.product, itertools.pairwise, itertools.combinations, itertools.permutations, itertools.cycle)


def _iterator_rule(function: Any, iterables: slice, wrap_callback: Callable[[Any], Any] | None = None) -> Rule:
    """Return the rule for a function that makes an iterator.

    `iterables` picks those among its arguments. `wrap_callback` is given if the first argument is a function.
    """

    def rule(tracer: Tracer, /, *args: Any, **options: Any) -> Any:
        iterable_positions = range(len(args))[iterables]
        after_callback = range(1 if wrap_callback else 0, len(args))
        other_positions = [position for position in after_callback if position not in iterable_positions]
        others = [args[position] for position in other_positions]
        if not iterable_positions or not is_immutable((*others, *options.values())):
            return MISSING
        arguments = list(args)
        for position in iterable_positions:
            arguments[position] = iteration.iterate(tracer, args[position])
        if wrap_callback:
            arguments[0] = wrap_callback(args[0])
        else:
            for position in other_positions:
                arguments[position] = containers.as_key(tracer, args[position])
        iterator = function(*arguments, **{name: containers.as_key(tracer, value) for name, value in options.items()})
        return tracer.local_objects.add(iteration.counted(iterator) if function in _HOLDING else iterator)

    return rule


_OF_MANY_ITERABLES = (zip, itertools.chain, itertools.product, itertools.zip_longest)
_OF_ONE_ITERABLE = (
    enumerate,
    itertools.islice,
    itertools.pairwise,
    itertools.combinations,
    itertools.permutations,
    itertools.cycle,
)
_function: Any
for _function in _OF_MANY_ITERABLES:
    rule_for(_function)(_iterator_rule(_function, slice(None)))
for _function in _OF_ONE_ITERABLE:
    rule_for(_function)(_iterator_rule(_function, slice(1)))
rule_for(map)(_iterator_rule(map, slice(1, None), _callback))
rule_for(filter)(_iterator_rule(filter, slice(1, 2), _predicate))


@rule_for(itertools.count)
def _count(tracer: Tracer, /, *args: Any) -> Any:
    if not is_immutable(args):
        return MISSING
    return tracer.local_objects.add(itertools.count(*containers.as_key(tracer, args)))


@rule_for(itertools.repeat)
def _repeat(tracer: Tracer, value: Any, /, *times: Any) -> Any:
    return tracer.local_objects.add(iteration.counted(itertools.repeat(value, *containers.as_key(tracer, times))))


@rule_for(np.ndindex)
def _ndindex(tracer: Tracer, /, *shape: Any) -> Any:
    return tracer.local_objects.add(np.ndindex(*containers.as_key(tracer, shape))) if is_immutable(shape) else MISSING


@rule_for(iter)
def _iter(tracer: Tracer, iterable: Any, /) -> Any:
    is_outside_iterator = hasattr(type(iterable), "__next__") and iterable not in tracer.local_objects
    return MISSING if is_outside_iterator else iteration.iterate(tracer, iterable)


@rule_for(reversed)
def _reversed(tracer: Tracer, sequence: Any, /) -> Any:
    return iteration.iterate_backwards(tracer, sequence)


@rule_for(next)
def _next(tracer: Tracer, iterator: Any, default: Any = MISSING, /) -> Any:
    if iterator not in tracer.local_objects and not classes.special_method(tracer, iterator, "__next__"):
        return MISSING
    if type(iterator) is types.GeneratorType and default is MISSING:
        return next(iterator)  # Its `StopIteration` carries the value that it returns.
    item = iteration.next_item(tracer, iterator)
    if item is MISSING and default is MISSING:
        raise StopIteration
    return default if item is MISSING else item


# Reducing. The operators go through their hooks, because the call may turn plain between two items.


def _leading_immutables(items: Iterator[Any]) -> tuple[list[Any], Iterator[Any] | None]:
    """Return the immutable items that come first, and the rest or None. The rest are taken only in their turn."""
    leading: list[Any] = []
    for item in items:
        item = unwrap_computed(item)
        if not is_immutable(item):
            return leading, itertools.chain([item], items)
        leading.append(item)
    return leading, None


def _total_rule(function: Any, operator: str, identity: int) -> Rule:
    def rule(tracer: Tracer, items: Any, /, start: Any = identity) -> Any:
        numbers, rest = _leading_immutables(iteration.iterate(tracer, items))
        if rest is None and is_immutable(start):  # Since Python 3.12, `sum` adds floats more exactly than `+` does.
            return tracer.tape.compute(function, (numbers,), {"start": start})
        return functools.reduce(functools.partial(hooks.binary, operator), itertools.chain(numbers, rest or ()), start)

    return rule


rule_for(sum)(_total_rule(sum, "Add", 0))
rule_for(math.prod)(_total_rule(math.prod, "Mult", 1))


@rule_for(math.fsum)
def _fsum(tracer: Tracer, items: Any, /) -> Any:
    numbers = [containers.as_key(tracer, item) for item in iteration.listed(tracer, items)]
    return tracer.tape.compute(math.fsum, (numbers,), {})


@rule_for(any)
def _any(tracer: Tracer, items: Any, /) -> Any:
    return any(map(hooks.truth, iteration.iterate(tracer, items)))


@rule_for(all)
def _all(tracer: Tracer, items: Any, /) -> Any:
    return all(map(hooks.truth, iteration.iterate(tracer, items)))


@rule_for(functools.reduce)
def _reduce(tracer: Tracer, function: Any, items: Any, /, *start: Any) -> Any:
    return functools.reduce(_callback(function), iteration.iterate(tracer, items), *start)


# Ordering


class _SortKey:
    """This is an item's key, which the real `min`, `max` and `sorted` compare through the hooks."""

    def __init__(self, key: Any) -> None:
        self._key = key

    def __lt__(self, other: _SortKey) -> bool:
        return hooks.truth(hooks.binary("Lt", self._key, other._key))

    def __gt__(self, other: _SortKey) -> bool:
        return hooks.truth(hooks.binary("Gt", self._key, other._key))


def _ordering_rule(function: Any) -> Rule:
    def rule(tracer: Tracer, first: Any, /, *others: Any, key: Any = None, **options: Any) -> Any:
        if others and (function is sorted or options):  # That is a mistake, which the real function reports.
            return MISSING
        if "reverse" in options:  # It keeps its type, since the types that Python takes depend on its version.
            why = "the direction of a sort depends on the data"
            options["reverse"] = concretization.value_of(tracer, options["reverse"], why, only_looks=True)
            if not is_immutable(options["reverse"]):
                return MISSING
        items: Any = map(unwrap_computed, [first, *others] if others else iteration.iterate(tracer, first))
        if key is None and function is not sorted:  # The least or the greatest of some numbers can stay traced.
            numbers, rest = _leading_immutables(items)
            if numbers and rest is None:
                return tracer.tape.compute(function, (numbers,), {})
            items = itertools.chain(numbers, rest or ())
        result = function(items, key=lambda item: _SortKey(item if key is None else _callback(key)(item)), **options)
        return tracer.local_objects.add(result) if function is sorted else result

    return rule


for _function in (min, max, sorted):
    rule_for(_function)(_ordering_rule(_function))
