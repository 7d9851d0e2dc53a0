"""The symbolic operand stack, on which the instructions of one basic block run.

Its entries are expressions that have not been evaluated yet, and that are due from the bottom up. So before any
statement is written, they are spilled: each is assigned to a temporary variable, in that order. Each temporary is
deleted where CPython would drop its value, so that objects live exactly as long as in the original.
"""

import ast
import copy
from dataclasses import dataclass
from typing import Literal

from exprc.tracing.syntax.decompiler.bytecode import NAME_STORES, Instruction, require
from exprc.tracing.syntax.decompiler.trees import assign, call, constant, delete, load, located

_MAX_HEIGHT = 40  # Whatever walks an expression recursively must stay far from the recursion limit.
_STATEMENT_ENDS = {*NAME_STORES, "POP_TOP", "POP_JUMP", "RETURN_VALUE"}
_TEMPORARY_PREFIX = ".t"  # No variable of the program's has a dot in its name.


@dataclass(frozen=True)
class Marker:
    """A Marker is a stack entry that is no value of the program's, and so needs no temporary.

    - "null" is the absent `self` of a call.
    - "exit" is the `__exit__` method of a `with` statement.
    - "caught" is the exception that is being handled, which the variable `name` holds.
    - "saved" is the outer variable `name`, which the inlined comprehension that starts at `label` hides.
    - "unused" is an entry that a later instruction only drops.
    """

    kind: Literal["null", "exit", "caught", "saved", "unused"]
    name: str = ""
    label: int = 0


NULL = Marker("null")
EXIT = Marker("exit")
UNUSED = Marker("unused")


@dataclass(frozen=True)
class Value:
    """A Value is an expression on the stack, with the temporaries that it reads and the height of its tree."""

    node: ast.expr
    temporaries: frozenset[str] = frozenset()
    height: int = 0

    @property
    def is_evaluated(self) -> bool:
        """Whether it is a constant or a temporary, so that evaluating it later or twice makes no difference."""
        return isinstance(self.node, ast.Constant) or (isinstance(self.node, ast.Name) and bool(self.temporaries))


class MergedKeywords(ast.expr):
    """MergedKeywords stands on the stack for the keyword arguments of a call with `**`.

    They cannot be spilled. They are valid only inside that call, because their errors give the name of its function.
    """

    _fields = ("keywords",)
    keywords: list[ast.keyword]


Layout = tuple[Marker | None, ...]
"""A Layout describes the stack between two blocks. The value for a None at some index is in `temporary_name(index)`."""


def temporary_name(index: int) -> str:
    return f"{_TEMPORARY_PREFIX}{index}"


