"""Answers questions about a function's own scope, which leaves out the bodies of the functions and classes in it."""

import ast
from collections.abc import Iterable, Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield each node that is evaluated in this scope or in a comprehension of it, but for comprehensions' targets."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        has_own_body = isinstance(node, (*_DEFINITIONS, ast.Lambda))
        for name, value in ast.iter_fields(node):
            is_inner = (has_own_body and name == "body") or (isinstance(node, ast.comprehension) and name == "target")
            if not is_inner:
                children = value if isinstance(value, list) else [value]
                pending += [child for child in children if isinstance(child, ast.AST)]


def bound_by_alias(alias: ast.alias) -> str:
    """Return the name that one item of an import binds. `import a.b` binds `a`."""
    return alias.asname or alias.name.partition(".")[0]


def bound_by_statement(node: ast.AST) -> Iterator[str]:
    """Yield the names that a node binds in any other way than as a `Name`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from map(bound_by_alias, node.names)
    elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
        yield node.name
    elif isinstance(node, ast.MatchMapping) and node.rest:
        yield node.rest


def parameters_of(definition: ast.FunctionDef) -> list[str]:
    """Return the names of the function's parameters, the positional ones first."""
    given = definition.args
    parameters = (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
    return [parameter.arg for parameter in parameters if parameter]


def local_names(definition: ast.FunctionDef) -> set[str]:
    """Return the names that the function binds and does not declare `global` or `nonlocal`."""
    bound, declared = set(parameters_of(definition)), set[str]()
    for node in own_nodes(definition.body):
        bound.update(bound_by_statement(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
    return bound - declared


def own_loops(definition: ast.FunctionDef) -> list[ast.For | ast.While]:
    return [node for node in own_nodes(definition.body) if isinstance(node, ast.For | ast.While)]


def has_yield(roots: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(roots))


def mangled(name: str, class_name: str | None) -> str:
    """Return the name as the compiler spells it inside the class, where a private `__x` becomes `_Class__x`."""
    prefix = (class_name or "").lstrip("_")
    is_private = name.startswith("__") and not name.endswith("__") and "." not in name
    return f"_{prefix}{name}" if prefix and is_private else name
