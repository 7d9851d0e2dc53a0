"""Splits a function's instructions into basic blocks, and lays the translated blocks out as statements.

Branches and loops are not recovered. Each basic block becomes `if .block == label:`, and ends by setting `.block` to
its successor. A `while` goes around the blocks that a backward jump spans. Only `try` and `with` become real
statements, around the blocks that the exception table gives them, so that CPython itself keeps `sys.exc_info()`,
`__context__` and tracebacks as they were.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple

from exprc.tracing.syntax.compiling import BLOCK_VARIABLE
from exprc.tracing.syntax.decompiler.bytecode import VERSION, Handler, Instruction, require, sequence
from exprc.tracing.syntax.decompiler.instructions import branch_condition, translate
from exprc.tracing.syntax.decompiler.stack import UNUSED, Layout, Marker, Stack, temporary_name
from exprc.tracing.syntax.decompiler.trees import assign, constant, delete, load, located, stored_names
from exprc.tracing.syntax.decompiler.variables import Variables

_MAX_NESTING = 16  # CPython compiles 20 nested blocks. A generator takes one, and matching an exception takes two.


def translate_body(code: CodeType, graph: dict[int, Instruction]) -> list[ast.stmt]:
    """Return statements that do what the instructions do. The first instruction in `graph` is the entry."""
    return _ControlFlow(code, graph).statements()


@dataclass(eq=False)
class _Region:
    """A Region is the set of blocks whose exceptions go to one handler.

    Its kind is "function", "try" or "with" for the body of one of those, "except" for all the clauses or the `finally`
    of a "try", or "named" for the body of an `except ... as name`.
    """

    kind: Literal["function", "try", "with", "except", "named"]
    parent: _Region | None = None
    handler: Handler = field(default=Handler(0, 0))
    resume: int = 0
    """The block that runs once a "try" has caught an exception, or a "with" has suppressed one."""
    clauses: _Region | None = None
    """The "except" region of a "try"."""
    layout: Layout = ()
    """The part of the stack that survives an exception."""
    entered_by: Instruction | None = None
    """The instruction that enters a "with"."""

    def outwards(self) -> Iterator[_Region]:
        """Yield this region, and then each one around it."""
        region: _Region | None = self
        while region is not None:
            yield region
            region = region.parent


@dataclass
class _Block:
    region: _Region
    layout: Layout
    """The stack with which the block is entered."""
    statements: list[ast.stmt] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)


class _Piece(NamedTuple):
    """A Piece is what becomes one statement of a region: a block, given by its label, or a region inside it."""

    content: int | _Region
    labels: list[int]
    clause_labels: list[int]
    """The blocks in the clauses of a "try"."""


class _Home(NamedTuple):
    """A Home says where a block lies: in which piece, and in which part of it, the body or the clauses."""

    piece: int
    first_label_of_part: int


class _ControlFlow:
    """Translates the blocks that can be reached, and lays them out inside the statements for their regions."""

    def __init__(self, code: CodeType, graph: dict[int, Instruction]) -> None:
        self.graph = graph
        self.variables = Variables(code)
        self.root = _Region("function")
        self.regions: dict[int, _Region] = {}  # The key is the label of the handler.
        self.blocks: dict[int, _Block] = {}
        self.untranslated: list[int] = []
        self.entry = next(iter(graph))
        # The jump back from a `yield from` that was thrown into is never translated, so it must not split a block.
        links = (label for x in graph.values() if x.name != "CLEANUP_THROW" for label in (x.next, x.target))
        self.predecessor_counts = Counter([self.entry, *links])

    def statements(self) -> list[ast.stmt]:
        self._reach(self.entry, ())
        while self.untranslated:
            self._translate_block(self.untranslated.pop())
        first = self.blocks[self.entry]
        runs_first_and_once = first.region is self.root and self.predecessor_counts[self.entry] == 1
        if runs_first_and_once:
            del self.blocks[self.entry]
            return [*first.statements, *self._lay_out(self.root, 0)]
        return [assign(BLOCK_VARIABLE, constant(self.entry)), *self._lay_out(self.root, 0)]

    # Finding the regions

    def _region(self, handler: Handler | None) -> _Region:
        if handler is None:
            return self.root
        if handler.label not in self.regions:
            self.regions[handler.label] = self._recognise(handler)
        return self.regions[handler.label]

    def _recognise(self, handler: Handler) -> _Region:
        """Return the region for a handler, judged by the instructions that the compiler starts each kind with."""
        start = sequence(self.graph, handler.label, 4)
        outer = self._region(start[0].handler)
        match [instruction.name for instruction in start]:
            case ["PUSH_EXC_INFO", "WITH_EXCEPT_START", *_]:
                jump = next(instruction for instruction in start if instruction.name == "POP_JUMP")
                return _Region("with", outer.parent, handler, resume=sequence(self.graph, jump.target, 3)[2].label)
            case ["PUSH_EXC_INFO", *_] if outer.kind == "except":
                return _Region("try", outer.parent, handler, resume=start[1].label, clauses=outer)
            case ["COPY", "POP_TOP", "RERAISE"]:
                return _Region("except", outer, handler)
            case ["LOAD_CONST", store, unbind, "RERAISE"] if store.startswith("STORE") and unbind.startswith("DELETE"):
                return _Region("named", outer, handler)
            case ["STOPITERATION_ERROR", "RERAISE"]:
                return outer  # The compiler gives the new generator the same handler.
        # What remains restores the variables that a comprehension has hidden, which renaming has made needless.
        names = {instruction.name for instruction in sequence(self.graph, handler.label, len(self.graph))}
        require(names <= {"SWAP", "POP_TOP", "STORE_FAST", "RERAISE"}, "an unknown handler")
        return outer

    # Translating the blocks

    def _reach(self, label: int, layout: Layout) -> None:
        """Note that the block is entered with this stack, and that the handlers around it can be reached too."""
        if label in self.blocks:
            require(self.blocks[label].layout == layout, "a block that is entered with different stacks")
            return
        block = self.blocks[label] = _Block(self._region(self.graph[label].handler), layout)
        self.untranslated.append(label)
        for region in block.region.outwards():
            if region.kind in ("try", "with"):
                require(len(layout) >= region.handler.depth, "a handler that needs more than the stack holds")
                region.layout = layout[: region.handler.depth]
                caught = [Marker("caught", _exception_name(region))] if region.kind == "try" else []
                self._reach(region.resume, (*region.layout, UNUSED, *caught))

    def _translate_block(self, label: int) -> None:
        block, instruction = self.blocks[label], self.graph[label]
        stack = Stack(block.layout)
        block.statements = stack.statements
        while instruction.target is None:
            following = self._next_in_block(instruction, block.region)
            translate(stack, self.variables, instruction, following)
            if following is None:
                break
            instruction = following
        if instruction.next is None:
            return
        if instruction.target is None:
            stack.spill()
            ending = self._jump(block, instruction, instruction.next, *stack.leave())
        else:
            test = branch_condition(stack, instruction)
            # From 3.12, instructions after the loop pop the iterator and the place of its item.
            dropped = 2 if instruction.name == "FOR_ITER" and VERSION == (3, 11) else 0
            taken = self._jump(block, instruction, instruction.target, *stack.leave(dropped))
            not_taken = self._jump(block, instruction, instruction.next, *stack.leave())
            ending = [ast.If(test, taken, not_taken)]
        block.statements.extend(located(statement, instruction.position) for statement in ending)

    def _next_in_block(self, instruction: Instruction, region: _Region) -> Instruction | None:
        """Return the next instruction, if it belongs to the same basic block."""
        if instruction.next is None or self.predecessor_counts[instruction.next] > 1:
            return None
        following = self.graph[instruction.next]
        return following if self._region(following.handler) is region else None

    def _jump(
        self, block: _Block, last: Instruction, label: int, moves: list[ast.stmt], layout: Layout
    ) -> list[ast.stmt]:
        """Return the statements that lead from a block's last instruction to the label."""
        self._reach(label, layout)
        block.successors.append(label)
        inside = set(block.region.outwards())
        entered = [x for x in self.blocks[label].region.outwards() if x not in inside and x.kind in ("with", "except")]
        expected = ["with"] if last.name == "BEFORE_WITH" else []
        require([region.kind for region in entered] == expected, "a jump into the middle of a with or an except")
        for region in entered:
            require(region.entered_by is None, "a with that has two entrances")
            region.entered_by = last
            self.blocks[label].successors.append(region.resume)
        return [*moves, assign(BLOCK_VARIABLE, constant(label))]

    # Laying the blocks out

    def _labels(self, region: _Region) -> list[int]:
        """Return the labels of the blocks in the region, at any depth."""
        return sorted(label for label, block in self.blocks.items() if region in block.region.outwards())

    def _pieces(self, region: _Region) -> list[_Piece]:
        """Return the region's own blocks and the regions directly inside it, in the order of the bytecode."""
        pieces = [_Piece(label, [label], []) for label, block in self.blocks.items() if block.region is region]
        for inner in dict.fromkeys(self.regions.values()):
            if inner.parent is region and inner.kind != "except":
                pieces.append(_Piece(inner, self._labels(inner), self._labels(inner.clauses) if inner.clauses else []))
        return sorted((piece for piece in pieces if piece.labels), key=lambda piece: piece.labels[0])

    def _loop_ends(self, region: _Region, homes: dict[int, _Home]) -> dict[int, int]:
        """Return, for each piece that a backward jump leads to, the last piece that such a jump comes from."""
        loop_ends: dict[int, int] = {}
        for label, home in homes.items():
            block = self.blocks[label]
            for goal in (homes[successor] for successor in block.successors if successor in homes):
                # A jump within one part of an inner statement is that statement's own affair.
                is_inner_jump = goal == home and block.region is not region
                if goal.piece <= home.piece and not is_inner_jump:
                    loop_ends[goal.piece] = max(loop_ends.get(goal.piece, 0), home.piece)
        return loop_ends

    def _lay_out(self, region: _Region, nesting: int) -> list[ast.stmt]:
        """Return statements that run the region's blocks until `.block` names one outside it."""
        require(nesting <= _MAX_NESTING, "too many nested statements")
        pieces = self._pieces(region)
        homes: dict[int, _Home] = {}
        for index, piece in enumerate(pieces):
            for part in (piece.labels, piece.clause_labels):
                homes |= {label: _Home(index, part[0]) for label in part}

        statements: list[ast.stmt] = []
        for span, is_loop in _spans(len(pieces), self._loop_ends(region, homes)):
            body = [self._statement(pieces[index].content, nesting + is_loop) for index in span]
            if is_loop:
                labels = [label for label, home in homes.items() if home.piece in span]
                body = [located(ast.While(_is_at(labels), body, []), self.graph[labels[0]].position)]
            statements += body
        return statements

    def _statement(self, piece: int | _Region, nesting: int) -> ast.stmt:
        """Return the statement that runs a block or a whole region if `.block` names it."""
        if isinstance(piece, int):
            return located(ast.If(_is_at([piece]), self.blocks[piece].statements, []), self.graph[piece].position)
        labels, body = self._labels(piece), self._lay_out(piece, nesting + 1)
        position = self.graph[labels[0]].position
        if piece.kind == "named":
            name = sequence(self.graph, piece.handler.label, 2)[1].value
            unbind = [assign(name, constant(None)), delete({name}), ast.Raise()]
            unbinding = ast.Try(body, [ast.ExceptHandler(None, None, unbind)], [], [])
            return located(ast.If(_is_at(labels), [unbinding], []), position)
        recovery = [*_clear_temporaries(body, piece.layout), assign(BLOCK_VARIABLE, constant(piece.resume))]
        if piece.clauses is not None:
            clauses = [*recovery, *self._lay_out(piece.clauses, nesting + 2)]
            handler = ast.ExceptHandler(constant(BaseException), _exception_name(piece), clauses)
            return located(ast.If(_is_at(labels), [ast.Try(body, [handler], [], [])], []), position)
        assert piece.entered_by is not None
        manager = temporary_name(piece.handler.depth)
        statement = ast.With([ast.withitem(load(manager), ast.Name(manager, ast.Store()))], body)
        suppressed = ast.If(_is_at(labels), recovery, [])  # Only an exception leaves `.block` inside the region.
        return located(ast.If(_is_at(labels), [statement, suppressed], []), piece.entered_by.position)


