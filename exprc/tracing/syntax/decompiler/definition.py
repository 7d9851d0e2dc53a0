"""Turns the code object of a function that has no usable source into an equivalent `def` statement."""

import ast
import inspect
import sys
from types import CodeType

from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.compiling import FUNCTION_NAME, compile_function, function_definition, is_asynchronous
from exprc.tracing.syntax.decompiler.bytecode import (
    VERSION,
    Instruction,
    Untranslatable,
    read_instructions,
    require,
)
from exprc.tracing.syntax.decompiler.control_flow import translate_body
from exprc.tracing.syntax.decompiler.equivalence import are_equivalent
from exprc.tracing.syntax.decompiler.signatures import assigned_globals, first_line, parameters_of
from exprc.tracing.syntax.decompiler.structured.functions import propose
from exprc.tracing.syntax.decompiler.trees import assign, constant, located, stored_names
from exprc.tracing.syntax.source import Source

_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec"}


def decompile(code: CodeType) -> Source | None:
    """Return a definition that behaves as the code does, or None if there is no exact one.

    The definition is for `compile_function`: its constants may be any objects, and its names need not be identifiers.
    """
    try:
        return structured(code) or Source(state_machine(code))
    except Untranslatable:
        return None


def structured(code: CodeType) -> Source | None:
    """Return a definition with the statements that a person writes, if one is found that compiles to the same code."""
    if "super" in _global_names(_checked_instructions(code)):  # The tracer needs the name of its class.
        return None
    try:
        source = propose(code)
        is_exact = are_equivalent(code, compile_function(source.definition, code, imported=source.imported))
    except Exception:  # A wrong guess may fail in any way, down to a tree that the compiler refuses.
        return None
    return source if is_exact else None


def _global_names(graph: dict[int, Instruction]) -> set[str]:
    return {instruction.value for instruction in graph.values() if instruction.name.endswith("_GLOBAL")}


def _checked_instructions(code: CodeType) -> dict[int, Instruction]:
    """Return the instructions of code that is of a kind which may be decompiled."""
    require(sys.implementation.name == "cpython" and (3, 11) <= VERSION <= (3, 14), "an unknown version of Python")
    require(code.co_flags & inspect.CO_OPTIMIZED and not is_asynchronous(code), "not a plain function")
    require(list(code.co_freevars) == sorted(code.co_freevars), "a closure in another order than the compiler's")
    graph = read_instructions(code)
    require(not _global_names(graph) & _FRAME_READERS, "a function that would see the temporaries")
    return graph


def state_machine(code: CodeType) -> ast.FunctionDef:
    """Return a definition that follows the code jump for jump, and whose loops are therefore not compiled."""
    graph = _checked_instructions(code)
    body = translate_body(code, graph)

    declarations: list[ast.stmt] = [ast.Nonlocal(list(code.co_freevars))] if code.co_freevars else []
    if names := assigned_globals(code, graph):
        declarations.append(ast.Global(sorted(names)))
    parameters = parameters_of(code)
    if dead_code := _stand_in_for_dead_code(code, parameters, body, _global_names(graph)):
        declarations.append(ast.If(constant(False), dead_code, []))
    return located(function_definition(FUNCTION_NAME, parameters, [*declarations, *body]), first_line(code))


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
