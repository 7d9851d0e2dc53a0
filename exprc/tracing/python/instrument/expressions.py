"""Rewrites expressions so that each operation calls a hook. It adds no variable, so `locals()` is what it was."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any, TypeVar

from exprc.tracing.python.iteration import STARRED
from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.source import Source

Tree = TypeVar("Tree", bound=ast.AST)
Comprehension = TypeVar("Comprehension", ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

# The value of such an expression may be an array that nothing else holds, which NumPy may then write over.
_MAY_GIVE_TEMPORARY = (
    ast.BinOp,
    ast.UnaryOp,
    ast.BoolOp,
    ast.IfExp,
    ast.Call,
    ast.Compare,
    ast.Subscript,
    ast.Attribute,
)


class Unsupported(Exception):
    """The function has syntax that would do something without the tracer's knowledge."""


def at(original: ast.AST, node: Tree) -> Tree:
    """Give a new node the position of the one that it replaces, so that tracebacks show the user's line."""
    return ast.copy_location(node, original)


def literal(value: Any) -> ast.expr:
    """Return a node for a constant, which may be any object, such as the module of the hooks."""
    if type(value) is tuple:
        return ast.Tuple([literal(item) for item in value], ast.Load())
    return ast.Constant(value)


class ExpressionRewriter:
    """Rewrites the expressions of one function. A method such as `_BinOp` takes the nodes of that class."""

    def __init__(self, source: Source, code: CodeType, hooks: ModuleType) -> None:
        self._hooks = hooks
        self._class_name = source.class_name
        self._locals = {self._mangled(name) for name in scopes.local_names(source.definition)}
        self._cells = set(code.co_freevars)
        self._parameters = scopes.parameters_of(source.definition)[: code.co_argcount]

    def _mangled(self, name: str) -> str:
        return scopes.mangled(name, self._class_name)

    def _is_local(self, name: str) -> bool:
        return self._mangled(name) in self._locals

    def hook(self, where: ast.AST, name: str, *arguments: ast.expr) -> ast.Call:
        """Return a call of the hook with this name."""
        # Without a position of its own, the method's line would be taken for that of the call.
        method = ast.Attribute(literal(self._hooks), name, ast.Load())
        if hasattr(where, "lineno"):
            start, column = where.lineno, where.col_offset  # type: ignore[attr-defined]
            vars(method).update(lineno=start, end_lineno=start, col_offset=column, end_col_offset=column)
        return at(where, ast.Call(method, list(arguments), []))

    def value(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression whose value is needed."""
        rewrite = getattr(self, f"_{type(node).__name__}", None)
        if rewrite is None:
            raise Unsupported(type(node).__name__)
        rewritten: ast.expr = rewrite(node)
        return rewritten if hasattr(rewritten, "lineno") else at(node, rewritten)

    def optional(self, node: ast.expr | None) -> ast.expr | None:
        return node and self.value(node)

    def truth(self, node: ast.expr) -> ast.expr:
        """Rewrite a condition, so that it asks each part for its truth only once, as CPython's own code does."""
        match node:
            case ast.BoolOp(operator, parts):
                return at(node, ast.BoolOp(operator, [self.truth(part) for part in parts]))
            case ast.UnaryOp(ast.Not(), operand):
                return at(node, ast.UnaryOp(ast.Not(), self.truth(operand)))
            case ast.Constant() | ast.Compare(ast.Name(".block")):  # The latter is the decompiler's own jump.
                return node
        return self.hook(node, "truth", self.value(node))

    # Places that are stored to

    def place(self, node: ast.expr) -> tuple[ast.expr, ast.expr]:
        """Return a place whose item is the variable, attribute or item that the node names, and that item's key."""
        match node:
            case ast.Attribute(owner, name):
                return self.hook(node, "Attributes", self.value(owner)), literal(self._mangled(name))
            case ast.Subscript(container, key):
                return self.hook(node, "Items", self.value(container)), self.value(key)
            case ast.Name(name) if self._mangled(name) in self._cells:
                return self.hook(node, "Cell", self.closing_over(name)), literal(self._mangled(name))
            case ast.Name(name):
                return self.hook(node, "Globals"), literal(self._mangled(name))
        raise Unsupported(type(node).__name__)

    def target(self, node: ast.expr, context: ast.expr_context) -> ast.expr:
        """Rewrite the target of an assignment or of `del`. It loses any star, since the hook makes that list."""
        match node:
            case ast.Name(name) if self._is_local(name):
                return node
            case ast.Tuple(parts) | ast.List(parts):
                return at(node, ast.Tuple([self.target(part, context) for part in parts], context))
            case ast.Starred(inner):
                return self.target(inner, context)
        return at(node, ast.Subscript(*self.place(node), context))

    def pattern(self, node: ast.expr) -> Any:
        """Return the shape of a target, in the form that `iteration.py` describes."""
        if isinstance(node, ast.Starred) and not isinstance(node.value, ast.Tuple | ast.List):
            return STARRED
        if isinstance(node, ast.Starred):
            raise Unsupported("a starred target that unpacks")
        return tuple(map(self.pattern, node.elts)) if isinstance(node, ast.Tuple | ast.List) else None

    def iterated(self, iterable: ast.expr, target: ast.expr) -> ast.expr:
        return self.hook(iterable, "iterate", self.value(iterable), literal(self.pattern(target)))

    def closing_over(self, *names: str) -> ast.expr:
        """Return a lambda whose closure is the cells of these variables."""
        variables: list[ast.expr] = [ast.Name(name, ast.Load()) for name in names]
        return ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Tuple(variables, ast.Load()))

    def parameters(self, given: ast.arguments) -> ast.arguments:
        """Rewrite the parameters of a nested function, whose defaults are evaluated here."""
        keyword_defaults = [*map(self.optional, given.kw_defaults)]
        defaults = [*map(self.value, given.defaults)]
        return ast.arguments(
            given.posonlyargs, given.args, given.vararg, given.kwonlyargs, keyword_defaults, given.kwarg, defaults
        )

    # One method for each kind of expression

    def _Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def _Name(self, node: ast.Name) -> ast.expr:
        if self._is_local(node.id) or node.id == "__debug__":
            return node
        if self._mangled(node.id) in self._cells:
            return self.hook(node, "load_cell", self.closing_over(node.id))
        return self.hook(node, "load_global", literal(self._mangled(node.id)))

    def _NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        if self._is_local(node.target.id):
            return ast.NamedExpr(node.target, self.value(node.value))
        return self.hook(node, "assigned", *self.place(node.target), self.value(node.value))

    def _Attribute(self, node: ast.Attribute) -> ast.expr:
        return self.hook(node, "attribute", self.value(node.value), literal(self._mangled(node.attr)))

    def _Subscript(self, node: ast.Subscript) -> ast.expr:
        return self.hook(node, "item", self.value(node.value), self.value(node.slice))

    def _Slice(self, node: ast.Slice) -> ast.expr:
        return ast.Slice(*map(self.optional, (node.lower, node.upper, node.step)))

    def _Starred(self, node: ast.Starred) -> ast.expr:
        return ast.Starred(self.hook(node, "iterate", self.value(node.value)), ast.Load())

    def _BinOp(self, node: ast.BinOp) -> ast.expr:
        name, operands = literal(type(node.op).__name__), (node.left, node.right)
        are_nameless = tuple([isinstance(operand, _MAY_GIVE_TEMPORARY) for operand in operands])
        if any(are_nameless):
            return self.hook(node, "arithmetic", name, literal(are_nameless), *map(self.value, operands))
        return self.hook(node, "binary", name, *map(self.value, operands))

    def _UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return self.truth(node)
        if isinstance(node.operand, ast.Constant) and type(node.operand.value) in (int, float):
            return node
        return self.hook(node, "unary", literal(type(node.op).__name__), self.value(node.operand))

    def _BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """`a and b` becomes `(unless_true(a) or (b,))[0]`, where the hook gives `(a,)` or `()`."""
        name = "unless_true" if isinstance(node.op, ast.And) else "unless_false"
        *tested, last = node.values
        boxes = [
            *(self.hook(part, name, self.value(part)) for part in tested),
            ast.Tuple([self.value(last)], ast.Load()),
        ]
        return ast.Subscript(ast.BoolOp(ast.Or(), boxes), literal(0), ast.Load())

    def _Compare(self, node: ast.Compare) -> ast.expr:
        names = [literal(type(operator).__name__) for operator in node.ops]
        match node.ops, node.comparators:
            case [ast.Is() | ast.IsNot()], [ast.Constant(None)]:
                return ast.Compare(self.value(node.left), node.ops, node.comparators)
            case [_], [right]:
                return self.hook(node, "binary", names[0], self.value(node.left), self.value(right))
        # In a chain, each operand carries the operator on its left, and Python's own chaining stops early.
        operands = zip([literal(None), *names], [node.left, *node.comparators], strict=True)
        first, *rest = [self.hook(operand, "Link", name, self.value(operand)) for name, operand in operands]
        return ast.Attribute(at(node, ast.Compare(first, [ast.Lt() for _ in rest], [*rest])), "value", ast.Load())

    def _IfExp(self, node: ast.IfExp) -> ast.expr:
        return ast.IfExp(self.truth(node.test), self.value(node.body), self.value(node.orelse))

    def _Call(self, node: ast.Call) -> ast.expr:
        """The hook only prepares the call. The user's frame makes it, so that the callee finds its true caller."""
        arguments = node.args
        is_bare_super = isinstance(node.func, ast.Name) and node.func.id == "super" and not (arguments or node.keywords)
        if is_bare_super and "__class__" in self._cells and self._parameters:
            arguments = [at(node, ast.Name(name, ast.Load())) for name in ("__class__", self._parameters[0])]
        function, values = self.value(node.func), [*map(self.value, arguments)]
        if node.keywords and len(arguments) == 1 and isinstance(arguments[0], ast.Starred):
            prepared = at(node, ast.Call(self.hook(node, "preparer", function), values, []))
        else:
            prepared = self.hook(node, "prepare", function, *values)
        prepared.keywords = [*map(self._keyword, node.keywords)]
        call = at(node, ast.Call(prepared, [], []))
        if isinstance(node.func, ast.Attribute) and node.func.end_lineno:  # A method's call is on the method's line.
            call.lineno = prepared.lineno = prepared.func.lineno = prepared.func.end_lineno = node.func.end_lineno
            call.col_offset = prepared.col_offset = node.col_offset if node.lineno == call.lineno else 0
        return call

    def _keyword(self, node: ast.keyword) -> ast.keyword:
        value = self.value(node.value)
        return ast.keyword(node.arg, value if node.arg else self.hook(node, "mapping", value))

    def _Lambda(self, node: ast.Lambda) -> ast.expr:
        return self.hook(node, "made", at(node, ast.Lambda(self.parameters(node.args), node.body)))

    def _Tuple(self, node: ast.Tuple) -> ast.expr:
        return ast.Tuple([*map(self.value, node.elts)], ast.Load())

    def _List(self, node: ast.List) -> ast.expr:
        return self.hook(node, "made", ast.List([*map(self.value, node.elts)], ast.Load()))

    def _Set(self, node: ast.Set) -> ast.expr:
        if not any(isinstance(part, ast.Name | ast.Attribute) for part in ast.walk(node)):
            return self.hook(node, "made", node)  # CPython makes it from a constant, which decides its order.
        return self.hook(node, "make_set", ast.Tuple([*map(self.value, node.elts)], ast.Load()))

    def _Dict(self, node: ast.Dict) -> ast.expr:
        keys = [key and self.hook(key, "key", self.value(key)) for key in node.keys]
        values = [
            self.value(value) if key else self.hook(value, "mapping", self.value(value))
            for key, value in zip(node.keys, node.values, strict=True)
        ]
        return self.hook(node, "made", ast.Dict([*keys], values))

    def _JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        """The hook gives the text of each field, so the new field has no conversion and no specification."""
        parts = [
            part if isinstance(part, ast.Constant) else ast.FormattedValue(self.value(part), -1, None)
            for part in node.values
        ]
        return ast.JoinedStr([*parts])

    def _FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        conversion = literal(None if node.conversion < 0 else chr(node.conversion))
        specification = self.optional(node.format_spec) or literal("")
        return self.hook(node, "formatted", self.value(node.value), conversion, specification)

    def _Yield(self, node: ast.Yield) -> ast.expr:
        return ast.Yield(node.value and self.hook(node, "yielded", self.value(node.value)))

    def _YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        return ast.YieldFrom(self.hook(node, "delegate", self.value(node.value)))

    def _ListComp(self, node: ast.ListComp) -> ast.expr:
        with self._loops(node) as loops:
            return self.hook(node, "made", at(node, ast.ListComp(self.value(node.elt), loops)))

    def _SetComp(self, node: ast.SetComp) -> ast.expr:
        with self._loops(node) as loops:
            return self.hook(node, "made", at(node, ast.SetComp(self.hook(node, "key", self.value(node.elt)), loops)))

    def _DictComp(self, node: ast.DictComp) -> ast.expr:
        with self._loops(node) as loops:
            key = self.hook(node, "key", self.value(node.key))
            return self.hook(node, "made", at(node, ast.DictComp(key, self.value(node.value), loops)))

    def _GeneratorExp(self, node: ast.GeneratorExp) -> ast.expr:
        with self._loops(node) as loops:
            element = self.hook(node.elt, "yielded", self.value(node.elt))
            return self.hook(node, "made", at(node, ast.GeneratorExp(element, loops)))

    @contextmanager
    def _loops(self, node: Comprehension) -> Iterator[list[ast.comprehension]]:
        """Inside the block the comprehension's variables are local. Its first iterable lies outside their scope."""
        loops: list[ast.comprehension] = node.generators
        outer, first = self._locals, loops[0]
        iterables = [self.iterated(first.iter, first.target)]
        targets = ast.Tuple([loop.target for loop in loops], ast.Store())
        names = [part for part in ast.walk(targets) if isinstance(part, ast.Name)]
        self._locals = outer | {self._mangled(name.id) for name in names if isinstance(name.ctx, ast.Store)}
        iterables += [self.iterated(loop.iter, loop.target) for loop in loops[1:]]
        if any(loop.is_async for loop in loops):
            raise Unsupported("an asynchronous comprehension")
        yield list(map(self._loop, loops, iterables))
        self._locals = outer

    def _loop(self, loop: ast.comprehension, iterable: ast.expr) -> ast.comprehension:
        return ast.comprehension(self.target(loop.target, ast.Store()), iterable, [*map(self.truth, loop.ifs)], 0)