def _spans(count: int, loop_ends: dict[int, int]) -> Iterator[tuple[range, bool]]:
    """Split the indices up to `count` into ranges, each with whether it is a loop. Loops that overlap become one."""
    start = 0
    while start < count:
        end = index = start
        while index <= end:
            end = max(end, loop_ends.get(index, 0))
            index += 1
        yield range(start, end + 1), start in loop_ends
        start = end + 1


def _is_at(labels: Iterable[int]) -> ast.expr:
    """Return the test of whether `.block` is one of the labels."""
    values: list[ast.expr] = [constant(label) for label in labels]
    if len(values) == 1:
        return ast.Compare(load(BLOCK_VARIABLE), [ast.Eq()], values)
    return ast.Compare(load(BLOCK_VARIABLE), [ast.In()], [ast.Tuple(values, ast.Load())])


def _exception_name(region: _Region) -> str:
    return f".exception{region.handler.label}"


def _clear_temporaries(body: list[ast.stmt], layout: Layout) -> list[ast.stmt]:
    """Return statements that drop whatever temporaries an exception in the body may have left behind."""
    kept = {BLOCK_VARIABLE, *(temporary_name(index) for index, entry in enumerate(layout) if entry is None)}
    return [assign(name, constant(None)) for name in sorted(stored_names(body) - kept) if name.startswith(".")]
