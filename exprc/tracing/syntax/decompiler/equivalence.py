"""Decides whether two code objects are the same program, however their instructions are laid out.

They are if their graphs can be walked in step: from the entries on, each pair of instructions does the same on the same
line, and leads to such pairs again, whether it goes on, jumps or raises. So the order of the blocks makes no
difference, and nor do the copies that the compiler makes of some.
"""

import ast
import inspect
from dataclasses import replace
from types import CodeType
from typing import Any

from exprc.tracing.syntax.decompiler.bytecode import Instruction, as_branch, docstring, read_instructions, sequence

_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_MEANINGFUL_FLAGS |= inspect.CO_ASYNC_GENERATOR
# The argument of these instructions is an index or a distance, and their value is what it stands for.
_BY_VALUE = ("LOAD_", "STORE_", "DELETE_", "MAKE_CELL", "COMPARE_OP", "BRANCH", "IMPORT", "POP_TOP")
_EXACT_TESTS = {"is": "is", "is not": "is", "in": "in", "not in": "in"}
# These instructions cannot raise, so no traceback shows their line.
_SILENT = {"LOAD_CONST", "LOAD_OBJECT", "PUSH_NULL", "POP_TOP", "COPY", "SWAP", "RETURN_VALUE", "STORE_FAST"}
_SILENT |= {"MAKE_CELL", "LOAD_FAST_AND_CLEAR", "MAKE_FUNCTION", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE"}
_SILENT |= {"LIST_APPEND", "LIST_TO_TUPLE", "STOPITERATION_ERROR", "RERAISE", "PUSH_EXC_INFO"}


def are_equivalent(first: CodeType, second: CodeType) -> bool:
    """Return whether the two do the same when they are called, with the same lines in their tracebacks."""
    if _interface(first) != _interface(second):
        return False
    graphs = read_instructions(first), read_instructions(second)
    pending = [(next(iter(graphs[0])), next(iter(graphs[1])))]
    seen = set(pending)
    while pending:
        one, other = (_step_at(graph, label) for graph, label in zip(graphs, pending.pop(), strict=True))
        if not _do_the_same(one, other):
            return False
        for left, right in zip(_links(one), _links(other), strict=True):
            if left is None or right is None:
                if left != right:
                    return False
            elif (left, right) not in seen:
                seen.add((left, right))
                pending.append((left, right))
    return True


def _step_at(graph: dict[int, Instruction], label: int) -> Instruction:
    """Return the instruction, or one in place of a pair whose parts may differ while the pair does the same."""
    first, *rest = map(as_branch, sequence(graph, label, 2))
    match first.name, rest:
        case "COMPARE_OP", [Instruction(name="BRANCH", value="TRUE") as jump] if first.value in _EXACT_TESTS:
            # The opposite `is` or `in` with the opposite jump is the same, since nothing else sees its result.
            test = _EXACT_TESTS[first.value]
            if_so, if_not = (jump.next, jump.target) if test == first.value else (jump.target, jump.next)
            return replace(first, name="BRANCH", value=test, next=if_so, target=if_not)
        case "STORE_FAST", [Instruction(name="DELETE_FAST") as unbind] if unbind.value == first.value:
            # This ends `except ... as name`. It cannot raise, so its line does not matter.
            return replace(first, value=(first.value, "and delete"), next=unbind.next)
    return first


def _interface(code: CodeType) -> tuple[Any, ...]:
    flags = code.co_flags & _MEANINGFUL_FLAGS
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    stars = bool(flags & inspect.CO_VARARGS) + bool(flags & inspect.CO_VARKEYWORDS)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
    return code.co_qualname, code.co_firstlineno, flags, counts, parameters, code.co_freevars, set(code.co_cellvars)


def _links(instruction: Instruction) -> tuple[int | None, ...]:
    return instruction.next, instruction.target, instruction.handler.label if instruction.handler else None


def _do_the_same(one: Instruction, other: Instruction) -> bool:
    # The compiler leaves out the check for an unbound variable only where it has proved that there is no need for it.
    name, other_name = (x.name.replace("LOAD_FAST_CHECK", "LOAD_FAST") for x in (one, other))
    depth, other_depth = (x.handler and x.handler.depth for x in (one, other))
    if name != other_name or depth != other_depth:
        return False
    if name not in _SILENT and one.position["lineno"] != other.position["lineno"]:
        return False
    if name.startswith(_BY_VALUE):
        return _are_same_values(one.value, other.value)
    return name == "FOR_ITER" or one.arg == other.arg


def _are_same_values(one: Any, other: Any) -> bool:
    """Return whether two constants or names are the same. Unlike `==`, this tells 0.0 from -0.0, and 1 from True."""
    if type(one) is not type(other):
        return False
    if isinstance(one, CodeType):
        return docstring(one) == docstring(other) and are_equivalent(one, other)
    if isinstance(one, tuple | frozenset):  # A loop over a set shows the order of its members.
        return len(one) == len(other) and all(map(_are_same_values, one, other))
    if isinstance(one, ast.AST):
        return ast.dump(one) == ast.dump(other)
    return repr(one) == repr(other) if isinstance(one, float | complex | slice) else bool(one == other)
