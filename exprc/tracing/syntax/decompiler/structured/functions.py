"""Proposes the definition of a function, with those of the functions and comprehensions inside it."""

import __future__

import ast
import inspect
from functools import partial
from types import CodeType
from typing import Any

from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.compiling import FUNCTION_NAME, function_definition
from exprc.tracing.syntax.decompiler.bytecode import Untranslatable, docstring, read_instructions
from exprc.tracing.syntax.decompiler.expressions import (
    HAS_ANNOTATIONS,
    HAS_CLOSURE,
    HAS_DEFAULTS,
    HAS_KEYWORD_DEFAULTS,
)
from exprc.tracing.syntax.decompiler.signatures import assigned_globals, first_line, parameters_of
from exprc.tracing.syntax.decompiler.structured.comprehensions import comprehension
from exprc.tracing.syntax.decompiler.structured.control import Control
from exprc.tracing.syntax.decompiler.structured.operands import Defined, Operands
from exprc.tracing.syntax.decompiler.structured.simplifying import simplified
from exprc.tracing.syntax.decompiler.trees import constant, located
from exprc.tracing.syntax.source import Source, parse

_DISPLAY_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


def propose(code: CodeType) -> Source:
    """Return what the source of the code may have been."""
    imported: set[str] = set()
    definition = _definition(code, FUNCTION_NAME, imported)
    return Source(ast.fix_missing_locations(definition), None, tuple(sorted(imported)))


def _statements(code: CodeType, imported: set[str]) -> list[ast.stmt]:
    graph = simplified(read_instructions(code))
    body = Control(code, graph, imported, partial(_make_function, imported)).body()
    return body[1:] if code.co_flags & inspect.CO_GENERATOR else body  # A generator first drops what `next` sends.


def _definition(code: CodeType, name: str, imported: set[str]) -> ast.FunctionDef:
    body = _statements(code, imported) or [ast.Pass()]
    definition = function_definition(name, parameters_of(code), body)
    if assigned_nonlocals := scopes.local_names(definition) & set(code.co_freevars):
        body.insert(0, ast.Nonlocal(sorted(assigned_nonlocals)))
    if names := assigned_globals(code, read_instructions(code)):
        body.insert(0, ast.Global(sorted(names)))
    if name != FUNCTION_NAME and (text := docstring(code)) is not None:
        body.insert(0, ast.Expr(constant(text)))
    return located(definition, first_line(code))


def _make_function(imported: set[str], stack: Operands, flags: int) -> None:
    """Push the `def`, `lambda` or comprehension whose code is on top. A comprehension gets its iterable later."""
    operands = (HAS_CLOSURE, HAS_ANNOTATIONS, HAS_KEYWORD_DEFAULTS, HAS_DEFAULTS)
    code: CodeType = vars(stack.pop())["value"]
    given: dict[int, Any] = {flag: stack.pop() for flag in operands if flags & flag}
    if code.co_name == "<genexpr>":
        stack.push(comprehension(None, _statements(code, imported)[0]))
        return
    if code.co_name in (*_DISPLAY_COMPREHENSIONS, "__annotate__"):
        stack.push(_returned(_statements(code, imported)[-1:]))
        return
    function: ast.Lambda | ast.FunctionDef
    if code.co_name == "<lambda>":
        function = ast.Lambda(parameters_of(code), _returned(_statements(code, imported)))
    else:
        function = _definition(code, code.co_name, imported)
        vars(function).update(stack.position)  # The code's own first line is that of the first decorator.
    parameters = function.args
    if HAS_DEFAULTS in given:
        parameters.defaults = given[HAS_DEFAULTS].elts
    if HAS_KEYWORD_DEFAULTS in given:
        defaults = _by_name(given[HAS_KEYWORD_DEFAULTS])
        parameters.kw_defaults = [defaults.get(parameter.arg) for parameter in parameters.kwonlyargs]
    if isinstance(function, ast.Lambda):
        stack.push(function)
        return
    if HAS_ANNOTATIONS in given:
        _annotate(function, _by_name(given[HAS_ANNOTATIONS]), code)
    stack.push(Defined(function))


def _by_name(display: Any) -> dict[str, ast.expr]:
    """Return the items of a dict's display, or of a tuple's in which names and values alternate."""
    if isinstance(display, ast.Tuple):
        display = ast.Dict([*display.elts[::2]], display.elts[1::2])
    return {key.value: value for key, value in zip(display.keys, display.values, strict=True)}


def _annotate(function: ast.FunctionDef, annotations: dict[str, Any], code: CodeType) -> None:
    if code.co_flags & __future__.annotations.compiler_flag:  # The compiler has kept only their text.
        annotations = {name: _returned(parse(f"return {text.value}").body) for name, text in annotations.items()}
    function.returns = annotations.get("return")
    for parameter in ast.iter_child_nodes(function.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = annotations.get(parameter.arg)


def _returned(body: list[ast.stmt]) -> ast.expr:
    """Return the one expression that gives what these statements return."""
    match body:
        case []:
            return constant(None)
        case [ast.Return(value)]:
            return value or constant(None)
        case [ast.If(test, arm, []) as statement, *rest]:
            return ast.copy_location(ast.IfExp(test, _returned(arm), _returned(rest)), statement)
    raise Untranslatable("a statement in a lambda")
