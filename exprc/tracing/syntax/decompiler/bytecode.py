"""Reads the bytecode of CPython 3.11 to 3.14 as one graph of instructions, in which the versions look alike.

An instruction that combines several is split, and a fixed sequence that stands for one piece of syntax is joined. So
nearly all that a new version of Python changes belongs in `_parts` and `_joined`.
"""

import ast
import dis
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

VERSION = sys.version_info[:2]


class Untranslatable(Exception):
    """The code does something for which no exactly equivalent syntax tree is known."""


def require(condition: object, reason: str) -> None:
    """Give up on the code unless the condition holds."""
    if not condition:
        raise Untranslatable(reason)


@dataclass(frozen=True)
class Handler:
    """A Handler is an entry of the exception table: where an exception goes, and how many stack entries survive it."""

    label: int
    depth: int


@dataclass(frozen=True)
class Instruction:
    """An Instruction is one step of the stack machine."""

    label: int
    """What identifies it. Labels grow with the position in the bytecode."""
    name: str
    arg: int
    value: Any
    """What the argument stands for, such as a name or a constant."""
    position: dict[str, int]
    """Where it is in the source, as the attributes of a syntax node."""
    handler: Handler | None
    target: int | None = None
    """The label that a conditional jump leads to."""
    next: int | None = None
    """The label that runs next otherwise, or None after a return or a raise."""


NAME_STORES = {"STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"}
# The argument of BINARY_OP is an index into these. The in-place operators follow in the same order.
BINARY_OPERATORS = (
    *(ast.Add, ast.BitAnd, ast.FloorDiv, ast.LShift, ast.MatMult, ast.Mult, ast.Mod),
    *(ast.BitOr, ast.Pow, ast.RShift, ast.Sub, ast.Div, ast.BitXor),
)
FORMAT_HAS_SPECIFICATION = 4  # This is a bit in the argument of FORMAT_VALUE.
ENDS_CLAUSE = "ends clause"  # This is the value of the POP_TOP that ends the handling of an exception.

