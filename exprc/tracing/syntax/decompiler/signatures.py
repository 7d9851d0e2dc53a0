"""Reads from a code object what a `def` has besides its statements: parameters, declarations and a position."""

import ast
import inspect
from types import CodeType

from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.decompiler.bytecode import Instruction, non_global_names


def first_line(code: CodeType) -> dict[str, int]:
    """Return the position of the `def`, as the attributes of a syntax node."""
    return {"lineno": code.co_firstlineno, "end_lineno": code.co_firstlineno, "col_offset": 0, "end_col_offset": 0}


def assigned_globals(code: CodeType, graph: dict[int, Instruction]) -> set[str]:
    """Return the globals that the code stores, deletes or binds by an import."""
    stored = {x.value for x in graph.values() if x.name in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    imports = [x.value for x in graph.values() if x.name == "IMPORT"]
    imported = {name for statement in imports for name in scopes.bound_by_statement(statement)}
    return stored | (imported - non_global_names(code))


def parameters_of(code: CodeType) -> ast.arguments:
    """Return the parameters, without defaults or annotations."""
    names = (ast.arg(name) for name in code.co_varnames)
    positional_only = [next(names) for _ in range(code.co_posonlyargcount)]
    positional = [next(names) for _ in range(code.co_argcount - code.co_posonlyargcount)]
    keyword_only = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = next(names) if code.co_flags & inspect.CO_VARARGS else None
    double_star = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else None
    return ast.arguments(positional_only, positional, star, keyword_only, [None] * len(keyword_only), double_star, [])
