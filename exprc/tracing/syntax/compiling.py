"""Compiles one function's syntax tree in the scope that its original had."""

import __future__

import ast
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

_LITERALS = (int, float, complex, bool, str, bytes, type(None), type(Ellipsis))
_MARK = "\0exprc constant "


def compile_function(
    definition: ast.FunctionDef, original: CodeType, owner: str | None = None, imported: Iterable[str] = ()
) -> CodeType:
    """Code for `definition` that takes the closure of `original`, and has its name and file.

    A `Constant` in the tree may hold any hashable object. `owner` is the class that mangles its private names, and
    `imported` are the names that its module imports, whose methods CPython calls with other instructions.
    """
    objects: dict[str, Any] = {}
    nodes = list(ast.walk(definition))
    marked = [x for x in nodes if isinstance(x, ast.Constant) and type(x.value) not in _LITERALS]
    for node in nodes:  # the compiler would warn of a string that is called, or that is compared with `is`
        if isinstance(node, ast.Call):
            node.func = _disguised(node.func)
        elif isinstance(node, ast.Compare):
            node.left, node.comparators = _disguised(node.left), [*map(_disguised, node.comparators)]
    for number, node in enumerate(dict.fromkeys(marked)):
        objects[f"{_MARK}{number}"], node.value = node.value, f"{_MARK}{number}"
    try:
        code = _compiled(_in_scope(definition, original, owner, imported), original)
    finally:
        for node in dict.fromkeys(marked):
            node.value = objects[str(node.value)]
    while code.co_name != definition.name:
        code = next(x for x in code.co_consts if isinstance(x, CodeType))
    return _finished(code, objects, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _disguised(node: ast.expr) -> ast.expr:
    is_object = isinstance(node, ast.Constant) and type(node.value) not in _LITERALS
    return ast.copy_location(ast.IfExp(ast.Constant(True), node, ast.Constant(None)), node) if is_object else node


def function_definition(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """A `def` without decorators or annotations. Python 3.12 gave it a field that 3.11 lacks."""
    type_parameters: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return ast.FunctionDef(name, parameters, body, [], None, None, **type_parameters)


def make_function(
    code: CodeType,
    cells: FunctionType,
    defaults: tuple[Any, ...] | None,
    kwdefaults: dict[str, Any] | None,
    annotations: Any = None,
    own_cells: dict[str, CellType] | None = None,
) -> FunctionType:
    """The function that a nested `def` or `lambda` makes, given a function `cells` that closes over the same names.

    `own_cells` are the variables of inlined comprehensions, which have no name in the enclosing function.
    """
    by_name = dict(zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True)) | (own_cells or {})
    function = FunctionType(code, cells.__globals__, None, defaults, tuple(by_name[x] for x in code.co_freevars))
    function.__kwdefaults__ = kwdefaults
    if isinstance(annotations, tuple):
        function.__annotations__ = dict(zip(annotations[::2], annotations[1::2], strict=True))
    elif annotations is not None:
        setattr(function, "__annotate__", annotations)  # noqa: B010 (type checkers for 3.11 lack it)
    return function


def _in_scope(
    definition: ast.FunctionDef, original: CodeType, owner: str | None, imported: Iterable[str]
) -> ast.Module:
    cells = [ast.arg(name) for name in original.co_freevars]
    scope: ast.stmt = function_definition(".scope", ast.arguments([], cells, None, [], [], None, []), [definition])
    if owner is not None:
        scope = ast.ClassDef(owner, [], [], [scope], [])
    imports = [ast.Import([ast.alias(name)]) for name in imported]
    return ast.fix_missing_locations(ast.Module([*imports, scope], []))


def _compiled(module: ast.Module, original: CodeType) -> CodeType:
    flags = original.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    return code


def _finished(code: CodeType, objects: dict[str, Any], prefix: str, true_prefix: str) -> CodeType:
    """The code and all inside it, with objects for their marks and with their true qualified names."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _finished(value, objects, prefix, true_prefix)
        if type(value) is tuple:
            return tuple(map(constant, value))
        if type(value) is str and value.startswith(prefix):  # the qualified name of a class that it defines
            return true_prefix + value.removeprefix(prefix)
        return objects.get(value, value) if type(value) is str else value

    qualified = true_prefix + code.co_qualname.removeprefix(prefix)
    return code.replace(co_consts=tuple(map(constant, code.co_consts)), co_qualname=qualified)
