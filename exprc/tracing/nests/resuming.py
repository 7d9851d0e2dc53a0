"""Runs the rest of a nest in Python, after its kernel has taken an exit.

For each frame there is a *continuation*: a function made of the statements that the frame still has to run, with the
user's own lines. Its first statement is the one that the kernel could not finish. If that statement was in the middle
of a call, or had finished one with an effect, that call is resumed or replaced by its result.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from exprc.array.protocol import active
from exprc.support.caches import cached_property
from exprc.tracing.error_codes import with_code
from exprc.tracing.nests.syntax.definitions import Definition
from exprc.tracing.python.instrument.expressions import at, literal
from exprc.tracing.syntax.compiling import FUNCTION_NAME, compile_function, function_definition
from exprc.tracing.values.introspection import MISSING, cell_value

FELL_THROUGH: Any = object()  # A loop ends with this, unless it returns from its function or has `Failed`.


class Failed(NamedTuple):
    """A loop ends with this if it raises where its function may still need the variables."""

    error: BaseException


class WouldResume(Exception):
    """A kernel raises this in place of resuming while `is_forbidden` is set."""


# A dry run sets this. It gives the kernel copies to write to, but Python would reach the originals too.
is_forbidden = ContextVar("is_forbidden", default=False)


class Closure(NamedTuple):
    """This stands for a function that the frame of this number has defined."""

    node: ast.FunctionDef | ast.Lambda
    frame: int


class Adapted(NamedTuple):
    """This stands for a call such as `zip(a, b)` that a loop goes through."""

    function: Any
    arguments: tuple[Any, ...]


class Point(NamedTuple):
    """A Point says where one frame stands at an exit."""

    definition: Definition
    path: tuple[tuple[list[ast.stmt], int], ...]
    is_at_head: bool
    names: tuple[str, ...]  # These variables are handed over.
    calls: tuple[ast.expr, ...]  # The values of these calls and subscripts are too.
    calling: ast.Call | None
    parent: int | None  # This is the frame that has defined its function, if one has.


class State(NamedTuple):
    """A State has the values of one frame at an exit. MISSING stands for a variable or a result that is not there."""

    surroundings: tuple[Any, ...]  # These are its globals and then its cells, unless it has a parent.
    variables: tuple[Any, ...]
    results: tuple[Any, ...]
    loops: tuple[tuple[Any, ...], ...]  # Each `for` loop has its iterable, and the number of items that it has taken.


class Resumption:
    """A kernel's exit calls this with the exception that waits, if there is one, and with each frame's state."""

    def __init__(self, points: Sequence[Point], outputs: tuple[str, ...] | None, may_be_handled: bool) -> None:
        self._points = points
        self._outputs = outputs  # If the nest is only a loop, it ends by giving these variables.
        self._may_be_handled = may_be_handled

    @cached_property
    def _codes(self) -> list[types.CodeType]:
        is_loop = self._outputs is not None
        return [_continuation(point, is_loop and point is self._points[0]) for point in self._points]

    def __call__(self, error: BaseException | None, *states: tuple[Any, ...]) -> Any:
        if is_forbidden.get():
            raise WouldResume
        token, final = active.set(None), dict[str, Any]()
        try:
            run, cells = self._bind([State(*state) for state in states], error, final)
            try:
                ending = run()
            except BaseException as failure:
                ending = Failed(failure if self._may_be_handled else with_code(failure))
        finally:
            active.reset(token)
            error = None  # Its traceback holds this frame.
        if type(ending) is Failed and (self._outputs is None or not self._may_be_handled):
            try:
                raise ending.error  # Outside the handler, the error which it replaces does not become its context.
            finally:
                del ending
        if self._outputs is None:
            return ending
        final |= {name: cell_value(cell) for name, cell in cells.items()}
        return ending, *[final.get(name, MISSING) for name in self._outputs]

    def _bind(
        self, states: list[State], error: BaseException | None, final: dict[str, Any]
    ) -> tuple[Callable[[], Any], dict[str, types.CellType]]:
        """Return the outermost continuation with its arguments, and its frame's cells."""
        scopes: list[tuple[dict[str, Any], dict[str, types.CellType]]] = []
        for point, state in zip(self._points, states, strict=True):
            code = point.definition.code
            if point.parent is None:
                free = [name for name in code.co_freevars if name in point.definition.names]
                namespace, cells = state.surroundings[0], dict(zip(free, state.surroundings[1:], strict=True))
            else:
                namespace, cells = scopes[point.parent]
            scopes.append((namespace, cells | {name: types.CellType() for name in _own_cells(point.definition)}))

        def function_from(code: types.CodeType, frame: int) -> types.FunctionType:
            namespace, cells = scopes[frame]
            closure = tuple([cells.get(name) or types.CellType() for name in code.co_freevars])
            return types.FunctionType(code, namespace, None, None, closure)

        inner: Callable[[], Any] | None = None
        for frame, (point, state) in reversed(list(enumerate(zip(self._points, states, strict=True)))):
            variables = dict(zip(point.names, state.variables, strict=True))
            for name, value in variables.items():
                if type(value) is Closure:
                    parent = self._points[value.frame].definition
                    variables[name] = value = function_from(parent.inner(value.node).code, value.frame)
                if name in point.definition.code.co_cellvars and value is not MISSING:
                    scopes[frame][1][name].cell_contents = value
            waiting = [[] if result is MISSING else [[result].pop] for result in state.results]
            inner = functools.partial(
                function_from(self._codes[frame], frame),
                *[variables.get(name, MISSING) for name in _plain_locals(point.definition)],
                [*waiting, [inner] if inner else []],
                [_remaining(*loop) if loop else None for loop in state.loops],
                None if inner else error,
                final.update,
            )
        assert inner is not None
        return inner, scopes[0][1]


