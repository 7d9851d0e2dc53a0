"""Translates the instructions that make a value: displays, operators, strings, calls, functions and yields."""

import ast
from collections.abc import Iterable
from types import CodeType
from typing import Any

from exprc.tracing.syntax.compiling import LITERAL_TYPES, closure_function, make_function
from exprc.tracing.syntax.decompiler.bytecode import (
    BINARY_OPERATORS,
    FORMAT_HAS_SPECIFICATION,
    Instruction,
    Untranslatable,
    non_global_names,
    require,
)
from exprc.tracing.syntax.decompiler.stack import EXIT, NULL, UNUSED, MergedKeywords, Stack, Value
from exprc.tracing.syntax.decompiler.trees import call, call_method, constant, load

_CONSTANT_TYPES = (*LITERAL_TYPES, frozenset, CodeType)
_UNARY = {"UNARY_NEGATIVE": ast.USub, "UNARY_POSITIVE": ast.UAdd, "UNARY_INVERT": ast.Invert, "UNARY_NOT": ast.Not}
_ORDERINGS = {"<": ast.Lt, "<=": ast.LtE, "==": ast.Eq, "!=": ast.NotEq, ">": ast.Gt, ">=": ast.GtE}
COMPARISONS = {**_ORDERINGS, "is": ast.Is, "is not": ast.IsNot, "in": ast.In, "not in": ast.NotIn}
# The low two bits of an instruction's argument choose the conversion of an f-string's field.
_CONVERSIONS = (None, str, repr, ascii)
CONVERSION_CODES = (-1, ord("s"), ord("r"), ord("a"))
# The bits of MAKE_FUNCTION's argument say what else is on the stack.
HAS_DEFAULTS = 1
HAS_KEYWORD_DEFAULTS = 2
HAS_ANNOTATIONS = 4 | 16  # The second bit is for the `__annotate__` function of Python 3.14.
HAS_CLOSURE = 8


def translate_expression(stack: Stack, instruction: Instruction, code: CodeType) -> None:
    """Translate an instruction that makes a value. Any other instruction is untranslatable."""
    if (display := _display(stack, instruction)) is not None:
        stack.push(display, height=0)  # It may stay unevaluated, because it keeps its operands alive anyway.
        return
    arg = instruction.arg
    match instruction.name:
        case "LOAD_ATTR":
            stack.push_result(ast.Attribute(stack.pop(), instruction.value, ast.Load()))
        case "BINARY_SUBSCR":
            owner, key = stack.pop_many(2)
            stack.push_result(ast.Subscript(owner, key, ast.Load()))
        case "BINARY_OP":
            left, right = stack.pop_many(2)
            stack.push_result(ast.BinOp(left, BINARY_OPERATORS[arg](), right))
        case "COMPARE_OP":
            left, right = stack.pop_many(2)
            stack.push_result(ast.Compare(left, [COMPARISONS[instruction.value]()], [right]))
        case name if name in _UNARY:
            stack.push_result(ast.UnaryOp(_UNARY[name](), stack.pop()))
        case "TO_BOOL":
            is_tested_next = stack.following is not None and stack.following.name in ("POP_JUMP", "UNARY_NOT")
            if not is_tested_next:
                stack.push_result(ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), stack.pop())))
        case "GET_ITER":
            stack.push_result(call(iter, stack.pop()))
        case "CONVERT_VALUE":
            stack.push_result(ast.Call(constant(_CONVERSIONS[arg]), [stack.pop()], []))
        case "FORMAT_VALUE":
            specification = joined_string([stack.pop()]) if arg & FORMAT_HAS_SPECIFICATION else None
            field = ast.FormattedValue(stack.pop(), CONVERSION_CODES[arg & 3], specification)
            stack.push_result(ast.JoinedStr([field]))
        case "BUILD_STRING":
            stack.push_result(joined_string(stack.pop_many(arg)))
        case "CALL" | "CALL_KW":
            _call_without_stars(stack, instruction, code)
        case "CALL_FUNCTION_EX":
            _call_with_stars(stack)
        case "MAKE_FUNCTION":
            _nested_function(stack, flags=arg)
        case "YIELD_VALUE":
            _yield(stack)
        case "YIELD_FROM":
            stack.push_result(ast.YieldFrom(stack.pop()))
        case name:
            raise Untranslatable(name)


def _display(stack: Stack, instruction: Instruction) -> ast.expr | None:
    """Return the expression for an instruction that only gathers its operands, and None for any other."""
    count = instruction.arg
    match instruction.name:
        case "LOAD_CONST":
            return literal(instruction.value)
        case "LOAD_OBJECT":
            return constant(instruction.value)
        case "LOAD_METHOD":
            return ast.Attribute(stack.pop(), instruction.value, ast.Load())
        case "BUILD_TUPLE":
            return ast.Tuple(stack.pop_many(count), ast.Load())
        case "BUILD_LIST":
            return ast.List(stack.pop_many(count), ast.Load())
        case "BUILD_SET":
            return ast.Set(stack.pop_many(count))
        case "BUILD_SLICE":
            return _slice(stack.pop_many(count))
        case "BUILD_MAP":
            items = stack.pop_many(2 * count)
            return ast.Dict(list(items[::2]), items[1::2])
        case "BUILD_CONST_KEY_MAP":
            return ast.Dict(list(_pop_tuple(stack)), stack.pop_many(count))
        case "LIST_TO_TUPLE":
            node = stack.pop()
            elements = node.elts if isinstance(node, ast.List) else [ast.Starred(node, ast.Load())]
            return ast.Tuple(list(elements), ast.Load())
        case "DICT_MERGE":
            earlier, mapping = stack.pop_many(2)
            merged = MergedKeywords()
            merged.keywords = [*_keywords(earlier), ast.keyword(None, mapping)]
            return merged
    return None


