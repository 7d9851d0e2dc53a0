"""Holds a function's syntax tree with what the compiler of nests must know about it, such as its live variables."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

from exprc.support.caches import BoundedCache
from exprc.tracing.nests.values import Unsupported
from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.source import Source, bare_definition
from exprc.tracing.syntax.trees import source_of

Names = frozenset[str]
Loop = ast.For | ast.While

# A function that mentions one of these may look at its variables by other means than their names.
_LOOKING = frozenset(("locals", "vars", "dir", "eval", "exec"))

MAX_DEFINITIONS = 1024

# Each entry has the code, which keeps its identity from being used again.
_definitions: BoundedCache[int, tuple[CodeType, Definition | None]] = BoundedCache(MAX_DEFINITIONS)


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """Return the definition of a function, or None if it has no tree. `namespace` has its globals."""
    if (entry := _definitions.get(id(code))) is None:
        source = source_of(code, namespace)
        entry = _definitions.keep(id(code), (code, source and Definition(source, code)))
    return entry[1]


def names_read(nodes: Iterable[ast.AST]) -> Names:
    """Return the names whose values this code may need, in its own scope or in those inside it."""
    names = set()
    for root in nodes:
        for node in ast.walk(root):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                names.add(node.id)
    return frozenset(names)


def names_assigned(nodes: Iterable[ast.AST]) -> Names:
    names: set[str] = set()
    for node in scopes.own_nodes(nodes):
        names.update(scopes.bound_by_statement(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
    return frozenset(names)


def names_deleted(nodes: Iterable[ast.AST]) -> Names:
    return frozenset(x.id for x in scopes.own_nodes(nodes) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del))


class Definition:
    """A function's tree, in which private names are spelled as in its code.

    A variable is *live* at a point if its value may still be read. The three tables of live variables are by statement.
    """

    def __init__(self, source: Source, code: CodeType) -> None:
        self.tree = _mangled(source.definition, source.class_name) if source.class_name else source.definition
        self.code = code
        self.locals = frozenset(scopes.local_names(self.tree))
        self.names = names_read([self.tree])
        self.looks_at_its_variables = not _LOOKING.isdisjoint(self.names - self.locals)
        self.live_before: dict[ast.stmt, Names] = {}
        self.live_after: dict[ast.stmt, Names] = {}
        self.live_at_head: dict[ast.stmt, Names] = {}
        self._always = frozenset(code.co_cellvars) | self._named_in_strings()
        self._inner: dict[ast.AST, Definition] = {}
        self._block(self.tree.body, frozenset(), (frozenset(), frozenset()), is_guarded=False)

    def by_parameter(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return a call's arguments by the names of their parameters, or None if one has no such parameter."""
        parameters = self.tree.args
        positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        given = dict(zip(positional, arguments, strict=False))
        open_names = {each.arg for each in (*parameters.args, *parameters.kwonlyargs)} - given.keys()
        return given | dict(keywords) if len(arguments) <= len(positional) and keywords.keys() <= open_names else None

    def inner(self, node: ast.FunctionDef | ast.Lambda) -> Definition:
        """Return the definition of a function that this one defines."""
        if node not in self._inner:
            place = getattr(node, "name", "<lambda>"), node.lineno
            codes = [x for x in self.code.co_consts if type(x) is CodeType and (x.co_name, x.co_firstlineno) == place]
            if len(codes) != 1:
                raise Unsupported("it has a function inside a comprehension, or two on one line")
            self._inner[node] = Definition(Source(bare_definition(node, codes[0])), codes[0])
        return self._inner[node]

    def made_up(self, node: ast.AST, write: Callable[[], ast.FunctionDef]) -> Definition:
        """Return the definition of a function that stands for one of this one's expressions."""
        if node not in self._inner:
            self._inner[node] = Definition(Source(write()), self.code)
        return self._inner[node]

    def _named_in_strings(self) -> Names:
        """Return the variables that a library may find in the caller's frame, as `numexpr.evaluate("a + b")` does."""
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call) and node.args]
        texts = [
            call.args[0].value
            for call in calls
            if isinstance(call.args[0], ast.Constant)
            and getattr(call.func, "attr", "") in ("evaluate", "eval", "query")
        ]
        return frozenset(name for name in self.locals if any(name in str(text) for text in texts))

    def _block(self, body: Sequence[ast.stmt], live: Names, jumps: tuple[Names, Names], is_guarded: bool) -> Names:
        """Return what is live before the block. `jumps` has what is live after a `break`, and after a `continue`.

        A block `is_guarded` by a `try` or a `with`, after which any variable may be read as an error has left it.
        """
        floor = self.locals if is_guarded else self._always
        for statement in reversed(body):
            self.live_after[statement] = live | floor
            live = self.live_before[statement] = self._statement(statement, live | floor, jumps, is_guarded) | floor
        return live | floor

    def _statement(self, node: ast.stmt, after: Names, jumps: tuple[Names, Names], is_guarded: bool) -> Names:
        match node:
            case ast.Break():
                return jumps[0]
            case ast.Continue():
                return jumps[1]
            case ast.Return() | ast.Raise():
                return names_read([node])
            case ast.If(test, body, orelse):
                arms = [self._block(arm, after, jumps, is_guarded) for arm in (body, orelse)]
                return names_read([test]).union(*arms)
            case ast.For() | ast.While():
                return self._loop(node, after, jumps, is_guarded)
            case ast.Assign(targets):
                return after - _names_replaced(targets) | names_read([node])
            case ast.FunctionDef(name):
                return after - {name} | names_read([node])
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                for holder in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                    for field in ("body", "orelse", "finalbody"):
                        self._block(getattr(holder, field, ()), self.locals, jumps, is_guarded=True)
                return after.union(names_read([node]), *jumps)
        return after | names_read([node])

    def _loop(self, node: Loop, after: Names, jumps: tuple[Names, Names], is_guarded: bool) -> Names:
        is_for = isinstance(node, ast.For)
        header = node.target if isinstance(node, ast.For) else node.test
        ending = self._block(node.orelse, after, jumps, is_guarded)
        is_endless = not is_for and isinstance(header, ast.Constant) and header.value
        head = names_read([header]) | (frozenset() if is_endless else ending)
        floor = self.locals if is_guarded else self._always
        while True:
            in_body = self._block(node.body, head, (after, head), is_guarded)
            grown = head | floor | (in_body - _names_replaced([header]) if is_for else in_body)
            if grown == head:
                break
            head = grown
        self.live_at_head[node] = head
        return head | names_read([node.iter]) if isinstance(node, ast.For) else head


def _names_replaced(targets: Iterable[ast.expr]) -> Names:
    """Return the variables that an assignment to these targets is sure to replace."""
    names: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            names |= _names_replaced(target.elts)
    return frozenset(names)


def _mangled(tree: ast.FunctionDef, class_name: str) -> ast.FunctionDef:
    fields: dict[type, str] = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}
    named = [(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields]
    if all(scopes.mangled(getattr(node, field), class_name) == getattr(node, field) for node, field in named):
        return tree
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if field := fields.get(type(node)):
            setattr(node, field, scopes.mangled(getattr(node, field), class_name))
    return tree
