"""What a function's own scope holds, leaving out the scopes inside it."""

import ast
from collections.abc import Iterable, Iterator

from exprc.tracing.syntax.source import bound_by_import

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Each node that is evaluated in this scope or in a comprehension of it, but for comprehensions' targets."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        has_own_body = isinstance(node, (*_DEFINITIONS, ast.Lambda))
        for name, value in ast.iter_fields(node):
            is_inner = (has_own_body and name == "body") or (isinstance(node, ast.comprehension) and name == "target")
            if not is_inner:
                pending += [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, ast.AST)]


def bound_by_statement(node: ast.AST) -> Iterator[str]:
    """The names that a node binds in any other way than as a `Name`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from bound_by_import(node)
    elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
        yield node.name
    elif isinstance(node, ast.MatchMapping) and node.rest:
        yield node.rest


def parameters_of(definition: ast.FunctionDef) -> list[str]:
    given = definition.args
    return [x.arg for x in (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg) if x]


def local_names(definition: ast.FunctionDef) -> set[str]:
    bound, declared = set(parameters_of(definition)), set[str]()
    for node in own_nodes(definition.body):
        bound.update(bound_by_statement(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
    return bound - declared


def yields(roots: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(roots))


def mangled(name: str, owner: str | None) -> str:
    """A private name as the compiler spells it inside the class `owner`."""
    prefix = (owner or "").lstrip("_")
    is_private = name.startswith("__") and not name.endswith("__") and "." not in name
    return f"_{prefix}{name}" if prefix and is_private else name