def _remaining(iterable: Any, taken: int) -> Iterable[Any]:
    """Return the items after the first so many, without going through those."""
    if type(iterable) is list:  # The loop may change it.
        return _from_position(iterable, taken, 1)
    if type(iterable) is deque:
        return itertools.islice(iterable, taken, None)
    if type(iterable) is not Adapted:
        return iterable[taken:]  # type: ignore[no-any-return]
    function, arguments = iterable
    if function is enumerate:
        return enumerate(_remaining(arguments[0], taken), arguments[1] + taken)
    if function is zip:
        return zip(*[_remaining(each, taken) for each in arguments], strict=False)
    if function is not reversed:
        return itertools.islice(function(*arguments), taken, None)
    (sequence,) = arguments
    if type(sequence) is list:
        return _from_position(sequence, len(sequence) - 1 - taken, -1)
    return itertools.islice(reversed(sequence), taken, None) if type(sequence) is deque else sequence[::-1][taken:]


def _from_position(items: list[Any], position: int, step: int) -> Iterable[Any]:
    """Go on as a list's own iterator would. Its `__setstate__` would clamp a position that is past the end for now."""
    while 0 <= position < len(items):
        yield items[position]
        position += step


def _own_cells(definition: Definition) -> list[str]:
    return sorted(definition.locals.intersection(definition.code.co_cellvars))


def _plain_locals(definition: Definition) -> list[str]:
    return sorted(definition.locals.difference(definition.code.co_cellvars))


# Writing a continuation


