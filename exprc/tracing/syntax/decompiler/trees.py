"""Short constructors for the syntax nodes that the decompiler writes."""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def delete(names: set[str]) -> ast.Delete:
    return ast.Delete([ast.Name(name, ast.Del()) for name in sorted(names)])


def constant(value: Any) -> ast.Constant:
    """Return a node for any hashable object, which `compile_function` puts among the code's constants."""
    return ast.Constant(value)


def call(function: Callable[..., Any], *arguments: ast.expr) -> ast.Call:
    """Return a call of the function object itself, which no global of the same name can hide."""
    return ast.Call(constant(function), list(arguments), [])


def call_method(owner: ast.expr, name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(owner, name, ast.Load()), list(arguments), [])


def located(node: Node, position: dict[str, int]) -> Node:
    """Give the position to the node and to those inside it, down to the ones that have their own."""
    pending: list[ast.AST] = [node]
    while pending:
        inner = pending.pop()
        if not hasattr(inner, "lineno"):
            if "lineno" in inner._attributes:
                vars(inner).update(position)
            pending.extend(ast.iter_child_nodes(inner))
    return node


def stored_names(statements: list[ast.stmt]) -> set[str]:
    """Return the variables that the statements assign to, at any depth."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
