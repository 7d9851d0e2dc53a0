"""Compiles a call of a function that is not inlined: by its rule if it has one, and else as a call of the host's."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from exprc.tracing.host_calls import purity
from exprc.tracing.nests import host, operations
from exprc.tracing.nests.arrays import formulas
from exprc.tracing.nests.arrays import functions as array_functions
from exprc.tracing.nests.library import integers, markers
from exprc.tracing.nests.lists import methods, tables, texts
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
    Either,
    Formula,
    Known,
    List,
    Method,
    Number,
    Outside,
    Range,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    described,
    from_constant,
    integer,
)
from exprc.tracing.values import proxies
from exprc.tracing.values.introspection import name_of

_PURE_BUILT_INS = (pow, round, abs, divmod, int, float, complex, bool)
MAX_FACTORS = 8
_DRAWING_IN_PLACE = ("shuffle",)
_DRAWING_ITEMS = ("choice", "permutation", "permuted")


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
    # Python would draw again if the result had another dtype than the kernel expects.
    if name in _DRAWING_ITEMS and any(map(_has_varying_dtype, arguments[:1] or keywords.values())):
        raise Unsupported("it draws from items whose types vary")
    function, given = getattr(kind, name), [generator, *arguments]
    if name in _DRAWING_IN_PLACE:
        return host.call(nest, function, given, keywords, writes=True)
    is_legacy = kind is np.random.RandomState
    if not (is_legacy and nest.findings.has_host_draws) and (rule := draws.RULES.get((kind.__name__, name))):
        with contextlib.suppress(Unsupported):
            return _by_rule_or_host(nest, rule, function, False, given, keywords)
    drawn = host.call(nest, function, given, keywords)
    if nest.loop_depth and isinstance(drawn, Number) and is_legacy and not nest.findings.has_host_draws:
        nest.findings.has_host_draws = nest.findings.have_changed = True
    return drawn


def _has_varying_dtype(value: Value | None) -> bool:
    """Return whether the array that NumPy makes of the value may have another dtype on another trip."""
    match value:
        case List(list_type):
            return _has_varying_dtype(list_type.shared.item)
        case Tuple(items):
            return any(map(_has_varying_dtype, items))
        case Either(_, members):
            numbers = [member for member in members if isinstance(member, Number)]
            return len(numbers) < len(members) or len({np.dtype(number.kind) for number in numbers}) > 1
    return False


def _enumerate(nest: Nest, iterable: Value, start: Value | None = None) -> Value:
    return Adapter(enumerate, (iterable, integer(as_index(nest, start or from_constant(0)))))


def _zip(nest: Nest, first: Value, /, *others: Value, strict: Value | None = None) -> Value:
    sequences = tuple([operations.as_sequence(nest, each) for each in (first, *others)])
    if strict is not None:  # Python would raise only at the end, so it has to run the whole loop.
        counts = [operations.count_of(nest, sequence) for sequence in sequences]
        are_equal = nest.code.all(*[nest.code("equal", count, counts[0]) for count in counts])
        nest.check(nest.code("bitwise_or", are_equal, nest.code("invert", operations.truth(nest, strict).operand)))
    return Adapter(zip, sequences)


def _unchanging(nest: Nest, sequence: Value) -> Value:
    """`itertools` copies its iterables first, which only matters for one that can change."""
    if not isinstance(sequence, Range | Tuple):
        raise Unsupported(f"it passes {described(sequence)} to a function of itertools")
    return operations.as_sequence(nest, sequence)


def _product(nest: Nest, first: Value, /, *others: Value, repeat: Value | None = None) -> Value:
    times = constant_of(repeat) if repeat else 1
    if type(times) is not int or not 0 < times <= MAX_FACTORS:
        raise Unsupported("it repeats a product by a number that is not fixed and small")
    return Adapter(itertools.product, tuple([_unchanging(nest, each) for each in (first, *others)]) * times)


def _indices(nest: Nest, first: Value, /, *others: Value) -> Value:
    shape = first.items if isinstance(first, Tuple) and first.kind is tuple and not others else (first, *others)
    nest.check(nest.code.all(*[nest.code("greater_equal", as_index(nest, length), 0) for length in shape]))
    if not shape:
        raise Unsupported("it goes through the indices of no axes")
    return _product(nest, *[range_of(nest, length) for length in shape])


def _pairs(nest: Nest, iterable: Value, r: Value) -> Value:
    if r != from_constant(2):
        raise Unsupported("it goes through combinations that are not pairs")
    return Adapter(itertools.combinations, (_unchanging(nest, iterable), r))


def _power(nest: Nest, base: Value, exp: Value, mod: Value = NONE) -> Value:
    if mod == NONE:
        return operations.operate(nest, "Pow", base, exp)
    if any(as_number(each).kind is not int for each in (base, exp, mod)):
        raise Unsupported("it takes a power modulo a number, and not of Python's integers")
    return nest.compute_by(integers.power_modulo, base, exp, mod)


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
    ord: texts.ordinal,
    abs: lambda nest, x, /: operations.operate(nest, "abs", x),
    pow: _power,
    bool: lambda nest, x, /: operations.truth(nest, x),
    enumerate: lambda nest, iterable, start=None: _enumerate(nest, operations.as_sequence(nest, iterable), start),
    zip: _zip,
    itertools.product: _product,
    itertools.combinations: _pairs,
    np.ndindex: _indices,
    dict: lambda nest: tables.new(nest, dict),
    set: lambda nest: tables.new(nest, set),
    markers.bucket_of: tables.bucket_of,
    markers.on_host: lambda nest, function, argument: host.call(nest, function.value, [argument], {}),
    reversed: lambda nest, sequence, /: Adapter(reversed, (operations.as_sequence(nest, sequence, is_plain=True),)),
    tuple: lambda nest, sequence, /: Tuple(operations.items_of(nest, sequence)),
}
