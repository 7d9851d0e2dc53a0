"""Finds the source of a function's code, and checks that it is still the source of that code."""

import ast
import functools
import inspect
import linecache
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from exprc.support import forks
from exprc.tracing.syntax.compiling import compile_function, function_definition

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_MEANINGFUL_FIELDS = (
    *("co_code", "co_exceptiontable", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
)
_parser_lock = forks.new_lock()


class Source(NamedTuple):
    """A function without its decorators, defaults and annotations, and the rest of what `compile_function` takes."""

    definition: ast.FunctionDef
    owner: str | None = None
    imported: tuple[str, ...] = ()


@dataclass
class _File:
    # By first line, each function and the class that it lies in.
    functions: dict[int, list[tuple[ast.FunctionDef | ast.Lambda, str | None]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    imported: list[str] = field(default_factory=list)


def find_source(code: CodeType, namespace: dict[str, Any]) -> Source | None:
    """The source that compiles to this very code. A file that was edited since, or that pytest rewrote, has none."""
    file = _parsed("".join(linecache.getlines(code.co_filename, namespace)))
    for node, owner in file.functions.get(code.co_firstlineno, ()):
        if getattr(node, "name", "<lambda>") != code.co_name:
            continue
        # A notebook compiles one statement at a time, so there a function knows nothing of the imports before it.
        for imported in dict.fromkeys([tuple(file.imported), ()]):
            source = Source(_bare(node, code), owner, imported)
            try:
                if _are_alike(compile_function(source.definition, code, owner, imported), code):
                    return source
            except SyntaxError:  # such as a `nonlocal` that an edit has added
                break
    return None


def parse(text: str) -> ast.Module:
    """Python 3.11 raises SystemError if one thread parses while a finalizer has interrupted another's parse."""
    with _parser_lock:
        return ast.parse(text)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> _File:
    file = _File()
    try:
        pending: list[tuple[ast.AST, str | None, bool]] = [(parse(text), None, True)]
    except (SyntaxError, ValueError):
        return file
    while pending:
        node, owner, is_top = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            file.functions[first].append((node, owner))
        elif isinstance(node, ast.Import | ast.ImportFrom) and is_top:
            file.imported += [name for name in bound_by_import(node) if name != "*"]
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        is_top = is_top and not isinstance(node, (*_SCOPES, ast.ClassDef))
        pending += [(child, owner, is_top) for child in ast.iter_child_nodes(node)]
    return file


def bound_by_import(statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    return (alias.asname or alias.name.partition(".")[0] for alias in statement.names)


def _bare(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> ast.FunctionDef:
    def plain(parameter: ast.arg | None) -> Any:
        return parameter and ast.copy_location(ast.arg(parameter.arg), parameter)

    given = node.args
    positional_only, positional, keyword_only = (
        [*map(plain, x)] for x in (given.posonlyargs, given.args, given.kwonlyargs)
    )
    no_defaults: list[ast.expr | None] = [None] * len(keyword_only)
    parameters = ast.arguments(
        positional_only, positional, plain(given.vararg), keyword_only, no_defaults, plain(given.kwarg), []
    )
    body: list[ast.stmt] = (
        node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node.body)]
    )
    # Under its own name, a function that calls itself would find itself in the closure.
    definition = ast.copy_location(function_definition(".function", parameters, body), node)
    definition.lineno, definition.col_offset = code.co_firstlineno, 0
    return definition


def _are_alike(first: Any, second: Any) -> bool:
    """Whether two constants of code are the same. Unlike `==`, this tells 0.0 from -0.0, and ignores positions."""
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
