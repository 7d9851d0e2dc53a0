"""Compiles calls. The user's own functions are inlined, a function with a rule is compiled by it, and the host makes
any other call that only computes or draws."""

from __future__ import annotations

import abc
import ast
import functools
import inspect
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from exprc.ir.serial.kernel import Block
from exprc.tracing.host_calls import purity
from exprc.tracing.nests import host, operations, paths
from exprc.tracing.nests.arrays import formulas
from exprc.tracing.nests.arrays import functions as array_functions
from exprc.tracing.nests.arrays.memory import settled
from exprc.tracing.nests.nest import Frame, Meeting, Nest, Scope
from exprc.tracing.nests.reads import Step
from exprc.tracing.nests.scalars import functions as scalar_functions
from exprc.tracing.nests.scalars.conversions import as_index, as_number, cast
from exprc.tracing.nests.scalars.ranges import range_of
from exprc.tracing.nests.syntax import comprehensions
from exprc.tracing.nests.syntax.definitions import Definition, definition_of
from exprc.tracing.nests.syntax.expressions import ExpressionCompiler
from exprc.tracing.nests.values import (
    DTYPES,
    NONE,
    UNBOUND,
    Adapter,
    Array,
    Formula,
    Known,
    LocalFunction,
    Method,
    Number,
    Outside,
    Tuple,
    Unreachable,
    Unsupported,
    Value,
    arrays_in,
    described,
    from_constant,
    integer,
)
from exprc.tracing.python.rules.registry import is_wrapper
from exprc.tracing.python.visibility import is_seen
from exprc.tracing.syntax import scopes
from exprc.tracing.values import proxies
from exprc.tracing.values.introspection import name_of

MAX_DEPTH = 16
_NOT_INLINED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOT_INLINED |= inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PURE_BUILT_INS = (pow, round, abs, divmod, int, float, complex, bool)
_DRAWING_IN_PLACE = ("shuffle",)


class Returned(Exception):
    """An inlined function has reached its only `return`, outside any branch or loop."""

    def __init__(self, value: Value) -> None:
        self.value = value