def _continuation(point: Point, is_loop: bool) -> types.CodeType:
    """Compile the function of the frame's variables, and then of `.calls`, `.loops`, `.error` and `.save`."""
    definition, (statements, position) = point.definition, point.path[-1]
    present = statements[position]
    body: list[ast.stmt] = [_with_calls_replaced(present, point), *statements[position + 1 :]]
    depth = sum(_is_loop_body(point.path, level) for level in range(1, len(point.path)))
    if point.is_at_head and isinstance(present, ast.For):
        body[0] = ast.copy_location(
            ast.For(present.target, _item(".loops", depth), present.body, present.orelse), present
        )
    body.insert(0, at(present, ast.If(_is(_name(".error"), None, ast.IsNot()), [ast.Raise(_name(".error"))], [])))
    for level in reversed(range(1, len(point.path))):
        statements, position = point.path[level - 1]
        if _is_loop_body(point.path, level):
            depth -= 1
            body = _resumed_loop(statements[position], body, depth)
        body += statements[position + 1 :]
    if is_loop:
        save = ast.Expr(ast.Call(_name(".save"), [ast.Call(literal(locals), [], [])], []))
        body = [ast.Try([*body, ast.Return(ast.Constant(FELL_THROUGH))], [], [], [save])]
    names = _plain_locals(definition)
    unbind = [ast.If(_is(_name(name), MISSING), [ast.Delete([ast.Name(name, ast.Del())])], []) for name in names]
    cells = [*_own_cells(definition), *definition.code.co_freevars]
    parameters = ast.arguments(
        [], [ast.arg(x) for x in (*names, ".calls", ".loops", ".error", ".save")], None, [], [], None, []
    )
    declarations = [ast.Nonlocal(cells)] if cells else []
    tree = function_definition(FUNCTION_NAME, parameters, [*declarations, *unbind, *body])
    return compile_function(ast.copy_location(tree, definition.tree), definition.code, cells=cells)


def _is_loop_body(path: Sequence[tuple[list[ast.stmt], int]], level: int) -> bool:
    statements, position = path[level - 1]
    holder = statements[position]
    return isinstance(holder, ast.For | ast.While) and path[level][0] is holder.body


def _resumed_loop(loop: Any, rest_of_trip: list[ast.stmt], depth: int) -> list[ast.stmt]:
    """Return a loop whose first trip is the rest of the present one, so that `break` and `continue` work there."""
    flag, item = f".is_resuming{depth}", f".item{depth}"
    first_trip = [_assign(flag, ast.Constant(False)), *rest_of_trip]
    resumed: ast.stmt
    if isinstance(loop, ast.While):
        test = ast.BoolOp(ast.Or(), [_name(flag), loop.test])
        resumed = ast.While(test, [ast.If(_name(flag), first_trip, loop.body)], loop.orelse)
    else:
        items = ast.Call(literal(itertools.chain), [literal((None,)), _item(".loops", depth)], [])
        trip = ast.If(_name(flag), first_trip, [ast.Assign([loop.target], _name(item)), *loop.body])
        resumed = ast.For(ast.Name(item, ast.Store()), items, [trip], loop.orelse)
    return [at(loop, _assign(flag, ast.Constant(True))), at(loop, resumed)]


def _with_calls_replaced(statement: ast.stmt, point: Point) -> ast.stmt:
    """Return the statement, in which each call that has begun takes what waits for it in `.calls`, the first time."""
    numbers: dict[Any, int] = {node: number for number, node in enumerate((*point.calls, point.calling))}

    def copied(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(copied, node)]
        if not isinstance(node, ast.AST) or (isinstance(node, ast.stmt) and node is not statement):
            return node
        new: Any = copy.copy(node)
        vars(new).update({name: copied(value) for name, value in ast.iter_fields(node)})
        if node not in numbers:
            return new
        waiting = _item(".calls", numbers[node])
        take = ast.Call(ast.Call(ast.Attribute(waiting, "pop", ast.Load()), [], []), [], [])
        return at(node, ast.IfExp(waiting, take, new))

    replaced: ast.stmt = copied(statement)
    return replaced


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _item(name: str, position: int) -> ast.expr:
    return ast.Subscript(_name(name), ast.Constant(position), ast.Load())


def _is(node: ast.expr, value: Any, operator: ast.cmpop | None = None) -> ast.expr:
    return ast.Compare(node, [operator or ast.Is()], [ast.Constant(value)])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)
