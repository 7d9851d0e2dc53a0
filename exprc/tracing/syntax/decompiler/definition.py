"""Turns the code object of a function that has no usable source into an equivalent `def` statement."""

import ast
import inspect
import sys
from types import CodeType

from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.compiling import FUNCTION_NAME, is_asynchronous
from exprc.tracing.syntax.decompiler.bytecode import (
    VERSION,
    Instruction,
    Untranslatable,
    non_global_names,
    read_instructions,
    require,
)
from exprc.tracing.syntax.decompiler.control_flow import translate_body
from exprc.tracing.syntax.decompiler.trees import assign, constant, located, stored_names
from exprc.tracing.syntax.source import parse

_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec"}


def decompile(code: CodeType) -> ast.FunctionDef | None:
    """Return a definition that behaves as the code does, or None if there is no exact one.

    The definition is for `compile_function`: its constants may be any objects, and its names need not be identifiers.
    """
    try:
        return _definition(code)
    except Untranslatable:
        return None


def _definition(code: CodeType) -> ast.FunctionDef:
    require(sys.implementation.name == "cpython" and (3, 11) <= VERSION <= (3, 14), "an unknown version of Python")
    require(code.co_flags & inspect.CO_OPTIMIZED and not is_asynchronous(code), "not a plain function")
    require(list(code.co_freevars) == sorted(code.co_freevars), "a closure in another order than the compiler's")
    graph = read_instructions(code)
    global_names = {instruction.value for instruction in graph.values() if instruction.name.endswith("_GLOBAL")}
    require(not global_names & _FRAME_READERS, "a function that would see the temporaries")
    body = translate_body(code, graph)

    declarations: list[ast.stmt] = [ast.Nonlocal(list(code.co_freevars))] if code.co_freevars else []
    if assigned_globals := _assigned_globals(code, graph):
        declarations.append(ast.Global(sorted(assigned_globals)))
    parameters = _parameters(code)
    if dead_code := _stand_in_for_dead_code(code, parameters, body, global_names):
        declarations.append(ast.If(constant(False), dead_code, []))
    definition = parse("def function(): pass").body[0]  # It has whichever fields this version of Python needs.
    assert isinstance(definition, ast.FunctionDef)
    position = {"lineno": code.co_firstlineno, "end_lineno": code.co_firstlineno, "col_offset": 0, "end_col_offset": 0}
    vars(definition).update(position, name=FUNCTION_NAME, args=located(parameters, position))
    definition.body = [located(statement, position) for statement in [*declarations, *body]]
    return definition


def _assigned_globals(code: CodeType, graph: dict[int, Instruction]) -> set[str]:
    """Return the globals that the code stores, deletes or binds by an import."""
    stored = {x.value for x in graph.values() if x.name in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    imports = [x.value for x in graph.values() if x.name == "IMPORT"]
    imported = {name for statement in imports for name in scopes.bound_by_statement(statement)}
    return stored | (imported - non_global_names(code))


def _parameters(code: CodeType) -> ast.arguments:
    names = (ast.arg(name) for name in code.co_varnames)
    positional_only = [next(names) for _ in range(code.co_posonlyargcount)]
    positional = [next(names) for _ in range(code.co_argcount - code.co_posonlyargcount)]
    keyword_only = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = next(names) if code.co_flags & inspect.CO_VARARGS else None
    double_star = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else None
    return ast.arguments(positional_only, positional, star, keyword_only, [None] * len(keyword_only), double_star, [])


def _stand_in_for_dead_code(
    code: CodeType, parameters: ast.arguments, body: list[ast.stmt], global_names: set[str]
) -> list[ast.stmt]:
    """Return statements that must never run, but that make a variable local or the function a generator.

    In the source, code that the compiler has removed as dead may have done that.
    """
    nodes = [node for tree in [parameters, *body] for node in ast.walk(tree)]
    bound = stored_names(body) | {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {scopes.bound_by_alias(node) for node in nodes if isinstance(node, ast.alias)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - global_names
    unbound = (used & {*code.co_varnames, *code.co_cellvars}) - bound
    statements: list[ast.stmt] = [assign(name, constant(None)) for name in sorted(unbound)]
    if code.co_flags & inspect.CO_GENERATOR and not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
        statements.append(ast.Expr(ast.Yield()))
    return statements
