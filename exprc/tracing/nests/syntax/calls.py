"""Compiles calls, and inlines those of the user's own functions."""

from __future__ import annotations

import abc
import ast
import bisect
import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

from exprc.ir.serial.kernel import Block
from exprc.tracing.nests import library, paths
from exprc.tracing.nests.arrays.memory import settled
from exprc.tracing.nests.functions import call_known
from exprc.tracing.nests.library import lists, markers, ordering
from exprc.tracing.nests.lists import methods, tables
from exprc.tracing.nests.lists.copies import as_list
from exprc.tracing.nests.nest import Frame, Function, Meeting, Nest, Scope
from exprc.tracing.nests.reads import Step, defaults_of
from exprc.tracing.nests.syntax import comprehensions, printing
from exprc.tracing.nests.syntax.definitions import Definition, definition_of
from exprc.tracing.nests.syntax.expressions import ExpressionCompiler, refuse_assignment_in
from exprc.tracing.nests.values import (
    NONE,
    UNBOUND,
    Known,
    List,
    LocalFunction,
    Method,
    Outside,
    Table,
    Unreachable,
    Unsupported,
    Value,
    arrays_in,
    from_constant,
)
from exprc.tracing.nests.variables import members_of
from exprc.tracing.python.rules.registry import is_wrapper
from exprc.tracing.python.visibility import is_seen
from exprc.tracing.syntax import scopes
from exprc.tracing.values.introspection import MISSING, name_of

MAX_DEPTH = 16
_NOT_INLINED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOT_INLINED |= inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# These stand for a call with one iterable, of which they get a list. `min` and `max` without a key are folds instead.
_TAKING_LISTS: dict[Value, Any] = {
    Known(sorted): ordering.in_order,
    Known(min): ordering.least,
    Known(max): ordering.greatest,
}
_SEARCHES: dict[Value, Any] = {
    Known(bisect.bisect_left): ordering.bisect_left,
    Known(bisect.bisect_right): ordering.bisect_right,
}


class Returned(Exception):
    """An inlined function has reached its only `return`, outside any branch or loop."""

    def __init__(self, value: Value) -> None:
        self.value = value