def is_temporary(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id.startswith(_TEMPORARY_PREFIX)


class Stack:
    """A Stack holds the operands within one basic block, and the statements that have been written for it so far."""

    def __init__(self, layout: Layout) -> None:
        self.entries = [marker or _temporary(temporary_name(index)) for index, marker in enumerate(layout)]
        self.statements: list[ast.stmt] = []
        self.assigned = self._temporaries_read()
        """The temporaries that hold a value."""
        self.position: dict[str, int] = {}
        """The source position of the current instruction, which new nodes get."""
        self.following: Instruction | None = None
        """The instruction after the current one, if that is in the same block."""
        self.operands: list[Value] = []
        """What the current instruction has popped."""

    def pop(self) -> ast.expr:
        entry = self.entries.pop()
        if isinstance(entry, Marker):
            require(entry.kind == "caught", f"a use of the {entry.kind} entry as a value")
            return load(entry.name)
        self.operands.append(entry)
        return copy.copy(entry.node) if entry.is_evaluated else entry.node  # It may be on the stack twice.

    def pop_many(self, count: int) -> list[ast.expr]:
        """Pop some entries, and return them in the order in which they were pushed."""
        return [self.pop() for _ in range(count)][::-1]

    def push(self, node: ast.expr, height: int = 1) -> Value:
        """Push an expression that is made of the current operands, and that is `height` levels taller than they are."""
        temporaries = frozenset[str]().union(*(operand.temporaries for operand in self.operands))
        height += max((operand.height for operand in self.operands), default=0)
        value = Value(located(node, self.position), temporaries, height)
        self.entries.append(value)
        return value

    def push_result(self, node: ast.expr) -> None:
        """Push a computed value, and evaluate it at once if it is too tall or would keep a temporary alive."""
        value = self.push(node)
        is_consumed_next = self.following is not None and self.following.name in _STATEMENT_ENDS
        if (value.temporaries or value.height > _MAX_HEIGHT) and not is_consumed_next:
            self.spill()

    def push_temporary(self, name: str) -> None:
        self.entries.append(_temporary(name))

    def duplicate(self, depth: int) -> None:
        """Push the entry at this depth again, where the top has depth 1. It must not be evaluated twice."""
        self.spill()
        self.entries.append(self.entries[-depth])

    def new_temporary(self, index: int) -> str:
        """Return a free name, if possible the one under which the entry at this index would leave the block."""
        while temporary_name(index) in self.assigned:
            index += 1
        self.assigned.add(temporary_name(index))
        return temporary_name(index)

    def dead_temporaries(self) -> set[str]:
        """Return the temporaries that hold a value, and that nothing on the stack reads any more."""
        return self.assigned - self._temporaries_read()

    def spill(self) -> None:
        """Evaluate all that is on the stack into temporaries."""
        for index, entry in enumerate(self.entries):
            if isinstance(entry, Value) and not entry.is_evaluated:
                name = self.new_temporary(index)
                self.statements.append(located(assign(name, _standalone(entry.node)), self.position))
                self.entries[index] = _temporary(name)

    def write(self, statement: ast.stmt) -> None:
        """Add a statement, after evaluating what is still on the stack."""
        self.spill()
        self.statements.append(located(statement, self.position))

    def release(self) -> None:
        """End an instruction by deleting the dead temporaries."""
        self.operands = []
        if dead := self.dead_temporaries():
            self.assigned -= dead
            self.statements.append(located(delete(dead), self.position))

    def leave(self, dropped: int = 0) -> tuple[list[ast.stmt], Layout]:
        """Return the statements that hand the spilled stack to another block, and the layout that it has there.

        The top `dropped` entries are not handed on.
        """
        entries = self.entries[: len(self.entries) - dropped]
        values = {temporary_name(index): entry for index, entry in enumerate(entries) if isinstance(entry, Value)}
        moves = {name: copy.copy(value.node) for name, value in values.items() if name not in value.temporaries}
        statements: list[ast.stmt]
        one_move_overwrites_another = any(values[name].temporaries & moves.keys() for name in moves)
        if one_move_overwrites_another:
            targets = ast.Tuple([ast.Name(name, ast.Store()) for name in moves], ast.Store())
            statements = [ast.Assign([targets], ast.Tuple(list(moves.values()), ast.Load()))]
        else:
            statements = [assign(name, node) for name, node in moves.items()]
        if dead := self.assigned - values.keys():
            statements.append(delete(dead))
        return statements, tuple(entry if isinstance(entry, Marker) else None for entry in entries)

    def _temporaries_read(self) -> set[str]:
        return {name for entry in self.entries if isinstance(entry, Value) for name in entry.temporaries}


def _temporary(name: str) -> Value:
    return Value(load(name), frozenset([name]))


def _standalone(node: ast.expr) -> ast.expr:
    """Return the expression in a form that is valid outside a subscript or a call."""
    require(not isinstance(node, MergedKeywords), "a branch among the keywords that follow a **")
    if isinstance(node, ast.Slice):
        return call(slice, *(bound or constant(None) for bound in (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        node.elts = [ast.fix_missing_locations(ast.copy_location(_standalone(item), item)) for item in node.elts]
    return node
