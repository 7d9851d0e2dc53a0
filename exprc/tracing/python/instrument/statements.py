"""Rewrites a function's statements so that each store, loop and handler calls a hook."""

import ast
from types import CodeType, ModuleType
from typing import Any

from exprc.tracing.loops.outcome import LoopAddress
from exprc.tracing.python.instrument.expressions import ExpressionRewriter, Unsupported, at, literal
from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.compiling import function_definition
from exprc.tracing.syntax.source import Source

_STORE = ast.Store()
_RETURNED = ".returned"  # This variable is bound only as the function returns, so `locals()` never shows it.


class StatementRewriter(ExpressionRewriter):
    """Rewrites one function. A kind of statement that has no method here runs as unseen code."""

    def __init__(self, source: Source, code: CodeType, hooks: ModuleType) -> None:
        super().__init__(source, code, hooks)
        self._definition = source.definition
        self._code = code
        self._own_loops = scopes.own_loops(source.definition)
        self._is_generator = scopes.has_yield(source.definition.body)

    def function(self) -> ast.FunctionDef:
        original = self._definition
        nodes = list(scopes.own_nodes(original.body))
        if not all(self._is_local(name) for node in nodes for name in scopes.bound_by_statement(node)):
            raise Unsupported("a definition or an import that binds an outer variable")
        # A loop's body is there twice, so declarations go to the top. That also keeps every cell in the closure.
        outer = sorted({name for node in nodes if isinstance(node, ast.Global) for name in node.names})
        start: list[ast.stmt] = [ast.Global(outer)] if outer else []
        if self._cells:
            start.append(ast.Nonlocal(sorted(self._cells)))
        if keywords := original.args.kwarg:  # Python makes this dict for the call, so it is a local object.
            start.append(ast.Expr(self.hook(original, "made", ast.Name(keywords.arg, ast.Load()))))
        return at(original, function_definition(original.name, original.args, start + self._block(original.body)))

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [at(node, getattr(self, f"_{type(node).__name__}", self._unseen)(node)) for node in statements]

    def _unseen(self, node: ast.stmt) -> ast.stmt:
        """Return the statement as it is, inside a `with` that makes a barrier."""
        if scopes.has_yield([node]):
            raise Unsupported(f"a yield inside {type(node).__name__}")
        what = {ast.ClassDef: "a class definition", ast.Match: "a match statement"}.get(type(node), "this statement")
        closing = self.closing_over(*sorted(filter(self._is_local, _names_in_functions(node))))
        manager = self.hook(node, "unseen", literal(what), closing)
        return ast.With([ast.withitem(manager)], _without_declarations([node]))

    def _unchanged(self, node: ast.stmt) -> ast.stmt:
        return node

    def _declaration(self, node: ast.stmt) -> ast.stmt:
        return ast.Pass()

    _Pass = _Break = _Continue = _unchanged
    _Global = _Nonlocal = _declaration

    def _Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.Expr(self.value(node.value))

    def _Return(self, node: ast.Return) -> ast.stmt:
        value = self.optional(node.value)
        return ast.Return(self.hook(node, "yielded", value) if value and self._is_generator else value)

    def _Assign(self, node: ast.Assign) -> ast.stmt:
        value, patterns = self.value(node.value), tuple(map(self.pattern, node.targets))
        targets = [self.target(target, _STORE) for target in node.targets]
        if all(pattern is None for pattern in patterns):
            return ast.Assign(targets, value)
        return ast.Assign([ast.Tuple(targets, _STORE)], self.hook(node, "unpack", value, literal(patterns)))

    def _AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return self._Assign(at(node, ast.Assign([node.target], node.value))) if node.value else node

    def _AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        operator, value = literal(f"{type(node.op).__name__}="), self.value(node.value)
        if isinstance(node.target, ast.Name) and self._is_local(node.target.id):
            old = at(node.target, ast.Name(node.target.id, ast.Load()))
            return ast.Assign([node.target], self.hook(node, "binary", operator, old, value))
        target = self.hook(node, "begin_update", *self.place(node.target))
        return ast.Expr(self.hook(node, "finish_update", target, operator, value))

    def _Delete(self, node: ast.Delete) -> ast.stmt:
        return ast.Delete([self.target(target, ast.Del()) for target in node.targets])

    def _If(self, node: ast.If) -> ast.stmt:
        return ast.If(self.truth(node.test), self._block(node.body), self._block(node.orelse))

    def _For(self, node: ast.For) -> ast.stmt:
        iterable = self.iterated(node.iter, node.target)
        target = self.target(node.target, _STORE)
        return self._unless_rolled(node, ast.For(target, iterable, self._loop_body(node), self._block(node.orelse)))

    def _While(self, node: ast.While) -> ast.stmt:
        traced = ast.While(self.truth(node.test), self._loop_body(node), self._block(node.orelse))
        return self._unless_rolled(node, traced)

    def _unless_rolled(self, loop: ast.For | ast.While, traced: ast.stmt) -> ast.stmt:
        """Return a statement that offers the whole loop to a hook first, which may also return from the function."""
        if self._is_generator:
            return traced
        address = literal(LoopAddress(self._code, self._own_loops.index(loop), self._hooks))
        returned = ast.Return(ast.Name(_RETURNED, ast.Load()))
        return ast.Match(
            self.hook(loop, "roll", address, self.closing_over(*sorted(self._cells))),
            [
                ast.match_case(ast.MatchSingleton(None), None, [at(loop, traced)]),
                ast.match_case(ast.MatchSequence([ast.MatchAs(None, _RETURNED)]), None, [returned]),
            ],
        )

    def _loop_body(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        """Once the call has turned plain, each iteration runs the original body, at Python's own speed.

        A generator never does, because it may be resumed in the middle of that body by code that is being traced.
        """
        traced = self._block(loop.body)
        if self._is_generator:
            return [at(loop, ast.Expr(self.hook(loop, "count_iteration"))), *traced]
        return [at(loop, ast.If(self.hook(loop, "runs_plain"), _without_declarations(loop.body), traced))]

    def _With(self, node: ast.With) -> ast.stmt:
        items = []
        for item in node.items:
            target = item.optional_vars
            pattern = literal(target and self.pattern(target))
            manager = self.hook(item.context_expr, "With", self.value(item.context_expr), pattern)
            items.append(ast.withitem(manager, target and self.target(target, _STORE)))
        return ast.With(items, self._block(node.body))

    def _Try(self, node: Any) -> ast.stmt:
        handlers = [*map(self._handler, node.handlers)]
        rewritten = type(node)(self._block(node.body), handlers, self._block(node.orelse), self._block(node.finalbody))
        return ast.With([ast.withitem(self.hook(node, "Try"))], [at(node, rewritten)])

    _TryStar = _Try

    def _handler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        caught = self.hook(node, "catching", self.optional(node.type) or literal(BaseException))
        return at(node, ast.ExceptHandler(caught, node.name, self._block(node.body)))

    def _Raise(self, node: ast.Raise) -> ast.stmt:
        error, cause = (part and self.hook(part, "raising", self.value(part)) for part in (node.exc, node.cause))
        return ast.Raise(error, cause)

    def _Assert(self, node: ast.Assert) -> ast.stmt:
        return ast.Assert(
            self.truth(node.test), node.msg and self.hook(node, "exception_argument", self.value(node.msg))
        )

    def _FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        """The body stays as it is. It is rewritten when the tracer calls it."""
        decorators = [self.hook(each, "decorator", self.value(each)) for each in node.decorator_list]
        # The first decorator's line is the function's first line, by which its source is found.
        decorators.append(self.hook(node, "decorator", literal(None)))
        fields: dict[str, Any] = vars(node) | {"args": self.parameters(node.args), "decorator_list": decorators}
        return ast.FunctionDef(**fields)

    def _Import(self, node: ast.Import | ast.ImportFrom) -> ast.stmt:
        module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else (None, 0)
        names = [ast.Name(name, _STORE) for name in scopes.bound_by_statement(node)]
        values = [
            self.hook(node, "imported", *map(literal, (module, level, alias.name, bool(alias.asname))))
            for alias in node.names
        ]
        return ast.Assign([ast.Tuple([*names], _STORE)], ast.Tuple([*values], ast.Load()))

    _ImportFrom = _Import

    def _Match(self, node: ast.Match) -> ast.stmt:
        """Literal patterns only compare the subject. Any others look inside it, or at names."""
        literal_patterns = (ast.MatchValue, ast.MatchSingleton, ast.MatchOr, ast.MatchAs, ast.Constant)
        if not all(isinstance(part, literal_patterns) for case in node.cases for part in ast.walk(case.pattern)):
            return self._unseen(node)
        cases = [
            ast.match_case(case.pattern, case.guard and self.truth(case.guard), self._block(case.body))
            for case in node.cases
        ]
        return ast.Match(self.hook(node, "key", self.value(node.subject)), cases)


def _names_in_functions(statement: ast.stmt) -> set[str]:
    """Return the names that the functions which a statement defines use."""
    names: set[str] = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            names.update(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    return names


def _without_declarations(statements: list[Any]) -> list[Any]:
    """Return the same statements, with `pass` for each `global` and `nonlocal` of this scope."""

    def copied(node: Any) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return at(node, ast.Pass())
        is_compound = isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case)
        if not is_compound or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        fields = dict(vars(node))
        for name, field in vars(node).items():
            if isinstance(field, list):
                fields[name] = [*map(copied, field)]
        return type(node)(**fields)

    return [*map(copied, statements)]
