"""Compiles one function's syntax tree in the scope that its original had.

The tree may hold any hashable object as a constant, which Python's compiler does not allow. So each such object is
replaced by a placeholder string for the compiler, and is put among the code's constants afterwards.
"""

import __future__

import ast
import inspect
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

LITERAL_TYPES = (int, float, complex, bool, str, bytes, type(None), type(Ellipsis))
# Each definition is compiled under this name. Under its own, a function that calls itself would close over itself.
FUNCTION_NAME = ".function"
# In a decompiled function, this variable holds the label of the basic block that runs next.
BLOCK_VARIABLE = ".block"

_PLACEHOLDER = "\0exprc constant "
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_asynchronous(code: CodeType) -> bool:
    return bool(code.co_flags & _ASYNCHRONOUS)


def function_definition(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """Return a `def` without decorators or annotations. Python 3.12 gave the node a field that 3.11 lacks."""
    type_parameters: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return ast.FunctionDef(name, parameters, body, [], None, None, **type_parameters)


def closure_function(variables: list[ast.expr]) -> ast.Lambda:
    """Return `lambda: (a, b, ...)`. Its `__closure__` is the only way for an expression to get at a variable's cell."""
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Tuple(variables, ast.Load()))


def compile_function(
    definition: ast.FunctionDef,
    original: CodeType,
    class_name: str | None = None,
    imported: Iterable[str] = (),
    cells: Iterable[str] | None = None,
) -> CodeType:
    """Return code for `definition` that takes the closure of `original`, and has its name and file.

    `class_name` names the class that mangles the function's private names. `imported` are the names that its module
    imports, whose methods CPython calls with other instructions. `cells` replaces the original's free variables.
    """
    nodes = list(ast.walk(definition))
    object_nodes = dict.fromkeys(
        [node for node in nodes if isinstance(node, ast.Constant) and type(node.value) not in LITERAL_TYPES]
    )
    for node in nodes:
        if isinstance(node, ast.Call):
            node.func = _hidden_from_warnings(node.func)
        elif isinstance(node, ast.Compare):
            node.left = _hidden_from_warnings(node.left)
            node.comparators = [*map(_hidden_from_warnings, node.comparators)]
    objects: dict[str, Any] = {}
    for number, node in enumerate(object_nodes):
        placeholder = f"{_PLACEHOLDER}{number}"
        objects[placeholder], node.value = node.value, placeholder
    try:
        module = _module_around(definition, original.co_freevars if cells is None else cells, class_name, imported)
        flags = original.co_flags & __future__.annotations.compiler_flag
        code: CodeType = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    finally:
        for node in object_nodes:
            node.value = objects[str(node.value)]
    while code.co_name != definition.name:
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return _restored(code, objects, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _hidden_from_warnings(node: ast.expr) -> ast.expr:
    """Return an object's constant as `constant if True else None`, and any other node as it is.

    The compiler would warn of a placeholder string that is called, or that is compared with `is`.
    """
    is_object = isinstance(node, ast.Constant) and type(node.value) not in LITERAL_TYPES
    return ast.copy_location(ast.IfExp(ast.Constant(True), node, ast.Constant(None)), node) if is_object else node


def _module_around(
    definition: ast.FunctionDef, free_variables: Iterable[str], class_name: str | None, imported: Iterable[str]
) -> ast.Module:
    """Return a module that has the definition inside a function whose parameters are these free variables."""
    cells = [ast.arg(name) for name in free_variables]
    scope: ast.stmt = function_definition(".scope", ast.arguments([], cells, None, [], [], None, []), [definition])
    if class_name is not None:
        scope = ast.ClassDef(class_name, [], [], [scope], [])
    imports = [ast.Import([ast.alias(name)]) for name in imported]
    return ast.fix_missing_locations(ast.Module([*imports, scope], []))


def _restored(code: CodeType, objects: dict[str, Any], prefix: str, true_prefix: str) -> CodeType:
    """Return the code and all code inside it with objects for their placeholders, and with true qualified names."""

    def restored_constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _restored(value, objects, prefix, true_prefix)
        if type(value) is tuple:
            return tuple(map(restored_constant, value))
        if type(value) is str and value.startswith(prefix):  # This is the qualified name of a class that it defines.
            return true_prefix + value.removeprefix(prefix)
        return objects.get(value, value) if type(value) is str else value

    qualified_name = true_prefix + code.co_qualname.removeprefix(prefix)
    return code.replace(co_consts=tuple(map(restored_constant, code.co_consts)), co_qualname=qualified_name)


def make_function(
    code: CodeType,
    closure: FunctionType,
    defaults: tuple[Any, ...] | None,
    keyword_defaults: dict[str, Any] | None,
    annotations: Any = None,
    comprehension_cells: dict[str, CellType] | None = None,
) -> FunctionType:
    """Return the function that a nested `def` or `lambda` makes. Decompiled code calls this when it runs.

    `closure` is a `closure_function` over the variables that the code captures. `comprehension_cells` has those that
    belong to inlined comprehensions, and so go by other names in the enclosing function.
    """
    cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True))
    cells |= comprehension_cells or {}
    function = FunctionType(code, closure.__globals__, None, defaults, tuple(cells[name] for name in code.co_freevars))
    function.__kwdefaults__ = keyword_defaults
    if isinstance(annotations, tuple):
        function.__annotations__ = dict(zip(annotations[::2], annotations[1::2], strict=True))
    elif annotations is not None:
        setattr(function, "__annotate__", annotations)  # noqa: B010 (type checkers for 3.11 lack it)
    return function