class CallCompiler(ExpressionCompiler, abc.ABC):
    @abc.abstractmethod
    def block(self, statements: list[ast.stmt]) -> None:
        """Compile statements."""

    def _Call(self, node: ast.Call) -> Value:
        nest, frame = self.nest, self.nest.frame
        read_before = set(nest.origins_read[frame.first_read :])
        function = self.value(node.func)
        if isinstance(function, Known) and comprehensions.is_fold(function.value, node):
            return self._fold(function.value, node)
        if any(keyword.arg is None for keyword in node.keywords):
            raise Unsupported("it passes keywords with **")
        arguments = self.values(node.args)
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        first_write, calling, frame.calling = len(nest.origins_written), frame.calling, node
        try:
            result = paths.for_each_type(nest, lambda callee: self._call(callee, arguments, keywords), function)
        finally:
            frame.calling = calling
        # Writes to what the call has only just made are no effect, since Python could do them again.
        older = {origin for value in (*arguments, *keywords.values()) for x in arrays_in(value) for origin in x.origins}
        written = {x for x in nest.origins_written[first_write:] if x in older or not nest.is_made_here(x)}
        if not written:
            return result
        if nest.only_exit is not None or not written.isdisjoint(read_before):
            raise Unsupported("it calls a function with an effect in the middle of an expression")
        frame.variables[node] = result = self.kept(result)
        return result

    def _call(self, function: Value, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        nest, outside = self.nest, self.nest.outside
        if isinstance(function, LocalFunction):
            if function.parent not in nest.frames:
                raise Unsupported("it calls a function that another has returned")
            return self._inline(function.parent.definition.inner(function.node), function, arguments, keywords)
        if isinstance(function, Outside):
            example = outside.examples[function.read]
            if type(example) is types.MethodType:
                inner, instance = (outside.read(Step.ATTRIBUTE, function.read, x) for x in ("__func__", "__self__"))
                return self._call(inner, [instance, *arguments], keywords)
            if is_wrapper(example):
                return self._call(outside.read(Step.ATTRIBUTE, function.read, "_function"), arguments, keywords)
            is_visible = type(example) is types.FunctionType and is_seen(example)
            if not (is_visible and (definition := definition_of(example.__code__, example.__globals__))):
                raise Unsupported(f"it calls {name_of(example)}")
            return self._inline(definition, function.read, arguments, keywords)
        if function in (Known(min), Known(max)) and not keywords:
            return self._extreme("Lt" if function == Known(min) else "Gt", arguments)

        def call_typed(*values: Value) -> Value:
            given = dict(zip(keywords, values[len(arguments) :], strict=True))
            return _call_known(nest, function, values[: len(arguments)], given)

        return paths.for_each_type(nest, call_typed, *arguments, *keywords.values())

    def _extreme(self, comparison: str, arguments: Sequence[Value]) -> Value:
        if len(arguments) < 2:
            raise Unsupported("it takes the extreme of a sequence whose items are unpacked")

        def better(best: Value, other: Value) -> Value:
            is_better = self.truth(self.operate(comparison, other, best))
            return paths.choose(self.nest, is_better, lambda: other, lambda: best)

        return functools.reduce(better, arguments)

    def _fold(self, function: Any, node: ast.Call) -> Value:
        """Compile a call such as `sum(x * x for x in row)` as a loop, which Python would have to start again."""
        nest, frame = self.nest, self.nest.frame
        definition = frame.definition.made_up(node, lambda: comprehensions.as_function(function, node))
        arguments = [settled(nest, value) for value in self.values(comprehensions.arguments_of(node))]
        variables: Scope = dict(zip(scopes.parameters_of(definition.tree), arguments, strict=True))
        with nest.setting(only_exit=nest.exit()):
            return self._enter(definition, LocalFunction(definition.tree, frame), variables)

    # Inlining

    def _inline(
        self,
        definition: Definition,
        function: int | LocalFunction,
        arguments: Sequence[Value],
        keywords: Mapping[str, Value],
    ) -> Value:
        given = definition.by_parameter([*map(self.kept, arguments)], {k: self.kept(v) for k, v in keywords.items()})
        if given is None:
            raise Unsupported(f"it calls {definition.code.co_name} with the wrong arguments")
        return self._enter(definition, function, self.parameters(definition, function, given))

    def _enter(self, definition: Definition, function: int | LocalFunction, variables: Scope) -> Value:
        nest, code = self.nest, self.nest.code
        if any(frame.definition is definition for frame in nest.frames) or len(nest.frames) == MAX_DEPTH:
            raise Unsupported("it is recursive")
        end = Meeting(code.number(), (paths.RESULT,))
        nest.frames.append(frame := Frame(definition, nest.site(), function, variables, end))
        try:
            with code.body() as body:
                try:
                    self.block(definition.tree.body)
                    self.give_back(NONE)
                except Returned as returned:
                    result: Value | None = returned.value
                except Unreachable:
                    result = None
            code.statements += [Block(end.label, tuple(body))] if end.arrivals else body
            if result is not None:
                return result
            if not end.arrivals:
                raise Unreachable
            paths.load(nest, paths.forms_of(end.arrivals, end.label))
            return frame.variables[paths.RESULT]
        finally:
            nest.frames.pop()

    def give_back(self, value: Value) -> None:
        """Return from an inlined function."""
        frame = self.nest.frame
        assert frame.end is not None
        if len(frame.path) <= 1 and not frame.end.arrivals:
            raise Returned(value)
        frame.variables[paths.RESULT] = value
        paths.jump(self.nest, frame.end)

    def parameters(self, definition: Definition, function: int | LocalFunction, given: Mapping[str, Value]) -> Scope:
        """Return the function's parameters with their values, where a default stands for each that is not given."""
        if definition.code.co_flags & _NOT_INLINED or definition.looks_at_its_variables:
            raise Unsupported(f"{definition.code.co_name} is a generator, takes * or **, or looks at its own variables")
        variables: Scope = {}
        for name in scopes.parameters_of(definition.tree):
            variables[name] = given.get(name, UNBOUND)
            if name not in given and isinstance(function, int):
                variables[name] = self.nest.outside.read(Step.DEFAULT, function, name)
            if variables[name] == UNBOUND:
                raise Unsupported(f"it calls {definition.code.co_name} without `{name}`")
        return variables


# Functions that are not inlined


def _call_known(nest: Nest, callee: Value, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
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
    return host.call(nest, getattr(kind, name), [generator, *arguments], keywords, writes=name in _DRAWING_IN_PLACE)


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
    len: operations.length,
    abs: lambda nest, x, /: operations.operate(nest, "abs", x),
    pow: lambda nest, base, exp: operations.operate(nest, "Pow", base, exp),
    bool: lambda nest, x, /: operations.truth(nest, x),
    enumerate: lambda nest, iterable, start=None: _enumerate(nest, operations.as_sequence(nest, iterable), start),
    zip: _zip,
    reversed: lambda nest, sequence, /: Adapter(reversed, (operations.as_sequence(nest, sequence, is_plain=True),)),
    tuple: lambda nest, sequence, /: Tuple(operations.items_of(nest, sequence)),
}