class CallCompiler(ExpressionCompiler, abc.ABC):
    @abc.abstractmethod
    def block(self, statements: list[ast.stmt]) -> None:
        """Compile statements."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        nest.act_by = self._act_by

    def _act_by(self, function: Any, /, *arguments: Value, **keywords: Value) -> Value:
        with self.nest.setting(only_exit=self.nest.exit()):
            return self._call(Known(function), arguments, keywords)

    def _ListComp(self, node: ast.ListComp) -> Value:
        return self._new_list_of(node, key=node)

    def _new_list_of(self, iterable: ast.expr, key: ast.expr) -> Value:
        return self._fold(list, ast.copy_location(ast.Call(ast.Name("list"), [iterable], []), iterable), key)

    def _Call(self, node: ast.Call) -> Value:
        nest, frame = self.nest, self.nest.frame
        read_before = set(nest.origins_read[frame.first_read :])
        first_read, function = len(nest.origins_read), self.value(node.func)
        if function == Known(markers.leave_to_python):
            nest.give_up()
        if isinstance(function, Known) and comprehensions.is_fold(function.value, node):
            return self._fold(function.value, node, key=node)
        if any(keyword.arg is None for keyword in node.keywords):
            raise Unsupported("it passes keywords with **")
        is_print = function == printing.PRINT
        takes_list = function in _TAKING_LISTS and len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
        arguments = (
            [] if is_print else [self._new_list_of(node.args[0], node)] if takes_list else self.values(node.args)
        )
        keywords = {} if is_print else {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        first_write, calling, frame.calling = len(nest.origins_written), frame.calling, node
        try:
            if is_print:
                result = printing.compile_print(nest, node, self.value)
            elif takes_list:
                result = nest.compute_by(_TAKING_LISTS[function], *arguments, **keywords)
            else:
                result = paths.for_each_type(nest, lambda callee: self._call(callee, arguments, keywords), function)
        finally:
            frame.calling = calling
        # Writes to what the call has only just made are no effect, since Python could do them again.
        older = {origin for value in (*arguments, *keywords.values()) for x in arrays_in(value) for origin in x.origins}
        written = {x for x in nest.origins_written[first_write:] if x in older or not nest.is_made_here(x)}
        if not written:
            is_remembered = self.is_careful() and len(nest.origins_read) > first_read
            return self.remembered(node, result, first_read) if is_remembered else result
        # The library answers for the effects of its own calls, but not for those of a `key` that it has been given.
        is_given = isinstance(node.func, ast.Name) and node.func.id in frame.definition.locals
        if isinstance(frame.function, Known) and not is_given and nest.only_exit is not None:
            return result
        if nest.only_exit is not None or not written.isdisjoint(read_before):
            nest.findings.have_changed |= not self.is_careful()
            nest.findings.careful_statements.add(frame.statement)
            raise Unsupported("it calls a function with an effect in the middle of an expression")
        return self.remembered(node, result, first_read)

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
        if isinstance(function, Method) and (result := self._call_container_method(function, arguments, keywords)):
            return result
        if function in _SEARCHES and not keywords:
            return nest.compute_by(_SEARCHES[function], *[as_list(nest, each) for each in arguments])
        if isinstance(function, Known) and (written := _in_library(function.value)):
            definition = definition_of(written.__code__, written.__globals__)
            assert definition is not None
            given = [as_list(nest, each) for each in arguments]
            heaps = members_of(given[0]) if given and function.value in lists.FUNCTIONS else ()
            if any(getattr(heap, "kind", list) is not list for heap in heaps):
                raise Unsupported(f"it passes something other than a list to {name_of(function.value)}")
            return self._inline(definition, Known(written), given, keywords)
        if function in (Known(min), Known(max)) and not keywords:
            return self._extreme("Lt" if function == Known(min) else "Gt", arguments)

        def call_typed(*values: Value) -> Value:
            given = dict(zip(keywords, values[len(arguments) :], strict=True))
            return call_known(nest, function, values[: len(arguments)], given)

        return paths.for_each_type(nest, call_typed, *arguments, *keywords.values())

    def _call_container_method(
        self, method: Method, arguments: Sequence[Value], keywords: Mapping[str, Value]
    ) -> Value | None:
        nest, owner = self.nest, method.owner
        if isinstance(owner, List) and (owner.kind, method.name) == (list, "sort") and not arguments:
            return methods.sort(nest, owner, keywords)
        if keywords:
            return None
        if isinstance(owner, Table):
            return tables.call_method(nest, owner, method.name, arguments)
        if isinstance(owner, Outside) and type(nest.outside.examples[owner.read]) is list:
            if method.name == "append" and len(arguments) == 1:
                return methods.append_outside(nest, owner, arguments[0])
            if not isinstance(owner := as_list(nest, owner), List):
                raise Unsupported("it calls a method of a list whose items are not all alike")
        if not isinstance(owner, List):
            return None
        given = methods.with_python_position(nest, method.name, [*map(self.kept, arguments)])
        result = methods.call_method(nest, owner, method.name, given)
        return result or self._call(Known(methods.written_method(owner, method.name)), [owner, *given], {})

    def _extreme(self, comparison: str, arguments: Sequence[Value]) -> Value:
        if len(arguments) < 2:
            raise Unsupported("it takes the extreme of a sequence whose items are unpacked")

        def better(best: Value, other: Value) -> Value:
            is_better = self.truth(self.operate(comparison, other, best))
            return paths.choose(self.nest, is_better, lambda: other, lambda: best)

        return functools.reduce(better, arguments)

    def _fold(self, function: Any, node: ast.Call, key: ast.expr) -> Value:
        """Compile a call such as `sum(x * x for x in row)` as a loop, which Python would have to start again."""
        nest, frame = self.nest, self.nest.frame
        refuse_assignment_in(node)
        definition = frame.definition.made_up(key, lambda: comprehensions.as_function(function, node))
        arguments = [settled(nest, value) for value in self.values(comprehensions.arguments_of(node))]
        variables: Scope = dict(zip(scopes.parameters_of(definition.tree), arguments, strict=True))
        with nest.setting(only_exit=nest.exit()):
            return self._enter(definition, LocalFunction(definition.tree, frame), variables)

    # Inlining

    def _inline(
        self,
        definition: Definition,
        function: Function,
        arguments: Sequence[Value],
        keywords: Mapping[str, Value],
    ) -> Value:
        if self.nest.only_exit is None and (call := self.nest.frame.calling):
            refuse_assignment_in(call)
        # The library's variables never go to Python, so it can take a method for a `key`.
        takes_methods = isinstance(function, Known) and self.nest.only_exit is not None
        named = {k: v if takes_methods and isinstance(v, Method) else self.kept(v) for k, v in keywords.items()}
        given = definition.by_parameter([*map(self.kept, arguments)], named)
        if given is None:
            raise Unsupported(f"it calls {definition.code.co_name} with the wrong arguments")
        return self._enter(definition, function, self.parameters(definition, function, given))

    def _enter(self, definition: Definition, function: Function, variables: Scope) -> Value:
        result = self._run_frame(definition, function, variables)
        self.nest.frame.temporaries.append(result)
        return result

    def _run_frame(self, definition: Definition, function: Function, variables: Scope) -> Value:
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

    def parameters(self, definition: Definition, function: Function, given: Mapping[str, Value]) -> Scope:
        """Return the function's parameters with their values, where a default stands for each that is not given."""
        if definition.code.co_flags & _NOT_INLINED or definition.looks_at_its_variables:
            raise Unsupported(f"{definition.code.co_name} is a generator, takes * or **, or looks at its own variables")
        variables: Scope = {}
        for name in scopes.parameters_of(definition.tree):
            variables[name] = given.get(name, UNBOUND)
            if name not in given and isinstance(function, int):
                variables[name] = self.nest.outside.read(Step.DEFAULT, function, name)
            elif name not in given and isinstance(function, Known):
                defaults = defaults_of(definition.code, function.value.__defaults__, function.value.__kwdefaults__)
                variables[name] = from_constant(defaults.get(name, MISSING))
            if variables[name] == UNBOUND:
                raise Unsupported(f"it calls {definition.code.co_name} without `{name}`")
        return variables


def _in_library(function: Any) -> Any:
    """Return the function of `library/` that this one is, or that stands for it, or None."""
    if library.is_own(function):
        return None if function.__globals__ is vars(markers) else function
    return lists.FUNCTIONS.get(function)