def literal(value: Any) -> ast.expr:
    """Return the expression for one of the code's constants."""
    if type(value) is tuple:
        return ast.Tuple(list(map(literal, value)), ast.Load())
    if type(value) is slice:
        return _slice(map(literal, (value.start, value.stop, value.step)))
    require(type(value) in _CONSTANT_TYPES, "a constant that no source can hold")
    return constant(value)


def _slice(bounds: Iterable[ast.expr]) -> ast.Slice:
    return ast.Slice(*(None if isinstance(bound, ast.Constant) and bound.value is None else bound for bound in bounds))


def _pop_tuple(stack: Stack) -> list[Any]:
    """Pop a tuple's display, and return the expressions in it."""
    node = stack.pop()
    if not isinstance(node, ast.Tuple):
        raise Untranslatable("a computed tuple of names")
    return node.elts


def joined_string(parts: list[ast.expr]) -> ast.JoinedStr:
    """Return the f-string that joins expressions whose values are strings."""
    values: list[ast.expr] = []
    for part in parts:
        if isinstance(part, ast.JoinedStr):
            values.extend(part.values)
        elif isinstance(part, ast.Constant):
            values.append(part)
        else:  # Joining makes an exact `str` of an object of a subclass, whose `__format__` must not run.
            exact = call_method(constant(""), "join", ast.Tuple([part, constant("")], ast.Load()))
            values.append(ast.FormattedValue(exact, -1, None))
    return ast.JoinedStr(values)


def _pop_callee(stack: Stack) -> list[ast.expr]:
    """Pop the function of a call, followed by its `self` if it has one. The versions differ in where NULL lies."""
    if NULL not in stack.entries[-2:]:
        return stack.pop_many(2)
    del stack.entries[-1 if stack.entries[-1] == NULL else -2]
    return [stack.pop()]


def _call_without_stars(stack: Stack, instruction: Instruction, code: CodeType) -> None:
    names = [name.value for name in _pop_tuple(stack)] if instruction.name == "CALL_KW" else []
    start = len(stack.entries) - instruction.arg - 2
    if stack.entries[start] == EXIT:  # The `with` statement has made this call.
        stack.entries[start:] = [UNUSED]
        return
    callee = next(entry.node for entry in stack.entries[start : start + 2] if isinstance(entry, Value))
    if isinstance(callee, ast.Attribute) and callee.end_lineno != stack.position["lineno"]:
        stack.spill()  # Otherwise CPython would move the call to the attribute's line.
    arguments = stack.pop_many(instruction.arg)
    function, *arguments = [*_pop_callee(stack), *arguments]
    is_super = isinstance(function, ast.Name) and function.id == "super"
    if is_super and not arguments and "super" not in non_global_names(code):
        require("__class__" in code.co_freevars and code.co_argcount, "super() outside a method")
        arguments = [load("__class__"), load(code.co_varnames[0])]
    positional_count = len(arguments) - len(names)
    keywords = list(map(ast.keyword, names, arguments[positional_count:]))
    stack.push_result(ast.Call(function, arguments[:positional_count], keywords))


def _call_with_stars(stack: Stack) -> None:
    keywords = []
    if stack.entries[-1] == NULL:
        stack.entries.pop()
    else:
        keywords = _keywords(stack.pop())
    packed = stack.pop()
    arguments: list[ast.expr] = [ast.Starred(packed, ast.Load())]
    # A lone `*items` stays in its tuple, since as an argument it would be iterated only after the keywords.
    if isinstance(packed, ast.Tuple) and [type(item) for item in packed.elts] != [ast.Starred]:
        arguments = packed.elts
    (function,) = _pop_callee(stack)
    stack.push_result(ast.Call(function, arguments, keywords))


def _keywords(mapping: ast.expr) -> list[ast.keyword]:
    """Return the keyword arguments that pass the mapping."""
    if isinstance(mapping, MergedKeywords):
        return mapping.keywords
    if isinstance(mapping, ast.Dict):
        names = [key.value for key in mapping.keys if isinstance(key, ast.Constant) and isinstance(key.value, str)]
        if len(set(names)) == len(mapping.keys):
            return list(map(ast.keyword, names, mapping.values))
    return [ast.keyword(None, mapping)]


def _nested_function(stack: Stack, flags: int) -> None:
    """Translate a nested `def` or `lambda` into a call of `make_function`, which keeps the original's code object."""
    code: Any = stack.pop()
    cells = _pop_tuple(stack) if flags & HAS_CLOSURE else []
    captured = dict(zip(code.value.co_freevars, cells, strict=True))
    keywords = [ast.keyword("annotations", stack.pop())] if flags & HAS_ANNOTATIONS else []
    keyword_defaults = stack.pop() if flags & HAS_KEYWORD_DEFAULTS else constant(None)
    defaults = stack.pop() if flags & HAS_DEFAULTS else constant(None)
    renamed = {name: variable for name, variable in captured.items() if variable.id != name}
    if renamed:
        by_name = ast.Dict(list(map(constant, renamed)), list(renamed.values()))
        keywords.append(ast.keyword("comprehension_cells", by_name))
    closure = closure_function([variable for name, variable in captured.items() if name not in renamed])
    stack.push_result(ast.Call(constant(make_function), [code, closure, defaults, keyword_defaults], keywords))


def _yield(stack: Stack) -> None:
    value = stack.pop()
    if stack.operands[0].temporaries:
        # No temporary may keep the value alive while the generator waits, so it is popped from a list of its own.
        stack.push(ast.List([value], ast.Load()))
        stack.spill()
        stack.release()
        value = call_method(stack.pop(), "pop")
    stack.push_result(ast.Yield(value))
