"""Translates the instructions that do not jump, on a stack whose expressions never go into temporaries."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from exprc.tracing.syntax.decompiler.bytecode import (
    BINARY_OPERATORS,
    FORMAT_HAS_SPECIFICATION,
    NAME_STORES,
    Instruction,
    Untranslatable,
    require,
)
from exprc.tracing.syntax.decompiler.expressions import (
    COMPARISONS,
    CONVERSION_CODES,
    joined_string,
    literal,
    translate_expression,
)
from exprc.tracing.syntax.decompiler.stack import NULL, UNUSED, Stack, Value
from exprc.tracing.syntax.decompiler.structured.comprehensions import Comprehension
from exprc.tracing.syntax.decompiler.trees import constant, load, located

_MAX_HEIGHT = 60  # Whatever walks an expression recursively must stay far from the recursion limit.


@dataclass(eq=False)
class Slot(ast.expr):
    """A Slot stands for a value whose statement exists already, and lacks the target that the value is stored to."""

    fill: Callable[[ast.expr], None]


@dataclass(eq=False)
class Assigned(ast.expr):
    """An Assigned is a value of which copies have been stored, by `a = b = value` or by `a := value`."""

    targets: list[ast.expr]
    value: ast.expr


@dataclass(eq=False)
class Defined(ast.expr):
    """A Defined is the function that a `def` has made, before it is stored under its name."""

    definition: ast.FunctionDef


class Method(ast.Attribute):
    """A Method is an attribute that was loaded by the instruction for calling methods."""


class Chain(ast.Compare):
    """A Chain is a comparison that the next one continues."""


class Operands(Stack):
    """Operands is the stack of one run of statements. UNUSED stands for a variable that a comprehension has hidden."""

    def __init__(self, imported: set[str]) -> None:
        super().__init__(())
        self.imported = imported
        """This collects the names whose methods are called as CPython calls those of an imported module."""

    def spill(self) -> None:
        """Leave the expressions on the stack, where the source had them too."""

    def push(self, node: ast.expr, height: int = 1) -> Value:
        value = super().push(node, height)
        require(value.height <= _MAX_HEIGHT, "a very deep expression")
        self.operands = []
        return value

    def pop(self) -> ast.expr:
        match node := super().pop():
            case Assigned([ast.Name() as target], value):
                return ast.copy_location(ast.NamedExpr(target, value), node)
            case Method(owner, name):
                return ast.copy_location(ast.Attribute(owner, name, ast.Load()), node)
        return node

    def peek(self, depth: int = 1) -> ast.expr | None:
        entry = self.entries[-depth] if depth <= len(self.entries) else None
        return entry.node if isinstance(entry, Value) else None

    def write(self, statement: ast.stmt) -> None:
        super().write(statement)
        self.operands = []

    def translate(self, instruction: Instruction, code: CodeType) -> None:
        """Translate one of the code's instructions."""
        if not (self._translate_store(instruction) or self._translate_value(instruction)):
            translate_expression(self, instruction, code)

    # Statements

    def _translate_store(self, instruction: Instruction) -> bool:
        name, arg = instruction.name, instruction.arg
        match name:
            case "STORE_FAST" if self.entries[-1] == UNUSED:
                self.entries.pop()
            case _ if name in NAME_STORES or name in ("STORE_ATTR", "STORE_SUBSCR"):
                self._store(self._target(instruction, ast.Store()))
            case _ if name.startswith("DELETE_"):
                self.write(ast.Delete([self._target(instruction, ast.Del())]))
            case "UNPACK_SEQUENCE":
                self._unpack(arg)
            case "UNPACK_EX":
                before_star, after_star = arg & 0xFF, arg >> 8
                self._unpack(before_star + 1 + after_star, starred=before_star)
            case "SWAP" if UNUSED in self.entries[-arg:]:
                self.entries[-1], self.entries[-arg] = self.entries[-arg], self.entries[-1]
            case "SWAP":  # This is `a, b = c, d`, for which the compiler builds no tuple.
                self.push(ast.Tuple(self.pop_many(arg), ast.Load()))
                self._unpack(arg)
            case "COPY":
                if not isinstance(top := self.peek(), Assigned):
                    top = Assigned([], self.pop())
                    self.push(top)
                self.push(Slot(top.targets.append))
            case "POP_TOP" if isinstance(self.peek(), Slot):  # A `with` has no `as`.
                self.entries.pop()
            case "POP_TOP":
                value = self.pop()
                self.write(ast.copy_location(ast.Expr(value), value))
            case "IMPORT":
                self.write(instruction.value)
            case _:
                return False
        return True

    def _target(self, instruction: Instruction, context: ast.expr_context) -> ast.expr:
        if instruction.name.endswith("_SUBSCR"):
            owner, key = self.pop_many(2)
            return ast.Subscript(owner, key, context)
        if instruction.name.endswith("_ATTR"):
            return ast.Attribute(self.pop(), instruction.value, context)
        return ast.Name(instruction.value, context)

    def _store(self, target: ast.expr) -> None:
        located(target, self.position)
        match self.peek():
            case Slot(fill):
                self.entries.pop()
                fill(target)
            case Assigned(targets, value):
                self.entries.pop()
                self.write(ast.Assign([*targets, target], value))
            case Defined(definition):
                self.entries.pop()
                self.write(definition)
            case _ if self.peek(2) is not None:
                # In `a, b = c, d` the compiler has exchanged the stores, in order to save a SWAP.
                count = 2 if self.peek(3) is None else 3
                self.push(ast.Tuple(self.pop_many(count), ast.Load()))
                self._unpack(count)
                self.entries[-count:] = self.entries[-count:][::-1]
                self._store(target)
            case _:
                self.write(ast.Assign([target], self.pop()))

    def _unpack(self, count: int, starred: int | None = None) -> None:
        """Store the top entry to a tuple of targets, and push a slot for each of them, the first on top."""
        targets = ast.Tuple([constant(None) for _ in range(count)], ast.Store())

        def fill(index: int, target: ast.expr) -> None:
            is_starred = index == starred
            targets.elts[index] = ast.copy_location(ast.Starred(target, ast.Store()), target) if is_starred else target

        self._store(targets)
        for index in reversed(range(count)):
            self.push(Slot(partial(fill, index)))

    def operate_in_place(self, instruction: Instruction) -> None:
        """Write the whole augmented assignment for an operator such as `+=`."""
        target, value = self.pop_many(2)
        if not isinstance(target, ast.Name | ast.Attribute | ast.Subscript):
            raise Untranslatable("an unknown target")
        target.ctx = ast.Store()
        self.write(ast.AugAssign(target, BINARY_OPERATORS[instruction.arg - len(BINARY_OPERATORS)](), value))

    # Values

    def _translate_value(self, instruction: Instruction) -> bool:
        name, arg = instruction.name, instruction.arg
        match name:
            case "PUSH_NULL":
                self.entries.append(NULL)
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_DEREF" | "LOAD_GLOBAL":
                self.push(load(instruction.value))
            case "LOAD_CONST":
                self.push(_as_written(instruction.value), height=0)
            case "LOAD_METHOD":
                self.push(Method(self.pop(), instruction.value, ast.Load()))
            case "CHAIN" | "COMPARE_OP":
                left, right = self.pop_many(2)
                earlier = left if isinstance(left, Chain) else ast.Compare(left, [], [])
                kind = Chain if name == "CHAIN" else ast.Compare
                operator = COMPARISONS[instruction.value]()
                self.push(kind(earlier.left, [*earlier.ops, operator], [*earlier.comparators, right]))
            case "CONVERT_VALUE":
                self.push(ast.FormattedValue(self.pop(), CONVERSION_CODES[arg], None))
            case "FORMAT_VALUE" if isinstance(field := self.peek(2 if arg else 1), ast.FormattedValue):
                field.format_spec = joined_string([self.pop()]) if arg & FORMAT_HAS_SPECIFICATION else None
                self.push(ast.JoinedStr([self.pop()]))
            case "LIST_APPEND" | "SET_ADD" | "MAP_ADD" if arg > 1:  # This is the element of a comprehension.
                element = ast.Tuple(self.pop_many(2), ast.Load()) if name == "MAP_ADD" else self.pop()
                self.write(ast.Expr(ast.Yield(element)))
            case "LIST_APPEND" | "SET_ADD" | "LIST_EXTEND" | "SET_UPDATE" | "MAP_ADD" | "DICT_UPDATE":
                self._extend_display(name)
            case "CALL" | "CALL_KW":
                return self._translate_special_call(arg + (name == "CALL_KW"))
            case _:
                return False
        return True

    def _extend_display(self, name: str) -> None:
        display, *items = self.pop_many(3 if name == "MAP_ADD" else 2)
        match display, items[0]:
            case ast.Dict(keys, values), key:
                keys.append(key if name == "MAP_ADD" else None)
                values.append(items[-1])
            case ast.List(elements) | ast.Set(elements), item if name in ("LIST_APPEND", "SET_ADD"):
                elements.append(item)
            case ast.List([]) | ast.Set([]), ast.Tuple(constants) | ast.Set(constants) if _is_literal(items[0]):
                vars(display)["elts"] = constants
            case ast.List(elements) | ast.Set(elements), item:
                elements.append(located(ast.Starred(item, ast.Load()), self.position))
        self.push(display, height=0)

    def _translate_special_call(self, count: int) -> bool:
        """Translate a call that the source does not spell as one, and return whether this is such a call."""
        lower, upper = self.peek(count + 2), self.peek(count + 1)
        match lower, upper:
            case ast.expr(), Defined(definition):
                self.entries.pop()
                definition.decorator_list.insert(0, self.pop())
                self.push(Defined(definition))
                return True
            case _, ast.expr() if isinstance(lower, Comprehension):
                lower.generators[0].iter = self.pop()
                self.operands = []
                return True
        callee = lower or upper
        if type(callee) is ast.Attribute and isinstance(callee.value, ast.Name):
            self.imported.add(callee.value.id)
        return False


def _as_written(value: Any) -> ast.expr:
    """Return the expression that the compiler has folded into this constant, such as `-1` or `{1, 2}`."""
    if type(value) is tuple:
        return ast.Tuple([*map(_as_written, value)], ast.Load())
    if type(value) is frozenset:
        return ast.Set([*map(_as_written, value)])
    if type(value) in (int, float) and value < 0:
        return ast.UnaryOp(ast.USub(), constant(-value))
    return literal(value)


def _is_literal(node: ast.expr) -> bool:
    match node:
        case ast.Tuple(parts) | ast.Set(parts):
            return all(map(_is_literal, parts))
        case ast.UnaryOp(ast.USub(), operand):
            return _is_literal(operand)
    return isinstance(node, ast.Constant)
