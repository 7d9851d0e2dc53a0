"""Makes functions of a loop's body and of its iterable, so that the tracer can run them on variables of its choice."""

from __future__ import annotations

import ast
import enum
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from exprc.support.caches import cached_property
from exprc.tracing.nests.syntax.definitions import Loop, Names, names_assigned, names_deleted, names_read
from exprc.tracing.python.instrument.expressions import at, literal
from exprc.tracing.python.instrument.statements import StatementRewriter
from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.compiling import FUNCTION_NAME, compile_function, function_definition
from exprc.tracing.syntax.source import Source
from exprc.tracing.values.introspection import MISSING

_ITEMS, _REPORT = ".items", ".report"
# A call of one of these in a loop's header is not made. `sequences.py` reads its arguments instead.
_ITERABLE_MAKERS = ("range", "enumerate", "zip", "reversed", "count")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)


class Ending(enum.Enum):
    """An Ending says how some trips of a loop have ended."""

    NEXT = enum.auto()  # The loop may go on.
    EXHAUSTED = enum.auto()  # It has no more items, or its test is false. Its `else` is to run.
    BREAK = enum.auto()
    RETURN = enum.auto()


class Outcome(NamedTuple):
    """This is what some trips leave. An unbound variable is MISSING."""

    ending: Ending
    variables: dict[str, Any]
    value: Any = None  # what a `return` gives


class UnmadeCall(NamedTuple):
    """This stands for a call such as `range(n)` in a loop's header."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _reads_without_items(node: ast.AST) -> list[ast.expr]:
    """Return the operands that could be long lists without the node doing any work for each item."""
    match node:
        case ast.Attribute(value, "append") | ast.Subscript(value, ast.Constant() | ast.UnaryOp()):
            return [value]
        case ast.Call(ast.Name("len") | ast.Attribute(_, "array" | "asarray" | "stack"), [first, *_]):
            return [first]
        case ast.Return(ast.Tuple(items) | ast.Dict(_, items)):
            return items
        case ast.Return(ast.expr() as value):
            return [value]
    return []


class Outline:
    """An Outline holds what is the same on every run of one loop."""

    def __init__(
        self, loop: Loop, source: Source, code: types.CodeType, hooks: types.ModuleType, live: tuple[Names, Names]
    ) -> None:
        """`live` has the variables whose values may be read after the start of a trip, and after the loop."""
        self.loop, self._source, self.code, self._hooks = loop, source, code, hooks
        self.live_at_head = live[0]
        self.live_after = live[1] | set(map(self._mangled, names_read(loop.orelse)))
        header = [loop.target, loop.iter] if isinstance(loop, ast.For) else [loop.test]
        own = {self._mangled(name) for name in scopes.local_names(source.definition)}
        self.assigned = own & set(map(self._mangled, names_assigned([*header, *loop.body])))
        first_parameter = scopes.parameters_of(source.definition)[:1]  # A bare `super()` reads it.
        self.names = sorted(own & set(map(self._mangled, names_assigned([loop]) | names_read([loop]))))
        self.outputs = own & set(map(self._mangled, names_assigned([loop])))  # Its `else` counts here.
        self.names += [name for name in map(self._mangled, first_parameter) if name not in self.names]
        self.may_end_early = any(isinstance(node, ast.Break | ast.Return) for node in scopes.own_nodes(loop.body))

    def _mangled(self, name: str) -> str:
        return scopes.mangled(name, self._source.class_name)

    @cached_property
    def obstacle(self) -> str | None:
        """This says why the loop cannot run as a function of its variables, if it cannot."""
        if any(isinstance(node, ast.Break | ast.Continue) for node in scopes.own_nodes(self.loop.orelse)):
            return "its `else` has a `break` or a `continue`"
        if any(isinstance(node, _FUNCTIONS) for node in scopes.own_nodes(self.loop.orelse)):
            return "its `else` makes a function"
        if not self.live_after.isdisjoint(map(self._mangled, names_deleted([self.loop]))):
            return "it deletes a variable that is read after it"
        inside = {id(node) for statement in self.loop.body for node in ast.walk(statement)}
        functions = [node for part in self._source.definition.body for node in ast.walk(part)]
        outside = [node for node in functions if isinstance(node, _FUNCTIONS) and id(node) not in inside]
        names = {
            self._mangled(node.id) for function in outside for node in ast.walk(function) if type(node) is ast.Name
        }
        shared = names & self.outputs & set(self.code.co_cellvars)
        return f"it assigns to `{min(shared)}`, which a function reads too" if shared else None

    @cached_property
    def untouched_lists(self) -> set[str]:
        """These are the variables that the function reads only to append to, count, stack, pick from or return."""
        nodes = [*ast.walk(self._source.definition)]
        harmless = {id(name) for node in nodes for name in _reads_without_items(node)}
        reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        return set(self.names) - {self._mangled(node.id) for node in reads if id(node) not in harmless}

    @cached_property
    def trips_code(self) -> types.CodeType:
        return self._compiled(_OutlineRewriter(self._source, self.code, self._hooks).trips(self.loop))

    @cached_property
    def else_code(self) -> types.CodeType:
        return self._compiled(_OutlineRewriter(self._source, self.code, self._hooks).orelse(self.loop))

    @cached_property
    def iterable_code(self) -> types.CodeType:
        assert isinstance(self.loop, ast.For)
        return self._compiled(
            [ast.Return(_OutlineRewriter(self._source, self.code, self._hooks).header(self.loop.iter))]
        )

    def _compiled(self, body: list[ast.stmt]) -> types.CodeType:
        """Return the code of a function of the variables, which starts by unbinding those that are MISSING."""
        start: list[ast.stmt] = [ast.Nonlocal(sorted(self.code.co_freevars))] if self.code.co_freevars else []
        declared = [node for node in scopes.own_nodes(self._source.definition.body) if isinstance(node, ast.Global)]
        start += [ast.Global(node.names) for node in declared]
        for name in self.names:
            is_unbound = ast.Compare(ast.Name(name, ast.Load()), [ast.Is()], [literal(MISSING)])
            start.append(ast.If(is_unbound, [ast.Delete([ast.Name(name, ast.Del())])], []))
        parameters = ast.arguments(
            [], [ast.arg(name) for name in (*self.names, _ITEMS, _REPORT)], None, [], [], None, []
        )
        definition = function_definition(FUNCTION_NAME, parameters, [at(self.loop, each) for each in start + body])
        return compile_function(at(self.loop, definition), self.code, self._source.class_name, self._source.imported)


class _OutlineRewriter(StatementRewriter):
    def trips(self, loop: Loop) -> list[ast.stmt]:
        """Return statements that make a trip for each of some items, and report the variables however they end."""

        def ending(kind: Ending) -> ast.stmt:
            return at(loop, ast.Return(literal(kind)))

        body, items = self._loop_body(loop), ast.Name(_ITEMS, ast.Load())
        target: ast.expr = ast.Name(_ITEMS, ast.Store())
        if isinstance(loop, ast.For):
            target = self.target(loop.target, ast.Store())
            iterable: ast.expr = self.hook(loop.iter, "iterate", items, literal(self.pattern(loop.target)))
        else:
            test = at(loop.test, ast.UnaryOp(ast.Not(), self.truth(loop.test)))
            iterable, body = items, [at(loop, ast.If(test, [ending(Ending.EXHAUSTED)], [])), *body]
        trips = [at(loop, ast.For(target, iterable, body, [ending(Ending.NEXT)])), ending(Ending.BREAK)]
        return self._reporting(loop, trips)

    def orelse(self, loop: Loop) -> list[ast.stmt]:
        return self._reporting(loop, [*self._block(loop.orelse), at(loop, ast.Return(literal(Ending.BREAK)))])

    def _reporting(self, loop: Loop, body: list[ast.stmt]) -> list[ast.stmt]:
        report = ast.Call(ast.Name(_REPORT, ast.Load()), [ast.Call(literal(locals), [], [])], [])
        return [ast.Try(body, [], [], [at(loop, ast.Expr(report))])]

    def header(self, node: ast.expr) -> ast.expr:
        """Rewrite a loop's iterable, so that it gives an `UnmadeCall` for each call that seems to make an iterator."""
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name) as function, args, keywords) if (
                name in _ITERABLE_MAKERS
                and all(keyword.arg for keyword in keywords)
                and not any(isinstance(argument, ast.Starred) for argument in args)
            ):
                rewrite = self.value if name in ("range", "count") else self.header
                names: list[ast.expr | None] = [literal(keyword.arg) for keyword in keywords]
                options = ast.Dict(names, [self.value(keyword.value) for keyword in keywords])
                parts = [self.value(function), ast.Tuple([*map(rewrite, args)], ast.Load()), options]
                return at(node, ast.Call(literal(UnmadeCall), parts, []))
        return self.value(node)