_LABELS_PER_OFFSET = 4  # This leaves room for the parts into which one instruction is split.
_NO_OPERATIONS = {"NOP", "RESUME", "PRECALL", "NOT_TAKEN", "COPY_FREE_VARS", "END_SEND"}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDINGS = {"RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}
_LOCAL_LOADS = {"LOAD_FAST_BORROW", "LOAD_CLOSURE"}
_INTRINSICS = {3: "STOPITERATION_ERROR", 5: "UNARY_POSITIVE", 6: "LIST_TO_TUPLE"}
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_SUBSCRIPT_OPERATOR = 26  # From 3.14, BINARY_OP with this argument is a subscript.
_COMPARISON_GIVES_BOOL = 16  # From 3.13, this is a bit in the argument of COMPARE_OP.
_HAS_DOCSTRING = 0x4000000  # From 3.14, this is a bit in the flags of a code object.
_WITH_PROLOGUE = ["COPY", "LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL"]
_DELEGATION_LOOP = {"LOAD_CONST", "SEND", "YIELD_VALUE", "NOP", "JUMP", "CLEANUP_THROW"}


def non_global_names(code: CodeType) -> set[str]:
    """Return the names that the code does not look up among its globals."""
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def docstring(code: CodeType) -> str | None:
    """Return the text that a function made from the code gets as its `__doc__`."""
    may_have_one = VERSION < (3, 14) or code.co_flags & _HAS_DOCSTRING
    return code.co_consts[0] if may_have_one and code.co_consts and type(code.co_consts[0]) is str else None


def read_instructions(code: CodeType) -> dict[int, Instruction]:
    """Return the code's instructions by label, starting with the first to run.

    Unconditional jumps and instructions that do nothing are gone: the links between the others pass over them.
    """
    instructions = list(_joined(list(_split(code))))
    labels: list[int | None] = [x.label for x in instructions]
    linked = {x.label: replace(x, next=after) for x, after in zip(instructions, [*labels[1:], None], strict=True)}

    def destination(label: int | None) -> int | None:
        passed = set()
        while label is not None and linked[label].name in ("NOP", "JUMP"):
            require(label not in passed, "an empty endless loop")
            passed.add(label)
            label = linked[label].target if linked[label].name == "JUMP" else linked[label].next
        return label

    graph = {}
    for x in linked.values():
        if x.name not in ("NOP", "JUMP"):
            after = None if x.name in _ENDINGS else destination(x.next)
            handler = x.handler and Handler(destination(x.handler.label) or 0, x.handler.depth)
            graph[x.label] = replace(x, next=after, target=destination(x.target), handler=handler)
    first = destination(labels[0]) or 0
    return {first: graph[first], **graph}


def sequence(graph: dict[int, Instruction], label: int | None, count: int) -> list[Instruction]:
    """Return the instructions that run from the label if no jump is taken, up to `count` of them."""
    instructions: list[Instruction] = []
    while label is not None and len(instructions) < count:
        instructions.append(graph[label])
        label = instructions[-1].next
    return instructions


def as_branch(instruction: Instruction) -> Instruction:
    """Return a conditional jump as a BRANCH, whose `next` is for a value that is true, or that is None.

    Any other instruction is returned as it is.
    """
    if instruction.name != "POP_JUMP":
        return instruction
    branch = replace(instruction, name="BRANCH", value="NONE" if "NONE" in instruction.value else "TRUE")
    jumps_if_so = instruction.value == branch.value
    return replace(branch, next=instruction.target, target=instruction.next) if jumps_if_so else branch


def _split(code: CodeType) -> Iterator[Instruction]:
    """Yield the instructions in order, with each combined one taken apart."""
    bytecode: Any = dis.Bytecode(code)  # The type stubs lack its exception table.
    handlers = {
        offset: Handler(entry.target * _LABELS_PER_OFFSET, entry.depth)
        for entry in bytecode.exception_entries
        for offset in range(entry.start, entry.end, 2)
    }
    position = _position(dis.Positions(code.co_firstlineno))
    handler, prefix = None, None
    for raw in bytecode:
        start = raw.offset if prefix is None else prefix  # Jumps lead to the prefix of a wide instruction.
        prefix = start if raw.opname == "EXTENDED_ARG" else None
        if prefix is not None:
            continue
        if raw.positions.lineno is not None:
            position = _position(raw.positions)
        # From 3.13 a conditional jump cannot raise, and the table sometimes leaves it out of the range that it is in.
        if not (VERSION >= (3, 13) and raw.opname.startswith("POP_JUMP")):
            handler = handlers.get(raw.offset)
        for index, (name, arg, value) in enumerate(_parts(raw, code)):
            jumps = name.startswith(("JUMP", "POP_JUMP")) or name in ("FOR_ITER", "SEND")
            target = raw.argval * _LABELS_PER_OFFSET if jumps else None
            yield Instruction(start * _LABELS_PER_OFFSET + index, name, arg, value, position, handler, target)


def _position(positions: dis.Positions) -> dict[str, int]:
    """Return the position as attributes of a syntax node, which may neither be missing nor end before they start."""
    start = (positions.lineno or 0, positions.col_offset or 0)
    end = max(start, (positions.end_lineno or 0, positions.end_col_offset or 0))
    return {"lineno": start[0], "col_offset": start[1], "end_lineno": end[0], "end_col_offset": end[1]}


def _parts(raw: dis.Instruction, code: CodeType) -> list[tuple[str, int, Any]]:
    """Return the name, argument and value of each simple instruction that this one stands for."""
    name, arg, value = raw.opname, raw.arg or 0, raw.argval
    pop, null = ("POP_TOP", 0, None), ("PUSH_NULL", 0, None)
    match name:
        case _ if name in _NO_OPERATIONS:
            return [("NOP", 0, None)]
        case _ if name in _JUMPS:
            return [("JUMP", 0, None)]
        case _ if name in _LOCAL_LOADS:
            return [("LOAD_FAST", 0, value)]
        case _ if name.startswith("POP_JUMP"):
            return [("POP_JUMP", 0, name.partition("_IF_")[2])]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [("COPY", 1, None), ("POP_JUMP", 0, name.split("_")[2]), pop]
        case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
            return [("LOAD_FAST", 0, value[0]), ("LOAD_FAST", 0, value[1])]
        case "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            return [("STORE_FAST", 0, value[0]), (name.removeprefix("STORE_FAST_"), 0, value[1])]
        case "LOAD_SMALL_INT":
            return [("LOAD_CONST", 0, arg)]
        case "KW_NAMES":
            return [("KW_NAMES", 0, code.co_consts[arg])]
        case "RETURN_CONST":
            return [("LOAD_CONST", 0, value), ("RETURN_VALUE", 0, None)]
        case "RETURN_GENERATOR":
            return [("LOAD_CONST", 0, None)]  # This is what the first `next` sends.
        case "LOAD_ASSERTION_ERROR":
            return [("LOAD_OBJECT", 0, AssertionError)]
        case "LOAD_COMMON_CONSTANT" if arg < len(_COMMON_CONSTANTS):
            return [("LOAD_OBJECT", 0, _COMMON_CONSTANTS[arg])]
        case "LOAD_GLOBAL" if arg & 1:
            return [(name, 0, value), null] if VERSION >= (3, 13) else [null, (name, 0, value)]
        case "LOAD_METHOD":
            return [("LOAD_METHOD", 0, value), null]
        case "LOAD_ATTR" if VERSION >= (3, 12) and arg & 1:
            return [("LOAD_METHOD", 0, value), null]
        case "LOAD_SUPER_ATTR":
            attribute = [("LOAD_METHOD", 0, value), null] if arg & 1 else [("LOAD_ATTR", 0, value)]
            return [("CALL", 1, None), *attribute]  # `super`, the class and the instance make a call with a `self`.
        case "BINARY_OP" if arg == _SUBSCRIPT_OPERATOR:
            return [("BINARY_SUBSCR", 0, None)]
        case "BINARY_SLICE" | "STORE_SLICE":
            return [("BUILD_SLICE", 2, None), (name.replace("SLICE", "SUBSCR"), 0, None)]
        case "COMPARE_OP" if VERSION >= (3, 13) and arg & _COMPARISON_GIVES_BOOL:
            return [(name, 0, value), ("TO_BOOL", 0, None)]
        case "IS_OP":
            return [("COMPARE_OP", 0, "is not" if arg else "is")]
        case "CONTAINS_OP":
            return [("COMPARE_OP", 0, "not in" if arg else "in")]
        case "CALL_INTRINSIC_1" if arg in _INTRINSICS:
            return [(_INTRINSICS[arg], 0, None)]
        case "CALL_FUNCTION_EX" if VERSION < (3, 14) and not arg & 1:
            return [null, (name, 0, None)]
        case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
            return [("FORMAT_VALUE", FORMAT_HAS_SPECIFICATION if name == "FORMAT_WITH_SPEC" else 0, None)]
        case "END_FOR" if VERSION == (3, 12):
            return [pop, pop]
        case "END_FOR" | "POP_ITER":
            return [pop]
        case "POP_EXCEPT":
            return [("POP_TOP", 0, ENDS_CLAUSE)]
    return [(name, arg, value)]


def _joined(instructions: list[Instruction]) -> Iterator[Instruction]:
    """Yield the instructions, with one in place of each fixed sequence that stands for a single piece of syntax."""
    index = 0
    while index < len(instructions):
        first, count = instructions[index], 1
        names = [x.name for x in instructions[index : index + len(_WITH_PROLOGUE)]]
        if names == _WITH_PROLOGUE:
            require(instructions[index + 1].arg == 1, "async with")
            first, count = replace(first, name="BEFORE_WITH"), len(_WITH_PROLOGUE)
        elif names[:3] == ["LOAD_CONST", "LOAD_CONST", "IMPORT_NAME"]:
            first, count = _import(instructions[index:])
        elif first.name == "KW_NAMES":
            count = names.index("CALL") + 1
            yield replace(first, name="LOAD_CONST")
            first = replace(instructions[index + count - 1], name="CALL_KW")
        elif first.name == "MAKE_FUNCTION":
            while instructions[index + count].name == "SET_FUNCTION_ATTRIBUTE":
                first, count = replace(first, arg=first.arg | instructions[index + count].arg), count + 1
        elif first.name == "GET_YIELD_FROM_ITER":
            end = next(x.target for x in instructions[index:] if x.name == "SEND")
            while instructions[index + count].label != end:
                require(instructions[index + count].name in _DELEGATION_LOOP, "an unknown form of yield from")
                count += 1
            first = replace(first, name="YIELD_FROM")
        yield first
        index += count


def _import(instructions: Sequence[Instruction]) -> tuple[Instruction, int]:
    """Return an instruction whose value is the import statement that these begin with, and how many it replaces."""
    steps = ((index + 1, x) for index, x in enumerate(instructions) if x.name != "NOP")
    level, members, module = (next(steps)[1].value for _ in range(3))
    attributes, targets = [], []
    for count, x in steps:  # noqa: B007 (the last count is the result)
        if x.name == "IMPORT_FROM":
            attributes.append(x.value)
        elif x.name in NAME_STORES:
            targets.append(x.value)
            if not attributes:
                break
        elif x.name == "POP_TOP" and targets:
            break
        else:
            require(x.name in ("SWAP", "POP_TOP"), "an unknown form of import")
    package, *submodules = module.split(".")
    statement: ast.stmt
    if members is not None:
        require(tuple(attributes) == members and len(targets) == len(members), "an import of private names")
        statement = ast.ImportFrom(module or None, list(map(ast.alias, members, targets)), level)
    elif attributes == submodules:
        statement = ast.Import([ast.alias(module, targets[0])])
    else:
        require(not attributes and targets == [package], "an import of private names")
        statement = ast.Import([ast.alias(module)])
    return replace(instructions[0], name="IMPORT", value=statement), count
