"""Writes a call of `list`, `sum`, `min`, `max`, `any` or `all` on an iterable as a function with a loop."""

from __future__ import annotations

import ast
from typing import Any

from exprc.tracing.nests.lists.methods import add_to_new
from exprc.tracing.python.instrument.expressions import literal
from exprc.tracing.syntax.compiling import FUNCTION_NAME, function_definition
from exprc.tracing.syntax.source import parse

# Each has the statements before the loop, those for each item, and those after it. The names that end in an underscore
# are given a dot, so that they hide none of the user's.
_FIRST_OR_BETTER = "if total_ is None or item_ {} total_: total_ = item_"
_TEMPLATES: dict[Any, tuple[str, str, str]] = {
    list: ("total_ = []", "add_(total_, item_)", "return total_"),
    sum: ("", "total_ = total_ + item_", "return total_"),
    min: ("total_ = None", _FIRST_OR_BETTER.format("<"), "assert total_ is not None; return total_"),
    max: ("total_ = None", _FIRST_OR_BETTER.format(">"), "assert total_ is not None; return total_"),
    any: ("", "if item_: return True", "return False"),
    all: ("", "if not item_: return False", "return True"),
}


def is_fold(function: Any, call: ast.Call) -> bool:
    """Return whether the call is of one of those functions, in a form that `as_function` takes."""
    if not any(function is each for each in _TEMPLATES) or call.keywords:
        return False
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return False
    return len(call.args) == 1 or (function is sum and len(call.args) == 2)


def _comprehension_in(call: ast.Call) -> ast.GeneratorExp | ast.ListComp | None:
    first = call.args[0]
    # A list would be finished even after `any` or `all` had found its answer, and might raise on the way.
    is_whole = isinstance(first, ast.ListComp) and getattr(call.func, "id", "") in ("sum", "min", "max", "list")
    return (
        first
        if isinstance(first, ast.GeneratorExp | ast.ListComp) and (is_whole or isinstance(first, ast.GeneratorExp))
        else None
    )


def arguments_of(call: ast.Call) -> list[ast.expr]:
    """Return the expressions that the caller's scope evaluates: the outermost iterable, and the start of a sum."""
    comprehension = _comprehension_in(call)
    return [comprehension.generators[0].iter if comprehension else call.args[0], *call.args[1:], ast.Constant(0)][:2]


def as_function(function: Any, call: ast.Call) -> ast.FunctionDef:
    before, body, after = (_statements(text, call) for text in _TEMPLATES[function])
    item, items = ast.Name(".item", ast.Store()), ast.Name(".items", ast.Load())
    if comprehension := _comprehension_in(call):
        body.insert(0, ast.Assign([item], comprehension.elt))
        for loop in reversed(comprehension.generators):
            for test in reversed(loop.ifs):
                body = [ast.If(test, body, [])]
            body = [ast.For(loop.target, items if loop is comprehension.generators[0] else loop.iter, body, [])]
    else:
        body = [ast.For(item, items, body, [])]
    parameters = ast.arguments([], [ast.arg(".items"), ast.arg(".total")], None, [], [], None, [])
    definition = function_definition(FUNCTION_NAME, parameters, [*before, *body, *after])
    return ast.fix_missing_locations(ast.copy_location(definition, call))


def _statements(text: str, call: ast.Call) -> list[ast.stmt]:
    module = parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, call)
        if isinstance(node, ast.Name):
            node.id = f".{node.id.removesuffix('_')}"
        elif isinstance(node, ast.Call):
            node.func = literal(add_to_new)
    return module.body