class BoundLoop(NamedTuple):
    """This is a loop with the globals and the closure of the frame that has reached it."""

    outline: Outline
    namespace: dict[str, Any]
    cells: Mapping[str, types.CellType]

    def iterable(self, variables: Mapping[str, Any]) -> Any:
        return self._call(self.outline.iterable_code, variables, None, None)

    def run_trips(self, variables: Mapping[str, Any], items: Iterable[Any]) -> Outcome:
        """Run a trip for each item, which a `while` only counts."""
        return self._run(self.outline.trips_code, variables, items)

    def run_else(self, variables: Mapping[str, Any]) -> Outcome:
        return self._run(self.outline.else_code, variables, ())

    def _run(self, code: types.CodeType, variables: Mapping[str, Any], items: Iterable[Any]) -> Outcome:
        reported: dict[str, Any] = {}
        try:
            result = self._call(code, variables, items, reported.update)
            after = {name: reported.get(name, MISSING) for name in self.outline.names}
        finally:
            reported.clear()  # It holds its own `update`, and that cycle would keep dead arrays alive.
        return Outcome(result, after) if type(result) is Ending else Outcome(Ending.RETURN, after, result)

    def _call(self, code: types.CodeType, variables: Mapping[str, Any], *last: Any) -> Any:
        closure = tuple([self.cells[name] for name in code.co_freevars])
        function = types.FunctionType(code, self.namespace, None, None, closure)
        return function(*[variables[name] for name in self.outline.names], *last)
