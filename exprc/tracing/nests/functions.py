"""Compiles a call of a function that is not inlined: by its rule if it has one, and else as a call of the host's."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from exprc.tracing.host_calls import purity
from exprc.tracing.nests import host, operations
from exprc.tracing.nests.arrays import formulas
from exprc.tracing.nests.arrays import functions as array_functions
from exprc.tracing.nests.lists import methods
from exprc.tracing.nests.lists.copies import as_list
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars import draws
from exprc.tracing.nests.scalars import functions as scalar_functions
from exprc.tracing.nests.scalars.conversions import as_index, as_number, cast
from exprc.tracing.nests.scalars.ranges import range_of
from exprc.tracing.nests.values import (
    DTYPES,
    NONE,
    Adapter,
    Array,
    Formula,
    Known,
    List,
    Method,
    Number,
    Outside,
    Tuple,
    Unsupported,
    Value,
    described,
    from_constant,
    integer,
)
from exprc.tracing.values import proxies
from exprc.tracing.values.introspection import name_of

_PURE_BUILT_INS = (pow, round, abs, divmod, int, float, complex, bool)
_DRAWING_IN_PLACE = ("shuffle",)


def call_known(nest: Nest, callee: Value, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    if isinstance(callee, Method):
        return _call_method(nest, callee, arguments, keywords)
    if not isinstance(callee, Known):
        raise Unsupported(f"it calls {described(callee)}")
    function = callee.value
    if (generator := purity.generator_of(function)) is not None and hasattr(function, "__self__"):
        return _draw(nest, Known(generator), type(generator), function.__name__, arguments, keywords)
    is_pure = any(function is each for each in _PURE_BUILT_INS) or getattr(function, "__self__", None) is math
    is_pure |= purity.is_numpys(function) and purity.only_computes(function) and not purity.is_draw(function)
    is_pure &= "out" not in keywords
    is_cheap = type(function) in (np.ufunc, type, types.BuiltinFunctionType) and function not in array_functions.RULES
    if (
        is_pure
        and (is_cheap or function is np.dtype)
        and not keywords
        and (result := operations.folded(function, arguments))
    ):
        return result
    rule = _RULES.get(function)
    if is_pure and function not in (len, bool):
        arguments = [as_list(nest, each) for each in arguments]
    if function in (np.array, np.asarray) and arguments and isinstance(source := arguments[0], List):
        with contextlib.suppress(Unsupported):
            arguments = (
                [methods.as_formula(nest, source), *arguments[1:]] if not (keywords or arguments[1:]) else arguments
            )
    if rule is None and type(function) is np.ufunc:
        rule = lambda nest, *values: formulas.apply_ufunc(nest, function, values)  # noqa: E731
    return _by_rule_or_host(nest, rule, function, is_pure, arguments, keywords)


def _by_rule_or_host(
    nest: Nest,
    rule: Callable[..., Value | None] | None,
    function: Any,
    is_pure: bool,
    arguments: Sequence[Value],
    keywords: Mapping[str, Value],
) -> Value:
    try:
        if rule is None or not _takes(rule, len(arguments), tuple(keywords)):
            raise Unsupported(f"it calls {name_of(function)}")
        return rule(nest, *arguments, **keywords) or NONE
    except Unsupported:
        if not is_pure:
            raise
        return host.call(nest, function, arguments, keywords)


@functools.lru_cache(maxsize=1024)
def _takes(rule: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(*range(count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _call_method(nest: Nest, method: Method, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    owner, name = method.owner, method.name
    if isinstance(owner, Outside):
        return _draw(nest, owner, type(nest.outside.examples[owner.read]), name, arguments, keywords)
    if isinstance(owner, Array | Formula):
        function, rule = getattr(np.ndarray, name), array_functions.METHODS.get(name)
        if name == "sort":
            return host.call(nest, function, [owner, *arguments], keywords, writes=True)
        is_pure = purity.only_computes(proxies.Method(name)) and "out" not in keywords
    else:
        function, rule, is_pure = getattr(as_number(owner).kind, name), _NUMBER_METHODS.get(name), True
    return _by_rule_or_host(nest, rule, function, is_pure, [owner, *arguments], keywords)


def _draw(
    nest: Nest, generator: Value, kind: type, name: str, arguments: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    if name.startswith(("_", "get_", "set_", "seed", "spawn")) or "out" in keywords:
        raise Unsupported(f"it calls {name} on a random generator")
    function, given = getattr(kind, name), [generator, *arguments]
    if name in _DRAWING_IN_PLACE:
        return host.call(nest, function, given, keywords, writes=True)
    return _by_rule_or_host(nest, draws.RULES.get((kind.__name__, name)), function, True, given, keywords)


def _enumerate(nest: Nest, iterable: Value, start: Value | None = None) -> Value:
    return Adapter(enumerate, (iterable, integer(as_index(nest, start or from_constant(0)))))


def _zip(nest: Nest, first: Value, /, *others: Value, strict: Value | None = None) -> Value:
    sequences = tuple([operations.as_sequence(nest, each) for each in (first, *others)])
    if strict is not None:  # Python would raise only at the end, so it has to run the whole loop.
        counts = [operations.count_of(nest, sequence) for sequence in sequences]
        are_equal = nest.code.all(*[nest.code("equal", count, counts[0]) for count in counts])
        nest.check(nest.code("bitwise_or", are_equal, nest.code("invert", operations.truth(nest, strict).operand)))
    return Adapter(zip, sequences)


def _item(nest: Nest, number: Number, /) -> Value:
    kind = complex if number.is_complex else {"b": bool, "f": float}.get(DTYPES[number.kind].kind, int)
    return scalar_functions.RULES[kind](nest, number)


_NUMBER_METHODS: dict[str, Callable[..., Value | None]] = {
    "item": _item,
    "conjugate": lambda nest, x, /: cast(
        nest, as_number(formulas.apply_ufunc(nest, np.conjugate, [x])), int if x.kind is bool else x.kind
    ),
}
_RULES: dict[Any, Callable[..., Value | None]] = {
    **scalar_functions.RULES,
    **array_functions.RULES,
    range: range_of,
    list: lambda nest: Tuple((), list),
    collections.deque: methods.new_deque,
    methods.add_to_new: methods.add_to_new,
    len: operations.length,
    abs: lambda nest, x, /: operations.operate(nest, "abs", x),
    pow: lambda nest, base, exp: operations.operate(nest, "Pow", base, exp),
    bool: lambda nest, x, /: operations.truth(nest, x),
    enumerate: lambda nest, iterable, start=None: _enumerate(nest, operations.as_sequence(nest, iterable), start),
    zip: _zip,
    reversed: lambda nest, sequence, /: Adapter(reversed, (operations.as_sequence(nest, sequence, is_plain=True),)),
    tuple: lambda nest, sequence, /: Tuple(operations.items_of(nest, sequence)),
}
