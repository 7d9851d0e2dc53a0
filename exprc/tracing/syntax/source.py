"""Finds the source of a function's code, and checks that it is still the source of that code."""

import ast
import functools
import inspect
import linecache
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from exprc.support import forks
from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.compiling import FUNCTION_NAME, compile_function, function_definition

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
# Two code objects do the same if they agree in these and in their constants.
_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_MEANINGFUL_FIELDS = (
    *("co_code", "co_exceptiontable", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
)
_parser_lock = forks.new_lock()


class Source(NamedTuple):
    """A Source is a function's syntax tree, with the rest of what `compile_function` needs to compile it again."""

    definition: ast.FunctionDef
    """The function without its decorators, defaults and annotations."""
    class_name: str | None = None
    imported: tuple[str, ...] = ()


class _Function(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    class_name: str | None


@dataclass
class _File:
    """A File is an index of a module's text: its functions by their first line, and the names that it imports."""

    functions: dict[int, list[_Function]] = field(default_factory=lambda: defaultdict(list))
    imported: list[str] = field(default_factory=list)


def find_source(code: CodeType, namespace: dict[str, Any]) -> Source | None:
    """Return the source that compiles to this very code. `namespace` has the code's globals.

    A function has none if it has been edited since it was loaded, or if pytest has rewritten it.
    """
    file = _indexed("".join(linecache.getlines(code.co_filename, namespace)))
    for node, class_name in file.functions.get(code.co_firstlineno, ()):
        if getattr(node, "name", "<lambda>") != code.co_name:
            continue
        # A notebook compiles one statement at a time, so there a function knows nothing of the imports before it.
        for imported in dict.fromkeys([tuple(file.imported), ()]):
            source = Source(bare_definition(node, code), class_name, imported)
            try:
                if _are_alike(compile_function(source.definition, code, class_name, imported), code):
                    return source
            except SyntaxError:  # An edit may have added a `nonlocal`, for example.
                break
    return None


def parse(text: str) -> ast.Module:
    """Parse a module under a lock.

    Python 3.11 raises SystemError if one thread parses while a finalizer has interrupted another's parse.
    """
    with _parser_lock:
        return ast.parse(text)


@functools.lru_cache(maxsize=16)
def _indexed(text: str) -> _File:
    """Return the index of a module's text, which is empty if the text is not valid Python."""
    file = _File()
    try:
        pending: list[tuple[ast.AST, str | None, bool]] = [(parse(text), None, True)]
    except (SyntaxError, ValueError):
        return file
    while pending:
        node, class_name, is_in_module_scope = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            file.functions[first_line].append(_Function(node, class_name))
        elif isinstance(node, ast.Import | ast.ImportFrom) and is_in_module_scope:
            file.imported += [name for name in scopes.bound_by_statement(node) if name != "*"]
        class_name = node.name if isinstance(node, ast.ClassDef) else class_name
        is_in_module_scope = is_in_module_scope and not isinstance(node, _SCOPES)
        pending += [(child, class_name, is_in_module_scope) for child in ast.iter_child_nodes(node)]
    return file


def bare_definition(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> ast.FunctionDef:
    """Return a `def` with the function's parameters and body, and no decorators, defaults or annotations."""

    def bare(parameter: ast.arg | None) -> Any:
        return parameter and ast.copy_location(ast.arg(parameter.arg), parameter)

    given = node.args
    parameters = ast.arguments(
        posonlyargs=[*map(bare, given.posonlyargs)],
        args=[*map(bare, given.args)],
        vararg=bare(given.vararg),
        kwonlyargs=[*map(bare, given.kwonlyargs)],
        kw_defaults=[None for _ in given.kwonlyargs],
        kwarg=bare(given.kwarg),
        defaults=[],
    )
    body: list[ast.stmt] = (
        node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node.body)]
    )
    definition = ast.copy_location(function_definition(FUNCTION_NAME, parameters, body), node)
    definition.lineno, definition.col_offset = code.co_firstlineno, 0
    return definition


def _are_alike(first: Any, second: Any) -> bool:
    """Return whether two code objects, or two of their constants, are the same.

    Unlike `==`, this tells 0.0 from -0.0, and ignores source positions.
    """
    if type(first) is not type(second):
        return False
    if isinstance(first, CodeType):
        return (
            all(getattr(first, name) == getattr(second, name) for name in _MEANINGFUL_FIELDS)
            and not (first.co_flags ^ second.co_flags) & _MEANINGFUL_FLAGS
            and _are_alike(first.co_consts, second.co_consts)
        )
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    return bool(first == second) if isinstance(first, frozenset) else repr(first) == repr(second)
